"""Inventory with a lead time, where unmet demand is lost."""

import functools
import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import pydantic
from numpy.typing import ArrayLike

from lpadp.alp import AlpSuggestion, Visits
from lpadp.basis import Basis, Decay, Polynomial
from lpadp.formats import Fields, Instance, NonNegative, Positive
from lpadp.mdp import CompiledPolicy, Criterion, Dynamics, Model, Rule, Stored, Values, copy_state
from lpadp.runtime import (
    FloatArray,
    IndexArray,
    InputError,
    IntArray,
    ModelError,
    Record,
    TooLargeError,
    record,
    scratch,
    signed,
    whole_number,
)
from lpadp.simulation import PairedRuns

MAX_UNITS = 2_000_000
"""The most stock that a model may plan for. Its tables have an entry for each level."""
_SALES_BITS = 32
_SALES_MASK = (1 << _SALES_BITS) - 1
_GUIDE_CELLS = 1024
_NEGLIGIBLE = 1e-18
"""The tables go on until demand is this unlikely, and at least to the highest position."""
_STEPS_PER_TRIAL = 400_000
_LONGEST_RUN = 25_000


class Demand(Fields):
    """Independent from period to period, on 0, 1, 2, …"""

    distribution: Literal["poisson", "geometric"]
    mean: Annotated[float, pydantic.Field(ge=1e-3, le=10_000)]

    @pydantic.field_validator("distribution", mode="before")
    @classmethod
    def _in_any_case(cls, name: Any) -> Any:
        return name.strip().casefold() if isinstance(name, str) else name

    def split(self, units: ArrayLike, periods: ArrayLike = 1) -> FloatArray:
        """P(D ≤ units) and P(D > units), for the demand D of so many periods."""
        from scipy import special

        above, count = np.asarray(units, np.float64) + 1, np.asarray(periods, np.float64)
        if self.distribution == "poisson":
            total = count * self.mean
            return np.array([special.gammaincc(above, total), special.gammainc(above, total)])
        stop = 1 / (1 + self.mean)
        return np.array([special.betainc(count, above, stop), special.betaincc(count, above, stop)])

    def level(self, risk: float, periods: int = 1) -> int:
        """The least stock that the demand of so many periods exceeds with at most this chance."""
        return bisect_left(
            range(MAX_UNITS + 1), True, key=lambda units: self.split(units, periods)[1] <= risk
        )

    def worth_holding(self, patience: float, lead_time: int) -> int:
        """The least position behind which one more unit waits `patience` periods, on average.

        The unit is of no use until demand has passed the position ahead of it. So if holding it
        for `patience` periods costs as much as a lost sale, it never pays, whatever the limit
        on orders.
        """
        # Cutting the sum short only loosens the bound.
        count = int(min(4 * patience + 50 / self.mean + 50, 100_000))
        periods = lead_time + 1 + np.arange(count)
        return bisect_left(
            range(MAX_UNITS + 1),
            True,
            key=lambda units: self.split(units, periods)[0].sum() >= patience,
        )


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
        """The tables alone. Each thread adds scratch of its own."""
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

    def anchor(self, values: Values, state: IntArray, t: int) -> float:
        """Each order's probabilities sum to 1, so `here` cancels."""
        return 0.0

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


@record(Rule)
class _OrderUpTo(NamedTuple):
    level: int
    cap: int

    def choose(self, shelf: Shelf, state: IntArray, t: int, memory: IntArray, part: int) -> int:
        return shelf.order_up_to(state, self.level, self.cap)


class BaseStockPolicy(CompiledPolicy):
    """Orders up to the position `level`, but never more than `cap` or the model's `max_order`."""

    saved_as = "policy/base-stock"

    def __init__(self, model: "LostSales", level: int, cap: int | None = None) -> None:
        self.model, self.level = model, whole_number("level", level, 0)
        self.cap = None if cap is None else whole_number("cap", cap, 0)
        self.name = "base-stock" if cap is None else "capped-base-stock"
        if self.level > model.max_position:
            raise InputError(
                f"a level of {self.level} is above {model.max_position}, the highest position "
                f"that this model allows; give it max_position={self.level}"
            )
        most = model.max_order if self.cap is None else min(self.cap, model.max_order)
        self._rule = _OrderUpTo(self.level, most)

    def compiled(self) -> Record:
        return self._rule

    def stored(self) -> dict[str, Any]:
        return {"model": self.model, "level": self.level, "cap": self.cap}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        cap = stored.whole("cap") if stored.has("cap") else None
        return cls(stored.get("model", LostSales), stored.whole("level"), cap)

    def __repr__(self) -> str:
        cap = "" if self.cap is None else f", cap {self.cap}"
        return f"<{self.name} policy, level {self.level}{cap}>"


