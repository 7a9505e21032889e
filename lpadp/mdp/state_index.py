"""A hash table that numbers states in the order in which they are added."""

from typing import NamedTuple

import numpy as np

from lpadp.mdp.records import NONE, copy_state
from lpadp.runtime.arrays import IndexArray, IntArray
from lpadp.runtime.compiled import kernel, record, signed
from lpadp.runtime.noise import hash_state
from lpadp.runtime.threads import batches


@record()
class StateIndex(NamedTuple):
    states: IntArray
    """(capacity, d), of which the first `filled[0]` rows are in use."""
    filled: IntArray
    slots: IndexArray
    """1 + a state's number, or 0. Open addressing, at most half full."""

    @staticmethod
    def empty(dimension: int, capacity: int) -> "StateIndex":
        slots = np.zeros(1 << (2 * capacity - 1).bit_length(), np.uint32)
        return StateIndex(np.empty((capacity, dimension), np.int64), np.zeros(1, np.int64), slots)

    @staticmethod
    def of(states: IntArray, capacity: int = 1) -> "StateIndex":
        """An index of the distinct rows of `states`, with room for at least `capacity`."""
        index = StateIndex.empty(states.shape[1], max(capacity, len(states)))
        add_states(index, states)
        return index

    def slot(self, state: IntArray) -> int:
        """The slot that holds the state, or the free one where it belongs."""
        mask = len(self.slots) - 1
        slot = signed(hash_state(state)) & mask
        while self.slots[slot]:
            same = True
            for coordinate in range(len(state)):
                same &= self.states[self.slots[slot] - 1, coordinate] == state[coordinate]
            if same:
                break
            slot = (slot + 1) & mask
        return slot

    def find(self, state: IntArray) -> int:
        """The state's number, or NONE."""
        return signed(self.slots[self.slot(state)]) - 1

    def add(self, state: IntArray) -> int:
        """The state's number, new if need be, or NONE if there is no room."""
        slot = self.slot(state)
        if not self.slots[slot]:
            if self.filled[0] == len(self.states):
                return NONE
            copy_state(state, self.states[self.filled[0]])
            self.filled[0] += 1
            self.slots[slot] = self.filled[0]
        return signed(self.slots[slot]) - 1


@kernel
def add_states(index: StateIndex, states: IntArray) -> None:
    for row in range(len(states)):
        index.add(states[row])


@kernel
def _find_all(index: StateIndex, states: IntArray, numbers: IntArray) -> None:
    for row in range(len(states)):
        numbers[row] = index.find(states[row])


def state_numbers(index: StateIndex, states: IntArray) -> IntArray:
    """Each state's number, or −1."""
    numbers = np.empty(len(states), np.int64)
    for few in batches(len(states)):
        _find_all(index, states[few], numbers[few])
    return numbers
