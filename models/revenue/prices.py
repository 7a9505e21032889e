"""Value functions of the seats left, and the policy that charges their differences."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp import CompiledPolicy, CompiledValue, Rule, Stored, Values
from lpadp.runtime import (
    FloatArray,
    IndexArray,
    InputError,
    IntArray,
    Record,
    kernel_ready,
    record,
    signed,
    whole_number,
)

if TYPE_CHECKING:
    from lpadp.models.revenue.network import Bookings, NetworkRevenue

_TIE = 1e-7
"""A fare within this share of its bid price counts as equal, so that rounding decides nothing."""


class LegTable(NamedTuple):
    """Present values for some legs. Between the `times` it takes those of the nearest one."""

    legs: Sequence[int]
    times: IntArray
    table: FloatArray
    """By time, and then by the seats on each leg."""

    @property
    def at_start(self) -> float:
        return float(self.table[0].flat[-1])


@record(Values)
class _Affine(NamedTuple):
    constants: FloatArray
    prices: FloatArray

    def at(self, state: IntArray, t: int) -> float:
        total = self.constants[t]
        for leg in range(len(state)):
            total += self.prices[t, leg] * state[leg]
        return float(total)

    def shift(self, state: IntArray, t: int, coordinates: IndexArray, deltas: IntArray) -> float:
        total = 0.0
        for entry in range(len(deltas)):
            total += self.prices[t, coordinates[entry]] * deltas[entry]
        return total


@record(Values)
class _Tables(NamedTuple):
    """A sum of terms, each a table over a few legs. Past a table's edge it stays level."""

    entries: FloatArray
    origins: IntArray
    """(periods + 1, terms): where each table begins in `entries`."""
    legs: IndexArray
    """(terms, most legs), padded with legs whose top is 0."""
    strides: IntArray
    tops: IntArray
    term_start: IntArray
    terms: IntArray
    """Each leg's terms, from its `term_start` on."""

    def at(self, state: IntArray, t: int) -> float:
        total = 0.0
        for term in range(len(self.legs)):
            cell = self.origins[t, term]
            for axis in range(self.legs.shape[1]):
                seats = state[self.legs[term, axis]]
                cell += self.strides[term, axis] * min(seats, self.tops[term, axis])
            total += self.entries[cell]
        return total

    def shift(self, state: IntArray, t: int, coordinates: IndexArray, deltas: IntArray) -> float:
        """Moves one leg after another, so a term that holds several of them is counted once."""
        total = 0.0
        for entry in range(len(deltas)):
            if deltas[entry] == 0:
                break
            moved = signed(coordinates[entry])
            for term in self.terms[self.term_start[moved] : self.term_start[moved + 1]]:
                before = after = self.origins[t, term]
                for axis in range(self.legs.shape[1]):
                    leg, top = signed(self.legs[term, axis]), self.tops[term, axis]
                    seats = state[leg]
                    for earlier in range(entry):
                        seats += deltas[earlier] * (coordinates[earlier] == leg)
                    before += self.strides[term, axis] * min(seats, top)
                    seats += deltas[entry] * (leg == moved)
                    after += self.strides[term, axis] * min(seats, top)
                total += self.entries[after] - self.entries[before]
        return total


class SeatValue(CompiledValue):
    """An approximation of the revenue to come, for t from 0 to the horizon."""

    saved_as = "value/seats"

    def __init__(
        self, model: "NetworkRevenue", values: Record, terms: Sequence[LegTable] = ()
    ) -> None:
        """`terms` are the tables within `values`, each in the money of its own time."""
        self.model, self.dimension, self._values = model, model.dimension, values
        self._terms = terms

    def __call__(self, states: ArrayLike, t: int = 0) -> FloatArray:
        batch, t = self.model.as_states(states), whole_number("t", t, 0)
        if t > self.model.periods:
            raise InputError(f"values are for t = 0 to {self.model.periods}, not for {t}")
        return self.compiled_values(batch, t)

    def compiled(self) -> Record:
        return self._values

    def stored(self) -> dict[str, Any]:
        if isinstance(values := self._values, _Affine):
            return {"model": self.model, "weights": np.c_[values.constants, values.prices][:-1]}
        terms = [{**term._asdict(), "legs": np.array(term.legs)} for term in self._terms]
        return {"model": self.model, "terms": terms}

    @classmethod
    def restored(cls, stored: Stored) -> "SeatValue":
        model = cast("NetworkRevenue", stored.model)
        if model.periods < (stored.solved.horizon or 0):
            raise InputError("the values end before the horizon")
        if stored.has("weights"):
            return _affine(model, stored.floats("weights", [model.periods, 1 + model.dimension]))
        terms = [_term(each.section("terms")) for each in stored.each("terms")]
        return tabled_value(model, terms, are_present=False)

    def __repr__(self) -> str:
        return f"<value of the seats of {self.model.name}>"


def _term(stored: Stored) -> LegTable:
    legs = stored.integers("legs", [None], 0, stored.solved.dimension - 1).tolist()
    times = stored.integers("times", [None], 0)
    table = stored.floats("table", [len(times), *[None] * len(legs)])
    if not legs or not table.size or (np.diff(times) < 0).any():
        raise InputError("a term needs legs, rising times and a table")
    return LegTable(legs, times, table)


