"""Policies that work harder at each decision: limited lookahead, and rollout."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp.criterion import Criterion
from lpadp.mdp.lookahead import look_ahead
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy, Policy, ValueFunction
from lpadp.mdp.solution import Solution
from lpadp.mdp.state_index import distinct
from lpadp.mdp.storing import Given, Stored
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import InputError, TooLargeError, whole_number
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import one_call
from lpadp.simulation.policies import (
    CheckedValue,
    discount_in,
    greedy,
    stand_in_discount,
    zero_value,
)
from lpadp.simulation.replications import Replications
from lpadp.simulation.samplers import require_sample

_RUNS_AT_ONCE = 1 << 16
_MOST_DEPTH = 50
_NEGLIGIBLE_WEIGHT = 1e-3
_UNDISCOUNTED_STEPS = 1000


def _value_of(model: Model, value: ValueFunction | Solution) -> ValueFunction:
    function = value.value if isinstance(value, Solution) else value
    if not callable(function):
        raise InputError(f"a value function must be a function of states, not {value!r}")
    return CheckedValue(model, function)


@dataclass(frozen=True, eq=False)
class BackedUpValue:
    """The least cost of one step, after which `later` takes over."""

    saved_as = "value/backed-up"

    model: Model
    later: ValueFunction
    discount: float

    @one_call()
    def __call__(self, states: ArrayLike, t: int = 0) -> FloatArray:
        model, factor = self.model, self.discount
        batch, places = distinct(model.as_states(states))
        ahead = look_ahead(model, self.later, batch, factor, t=t if model.horizon else 0)
        return model.sign * (ahead.cost + factor * (ahead.value + ahead.drift))[places]

    def stored(self) -> dict[str, Any]:
        discount = stand_in_discount(self.model, self.discount)
        return {"model": self.model, "later": Given(self.later, "value"), "discount": discount}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        return cls(stored.model, stored.function("later", "value"), discount_in(stored))


def lookahead(
    model: Model, value: ValueFunction | Solution, depth: int = 2, discount: float | None = None
) -> Policy:
    """The first action of the best plan for `depth` steps, after which `value` takes over.

    Expectations are exact, so the work grows with the states within `depth` steps.
    """
    factor = model.discount if discount is None else Criterion.of(discount).discount
    function = _value_of(model, value)
    if (depth := whole_number("depth", depth)) > _MOST_DEPTH:
        raise TooLargeError(
            f"depth is {depth:,}, and the limit is {_MOST_DEPTH}; use rollout, or solve_exact"
        )
    for _ in range(depth - 1):
        function = CheckedValue(model, BackedUpValue(model, function, factor))
    return greedy(model, function, discount)


def rollout(
    model: Model,
    policy: AnyPolicy | Solution,
    value: ValueFunction | Solution | None = None,
    *,
    steps: int | None = None,
    runs: int = 64,
    seed: int = 0,
) -> Policy:
    """The action that is best if `policy` takes the next `steps`, and `value` then takes over.

    Each next state is valued by `runs` simulations, on the same random numbers for all states.
    By default they last to the horizon, or until the discount has fallen to 0.001, or 1,000 steps.
    """
    return greedy(model, simulated_values(model, policy, value, steps, runs, seed))


def simulated_values(
    model: Model,
    policy: AnyPolicy | Solution,
    value: ValueFunction | Solution | None,
    steps: int | None,
    runs: int,
    seed: int,
) -> ValueFunction:
    """The values that `rollout` is greedy on."""
    base = policy.policy if isinstance(policy, Solution) else policy
    final = _value_of(model, zero_value(model) if value is None else value)
    runs, seed = whole_number("runs", runs), whole_number("seed", seed, 0)
    length = _default_steps(model) if steps is None else whole_number("steps", steps)
    return SimulatedValue(model, base, final, length, runs, seed)


@dataclass(frozen=True, eq=False)
class SimulatedValue:
    """The mean of `runs` simulations of `policy` for `steps`, after which `final` takes over."""

    saved_as = "value/simulated"

    model: Model
    policy: AnyPolicy
    final: ValueFunction
    steps: int
    runs: int
    seed: int

    def _simulated(self, states: IntArray, t: int) -> FloatArray:
        model, runs, rng = self.model, self.runs, generator(self.seed, "rollout")
        require_sample(model, len(states) * runs)
        starts, end = np.repeat(states, runs, axis=0), min(t + self.steps, model.horizon or 2**62)
        paths = Replications(
            model, self.policy, rng, len(starts), model.discount, starts=starts, t=t, streams=runs
        )
        figures = model.sign * paths.run_to(end)
        if end != model.horizon:
            figures += model.discount ** (end - t) * self.final(paths.states, end)
        return np.asarray(figures.reshape(-1, runs).mean(axis=1))

    @one_call()
    def __call__(self, states: ArrayLike, t: int = 0) -> FloatArray:
        batch, places = distinct(self.model.as_states(states))
        pieces = np.array_split(batch, min(1 + len(batch) * self.runs // _RUNS_AT_ONCE, len(batch)))
        return np.concatenate([self._simulated(piece, t) for piece in pieces])[places]

    def stored(self) -> dict[str, Any]:
        pieces = {"policy": Given(self.policy, "policy"), "final": Given(self.final, "value")}
        return {**vars(self), **pieces}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        pieces = stored.function("policy", "policy"), stored.function("final", "value")
        counts = stored.whole("steps", 1), stored.whole("runs", 1), stored.whole("seed", 0, 2**128)
        return cls(stored.model, *pieces, *counts)


def _default_steps(model: Model) -> int:
    if model.horizon is not None:
        return model.horizon
    if model.discount == 1:
        return _UNDISCOUNTED_STEPS
    return math.ceil(math.log(_NEGLIGIBLE_WEIGHT) / math.log(max(model.discount, 1e-9)))
