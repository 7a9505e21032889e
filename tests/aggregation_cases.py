"""Small random models and schemes, with dense solvers that share no code with the library."""

import itertools

import numpy as np

import lpadp
from lpadp.aggregation import Bins, Grid, Hard, Representatives, Soft
from lpadp.models.queueing import QueueingNetwork

CRITERIA = {
    "discounted": {"discount": 0.9},
    "average": {"criterion": "average"},
    "finite": {"horizon": 5, "discount": 0.95},
    "total": {"criterion": "total"},
}
KINDS = ("hard", "soft", "grid", "bins", "representatives")


def stochastic(rng, *shape):
    weights = rng.random(shape) * (rng.random(shape) < 0.5)
    weights[..., 0] += 0.05
    return weights / weights.sum(axis=-1, keepdims=True)


def random_arrays(rng, states=12, actions=3, ends=False):
    """Every state leads to state 0, which absorbs for free if the model `ends`."""
    P, costs = stochastic(rng, states, actions, states), rng.uniform(1, 5, (states, actions))
    if ends:
        P[0], costs[0] = np.eye(states)[0], 0
    return P, costs


def random_scheme(rng, kind, states):
    """A scheme that keeps state 0 apart, with its dense aggregation and disaggregation."""
    size = int(rng.integers(3, states))
    nodes = np.sort([0, 1, states - 1, *rng.permutation(np.arange(2, states - 1))[: size - 3]])
    line, picks = np.arange(states), np.eye(states)[nodes]
    if kind == "grid":
        shares = np.column_stack([np.interp(line, nodes, unit) for unit in np.eye(size)])
        return Grid([nodes]), shares, picks
    if kind == "representatives":
        nearest = np.abs(line[:, None] - nodes).argmin(axis=1)
        return Representatives(nodes), np.eye(size)[nearest], picks
    if kind == "soft":
        shares, members = stochastic(rng, states, size), stochastic(rng, size, states)
        shares[0], members[0] = np.eye(size)[0], np.eye(states)[0]
        return Soft(shares, members), shares, members
    if kind == "bins":
        scheme, labels = Bins([nodes[1:]]), np.digitize(line, nodes[1:])
    else:
        labels = np.append(-7, 3 * rng.integers(0, size, states - 1))
        scheme = Hard(labels)
    shares = (labels[:, None] == np.unique(labels)).astype(float)
    return scheme, shares, (shares / shares.sum(axis=0)).T


def iterate(backup, size, criterion, terminal=0.0):
    """Value iteration on `backup(values, discount)`: the values, and the gain or None."""
    values, discount = np.zeros(size) + terminal, criterion.get("discount", 1.0)
    is_average = criterion.get("criterion") == "average"
    for _ in range(criterion.get("horizon", 50_000)):
        change = backup(values, discount) - values
        values = values + ((change - change[0]) / 2 if is_average else change)
        if "horizon" not in criterion and np.ptp(change if is_average else [*change, 0]) < 1e-12:
            break
    return values, change[0] if is_average else None


def optimum(P, costs, criterion, terminal=0.0):
    return iterate(lambda v, a: (costs + a * P @ v).min(axis=1), len(P), criterion, terminal)


def policy_cost(P, costs, actions, criterion):
    states = np.arange(len(P))
    return optimum(P[states, actions][:, None], costs[states, actions][:, None], criterion)


def crossing(capacity=None, rate=0.6, **options):
    """A criss-cross network."""
    limit = {} if capacity is None else {"capacity": capacity}
    queues = [
        {"name": "a", "server": "A", "arrival_rate": rate, "service_rate": 2, "next": "b"},
        {"name": "b", "server": "B", "service_rate": 1},
        {"name": "c", "server": "A", "arrival_rate": rate, "service_rate": 2},
    ]
    return QueueingNetwork([queue | limit for queue in queues], **options)


def crossing_arrays(capacity, rate=0.6):
    """The same network written out by hand: its states, actions, P and costs."""
    states = list(itertools.product(range(capacity + 1), repeat=3))
    actions, number = list(itertools.product((-1, 0, 2), (-1, 1))), states.index
    moves = {0: (2, (-1, 1, 0)), 1: (1, (0, -1, 0)), 2: (2, (0, 0, -1))}
    P = np.zeros((len(states), len(actions), len(states)))
    costs = np.full(P.shape[:2], np.inf)
    for (i, state), (u, action) in itertools.product(enumerate(states), enumerate(actions)):
        served = [queue for queue in action if queue >= 0]
        if all(state[queue] for queue in served):
            costs[i, u] = sum(state)
            for speed, move in [(rate, (1, 0, 0)), (rate, (0, 0, 1)), *map(moves.get, served)]:
                after = tuple(np.add(state, move).tolist())
                P[i, u, number(after) if after in states else i] += speed / (2 * rate + 3)
        P[i, u, i] += 1 - P[i, u].sum()
    return np.array(states), np.array(actions), P, costs


def single_queue(arrival=0.3, service=0.4, seen=None, **criterion):
    """An unbounded queue from two functions, in which serving costs nothing."""

    def outcomes(state, serve):
        (x,) = state
        if seen is not None:
            seen.add(x)
        down = service * serve
        return [(arrival, (x + 1,), x), (down, (max(x - 1, 0),), x), (1 - arrival - down, (x,), x)]

    return lpadp.MDP(lambda state: (0, 1), outcomes, (0,), **criterion)
