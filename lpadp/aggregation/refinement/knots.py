"""Grids that refine themselves: knots go where the Bellman residual, by visits, is largest."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lpadp.aggregation.lifted import LiftedValue
from lpadp.aggregation.outcomes import OptionMatrix
from lpadp.aggregation.refinement.rounds import PolicyTrial
from lpadp.aggregation.schemes.grid import Grid
from lpadp.aggregation.schemes.scheme import Aggregation
from lpadp.aggregation.schemes.soft import ByDistance
from lpadp.mdp.model import Model
from lpadp.mdp.policy import ValueFunction
from lpadp.mdp.residuals import residuals
from lpadp.mdp.state_index import distinct
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray, States
from lpadp.runtime.errors import ModelError

STATE_FAULTS = ArithmeticError, AssertionError, LookupError, ValueError
"""What a model may raise at a node that is no state. A `ModelError` is a `ValueError`."""
_MULTILINEAR_AXES = 6
PROBES = 4096
_MOST_STRETCH = 3
_TAIL, _FAR_TAIL = 0.02, 0.002
_MOST_KNOTS = 200
_FEW_LEVELS = 12
"""A coordinate with no more may be a label, between which it makes no sense to interpolate."""
_WANDERED_WEIGHT = 0.15
_LEAST_BEND = 1 / 400
_SAMPLED_PERIODS = 16


def _grid_on(axes: list[IntArray]) -> Grid:
    spanned = sum(len(axis) > 1 for axis in axes)
    return Grid(axes, "multilinear" if spanned <= _MULTILINEAR_AXES else "simplex")


def _quantile(levels: IntArray, weights: FloatArray, share: float) -> int:
    return int(np.quantile(levels, share, weights=weights, method="inverted_cdf"))


def first_grid(model: Model, trial: PolicyTrial, size: int) -> Grid:
    """Three knots on each axis, which curvature needs. If `size` is short, the widest go first."""
    lows, middles, highs = (
        np.array([_quantile(levels, trial.visits, share) for levels in trial.states.T])
        for share in (0, 0.5, 1 - _TAIL)
    )
    # An axis that a poor policy hardly uses may matter to a good one.
    room = trial.states.max(axis=0) if model.box is None else model.box.upper
    highs = np.minimum(np.maximum(highs, lows + max(int(np.median(highs - lows)), 4)), room)
    middles = np.maximum(np.minimum(np.maximum(middles, lows + 1), highs - 1), lows)
    wanted = np.column_stack([lows, highs, middles])
    axes = [np.array(knots[2:]) for knots in wanted]
    for count in (2, 3):
        for axis in np.argsort(-trial.states.std(axis=0), kind="stable").tolist():
            knots = np.unique(wanted[axis][:count])
            if math.prod(map(len, axes)) // len(axes[axis]) * len(knots) <= size:
                axes[axis] = knots
    return _grid_on(axes)


def finer_grid(
    grid: Grid,
    model: Model,
    value: ValueFunction,
    trial: PolicyTrial,
    size: int,
    most: int,
    probes: int,
    rng: np.random.Generator,
) -> Grid | None:
    """Add knots until there are `size` nodes, and never more than `most`. None if none helps."""
    states, weights = _with_rivals(model, value, *_thinned(trial.states, trial.visits, probes, rng))
    tail = min(_FAR_TAIL, 0.5 / size)
    axes = [_trimmed(*pair, weights, tail) for pair in zip(grid.axes, states.T, strict=True)]
    states, weights = _thinned(states, weights, probes, rng)
    here = residuals(model, value, states)
    blames = [
        weights * _blame(model, value, states, here, axis, knots) for axis, knots in enumerate(axes)
    ]
    floor = 1e-9 * float(weights @ np.abs(model.sign * value(states)))
    is_finer = False
    while (count := math.prod(map(len, axes))) < size or not is_finer:
        best, choice = floor, None
        for axis, (knots, blame) in enumerate(zip(axes, blames, strict=True)):
            gaps = np.searchsorted(knots, states[:, axis])
            totals = np.bincount(gaps, blame)
            # A knot makes the grid larger by a share of 1 / len(knots).
            if totals.max() * len(knots) > best and count + count // len(knots) <= most:
                best, choice = totals.max() * len(knots), (axis, gaps == totals.argmax())
        if choice is None:
            break
        axis, inside = choice
        knot = _new_knot(axes[axis], states[inside, axis], blames[axis][inside])
        axes[axis], is_finer = np.union1d(axes[axis], [knot]), True
        blames[axis][inside] *= (states[inside, axis] != knot) / 2
    return _grid_on(axes) if is_finer else None


def _thinned(
    states: IntArray, weights: FloatArray, probes: int, rng: np.random.Generator
) -> tuple[IntArray, FloatArray]:
    """An unbiased sample that favours the rarer states, where residuals tend to be large."""
    shares = np.sqrt(weights) / np.sqrt(weights).sum()
    counts = rng.multinomial(probes, shares)
    drawn = counts > 0
    return states[drawn], (counts * weights)[drawn] / (shares[drawn] * probes)


def _with_rivals(
    model: Model, value: ValueFunction, states: IntArray, weights: FloatArray
) -> tuple[IntArray, FloatArray]:
    """Add the states that nearly greedy options lead to.

    A policy shuns the states that are valued too badly, so its own visits never show that error.
    """
    options = OptionMatrix.of(model, states)
    scores = options.costs(lambda batch, t=0: value(batch, 0 if model.horizon is None else 1))
    errors, excess = residuals(model, value, states), options.listed.excess(scores)
    doubt = weights @ np.abs(errors - weights @ errors / weights.sum()) / weights.sum()
    closeness = np.exp(-excess / doubt) if doubt else 1.0 * (excess == 0)
    closeness[~options.listed.decided()] = 0.0
    reach = (closeness * weights[options.listed.option_owners()]) @ options.moves
    total = reach / max(reach.sum(), 1e-300) + np.bincount(options.own, weights, len(reach))
    kept = total > 1e-6 * total.max()
    return options.targets[kept], total[kept]


def _trimmed(knots: IntArray, levels: IntArray, weights: FloatArray, tail: float) -> IntArray:
    """Draw in the knots that lie far beyond the visits, since a wide cell has a poor slope."""
    low, high = (_quantile(levels, weights, share) for share in (tail, 1 - tail))
    trimmed = np.unique(knots.clip(low, high))
    return trimmed if len(trimmed) >= 3 else knots


def _blame(
    model: Model,
    value: ValueFunction,
    states: IntArray,
    here: FloatArray,
    axis: int,
    knots: IntArray,
) -> FloatArray:
    """The part of each state's residual that comes from lying off the knots of one axis."""
    levels = states[:, axis]
    shares = Grid([knots])(levels.reshape(-1, 1).copy()).tocoo()
    snapped = states[shares.row]
    snapped[:, axis] = knots[shares.col]
    probes, numbers = distinct(snapped)
    try:
        there = np.bincount(shares.row, shares.data * residuals(model, value, probes)[numbers])
    except ModelError:  # Not every combination of coordinates is a state.
        there = np.full(len(states), np.median(here))
    return np.asarray(np.abs(here - there) * ~np.isin(levels, knots))


