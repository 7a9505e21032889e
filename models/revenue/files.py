"""Instance files: legs and itineraries written out, or the name of a data file.

A data file has the text format of Topaloglu's (2009) hub-and-spoke test problems.
"""

import math
import os
from collections.abc import Collection, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic

from lpadp.formats import Fields, Instance, NonNegative
from lpadp.models.revenue.network import MAX_SEATS, ROUNDING, NetworkRevenue, check_size
from lpadp.runtime import BoolArray, FloatArray, InputError, read_text, require_memory, suggestion

HUB = 0
MAX_BYTES = 256 << 20
_NO_BRACKETS = str.maketrans("[]", "  ")

Leg = tuple[int, ...]
"""From and to."""
Itinerary = tuple[int, ...]
"""From, to and class."""
_Filled = pydantic.Field(min_length=1)


class _Lines:
    """The lines that hold data, as words. `number` is that of the last one read."""

    def __init__(self, text: str) -> None:
        split = (line.partition("#")[0].translate(_NO_BRACKETS) for line in text.split("\n"))
        self._rest = ((n, words) for n, line in enumerate(split, 1) if (words := line.split()))
        self.number = 1

    def take(self, what: str, count: int | None = None) -> list[str]:
        self.number, words = next(self._rest, (self.number, []))
        if not words:
            raise InputError(f"the file ends here, before {what}")
        if count not in (None, len(words)):
            raise InputError(f"expected {what}, but found {' '.join(words)[:60]!r}")
        return words

    def count(self, what: str) -> int:
        (word,) = self.take(f"the number of {what}", 1)
        return _whole(word, f"the number of {what}", least=1)

    def finish(self) -> None:
        self.number, words = next(self._rest, (self.number, []))
        if words:
            raise InputError("this comes after the last period; check the number of periods")


def _amount(word: str, what: str) -> float:
    try:
        number = float(word)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise InputError(f"{what} must be a number like 12 or 0.5, at least 0, not {word[:30]!r}")
    return number


def _whole(word: str, what: str, least: int = 0) -> int:
    number = _amount(word, what)
    if not number.is_integer() or not least <= number <= MAX_SEATS:
        raise InputError(f"{what} must be whole, from {least} to {MAX_SEATS:,}, not {word!r}")
    return int(number)


def _key(words: list[str]) -> tuple[int, ...]:
    return tuple(_whole(word, "a location or class") for word in words)


def _name(key: tuple[int, ...]) -> str:
    return f"[ {' '.join(map(str, key))} ]"


def _read_legs(lines: _Lines) -> dict[Leg, int]:
    capacities: dict[Leg, int] = {}
    for _ in range(lines.count("legs")):
        *ends, seats = lines.take("a leg as 'from to capacity'", 3)
        leg = _key(ends)
        if leg in capacities:
            raise InputError(f"the leg {_name(leg)} is listed twice")
        if leg.count(HUB) != 1:
            raise InputError(f"the leg {_name(leg)} must join a spoke and the hub, location {HUB}")
        capacities[leg] = _whole(seats, "a capacity")
    return capacities


def _route(itinerary: Itinerary) -> list[Leg]:
    origin, destination, _ = itinerary
    if HUB in (origin, destination):
        return [(origin, destination)]
    return [(origin, HUB), (HUB, destination)]


def _read_itineraries(lines: _Lines, legs: dict[Leg, int]) -> dict[Itinerary, float]:
    fares: dict[Itinerary, float] = {}
    for _ in range(lines.count("itineraries")):
        *words, fare = lines.take("an itinerary as 'from to class fare'", 4)
        itinerary = _key(words)
        if itinerary in fares:
            raise InputError(f"the itinerary {_name(itinerary)} is listed twice")
        for leg in _route(itinerary):
            if leg not in legs:
                raise InputError(f"this itinerary needs the leg {_name(leg)}, which is not listed")
        fares[itinerary] = _amount(fare, "a fare")
    return fares


def _read_periods(lines: _Lines, periods: int, itineraries: list[Itinerary]) -> FloatArray:
    table, first = np.zeros((periods, len(itineraries))), 0
    for t in range(periods):
        index, *words = lines.take(f"all {periods} periods are given")
        if t == 0 and _whole(index, "a period's index") == 1:
            first = 1
        if _whole(index, "a period's index") != first + t:
            raise InputError(f"expected period {first + t}, but found {index}")
        if len(words) != 4 * len(itineraries):
            raise InputError(
                f"a period needs '[ from to class ] probability' for {len(itineraries)} "
                f"itineraries: {4 * len(itineraries)} numbers after its index, not {len(words)}"
            )
        given = {
            _key(words[at : at + 3]): _amount(words[at + 3], "a probability")
            for at in range(0, len(words), 4)
        }
        if missing := [itinerary for itinerary in itineraries if itinerary not in given]:
            raise InputError(f"the itinerary {_name(missing[0])} has no probability")
        table[t] = [given[itinerary] for itinerary in itineraries]
        if table[t].sum() > 1 + ROUNDING:
            raise InputError(f"the probabilities sum to {table[t].sum():.7g}, which is above 1")
    return table


def _incidence(legs: Sequence[Hashable], routes: Sequence[Sequence[Hashable]]) -> BoolArray:
    """(legs, itineraries): which legs each route uses."""
    what = f"{len(legs):,} legs times {len(routes):,} itineraries"
    require_memory(24 * len(legs) * len(routes), what, "split the network")
    rows = {leg: row for row, leg in enumerate(legs)}
    matrix = np.zeros((len(legs), len(routes)), np.bool_)
    for column, route in enumerate(routes):
        matrix[[rows[leg] for leg in route], column] = True
    return matrix


def read_arrays(path: Path) -> dict[str, Any]:
    """The arguments of `NetworkRevenue`, with legs and itineraries in file order."""
    lines = _Lines(read_text(path, MAX_BYTES))
    try:
        periods = lines.count("periods")
        capacities = _read_legs(lines)
        fares = _read_itineraries(lines, capacities)
        check_size(periods, len(fares))
        probabilities = _read_periods(lines, periods, list(fares))
        lines.finish()
    except InputError as error:
        raise type(error)(f"{path}, line {lines.number}: {error}") from None
    return {
        "capacities": list(capacities.values()),
        "incidence": _incidence(list(capacities), list(map(_route, fares))),
        "fares": list(fares.values()),
        "probabilities": probabilities,
    }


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
        _incidence(list(legs), [itinerary.legs for itinerary in itineraries]),
        [itinerary.fare for itinerary in itineraries],
        np.transpose([itinerary.probabilities(network.periods) for itinerary in itineraries]),
        legs=list(legs),
        **criterion,
    )
