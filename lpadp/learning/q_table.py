"""A growing table of Q-factors: the one update behind Q-learning and Sarsa, and its result."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp.learning.exploration import Exploration, RandomStream, epsilon_greedy, pick
from lpadp.learning.stores import (
    MEAN,
    VISITS,
    StepSize,
    checked_step,
    polynomial,
    smooth,
    standard_error,
)
from lpadp.learning.task import Task
from lpadp.mdp.model import Model
from lpadp.mdp.policy import Policy
from lpadp.mdp.records import NONE, Dynamics
from lpadp.mdp.state_index import StateIndex, add_states, state_numbers, states_in
from lpadp.mdp.storing import Stored
from lpadp.mdp.transitions import owners_of
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray
from lpadp.runtime.compiled import Record, kernel, record
from lpadp.runtime.errors import InputError
from lpadp.simulation.policies import greedy, zero_value


class Update(NamedTuple):
    step: StepSize
    exploration: Exploration
    on_policy: bool
    """Sarsa's target, which values the next state by the action that is really taken."""
    centred: bool
    """Learn the part that all factors share as one number. Else a discount near 1 is slow."""

    @staticmethod
    def of(
        step: StepSize | None, rule: Exploration | None, on_policy: bool, centred: bool
    ) -> "Update":
        """From a user's choices, with the usual ones for None."""
        if rule is not None and not isinstance(rule, Exploration):
            raise InputError(f"exploration is one such as epsilon_greedy(0.1), not {rule!r}")
        step = checked_step(step, polynomial())
        return Update(step, rule or epsilon_greedy(), bool(on_policy), centred)


@record()
class Factors(NamedTuple):
    """A state's row has a group of entries for each part of the decision, one for each option.

    An action's factor is the sum of its entries, which loses nothing, since costs and
    probabilities add over the parts.
    """

    known: StateIndex
    parts: int
    starts: IntArray
    ranks: IntArray
    """Each entry's place in the range of its part's options."""
    labels: IntArray
    cells: FloatArray
    """(entries, copies, 3). Double Q-learning has two copies."""
    level: FloatArray
    """(1,): what centring takes off each cost."""
    update: Update
    stream: RandomStream

    def used(self) -> int:
        return int(self.starts[self.known.filled[0] * self.parts])

    def mean(self, entry: int) -> float:
        return float(self.cells[entry, 0, MEAN] + self.cells[entry, -1, MEAN]) / 2

    def spread(self, entry: int) -> float:
        return standard_error(self.cells[entry, 0])

    def row(self, dynamics: Dynamics, state: IntArray) -> int:
        """The row of the open state, new if need be, or NONE if there is no room."""
        row = self.known.find(state)
        if row != NONE or self.known.filled[0] == len(self.known.states):
            return row
        entry, group = self.used(), self.known.filled[0] * self.parts
        for part in range(self.parts):
            first, end = dynamics.options(state, part)
            for option in range(first, end):
                if dynamics.available(state, option):
                    if entry == len(self.ranks):
                        return NONE
                    self.ranks[entry] = option - first
                    for place in range(self.labels.shape[1]):
                        self.labels[entry, place] = dynamics.label(state, option, place)
                    entry += 1
            self.starts[group + part + 1] = entry
        return self.known.add(state)

    def choose(self, row: int, taken: IntArray) -> None:
        for part in range(self.parts):
            group = row * self.parts + part
            first, end = self.starts[group], self.starts[group + 1]
            taken[part] = self.update.exploration.pick(self, first, end, self.stream)

    def least(self, group: int, copy: int) -> int:
        best = self.starts[group]
        for entry in range(best + 1, self.starts[group + 1]):
            if self.cells[entry, copy, MEAN] < self.cells[best, copy, MEAN]:
                best = entry
        return int(best)

    def learn(self, taken: IntArray, cost: float, carry: float, row: int, then: IntArray) -> float:
        """Learn from a step that led to `row`, where `then` will be taken. Return the error."""
        last = self.cells.shape[1] - 1
        copy = int(2 * self.stream.uniform()) if last else 0
        error = cost - self.level[0]
        for part in range(self.parts):
            later = (
                then[part] if self.update.on_policy else self.least(row * self.parts + part, copy)
            )
            error += carry * self.cells[later, last - copy, MEAN]
            error -= self.cells[taken[part], copy, MEAN]
        for part in range(self.parts):
            size = smooth(self.cells[taken[part], copy], error / self.parts, self.update.step)
            if self.update.centred:
                self.level[0] += size * error / self.used()
        return float(error)


