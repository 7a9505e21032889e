"""A change of variables that makes an LP well conditioned, found from a few of its rows.

Raw columns differ by many orders of magnitude and are nearly or wholly dependent. In the new
variables the pilot rows have orthogonal columns. A column that depends on others there becomes
zero, but stays in the LP, in case a later row tells them apart.
"""

import numpy as np
import scipy.linalg

from lpadp.alp.rows import Rows
from lpadp.mdp.arrays import FloatArray

_DEPENDENT = 1e-9
_NOISE = 1e-8
_SPARSE_SHARE, _SPARSE_COLUMNS = 0.1, 100


def _norms(matrix: FloatArray, axis: int) -> FloatArray:
    """Euclidean, with 1 in place of 0."""
    norms = np.sqrt(np.einsum("ij,ij->i" if axis else "ij,ij->j", matrix, matrix))
    return np.where(norms > 0, norms, 1.0)


class Scaling:
    """variables = transform @ scaled variables, and rows are scaled to length 1."""

    def __init__(self, pilot: Rows, objective: FloatArray) -> None:
        sizes = np.abs(pilot.costs)
        self.typical_cost = float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0
        matrix = pilot.matrix / (sizes + self.typical_cost)[:, None]
        self._column_scales = 1 / _norms(matrix, axis=0)
        matrix *= self._column_scales
        self._rotation: FloatArray | None = None
        self._rank = count = len(objective)
        # Rotating would fill a sparse matrix, such as that of an indicator basis.
        if count < _SPARSE_COLUMNS or np.count_nonzero(matrix) > _SPARSE_SHARE * matrix.size:
            self._rotate(matrix / _norms(matrix, axis=1)[:, None])
        lengths = _norms(self._transformed(pilot.matrix), axis=1)
        self._column_scales *= np.median((sizes + self.typical_cost) / lengths)

    @property
    def is_sparse(self) -> bool:
        return self._rotation is None

    def _rotate(self, matrix: FloatArray) -> None:
        triangle, order = scipy.linalg.qr(matrix, mode="r", pivoting=True, check_finite=False)
        diagonal = np.abs(np.diag(triangle))
        self._rank = rank = int(np.count_nonzero(diagonal > _DEPENDENT * diagonal[0]))
        square = np.eye(len(order))
        square[:rank] = triangle[:rank]
        self._rotation = np.empty_like(square)
        self._rotation[order] = scipy.linalg.lapack.dtrtri(square)[0]

    def _transformed(self, matrix: FloatArray) -> FloatArray:
        scaled = matrix * self._column_scales
        if self._rotation is None:
            return scaled
        rotated = scaled @ self._rotation
        if self._rank < len(self._rotation):
            dependent = rotated[:, self._rank :]
            dependent[np.abs(dependent) < _NOISE * _norms(scaled, axis=1)[:, None]] = 0.0
        return rotated

    def rows(self, matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The rows in scaled variables, and the length that each was divided by."""
        transformed = self._transformed(matrix)
        lengths = _norms(transformed, axis=1)
        transformed /= lengths[:, None]
        return transformed, lengths

    def variables(self, scaled: FloatArray) -> FloatArray:
        return self._column_scales * (scaled if self._rotation is None else self._rotation @ scaled)
