"""Telling one model from another by what it does, however its code is written.

A model's *outline* is what it states outright, such as its criterion. Its *fingerprint* has each
option's cost and the mean *mark* of its next state at the probes, so that a difference can be
named. In the many covered states, it has one *signature* of all those figures. Files hold marks
and signatures, so their formulas must not change.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lpadp.mdp.box import UNBOUNDED, Box
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.kinds.factored import FactoredModel
from lpadp.mdp.model import Model
from lpadp.mdp.storing import Stored, box_data
from lpadp.mdp.transitions import Choices, expectations
from lpadp.runtime.arrays import FloatArray, IntArray, States
from lpadp.runtime.errors import InputError
from lpadp.runtime.time_limits import Budget, Pace, one_call
from lpadp.saving.probes import COVER_SECONDS, Period, Probes, covered_states

_TOLERANCE = 1e-9
_STATES_AT_ONCE = 4096
_MOST_ENDS = 3000

Figures = tuple[IntArray, FloatArray, FloatArray]
"""Sorted rows (state's row, part, option), with each one's cost and mean next mark."""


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


def _allowed(
    model: Model, states: States, actions: IntArray | None, t: int
) -> tuple[IntArray, States, IntArray | None]:
    """The rows whose actions, if any are given, are available, with their states and actions."""
    if actions is None:
        return np.arange(len(states)), states, None
    rows = np.flatnonzero(model.allows(states, actions, t))
    return rows, states[rows], actions[rows]


def _figures_at(model: Model, states: States, actions: IntArray | None, t: int) -> Figures:
    if (factored := model.as_factored()) is not None:
        return _factored(factored, states)
    rows, states, actions = _allowed(model, states, actions, t)
    if not len(rows):
        return np.zeros((0, 2 + model.action_size), np.int64), np.zeros(0), np.zeros(0)
    listed = model.list_transitions(states, actions, t)
    choices = Choices.of(listed)
    keys = np.column_stack([rows[choices.owners], choices.parts, choices.labels])
    order = np.lexsort(keys.T[::-1])
    least = np.zeros(len(order), np.bool_)
    least[order] = np.append(True, np.diff(keys[order, :2], axis=0).any(axis=1))
    costs, marks = expectations(listed, states, least, _marks)
    return keys[order], costs[order], marks[order]


def _where_defined(
    function: Callable[[States], FloatArray], states: States
) -> tuple[States, FloatArray]:
    """Those of the states at which it does not fail, with its values."""
    try:
        return states, np.asarray(function(states), np.float64)
    except InputError:
        if len(states) == 1:
            return states[:0], np.zeros(0)
    halves = (_where_defined(function, half) for half in np.array_split(states, 2))
    kept, values = map(np.concatenate, zip(*halves, strict=True))
    return kept, values


def figures_at_start(model: Model, states: States) -> list[Any]:
    """What the model does in these states at time 0, and pays in them at a horizon."""
    shape = len(states), model.action_size
    idle = None if model.lists_actions else np.zeros(shape, np.int64)
    final = _where_defined(model.terminal, states) if model.horizon else ()
    return [*_figures_at(model, states, idle, 0), *final]


def _typical_cost(options: IntArray, costs: FloatArray) -> float:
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
    keys, costs, marks = _figures_at(model, states, None, t)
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
            found = _where_defined(sign, states[done : done + size])
        done += size
        if len(found[0]):
            yield found


def _signatures(model: Model, periods: list[Period], typical: float) -> dict[str, Any] | None:
    budget = Budget(COVER_SECONDS)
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


def _failure(error: InputError) -> str:
    return f"it fails where the saved model did not ({error})"


def _signature_difference(model: Model, saved: Stored) -> str | None:
    states, typical = saved.array("states", [None, model.dimension], "if"), saved.number("typical")
    times = saved.integers("times", [len(states)], 0, model.horizon or 0)
    before = saved.floats("signatures", [len(states)], finite=False)
    cuts = np.union1d(np.flatnonzero(np.diff(times)) + 1, range(0, len(states), _STATES_AT_ONCE))
    for first, end in itertools.pairwise([*cuts.astype(int).tolist(), len(states)]):
        t = int(times[first])
        try:
            now = _signatures_at(model, batch := model.as_states(states[first:end]), t, typical)
        except InputError as error:
            return _failure(error)
        close = np.isclose(now, before[first:end], 1e-13, 3 * _TOLERANCE, equal_nan=True)
        if not close.all():
            state = model.state_name(batch[np.argmin(close)])
            if t == model.horizon:
                return f"state {state} has another terminal value"
            when = f" at t = {t}" if model.varies_with_time else ""
            return f"state {state}{when} has other actions, {model.payoff}s or next states"
    return None


def outline(model: Model) -> dict[str, Any]:
    """What every model states outright."""
    return {
        "name": model.name,
        "sense": model.sense,
        "criterion": model.criterion.keywords(),
        "start": model.start,
        "box": box_data(model.box),
        "action_shape": list(model.action_shape),
    }


def criterion_in(stored: Stored) -> Criterion:
    return Criterion.of(**stored.get("criterion", dict))


def _ends(box: Box | None) -> str:
    if box is None:
        return "without stated limits"
    upper = ", ".join("∞" if end >= UNBOUNDED else str(end) for end in box.upper.tolist())
    return f"from {tuple(box.lower.tolist())} to ({upper}{',' if len(box.upper) == 1 else ''})"


def outline_difference(model: Model, saved: Stored, shape_only: bool = False) -> str | None:
    """The first thing in which the model is not as in this `outline`."""
    start, criterion = saved.array("start", [None]), criterion_in(saved)
    facts: list[tuple[str, object, object]] = [
        ("the number of coordinates of its states is", model.dimension, len(start)),
        ("the shape of its actions is", model.action_shape, tuple(saved.get("action_shape", list))),
        ("its sense is", model.sense, saved.get("sense", str)),
        ("its horizon is", model.horizon, criterion.horizon),
        ("its states run", _ends(model.box), _ends(saved.box("box", len(start)))),
    ]
    if not shape_only:
        facts.insert(3, (f"its {model.payoff} is counted", model.criterion, criterion))
        facts.append(("it starts at", tuple(model.start.tolist()), tuple(start.tolist())))
    for what, now, before in facts:
        if now != before:
            return f"{what} {now}, not {before}"
    return None


def _ordered_names(model: Model) -> Iterator[Sequence[str] | None]:
    table = model.as_table()
    yield from (model.coordinate_names, model.part_names)
    yield from (None, None) if table is None else (table.action_names, table.labels)
    yield from map(model.level_names, range(model.dimension))


def order_difference(model: Model, old: Model) -> str | None:
    """A name that both models have, in different places. Solutions go by the place."""
    for names, old_names in zip(_ordered_names(model), _ordered_names(old), strict=False):
        places = {name: place for place, name in enumerate(old_names or ())}
        for place, name in enumerate(names or ()):
            if places.get(name, place) != place:
                return f"{name!r} is number {place + 1} of its kind, and was {places[name] + 1}"
    now, before = (table and table.action_labels for table in (model.as_table(), old.as_table()))
    is_same = np.array_equal(np.asarray(now), np.asarray(before))
    return None if is_same else "its states list their actions in another order"


def check_alike(model: Model, old: Model) -> None:
    """Raise an InputError unless a solution of `old` can be read as one of `model`."""
    if found := outline_difference(model, Stored(outline(old), None), shape_only=True):
        raise InputError(f"{model.name} has another shape than {old.name}: {found}")
    if found := order_difference(model, old):
        raise InputError(f"{model.name} has another order than {old.name}: {found}")


def is_same_problem(model: Model, other: Model) -> bool:
    """Whether two models are seen to be the same without probing. False settles nothing."""
    if not model.same_dynamics(other) or outline_difference(model, Stored(outline(other), None)):
        return False
    if model.horizon is None or (table := model.as_table()) is None:
        return True
    states = table.box.states()
    return np.array_equal(model.terminal(states), other.terminal(states))


def _figures(model: Model, probes: Probes) -> Figures:
    times, firsts = np.unique(probes.times, return_index=True)
    pieces = []
    for t, first, end in zip(times.tolist(), firsts, [*firsts[1:], None], strict=True):
        actions = None if probes.actions is None else probes.actions[first:end]
        pieces.append(_figures_at(model, probes.states[first:end], actions, t))
        pieces[-1][0][:, 0] += first
    keys, costs, marks = map(np.concatenate, zip(*pieces, strict=True))
    return keys, model.sign * costs + 0.0, marks


@one_call()
def fingerprint(model: Model, probes: Probes, policy: object = None) -> dict[str, Any]:
    """The model's options at the probes, with their costs and where they lead.

    For the plan of a `policy`, also a signature of each state that it covers.
    """
    options, payoffs, marks = _figures(model, probes)
    found = {**probes._asdict(), "options": options, "payoffs": payoffs, "marks": marks}
    if model.horizon is not None:
        # A model may state it for its last states alone.
        found["ends"], found["terminal"] = _where_defined(model.terminal, _ends_near(model, probes))
    if policy is not None:
        periods = covered_states(model, probes, policy)
        found["covered"] = _signatures(model, periods, _typical_cost(options, model.sign * payoffs))
    return found


def _ends_near(model: Model, probes: Probes) -> States:
    """The probes, and where they lead: some states are first reached at the horizon."""
    found = [probes.states]
    if model.as_factored() is None:
        latest = probes.times == (t := int(probes.times.max()))
        actions = None if probes.actions is None else probes.actions[latest]
        states, actions = _allowed(model, probes.states[latest], actions, t)[1:]
        after = model.list_transitions(states, actions, t).next_states if len(states) else states
        after = np.unique(after, axis=0)
        found.append(after[:: len(after) // _MOST_ENDS + 1])
    return np.unique(np.concatenate(found), axis=0)


def first_unequal(now: FloatArray, before: FloatArray, floor: float | None = None) -> int | None:
    """Where they first differ by more than rounding. `floor` is by default set by their size."""
    if floor is None:
        floor = 1e-14 * float(np.abs(before[np.isfinite(before)]).max(initial=0))
    close = np.isclose(now, before, _TOLERANCE, floor, equal_nan=True)
    return None if close.all() else int(np.argmin(close))


@one_call()
def difference(model: Model, saved: Stored) -> str | None:
    """The first thing in which a model of the right outline is not as in this `fingerprint`."""
    states = saved.array("states", [None, model.dimension], "if")
    times = saved.integers("times", [len(states)], 0, (model.horizon or 1) - 1)
    shape = len(states), model.action_size
    actions = saved.integers("actions", shape) if saved.has("actions") else None
    if actions is not None and model.has_dynamics:
        return "it lists its actions, which the saved model could not"
    options = saved.integers("options", [None, None])
    payoffs, marks = (saved.floats(key, [len(options)], False) for key in ("payoffs", "marks"))
    ends = saved.array("ends", [None, model.dimension], "if") if model.horizon else states[:0]
    terminal = saved.floats("terminal", [len(ends)]) if model.horizon else np.zeros(0)
    try:
        states = model.as_states(states)
        found, now_paid, now_marked = _figures(model, Probes(times, states, actions))
        final = model.terminal(ends := model.as_states(ends)) if len(ends) else terminal
    except InputError as error:
        return _failure(error)

    def place(key: IntArray) -> str:
        when = f" at t = {times[key[0]]}" if times.any() else ""
        what = f"option {key[2:].tolist()} of part {key[1]}"
        what = what if model.parts > 1 else f"action {model.action_name(key[2:])}"
        return f"in state {model.state_name(states[key[0]])}{when}, {what}"

    floor = _TOLERANCE * _typical_cost(options, model.sign * payoffs)
    if not np.array_equal(found, options):
        now, before = (set(map(tuple, each.tolist())) for each in (found, options))
        key = min(now ^ before)
        verdict = "is available, and was not" if key in now else "is no longer available"
        return f"{place(np.array(key))} {verdict}"
    if (row := first_unequal(now_marked, marks, _TOLERANCE)) is not None:
        return f"{place(found[row])} has other next states or other probabilities"
    if (row := first_unequal(now_paid, payoffs, floor)) is not None:
        figures = f"{now_paid[row]:.10g}, not {payoffs[row]:.10g}"
        return f"{place(found[row])} has an expected {model.payoff} of {figures}"
    if (row := first_unequal(final, terminal, floor)) is not None:
        figures = f"{final[row]:.10g}, not {terminal[row]:.10g}"
        return f"the terminal value of state {model.state_name(ends[row])} is {figures}"
    return _signature_difference(model, saved.section("covered")) if saved.has("covered") else None
