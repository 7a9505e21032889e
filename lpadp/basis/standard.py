"""The built-in bases. `coordinates`, counted from 0, limits one to a part of the state."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import combinations_with_replacement

import numpy as np
from numpy.typing import ArrayLike

from lpadp.basis.base import Basis, check_columns
from lpadp.basis.terms import BUMP, EQUALS, HINGE, POWER, Atom, Term
from lpadp.runtime.arrays import FloatArray, as_floats, as_integers
from lpadp.runtime.errors import InputError, positive_number, whole_number


class _OnCoordinates(Basis):
    def __init__(self, shown: str, coordinates: Sequence[int] | None) -> None:
        self._coordinates = None
        if coordinates is not None:
            self._coordinates = as_integers(coordinates, "coordinates").ravel().tolist()
            shown += f", coordinates={self._coordinates}"
        self._shown = shown

    def used(self, dimension: int) -> list[int]:
        used = list(range(dimension)) if self._coordinates is None else self._coordinates
        if len(set(used) & set(range(dimension))) < len(used):
            raise InputError(f"{self} needs distinct coordinates from 0 to {dimension - 1}")
        return used

    def around(
        self, points: FloatArray, kind: int, widths: ArrayLike, dimension: int
    ) -> list[Term]:
        """For each point, the product of an atom on each used coordinate."""
        used = self.used(dimension)
        if points.shape[1] != len(used) or np.size(widths) not in (1, len(used)):
            raise InputError(f"{self} does not fit {len(used)} coordinates")
        spreads = np.broadcast_to(widths, len(used)).tolist()
        return [
            tuple(sorted(Atom(c, kind, a, b) for c, a, b in zip(used, point, spreads, strict=True)))
            for point in points.tolist()
        ]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._shown})"


def _points(values: ArrayLike, name: str) -> FloatArray:
    points = as_floats(values, name)
    if points.ndim not in (1, 2) or not points.size:
        raise InputError(f"{name} must have shape (K, d), not {points.shape}")
    check_columns(f"a basis on these {name}", len(points))
    return points.reshape(len(points), -1)


class Polynomial(_OnCoordinates):
    """All monomials of total degree at most `degree`, by rising degree, the constant first."""

    def __init__(self, degree: int, coordinates: Sequence[int] | None = None) -> None:
        self.degree = whole_number("degree", degree, 0)
        super().__init__(str(self.degree), coordinates)

    def terms(self, dimension: int) -> list[Term]:
        used = sorted(self.used(dimension))
        check_columns(self, math.comb(len(used) + self.degree, self.degree))
        return [
            tuple(Atom.power(c, power) for c, power in Counter(monomial).items())
            for degree in range(self.degree + 1)
            for monomial in combinations_with_replacement(used, degree)
        ]


class Decay(_OnCoordinates):
    """The constant, and ratio^x for each ratio and each coordinate x."""

    def __init__(self, ratios: ArrayLike, coordinates: Sequence[int] | None = None) -> None:
        self.ratios = [
            positive_number("a decay ratio", r, below=1) for r in np.ravel(ratios).tolist()
        ]
        super().__init__(str(self.ratios), coordinates)

    def terms(self, dimension: int) -> list[Term]:
        return [(), *((Atom.decay(c, r),) for r in self.ratios for c in self.used(dimension))]


class PiecewiseLinear(_OnCoordinates):
    """The constant, and for each coordinate x: x and max(x − knot, 0) for each knot."""

    def __init__(self, knots: ArrayLike, coordinates: Sequence[int] | None = None) -> None:
        self.knots = as_floats(knots, "knots")
        if self.knots.ndim > 1:
            raise InputError("knots must be one list; add bases with coordinates= to vary them")
        super().__init__(np.array2string(self.knots, threshold=8, separator=", "), coordinates)

    def terms(self, dimension: int) -> list[Term]:
        used = self.used(dimension)
        check_columns(self, 1 + len(used) * (1 + self.knots.size))
        shapes = [(POWER, 1), *((HINGE, knot) for knot in self.knots.ravel().tolist())]
        return [(), *((Atom(c, kind, a),) for c in used for kind, a in shapes)]


class Indicator(_OnCoordinates):
    """For each of `states` (K, d), 1 there and 0 elsewhere. A number K means range(K)."""

    def __init__(self, states: ArrayLike, coordinates: Sequence[int] | None = None) -> None:
        if np.ndim(states) == 0:
            count = whole_number("the number of states", states)
            check_columns("Indicator", count)
            states = np.arange(count)
        self.states = _points(as_integers(states, "states"), "states")
        super().__init__(f"<states of shape {self.states.shape}>", coordinates)

    def terms(self, dimension: int) -> list[Term]:
        return self.around(self.states, EQUALS, 0.0, dimension)


class Radial(_OnCoordinates):
    """The constant, and exp(−|(x − centre) / width|² / 2) for each of `centres` (K, d).

    `width` is one number, or one for each coordinate.
    """

    def __init__(
        self, centres: ArrayLike, width: ArrayLike, coordinates: Sequence[int] | None = None
    ) -> None:
        self.centres = _points(centres, "centres")
        self.widths = [positive_number("width", each) for each in np.ravel(width).tolist()]
        super().__init__(f"<centres of shape {self.centres.shape}>, {self.widths}", coordinates)

    def terms(self, dimension: int) -> list[Term]:
        return [(), *self.around(self.centres, BUMP, self.widths, dimension)]
