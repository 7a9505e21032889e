"""An earlier solution, as the start of a new solve."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from lpadp.basis.value import LinearValue
from lpadp.exact.lookup import TablePolicy, TableValue
from lpadp.mdp.box import Box
from lpadp.mdp.model import Model
from lpadp.mdp.solution import Solution
from lpadp.runtime.errors import InputError
from lpadp.saving.fingerprint import order_difference
from lpadp.simulation.policies import greedy
from lpadp.study.methods import method_named, methods_for
from lpadp.study.proofs import with_tightest


def start_option(model: Model, method: str, start: Any) -> dict[str, Any]:
    """The keyword that gives a solution, or a saved one's path, to a method."""
    option = method_named(model, method).start_option
    if isinstance(start, str | os.PathLike):
        from lpadp.saving.solutions import read_solution

        start = _moved(read_solution(start, model, (), changed=True), model)
    elif not isinstance(start, Solution):
        return {option or "start": start}  # Some methods take policies or parameters.
    elif start.model is not model:
        start = _moved(start, model)
    if option is None:
        others = ", ".join(name for name, each in methods_for(model).items() if each.start_option)
        raise InputError(f"the method {method!r} cannot begin from a solution; use one of {others}")
    return {option: start}


def _moved(start: Solution, model: Model) -> Solution:
    """On a model with other states, as for a new capacity, the values are carried on."""
    old, value, policy = start.model, start.value, start.policy
    facts = ("dimension", "sense", "horizon", "action_shape")
    is_alike = all(getattr(old, key) == getattr(model, key) for key in facts)
    if not is_alike or model.is_numbered or order_difference(model, old):
        return start.for_model(model)
    # These class tests choose the data to carry: a table by state, or else weights.
    if isinstance(value, TableValue) and isinstance(policy, TablePolicy):
        spaces = {id(space): space for space in value.schedule.spaces}.values()
        listed = np.concatenate([space.states() for space in spaces])
        box = value.trusted or Box(listed.min(axis=0), listed.max(axis=0))
        value = TableValue(model, value.schedule, value.table, box)
        policy = TablePolicy(model, policy.schedule, policy.table, box)
    else:
        try:
            return start.for_model(model)
        except InputError:
            if not isinstance(value, LinearValue):
                raise
            policy = greedy(model, value)
    return replace(_as_start(start, 0.0), model=model, value=value, policy=policy)


def _as_start(start: Solution, seconds: float) -> Solution:
    kept = {key: getattr(start, key) for key in ("model", "status", "value", "policy", "weights")}
    return Solution(method="start", seconds=seconds, iterations=0, **kept)


def unless_unmeasured(found: Solution | None, start: Solution, seconds: float) -> Solution:
    """After Ctrl-C the start stands, unless a race has set what was found beside it."""
    if found is not None and found.winner is not None:
        return found
    kept = replace(_as_start(start, seconds), status="interrupted")
    return with_tightest(kept, [] if found is None or found.prices is not None else [found])
