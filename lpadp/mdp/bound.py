"""A bound on the optimum that a model proves from its own structure."""

from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from lpadp.mdp.budget import Budget
from lpadp.mdp.formulation import Formulation, HasFormulation
from lpadp.mdp.solution import Status


@dataclass(frozen=True)
class Bound(HasFormulation):
    """No policy does better than `value` from the start state, in the user's sense and units."""

    value: float
    """Lower for costs, upper for rewards."""
    proof: str
    """A short name for the argument."""
    status: Status = "solved"
    """Why the search for a tighter bound ended. The bound holds whatever the reason."""
    formulation: Formulation | None = field(default=None, repr=False, compare=False)
    """The LP behind `to_pyomo` and `write_lp`, where there is one."""


@runtime_checkable
class ProvesBound(Protocol):
    def prove_bound(self, budget: Budget) -> Bound | None:
        """The best bound found by the time limit or Ctrl-C, or None if there is no proof.

        With no time limit, the effort is small and the result is the same in every run.
        """
