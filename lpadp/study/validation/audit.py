"""An approximation set beside the exact solution of a finite model, state by state.

Everything here is a cost, so rewards have had their sign changed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from lpadp.exact.evaluate import policy_value
from lpadp.exact.solution import ExactSolution
from lpadp.exact.solve import solve_exact
from lpadp.exact.tabulate import tabulate
from lpadp.mdp.lookahead import Lookahead, look_ahead
from lpadp.mdp.model import Model
from lpadp.mdp.policy import ValueFunction, as_actions
from lpadp.mdp.solution import Solution
from lpadp.mdp.state_index import StateIndex, state_numbers
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray
from lpadp.runtime.errors import InputError, SolveError
from lpadp.runtime.time_limits import Budget

_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Stage:
    """One entry for each state whose optimal cost is finite, at one time."""

    t: int
    states: IntArray
    optimal: FloatArray
    error: FloatArray
    """V − V*. Under average cost both are taken as 0 at the start."""
    residual: FloatArray
    """TV − V."""
    actions: IntArray
    best_actions: IntArray
    regret: FloatArray
    """Q*(state, action) − V*(state): the loss from this one decision."""
    slack: FloatArray
    """The same by the approximation's own values, which is 0 for a greedy policy."""
    visits: FloatArray
    """The policy's discounted visits from the start or, under average cost, share of the steps."""


@dataclass(frozen=True)
class Audit:
    """The gap is Σ visits × regret, wherever it is finite and the optimal gain is constant."""

    model: Model
    stages: list[Stage]
    """One for each time before a horizon, or else one."""
    optimum: float
    achieved: float
    gains_differ: bool
    has_infinite_values: bool

    @property
    def gap(self) -> float:
        """Never negative: that would be the exact solver's tolerance."""
        return max(self.achieved - self.optimum, 0.0)

    @property
    def steps(self) -> float:
        return float(sum(stage.visits.sum() for stage in self.stages))

    @cached_property
    def scale(self) -> float:
        """The size of the values, to which rounding errors are in proportion."""
        return float(max(abs(self.optimum), *(np.abs(s.optimal).max() for s in self.stages)))

    @cached_property
    def is_wrong(self) -> list[BoolArray]:
        """For each stage, where the regret is more than the exact values' own error."""
        return [stage.regret > 4 * _TOLERANCE * max(self.scale, 1.0) for stage in self.stages]

    def mean(self, figures: Sequence[FloatArray | BoolArray]) -> float:
        """Over the policy's visits, of an array for each stage."""
        pairs = zip(self.stages, figures, strict=True)
        return float(sum(stage.visits @ each for stage, each in pairs)) / (self.steps or 1.0)

    def optimal_values(self, states: IntArray) -> FloatArray | None:
        """At time 0, or None if some of the states were not listed."""
        numbers = state_numbers(StateIndex.of(self.stages[0].states), states)
        return self.stages[0].optimal[numbers] if (numbers >= 0).all() else None


def _with_terminal(model: Model, value: ValueFunction) -> ValueFunction:
    def values(states: ArrayLike, t: int = 0) -> FloatArray:
        return model.terminal(model.as_states(states)) if t == model.horizon else value(states, t)

    return values


def _choices(
    model: Model, value: ValueFunction, states: IntArray, actions: IntArray, t: int
) -> tuple[Lookahead, FloatArray]:
    """The greedy decisions on a value function, and how much worse `actions` are by it."""
    if t + 1 == model.horizon:
        value = _with_terminal(model, value)
    best, taken = (look_ahead(model, value, states, model.discount, a, t) for a in (None, actions))
    return best, np.maximum(taken.cost - best.cost + model.discount * (taken.drift - best.drift), 0)


def _stage(
    exact: Solution, solution: Solution, t: int, states: IntArray, visits: FloatArray
) -> Stage:
    model, value, policy = exact.model, solution.value, solution.policy
    optimal = model.sign * exact.value(states, t)
    finite = np.isfinite(optimal)
    states, visits, optimal = states[finite], visits[finite], optimal[finite]
    actions = as_actions(model, states, policy(states, t=t) if model.horizon else policy(states), t)
    approximate = model.sign * value(states, t)
    ahead, slack = _choices(model, value, states, actions, t)
    # The drift stays apart from the values, which may be far larger.
    residual = ahead.cost + model.discount * ahead.drift
    residual += model.discount * ahead.value - approximate
    if model.criterion.kind == "average":
        approximate = approximate - model.sign * value(model.start[None])
    regret = _choices(model, exact.value, states, actions, t)[1]
    best_actions = np.reshape(exact.policy(states, t), actions.shape).astype(np.int64)
    error = approximate - optimal
    return Stage(t, states, optimal, error, residual, actions, best_actions, regret, slack, visits)


def _stages_over_time(exact: ExactSolution, solution: Solution, budget: Budget) -> Iterator[Stage]:
    model, spaces = exact.model, exact.value.schedule.spaces
    visits = (np.arange(spaces[0].count) == spaces[0].number(model.start)).astype(np.float64)
    for t, (space, ahead) in enumerate(pairwise(spaces)):
        budget.check()
        budget.report("Comparing", f"time {t}")
        stage = _stage(exact, solution, t, space.states(), visits)
        step = tabulate(model, space, budget, t=t, targets=ahead, actions=stage.actions)
        visits = model.discount * (visits @ step.matrix)
        yield stage


def audit(model: Model, solution: Solution, budget: Budget) -> Audit:
    """Solve a finite model exactly, and evaluate the solution's policy on it exactly."""
    budget.report("Solving exactly", str(model.criterion))
    exact = solve_exact(model, tol=_TOLERANCE, time_limit=max(budget.remaining, 1e-9))
    if exact.status == "interrupted":
        raise KeyboardInterrupt
    if exact.status != "solved":
        raise SolveError(
            f"the exact solve stopped early ({exact.status.replace('_', ' ')}), so there is "
            "nothing to compare with; give it more time, or fewer states"
        )
    optimum = float(exact.value(model.start[None])[0] if exact.gain is None else exact.gain)
    if not np.isfinite(optimum):
        raise InputError(f"the optimal {model.payoff} from the start state is infinite")
    budget.report("Evaluating the policy exactly", str(model.criterion))
    followed = policy_value(model, solution.policy, budget)
    if model.horizon is None:
        stages = [_stage(exact, solution, 0, followed.states, followed.visits)]
    else:
        stages = list(_stages_over_time(exact, solution, budget))
    return Audit(
        model,
        stages,
        model.sign * optimum,
        model.sign * followed.mean,
        gains_differ=exact.gains is not None,
        has_infinite_values=len(exact.infinite_states) > 0,
    )