def _discounts(model: "NetworkRevenue", times: IntArray) -> FloatArray:
    """A column that turns present values back into those of each time, when it divides them."""
    return kernel_ready(np.maximum(model.discount ** times[:, None], 1e-200), np.float64)


def affine_value(model: "NetworkRevenue", present: FloatArray) -> tuple[SeatValue, FloatArray]:
    """From (periods, 1 + legs) present values of a constant and of a seat. Also its weights."""
    weights = present / _discounts(model, np.arange(model.periods))
    return _affine(model, weights), weights


def _affine(model: "NetworkRevenue", weights: FloatArray) -> SeatValue:
    table = np.pad(weights, ((0, 1), (0, 0)))
    return SeatValue(model, _Affine(table[:, 0].copy(), table[:, 1:].copy()))


def tabled_value(
    model: "NetworkRevenue", terms: Sequence[LegTable], are_present: bool = True
) -> SeatValue:
    """The sum of the terms. They are present values, or else each is in its own time's money."""
    kept = []
    members, strides, tops = np.zeros((3, len(terms), max(len(t.legs) for t in terms)), np.int64)
    holds = np.zeros((model.dimension, len(terms)), np.bool_)
    origins = np.empty((model.periods + 1, len(terms)), np.int64)
    entries, filled = np.empty(sum(term.table.size for term in terms)), 0
    for number, (legs, times, table) in enumerate(terms):
        axes, shape = slice(len(legs)), table.shape[1:]
        members[number, axes] = legs
        tops[number, axes] = np.subtract(shape, 1)
        strides[number, axes] = strides_of(shape)
        holds[list(legs), number] = True
        nearest = np.searchsorted((times[:-1] + times[1:]) / 2, np.arange(len(origins)))
        origins[:, number] = filled + nearest * table[0].size
        place = entries[filled : filled + table.size].reshape(len(times), -1)
        place[:] = table.reshape(place.shape) / (_discounts(model, times) if are_present else 1)
        kept.append(LegTable(legs, times, place.reshape(table.shape)))
        filled += table.size
    term_start = np.cumsum([0, *holds.sum(axis=1)])
    by_leg = kernel_ready(np.nonzero(holds)[1], np.int64)
    tables = _Tables(entries, origins, members.astype(np.uint32), strides, tops, term_start, by_leg)
    return SeatValue(model, tables, kept)


def strides_of(shape: Sequence[int]) -> IntArray:
    """The distance between neighbours along each axis, in C order."""
    return np.cumprod([1, *shape[:0:-1]])[::-1]


@record(Rule)
class _BidPrices(NamedTuple):
    values: Record
    discount: float
    reserves: FloatArray

    def choose(
        self, bookings: "Bookings", state: IntArray, t: int, memory: IntArray, part: int
    ) -> int:
        if not bookings.has_seats(state, part):
            return 2 * part
        price = -self.discount * bookings.rise(self.values, state, t + 1, 0.0, part)
        accept = bookings.fares[part] >= price * (1 - _TIE)
        if len(self.reserves) and bookings.fares[part] <= price * (1 + _TIE):
            for entry, leg in enumerate(bookings.legs[part]):
                if bookings.deltas[part, entry]:
                    accept &= state[leg] - 0.5 > self.reserves[t, leg]
        return 2 * part + int(accept)


class BidPricePolicy(CompiledPolicy):
    """Accepts a request if its legs have seats and its fare is at least what they are worth.

    A fare that equals its price is refused where it would cut into `reserves` (periods, legs).
    """

    saved_as = "policy/bid-prices"

    def __init__(self, value: SeatValue, reserves: FloatArray | None = None) -> None:
        self.model, self.value = value.model, value
        self.reserves = kernel_ready(np.zeros((0, 0)) if reserves is None else reserves, np.float64)

    def compiled(self) -> Record:
        return _BidPrices(self.value.compiled(), self.model.discount, self.reserves)

    def stored(self) -> dict[str, Any]:
        return {"value": self.value, "reserves": self.reserves if len(self.reserves) else None}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        value = stored.get("value", SeatValue)
        shape = value.model.periods, value.dimension
        return cls(value, stored.floats("reserves", shape) if stored.has("reserves") else None)

    def __repr__(self) -> str:
        return f"<bid-price policy for {self.model.name}>"


def reserves_for(model: "NetworkRevenue", prices: FloatArray) -> FloatArray:
    """The seats that later requests are expected to take at fares above `prices` (periods, legs).

    An LP prices a leg at the very fare that it accepts in part. Accepting all such requests
    would sell the leg out early, and refusing them all could leave it empty.
    """
    charged = model.discount * np.pad(prices[1:], ((0, 1), (0, 0))) @ model.incidence
    taken = (model.probabilities * (model.fares > charged * (1 + _TIE))) @ model.incidence.T
    reserves: FloatArray = taken.sum(axis=0) - taken.cumsum(axis=0)
    return reserves


def first_come(model: "NetworkRevenue") -> BidPricePolicy:
    """Accepts every request that finds seats."""
    return BidPricePolicy(affine_value(model, np.zeros((model.periods, 1 + model.dimension)))[0])
