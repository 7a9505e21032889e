"""What a file holds in place of a user's own function: its table, or enough to recognise it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lpadp.mdp.enumeration import listed_states
from lpadp.mdp.hooks import offers
from lpadp.mdp.model import Model
from lpadp.mdp.policy import randomises, remembers
from lpadp.mdp.storing import FunctionTable, Given, Stored, kind_of
from lpadp.mdp.user_calls import BatchFunction
from lpadp.runtime.arrays import States, as_points
from lpadp.runtime.errors import InputError
from lpadp.runtime.time_limits import Budget
from lpadp.saving.fingerprint import first_unequal
from lpadp.saving.models import Unmatched
from lpadp.saving.probes import COVER_SECONDS

_MOST_STATES = 250_000
_MOST_ENTRIES = 20_000_000
_SAMPLED_STATES = 256
_ROLES = {"value": "value function", "cost": "second cost"}


def _name_of(thing: object) -> str:
    return str(getattr(thing, "__name__", type(thing).__name__))


def _answer(
    function: Any, role: str, arguments: Sequence[NDArray[Any]], t: int | None
) -> NDArray[Any]:
    """The result of calling it as its role is called."""
    if role == "policy":
        function = getattr(function, "action_probabilities", function)
    if t is not None and role == "value":
        return np.asarray(function(*(each.copy() for each in arguments), t))
    horizon = None if t is None else t + 1
    result = BatchFunction(function, horizon, len(arguments))(*arguments, t=t or 0)
    return np.asarray(result.toarray() if hasattr(result, "toarray") else result)  # If sparse.


def _agree(one: NDArray[Any], other: NDArray[Any]) -> bool:
    if one.size != other.size or one.shape[:1] != other.shape[:1]:
        return False
    if {one.dtype.kind, other.dtype.kind} <= set("biuf"):
        return first_unequal(one.ravel().astype(float), other.ravel().astype(float)) is None
    return np.array_equal(one.ravel().astype(str), other.ravel().astype(str))


def _times(model: Model, given: Given) -> Sequence[int | None]:
    is_timed = model.horizon is not None and given.role in ("value", "policy", "cost")
    return range(model.horizon or 1) if is_timed else [None]


def tabulated(model: Model, given: Given) -> FunctionTable | None:
    """None if the states cannot be listed, or if the answers depend on more than the state."""
    box, thing, times = model.box or model.outer_box, given.thing, _times(model, given)
    if box is None or (box.size > _MOST_STATES and not model.is_numbered):
        return None
    is_varying = randomises(thing) or remembers(thing)
    if is_varying or given.role == "cost" or offers(model, "post_decision"):
        return None
    try:
        width = _answer(thing, given.role, [model.start[None]], times[0]).size
        if width * box.size * len(times) > _MOST_ENTRIES:
            return None
        if (states := listed_states(model, box.size, Budget(COVER_SECONDS))) is None:
            return None
        rows = [_answer(thing, given.role, [states], t) for t in times]
        again = _answer(thing, given.role, [states], times[0])
        if given.role == "value" and model.horizon is not None:
            rows.append(np.reshape(model.terminal(states), again.shape))
        table = np.stack(rows)
    except Exception:  # It may be stated only for the states that the start leads to.
        return None
    fits = table.dtype.kind in "biufU" and table.shape[1:2] == (len(states),)
    found = FunctionTable(model, table, _name_of(thing), None if model.box else states)
    return found if fits and _agree(rows[0], again) else None


def _inputs(model: Model, given: Given, states: States) -> list[list[NDArray[Any]]]:
    """The arguments that it may take. A function of post-decision states takes no others."""
    states = states[:: 1 + len(states) // _SAMPLED_STATES]
    inputs = [[states], [model.start[None]]]
    if given.role == "cost" or offers(model, "post_decision"):
        with contextlib.suppress(InputError):
            choices = model.list_choices(states)
            firsts = np.cumsum(sizes := choices.sizes()) - sizes.ravel()
            owners = choices.owners
            actions = choices.within(choices.labels[firsts].reshape(len(states), -1))
            some = slice(None, None, 1 + len(owners) // (8 * _SAMPLED_STATES))
            before, actions = states[owners[some]], actions[some].copy()
            if offers(model, "post_decision") and given.role != "cost":
                return [*inputs, [as_points(model.post_decision(before, actions, 0), "states")]]
            return [[before, model.for_user(actions)]]
    return inputs


def description(model: Model, given: Given, states: States) -> dict[str, Any]:
    """Its name, and its answers at some of `states` where they are the same every time."""
    if given.role == "store":
        raise InputError(
            f"this solution keeps its values in a {_name_of(given.thing)} store, which is not "
            f"data, and the states of {model.name} cannot be listed in its place; to save a "
            "solution, learn on a basis or in one of the built-in tables"
        )
    calls, times = [], _times(model, given)
    for arguments in _inputs(model, given, states):
        for t in dict.fromkeys([times[0], times[len(times) // 2], times[-1]]):
            with contextlib.suppress(Exception):
                first, second = (_answer(given.thing, given.role, arguments, t) for _ in range(2))
                if _agree(first, second):
                    result = first if first.dtype.kind in "biuf" else first.astype(str)
                    calls.append({"arguments": arguments, "t": t, "result": result})
    return {"role": given.role, "name": _name_of(given.thing), "calls": calls}


def _is_described(function: object, saved: Stored) -> bool:
    """Whether it gives the answers in this `description` or, if there are none, has its name."""
    calls = [each.section("calls") for each in saved.each("calls")]
    for call in calls:
        arguments = [each.array("arguments") for each in call.each("arguments")]
        t, role = call.whole("t") if call.has("t") else None, saved.get("role", str)
        result = call.array("result", kinds="biufU")
        try:
            if not _agree(_answer(function, role, arguments, t), result):
                return False
        except Exception:
            return False
    return bool(calls) or _name_of(function) == saved.get("name", str)


def _functions_within(data: Any, dimension: int) -> Iterator[Any]:
    """The user's functions within some pieces."""
    if isinstance(data, Given):
        data = data.piece(dimension)
        if not kind_of(data):
            yield data
    if kind_of(data) and not isinstance(data, Model):
        data = data.stored()
    if isinstance(data, list | dict):
        for each in data.values() if isinstance(data, dict) else data:
            yield from _functions_within(each, dimension)


