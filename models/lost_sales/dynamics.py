"""One period of the lost-sales model, compiled."""

from typing import NamedTuple

import numpy as np

from lpadp.mdp.records import Dynamics, Rule, Values, copy_state
from lpadp.models.lost_sales.demand import Demand
from lpadp.runtime.arrays import FloatArray, IndexArray, IntArray, scratch
from lpadp.runtime.compiled import Record, record, signed

_SALES_BITS = 32
_SALES_MASK = (1 << _SALES_BITS) - 1
_GUIDE_CELLS = 1024
_NEGLIGIBLE = 1e-18
"""The tables go on until demand is this unlikely, and at least to the highest position."""


@record(Dynamics)
class Shelf(NamedTuple):
    """An option is the order. An outcome holds the order in its high bits, and the sales."""

    max_order: int
    max_position: int
    holding_cost: float
    exactly: FloatArray
    """P(demand = k)."""
    at_least: FloatArray
    """P(demand ≥ k), with a last entry of 0."""
    costs: FloatArray
    """A period's expected cost with k units on hand."""
    guide: IndexArray
    """The least demand that a uniform number in each of equal cells of [0, 1) can select."""
    most_sales: IntArray
    """(1,): for the open state."""
    next_state: IntArray
    stock_coordinate: IndexArray
    stock_change: IntArray

    @staticmethod
    def of(
        demand: Demand, holding_cost: float, penalty: float, max_order: int, max_position: int
    ) -> "Shelf":
        """The tables, which need `with_scratch` before use."""
        stock = np.arange(max(max_position, demand.level(_NEGLIGIBLE)) + 1)
        at_most, above = demand.split(stock)
        below, at_least = np.append(0.0, at_most[:-1]), np.append(1.0, above[:-1])
        # Each tail is differenced from its own side, where it has all its digits.
        exactly = np.where(at_most < 0.5, at_most - below, at_least - above)
        left_over, lost = np.cumsum(below), np.cumsum(above[::-1])[::-1]
        cells = np.arange(_GUIDE_CELLS) / _GUIDE_CELLS
        guide = np.searchsorted(1 - above, cells).astype(np.uint32)
        unset = np.zeros(0, np.int64)
        return Shelf(
            max_order,
            max_position,
            holding_cost,
            exactly,
            np.append(at_least, 0.0),
            holding_cost * left_over + penalty * lost,
            guide,
            most_sales=unset,
            next_state=unset,
            stock_coordinate=np.zeros(1, np.uint32),
            stock_change=unset,
        )

    def open(self, state: IntArray, t: int) -> None:
        self.most_sales[0] = min(state[0], len(self.costs) - 1)

    def state_cost(self, state: IntArray) -> float:
        listed = min(state[0], len(self.costs) - 1)
        return float(self.costs[listed] + self.holding_cost * (state[0] - listed))

    def order_up_to(self, state: IntArray, level: int, cap: int) -> int:
        for coordinate in range(len(state)):
            level -= state[coordinate]
        return max(min(level, cap), 0)

    def options(self, state: IntArray, part: int) -> tuple[int, int]:
        return 0, self.order_up_to(state, self.max_position, self.max_order) + 1

    def label(self, state: IntArray, option: int, entry: int) -> int:
        return option

    def option_cost(self, option: int) -> float:
        return 0.0

    def outcomes(self, option: int) -> tuple[int, int]:
        first = option << _SALES_BITS
        return first, first + self.most_sales[0] + 1

    def chance(self, state: IntArray, outcome: int) -> float:
        sales = outcome & _SALES_MASK
        return float(self.exactly[sales] if sales < self.most_sales[0] else self.at_least[sales])

    def move(self, state: IntArray, outcome: int) -> float:
        before, left = self.state_cost(state), state[0] - (outcome & _SALES_MASK)
        for coordinate in range(len(state) - 1):
            state[coordinate] = state[coordinate + 1]
        state[len(state) - 1] = outcome >> _SALES_BITS
        state[0] += left
        return self.state_cost(state) - before

    def rise(self, values: Values, state: IntArray, t: int, here: float, outcome: int) -> float:
        copy_state(state, self.next_state)
        self.move(self.next_state, outcome)
        return values.at(self.next_state, t) - here

    def drift(
        self, values: Values, state: IntArray, t: int, here: float, span: tuple[int, int]
    ) -> float:
        """An order's next states differ only in stock, so one is valued and the rest shifted."""
        first, end = span
        if first == end:
            return 0.0
        total, mass = 0.0, self.chance(state, first)
        unsold = self.rise(values, state, t, here, first)
        for outcome in range(first + 1, end):
            chance = self.chance(state, outcome)
            if chance > 0:
                self.stock_change[0] = first - outcome
                shift = values.shift(self.next_state, t, self.stock_coordinate, self.stock_change)
                total += chance * shift
                mass += chance
        return total + mass * unsold

    def draw(
        self: Record, rule: Rule, state: IntArray, t: int, memory: IntArray, uniform: float
    ) -> tuple[float, int]:
        """The same number gives the same demand under every policy."""
        demand = signed(self.guide[np.uint32(uniform * _GUIDE_CELLS)])
        while uniform >= 1 - self.at_least[demand + 1]:
            demand += 1
        order = rule.choose(self, state, t, memory, 0)
        return 0.0, (order << _SALES_BITS) + min(demand, self.most_sales[0])


def with_scratch(shelf: Shelf, lead_time: int) -> Shelf:
    """The same tables, with scratch for one thread."""
    return shelf._replace(
        most_sales=scratch(1, np.int64),
        next_state=scratch(lead_time, np.int64),
        stock_change=scratch(1, np.int64),
    )