def _lowest(cost: Callable[[int], float], most: int) -> int:
    """The first minimum from 0 to `most`, of a function that falls and then no longer does."""
    return bisect_left(range(most), True, key=lambda point: cost(point + 1) >= cost(point))


def _best_parameters(model: "LostSales") -> tuple[int, tuple[int, int]]:
    """The best base-stock level, and the best level and cap, as judged by simulation."""
    steps = min(model.horizon or _LONGEST_RUN, _LONGEST_RUN)
    if model.discount < 1:
        steps = min(steps, model.dimension + math.ceil(8 / (1 - model.discount)))
    warm_up = 10 * model.dimension if model.criterion.kind == "average" else 0
    count = _STEPS_PER_TRIAL // steps
    runs = PairedRuns(model, count, steps, purpose="base-stock search", warm_up=warm_up)

    @functools.cache
    def cost(level: int, cap: int) -> float:
        return float(runs.costs(BaseStockPolicy(model, level, cap)).sum())

    def with_best_level(cap: int) -> tuple[int, int]:
        return _lowest(lambda level: cost(level, cap), model.max_position), cap

    plain = with_best_level(model.max_order)
    # Far above the newsvendor's order a cap seldom binds, and noise would steer the search.
    highest_cap = min(model.newsvendor_order + 1, model.max_order)
    capped = with_best_level(_lowest(lambda cap: cost(*with_best_level(cap)), highest_cap))
    return plain[0], min(capped, plain, key=lambda parameters: cost(*parameters))


_Units = Annotated[int, pydantic.Field(ge=0, le=MAX_UNITS)]


class _LostSalesFields(Fields):
    lead_time: Annotated[int, pydantic.Field(ge=1, le=200)]
    penalty: NonNegative
    demand: Any
    holding_cost: Positive = 1.0
    max_order: _Units | None = None
    max_position: _Units | None = None


def _as_demand(demand: object) -> Demand:
    if isinstance(demand, Demand):
        return demand
    if not isinstance(demand, Mapping):
        raise InputError(f"demand is {demand!r}, but it must be a table of distribution and mean")
    return Demand.read(demand, "demand: ")


