"""Ways to fit a store to the costs of the policy that made some paths.

With traces z = φ + discount × λ × z, the three temporal-difference methods all seek the weights
w with A w = b, where A = Σ z (φ − discount × φ′)ᵀ and b = Σ z × cost. B is Σ φ φᵀ.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from lpadp.learning.approximation import Approximation, Move
from lpadp.learning.stores import (
    LinearStore,
    Matrix,
    StepSize,
    checked_step,
    fraction,
    harmonic,
    require_system,
    scaled_rows,
    solver,
)
from lpadp.learning.task import DivergenceError
from lpadp.runtime.arrays import FloatArray, as_floats
from lpadp.runtime.errors import InputError, whole_number


class Evaluator(ABC):
    name: ClassVar[str]

    @abstractmethod
    def fit(self, values: Approximation, moves: list[Move], share: float = 1.0) -> None:
        """Update the values from these moves. A solve for weights goes `share` of the way."""

    def partial(self) -> "Evaluator":
        """The form that passes over its data just once."""
        return self


@dataclass(frozen=True)
class MonteCarlo(Evaluator):
    """Fit the costs that followed each point. It suits any store."""

    name = "mc"

    def fit(self, values: Approximation, moves: list[Move], share: float = 1.0) -> None:
        values.backward_pass(moves, 1.0)


@dataclass(frozen=True)
class TemporalDifferences(Evaluator):
    """`trace` is λ. The batch form sums all its data first; the incremental one updates each step.

    With a horizon, or a store that is not linear, the store is moved toward the λ-returns.
    """

    trace: float = 0.5
    incremental: bool = False

    def __post_init__(self) -> None:
        fraction("trace", self.trace)

    @abstractmethod
    def solved(self, sums: "Estimator") -> FloatArray:
        """The weights from all the data so far."""

    def stepped(self, sums: "Estimator", here: Matrix, errors: FloatArray) -> FloatArray:
        """The weights after one more step, with these features and temporal differences."""
        return self.solved(sums)

    def partial(self) -> Evaluator:
        return replace(self, incremental=True)

    def start(self, weights: ArrayLike) -> "Estimator":
        """An estimator to feed with features, from these first weights."""
        return Estimator(self, as_floats(weights, "weights"))

    def fit(self, values: Approximation, moves: list[Move], share: float = 1.0) -> None:
        store, sign = values.store(0), values.model.sign
        if values.model.horizon is not None or not isinstance(store, LinearStore):
            return values.backward_pass(moves, self.trace)
        if not (moves := [move for move in moves if move.points is not None]):
            return None
        points = [np.asarray(moves[0].points), *(move.next_points for move in moves)]
        store.admit(np.concatenate(points))
        estimator, here = self.start(store.weights), store.features(points[0])
        for move in moves:
            # Where a path explored, the policy's own step is known only by its estimate.
            costs = np.where(move.explored, move.best, move.costs)
            after = store.features(move.next_points)
            estimator.observe(here, sign * costs, after, move.carry * ~move.explored)
            here = after
        store.weights = store.weights + share * (estimator.weights - store.weights)
        return values.task.check(store(points[-1]))


class Estimator:
    """A method's running state, for n paths that are observed side by side."""

    def __init__(self, method: TemporalDifferences, weights: FloatArray) -> None:
        self.method, self.current = method, weights
        self.steps = self.count = 0
        self.A: Matrix = 0
        self.B: Matrix = 0
        self.b = np.zeros(len(weights))
        self.traces: Matrix = None
        self._decay = np.zeros(0)

    def observe(self, here: Matrix, costs: ArrayLike, after: Matrix, discount: ArrayLike) -> None:
        """Add one step of each path: features (n, K), costs (n,), and the next features.

        `discount` is a number, or one for each path, with 0 where an episode ends.
        """
        here, after = (m if hasattr(m, "tocsr") else np.atleast_2d(m) for m in (here, after))
        paid, count = as_floats(costs, "costs").ravel(), here.shape[0]
        if not here.shape == after.shape == (len(paid), len(self.b)):
            raise InputError(f"features must have shape ({len(paid)}, {len(self.b)})")
        require_system(here)
        carry = np.zeros(count) + as_floats(discount, "discount")
        self.traces = here + scaled_rows(self.traces, self._decay) if self.steps else here
        self._decay = self.method.trace * carry
        change = here - scaled_rows(after, carry)
        self.A, self.B = self.A + self.traces.T @ change, self.B + here.T @ here
        self.b = self.b + self.traces.T @ paid
        self.steps, self.count = self.steps + 1, self.count + count
        if self.method.incremental:
            self.current = self.method.stepped(self, here, paid - change @ self.current)

    def residual(self, weights: FloatArray) -> FloatArray:
        return np.asarray(self.b - self.A @ weights)

    def projected_steps(self, sizes: list[float]) -> FloatArray:
        """The weights after w += size × B⁻¹ (b − A w) for each size."""
        project, weights = solver(self.B, self.B.diagonal()), self.current
        for size in sizes:
            weights = weights + size * project(self.residual(weights))
        return weights

    @property
    def weights(self) -> FloatArray:
        is_current = self.method.incremental or not self.steps
        with np.errstate(over="ignore", invalid="ignore"):
            weights = self.current if is_current else self.method.solved(self)
        if not np.isfinite(weights).all():
            raise DivergenceError(f"the weights of {self.method} diverged")
        return weights


@dataclass(frozen=True)
class LSTD(TemporalDifferences):
    """Solve A w = b."""

    name = "lstd"

    def solved(self, sums: Estimator) -> FloatArray:
        return sums.current + solver(sums.A, sums.B.diagonal())(sums.residual(sums.current))


@dataclass(frozen=True)
class LSPE(TemporalDifferences):
    """Refit w to its own λ-returns by least squares: after each step, or `sweeps` times."""

    name = "lspe"
    sweeps: int = 100

    def solved(self, sums: Estimator) -> FloatArray:
        return sums.projected_steps([1.0] * whole_number("sweeps", self.sweeps))

    def stepped(self, sums: Estimator, here: Matrix, errors: FloatArray) -> FloatArray:
        return sums.projected_steps([1.0])


@dataclass(frozen=True)
class TD(TemporalDifferences):
    """w += step × z × temporal difference: for each step, or summed, `sweeps` times over.

    Steps are measured in features made orthonormal, so that their scales do not matter.
    """

    name = "td"
    sweeps: int = 100
    step: StepSize = field(default=harmonic(50))

    def solved(self, sums: Estimator) -> FloatArray:
        step, sweeps = checked_step(self.step, harmonic()), whole_number("sweeps", self.sweeps)
        return sums.projected_steps([step.at(n + 1) for n in range(sweeps)])

    def stepped(self, sums: Estimator, here: Matrix, errors: FloatArray) -> FloatArray:
        size = checked_step(self.step, harmonic()).at(sums.steps)
        # The second term makes the step implicit, so that a rare point cannot overshoot.
        metric = sums.B * (len(errors) / sums.count / size) + here.T @ here
        return sums.current + solver(metric, metric.diagonal())(sums.traces.T @ errors)


def checked_evaluator(evaluator: Evaluator | None) -> Evaluator:
    if evaluator is not None and not isinstance(evaluator, Evaluator):
        raise InputError(f"an evaluator is one such as LSTD(0.5), not {evaluator!r}")
    return evaluator or LSTD()
