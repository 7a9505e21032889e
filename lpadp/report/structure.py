"""What a model tells about itself, through optional protocols, for drawing it."""

from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from lpadp.mdp.model import Model
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray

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
    neighbours: list[list[int]]


@runtime_checkable
class HasGraph(Protocol):
    def graph(self) -> "networkx.Graph[Any]":
        """The network to draw. A node may have a `label` and a `pos`, and an edge a `label`."""


def concerns(model: Model, part: int) -> list[int]:
    """The coordinates that a part of the decision acts on, where the model tells."""
    if isinstance(model, HasQueues):
        return list(model.topology.servers.values())[part]
    if isinstance(model, HasLegs):
        return [int(leg) for leg in np.flatnonzero(model.incidence[:, part])]
    return []


def part_title(model: Model, part: int) -> str:
    kind = "server " if isinstance(model, HasQueues) else "itinerary " * isinstance(model, HasLegs)
    return kind + model.part_names[part]
