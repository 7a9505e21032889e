"""Expected changes of terms in one step. Only the terms of coordinates that move are computed."""

from typing import Any, NamedTuple

import numpy as np

from lpadp.basis.terms import Products, factor_value
from lpadp.mdp.arrays import FloatArray, IndexArray, IntArray
from lpadp.mdp.compiled import kernel, record
from lpadp.mdp.transitions import Transitions

_MOST_LEVELS, _TABLE_ENTRIES = 128, 1 << 18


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
