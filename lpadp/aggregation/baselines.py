"""A quadratic baseline that agrees with the reduced problem's own values.

Interpolation adds spread to every step, which a convex value function pays for, and a level
extension rewards the edge. Both errors vanish for the part of the values that a baseline
carries. So the curvature of the solved correction is moved into the baseline until none is left.
"""

from dataclasses import replace

import numpy as np

from lpadp.aggregation.lifted import Quadratic, quadratic_terms
from lpadp.aggregation.reduction import ReducedSolution, Reduction
from lpadp.aggregation.schemes.scheme import Aggregation
from lpadp.basis.least_squares import orthonormal_in_order
from lpadp.mdp.model import Model
from lpadp.mdp.policy import ValueFunction
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.threads import serial_blas
from lpadp.runtime.time_limits import Budget

FIT_TOLERANCE = 1e-6
_MOST_ROUNDS = 16
_SETTLED = 2e-3
_DAMPING = 0.5
_MEMORY = 6
_NEAR = 0.3
_NEARLY_UNDISCOUNTED = 1 - 1e-6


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
