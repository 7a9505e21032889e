"""A transition matrix as kernels read it, in the user's own memory and precision."""

from typing import Any, NamedTuple

import numpy as np
import scipy  # It loads scipy.sparse on first use, which a small solve never needs.
from numpy.typing import NDArray

from lpadp.runtime.arrays import FloatArray, kernel_ready
from lpadp.runtime.compiled import Record, record
from lpadp.runtime.errors import InputError
from lpadp.runtime.intrinsics import prefetch
from lpadp.runtime.memory import require_memory


@record()
class SparseRows(NamedTuple):
    """CSR with unsigned indices. A row may repeat a column, and sums to 1 only roughly."""

    starts: NDArray[Any]
    columns: NDArray[Any]
    entries: NDArray[Any]

    def span(self, row: int) -> tuple[Any, Any]:
        return np.uint64(self.starts[row]), np.uint64(self.starts[row + 1])

    def column(self, first: Any, entry: Any) -> Any:
        """The column of an entry of the row that begins at `first`."""
        return np.uint64(self.columns[entry])

    def prefetch(self, row: int) -> None:
        """One policy's rows lie too far apart for the processor to foresee them."""
        first, last = np.int64(self.starts[row]), np.int64(self.starts[row + 1]) - 1
        prefetch(self.entries, first)
        prefetch(self.entries, (first + last) // 2)
        prefetch(self.entries, last)
        prefetch(self.columns, first)
        prefetch(self.columns, last)


@record()
class DenseRows(NamedTuple):
    width: int
    entries: NDArray[Any]

    def span(self, row: int) -> tuple[Any, Any]:
        return np.uint64(row * self.width), np.uint64((row + 1) * self.width)

    def column(self, first: Any, entry: Any) -> Any:
        return entry - first

    def prefetch(self, row: int) -> None:
        return None


def real_entries(entries: NDArray[Any]) -> NDArray[Any]:
    if entries.dtype.kind not in "fiub":
        raise InputError(f"P must hold real numbers, not {entries.dtype}")
    kind = np.float32 if entries.dtype == np.float32 else np.float64
    if entries.dtype != kind or not entries.flags.carray:
        instead = "pass a sparse matrix, or a C-ordered array of floats, which are read in place"
        require_memory(entries.size * kind().itemsize, "a copy of P", instead)
    return kernel_ready(entries, kind)


def sparse_rows(matrix: Any) -> SparseRows:
    """A view of a CSR matrix."""
    narrow = matrix.indptr.dtype == matrix.indices.dtype == np.int32
    kind, unsigned = (np.int32, np.uint32) if narrow else (np.int64, np.uint64)
    starts, columns = (
        kernel_ready(indices, kind).view(unsigned) for indices in (matrix.indptr, matrix.indices)
    )
    return SparseRows(starts, columns, real_entries(matrix.data))


def as_csr(rows: Record, width: int) -> "scipy.sparse.csr_array":
    """Rows as a SciPy matrix, which shares the memory of sparse ones."""
    if isinstance(rows, DenseRows):
        needed = 36 * int(np.count_nonzero(rows.entries))
        require_memory(needed, "P in sparse form", "use solve_exact, which reads it in place")
        return scipy.sparse.csr_array(rows.entries.reshape(-1, width))
    kind = np.int32 if rows.starts.itemsize == 4 else np.int64
    arrays = rows.entries, rows.columns.view(kind), rows.starts.view(kind)
    return scipy.sparse.csr_array(arrays, shape=(len(rows.starts) - 1, width))


def stochastic(rows: Record, costs: FloatArray, width: int) -> "scipy.sparse.csr_array":
    """A float64 copy with sorted, positive entries that sum to 1. Unavailable rows are empty."""
    matrix: scipy.sparse.csr_array = as_csr(rows, width).astype(np.float64)
    unavailable = np.repeat(costs == np.inf, np.diff(matrix.indptr))
    matrix.data[unavailable | (matrix.data < 0)] = 0.0
    matrix.eliminate_zeros()
    matrix.sum_duplicates()
    matrix.data /= np.repeat(matrix @ np.ones(width), np.diff(matrix.indptr))
    return matrix
