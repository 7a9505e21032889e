"""Basis functions in closed form: products of functions of one coordinate each.

Every built-in basis has this form, and so do sums and products of them. It is data, so one
cached kernel evaluates them all.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from lpadp.mdp.arrays import FloatArray, IndexArray, IntArray
from lpadp.mdp.compiled import inlined, kernel
from lpadp.mdp.errors import InputError
from lpadp.mdp.parallel import in_parallel
from lpadp.mdp.storing import Stored

POWER, DECAY, HINGE, EQUALS, BUMP = range(5)


class Atom(NamedTuple):
    """x^a, a^x, max(x − a, 0), [x = a] or exp(−(x − a)² / 2b²), of one coordinate x."""

    coordinate: int
    kind: int
    a: float
    b: float = 0.0


Term = tuple[Atom, ...]
"""A product of sorted atoms. The empty one is the constant 1."""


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
    too_high = (shapes == POWER) & ((a < 0) | (a > 50_000) | (a != np.rint(a)))
    if (too_high | (shapes == BUMP) & (b <= 0)).any():
        raise InputError("a power or a width is out of range")
    atoms = list(map(Atom, *(each.tolist() for each in (coordinates, shapes, a, b))))
    starts = stored.starts("starts", len(atoms)).tolist()
    return [tuple(sorted(atoms[first:end])) for first, end in pairwise(starts)]


def multiply(left: Term, right: Term) -> Term:
    """The product, with powers and decays merged so that equal functions are equal terms."""
    atoms: list[Atom] = []
    for atom in sorted(left + right):
        if atoms and atoms[-1][:2] == atom[:2] and atom.kind in (POWER, DECAY):
            merged = atoms[-1].a + atom.a if atom.kind == POWER else atoms[-1].a * atom.a
            atoms[-1] = atom._replace(a=merged)
        else:
            atoms.append(atom)
    return tuple(atoms)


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
        split = [
            [
                tuple(atom for atom in term if atom.coordinate == coordinate)
                for coordinate in sorted({atom.coordinate for atom in term})
            ]
            for term in terms
        ]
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
