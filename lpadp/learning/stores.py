"""Where values are kept while they are learned, in a table or on a basis, and their step sizes.

Features are dense for a basis and sparse for a table, and the equations in them follow suit.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from numpy.typing import ArrayLike

from lpadp.basis.base import BasisLike, as_basis, basis_in
from lpadp.basis.least_squares import ridge_solver
from lpadp.mdp.state_index import StateIndex, extended, state_numbers, states_in
from lpadp.mdp.storing import Given, Stored
from lpadp.runtime.arrays import FloatArray, IntArray, States, as_floats, as_rows
from lpadp.runtime.compiled import inlined, kernel, record
from lpadp.runtime.errors import InputError, positive_number
from lpadp.runtime.memory import require_memory

Matrix = Any
"""A NumPy array or a SciPy sparse array."""
Key = Callable[[States], ArrayLike]

MEAN, VISITS, VARIANCE = range(3)
"""A table entry's estimate, its number of updates, and the smoothed square of its errors."""
UNKNOWN_SPREAD = 1e100
_SPARSE_RIDGE = 1e-4
_REFINEMENTS = 3


@record()
class StepSize(NamedTuple):
    """Update n, counted from 1, has the step first × (delay / (delay + n − 1))^power."""

    first: float
    delay: float
    power: float

    def at(self, n: float) -> float:
        return self.first * math.pow(self.delay / (self.delay + n - 1), self.power)


def fraction(name: str, value: object) -> float:
    """`value` as a float from 0 to 1, or an error that names the argument."""
    if isinstance(value, int | float) and 0 <= value <= 1:
        return float(value)
    raise InputError(f"{name} must be between 0 and 1, not {value!r}")


def constant(size: float) -> StepSize:
    """The same size at every step."""
    return StepSize(fraction("a step size", positive_number("a step size", size)), 1.0, 0.0)


def harmonic(delay: float = 1.0) -> StepSize:
    """delay / (delay + n − 1). The default gives the plain mean."""
    return StepSize(1.0, positive_number("delay", delay), 1.0)


def polynomial(power: float = 0.6) -> StepSize:
    """1 / n^power."""
    return StepSize(1.0, 1.0, fraction("power", power))


def checked_step(step: StepSize | None, default: StepSize) -> StepSize:
    if step is not None and not isinstance(step, StepSize):
        raise InputError(f"a step size is one such as constant(0.1) or harmonic(10), not {step!r}")
    return step or default


@inlined
def smooth(entry: FloatArray, error: float, step: StepSize) -> float:
    """Move an entry by its own next step × `error`, and return that step."""
    entry[VISITS] += 1
    size = step.at(entry[VISITS])
    entry[MEAN] += size * error
    entry[VARIANCE] += size * (error * error - entry[VARIANCE])
    return size


@inlined
def standard_error(entry: FloatArray) -> float:
    """Of an entry's estimate. Nothing is known until it has been updated twice."""
    return math.sqrt(entry[VARIANCE] / entry[VISITS]) if entry[VISITS] > 1 else UNKNOWN_SPREAD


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
    if isinstance(matrix, np.ndarray):
        return ridge_solver(matrix, squares)
    diagonal = matrix.diagonal()
    if matrix.count_nonzero() == np.count_nonzero(diagonal):
        pivots = np.where(squares > 0, diagonal + _SPARSE_RIDGE * squares, np.inf)
        return lambda right: right / pivots
    scales = np.divide(1, squares, out=np.zeros(len(squares)), where=squares > 0)
    ridge = _SPARSE_RIDGE * scipy.sparse.eye_array(len(scales))
    system = scaled_rows(matrix.tocsr(), scales) + ridge
    return lambda right: scipy.sparse.linalg.gmres(
        system, scales * right, rtol=1e-7, restart=50, maxiter=10
    )[0]


