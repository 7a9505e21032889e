"""A grid for the states that paths visit, whatever their units."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lpadp.aggregation.axes import grid_on
from lpadp.aggregation.grid import Grid
from lpadp.aggregation.lifted import LiftedValue
from lpadp.mdp.arrays import FloatArray
from lpadp.mdp.sampled import States

MOST_KNOTS = 200
_FEW_LEVELS = 12
"""A coordinate with no more may be a label, between which it makes no sense to interpolate."""
_WANDERED_WEIGHT = 0.15
_LEAST_BEND = 1 / 400
_PERIODS_LOOKED_AT = 16


def grid_over(followed: States, wandered: States, size: float, bends: FloatArray) -> Grid:
    """At most `size` nodes that span both sets of states, most of them among the first.

    Every knot is a value that its coordinate has taken, so whole numbers stay whole.
    """
    states, sizes = np.concatenate([followed, wandered]), np.array([len(followed), len(wandered)])
    weights = np.repeat([1 - _WANDERED_WEIGHT, _WANDERED_WEIGHT] / sizes, sizes)
    columns = [np.unique(column, return_inverse=True) for column in states.T]
    counts = _knot_counts([len(levels) for levels, _ in columns], size, bends)
    pairs = zip(columns, counts, strict=True)
    return grid_on([_knots(levels, np.bincount(at, weights), n) for (levels, at), n in pairs])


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
        if count < min(levels[axis], MOST_KNOTS) and math.prod(counts) / count * (count + 1) <= size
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
    table = value.table[:: 1 + len(value.table) // _PERIODS_LOOKED_AT].reshape(-1, *grid.shape)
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
