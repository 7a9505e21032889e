"""What a table of Q-factors has learned."""

from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp.improvement.bases import zero_value
from lpadp.learning.factors import QTable
from lpadp.learning.steps import MEAN, VISITS
from lpadp.learning.task import Task
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.model import Model
from lpadp.mdp.policy import Policy
from lpadp.mdp.state_index import StateIndex, state_numbers
from lpadp.mdp.storing import Stored
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray
from lpadp.runtime.errors import InputError
from lpadp.simulation.policies import greedy


def keys_of(model: Model, states: IntArray, t: int) -> IntArray:
    return states if model.horizon is None else np.column_stack([states, np.full(len(states), t)])


class _Entries(NamedTuple):
    """The options of each part of each key, one after another."""

    starts: IntArray
    labels: IntArray
    costs: FloatArray
    tried: BoolArray


class LearnedFactors:
    """The value function of a table of Q-factors. A state that was never seen acts myopically."""

    saved_as = "value/factors"
    saved_methods: ClassVar = {"policy": "policy"}

    def __init__(
        self, model: Model, keys: IntArray, actions: IntArray, values: FloatArray, entries: _Entries
    ) -> None:
        """`values` has a last entry for the states that were never seen."""
        self.model, self._keys, self._index = model, keys, StateIndex.of(keys)
        self._actions, self._values, self._entries = actions, values, entries

    @classmethod
    def of(cls, task: Task, table: QTable) -> Self:
        factors, keys = table.factors, table.keys
        level, cells = float(factors.level[0]) * task.reach, factors.cells[: factors.used()]
        actions, values = table.best()
        task.check(values + level)
        # Rows are only ever appended, so the table's own arrays need no copies.
        entries = _Entries(
            factors.starts[: len(keys) * factors.parts + 1],
            factors.labels[: len(cells)],
            cells[:, :, MEAN].mean(axis=1) + level / factors.parts,
            np.asarray(cells[:, :, VISITS].any(axis=1)),
        )
        values = task.model.sign * np.append(values + level, level + table.initial)
        return cls(task.model, keys, actions, values, entries)

    @cached_property
    def _myopic(self) -> Policy:
        return greedy(self.model, zero_value(self.model))

    def _rows(self, states: IntArray, t: int) -> IntArray:
        return state_numbers(self._index, keys_of(self.model, states, self.model.as_time(t)))

    def __call__(self, states: ArrayLike, t: int = 0) -> FloatArray:
        batch = self.model.as_states(states)
        if t == self.model.horizon:
            return self.model.terminal(batch)
        return np.asarray(self._values[self._rows(batch, t)])

    def factors(self, state: ArrayLike, t: int = 0) -> tuple[IntArray, FloatArray]:
        """One state's options and their Q-factors, part after part."""
        model, entries = self.model, self._entries
        if (row := self._rows(model.as_states(state), t)[0]) < 0:
            raise InputError(f"state {state!r} was never visited")
        own = slice(*entries.starts[[row * model.parts, (row + 1) * model.parts]])
        return entries.labels[own].copy(), model.sign * entries.costs[own]

    @cached_property
    def _by_option(self) -> tuple[StateIndex, FloatArray]:
        entries = self._entries
        groups = np.repeat(np.arange(len(entries.starts) - 1), np.diff(entries.starts))
        costs = np.append(np.where(entries.tried, entries.costs, np.nan), np.nan)
        return StateIndex.of(np.column_stack([groups, entries.labels])), costs

    def decision_values(self, states: IntArray, actions: IntArray, t: int) -> FloatArray:
        """The factor of each checked state's action (n, k), or NaN if it was never tried."""
        (index, costs), parts = self._by_option, self.model.parts
        asked = (self._rows(states, t)[:, None] * parts + np.arange(parts)).ravel()
        found = state_numbers(index, np.column_stack([asked, actions.reshape(len(asked), -1)]))
        return np.asarray(self.model.sign * costs[found].reshape(-1, parts).sum(axis=1))

    def policy(self, states: ArrayLike, t: int = 0) -> IntArray:
        model = self.model
        rows = self._rows(batch := model.as_states(states), t)
        actions = model.for_user(self._actions[rows])
        if (rows < 0).any():
            actions[rows < 0] = self._myopic(batch[rows < 0], t)
        return actions

    def stored(self) -> dict[str, Any]:
        learned = {"keys": self._keys, "actions": self._actions, "values": self._values}
        return {"model": self.model, **learned, **self._entries._asdict()}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        model = stored.model
        keys = stored.integers("keys", [None, keys_of(model, model.start[None], 0).shape[1]])
        limits = (0, model.action_count - 1) if isinstance(model, TabularMDP) else ()
        actions = stored.integers("actions", [len(keys) or 1, model.action_size], *limits)
        labels = stored.integers("labels", [None, model.action_size // model.parts], *limits)
        entries = _Entries(
            stored.starts("starts", len(labels), len(keys) * model.parts),
            labels,
            stored.floats("costs", [len(labels)], finite=False),
            stored.array("tried", [len(labels)], "b"),
        )
        return cls(model, keys, actions, stored.floats("values", [len(keys) + 1]), entries)
