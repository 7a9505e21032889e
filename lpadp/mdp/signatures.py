"""What a model does in given states, as a few figures for each option or one for each state."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.budget import Budget, Pace
from lpadp.mdp.choices import Choices, expectations
from lpadp.mdp.coverage import SECONDS, Period
from lpadp.mdp.errors import InputError
from lpadp.mdp.factored import FactoredModel
from lpadp.mdp.model import Model
from lpadp.mdp.sampled import SampledModel, States
from lpadp.mdp.storing import Stored
from lpadp.mdp.transitions import transitions
from lpadp.mdp.unlisted import UnlistedModel

TOLERANCE = 1e-9
_STATES_AT_ONCE = 4096
Figures = tuple[IntArray, FloatArray, FloatArray]


def _angles(dimension: int) -> FloatArray:
    return np.asarray(np.sqrt(np.arange(dimension) + np.pi))


def _marks(states: States) -> FloatArray:
    """A number that tells states apart, so that its mean tells distributions apart."""
    return np.asarray(np.sin(1 + (states * _angles(states.shape[1])).sum(axis=1)))


def _factored(model: FactoredModel, states: IntArray) -> Figures:
    choices = Choices.among(np.sort(list(model.actions))[:, None], len(states))
    costs, chances = model.step(states[choices.owners], choices.labels)
    marks = np.sin(1 + np.outer(_angles(model.dimension), np.arange(chances.shape[2])))
    return np.column_stack(choices), costs, np.einsum("ncl,cl->n", chances, marks)


def allowed(
    model: Model, states: States, actions: IntArray | None, t: int
) -> tuple[IntArray, States, IntArray | None]:
    """The rows whose actions, if any are given, are available, with their states and actions."""
    if actions is None:
        return np.arange(len(states)), states, None
    if isinstance(model, UnlistedModel):
        rows = np.flatnonzero(model.consequences(states, actions, t).available)
    elif isinstance(model, SampledModel):
        rows = np.flatnonzero(model.allows(states, actions, t))
    else:
        raise InputError("it lists its actions, which the saved model could not")
    return rows, states[rows], actions[rows]


def figures_at(model: Model, states: States, actions: IntArray | None, t: int) -> Figures:
    """Sorted rows (state's row, part, option), with each one's cost and mean next mark."""
    if isinstance(model, FactoredModel):
        return _factored(model, states)
    rows, states, actions = allowed(model, states, actions, t)
    if not len(rows):
        return np.zeros((0, 2 + model.action_size), np.int64), np.zeros(0), np.zeros(0)
    listed = transitions(model, states, actions, t)
    choices = Choices.of(listed)
    keys = np.column_stack([rows[choices.owners], choices.parts, choices.labels])
    order = np.lexsort(keys.T[::-1])
    least = np.zeros(len(order), np.bool_)
    least[order] = np.append(True, np.diff(keys[order, :2], axis=0).any(axis=1))
    costs, marks = expectations(listed, states, least, _marks)
    return keys[order], costs[order], marks[order]


def where_defined(
    function: Callable[[States], FloatArray], states: States
) -> tuple[States, FloatArray]:
    """Those of the states at which it does not fail, with its values."""
    try:
        return states, np.asarray(function(states), np.float64)
    except InputError:
        if len(states) == 1:
            return states[:0], np.zeros(0)
    halves = (where_defined(function, half) for half in np.array_split(states, 2))
    kept, values = map(np.concatenate, zip(*halves, strict=True))
    return kept, values


def figures_at_start(model: Model, states: States) -> list[Any]:
    """What the model does in these states at time 0, and pays in them at a horizon."""
    shape = len(states), model.action_size
    idle = np.zeros(shape, np.int64) if isinstance(model, UnlistedModel) else None
    final = where_defined(model.terminal, states) if model.horizon else ()
    return [*figures_at(model, states, idle, 0), *final]


def typical_cost(options: IntArray, costs: FloatArray) -> float:
    """The size of a state's least cost, which a penalty on other actions does not change."""
    firsts = np.unique(options[:, 0], return_index=True)[1]
    for sizes in np.abs(np.minimum.reduceat(costs, firsts)), np.abs(costs):
        if len(sizes := sizes[np.isfinite(sizes) & (sizes > 0)]):
            return float(np.median(sizes))
    return 1.0


def _signatures_at(model: Model, states: States, t: int, typical: float) -> FloatArray:
    """One number for all that the model does in each state, which rounding barely moves."""
    if t == model.horizon:
        return np.asarray(np.arcsinh(np.nan_to_num(model.terminal(states) / typical)))
    keys, costs, marks = figures_at(model, states, None, t)
    weights = 2 + _marks(keys[:, 1:])
    shares = weights * np.arcsinh(np.nan_to_num(costs / typical)) + weights**2 * (2 + marks) / 3
    return np.bincount(keys[:, 0], shares, len(states)).astype(np.float64)


def _signed(
    model: Model, states: States, t: int, typical: float, budget: Budget
) -> Iterator[tuple[States, FloatArray]]:
    """In batches, until time is up. A model may break where no good policy goes."""
    sign = functools.partial(_signatures_at, model, t=t, typical=typical)
    pace, done = Pace(_STATES_AT_ONCE, 8), 0
    while done < len(states) and not (done and budget.has_used(1)):
        with pace as size:
            found = where_defined(sign, states[done : (done := done + size)])
        if len(found[0]):
            yield found


def signatures(model: Model, periods: list[Period], typical: float) -> dict[str, Any] | None:
    budget = Budget(SECONDS)
    found = [
        (t, *batch) for t, each in periods for batch in _signed(model, each, t, typical, budget)
    ]
    if not found:
        return None
    times = np.concatenate([np.full(len(states), t, np.int32) for t, states, _ in found])
    states, figures = (np.concatenate([each[place] for each in found]) for place in (1, 2))
    order = np.lexsort([*states.T[::-1], times])  # Sorted, they compress well.
    if states.dtype.kind == "i":
        states = states.astype(np.min_scalar_type(-int(np.abs(states).max()) - 1))
    arrays = {"times": times, "states": states, "signatures": figures}
    return {key: array[order] for key, array in arrays.items()} | {"typical": typical}


def signature_difference(model: Model, saved: Stored) -> str | None:
    states, typical = saved.array("states", [None, model.dimension], "if"), saved.number("typical")
    times = saved.integers("times", [len(states)], 0, model.horizon or 0)
    before = saved.floats("signatures", [len(states)], finite=False)
    cuts = np.union1d(np.flatnonzero(np.diff(times)) + 1, range(0, len(states), _STATES_AT_ONCE))
    for first, end in itertools.pairwise([*cuts.astype(int).tolist(), len(states)]):
        t = int(times[first])
        try:
            now = _signatures_at(model, batch := model.as_states(states[first:end]), t, typical)
        except InputError as error:
            return f"it fails where the saved model did not ({error})"
        close = np.isclose(now, before[first:end], 1e-13, 3 * TOLERANCE, equal_nan=True)
        if not close.all():
            state = model.state_name(batch[np.argmin(close)])
            if t == model.horizon:
                return f"state {state} has another terminal value"
            when = f" at t = {t}" * model.varies_with_time
            return f"state {state}{when} has other actions, {model.payoff}s or next states"
    return None
