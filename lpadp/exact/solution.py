"""What an exact solve returns."""

from dataclasses import dataclass

import numpy as np

from lpadp.exact.lookup import TablePolicy, TableValue
from lpadp.mdp.model import Model
from lpadp.mdp.solution import Solution
from lpadp.runtime.arrays import FloatArray, IntArray

_NAMED_STATES = 5


def name_states(model: Model, states: IntArray) -> str:
    names = ", ".join(model.state_name(state) for state in states[:_NAMED_STATES])
    if len(states) > _NAMED_STATES:
        names += f" and {len(states) - _NAMED_STATES:,} more"
    return f"state {names}" if len(states) == 1 else f"states {names}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ExactSolution(Solution):
    value: TableValue
    policy: TablePolicy
    algorithm: str
    error_bound: float | None
    """A proved limit on the error of every value or, under average cost, of every gain."""
    gains: FloatArray | None = None
    """Where the optimal gain differs between states, that of each of `states`."""

    @property
    def values(self) -> FloatArray | None:
        """For a tabular model, the value of every state at time 0."""
        if self.model.is_numbered and self.value.trusted is None:
            return self.value.table[: self.model.state_count].copy()
        return super().values

    @property
    def states(self) -> IntArray:
        """The states that were solved, at time 0."""
        return self.value.schedule.spaces[0].states()

    @property
    def infinite_states(self) -> IntArray:
        """The states from which every policy has an infinite total cost."""
        space = self.value.schedule.spaces[0]
        return space.states(np.flatnonzero(np.isinf(self.value.table[: space.count])))

    def details(self) -> list[str]:
        counts = {space.count for space in self.value.schedule.spaces}
        when = " in the largest period" if len(counts) > 1 else ""
        lines = [f"{max(counts):,} states{when}, {self.iterations:,} rounds of {self.algorithm}"]
        if self.error_bound is not None:
            lines.append(f"proved error at most {self.error_bound:.2g}")
        if self.gains is not None:
            low, high = self.gains.min(), self.gains.max()
            lines.append(f"the gain depends on the start, from {low:.6g} to {high:.6g}")
        if len(infinite := self.infinite_states):
            where = name_states(self.model, infinite)
            lines.append(f"the total {self.model.payoff} is infinite from {where}")
        if self.truncation is not None:
            lines.append(repr(self.truncation).strip("<>"))
            is_settled = self.status == "truncated"
            caveat = "is not proved optimal" if is_settled else "need not be the optimum"
            lines.append(f"{self.truncation.answer:.6g} on that box {caveat}")
        return lines
