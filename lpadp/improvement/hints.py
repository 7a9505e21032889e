"""The bases that the search fits, and what else a family may tell it. All of it is optional."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np

from lpadp.basis import Atom, Basis, Polynomial, Terms
from lpadp.basis.terms import Term
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy
from lpadp.runtime.arrays import FloatArray, IntArray

MOST_COLUMNS = 1_300
"""A fit's time grows with the square of this."""
_FIRST_COLUMNS = 600


@dataclass(frozen=True)
class Tunable:
    """A heuristic with real parameters, where to start them, and a first step for each."""

    name: str
    """What the solution calls it."""
    policy: Callable[[FloatArray], AnyPolicy]
    """Makes the policy from its parameters. It may raise an `InputError` to refuse them."""
    start: FloatArray
    steps: FloatArray


@dataclass(frozen=True)
class Hints:
    """What a model's `suggest_improvement` tells the search for a policy."""

    bases: Sequence[Basis] = ()
    """Ever richer bases. The first should be quick to simulate with."""
    restricted: Model | None = None
    """The same model, less the options that can stall it. An event model keeps their numbers."""
    tunable: Tunable | None = None
    """The heuristic that `direct_search` tunes by default."""


def hints_for(model: Model) -> Hints:
    return model.suggest_improvement() or Hints()


def interactions(shapes: Sequence[Sequence[Atom]], order: int) -> list[Term]:
    """Products of one shape from each of `order` coordinates, or none if they are too many."""
    shapes = [own for own in shapes if own]
    if math.comb(len(shapes), order) > MOST_COLUMNS:
        return []
    groups = list(combinations(shapes, order))
    if sum(math.prod(map(len, group)) for group in groups) > MOST_COLUMNS:
        return []
    return [term for group in groups for term in product(*group)]


def ladder(rungs: Iterable[tuple[str, list[Term]]]) -> list[Basis]:
    """Ever richer bases, from each one's name and added terms. Those too large are left out."""
    bases, below = list[Basis](), tuple[Term, ...]()
    for name, added in rungs:
        terms = tuple(dict.fromkeys([*below, *added]))
        if not bases or len(below) < len(terms) <= MOST_COLUMNS:
            bases.append(Terms(terms, f"<{name}, {len(terms)} columns>"))
            below = terms
    return bases


def quadratic(dimension: int) -> list[Term]:
    """The terms of a quadratic, without its products where they would be too many."""
    if math.comb(dimension + 2, 2) <= _FIRST_COLUMNS:
        return Polynomial(2).terms(dimension)
    return [(), *((Atom.power(c, n),) for n in (1, 2) for c in range(dimension))]


def _bends(visits: IntArray, count: int) -> list[list[Atom]]:
    """For each coordinate x: x, and up to `count` hinges spread over the levels visited."""
    shapes = []
    for coordinate, column in enumerate(visits.T):
        levels, repeats = np.unique(column, return_counts=True)
        # Roots move knots toward the rare levels, where plain quantiles would put none.
        shares = np.cumsum(np.sqrt(repeats[1:-1]))
        marks = (np.arange(count) + 0.5) / count * shares[-1:].sum()
        inner = levels[1:-1]
        knots = inner if len(inner) <= count else np.unique(inner[np.searchsorted(shares, marks)])
        hinges = [Atom.hinge(coordinate, knot) for knot in knots.tolist()]
        shapes.append([Atom.power(coordinate), *hinges])
    return shapes


def _polynomial(degree: int, dimension: int) -> list[Term]:
    """All monomials, or none if they are too many."""
    fits = math.comb(dimension + degree, degree) <= MOST_COLUMNS
    return Polynomial(degree).terms(dimension) if fits else []


def bases_from(visits: IntArray) -> list[Basis]:
    """Ever richer bases: polynomials, and products of piecewise-linear functions."""
    dimension = visits.shape[1]

    def hinges(order: int, count: int) -> list[Term]:
        return interactions(_bends(visits, count), order)

    return ladder(
        [
            ("quadratic with hinges", quadratic(dimension) + hinges(1, min(4, 200 // dimension))),
            ("cubic", _polynomial(3, dimension)),
            ("pairs of hinges", hinges(2, 1)),
            ("quartic", _polynomial(4, dimension)),
            ("finer pairs of hinges", hinges(2, 3) + hinges(1, 64 // dimension)),
            ("triples of hinges", hinges(3, 1)),
            ("finest pairs of hinges", hinges(2, 9)),
        ]
    )
