"""A single queue whose service rate is chosen at a price."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

import numpy as np
import pydantic

from lpadp.alp import AllStates, AlpSuggestion, Geometric
from lpadp.basis import Polynomial
from lpadp.formats import Fields, Instance, NonNegative, Probability
from lpadp.mdp import UNBOUNDED, Box, Criterion, Event, EventModel, Option, Stored
from lpadp.runtime import InputError, Overloaded

_MAX_CAPACITY = 10**12


class _ControlledQueueFields(Fields):
    arrival_probability: Probability
    service_probabilities: Annotated[list[Probability], pydantic.Field(min_length=1)]
    service_costs: list[float]
    holding_cost: NonNegative = 1.0
    capacity: Annotated[int, pydantic.Field(ge=1, le=_MAX_CAPACITY)] | None = None


class ControlledQueue(EventModel):
    """Action a serves with `service_probabilities[a]` and costs `service_costs[a]` a step.

    The state is the queue length. A step holds at most one arrival or one completion, and an
    arrival to a full queue is lost. The default criterion is average.
    """

    name = "controlled queue"
    saved_as = "controlled-queue"

    def __init__(
        self,
        arrival_probability: float,
        service_probabilities: Sequence[float],
        service_costs: Sequence[float],
        holding_cost: float = 1.0,
        capacity: int | None = None,
        *,
        discount: float | None = None,
        horizon: int | None = None,
        criterion: str | None = None,
    ) -> None:
        self._given = given = _ControlledQueueFields.read(
            {
                "arrival_probability": arrival_probability,
                "service_probabilities": service_probabilities,
                "service_costs": service_costs,
                "holding_cost": holding_cost,
                "capacity": capacity,
            }
        )
        if len(given.service_costs) != len(given.service_probabilities):
            raise InputError("service_costs needs one entry for each of service_probabilities")
        levels = zip(given.service_probabilities, given.service_costs, strict=True)
        super().__init__(
            Box(np.zeros(1, np.int64), np.array([given.capacity or UNBOUNDED], np.int64)),
            [[Option(a, [Event(p, {0: -1})], cost) for a, (p, cost) in enumerate(levels)]],
            [Event(given.arrival_probability, {0: 1})],
            given.holding_cost,
            Criterion("average").overridden(discount, horizon, criterion),
        )
        self.action_shape = ()
        self.check_criterion()

    def check_criterion(self) -> None:
        arrival, fastest = self._given.arrival_probability, max(self._given.service_probabilities)
        is_overloaded = arrival > 0 and arrival >= fastest
        can_run_away = not self.is_finite and self._given.holding_cost > 0
        if self.criterion.kind == "average" and can_run_away and is_overloaded:
            raise Overloaded(
                f"arrivals ({arrival}) match or outpace the fastest service ({fastest}), "
                "so no policy keeps the queue stable and its average cost is infinite"
            )

    def within(self, box: Box) -> Self:
        smaller = super().within(box)
        if (most := int(box.upper[0])) <= _MAX_CAPACITY:
            smaller._given = self._given.model_copy(update={"capacity": max(most, 1)})
        return smaller

    def stored(self) -> dict[str, Any]:
        return self._given.model_dump()

    @classmethod
    def restored(cls, stored: Stored, **criterion: Any) -> Self:
        return cls(**stored.fields, **criterion)

    @property
    def coordinate_names(self) -> Sequence[str]:
        return ["length"]

    def suggest_alp(self) -> AlpSuggestion:
        geometric = Geometric(0.9)
        sampler = AllStates(relevance=geometric) if self.box.size <= 10**6 else geometric
        return AlpSuggestion(Polynomial(3), sampler)


def from_instance(instance: Instance) -> ControlledQueue:
    given = instance.read(_ControlledQueueFields)
    return ControlledQueue(**given.model_dump(), **instance.criterion_keywords)
