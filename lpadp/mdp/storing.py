"""How values, policies and models turn themselves into plain data and arrays, and back.

A class that can be saved has a name of its own in `saved_as`, such as "policy/greedy", and two
methods. `stored()` gives a dictionary of numbers, text, arrays, models, other such pieces, and
lists and dictionaries of those. The class method `restored(stored)` builds it again, and checks
everything, since kernels check nothing. Names and keys are part of the file format.
"""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar

import numpy as np
import scipy
from numpy.typing import ArrayLike, NDArray

from lpadp.mdp.box import UNBOUNDED, Box
from lpadp.mdp.model import Model
from lpadp.mdp.state_index import StateIndex, state_numbers
from lpadp.runtime.arrays import FloatArray, IntArray, kernel_ready
from lpadp.runtime.errors import InputError, whole_number

Role = Literal["value", "policy", "function", "store", "cost"]
Shape = Sequence[int | None] | None
Kind = TypeVar("Kind")


def kind_of(piece: object) -> str | None:
    """Its class's own name in files. A subclass may behave differently, so it inherits none."""
    return vars(type(piece)).get("saved_as")


def saved_method(function: object) -> tuple[object, str] | None:
    """For a method that its class lists in `saved_methods`: the object, and the name in files."""
    if inspect.ismethod(function) and kind_of(owner := function.__self__):
        for name, attribute in getattr(owner, "saved_methods", {}).items():
            if attribute == function.__name__:
                return owner, name
    return None


@dataclass(frozen=True, eq=False)
class Given:
    """Marks a piece that may be a user's own, with the role that says how it is called."""

    thing: Any
    role: Role

    def piece(self, dimension: int) -> Any:
        """It, or what stands for it in a file, as a basis's terms do."""
        form = getattr(self.thing, "stored_form", None)
        return self.thing if form is None else form(dimension)


def box_data(box: Box | None) -> dict[str, IntArray] | None:
    return None if box is None else {"lower": box.lower, "upper": box.upper}


def matrix_data(matrix: "scipy.sparse.csr_array") -> dict[str, Any]:
    return {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr}


class Stored:
    """What `stored()` gave. Each method checks an entry, and names its key in an InputError."""

    def __init__(self, fields: object, solved: Model | None, is_new: bool = False) -> None:
        if not isinstance(fields, Mapping):
            raise InputError(f"a table of keys is needed, not a {type(fields).__name__}")
        self.fields, self._solved = fields, solved
        self.is_new = is_new
        """Whether `solved` is another model than the piece was made for."""

    @property
    def solved(self) -> Model:
        """The model of the solution that the piece belongs to."""
        assert self._solved is not None
        return self._solved

    @property
    def model(self) -> Model:
        """The piece's own model, which may have a stand-in criterion."""
        return self.get("model", Model)

    def has(self, key: str) -> bool:
        """Whether the key is there, and is not None."""
        return self.fields.get(key) is not None

    def get(self, key: str, kind: type[Kind]) -> Kind:
        """The entry, which must be of this class."""
        if not isinstance(found := self.fields.get(key), kind):
            raise InputError(f"{key} must be a {kind.__name__}, not a {type(found).__name__}")
        return found

    def section(self, key: str) -> "Stored":
        """A dictionary, with the same checked access."""
        return Stored(self.get(key, dict), self._solved)

    def each(self, key: str) -> list["Stored"]:
        """The entries of a list, each under this same key."""
        return [Stored({key: entry}, self._solved) for entry in self.get(key, list)]

    def texts(self, key: str) -> list[str]:
        """A list of texts."""
        if not all(isinstance(text, str) for text in self.get(key, list)):
            raise InputError(f"{key} must be a list of texts")
        return self.get(key, list)

    def number(self, key: str, least: float = -math.inf, most: float = math.inf) -> float:
        """A number within these limits. With none, it may also be NaN."""
        found = self.fields.get(key)
        is_free = (least, most) == (-math.inf, math.inf)
        if not isinstance(found, int | float) or not (is_free or least <= found <= most):
            raise InputError(f"{key} must be a number from {least} to {most}, not {found!r}")
        return float(found)

    def whole(self, key: str, least: int = 0, most: int = UNBOUNDED) -> int:
        """A whole number within these limits."""
        self.number(key, least, most)
        return whole_number(key, self.fields[key], least)

    def array(self, key: str, shape: Shape = None, kinds: str = "biuf") -> NDArray[Any]:
        """An array of one of NumPy's `kinds` of type. None in `shape` stands for any length."""
        found = self.get(key, np.ndarray)
        fits = shape is None or (
            found.ndim == len(shape)
            and all(wanted in (None, size) for wanted, size in zip(shape, found.shape, strict=True))
        )
        if not fits or found.dtype.kind not in kinds:
            wanted = "" if shape is None else f", where the shape must be {tuple(shape)}"
            raise InputError(f"{key} cannot be {found.dtype} of shape {found.shape}{wanted}")
        return found

    def floats(self, key: str, shape: Shape, finite: bool = True) -> FloatArray:
        """An `array` of real numbers, ready for kernels."""
        found = kernel_ready(self.array(key, shape, "f"), np.float64)
        if finite and not np.isfinite(found).all():
            raise InputError(f"{key} must be finite")
        return found

    def integers(
        self, key: str, shape: Shape, least: int = -UNBOUNDED, most: int = UNBOUNDED
    ) -> IntArray:
        """An `array` of integers within these limits, ready for kernels."""
        found = self.array(key, shape, "biu")
        if found.size and not least <= int(found.min()) <= int(found.max()) <= most:
            raise InputError(f"{key} must lie between {least} and {most}")
        return kernel_ready(found, np.int64)

    def starts(self, key: str, total: int, count: int | None = None, least: int = 0) -> IntArray:
        """Where `count` runs of at least `least` entries begin, and then their `total`."""
        found = self.integers(key, [None if count is None else count + 1], 0, total)
        if not len(found) or found[0] or found[-1] != total or (np.diff(found) < least).any():
            raise InputError(f"{key} must rise from 0 to {total}")
        return found

    def matrix(self, key: str, shape: tuple[int, int], least: int = 1) -> "scipy.sparse.csr_array":
        """A sparse matrix, with at least `least` entries in each row."""
        part = self.section(key)
        data = part.array("data", [None], "f")
        index = np.int32 if max(len(data), *shape) < 2**31 else np.int64
        columns = part.integers("indices", data.shape, 0, shape[1] - 1).astype(index)
        starts = part.starts("indptr", len(data), shape[0], least).astype(index)
        return scipy.sparse.csr_array((data, columns, starts), shape)

    def box(self, key: str, dimension: int | None = None) -> Box | None:
        """A box, by default of the solved model's dimension, or None if the key is absent."""
        if not self.has(key):
            return None
        part, shape = self.section(key), [dimension or self.solved.dimension]
        box = Box(part.integers("lower", shape), part.integers("upper", shape))
        if (box.lower > box.upper).any():
            raise InputError(f"{key} has a lower end above its upper end")
        return box

    def function(self, key: str, role: Role) -> Any:
        """A piece that was marked as `Given`."""
        found = self.fields.get(key)
        kind = kind_of(found)
        fits = role == "function" or kind in (None, "function/table") or str(kind).startswith(role)
        if not (callable(found) and fits):
            raise InputError(f"{key} must be a {role}, not a {type(found).__name__}")
        return found

    def generator(self, key: str) -> np.random.Generator:
        """A random generator, from what was its `rng.bit_generator.state`."""
        rng = np.random.default_rng(0)
        rng.bit_generator.state = self.get(key, dict)
        return rng


