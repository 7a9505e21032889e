"""A network cut down to a region, by deleting a job whenever an event would lead out of it.

A region is a finite set of states that stays closed when jobs are taken away. Fewer jobs never
cost more if servers may idle. So whichever job is deleted, the optimum can only fall. At the rim
it is the job whose loss leaves the highest value, which gives away the least.
"""

import math
from typing import NamedTuple

import numpy as np

from lpadp.models.queueing.bounds import Flows
from lpadp.runtime import FloatArray, IndexArray, IntArray, inlined, kernel, record

_STATES_PER_CALL = 250_000
_LARGEST_LIMIT = 8192
"""Even one queue of this length would take millions of sweeps."""
_GROWTH_POWER = 2.3
"""Values grow as the square of the state, and a little faster as the rim moves away."""


@record()
class StateRegion(NamedTuple):
    """The states x ≤ capacities whose bulk, bulks · x, is at most `limit`, and a rim around them.

    States are numbered front by front, where the front of x is depths · x, and the rim is last.
    No event joins two states of one front, and most services lead to an earlier front.
    """

    bulks: IntArray
    limit: int
    rim_limit: int
    capacities: IntArray
    depths: IntArray
    running: IntArray
    """Entry (k, m) counts the ways to fill the queues from k on to a bulk of at most m, as if
    queue k had no capacity."""
    front_starts: IntArray
    places: IndexArray
    """Where each state is within its front, for the states in lexicographic order."""

    def bulk(self, state: IntArray) -> int:
        total = 0
        for queue in range(len(state)):
            total += self.bulks[queue] * state[queue]
        return total

    def front(self, state: IntArray) -> int:
        if self.bulk(state) > self.limit:
            return len(self.front_starts) - 2
        total = 0
        for queue in range(len(state)):
            total += self.depths[queue] * state[queue]
        return total

    def rank(self, state: IntArray) -> int:
        rank, room = 0, self.rim_limit
        for queue in range(len(state)):
            rank += self.running[queue, room]
            room -= self.bulks[queue] * state[queue]
            rank -= self.running[queue, room]
        return rank

    def number(self, state: IntArray) -> int:
        return int(self.front_starts[self.front(state)] + self.places[self.rank(state)])

    def advance(self, state: IntArray) -> None:
        """Change `state` into the next one in lexicographic order."""
        room = self.rim_limit - self.bulk(state)
        for queue in range(len(state) - 1, -1, -1):
            if self.bulks[queue] <= room and state[queue] < self.capacities[queue]:
                state[queue] += 1
                return
            room += self.bulks[queue] * state[queue]
            state[queue] = 0


def _portions(region: StateRegion) -> list[int]:
    """Counts that add up to all the states, each small enough for Ctrl-C to be prompt."""
    whole, rest = divmod(len(region.places), _STATES_PER_CALL)
    return [_STATES_PER_CALL] * whole + [rest]


@kernel
def _place(region: StateRegion, front_sizes: IntArray, state: IntArray, count: int) -> None:
    first = region.rank(state)
    for rank in range(first, first + count):
        front = region.front(state)
        region.places[rank] = front_sizes[front]
        front_sizes[front] += 1
        region.advance(state)


def _depths(flows: Flows) -> IntArray:
    """Each queue lies deeper than those of its neighbours that are nearer the exit."""
    routing = flows.topology.routing
    depths = np.zeros(flows.queues, np.int64)
    for queue in np.argsort(flows.topology.services_left, kind="stable"):
        depths[queue] = 1 + depths[routing[queue] + routing[:, queue] > 0].max(initial=0)
    return depths


class RegionShape:
    """The regions in which a job in each queue takes up the given bulk, one for each limit."""

    def __init__(self, flows: Flows, bulks: IntArray) -> None:
        self.flows, self.bulks = flows, bulks
        self._capacities = flows.topology.capacities
        self._rim = int(bulks[flows.targets[flows.sources < 0]].max())
        self.full_limit = sum(
            map(math.prod, zip(bulks.tolist(), self._capacities.tolist(), strict=True))
        )
        """The limit from which a region holds every state."""

    def _count(self, rim_limit: int) -> tuple[FloatArray, FloatArray]:
        """A region's `running`, and the number of states up to each bulk."""
        running, ways = np.empty((len(self.bulks), rim_limit + 1)), np.ones(rim_limit + 1)
        for queue, bulk in reversed(list(enumerate(self.bulks.tolist()))):
            for offset in range(bulk):
                running[queue, offset::bulk] = np.cumsum(ways[offset::bulk])
            ways = running[queue].copy()
            overflow = (int(self._capacities[queue]) + 1) * bulk
            if overflow <= rim_limit:
                ways[overflow:] -= running[queue, :-overflow]
        return running, ways

    def size(self, limit: int) -> int:
        """The number of states in a region and its rim."""
        return int(self._count(limit + self._rim)[1][-1])

    def limit_for(self, size: float) -> int:
        """The largest limit whose region has at most `size` states. It is negative if none has."""
        sizes = self._count(min(_LARGEST_LIMIT, self.full_limit) + self._rim)[1]
        return int(np.searchsorted(sizes, size, side="right")) - 1 - self._rim

    def region(self, limit: int) -> StateRegion:
        running, sizes = self._count(limit + self._rim)
        depths = _depths(self.flows)
        front_starts = np.zeros(depths.max() * limit + 3, np.int64)
        region = StateRegion(
            bulks=self.bulks,
            limit=limit,
            rim_limit=limit + self._rim,
            capacities=self._capacities,
            depths=depths,
            running=running.astype(np.int64),
            front_starts=front_starts,
            places=np.empty(int(sizes[-1]), np.uint32),
        )
        state = np.zeros_like(depths)
        for count in _portions(region):
            _place(region, front_starts[1:], state, count)
        np.cumsum(front_starts, out=front_starts)
        return region


