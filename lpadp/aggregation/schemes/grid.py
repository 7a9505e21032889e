"""Coarse grids: the aggregate states are original states, and the rest are interpolated."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp.aggregation.membership import (
    CompiledMembership,
    Mix,
    Splitter,
    c_strides,
    first_above,
    indicator,
)
from lpadp.aggregation.schemes.scheme import Aggregation, Scheme
from lpadp.mdp.box import Box
from lpadp.mdp.model import Model
from lpadp.mdp.storing import Stored
from lpadp.runtime.arrays import FloatArray, IntArray, as_integers, as_points, scratch
from lpadp.runtime.compiled import Record, record
from lpadp.runtime.errors import InputError, TooLargeError, suggestion

MAX_NODES = 5_000_000
_FEWER = "use fewer points on each axis, as Grid.geometric does, or Automatic()"
_INTERPOLATIONS = ("multilinear", "simplex")


@record(Splitter)
class _Interpolation(NamedTuple):
    """A state beyond the grid's edge is split like the nearest point on the edge."""

    knots: IntArray
    axis_start: IntArray
    strides: IntArray
    simplex: bool
    fractions: FloatArray
    steps: IntArray

    def split(self, state: IntArray, mix: Mix) -> int:
        corner = between = 0
        for axis in range(len(state)):
            first, end, level = self.axis_start[axis], self.axis_start[axis + 1], state[axis]
            knot = first_above(self.knots, first + 1, end, level) - 1
            corner += (knot - first) * self.strides[axis]
            below = self.knots[knot]
            if level > below and knot + 1 < end:
                self.fractions[between] = (level - below) / (self.knots[knot + 1] - below)
                self.steps[between] = self.strides[axis]
                between += 1
        if self.simplex:
            return self.walk_simplex(corner, between, mix)
        return self.fill_cell(corner, between, mix)

    def fill_cell(self, corner: int, between: int, mix: Mix) -> int:
        mix.nodes[0], mix.shares[0] = corner, 1.0
        for axis in range(between):
            half, fraction, step = 1 << axis, self.fractions[axis], self.steps[axis]
            for entry in range(half):
                mix.nodes[half + entry] = mix.nodes[entry] + step
                mix.shares[half + entry] = mix.shares[entry] * fraction
                mix.shares[entry] *= 1 - fraction
        return 1 << between

    def walk_simplex(self, corner: int, between: int, mix: Mix) -> int:
        """Kuhn's triangulation: step along the axes in order of falling fraction."""
        count, previous = 0, 1.0
        for _ in range(between):
            largest = 0
            for axis in range(between):
                largest = axis if self.fractions[axis] > self.fractions[largest] else largest
            fraction = self.fractions[largest]
            mix.nodes[count], mix.shares[count] = corner, previous - fraction
            count += fraction < previous
            corner, previous = corner + self.steps[largest], fraction
            self.fractions[largest] = 0.0
        mix.nodes[count], mix.shares[count] = corner, previous
        return count + 1


