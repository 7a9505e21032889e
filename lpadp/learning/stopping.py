"""Optimal stopping by regression on sample paths (Longstaff and Schwartz 2001)."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lpadp.basis import Polynomial
from lpadp.learning.approximation import as_store
from lpadp.learning.steps import fraction
from lpadp.learning.stores import Store
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray, as_floats
from lpadp.runtime.errors import InputError


def _checked(paths: ArrayLike, payoffs: ArrayLike) -> tuple[FloatArray, FloatArray]:
    states, rewards = np.atleast_3d(as_floats(paths, "paths")), as_floats(payoffs, "payoffs")
    if rewards.ndim != 2 or states.shape[:2] != rewards.shape or not rewards.size:
        raise InputError("paths must have shape (n, T) or (n, T, d), and payoffs (n, T)")
    return states, rewards


@dataclass(frozen=True, eq=False)
class StoppingRule:
    """Stop at the first date whose payoff beats the estimated worth of going on, or at the last."""

    stores: tuple[Store | None, ...]
    """For each date but the last, E value at the next date. None where there was nothing to fit."""
    discount: float
    in_the_money: bool

    def continuation(self, states: FloatArray, t: int) -> FloatArray:
        """The discounted worth of not stopping in states (n, d) at date t."""
        store = self.stores[t]
        return np.zeros(len(states)) if store is None else self.discount * store(states)

    def stops(self, states: FloatArray, payoffs: FloatArray, t: int) -> BoolArray:
        if t == len(self.stores):
            return np.ones(len(states), np.bool_)
        chosen = payoffs > (0 if self.in_the_money else -np.inf)
        if chosen.any():
            chosen[chosen] = payoffs[chosen] > self.continuation(states[chosen], t)
        return chosen

    def dates(self, paths: ArrayLike, payoffs: ArrayLike) -> IntArray:
        """When each path stops. For an unbiased figure, pass paths that the rule never saw."""
        states, rewards = _checked(paths, payoffs)
        if rewards.shape[1] != len(self.stores) + 1:
            raise InputError(f"the rule is for paths of {len(self.stores) + 1} dates")
        dates, going = np.zeros(len(states), np.int64), np.arange(len(states))
        for t in range(rewards.shape[1]):
            dates[going] = t
            going = going[~self.stops(states[going, t], rewards[going, t], t)]
        return dates


def fit_stopping(
    paths: ArrayLike,
    payoffs: ArrayLike,
    store: Any = None,
    *,
    discount: float = 1.0,
    in_the_money: bool = True,
    realised: bool = True,
) -> StoppingRule:
    """Work back through `paths` (n, T) or (n, T, d), where stopping earns `payoffs` (n, T).

    store: a basis or any store, by default a cubic. Each date gets its own.
    in_the_money: fit, and stop early, only where the payoff is positive.
    realised: regress on what a path went on to earn, and not on its estimated value.
    """
    states, rewards = _checked(paths, payoffs)
    blank, last = as_store(Polynomial(3) if store is None else store), rewards.shape[1] - 1
    stores: list[Store | None] = [None] * last
    discount, worth = fraction("discount", discount), rewards[:, last]
    for t in reversed(range(last)):
        fitted = rewards[:, t] > (0 if in_the_money else -np.inf)
        if fitted.any():
            stores[t] = fresh = copy.deepcopy(blank)
            fresh.update(states[fitted, t], worth[fitted])
        rule, worth = StoppingRule(tuple(stores), discount, in_the_money), discount * worth
        if not realised and fitted.any():
            worth[fitted] = rule.continuation(states[fitted, t], t)
        worth = np.where(rule.stops(states[:, t], rewards[:, t], t), rewards[:, t], worth)
    return StoppingRule(tuple(stores), discount, in_the_money)
