"""Solve (I − discount·P) x = r for one policy, by preconditioned BiCGSTAB.

For values that matter only up to a constant, the equation is solved up to a constant too. That
removes the eigenvalue 1 − discount, which would otherwise set the pace.

The matrix is kept in blocks of rows, each with an incomplete LU factor. The factor changes only the
pivots (D-ILU), so it shares the matrix's entries. These are kept in float32: they only steer a
correction, whose result the caller checks in float64. The blocks depend on the number of states
alone, so results do not depend on the number of cores.
"""

import math
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lpadp.exact.iteration import Successors
from lpadp.runtime.arrays import FloatArray, IndexArray
from lpadp.runtime.compiled import Record, inlined, kernel, record, signed
from lpadp.runtime.intrinsics import short_loop
from lpadp.runtime.threads import in_parallel
from lpadp.runtime.time_limits import Budget

Singles = NDArray[np.float32]

_STATES_PER_BLOCK = 15_000
_LONGEST_SEARCH = 24
"""Past this many entries, finding a row's mirror entry costs more than a better pivot saves."""
_SAMPLES = 256
_PRIME = 2654435761
_SLACK = 1.05
_ONE, _TWO, _THREE = np.uint64(1), np.uint64(2), np.uint64(3)
BYTES_PER_STATE, BYTES_PER_ENTRY = 52, 8
_CONVERGED, _DIVERGED = 1e-7, 1e8
_LEAST_ANGLE = 0.7
_FAR_SIGHTED = 0.95
"""Past this discount, a small residual can still hide an error that misleads the policy."""


def _block_count(states: int) -> int:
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


def _filled(block: Block | None, rows: range, chain: Record, discount: float) -> Block:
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


class _Vectors(NamedTuple):
    """Named as in van der Vorst (1992). Those as small as the residual need only float32."""

    x: FloatArray
    r: FloatArray
    z: FloatArray
    p: Singles
    v: Singles
    t: Singles
    scale: float
    """The unit of all but x, chosen so that float32 can hold them."""


@inlined
def _shadow(state: Any) -> float:
    """A fixed vector that looks random, and needs no memory."""
    bits = np.uint32(state * np.uint64(0x9E3779B1))
    return float(np.int32(np.uint64(bits ^ (bits >> np.uint32(15))) * np.uint64(0x85EBCA6B)))


@kernel
def _turn(block: Record, w: _Vectors, beta: float, omega: float, v_mean: float) -> None:
    """p ← r + beta (p − omega v), and z ← K⁻¹p."""
    for i in range(np.uint64(block.first), np.uint64(block.first + len(block.diagonal))):
        w.p[i] = w.r[i] + beta * (w.p[i] - omega * (w.v[i] - v_mean))
    block.precondition(w.p, w.z)


@kernel
def _multiply(block: Record, w: _Vectors, out: Singles) -> tuple[float, float, float, float]:
    """out ← A z. Return its sum, and its products with the shadow, itself and r."""
    first, count = np.uint64(block.first), np.uint64(len(block.diagonal))
    for row in range(count):
        out[first + row] = block.product(row, w.z)
    total = shadow = square = along = 0.0
    for i in range(first, first + count):
        entry = np.float64(out[i])
        total += entry
        shadow += entry * _shadow(i)
        square += entry * entry
        along += entry * w.r[i]
    return total, shadow, square, along


@kernel
def _advance(
    block: Record, w: _Vectors, product: Singles, mean: float, length: float, solve: bool
) -> tuple[float, float, float]:
    """Move x along z, and r with it. If `solve`, z ← K⁻¹r.

    Return the shadow's sum, and the products of r with the shadow and itself.
    """
    total = shadow = square = 0.0
    for i in range(np.uint64(block.first), np.uint64(block.first + len(block.diagonal))):
        w.x[i] += w.scale * length * w.z[i]
        w.r[i] = entry = w.r[i] - length * (product[i] - mean)
        total += _shadow(i)
        shadow += entry * _shadow(i)
        square += entry * entry
    if solve:
        block.precondition(w.r, w.z)
    return total, shadow, square


