"""The dynamics of a factored model, compiled."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lpadp.mdp.arrays import FloatArray, IndexArray, IntArray, scratch
from lpadp.mdp.compiled import Record, index, kernel, record, signed
from lpadp.mdp.noise import uniform as stream
from lpadp.mdp.records import NONE, Dynamics, Fault, Rule, Values, copy_state, find_option

_STATE_BITS = 32
_STATE_MASK = (1 << _STATE_BITS) - 1
_DRAWN = _STATE_MASK
"""The outcome that leads to the state last drawn."""


def offsets(counts: Sequence[int]) -> IndexArray:
    return np.cumsum([0, *counts], dtype=np.uint32)


@record()
class Lookup(NamedTuple):
    """Where tables over a few coordinates, laid end to end in C order, have a state's entry."""

    entry_start: IndexArray
    scope_start: IndexArray
    coordinates: IndexArray
    strides: IntArray

    @staticmethod
    def of(scopes: Sequence[Sequence[int]], levels: Sequence[int]) -> "Lookup":
        shapes = [[levels[coordinate] for coordinate in scope] for scope in scopes]
        strides = [math.prod(shape[axis + 1 :]) for shape in shapes for axis in range(len(shape))]
        return Lookup(
            offsets([math.prod(shape) for shape in shapes]),
            offsets([len(scope) for scope in scopes]),
            np.array([coordinate for scope in scopes for coordinate in scope], np.uint32),
            np.array(strides, np.int64),
        )

    def entry(self, table: int, state: IntArray) -> int:
        entry = signed(self.entry_start[table])
        for axis in range(self.scope_start[table], self.scope_start[table + 1]):
            entry += self.strides[axis] * state[self.coordinates[axis]]
        return index(entry)


