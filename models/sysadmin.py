"""SysAdmin: keep a network of machines running (Guestrin, Koller and Parr 2001)."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import pydantic

from lpadp.alp import AlpSuggestion, Mixture, Uniform, Visits
from lpadp.basis import Atom, Basis, Terms
from lpadp.formats import Fields, Instance, NonNegative, Probability
from lpadp.mdp import (
    Action,
    CompiledPolicy,
    Criterion,
    Dynamics,
    FactoredModel,
    Local,
    Model,
    Rule,
    Stored,
)
from lpadp.runtime import (
    FloatArray,
    IndexArray,
    InputError,
    IntArray,
    ModelError,
    Record,
    TooLargeError,
    as_floats,
    record,
)

if TYPE_CHECKING:
    import networkx as nx

MAX_MACHINES = 2_000
MAX_NEIGHBOURS = 14
"""A machine's transition table doubles with each neighbour that it depends on."""
WAIT = -1
_MOST_COLUMNS_WITH_LINKS = 150


class _Rates(Fields):
    failure: Probability = 0.02
    contagion: Probability = 0.2
    recovery: Probability = 0.05
    reboot_success: Probability = 0.95
    reboot_cost: NonNegative = 0.0

    def transition(self, machine: int, neighbours: list[int]) -> Local:
        if len(neighbours) > MAX_NEIGHBOURS:
            raise TooLargeError(
                f"machine {machine} depends on {len(neighbours):,} others; "
                f"the limit is {MAX_NEIGHBOURS}"
            )
        down = (1 - np.indices((2,) * len(neighbours))).sum(axis=0)
        survival = (1 - self.failure) * (1 - self.contagion) ** down
        up = np.stack([np.full_like(survival, self.recovery), survival])
        return Local([machine, *neighbours], np.stack([1 - up, up], axis=-1))