class ChainSolver:
    """Keeps its memory from one policy to the next."""

    def __init__(self, count: int, relative: bool) -> None:
        self._count, self._relative = count, relative
        pieces = _block_count(count)
        ends = pairwise(count * i // pieces for i in range(pieces + 1))
        self._rows = [range(first, end) for first, end in ends]
        self._blocks: dict[int, Block] = {}
        self._z, self._t = np.zeros(count), np.zeros(count, np.float32)

    @cached_property
    def _directions(self) -> tuple[FloatArray, Singles, Singles]:
        """x, p and v, which `smooth` does without."""
        count = self._count
        return np.empty(count), np.empty(count, np.float32), np.empty(count, np.float32)

    def _each(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Run a kernel on every block, and add up its results in a fixed order."""
        if len(self._rows) == 1:
            return work(self._blocks[0], *arguments)
        numbers = range(len(self._rows))
        pieces = in_parallel(
            lambda some: [work(self._blocks[i], *arguments) or () for i in numbers[some]],
            len(numbers),
        )
        return [sum(terms) for terms in zip(*(r for piece in pieces for r in piece), strict=True)]

    def load(self, chain: Callable[[], Record], discount: float) -> None:
        self._far_sighted = discount > _FAR_SIGHTED

        def work(some: slice) -> None:
            for number in range(some.start, some.stop):
                self._blocks[number] = _filled(
                    self._blocks.pop(number, None), self._rows[number], chain(), discount
                )

        in_parallel(work, len(self._rows))

    def absorbs(self) -> bool:
        """Whether the loaded chain has a state that it never leaves."""
        return any((block.cuts[3::3] == block.cuts[:-1:3]).any() for block in self._blocks.values())

    def _vectors(self, residual: FloatArray, x: FloatArray, p: Singles, v: Singles) -> _Vectors:
        scale = float(max(residual.max(), -residual.min())) or 1.0
        residual /= scale
        for vector in (self._z, p, v):
            vector.fill(0)
        return _Vectors(x, residual, self._z, p, v, self._t, scale)

    def smooth(self, values: FloatArray, residual: FloatArray, steps: int) -> None:
        """Add plain steps with the factor. From a residual of one sign, they never overshoot."""
        w = self._vectors(residual, values, self._t, self._t)
        self._each(_advance, w, w.t, 0.0, 0.0, True)
        for _ in range(steps - 1):
            self._each(_multiply, w, w.t)
            self._each(_advance, w, w.t, 0.0, 1.0, True)
        values += np.multiply(w.z, w.scale, out=w.z)

    def solve(
        self, residual: FloatArray, reduction: float, most_steps: int, budget: Budget
    ) -> FloatArray | None:
        """An x that shrinks the residual's norm by `reduction`, or as far as the steps allow.

        The residual is overwritten. None means that it did not shrink.
        """
        if self._relative:
            residual -= residual.mean()
        w = self._vectors(residual, *self._directions)
        w.x.fill(0)
        share = self._relative / self._count
        shadow_sum, rho, initial = self._each(_advance, w, w.v, 0.0, 0.0, False)
        square, goal, beta, omega, v_mean = initial, initial * reduction**2, 0.0, 0.0, 0.0
        ample = min(goal, _CONVERGED**2 * initial) if self._far_sighted else goal
        for step in range(2 * most_steps):
            self._each(_turn, w, beta, omega, v_mean)
            total, shadow, _, _ = self._each(_multiply, w, w.v)
            v_mean = share * total
            if not (pace := shadow - v_mean * shadow_sum) or not math.isfinite(alpha := rho / pace):
                break
            before, square = square, self._each(_advance, w, w.v, v_mean, alpha, True)[2]
            if not ample < square < _DIVERGED**2 * initial:
                break
            total, _, t_square, along = self._each(_multiply, w, w.t)
            t_square -= share * total * total
            if not 0 < t_square < math.inf:
                break
            # A floor on the step avoids breakdown (Sleijpen and van der Vorst 1995).
            omega = math.copysign(
                max(abs(along), _LEAST_ANGLE * math.sqrt(t_square * square)), along
            )
            omega /= t_square
            _, next_rho, square = self._each(_advance, w, w.t, share * total, omega, False)
            tired = step >= most_steps and square < initial / 4
            # Steps that gain a digit each cost less than the round that they may save.
            enough = square <= goal and not ample < square < before / 100
            if enough or not (rho and omega) or tired or budget.spent:
                break
            beta, rho = next_rho / rho * alpha / omega, next_rho
        return w.x if square < initial else None
