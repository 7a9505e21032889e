"""Random small networks, and their optima by brute force from the queues' own descriptions."""

import itertools

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from hypothesis import strategies as st

from lpadp.models.queueing import QueueingNetwork
from lpadp.runtime.time_limits import Budget


def queue(name, server, service_rate, arrival_rate=0.0, **more):
    return dict(
        name=name, server=server, service_rate=service_rate, arrival_rate=arrival_rate, **more
    )


@st.composite
def networks(draw, most_queues=3, most_servers=2, capacities=(None,), loads=(0.2, 0.45)):
    """Any routes, feedback included, with costs that may be zero and queues that may be unfed."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    count = draw(st.integers(2, most_queues))
    routing = rng.random((count, count)) * (rng.random((count, count)) < 0.4)
    routing *= rng.uniform(0.3, 0.95, (count, 1)) / np.maximum(routing.sum(1, keepdims=True), 1e-9)
    arrivals = rng.uniform(0.2, 1, count) * ((rng.random(count) < 0.5) | (np.arange(count) == 0))
    servers, rates = rng.integers(0, most_servers, count), rng.uniform(1, 4, count)
    work = np.linalg.solve(np.eye(count) - routing.T, arrivals) / rates
    arrivals *= rng.uniform(*loads) / np.bincount(servers, work).max()
    queues = [
        queue(
            f"q{i}",
            f"s{servers[i]}",
            rates[i],
            arrivals[i],
            next={f"q{j}": routing[i, j] for j in np.flatnonzero(routing[i])},
            holding_cost=float(rng.choice([0, 0.5, 1, 2, 7], p=[0.1, 0.2, 0.3, 0.2, 0.2])),
            capacity=draw(st.sampled_from(capacities)),
        )
        for i in range(count)
    ]
    return QueueingNetwork(queues, idling=draw(st.booleans()))


def decisions(network, states):
    """For each joint decision: the states that allow it, and its (rate, change) events."""
    queues = network.topology.queues
    unit = dict(zip([q.name for q in queues], np.eye(len(queues), dtype=int), strict=True))
    by_server = [
        [i for i, q in enumerate(queues) if q.server == s] for s in {q.server for q in queues}
    ]
    for choice in itertools.product(*([*served, None] for served in by_server)):
        allowed = np.ones(len(states), bool)
        events = [(q.arrival_rate, unit[q.name]) for q in queues]
        for served, i in zip(by_server, choice, strict=True):
            if i is None:
                allowed &= network.idling | ~states[:, served].any(axis=1)
                continue
            allowed &= states[:, i] > 0
            q = queues[i]
            events += [(q.service_rate * p, unit[to] - unit[q.name]) for to, p in q.next.items()]
            events.append((q.service_rate * (1 - sum(q.next.values())), -unit[q.name]))
        yield allowed, events


def grid(shape):
    return np.indices(shape).reshape(len(shape), -1).T


def optimum(network, length=None):
    """The optimal average cost, by policy iteration. Queues with no capacity get `length`."""
    shape = [(q.capacity or length) + 1 for q in network.topology.queues]
    states = grid(shape)
    costs, count = states @ network.topology.holding_costs, len(states)
    generators, barred = [], []
    for allowed, events in decisions(network, states):
        generator = scipy.sparse.csr_array((count, count))
        for rate, change in events:
            rows = np.flatnonzero(((states + change >= 0) & (states + change < shape)).all(axis=1))
            columns = np.ravel_multi_index((states[rows] + change).T, shape)
            moves = scipy.sparse.csr_array(
                (np.full(len(rows), rate), (rows, columns)), (count, count)
            )
            generator += moves - scipy.sparse.diags_array(moves.sum(axis=1))
        generators.append(generator)
        barred.append(np.where(allowed, 0, np.inf))
    stacked, barred = scipy.sparse.vstack(generators, format="csr"), np.array(barred)
    # A tiny interest rate stands in for the average, so a policy may have several closed classes.
    interest, here = 1e-8, np.arange(count)
    policy = barred.argmin(axis=0)
    for _ in range(100):
        system = interest * scipy.sparse.eye_array(count) - stacked[policy * count + here]
        values = scipy.sparse.linalg.spsolve(system.tocsc(), costs, permc_spec="MMD_AT_PLUS_A")
        drifts = (stacked @ (values - values[0])).reshape(barred.shape) + barred
        better = drifts.min(axis=0) < drifts[policy, here] - 1e-5
        if not better.any():
            break
        policy = np.where(better, drifts.argmin(axis=0), policy)
    return interest * values[0]


class Ticks(Budget):
    """A clock that moves by a second whenever it is read, and may press Ctrl-C at a set time."""

    def __init__(self, limit, interrupt_at=None):
        super().__init__(limit)
        self._ticks, self._interrupt_at = 0, interrupt_at

    @property
    def elapsed(self):
        self._ticks += 1
        if self._ticks == self._interrupt_at:
            raise KeyboardInterrupt
        return self._ticks
