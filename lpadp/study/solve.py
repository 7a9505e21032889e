"""One entry point for every method."""

from typing import Any

from lpadp.mdp.budget import ProgressCallback
from lpadp.mdp.errors import InputError, suggestion
from lpadp.mdp.methods import Method, own_methods
from lpadp.mdp.model import Model
from lpadp.mdp.solution import Solution

# Each method is imported when it is used, which keeps the others out of a command's start-up.


def _by_alp(model: Model, **options: Any) -> Solution:
    from lpadp.alp.solve import solve_alp
    from lpadp.alp.suggestion import suggestion_for

    if model.criterion.kind == "average":
        options.setdefault("discount", suggestion_for(model).discount)
    return solve_alp(model, **options)


METHODS: dict[str, Method] = {"alp": _by_alp}


def methods_for(model: Model) -> dict[str, Method]:
    """The methods for any model, and those of its family."""
    return METHODS | own_methods(model)


def _choose_method(model: Model) -> str:
    return next(iter(own_methods(model)), "alp")


def method_named(model: Model, method: str) -> str:
    known = ["auto", *methods_for(model)]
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
    name = method_named(model, method)
    solver = methods_for(model)[_choose_method(model) if name == "auto" else name]
    return solver(model, time_limit=time_limit, seed=seed, progress=progress, **options)
