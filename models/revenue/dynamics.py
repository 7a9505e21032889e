"""One period of selling seats, compiled."""

from typing import NamedTuple

from lpadp.mdp.records import NONE, Dynamics, Rule, Values, copy_state
from lpadp.runtime.arrays import FloatArray, IndexArray, IntArray
from lpadp.runtime.compiled import Record, record, signed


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
