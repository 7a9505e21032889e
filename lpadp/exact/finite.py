"""Solve a model whose states have been listed, under its own criterion."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lpadp.exact import steps
from lpadp.exact.horizon import induct
from lpadp.exact.infinite import solve_average, solve_discounted
from lpadp.exact.iteration import Answer, Limits, Step, quiet_overflow, require_finite
from lpadp.exact.lookup import TablePolicy, TableValue
from lpadp.exact.numbering import Schedule, Space
from lpadp.exact.problem import Problem
from lpadp.exact.result import ExactSolution, name_states
from lpadp.exact.table import Table
from lpadp.exact.tabulate import problem_of, tabulate
from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.files import PathLike
from lpadp.mdp.formulation import Formulation
from lpadp.mdp.model import Model
from lpadp.mdp.solution import Occupancy, Solution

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


ALGORITHMS = {
    "auto": Algorithm("adaptive policy iteration", steps.Adaptive),
    "value-iteration": Algorithm("value iteration", lambda: steps.value_iteration),
    "policy-iteration": Algorithm("policy iteration", steps.Evaluation),
    "modified-policy-iteration": Algorithm("modified policy iteration", steps.Sweeps, True),
    "primal-lp": Algorithm("the primal LP", steps.Evaluation, True, dual=False),
    "dual-lp": Algorithm("the dual LP", steps.Evaluation, True, dual=True),
}


def _occupancy(
    model: Model, space: Space, table: Table, options: IntArray, weights: FloatArray
) -> Occupancy:
    used = (weights > 0) & (options >= 0)
    actions = model.for_user(table.option_actions(options[used]))
    return Occupancy(space.states(table.owners[options[used]]), actions, weights[used])


def _total(
    model: Model,
    space: Space,
    table: Table,
    algorithm: Algorithm,
    initial: Initial | None,
    limits: Limits,
) -> Answer:
    from lpadp.exact.total import ShortestPath, solve_shortest_path

    path = ShortestPath(
        table, limits, model.payoff, lambda m: name_states(model, space.states()[m])
    )
    values = occupancy = None
    if algorithm.dual is not None:
        from lpadp.exact.linear import shortest_path_program

        program = shortest_path_program(path.table)
        values, weights = program.solve(algorithm.dual, limits.budget)
        values, options = np.append(0.0, values), path.origins[program.options]
        occupancy = _occupancy(model, space, table, options, weights / space.count)
    elif initial is not None:
        values = np.zeros(path.table.count)
        values[path.groups] = initial(space)
        values[0] = 0.0
    answer = path.lifted(solve_shortest_path(path.table, values, algorithm.step(), limits))
    answer.occupancy = occupancy
    return answer


def _endless(
    model: Model,
    space: Space,
    problem: Problem,
    algorithm: Algorithm,
    initial: Initial | None,
    limits: Limits,
) -> Answer:
    def table() -> Table:
        return problem if isinstance(problem, Table) else tabulate(model, space, limits.budget)

    average, occupancy = model.criterion.kind == "average", None
    values = np.zeros(space.count) if initial is None else initial(space)
    if algorithm.dual is not None:
        from lpadp.exact.linear import average_program, discounted_program

        program = (
            average_program(table()) if average else discounted_program(table(), model.discount)
        )
        values, weights = program.solve(algorithm.dual, limits.budget)
        values, weights = values[: space.count], weights / program.relevance.sum()
        occupancy = _occupancy(model, space, table(), program.options, weights)
    if average:
        answer = solve_average(problem, values, algorithm.step(), limits, table)
        answer.values -= answer.values[space.number(model.start)]
    else:
        answer = solve_discounted(problem, model.discount, values, algorithm.step(), limits)
    require_finite(answer.values)
    if answer.gains is not None:
        require_finite(answer.gains)
    answer.occupancy = occupancy
    return answer


def _over_horizon(
    model: Model, spaces: list[Space], algorithm: Algorithm, limits: Limits
) -> Answer:
    budget, repeats = limits.budget, spaces[0] is spaces[-1]

    @functools.lru_cache(1)
    def built(t: int) -> Problem:
        if repeats and algorithm.dual is None:
            return problem_of(model, spaces[t], budget, t)
        return tabulate(model, spaces[t], budget, t=t, targets=spaces[t + 1])

    def stage(t: int) -> Problem:
        return built(0 if repeats and not model.varies_with_time else t)

    if algorithm.dual is None:
        return induct(model, spaces, stage, budget)
    from lpadp.exact.linear import horizon_program
    from lpadp.lp.highs import require_room

    count = sum(space.count for space in spaces[:-1])
    require_room(2 * count, 2 * count)  # The least that it can be, known before any table.
    tables = [table for t in range(len(spaces) - 1) if isinstance(table := stage(t), Table)]
    final = model.sign * model.terminal(spaces[-1].states())
    program = horizon_program(tables, model.discount, final)
    values, weights = program.solve(algorithm.dual, budget)
    answer = induct(model, spaces, tables.__getitem__, budget, np.concatenate([values, final]))
    size = max(np.abs(values[: spaces[0].count]).max(), 1)
    if answer.error is None or 2 * answer.error > limits.tol * size:
        # The LP leaves the values of states that are never visited undecided.
        answer = induct(model, spaces, tables.__getitem__, budget)
    cuts = np.cumsum([np.count_nonzero(table.costs < np.inf) for table in tables])[:-1]
    pieces = np.split(program.options, cuts), np.split(weights / spaces[0].count, cuts)
    each = [_occupancy(model, *given) for given in zip(spaces, tables, *pieces, strict=False)]
    times = np.repeat(np.arange(len(each)), [len(one.weights) for one in each])
    fields = ((one.states, one.actions, one.weights) for one in each)
    states, actions, weights = map(np.concatenate, zip(*fields, strict=True))
    answer.occupancy = Occupancy(states, actions, weights, times)
    return answer


@quiet_overflow
def solve_tables(
    model: Model,
    spaces: list[Space],
    tables: list[Table],
    algorithm: Algorithm,
    initial: Initial | None,
    limits: Limits,
) -> Answer:
    """Solve given tables, one for each period, under the model's criterion."""
    if model.horizon:
        return induct(model, spaces, tables.__getitem__, limits.budget)
    solve = _total if model.criterion.kind == "total" else _endless
    return solve(model, spaces[0], tables[0], algorithm, initial, limits)


