"""Random queueing networks, for judging policies on instances that nothing was tuned to."""

import numpy as np

from lpadp.models.queueing import QueueingNetwork
from lpadp.models.queueing.topology import Topology


def random_network(count: int, seed: int) -> QueueingNetwork:
    """Two chains with feedback over count // 3 + 1 servers, each loaded to 0.7–0.95."""
    rng = np.random.default_rng([count, seed])
    servers = count // 3 + 1
    spare = rng.integers(servers, size=count - 2 * servers)
    owners = rng.permutation([*range(servers), *range(servers), *spare])
    queues = []
    for chain in np.array_split(np.arange(count), 2):
        for queue in chain:
            routes = {f"q{rng.integers(chain[0], queue + 1)}": 0.1}
            if queue < chain[-1]:
                routes[f"q{queue + 1}"] = 0.85
            queues.append(
                {
                    "name": f"q{queue}",
                    "server": f"s{owners[queue]}",
                    "arrival_rate": float(queue == chain[0]),
                    "service_rate": rng.uniform(1, 4),
                    "holding_cost": rng.uniform(1, 5),
                    "next": routes,
                }
            )
    loads = Topology(queues).loads()
    speedups = {server: load / rng.uniform(0.7, 0.95) for server, load in loads.items()}
    for queue in queues:
        queue["service_rate"] *= speedups[queue["server"]]
    network = QueueingNetwork(queues)
    network.name = f"random-{count}-{seed}"
    return network
