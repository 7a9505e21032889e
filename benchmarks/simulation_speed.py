"""Services completed per second under a pre-emptive priority rule, beside SimPy and Ciw.

    python benchmarks/simulation_speed.py

FIFO and greedy policies are timed too.
"""

import random
import time

import ciw
import numpy as np
import simpy

import lpadp
from lpadp.basis import Decay, Polynomial, linear_value
from lpadp.simulation.replications import Replications


def ours(model, policy, seconds=0.5):
    """In a stable network each arrival brings a known number of services."""
    topology = model.topology
    per_step = topology.arrival_rates @ topology.services_left / model.clock_rate
    runs = Replications(model, policy, np.random.default_rng(0), 64)
    while runs.t < 100_000:
        runs.advance(100_000)
    first, began = runs.t, time.perf_counter()
    while time.perf_counter() - began < seconds:
        runs.advance(2**60)
    return per_step * (runs.t - first) * len(runs.states) / (time.perf_counter() - began)


def successors(topology):
    return [int(row.argmax()) if row.any() else None for row in topology.routing]


def with_simpy(topology, duration):
    """One process for each server, with no objects for jobs: the fastest form that we found."""
    environment, following = simpy.Environment(), successors(topology)
    rates, lengths = topology.service_rates.tolist(), [0] * len(following)
    places = [queue.server for queue in topology.queues]
    servers, serving, services = {}, {}, 0

    def join(queue):
        lengths[queue] += 1
        name = places[queue]
        if queue > serving[name] and servers[name] is not environment.active_process:
            servers[name].interrupt()

    def serve(name, queues):
        nonlocal services
        while True:
            serving[name] = queue = next((q for q in queues if lengths[q]), -1)
            try:
                if queue < 0:
                    yield environment.event()
                yield environment.timeout(random.expovariate(rates[queue]))
            except simpy.Interrupt:
                continue
            lengths[queue] -= 1
            services += 1
            if following[queue] is not None:
                join(following[queue])

    def arrive(queue, rate):
        while True:
            yield environment.timeout(random.expovariate(rate))
            join(queue)

    for name, queues in topology.servers.items():
        servers[name] = environment.process(serve(name, queues[::-1]))
    for queue in np.flatnonzero(topology.arrival_rates).tolist():
        environment.process(arrive(queue, float(topology.arrival_rates[queue])))
    began = time.perf_counter()
    environment.run(duration)
    return services / (time.perf_counter() - began)


def with_ciw(topology, duration):
    """A job changes its class after each service, and its class gives its route."""
    names, servers, following = topology.names, list(topology.servers), successors(topology)
    places = [servers.index(queue.server) for queue in topology.queues]
    classes = [*names, "done"]
    after = {n: "done" if k is None else names[k] for n, k in zip(names, following, strict=True)}
    changes = {a: {b: float(b == after.get(a, "done")) for b in classes} for a in classes}
    nodes, exponential = range(len(servers)), ciw.dists.Exponential
    arrivals, services, routing = {}, {}, {}
    for name, queue, place in zip(classes, [*topology.queues, None], [*places, -1], strict=True):
        rate = queue.arrival_rate if queue else 0
        arrivals[name] = [exponential(rate) if rate and n == place else None for n in nodes]
        services[name] = [exponential(queue.service_rate if queue else 1.0) for _ in nodes]
        routing[name] = [[float(n == place) for n in nodes] for _ in nodes]
    priorities = {name: len(names) - rank for rank, name in enumerate(classes)}
    network = ciw.create_network(
        arrival_distributions=arrivals,
        service_distributions=services,
        routing=routing,
        number_of_servers=[1] * len(servers),
        class_change_matrices=[changes] * len(servers),
        priority_classes=(priorities, ["resample"] * len(servers)),
    )
    simulation, began = ciw.Simulation(network), time.perf_counter()
    simulation.simulate_until_max_time(duration)
    seconds = time.perf_counter() - began
    return len(simulation.get_all_records(only=["service"])) / seconds


def stable_greedy(model, basis):
    """Greedy on Σ (x + 10)², like max-pressure. Zero weights cost as much time as any others."""
    weights = np.zeros(len(basis.terms(model.dimension)))
    states = np.random.default_rng(0).geometric(0.3, (1000, model.dimension)) - 1
    quadratic = Polynomial(2)(states)
    fit = np.linalg.lstsq(quadratic, ((states + 10) ** 2).sum(axis=1))[0]
    weights[: len(fit)] = fit
    return lpadp.greedy(model, linear_value(basis, weights, model.dimension))


if __name__ == "__main__":
    for name in ("four-queue", "reentrant-6", "reentrant-21"):
        model = lpadp.load(name)
        topology = model.topology
        duration = 100_000 / (topology.arrival_rates @ topology.services_left)
        peers = with_simpy(topology, duration), with_ciw(topology, duration / 10)
        rule = ours(model, model.priority(topology.names[::-1]))
        print(f"{name}: SimPy {peers[0]:,.0f}, Ciw {peers[1]:,.0f}")
        print(f"  priority {rule:,.0f}, {rule / max(peers):.0f} times the faster peer")
        print(f"  FIFO {ours(model, model.heuristics()['fifo']):,.0f}")
        decaying = Polynomial(1) + Decay(0.6)
        for basis in (Polynomial(2), Polynomial(2) + decaying * decaying):
            print(f"  greedy on {basis} {ours(model, stable_greedy(model, basis)):,.0f}")
