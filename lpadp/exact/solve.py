"""The entry point of exact dynamic programming."""

import math
from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from lpadp.exact.finite import ALGORITHMS, Algorithm, Initial, solve_finite
from lpadp.exact.horizon import schedule_of
from lpadp.exact.iteration import Limits
from lpadp.exact.numbering import Space
from lpadp.exact.result import ExactSolution
from lpadp.exact.tabulate import ListingTimeout
from lpadp.mdp.arrays import FloatArray
from lpadp.mdp.box import Box
from lpadp.mdp.budget import Budget, ProgressCallback
from lpadp.mdp.errors import InputError, positive_number, suggestion, whole_number
from lpadp.mdp.interrupts import watching
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.solution import Solution
from lpadp.mdp.spending import CostBudget, as_list
from lpadp.mdp.truncation import as_box, truncated

FINITE_TOLERANCE, TRUNCATED_TOLERANCE = 1e-6, 5e-4
_SHORT_NAMES = {
    "vi": "value-iteration",
    "pi": "policy-iteration",
    "mpi": "modified-policy-iteration",
    "lp": "primal-lp",
}


def _algorithm(method: str) -> Algorithm:
    name = str(method).casefold().replace("_", "-")
    name = _SHORT_NAMES.get(name, name)
    if name not in ALGORITHMS:
        raise InputError(f"unknown exact method {method!r}; {suggestion(name, ALGORITHMS)}")
    return ALGORITHMS[name]


def _initial(model: Model, given: Any) -> Initial:
    source = given.value if isinstance(given, Solution) else given

    def values(space: Space) -> FloatArray:
        try:
            array = np.array(source(space.states()) if callable(source) else source, np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"initial must give a number for each state: {error}") from error
        if array.shape != (space.count,):
            raise InputError(f"initial must have shape ({space.count},), not {array.shape}")
        return np.where(np.isfinite(array), model.sign * array, 0.0)

    return values


def _solve_within(
    model: Model, budgets: list[Any], algorithm: Algorithm, limits: Limits
) -> Solution:
    from lpadp.exact.constrained import solve_constrained

    if not all(isinstance(each, CostBudget) for each in budgets):
        raise InputError("the constraints of an exact solve must each be an lpadp.CostBudget")
    if (spaces := schedule_of(model, limits.budget)) is None:
        raise InputError(
            f"a budget needs a finite model; cut {model.name} off with box=, or use solve_alp"
        )
    return solve_constrained(model, spaces, budgets, algorithm, limits)


@overload
def solve_exact(
    model: Model, tol: float | None = None, *, constraints: None = None, **options: Any
) -> ExactSolution: ...
@overload
def solve_exact(
    model: Model,
    tol: float | None = None,
    *,
    constraints: CostBudget | Sequence[CostBudget],
    **options: Any,
) -> Solution: ...
@watching()  # type: ignore[misc]
def solve_exact(
    model: Model,
    tol: float | None = None,
    *,
    method: str = "auto",
    initial: Any = None,
    box: Box | ArrayLike | None = None,
    constraints: CostBudget | Sequence[CostBudget] | None = None,
    time_limit: float | None = None,
    max_iterations: int | None = None,
    progress: ProgressCallback | None = None,
) -> Solution:
    """The optimal values and policy, to within `tol` × max(1, max|optimal value|).

    Under average cost that guarantee is for the gain. An unbounded model is solved on growing
    boxes until its answer changes by at most `tol`, with no guarantee, or on `box` alone.
    `initial` is a solution, a value function or an array of values to start from.
    `constraints` are budgets on second costs. The best policy may then be randomised.
    """
    budget, algorithm = Budget(time_limit, progress), _algorithm(method)
    require_model(model)
    limits = Limits(
        budget,
        FINITE_TOLERANCE if tol is None else positive_number("tol", tol, below=1),
        math.inf if max_iterations is None else whole_number("max_iterations", max_iterations),
    )
    if budgets := as_list(constraints):
        return _solve_within(
            model if box is None else truncated(model, box), budgets, algorithm, limits
        )
    start = None if initial is None else _initial(model, initial)
    try:
        if box is None and (spaces := schedule_of(model, budget)) is not None:
            return solve_finite(model, spaces, algorithm, start, limits)
    except ListingTimeout:
        if model.is_finite:  # Any other may be unbounded, and gets the policy of a box.
            raise
    from lpadp.exact.growth import solve_growing, solve_on_box

    if box is not None:
        return solve_on_box(model, as_box(model, box), algorithm, start, limits)[1]
    if tol is None:
        limits.tol = TRUNCATED_TOLERANCE
    return solve_growing(model, algorithm, start, limits)
