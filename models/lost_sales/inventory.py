"""The lost-sales model."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any, Self

import numpy as np
import pydantic
from numpy.typing import ArrayLike

from lpadp.alp.suggestion import AlpSuggestion
from lpadp.basis import Basis, Decay, Polynomial
from lpadp.formats.schema import COMMON_KEYS, Fields, Instance, NonNegative, Positive
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.model import Model
from lpadp.mdp.policy import CompiledPolicy
from lpadp.mdp.storing import Stored
from lpadp.models.lost_sales.demand import MAX_UNITS, Demand
from lpadp.models.lost_sales.dynamics import Shelf, with_scratch
from lpadp.models.lost_sales.rules import BaseStockPolicy, best_parameters
from lpadp.runtime.arrays import IntArray
from lpadp.runtime.compiled import Record
from lpadp.runtime.errors import InputError, ModelError, TooLargeError
from lpadp.simulation.samplers import Visits

_Units = Annotated[int, pydantic.Field(ge=0, le=MAX_UNITS)]


class _Parameters(Fields):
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
    saved_as, saved_kinds = "lost-sales", (BaseStockPolicy,)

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
        self._given = given = _Parameters.read(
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

    @property
    def state_count(self) -> int:  # type: ignore[override]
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
        return nullcontext(with_scratch(self._shelf, self.lead_time))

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
            self._best[self.criterion] = best_parameters(self)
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
        fields = {**self._given.model_dump(exclude={"lead_time"}), **self.criterion.keywords()}
        copy = LostSales(1, **fields)
        for lead_time in range(2, self.lead_time):
            longer = LostSales(lead_time, **fields)
            if longer.state_count > max_states:
                break
            copy = longer
        return copy, f"a lead time of {copy.lead_time} in place of {self.lead_time}"


def from_instance(instance: Instance) -> LostSales:
    given = _Parameters.read(instance.fields, also=COMMON_KEYS)
    return LostSales(**given.model_dump(), **instance.criterion_keywords)
