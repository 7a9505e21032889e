"""Policies that work on any model: greedy on a value function, and random."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp.criterion import Criterion
from lpadp.mdp.kinds.implicit_actions import UnlistedModel
from lpadp.mdp.kinds.sampled import SampledModel
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.lookahead import IndexedValues, best_option, look_ahead
from lpadp.mdp.model import Model
from lpadp.mdp.policy import (
    CompiledPolicy,
    CompiledValue,
    Policy,
    StagedValueFunction,
    ValueFunction,
)
from lpadp.mdp.records import NONE, Dynamics, Rule
from lpadp.mdp.storing import Given, Stored
from lpadp.runtime.arrays import FloatArray, IntArray, as_floats, scratch
from lpadp.runtime.compiled import Record, record, signed
from lpadp.runtime.errors import InputError
from lpadp.runtime.noise import generator, scramble, stream_keys, uniform

_LOW_BITS = (1 << 16) - 1


@record(Rule)
class _Greedy(NamedTuple):
    values: Record
    weight: float
    timed: bool
    multipliers: IntArray
    anchor_hash: IntArray
    remembered: IntArray
    """Recent choices. The low bits of a state's hash pick the entry, and the other 48 mark it."""

    def rehash(self, state: IntArray) -> None:
        total = np.uint64(0)
        for coordinate in range(len(state)):
            total += np.uint64(self.multipliers[coordinate]) * np.uint64(state[coordinate])
        self.anchor_hash[0] = total

    def enter(self, dynamics: Dynamics, state: IntArray, t: int, memory: IntArray) -> None:
        self.values.at(state, t + 1)
        self.rehash(state)

    def observe(self, dynamics: Dynamics, state: IntArray, memory: IntArray, outcome: int) -> bool:
        dynamics.follow(self.values, state, outcome)
        self.rehash(state)
        return False

    def choose(
        self, dynamics: Dynamics, state: IntArray, t: int, memory: IntArray, part: int
    ) -> int:
        first, end = dynamics.options(state, part)
        question = part + dynamics.parts() * t * self.timed
        key = signed(scramble(np.uint64(self.anchor_hash[0]) + np.uint64(question)))
        entry = key & _LOW_BITS
        mark = key ^ entry
        rank = self.remembered[entry] ^ mark
        if 0 < rank <= end - first and dynamics.available(state, first + rank - 1):
            return int(first + rank - 1)
        option, _ = best_option(dynamics, self.values, state, t, 0.0, self.weight, (first, end))
        if end - first <= _LOW_BITS:
            self.remembered[entry] = mark | (option - first + 1)
        return option


def stand_in_discount(model: Model, discount: float) -> float | None:
    """To store: None for the model's own, so that it follows the model."""
    return None if discount == model.discount else discount


def discount_in(stored: Stored) -> float:
    return stored.number("discount", 0, 1) if stored.has("discount") else stored.model.discount


class GreedyPolicy:
    """Takes the first action that is best for cost + discount × E value(next state)."""

    saved_as = "policy/greedy"

    def __init__(self, model: Model, value: ValueFunction, discount: float) -> None:
        self.model, self.value, self.discount = model, value, discount

    def __call__(self, states: ArrayLike, t: int = 0) -> IntArray:
        model = self.model
        batch, t = model.as_states(states), model.as_time(t)
        return model.for_user(look_ahead(model, self.value, batch, self.discount, t=t).actions)

    def stored(self) -> dict[str, Any]:
        value = self.value._value if isinstance(self.value, Tabulated) else self.value
        return {
            "model": self.model,
            "value": Given(value.function if isinstance(value, CheckedValue) else value, "value"),
            "discount": stand_in_discount(self.model, self.discount),
        }

    @classmethod
    def restored(cls, stored: Stored) -> Policy:
        return greedy(stored.model, stored.function("value", "function"), discount_in(stored))

    def __repr__(self) -> str:
        return f"<greedy policy for {self.value}>"


class _CompiledGreedyPolicy(GreedyPolicy, CompiledPolicy):
    saved_as = GreedyPolicy.saved_as
    value: CompiledValue

    def compiled(self) -> Record:
        return _Greedy(
            self.value.compiled(),
            self.model.sign * self.discount,
            self.model.horizon is not None,
            stream_keys(generator(0, "hashing"), self.model.dimension) | 1,
            scratch(1, np.int64),
            np.zeros(_LOW_BITS + 1, np.int64),
        )


