"""Solve a model whose states have been listed, by the method for its criterion."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lpadp.exact import steps
from lpadp.exact.horizon import solve_horizon
from lpadp.exact.iteration import (
    FiniteAnswer,
    FiniteProblem,
    Limits,
    Step,
    quiet_overflow,
    require_finite,
)
from lpadp.exact.lattice import Stages, stages_of
from lpadp.exact.numbering import Schedule, Space
from lpadp.exact.residual_proofs import solve_average, solve_discounted
from lpadp.exact.solution import ExactSolution, TablePolicy, TableValue
from lpadp.exact.table import OptionTable
from lpadp.mdp.model import Model
from lpadp.mdp.solution import Formulation, Occupancy, Solution
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import SolveError
from lpadp.runtime.files import PathLike
from lpadp.runtime.time_limits import until_stopped

Initial = Callable[[Space], FloatArray]
"""Gives values to start from, as costs."""


@dataclass(frozen=True)
class Algorithm:
    name: str
    step: Callable[[], Step]
    """After an LP, it mends what the LP's tolerances left short of the bound."""
    stores_matrix: bool = False
    dual: bool | None = None
    """Which LP goes first, if any."""
    initial: Initial | None = None


ALGORITHMS = {
    "auto": Algorithm("adaptive policy iteration", steps.Adaptive),
    "value-iteration": Algorithm("value iteration", lambda: steps.value_iteration),
    "policy-iteration": Algorithm("policy iteration", steps.PolicyEvaluation),
    "modified-policy-iteration": Algorithm("modified policy iteration", steps.Sweeps, True),
    "primal-lp": Algorithm("the primal LP", steps.PolicyEvaluation, True, dual=False),
    "dual-lp": Algorithm("the dual LP", steps.PolicyEvaluation, True, dual=True),
}


def _total(
    model: Model, space: Space, table: OptionTable, algorithm: Algorithm, limits: Limits
) -> FiniteAnswer:
    from lpadp.exact.shortest_path import ProperProblem, solve_shortest_path

    proper = ProperProblem(model, space, table, limits.budget)
    values = None
    if algorithm.dual is not None:
        from lpadp.exact.linear_programs import program_values

        values = program_values(proper.table, model.criterion, algorithm.dual, limits.budget)
    elif algorithm.initial is not None:
        values = np.zeros(proper.table.count)
        values[proper.groups] = algorithm.initial(space)
        values[0] = 0.0
    return proper.lifted(solve_shortest_path(proper.table, values, algorithm.step(), limits))


def solve_without_horizon(
    model: Model, space: Space, problem: FiniteProblem, algorithm: Algorithm, limits: Limits
) -> FiniteAnswer:
    if model.criterion.kind == "total":
        return _total(model, space, problem.listed(), algorithm, limits)
    values = np.zeros(space.count) if algorithm.initial is None else algorithm.initial(space)
    if algorithm.dual is not None:
        from lpadp.exact.linear_programs import program_values

        values = program_values(problem.listed(), model.criterion, algorithm.dual, limits.budget)
    if model.criterion.kind == "average":
        answer = solve_average(problem, values, algorithm.step(), limits)
        answer.values -= answer.values[space.number(model.start)]
    else:
        answer = solve_discounted(problem, model.discount, values, algorithm.step(), limits)
    require_finite(answer.values)
    if answer.gains is not None:
        require_finite(answer.gains)
    return answer


def _occupancy(
    model: Model, spaces: list[Space], stage: Stages, actions: IntArray
) -> Occupancy | None:
    """The policy's, from a uniform start. An LP's own is only as good as its tolerances."""
    from lpadp.exact.linear_programs import AllPairs

    with contextlib.suppress(SolveError):  # The solution stands without it.
        pairs, count = AllPairs(model, spaces, stage, []), spaces[0].count
        return pairs.listed(pairs.occupancy(pairs.following(actions), np.full(count, 1 / count)))
    return None


@dataclass(frozen=True, eq=False)
class _LazyExport:
    """It imports the LP's code only when asked, which keeps that out of a solve's start-up."""

    model: Model
    spaces: list[Space]
    policy: TablePolicy

    def _export(self) -> Formulation:
        from lpadp.exact.linear_programs import OccupancyExport

        return OccupancyExport(self.model, self.spaces, self.policy, [])

    def to_pyomo(self) -> Any:
        return self._export().to_pyomo()

    def write(self, path: PathLike) -> None:
        self._export().write(path)

    def solve_changed(self, block: Any, time_limit: float | None) -> Solution:
        return self._export().solve_changed(block, time_limit)


@quiet_overflow
def solve_finite(
    model: Model, spaces: list[Space], algorithm: Algorithm, limits: Limits
) -> ExactSolution:
    space, kind, budget, name = spaces[0], model.criterion.kind, limits.budget, algorithm.name
    stage, floor = stages_of(model, spaces, budget, keeps_all=algorithm.dual is not None), -np.inf
    if kind == "finite":
        answer = solve_horizon(model, spaces, stage, algorithm.dual, limits)
        name = "backward induction" if algorithm.dual is None else name
    else:
        problem = stage(0).listed() if kind == "total" or algorithm.stores_matrix else stage(0)
        answer = solve_without_horizon(model, space, problem, algorithm, limits)
        if isinstance(problem, OptionTable) and problem.costs.min() >= 0:
            floor = 0.0

    start, sign, gains = space.number(model.start), model.sign, answer.gains
    figure, least = answer.at(start), answer.least_at(start)
    errors = 0.0 if answer.errors is None else answer.errors
    differ = gains is not None and (gains - errors).max() > (gains + errors).min()
    occupancy = None
    with until_stopped() as ending:
        if algorithm.dual is not None and not differ:
            occupancy = _occupancy(model, spaces, stage, answer.actions)
    if sign < 0:
        np.subtract(0.0, answer.values, out=answer.values)
    schedule = Schedule(spaces)
    policy = TablePolicy(model, schedule, answer.actions)
    return ExactSolution(
        model=model,
        method="exact",
        algorithm=name,
        status=answer.status if ending.status == "solved" else ending.status,
        value=TableValue(model, schedule, answer.values),
        policy=policy,
        formulation=_LazyExport(model, spaces, policy),
        occupancy=occupancy,
        seconds=budget.elapsed,
        iterations=answer.rounds,
        history=budget.trace("Bellman residual", is_error=True),
        gain=sign * float(figure) if kind == "average" and answer.status == "solved" else None,
        gains=sign * gains if gains is not None and differ else None,
        bound=None if least is None else sign * max(least, floor) + 0.0,
        error_bound=None if answer.error is None else float(answer.error),
    )
