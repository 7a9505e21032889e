"""Solve a model whose states have been listed, under its own criterion."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from lpadp.exact import steps
from lpadp.exact.horizon import induct
from lpadp.exact.infinite import solve_average, solve_discounted, typical_step
from lpadp.exact.iteration import ROUNDING, Answer, Limits, Step, quiet_overflow, require_finite
from lpadp.exact.lookup import TablePolicy, TableValue
from lpadp.exact.numbering import Schedule, Space
from lpadp.exact.problem import Problem
from lpadp.exact.solution import ExactSolution, name_states
from lpadp.exact.table import Table
from lpadp.exact.tabulate import problem_of, tabulate
from lpadp.mdp.model import Model
from lpadp.mdp.solution import Formulation, Occupancy, Solution
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import SolveError
from lpadp.runtime.files import PathLike
from lpadp.runtime.time_limits import Budget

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
    model: Model, spaces: list[Space], tables: list[Table], actions: IntArray
) -> Occupancy:
    """The policy's, from a uniform start. An LP's own is only as good as its tolerances."""
    from lpadp.exact import markov

    kind, unhurried = model.criterion.kind, Budget(None)
    now, pieces = np.full(spaces[0].count, 1 / spaces[0].count), []
    cuts = np.cumsum([table.count for table in tables])[:-1]
    for t, (table, own) in enumerate(zip(tables, np.split(actions, cuts), strict=True)):
        moves = table.matrix[table.options_of(own)]
        if kind == "finite":
            weights, now = now, model.discount * now @ moves
        elif kind == "discounted":
            weights = markov.discounted(moves, model.discount, unhurried).solve(now, True)
        else:
            chain = markov.Chain(moves, unhurried)
            weights = chain.visits(now) if kind == "total" else chain.stationary(now)
        used = np.flatnonzero(weights > 0)
        pieces.append((spaces[t].states(used), own[used], weights[used], np.full(len(used), t)))
    states, actions, weights, times = map(np.concatenate, zip(*pieces, strict=True))
    return Occupancy(states, model.for_user(actions), weights, times if model.horizon else None)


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
    values = None
    if algorithm.dual is not None:
        from lpadp.exact.linear import shortest_path_program

        program = shortest_path_program(path.table)
        values = np.append(0.0, program.solve(algorithm.dual, limits.budget))
    elif initial is not None:
        values = np.zeros(path.table.count)
        values[path.groups] = initial(space)
        values[0] = 0.0
    return path.lifted(solve_shortest_path(path.table, values, algorithm.step(), limits))


def _endless(
    model: Model,
    space: Space,
    problem: Problem,
    algorithm: Algorithm,
    initial: Initial | None,
    limits: Limits,
) -> Answer:
    @functools.cache
    def table() -> Table:
        return problem if isinstance(problem, Table) else tabulate(model, space, limits.budget)

    average = model.criterion.kind == "average"
    values = np.zeros(space.count) if initial is None else initial(space)
    if algorithm.dual is not None:
        from lpadp.exact.linear import average_program, discounted_program

        program = (
            average_program(table()) if average else discounted_program(table(), model.discount)
        )
        values = program.solve(algorithm.dual, limits.budget)[: space.count]
    if average:
        answer = solve_average(problem, values, algorithm.step(), limits, table)
        answer.values -= answer.values[space.number(model.start)]
    else:
        answer = solve_discounted(problem, model.discount, values, algorithm.step(), limits, table)
    require_finite(answer.values)
    if answer.gains is not None:
        require_finite(answer.gains)
    return answer


def _first_errors(model: Model, tables: Callable[[int], Table], answer: Answer) -> FloatArray:
    """Each state's rounding at time 0, from an induction that always rounds down."""
    assert model.horizon
    lowest = answer.values[len(answer.values) - tables(model.horizon - 1).width :]
    for t in reversed(range(model.horizon)):
        table = tables(t)
        costs = table.costs * (1 - 2 * ROUNDING * np.sign(table.costs))
        later, lowest = lowest - 2 * ROUNDING * np.abs(lowest), np.zeros(table.count)
        lowered = Table(table.rows, table.starts, costs, width=table.width)
        lowered.backup(later, lowest.copy(), model.discount, lowest, table.no_choices())
    return np.abs(answer.values[: len(lowest)] - lowest)


def _over_horizon(
    model: Model, spaces: list[Space], algorithm: Algorithm, limits: Limits
) -> Answer:
    budget, repeats, horizon = limits.budget, spaces[0] is spaces[-1], len(spaces) - 1

    @functools.lru_cache(1 if algorithm.dual is None else None)
    def built(t: int, is_listed: bool) -> Problem:
        if repeats and not is_listed:
            return problem_of(model, spaces[t], budget, t)
        return tabulate(model, spaces[t], budget, t=t, targets=spaces[t + 1])

    def stage(t: int, is_listed: bool = False) -> Problem:
        return built(0 if repeats and not model.varies_with_time else t, is_listed)

    def table(t: int) -> Table:
        return cast(Table, stage(t, True))

    def is_rough(answer: Answer) -> bool:
        """Whether the one error for all states is too large for some."""
        if answer.error is None:
            return False
        values, needed = np.abs(answer.values[: spaces[0].count]), 2 * answer.error / limits.tol
        return needed > values.min() and needed > typical_step(stage(0), lambda: table(0))

    if algorithm.dual is None:
        answer = induct(model, spaces, stage, budget)
        is_final = isinstance(stage(0), Table) if is_rough(answer) else True
    else:
        from lpadp.exact.linear import horizon_program
        from lpadp.lp.highs import require_room

        count = sum(space.count for space in spaces[:-1])
        require_room(2 * count, 2 * count)  # The least that it can be, known before any table.
        final = model.sign * model.terminal(spaces[-1].states())
        program = horizon_program(list(map(table, range(horizon))), model.discount, final)
        values = np.concatenate([program.solve(algorithm.dual, budget), final])
        answer = induct(model, spaces, table, budget, values)
        if answer.error is not None:
            answer.error += ROUNDING * horizon * np.abs(values).max()
        # The LP leaves the values of states that are never visited undecided.
        is_final = answer.error is not None and not is_rough(answer)
    # A box is swept by differences of values, in which a huge one takes the others' digits.
    if not is_final:
        answer = induct(model, spaces, table, budget)
    if is_rough(answer) and not budget.spent:
        answer.errors = _first_errors(model, table, answer)
    if algorithm.dual is not None:
        tables = list(map(table, range(horizon)))
        answer.occupancy = _occupancy(model, spaces, tables, answer.actions)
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
    else:
        is_listed = kind == "total" or algorithm.stores_matrix
        problem = (tabulate if is_listed else problem_of)(model, space, budget)
        solve = _total if kind == "total" else _endless
        answer = solve(model, space, cast(Table, problem), algorithm, initial, limits)
        if algorithm.dual is not None:
            with contextlib.suppress(SolveError):  # The solution stands without it.
                answer.occupancy = _occupancy(model, spaces, [cast(Table, problem)], answer.actions)

    start, sign, error, gains = space.number(model.start), model.sign, answer.error, answer.gains
    figure, least = answer.at(start), answer.least_at(start)
    if kind != "finite" and least is not None and least < 0 and isinstance(problem, Table):
        least = 0.0 if problem.costs.min() >= 0 else least
    errors = answer.errors if answer.errors is not None else 0.0
    differ = gains is not None and (gains - errors).max() > (gains + errors).min()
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
        bound=None if least is None else sign * least + 0.0,
        error_bound=None if error is None else float(error),
        occupancy=None if differ else answer.occupancy,
    )
