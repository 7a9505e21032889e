"""The queueing network as a model."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from lpadp.alp import AlpSuggestion, Geometric
from lpadp.basis import Atom, Basis, Polynomial, multiply
from lpadp.formats import Fields, Instance, Positive
from lpadp.mdp import (
    Bound,
    Box,
    CompiledPolicy,
    Criterion,
    Event,
    EventModel,
    Model,
    Option,
    Stored,
)
from lpadp.models.queueing.bounds import Flows
from lpadp.models.queueing.rules import FifoPolicy, IndexPolicy
from lpadp.models.queueing.topology import Queue, Topology
from lpadp.runtime import (
    Budget,
    InputError,
    IntArray,
    ModelError,
    Overloaded,
    positive_number,
    suggestion,
)

if TYPE_CHECKING:
    import networkx

    from lpadp.improvement import Hints

IDLE = OUTSIDE = -1
_DRAWING_ATTRIBUTES = ("pos", "label", "color", "colour", "size", "shape", "subset", "layer")
_MOST_PAIRED_SERVERS = 3
_MOST_FOR_PRODUCTS = 300
"""Servers × queues."""

Term = tuple[Atom, ...]


class QueueingNetwork(EventModel):
    """The state is the queue lengths. An action gives each server a non-empty queue, or −1.

    A step holds at most one arrival or completion, each with probability rate / clock_rate.
    An arrival to a full queue is lost, and a job whose next queue is full stays where it is.
    With `idling=False`, a server that has work must take some. The default criterion is average.
    """

    name = "network"
    part_noun = "server"
    saved_as = "queueing-network"
    saved_kinds = (IndexPolicy, FifoPolicy)

    def __init__(
        self,
        queues: Sequence[Queue | Mapping[str, Any]],
        *,
        idling: bool = True,
        clock_rate: float | None = None,
        discount: float | None = None,
        horizon: int | None = None,
        criterion: str | None = None,
    ) -> None:
        self.topology = topology = Topology(queues)
        self.idling = idling
        least = topology.least_clock_rate
        self.clock_rate = least if clock_rate is None else positive_number("clock_rate", clock_rate)
        if self.clock_rate < least * (1 - 1e-12):
            raise ModelError(
                f"clock_rate is {clock_rate}, but must be at least {least:.10g}: "
                "all arrival rates plus each server's fastest service rate"
            )
        self.routes: list[tuple[int, int]] = []
        """Each event's source and target queue, in the event table's order."""
        servers = [
            [*map(self._service, served), Option(IDLE, last_resort=not idling)]
            for served in topology.servers.values()
        ]
        arrivals = [
            self._event(rate, OUTSIDE, queue)
            for queue, rate in enumerate(topology.arrival_rates)
            if rate
        ]
        super().__init__(
            Box(np.zeros_like(topology.capacities), topology.capacities),
            servers,
            arrivals,
            topology.holding_costs,
            Criterion("average").overridden(discount, horizon, criterion),
        )
        self.check_criterion()

    def _event(self, rate: float, source: int, target: int) -> Event:
        self.routes.append((source, target))
        change = {} if source == target else {source: -1, target: 1}
        change.pop(OUTSIDE, None)
        return Event(min(rate / self.clock_rate, 1.0), change)

    def _service(self, queue: int) -> Option:
        topology = self.topology
        shares = {
            int(t): topology.routing[queue, t] for t in np.flatnonzero(topology.routing[queue])
        }
        shares[OUTSIDE] = topology.leaving[queue]
        rate = topology.service_rates[queue]
        events = [self._event(rate * p, queue, target) for target, p in shares.items() if p]
        return Option(queue, events, needs=queue)

    @classmethod
    def from_graph(cls, graph: "networkx.DiGraph[Any]", **options: Any) -> "QueueingNetwork":
        """A network whose queues are the nodes, with a `Queue`'s fields as their attributes.

        An edge routes jobs with its `probability`, which a node's only edge may leave at 1.
        """
        if not graph.is_directed() or graph.is_multigraph():
            raise InputError("a network's graph must be a networkx.DiGraph")
        queues = []
        for node, attributes in graph.nodes(data=True):
            edges = graph.adj[node]
            for target, edge in edges.items():
                if "probability" not in edge and (len(edges) > 1 or "weight" in edge):
                    raise InputError(f"the edge from {node!r} to {target!r} needs a 'probability'")
            routes = {str(target): edge.get("probability", 1.0) for target, edge in edges.items()}
            # Graphs also carry what is for drawing, such as positions.
            fields = {k: v for k, v in attributes.items() if k not in _DRAWING_ATTRIBUTES}
            queues.append({**fields, "name": str(node), "next": routes})
        return cls(queues, **options)

    def check_criterion(self) -> None:
        topology, kind = self.topology, self.criterion.kind
        if kind == "average":
            topology.check_stable(self.idling)
        elif kind == "total" and (topology.arrival_rates * topology.holding_costs).any():
            raise ModelError("arrivals never stop, so the total cost is infinite")

    def within(self, box: Box) -> Self:
        smaller = super().within(box)
        smaller.topology = self.topology.with_capacities(box.upper)
        return smaller

    def same_dynamics(self, other: Model) -> bool:
        has_our_routes = isinstance(other, QueueingNetwork) and other.routes == self.routes
        return has_our_routes and super().same_dynamics(other)

    def stored(self) -> dict[str, Any]:
        queues = [queue.model_dump() for queue in self.topology.queues]
        return {"queues": queues, "idling": self.idling, "clock_rate": self.clock_rate}

    @classmethod
    def restored(cls, stored: Stored, **criterion: Any) -> Self:
        idling, clock_rate = stored.get("idling", bool), stored.number("clock_rate")
        return cls(stored.get("queues", list), idling=idling, clock_rate=clock_rate, **criterion)

    @property
    def coordinate_names(self) -> Sequence[str]:
        return self.topology.names

    @property
    def part_names(self) -> Sequence[str]:
        return list(self.topology.servers)

    def part_coordinates(self, part: int) -> Sequence[int]:
        return list(self.topology.servers.values())[part]

    def graph(self) -> "networkx.DiGraph[int]":
        return self.topology.graph()

    def option_texts(self, states: IntArray, labels: IntArray) -> list[str]:
        names = self.topology.names
        texts = [*names, "(idle)" if "idle" in names else "idle"]
        return [texts[queue] for queue in labels[:, 0].tolist()]

    def priority(self, order: Sequence[str | int]) -> CompiledPolicy:
        """Serve the first non-empty queue in `order`, which has every queue's name or position."""
        names = self.topology.names
        positions: dict[str | int, int] = {key: i for i, n in enumerate(names) for key in (n, i)}
        for queue in order:
            if queue not in positions:
                raise InputError(f"no queue is named {queue!r}; {suggestion(str(queue), names)}")
        ranking = [positions[queue] for queue in order]
        if sorted(ranking) != list(range(len(names))):
            raise InputError(f"a priority order must hold each of the {len(names)} queues once")
        return IndexPolicy(self, "priority", offsets=-np.argsort(ranking))

    def heuristics(self) -> dict[str, CompiledPolicy]:
        """The usual rules, by name. Ties go to the later queue."""
        topology = self.topology
        rules = [
            IndexPolicy(self, "longest-queue", slopes=np.eye(self.dimension)),
            FifoPolicy(self),
            IndexPolicy(self, "last-buffer-first", offsets=-topology.services_left.round(9)),
            IndexPolicy(self, "c-mu", offsets=topology.holding_costs * topology.service_rates),
            IndexPolicy(self, "max-pressure", slopes=topology.pressure),
        ]
        return {rule.name: rule for rule in rules}

    def suggest_alp(self) -> AlpSuggestion:
        cubic = math.comb(self.dimension + 3, 3) <= 100
        return AlpSuggestion(Polynomial(3 if cubic else 2), Geometric(0.95), discount=0.99)

    def prove_bound(self, budget: Budget) -> Bound | None:
        """A lower bound on the optimal average cost. Other criteria have none."""
        from lpadp.models.queueing.bounds.search import BoundSearch

        return BoundSearch(Flows(self), budget).run() if self.criterion.kind == "average" else None

    def quadratic_bound(self, time_limit: float | None = None) -> Bound | None:
        """The quadratic bound alone. None with capacities, other criteria, or too little time."""
        from lpadp.models.queueing.bounds.search import quadratic_alone

        seconds = Budget(time_limit).remaining
        return quadratic_alone(Flows(self), seconds) if self.criterion.kind == "average" else None

    def suggest_improvement(self) -> "Hints":
        from lpadp.improvement import Hints, Tunable

        pressure = self.topology.pressure
        tunable = Tunable(
            "shifted-max-pressure",
            lambda shifts: IndexPolicy(self, "shifted-max-pressure", pressure @ shifts, pressure),
            start=np.zeros(self.dimension),
            steps=np.full(self.dimension, 4.0),
        )
        return Hints(_bases(self.topology), self._without_idling(), tunable)

    def _without_idling(self) -> "QueueingNetwork | None":
        """The network with `idling=False`, or None if it is that already or would be overloaded."""
        if not self.idling:
            return None
        options: dict[str, Any] = {"clock_rate": self.clock_rate, **self.criterion.keywords()}
        try:
            busy = QueueingNetwork(self.topology.queues, idling=False, **options)
        except Overloaded:
            return None
        return busy if np.array_equal(busy.box.upper, self.box.upper) else busy.within(self.box)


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


def _bases(topology: Topology) -> list[Basis]:
    """Ever richer bases, none of which grows faster than a quadratic.

    Far from the boundary the value is near a quadratic. What a quadratic misses is the cost of a
    server that runs out of work, which grows with the jobs elsewhere and fades with its own work.
    """
    from lpadp.improvement import interactions, ladder, quadratic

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


class _QueueingFields(Fields):
    queues: list[Any]
    clock_rate: Positive | None = None
    idling: bool = True


def from_instance(instance: Instance) -> QueueingNetwork:
    given = instance.read(_QueueingFields)
    return QueueingNetwork(**given.model_dump(), **instance.criterion_keywords)