class FunctionTable:
    """A function of some `states`, by default those of the model's finite box in C order.

    `table` is by time, or for all times, and then by state.
    """

    saved_as = "function/table"

    def __init__(
        self, model: Model, table: NDArray[Any], name: str, states: IntArray | None = None
    ) -> None:
        self.model, self.table, self.__name__, self._states = model, table, name, states
        self._index = None if states is None else StateIndex.of(states)

    def __call__(self, states: ArrayLike, t: int = 0) -> NDArray[Any]:
        box, last, batch = self.model.box, len(self.table) - 1, self.model.as_states(states)
        if whole_number("t", t, 0) > last > 0:
            raise InputError(f"{self.__name__} is known at t = 0 to {last}, not at {t}")
        if self._index is None:
            assert box is not None
            places: Any = np.ravel_multi_index((batch - box.lower).T, box.shape)
        elif ((places := state_numbers(self._index, batch)) < 0).any():
            raise InputError(
                f"the start does not lead to {self.model.state_name(batch[places.argmin()])}, so "
                f"{self.__name__} was not saved there; give it to load_solution in functions="
            )
        return np.asarray(self.table[min(t, last), places])

    def stored(self) -> dict[str, Any]:
        return {"table": self.table, "name": self.__name__, "states": self._states}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        model, table = stored.solved, stored.array("table", kinds="biufU")
        states = (
            stored.integers("states", [None, model.dimension]) if stored.has("states") else None
        )
        count = model.box and model.box.size if states is None else len(states)
        if table.shape[1:2] != (count,) or not len(table):
            raise InputError("table must have an entry for each state")
        return cls(model, table, stored.get("name", str), states)

    def __repr__(self) -> str:
        return f"<table of {self.__name__}>"


def rebuilt(pieces: Any, old: Model, new: Model) -> Any:
    """Copies of the pieces that refer to the model `new` in place of `old`."""
    made: dict[int, tuple[Any, Any]] = {}

    def again(piece: Any) -> Any:
        if id(piece) not in made:
            made[id(piece)] = piece, convert(piece)  # Holding the piece keeps its id unique.
        return made[id(piece)][1]

    def convert(piece: Any) -> Any:
        if isinstance(piece, Given):
            return again(piece.piece(old.dimension))
        if isinstance(piece, Model):
            is_stand_in = piece.criterion != old.criterion
            return new.with_criterion(**piece.criterion.keywords()) if is_stand_in else new
        if kind_of(piece):
            return piece.restored(Stored(again(piece.stored()), new, is_new=True))
        if (method := saved_method(piece)) is not None:
            return getattr(again(method[0]), piece.__name__)
        if isinstance(piece, list | tuple):
            return list(map(again, piece))
        if isinstance(piece, dict):
            return {key: again(each) for key, each in piece.items()}
        return piece.item() if isinstance(piece, np.generic) else piece

    return again(pieces)
