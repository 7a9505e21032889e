"""What a basis is, and the bases made from given terms, from a function or from other bases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp.basis.term_sums import Layout
from lpadp.basis.terms import (
    Incidence,
    Products,
    Term,
    checked_terms,
    multiply,
    term_name,
    terms_data,
    terms_from,
)
from lpadp.mdp.storing import Given, Stored
from lpadp.runtime.arrays import FloatArray, IntArray, as_floats, as_points
from lpadp.runtime.errors import InputError, TooLargeError
from lpadp.runtime.memory import require_memory
from lpadp.runtime.threads import batches
from lpadp.runtime.time_limits import check_deadlines

MAX_COLUMNS = 50_000
_ENTRIES_AT_ONCE = 1 << 18


def check_columns(basis: object, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise TooLargeError(
            f"{basis} has {columns:,} columns; the limit is {MAX_COLUMNS:,}; "
            "use a lower degree, or fewer coordinates"
        )


class ClosedForm:
    """A basis's terms on d coordinates, with what kernels need of them."""

    def __init__(self, terms: list[Term], dimension: int, basis: "Basis") -> None:
        self.dimension, self._name = dimension, str(basis)
        self.terms = checked_terms(terms, dimension, self._name)
        self.products = Products.of(self.terms)

    @cached_property
    def as_basis(self) -> "Terms":
        return Terms(self.terms, self._name, self.dimension)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.products, self.dimension)

    @cached_property
    def incidence(self) -> Incidence:
        return Incidence.of(self.products, self.dimension)


