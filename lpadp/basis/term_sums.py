"""A weighted sum of terms, arranged so that changing a few coordinates is cheap.

A factor is *shared* if some term multiplies it by a factor of another coordinate. The sum is linear
in each coordinate's factors, so changing coordinate c changes it by

    Δ own_c + Σ over c's shared factors of Δ factor × slope,

where own_c collects the terms of c alone in one table, and a factor's slope is the sum of the
terms that hold it, with it left out. Terms on two coordinates give slopes by a dense dot
product. The cost of a change is then about d for a quadratic, not d².
"""

from typing import NamedTuple

import numpy as np

from lpadp.basis.terms import Products, factor_value
from lpadp.mdp.records import Values
from lpadp.runtime.arrays import FloatArray, IndexArray, IntArray
from lpadp.runtime.compiled import Fixed, fixed, index, record, signed
from lpadp.runtime.intrinsics import LANES, assume, short_dot

_TABLE_ENTRIES = 1 << 20
_MOST_LEVELS = 512


@record(Values)
class WeightedTerms(NamedTuple):
    """Shared factor k of coordinate c has slot k·d + c. The last slot always holds 1."""

    pairs_only: Fixed
    """1 or 2 if each coordinate has so many shared factors, all used only in `pairs`. Else 0."""
    constant: float
    atom_start: IndexArray
    atoms: FloatArray
    factor_start: IndexArray
    """Where each coordinate's factors begin."""
    own_weights: FloatArray
    """Each factor's weight as a term by itself."""
    own_table: FloatArray
    """(d, levels)."""
    slot_factors: IntArray
    shared_table: FloatArray
    """(d, levels, shared factors per coordinate)."""
    pairs: FloatArray
    """Symmetric weights of the products of two slots, for the first slots."""
    link_start: IndexArray
    link_weights: FloatArray
    link_slots: IndexArray
    """A link is a term that holds a slot and is not in `pairs`. These are its other slots."""
    link_shares: FloatArray
    """1 / the number of factors in the link's term."""
    own: FloatArray
    shared: FloatArray
    """`own` and the slots' values at the state that was last placed."""

    def ranks(self) -> int:
        if len(self.pairs_only):
            assume(self.shared_table.shape[2] == len(self.pairs_only))
        return int(self.shared_table.shape[2])

    def own_at(self, coordinate: int, level: int) -> float:
        if np.uint64(level) < np.uint64(self.own_table.shape[1]):
            return float(self.own_table[coordinate, np.uint64(level)])
        total = 0.0
        for factor in range(self.factor_start[coordinate], self.factor_start[coordinate + 1]):
            if self.own_weights[factor]:
                value = factor_value(self.atom_start, self.atoms, np.int64(factor), level)
                total += self.own_weights[factor] * value
        return total

    def shared_at(self, coordinate: int, level: int, rank: int) -> float:
        if np.uint64(level) < np.uint64(self.own_table.shape[1]):
            return float(self.shared_table[coordinate, np.uint64(level), rank])
        factor = self.slot_factors[rank * len(self.own) + coordinate]
        return factor_value(self.atom_start, self.atoms, factor, level) if factor >= 0 else 0.0

    def link(self, link: int) -> float:
        product = self.link_weights[link]
        for other in range(self.link_slots.shape[1]):
            product *= self.shared[self.link_slots[link, other]]
        return float(product)

    def links(self, slot: int) -> tuple[int, int]:
        if len(self.pairs_only):
            return 0, 0
        return signed(self.link_start[slot]), signed(self.link_start[slot + 1])

    def paired(self, slot: int) -> float:
        if len(self.pairs_only) or slot < len(self.pairs):
            return float(short_dot(self.pairs[slot], self.shared))
        return 0.0

    def slope(self, slot: int) -> float:
        total, (first, end) = self.paired(slot), self.links(slot)
        for link in range(first, end):
            total += self.link(index(link))
        return total

    def place(self, coordinate: int, level: int) -> None:
        self.own[coordinate] = self.own_at(coordinate, level)
        for rank in range(self.ranks()):
            self.shared[index(rank * len(self.own) + coordinate)] = self.shared_at(
                coordinate, level, rank
            )

    def factorises(self) -> bool:
        return True

    def blend(self, coordinate: int, chances: FloatArray) -> float:
        mean = 0.0
        for level in range(len(chances)):
            mean += chances[level] * self.own_at(coordinate, level)
        total, self.own[coordinate] = mean - self.own[coordinate], mean
        for rank in range(self.ranks()):
            slot, mean = index(rank * len(self.own) + coordinate), 0.0
            for level in range(len(chances)):
                mean += chances[level] * self.shared_at(coordinate, level, rank)
            total += (mean - self.shared[slot]) * self.slope(slot)
            self.shared[slot] = mean
        return float(total)

    def at(self, state: IntArray, t: int) -> float:
        total = self.constant
        for coordinate in range(len(state)):
            self.place(coordinate, state[coordinate])
            total += self.own[coordinate]
        for slot in range(len(self.link_start) - 1):
            if self.shared[slot]:
                share, (first, end) = self.paired(slot) / 2, self.links(slot)
                for link in range(first, end):
                    share += self.link_shares[link] * self.link(link)
                total += self.shared[slot] * share
        return total

    def shift(self, state: IntArray, t: int, coordinates: IndexArray, deltas: IntArray) -> float:
        total = 0.0
        for entry in range(len(deltas)):
            if deltas[entry]:
                coordinate = coordinates[entry]
                level = state[coordinate] + deltas[entry]
                more = entry + 1 < len(deltas) and deltas[entry + 1] != 0
                total += self.own_at(coordinate, level) - self.own[coordinate]
                for rank in range(self.ranks()):
                    slot = index(rank * len(self.own) + coordinate)
                    value = self.shared_at(coordinate, level, rank)
                    if len(self.pairs_only) or value != self.shared[slot]:
                        total += (value - self.shared[slot]) * self.slope(slot)
                        if more:
                            self.shared[slot] = value
        for entry in range(len(deltas) - 1):
            if deltas[entry + 1]:
                self.place(coordinates[entry], state[coordinates[entry]])
        return total


