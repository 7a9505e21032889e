"""The simulation that every method learns from, sized to the time limit and the model's speed."""

import contextlib
import math
from typing import Literal, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from lpadp.alp.suggestion import suggestion_for
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.kinds.sampled import SampledModel
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.policy import AnyPolicy, Policy
from lpadp.mdp.transitions import free_stays
from lpadp.runtime.arrays import FloatArray, IntArray, States
from lpadp.runtime.errors import InputError, SolveError, suggestion, whole_number
from lpadp.runtime.memory import require_memory
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import (
    Budget,
    OutOfTime,
    ProgressCallback,
    seconds_since,
    within,
    working_seconds,
)
from lpadp.simulation.replications import Replications
from lpadp.simulation.samplers import Sampler, sampled_periods
from lpadp.simulation.scenarios import PolicyOnScenarios, Scenarios, path_shape, wander

Starts = ArrayLike | Sampler | Literal["start"]

_POOL, _PYTHON_POOL = 50_000, 2_048
"""How many start states to draw."""
_PILOT_SHARE, _SCENARIO_SHARE, _POOL_SHARE = 0.2, 0.08, 0.15
"""Of a time limit: for timing the model, choosing its scenarios and drawing start states."""
_PILOT_SECONDS = 0.01
_LEAST_STEP_SECONDS = 3e-5
"""About what a step takes beside listing its state's outcomes."""
_VALUE_SECONDS = 2e-7
"""About what it takes to value one outcome."""
_WANTED_PATHS = 512
_FEWEST_SCENARIOS = 3
SLOW_RUNS = 32
"""The usual number of paths where each of their steps is a call of Python."""
_USUAL_ITERATIONS = 100
_STAND_IN_DISCOUNT = 0.99
_SHORTEST, _SPREAD_LENGTH, _LONGEST = 4, 32, 512
"""The lengths of paths: at least, from many starts, and at most."""
_LONGEST_EPISODE = 10_000
_ITERATION_SHARE, _FIRST_FIT_SHARE = 0.08, 0.4
"""Of a time limit, where the model's functions may be slow."""
_FEWEST_PATHS = 4
_FIRST_STEPS = 2048
_DIVERGED = 100
"""Times the most that any policy could collect from the costs seen."""


class Pacing:
    """What a step costs where a model's functions are in Python, and how to make it cheaper.

    Nothing is measured or cut with no time limit, compiled dynamics or a family's own method.
    """

    def __init__(self, model: Model, budget: Budget, seed: int) -> None:
        self.original = model
        self.model = model
        """To learn on. It may take its expectations over a few scenarios."""
        self.step_seconds = 0.0
        """What one step of one path takes, with its decision."""
        self.call_seconds = 0.0
        """What a simulated model's step takes for one state and one draw."""
        self._budget, self._rng = budget, generator(seed, "pacing")
        self._scenarios: Scenarios | None = None
        self.is_active = not (model.is_compiled or budget.is_unlimited or model.methods())
        if self.is_active:
            self.step_seconds = self.call_seconds = budget.limit
            with contextlib.suppress(OutOfTime), within(budget.share(_PILOT_SHARE), 0.1):
                if (simulator := model.as_simulator()) is None:
                    self.step_seconds = model.seconds_per_state() + _LEAST_STEP_SECONDS
                else:
                    self._time_calls(simulator)
                    self._thin(simulator)

    def steps_in(self, share: float) -> float:
        """How many steps fit in this share of the time limit."""
        return share * self._budget.limit / self.step_seconds if self.is_active else math.inf

    def _time_calls(self, model: SampledModel) -> None:
        action = model.random_actions(model.start[None], self._rng)
        for turn, count in enumerate((1, 1, 8, 64, 512, 4096)):
            states, actions = np.tile(model.start, (count, 1)), np.tile(action, (count, 1))
            noise, began = model.noise(self._rng, count, 0), working_seconds()
            model.advance(states, actions, noise, 0)
            seconds = seconds_since(began)
            self.call_seconds = seconds / count
            if turn and seconds > _PILOT_SECONDS:  # The first call may import or compile.
                break

    def _thin(self, model: SampledModel) -> None:
        """Take expectations over fewer scenarios, if all the draws would leave too few paths."""
        offered = float(model.menu(model.start[None], 0)[0][0])
        self.step_seconds = (self.call_seconds + _VALUE_SECONDS) * offered * model.samples
        paths = self.steps_in(1) / (model.horizon or path_shape(model, 256)[1])
        count = max(int(model.samples * paths / _WANTED_PATHS), _FEWEST_SCENARIOS)
        if count < model.samples:
            calls = _SCENARIO_SHARE * self._budget.limit / self.call_seconds
            seen = [wander(model, calls / 16, self._rng, self._budget)]
            self._scenarios = Scenarios.chosen(model, count, calls, seen, self._rng, self._budget)
            self.model = self._scenarios.given_to(model)
            self.step_seconds *= count / model.samples

    def handed_over(self, policy: Policy) -> Policy:
        """A policy for `model`, in a form that keeps its scenarios when it is saved."""
        simulator = self.original.as_simulator()
        if simulator is None or self._scenarios is None:
            return policy
        return PolicyOnScenarios(simulator, self._scenarios, policy)

    def starts(self, sampler: Sampler, rng: np.random.Generator) -> States:
        """As many of the usual number of states as can be drawn in a share of the time."""
        model = self.model
        if not self.is_active:
            return sampler.draw(model, _POOL if model.is_compiled else _PYTHON_POOL, rng)
        states, budget = model.start[None].copy(), self._budget.share(_POOL_SHARE)
        with contextlib.suppress(OutOfTime), within(budget):
            for count in (_PYTHON_POOL >> 9, _PYTHON_POOL >> 6, _PYTHON_POOL >> 3, _PYTHON_POOL):
                states = sampler.draw(model, count, rng)
                if budget.has_used(1 / 8):
                    break
        return states


