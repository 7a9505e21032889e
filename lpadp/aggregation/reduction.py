"""Solve one aggregation's reduced problem exactly, for one baseline after another.

Interpolation adds spread to every step, which a convex value function pays for, and a level
extension rewards the edge. Both errors vanish for the part of the values that a baseline
carries. So a trend is fitted: the curvature of the solved correction is moved into a quadratic
baseline until none is left.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lpadp.aggregation.lifted import LiftedValue, Quadratic, lift, quadratic_terms
from lpadp.aggregation.reduced_models import ReducedForm, form_for
from lpadp.aggregation.schemes.grid import Grid
from lpadp.aggregation.schemes.scheme import Aggregation
from lpadp.basis.least_squares import orthonormal_in_order
from lpadp.exact.solve import solve_exact
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.model import Model
from lpadp.mdp.policy import Policy, ValueFunction
from lpadp.mdp.solution import Solution
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import ModelError, SolveError
from lpadp.runtime.memory import require_memory
from lpadp.runtime.noise import generator
from lpadp.runtime.threads import serial_blas
from lpadp.runtime.time_limits import Budget, OutOfTime, Status
from lpadp.simulation.policies import greedy

_TOLERANCE = 1e-8
_LEAST_SECONDS = 1e-3
_NO_END = (
    "the reduced problem has no finite total from the start; "
    "give the states where the model ends an aggregate state of their own"
)

# For fitting a trend.
FIT_TOLERANCE = 1e-6
_MOST_ROUNDS = 16
_SETTLED = 2e-3
_DAMPING = 0.5
_MEMORY = 6
_NEAR = 0.3
_NEARLY_UNDISCOUNTED = 1 - 1e-6


@dataclass(frozen=True)
class Round:
    """One refinement. Its figure took part in the choice, so it is not an evaluation."""

    size: int
    figure: float
    kept: bool
    seconds: float


@dataclass(frozen=True)
class ReducedSolution:
    aggregation: Aggregation
    value: LiftedValue
    status: Status
    iterations: int
    gain: float | None
    """The reduced problem's own."""
    own_policy: Policy | None = None
    """In place of the greedy one."""
    rounds: tuple[Round, ...] = ()

    def policy(self, model: Model) -> Policy:
        """For the original model, where the values may be those of a discounted stand-in."""
        return self.own_policy or greedy(model, self.value, self.value.model.discount)


def require_finished(status: Status) -> None:
    """Pass on the time limit or Ctrl-C that ended an inner solve."""
    if status == "time_limit":
        raise OutOfTime
    if status == "interrupted":
        raise KeyboardInterrupt


def unsolved(model: Model, baseline: ValueFunction | None) -> ReducedSolution:
    """The baseline with no correction, for when there is no time to find one."""
    grid = Grid(model.start[:, None]).aggregate(model, generator(0, "aggregation"))
    value = lift(model, grid.membership, np.zeros(((model.horizon or 0) + 1, 1)), baseline)
    return ReducedSolution(grid, value, "time_limit", 0, None)


class Reduction:
    def __init__(self, aggregation: Aggregation, shared_action: bool, tol: float = _TOLERANCE):
        self.aggregation, self._shared_action, self._tol = aggregation, shared_action, tol

    @cached_property
    def form(self) -> ReducedForm:
        return form_for(self.aggregation, self._shared_action)

    def solve(
        self, baseline: ValueFunction | None, budget: Budget, guess: ValueFunction | None = None
    ) -> ReducedSolution:
        """Find the correction to `baseline`, starting from the values `guess`."""
        aggregation, model = self.aggregation, self.aggregation.model
        if model.horizon is not None:
            return self._solve_finite(baseline, budget, model.horizon)
        form = self.form
        initial = None
        if guess is not None and form.stages == 1:
            initial = aggregation.average(guess(aggregation.states), baseline)
        reduced = TabularMDP(**form.arguments(baseline, None, None))
        try:
            exact = self._exactly(reduced, budget, initial)
        except ModelError as error:
            raise SolveError(f"{_NO_END} ({error})") from error
        table = exact.value(np.arange(aggregation.size))[None]
        if not np.isfinite(table[0, reduced.start[0]]):
            raise SolveError(_NO_END)
        gain = None if exact.gain is None else form.stages * exact.gain
        value = lift(model, aggregation.membership, table, baseline)
        return ReducedSolution(aggregation, value, exact.status, exact.iterations, gain)

    def _solve_finite(
        self, baseline: ValueFunction | None, budget: Budget, horizon: int
    ) -> ReducedSolution:
        """Data that vary with time make a new reduced problem for each period."""
        aggregation, model = self.aggregation, self.aggregation.model
        what = f"{aggregation.size:,} aggregate states over {horizon:,} steps"
        require_memory(40 * aggregation.size * horizon, what, "use fewer of either")
        table = np.empty((horizon + 1, aggregation.size))
        table[horizon] = aggregation.average(model.terminal(aggregation.states), baseline)
        periods = 1 if model.distinct_periods > 1 else horizon
        nodes = np.arange(aggregation.size)
        for first in range(horizon - periods, -1, -periods):
            form = form_for(aggregation, self._shared_action, first) if first else self.form
            reduced = TabularMDP(**form.arguments(baseline, table[first + periods], periods))
            exact = self._exactly(reduced, budget)
            if exact.status != "solved" or (first and budget.spent):
                raise SolveError("the solve stopped before it had values for the first period")
            for t in range(periods):
                table[first + t] = exact.value(nodes, t * form.stages)
        value = lift(model, aggregation.membership, table, baseline)
        return ReducedSolution(aggregation, value, "solved", horizon, None)

    def _exactly(
        self, reduced: TabularMDP, budget: Budget, initial: FloatArray | None = None
    ) -> Solution:
        seconds = max(budget.remaining, _LEAST_SECONDS)
        return solve_exact(reduced, tol=self._tol, initial=initial, time_limit=seconds)