@kernel
def _choose_all(factors: Record, rows: IntArray, taken: IntArray) -> None:
    for run in range(len(rows)):
        factors.choose(rows[run], taken[run])


@kernel
def _learn_all(
    factors: Record,
    taken: IntArray,
    costs: FloatArray,
    carry: FloatArray,
    rows: IntArray,
    then: IntArray,
    errors: FloatArray,
) -> None:
    for run in range(len(rows)):
        errors[run] = factors.learn(taken[run], costs[run], carry[run], rows[run], then[run])


class QTable:
    """Owns the `factors`, and replaces them as they grow. A row's key is `dimension` integers."""

    def __init__(
        self,
        dimension: int,
        parts: int,
        action_size: int,
        update: Update,
        rng: np.random.Generator,
        initial: float = 0.0,
        double: bool = False,
    ) -> None:
        self.initial, self._blank = initial, np.array([initial / parts, 0.0, 0.0])
        self.factors = Factors(
            StateIndex.empty(dimension, 1),
            parts,
            np.zeros(1, np.int64),
            np.zeros(0, np.int64),
            np.zeros((0, action_size // parts), np.int64),
            np.zeros((0, 1 + double, 3)),
            np.zeros(1),
            update,
            RandomStream.of(rng),
        )
        self.reserve(1024, 4096)

    @property
    def keys(self) -> IntArray:
        return states_in(self.factors.known)

    def reserve(self, rows: int, entries: int) -> None:
        """Make room for this many more, and then as many again as there are."""
        old, rows, entries = self.factors, len(self.keys) + rows, self.factors.used() + entries
        if rows > len(old.known.states):
            starts = np.pad(old.starts, (0, 2 * rows * old.parts + 1 - len(old.starts)))
            self.factors = old._replace(known=StateIndex.of(self.keys, 2 * rows), starts=starts)
        if entries > len(old.ranks):
            more = 2 * entries - len(old.ranks)
            blanks = np.tile(self._blank, (more, old.cells.shape[1], 1))
            self.factors = self.factors._replace(
                ranks=np.pad(old.ranks, (0, more)),
                labels=np.pad(old.labels, ((0, more), (0, 0))),
                cells=np.concatenate([old.cells, blanks]),
            )

    def add(self, keys: IntArray, counts: IntArray, labels: IntArray) -> None:
        """Rows for new and distinct keys, given the size of each group and the options' labels."""
        self.reserve(len(keys), len(labels))
        factors = self.factors
        used, group = factors.used(), len(self.keys) * factors.parts
        factors.starts[group + 1 : group + 1 + len(counts)] = used + np.cumsum(counts)
        factors.labels[used : used + len(labels)] = labels
        add_states(factors.known, keys)

    def choose(self, rows: IntArray) -> IntArray:
        """The entries to take, (n, parts)."""
        taken = np.empty((len(rows), self.factors.parts), np.int64)
        _choose_all(self.factors, rows, taken)
        return taken

    def learn(
        self, taken: IntArray, costs: FloatArray, carry: FloatArray, rows: IntArray, then: IntArray
    ) -> FloatArray:
        errors = np.empty(len(rows))
        _learn_all(self.factors, taken, costs, carry, rows, then, errors)
        return errors


def keys_of(model: Model, states: IntArray, t: int) -> IntArray:
    return states if model.horizon is None else np.column_stack([states, np.full(len(states), t)])


@dataclass(frozen=True, eq=False, repr=False)
class LearnedFactors:
    """The value function of a table of Q-factors. A state that was never seen acts myopically."""

    saved_as = "value/factors"
    saved_methods: ClassVar = {"policy": "policy"}

    model: Model
    keys: IntArray
    actions: IntArray
    values: FloatArray
    """For each key, and last for the states that were never seen."""
    starts: IntArray
    """Where the options of each part of each key begin, in the arrays below."""
    labels: IntArray
    costs: FloatArray
    tried: BoolArray

    @classmethod
    def of(cls, task: Task, table: QTable) -> Self:
        """Each row takes its best action among those that were tried."""
        factors, keys = table.factors, table.keys
        level, cells = float(factors.level[0]) * task.reach, factors.cells[: factors.used()]
        means, tried = cells[:, :, MEAN].mean(axis=1), np.asarray(cells[:, :, VISITS].any(axis=1))
        # Rows are only ever appended, so the table's own arrays need no copies.
        starts = factors.starts[: len(keys) * factors.parts + 1]
        labels, costs = factors.labels[: len(cells)], means + level / factors.parts
        best = pick(np.where(tried, means, np.inf), starts).reshape(len(keys), -1)
        task.check(least := means[best].sum(axis=1) + level)
        values = task.model.sign * np.append(least, level + table.initial)
        actions = labels[best].reshape(len(keys), -1)
        return cls(task.model, keys, actions, values, starts, labels, costs, tried)

    @cached_property
    def _index(self) -> StateIndex:
        return StateIndex.of(self.keys)

    @cached_property
    def _myopic(self) -> Policy:
        return greedy(self.model, zero_value(self.model))

    def _rows(self, states: IntArray, t: int) -> IntArray:
        return state_numbers(self._index, keys_of(self.model, states, self.model.as_time(t)))

    def __call__(self, states: ArrayLike, t: int = 0) -> FloatArray:
        batch = self.model.as_states(states)
        if t == self.model.horizon:
            return self.model.terminal(batch)
        return np.asarray(self.values[self._rows(batch, t)])

    def factors(self, state: ArrayLike, t: int = 0) -> tuple[IntArray, FloatArray]:
        """One state's options and their Q-factors, part after part."""
        model = self.model
        if (row := self._rows(model.as_states(state), t)[0]) < 0:
            raise InputError(f"state {state!r} was never visited")
        own = slice(*self.starts[[row * model.parts, (row + 1) * model.parts]])
        return self.labels[own].copy(), model.sign * self.costs[own]

    @cached_property
    def _by_option(self) -> tuple[StateIndex, FloatArray]:
        costs = np.append(np.where(self.tried, self.costs, np.nan), np.nan)
        return StateIndex.of(np.column_stack([owners_of(self.starts), self.labels])), costs

    def decision_values(self, states: IntArray, actions: IntArray, t: int) -> FloatArray:
        """The factor of each checked state's action (n, k), or NaN if it was never tried."""
        (index, costs), parts = self._by_option, self.model.parts
        asked = (self._rows(states, t)[:, None] * parts + np.arange(parts)).ravel()
        found = state_numbers(index, np.column_stack([asked, actions.reshape(len(asked), -1)]))
        return np.asarray(self.model.sign * costs[found].reshape(-1, parts).sum(axis=1))

    def policy(self, states: ArrayLike, t: int = 0) -> IntArray:
        model = self.model
        rows = self._rows(batch := model.as_states(states), t)
        actions = model.for_user(self.actions[rows])
        if (rows < 0).any():
            actions[rows < 0] = self._myopic(batch[rows < 0], t)
        return actions

    def stored(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        model = stored.model
        keys = stored.integers("keys", [None, keys_of(model, model.start[None], 0).shape[1]])
        limits = () if (tabular := model.as_table()) is None else (0, tabular.action_count - 1)
        actions = stored.integers("actions", [len(keys) or 1, model.action_size], *limits)
        labels = stored.integers("labels", [None, model.action_size // model.parts], *limits)
        values = stored.floats("values", [len(keys) + 1])
        starts = stored.starts("starts", len(labels), len(keys) * model.parts)
        costs = stored.floats("costs", [len(labels)], finite=False)
        tried = stored.array("tried", [len(labels)], "b")
        return cls(model, keys, actions, values, starts, labels, costs, tried)
