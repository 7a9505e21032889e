"""A policy that draws its action from a table of probabilities."""

from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from lpadp.exact.lookup import _Lookup
from lpadp.exact.numbering import Schedule
from lpadp.mdp.arrays import FloatArray, IntArray, kernel_ready
from lpadp.mdp.compiled import Record, record
from lpadp.mdp.errors import InputError
from lpadp.mdp.model import Model
from lpadp.mdp.noise import generator, stream_keys, uniform
from lpadp.mdp.policy import CompiledPolicy
from lpadp.mdp.records import Dynamics, Rule, find_option
from lpadp.mdp.state_index import StateIndex, state_numbers
from lpadp.mdp.storing import Stored, matrix_data


@record(Rule)
class _Draws(NamedTuple):
    """The memory holds the key of the replication's own random numbers."""

    schedule: Record
    starts: IntArray
    chances: FloatArray
    labels: IntArray

    def choose(
        self, dynamics: Dynamics, state: IntArray, t: int, memory: IntArray, part: int
    ) -> int:
        place = self.schedule.number(state, t)
        entry, left = self.starts[place], uniform(memory[0], t)  # All the parts share one draw.
        while entry + 1 < self.starts[place + 1] and left >= self.chances[entry]:
            left -= self.chances[entry]
            entry += 1
        return find_option(dynamics, state, part, self.labels[entry])


class RandomisedPolicy(_Lookup, CompiledPolicy):
    """`table` has a row for each place in the schedule, and a column for each of `actions` (A, k).

    Calling it draws an action. A simulation supplies its own random numbers.
    """

    saved_as = "policy/randomised"

    def __init__(
        self, model: Model, schedule: Schedule, table: scipy.sparse.csr_array, actions: IntArray
    ) -> None:
        super().__init__(model, schedule, None)
        self._table, self._actions, self._rng = table, actions, generator(0, "randomised policy")
        self._draws = kernel_ready(table.indptr, np.int64), table.data, actions[table.indices]

    @property
    def actions(self) -> IntArray:
        """The action behind each column of `action_probabilities`."""
        return self.model.for_user(self._actions)

    def columns_of(self, actions: IntArray) -> IntArray:
        return state_numbers(StateIndex.of(self._actions), kernel_ready(actions, np.int64))

    def _checked_places(self, states: IntArray, t: int) -> IntArray:
        return self._places(states, self.model.as_time(t) if self.model.horizon else 0)

    def action_probabilities(self, states: ArrayLike, t: int = 0) -> FloatArray:
        return self._table[self._checked_places(self.model.as_states(states), t)].toarray()

    def compiled(self) -> Record:
        return _Draws(self.schedule.compiled(), *self._draws)

    def memory(self, states: IntArray, rng: np.random.Generator) -> IntArray:
        self._checked_places(states, 0)
        return stream_keys(rng, len(states)).reshape(-1, 1)

    def __call__(self, states: ArrayLike, t: int = 0) -> IntArray:
        batch = self.model.as_states(states)
        self._checked_places(batch, t)
        keys = stream_keys(self._rng, len(batch)).reshape(-1, 1)
        return self.model.for_user(self.decide(batch, keys, self.model.as_time(t)))

    @property
    def mixed_count(self) -> int:
        """In how many states, over all times, it draws between actions."""
        return int(np.count_nonzero(np.diff(self._table.indptr) > 1))

    def stored(self) -> dict[str, Any]:
        return {
            **self._stored(),
            "actions": self._actions,
            "probabilities": matrix_data(self._table),
            "draws": self._rng.bit_generator.state,
        }

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        model, schedule, first = stored.model, cls._schedule_in(stored), 0
        actions, periods = stored.integers("actions", [None, model.action_size]), model.horizon or 1
        table = stored.matrix("probabilities", (schedule.places(periods), len(actions)))
        table = table.astype(np.float64)
        if not (table.data >= 0).all() or not np.allclose(table.sum(axis=1), 1):
            raise InputError("each state's probabilities must sum to 1")
        if model.horizon != stored.solved.horizon:
            raise InputError("the policy is for another horizon")
        policy = cls(model, schedule, table, actions)
        for t, space in enumerate(schedule.spaces[:periods]):
            rows, first = table[first : first + space.count], first + space.count
            states = np.repeat(space.states(), np.diff(rows.indptr), axis=0)
            policy._check_fits(states, actions[rows.indices], t)
        policy._rng = stored.generator("draws")
        return policy

    def __repr__(self) -> str:
        return f"<table of actions, drawn at random in {self.mixed_count:,} states>"
