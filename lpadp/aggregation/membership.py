"""Aggregation probabilities: the share of each aggregate state in any original state."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from lpadp.mdp.box import Box
from lpadp.mdp.model import Model
from lpadp.mdp.storing import Stored, box_data, matrix_data
from lpadp.mdp.transitions import SUM_TOLERANCE
from lpadp.runtime.arrays import FloatArray, IntArray, scratch
from lpadp.runtime.compiled import Record, inlined, kernel, record
from lpadp.runtime.errors import InputError
from lpadp.runtime.memory import require_memory
from lpadp.runtime.threads import batches

Matrix = scipy.sparse.csr_array

_DENSE_ENTRIES = 1 << 22
"""The most probabilities to ask a user's function for at once."""


def require_shares(count: float, what: str) -> None:
    """Refuse a matrix of probabilities that, with its working copies, would not fit."""
    instead = "use fewer aggregate states, or fewer for each state, as a simplex grid does"
    require_memory(48 * count, what, instead)


def as_probabilities(
    given: Any, name: str, row_name: Callable[[int], str] = "row {}".format
) -> Matrix:
    """A user's dense or sparse matrix, checked to hold a distribution in each row."""
    try:
        if not scipy.sparse.issparse(given):
            instead = "pass a scipy.sparse matrix"
            require_memory(8 * np.size(given), f"{name} as a dense matrix", instead)
            given = np.asarray(given, np.float64)
            require_shares(int(np.count_nonzero(given)), name)
        matrix = Matrix(given)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a matrix of numbers: {error}") from error
    if matrix.ndim != 2:
        raise InputError(f"{name} must be a matrix, not of shape {matrix.shape}")
    matrix = matrix.astype(np.float64)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    if len(bad := np.flatnonzero(~(matrix.data > 0))):
        row = row_name(int(np.searchsorted(matrix.indptr, bad[0], side="right")) - 1)
        raise InputError(f"{name}, {row}: a probability is {matrix.data[bad[0]]:.10g}")
    sums = matrix @ np.ones(matrix.shape[1])
    if len(bad := np.flatnonzero(np.abs(sums - 1) > SUM_TOLERANCE)):
        row = row_name(bad[0])
        raise InputError(f"{name}, {row}: the probabilities sum to {sums[bad[0]]:.10g}")
    matrix.data /= np.repeat(sums, np.diff(matrix.indptr))
    return matrix


class Mix(NamedTuple):
    """Room for one state's aggregate states and their shares."""

    nodes: IntArray
    shares: FloatArray

    @staticmethod
    def empty(width: int) -> "Mix":
        return Mix(scratch(width, np.int64), scratch(width))


class Splitter(Protocol):
    """The compiled protocol of a membership."""

    @abstractmethod
    def split(self, state: IntArray, mix: Mix) -> int:
        """Fill `mix` with the state's positive shares, and return how many there are."""


@inlined
def first_above(ordered: NDArray[Any], first: int, end: int, level: float) -> int:
    """The position of the first entry from `first` to `end` that is above `level`, or `end`."""
    while first < end:
        middle = (first + end) >> 1
        above = ordered[middle] > level
        first, end = (first, middle) if above else (middle + 1, end)
    return first


class Membership(ABC):
    size: int
    """The number of aggregate states."""

    @abstractmethod
    def __call__(self, states: IntArray) -> Matrix:
        """The aggregation probabilities (n, M) of checked states."""


