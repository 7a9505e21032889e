"""Weighted least squares on the Bellman error, by damped Gauss–Newton steps."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lpadp.alp.rows import BellmanRows
from lpadp.improvement.equations import least_squares, squared
from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.budget import Budget
from lpadp.mdp.errors import InputError
from lpadp.mdp.lookahead import look_ahead
from lpadp.mdp.model import Model
from lpadp.mdp.policy import ValueFunction, as_actions

_HALVINGS = 5


def actions_of(model: Model, policy: Any, states: IntArray) -> IntArray:
    """A policy's checked actions (n, k)."""
    if not callable(policy):
        raise InputError(f"a policy must be a function of a batch of states, not {policy!r}")
    return as_actions(model, states, policy(states.copy()))


@dataclass(frozen=True)
class Fit:
    variables: FloatArray
    error: float
    """The weighted mean of the squared residuals."""
    actions: IntArray
    weights: FloatArray


@dataclass(frozen=True)
class BellmanError:
    """Σ relevance(x) × (min over actions of [cost + discount × E V(x′)] − V(x) − g)².

    A negative residual, which the approximate LP would forbid, counts `caution` times.
    """

    rows: BellmanRows
    states: IntArray
    relevance: FloatArray
    caution: float = 1.0
    decide: Callable[[ValueFunction, IntArray], IntArray] | None = None
    """The actions (n, k) that a value function leads to, if they are not the greedy ones."""

    def at(self, variables: FloatArray) -> Fit:
        rows, value = self.rows, self.rows.value(variables)
        given = None if self.decide is None else self.decide(value, self.states)
        ahead = look_ahead(rows.model, value, self.states, rows.discount, given)
        change = rows.discount * ahead.drift - (1 - rows.discount) * ahead.value
        residuals = ahead.cost + change - rows.gain(variables)
        weights = self.relevance * np.where(residuals < 0, self.caution, 1.0)
        return Fit(variables, float(weights @ residuals**2), ahead.actions, weights)

    def of_policy(self, actions: IntArray, budget: Budget) -> FloatArray:
        """The variables with the least error when the actions are fixed."""
        sums = squared(self.rows, self.states, actions, self.relevance, budget)
        return least_squares(sums, np.zeros(self.rows.count))

    def descend(self, variables: FloatArray, damping: float, budget: Budget) -> Iterator[Fit]:
        """The start, and then fits with ever less error until no step finds one."""
        fit = self.at(variables)
        yield fit
        sums = squared(self.rows, self.states, fit.actions, fit.weights, budget)
        while True:
            step = least_squares(sums, fit.variables) - fit.variables
            tried = (self.at(fit.variables + damping / 2**k * step) for k in range(_HALVINGS))
            better = next((each for each in tried if each.error < fit.error), None)
            if better is None:
                return
            yield better
            sums, fit = self._updated(sums, fit, better, budget), better

    def _updated(self, sums: FloatArray, old: Fit, new: Fit, budget: Budget) -> FloatArray:
        """Late steps change few rows, and only those are built again."""
        changed = (old.actions != new.actions).any(axis=1) | (old.weights != new.weights)
        if changed.mean() > 0.5:
            return squared(self.rows, self.states, new.actions, new.weights, budget)
        removed, added = (
            squared(self.rows, self.states[changed], f.actions[changed], f.weights[changed], budget)
            for f in (old, new)
        )
        return sums - removed + added
