"""Solve one aggregation's reduced problem exactly, for one baseline after another."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lpadp.aggregation.lifted import LiftedValue, lift
from lpadp.aggregation.reduced_models import ReducedForm, form_for
from lpadp.aggregation.schemes.grid import Grid
from lpadp.aggregation.schemes.scheme import Aggregation
from lpadp.exact.solve import solve_exact
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.model import Model
from lpadp.mdp.policy import Policy, ValueFunction
from lpadp.mdp.solution import Solution
from lpadp.runtime.arrays import FloatArray
from lpadp.runtime.errors import ModelError, SolveError
from lpadp.runtime.memory import require_memory
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget, OutOfTime, Status
from lpadp.simulation.policies import greedy

_TOLERANCE = 1e-8
_LEAST_SECONDS = 1e-3
_NO_END = (
    "the reduced problem has no finite total from the start; "
    "give the states where the model ends an aggregate state of their own"
)


@dataclass(frozen=True)
class Round:
    """One refinement. Its figure took part in the choice, so it is not an evaluation."""

    size: int
    figure: float
    kept: bool
    seconds: float


@dataclass(frozen=True)
class ReducedSolution:
    aggregation: Aggregation
    value: LiftedValue
    status: Status
    iterations: int
    gain: float | None
    """The reduced problem's own."""
    own_policy: Policy | None = None
    """In place of the greedy one."""
    rounds: tuple[Round, ...] = ()

    def policy(self, model: Model) -> Policy:
        """For the original model, where the values may be those of a discounted stand-in."""
        return self.own_policy or greedy(model, self.value, self.value.model.discount)


def require_finished(status: Status) -> None:
    """Pass on the time limit or Ctrl-C that ended an inner solve."""
    if status == "time_limit":
        raise OutOfTime
    if status == "interrupted":
        raise KeyboardInterrupt


def unsolved(model: Model, baseline: ValueFunction | None) -> ReducedSolution:
    """The baseline with no correction, for when there is no time to find one."""
    grid = Grid(model.start[:, None]).aggregate(model, generator(0, "aggregation"))
    value = lift(model, grid.membership, np.zeros(((model.horizon or 0) + 1, 1)), baseline)
    return ReducedSolution(grid, value, "time_limit", 0, None)


class Reduction:
    def __init__(self, aggregation: Aggregation, shared_action: bool, tol: float = _TOLERANCE):
        self.aggregation, self._shared_action, self._tol = aggregation, shared_action, tol

    @cached_property
    def form(self) -> ReducedForm:
        return form_for(self.aggregation, self._shared_action)

    def solve(
        self, baseline: ValueFunction | None, budget: Budget, guess: ValueFunction | None = None
    ) -> ReducedSolution:
        """Find the correction to `baseline`, starting from the values `guess`."""
        aggregation, model = self.aggregation, self.aggregation.model
        if model.horizon is not None:
            return self._solve_finite(baseline, budget, model.horizon)
        form = self.form
        initial = None
        if guess is not None and form.stages == 1:
            initial = aggregation.average(guess(aggregation.states), baseline)
        reduced = TabularMDP(**form.arguments(baseline, None, None))
        try:
            exact = self._exactly(reduced, budget, initial)
        except ModelError as error:
            raise SolveError(f"{_NO_END} ({error})") from error
        table = exact.value(np.arange(aggregation.size))[None]
        if not np.isfinite(table[0, reduced.start[0]]):
            raise SolveError(_NO_END)
        gain = None if exact.gain is None else form.stages * exact.gain
        value = lift(model, aggregation.membership, table, baseline)
        return ReducedSolution(aggregation, value, exact.status, exact.iterations, gain)

    def _solve_finite(
        self, baseline: ValueFunction | None, budget: Budget, horizon: int
    ) -> ReducedSolution:
        """Data that vary with time make a new reduced problem for each period."""
        aggregation, model = self.aggregation, self.aggregation.model
        what = f"{aggregation.size:,} aggregate states over {horizon:,} steps"
        require_memory(40 * aggregation.size * horizon, what, "use fewer of either")
        table = np.empty((horizon + 1, aggregation.size))
        table[horizon] = aggregation.average(model.terminal(aggregation.states), baseline)
        periods = 1 if model.distinct_periods > 1 else horizon
        nodes = np.arange(aggregation.size)
        for first in range(horizon - periods, -1, -periods):
            form = form_for(aggregation, self._shared_action, first) if first else self.form
            reduced = TabularMDP(**form.arguments(baseline, table[first + periods], periods))
            exact = self._exactly(reduced, budget)
            if exact.status != "solved" or (first and budget.spent):
                raise SolveError("the solve stopped before it had values for the first period")
            for t in range(periods):
                table[first + t] = exact.value(nodes, t * form.stages)
        value = lift(model, aggregation.membership, table, baseline)
        return ReducedSolution(aggregation, value, "solved", horizon, None)

    def _exactly(
        self, reduced: TabularMDP, budget: Budget, initial: FloatArray | None = None
    ) -> Solution:
        seconds = max(budget.remaining, _LEAST_SECONDS)
        return solve_exact(reduced, tol=self._tol, initial=initial, time_limit=seconds)