class ByFunction(Membership):
    """A user's function from states (n, d) to a dense or sparse matrix (n, M)."""

    def __init__(self, model: Model, function: Callable[[IntArray], Any]) -> None:
        self._model, self._function = model, function
        self.size = self._checked(model.start[None]).shape[1]

    def __call__(self, states: IntArray) -> Matrix:
        pieces = [Matrix((0, self.size))]
        for rows in batches(len(states), 1 + _DENSE_ENTRIES // self.size):
            pieces.append(piece := self._checked(states[rows]))
            if piece.shape != (wanted := (rows.stop - rows.start, self.size)):
                raise InputError(f"probabilities must have shape {wanted}, not {piece.shape}")
        return Matrix(scipy.sparse.vstack(pieces, "csr"))

    def _checked(self, states: IntArray) -> Matrix:
        def name(row: int) -> str:
            return f"state {self._model.state_name(states[row])}" if row < len(states) else "a row"

        return as_probabilities(self._function(states.copy()), "probabilities", name)

    def stored_form(self, dimension: int) -> Callable[[IntArray], Any]:
        return self._function


class CompiledMembership(Membership):
    """A membership that kernels can call, so that its greedy policies simulate compiled."""

    width: int
    """The most aggregate states that share in one state."""

    @abstractmethod
    def compiled(self) -> Record:
        """A `Splitter` record with scratch of its own."""

    def __call__(self, states: NDArray[Any]) -> Matrix:
        splitter, mix = self.compiled(), Mix.empty(self.width)
        starts, out = np.zeros(len(states) + 1, np.int64), Mix.empty(len(states))
        while (needed := _split_all(splitter, states, mix, starts, out)) > len(out.nodes):
            require_shares(needed, f"splitting {len(states):,} states")
            out = Mix.empty(needed)
        arrays = out.shares[:needed], out.nodes[:needed], starts
        return Matrix(arrays, shape=(len(states), self.size))


@kernel
def _split_all(splitter: Splitter, states: IntArray, mix: Mix, starts: IntArray, out: Mix) -> int:
    """Fill `out` as far as it has room, and return the room needed."""
    filled = 0
    for row in range(len(states)):
        for entry in range(splitter.split(states[row], mix)):
            if filled < len(out.nodes):
                out.nodes[filled], out.shares[filled] = mix.nodes[entry], mix.shares[entry]
            filled += 1
        starts[row + 1] = filled
    return filled


@record(Splitter)
class _Stored(NamedTuple):
    lower: IntArray
    strides: IntArray
    starts: NDArray[Any]
    nodes: NDArray[Any]
    shares: FloatArray

    def split(self, state: IntArray, mix: Mix) -> int:
        row = 0
        for coordinate in range(len(state)):
            row += (state[coordinate] - self.lower[coordinate]) * self.strides[coordinate]
        first, end = self.starts[row], self.starts[row + 1]
        for entry in range(first, end):
            mix.nodes[entry - first] = self.nodes[entry]
            mix.shares[entry - first] = self.shares[entry]
        return int(end - first)


class StoredMembership(CompiledMembership):
    """A matrix with a row for each state of a finite box, in C order."""

    saved_as = "membership/matrix"

    def __init__(self, box: Box, matrix: Matrix) -> None:
        self.matrix, self._box = matrix, box
        self.size, self.width = matrix.shape[1], int(np.diff(matrix.indptr).max())

    def compiled(self) -> Record:
        box, matrix = self._box, narrowed(self.matrix)
        return _Stored(box.lower, c_strides(box.shape), matrix.indptr, matrix.indices, matrix.data)

    def stored(self) -> dict[str, Any]:
        return {"box": box_data(self._box), "size": self.size, "shares": matrix_data(self.matrix)}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        box, own = stored.box("box"), stored.solved.box
        if box is None or own is None or not box.holds(np.array([own.lower, own.upper])).all():
            raise InputError("the matrix needs a row for each state")
        shape = int(box.size), stored.whole("size", 1)
        return cls(box, stored.matrix("shares", shape).astype(np.float64))


def c_strides(shape: tuple[int, ...]) -> IntArray:
    """How far a step along each axis moves a position in C order."""
    return np.cumprod([1, *shape[:0:-1]], dtype=np.int64)[::-1].copy()


def indicator(columns: NDArray[Any], width: int, entries: FloatArray | None = None) -> Matrix:
    """The matrix whose row i has one entry, by default 1, in `columns[i]`."""
    count = len(columns)
    indices = columns.astype(np.int32), np.arange(count + 1, dtype=np.int32)
    return Matrix((np.ones(count) if entries is None else entries, *indices), shape=(count, width))


def narrowed(matrix: Matrix) -> Matrix:
    """With 32-bit indices where they fit, so that kernels are compiled for one type."""
    if max(matrix.nnz, *matrix.shape) >= 2**31:
        return matrix
    indices = (np.asarray(each, np.int32) for each in (matrix.indices, matrix.indptr))
    return Matrix((matrix.data, *indices), shape=matrix.shape)