class Store(ABC):
    """A function of points (n, p), in the user's sense. Methods train copies of the one given."""

    @abstractmethod
    def __call__(self, points: States) -> FloatArray: ...

    @abstractmethod
    def update(self, points: States, targets: FloatArray) -> None:
        """Move the values at these points toward noisy observations of them."""

    def spread(self, points: States) -> FloatArray:
        """The standard error of each value."""
        raise InputError(f"interval estimation needs standard errors, which {self} does not keep")

    def __repr__(self) -> str:
        return type(self).__name__


class LinearStore(Store):
    """A store whose values are features @ weights."""

    weights: FloatArray

    @abstractmethod
    def features(self, points: States) -> Matrix: ...

    @abstractmethod
    def admit(self, points: States) -> None:
        """Make `weights` and `features` cover these points."""


class Numbering:
    """Numbers rows of integers in the order in which they are added."""

    saved_as = "numbering/keys"

    def __init__(self, key: Key | None = None) -> None:
        self._key = key
        self._index: StateIndex | None = None

    @property
    def count(self) -> int:
        return 0 if self._index is None else len(states_in(self._index))

    def _keys(self, points: States) -> IntArray:
        width = None if self._index is None else self._index.states.shape[1]
        try:
            keys = points if self._key is None else self._key(points)
            return as_rows(keys, "a table's keys", width)
        except InputError as error:
            raise InputError(f"{error}; give a key= that rounds, or learn on a basis") from None

    def find(self, points: States) -> IntArray:
        """Each point's number, or −1."""
        if self._index is None:
            return np.full(len(points), -1)
        return state_numbers(self._index, self._keys(points))

    def add(self, points: States) -> IntArray:
        keys = self._keys(points)
        self._index = StateIndex.of(keys) if self._index is None else extended(self._index, keys)
        return state_numbers(self._index, keys)

    def stored(self) -> dict[str, Any]:
        return {
            "key": None if self._key is None else Given(self._key, "function"),
            "rows": None if self._index is None else states_in(self._index),
        }

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        numbering = cls(stored.function("key", "function") if stored.has("key") else None)
        if stored.has("rows"):
            rows = stored.integers("rows", [None, None])
            numbering._index = StateIndex.of(rows)
            if numbering.count < len(rows):
                raise InputError("a row is repeated")
        return numbering


@kernel
def _smooth_all(entries: FloatArray, rows: IntArray, targets: FloatArray, step: StepSize) -> None:
    for position in range(len(rows)):
        entry = entries[rows[position]]
        smooth(entry, targets[position] - entry[MEAN], step)


@kernel
def _spreads(entries: FloatArray, rows: IntArray, out: FloatArray) -> None:
    for position in range(len(rows)):
        out[position] = standard_error(entries[rows[position]])


class Table(LinearStore):
    """One value for each point, or for each `key(points)`, and `initial` for those not yet seen.

    Each entry counts its own updates for `step`.
    """

    saved_as = "store/table"

    def __init__(
        self, step: StepSize | None = None, initial: float = 0.0, key: Key | None = None
    ) -> None:
        self.step, self._numbering = checked_step(step, polynomial()), Numbering(key)
        # The last entry stands for every point that has none of its own.
        self._entries = np.array([[as_floats(initial, "initial").item(), 0.0, 0.0]])

    @property
    def weights(self) -> FloatArray:
        return self._entries[:-1, MEAN].copy()

    @weights.setter
    def weights(self, values: FloatArray) -> None:
        self._entries[:-1, MEAN] = values

    def __call__(self, points: States) -> FloatArray:
        return np.asarray(self._entries[self._numbering.find(points), MEAN])

    def admit(self, points: States) -> None:
        self._numbering.add(points)
        if more := self._numbering.count + 1 - len(self._entries):
            self._entries = np.pad(self._entries, ((0, more), (0, 0)), "edge")

    def features(self, points: States) -> Matrix:
        return one_hot(self._numbering.find(points), self._numbering.count)

    def update(self, points: States, targets: FloatArray) -> None:
        self.admit(points)
        _smooth_all(self._entries, self._numbering.find(points), targets, self.step)

    def spread(self, points: States) -> FloatArray:
        out = np.empty(len(points))
        _spreads(self._entries, self._numbering.find(points), out)
        return out

    def stored(self) -> dict[str, Any]:
        return {"numbering": self._numbering, "values": self._entries[:, MEAN].copy()}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        table, numbering = cls(), stored.get("numbering", Numbering)
        table._numbering, table._entries = numbering, np.zeros((numbering.count + 1, 3))
        table._entries[:, MEAN] = stored.floats("values", [numbering.count + 1])
        return table