def _new_knot(knots: IntArray, levels: IntArray, blame: FloatArray) -> int:
    """In the middle of the blame within a gap, and past most of it beyond an edge.

    A policy that runs away would drag the edge along, so the edge moves by a limited step.
    """
    share = 0.8 if levels[0] > knots[-1] else 0.2 if levels[0] < knots[0] else 0.5
    reach = _MOST_STRETCH * max(knots[-1] - knots[0], 2)
    return int(np.clip(_quantile(levels, blame, share), knots[0] - reach, knots[-1] + reach))


def on_valid_states(aggregation: Aggregation, visited: IntArray, t: int = 0) -> Aggregation:
    """A node at which the model's functions fail is represented by the nearest visited state."""
    model, states = aggregation.model, aggregation.states.copy()
    if model.box is not None or (valid := _are_valid(model, states, t)).all():
        return aggregation
    spreads = np.where(np.ptp(states, axis=0) > 0, states.std(axis=0), 1.0)
    states[~valid] = visited[ByDistance(visited / spreads, 1)(states[~valid] / spreads).indices]
    return replace(aggregation, states=states)


def _are_valid(model: Model, states: IntArray, t: int) -> BoolArray:
    try:
        model.list_transitions(states, t=t)
    except STATE_FAULTS:
        if len(states) == 1:
            return np.array([False])
        pieces = np.array_split(states, min(len(states), 16))
        return np.concatenate([_are_valid(model, piece, t) for piece in pieces])
    return np.ones(len(states), np.bool_)


