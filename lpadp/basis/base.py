"""What a basis is, sums and products of bases, and a user's own function as a basis."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp.basis.term_sums import Layout
from lpadp.basis.terms import Incidence, Products, Term, multiply, term_name, terms_data, terms_from
from lpadp.mdp.storing import Given, Stored
from lpadp.runtime.arrays import FloatArray, IntArray, as_floats, as_points
from lpadp.runtime.errors import InputError, TooLargeError
from lpadp.runtime.memory import require_memory
from lpadp.runtime.time_limits import check_deadlines

MAX_COLUMNS = 50_000
_ENTRIES_AT_ONCE = 1 << 18


def check_size(basis: object, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise TooLargeError(
            f"{basis} has {columns:,} columns; the limit is {MAX_COLUMNS:,}; "
            "use a lower degree, or fewer coordinates"
        )


class ClosedForm:
    """A basis's terms on d coordinates, with what kernels need of them."""

    def __init__(self, terms: list[Term], dimension: int) -> None:
        self.terms, self.dimension = terms, dimension
        self.products = Products.of(terms)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.products, self.dimension)

    @cached_property
    def incidence(self) -> Incidence:
        return Incidence.of(self.products, self.dimension)


class Basis(ABC):
    """K functions of the state. Calling it on states (n, d) gives their values, (n, K)."""

    @abstractmethod
    def terms(self, dimension: int) -> list[Term] | None:
        """The functions in closed form, or None if they need Python."""

    def evaluate(self, states: IntArray) -> FloatArray:
        """The values at states (n, d), for a basis with no closed form."""
        raise NotImplementedError

    @cached_property
    def _forms(self) -> dict[int, ClosedForm | None]:
        return {}

    def closed_form(self, dimension: int) -> ClosedForm | None:
        if dimension not in self._forms:
            terms = self.terms(dimension)
            self._forms[dimension] = None if terms is None else ClosedForm(terms, dimension)
        return self._forms[dimension]

    def __call__(self, states: ArrayLike) -> FloatArray:
        batch = as_points(states, "states", None if np.ndim(states) > 1 else 1)
        form = self.closed_form(batch.shape[1])
        if form is None:
            return self.evaluate(batch)
        what = f"{len(form.terms):,} columns at {len(batch):,} states"
        require_memory(8 * len(form.terms) * len(batch), what, "use fewer of either")
        return form.products.features(batch)

    def names(self, dimension: int) -> list[str] | None:
        """A formula for each column, or None for a basis with no closed form."""
        form = self.closed_form(dimension)
        return None if form is None else list(map(term_name, form.terms))

    def weighted_sum(self, states: IntArray, weights: FloatArray) -> FloatArray:
        """weights @ basis(states), without holding the matrix."""
        step = 1 + _ENTRIES_AT_ONCE // self(states[:1]).shape[1]
        pieces = (slice(first, first + step) for first in range(0, len(states), step))
        return np.asarray(sum(weights[piece] @ self(states[piece]) for piece in pieces))

    @cached_property
    def _stored_forms(self) -> dict[int, "Basis"]:
        return {}

    def stored_form(self, dimension: int) -> "Basis":
        """What a file holds for it: its terms on so many coordinates, if it has any."""
        if dimension not in self._stored_forms:
            form = self.closed_form(dimension)
            named = self if form is None else NamedTerms(form.terms, dimension, str(self))
            self._stored_forms[dimension] = named
        return self._stored_forms[dimension]

    def __add__(self, other: "BasisLike") -> "Basis":
        return Sum(self, as_basis(other))

    def __mul__(self, other: "BasisLike") -> "Basis":
        return Product(self, as_basis(other))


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


class NamedTerms(Basis):
    """The terms that another basis has on `dimension` coordinates, under its name."""

    saved_as = "basis/terms"

    def __init__(self, terms: list[Term], dimension: int, name: str) -> None:
        self._terms, self._dimension, self._name = terms, dimension, name

    def terms(self, dimension: int) -> list[Term]:
        if dimension != self._dimension:
            raise InputError(f"{self} was saved for states of {self._dimension} coordinates")
        return list(self._terms)

    def stored_form(self, dimension: int) -> Basis:
        return self

    def stored(self) -> dict[str, Any]:
        return {**terms_data(self._terms), "dimension": self._dimension, "name": self._name}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        dimension, name = stored.whole("dimension", 1), stored.get("name", str)
        if not (terms := terms_from(stored, dimension)):
            raise InputError("a basis needs a term")
        check_size(name, len(terms))
        return cls(terms, dimension, name)

    def __repr__(self) -> str:
        return self._name


@dataclass(frozen=True)
class Function(Basis):
    """A user's function from integer states (n, d) to values (n, K) or (n,)."""

    saved_as = "basis/function"

    function: Callable[[IntArray], ArrayLike]

    def terms(self, dimension: int) -> None:
        return None

    def evaluate(self, states: IntArray) -> FloatArray:
        check_deadlines()
        values = as_floats(self.function(states.copy()), f"the values of {self}")
        if values.ndim not in (1, 2) or len(values) != len(states):
            raise InputError(f"{self} must return shape ({len(states)}, K), not {values.shape}")
        return values[:, None] if values.ndim == 1 else values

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

    def stored_form(self, dimension: int) -> Basis:
        if self.closed_form(dimension) is not None:
            return super().stored_form(dimension)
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

    def evaluate(self, states: IntArray) -> FloatArray:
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
        check_size(self, len(left) * len(right))
        return [multiply(one, other) for one in left for other in right]

    def evaluate(self, states: IntArray) -> FloatArray:
        left, right = self.left(states), self.right(states)
        columns = left.shape[1] * right.shape[1]
        check_size(self, columns)
        return (left[:, :, None] * right[:, None, :]).reshape(len(states), columns)

    def __repr__(self) -> str:
        return f"{self.left} * {self.right}"


@dataclass(frozen=True)
class Terms(Basis):
    """Exactly these terms."""

    chosen: tuple[Term, ...]

    def terms(self, dimension: int) -> list[Term]:
        return list(self.chosen)

    def __repr__(self) -> str:
        return f"<{len(self.chosen)} chosen functions>"


@dataclass(frozen=True)
class Selection(Basis):
    """Some columns of another basis."""

    saved_as = "basis/selection"

    whole: Basis
    columns: tuple[int, ...]

    def terms(self, dimension: int) -> list[Term] | None:
        form = self.whole.closed_form(dimension)
        return None if form is None else [form.terms[column] for column in self.columns]

    def evaluate(self, states: IntArray) -> FloatArray:
        return self.whole(states).take(self.columns, axis=1)

    def stored_form(self, dimension: int) -> Basis:
        if self.closed_form(dimension) is not None:
            return super().stored_form(dimension)
        return Selection(self.whole.stored_form(dimension), self.columns)

    def stored(self) -> dict[str, Any]:
        return {"whole": Given(self.whole, "function"), "columns": np.array(self.columns)}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        return cls(basis_in(stored, "whole"), tuple(stored.integers("columns", [None], 0).tolist()))

    def __repr__(self) -> str:
        return f"<{len(self.columns)} chosen functions>"
