"""Basis functions in closed form: products of functions of one coordinate each.

Every built-in basis has this form, and so do sums and products of them. It is data, so one
cached kernel evaluates them all.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from lpadp.mdp.storing import Stored
from lpadp.mdp.transitions import Transitions
from lpadp.runtime.arrays import FloatArray, IndexArray, IntArray
from lpadp.runtime.compiled import inlined, kernel, record
from lpadp.runtime.errors import InputError
from lpadp.runtime.threads import in_parallel

POWER, DECAY, HINGE, EQUALS, BUMP = range(5)
_MOST_POWER = 50_000
_MOST_LEVELS = 128
_TABLE_ENTRIES = 1 << 18


class Atom(NamedTuple):
    """A function of one coordinate x of the state. Kernels know five kinds.

    Make one with `Atom.power(coordinate, n)` for x^n, `Atom.decay(coordinate, ratio)` for ratio^x,
    `Atom.hinge(coordinate, knot)` for max(x − knot, 0), `Atom.equals(coordinate, level)` for
    [x = level], or `Atom.bump(coordinate, centre, width)` for exp(−((x − centre) / width)² / 2).
    A *term* is a tuple of atoms, and stands for their product. The empty tuple is the constant 1.
    """

    coordinate: int
    kind: int
    a: float
    b: float = 0.0

    @staticmethod
    def power(coordinate: int, n: int = 1) -> "Atom":
        return Atom(coordinate, POWER, n)

    @staticmethod
    def decay(coordinate: int, ratio: float) -> "Atom":
        return Atom(coordinate, DECAY, ratio)

    @staticmethod
    def hinge(coordinate: int, knot: float) -> "Atom":
        return Atom(coordinate, HINGE, knot)

    @staticmethod
    def equals(coordinate: int, level: int) -> "Atom":
        return Atom(coordinate, EQUALS, level)

    @staticmethod
    def bump(coordinate: int, centre: float, width: float) -> "Atom":
        return Atom(coordinate, BUMP, centre, width)


Term = tuple[Atom, ...]
"""A product of sorted atoms. The empty one is the constant 1."""


def checked_terms(terms: Iterable[Iterable[Atom]], dimension: int, owner: object) -> list[Term]:
    """The terms with their atoms sorted. Kernels trust their atoms, so all pass through here."""
    listed = [tuple(term) for term in terms]
    if not listed:
        raise InputError(f"the basis {owner} needs a term")
    for atom in {atom for term in listed for atom in term}:
        if not isinstance(atom, Atom):
            raise InputError(f"each term of {owner} must be a tuple of atoms: (Atom.power(0),)")
        if atom.coordinate not in range(dimension):
            raise InputError(
                f"{owner} uses coordinate {atom.coordinate}, but they are 0 to {dimension - 1}"
            )
        is_in_range = {
            POWER: atom.a % 1 == 0 and 0 <= atom.a <= _MOST_POWER,
            DECAY: atom.a >= 0,
            HINGE: True,
            EQUALS: True,
            BUMP: atom.b > 0,
        }
        if not (is_in_range.get(atom.kind) and math.isfinite(atom.a + atom.b)):
            raise InputError(f"in {owner}, a parameter is out of range: {atom}")
    return [tuple(sorted(term)) for term in listed]


def term_name(term: Term) -> str:
    """A formula, in which x0 is the first coordinate."""
    shapes = (
        "{x}^{a:g}",
        "{a:.4g}^{x}",
        "max({x}-{a:g},0)",
        "[{x}={a:g}]",
        "bump({x},{a:g},{b:g})",
    )
    names = [shapes[kind].format(x=f"x{c}", a=a, b=b).removesuffix("^1") for c, kind, a, b in term]
    return "*".join(names) or "1"


def terms_data(terms: Sequence[Term]) -> dict[str, Any]:
    atoms = np.array([atom for term in terms for atom in term], np.float64).reshape(-1, 4)
    return {
        "starts": np.cumsum([0, *map(len, terms)]),
        "coordinates": atoms[:, 0].astype(np.int64),
        "shapes": atoms[:, 1].astype(np.int64),
        "parameters": atoms[:, 2:].copy(),
    }


def terms_from(stored: Stored, dimension: int) -> list[Term]:
    coordinates = stored.integers("coordinates", [None], 0, dimension - 1)
    shapes = stored.integers("shapes", coordinates.shape, POWER, BUMP)
    a, b = stored.floats("parameters", [len(shapes), 2]).T
    atoms = list(map(Atom, *(each.tolist() for each in (coordinates, shapes, a, b))))
    starts = stored.starts("starts", len(atoms)).tolist()
    return [tuple(atoms[first:end]) for first, end in pairwise(starts)]


def multiply(left: Term, right: Term) -> Term:
    """The product of two terms. Powers and decays merge, so equal functions are equal terms."""
    atoms: list[Atom] = []
    for atom in sorted(left + right):
        if atoms and atoms[-1][:2] == atom[:2] and atom.kind in (POWER, DECAY):
            merged = atoms[-1].a + atom.a if atom.kind == POWER else atoms[-1].a * atom.a
            atoms[-1] = atom._replace(a=merged)
        else:
            atoms.append(atom)
    return tuple(atoms)


def factors_of(term: Term) -> list[Term]:
    """The term's atoms, grouped by coordinate."""
    return [tuple(atoms) for _, atoms in groupby(term, attrgetter("coordinate"))]