def grid_over(followed: States, wandered: States, size: float, bends: FloatArray) -> Grid:
    """At most `size` nodes that span both sets of states, most of them among the first.

    Every knot is a value that its coordinate has taken, so whole numbers stay whole.
    """
    states, sizes = np.concatenate([followed, wandered]), np.array([len(followed), len(wandered)])
    weights = np.repeat([1 - _WANDERED_WEIGHT, _WANDERED_WEIGHT] / sizes, sizes)
    columns = [np.unique(column, return_inverse=True) for column in states.T]
    counts = _knot_counts([len(levels) for levels, _ in columns], size, bends)
    pairs = zip(columns, counts, strict=True)
    return _grid_on([_knots(levels, np.bincount(at, weights), n) for (levels, at), n in pairs])


def _knot_counts(levels: list[int], size: float, bends: FloatArray) -> list[int]:
    """Three knots for each axis, and then by bend / knots². A few levels grow twice as fast."""
    counts = [1] * len(levels)

    def need(axis: int) -> tuple[int, bool, float]:
        count = counts[axis]
        others = max(counts[:axis] + counts[axis + 1 :], default=0)
        is_urgent = levels[axis] <= _FEW_LEVELS and count + 3 <= 2 * others
        return -min(count, 3), is_urgent, bends[axis] / count**2

    while open_axes := [
        axis
        for axis, count in enumerate(counts)
        if count < min(levels[axis], _MOST_KNOTS)
        and math.prod(counts) / count * (count + 1) <= size
    ]:
        counts[max(open_axes, key=need)] += 1
    return counts


def _knots(levels: States, weights: NDArray[Any], count: int) -> States:
    """Both ends, and knots between them whose density is the square root of the visits'."""
    if count == len(levels):
        return levels
    below = np.cumsum(weights) - weights / 2
    low, middle, high = np.searchsorted(below, [0.1, 0.5, 0.9]).clip(max=len(levels) - 1)
    if count == 1:
        return levels[[middle]]
    # Far tails count by their logarithms, since some paths may run away.
    places = np.arcsinh((levels - levels[middle]) / (levels[high] - levels[low] or np.ptp(levels)))
    # Single gaps are noisy, and a level that is visited often needs one knot, not many.
    marks = np.searchsorted(below, np.linspace(0, 1, 4 * count)).clip(max=len(levels) - 1)
    marks = np.unique([0, *marks, len(levels) - 1])
    lengths = np.sqrt(np.diff(places[marks]) * np.diff(below[marks]))
    lengths = np.interp(places, places[marks], np.append(0, np.cumsum(lengths)))
    wanted = np.interp(np.linspace(0, lengths[-1], count), lengths, np.arange(len(levels)))
    # Knots that fall on one level move to its neighbours.
    spare = np.rint(wanted).astype(np.int64) - np.arange(count)
    spare = np.maximum.accumulate(spare).clip(0, len(levels) - count)
    spare[[0, -1]] = 0, len(levels) - count
    return levels[spare + np.arange(count)]


def bends_of(value: LiftedValue, grid: Grid, visited: States) -> FloatArray:
    """For each axis, the visits' error from interpolating over a knot, times the knots squared."""
    weights = np.asarray(grid(visited).sum(axis=0)).reshape(grid.shape)
    table = value.table[:: 1 + len(value.table) // _SAMPLED_PERIODS].reshape(-1, *grid.shape)
    bends = np.full(len(grid.axes), np.nan)
    for axis, knots in enumerate(grid.axes):
        if len(knots) > 2:
            gaps = np.diff(knots)
            slopes = np.diff(np.moveaxis(table, axis + 1, -1)) / gaps
            errors = np.abs(np.diff(slopes)).mean(axis=0) / (1 / gaps[1:] + 1 / gaps[:-1])
            near = np.moveaxis(weights, axis, -1)[..., 1:-1]
            bends[axis] = (errors * near).sum() * len(knots) ** 2
    largest = np.nanmax([*bends, np.finfo(np.float64).tiny])
    return np.asarray(np.nan_to_num(bends / largest, nan=1.0).clip(_LEAST_BEND))
