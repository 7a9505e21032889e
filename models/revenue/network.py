"""The network revenue management model, and one period of it, compiled."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp import Step
from lpadp.alp import AlpSuggestion, PyomoOracle, Visits
from lpadp.basis import Polynomial
from lpadp.mdp import (
    NONE,
    Box,
    Criterion,
    Dynamics,
    Method,
    Model,
    Policy,
    Rule,
    Stored,
    Values,
    copy_state,
)
from lpadp.models.revenue.affine import solve_compact
from lpadp.models.revenue.prices import BidPricePolicy, SeatValue, first_come
from lpadp.models.revenue.separable import fits, solve_piecewise_linear
from lpadp.models.revenue.subnetworks import solve_subnetworks
from lpadp.runtime import (
    BoolArray,
    FloatArray,
    IndexArray,
    InputError,
    IntArray,
    ModelError,
    Record,
    TooLargeError,
    as_floats,
    as_integers,
    kernel_ready,
    record,
    scratch,
    signed,
    whole_number,
)

if TYPE_CHECKING:
    import networkx

MAX_PROBABILITIES = 20_000_000
"""The limit on periods × itineraries."""
MAX_SEATS = 10**9
ROUNDING = 1e-6
"""How far above 1 a period's probabilities may sum. They are then scaled down."""
_ARRAYS = ("capacities", "incidence", "fares", "probabilities")


@record(Dynamics)
class Bookings(NamedTuple):
    """Option 2j refuses itinerary j and option 2j + 1 accepts it. Outcome j is its sale.

    Accepting is always available, and sells nothing when a leg is full.
    """

    fares: FloatArray
    probabilities: FloatArray
    request_ends: FloatArray
    """(periods, itineraries): where each request's slot of [0, 1) ends."""
    legs: IndexArray
    """(itineraries, longest route): each one's legs, padded."""
    deltas: IntArray
    """−1 for each leg, and 0 for the padding."""
    period: IntArray
    """(1,): the open time."""
    seats: IntArray
    """The open state."""

    def parts(self) -> int:
        return len(self.fares)

    def open(self, state: IntArray, t: int) -> None:
        self.period[0] = min(t, len(self.probabilities) - 1)
        copy_state(state, self.seats)

    def options(self, state: IntArray, part: int) -> tuple[int, int]:
        return 2 * part, 2 * part + 2

    def label(self, state: IntArray, option: int, entry: int) -> int:
        return option & 1

    def option_cost(self, option: int) -> float:
        if not option & 1:
            return 0.0
        return float(-self.fares[option >> 1] * self.chance(self.seats, option >> 1))

    def outcomes(self, option: int) -> tuple[int, int]:
        return option >> 1, (option + 1) >> 1

    def has_seats(self, state: IntArray, itinerary: int) -> bool:
        free = True
        for entry in range(self.legs.shape[1]):
            free &= state[self.legs[itinerary, entry]] + self.deltas[itinerary, entry] >= 0
        return free

    def chance(self, state: IntArray, outcome: int) -> float:
        if not self.has_seats(state, outcome):
            return 0.0
        return float(self.probabilities[self.period[0], outcome])

    def move(self, state: IntArray, outcome: int) -> float:
        for entry in range(self.legs.shape[1]):
            state[self.legs[outcome, entry]] += self.deltas[outcome, entry]
        return 0.0

    def rise(self, values: Values, state: IntArray, t: int, here: float, outcome: int) -> float:
        return values.shift(state, t, self.legs[outcome], self.deltas[outcome])

    def anchor(self, values: Values, state: IntArray, t: int) -> float:
        return 0.0

    def follow(self, values: Values, state: IntArray, outcome: int) -> None:
        for entry in range(self.legs.shape[1]):
            leg = signed(self.legs[outcome, entry])
            values.place(leg, state[leg])

    def draw(
        self: Record, rule: Rule, state: IntArray, t: int, memory: IntArray, uniform: float
    ) -> tuple[float, int]:
        """The same number gives the same request under every policy, and only it is decided."""
        ends, request = self.request_ends[self.period[0]], 0
        for itinerary in range(len(ends)):
            request += ends[itinerary] <= uniform
        if request == len(ends) or not self.has_seats(state, request):
            return 0.0, NONE
        if rule.choose(self, state, t, memory, request) & 1:
            return -self.fares[request], request
        return 0.0, NONE