def forgiving(model: Model) -> Model:
    """The model or, for total cost, a stand-in that stays finite under any scheme and baseline."""
    is_total = model.criterion.kind == "total"
    return model.with_criterion(discount=_NEARLY_UNDISCOUNTED) if is_total else model


def relative_weights(states: IntArray, centre: IntArray, typical: float) -> FloatArray:
    """A quadratic grows with the distance squared, so these weights fit its relative error."""
    distances = np.abs(states - centre).sum(axis=1)
    return np.asarray((distances + _NEAR * max(typical, 1.0)) ** -4.0)


def fit_trend(
    aggregation: Aggregation,
    budget: Budget,
    relevance: FloatArray,
    trend: Quadratic | None = None,
    guess: ValueFunction | None = None,
) -> ReducedSolution:
    """Solve with the trend as baseline, given one state and a weight for each aggregate state.

    The fixed point is found by Anderson's acceleration, since plain steps can overshoot.
    SciPy's version would hide the solves, of which the best must be kept at a time limit.
    """
    model = forgiving(aggregation.model)
    reduction = Reduction(replace(aggregation, model=model), False, FIT_TOLERANCE)
    fit = QuadraticFit(aggregation.states, relevance)
    weights = np.zeros(len(fit.columns)) if trend is None else trend.weights
    tried: list[FloatArray] = []
    left: list[FloatArray] = []
    best: tuple[float, ReducedSolution] | None = None
    for _ in range(_MOST_ROUNDS):
        solved = reduction.solve(Quadratic(weights), budget, guess)
        if solved.status in ("time_limit", "interrupted"):
            return solved if best is None else replace(best[1], status=solved.status)
        guess, excess = solved.value, fit.coordinates(solved.value.table[0])
        if best is None or np.linalg.norm(excess) < best[0]:
            best = float(np.linalg.norm(excess)), solved
        if best[0] <= _SETTLED * np.linalg.norm(fit.coordinates(guess(aggregation.states))):
            break
        tried, left = [*tried[-_MEMORY:], weights], [*left[-_MEMORY:], excess]
        moves, changes = np.diff(tried, axis=0).T, np.diff(left, axis=0).T
        mix = np.linalg.lstsq(changes, excess, rcond=1e-8)[0]
        weights = weights - moves @ mix + _DAMPING * fit.columns @ (excess - changes @ mix)
    assert best is not None
    return best[1]


class QuadraticFit:
    """Weighted least squares on the terms that the states can tell apart, lowest degree first."""

    def __init__(self, states: IntArray, relevance: FloatArray) -> None:
        self._roots = np.sqrt(relevance / relevance.sum())
        terms = np.column_stack([np.ones(len(states)), quadratic_terms(states)])
        with serial_blas():
            axes, columns = orthonormal_in_order(self._roots[:, None] * terms)
        # The first is the constant, which makes no difference to a baseline.
        self._axes = axes[:, 1:]
        self.columns = columns[1:, 1:]
        """The weights of each of a set of orthonormal quadratics."""

    def coordinates(self, values: FloatArray) -> FloatArray:
        return np.asarray(self._axes.T @ (self._roots * values))


def leaks(aggregation: Aggregation) -> bool:
    """Whether a step from the support can cross the aggregation's edge."""
    model, extent = aggregation.model, aggregation.extent
    if extent is None:
        return False
    if model.box is not None and extent.holds(np.array([model.box.lower, model.box.upper])).all():
        return False
    return not extent.holds(model.list_transitions(aggregation.states).next_states).all()


def extension(aggregation: Aggregation, budget: Budget) -> Quadratic | None:
    """A baseline that is 0 within the edge and follows the fitted trend beyond it.

    So a step outward costs what it would in the model, where a level extension makes it free.
    """
    if not leaks(aggregation):
        return None
    solved = fit_trend(aggregation, budget, np.ones(aggregation.size))
    if solved.status == "interrupted":
        raise KeyboardInterrupt
    assert isinstance(solved.value.baseline, Quadratic)
    return Quadratic(solved.value.baseline.weights, aggregation.extent)
