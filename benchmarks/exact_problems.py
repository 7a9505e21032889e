"""Seeded problems as a user would hold them: P (S·A, S) in CSR, and costs (S, A)."""

import itertools

import numpy as np
import scipy.sparse
import scipy.stats


def _assemble(targets, chances, costs):
    """From next states and their chances, both of shape (S, A, outcomes)."""
    states, actions, outcomes = targets.shape
    starts = np.arange(states * actions + 1, dtype=np.int32) * outcomes
    entries = np.broadcast_to(chances, targets.shape).flatten()
    P = scipy.sparse.csr_array(
        (entries, targets.astype(np.int32).ravel(), starts), shape=(states * actions, states)
    )
    P.sum_duplicates()
    P.eliminate_zeros()
    return P, np.ascontiguousarray(np.broadcast_to(costs, (states, actions)), float)


def queueing(states):
    """The four-queue network of de Farias and Van Roy (2003), with equal capacities."""
    side = round(states**0.25)
    x = np.indices((side,) * 4, np.int32).reshape(4, -1)
    stride, own = side ** np.arange(3, -1, -1), np.arange(side**4, dtype=np.int32)
    arrive = [own + stride[q] * (x[q] < side - 1) for q in (0, 2)]
    serve = [
        own + (stride[q + 1] - stride[q]) * ((x[q] > 0) & (x[q + 1] < side - 1))
        if q in (0, 2)
        else own - stride[q] * (x[q] > 0)
        for q in range(4)
    ]
    rates = [0.12, 0.12, 0.28, 0.28]
    pairs = list(itertools.product((0, 3), (1, 2)))
    targets = np.array([[*arrive, serve[a], serve[b], own] for a, b in pairs], np.int32)
    chances = [[0.08, 0.08, rates[a], rates[b], 0.84 - rates[a] - rates[b]] for a, b in pairs]
    return _assemble(targets.transpose(2, 0, 1), np.array(chances), x.sum(axis=0)[:, None])


def tandem(states):
    """Two queues in series, each with a slow and a costly fast server."""
    side = round(states**0.5)
    first, second = np.indices((side, side), np.int32).reshape(2, -1)
    own = first * side + second
    moves = [
        own + side * (first < side - 1),
        own + (1 - side) * ((first > 0) & (second < side - 1)),
        own - (second > 0),
        own,
    ]
    speeds = np.array(list(itertools.product((0.2, 0.35), repeat=2)))
    chances = np.column_stack([np.full(4, 0.25), speeds, 0.75 - speeds.sum(axis=1)])
    costs = (first + 1.5 * second)[:, None] + 100 * (speeds**2).sum(axis=1)
    return _assemble(np.repeat(np.stack(moves, 1)[:, None], 4, axis=1), chances, costs)


def inventory(states):
    """One product with lost sales, a fixed charge for an order, and orders in lots of four."""
    stock, orders, demand = np.arange(states, dtype=np.int32), 4 * np.arange(6), np.arange(10)
    chances = scipy.stats.binom.pmf(demand, 9, 0.5)
    level = stock[:, None] + orders.astype(np.int32)
    left = np.clip(level[:, :, None] - demand.astype(np.int32), 0, states - 1)
    lost = np.append(np.maximum(demand - demand[:, None], 0) @ chances, 0)[np.minimum(level, 10)]
    costs = 20.0 * (orders > 0) + orders + 0.1 * level + 10 * lost
    return _assemble(left, chances, np.where(level < states, costs, np.inf))


def pipeline(states):
    """Lost sales with a lead time: the stock, and three orders of up to seven units."""
    shape = (max(states // 512, 2), 8, 8, 8)
    stock, due, *later = np.indices(shape, np.int32).reshape(4, -1)
    demand = np.arange(8, dtype=np.int32)
    chances = scipy.stats.binom.pmf(demand, 7, 0.5)
    left = np.maximum(stock[:, None] - demand, 0)
    after = (
        np.minimum(left + due[:, None], shape[0] - 1) * 512
        + (later[0] * 64 + later[1] * 8)[:, None]
    )
    costs = (left + 9 * np.maximum(demand - stock[:, None], 0)) @ chances
    return _assemble(after[:, None] + demand[:, None], chances, costs[:, None])


def random(states, actions=5, outcomes=10):
    rng = np.random.default_rng(states)
    targets = rng.integers(states, size=(states, actions, outcomes), dtype=np.int32)
    chances = rng.dirichlet(np.ones(outcomes), (states, actions))
    return _assemble(targets, chances, rng.random((states, actions)))


def grid(states, walls=0.1):
    """Reach the far corner past scattered walls, slipping sideways one step in five."""
    side = round(states**0.5)
    row, column = np.indices((side, side), np.int32).reshape(2, -1)
    own, goal = row * side + column, side * side - 1
    wall = (np.random.default_rng(side).random(side * side) < walls) & (row + column < 2 * side - 6)
    moves = []
    for down, right in (-1, 0), (0, 1), (1, 0), (0, -1):
        target = np.clip(row + down, 0, side - 1) * side + np.clip(column + right, 0, side - 1)
        moves.append(np.where(wall[target] | (own == goal), own, target))
    targets = np.array([[moves[a], moves[a - 1], moves[a - 3]] for a in range(4)], np.int32)
    return _assemble(targets.transpose(2, 0, 1), np.array([0.8, 0.1, 0.1]), (own != goal)[:, None])


def dense(states, actions=10):
    rng = np.random.default_rng(states)
    P = rng.random((states, actions, states))
    return P / P.sum(axis=2, keepdims=True), rng.random((states, actions))


PROBLEMS = {f.__name__: f for f in (queueing, tandem, inventory, pipeline, random, grid, dense)}
