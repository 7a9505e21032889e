"""Policies that work on any model: greedy on a value function, and random."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp.basis.standard import Polynomial
from lpadp.basis.value import StagedValue, linear_value
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.lookahead import IndexedValues, best_option, look_ahead
from lpadp.mdp.model import Model
from lpadp.mdp.policy import (
    ActionChances,
    CompiledPolicy,
    CompiledValue,
    Policy,
    StagedValueFunction,
    ValueFunction,
)
from lpadp.mdp.records import Dynamics, Rule, random_option
from lpadp.mdp.storing import Given, Stored
from lpadp.mdp.transitions import all_actions
from lpadp.mdp.user_calls import one_per_state
from lpadp.runtime.arrays import FloatArray, IntArray, scratch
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
        here = dynamics.anchor(self.values, state, t + 1)
        option, _ = best_option(dynamics, self.values, state, t, here, self.weight, (first, end))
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

    @property
    def is_stateless(self) -> bool:
        """Whether it calls no value function of the user's, so that its copies decide alike."""
        model, value = self.model, self.value
        if not (model.has_dynamics and isinstance(value, StagedValue)):
            return False
        return value.basis.closed_form(model.dimension) is not None

    def stored(self) -> dict[str, Any]:
        value = self.value.value if isinstance(self.value, Tabulated) else self.value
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
    """A value function on numbered states, worked out once for each."""

    def __init__(self, value: ValueFunction, model: Model) -> None:
        assert model.state_count is not None
        self.value, self._table = value, value(np.arange(model.state_count)[:, None])

    def __call__(self, states: ArrayLike, t: int = 0) -> FloatArray:
        return self.value(states)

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
        result = value(batch) if model.horizon is None else value(batch, t)
        return one_per_state(result, len(batch), "values")

    def stored(self) -> dict[str, Any]:
        return {"model": self.model, "value": Given(self.function, "value")}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        return cls(stored.model, stored.function("value", "function"))

    def __repr__(self) -> str:
        return repr(self.function)


def zero_value(model: Model) -> ValueFunction:
    return linear_value(Polynomial(0), np.zeros(1), model.dimension)


def greedy(model: Model, value: ValueFunction, discount: float | None = None) -> Policy:
    """The policy that looks one step ahead on `value`, with the model's discount by default.

    `value` maps states (n, d) to (n,). With a horizon it also takes the time.
    """
    factor = model.discount if discount is None else Criterion.of(discount).discount
    if getattr(value, "dimension", model.dimension) != model.dimension:
        raise InputError(f"{value} is not for states of {model.dimension} coordinates")
    if not model.lists_actions and (searching := model.greedy(value, factor)) is not None:
        return searching
    if isinstance(value, StagedValueFunction):
        return GreedyPolicy(model, value, factor)
    if model.criterion.kind == "total" and factor == 1:
        from lpadp.exact.shortest_path import finishing_policy

        own = value if isinstance(value, CompiledValue) else CheckedValue(model, value)
        if (finishing := finishing_policy(model, own)) is not None:
            return finishing
    if not isinstance(value, CompiledValue):
        value = CheckedValue(model, value)
        if not model.is_numbered or model.horizon is not None:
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
        draw = uniform(memory[0], t * dynamics.parts() + part)
        return random_option(dynamics, state, part, draw)


class RandomPolicy(CompiledPolicy):
    """Takes each available action with equal probability.

    `seed` is for direct calls. A simulation supplies its own random numbers.
    """

    saved_as = "policy/random"

    randomises = True

    def __init__(self, model: Model, seed: int = 0) -> None:
        self.model, self._rng = model, generator(seed, "random policy")

    def compiled(self) -> Record:
        return _Random()

    def action_chances(self, states: IntArray, t: int) -> ActionChances:
        owners, actions = all_actions(self.model, states, t)
        return ActionChances(owners, actions, 1 / np.bincount(owners)[owners])

    def memory(self, states: IntArray, rng: np.random.Generator) -> IntArray:
        return stream_keys(rng, len(states)).reshape(-1, 1)

    def __call__(self, states: ArrayLike, t: int = 0) -> IntArray:
        batch, t = self.model.as_states(states), self.model.as_time(t)
        return self.model.for_user(self.model.random_actions(batch, self._rng, t))

    def stored(self) -> dict[str, Any]:
        return {"model": self.model, "draws": self._rng.bit_generator.state}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        policy = cls(stored.model)
        policy._rng = stored.generator("draws")
        return policy

    def __repr__(self) -> str:
        return "<random policy>"
