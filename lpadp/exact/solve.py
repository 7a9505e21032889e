"""The entry point of exact dynamic programming."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from lpadp.exact.criteria import ALGORITHMS, Algorithm, Initial, solve_finite
from lpadp.exact.iteration import Limits
from lpadp.exact.numbering import Space
from lpadp.exact.solution import ExactSolution
from lpadp.exact.tabulate import schedule_of
from lpadp.mdp.box import Box
from lpadp.mdp.kinds.truncated import Truncation, as_box, cut_faces, truncated
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.second_costs import CostBudget, as_list
from lpadp.mdp.solution import Solution
from lpadp.runtime.arrays import FloatArray
from lpadp.runtime.errors import InputError, SolveError, positive_number, suggestion, whole_number
from lpadp.runtime.time_limits import Budget, OutOfTime, ProgressCallback, stoppable

_FINITE_TOLERANCE = 1e-6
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
    model: Model, box: Box | None, budgets: list[Any], algorithm: Algorithm, limits: Limits
) -> Solution:
    from lpadp.exact.cost_budgets import solve_constrained

    if not all(isinstance(each, CostBudget) for each in budgets):
        raise InputError("the constraints of an exact solve must each be an lpadp.CostBudget")
    finite = model if box is None else truncated(model, box)
    if (spaces := schedule_of(finite, limits.budget)) is None:
        raise InputError(
            f"a budget needs a finite model; cut {model.name} off with box=, or use solve_alp"
        )
    found = solve_constrained(finite, spaces, budgets, algorithm, limits)
    if box is None or not cut_faces(model, finite).any():
        return found
    return replace(
        found,
        status="truncated" if found.status == "solved" else found.status,
        bound=None,
        truncation=Truncation(box, None, np.nan if found.objective is None else found.objective),
    )


def _solve(
    model: Model, box: Box | None, algorithm: Algorithm, limits: Limits, has_tol: bool
) -> ExactSolution:
    try:
        if box is None and (spaces := schedule_of(model, limits.budget)) is not None:
            return solve_finite(model, spaces, algorithm, limits)
    except OutOfTime:
        if model.is_finite:  # Any other may be unbounded, and gets the policy of a box.
            raise
    from lpadp.exact.growth import TOLERANCE, for_uncut, solve_on_box, solve_unbounded

    if box is not None:
        return for_uncut(model, solve_on_box(truncated(model, box), algorithm, limits), box)
    return solve_unbounded(model, algorithm, limits if has_tol else replace(limits, tol=TOLERANCE))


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
@stoppable  # type: ignore[misc]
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
    """The optimal values and policy, to within `tol` × each state's own value, or × a typical
    step's cost where that is larger. Under average cost that guarantee is for the gain.

    An unbounded model is solved on growing boxes until its answer changes by at most `tol`, or on
    `box` alone. Where a box cuts the model off, nothing is proved and the status is "truncated".
    `initial` is a solution, a value function or an array of values to start from.
    `constraints` are budgets on second costs. The best policy may then be randomised.
    """
    budget, algorithm = Budget(time_limit, progress), _algorithm(method)
    require_model(model)
    limits = Limits(
        budget,
        _FINITE_TOLERANCE if tol is None else positive_number("tol", tol, below=1),
        math.inf if max_iterations is None else whole_number("max_iterations", max_iterations),
    )
    box = None if box is None else as_box(model, box)
    if initial is not None:
        algorithm = replace(algorithm, initial=_initial(model, initial))
    try:
        if budgets := as_list(constraints):
            return _solve_within(model, box, budgets, algorithm, limits)
        return _solve(model, box, algorithm, limits, has_tol=tol is not None)
    except OutOfTime:
        raise SolveError(
            f"time ran out before there was any policy for {model.name}; give more time"
        ) from None
