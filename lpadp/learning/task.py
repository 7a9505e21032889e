"""The simulation that every method learns from."""

import math
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from lpadp.alp.suggestion import suggestion_for
from lpadp.learning.pacing import Pacing
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.kinds.sampled import SampledModel, States
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy
from lpadp.mdp.transitions import free_stays, transitions
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import InputError, SolveError, whole_number
from lpadp.runtime.memory import require_memory
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget
from lpadp.simulation.replications import Replications
from lpadp.simulation.samplers import Sampler, sampled_periods

Starts = ArrayLike | Sampler | Literal["start"]

SLOW_RUNS = 32
_STAND_IN_DISCOUNT = 0.99
_SPREAD_LENGTH, _LONGEST, _LONGEST_EPISODE = 32, 512, 10_000
_ITERATION_SHARE, _FIRST_FIT_SHARE = 0.08, 0.4
"""Of a time limit, where the model's functions may be slow."""
_FEWEST_PATHS, _SHORTEST, _FIRST_STEPS = 4, 4, 2048
_DIVERGED = 100
"""Times the most that any policy could collect from the costs seen."""


class DivergenceError(SolveError):
    """Learned values left the range that true values must lie in."""


class Task:
    """Where paths start and how long they last, with a count of what they have cost.

    Paths start all over the state space where the model is tabular or `generalises` is set,
    and otherwise at the model's start.
    """

    def __init__(
        self,
        model: Model,
        generalises: bool,
        budget: Budget,
        seed: int = 0,
        discount: float | None = None,
        starts: Starts | None = None,
        runs: int | None = None,
        length: int | None = None,
    ) -> None:
        self.pacing = pacing = Pacing(model, budget, seed)
        self.model, self.budget, self.seed = pacing.model, budget, seed
        self.rng, self.discount = generator(seed, "learning"), _discount(model, discount)
        self.starts = self._starts(starts, generalises)
        self.runs = self._usual_runs() if runs is None else whole_number("runs", runs)
        needed = self.runs * sampled_periods(model) * (32 + 16 * model.dimension)
        require_memory(needed, f"{self.runs:,} paths", "use fewer runs, or a shorter horizon")
        if length is not None and model.horizon is not None:
            raise InputError("paths last until the horizon, so there is no length= to set")
        self.length = self._usual_length() if length is None else whole_number("length", length)
        is_open = generalises and starts is None and isinstance(model, SampledModel)
        self.looks_around = is_open and model.horizon is not None
        """Whether a fit would rest on the few states that one start and one policy lead to."""
        # Each period is fitted to one state of each path, so there the first fit needs many.
        share = _FIRST_FIT_SHARE if self.looks_around else _ITERATION_SHARE
        self._affordable = pacing.steps_in(share) / self.length if runs is None else None
        if pacing.is_active and model.has_dynamics and self._affordable is not None:
            # Only the states that are new take time, and a pilot meets few of them.
            self._affordable = min(self._affordable, _FIRST_STEPS / self.length)
        self.iteration, self.steps, self.spent = 1, 0, 0.0
        self._largest_cost = self._largest_given = 0.0

    def _starts(self, given: Starts | None, generalises: bool) -> States:
        model = self.model
        if given is None and isinstance(model, TabularMDP):
            return model.box.states()
        if given is None and generalises and model.criterion.kind in ("average", "discounted"):
            given = suggestion_for(model).sampler
        if isinstance(given, Sampler):
            given = self.pacing.starts(given, self.rng)
        if given is None or (isinstance(given, str) and given == "start"):
            return model.start[None].copy()
        if not len(states := model.as_states(given)):
            raise InputError("starts is empty")
        return states

    def _usual_runs(self) -> int:
        if isinstance(self.model, TabularMDP):
            return min(max(self.model.state_count, 256), 8192)
        if isinstance(self.model, SampledModel):
            return SLOW_RUNS if self.model.is_slow else 128
        return 512

    def _usual_length(self) -> int:
        if self.model.horizon is not None:
            return self.model.horizon
        usual, paths = min(math.ceil(3 * self.reach), _LONGEST), _FEWEST_PATHS
        if len(self.starts) > 1:  # Many short paths give a steadier fit than a few long ones.
            usual, paths = _SPREAD_LENGTH, SLOW_RUNS
        return int(min(usual, max(self.pacing.steps_in(_ITERATION_SHARE) / paths, _SHORTEST)))

    @property
    def paths(self) -> int:
        """In the next iteration: `runs`, or as many as leave time for a dozen iterations."""
        if self._affordable is None:
            return self.runs
        return int(min(self.runs, max(self._affordable, _FEWEST_PATHS)))

    def took(self, seconds: float) -> None:
        """Note how long an iteration took."""
        if self.pacing.is_active and self._affordable is not None:
            growth = _ITERATION_SHARE * self.budget.limit / seconds
            self._affordable = self.paths * min(growth * (2 if self.looks_around else 1), 8)

    @property
    def reach(self) -> float:
        """About how many steps' costs a value holds."""
        steps = self.model.horizon or _LONGEST_EPISODE
        return steps if self.discount == 1 or self.model.horizon else 1 / (1 - self.discount)

    def first_states(self) -> States:
        """Each of the starts about equally often."""
        count = len(self.starts)
        order = self.rng.choice(count, min(count, self.paths), replace=False)
        return self.starts[np.resize(order, self.paths)]

    def follow(self, policy: AnyPolicy, states: States, t: int) -> IntArray:
        """A policy's checked actions, (n, k)."""
        return Replications(self.model, policy, self.rng, len(states), starts=states, t=t).actions()

    def count(self, steps: int, cost: float, largest: float) -> None:
        self.steps, self.spent = self.steps + steps, self.spent + cost
        self._largest_cost = max(self._largest_cost, largest)

    def allow(self, values: ArrayLike) -> None:
        """Note initial or terminal values, beside which learned ones are not too large."""
        self._largest_given = max(self._largest_given, float(np.abs(values).max(initial=0)))

    def check(self, values: ArrayLike) -> None:
        largest = float(np.abs(values).max(initial=0))
        possible = self._largest_cost * self.reach + self._largest_given
        if not math.isfinite(largest) or largest > _DIVERGED * possible > 0:
            raise DivergenceError(
                f"the values diverged: one reached {largest:.3g} after {self.steps:,} steps, where "
                f"the {self.model.payoff}s seen allow {possible:.3g}. Try smaller steps, longer "
                "paths, a trace nearer to 1, or another basis"
            )