class Layout:
    """What `WeightedTerms` needs that does not depend on the weights."""

    def __init__(self, products: Products, dimension: int) -> None:
        self._products, self._dimension = products, dimension
        terms = [term.tolist() for term in np.split(products.factors, products.factor_start[1:-1])]
        orders = np.diff(products.factor_start)
        self._constants = np.flatnonzero(orders == 0)
        self._singles = np.flatnonzero(orders == 1)
        self._single_factors = products.factors[products.factor_start[self._singles]]
        slots, paired_slots = self._assign_slots(terms)

        pairs = np.flatnonzero(orders == 2)
        if 16 * len(pairs) < paired_slots**2:  # Too sparse for a dot product to pay.
            pairs, paired_slots = pairs[:0], 0
        self._pair_terms = pairs
        self._pair_shape = (paired_slots, -(-paired_slots // LANES) * LANES)
        pair_slots = [slots[factor] for term in pairs for factor in terms[term]]
        self._pair_slots = np.array(pair_slots, int).reshape(-1, 2)

        ranks = max(slots.values(), default=-1) // dimension + 1
        self._slot_count = ranks * dimension + LANES
        linked = np.setdiff1d(np.flatnonzero(orders >= 2), pairs)
        self._link(ranks * dimension, {k: [slots[f] for f in terms[k]] for k in linked.tolist()})

        self._pairs_only = fixed(ranks if ranks <= 2 and not len(linked) else 0)

        widest = max(len(products.coordinates), self._slot_count)
        table = products.factor_table(min(_MOST_LEVELS, _TABLE_ENTRIES // widest))
        # A growing exponential overflows far out, and would spoil other coordinates' entries.
        self._factor_table = table[np.logical_and.accumulate((np.abs(table) < 1e150).all(axis=1))]
        self._slot_factors = np.full(ranks * dimension, -1, np.int64)
        self._slot_factors[list(slots.values())] = list(slots)
        padded = np.pad(self._factor_table, ((0, 0), (0, 1)))  # So that factor −1 is zero.
        by_slot = padded[:, self._slot_factors].reshape(len(padded), ranks, dimension)
        self._shared_table = by_slot.transpose(2, 0, 1).copy()
        self._factor_start = np.searchsorted(products.coordinates, range(dimension + 1))

    def _assign_slots(self, terms: list[list[int]]) -> tuple[dict[int, int], int]:
        """Each shared factor's slot, and how many slots cover those that occur in pairs."""
        paired = {factor for term in terms if len(term) == 2 for factor in term}
        others = {factor for term in terms if len(term) > 2 for factor in term} - paired
        slots, ranks = {}, [0] * self._dimension
        for factor in sorted(paired) + sorted(others):
            coordinate = int(self._products.coordinates[factor])
            slots[factor] = ranks[coordinate] * self._dimension + coordinate
            ranks[coordinate] += 1
        paired_ranks = max((slots[f] // self._dimension + 1 for f in paired), default=0)
        return slots, self._dimension * paired_ranks

    def _link(self, slot_count: int, terms: dict[int, list[int]]) -> None:
        links = sorted((slot, term) for term, slots in terms.items() for slot in slots)
        width = max(map(len, terms.values()), default=1) - 1
        self._link_slots = np.full((len(links), width), self._slot_count - 1, np.uint32)
        for row, (slot, term) in zip(self._link_slots, links, strict=True):
            row[: len(terms[term]) - 1] = [other for other in terms[term] if other != slot]
        self._link_terms = np.array([term for _, term in links], int)
        self._link_shares = np.array([1 / len(terms[term]) for _, term in links], np.float64)
        starts = np.searchsorted([slot for slot, _ in links], range(slot_count + 1))
        self._link_start = starts.astype(np.uint32)

    def weighted(self, weights: FloatArray) -> WeightedTerms:
        products = self._products
        count = len(products.coordinates)
        own_weights = np.zeros(count)
        np.add.at(own_weights, self._single_factors, weights[self._singles])
        by_coordinate = np.zeros((self._dimension, count))
        by_coordinate[products.coordinates, np.arange(count)] = own_weights
        pairs = np.zeros(self._pair_shape)
        for first, second in (self._pair_slots.T, self._pair_slots.T[::-1]):
            np.add.at(pairs, (first, second), weights[self._pair_terms])
        return WeightedTerms(
            self._pairs_only,
            float(weights[self._constants].sum()),
            products.atom_start,
            products.atoms,
            self._factor_start.astype(np.uint32),
            own_weights,
            by_coordinate @ self._factor_table.T,
            self._slot_factors,
            self._shared_table,
            pairs,
            self._link_start,
            weights[self._link_terms],
            self._link_slots,
            self._link_shares,
            np.zeros(self._dimension),
            np.ones(self._slot_count),
        )
