"""Small dense systems that are sums over many states' Bellman rows."""

import functools
from itertools import chain

import numpy as np

from lpadp.alp.rows import BellmanRows
from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.budget import Budget
from lpadp.mdp.parallel import core_count, in_parallel, serial_blas

_BLOCK = 1024
_SQUARES_RIDGE, _PROJECTION_RIDGE = 1e-9, 1e-7


def summed(
    rows: BellmanRows,
    states: IntArray,
    actions: IntArray,
    weights: FloatArray | None,
    budget: Budget,
) -> FloatArray:
    """With each state's row [m, cost], Σ weight × [m, cost]ᵀ [m, cost].

    With no weights, Σ [features]ᵀ [m, cost] over a last row that holds Σ features². Blocks are
    added in order, so that the sum does not depend on the number of cores.
    """

    def block_sum(first: int) -> FloatArray:
        block = slice(first, first + _BLOCK)
        features, matrix = rows.dense(states[block], actions[block])
        if weights is None:
            squares = np.append(np.einsum("ij,ij->j", features, features), 0.0)
            return np.vstack([features.T @ matrix, squares])
        matrix *= np.sqrt(weights[block])[:, None]
        return matrix.T @ matrix

    def block_sums(firsts: range, some: slice) -> list[FloatArray]:
        return [block_sum(first) for first in firsts[some]]

    total, firsts = np.zeros((rows.count + 1, rows.count + 1)), range(0, len(states), _BLOCK)
    at_once = core_count() if rows.model.parallel else 1
    with serial_blas():
        for turn in range(0, len(firsts), at_once):
            budget.check()
            now = firsts[turn : turn + at_once]
            for block in chain(*in_parallel(functools.partial(block_sums, now), len(now))):
                total += block
    return total


def least_squares(sums: FloatArray, near: FloatArray) -> FloatArray:
    """The variables with the least weighted squared residual. Those left open stay `near`."""
    matrix = sums[:-1, :-1]
    return near + _solve(matrix, sums[:-1, -1] - matrix @ near, np.diag(matrix), _SQUARES_RIDGE)


def projected(sums: FloatArray) -> FloatArray:
    """The variables whose residuals are orthogonal to the features."""
    return _solve(sums[:-1, :-1], sums[:-1, -1], sums[-1, :-1], _PROJECTION_RIDGE)


def _solve(matrix: FloatArray, right: FloatArray, squares: FloatArray, ridge: float) -> FloatArray:
    scales = np.zeros(len(right))
    used = squares > 0
    scales[used] = squares[used] ** -0.5
    scaled = matrix * scales * scales[:, None] + ridge * np.eye(len(right))
    with serial_blas():
        return np.asarray(scales * np.linalg.solve(scaled, scales * right))
