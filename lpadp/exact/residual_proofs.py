"""Discounted and average cost: what a residual proves under each."""

import functools
from dataclasses import replace

import numpy as np

from lpadp.exact.iteration import (
    ROUNDING,
    SHARPER,
    Backup,
    BellmanIterate,
    FiniteAnswer,
    FiniteProblem,
    Goal,
    Limits,
    Step,
    Stop,
    converge,
    is_mostly_free,
)
from lpadp.exact.steps import is_narrow
from lpadp.exact.table import OptionTable
from lpadp.runtime.arrays import FloatArray
from lpadp.runtime.errors import TooLargeError
from lpadp.runtime.time_limits import until_stopped

_AVERAGE_PATIENCE, _DISCOUNTED_PATIENCE = 25, 200
_NEAR_ZERO = 0.01
"""Only beside a value this much smaller than the largest is a typical cost worth finding."""
_SHARPENING_WORK = 1e6
_SHARPENING_ROUNDS = 25
_SHARPENED_ENTRIES, _SHARPENED_AVERAGE_ENTRIES = 1_000_000, 30_000
"""Sharpening is more than the tolerance asks, so it is kept to about a second."""
_ENDS = 2
"""The free steps of this many states are taken for goals."""


def _keep_sign(figures: FloatArray, error: float, problem: FiniteProblem) -> None:
    """A figure of 0 comes out a little off, but never on a side where no cost lies."""
    if isinstance(problem, OptionTable) and -error <= figures.min() < 0 <= problem.costs.min():
        np.maximum(figures, 0, out=figures)


def _hides_small_figures(answer: FiniteAnswer, problem: FiniteProblem, tol: float) -> bool:
    """Whether free steps leave a figure that is too small beside the error to be known."""
    if not isinstance(problem, OptionTable):
        return False
    costs = problem.costs
    has_only_ends = np.count_nonzero(costs == 0) * problem.count <= _ENDS * len(costs)
    if has_only_ends and not is_mostly_free(costs):
        return False
    most = _SHARPENED_ENTRIES if answer.gains is None else _SHARPENED_AVERAGE_ENTRIES
    if np.count_nonzero(problem.rows.entries) > most:
        return False
    figures = answer.values if answer.gains is None else answer.gains
    errors = (answer.error or 0.0) if answer.errors is None else answer.errors
    is_small = tol * np.abs(figures) < errors
    if answer.gains is not None or not is_small.any():
        return bool(is_small.any())
    # Those of a free end are 0, as they should be.
    ahead = problem.matrix @ ~is_small
    return bool((is_small[problem.owners] & (costs < np.inf) & ((costs != 0) | (ahead > 0))).any())


def _finished(
    answer: FiniteAnswer, stop: Stop, problem: FiniteProblem, discount: float, limits: Limits
) -> FiniteAnswer:
    """Hand over to the proofs for each state, if the residual proves too little."""
    is_blunt = stop == "solved" and _hides_small_figures(answer, problem, limits.tol)
    if not (is_blunt or stop == "stalled"):
        return answer
    with until_stopped() as ending:
        try:
            listed = problem.listed()
        except TooLargeError:
            return answer
    if ending.status != "solved":
        return replace(answer, status=ending.status)
    from lpadp.exact.enclosure import Effort, enclose_values
    from lpadp.exact.multichain import solve_multichain

    def finish(effort: Effort) -> FiniteAnswer:
        if discount == 1:
            return solve_multichain(listed, effort, replace(answer))
        return enclose_values(listed, discount, effort, replace(answer))

    unit = listed.typical_step()
    if not is_blunt:
        return finish(Effort(limits, unit, answer.rounds))
    limits = replace(limits, rounds=min(limits.rounds, answer.rounds + _SHARPENING_ROUNDS))
    sharper = finish(Effort(limits, SHARPER * unit, answer.rounds, _SHARPENING_WORK))
    return sharper if sharper.status in ("solved", "interrupted") else answer


