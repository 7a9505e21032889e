"""Distinct rows and their numbers, by a hash table that kernels can use too."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lpadp.mdp.records import NONE, copy_state
from lpadp.runtime.arrays import IndexArray, IntArray, kernel_ready
from lpadp.runtime.compiled import kernel, record, signed
from lpadp.runtime.noise import hash_state
from lpadp.runtime.threads import batches


@record()
class StateIndex(NamedTuple):
    """Numbers states in the order in which they are added."""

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


def states_in(index: StateIndex) -> IntArray:
    """A view of the states that it holds, in the order of their numbers."""
    return index.states[: index.filled[0]]


def extended(index: StateIndex, states: IntArray) -> StateIndex:
    """The index with these states added: itself or, if they might not fit, a larger copy."""
    needed = int(index.filled[0]) + len(states)
    if needed > len(index.states):
        index = StateIndex.of(states_in(index), 2 * needed)
    add_states(index, states)
    return index


def distinct(rows: NDArray[Any]) -> tuple[NDArray[Any], IntArray]:
    """The distinct rows in order of first appearance, and each row's number among them."""
    if rows.dtype.kind == "f":  # Real rows are compared by their bits, with −0 made 0.
        found, numbers = distinct(kernel_ready(rows + 0.0, np.float64).view(np.int64))
        return found.view(np.float64), numbers
    rows = kernel_ready(rows, np.int64)
    index = StateIndex.of(rows)
    return states_in(index).copy(), state_numbers(index, rows)


def sorted_distinct(keys: NDArray[Any]) -> tuple[NDArray[Any], IntArray]:
    """The distinct rows of (n, k), or entries of (n,), in order, and each key's number among them.

    This is `np.unique(keys, axis=0, return_inverse=True)`, which is many times slower on rows.
    """
    if keys.ndim == 2 and keys.size and keys.dtype.kind in "if":
        found, numbers = distinct(keys)
        order = np.lexsort(found.T[::-1])
        return found[order], np.argsort(order)[numbers]
    if keys.size and keys.dtype.kind == "i" and 0 <= keys.min() <= keys.max() < 4 * len(keys):
        used = np.bincount(keys) > 0  # Counting is far quicker than sorting.
        numbers = keys.astype(np.int64, copy=False) if used.all() else (np.cumsum(used) - 1)[keys]
        return np.flatnonzero(used), numbers
    found, numbers = np.unique(keys, axis=0 if keys.ndim > 1 else None, return_inverse=True)
    return found, numbers.reshape(-1)