def check_size(periods: int, itineraries: int) -> None:
    if periods * itineraries > MAX_PROBABILITIES:
        raise TooLargeError(
            f"{periods:,} periods × {itineraries:,} itineraries is over the limit "
            f"of {MAX_PROBABILITIES:,}"
        )


def _as_incidence(incidence: ArrayLike, legs: int, itineraries: int) -> BoolArray:
    matrix = as_integers(incidence, "incidence")
    if matrix.shape != (legs, itineraries):
        raise InputError(
            f"incidence must have shape (legs, itineraries) = {(legs, itineraries)}, "
            f"not {matrix.shape}"
        )
    if not np.isin(matrix, (0, 1)).all():
        raise InputError("incidence must hold only 0 and 1: a sale takes one seat on each leg")
    if not matrix.any(axis=0).all():
        raise InputError(f"itinerary {np.argmin(matrix.any(axis=0))} uses no leg")
    return matrix.astype(np.bool_)


def _as_probabilities(given: ArrayLike, itineraries: int, horizon: int | None) -> FloatArray:
    table = as_floats(given, "probabilities")
    if table.shape == (itineraries,):
        if horizon is None:
            raise InputError("probabilities that do not vary with time need a horizon")
        check_size(whole_number("horizon", horizon), itineraries)
        table = np.tile(table, (int(horizon), 1))
    if table.shape[1:] != (itineraries,) or not len(table):
        raise InputError(
            f"probabilities must have shape (periods, {itineraries}), not {table.shape}"
        )
    check_size(*table.shape)
    if table.min() < 0:
        raise InputError(f"probabilities cannot be negative, but one is {table.min():g}")
    totals = table.sum(axis=1)
    if totals.max() > 1 + ROUNDING:
        raise InputError(
            f"the probabilities of period {totals.argmax()} sum to {totals.max():.7g}, but at "
            "most one request arrives in a period; use more, shorter periods"
        )
    # A table that was scaled once is left as it is, so that a saved model comes back the same.
    return kernel_ready(table / np.where(totals > 1 + 1e-14, totals, 1)[:, None], np.float64)


