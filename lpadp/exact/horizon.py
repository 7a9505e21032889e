"""Finite horizons, by backward induction."""

import contextlib
from dataclasses import replace

import numpy as np

from lpadp.exact.iteration import ROUNDING, FiniteAnswer, Limits, overflow, require_finite
from lpadp.exact.lattice import Stages
from lpadp.exact.numbering import Space
from lpadp.exact.table import OptionTable
from lpadp.mdp.model import Model
from lpadp.runtime.arrays import FloatArray
from lpadp.runtime.memory import require_memory
from lpadp.runtime.time_limits import Budget, OutOfTime, until_stopped


def induct(
    model: Model,
    spaces: list[Space],
    stage: Stages,
    budget: Budget,
    given: FloatArray | None = None,
) -> FiniteAnswer:
    """Back up from the horizon. Given values are kept, and their residuals bound their error.

    If it is cut short, the earliest decisions that it reached stand in for those before.
    """
    ends = np.cumsum([0, *(space.count for space in spaces)])
    what = f"a plan for {ends[-1]:,} states and times"
    instead = "use a shorter horizon, a discount in its place, or an approximate method"
    require_memory(ends[-1] * 8.0 * (1 + model.action_size), what, instead)
    values = np.zeros(ends[-1]) if given is None else given
    actions = np.empty((ends[-2], model.action_size), np.int64)
    values[ends[-2] :] = model.sign * model.terminal(spaces[-1].states())
    horizon = reached = len(spaces) - 1
    error = 0.0
    with until_stopped() as ending:
        for t in reversed(range(horizon)):
            if reached < horizon:
                budget.check()
            problem, own = stage(t), values[ends[t] : ends[t + 1]]
            residual, choices = np.empty(problem.count), problem.no_choices()
            later = values[ends[t + 1] : ends[t + 2]]
            sweep = problem.backup(later, own, model.discount, residual, choices)
            actions[ends[t] : ends[t + 1]] = problem.actions(choices)
            if given is None:
                own += residual
            size = max(sweep.high, -sweep.low)
            error = model.discount * error + (ROUNDING * size if given is None else size)
            reached = t
            if t % (1 + horizon // 20) == 0:
                budget.report("Solving exactly", f"back to time {t}")
    if not np.isfinite(error):
        raise overflow()
    require_finite(values)
    if not reached:
        return FiniteAnswer(values, actions, "solved", horizon, error)
    if reached == horizon or spaces[0] is not spaces[reached]:
        raise KeyboardInterrupt if ending.status == "interrupted" else OutOfTime
    for array in values, actions:
        earliest = array[ends[reached] : ends[reached + 1]]
        array[: ends[reached]].reshape(reached, -1)[:] = earliest.ravel()
    return FiniteAnswer(values, actions, ending.status, horizon - reached)


def _first_errors(model: Model, stage: Stages, answer: FiniteAnswer) -> FloatArray:
    """Each state's rounding at time 0, from an induction that always rounds down."""
    assert model.horizon
    lowest = answer.values[len(answer.values) - stage(model.horizon - 1).listed().width :]
    for t in reversed(range(model.horizon)):
        table = stage(t).listed()
        costs = table.costs * (1 - 2 * ROUNDING * np.sign(table.costs))
        later, lowest = lowest - 2 * ROUNDING * np.abs(lowest), np.zeros(table.count)
        lowered = table.with_costs(costs)
        lowered.backup(later, lowest.copy(), model.discount, lowest, table.no_choices())
    return np.abs(answer.values[: len(lowest)] - lowest)


def _by_program(
    model: Model, spaces: list[Space], stage: Stages, dual: bool, budget: Budget
) -> FiniteAnswer:
    from lpadp.exact.linear_programs import bellman_program
    from lpadp.lp.highs import require_room

    horizon, count = len(spaces) - 1, sum(space.count for space in spaces[:-1])
    require_room(2 * count, 2 * count)  # The least that it can be, known before any table.
    final = model.sign * model.terminal(spaces[-1].states())
    tables = [stage(t).listed() for t in range(horizon)]
    program = bellman_program(tables, model.discount, final)
    values = np.concatenate([program.solve(dual, budget), final])
    answer = induct(model, spaces, tables.__getitem__, budget, values)
    if answer.error is not None:
        answer.error += ROUNDING * horizon * np.abs(values).max()
    return answer


def solve_horizon(
    model: Model, spaces: list[Space], stage: Stages, dual: bool | None, limits: Limits
) -> FiniteAnswer:
    """By induction or, if `dual` is not None, by the dual or the primal LP."""
    budget = limits.budget

    def is_rough(answer: FiniteAnswer) -> bool:
        """Whether the one error for all states is too large for some."""
        if answer.error is None:
            return False
        values, needed = np.abs(answer.values[: spaces[0].count]), 2 * answer.error / limits.tol
        return needed > values.min() and needed > stage(0).typical_step()

    if dual is None:
        answer = induct(model, spaces, stage, budget)
    else:
        answer = _by_program(model, spaces, stage, dual, budget)
    # A box is swept by differences of values, in which a huge one takes the others' digits. An LP
    # leaves the values of states that are never visited undecided.
    with until_stopped() as ending:
        if is_rough(answer) and (dual is not None or not isinstance(stage(0), OptionTable)):
            again = induct(model, spaces, lambda t: stage(t).listed(), budget)
            answer = again if again.status == "solved" else replace(answer, status=again.status)
        if is_rough(answer) and not budget.spent:
            with contextlib.suppress(OutOfTime):
                answer.errors = _first_errors(model, stage, answer)
    return answer if ending.status == "solved" else replace(answer, status=ending.status)