def _discount(model: Model, given: float | None) -> float:
    if given is not None:
        return Criterion.of(given, model.horizon, None if model.horizon else "discounted").discount
    if model.criterion.kind == "average":
        return suggestion_for(model).discount or _STAND_IN_DISCOUNT
    return model.discount


class Walk:
    """One batch of a task's paths, taken a step at a time."""

    def __init__(self, task: Task) -> None:
        self._task, self._actions = task, np.zeros(0, np.int64)
        self.states, self.t = task.first_states(), 0
        self._runs = Replications(
            task.model, lambda _: self._actions, task.rng, task.paths, starts=self.states
        )
        self._ended = np.zeros(task.paths, np.bool_)

    @property
    def over(self) -> bool:
        return self.t == self._task.length or bool(self._ended.all())

    def step(self, actions: IntArray) -> tuple[FloatArray, FloatArray]:
        """The costs of actions (n, k), and each next value's weight: the discount, or 0."""
        task, runs, before = self._task, self._runs, self.states
        if task.iteration > 1:  # The first is finished, unless the model's functions are slow.
            task.budget.check()
        self._actions, runs.costs[:] = actions, 0.0
        runs.advance(self.t + 1)
        self.states, self.t, costs = runs.states.copy(), self.t + 1, runs.costs.copy()
        task.count(int((~self._ended).sum()), float(costs.sum()), float(np.abs(costs).max()))
        if task.model.criterion.kind == "total":
            self._ended = (costs == 0) & (self.states == before).all(axis=1)
            if len(still := np.flatnonzero(self._ended)):
                listed = transitions(task.pacing.original, before[still], actions[still])
                self._ended[still] = free_stays(listed, before[still]).some
        return costs, np.where(self._ended, 0.0, task.discount)
