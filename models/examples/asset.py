"""Selling an asset to one of a series of offers."""

import numpy as np

from lpadp.basis import Indicator, PiecewiseLinear
from lpadp.learning import Linear, Store, Table, harmonic
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.kinds.sampled import SampledModel, States
from lpadp.runtime.arrays import FloatArray, IntArray, as_floats
from lpadp.runtime.errors import whole_number


class AssetSelling(SampledModel):
    """The state is (still held, the offer), and action 1 sells. Offers are independent and uniform.

    The first offer comes at t = 1, and the last must be taken. Turning one down costs
    `holding_cost`. The defaults are those of exercise 17.13.
    """

    name, sense = "asset selling", "max"

    def __init__(
        self, offers: int = 10, low: float = 500, high: float = 600, holding_cost: float = 0
    ) -> None:
        self.offers, self.start = whole_number("offers", offers), np.array([1.0, 0.0])
        self.low, self.high, self.holding_cost = as_floats([low, high, holding_cost], "prices")
        self.criterion, self.varies_with_time = Criterion.of(horizon=self.offers + 1), True

    def menu(self, states: States, t: int) -> tuple[IntArray, IntArray]:
        held = states[:, 0] > 0
        allowed = np.column_stack([~held | (t < self.offers), held & (t > 0)])
        return allowed.sum(axis=1), np.nonzero(allowed)[1][:, None]

    def noise(self, rng: np.random.Generator, count: int, t: int) -> FloatArray:
        return rng.uniform(self.low, self.high, count)

    def post_decision(self, states: States, actions: IntArray, t: int) -> States:
        return np.asarray(states[:, :1] - actions)

    def step(
        self, states: States, actions: IntArray, noise: FloatArray, t: int
    ) -> tuple[States, FloatArray]:
        held = self.post_decision(states, actions, t)[:, 0]
        rewards = actions[:, 0] * states[:, 1] - self.holding_cost * held * (t > 0)
        return np.column_stack([held, held * noise]), rewards

    def suggest_store(self, post_decision: bool) -> Store:
        if post_decision:
            return Table(harmonic(5))
        knots = np.linspace(self.low, self.high, 9)[1:-1]
        return Linear(Indicator([1], [0]) * PiecewiseLinear(knots, [1]))
