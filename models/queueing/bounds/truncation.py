"""A network cut down to a region, by deleting a job whenever an event would lead out of it.

Fewer jobs never cost more if servers may idle. So whichever job is deleted, the optimum can only
fall. At the rim it is the job whose loss leaves the highest value, which gives away the least.
"""

from typing import NamedTuple

import numpy as np

from lpadp.models.queueing.bounds.flows import Flows
from lpadp.models.queueing.bounds.region import Region, portions
from lpadp.runtime.arrays import FloatArray, IndexArray, IntArray
from lpadp.runtime.compiled import inlined, kernel, record


@record()
class Truncation(NamedTuple):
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
def _successor(region: Region, state: IntArray, source: int, target: int, here: int) -> int:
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
def _without_job(region: Region, state: IntArray, queue: int) -> int:
    if state[queue] == 0:
        return 0
    state[queue] -= 1
    fewer = region.number(state)
    state[queue] += 1
    return fewer


@kernel
def _link(region: Region, cut: Truncation, state: IntArray, count: int) -> None:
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


def truncate(flows: Flows, region: Region) -> Truncation:
    inside = int(region.front_starts[-2])
    options = flows.sources % (flows.queues + 1)
    cut = Truncation(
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
    for count in portions(region):
        _link(region, cut, state, count)
    return cut


def bytes_per_state(flows: Flows) -> int:
    """A state's entries in one of the tables, its place, its cost and two values."""
    return 4 * max(len(flows.rates), flows.queues) + 4 + 3 * 8
