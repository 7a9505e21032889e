"""Linear systems in features, which are dense for a basis and sparse for a table."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.memory import require_memory

Matrix = Any
"""A NumPy array or a SciPy sparse array."""
_DENSE_RIDGE, _SPARSE_RIDGE = 1e-9, 1e-4


def one_hot(columns: IntArray, width: int) -> Matrix:
    count = len(columns)
    return scipy.sparse.csr_array((np.ones(count), columns, np.arange(count + 1)), (count, width))


def scaled_rows(matrix: Matrix, factors: FloatArray) -> Matrix:
    if isinstance(matrix, np.ndarray):
        return factors[:, None] * matrix
    entries = matrix.data * np.repeat(factors, np.diff(matrix.indptr))
    return scipy.sparse.csr_array((entries, matrix.indices, matrix.indptr), matrix.shape)


def require_system(features: Matrix) -> None:
    """Refuse the K × K equations of dense features (n, K), with their copies and inverse."""
    if isinstance(features, np.ndarray):
        count = features.shape[1]
        require_memory(48 * count**2, f"equations in {count:,} weights", "use a smaller basis")


def solver(matrix: Matrix, squares: FloatArray) -> Callable[[FloatArray], FloatArray]:
    """Solves matrix @ x = b, given each feature's sum of squares. Open directions get 0.

    Callers solve for a change in the weights, so the slight ridge does not move a fixed point.
    """
    scales = np.divide(1, np.sqrt(squares), out=np.zeros(len(squares)), where=squares > 0)
    if isinstance(matrix, np.ndarray):
        inverse = np.linalg.inv(
            matrix * scales * scales[:, None] + _DENSE_RIDGE * np.eye(len(scales))
        )
        return lambda right: scales * (inverse @ (scales * right))
    diagonal = matrix.diagonal()
    if matrix.count_nonzero() == np.count_nonzero(diagonal):
        pivots = np.where(squares > 0, diagonal + _SPARSE_RIDGE * squares, np.inf)
        return lambda right: right / pivots
    system = scaled_rows(matrix.tocsr(), scales**2)
    system = system + _SPARSE_RIDGE * scipy.sparse.eye_array(len(scales))
    return lambda right: scipy.sparse.linalg.gmres(
        system, scales**2 * right, rtol=1e-7, restart=50, maxiter=10
    )[0]