def _suggested(model: Model, winner: object) -> Iterator[Any]:
    """The functions in what the model itself suggests, which its user need not give again."""
    from lpadp.alp.suggestion import suggestion_for
    from lpadp.improvement.hints import hints_for
    from lpadp.learning.approximation import store_for

    rules = model.heuristics()
    yield from (rules[name] for name in sorted(rules, key=lambda name: name != winner))
    stores = [store_for(model, None, after) for after in (False, True)]
    parts = [*stores, suggestion_for(model).basis, *hints_for(model).bases]
    yield from _functions_within([Given(part, "function") for part in parts], model.dimension)


def recognised(saved: Stored, given: list[Any], winner: object) -> Any:
    """The function that fits a `description`, among those `given` or else the model's own.

    Failing those, its table will do, unless one of that name was given and behaves differently.
    """
    model, name, role = saved.solved, saved.get("name", str), saved.get("role", str)
    within = _functions_within([Given(each, "function") for each in given], model.dimension)
    for function in sorted([*given, *within], key=lambda each: _name_of(each) != name):
        if _is_described(function, saved):
            return function
    with contextlib.suppress(InputError):
        for function in _suggested(model, winner):
            if _is_described(function, saved):
                return function
    if saved.has("table") and name not in map(_name_of, given):
        return saved.get("table", FunctionTable)
    advice = (
        "none of the functions given has the same results"
        if given
        else "give it, as in load_solution(path, model, functions=[...])"
    )
    raise Unmatched(f"it needs the {_ROLES.get(role, role)} {name!r}, which is not data; {advice}")
