"""What the iterative methods ask of a finite problem, whose states are 0, 1, 2, …"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lpadp.runtime.arrays import FloatArray, IndexArray, IntArray
from lpadp.runtime.compiled import Record

Choices = NDArray[np.int32]
"""(n, parts): each state's options, counted from the first of each part."""

MAX_ENTRIES = 2**31 - 1


class Sweep(NamedTuple):
    """The ranges of the residual Tv − v and of v, and how many choices changed."""

    low: float
    high: float
    least: float
    most: float
    changed: int

    @staticmethod
    def merged(pieces: Sequence[tuple[float, float, float, float, int]]) -> "Sweep":
        if len(pieces) == 1:
            return Sweep(*pieces[0])
        low, high, least, most, changed = zip(*pieces, strict=True)
        return Sweep(min(low), max(high), min(least), max(most), sum(changed))


class Successors(Protocol):
    """A record that lists the rows of one policy's Markov chain."""

    @abstractmethod
    def successors(self, state: int, columns: IndexArray, chances: FloatArray) -> int:
        """Write the row as far as there is room, and return its length."""

    def diagonal(self, state: int, discount: float, moving: float) -> float:
        """The entry of I − discount·P, given the discounted chance of going elsewhere."""
        return 1 - discount + moving


class Problem(ABC):
    count: int
    parts: int = 1
    row_length: float
    """About how many successors a state has under one policy."""

    @abstractmethod
    def backup(
        self,
        values: FloatArray,
        own: FloatArray,
        discount: float,
        residual: FloatArray,
        choices: Choices,
    ) -> Sweep:
        """Write T(values) − own and the greedy choices."""

    @abstractmethod
    def chain(self, choices: Choices) -> Record:
        """A `Successors` record with scratch of its own."""

    @abstractmethod
    def actions(self, choices: Choices) -> IntArray:
        """The model's actions (n, k) that the choices stand for."""

    def no_choices(self) -> Choices:
        return np.zeros((self.count, self.parts), np.int32)
