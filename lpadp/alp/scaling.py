"""A change of variables that makes an LP well conditioned, found from a few of its rows.

Raw columns differ by many orders of magnitude and are nearly or wholly dependent. In the new
variables the pilot rows have orthogonal columns. A column that depends on others there becomes
zero, but stays in the LP, in case a later row tells them apart.
"""

from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse

from lpadp.alp.rows import BellmanRows
from lpadp.lp.highs import Matrix
from lpadp.runtime.arrays import BoolArray, FloatArray

_DEPENDENT = 1e-9
_STRAY_LENGTH = 300.0
_NOISE = 1e-8
_SPARSE_SHARE, _SPARSE_COLUMNS = 0.1, 100
_PILOT_ROWS_PER_COLUMN = 40


def dense(matrix: Any) -> FloatArray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def norms(matrix: Any, axis: int) -> FloatArray:
    """Euclidean, with 1 in place of 0."""
    squares = np.asarray((matrix * matrix).sum(axis=axis))
    return np.sqrt(np.where(squares > 0, squares, 1.0))


def typical_size(figures: FloatArray) -> float:
    """A size at the low end of those that are not 0, which a large penalty does not change."""
    sizes = np.abs(figures[figures != 0])
    return float(np.quantile(sizes, 0.1, method="lower")) if len(sizes) else 1.0


def divided(matrix: Matrix, divisors: FloatArray) -> Matrix:
    """Each row over its divisor."""
    if isinstance(matrix, np.ndarray):
        return matrix / divisors[:, None]
    return scipy.sparse.csr_array(scipy.sparse.diags_array(1 / divisors) @ matrix)


def _orthogonaliser(matrix: FloatArray) -> tuple[FloatArray, BoolArray]:
    """R such that matrix @ R has orthonormal columns but for zero ones, and which those are."""
    triangle, order = scipy.linalg.qr(matrix, mode="r", pivoting=True, check_finite=False)
    diagonal = np.abs(np.diag(triangle))
    rank = np.count_nonzero(diagonal > _DEPENDENT * diagonal[0])
    square = np.eye(len(order))
    square[:rank] = triangle[:rank]
    rotation = np.empty_like(square)
    rotation[order] = scipy.linalg.lapack.dtrtri(square)[0]
    return rotation, np.arange(len(order)) >= rank


def _one_period(matrix: Matrix, periods: int) -> Matrix:
    """Some of the rows' nonzero stretches over one period's variables, each as a row."""
    if periods == 1:
        return matrix
    width = matrix.shape[1] // periods
    folded = scipy.sparse.csr_array(scipy.sparse.coo_array(matrix).reshape((-1, width)))
    used = np.flatnonzero(np.diff(folded.indptr))
    return folded[used[:: 1 + len(used) // (_PILOT_ROWS_PER_COLUMN * width)]]


class Scaling:
    """variables = transform @ scaled variables, and rows are scaled to length 1."""

    def __init__(
        self, problem: BellmanRows, pilot: Matrix, sizes: FloatArray, typical_cost: float
    ) -> None:
        """Each pilot row counts in units of its size."""
        periods, covered = problem.periods, problem.weight_count + problem.has_gain
        matrix = _one_period(divided(pilot[:, :covered], sizes), periods)
        scales, (count, width) = 1 / norms(matrix, axis=0), matrix.shape

        # Rotating would fill a sparse matrix, such as that of an indicator basis.
        block: Matrix
        if (
            width >= _SPARSE_COLUMNS
            and np.count_nonzero(dense(matrix)) <= _SPARSE_SHARE * count * width
        ):
            block, dependent = scipy.sparse.diags_array(scales, format="csr"), np.zeros(width, bool)
        else:
            rotation, dependent = _orthogonaliser(dense(matrix) * scales)
            block = scales[:, None] * rotation
        # A typical row then has a right side of about 1.
        unit = float(np.median(1 / norms(matrix @ block, axis=1)))

        extra = problem.count - covered
        blocks = [unit * block] * periods + [typical_cost * np.eye(extra)] * bool(extra)
        self.is_sparse = periods > 1 or not isinstance(block, np.ndarray)
        self._transform: Matrix
        if self.is_sparse:
            self._transform = scipy.sparse.csr_array(scipy.sparse.block_diag(blocks))
        else:
            self._transform = scipy.linalg.block_diag(*map(dense, blocks))
        self._dependent = np.pad(np.tile(dependent, periods), (0, extra))
        self._scales = np.pad(np.tile(unit * scales, periods), (0, extra))
        self.longest = _STRAY_LENGTH * float((self.rows(pilot)[1] / sizes).max())
        """Beyond this length per unit of size, HiGHS's tolerance is too coarse for a row."""

    def rows(self, matrix: Matrix) -> tuple[Matrix, FloatArray]:
        """The rows in scaled variables, and the length that each was divided by."""
        matrix = scipy.sparse.csr_array(matrix) if self.is_sparse else dense(matrix)
        rotated = matrix @ self._transform
        if self._dependent.any():
            noise = _NOISE * norms(matrix * self._scales, axis=1)
            if isinstance(rotated, np.ndarray):
                rotated[(np.abs(rotated) < noise[:, None]) & self._dependent] = 0.0
            else:
                small = np.abs(rotated.data) < np.repeat(noise, np.diff(rotated.indptr))
                rotated.data[small & self._dependent[rotated.indices]] = 0.0
        lengths = norms(rotated, axis=1)
        return divided(rotated, lengths), lengths

    def variables(self, scaled: FloatArray) -> FloatArray:
        return np.asarray(self._transform @ scaled)
