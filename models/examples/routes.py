"""Two travellers who see their choices only on arrival. The instances are our own."""

import numpy as np

from lpadp.learning import Store, Table, harmonic
from lpadp.mdp import Criterion, SampledModel
from lpadp.runtime import FloatArray, IntArray, States, generator, whole_number


def _place(states: States) -> States:
    return states[:, :1]


class NomadicTrucker(SampledModel):
    """The state is the truck's city, then where each of three loads is bound, or −1 for none.

    The action is the next city. A mile pays 1 with a load and costs 0.5 without. The cities are
    random points in a square of 100 miles, and each has its own chance of having a load on offer.
    """

    name = "nomadic trucker"
    sense = "max"
    samples = 4

    def __init__(self, cities: int = 12, discount: float = 0.9, seed: int = 0) -> None:
        self.cities = whole_number("cities", cities, 2)
        rng = generator(seed, "cities")
        points = rng.uniform(0, 100, (self.cities, 2))
        self.miles = np.linalg.norm(points[:, None] - points, axis=2)
        self.load_chances = rng.uniform(0.05, 0.9, self.cities)
        self.start = np.array([0, -1, -1, -1])
        self.criterion = Criterion.of(discount)

    def menu(self, states: States, t: int) -> tuple[IntArray, IntArray]:
        everywhere = np.tile(np.arange(self.cities), len(states))
        return np.full(len(states), self.cities), everywhere[:, None]

    def noise(self, rng: np.random.Generator, count: int, t: int) -> FloatArray:
        return rng.random((count, 2, 3))

    def post_decision(self, states: States, actions: IntArray, t: int) -> States:
        return actions

    def step(
        self, states: States, actions: IntArray, noise: FloatArray, t: int
    ) -> tuple[States, FloatArray]:
        loaded = (states[:, 1:] == actions).any(axis=1)
        rewards = np.where(loaded, 1.0, -0.5) * self.miles[states[:, 0], actions[:, 0]]
        bound_for = (noise[:, 1] * self.cities).astype(np.int64)
        offers = np.where(noise[:, 0] < self.load_chances[actions], bound_for, -1)
        return np.hstack([actions, offers]), rewards

    def suggest_store(self, post_decision: bool) -> Store:
        return Table(key=_place)


class ShortestPath(SampledModel):
    """The state is the node, then the costs of its links, of which the action picks one.

    From node 0, `width` links lead to the nodes of each of `layers` layers in turn, and then to
    the goal. A link's cost is drawn on each visit, uniformly between 0 and twice its own mean.
    """

    name = "shortest path"
    samples = 16

    def __init__(self, layers: int = 5, width: int = 3, seed: int = 0) -> None:
        layers, self.width = whole_number("layers", layers), whole_number("width", width)
        self.goal = 1 + layers * width
        next_layer = (np.arange(self.goal + 1) + width - 1) // width
        self.heads = np.minimum(1 + width * next_layer[:, None] + np.arange(width), self.goal)
        self.mean_costs = generator(seed, "links").uniform(1, 10, self.heads.shape)
        self.mean_costs[self.goal] = 0
        self.start = np.append(0.0, self.mean_costs[0])
        self.criterion = Criterion("total")

    def menu(self, states: States, t: int) -> tuple[IntArray, IntArray]:
        return np.full(len(states), self.width), np.tile(range(self.width), len(states))[:, None]

    def noise(self, rng: np.random.Generator, count: int, t: int) -> FloatArray:
        return rng.uniform(0, 2, (count, self.width))

    def post_decision(self, states: States, actions: IntArray, t: int) -> States:
        return np.asarray(self.heads[_place(states).astype(np.int64), actions])

    def step(
        self, states: States, actions: IntArray, noise: FloatArray, t: int
    ) -> tuple[States, FloatArray]:
        nodes = self.post_decision(states, actions, t)
        costs = np.take_along_axis(states, 1 + actions, axis=1)[:, 0]
        return np.hstack([nodes, self.mean_costs[nodes[:, 0]] * noise]), costs

    def suggest_store(self, post_decision: bool) -> Store:
        return Table(harmonic(10), key=_place)