class Linear(LinearStore):
    """basis(points) @ weights, fitted by recursive least squares with forgetting.

    Batch n gets the share step(n) of all the weight in the fit, which is the forgetting factor
    step(n − 1) × (1 − step(n)) / step(n). So `harmonic()` forgets nothing, and `constant(s)`
    forgets at the rate s.
    """

    saved_as = "store/linear"

    def __init__(
        self, basis: BasisLike, step: StepSize | None = None, initial: ArrayLike | None = None
    ) -> None:
        self.basis, self.step = as_basis(basis), checked_step(step, harmonic(25))
        self.weights = as_floats([] if initial is None else initial, "initial").ravel().copy()
        self._updates = 0
        self._mean_square = self._inverse_count = 0.0
        self._dimension: int | None = None
        """That of the points, which need not be states."""
        self._moments: FloatArray = np.zeros((1, 1))
        """The weighted mean of [features]ᵀ [features, target]."""

    def __deepcopy__(self, memo: object) -> "Linear":
        return copy.copy(self)  # Its arrays are replaced, never changed.

    def features(self, points: States) -> FloatArray:
        features, self._dimension = self.basis(points), np.shape(points)[-1]
        if not len(self.weights):
            self.weights = np.zeros(features.shape[1])
        if len(self.weights) != features.shape[1]:
            raise InputError(f"{self.basis} needs {features.shape[1]} initial weights")
        return features

    def admit(self, points: States) -> None:
        self.features(points[:1])

    def __call__(self, points: States) -> FloatArray:
        return self.features(points) @ self.weights

    def update(self, points: States, targets: FloatArray) -> None:
        features, count = self.features(points), len(points)
        require_system(features)
        self._updates += 1
        share = self.step.at(self._updates) if self._updates > 1 else 1.0
        fresh = features.T @ np.column_stack([features, targets]) / count
        self._moments = (1 - share) * self._moments + share * fresh
        gram, right = self._moments[:, :-1], self._moments[:, -1]
        errors = targets - features @ self.weights
        self._mean_square += share * (float(errors @ errors) / count - self._mean_square)
        self._inverse_count = (1 - share) ** 2 * self._inverse_count + share**2 / count
        solve = solver(gram, gram.diagonal())
        for _ in range(_REFINEMENTS):
            self.weights = self.weights + solve(right - gram @ self.weights)

    def spread(self, points: States) -> FloatArray:
        if not self._updates:
            return np.full(len(points), UNKNOWN_SPREAD)
        features, gram = self.features(points), self._moments[:, :-1]
        solve = solver(gram, gram.diagonal())
        inverse = np.array([solve(unit) for unit in np.eye(len(gram))])
        leverage = np.abs(np.einsum("ij,ij->i", features @ inverse, features))
        return np.asarray(np.sqrt(self._mean_square * self._inverse_count * leverage))

    def stored(self) -> dict[str, Any]:
        basis = self.basis if self._dimension is None else self.basis.stored_form(self._dimension)
        return {"basis": Given(basis, "function"), "weights": self.weights}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        return cls(basis_in(stored, "basis"), initial=stored.floats("weights", [None]))

    def __repr__(self) -> str:
        return f"Linear({self.basis})"
