"""Where generated basis functions come from."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lpadp.alp.rows import BellmanRows
from lpadp.alp.scan import ListedStates
from lpadp.basis import Basis
from lpadp.basis.base import ChosenColumns, Terms
from lpadp.basis.terms import DECAY, Atom, Term, multiply
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.model import Model
from lpadp.runtime.arrays import FloatArray

Key = Any
"""What a pool knows one of its functions by."""

_MOST_CANDIDATES = 1_500
_MOST_RATES = 400
_LARGEST_EXPONENT = 20.0
"""Of a rising exponential, anywhere in the sample."""
_FASTEST_RATE = 3.0
_LENGTH_RATIO, _MOST_LENGTHS = 3.2, 6


class Rate(NamedTuple):
    """The exponential rate along one coordinate of the chosen function at `position`."""

    position: int
    coordinate: int
    derivative: Key
    """The function's derivative by this rate."""
    unit: float
    """A change in the rate that alters the function by about its own size."""


class Pool(ABC):
    constant: Key

    def __init__(self, model: Model, criterion: Criterion) -> None:
        self._model, self.criterion = model, criterion

    def problem(self, keys: Sequence[Key], extra: int = 0) -> BellmanRows:
        """The LP on these functions."""
        return BellmanRows(self._model, self._basis(keys), self.criterion, extra)

    @abstractmethod
    def _basis(self, keys: Sequence[Key]) -> Basis: ...

    @abstractmethod
    def candidates(self, chosen: Sequence[Key]) -> list[Key]:
        """Distinct functions that might be added."""

    def rates(self, chosen: Sequence[Key]) -> list[Rate]:
        """The rates that can be tuned."""
        return []

    def moved(self, chosen: Sequence[Key], rates: Sequence[Rate], steps: FloatArray) -> list[Key]:
        """The functions after each rate has moved by its step, counted in its own unit."""
        return list(chosen)


class GivenPool(Pool):
    """The columns of a user's basis, after a constant."""

    constant = 0

    def __init__(self, pool: Basis, model: Model, criterion: Criterion) -> None:
        super().__init__(model, criterion)
        self._pool = Terms(((),)) + pool
        self._distinct = BellmanRows(model, self._pool, criterion).columns.tolist()

    def _basis(self, keys: Sequence[int]) -> Basis:
        return ChosenColumns(self._pool, tuple(keys))

    def candidates(self, chosen: Sequence[int]) -> list[int]:
        return sorted(set(self._distinct) - set(chosen))


def _exponential(coordinate: int, rate: float) -> Term:
    return (Atom.decay(coordinate, math.exp(rate)),) if rate else ()


class ExponentialPool(Pool):
    """Monomials times exp(rates · x), for any rates.

    The candidates are a few shapes of one coordinate, times each other and times each function
    chosen. Sharper shapes, such as hinges, price well at first but lead to worse bases.
    """

    constant: Term = ()

    def __init__(self, listed: ListedStates, model: Model, criterion: Criterion) -> None:
        super().__init__(model, criterion)
        low, high = listed.states.min(axis=0), listed.states.max(axis=0)
        self._rng, self._spans = listed.rng, (high - low).tolist()
        box, complete = model.box, listed.proves
        # A function may not grow exponentially toward states that the sample has not seen.
        may_fall = complete | (low >= 0) | (box is not None and low == box.lower)
        may_rise = complete | (box is not None and high == box.upper)
        steepest = _LARGEST_EXPONENT / np.maximum(np.maximum(-low, high), 1)
        falling = np.where(low >= 0, _LARGEST_EXPONENT / np.maximum(low, 1), steepest)
        self._least = -np.minimum(falling, _FASTEST_RATE) * may_fall
        self._most = np.minimum(steepest, _FASTEST_RATE) * may_rise
        self._shapes = [shape for c in range(len(low)) for shape in self._shapes_of(c)]

    def _shapes_of(self, coordinate: int) -> list[Term]:
        span = self._spans[coordinate]
        line: list[Term] = [(Atom.power(coordinate),)] if span > 0 else []
        if span < 2:
            return line
        rates = [-(_LENGTH_RATIO**k) / span for k in range(1, _MOST_LENGTHS + 1)]
        rates = [rate for rate in rates if rate > -1] + [_LENGTH_RATIO / span]
        allowed = self._least[coordinate], self._most[coordinate]
        return line + [_exponential(coordinate, r) for r in rates if allowed[0] <= r <= allowed[1]]

    def _basis(self, keys: Sequence[Term]) -> Basis:
        return Terms(tuple(keys))

    def _some(self, count: int, most: int) -> list[int]:
        return sorted(self._rng.choice(count, min(count, most), replace=False).tolist())

    def candidates(self, chosen: Sequence[Term]) -> list[Term]:
        shapes, parents = self._shapes, [*chosen, *self._shapes]
        pairs = self._some(len(parents) * len(shapes), _MOST_CANDIDATES)
        products = [multiply(parents[k // len(shapes)], shapes[k % len(shapes)]) for k in pairs]
        taken = set(chosen)
        return [t for t in dict.fromkeys(map(self._clipped, shapes + products)) if t not in taken]

    def _clipped(self, term: Term) -> Term:
        """With its rates inside their limits."""
        atoms: list[Atom] = []
        for atom in term:
            c = atom.coordinate
            if atom.kind == DECAY:
                rate = min(max(math.log(atom.a), self._least[c]), self._most[c])
                atoms += _exponential(c, round(rate, 12))
            else:
                atoms.append(atom)
        return tuple(atoms)

    def rates(self, chosen: Sequence[Term]) -> list[Rate]:
        rates = []
        for position, term in enumerate(chosen):
            present = {atom.coordinate: math.log(atom.a) for atom in term if atom.kind == DECAY}
            for c in sorted({atom.coordinate for atom in term}):
                if self._spans[c] > 1:
                    unit = max(1 / self._spans[c], abs(present.get(c, 0.0)) / 4)
                    rates.append(Rate(position, c, multiply(term, (Atom.power(c),)), unit))
        return [rates[k] for k in self._some(len(rates), _MOST_RATES)]

    def moved(self, chosen: Sequence[Term], rates: Sequence[Rate], steps: FloatArray) -> list[Term]:
        terms = list(chosen)
        for rate, step in zip(rates, steps.tolist(), strict=True):
            tilt = _exponential(rate.coordinate, step * rate.unit)
            terms[rate.position] = multiply(terms[rate.position], tilt)
        return list(map(self._clipped, terms))