class LostSales(Model):
    """The state is the stock on hand after today's delivery, then the orders due, oldest first.

    The action is today's order. Demand follows: each unit left over costs `holding_cost`, and
    each unit short is lost and costs `penalty`. An order may raise the position, the sum of the
    state, up to `max_position`, whose default keeps an optimal policy. So the start leads to
    finitely many states, though any vector of counts is one. The default criterion is average.
    """

    name = "lost sales"
    saved_as = "lost-sales"
    saved_kinds = (BaseStockPolicy,)

    def __init__(
        self,
        lead_time: int,
        *,
        penalty: float,
        demand: Demand | Mapping[str, Any],
        holding_cost: float = 1.0,
        max_order: int | None = None,
        max_position: int | None = None,
        discount: float | None = None,
        horizon: int | None = None,
        criterion: str | None = None,
    ) -> None:
        given = _LostSalesFields.read(
            {
                "lead_time": lead_time,
                "penalty": penalty,
                "demand": demand,
                "holding_cost": holding_cost,
                "max_order": max_order,
                "max_position": max_position,
            }
        )
        self.lead_time, self.demand = given.lead_time, _as_demand(demand)
        self._given = given.model_copy(update={"demand": self.demand.model_dump()})
        self.holding_cost, self.penalty = given.holding_cost, given.penalty
        self._risk = self.holding_cost / (self.holding_cost + self.penalty)
        self.newsvendor_order = self.demand.level(self._risk)
        """No optimal policy needs a larger order, so as `max_order` it loses nothing."""
        self.max_position = (
            self._position_bound() if given.max_position is None else given.max_position
        )
        self.max_order = self.max_position
        if given.max_order is not None:
            self.max_order = min(given.max_order, self.max_position)
        self.start = np.zeros(self.lead_time, np.int64)
        self.state_count: int = self._reachable_count()
        self.criterion = Criterion("average").overridden(discount, horizon, criterion)
        self.check_criterion()
        self._shelf = Shelf.of(
            self.demand, self.holding_cost, self.penalty, self.max_order, self.max_position
        )
        self._best: dict[Criterion, tuple[int, tuple[int, int]]] = {}

    def _position_bound(self) -> int:
        """A position that some optimal policy never orders beyond."""
        if self._given.max_order is None or self._given.max_order >= self.newsvendor_order:
            # Morton's bound: the level that would be best if unmet demand waited.
            bound = self.demand.level(self._risk, self.lead_time + 1)
        else:
            # With small orders it pays to build up more stock than that.
            bound = self.demand.worth_holding(self.penalty / self.holding_cost, self.lead_time)
        if bound > MAX_UNITS:
            raise TooLargeError(
                f"the stock could pass {MAX_UNITS:,} units; count demand in larger units, "
                "or give a max_position"
            )
        return bound

    @property
    def is_finite(self) -> bool:
        return True

    def _reachable_count(self) -> int:
        """How many states the start leads to."""
        if not self.max_order:
            return 1
        # Vectors within the position, by inclusion and exclusion of the orders that are too large.
        due, step = self.lead_time - 1, self.max_order + 1
        return sum(
            (-1) ** over
            * math.comb(due, over)
            * math.comb(self.max_position - over * step + self.lead_time, self.lead_time)
            for over in range(min(due, self.max_position // step) + 1)
        )

    def dynamics(self) -> AbstractContextManager[Record]:
        own = self._shelf._replace(
            most_sales=scratch(1, np.int64),
            next_state=scratch(self.lead_time, np.int64),
            stock_change=scratch(1, np.int64),
        )
        return nullcontext(own)

    def same_dynamics(self, other: Model) -> bool:
        return isinstance(other, LostSales) and other._given == self._given

    def check_criterion(self) -> None:
        if self.criterion.kind == "total":
            raise ModelError("demand never stops, so the total cost is infinite")

    def as_states(self, states: ArrayLike) -> IntArray:
        batch = super().as_states(states)
        if len(batch) and not 0 <= batch.min() <= batch.max() < 2**48:
            stray = batch[np.argmax(((batch < 0) | (batch >= 2**48)).any(axis=1))]
            raise InputError(f"{self.state_name(stray)} is not a state of {self.name}")
        return batch

    def stored(self) -> dict[str, Any]:
        return self._given.model_dump()

    @classmethod
    def restored(cls, stored: Stored, **criterion: Any) -> Self:
        return cls(**stored.fields, **criterion)

    @property
    def coordinate_names(self) -> Sequence[str]:
        return ["on_hand", *(f"due_{wait}" for wait in range(1, self.lead_time))]

    def base_stock(self, level: int) -> BaseStockPolicy:
        """Order up to the position `level`."""
        return BaseStockPolicy(self, level)

    def capped_base_stock(self, level: int, cap: int) -> BaseStockPolicy:
        """Order up to the position `level`, but never more than `cap` at once."""
        return BaseStockPolicy(self, level, cap)

    def heuristics(self) -> dict[str, CompiledPolicy]:
        """The best base-stock and capped base-stock policies that a short simulation finds."""
        if self.criterion not in self._best:
            self._best[self.criterion] = _best_parameters(self)
        level, capped = self._best[self.criterion]
        return {p.name: p for p in (self.base_stock(level), self.capped_base_stock(*capped))}

    def suggest_alp(self) -> AlpSuggestion:
        sampler = Visits(self.heuristics()["capped-base-stock"])
        # A cubic often turns down beyond the sample, and its policy then never orders.
        basis: Basis = Polynomial(2)
        if self.lead_time <= 10:
            decay = Decay([1 - 1 / (1 + 1.4 * self.demand.mean)])
            basis += decay * decay
        return AlpSuggestion(basis, sampler)

    def smaller_copy(self, max_states: int) -> tuple["LostSales", str]:
        """The model at the longest lead time that has at most so many states, or else at 1."""
        fields = self._given.model_dump(exclude={"lead_time"}) | self.criterion.keywords()
        copy = LostSales(1, **fields)
        for lead_time in range(2, self.lead_time):
            longer = LostSales(lead_time, **fields)
            if longer.state_count > max_states:
                break
            copy = longer
        return copy, f"a lead time of {copy.lead_time} in place of {self.lead_time}"


def from_instance(instance: Instance) -> LostSales:
    given = instance.read(_LostSalesFields)
    return LostSales(**given.model_dump(), **instance.criterion_keywords)
