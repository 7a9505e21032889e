"""What a model tells about itself, through optional protocols: its network and its names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from lpadp.formats.policies import action_texts
from lpadp.mdp.arrays import BoolArray, FloatArray, IntArray
from lpadp.mdp.model import Model
from lpadp.mdp.tabular import TabularMDP

if TYPE_CHECKING:
    import networkx


class Routing(Protocol):
    names: list[str]
    servers: dict[str, list[int]]
    arrival_rates: FloatArray
    service_rates: FloatArray
    holding_costs: FloatArray
    capacities: IntArray
    routing: FloatArray
    leaving: FloatArray

    def loads(self) -> dict[str, float]: ...


@runtime_checkable
class HasQueues(Protocol):
    topology: Routing


@runtime_checkable
class HasLegs(Protocol):
    capacities: IntArray
    incidence: BoolArray
    fares: FloatArray

    @property
    def probabilities(self) -> FloatArray: ...


@runtime_checkable
class HasMachines(Protocol):
    machines: list[Any]
    neighbours: list[list[int]]


@runtime_checkable
class HasOrders(Protocol):
    lead_time: int
    max_order: int


@runtime_checkable
class HasGraph(Protocol):
    def graph(self) -> "networkx.Graph[Any]":
        """The network to draw. A node may have a `label` and a `pos`, and an edge a `label`."""


@dataclass(frozen=True)
class Names:
    """The words for a model's coordinates, for the parts of its decision, and for their choices."""

    coordinates: Sequence[str]
    parts: Sequence[str] = ("action",)
    choice: Callable[[int], str] | None = None
    """The word for a part's choice, where that is not just its number."""
    concerns: Sequence[Sequence[int]] = ()
    """For each part, the coordinates that it acts on."""


def names_of(model: Model) -> Names:
    if isinstance(model, HasQueues):
        queues, servers = model.topology.names, model.topology.servers
        return Names(
            queues,
            [f"server {server}" for server in servers],
            lambda queue: "idle" if queue < 0 else f"serve {queues[queue]}",
            list(servers.values()),
        )
    if isinstance(model, HasLegs):
        legs = [f"leg {leg}" for leg in range(model.dimension)]
        used = [np.flatnonzero(column).tolist() for column in model.incidence.T]
        routes = [" + ".join(legs[leg] for leg in each) for each in used]
        parts = [f"{route} at {fare:g}" for route, fare in zip(routes, model.fares, strict=True)]
        return Names(legs, parts, ("refuse", "accept").__getitem__, used)
    if isinstance(model, HasMachines):
        machines = [f"machine {machine}" for machine in model.machines]
        return Names(machines, choice=lambda m: "wait" if m < 0 else f"reboot {machines[m]}")
    if isinstance(model, HasOrders):
        due = [f"due in {wait}" for wait in range(1, model.lead_time)]
        return Names(["on hand", *due], ["order"])
    coordinates = [f"state[{i}]" for i in range(model.dimension)]
    parts = [f"part {part}" for part in range(model.parts)]
    return Names(
        coordinates if model.dimension > 1 else ["state"], parts if model.parts > 1 else ["action"]
    )


def choices(
    model: Model, part: int, states: IntArray, actions: IntArray
) -> tuple[list[str], IntArray | None]:
    """The word for the part's choice in each state, and its number if it is just a quantity."""
    own = np.split(np.reshape(actions, (len(states), -1)).astype(np.int64), model.parts, 1)[part]
    if (word := names_of(model).choice) is not None:
        return list(map(word, own[:, 0].tolist())), None
    if own.shape[1] > 1:
        return [str(tuple(row)) for row in own.tolist()], None
    if isinstance(model, TabularMDP):
        texts = action_texts(model, states, own)
        return texts, own[:, 0] if texts == list(map(str, own[:, 0].tolist())) else None
    return list(map(str, own[:, 0].tolist())), own[:, 0]