class _SysAdminFields(_Rates):
    topology: Literal["ring", "line", "star", "tree", "grid"] | None = None
    machines: Annotated[int, pydantic.Field(ge=1, le=MAX_MACHINES)] | None = None
    columns: Annotated[int, pydantic.Field(ge=1)] | None = None
    links: list[tuple[str, str]] | None = None
    directed: bool = False
    rewards: list[float] | float = 1.0

    def graph(self) -> "nx.Graph[Any]":
        import networkx as nx

        graph: nx.Graph[Any] = nx.DiGraph() if self.directed else nx.Graph()
        if (self.columns is not None) != (self.topology == "grid"):
            raise InputError("columns goes with the topology 'grid', which needs it")
        if self.links is not None and self.topology is None and self.machines is None:
            graph.add_edges_from(self.links)
        elif self.links is None and self.topology is not None and self.machines is not None:
            graph.add_nodes_from(range(self.machines))
            graph.add_edges_from(self._links_among(range(self.machines)))
        else:
            raise InputError("give either topology and machines, or links")
        return graph

    def _links_among(self, machines: range) -> list[tuple[int, int]]:
        line, columns = list(itertools.pairwise(machines)), self.columns or 1
        return {
            "line": line,
            "ring": [*line, (machines[-1], 0)],
            "star": [(0, leaf) for leaf in machines[1:]],
            "tree": [((child - 1) // 2, child) for child in machines[1:]],
            "grid": [(a, b) for a, b in line if b % columns]
            + [(below - columns, below) for below in machines[columns:]],
        }[str(self.topology)]


@record(Rule)
class _Triage(NamedTuple):
    """Option 0 waits, and option m + 1 reboots machine m."""

    merits: FloatArray
    caution: float
    """What each neighbour that is down takes from a machine's merit."""
    neighbour_start: IndexArray
    neighbours: IndexArray

    def choose(
        self, dynamics: Dynamics, state: IntArray, t: int, memory: IntArray, part: int
    ) -> int:
        best, most = 0, -np.inf
        for machine in range(len(state)):
            merit = self.merits[machine]
            for link in range(self.neighbour_start[machine], self.neighbour_start[machine + 1]):
                merit -= self.caution * (1 - state[self.neighbours[link]])
            if state[machine] == 0 and merit > most:
                best, most = machine + 1, merit
        return best


class _TriagePolicy(CompiledPolicy):
    saved_as = "policy/triage"

    def __init__(self, model: "SysAdmin", name: str, merits: FloatArray, caution: float) -> None:
        self.model, self.name = model, name
        neighbours = np.array(list(itertools.chain(*model.neighbours)), np.uint32)
        starts = np.cumsum([0, *map(len, model.neighbours)], dtype=np.uint32)
        self._rule = _Triage(merits, caution, starts, neighbours)

    def compiled(self) -> Record:
        return self._rule

    def stored(self) -> dict[str, Any]:
        scores = {"merits": self._rule.merits, "caution": self._rule.caution}
        return {"model": self.model, "name": self.name, **scores}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        model = stored.get("model", SysAdmin)
        merits = stored.floats("merits", [model.dimension])
        return cls(model, stored.get("name", str), merits, stored.number("caution"))

    def __repr__(self) -> str:
        return f"<{self.name} policy>"


class SysAdmin(FactoredModel):
    """One machine for each node of a networkx graph, in the graph's order: 1 is up, 0 is down.

    A machine that is up earns its reward. It stays up with probability
    (1 − failure) × (1 − contagion)^(its neighbours that are down); in a directed graph those are
    its predecessors. One that is down comes up with probability `recovery`. The action is the
    machine to reboot, which is then up with probability `reboot_success`, or −1 to wait.
    All start up. The default criterion is a discount of 0.95.
    """

    name = "sysadmin"
    saved_as = "sysadmin"
    saved_kinds = (_TriagePolicy,)

    def __init__(
        self,
        graph: "nx.Graph[Any]",
        *,
        rewards: Any = 1.0,
        discount: float | None = None,
        horizon: int | None = None,
        criterion: str | None = None,
        **rates: float,
    ) -> None:
        import networkx as nx

        if not isinstance(graph, nx.Graph) or not len(graph):
            raise InputError(f"graph must be a networkx graph with some nodes, not {graph!r}")
        if (count := len(graph)) > MAX_MACHINES:
            raise TooLargeError(f"{count:,} machines are over the limit of {MAX_MACHINES:,}")
        self.machines = list(graph)
        """The graph's nodes, in the order of the state's coordinates."""
        number = {node: machine for machine, node in enumerate(graph)}
        sources = graph.pred if isinstance(graph, nx.DiGraph) else graph.adj
        self.neighbours = [sorted(number[n] for n in sources[node] if n != node) for node in graph]
        self._rates = given = _Rates.read(rates)
        earnings = as_floats(rewards, "rewards")
        if earnings.shape not in ((), (count,)):
            raise InputError(f"rewards must be one number, or one for each of {count} machines")
        self.rewards = earnings * np.ones(count)
        rebooted = Local([], [1 - given.reboot_success, given.reboot_success])
        price = [Local([], -given.reboot_cost)]
        super().__init__(
            [given.transition(machine, each) for machine, each in enumerate(self.neighbours)],
            [Local(machine, [0.0, reward]) for machine, reward in enumerate(self.rewards)],
            {WAIT: Action(), **{m: Action({m: rebooted}, price) for m in range(count)}},
            sense="max",
            start=np.ones(count),
            **Criterion("discounted", 0.95).overridden(discount, horizon, criterion).keywords(),
        )
        self.check_criterion()

    def check_criterion(self) -> None:
        if self.criterion.kind == "total":
            raise ModelError("the machines never stop earning, so the total reward is infinite")

    def same_dynamics(self, other: Model) -> bool:
        if type(self) is not SysAdmin or type(other) is not SysAdmin:
            return super().same_dynamics(other)
        is_alike = (other.neighbours, other._rates) == (self.neighbours, self._rates)
        return is_alike and np.array_equal(other.rewards, self.rewards)

    def stored(self) -> dict[str, Any]:
        links = [(source, m) for m, sources in enumerate(self.neighbours) for source in sources]
        return {
            "machines": [m if isinstance(m, int | str) else str(m) for m in self.machines],
            "links": np.array(links, np.int64).reshape(-1, 2),
            "rewards": self.rewards,
            "rates": self._rates.model_dump(),
        }

    @classmethod
    def restored(cls, stored: Stored, **criterion: Any) -> Self:
        import networkx as nx

        machines = stored.get("machines", list)
        graph: nx.DiGraph[int] = nx.empty_graph(len(machines), nx.DiGraph)
        graph.add_edges_from(stored.integers("links", [None, 2], 0, len(machines) - 1).tolist())
        rewards = stored.floats("rewards", [len(machines)])
        model = cls(graph, rewards=rewards, **stored.get("rates", dict), **criterion)
        model.machines = machines
        return model

    @property
    def coordinate_names(self) -> Sequence[str]:
        """A bare number would make a header look like a state."""
        return [f"m{node}" if str(node).isdigit() else str(node) for node in self.machines]

    def graph(self) -> "nx.Graph[int]":
        import networkx as nx

        caption = "The machines, and the links along which a failure spreads."
        graph: nx.DiGraph[int] = nx.DiGraph(caption=caption)
        graph.add_nodes_from((m, {"label": name}) for m, name in enumerate(self.coordinate_names))
        graph.add_edges_from((n, m) for m, near in enumerate(self.neighbours) for n in near)
        is_mutual = all(graph.has_edge(b, a) for a, b in graph.edges)
        return graph.to_undirected() if is_mutual else graph

    def option_texts(self, states: IntArray, labels: IntArray) -> list[str]:
        texts = [*(f"reboot {name}" for name in self.coordinate_names), "wait"]
        return [texts[machine] for machine in labels[:, 0].tolist()]

    def basis(self, links: bool = False) -> Basis:
        """The constant and each machine's level; with `links`, also each linked pair's product."""
        pairs = {(min(a, b), max(a, b)) for a, each in enumerate(self.neighbours) for b in each}
        groups = [(), *((m,) for m in range(self.dimension)), *sorted(pairs if links else ())]
        return Terms(tuple(tuple(map(Atom.power, group)) for group in groups))

    def heuristics(self) -> dict[str, CompiledPolicy]:
        """Reboot the machine with the most reward at stake, or first the fewest neighbours down."""
        at_stake = self.rewards.copy()
        for machine, neighbours in enumerate(self.neighbours):
            at_stake[neighbours] += self.rewards[machine]
        cautions = {"most-at-stake": 0.0, "safest-first": float(np.ptp(at_stake)) + 1.0}
        return {name: _TriagePolicy(self, name, at_stake, c) for name, c in cautions.items()}

    def suggest_alp(self) -> AlpSuggestion:
        few = self.dimension + sum(map(len, self.neighbours)) <= _MOST_COLUMNS_WITH_LINKS
        sampler = Mixture([Uniform(), *map(Visits, self.heuristics().values())])
        return AlpSuggestion(self.basis(links=few), sampler)


def from_instance(instance: Instance) -> SysAdmin:
    given = instance.read(_SysAdminFields)
    keywords = given.model_dump(include={"rewards", *_Rates.model_fields})
    return SysAdmin(given.graph(), **keywords, **instance.criterion_keywords)