class Settings(TypedDict, total=False):
    """What every method takes. An iteration simulates `runs` paths of `length` steps."""

    iterations: int | None
    """By default 100, or as many as fit in the time limit if there is one."""
    runs: int | None
    """How many paths an iteration simulates."""
    length: int | None
    """How many steps each takes."""
    starts: Starts | None
    """Where paths begin: states, a sampler, or "start"."""
    discount: float | None
    """Learn a discounted stand-in, as is always done for average cost."""
    time_limit: float | None
    """In seconds."""
    seed: int
    """Of all the random numbers."""
    progress: ProgressCallback | None
    """Called at each checkpoint."""


class DivergenceError(SolveError):
    """Learned values left the range that true values must lie in."""


class Task:
    """Where paths start and how long they last, with a count of what they have cost.

    Paths start all over the state space where the states are numbered or `generalises` is set,
    and otherwise at the model's start. A `budget` that has begun replaces the time limit.
    """

    def __init__(
        self,
        model: Model,
        settings: Settings,
        generalises: bool = False,
        budget: Budget | None = None,
    ) -> None:
        require_model(model)
        known = Settings.__annotations__
        for name in settings.keys() - known.keys():
            raise InputError(f"unknown setting {name!r}; {suggestion(name, known)}")
        self.budget = budget or Budget(settings.get("time_limit"), settings.get("progress"))
        self.seed = settings.get("seed", 0)
        self.rng = generator(self.seed, "learning")
        self.pacing = Pacing(model, self.budget, self.seed)
        self.model = self.pacing.model
        """What to learn on: the model, or a copy that takes its expectations over fewer draws."""
        self.discount = _discount(model, settings.get("discount"))
        self.starts = self._starts(settings.get("starts"), generalises)
        self.most_iterations = _USUAL_ITERATIONS if self.budget.is_unlimited else math.inf
        if (iterations := settings.get("iterations")) is not None:
            self.most_iterations = whole_number("iterations", iterations)
        self.runs = self._runs(settings.get("runs"))
        self._is_shortened = False
        self.length = self._length(settings.get("length"))
        is_open = generalises and settings.get("starts") is None and model.horizon is not None
        self.explores_widely = is_open and model.as_simulator() is not None
        """Whether a fit would rest on the few states that one start and one policy lead to."""
        is_paced = self.pacing.is_active and settings.get("runs") is None
        self._affordable = self._first_paths() if is_paced else None
        self.steps = 0
        self.iteration = 1
        """The number of the iteration under way."""
        self.spent = self._largest_cost = self._largest_given = 0.0

    def _starts(self, given: Starts | None, generalises: bool) -> States:
        model = self.model
        if given is None and model.is_numbered and model.box is not None:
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

    def _runs(self, given: int | None) -> int:
        model = self.model
        if given is not None:
            runs = whole_number("runs", given)
        elif model.is_numbered and model.state_count:
            runs = min(max(model.state_count, 256), 8192)
        elif model.is_slow:
            runs = SLOW_RUNS
        else:
            runs = 512 if model.as_simulator() is None else 128
        needed = runs * sampled_periods(model) * (32 + 16 * model.dimension)
        require_memory(needed, f"{runs:,} paths", "use fewer runs, or a shorter horizon")
        return runs

    def _length(self, given: int | None) -> int:
        if self.model.horizon is not None:
            if given is not None:
                raise InputError("paths last until the horizon, so there is no length= to set")
            return self.model.horizon
        if given is not None:
            return whole_number("length", given)
        usual, paths = min(math.ceil(3 * self.reach), _LONGEST), _FEWEST_PATHS
        if len(self.starts) > 1:  # Many short paths give a steadier fit than a few long ones.
            usual, paths = _SPREAD_LENGTH, SLOW_RUNS
        affordable = max(self.pacing.steps_in(_ITERATION_SHARE) / paths, _SHORTEST)
        self._is_shortened = affordable < usual
        return int(min(usual, affordable))

    def _first_paths(self) -> float:
        """How many paths the first iteration can afford."""
        # Each period is fitted to one state of each path, so there the first fit needs many.
        steps = self.pacing.steps_in(_FIRST_FIT_SHARE if self.explores_widely else _ITERATION_SHARE)
        if self.model.has_dynamics:  # Only new states take time, and a pilot meets few of them.
            steps = min(steps, _FIRST_STEPS)
        return steps / self.length

    @property
    def paths(self) -> int:
        """In the next iteration: `runs`, or as many as leave time for a dozen iterations."""
        if self._affordable is None:
            return self.runs
        return int(min(self.runs, max(self._affordable, _FEWEST_PATHS)))

    @property
    def is_cut_down(self) -> bool:
        """Whether the time limit has made the paths fewer or shorter."""
        return self.paths < self.runs or self._is_shortened

    def took(self, seconds: float) -> None:
        """Note how long an iteration took."""
        if self._affordable is not None:
            growth = _ITERATION_SHARE * self.budget.limit / seconds
            self._affordable = self.paths * min(growth * (2 if self.explores_widely else 1), 8)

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

    def count(self, steps: int, cost: float, largest: float) -> None:
        """Note some simulated steps, with the sum of their costs and the largest in size."""
        self.steps, self.spent = self.steps + steps, self.spent + cost
        self._largest_cost = max(self._largest_cost, largest)

    def allow(self, values: ArrayLike) -> None:
        """Note initial or terminal values, beside which learned ones are not too large."""
        self._largest_given = max(self._largest_given, float(np.abs(values).max(initial=0)))

    def check(self, values: ArrayLike) -> None:
        """Raise a `DivergenceError` if these learned values are too large to be true."""
        largest = float(np.abs(values).max(initial=0))
        possible = self._largest_cost * self.reach + self._largest_given
        if not math.isfinite(largest) or largest > _DIVERGED * possible > 0:
            raise DivergenceError(
                f"the values diverged: one reached {largest:.3g} after {self.steps:,} steps, where "
                f"the {self.model.payoff}s seen allow {possible:.3g}. Try smaller steps, longer "
                "paths, a trace nearer to 1, or another basis"
            )


