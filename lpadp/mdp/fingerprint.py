"""Telling one model from another by what it does, however its code is written."""

from typing import Any

import numpy as np

from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.box import UNBOUNDED, Box
from lpadp.mdp.calls import one_call
from lpadp.mdp.coverage import covered_states
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.errors import InputError
from lpadp.mdp.factored import FactoredModel
from lpadp.mdp.model import Model
from lpadp.mdp.probes import Probes
from lpadp.mdp.sampled import States
from lpadp.mdp.signatures import (
    TOLERANCE,
    Figures,
    allowed,
    figures_at,
    signature_difference,
    signatures,
    typical_cost,
    where_defined,
)
from lpadp.mdp.storing import Stored, box_data
from lpadp.mdp.transitions import transitions

_MOST_ENDS = 3000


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
    return f"from {tuple(box.lower.tolist())} to ({upper}{',' * (len(box.upper) == 1)})"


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


def order_difference(model: Model, old: Model) -> str | None:
    """A name that both models have, in different places. Solutions go by the place."""
    for key in ("coordinate_names", "part_names", "state_names", "action_names", "labels"):
        places = {name: place for place, name in enumerate(getattr(old, key, None) or ())}
        for place, name in enumerate(getattr(model, key, None) or ()):
            if places.get(name, place) != place:
                return f"{name!r} is number {place + 1} of its kind, and was {places[name] + 1}"
    own, before = (getattr(each, "action_labels", ()) for each in (model, old))
    return None if np.array_equal(own, before) else "its states list their actions in another order"


def _figures(model: Model, probes: Probes) -> Figures:
    times, firsts = np.unique(probes.times, return_index=True)
    pieces = []
    for t, first, end in zip(times.tolist(), firsts, [*firsts[1:], None], strict=True):
        actions = None if probes.actions is None else probes.actions[first:end]
        pieces.append(figures_at(model, probes.states[first:end], actions, t))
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
        found["ends"], found["terminal"] = where_defined(model.terminal, _ends_near(model, probes))
    if policy is not None:
        periods = covered_states(model, probes, policy)
        found["covered"] = signatures(model, periods, typical_cost(options, model.sign * payoffs))
    return found


def _ends_near(model: Model, probes: Probes) -> States:
    """The probes, and where they lead: some states are first reached at the horizon."""
    found = [probes.states]
    if not isinstance(model, FactoredModel):
        latest = probes.times == (t := int(probes.times.max()))
        actions = None if probes.actions is None else probes.actions[latest]
        states, actions = allowed(model, probes.states[latest], actions, t)[1:]
        after = transitions(model, states, actions, t).next_states if len(states) else states
        after = np.unique(after, axis=0)
        found.append(after[:: len(after) // _MOST_ENDS + 1])
    return np.unique(np.concatenate(found), axis=0)


def first_unequal(now: FloatArray, before: FloatArray, floor: float | None = None) -> int | None:
    """Where they first differ by more than rounding. `floor` is by default set by their size."""
    if floor is None:
        floor = 1e-14 * float(np.abs(before[np.isfinite(before)]).max(initial=0))
    close = np.isclose(now, before, TOLERANCE, floor, equal_nan=True)
    return None if close.all() else int(np.argmin(close))


@one_call()
def difference(model: Model, saved: Stored) -> str | None:
    """The first thing in which a model of the right outline is not as in this `fingerprint`."""
    states = saved.array("states", [None, model.dimension], "if")
    times = saved.integers("times", [len(states)], 0, (model.horizon or 1) - 1)
    shape = len(states), model.action_size
    actions = saved.integers("actions", shape) if saved.has("actions") else None
    options = saved.integers("options", [None, None])
    payoffs, marks = (saved.floats(key, [len(options)], False) for key in ("payoffs", "marks"))
    ends = saved.array("ends", [None, model.dimension], "if") if model.horizon else states[:0]
    terminal = saved.floats("terminal", [len(ends)]) if model.horizon else np.zeros(0)
    try:
        states = model.as_states(states)
        found, now_paid, now_marked = _figures(model, Probes(times, states, actions))
        final = model.terminal(ends := model.as_states(ends)) if len(ends) else terminal
    except InputError as error:
        return f"it fails where the saved model did not ({error})"

    def place(key: IntArray) -> str:
        when = f" at t = {times[key[0]]}" * bool(times.any())
        what = f"option {key[2:].tolist()} of part {key[1]}"
        what = what if model.parts > 1 else f"action {model.action_name(key[2:])}"
        return f"in state {model.state_name(states[key[0]])}{when}, {what}"

    floor = TOLERANCE * typical_cost(options, model.sign * payoffs)
    if not np.array_equal(found, options):
        now, before = (set(map(tuple, each.tolist())) for each in (found, options))
        key = min(now ^ before)
        verdict = "is available, and was not" if key in now else "is no longer available"
        return f"{place(np.array(key))} {verdict}"
    if (row := first_unequal(now_marked, marks, TOLERANCE)) is not None:
        return f"{place(found[row])} has other next states or other probabilities"
    if (row := first_unequal(now_paid, payoffs, floor)) is not None:
        figures = f"{now_paid[row]:.10g}, not {payoffs[row]:.10g}"
        return f"{place(found[row])} has an expected {model.payoff} of {figures}"
    if (row := first_unequal(final, terminal, floor)) is None:
        return (
            signature_difference(model, saved.section("covered")) if saved.has("covered") else None
        )
    figures = f"{final[row]:.10g}, not {terminal[row]:.10g}"
    return f"the terminal value of state {model.state_name(ends[row])} is {figures}"
