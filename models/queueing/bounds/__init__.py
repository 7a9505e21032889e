"""Proved lower bounds on the average cost, and the view of a network that the proofs share.

docs/queueing-bounds.md has the arguments.
"""

from typing import TYPE_CHECKING

import numpy as np

from lpadp.mdp import UNBOUNDED

if TYPE_CHECKING:
    from lpadp.models.queueing.network import QueueingNetwork

ROUNDING = 1e-12
"""An allowance for floating-point error, relative to the sizes of a sum's terms."""


class Flows:
    """Event e moves a job from `sources[e]` to `targets[e]`, where −1 is the outside.

    Steps in which nothing moves do not change the average cost. So the rates are those of the
    slowest clock that the network allows. Costs are in units of the largest, `cost_unit`.
    """

    def __init__(self, network: "QueueingNetwork") -> None:
        self.topology = topology = network.topology
        self.queues, self.servers, self.idling = network.dimension, network.parts, network.idling
        self.is_unbounded = bool((topology.capacities == UNBOUNDED).all())
        self.cost_unit = float(topology.holding_costs.max()) or 1.0
        self.costs = topology.holding_costs / self.cost_unit
        self.server_of = np.empty(self.queues, np.int64)
        for server, served in enumerate(topology.servers.values()):
            self.server_of[served] = server
        sources, targets = np.array(network.routes, np.int64).T
        moves = sources != targets
        self.sources, self.targets = sources[moves], targets[moves]
        speed_up = network.clock_rate / topology.least_clock_rate
        self.rates = network.table.probabilities[moves] * speed_up