class Basis:
    """K functions of the state. Calling it on states (n, d) gives their values, (n, K).

    A subclass defines one of two methods. `terms(dimension)` lists the functions as products of
    `Atom`s. Such a basis runs compiled, works in every oracle, and is saved as data.
    `evaluate(states)` computes any functions in NumPy, and its policies simulate far more slowly.
    """

    def terms(self, dimension: int) -> list[Term] | None:
        """Each function as a tuple of atoms, on states of so many coordinates. None by default."""
        return None

    def evaluate(self, states: IntArray) -> ArrayLike:
        """The values (n, K) at states (n, d). It is called only where there are no `terms`."""
        raise InputError(f"the basis {self} must define terms(dimension) or evaluate(states)")

    @cached_property
    def _forms(self) -> dict[int, ClosedForm | None]:
        return {}

    def closed_form(self, dimension: int) -> ClosedForm | None:
        """The checked terms as kernels need them, or None for a basis in Python."""
        if dimension not in self._forms:
            terms = self.terms(dimension)
            self._forms[dimension] = None if terms is None else ClosedForm(terms, dimension, self)
        return self._forms[dimension]

    def __call__(self, states: ArrayLike) -> FloatArray:
        batch = as_points(states, "states", None if np.ndim(states) > 1 else 1)
        form = self.closed_form(batch.shape[1])
        if form is None:
            return self._in_python(batch)
        what = f"{len(form.terms):,} columns at {len(batch):,} states"
        require_memory(8 * len(form.terms) * len(batch), what, "use fewer of either")
        return form.products.features(batch)

    def _in_python(self, states: IntArray) -> FloatArray:
        check_deadlines()
        values = as_floats(self.evaluate(states.copy()), f"the values of {self}")
        if values.ndim not in (1, 2) or len(values) != len(states):
            raise InputError(f"{self} must return shape ({len(states)}, K), not {values.shape}")
        return values[:, None] if values.ndim == 1 else values

    def names(self, dimension: int) -> list[str] | None:
        """A formula for each column, or None for a basis with no closed form."""
        form = self.closed_form(dimension)
        return None if form is None else list(map(term_name, form.terms))

    def weighted_sum(self, states: IntArray, weights: FloatArray) -> FloatArray:
        """weights @ basis(states), without holding the matrix."""
        pieces = batches(len(states), 1 + _ENTRIES_AT_ONCE // self(states[:1]).shape[1])
        return np.asarray(sum(weights[piece] @ self(states[piece]) for piece in pieces))

    def stored_form(self, dimension: int) -> "Basis":
        """What a file holds for it: its terms on so many coordinates, if it has any."""
        form = self.closed_form(dimension)
        return self._with_stored_parts(dimension) if form is None else form.as_basis

    def _with_stored_parts(self, dimension: int) -> "Basis":
        return self

    def __add__(self, other: "BasisLike") -> "Basis":
        return Sum(self, as_basis(other))

    def __mul__(self, other: "BasisLike") -> "Basis":
        return Product(self, as_basis(other))

    def __repr__(self) -> str:
        return type(self).__name__


BasisLike = Basis | Callable[[IntArray], ArrayLike]


def as_basis(basis: BasisLike) -> Basis:
    if isinstance(basis, Basis):
        return basis
    if not callable(basis) or isinstance(basis, type):
        raise InputError(f"a basis is one such as Polynomial(2), or a function, not {basis!r}")
    return Function(basis)


def basis_in(stored: Stored, key: str) -> Basis:
    """A stored basis. A user's own class may have been replaced by its table."""
    return as_basis(stored.function(key, "function"))


@dataclass(frozen=True)
class Terms(Basis):
    """A basis with one column for each term, which is a tuple of `Atom`s. It runs compiled.

    `Terms([(), (Atom.power(0), Atom.decay(1, 0.5))])` has the columns 1 and x0 × 0.5^x1.
    `name` is what messages call it. With `dimension`, it refuses states of any other size.
    """

    saved_as = "basis/terms"

    chosen: Sequence[Term]
    name: str = ""
    dimension: int | None = None

    def __post_init__(self) -> None:
        # The caller may go on to change its list.
        object.__setattr__(self, "chosen", tuple(self.chosen))

    def terms(self, dimension: int) -> list[Term]:
        if self.dimension not in (None, dimension):
            raise InputError(f"{self} is for states of {self.dimension} coordinates")
        return list(self.chosen)

    def stored(self) -> dict[str, Any]:
        return {**terms_data(self.chosen), "dimension": self.dimension, "name": self.name}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        dimension, name = stored.whole("dimension", 1), stored.get("name", str)
        terms = checked_terms(terms_from(stored, dimension), dimension, name)
        check_columns(name, len(terms))
        return cls(terms, name, dimension)

    def __repr__(self) -> str:
        return self.name or f"<{len(self.chosen)} chosen functions>"


@dataclass(frozen=True)
class Function(Basis):
    """A user's function from integer states (n, d) to values (n, K) or (n,)."""

    saved_as = "basis/function"

    function: Callable[[IntArray], ArrayLike]

    def evaluate(self, states: IntArray) -> ArrayLike:
        return self.function(states)

    def stored(self) -> dict[str, Any]:
        return {"function": Given(self.function, "function")}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        return cls(stored.function("function", "function"))

    def __repr__(self) -> str:
        return f"Function({getattr(self.function, '__name__', self.function)})"


@dataclass(frozen=True)
class _Pair(Basis):
    left: Basis
    right: Basis

    def _with_stored_parts(self, dimension: int) -> Basis:
        return type(self)(self.left.stored_form(dimension), self.right.stored_form(dimension))

    def stored(self) -> dict[str, Any]:
        return {"left": Given(self.left, "function"), "right": Given(self.right, "function")}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        return cls(basis_in(stored, "left"), basis_in(stored, "right"))


class Sum(_Pair):
    """The columns of `left`, then those of `right`."""

    saved_as = "basis/sum"

    def terms(self, dimension: int) -> list[Term] | None:
        left, right = self.left.terms(dimension), self.right.terms(dimension)
        return None if left is None or right is None else left + right

    def _in_python(self, states: IntArray) -> FloatArray:
        return np.hstack([self.left(states), self.right(states)])

    def __repr__(self) -> str:
        return f"({self.left} + {self.right})"


class Product(_Pair):
    """Column i·K + j is column i of `left` times column j of the K in `right`."""

    saved_as = "basis/product"

    def terms(self, dimension: int) -> list[Term] | None:
        left, right = self.left.terms(dimension), self.right.terms(dimension)
        if left is None or right is None:
            return None
        check_columns(self, len(left) * len(right))
        left, right = (checked_terms(each, dimension, self) for each in (left, right))
        return [multiply(one, other) for one in left for other in right]

    def _in_python(self, states: IntArray) -> FloatArray:
        left, right = self.left(states), self.right(states)
        columns = left.shape[1] * right.shape[1]
        check_columns(self, columns)
        return (left[:, :, None] * right[:, None, :]).reshape(len(states), columns)

    def __repr__(self) -> str:
        return f"{self.left} * {self.right}"


@dataclass(frozen=True)
class ChosenColumns(Basis):
    """Some columns of another basis."""

    saved_as = "basis/selection"

    whole: Basis
    columns: tuple[int, ...]

    def terms(self, dimension: int) -> list[Term] | None:
        form = self.whole.closed_form(dimension)
        return None if form is None else [form.terms[column] for column in self.columns]

    def _in_python(self, states: IntArray) -> FloatArray:
        return self.whole(states).take(self.columns, axis=1)

    def _with_stored_parts(self, dimension: int) -> Basis:
        return ChosenColumns(self.whole.stored_form(dimension), self.columns)

    def stored(self) -> dict[str, Any]:
        return {"whole": Given(self.whole, "function"), "columns": np.array(self.columns)}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        return cls(basis_in(stored, "whole"), tuple(stored.integers("columns", [None], 0).tolist()))

    def __repr__(self) -> str:
        return f"<{len(self.columns)} chosen functions>"
