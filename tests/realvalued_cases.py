"""Simulated models with real-valued states, and plain dynamic programming to judge them by."""

import numpy as np

import lpadp
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.policy import as_actions

PRICES = np.array([1.0, 2.0, 5.0])
NEXT_PRICE = np.array([[0.7, 0.25, 0.05], [0.3, 0.5, 0.2], [0.2, 0.4, 0.4]])


class Dam(lpadp.SampledModel):
    """The state is (the level, the market). Rain is uniform on 0 to 2, and the dam holds 10.

    Action 4 only pays a `fine`. With a horizon prices rise, and water that is left is worth 1.
    """

    sense = "max"

    def __init__(self, litre=1.0, datum=0.0, coin=1.0, fine=0.0, **criterion):
        self.litre, self.datum, self.coin, self.fine = litre, datum, coin, fine
        self.start, self.criterion = np.array([(1 + datum) * litre, 0.0]), Criterion.of(**criterion)

    def menu(self, states, t):
        count = 4 + bool(self.fine)
        return np.full(len(states), count), np.tile(np.arange(count), len(states))[:, None]

    def noise(self, rng, count, t):
        return rng.random((count, 2))

    def sale(self, level, market, action, t):
        sold = np.minimum(1.3 * action * (action < 4), level)
        price = PRICES[market] * (1 + 0.1 * t * bool(self.horizon))
        return level - sold, price * sold - self.fine * (action == 4)

    def step(self, states, actions, noise, t):
        market = states[:, 1].astype(int)
        left, gain = self.sale(states[:, 0] / self.litre - self.datum, market, actions[:, 0], t)
        level = np.minimum(left + 2 * noise[:, 0], 10)
        market = (NEXT_PRICE.cumsum(1)[market, :2] < noise[:, 1:]).sum(axis=1)
        return np.column_stack([(level + self.datum) * self.litre, market]), self.coin * gain

    def terminal(self, states):
        return self.coin * (states[:, 0] / self.litre - self.datum)


def lattice_optimum(dam):
    """The optimal value or gain, and rule, with levels in steps of 0.02."""
    level, market, action = np.ix_(np.arange(501) / 50, np.arange(3), np.arange(4))
    rained = np.minimum(np.arange(501)[:, None] + np.arange(101), 500)
    values, rules = level[..., 0] + np.zeros(3), {}
    for t in reversed(range(dam.horizon or 200)):
        left, gain = dam.sale(level, market, action, t)
        later = values[rained].mean(axis=1) @ NEXT_PRICE.T
        factors = gain + dam.discount * later[np.rint(50 * left).astype(int), market]
        before, values, rules[t] = values, factors.max(axis=2), factors.argmax(axis=2)

    def rule(states, t=0):
        return rules[t][np.rint(50 * states[:, 0]).astype(int), states[:, 1].astype(int)]

    return values[50, 0] - before[50, 0] * (dam.criterion.kind == "average"), rule


def earnings(model, policy, runs=200):
    """On the same random numbers for every policy."""
    rng, states, total = np.random.default_rng(1), np.tile(model.start, (runs, 1)), 0.0
    for step in range(model.horizon or 60):
        t = step * bool(model.horizon)
        actions = as_actions(model, states, policy(states, t=t), t)
        states, gains = model.step(states, actions, model.noise(rng, runs, t), t)
        total += model.discount**step * gains.mean()
    return total + model.terminal(states).mean() * bool(model.horizon)


def one_at_a_time(dam, samples=32):
    """The dam as a `Simulator`, and a list that grows with each call of its step."""
    calls = []

    def step(state, action, rng, t=0):
        calls.append(None)
        after, gain = dam.step(np.array([state]), np.array([[action]]), rng.random((1, 2)), t)
        return after[0], gain[0]

    simulator = lpadp.Simulator(
        lambda state: range(4),
        (lambda s, a, rng, t: step(s, a, rng, t)) if dam.horizon else lambda *given: step(*given),
        dam.start,
        sense="max",
        samples=samples,
        terminal=lambda state: state[0],
        **dam.criterion.keywords(),
    )
    return simulator, calls


class Wear(lpadp.SampledModel):
    """Wear rises by 0.001 a step, and is the step's cost. A repair costs 300."""

    start, criterion, samples = np.array([0.0]), Criterion("average"), 4

    def menu(self, states, t):
        return np.full(len(states), 2), np.tile([0, 1], len(states))[:, None]

    def noise(self, rng, count, t):
        return rng.uniform(0, 0.002, (count, 1))

    def step(self, states, actions, noise, t):
        return states * (1 - actions) + noise, states[:, 0] + 300 * actions[:, 0]
