"""The box that holds a model's states."""

import math
from dataclasses import dataclass

import numpy as np

from lpadp.runtime.arrays import BoolArray, IntArray
from lpadp.runtime.memory import count_text, require_memory

UNBOUNDED = 2**62
"""The upper end of a coordinate that has none."""


@dataclass(frozen=True, eq=False)
class Box:
    """The integer points with lower ≤ state ≤ upper. Every one of them is a state."""

    lower: IntArray
    """(d,): each coordinate's least level."""
    upper: IntArray
    """(d,): each coordinate's largest level, or `UNBOUNDED`."""

    def __post_init__(self) -> None:
        vars(self).update(lower=np.asarray(self.lower), upper=np.asarray(self.upper))

    @property
    def is_finite(self) -> bool:
        """Whether every coordinate has an upper end."""
        return bool((self.upper < UNBOUNDED).all())

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of levels of each coordinate."""
        return tuple((self.upper - self.lower + 1).tolist())

    @property
    def size(self) -> float:
        """The number of states, infinite for an unbounded box."""
        return math.prod(self.shape) if self.is_finite else math.inf

    def holds(self, states: IntArray) -> BoolArray:
        """Whether each state of a batch (n, d) is inside."""
        inside: BoolArray = np.all((states >= self.lower) & (states <= self.upper), axis=1)
        return inside

    def states(self) -> IntArray:
        """Every state of a finite box, in C order."""
        what = f"listing {count_text(self.size)} states"
        require_memory(24 * len(self.lower) * self.size, what, "use a smaller box")
        points = np.indices(self.shape, dtype=np.int64).reshape(len(self.lower), -1)
        return np.ascontiguousarray(points.T + self.lower)
