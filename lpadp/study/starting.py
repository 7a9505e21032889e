"""An earlier solution, as the start of a new solve."""

import os
from typing import Any

from lpadp.basis.value import LinearValue
from lpadp.mdp.errors import InputError
from lpadp.mdp.model import Model
from lpadp.mdp.solution import Solution
from lpadp.simulation.policies import greedy
from lpadp.study.proofs import with_tightest

_OPTION = {
    "auto": "start",
    "exact": "initial",
    "aggregation": "baseline",
    "bellman": "start",
    "improvement": "start",
}


def start_option(model: Model, method: str, start: Any) -> dict[str, Any]:
    """The keyword that gives a solution, or a saved one's path, to a method."""
    if isinstance(start, str | os.PathLike):
        from lpadp.formats.solutions import read_solution

        start = _moved(read_solution(start, model, (), changed=True), model)
    elif not isinstance(start, Solution):
        return {"start": start}  # Some methods take policies or parameters.
    elif start.model is not model:
        start = _moved(start, model)
    if method not in _OPTION:
        raise InputError(
            f"the method {method!r} cannot begin from a solution; use one of {', '.join(_OPTION)}"
        )
    return {_OPTION[method]: start}


def _moved(start: Solution, model: Model) -> Solution:
    """A weighted sum of features holds beyond the old model's box too, as for a new capacity."""
    try:
        return start.for_model(model)
    except InputError:
        is_alike = (start.model.dimension, start.model.sense) == (model.dimension, model.sense)
        if not (is_alike and isinstance(start.value, LinearValue)):
            raise
    kept = {key: getattr(start, key) for key in ("method", "status", "seconds", "iterations")}
    return Solution(model=model, value=start.value, policy=greedy(model, start.value), **kept)


def unless_unmeasured(found: Solution | None, start: Solution, seconds: float) -> Solution:
    """After Ctrl-C the start stands, unless a race has set what was found beside it."""
    if found is not None and hasattr(found, "attempts"):
        return found
    kept = Solution(
        model=start.model,
        method="start",
        status="interrupted",
        value=start.value,
        policy=start.policy,
        weights=start.weights,
        seconds=seconds,
        iterations=0,
    )
    return with_tightest(kept, [] if found is None or found.prices is not None else [found])