class _Proportional:
    """A proof for costs that are not negative, in which dear states may keep large residuals.

    If each residual is within ε × the state's least cost + a, then the optimal values and the
    greedy policy's lie within ε v + a / (1 − discount) of v, as a backup of (1 ± ε) v shows.
    """

    def __init__(self, table: OptionTable, tol: float) -> None:
        self._table, self._share = table, tol / 10
        self.found: tuple[float, float] | None = None
        """What to take from every residual, and then a."""

    @functools.cached_property
    def _margins(self) -> tuple[FloatArray, int]:
        costs = np.minimum.reduceat(self._table.costs, self._table.starts[:-1])
        return self._share / (1 + self._share) * costs, int(costs.argmin())

    def __call__(self, now: BellmanIterate) -> bool:
        largest = now.sweep.most + now.sweep.high / (1 - now.goal.discount)
        if now.spread > self._share * largest:
            return False
        margins, cheapest = self._margins
        if margins[cheapest] < 0 or now.spread > 2 * margins.max():
            return False
        centre = float(now.residual[cheapest])
        beyond = np.abs(now.residual - centre)
        beyond -= margins
        left = (1 + self._share) * (max(beyond.max(), 0) + now.noise)
        if left <= now.goal.allowed(now.sweep._replace(low=centre, high=centre)) / 3:
            self.found = centre, left
        return self.found is not None

    def errors(self, values: FloatArray, horizon: float) -> FloatArray:
        assert self.found is not None
        return self._share * np.abs(values) + horizon * self.found[1]


def solve_discounted(
    problem: FiniteProblem, discount: float, values: FloatArray, step: Step, limits: Limits
) -> FiniteAnswer:
    """With the residual in [low, high], the optimal values and the greedy policy's own both lie
    in Tv + [low, high] · discount / (1 − discount) (MacQueen 1966).

    That range is the same for all states, so it must suit the one whose value is nearest to 0.
    """
    horizon, unit = 1 / (1 - discount), functools.cache(problem.typical_step)

    def allowed(sweep: Backup) -> float:
        shift = horizon * (sweep.low + sweep.high) / 2
        least, most = sweep.least + shift, sweep.most + shift
        size = max(least, -most)
        if size <= _NEAR_ZERO * max(most, -least):
            size = max(size, unit())
        return limits.tol / (1 + limits.tol) * size / horizon

    goal, proof = Goal(discount, allowed), None
    if isinstance(problem, OptionTable):
        goal.is_met = proof = _Proportional(problem, limits.tol)
    now = BellmanIterate(problem, goal, values, limits.budget)
    stop = converge(now, step, limits, _DISCOUNTED_PATIENCE)
    del step  # Its memory goes before the answer's comes.
    answer = now.answer(stop)
    if proof and proof.found:
        values += horizon * proof.found[0]
        answer.prove(proof.errors(values, horizon))
    else:
        now.residual += (horizon - 1) * now.centre
        values += now.residual
        answer.error = horizon * (discount * now.spread + now.noise) / 2
    _keep_sign(values, answer.error or 0.0, problem)
    return _finished(answer, stop, problem, discount, limits)


def solve_average(
    problem: FiniteProblem, values: FloatArray, step: Step, limits: Limits
) -> FiniteAnswer:
    """Every state's optimal gain, and the greedy policy's, lies within the residual's range
    (Odoni 1969). If that range will not close, the gains may differ."""
    unit = functools.cache(problem.typical_step)

    def allowed(sweep: Backup) -> float:
        size = max(sweep.low, -sweep.high)
        if limits.tol * size <= 100 * ROUNDING * max(sweep.most, -sweep.least):
            size = max(size, unit())
        return limits.tol * size

    def is_hopeless() -> bool:
        from lpadp.exact.multichain import least_spread

        # On a narrow table, these rounds find a good policy faster than the multichain method's.
        if not isinstance(problem, OptionTable) or is_narrow(problem):
            return False
        return least_spread(problem, now.residual) > now.allowed + now.noise

    now = BellmanIterate(problem, Goal(1.0, allowed), values, limits.budget)
    stop = converge(now, step, limits, _AVERAGE_PATIENCE, is_hopeless)
    del step
    answer = now.answer(stop)
    answer.gains, answer.error = np.array([now.centre]), (now.spread + now.noise) / 2
    _keep_sign(answer.gains, answer.error, problem)
    return _finished(answer, stop, problem, 1.0, limits)
