"""Slow, plain computations that share no code with the library, and small models to run them on."""

import itertools

import numpy as np
import scipy.optimize

from lpadp.models import QueueingNetwork


def random_arrays(seed, states=8, actions=3):
    """P (S, A, S) and costs (S, A), with some actions unavailable."""
    rng = np.random.default_rng(seed)
    P = rng.dirichlet(np.full(states, 0.4), (states, actions)) * 0.99 + 0.01 / states
    costs = rng.uniform(-1, 4, (states, actions))
    costs[:, 1:][rng.random((states, actions - 1)) < 0.2] = np.inf
    return P, costs


def ending_arrays(seed, states=6):
    """A total-cost problem whose last state is absorbing."""
    P, costs = random_arrays(seed, states)
    costs = np.abs(costs) + 0.1
    P[-1], costs[-1] = np.eye(states)[-1], 0.0
    return P, costs


def optimal_values(P, costs, discount):
    """By policy iteration. A discount of 1 needs the last state to be absorbing."""
    rows, policy = np.arange(len(P)), costs.argmin(axis=1)
    while True:
        chain = discount * P[rows, policy]
        chain[-1] *= discount < 1
        values = np.linalg.solve(np.eye(len(P)) - chain, costs[rows, policy])
        q = costs + discount * P @ values
        if (q[rows, policy] <= q.min(axis=1) + 1e-10).all():
            return values
        policy = q.argmin(axis=1)


def staged_values(P, costs, horizon, terminal, discount=1.0):
    values = [terminal]
    for _ in range(horizon):
        values.insert(0, (costs + discount * P @ values[0]).min(axis=1))
    return np.array(values)


def stationary(chain):
    system = np.vstack([chain.T - np.eye(len(chain)), np.ones(len(chain))])
    return np.linalg.lstsq(system, np.eye(len(chain) + 1)[-1])[0]


def whole_lp(P, costs, features, discount, states=None, relevance=None, violation_budget=None):
    """The optimal objective of the approximate LP, with every row written out."""
    states = np.arange(len(P)) if states is None else states
    where, action = np.nonzero(np.isfinite(costs[states]))
    matrix = features[states[where]] - discount * P[states[where], action] @ features
    limits, objective = costs[states[where], action], np.average(features[states], 0, relevance)
    if discount == 1:
        matrix, objective = np.c_[matrix, np.ones(len(matrix))], np.r_[0 * objective, 1]
    bounds = [(None, None)] * len(objective)
    if violation_budget is not None:
        count = len(states)
        matrix = np.r_[np.c_[matrix, -np.eye(count)[where]], [np.r_[0 * objective, [1] * count]]]
        limits, objective = np.r_[limits, count * violation_budget], np.r_[objective, [0] * count]
        bounds += [(0, None)] * count
    result = scipy.optimize.linprog(-objective, matrix, limits, bounds=bounds)
    return -result.fun if result.success else None


SMALL_QUEUES = [
    {
        "name": "a",
        "server": "A",
        "service_rate": 3,
        "arrival_rate": 1,
        "next": {"b": 0.7, "a": 0.1},
    },
    {"name": "b", "server": "B", "service_rate": 1.5, "holding_cost": 2, "next": {"c": 0.5}},
    {"name": "c", "server": "A", "service_rate": 2, "arrival_rate": 0.5, "holding_cost": 0.5},
]


def small_network(capacity=3, **options):
    return QueueingNetwork([{**queue, "capacity": capacity} for queue in SMALL_QUEUES], **options)


def small_network_arrays(capacity=3, idling=True):
    """The states, actions, P and costs of `small_network`, from the documented dynamics."""
    states = list(itertools.product(range(capacity + 1), repeat=3))
    actions = list(itertools.product([0, 2, -1], [1, -1]))
    P = np.zeros((len(states), len(actions), len(states)))
    costs = np.full(P.shape[:2], np.inf)
    step = np.vstack([np.eye(3, dtype=int), np.zeros(3, int)])
    routes = {0: [(1, 2.1), (0, 0.3), (3, 0.6)], 1: [(2, 0.75), (3, 0.75)], 2: [(3, 2.0)], -1: []}
    for (s, x), (a, action) in itertools.product(enumerate(states), enumerate(actions)):
        shirks = (action[0] < 0 and x[0] + x[2] > 0) or (action[1] < 0 and x[1] > 0)
        if any(q >= 0 and x[q] == 0 for q in action) or (shirks and not idling):
            continue
        costs[s, a] = x[0] + 2 * x[1] + 0.5 * x[2]
        moves = [(step[0], 1.0), (step[2], 0.5)]
        moves += [(step[to] - step[q], rate) for q in action for to, rate in routes[q]]
        for move, rate in moves:
            if max(x + move) <= capacity:
                P[s, a, states.index(tuple(x + move))] += rate / 6
        P[s, a, s] += 1 - P[s, a].sum()
    return np.array(states), np.array(actions), P, costs


def service_actions(state):
    return [0, 1]


def service_outcomes(state, action):
    """A queue of up to 12 jobs, with a slow free service and a fast dear one."""
    x, rate = state[0], 0.3 + 0.3 * action
    cost = x + 3.0 * action
    return [
        (0.25, (min(x + 1, 12),), cost),
        (rate, (max(x - 1, 0),), cost),
        (0.75 - rate, (x,), cost),
    ]


def service_arrays():
    P, costs = np.zeros((13, 2, 13)), np.zeros((13, 2))
    for x, action in itertools.product(range(13), range(2)):
        for chance, (after,), cost in service_outcomes((x,), action):
            P[x, action, after] += chance
            costs[x, action] = cost
    return P, costs