class NetworkRevenue(Model):
    """Sell seats on legs to requests for itineraries, for the most revenue before departure.

    In period t a request for itinerary j arrives with probability `probabilities[t, j]`, and at
    most one arrives. A sale earns `fares[j]` and takes a seat on each leg i with
    `incidence[i, j]` = 1. The state is the seats left, and the action says for each itinerary
    whether to accept it. A request that finds a leg full is lost, whatever the action says.

    Probabilities of shape (itineraries,) hold for `horizon` periods. With a table, a shorter
    `horizon` keeps its first periods. `legs` gives the legs names.
    """

    name = "network revenue"
    sense = "max"
    part_noun = "itinerary"
    varies_with_time = True
    action_type = np.bool_
    box: Box
    saved_as = "network-revenue"
    saved_kinds = (SeatValue, BidPricePolicy)

    def __init__(
        self,
        capacities: ArrayLike,
        incidence: ArrayLike,
        fares: ArrayLike,
        probabilities: ArrayLike,
        *,
        legs: Sequence[str] | None = None,
        discount: float | None = None,
        horizon: int | None = None,
        criterion: str | None = None,
    ) -> None:
        self.capacities = as_integers(capacities, "capacities").copy()
        self.fares = as_floats(fares, "fares").copy()
        for name, array in (("capacities", self.capacities), ("fares", self.fares)):
            if array.ndim != 1 or not len(array):
                raise InputError(f"{name} must be a list of numbers, not of shape {array.shape}")
            if array.min() < 0:
                raise InputError(f"{name} cannot be negative, but one is {array.min():g}")
        if self.capacities.max() > MAX_SEATS:
            raise TooLargeError(f"a leg may have at most {MAX_SEATS:,} seats")
        self.parts, self.action_shape = len(self.fares), self.fares.shape
        self.incidence = _as_incidence(incidence, len(self.capacities), self.parts)
        table = _as_probabilities(probabilities, self.parts, horizon)
        self.start = self.capacities
        numbered = [f"leg_{leg}" for leg in range(self.dimension)]
        self._legs = numbered if legs is None else list(map(str, legs))
        if not len(self._legs) == len(set(self._legs)) == self.dimension:
            raise InputError(f"legs must hold {self.dimension} different names")
        self.box = Box(np.zeros_like(self.start), self.capacities)
        self.uses = np.nonzero(self.incidence.T)
        """The itinerary and the leg of each entry of the incidence, sorted by itinerary."""
        requests = table.sum(axis=0)
        requests *= (self.capacities[:, None] >= self.incidence).all(axis=0)  # Or it never sells.
        self.typical_fare = float(requests @ self.fares / max(requests.sum(), 1e-300)) or 1.0
        """The unit of money inside the solvers."""

        longest = self.incidence.sum(axis=0).max()
        routes = np.argsort(~self.incidence.T, axis=1, kind="stable")[:, :longest]
        used = np.take_along_axis(self.incidence.T, routes, axis=1)
        self._bookings = Bookings(
            self.fares,
            table,
            table.cumsum(axis=1),
            kernel_ready(routes, np.uint32),
            kernel_ready(np.where(used, -1, 0), np.int64),
            period=np.zeros(0, np.int64),
            seats=np.zeros(0, np.int64),
        )
        self.criterion = Criterion.of(horizon=len(table)).overridden(discount, horizon, criterion)
        self.check_criterion()

    @property
    def probabilities(self) -> FloatArray:
        """(periods, itineraries), up to the horizon."""
        return self._bookings.probabilities[: self.horizon]

    @property
    def periods(self) -> int:
        """The number of selling periods."""
        return len(self.probabilities)

    @property
    def present_fares(self) -> FloatArray:
        """(periods, itineraries): each fare, discounted to the start."""
        return np.outer(self.discount ** np.arange(self.periods), self.fares)

    def methods(self) -> dict[str, Method]:
        """The best first. That is "affine" only where tables by leg would be too large."""
        tabled: dict[str, Method] = {
            "subnetworks": solve_subnetworks,
            "piecewise-linear": solve_piecewise_linear,
        }
        linear: dict[str, Method] = {
            "affine": partial(solve_compact, "affine"),
            "deterministic": partial(solve_compact, "deterministic"),
        }
        return tabled | linear if fits(self) else linear | tabled

    def smaller_copy(self, max_states: int) -> tuple["NetworkRevenue", str]:
        """The network with its seats and its demand scaled down alike."""
        share, seats = 1.0, self.capacities
        while np.prod(seats + 1.0) > max_states and seats.max() > 1:
            share *= 0.95
            seats = np.ceil(share * self.capacities).astype(np.int64)
        demand = self.probabilities * (seats.sum() / max(self.capacities.sum(), 1))
        copy = NetworkRevenue(seats, self.incidence, self.fares, demand, discount=self.discount)
        return copy, f"{tuple(seats.tolist())} seats, and demand scaled down to match"

    def heuristics(self) -> dict[str, Policy]:
        """First come, first served, and the bid prices of the deterministic LP."""
        fixed_prices = solve_compact("deterministic", self).policy
        return {"first-come": first_come(self), "fixed-prices": fixed_prices}

    def oracle(self) -> PyomoOracle:
        return PyomoOracle(self._selling_step)

    def _selling_step(self, m: Any, t: int) -> Step:
        """One period as a MIP. It accepts only what has seats, as all else is a refusal anyway."""
        import pyomo.environ as pyo

        capacities, chances = self.capacities.tolist(), self.probabilities[t].tolist()
        m.seats = pyo.Var(
            range(self.dimension), domain=pyo.Integers, bounds=lambda m, i: (0, capacities[i])
        )
        m.accept = pyo.Var(range(self.parts), domain=pyo.Binary)
        m.has_seat = pyo.ConstraintList()
        outcomes: list[tuple[Any, Any, Any]] = [(max(1 - sum(chances), 0.0), m.seats, 0)]
        for j, route in enumerate(self.incidence.T):
            left = list(m.seats.values())
            for leg in route.nonzero()[0].tolist():
                m.has_seat.add(m.accept[j] <= m.seats[leg])
                left[leg] = m.seats[leg] - m.accept[j]
            outcomes.append((chances[j], left, float(self.fares[j]) * m.accept[j]))
        return Step(state=m.seats, action=m.accept, outcomes=outcomes)

    def suggest_alp(self) -> AlpSuggestion:
        return AlpSuggestion(Polynomial(1), Visits())

    def dynamics(self) -> AbstractContextManager[Record]:
        period, seats = scratch(1, np.int64), scratch(self.dimension, np.int64)
        return nullcontext(self._bookings._replace(period=period, seats=seats))

    def same_dynamics(self, other: Model) -> bool:
        """The other's horizon must be as long, since its policies' tables end there."""
        if not isinstance(other, NetworkRevenue) or other.periods < self.periods:
            return False
        pairs = zip(self._data(), other._data(), strict=True)
        return all(ours is theirs or np.array_equal(ours, theirs) for ours, theirs in pairs)

    def _data(self) -> tuple[ArrayLike, ...]:
        return self.capacities, self.incidence, self.fares, self._bookings.probabilities

    def stored(self) -> dict[str, Any]:
        return {**dict(zip(_ARRAYS, self._data(), strict=True)), "legs": self._legs}

    @classmethod
    def restored(cls, stored: Stored, **criterion: Any) -> Self:
        return cls(*map(stored.array, _ARRAYS), legs=stored.texts("legs"), **criterion)

    @property
    def coordinate_names(self) -> Sequence[str]:
        return self._legs

    @property
    def part_names(self) -> Sequence[str]:
        routes = ("+".join(np.array(self._legs)[used]) for used in self.incidence.T)
        fares = zip(routes, self.fares.tolist(), strict=True)
        return [f"{number}: {route} at {fare:g}" for number, (route, fare) in enumerate(fares)]

    def part_coordinates(self, part: int) -> Sequence[int]:
        return np.flatnonzero(self.incidence[:, part]).tolist()

    def graph(self) -> "networkx.Graph[int]":
        import networkx

        shared = (self.incidence * self.probabilities.sum(axis=0)) @ self.incidence.T
        rows = list(zip(self._legs, self.capacities, shared.diagonal(), strict=True))
        graph: networkx.Graph[int] = networkx.Graph(
            caption="Each leg's seats and expected requests. Two legs are joined where an "
            "itinerary uses both, more thickly the more requests they share.",
            table=(["leg", "seats", "expected requests"], rows),
        )
        for leg, (name, seats, demand) in enumerate(rows):
            graph.add_node(leg, label=[name, f"{seats} seats", f"demand {demand:.3g}"])
        links = np.triu(shared, 1)
        widths = 0.5 + 4 * links / (links.max() or 1)
        for one, other in np.argwhere(links).tolist():
            graph.add_edge(one, other, width=widths[one, other], colour="#8fb8d4")
        # A hub's legs in and legs out read best as two rows.
        if 1 < len(graph) <= 16 and networkx.is_connected(graph) and networkx.is_bipartite(graph):
            for row, side in enumerate(sorted(map(sorted, networkx.bipartite.sets(graph)))):
                for place, leg in enumerate(side):
                    graph.nodes[leg]["pos"] = ((place + 0.5) / len(side), -row)
        return graph

    def option_texts(self, states: IntArray, labels: IntArray) -> list[str]:
        return ["accept" if label else "refuse" for label in labels[:, 0].tolist()]

    def check_criterion(self) -> None:
        periods = len(self._bookings.probabilities)
        if self.horizon is None:
            raise ModelError(f"selling ends after {periods} periods, so the horizon is finite")
        if self.horizon > periods:
            raise ModelError(f"the horizon is {self.horizon}, but demand has {periods} periods")
