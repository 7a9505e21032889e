"""Gaussian elimination that never subtracts (Grassmann, Taksar and Heyman 1985).

It is as accurate on a chain that takes 10¹⁰⁰ steps to mix as on any other. The dense form is for
small problems. The sparse form works in decimals, which have as many digits as their context says,
and neither overflow nor underflow.
"""

import decimal
import heapq
from contextlib import AbstractContextManager
from decimal import Decimal
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray

from lpadp.exact.iteration import Successors
from lpadp.runtime.arrays import FloatArray, IndexArray
from lpadp.runtime.compiled import Record, kernel
from lpadp.runtime.time_limits import Budget

Numbers = NDArray[Any]
"""Floats, or decimals."""

MOST_WORK = 12_000_000
"""Multiplications. They take a few seconds, and cover 330 states that all lead to each other."""
_WORK_PER_STATE = 50


@kernel
def _eliminate(
    chain: Successors,
    discount: float,
    matrix: FloatArray,
    x: FloatArray,
    columns: IndexArray,
    chances: FloatArray,
) -> int:
    """The last column holds the chance of stopping. Return a row's length if it has no room."""
    count = len(x)
    for state in range(count):
        length = chain.successors(state, columns, chances)
        if length > len(columns):
            return length
        for entry in range(length):
            matrix[state, columns[entry]] += discount * chances[entry]
        matrix[state, count] = 1 - discount
    for state in range(count):
        rest, pivot = matrix[state, state + 1 :], 0.0
        for column in range(len(rest)):
            pivot += rest[column]
        matrix[state, state] = pivot
        for row in range(state + 1, count):
            if matrix[row, state] != 0:
                factor, target = matrix[row, state] / pivot, matrix[row, state + 1 :]
                x[row] += factor * x[state]
                for column in range(len(rest)):
                    target[column] += factor * rest[column]
    for state in range(count - 1, -1, -1):
        total = x[state]
        for column in range(state + 1, count):
            total += matrix[state, column] * x[column]
        x[state] = total / matrix[state, state]
    return 0


def eliminate(chain: Record, discount: float, residual: FloatArray) -> None:
    """Overwrite the residual with (I − discount·P)⁻¹ residual, by a dense matrix."""
    count = room = len(residual)
    while room:
        scratch = np.empty(room, np.uint32), np.empty(room)
        room = _eliminate(chain, discount, np.zeros((count, count + 1)), residual, *scratch)


def with_digits(digits: int) -> AbstractContextManager[decimal.Context]:
    limits = decimal.Context(digits, decimal.ROUND_HALF_EVEN, decimal.MIN_EMIN, decimal.MAX_EMAX)
    return decimal.localcontext(limits)


def decimals(figures: Any) -> Any:
    return np.frompyfunc(decimal.getcontext().create_decimal_from_float, 1, 1)(figures)


class Order(NamedTuple):
    pivots: list[tuple[int, set[int]]]
    """Each state, with those that lead to it when its turn comes."""
    work: int


def _neighbours(moves: Any) -> list[set[int]]:
    others = moves.indices.tolist()
    return [set(others[first:end]) for first, end in pairwise(moves.indptr.tolist())]


def cheap_order(moves: "scipy.sparse.csr_array", most_work: float, budget: Budget) -> Order | None:
    """By Markowitz's rule, for moves with no diagonal. None if that takes too much work."""
    work = _WORK_PER_STATE * moves.shape[0]
    if work + 4 * moves.nnz > most_work:
        return None
    after, before = _neighbours(moves), _neighbours(moves.tocsc())

    def fill(state: int) -> int:
        return len(after[state]) * len(before[state])

    waiting = {state: fill(state) for state in range(len(after))}
    heap, pivots = sorted((cost, state) for state, cost in waiting.items()), []
    while waiting:
        cost, state = heapq.heappop(heap)
        if waiting.get(state) != cost:
            continue
        budget.check()
        if (work := work + cost) > most_work:
            return None
        del waiting[state]
        for near, far in (before, after), (after, before):
            for other in near[state]:
                far[other] |= far[state]
                far[other] -= {other, state}
        for other in before[state] | after[state]:
            waiting[other] = fill(other)
            heapq.heappush(heap, (waiting[other], other))
        pivots.append((state, before[state]))
    return Order(pivots, work)


class DecimalFactors:
    """Factors of I − Q, for moves Q with no diagonal and the chances of leaving."""

    def __init__(
        self, moves: "scipy.sparse.csr_array", leaving: Numbers, order: Order, budget: Budget
    ) -> None:
        columns, chances, stops = moves.indices.tolist(), decimals(moves.data), leaving.tolist()
        rows = [
            dict(zip(columns[first:end], chances[first:end], strict=True))
            for first, end in pairwise(moves.indptr.tolist())
        ]
        self._steps: list[tuple[int, Decimal, dict[int, Decimal], dict[int, Decimal]]] = []
        for state, sources in order.pivots:
            budget.check()
            row = rows[state]
            pivot = stops[state] + sum(row.values())
            factors = {source: rows[source].pop(state) / pivot for source in sources}
            for source, factor in factors.items():
                target = rows[source]
                for column, chance in row.items():
                    target[column] = target.get(column, 0) + factor * chance
                target.pop(source, None)
                stops[source] += factor * stops[state]
            self._steps.append((state, pivot, factors, row))

    def solve(self, given: Numbers, transposed: bool = False) -> Numbers:
        x = given.tolist()
        for state, pivot, factors, row in self._steps:
            own = x[state] / pivot if transposed else x[state]
            for other, weight in (row if transposed else factors).items():
                x[other] += weight * own
            x[state] /= pivot
        for state, pivot, factors, row in reversed(self._steps):
            later = sum(w * x[other] for other, w in (factors if transposed else row).items())
            x[state] += later if transposed else later / pivot
        return np.array(x, object)