def _discount(model: Model, given: float | None) -> float:
    """The model's own, or else a stand-in."""
    if given is not None:
        return Criterion.of(given, model.horizon, None if model.horizon else "discounted").discount
    if model.criterion.kind == "average":
        return suggestion_for(model).discount or _STAND_IN_DISCOUNT
    return model.discount


class Walk:
    """One batch of a task's paths, taken a step at a time under a policy or given actions."""

    actions: IntArray
    """Those of the last step, (n, k)."""

    def __init__(self, task: Task, policy: AnyPolicy | None = None) -> None:
        self._task, self.states, self.t = task, task.first_states(), 0
        deciding = (lambda _: self.actions) if policy is None else policy
        self._runs = Replications(task.model, deciding, task.rng, task.paths, starts=self.states)
        self._ended = np.zeros(task.paths, np.bool_)

    @property
    def over(self) -> bool:
        """Whether the paths have their full length, or have all ended."""
        return self.t == self._task.length or bool(self._ended.all())

    def step(self, actions: IntArray | None = None) -> tuple[FloatArray, FloatArray]:
        """Take the policy's actions or, where there is no policy, these (n, k).

        Return their costs, and each next value's weight: the discount, or 0 where a path has ended.
        """
        task, runs, before = self._task, self._runs, self.states
        if task.iteration > 1:  # The first is finished, unless the model's functions are slow.
            task.budget.check()
        if actions is not None:
            self.actions = actions
        runs.costs[:] = 0.0
        self.actions = taken = runs.step()
        self.states, self.t, costs = runs.states.copy(), self.t + 1, runs.costs.copy()
        task.count(int((~self._ended).sum()), float(costs.sum()), float(np.abs(costs).max()))
        if task.model.criterion.kind == "total":
            self._ended = (costs == 0) & (self.states == before).all(axis=1)
            if len(still := np.flatnonzero(self._ended)):
                listed = task.pacing.original.list_transitions(before[still], taken[still])
                self._ended[still] = free_stays(listed, before[still]).some
        return costs, np.where(self._ended, 0.0, task.discount)
