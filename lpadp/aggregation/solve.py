"""Aggregation (Bertsekas, Dynamic Programming and Optimal Control, volume II, chapter 6)."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from lpadp.aggregation.lifted import CheckedBaseline, LiftedValue
from lpadp.aggregation.reduced_models import SharedAction
from lpadp.aggregation.reduction import (
    ReducedSolution,
    Reduction,
    Round,
    extension,
    fit_trend,
    leaks,
    relative_weights,
)
from lpadp.aggregation.refinement.automatic import Automatic
from lpadp.aggregation.refinement.rounds import TRACE
from lpadp.aggregation.schemes.scheme import Aggregation, Scheme, aggregation_of, states_if_few
from lpadp.basis.value import LinearValue
from lpadp.mdp.enumeration import listed_states
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.model import Model
from lpadp.mdp.policy import CompiledValue, Policy, ValueFunction, randomises, remembers
from lpadp.mdp.residuals import ErrorBound, proved_errors
from lpadp.mdp.solution import Solution
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import InputError, TooLargeError, whole_number
from lpadp.runtime.time_limits import Budget, ProgressCallback, stoppable, until_stopped, within
from lpadp.simulation.policies import greedy

_MOST_RESIDUALS = 20_000_000


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AggregateSolution(Solution):
    """A reduced problem's values, lifted to the model's states, and the policy that they give."""

    value: LiftedValue
    aggregation: Aggregation
    """The aggregate states, and the probabilities that tie them to the model's."""
    reduced_gain: float | None
    """The reduced problem's optimal average cost. It is neither a bound nor the policy's cost."""
    error: ErrorBound | None = None
    """Proved from the Bellman residual, where the model's states can be listed in a moment."""
    rounds: tuple[Round, ...] = ()
    """The steps of an automatic scheme."""

    @property
    def aggregate_values(self) -> FloatArray:
        """The reduced problem's optimal values at time 0: with a baseline, the corrections."""
        return np.asarray(self.value.table[0])

    def details(self) -> list[str]:
        aggregation, baseline = self.aggregation, self.value.baseline
        lines = [f"{aggregation.description}, {aggregation.size:,} aggregate states"]
        if len(self.rounds) > 1:
            lines.append(f"chosen by simulation among {len(self.rounds)} refinements")
        if (discount := self.value.model.discount) != self.model.discount:
            lines.append(f"solved at a discount of {discount:.6g}")
        if baseline is not None:
            lines.append(f"as a correction to {baseline}")
        if self.error is not None and math.isfinite(self.error.policy):
            lines.append(f"the policy is proved to be within {self.error.policy:.4g} of optimal")
        return lines


class ReducedMDP(TabularMDP):
    """The lecture's reduced model. It starts in the start state's likeliest aggregate state."""

    aggregation: Aggregation
    """The aggregate states, and the probabilities that tie them to the model's."""
    actions: IntArray
    """The original model's action behind each action number."""


@stoppable
def reduce(model: Model, scheme: Scheme, *, seed: int = 0) -> ReducedMDP:
    """The model q(m, u, n) = Σ d(m, i) Σ p(i, u, j) a(j, n), with costs Σ d(m, i) c(i, u).

    An aggregate state has the actions that all its members have. A step across a grid's edge
    also costs the rise of the values there.
    """
    if model.varies_with_time:
        raise InputError(f"{model.name} varies with time, so no one reduced model stands for it")
    aggregation = aggregation_of(model, scheme, seed)
    form, baseline = SharedAction(aggregation), extension(aggregation, Budget(None))
    terminal = aggregation.average(model.terminal(aggregation.states)) if model.horizon else None
    table = model.as_table()
    names = tuple(map(model.action_name, form.actions)) if table is None else table.action_names
    reduced = ReducedMDP(**form.arguments(baseline, terminal, model.horizon), action_names=names)
    reduced.aggregation, reduced.actions = aggregation, model.for_user(form.actions)
    return reduced


