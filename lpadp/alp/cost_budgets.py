"""Budgets on second costs, which the approximate LP prices.

With a price for each budget, rows charge cost + price × second cost, and the objective pays back
price × limit. A bound for the priced costs, less that payment, bounds every policy within budget.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp.alp.master import typical_size
from lpadp.alp.rows import BellmanRows, Rows, Sample, period_slices
from lpadp.basis import Basis
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.lookahead import look_ahead
from lpadp.mdp.model import Model
from lpadp.mdp.policy import ValueFunction
from lpadp.mdp.second_costs import CostBudget, SecondCost
from lpadp.mdp.state_index import StateIndex, add_states, distinct, state_numbers
from lpadp.mdp.storing import Given, Stored
from lpadp.mdp.transitions import all_actions
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import InputError
from lpadp.runtime.threads import batches
from lpadp.simulation.policies import discount_in, stand_in_discount

_STATES_AT_ONCE = 1 << 12
_MOST_REMEMBERED = 1 << 18


def _limit_factor(model: Model, criterion: Criterion) -> float:
    """From a limit under the model's criterion to one under the LP's."""
    if model.criterion.kind == "average":
        return 1 / (1 - criterion.discount) if criterion.kind == "discounted" else 1.0
    if criterion != model.criterion or criterion.kind == "total":
        raise InputError(
            "with a budget, an approximate LP takes neither the total criterion nor another "
            "discount than the model's"
        )
    return 1.0


class PricedRows(BellmanRows):
    """The rows of `pairs`, which are states with actions, with a variable for each price.

    That variable is the price times `units`, a typical second cost, so it is like a first cost.
    """

    def __init__(
        self,
        model: Model,
        basis: Basis,
        criterion: Criterion,
        budgets: Sequence[CostBudget],
        pairs: Sample,
    ) -> None:
        super().__init__(model, basis, criterion)
        self.limits = _limit_factor(model, criterion) * np.array([each.limit for each in budgets])
        self.costs = [SecondCost(model, each.cost) for each in budgets]
        self.price_columns = self.reserve(len(budgets))
        assert pairs.actions is not None
        pieces = period_slices(pairs.times, len(pairs))
        blocks = [_spending(self.costs, pairs.states[at], pairs.actions[at], t) for t, at in pieces]
        self.spending = np.concatenate(blocks)
        sizes = np.abs(self.spending)
        least = sizes.min(axis=0, where=sizes > 0, initial=np.inf)
        # Most actions may spend far more than the whole budget.
        self.units = np.minimum(list(map(typical_size, sizes.T)), np.maximum(least, self.limits))

    def prices(self, variables: FloatArray) -> FloatArray:
        return np.asarray(np.maximum(variables[self.price_columns], 0) / self.units)

    def policy(self, variables: FloatArray) -> "PricedPolicy":
        value, prices = self.value(variables), self.prices(variables)
        return PricedPolicy(self.model, value, prices, self.costs, self.discount)

    def charges(self, variables: FloatArray, first: int, rows: slice | IntArray) -> FloatArray:
        return np.asarray((self.spending[first:][rows] * self.prices(variables)).sum(axis=1))

    def bound(
        self, variables: FloatArray, violations: FloatArray, least_cost: float = 0.0
    ) -> float | None:
        priced = super().bound(variables, violations, least_cost)
        return None if priced is None else priced - float(self.prices(variables) @ self.limits)

    def price_rows(self, sign: float, prices: FloatArray | float = 0.0) -> Rows:
        """Side rows that hold each price to at most these if `sign` is 1, and at least if −1."""
        own = np.eye(len(self.units), self.count, self.price_columns[0])
        return self.side_rows(sign * own, sign * prices * self.units + 0.0)

    def objective_from(self, means: FloatArray) -> FloatArray:
        objective = super().objective_from(means)
        objective[self.price_columns] = -self.limits / self.units
        return objective

    def _build(self, t: int, states: IntArray, actions: IntArray) -> Rows:
        rows = super()._build(t, states, actions)
        charges = _spending(self.costs, states, actions, t) / self.units
        return replace(rows, matrix=rows.matrix - self._placed(charges, self.price_columns[0]))


def _spending(costs: list[SecondCost], states: IntArray, actions: IntArray, t: int) -> FloatArray:
    return np.column_stack([cost(states, actions, t) for cost in costs])


class PricedPolicy:
    """Takes the first action that is best for cost + prices · second costs + discount × E value."""

    saved_as = "policy/priced"

    def __init__(
        self,
        model: Model,
        value: ValueFunction,
        prices: FloatArray,
        costs: list[SecondCost],
        discount: float,
    ) -> None:
        self.model, self.value, self.prices = model, value, prices
        self._costs, self.discount = costs, discount
        self._forget()

    def _charges(self, states: IntArray, actions: IntArray, t: int) -> FloatArray:
        """What each checked state's action (n, k) pays for its second costs."""
        return _spending(self._costs, states, actions, t) @ self.prices

    def decision_values(self, states: IntArray, actions: IntArray, t: int) -> FloatArray:
        """Cost + charges + discount × E value of each action (n, k), in the user's sense."""
        ahead = look_ahead(self.model, self.value, states, self.discount, actions, t)
        later = self.discount * (ahead.value + ahead.drift) if self.discount else 0.0
        return self.model.sign * (ahead.cost + self._charges(states, actions, t) + later) + 0.0

    def _forget(self) -> None:
        """Listing actions is slow, and a simulation keeps returning to the same states."""
        self._known = StateIndex.empty(self.model.dimension + 1, _MOST_REMEMBERED)
        self._actions = np.empty((_MOST_REMEMBERED, self.model.action_size), np.int64)

    def __call__(self, states: ArrayLike, t: int = 0) -> IntArray:
        model = self.model
        batch, t = model.as_states(states), model.as_time(t) if model.horizon else 0
        best = np.empty((len(batch), model.action_size), np.int64)
        for rows in batches(len(batch), _STATES_AT_ONCE):
            some, before = batch[rows], int(self._known.filled[0])
            if before + len(some) > _MOST_REMEMBERED:
                self._forget()
                before = 0
            keys = np.column_stack([some, np.full(len(some), t)])
            if len(new := distinct(keys[state_numbers(self._known, keys) < 0])[0]):
                self._actions[before : before + len(new)] = self._decide(new[:, :-1].copy(), t)
                add_states(self._known, new)
            best[rows] = self._actions[state_numbers(self._known, keys)]
        return model.for_user(best)

    def _decide(self, states: IntArray, t: int) -> IntArray:
        owners, actions = all_actions(self.model, states, t)
        ahead = look_ahead(self.model, self.value, states[owners], self.discount, actions, t)
        charges = self._charges(states[owners], actions, t)
        order = np.lexsort((ahead.cost + charges + self.discount * ahead.drift, owners))
        return actions[order[np.searchsorted(owners, np.arange(len(states)))]]

    def stored(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "value": Given(self.value, "value"),
            "prices": self.prices,
            "costs": self._costs,
            "discount": stand_in_discount(self.model, self.discount),
        }

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        costs = [each.get("costs", SecondCost) for each in stored.each("costs")]
        if not costs:
            raise InputError("there is no second cost")
        value, prices = stored.function("value", "value"), stored.floats("prices", [len(costs)])
        return cls(stored.model, value, prices, costs, discount_in(stored))

    def __repr__(self) -> str:
        return f"<greedy policy for {self.value}, at the prices {self.prices}>"
