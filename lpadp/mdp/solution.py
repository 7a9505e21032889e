"""What every method returns."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp.kinds.truncated import Truncation
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.policy import Policy, ValueFunction
from lpadp.mdp.storing import Given, rebuilt
from lpadp.runtime.arrays import FloatArray, IntArray, frame_of
from lpadp.runtime.errors import InputError, require_extra
from lpadp.runtime.files import PathLike
from lpadp.runtime.time_limits import Status, Trace

if TYPE_CHECKING:
    from lpadp.formats.decisions import ActionValues


_SHOWN_ATTEMPTS = 8

Method = Callable[..., "Solution"]
"""Called as method(model, time_limit=, seed=, progress=, **options)."""


class Formulation(Protocol):
    """The LP behind a result. It holds what is needed, and builds the LP only when asked."""

    def to_pyomo(self) -> Any: ...

    def write(self, path: PathLike) -> None: ...

    def solve_changed(self, block: Any, time_limit: float | None) -> "Solution": ...


class HasFormulation:
    formulation: Formulation | None

    def _formulation(self) -> Formulation:
        if self.formulation is None:
            raise InputError(
                "this result has no LP behind it; those of solve_alp and solve_exact do"
            )
        return self.formulation

    def to_pyomo(self) -> Any:
        """The LP as a Pyomo `ConcreteModel`, in the user's own units."""
        return self._formulation().to_pyomo()

    def write_lp(self, path: PathLike) -> None:
        """Write the LP to a file whose name ends in .lp or .mps."""
        self._formulation().write(path)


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


@dataclass(frozen=True)
class Attempt:
    """A policy that was tried. Its figure chose among policies, so it may be too good."""

    name: str
    figure: float
    """In the user's sense and units."""
    seconds: float
    led: bool = False
    """Whether it was ever the best so far."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Solution(HasFormulation):
    """A value function, a policy and how they were reached, in the user's sense and units."""

    model: Model
    """The model that was solved."""
    method: str
    """The method's name. The automatic choice gives the one that won."""
    status: Status
    """One of "solved", "truncated", "time_limit", "iteration_limit" and "interrupted"."""
    value: ValueFunction
    """value(states) has shape (n,). With a horizon it takes `t=`, counted from 0."""
    policy: Policy
    """policy(states) gives the actions, (n,) or (n, k). With a horizon it takes `t=`."""
    seconds: float
    """How long the solve took, by the clock."""
    iterations: int
    """The method's own count of its rounds."""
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
    """An LP's duals: `states`, `actions` and their `weights`."""
    truncation: Truncation | None = None
    """The box on which an exact solve cut off an unbounded model."""
    prices: FloatArray | None = None
    """For each budget on a second cost, what one more unit of it would be worth."""
    notes: tuple[str, ...] = ()
    """What a reader must know before using it, such as that there was no time to try anything."""
    winner: str | None = None
    """After a race, the name of the policy that won."""
    attempts: tuple[Attempt, ...] = ()
    """After a race, the policies that were measured."""
    history: tuple[Trace, ...] = ()
    """How the method converged."""
    formulation: Formulation | None = None
    """The LP behind `to_pyomo` and `write_lp`, where there is one."""

    @property
    def values(self) -> FloatArray | None:
        """For a tabular model, the value of every state at time 0."""
        table = self.model.as_table()
        return None if table is None else self.value(np.arange(table.state_count))

    def action_probabilities(self, states: ArrayLike, t: int = 0) -> FloatArray:
        """Shape (n, A). The columns are a tabular model's actions, or else `policy.actions`."""
        if hasattr(self.policy, "action_probabilities"):
            return np.asarray(self.policy.action_probabilities(states, t))
        if (table := self.model.as_table()) is None:
            raise InputError("this policy draws nothing: policy(states) gives its actions")
        taken = self.policy(states, t=t)[:, None] == np.arange(table.action_count)
        return np.asarray(taken, np.float64)

    def action_values(self, states: ArrayLike, t: int = 0) -> "ActionValues":
        """The policy's actions, and each available action's cost + discount × E value(next state).

        A separable decision has a value for each option of each part, with the other parts as
        the policy sets them. `states` may be a table's state names, or a data frame.
        """
        from lpadp.formats.decisions import action_values

        return action_values(self, states, t)

    def to_frame(self, states: ArrayLike | None = None, t: int = 0) -> Any:
        """A pandas data frame of states, by default all, with their actions and values by name."""
        from lpadp.formats.decisions import decisions

        require_extra("pandas")
        return frame_of(decisions(self, states, t).by_state())

    def save(self, path: PathLike) -> None:
        """Write one file, at exactly this path, that `lpadp.load_solution` reads back."""
        from lpadp.saving.solutions import write_solution

        write_solution(self, path)

    def for_model(self, model: Model) -> "Solution":
        """This value function and policy on a model of the same shape, such as one with new rates.

        A greedy policy looks ahead on the new model, and a table keeps its actions. What was
        proved for the old model, such as the bound, is left out, and the method is "start".
        """
        from lpadp.saving.fingerprint import check_alike

        require_model(model)
        check_alike(model, self.model)
        try:
            pieces = [Given(self.value, "value"), Given(self.policy, "policy")]
            value, policy = rebuilt(pieces, self.model, model)
        except InputError as error:
            raise InputError(f"this solution does not fit {model.name}: {error}") from None
        kept = {key: getattr(self, key) for key in ("status", "seconds", "weights", "prices")}
        return Solution(
            model=model, method="start", value=value, policy=policy, iterations=0, **kept
        )

    def from_pyomo(self, changed: Any, *, time_limit: float | None = None) -> "Solution":
        """Solve a model from `to_pyomo()` after any changes. The result claims no bound."""
        return self._formulation().solve_changed(changed, time_limit)

    def theory(self, states: IntArray, optimal: FloatArray) -> Iterable[tuple[str, float, float]]:
        """For `validate`: (name, measured, limit) for each bound that the method's theory gives.

        `optimal` has the optimal value of each state, in the user's sense.
        """
        return ()

    def describe(self) -> list[str]:
        """Lines for a reader: the notes, and then how this solution was reached."""
        return [*self.notes, *self._race_lines(), *self.details()]

    def details(self) -> list[str]:
        """The method's own lines in `describe`."""
        return []

    def _race_lines(self) -> list[str]:
        """The kinds of attempt, whose rough figures are no estimates to show."""
        if not self.winner:
            return []
        lines = [f"chose {self.winner}"]
        if names := list(dict.fromkeys(each.name.split(" on <")[0] for each in self.attempts)):
            shown = names if len(names) <= _SHOWN_ATTEMPTS else [*names[:_SHOWN_ATTEMPTS], "…"]
            lines.append(f"tried {len(self.attempts)} policies: {', '.join(shown)}")
        return lines

    def __repr__(self) -> str:
        figures = {"gain": self.gain, "objective": self.objective, "bound": self.bound}
        shown = "".join(f", {name} {x:.6g}" for name, x in figures.items() if x is not None)
        return (
            f"<Solution of {self.model.name} by {self.method}: "
            f"{'; '.join([*self.notes, self.status])} in {self.seconds:.3g} s{shown}>"
        )
