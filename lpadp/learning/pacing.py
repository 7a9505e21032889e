"""What a step costs where a model's functions are in Python, and how to make it cheaper."""

import contextlib
import math
import statistics

import numpy as np

from lpadp.mdp.kinds.sampled import SampledModel
from lpadp.mdp.model import Model
from lpadp.mdp.policy import Policy
from lpadp.runtime.arrays import States
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget, OutOfTime, seconds_since, within, working_seconds
from lpadp.simulation.policies import RandomPolicy
from lpadp.simulation.replications import Replications
from lpadp.simulation.samplers import Sampler
from lpadp.simulation.scenarios import PolicyOnScenarios, Scenarios, path_shape, wander

_POOL, _PYTHON_POOL = 50_000, 2_048
"""How many start states to draw."""
_PILOT_SHARE, _SCENARIO_SHARE, _POOL_SHARE = 0.2, 0.08, 0.15
"""Of a time limit: for timing the model, choosing its scenarios and drawing start states."""
_PILOT_SECONDS = 0.01
_PILOT_STEPS = 8
_VALUE_SECONDS = 2e-7
"""About what it takes to value one outcome."""
_WANTED_PATHS = 512
_FEWEST_SCENARIOS = 3


class Pacing:
    """Nothing is measured or cut with no time limit, compiled dynamics or a family's own method."""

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
                    self._time_steps(model)
                else:
                    self._time_calls(simulator)
                    self._thin(simulator)

    def steps_in(self, share: float) -> float:
        """How many steps fit in this share of the time limit."""
        return share * self._budget.limit / self.step_seconds if self.is_active else math.inf

    def _time_steps(self, model: Model) -> None:
        """Only a state that is new calls the model's functions, so only those are counted."""
        runs = Replications(model, RandomPolicy(model), self._rng, 2)
        seen, times = set[object](), list[float]()
        while runs.t < min(_PILOT_STEPS, model.horizon or _PILOT_STEPS):
            period = runs.t if model.varies_with_time else 0
            fresh = {(period, *state) for state in runs.states.tolist()} - seen
            began = working_seconds()
            runs.advance(runs.t + 1)
            if fresh:
                seen |= fresh
                times.append(seconds_since(began) / len(fresh))
                self.step_seconds = statistics.median(times[1:] or times)  # One may load kernels.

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