@record()
class TruncatedNetwork(NamedTuple):
    """Values on it have an entry for each state, then for each one of the rim, and then +inf."""

    sources: IntArray
    targets: IntArray
    rates: FloatArray
    option_rates: FloatArray
    """The total rate of each queue's events, and last that of the arrivals."""
    served: IntArray
    """The queues, server by server."""
    server_starts: IntArray
    unit_costs: FloatArray
    costs: FloatArray
    successors: IndexArray
    """Entry (e, s) is where event e leads from state s. Serving an empty queue leads to +inf."""
    deletions: IndexArray
    """Row s has the states with one job fewer than the rim's state s, padded with state 0."""


@inlined
def _successor(region: StateRegion, state: IntArray, source: int, target: int, here: int) -> int:
    if source >= 0 and state[source] == 0:
        return len(region.places)
    if target >= 0 and state[target] == region.capacities[target]:
        return here
    # A job that would overshoot even the rim is the one deleted.
    leaves = np.int64(source >= 0)
    state[source] -= leaves
    joins = np.int64(target >= 0 and region.bulk(state) + region.bulks[target] <= region.rim_limit)
    state[target] += joins
    successor = region.number(state)
    state[source] += leaves
    state[target] -= joins
    return successor


@inlined
def _without_job(region: StateRegion, state: IntArray, queue: int) -> int:
    if state[queue] == 0:
        return 0
    state[queue] -= 1
    fewer = region.number(state)
    state[queue] += 1
    return fewer


@kernel
def _link(region: StateRegion, cut: TruncatedNetwork, state: IntArray, count: int) -> None:
    inside = len(cut.costs)
    for _ in range(count):
        here = region.number(state)
        if here < inside:
            cut.costs[here] = 0.0
            for queue in range(len(state)):
                cut.costs[here] += cut.unit_costs[queue] * state[queue]
            for event in range(len(cut.rates)):
                source, target = cut.sources[event], cut.targets[event]
                cut.successors[event, here] = _successor(region, state, source, target, here)
        else:
            for queue in range(len(state)):
                cut.deletions[here - inside, queue] = _without_job(region, state, queue)
        region.advance(state)


def truncate(flows: Flows, region: StateRegion) -> TruncatedNetwork:
    inside = int(region.front_starts[-2])
    options = flows.sources % (flows.queues + 1)
    cut = TruncatedNetwork(
        sources=flows.sources,
        targets=flows.targets,
        rates=flows.rates,
        option_rates=np.bincount(options, flows.rates).astype(np.float64),
        served=np.argsort(flows.server_of, kind="stable"),
        server_starts=np.cumsum([0, *np.bincount(flows.server_of)]),
        unit_costs=flows.costs,
        costs=np.empty(inside),
        successors=np.empty((len(flows.rates), inside), np.uint32),
        deletions=np.empty((len(region.places) - inside, flows.queues), np.uint32),
    )
    state = np.zeros(flows.queues, np.int64)
    for count in _portions(region):
        _link(region, cut, state, count)
    return cut


def bytes_per_state(flows: Flows) -> int:
    """A state's entries in one of the tables, its place, its cost and two values."""
    return 4 * max(len(flows.rates), flows.queues) + 4 + 3 * 8


@kernel
def _stretch(
    region: StateRegion,
    values: FloatArray,
    small: StateRegion,
    small_values: FloatArray,
    states: IntArray,
    count: int,
) -> None:
    state, corner = states[0], states[1]
    ratio = small.limit / region.rim_limit
    factor = (region.limit / small.limit) ** _GROWTH_POWER
    for _ in range(count):
        for queue in range(len(state)):
            corner[queue] = state[queue] * small.limit // region.rim_limit
        value = base = small_values[small.number(corner)]
        for queue in range(len(state)):
            corner[queue] += 1
            if small.bulk(corner) <= small.rim_limit and corner[queue] <= small.capacities[queue]:
                rise = small_values[small.number(corner)] - base
                value += rise * (state[queue] * ratio - corner[queue] + 1)
            corner[queue] -= 1
        values[region.number(state)] = factor * value
        region.advance(state)


def first_values(region: StateRegion, smaller: tuple[StateRegion, FloatArray] | None) -> FloatArray:
    """Values to start from: those of a smaller region of the same shape, stretched, or zeros.

    Stretching saves about a third of the sweeps. No proof depends on it.
    """
    values = np.zeros(len(region.places) + 1)
    values[-1] = np.inf
    if smaller is not None:
        states = np.zeros((2, len(region.bulks)), np.int64)
        for count in _portions(region):
            _stretch(region, values, *smaller, states, count)
    return values
