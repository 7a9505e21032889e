"""What every method returns."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.budget import Trace
from lpadp.mdp.errors import InputError
from lpadp.mdp.formulation import Formulation, HasFormulation
from lpadp.mdp.model import Model
from lpadp.mdp.policy import Policy, ValueFunction
from lpadp.mdp.tabular import TabularMDP
from lpadp.mdp.truncation import Truncation

Status = Literal["solved", "time_limit", "iteration_limit", "interrupted"]


@dataclass(frozen=True, eq=False)
class Occupancy:
    """An LP's duals: the state-action pairs with positive weight.

    Under discounting a weight is the expected discounted number of visits, and they sum to
    1 / (1 − discount). Under average cost it is a share of the steps, and they sum to 1.
    """

    states: IntArray
    actions: IntArray
    weights: FloatArray
    times: IntArray | None = None
    """With a horizon, each pair's period."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Solution(HasFormulation):
    """A value function, a policy and how they were reached, in the user's sense and units."""

    model: Model
    method: str
    status: Status
    value: ValueFunction
    policy: Policy
    seconds: float
    iterations: int
    gain: float | None = None
    """The optimal average cost from the start state, from an exact solve."""
    objective: float | None = None
    """An approximate LP's objective. It is not a bound."""
    weights: FloatArray | None = None
    """An approximate LP's coefficients: value(X) = basis(X) @ weights."""
    bound: float | None = None
    """A proved bound on the optimum from the start state: lower for costs, upper for rewards."""
    proof: str | None = None
    """The name of the bound's argument, where the model proved it rather than the method."""
    occupancy: Occupancy | None = None
    truncation: Truncation | None = None
    """The box on which an exact solve cut off an unbounded model."""
    prices: FloatArray | None = None
    """For each budget on a second cost, what one more unit of it would be worth."""
    history: tuple[Trace, ...] = ()
    """How the method converged."""
    formulation: Formulation | None = None

    @property
    def values(self) -> FloatArray | None:
        """For a tabular model, the value of every state at time 0."""
        if not isinstance(self.model, TabularMDP):
            return None
        return self.value(np.arange(self.model.state_count))

    def action_probabilities(self, states: ArrayLike, t: int = 0) -> FloatArray:
        """Shape (n, A). The columns are a tabular model's actions, or else `policy.actions`."""
        if hasattr(self.policy, "action_probabilities"):
            return np.asarray(self.policy.action_probabilities(states, t))
        if not isinstance(self.model, TabularMDP):
            raise InputError("this policy draws nothing: policy(states) gives its actions")
        taken = self.policy(states, t=t)[:, None] == np.arange(self.model.action_count)
        return np.asarray(taken, np.float64)

    def from_pyomo(self, changed: Any, *, time_limit: float | None = None) -> "Solution":
        """Solve a model from `to_pyomo()` after any changes. The result claims no bound."""
        return self._formulation().solve_changed(changed, time_limit)

    def describe(self) -> list[str]:
        """Lines that tell a reader how the method reached this solution."""
        return []

    def __repr__(self) -> str:
        figures = {"gain": self.gain, "objective": self.objective, "bound": self.bound}
        shown = "".join(f", {name} {x:.6g}" for name, x in figures.items() if x is not None)
        return (
            f"<Solution of {self.model.name} by {self.method}: "
            f"{self.status} in {self.seconds:.3g} s{shown}>"
        )