@dataclass(frozen=True, eq=False)
class _Formulation:
    """It imports the LP's code only when asked, which keeps that out of a solve's start-up."""

    model: Model
    spaces: list[Space]
    policy: TablePolicy

    def _export(self) -> Formulation:
        from lpadp.exact.occupancy import OccupancyExport

        return OccupancyExport(self.model, self.spaces, self.policy, [])

    def to_pyomo(self) -> Any:
        return self._export().to_pyomo()

    def write(self, path: PathLike) -> None:
        self._export().write(path)

    def solve_changed(self, block: Any, time_limit: float | None) -> Solution:
        return self._export().solve_changed(block, time_limit)


@quiet_overflow
def solve_finite(
    model: Model, spaces: list[Space], algorithm: Algorithm, initial: Initial | None, limits: Limits
) -> ExactSolution:
    space, kind, budget, name = spaces[0], model.criterion.kind, limits.budget, algorithm.name
    if kind == "finite":
        answer = _over_horizon(model, spaces, algorithm, limits)
        name = "backward induction" if algorithm.dual is None else name
    elif kind == "total":
        answer = _total(model, space, tabulate(model, space, budget), algorithm, initial, limits)
    else:
        problem = (tabulate if algorithm.stores_matrix else problem_of)(model, space, budget)
        answer = _endless(model, space, problem, algorithm, initial, limits)

    start, sign, error, gains = space.number(model.start), model.sign, answer.error, answer.gains
    figure = answer.at(start)
    differ = gains is not None and len(gains) > 1 and np.ptp(gains) > 2 * (error or 0)
    if sign < 0:
        np.subtract(0.0, answer.values, out=answer.values)
    schedule = Schedule(spaces)
    policy = TablePolicy(model, schedule, answer.actions)
    return ExactSolution(
        model=model,
        method="exact",
        algorithm=name,
        status=answer.status,
        value=TableValue(model, schedule, answer.values),
        policy=policy,
        formulation=_Formulation(model, spaces, policy),
        seconds=budget.elapsed,
        iterations=answer.rounds,
        history=budget.trace("Bellman residual", is_error=True),
        gain=sign * float(figure) if kind == "average" and answer.status == "solved" else None,
        gains=sign * gains if gains is not None and differ else None,
        bound=None if error is None else sign * float(figure - error),
        error_bound=None if error is None else float(error),
        occupancy=None if differ else answer.occupancy,
    )