@record(Dynamics)
class FactoredDynamics(NamedTuple):
    """An option is an action's position. An outcome holds it, above the next state's number.

    Transition table c is coordinate c's usual one. The actions' own tables, the changes, follow.
    """

    labels: IntArray
    transitions: Lookup
    chances: FloatArray
    """(entries, most levels): the distribution of the next level."""
    change_start: IndexArray
    changed: IndexArray
    """The coordinate that each change governs."""
    terms: Lookup
    costs: FloatArray
    term_start: IndexArray
    """Where the state's own terms of the cost begin, and then each action's."""
    listed: IntArray
    """Every state, or none if they are too many."""
    state: IntArray
    usual: IndexArray
    """Each coordinate's entry of `chances` in the open state, by its usual table."""
    entries: IndexArray
    """The same under the option taken."""
    drawn: IntArray
    last: IntArray
    """The option last taken, and the one last valued."""
    usual_drift: FloatArray

    def open(self, state: IntArray, t: int) -> None:
        copy_state(state, self.state)
        for coordinate in range(len(state)):
            self.usual[coordinate] = self.transitions.entry(coordinate, state)
        self.last[0] = self.last[1] = NONE

    def sum_of_terms(self, state: IntArray, owner: int) -> float:
        total = 0.0
        for term in range(self.term_start[owner], self.term_start[owner + 1]):
            total += self.costs[self.terms.entry(term, state)]
        return total

    def state_cost(self, state: IntArray) -> float:
        return self.sum_of_terms(state, 0)

    def options(self, state: IntArray, part: int) -> tuple[int, int]:
        return 0, len(self.labels)

    def label(self, state: IntArray, option: int, entry: int) -> int:
        return int(self.labels[option])

    def option_cost(self, option: int) -> float:
        return self.sum_of_terms(self.state, option + 1)

    def outcomes(self, option: int) -> tuple[int, int]:
        first = option << _STATE_BITS
        return first, first + max(len(self.listed), 1)

    def changed_entry(self, change: int) -> int:
        return self.transitions.entry(len(self.state) + change, self.state)

    def take(self, option: int) -> None:
        if option != self.last[0]:
            self.last[0] = option
            for coordinate in range(len(self.state)):
                self.entries[coordinate] = self.usual[coordinate]
            for change in range(self.change_start[option], self.change_start[option + 1]):
                self.entries[self.changed[change]] = self.changed_entry(change)

    def chance(self, state: IntArray, outcome: int) -> float:
        if not len(self.listed):
            raise Fault
        self.take(outcome >> _STATE_BITS)
        product, after = 1.0, self.listed[outcome & _STATE_MASK]
        for coordinate in range(len(after)):
            product *= self.chances[self.entries[coordinate], index(after[coordinate])]
        return product

    def move(self, state: IntArray, outcome: int) -> float:
        before = self.state_cost(state)
        copy_state(self.drawn if outcome == _DRAWN else self.listed[outcome & _STATE_MASK], state)
        return self.state_cost(state) - before

    def rise(self, values: Values, state: IntArray, t: int, here: float, outcome: int) -> float:
        return values.at(self.listed[outcome & _STATE_MASK], t) - here

    def drift(
        self, values: Values, state: IntArray, t: int, here: float, span: tuple[int, int]
    ) -> float:
        if span[0] < span[1] and values.factorises():
            return self.blended_drift(values, t, here, span[0] >> _STATE_BITS)
        total = 0.0
        for outcome in range(span[0], span[1]):
            total += self.chance(state, outcome) * self.rise(values, state, t, here, outcome)
        return total

    def blended_drift(self, values: Values, t: int, here: float, option: int) -> float:
        """Options valued in turn share the usual tables' mean, and pay only for their changes."""
        if self.last[1] == NONE or option != self.last[1] + 1:
            total = values.at(self.state, t) - here
            for coordinate in range(len(self.state)):
                total += values.blend(coordinate, self.chances[self.usual[coordinate]])
            self.usual_drift[0] = total
        self.last[1], total = option, self.usual_drift[0]
        first, end = self.change_start[option], self.change_start[option + 1]
        for change in range(first, end):
            chances = self.chances[self.changed_entry(change)]
            total += values.blend(signed(self.changed[change]), chances)
        for change in range(first, end):
            coordinate = signed(self.changed[change])
            values.blend(coordinate, self.chances[self.usual[coordinate]])
        return float(total)

    def draw(
        self: Record, rule: Rule, state: IntArray, t: int, memory: IntArray, uniform: float
    ) -> tuple[float, int]:
        """Each coordinate has a random number of its own, the same under every policy."""
        option, key = rule.choose(self, state, t, memory, 0), signed(uniform * 2.0**53)
        self.take(option)
        for coordinate in range(len(state)):
            chances, left, drawn = (
                self.chances[self.entries[coordinate]],
                stream(key, coordinate),
                0,
            )
            for level in range(len(chances)):
                drawn = level if (left >= 0) & (chances[level] > 0) else drawn
                left -= chances[level]
            self.drawn[coordinate] = drawn
        return self.option_cost(option), _DRAWN


def own_scratch(
    dimension: int,
) -> tuple[IntArray, IndexArray, IndexArray, IntArray, IntArray, FloatArray]:
    """The last fields of `FactoredDynamics`, for one thread."""
    state, drawn = scratch(dimension, np.int64), scratch(dimension, np.int64)
    usual, entries = scratch(dimension, np.uint32), scratch(dimension, np.uint32)
    return state, usual, entries, drawn, scratch(2, np.int64), scratch(1)


@kernel
def look_up(
    dynamics: Record, states: IntArray, actions: IntArray, costs: FloatArray, entries: IndexArray
) -> None:
    """Each state and action's cost, and each coordinate's entry of `chances`."""
    for row in range(len(states)):
        dynamics.open(states[row], 0)
        option = find_option(dynamics, states[row], 0, actions[row])
        dynamics.take(option)
        costs[row] = dynamics.state_cost(states[row]) + dynamics.option_cost(option)
        copy_state(dynamics.entries, entries[row])
