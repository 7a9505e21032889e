"""A second cost, such as energy or overtime, and a budget on it."""

import contextlib
import math
import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp.model import Model
from lpadp.mdp.storing import Given, Stored
from lpadp.mdp.user_calls import BatchFunction, errors_of, one_per_state
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import InputError
from lpadp.runtime.frozen_values import refresh

CostLike = ArrayLike | Callable[..., ArrayLike]


@dataclass(frozen=True, eq=False)
class CostBudget:
    """Keep a second cost within `limit`, in expectation from the start state.

    It adds up as the model's own cost does: discounted, per step, in total or to the horizon.
    `cost` is a function from a batch of states (n, d) and their actions to (n,), which with a
    horizon may take `t=`. For a tabular model it may be an array (S, A).
    """

    cost: CostLike
    limit: float

    def __post_init__(self) -> None:
        if not (isinstance(self.limit, numbers.Real) and math.isfinite(self.limit)):
            raise InputError(f"a budget's limit must be a finite number, not {self.limit!r}")


def as_list(constraints: Any) -> list[Any]:
    """No constraint, one, or several."""
    if constraints is None:
        return []
    is_many = isinstance(constraints, Iterable) and not isinstance(constraints, str)
    return list(constraints) if is_many else [constraints]


def _by_table(model: Model, cost: ArrayLike) -> Callable[[IntArray, IntArray], FloatArray]:
    if (tabular := model.as_table()) is None:
        raise InputError("a second cost must be a function of a batch of states and actions")
    try:
        table = np.array(cost, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"a second cost must be an array of numbers: {error}") from error
    if table.shape != tabular.costs.shape:
        raise InputError(f"a second cost must have shape {tabular.costs.shape}, not {table.shape}")
    return lambda states, actions: table[states[:, 0], actions]


class SecondCost:
    """A user's cost, as a checked function of checked states and actions (n, k)."""

    saved_as = "cost/second"

    def __init__(self, model: Model, cost: CostLike) -> None:
        refresh(cost)
        self._model, self._cost = model, cost
        function = cost if callable(cost) else _by_table(model, cost)
        self._function = BatchFunction(function, model.horizon, usual=2)

    def __call__(self, states: IntArray, actions: IntArray, t: int) -> FloatArray:
        actions = self._model.for_user(actions)
        shapes = f"a batch of states {states.shape} and of actions {actions.shape}"
        with errors_of(f"the second cost, called with {shapes}"):
            costs = self._function(states, actions, t=t)
        return one_per_state(costs, len(states), "a second cost")

    def stored(self) -> dict[str, Any]:
        if (model := self._model.as_table()) is not None and not self._function.takes_time:
            pairs, table = np.argwhere(model.costs < np.inf), np.zeros(model.costs.shape)
            with contextlib.suppress(InputError):
                table[model.costs < np.inf] = self(pairs[:, :1], pairs[:, 1:], 0)
                return {"table": table}
        return {"function": Given(self._cost, "cost")}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        if stored.has("table"):
            return cls(stored.solved, stored.floats("table", [None, None]))
        return cls(stored.solved, stored.function("function", "cost"))
