"""A second cost, such as energy or overtime, and a budget on it."""

import contextlib
import inspect
import math
import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.model import Model
from lpadp.mdp.storing import Given, Stored
from lpadp.runtime.arrays import FloatArray, IntArray, as_floats
from lpadp.runtime.errors import InputError, LpadpError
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


class SecondCost:
    """A user's cost, as a checked function of checked states and actions (n, k)."""

    saved_as = "cost/second"

    def __init__(self, model: Model, cost: CostLike) -> None:
        self._model, self._cost, self._takes_time = model, cost, False
        self._function: Callable[..., ArrayLike]
        if callable(cost):
            refresh(cost)
            self._function = cost
            self._takes_time = bool(model.horizon) and "t" in inspect.signature(cost).parameters
            return
        if not isinstance(model, TabularMDP):
            raise InputError("a second cost must be a function of a batch of states and actions")
        try:
            table = np.array(cost, np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"a second cost must be an array of numbers: {error}") from error
        if table.shape != model.costs.shape:
            raise InputError(
                f"a second cost must have shape {model.costs.shape}, not {table.shape}"
            )
        self._function = lambda states, actions: table[states[:, 0], actions]

    def __call__(self, states: IntArray, actions: IntArray, t: int) -> FloatArray:
        given = states.copy(), self._model.for_user(actions.copy())
        try:
            result = self._function(*given, t=t) if self._takes_time else self._function(*given)
        except LpadpError:
            raise
        except Exception as error:
            raise InputError(
                f"the second cost, called with a batch of states {given[0].shape} and of actions "
                f"{given[1].shape}: {type(error).__name__}: {error}"
            ) from error
        costs = as_floats(result, "a second cost")
        if costs.shape not in ((len(states),), (len(states), 1)):
            raise InputError(f"a second cost must have shape ({len(states)},), not {costs.shape}")
        return costs.ravel()

    def stored(self) -> dict[str, Any]:
        model, cost = self._model, self._cost
        if isinstance(model, TabularMDP) and not self._takes_time:
            pairs, table = np.argwhere(model.costs < np.inf), np.zeros(model.costs.shape)
            with contextlib.suppress(InputError):
                table[model.costs < np.inf] = self(pairs[:, :1], pairs[:, 1:], 0)
                return {"table": table}
        return {"function": Given(cost, "cost")}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        if stored.has("table"):
            return cls(stored.solved, stored.floats("table", [None, None]))
        return cls(stored.solved, stored.function("function", "cost"))