class Grid(Scheme, CompiledMembership):
    """A node at every combination of the coordinates in `axes`, numbered in C order.

    "multilinear" splits a state among the 2^d corners of its cell, and "simplex" among d + 1 of
    them. Where the model can leave the grid, values beyond its edge rise along a fitted trend.
    With `extend=False` they stay level, which rewards a policy for parking at the edge.
    """

    saved_as = "membership/grid"

    def __init__(
        self, axes: Iterable[ArrayLike], interpolation: str = "multilinear", *, extend: bool = True
    ) -> None:
        if interpolation not in _INTERPOLATIONS:
            advice = suggestion(str(interpolation), _INTERPOLATIONS)
            raise InputError(f"unknown interpolation {interpolation!r}; {advice}")
        # Integers, unless there are fractions, which suit only a model with real-valued states.
        given = axes if np.iterable(axes) else ()
        self.axes = [as_points(axis, "axes").reshape(np.shape(axis)) for axis in given]
        if not self.axes or any(axis.ndim != 1 or not axis.size for axis in self.axes):
            raise InputError("axes must hold a list of coordinates for each dimension")
        for number, axis in enumerate(self.axes):
            if (np.diff(axis) <= 0).any():
                raise InputError(f"axis {number} must increase, but is {axis.tolist()}")
        self.interpolation, self.extend = interpolation, extend
        self.shape = tuple(map(len, self.axes))
        self.size = math.prod(self.shape)
        if self.size > MAX_NODES:
            raise TooLargeError(
                f"{self.size:,} nodes are over the limit of {MAX_NODES:,}; {_FEWER}"
            )
        spanned = sum(count > 1 for count in self.shape)
        self.width = spanned + 1 if interpolation == "simplex" else 2**spanned

    @classmethod
    def uniform(
        cls, upper: ArrayLike, points: ArrayLike, lower: ArrayLike = 0, **options: Any
    ) -> "Grid":
        """`points` evenly spaced coordinates from `lower` to `upper`, rounded, on each axis."""
        ranges = _ranges(lower, upper, points)
        return cls([np.rint(np.linspace(*each)) for each in ranges], **options)

    @classmethod
    def geometric(
        cls, upper: ArrayLike, points: ArrayLike, lower: ArrayLike = 0, **options: Any
    ) -> "Grid":
        """Coordinates that are 1 apart at `lower`, and then spread out by a constant ratio."""
        axes = []
        for first, last, count in _ranges(lower, upper, points):
            axis = [1]
            for left in range(count - 1, 0, -1):
                ratio = ((last - first + 1) / axis[-1]) ** (1 / left)
                axis.append(max(round(axis[-1] * ratio), axis[-1] + 1))
            axes.append(np.array(axis) + first - 1)
        return cls(axes, **options)

    def nodes(self) -> IntArray:
        """(M, d)."""
        numbers = np.arange(self.size)
        pairs = zip(self.axes, c_strides(self.shape), strict=True)
        return np.column_stack([axis[numbers // stride % len(axis)] for axis, stride in pairs])

    def compiled(self) -> Record:
        return _Interpolation(
            np.concatenate(self.axes),
            np.cumsum([0, *self.shape]),
            c_strides(self.shape),
            self.interpolation == "simplex",
            scratch(len(self.axes)),
            scratch(len(self.axes), np.int64),
        )

    def aggregate(self, model: Model, rng: np.random.Generator) -> Aggregation:
        if len(self.axes) != model.dimension:
            raise InputError(
                f"the grid has {len(self.axes)} axes, "
                f"but a state of {model.name} has {model.dimension} coordinates"
            )
        nodes = model.as_states(self.nodes())
        return Aggregation(
            model,
            f"{self.interpolation} grid of {' × '.join(map(str, self.shape))}",
            nodes,
            indicator(np.arange(self.size), self.size),
            self,
            labels=nodes,
            extent=Box(nodes[0].copy(), nodes[-1].copy()) if self.extend else None,
        )

    def stored(self) -> dict[str, Any]:
        return {"axes": self.axes, "interpolation": self.interpolation, "extend": self.extend}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        axes = [each.array("axes", [None]) for each in stored.each("axes")]
        if len(axes) != stored.solved.dimension:
            raise InputError("the grid needs an axis for each coordinate")
        return cls(axes, stored.get("interpolation", str), extend=stored.get("extend", bool))

    def __repr__(self) -> str:
        return f"Grid({[axis.tolist() for axis in self.axes]}, {self.interpolation!r})"


def _ranges(lower: ArrayLike, upper: ArrayLike, points: ArrayLike) -> list[tuple[int, int, int]]:
    given = as_integers(lower, "lower"), as_integers(upper, "upper"), as_integers(points, "points")
    if max(a.ndim for a in given) > 1 or len({a.size for a in given} - {1}) > 1:
        raise InputError("lower, upper and points must be numbers, or lists of one length")
    firsts, lasts, counts = np.broadcast_arrays(*map(np.atleast_1d, given))
    if (lasts < firsts).any() or (counts < 1).any():
        raise InputError("each axis needs an upper end of at least its lower end, and a point")
    counts = np.minimum(counts, lasts - firsts + 1)
    if counts.max() > MAX_NODES:
        raise TooLargeError(
            f"{counts.max():,} points are over the limit of {MAX_NODES:,}; {_FEWER}"
        )
    return list(zip(firsts.tolist(), lasts.tolist(), counts.tolist(), strict=True))
