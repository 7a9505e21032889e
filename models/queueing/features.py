"""Features for a network's value function.

Far from the boundary the value is near a quadratic. What a quadratic misses is the cost of a
server that runs out of work, which grows with the jobs elsewhere and fades with its own work.
"""

from itertools import combinations

from lpadp.basis import Atom, Basis, multiply
from lpadp.improvement import interactions, ladder, quadratic
from lpadp.models.queueing.topology import Topology

Term = tuple[Atom, ...]

_MOST_PAIRED_SERVERS = 3
_MOST_FOR_PRODUCTS = 300
"""Servers × queues."""


def _starvation(topology: Topology, ratio: float) -> list[Term]:
    """ratio^(a server's work, counted in its longest jobs), alone and times each length."""
    fades = []
    for queues in topology.servers.values():
        work = topology.service_rates[queues].min() / topology.service_rates[queues]
        shares = zip(queues, work.tolist(), strict=True)
        fades.append(tuple(Atom.decay(queue, ratio**share) for queue, share in shares))
    count = len(topology.queues)
    if len(fades) * count > _MOST_FOR_PRODUCTS:
        return fades
    lengths = [(Atom.power(queue),) for queue in range(count)]
    products = [multiply(fade, length) for fade in fades for length in lengths]
    # Long products slow every step of a simulation, so only a few servers are paired.
    pairs = combinations(fades, 2) if len(fades) <= _MOST_PAIRED_SERVERS else ()
    return fades + products + [multiply(*pair) for pair in pairs]


def network_bases(topology: Topology) -> list[Basis]:
    """Ever richer bases, none of which grows faster than a quadratic."""
    count = len(topology.queues)
    lengths = set(map(Atom.power, range(count)))

    def products(order: int, *ratios: float) -> list[Term]:
        shapes = [[Atom.power(q), *(Atom.decay(q, r) for r in ratios)] for q in range(count)]
        return [term for term in interactions(shapes, order) if len(lengths & set(term)) <= 2]

    first = quadratic(count) + products(1, 0.5) + _starvation(topology, 0.5)
    return ladder(
        [
            ("quadratic with starvation terms", first),
            ("pairs of decays", products(1, 0.2, 0.8, 0.93) + products(2, 0.5)),
            ("slow starvation terms", _starvation(topology, 0.8)),
            ("pairs of slow decays", products(2, 0.5, 0.85)),
            ("triples of decays", products(3, 0.5) + products(3, 0.85)),
        ]
    )