@kernel
def factor_value(atom_start: IndexArray, atoms: FloatArray, factor: int, level: int) -> float:
    x, product = float(level), 1.0
    for atom in range(atom_start[factor], atom_start[factor + 1]):
        kind, a = atoms[atom, 0], atoms[atom, 1]
        if kind == POWER:
            for _ in range(int(a)):
                product *= x
        elif kind == DECAY:
            product *= a**x
        elif kind == HINGE:
            product *= max(x - a, 0.0)
        elif kind == EQUALS:
            product *= x == a
        else:
            product *= math.exp(-0.5 * ((x - a) / atoms[atom, 2]) ** 2)
    return product


class Products(NamedTuple):
    """Terms as products of *factors*, each the product of a term's atoms on one coordinate."""

    coordinates: IndexArray
    """Each factor's coordinate, in rising order."""
    atom_start: IndexArray
    atoms: FloatArray
    """(kind, a, b) of the factors' atoms."""
    factor_start: IndexArray
    factors: IndexArray
    """The terms' factors."""

    @staticmethod
    def of(terms: Sequence[Term]) -> "Products":
        split = list(map(factors_of, terms))
        distinct = sorted({factor for term in split for factor in term})
        numbers = {factor: number for number, factor in enumerate(distinct)}
        return Products(
            np.array([factor[0].coordinate for factor in distinct], np.uint32),
            np.cumsum([0, *map(len, distinct)], dtype=np.uint32),
            np.array([atom[1:] for f in distinct for atom in f], np.float64).reshape(-1, 3),
            np.cumsum([0, *map(len, split)], dtype=np.uint32),
            np.array([numbers[factor] for term in split for factor in term], np.uint32),
        )

    def features(self, states: IntArray) -> FloatArray:
        """Every term at every state, (n, K)."""
        out = np.empty((len(states), len(self.factor_start) - 1))

        def work(rows: slice) -> None:
            _features(self, states[rows], np.empty(len(self.coordinates)), out[rows])

        in_parallel(work, len(states), grain=1 + 100_000 // out.shape[1])
        return out

    def means(self, chances: FloatArray) -> FloatArray:
        """Every term's mean, (n, K), when coordinate c is level l with chances[n, c, l].

        The coordinates are independent, so a product's mean is the product of its factors'.
        """
        table = self.factor_table(chances.shape[2])
        factors = np.einsum("nfl,lf->nf", chances[:, self.coordinates], table, order="C")
        out = np.empty((len(chances), len(self.factor_start) - 1))
        _multiply_rows(self, factors, out)
        return out

    def factor_table(self, levels: int) -> FloatArray:
        """Every factor at 0, 1, …, levels − 1, with shape (levels, factors)."""
        count = len(self.coordinates)
        alone = self._replace(
            coordinates=np.zeros(count, np.uint32),
            factor_start=np.arange(count + 1, dtype=np.uint32),
            factors=np.arange(count, dtype=np.uint32),
        )
        points = np.arange(levels, dtype=np.int64).reshape(-1, 1)
        return alone.features(points) if count else np.zeros((levels, 0))


@kernel
def _features(products: Products, states: IntArray, scratch: FloatArray, out: FloatArray) -> None:
    for row in range(len(states)):
        for factor in range(len(scratch)):
            coordinate = products.coordinates[factor]
            level = states[row, coordinate]
            # The next states of one state differ in few coordinates, and powers are slow.
            if row == 0 or level != states[row - 1, coordinate]:
                scratch[factor] = factor_value(products.atom_start, products.atoms, factor, level)
        _multiply(products, scratch, out[row])


@kernel
def _multiply_rows(products: Products, factors: FloatArray, out: FloatArray) -> None:
    for row in range(len(out)):
        _multiply(products, factors[row], out[row])


@inlined
def _multiply(products: Products, factors: FloatArray, out: FloatArray) -> None:
    for term in range(len(out)):
        product = 1.0
        for entry in range(products.factor_start[term], products.factor_start[term + 1]):
            product *= factors[products.factors[entry]]
        out[term] = product


@record()
class Incidence(NamedTuple):
    """Which factors and terms each coordinate has."""

    products: Products
    table: FloatArray
    """(levels, factors)."""
    factor_start: IndexArray
    term_start: IndexArray
    terms: IndexArray

    @staticmethod
    def of(products: Products, dimension: int) -> "Incidence":
        owners = products.coordinates[products.factors]
        orders = np.diff(products.factor_start)
        order, edges = np.argsort(owners, kind="stable"), np.arange(dimension + 1)
        levels = min(_MOST_LEVELS, _TABLE_ENTRIES // (1 + len(products.coordinates)))
        return Incidence(
            products,
            products.factor_table(levels),
            np.searchsorted(products.coordinates, edges).astype(np.uint32),
            np.searchsorted(owners[order], edges).astype(np.uint32),
            np.repeat(np.arange(len(orders), dtype=np.uint32), orders)[order],
        )

    def place(self, coordinate: int, level: int, factors: FloatArray) -> None:
        own = self.products
        for factor in range(self.factor_start[coordinate], self.factor_start[coordinate + 1]):
            if 0 <= level < len(self.table):
                factors[factor] = self.table[level, factor]
            else:
                factors[factor] = factor_value(own.atom_start, own.atoms, np.int64(factor), level)

    def term(self, term: Any, factors: FloatArray) -> float:
        own, product = self.products, 1.0
        for entry in range(own.factor_start[term], own.factor_start[np.uint32(term + 1)]):
            product *= factors[own.factors[entry]]
        return product


@kernel
def _differences(
    incidence: Incidence,
    states: IntArray,
    starts: IntArray,
    listed: Transitions,
    discount: float,
    factors: FloatArray,
    last_outcome: IntArray,
    here: FloatArray,
    change: FloatArray,
) -> None:
    for row in range(len(states)):
        state = states[row]
        for coordinate in range(len(state)):
            incidence.place(coordinate, state[coordinate], factors)
        for term in range(here.shape[1]):
            here[row, term] = incidence.term(np.uint32(term), factors)
            change[row, term] = (1 - discount) * here[row, term]
        for outcome in range(starts[row], starts[row + 1]):
            after, weight = listed.next_states[outcome], discount * listed.probabilities[outcome]
            for coordinate in range(len(state)):
                if after[coordinate] != state[coordinate]:
                    incidence.place(coordinate, after[coordinate], factors)
            for coordinate in range(len(state)):
                if after[coordinate] != state[coordinate]:
                    first, end = (
                        incidence.term_start[coordinate],
                        incidence.term_start[coordinate + 1],
                    )
                    for entry in range(first, end):
                        moved = incidence.terms[entry]
                        if last_outcome[moved] != outcome:
                            last_outcome[moved] = outcome
                            rise = incidence.term(moved, factors) - here[row, moved]
                            change[row, moved] -= weight * rise
            for coordinate in range(len(state)):
                if after[coordinate] != state[coordinate]:
                    incidence.place(coordinate, state[coordinate], factors)


def differences(
    incidence: Incidence, states: IntArray, listed: Transitions, discount: float
) -> tuple[FloatArray, FloatArray]:
    """φ(x), and φ(x) − discount × E φ(x′), where `listed` has one action for each state."""
    count = len(incidence.products.factor_start) - 1
    here, change = np.empty((2, len(states), count))
    scratch = np.empty(len(incidence.products.coordinates)), np.full(count, -1, np.int64)
    starts = listed.first_outcomes()
    _differences(incidence, states, starts, listed, float(discount), *scratch, here, change)
    return here, change
