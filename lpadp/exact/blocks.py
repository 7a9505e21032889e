"""One policy's matrix I − discount·P in blocks of rows, each with an incomplete LU factor.

The factor changes only the pivots (D-ILU), so it shares the matrix's entries. These are kept in
float32: they only steer a correction, whose result the caller checks in float64. The blocks
depend on the number of states alone, so results do not depend on the number of cores.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lpadp.exact.problem import Successors
from lpadp.mdp.arrays import FloatArray, IndexArray
from lpadp.mdp.compiled import Record, kernel, record, signed
from lpadp.mdp.rows import short_loop

Singles = NDArray[np.float32]

_STATES_PER_BLOCK = 15_000
_LONGEST_SEARCH = 24
"""Past this many entries, finding a row's mirror entry costs more than a better pivot saves."""
_SAMPLES, _PRIME, _SLACK = 256, 2654435761, 1.05
_ONE, _TWO, _THREE = np.uint64(1), np.uint64(2), np.uint64(3)


def block_count(states: int) -> int:
    """More blocks use more cores, but weaken the factor."""
    if states < 2 * _STATES_PER_BLOCK:
        return 1
    return 2 if states < 1_500_000 else 8


@record()
class Block(NamedTuple):
    first: int
    cuts: IndexArray
    """Three for each row: where its entries before it, after it and outside the block begin."""
    columns: IndexArray
    weights: Singles
    diagonal: FloatArray
    inverse_pivots: Singles

    @staticmethod
    def empty(first: int, end: int, room: int) -> "Block":
        count = end - first
        return Block(
            first,
            np.zeros(3 * count + 1, np.uint32),
            np.empty(room, np.uint32),
            np.empty(room, np.float32),
            np.empty(count),
            np.empty(count, np.float32),
        )

    def put(self, entry: Record, column: int, weight: float) -> Record:
        self.columns[entry], self.weights[entry] = column, weight
        return entry + _ONE

    def weighted(self, first_cut: int, end_cut: int, vector: FloatArray) -> float:
        total = 0.0
        entry, end = np.uint64(self.cuts[first_cut]), np.uint64(self.cuts[end_cut])
        while entry < end:
            short_loop()
            total += self.weights[entry] * vector[self.columns[entry]]
            entry += _ONE
        return total

    def product(self: Record, row: Record, vector: FloatArray) -> float:
        """One entry of matrix @ vector, counting rows from the block's first."""
        own = self.diagonal[row] * vector[np.uint64(self.first) + row]
        return float(own - self.weighted(_THREE * row, _THREE * row + _THREE, vector))

    def precondition(self: Record, given: Record, out: FloatArray) -> None:
        """Solve with the factor, on the block's own entries."""
        first, count = np.uint64(self.first), np.uint64(len(self.diagonal))
        for row in range(count):
            earlier = self.weighted(_THREE * row, _THREE * row + _ONE, out)
            out[first + row] = (given[first + row] + earlier) * self.inverse_pivots[row]
        for back in range(count):
            own = count - _ONE - back
            later = self.weighted(_THREE * own + _ONE, _THREE * own + _TWO, out)
            out[first + own] += later * self.inverse_pivots[own]

    def pivot(self: Record, row: int) -> float:
        pivot = self.diagonal[row]
        for entry in range(self.cuts[3 * row], self.cuts[3 * row + 1]):
            other = np.uint64(self.columns[entry] - self.first)
            first, end = self.cuts[_THREE * other + _ONE], self.cuts[_THREE * other + _TWO]
            # Long rows are mostly sorted, and a missed mirror only weakens the factor.
            beyond = end - first > 3 and self.columns[end - 1] > self.first + row
            if end - first <= _LONGEST_SEARCH and not beyond:
                for mirror in range(first, end):
                    short_loop()
                    if self.columns[mirror] == self.first + row:
                        back = self.weights[mirror] * self.inverse_pivots[other]
                        pivot -= np.float64(self.weights[entry]) * back
        return float(max(pivot, 1e-7 * self.diagonal[row]))


@kernel
def _fill(
    chain: Successors, discount: float, block: Record, columns: IndexArray, chances: FloatArray
) -> tuple[int, int]:
    """Return how many rows had room, and the length of the row that had none."""
    first, count, filled = block.first, len(block.diagonal), np.uint64(0)
    for row in range(count):
        state = first + row
        length = chain.successors(state, columns, chances)
        if length > len(columns) or signed(filled) + length > len(block.columns):
            return row, length
        # Earlier columns go straight in. The others wait at the front of the scratch.
        begun, waiting, outside = filled, np.uint64(0), False
        for entry in range(np.uint64(length)):
            short_loop()
            column, weight = signed(columns[entry]), discount * chances[entry]
            if weight > 0 and first <= column < state:
                filled = block.put(filled, column, weight)
            elif weight > 0 and column != state:
                columns[waiting], chances[waiting] = column, weight
                outside |= not first <= column < first + count
                waiting += _ONE
        block.cuts[3 * row + 1] = filled
        for back in range(waiting):  # Nearest neighbours last, since the solves wait for them.
            short_loop()
            column = signed(columns[waiting - _ONE - back])
            if not outside or first <= column < first + count:
                filled = block.put(filled, column, chances[waiting - _ONE - back])
        block.cuts[3 * row + 2] = filled
        for entry in range(waiting if outside else np.uint64(0)):
            if not first <= signed(columns[entry]) < first + count:
                filled = block.put(filled, signed(columns[entry]), chances[entry])
        block.cuts[3 * row + 3] = filled
        moving = 0.0
        for entry in range(begun, filled):
            short_loop()
            moving += block.weights[entry]
        block.diagonal[row] = chain.diagonal(state, discount, moving)
        block.inverse_pivots[row] = 1 / block.pivot(row)
    return count, 0


@kernel
def _room(chain: Successors, first: int, end: int, columns: IndexArray, chances: FloatArray) -> int:
    """About how many entries these rows have off the diagonal, from a sample of them."""
    total = longest = 0
    samples = min(end - first, _SAMPLES)
    for sample in range(samples):
        state = first + sample * _PRIME % (end - first)
        moves = length = chain.successors(state, columns, chances)
        for entry in range(length if length <= len(columns) else 0):
            moves -= signed(columns[entry]) == state
        total, longest = total + moves, max(longest, moves)
    return int(min(_SLACK * total / samples, longest) * (end - first)) + len(columns)


def filled(block: Block | None, rows: range, chain: Record, discount: float) -> Block:
    """A block of these rows of the chain. It takes over the arrays of `block` if they have room."""
    scratch = np.empty(256, np.uint32), np.empty(256)
    if block is None:
        block = Block.empty(rows.start, rows.stop, _room(chain, rows.start, rows.stop, *scratch))
    while True:
        done, length = _fill(chain, discount, block, *scratch)
        if done == len(rows):
            return block
        if length > len(scratch[0]):
            scratch = np.empty(2 * length, np.uint32), np.empty(2 * length)
        else:
            growth = min(_SLACK * len(rows) / max(done, 1), 2)
            room = int(len(block.columns) * growth) + 2 * length
            del block  # Its memory goes before the next one's comes.
            block = Block.empty(rows.start, rows.stop, room)
