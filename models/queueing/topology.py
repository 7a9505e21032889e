"""A network's queues, servers and routes, and the traffic that they imply."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
import pydantic

from lpadp.formats import Fields, NonNegative, Positive, Probability
from lpadp.mdp import UNBOUNDED
from lpadp.runtime import (
    BoolArray,
    FloatArray,
    InputError,
    IntArray,
    Overloaded,
    TooLargeError,
    suggestion,
)

if TYPE_CHECKING:
    import networkx

MAX_QUEUES = 2_000
MAX_CAPACITY = 10**12
_ROUNDING = 1e-9
_FULL_LOAD = 1 - 1e-12
_HEADINGS = "queue", "server", "arrival rate", "service rate", "holding cost", "capacity", "next"


class Queue(Fields):
    """One class of jobs. `next` is a queue's name, or probabilities by name; the rest leave."""

    name: str
    server: str
    service_rate: Positive
    arrival_rate: NonNegative = 0.0
    next: dict[str, Probability] = pydantic.Field(default_factory=dict)
    holding_cost: NonNegative = 1.0
    capacity: Annotated[int, pydantic.Field(ge=1, le=MAX_CAPACITY)] | None = None

    @pydantic.field_validator("next", mode="before")
    @classmethod
    def _one_name_is_certain(cls, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            raise ValueError("it must be one name, or probabilities such as { q2 = 0.7, q3 = 0.3 }")
        return {} if value is None else {value: 1.0} if isinstance(value, (str, int)) else value


def _read_queue(position: int, queue: Queue | Mapping[str, Any]) -> Queue:
    if isinstance(queue, Queue):
        return queue
    if not isinstance(queue, Mapping):
        raise InputError(f"queue number {position + 1} must be a table of keys, not {queue!r}")
    label = repr(queue["name"]) if "name" in queue else f"number {position + 1}"
    return Queue.read(queue, where=f"queue {label}: ")


class Topology:
    """Arrays over the queues, in the order given. Servers are in order of first appearance."""

    def __init__(self, queues: Sequence[Queue | Mapping[str, Any]]) -> None:
        if not queues:
            raise InputError("a network needs at least one queue")
        if len(queues) > MAX_QUEUES:
            raise TooLargeError(f"{len(queues):,} queues are more than the limit of {MAX_QUEUES:,}")
        self.queues = tuple(_read_queue(*numbered) for numbered in enumerate(queues))
        self.names = [queue.name for queue in self.queues]
        name, count = Counter(self.names).most_common(1)[0]
        if count > 1:
            raise InputError(f"{count} queues are named {name!r}")
        self.servers: dict[str, list[int]] = {}
        for position, queue in enumerate(self.queues):
            self.servers.setdefault(queue.server, []).append(position)
        self._refuse_near_twins()
        self.arrival_rates = np.array([queue.arrival_rate for queue in self.queues])
        self.service_rates = np.array([queue.service_rate for queue in self.queues])
        self.holding_costs = np.array([queue.holding_cost for queue in self.queues])
        self.capacities = np.array([queue.capacity or UNBOUNDED for queue in self.queues], np.int64)
        self.routing = self._routing()
        rest = 1 - self.routing.sum(axis=1)
        self.leaving = np.where(rest > _ROUNDING, rest, 0.0)

    def with_capacities(self, capacities: IntArray) -> Self:
        """Where a `Queue` cannot state its new capacity, such as 0, it states a larger one."""
        changed = copy.copy(self)
        changed.capacities = capacities
        changed.queues = tuple(
            queue.model_copy(update={"capacity": max(most, 1)}) if most <= MAX_CAPACITY else queue
            for queue, most in zip(self.queues, capacities.tolist(), strict=True)
        )
        return changed

    def _refuse_near_twins(self) -> None:
        """A slip in a server's name would otherwise add a server in silence."""
        seen: dict[str, str] = {}
        for server in self.servers:
            if (twin := seen.setdefault(server.strip().casefold(), server)) != server:
                raise InputError(
                    f"the servers {twin!r} and {server!r} differ only in case or spaces; "
                    "spell them alike, or give them different names"
                )

    def _routing(self) -> FloatArray:
        positions = {name: position for position, name in enumerate(self.names)}
        routing = np.zeros((len(positions), len(positions)))
        for row, queue in zip(routing, self.queues, strict=True):
            for name, probability in queue.next.items():
                if name not in positions:
                    raise InputError(
                        f"queue {queue.name!r}: next names no queue {name!r}; "
                        f"{suggestion(name, positions)}"
                    )
                row[positions[name]] = probability
            if row.sum() > 1 + _ROUNDING:
                raise InputError(f"queue {queue.name!r}: next sums to {row.sum():.10g}, above 1")
            row /= max(row.sum(), 1.0)
        return routing

    @property
    def least_clock_rate(self) -> float:
        """All arrival rates plus each server's fastest service rate."""
        fastest = sum(self.service_rates[queues].max() for queues in self.servers.values())
        return float(self.arrival_rates.sum() + fastest)

    @property
    def pressure(self) -> FloatArray:
        """Times the state: each service rate × (length − expected length of the next queue)."""
        return np.asarray(self.service_rates[:, None] * (np.eye(len(self.queues)) - self.routing))

    @staticmethod
    def _reached(sources: BoolArray, routing: FloatArray) -> BoolArray:
        reached, frontier = sources.copy(), sources
        while frontier.any():
            frontier = routing[frontier].any(axis=0) & ~reached
            reached |= frontier
        return reached

    @cached_property
    def can_leave(self) -> BoolArray:
        return self._reached(self.leaving > 0, self.routing.T)

    @cached_property
    def _passing(self) -> FloatArray:
        """I − routing, with queues that no job can leave cut off so that it has an inverse."""
        return np.eye(len(self.queues)) - self.routing * self.can_leave[:, None]

    @cached_property
    def services_left(self) -> FloatArray:
        """The expected number of services that a job in each queue has before it."""
        return np.linalg.solve(self._passing, np.ones(len(self.queues))).astype(np.float64)

    def loads(self, flows: FloatArray | None = None) -> dict[str, float]:
        """The share of its time that each server must work to pass these flows through the queues.

        By default they are those where no arrival is lost.
        """
        flows = np.linalg.solve(self._passing.T, self.arrival_rates) if flows is None else flows
        work = flows / self.service_rates
        return {server: float(work[queues].sum()) for server, queues in self.servers.items()}

    def _free_waits(self, idling: bool) -> BoolArray:
        """The queues where jobs may be able to wait for ever at no cost."""
        is_unbounded = self.capacities == UNBOUNDED
        # A server that may not idle leaves jobs waiting only if it is overloaded or blocked.
        may_wait = idling | (self.routing @ ~is_unbounded > 0)
        for queues, load in zip(self.servers.values(), self.loads().values(), strict=True):
            may_wait[queues] |= load >= _FULL_LOAD or not self.can_leave[queues].all()
        free: BoolArray = may_wait & is_unbounded & (self.holding_costs == 0)
        return free

    def check_stable(self, idling: bool) -> None:
        """Refuse a network whose average cost is infinite under every policy.

        Arrivals that can be lost do not count, and nor do jobs once they can wait at no cost.
        """
        must_serve = ~self._free_waits(idling)
        certain = self.arrival_rates * (self.capacities == UNBOUNDED) * must_serve
        routing = self.routing * np.outer(must_serve, must_serve)
        can_end = self._reached(routing.sum(axis=1) < 1 - _ROUNDING, routing.T)
        advice = "so no policy keeps the network stable and its average cost is infinite"
        if (trapped := self._reached(certain > 0, routing) & ~can_end).any():
            raise Overloaded(
                f"jobs in queue {self.names[np.argmax(trapped)]!r} never leave, {advice}"
            )
        flows = np.linalg.solve(np.eye(len(routing)) - routing.T * can_end, certain)
        server, load = max(self.loads(flows.astype(np.float64)).items(), key=lambda item: item[1])
        if load >= _FULL_LOAD:
            raise Overloaded(f"server {server!r} has a load of {load:.4g}, {advice}")

    def graph(self) -> "networkx.DiGraph[int]":
        """The queues and routes, labelled for a drawing."""
        import networkx

        graph: networkx.DiGraph[int] = networkx.DiGraph(
            caption="The queues at each server. λ is an arrival rate and μ a service rate. "
            "A route with no probability is certain.",
            groups={server: f"load {load:.3g}" for server, load in self.loads().items()},
            table=(_HEADINGS, list(map(self._table_row, range(len(self.queues))))),
        )
        for number, queue in enumerate(self.queues):
            label = [queue.name, f"μ {queue.service_rate:.3g}"]
            graph.add_node(number, label=label, group=queue.server)
            if queue.arrival_rate:
                graph.nodes[number]["inflow"] = f"λ {queue.arrival_rate:.3g}"
            if leaving := self.leaving[number]:
                graph.nodes[number]["outflow"] = f"{leaving:.3g}" if leaving < 1 else "exit"
        for source, target in np.argwhere(self.routing).tolist():
            graph.add_edge(source, target)
            if (share := self.routing[source, target]) < 1:
                graph.edges[source, target]["label"] = f"{share:.3g}"
        return graph

    def _table_row(self, number: int) -> list[Any]:
        queue, capacity = self.queues[number], self.capacities[number]
        shares = zip(self.names, self.routing[number].tolist(), strict=True)
        routes = [f"{name} ({share:.4g})" if share < 1 else name for name, share in shares if share]
        figures = queue.arrival_rate, queue.service_rate, queue.holding_cost
        limit = capacity if capacity < UNBOUNDED else None
        return [queue.name, queue.server, *figures, limit, ", ".join(routes)]
