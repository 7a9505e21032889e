"""Every policy of a tiny model, in exact fractions. It shares no code with the library."""

import itertools
import math
from fractions import Fraction

import numpy as np

NEARLY_ONE = 1 - Fraction(1, 10**400)
"""With this discount, (1 − discount) × value is the gain, to far more digits than a float has."""


def _solve(moves, costs, discount):
    count = len(costs)
    rows = [
        [(i == j) - discount * p for j, p in enumerate(row)] + [cost]
        for i, (row, cost) in enumerate(zip(moves, costs, strict=True))
    ]
    for i in range(count):
        rows[i] = [entry / rows[i][i] for entry in rows[i]]
        for k in range(count):
            if k != i and rows[k][i]:
                rows[k] = [a - rows[k][i] * b for a, b in zip(rows[k], rows[i], strict=True)]
    return [row[-1] for row in rows]


def _totals(moves, costs):
    count = len(costs)
    reach = np.linalg.matrix_power((np.array(moves) > 0) + np.eye(count), count) > 0
    recurrent = (reach <= reach.T).all(axis=1)
    endless = reach[:, recurrent & (np.array(costs) != 0)].any(axis=1)
    moves = [[p * (not ends) for p in row] for row, ends in zip(moves, recurrent, strict=True)]
    totals = _solve(moves, costs, Fraction(1))
    return [math.inf if never else total for total, never in zip(totals, endless, strict=True)]


def _rows(P, costs, policy):
    moves = [[Fraction(p) for p in P[s, a]] for s, a in enumerate(policy)]
    own = [Fraction(costs[s, a]) for s, a in enumerate(policy)]
    return [[p / sum(row) for p in row] for row in moves], own


def _backed_up(P, costs, policy, later):
    rows = zip(*_rows(P, costs, policy), strict=True)
    return [cost + sum(p * v for p, v in zip(row, later, strict=True)) for row, cost in rows]


def figures(P, costs, policy, criterion):
    """A policy's values or gains. Under a horizon it has a row for each time."""
    if "horizon" in criterion:
        values = [0] * len(P)
        for decisions in policy[::-1]:
            values = _backed_up(P, costs, decisions, values)
        return values
    moves, own = _rows(P, costs, policy)
    if "discount" in criterion:
        return _solve(moves, own, Fraction(criterion["discount"]))
    if criterion["criterion"] == "total":
        return _totals(moves, own)
    values = _solve(moves, own, NEARLY_ONE)
    return [Fraction(round((1 - NEARLY_ONE) * v * 2**400), 2**400) for v in values]


def policies(costs):
    return itertools.product(*(np.flatnonzero(np.isfinite(row)) for row in costs))


def optimum(P, costs, criterion):
    if "horizon" not in criterion:
        each = [figures(P, costs, policy, criterion) for policy in policies(costs)]
        return list(map(min, zip(*each, strict=True)))
    values = [0] * len(P)
    for _ in range(criterion["horizon"]):
        each = [_backed_up(P, costs, policy, values) for policy in policies(costs)]
        values = list(map(min, zip(*each, strict=True)))
    return values