@stoppable
def solve_aggregate(
    model: Model,
    scheme: Scheme | Automatic | None = None,
    *,
    shared_action: bool = False,
    baseline: Solution | ValueFunction | Literal["quadratic"] | None = None,
    discount: float | None = None,
    time_limit: float | None = None,
    seed: int = 0,
    progress: ProgressCallback | None = None,
) -> AggregateSolution:
    """Solve the reduced problem exactly, and lift it to values and their greedy policy.

    With V = baseline + aggregation @ r, it solves r = disaggregation @ (TV − baseline), where T
    lets each original state take its best action, or with `shared_action` one action for each
    aggregate state. `discount` solves a discounted stand-in. The default scheme is `Automatic()`.
    `baseline="quadratic"` fits one to the reduced problem's own values, as `Automatic` does.
    """
    budget = Budget(time_limit, progress)
    working = model if discount is None else model.with_criterion(discount=discount)
    fits = isinstance(baseline, str) and baseline == "quadratic"
    base = None if fits else _as_baseline(model, baseline)
    if scheme is None or isinstance(scheme, Automatic):
        solved = (scheme or Automatic()).refined(working, shared_action, base, seed, budget)
    else:
        aggregation = aggregation_of(working, scheme, seed)
        budget.report("Aggregating", f"solving for {aggregation.size:,} aggregate states")
        if fits:
            solved = _solve_with_trend(aggregation, budget)
        else:
            reduction = Reduction(aggregation, shared_action)
            solved = reduction.solve(base or extension(aggregation, budget), budget)
    status, policy, error = solved.status, solved.policy(model), None
    if status != "interrupted" and not budget.spent:
        with until_stopped() as ending, within(budget):
            error = _errors_if_quick(model, solved, policy)
        status = "interrupted" if ending.status == "interrupted" else status
    had_no_time = status == "time_limit" and not solved.iterations
    return AggregateSolution(
        model=model,
        method="aggregation",
        status=status,
        value=solved.value,
        policy=policy,
        iterations=len(solved.rounds) or solved.iterations,
        aggregation=solved.aggregation,
        reduced_gain=solved.gain,
        error=error,
        bound=error.optimum if error is not None and math.isfinite(error.optimum) else None,
        rounds=solved.rounds,
        notes=(budget.too_short(model.is_compiled),) if had_no_time else (),
        history=budget.trace(TRACE),
        seconds=budget.elapsed,
    )


@stoppable
def error_bound(solution: Solution, limit: int = 20_000_000) -> ErrorBound:
    """The bound for any solution of a model with at most `limit` states."""
    model = solution.model
    if model.as_simulator() is not None:
        raise InputError(f"{model.name} can only be simulated, and draws prove no bound")
    if (states := listed_states(model, whole_number("limit", limit))) is None:
        raise TooLargeError(f"the states of {model.name} cannot be listed in {limit:,}")
    value, policy = solution.value, solution.policy
    if randomises(policy) or remembers(policy):  # One action in each state proves nothing of it.
        return replace(proved_errors(model, value, greedy(model, value), states), policy=math.inf)
    return proved_errors(model, value, policy, states)


def _solve_with_trend(aggregation: Aggregation, budget: Budget) -> ReducedSolution:
    """Both forms of the reduced problem are the same here."""
    states, start = aggregation.states, aggregation.model.start
    if not np.array_equal(aggregation.disaggregation.indices, np.arange(aggregation.size)):
        raise InputError("a quadratic baseline is fitted on a Grid or on Representatives")
    typical = float(np.abs(states - start).sum(axis=1).mean()) / 2
    return fit_trend(aggregation, budget, relative_weights(states, start, typical))


def _as_baseline(model: Model, given: object) -> ValueFunction | None:
    value = given.value if isinstance(given, Solution) else given
    if value is None:
        return None
    if not callable(value):
        raise InputError(f"baseline must be a solution, a function or 'quadratic', not {value!r}")
    # A compiled value that may depend on the time is frozen at time 0, like any other function.
    if isinstance(value, CompiledValue) and (
        model.horizon is None or isinstance(value, LinearValue)
    ):
        value(model.start[None])  # Kernels would not notice one for states of another shape.
        return value
    return CheckedBaseline(model, value)


def _errors_if_quick(model: Model, solved: ReducedSolution, policy: Policy) -> ErrorBound | None:
    """A model that is not known to be finite is searched only if it stays within the scheme."""
    if model.as_simulator() is not None:  # Nothing that rests on draws is a proof.
        return None
    if not model.is_finite and (model.box is not None or leaks(solved.aggregation)):
        return None
    states = states_if_few(model)
    if states is None or len(states) * (model.horizon or 0) > _MOST_RESIDUALS:
        return None
    return proved_errors(model, solved.value, policy, states)
