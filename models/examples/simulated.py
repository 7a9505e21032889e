"""Problems that can only be simulated: two of optimal stopping, and two of travel.

The travellers see their choices only on arrival. Their instances are our own.
"""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from lpadp.basis import Indicator, PiecewiseLinear, Polynomial
from lpadp.learning import Linear, StoppingRule, Store, Table, fit_stopping, harmonic
from lpadp.mdp import Criterion, Policy, SampledModel
from lpadp.runtime import (
    FloatArray,
    IntArray,
    States,
    as_floats,
    generator,
    positive_number,
    whole_number,
)
from lpadp.simulation import Estimate, half_width


class AssetSelling(SampledModel):
    """The state is (still held, the offer), and action 1 sells. Offers are independent and uniform.

    The first offer comes at t = 1, and the last must be taken. Turning one down costs
    `holding_cost`. The defaults are those of exercise 17.13.
    """

    name = "asset selling"
    sense = "max"
    varies_with_time = True

    def __init__(
        self, offers: int = 10, low: float = 500, high: float = 600, holding_cost: float = 0
    ) -> None:
        self.offers = whole_number("offers", offers)
        self.low, self.high, self.holding_cost = as_floats([low, high, holding_cost], "prices")
        self.start = np.array([1.0, 0.0])
        self.criterion = Criterion.of(horizon=self.offers + 1)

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


class AmericanPut(SampledModel):
    """The state is (the stock's price, still held), and action 1 exercises.

    The price follows geometric Brownian motion, and there are `dates` exercise dates a year.
    The defaults are Longstaff and Schwartz's (2001).
    """

    name = "American put"
    sense = "max"
    samples = 64

    def __init__(
        self,
        spot: float = 36,
        volatility: float = 0.2,
        years: float = 1,
        strike: float = 40,
        interest: float = 0.06,
        dates: int = 50,
    ) -> None:
        self.start = np.array([positive_number("spot", spot), 1.0])
        self.strike, self.years = positive_number("strike", strike), positive_number("years", years)
        self.volatility = positive_number("volatility", volatility)
        self.interest = as_floats(interest, "interest").item()
        self.last = math.ceil(years * whole_number("dates", dates))
        self.period = years / self.last
        self.criterion = Criterion.of(math.exp(-interest * self.period), self.last + 1)

    def payoff_at(self, prices: FloatArray) -> FloatArray:
        return np.maximum(self.strike - prices, 0)

    def menu(self, states: States, t: int) -> tuple[IntArray, IntArray]:
        allowed = np.column_stack(
            [np.ones(len(states)), states[:, 1] * self.payoff_at(states[:, 0])]
        )
        return np.count_nonzero(allowed, axis=1), np.nonzero(allowed)[1][:, None]

    def noise(self, rng: np.random.Generator, count: int, t: int) -> FloatArray:
        return self._factors(rng.normal(size=count))

    def scenarios(self, t: int) -> FloatArray:
        """Quantiles, since the error in a random sample's mean would swamp a period's interest."""
        shares = (np.arange(self.samples) + 0.5) / self.samples
        return self._factors(np.array(list(map(NormalDist().inv_cdf, shares))))

    def _factors(self, normals: FloatArray) -> FloatArray:
        """What one period multiplies the price by, for each standard normal draw."""
        drift = (self.interest - self.volatility**2 / 2) * self.period
        return np.exp(drift + self.volatility * math.sqrt(self.period) * normals)

    def post_decision(self, states: States, actions: IntArray, t: int) -> States:
        return np.column_stack([states[:, 0], states[:, 1] - actions[:, 0]])

    def step(
        self, states: States, actions: IntArray, noise: FloatArray, t: int
    ) -> tuple[States, FloatArray]:
        after = self.post_decision(states, actions, t)
        after[:, 0] *= noise
        return after, actions[:, 0] * self.payoff_at(states[:, 0])

    def suggest_store(self, post_decision: bool) -> Store:
        knots = self.strike * np.linspace(0.7, 1.2, 6)
        return Linear(Indicator([1], [1]) * PiecewiseLinear(knots, [0]))

    def suggest_exploration(self) -> Policy:
        """Always hold, since a path that exercises learns no more."""
        return lambda states, t=0: np.zeros(len(self.as_states(states)), np.int64)

    def paths(self, count: int, rng: np.random.Generator) -> FloatArray:
        """The prices at every date, (count, dates + 1)."""
        factors = [self.noise(rng, count, t) for t in range(self.last)]
        return np.cumprod([np.full(count, self.start[0]), *factors], axis=0).T

    def fit(self, paths: int = 50_000, seed: int = 0) -> StoppingRule:
        """An exercise rule, by regression on a quartic in the price."""
        prices = self.paths(whole_number("paths", paths), generator(seed, "exercise rule"))
        return fit_stopping(prices, self.payoff_at(prices), Polynomial(4), discount=self.discount)

    def policy(self, rule: StoppingRule) -> Policy:
        def exercises(states: ArrayLike, t: int = 0) -> IntArray:
            batch = self.as_states(states)
            payoffs = batch[:, 1] * self.payoff_at(batch[:, 0])
            return np.asarray(rule.stops(batch[:, :1], payoffs, t) & (payoffs > 0), np.int64)

        return exercises

    def european(self, prices: ArrayLike, years_left: ArrayLike) -> FloatArray:
        """Black and Scholes's value of the put that cannot be exercised early."""
        from scipy.special import ndtr

        spread = np.maximum(self.volatility * np.sqrt(years_left), 1e-12)
        strike = self.strike * np.exp(-self.interest * np.asarray(years_left))
        below = np.log(strike / np.asarray(prices)) / spread + spread / 2
        return np.asarray(strike * ndtr(below) - prices * ndtr(below - spread))

    def price(self, rule: StoppingRule, paths: int = 50_000, seed: int = 0) -> Estimate:
        """The rule's worth on fresh paths.

        The discounted European value is a martingale, so only the excess over it is simulated.
        """
        prices = self.paths(whole_number("paths", paths, 30), generator(seed, "pricing"))
        dates = rule.dates(prices, self.payoff_at(prices))
        ends = prices[np.arange(len(prices)), dates]
        excess = self.payoff_at(ends) - self.european(ends, (self.last - dates) * self.period)
        worth = self.european(self.start[0], self.years) + self.discount**dates * excess
        return Estimate(float(worth.mean()), half_width(worth), steps=int(dates.sum()))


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
