"""What simulations under every criterion share: when a figure may be called converged."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from lpadp.mdp.arrays import BoolArray, IntArray
from lpadp.mdp.budget import working_seconds
from lpadp.simulation.estimate import LEAST_SAMPLES, Estimate, half_width, undecided
from lpadp.simulation.rare import RareOutcomes, rare_outcomes
from lpadp.simulation.replications import Replications
from lpadp.simulation.shared import Simulation

TOO_SLOW = "raise time_limit or max_steps, or make the policy and the model faster"
_RARE = (
    "outcomes too rare to be drawn often could move the mean by {:.3g}; raise time_limit, or "
    "evaluate a finite copy exactly, such as lpadp.truncated(model, box)"
)
_FAULT = "the figure leaves out rare outcomes, because trying them failed with {}"


def is_falling(before: IntArray, after: IntArray) -> BoolArray:
    """For each coordinate, whether it has clearly fallen over the runs (n, d)."""
    changes = (after - before).astype(np.float64)
    return np.array([each.mean() < -2 * half_width(each) for each in changes.T])


class Measurement(ABC):
    """A `careful` one looks for costs that its runs would miss, before it converges."""

    def __init__(
        self, simulation: Simulation, rng: np.random.Generator, precision: float, careful: bool
    ) -> None:
        self.simulation, self._rng, self.precision = simulation, rng, precision
        self._model = simulation.model
        self._sign = self._model.sign if simulation.cost is None else 1.0
        self._rare = None if careful else RareOutcomes()
        self._is_stuck = self._may_cost_late = False
        self._timed = np.zeros(2)
        """Recent seconds, and the steps that each run took in them."""
        self.steps = 0
        self.samples = np.zeros(0)
        """The figure of each episode or replication, in the user's sense."""
        self.allowance = 0.0
        """The part of the half-width that is for rare outcomes."""
        self.estimate = undecided(0, f"a limit came within the first steps; {TOO_SLOW}")

    @property
    @abstractmethod
    def length(self) -> int:
        """Runs of equal length have used the same random numbers."""

    @property
    @abstractmethod
    def exposure(self) -> float:
        """The number of episodes or steps that the mean is over."""

    @abstractmethod
    def extend(self) -> Iterator[None]:
        """Simulate more and update the estimate, yielding often."""

    @property
    def awaits_rare_outcomes(self) -> bool:
        return self.allowance > self.precision * abs(self.estimate.mean)

    def is_hopeless(self, max_steps: int) -> bool:
        """Whether it would not converge even after so many steps."""
        if self._rare is None or not self.awaits_rare_outcomes:
            return self._is_stuck
        width = self.precision * (abs(self.estimate.mean) + min(self.allowance, 1e300))
        return self._rare.allowance(self.exposure * max_steps / self.steps, 0.0) > width

    def _advance(self, runs: Replications, until: int, goal: int) -> None:
        """One short call. If the runs would not reach time `goal` within the limit, drop some."""
        budget, began, t = self.simulation.budget, working_seconds(), runs.t
        runs.advance(until)
        self.steps += (runs.t - t) * len(runs.states)
        self._timed += working_seconds() - began, runs.t - t
        if self._timed[0] > budget.limit / 20 and runs.t < goal:
            needed = self._timed[0] / self._timed[1] * (goal - runs.t)
            if needed > budget.remaining:
                runs.keep(max(int(len(runs.states) * budget.remaining / (2 * needed)), 2))
                self.simulation.batch = len(runs.states)
            self._timed[:] = 0

    def _try_rare_outcomes(self, starts: IntArray, length: int, steps: float) -> Iterator[None]:
        rng = self._rng.spawn(1)[0]  # It leaves the common random numbers as they are.
        self._rare = yield from rare_outcomes(self.simulation, rng, starts, length, steps)

    def _conclude(self, mean: float, width: float, is_settled: bool, doubt: str = "") -> None:
        self.allowance = 0.0 if self._rare is None else self._rare.allowance(self.exposure, width)
        is_precise = width + self.allowance <= self.precision * abs(mean)
        if len(self.samples) < LEAST_SAMPLES:
            doubt = doubt or f"there was time for only {len(self.samples)} runs; {TOO_SLOW}"
        elif self._rare is None or (self._may_cost_late and is_precise):
            doubt = doubt or f"a limit came before the search for rare and late costs; {TOO_SLOW}"
        elif self._rare.fault:
            doubt, self._is_stuck = _FAULT.format(self._rare.fault), is_settled and is_precise
        elif self.allowance > width and not is_precise:
            doubt = _RARE.format(self.allowance)
        is_done = bool(is_settled and is_precise and not doubt)
        self.estimate = Estimate(
            mean, width + self.allowance, True, is_done, self.steps, reason=doubt
        )