class Tabulated(CompiledValue):
    def __init__(self, value: ValueFunction, model: TabularMDP) -> None:
        self._value = value
        self._table = value(model.box.states())

    def __call__(self, states: ArrayLike, t: int = 0) -> FloatArray:
        return self._value(states)

    def compiled(self) -> Record:
        return IndexedValues(self._table)


class CheckedValue:
    """A user's value function, with its results checked and the terminal value at the horizon."""

    saved_as = "value/checked"

    def __init__(self, model: Model, function: ValueFunction) -> None:
        self.model, self.function = model, function

    def __call__(self, states: ArrayLike, t: int = 0) -> FloatArray:
        model, value = self.model, self.function
        batch = model.as_states(states)
        if t == model.horizon:
            return model.terminal(batch)
        result = as_floats(value(batch) if model.horizon is None else value(batch, t), "values")
        if result.shape not in ((len(batch),), (len(batch), 1)):
            raise InputError(f"values must have shape ({len(batch)},), not {result.shape}")
        return result.ravel()

    def stored(self) -> dict[str, Any]:
        return {"model": self.model, "value": Given(self.function, "value")}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        return cls(stored.model, stored.function("value", "function"))

    def __repr__(self) -> str:
        return repr(self.function)


def greedy(model: Model, value: ValueFunction, discount: float | None = None) -> Policy:
    """The policy that looks one step ahead on `value`, with the model's discount by default.

    `value` maps states (n, d) to (n,). With a horizon it also takes the time.
    """
    factor = model.discount if discount is None else Criterion.of(discount).discount
    if getattr(value, "dimension", model.dimension) != model.dimension:
        raise InputError(f"{value} is not for states of {model.dimension} coordinates")
    if isinstance(model, UnlistedModel):
        return model.greedy(value, factor)
    if isinstance(value, StagedValueFunction):
        return GreedyPolicy(model, value, factor)
    if model.criterion.kind == "total" and factor == 1:
        from lpadp.exact.finishing import finishing_policy

        own = value if isinstance(value, CompiledValue) else CheckedValue(model, value)
        if (finishing := finishing_policy(model, own)) is not None:
            return finishing
    if not isinstance(value, CompiledValue):
        value = CheckedValue(model, value)
        if not isinstance(model, TabularMDP) or model.horizon is not None:
            return GreedyPolicy(model, value, factor)
        value = Tabulated(value, model)
    return _CompiledGreedyPolicy(model, value, factor)


@record(Rule)
class _Random(NamedTuple):
    """The memory holds the key of the replication's own random numbers."""

    unused: int = 0

    def choose(
        self, dynamics: Dynamics, state: IntArray, t: int, memory: IntArray, part: int
    ) -> int:
        first, end = dynamics.options(state, part)
        count = 0
        for option in range(first, end):
            count += dynamics.available(state, option)
        skip = int(count * uniform(memory[0], t * dynamics.parts() + part))
        for option in range(first, end):
            skip -= dynamics.available(state, option)
            if skip < 0:
                return option
        return NONE


class RandomPolicy(CompiledPolicy):
    """Takes each available action with equal probability.

    `seed` is for direct calls. A simulation supplies its own random numbers.
    """

    saved_as = "policy/random"

    randomises = True
    is_uniform = True
    """Tells exact evaluation the probabilities."""

    def __init__(self, model: Model, seed: int = 0) -> None:
        self.model, self._rng = model, generator(seed, "random policy")

    def compiled(self) -> Record:
        return _Random()

    def memory(self, states: IntArray, rng: np.random.Generator) -> IntArray:
        return stream_keys(rng, len(states)).reshape(-1, 1)

    def __call__(self, states: ArrayLike, t: int = 0) -> IntArray:
        batch, t = self.model.as_states(states), self.model.as_time(t)
        return self.model.for_user(random_actions(self.model, batch, self._rng, t))

    def stored(self) -> dict[str, Any]:
        return {"model": self.model, "draws": self._rng.bit_generator.state}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        policy = cls(stored.model)
        policy._rng = stored.generator("draws")
        return policy

    def __repr__(self) -> str:
        return "<random policy>"


def random_actions(
    model: Model, states: IntArray, rng: np.random.Generator, t: int = 0
) -> IntArray:
    """One random action (n, k) in each checked state."""
    if isinstance(model, UnlistedModel | SampledModel):
        return model.random_actions(states, rng, t)
    policy = RandomPolicy(model)
    return policy.decide(states, policy.memory(states, rng), t).reshape(-1, model.action_size)
