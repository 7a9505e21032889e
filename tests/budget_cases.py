"""Small problems with second costs, and their optima by SciPy's LP solver."""

import numpy as np
import scipy.optimize
from reference import ending_arrays, random_arrays

import lpadp

KINDS = ["discounted", "average", "total", "finite"]
OPTIONS = {
    "discounted": {"discount": 0.9},
    "average": {"criterion": "average"},
    "total": {"criterion": "total"},
    "finite": {"horizon": 3, "discount": 0.8},
}


def least(kind, P, costs, terminal=0.0, spends=(), limits=()):
    """The least cost from state 0 within the limits, or None."""
    count, actions = costs.shape
    own, ahead = np.repeat(np.eye(count), actions, axis=0).T, P.reshape(-1, count).T
    sources, periods = np.eye(count)[0], 3 if kind == "finite" else 1
    objective = np.tile(np.nan_to_num(costs.ravel(), posinf=0), periods)
    if kind == "finite":
        balance = np.kron(np.eye(3), own) - 0.8 * np.kron(np.eye(3, k=-1), ahead)
        sources = np.pad(sources, (0, 2 * count))
        objective[-costs.size :] += 0.8 * (terminal * np.ones(count)) @ ahead
    elif kind == "average":
        balance, sources = np.vstack([own - ahead, np.ones(costs.size)]), np.eye(count + 1)[-1]
    elif kind == "total":
        balance, sources = (own - ahead)[:-1], sources[:-1]
    else:
        balance = own - 0.9 * ahead
    bounds = [(0, None if np.isfinite(cost) else 0) for cost in costs.ravel()] * periods
    rows = [np.tile(spend.ravel(), periods) for spend in spends] or None
    found = scipy.optimize.linprog(objective, rows, list(limits) or None, balance, sources, bounds)
    return found.fun if found.success else None


class Case:
    """Its limits are a little above what the most frugal policy for each spends, by `slack`."""

    def __init__(self, kind, seed, sign=1, budgets=1, slack=0.15):
        self.kind, self.sign = kind, sign
        self.P, self.costs = ending_arrays(seed) if kind == "total" else random_arrays(seed, 6)
        self.terminal = np.arange(6.0) * (kind == "finite")
        self.spends = np.random.default_rng(seed + 1).uniform(1, 9, (budgets, *self.costs.shape))
        self.spends[:, -1] *= kind != "total"
        usable = np.where(np.isfinite(self.costs), self.spends, np.inf)
        self.limits = [(1 + slack) * least(kind, self.P, each) for each in usable]
        self.budgets = list(map(lpadp.CostBudget, self.spends, self.limits))
        payoff = {"costs": self.costs} if sign > 0 else {"rewards": -self.costs}
        self.model = lpadp.TabularMDP(
            self.P, **payoff, **OPTIONS[kind], terminal=sign * self.terminal
        )

    def optimum(self, extra=0.0):
        limits = np.add(self.limits, extra)
        return least(self.kind, self.P, self.costs, self.terminal, self.spends, limits)
