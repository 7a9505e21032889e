"""A small shop with a shared truck, stated in Pyomo and, apart from that, by brute force."""

import itertools

import numpy as np
import pyomo.environ as pyo

import lpadp

SHELF, TRUCK = 3, 3
STATES = np.array(list(itertools.product(range(SHELF + 1), repeat=2)))


def days(seed):
    """(chance, demands, penalty for a lost sale)."""
    rng = np.random.default_rng(seed)
    chances, demands = rng.dirichlet(np.ones(3)), rng.integers(0, 4, (3, 2))
    return list(zip(chances.tolist(), demands.tolist(), rng.uniform(2, 9, 3).tolist(), strict=True))


def shop_step(seed, sign=1, fee=1.5):
    """Sending the truck costs a fee, and then it may fail to come."""

    def step(m):
        m.stock = pyo.Var(range(2), domain=pyo.Integers, bounds=(0, SHELF))
        m.order = pyo.Var(range(2), domain=pyo.Integers, bounds=(0, SHELF))
        m.shelf = pyo.Constraint(range(2), rule=lambda m, i: m.stock[i] + m.order[i] <= SHELF)
        m.truck = pyo.Constraint(expr=m.order[0] + m.order[1] <= TRUCK)
        load = m.order[0] + m.order[1]
        sent = load - lpadp.positive_part(load - 1)
        outcomes = [(0.1 * sent, m.stock, 0)]
        for chance, demands, penalty in days(seed):
            ends = [m.stock[i] + m.order[i] - demands[i] for i in range(2)]
            left = [lpadp.positive_part(end) for end in ends]
            cost = fee * sent + sum(left) + penalty * sum(lpadp.positive_part(-e) for e in ends)
            outcomes.append((chance * (1 - 0.1 * sent), left, sign * cost))
        return lpadp.Step(m.stock, m.order, outcomes)

    return step


def shop_arrays(seed, fee=1.5):
    """P and costs, with states and actions both numbered as in STATES."""
    P, costs = np.zeros((len(STATES),) * 3), np.full((len(STATES),) * 2, np.inf)
    for (s, stock), (a, order) in itertools.product(enumerate(STATES), repeat=2):
        if (stock + order).max() <= SHELF and order.sum() <= TRUCK:
            P[s, a, s], costs[s, a] = 0.1 * order.any(), 0.0
            for chance, demands, penalty in days(seed):
                left, share = np.maximum(stock + order - demands, 0), 1 - 0.1 * order.any()
                lost = np.maximum(demands - stock - order, 0).sum()
                P[s, a, number(left)] += share * chance
                costs[s, a] += share * chance * (fee * order.any() + left.sum() + penalty * lost)
    return P, costs


def number(points):
    return np.asarray(points) @ [SHELF + 1, 1]


def listed_shop(seed, sign=1, **options):
    """The same shop from two plain functions."""
    P, costs = shop_arrays(seed)

    def actions(state):
        return [tuple(order) for order in STATES[np.isfinite(costs[number(state)])]]

    def outcomes(state, action):
        s, a = number(state), number(action)
        return [(p, tuple(x), sign * costs[s, a]) for p, x in zip(P[s, a], STATES, strict=True)]

    return lpadp.MDP(actions, outcomes, (0, 0), sense="min" if sign > 0 else "max", **options)


def pyomo_shop(seed, sign=1, **options):
    sense = "min" if sign > 0 else "max"
    return lpadp.PyomoMDP(shop_step(seed, sign), (0, 0), sense=sense, **options)
