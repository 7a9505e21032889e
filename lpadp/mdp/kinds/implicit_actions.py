"""Models whose actions are too many to list. They find actions by a search of their own."""

from abc import abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Self

import numpy as np

from lpadp.mdp.kinds import function_cache
from lpadp.mdp.model import Model
from lpadp.mdp.policy import Policy, ValueFunction
from lpadp.mdp.state_index import StateIndex, sorted_distinct
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray, kernel_ready
from lpadp.runtime.compiled import Record


class Consequences(NamedTuple):
    """Of n states and actions, with m outcomes each. Only available ones need be filled."""

    available: BoolArray
    costs: FloatArray
    """(n,): expected, to be minimised."""
    probabilities: FloatArray
    """(n, m)."""
    next_states: IntArray
    """(n, m, d)."""


class UnlistedModel(Model):
    lists_actions = False
    has_dynamics = False
    is_compiled = False

    @abstractmethod
    def consequences(self, states: IntArray, actions: IntArray, t: int) -> Consequences: ...

    @abstractmethod
    def greedy(self, value: ValueFunction, discount: float) -> Policy: ...

    @abstractmethod
    def random_actions(self, states: IntArray, rng: np.random.Generator, t: int = 0) -> IntArray:
        """An available action (n, k) in each state, by any distribution."""

    def allows(self, states: IntArray, actions: IntArray, t: int) -> BoolArray:
        pairs, numbers = sorted_distinct(np.hstack([states, actions]))
        size = self.dimension
        return self.consequences(pairs[:, :size], pairs[:, size:], t).available[numbers]

    def as_implicit(self) -> Self:
        return self

    def dynamics_for(
        self, states: IntArray, actions: IntArray, t: int
    ) -> AbstractContextManager[Record]:
        """A store in which each state has just the available actions that are given for it."""
        size = self.dimension
        pairs = sorted_distinct(np.hstack([states, actions]))[0]
        found = self.consequences(pairs[:, :size], pairs[:, size:], t)
        distinct, owners = sorted_distinct(pairs[:, :size])
        kept = found.available
        store = function_cache.Listed(
            lister=0,
            header_address=0,
            timed=False,
            header=np.zeros(function_cache.NEXT_STATES + 1, np.int64),
            key=np.zeros(size + 1, np.int64),
            known=StateIndex.of(kernel_ready(np.pad(distinct, ((0, 0), (0, 1))), np.int64)),
            option_start=np.searchsorted(owners[kept], np.arange(len(distinct) + 1)),
            labels=kernel_ready(pairs[kept, size:], np.int64),
            costs=found.costs[kept],
            outcome_start=np.arange(kept.sum() + 1) * found.probabilities.shape[1],
            probabilities=found.probabilities[kept].ravel(),
            next_states=kernel_ready(found.next_states[kept].reshape(-1, size), np.int64),
            limits=np.zeros((2, size), np.int64),
            used_slots=np.zeros(0, np.int64),
        )
        return nullcontext(store)
