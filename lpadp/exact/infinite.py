"""Discounted and average cost: what a residual proves under each."""

from collections.abc import Callable

import numpy as np

from lpadp.exact.iteration import Answer, Goal, Iterate, Limits, Step, converge, status_of
from lpadp.exact.narrow import is_narrow
from lpadp.exact.problem import Problem, Sweep
from lpadp.exact.table import Table
from lpadp.mdp.arrays import FloatArray

_PATIENCE = 25


class _Unit:
    """The least size that a tolerance is relative to: 1, or less if the first backup is tiny.

    So a model in small units is solved as well as the same model in large ones.
    """

    size = 0.0

    def __call__(self, sweep: Sweep) -> float:
        self.size = self.size or min(max(sweep.most, -sweep.least, sweep.high, -sweep.low), 1)
        return self.size


def solve_discounted(
    problem: Problem, discount: float, values: FloatArray, step: Step, limits: Limits
) -> Answer:
    """With the residual in [low, high], the optimal values and the greedy policy's own both lie
    in Tv + [low, high] · discount / (1 − discount) (MacQueen 1966)."""
    horizon, unit = 1 / (1 - discount), _Unit()

    def allowed(sweep: Sweep) -> float:
        largest = max(sweep.most + horizon * sweep.low, -sweep.least - horizon * sweep.high)
        return limits.tol * max(largest, unit(sweep)) / horizon

    now = Iterate(problem, Goal(discount, allowed), values, limits.budget)
    ending = converge(now, step, limits)
    del step  # Its memory goes before the answer's comes.
    now.residual += (horizon - 1) * now.centre
    values += now.residual
    error = horizon * (discount * now.spread + now.noise) / 2
    return Answer(values, now.actions(), status_of(ending), now.rounds, error)


def solve_average(
    problem: Problem, values: FloatArray, step: Step, limits: Limits, table: Callable[[], Table]
) -> Answer:
    """Every state's optimal gain, and the greedy policy's, lies within the residual's range
    (Odoni 1969). If that range will not close, the gains may differ, which takes `table`."""
    unit = _Unit()

    def allowed(sweep: Sweep) -> float:
        return limits.tol * max(sweep.low, -sweep.high, unit(sweep))

    def is_hopeless() -> bool:
        from lpadp.exact.multichain import least_spread

        # On a narrow table, these rounds find a good policy faster than the multichain method's.
        if not isinstance(problem, Table) or is_narrow(problem):
            return False
        return least_spread(problem, now.residual) > now.allowed + now.noise

    now = Iterate(problem, Goal(1.0, allowed), values, limits.budget)
    ending = converge(now, step, limits, _PATIENCE, is_hopeless)
    del step
    error = (now.spread + now.noise) / 2
    gains = np.array([now.centre])
    answer = Answer(values, now.actions(), status_of(ending), now.rounds, error, gains)
    if ending != "stalled":
        return answer
    from lpadp.exact.multichain import solve_multichain

    listed = table()
    options = listed.least(listed.costs + listed.matrix @ values)
    return solve_multichain(listed, options, limits, answer)
