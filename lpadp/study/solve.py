"""One entry point for every method."""

from collections.abc import Callable
from typing import Any

from lpadp.mdp.budget import ProgressCallback
from lpadp.mdp.errors import InputError, suggestion
from lpadp.mdp.model import Model
from lpadp.mdp.solution import Solution

# Each method is imported when it is used, which keeps the others out of a command's start-up.


def _by_alp(model: Model, **options: Any) -> Solution:
    from lpadp.alp.solve import solve_alp
    from lpadp.alp.suggestion import suggestion_for

    if model.criterion.kind == "average":
        options.setdefault("discount", suggestion_for(model).discount)
    return solve_alp(model, **options)


METHODS: dict[str, Callable[..., Solution]] = {"alp": _by_alp}


def _choose_method(model: Model) -> str:
    return "alp"


def method_named(method: str) -> str:
    known = ["auto", *METHODS]
    if str(method).casefold() not in known:
        raise InputError(f"unknown method {method!r}; {suggestion(str(method), known)}")
    return method.casefold()


def solve(
    model: Model,
    method: str = "auto",
    *,
    time_limit: float | None = None,
    seed: int = 0,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> Solution:
    """Find a policy with the model's own settings. `options` go to the method."""
    name = method_named(method)
    solver = METHODS[_choose_method(model) if name == "auto" else name]
    return solver(model, time_limit=time_limit, seed=seed, progress=progress, **options)
