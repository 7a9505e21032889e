"""Long, narrow models and flat ones, where BiCGSTAB is slow and an LU factor is small."""

import math

import numpy as np
import scipy

from lpadp.exact.table import Table
from lpadp.mdp.kinds.sparse_rows import SparseRows
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.compiled import Record
from lpadp.runtime.memory import memory_limit

_WIDEST, _LEAST_LENGTH = 100, 150
"""The mean width of the band on each side, and how many times as long as that it must be."""
_PLANAR_STATES = 120_000
_BYTES_PER_ENTRY = 24
_NEAREST_ONE = 1 - 1e-12
"""Beyond this discount, rounding could leave no pivot."""


def is_narrow(table: Table) -> bool:
    """Whether the envelope of all moves, which holds every policy's factors, is a narrow band."""
    if not isinstance(rows := table.rows, SparseRows):
        return False
    states = np.arange(table.count)
    widest = min(_WIDEST, table.count / _LEAST_LENGTH)
    lowest = np.minimum.reduceat(rows.columns, rows.starts[table.starts[:-1]].astype(np.int64))
    if np.maximum(states - lowest, 0).mean() > widest:  # Known before the matrix is copied.
        return False
    first_source, matrix = states.copy(), table.matrix
    sources = np.repeat(states, np.diff(matrix.indptr[table.starts]))
    np.minimum.at(first_source, matrix.indices, sources)
    has_room = _BYTES_PER_ENTRY * widest * table.count <= memory_limit()
    return has_room and bool((states - first_source).mean() <= widest)


def is_planar(moves: "scipy.sparse.csr_array") -> bool:
    """Whether, but for a few hubs, n states have an order in which moves span about √n places."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    if (count := moves.shape[0]) > _PLANAR_STATES:
        return False
    both = moves + moves.T + scipy.sparse.eye_array(count)
    others = np.sort(np.argsort(np.diff(both.indptr))[: count - math.isqrt(count)])
    both = both[others][:, others]
    places = np.argsort(reverse_cuthill_mckee(both, symmetric_mode=True))
    widths = places - np.minimum.reduceat(places[both.indices], both.indptr[:-1])
    return bool(widths.mean() <= 1.5 * math.sqrt(count))


def solve_narrow(
    table: Table, options: IntArray, discount: float, residual: FloatArray
) -> FloatArray:
    """(I − discount·P)⁻¹ residual. The diagonal dominates, so no pivot need leave the band."""
    from scipy.sparse.linalg import splu

    moves = min(discount, _NEAREST_ONE) * table.matrix[options]
    matrix = scipy.sparse.csc_array(scipy.sparse.eye_array(table.count) - moves)
    factors: Record = splu(matrix, "NATURAL", diag_pivot_thresh=0, relax=1, panel_size=1)
    return np.asarray(factors.solve(residual))
