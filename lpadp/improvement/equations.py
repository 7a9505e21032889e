"""Small dense systems that are sums over many states' Bellman rows."""

import functools
from collections.abc import Callable
from itertools import chain

import numpy as np

from lpadp.alp.rows import BellmanRows
from lpadp.basis.least_squares import ridge_solver
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.threads import core_count, in_parallel, serial_blas
from lpadp.runtime.time_limits import Budget

_BLOCK = 1024
_SQUARES_RIDGE, _PROJECTION_RIDGE = 1e-9, 1e-7


def squared(
    rows: BellmanRows, states: IntArray, actions: IntArray, weights: FloatArray, budget: Budget
) -> FloatArray:
    """With each state's row [m, cost], Σ weight × [m, cost]ᵀ [m, cost]."""

    def block_sum(block: slice) -> FloatArray:
        matrix = rows.dense(states[block], actions[block])[1]
        matrix *= np.sqrt(weights[block])[:, None]
        return matrix.T @ matrix

    return _summed(rows, block_sum, len(states), budget)


def tested(
    rows: BellmanRows, states: IntArray, actions: IntArray, lead: float, budget: Budget
) -> FloatArray:
    """Σ testsᵀ [m, cost] over a last row that holds Σ tests², where tests = features + lead × m.

    With no lead these are the equations of least-squares temporal differences, which are very
    noisy on states sampled far apart. A lead of about that many steps steadies them and keeps any
    exact solution, as upwinding does for finite elements.
    """

    def block_sum(block: slice) -> FloatArray:
        tests, matrix = rows.dense(states[block], actions[block])
        tests += lead * matrix[:, :-1]
        squares = np.append(np.einsum("ij,ij->j", tests, tests), 0.0)
        return np.vstack([tests.T @ matrix, squares])

    return _summed(rows, block_sum, len(states), budget)


def _summed(
    rows: BellmanRows, block_sum: Callable[[slice], FloatArray], count: int, budget: Budget
) -> FloatArray:
    """Blocks are added in order, so that the sum does not depend on the number of cores."""

    def block_sums(firsts: range, some: slice) -> list[FloatArray]:
        return [block_sum(slice(first, first + _BLOCK)) for first in firsts[some]]

    total, firsts = np.zeros((rows.count + 1, rows.count + 1)), range(0, count, _BLOCK)
    at_once = core_count() if rows.model.is_compiled else 1
    with serial_blas():
        for turn in range(0, len(firsts), at_once):
            budget.check()
            now = firsts[turn : turn + at_once]
            for block in chain(*in_parallel(functools.partial(block_sums, now), len(now))):
                total += block
    return total


def least_squares_step(sums: FloatArray, variables: FloatArray) -> FloatArray:
    """The change in the variables that gives the least weighted squared residual."""
    matrix = sums[:-1, :-1]
    with serial_blas():
        solve = ridge_solver(matrix, np.diag(matrix), _SQUARES_RIDGE)
        return solve(sums[:-1, -1] - matrix @ variables)


def projected(sums: FloatArray) -> FloatArray:
    """The variables whose residuals are orthogonal to the tests."""
    with serial_blas():
        return ridge_solver(sums[:-1, :-1], sums[-1, :-1], _PROJECTION_RIDGE)(sums[:-1, -1])
