"""Least squares on features that differ widely in size and may depend on each other.

Matrices have a row for each state and a column for each feature.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg

from lpadp.runtime.arrays import BoolArray, FloatArray
from lpadp.runtime.threads import batches

_ROWS_AT_ONCE = 4096
_DEPENDENT = 1e-9
"""A column depends on others if they leave no more than this share of its length."""


def norms(matrix: Any, axis: int) -> FloatArray:
    """The Euclidean lengths of a dense or sparse matrix's columns or rows, with 1 in place of 0."""
    squares = np.asarray((matrix * matrix).sum(axis=axis))
    return np.sqrt(np.where(squares > 0, squares, 1.0))


def least_squares(features: FloatArray, targets: FloatArray, weights: FloatArray) -> FloatArray:
    """The shortest x with the least Σ weights × (features @ x − targets)².

    A QR factor takes in the rows by blocks, so that the features are never copied whole.
    """
    factor = np.zeros((0, features.shape[1] + 1))
    for rows in batches(len(targets), _ROWS_AT_ONCE):
        block = np.column_stack([features[rows], targets[rows]]) * np.sqrt(weights[rows, None])
        factor = np.asarray(np.linalg.qr(np.concatenate([factor, block]), mode="r"))
    negligible = np.finfo(np.float64).eps * max(features.shape)
    return np.asarray(np.linalg.lstsq(factor[:, :-1], factor[:, -1], negligible)[0], np.float64)


def ridge_solver(
    matrix: FloatArray, squares: FloatArray, ridge: float = 1e-9
) -> Callable[[FloatArray], FloatArray]:
    """A function that solves matrix @ x = right, for normal equations or projected ones (K, K).

    `squares` (K,) holds each feature's sum of squares. The ridge is added once the features are
    scaled to length 1, and gives 0 to the directions that the equations leave open. Solve for a
    change in the weights, and the ridge does not move a fixed point.
    """
    scales, used = np.zeros(len(squares)), squares > 0
    scales[used] = squares[used] ** -0.5
    scaled = matrix * scales * scales[:, None] + ridge * np.eye(len(scales))
    factors = scipy.linalg.lu_factor(scaled, check_finite=False)
    return lambda right: scales * scipy.linalg.lu_solve(factors, scales * right, check_finite=False)


def orthonormaliser(matrix: FloatArray) -> tuple[FloatArray, BoolArray]:
    """An invertible R (K, K) such that each column of matrix @ R is orthonormal or else 0.

    The second result marks the columns that are 0. Scale the matrix's columns alike first.
    """
    _, triangle, order = scipy.linalg.qr(matrix, mode="raw", pivoting=True, check_finite=False)
    diagonal = np.abs(np.diag(triangle))
    rank = np.count_nonzero(diagonal > _DEPENDENT * diagonal[0])
    square = np.eye(len(order))
    square[:rank] = triangle[:rank]
    rotation = np.empty_like(square)
    rotation[order] = scipy.linalg.lapack.dtrtri(square)[0]
    return rotation, np.arange(len(order)) >= rank


def orthonormal_in_order(matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Orthonormal axes (n, r) that span the columns, and R (K, r) such that matrix @ R = axes.

    A column that depends on earlier ones is left out: its row of R is 0.
    """
    lengths, kept = norms(matrix, axis=0), np.arange(matrix.shape[1])
    axes, triangle = scipy.linalg.qr(matrix / lengths, mode="economic")
    while len(dependent := np.flatnonzero(np.abs(np.diag(triangle)) <= _DEPENDENT)):
        kept = np.delete(kept, dependent[0])
        axes, triangle = scipy.linalg.qr_delete(axes, triangle, dependent[0], which="col")
    rank = min(triangle.shape)
    rotation = np.zeros((len(lengths), rank))
    rotation[kept[:rank]] = scipy.linalg.solve_triangular(triangle[:rank, :rank], np.eye(rank))
    return np.asarray(axes[:, :rank], np.float64), rotation / lengths[:, None]
