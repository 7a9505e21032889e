"""A growing table of Q-factors, with the one update rule behind Q-learning and Sarsa."""

from typing import NamedTuple

import numpy as np

from lpadp.learning.exploration import Dice, Exploration, pick
from lpadp.learning.steps import MEAN, VISITS, StepSize, smooth, standard_error
from lpadp.mdp.records import NONE, Dynamics
from lpadp.mdp.state_index import StateIndex, add_states, state_numbers
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.compiled import Record, kernel, record


class Update(NamedTuple):
    step: StepSize
    exploration: Exploration
    on_policy: bool
    """Sarsa's target, which values the next state by the action that is really taken."""
    centred: bool
    """Learn the part that all factors share as one number. Else a discount near 1 is slow."""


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
    dice: Dice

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
            taken[part] = self.update.exploration.pick(self, first, end, self.dice)

    def least(self, group: int, copy: int) -> int:
        best = self.starts[group]
        for entry in range(best + 1, self.starts[group + 1]):
            if self.cells[entry, copy, MEAN] < self.cells[best, copy, MEAN]:
                best = entry
        return int(best)

    def learn(self, taken: IntArray, cost: float, carry: float, row: int, then: IntArray) -> float:
        """Learn from a step that led to `row`, where `then` will be taken. Return the error."""
        last = self.cells.shape[1] - 1
        copy = int(2 * self.dice.roll()) if last else 0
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
            Dice.of(rng),
        )
        self.reserve(1024, 4096)

    @property
    def keys(self) -> IntArray:
        return self.factors.known.states[: self.factors.known.filled[0]]

    def reserve(self, rows: int, entries: int) -> None:
        """Make room for this many more, and then as many again as there are."""
        old, rows, entries = self.factors, len(self.keys) + rows, self.factors.used() + entries
        if rows > len(old.known.states):
            starts = np.pad(old.starts, (0, 2 * rows * old.parts + 1 - len(old.starts)))
            self.factors = old._replace(known=StateIndex.of(self.keys, 2 * rows), starts=starts)
        if entries > len(old.ranks):
            more = 2 * entries - len(old.ranks)
            self.factors = self.factors._replace(
                ranks=np.pad(old.ranks, (0, more)),
                labels=np.pad(old.labels, ((0, more), (0, 0))),
                cells=np.concatenate(
                    [old.cells, np.tile(self._blank, (more, old.cells.shape[1], 1))]
                ),
            )

    def find(self, keys: IntArray) -> IntArray:
        return state_numbers(self.factors.known, keys)

    def add(self, keys: IntArray, counts: IntArray, labels: IntArray) -> None:
        """Rows for new and distinct keys, given the size of each group and the options' labels."""
        self.reserve(len(keys), len(labels))
        factors, used, group = (
            self.factors,
            self.factors.used(),
            len(self.keys) * self.factors.parts,
        )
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

    def best(self) -> tuple[IntArray, FloatArray]:
        """Each row's best action among those that were tried, and its factor, still centred."""
        factors, count = self.factors, len(self.keys)
        cells = factors.cells[: factors.used()]
        means = cells[:, :, MEAN].mean(axis=1)
        tried = np.where(cells[:, :, VISITS].any(axis=1), means, np.inf)
        best = pick(tried, factors.starts[: count * factors.parts + 1]).reshape(count, -1)
        return factors.labels[best].reshape(count, -1), means[best].sum(axis=1)
