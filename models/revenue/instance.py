"""Instance files: a data file by name, or legs and itineraries written out."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic

from lpadp.formats import Fields, Instance, NonNegative
from lpadp.models.revenue.hub_format import incidence, read_arrays
from lpadp.models.revenue.network import MAX_SEATS, NetworkRevenue, check_size
from lpadp.runtime import FloatArray, InputError, suggestion

_Filled = pydantic.Field(min_length=1)


class _DataFile(Fields):
    data: str


class _RevenueFields(Fields):
    periods: Annotated[int, pydantic.Field(ge=1)]
    seats: Annotated[dict[str, Annotated[int, pydantic.Field(ge=0, le=MAX_SEATS)]], _Filled]
    itineraries: Annotated[list[dict[str, Any]], _Filled]


class _Itinerary(Fields):
    legs: Annotated[list[str], _Filled]
    fare: NonNegative
    requests: Annotated[list[NonNegative], _Filled]
    """The expected number in each of equal phases of the selling time."""

    @pydantic.field_validator("legs", "requests", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: Any) -> Any:
        return value if isinstance(value, (list, bool)) else [value]

    def probabilities(self, periods: int) -> FloatArray:
        phase_ends = np.linspace(0, periods, len(self.requests) + 1)
        so_far = np.interp(np.arange(periods + 1), phase_ends, np.cumsum([0, *self.requests]))
        return np.diff(np.maximum.accumulate(so_far))  # Rounding must not make one negative.


def _read_itinerary(fields: Mapping[str, Any], number: int, legs: Collection[str]) -> _Itinerary:
    where = f"itinerary {number}: "
    itinerary = _Itinerary.read(fields, where)
    for leg in itinerary.legs:
        if leg not in legs:
            raise InputError(f"{where}unknown leg {leg!r}; {suggestion(leg, legs)}")
        if itinerary.legs.count(leg) > 1:
            raise InputError(f"{where}the leg {leg!r} is listed twice")
    return itinerary


def read_network(path: str | os.PathLike[str], **criterion: Any) -> NetworkRevenue:
    """The model in a file of Topaloglu's format. It takes `discount=` and `horizon=`."""
    model = NetworkRevenue(**read_arrays(Path(path)), **criterion)
    model.name = Path(path).stem
    return model


def from_instance(instance: Instance) -> NetworkRevenue:
    fields, criterion = instance.fields, instance.criterion_keywords
    if "data" in fields or not fields:
        given = instance.read(_DataFile)
        return read_network(instance.path.parent / given.data, **criterion)
    network = instance.read(_RevenueFields, also=("data",))
    check_size(network.periods, len(network.itineraries))
    legs = network.seats.keys()
    itineraries = [_read_itinerary(each, n, legs) for n, each in enumerate(network.itineraries, 1)]
    return NetworkRevenue(
        list(network.seats.values()),
        incidence(list(legs), [itinerary.legs for itinerary in itineraries]),
        [itinerary.fare for itinerary in itineraries],
        np.transpose([itinerary.probabilities(network.periods) for itinerary in itineraries]),
        legs=list(legs),
        **criterion,
    )
