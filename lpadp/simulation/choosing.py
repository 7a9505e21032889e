"""Choosing among policies by simulation on common random numbers.

Run i of every policy meets the same random numbers, so most of the noise cancels in the
differences. A figure that chose a policy may flatter it, and is never reported as its cost.
`knockout` chooses among many policies with runs like these, which it lengthens as it goes.
"""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING

from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy, ValueFunction
from lpadp.runtime.arrays import FloatArray
from lpadp.runtime.errors import InputError, whole_number
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget
from lpadp.simulation.estimate import student_quantile
from lpadp.simulation.replications import Replications

if TYPE_CHECKING:
    from lpadp.mdp.solution import Solution


@dataclass(frozen=True, eq=False)
class Candidate:
    """A policy in a race."""

    name: str
    route: str
    """The method that found it, or "heuristics"."""
    policy: AnyPolicy
    value: ValueFunction | None = None
    solution: "Solution | None" = None
    """Its method's own result, where it has one."""

    @staticmethod
    def of(name: str, route: str, solution: "Solution") -> "Candidate":
        return Candidate(name, route, solution.policy, solution.value, solution)


@dataclass(frozen=True)
class Difference:
    """How much more one policy costs than another, from paired runs."""

    mean: float
    """Negative if the first policy costs less."""
    error: float
    """The standard error of the mean."""
    runs: int
    """How many pairs there were."""

    @staticmethod
    def between(costs: FloatArray, others: FloatArray) -> "Difference":
        """From each run's cost under the one policy and under the other, for 2 runs or more."""
        excess = costs - others
        error = float(excess.std(ddof=1)) / math.sqrt(len(excess))
        return Difference(float(excess.mean()), error, len(excess))

    @property
    def half_width(self) -> float:
        """Of the 95% confidence interval."""
        return student_quantile(self.runs) * self.error

    def is_clear_loss(self) -> bool:
        """Whether the first policy costs more, with the whole interval above 0."""
        return self.mean > self.half_width

    def is_gain(self, errors: float) -> bool:
        """Whether the first policy costs less, by more than so many standard errors."""
        return self.mean < -errors * self.error

    def plus(self, cost: float) -> "Difference":
        """With a known cost added to the first policy's."""
        return replace(self, mean=self.mean + cost)


def finish(
    runs: Replications, warm_up: int, end: int, budget: Budget | None
) -> tuple[FloatArray, FloatArray]:
    """Take runs to time `end`. Return each one's figure, and what it cost after the warm-up."""
    early, whole = runs.run_to(warm_up, budget), runs.run_to(end, budget)
    late = whole - early
    return (late / (end - warm_up) if runs.model.criterion.kind == "average" else whole), late


@dataclass(frozen=True)
class PairedRuns:
    """`runs` simulations of `steps` steps from the start, the same for every policy.

    The random numbers follow from `seed` and `purpose`, and no evaluation shares them. Under
    average cost the first `warm_up` steps do not count. Once `budget` is spent, a simulation
    raises `OutOfTime`.
    """

    model: Model
    runs: int
    steps: int
    _: KW_ONLY
    seed: int = 0
    purpose: str = "choice"
    warm_up: int = 0
    budget: Budget | None = None

    def __post_init__(self) -> None:
        whole_number("runs", self.runs)
        if whole_number("warm_up", self.warm_up, 0) >= whole_number("steps", self.steps):
            raise InputError(f"a warm-up of {self.warm_up} leaves none of the {self.steps} steps")

    def costs(self, policy: AnyPolicy) -> FloatArray:
        """Each run's figure under the model's criterion, with rewards as negative costs.

        A run ends at the horizon if that comes first, and then counts the terminal value.
        """
        model, rng = self.model, generator(self.seed, self.purpose)
        runs = Replications(model, policy, rng, self.runs, model.discount)
        end = min(self.steps, model.horizon or self.steps)
        return finish(runs, min(self.warm_up, end - 1), end, self.budget)[0]

    def difference(self, policy: AnyPolicy, other: AnyPolicy) -> Difference:
        """How much worse the first policy is than the other."""
        whole_number("runs", self.runs, 2)
        return Difference.between(self.costs(policy), self.costs(other))
