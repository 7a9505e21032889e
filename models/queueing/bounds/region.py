"""Finite sets of states, which stay closed when jobs are taken away, and their numbering."""

import math
from typing import NamedTuple

import numpy as np

from lpadp.models.queueing.bounds.flows import Flows
from lpadp.runtime.arrays import FloatArray, IndexArray, IntArray
from lpadp.runtime.compiled import kernel, record

_STATES_PER_CALL = 250_000
_LARGEST_LIMIT = 8192
"""Even one queue of this length would take millions of sweeps."""


@record()
class Region(NamedTuple):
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


def portions(region: Region) -> list[int]:
    """Counts that add up to all the states, each small enough for Ctrl-C to be prompt."""
    whole, rest = divmod(len(region.places), _STATES_PER_CALL)
    return [_STATES_PER_CALL] * whole + [rest]


@kernel
def _place(region: Region, front_sizes: IntArray, state: IntArray, count: int) -> None:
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


class Shape:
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

    def region(self, limit: int) -> Region:
        running, sizes = self._count(limit + self._rim)
        depths = _depths(self.flows)
        front_starts = np.zeros(depths.max() * limit + 3, np.int64)
        region = Region(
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
        for count in portions(region):
            _place(region, front_starts[1:], state, count)
        np.cumsum(front_starts, out=front_starts)
        return region
