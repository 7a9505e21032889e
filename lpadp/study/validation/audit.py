"""An approximation set beside the exact solution of a finite model, and the theory's bounds on it.

Everything here is a cost, so rewards have had their sign changed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from lpadp.alp.solution import AlpSolution
from lpadp.basis.least_squares import least_squares
from lpadp.exact.evaluate import policy_value
from lpadp.exact.policy_rows import rows_of
from lpadp.exact.solution import ExactSolution
from lpadp.exact.solve import solve_exact
from lpadp.mdp.lookahead import Lookahead, look_ahead
from lpadp.mdp.model import Model
from lpadp.mdp.policy import ValueFunction, as_actions, surely
from lpadp.mdp.solution import Solution
from lpadp.mdp.state_index import StateIndex, state_numbers
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray
from lpadp.runtime.errors import InputError, SolveError
from lpadp.runtime.time_limits import Budget

_TOLERANCE = 1e-9
_ROUNDING = 1e-7
"""Relative to the values: room for the exact solver's tolerance, and for the LP solver's."""
_FIT_ENTRIES = 40_000_000
_FIT_OPERATIONS = 2e9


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
        step = rows_of(model, space.states(), surely(stage.actions), t, ahead.find, budget)
        visits = model.discount * step.arrivals(visits, ahead.count)
        yield stage


def audit_of(model: Model, solution: Solution, budget: Budget) -> Audit:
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


@dataclass(frozen=True)
class BoundCheck:
    """The claim that `measured` ≤ `limit`."""

    name: str
    measured: float
    limit: float | None
    holds: bool | None
    """None where the claim's conditions are not met, which `note` explains."""
    note: str = ""


def _check(audit: Audit, name: str, measured: float, limit: float) -> BoundCheck:
    if not np.isfinite(limit):
        return BoundCheck(name, float(measured), None, None, "some cost is infinite")
    holds = measured <= limit + _ROUNDING * audit.scale
    return BoundCheck(name, float(measured), float(limit), bool(holds))


def _residual_bounds(audit: Audit) -> Iterator[BoundCheck]:
    """What the Bellman residual TV − V proves. It is worked out apart from the solvers' own."""
    kind, discount = audit.model.criterion.kind, audit.model.discount
    residuals = [stage.residual for stage in audit.stages]
    if kind == "average":
        yield _check(audit, "least residual ≤ optimal gain", residuals[0].min(), audit.optimum)
        yield _check(audit, "optimal gain ≤ largest residual", audit.optimum, residuals[0].max())
    elif kind != "total":
        largest = [np.abs(residual).max() for residual in residuals]
        error = max(np.abs(stage.error).max() for stage in audit.stages)
        if kind == "finite":
            yield _check(audit, "value error ≤ sum of each step's residual", error, sum(largest))
        else:
            limit = largest[0] / (1 - discount)
            yield _check(audit, "value error ≤ residual / (1 − discount)", error, limit)


def _policy_bound(audit: Audit) -> BoundCheck:
    """A greedy decision loses at most discount × the spread of the value error.

    One that is not greedy may also lose what it gives up by the approximation's own measure.
    """
    name = "policy gap ≤ steps × spread of the value error"
    if audit.gains_differ:
        return BoundCheck(name, audit.gap, None, None, "the optimal gain differs between states")
    errors = np.concatenate([stage.error for stage in audit.stages])
    # The values at a horizon have no error.
    spread = np.ptp(errors if audit.model.horizon is None else np.append(errors, 0.0))
    loss = audit.model.discount * spread + max(stage.slack.max() for stage in audit.stages)
    infinite = np.isinf(audit.gap) or audit.has_infinite_values
    return _check(audit, name, audit.gap, np.inf if infinite else audit.steps * loss)


def reported_bound(audit: Audit, bound: float) -> BoundCheck:
    """In the user's sense, since the solution reports it so."""
    optimum = audit.model.sign * audit.optimum
    if audit.model.sense == "min":
        return _check(audit, "reported bound ≤ optimum", bound, optimum)
    return _check(audit, "optimum ≤ reported bound", optimum, bound)


def _best_fit(features: FloatArray, target: FloatArray) -> float:
    """The largest error of a fit to `target`, which Lawson's reweighting brings near its least.

    The features are rescaled in place.
    """
    features /= np.maximum(np.maximum(features.max(axis=0), -features.min(axis=0)), 1e-300)
    weights, least = np.ones(len(target)), np.inf
    for _ in range(int(np.clip(_FIT_OPERATIONS / features.size / features.shape[1], 1, 30))):
        errors = np.abs(features @ least_squares(features, target, weights) - target)
        least = min(least, errors.max())
        weights *= errors
        if not weights.any():
            break
        weights /= weights.max()
    return float(least)


def _alp_bounds(audit: Audit, solution: AlpSolution, is_own_model: bool) -> Iterator[BoundCheck]:
    """After de Farias and Van Roy (2003). They need every state's constraints to hold."""
    (stage,), model = audit.stages, audit.model
    gain = model.sign * (solution.objective or 0.0) if model.discount == 1 else 0.0
    violated = np.count_nonzero(stage.residual < gain - _ROUNDING * audit.scale)

    def check(name: str, measured: float, limit: float) -> BoundCheck:
        if violated:
            note = f"{violated:,} of the {len(stage.states):,} states violate a constraint"
            return BoundCheck(name, float(measured), None, None, note)
        return _check(audit, name, measured, limit)

    if model.discount == 1:
        yield check("the LP's gain is on the hopeful side", gain - audit.optimum, 0.0)
        return
    # The residual counts 1 / (1 − discount) times in the values, however small it is.
    excess = max(-stage.residual.min(), 0.0) / (1 - model.discount)
    yield check("the LP's values are on the hopeful side", stage.error.max(), excess)
    weighted = float(stage.visits @ np.abs(stage.error)) + 2 * excess
    if stage.slack.max() <= _ROUNDING * audit.scale:
        yield check("policy gap ≤ value error summed over visits", audit.gap, weighted)

    name = "relevance-weighted error ≤ 2 × best fit / (1 − discount)"
    if solution.relevance is None or not is_own_model:
        return
    states, relevance = solution.relevance
    if (optimal := audit.optimal_values(states)) is None:
        return
    error = float(relevance @ np.abs(model.sign * solution.value(states) - optimal))
    if violated:
        yield check(name, error, np.inf)
    elif solution.status != "solved":
        yield BoundCheck(name, error, None, None, "the LP was not solved to the end")
    elif len(stage.states) * solution.basis(states[:1]).size > _FIT_ENTRIES:
        yield BoundCheck(name, error, None, None, "the best fit is too large to compute")
    elif _best_fit(features := solution.basis(stage.states), np.ones(len(features))) > 1e-8:
        yield BoundCheck(name, error, None, None, "the basis does not span the constant")
    else:
        limit = 2 * _best_fit(features, stage.optimal) / (1 - model.discount)
        yield _check(audit, name, error, limit + 2 * excess)


def theory_bounds(audit: Audit, solution: Solution, is_own_model: bool) -> Iterator[BoundCheck]:
    """Those of any solution, then its method's. `is_own_model` is False on a truncated copy."""
    yield from _residual_bounds(audit)
    yield _policy_bound(audit)
    is_endless = audit.model.criterion.kind in ("discounted", "average")
    if isinstance(solution, AlpSolution) and is_endless:
        yield from _alp_bounds(audit, solution, is_own_model)
    if is_own_model:
        first = audit.stages[0]
        for claim in solution.theory(first.states, audit.model.sign * first.optimal):
            yield _check(audit, *claim)
