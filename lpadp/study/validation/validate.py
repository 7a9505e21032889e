"""An approximation beside the exact answer, on a smaller copy where the model is too large."""

import functools
import math
from bisect import bisect_right
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lpadp.alp.solution import AlpSolution
from lpadp.exact.faces import Faces, hull
from lpadp.improvement.cautious import CautiousPolicy
from lpadp.improvement.hints import hints_for
from lpadp.mdp import enumeration
from lpadp.mdp.box import UNBOUNDED, Box
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.kinds.truncated import truncated
from lpadp.mdp.model import Model
from lpadp.mdp.policy import (
    CompiledPolicy,
    CompiledValue,
    StagedValueFunction,
    lookahead_discount,
    randomises,
)
from lpadp.mdp.solution import Solution
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray
from lpadp.runtime.errors import InputError, SolveError, TooLargeError, whole_number
from lpadp.runtime.time_limits import Budget, OutOfTime, Pace, ProgressCallback, stoppable
from lpadp.simulation.policies import GreedyPolicy, greedy
from lpadp.study.methods import routes_for
from lpadp.study.solve import solve
from lpadp.study.validation.audit import Audit, BoundCheck, audit_of, reported_bound, theory_bounds

WHOLE_STATES = 1_000_000
COPY_STATES = 100_000
PYTHON_STATES = 30_000
"""The defaults: the most states of the model itself, of a copy, and of plain Python functions."""
_TIMES = 10
"""Under a horizon, states × times may be this many times the limit on states."""
_SAMPLED = 400


@dataclass(frozen=True)
class Copy:
    model: Model
    description: str | None = None
    """None for the model itself."""
    is_truncated: bool = False
    """Whether its states are the model's own, so that a solution carries over."""


def fits(model: Model, limit: int) -> bool:
    """Whether there are at most `limit` states, and not too many times that over a horizon."""
    return enumeration.fits(model, limit, _TIMES * limit)


def _around_start(model: Model, reach: int | IntArray) -> Box:
    lower, upper = model.start - reach, model.start + reach
    if model.box is None:
        return Box(lower, upper)
    return Box(np.maximum(lower, model.box.lower), np.minimum(upper, model.box.upper))


def _truncated(model: Model, limit: int) -> Copy | None:
    """The model within about the widest box around the start that has at most `limit` states."""
    best, reach, spacing = None, 1, np.ones(model.dimension, np.int64)
    if model.box is None:
        spacing = np.maximum(Faces(model, hull(model, {})).spacing, 1)
    else:
        too_far = bisect_right(
            range(limit), float(limit), key=lambda r: _around_start(model, r).size
        )
        reach = too_far - 1
    while 0 < reach < UNBOUNDED // 4 // spacing.max():
        box = _around_start(model, reach * spacing)
        if not fits(smaller := truncated(model, box), limit):
            break
        ends = (model.state_name(end) for end in (box.lower, box.upper))
        best = Copy(smaller, "its states kept from {} to {}".format(*ends), is_truncated=True)
        reach += 1 + reach // 2
    return best


def listable_copy(model: Model, max_states: int | None) -> Copy:
    """The model itself if its states can be listed, or else a smaller copy."""
    whole = WHOLE_STATES if model.is_compiled else PYTHON_STATES
    small = COPY_STATES if model.is_compiled else PYTHON_STATES
    if max_states is not None:
        whole = small = whole_number("max_states", max_states)
    # A table is listed already, and a range of its state numbers would mean nothing.
    if model.is_numbered or fits(model, whole):
        return Copy(model)
    each_time = max(min(small, _TIMES * small // (model.horizon or 1)), 1)
    if (own := model.smaller_copy(each_time)) is not None:
        if fits((copy := Copy(*own)).model, small):
            return copy
    elif (cut := _truncated(model, each_time)) is not None:
        return cut
    raise TooLargeError(
        f"even the smallest copy of {model.name} has more than {each_time:,} states; "
        "allow more with max_states, or validate the method on a smaller model"
    )


@dataclass(frozen=True)
class Mistake:
    """A state where the policy's decision is worse than the best one. Names are text."""

    state: str
    t: int | None
    action: str
    best_action: str
    regret: float
    """The loss from taking this decision once, and acting optimally from then on."""
    visits: float
    """Expected and discounted or, under average cost, the share of the steps."""
    loss: float
    """visits × regret: this decision's part of the gap."""


@dataclass(frozen=True, eq=False)
class ErrorSample:
    """Figures for some states, in the user's sense. A small model has them for all its states.

    They are the most visited states, the one with the largest error, and evenly spaced others.
    """

    optimal: FloatArray
    error: FloatArray
    """The approximate value less the optimal one."""
    visits: FloatArray
    is_wrong: BoolArray


@dataclass(frozen=True, repr=False, kw_only=True)
class Validation:
    """Exact figures for `model`, in the user's sense. Gaps, errors and losses are positive."""

    model: Model
    """The model that was solved exactly, which is a copy if `smaller_copy` says so."""
    smaller_copy: str | None
    """What was solved in the model's place, if anything."""
    states: int
    """How many were solved exactly."""
    optimum: float
    """From the start state, as is `policy_value`."""
    policy_value: float
    """The policy's own cost or reward, computed exactly."""
    gap: float
    """How much worse that is than the optimum."""
    max_error: float
    """The largest |value − optimal value|."""
    weighted_error: float
    """The mean of |value − optimal value| over the policy's visits."""
    error_criterion: Criterion
    """The one that the values approximate: the model's, or a discounted stand-in."""
    wrong_states: int
    """How many have a decision that is not optimal."""
    wrong_share: float
    """The share of the policy's visits in which it takes a wrong decision."""
    mistakes: tuple[Mistake, ...]
    """The costliest first."""
    bounds: tuple[BoundCheck, ...]
    """The theory's bounds, each beside the figure that it limits."""
    notes: tuple[str, ...]
    """Caveats on the figures."""
    sample: ErrorSample = field(compare=False)
    """Figures for some states, for `plot_errors`."""

    @property
    def relative_gap(self) -> float:
        """The gap as a share of the optimum."""
        if self.optimum == 0:
            return math.inf if self.gap else 0.0
        return self.gap / abs(self.optimum)

    @property
    def bounds_hold(self) -> bool:
        """Whether every bound holds whose conditions are met."""
        return all(bound.holds is not False for bound in self.bounds)

    def figures(self) -> dict[str, str]:
        """The main figures as text."""
        payoff, share = self.model.payoff, self.relative_gap
        percent = f" ({100 * share:.3g}%)" if math.isfinite(share) else ""
        return {
            f"optimal {payoff}": f"{self.optimum:.7g}",
            f"policy's {payoff}": f"{self.policy_value:.7g}",
            "gap": f"{self.gap:.4g}{percent}",
            "largest value error": f"{self.max_error:.4g}",
            "value error by visits": f"{self.weighted_error:.4g}",
            "wrong decisions": f"in {self.wrong_states:,} of {self.states:,} states, "
            f"on {100 * self.wrong_share:.3g}% of visits",
        }

    def __repr__(self) -> str:
        lines = [f"{name:23}{text}" for name, text in self.figures().items()]
        failed = [bound.name for bound in self.bounds if bound.holds is False]
        lines.append(f"{'bounds that fail':23}{'; '.join(failed) or 'none'}")
        return "\n".join([*lines, *self.notes])


def _mistakes(found: Audit, count: int) -> tuple[Mistake, ...]:
    model = found.model
    mistakes: list[Mistake] = []
    for stage, wrong in zip(found.stages, found.is_wrong, strict=True):
        rows = np.flatnonzero(wrong)
        regrets, visits = stage.regret[rows], stage.visits[rows]
        losses = np.where(visits > 0, regrets, 0.0) * visits
        worst = np.lexsort((-regrets, -losses))[:count]
        states = stage.states[rows[worst]]
        mistakes += map(
            Mistake,
            model.state_texts(states),
            [stage.t if model.horizon else None] * len(worst),
            model.action_texts(states, stage.actions[rows[worst]]),
            model.action_texts(states, stage.best_actions[rows[worst]]),
            *(figures[worst].tolist() for figures in (regrets, visits, losses)),
        )
    return tuple(sorted(mistakes, key=lambda each: (-each.loss, -each.regret))[:count])


def _sample(own: Audit, weighed: Audit) -> ErrorSample:
    """Values and errors are those of `own`, and visits and decisions those of `weighed`."""
    optimal = own.model.sign * np.concatenate([stage.optimal for stage in own.stages])
    error = own.model.sign * np.concatenate([stage.error for stage in own.stages])
    visits = np.concatenate([stage.visits for stage in weighed.stages])
    spaced = np.arange(0, len(error), len(error) // (_SAMPLED + 1) + 1)
    rows = np.union1d(np.argsort(-visits)[:_SAMPLED], np.append(spaced, np.abs(error).argmax()))
    is_wrong = np.concatenate(weighed.is_wrong)
    return ErrorSample(optimal[rows], error[rows], visits[rows], is_wrong[rows])


def own_criterion(model: Model, solution: Solution) -> Criterion:
    """What the values approximate: the solution's `criterion`, or what its policy is greedy for."""
    if isinstance(stated := getattr(solution, "criterion", None), Criterion):
        return stated
    discount = lookahead_discount(solution.policy)
    if discount is not None and (discount < 1 or model.horizon is not None):
        return Criterion.of(discount, model.horizon)
    if discount == 1 and solution.model.criterion.kind == "discounted":
        return Criterion("average")
    return solution.model.criterion


def _paced(function: Any, budget: Budget) -> Any:
    """A policy or a value function that is asked about a few states at a time."""
    # A wrapper would hide these protocols, and their calls are quick.
    is_quick = isinstance(function, CompiledPolicy | CompiledValue | StagedValueFunction)
    if budget.is_unlimited or is_quick or randomises(function):
        return function
    pace = Pace()

    @functools.wraps(function, updated=())
    def in_batches(states: Any, *time: int, **timing: int) -> Any:
        answers = [function(states[few], *time, **timing) for few in pace.over(len(states), budget)]
        return np.concatenate(answers) if answers else function(states, *time, **timing)

    return in_batches


def _audit(model: Model, solution: Solution, budget: Budget) -> Audit:
    policy, value = _paced(solution.policy, budget), _paced(solution.value, budget)
    try:
        return audit_of(model, replace(solution, policy=policy, value=value), budget)
    except OutOfTime:
        raise SolveError(
            "time ran out while asking the solution for its actions and values; "
            "give more time, or a lower max_states"
        ) from None


def _on_truncated_copy(solution: Solution, model: Model) -> Solution:
    """A policy that looks ahead must do so on the copy, or it may wait on a move that is cut off.

    Only these two classes look ahead on a model that they hold.
    """
    policy = solution.policy
    if isinstance(policy, GreedyPolicy):
        policy = greedy(model, policy.value, policy.discount)
    elif isinstance(policy, CautiousPolicy):
        restricted = hints_for(policy.model).restricted
        if restricted is not None and model.box is not None:
            restricted = truncated(restricted, model.box)
            policy = CautiousPolicy(
                model, policy.value, policy.discount, restricted, policy.ceiling
            )
    return replace(solution, policy=policy, bound=None)


def _solved_afresh(solution: Solution, copy: Copy, budget: Budget, seed: int) -> Solution:
    """By the same method, on a smaller copy that has other states."""
    method = solution.method
    if method == "start":
        raise TooLargeError(
            f"{solution.model.name} is too large to list, and a policy that was found for other "
            "numbers has no counterpart on a smaller copy"
        )
    options: dict[str, Any] = {}
    if method == "heuristics":
        others = [route for route in routes_for(copy.model) if route != method]
        method, options = "auto", {"exclude": others}
    if method == "alp" and isinstance(solution, AlpSolution):
        discount = solution.criterion.discount
        options = {"basis": solution.basis, "discount": discount if discount < 1 else None}
    budget.report("Solving the smaller copy", solution.method)
    try:
        # Some methods use all the time that they get, and the exact solve comes after.
        limit = None if budget.is_unlimited else budget.remaining / 2 + 1e-9
        afresh = solve(copy.model, method, time_limit=limit, seed=seed, **options)
    except (InputError, SolveError) as error:
        raise type(error)(
            f"solving a smaller copy, with {copy.description}, failed: {error}. "
            "Solve a smaller model of your own, and validate that"
        ) from None
    if afresh.status == "interrupted":
        raise KeyboardInterrupt
    return afresh


def _notes(copy: Copy, found: Audit, criterion: Criterion, has_budget: bool) -> tuple[str, ...]:
    notes = []
    if has_budget:
        notes.append("The optimum here has no budget, so the gap includes what the budget costs.")
    if copy.description is not None:
        notes.append(
            f"The model is too large to list, so all this is for a copy with {copy.description}."
        )
        notes.append(
            "An optimal policy can gain from the copy's edge, which widens the gap and the errors."
            if copy.is_truncated
            else "The copy was solved afresh by the same method."
        )
    if criterion != copy.model.criterion:
        notes.append(
            f"The values approximate {copy.model.payoff}s {criterion}, "
            "so the value errors and their bounds are for that stand-in."
        )
    if found.has_infinite_values:
        notes.append("States whose optimal value is infinite are left out.")
    if found.gains_differ:
        notes.append("The optimal gain differs between states, so losses need not sum to the gap.")
    return tuple(notes)


@stoppable
def validate(
    model: Model,
    solution: Solution,
    *,
    max_states: int | None = None,
    mistakes: int = 10,
    time_limit: float | None = None,
    seed: int = 0,
    progress: ProgressCallback | None = None,
) -> Validation:
    """Solve the model exactly, and measure a solution's values and policy against that.

    A model with more than `max_states` states is replaced by a smaller copy, which the result
    describes. `mistakes` is how many wrong decisions to list. `seed` matters only where the
    copy has to be solved afresh.
    """
    if not isinstance(solution, Solution):
        raise InputError(f"validate takes a model and then a Solution, not {solution!r}")
    if (model.dimension, model.sense) != (solution.model.dimension, solution.model.sense):
        raise InputError(f"the solution is for {solution.model!r}, not for {model!r}")
    budget, mistakes = Budget(time_limit, progress), whole_number("mistakes", mistakes, 0)
    copy = listable_copy(model, max_states)
    if copy.is_truncated:
        solution = _on_truncated_copy(solution, copy.model)
    elif copy.description is not None:
        solution = _solved_afresh(solution, copy, budget, seed)
    criterion = own_criterion(copy.model, solution)
    if criterion.horizon != model.horizon:
        raise InputError(f"the solution is {criterion}, but the model is {model.criterion}")

    found = own = _audit(copy.model, solution, budget)
    if criterion != copy.model.criterion:
        own = _audit(copy.model.with_criterion(**criterion.keywords()), solution, budget)
    # What a solution proves is about the model that it was found for.
    is_own_model = not copy.is_truncated and copy.model.same_dynamics(solution.model)
    bounds = list(theory_bounds(own, solution, is_own_model))
    # Under a budget, the bound does not speak of policies that overspend.
    is_same_problem = model.criterion == solution.model.criterion and solution.prices is None
    if solution.bound is not None and is_own_model and is_same_problem:
        bounds.insert(0, reported_bound(found, solution.bound))

    # A stand-in's errors are weighed by the visits that the model's own criterion counts.
    weighed = own if found.has_infinite_values or own.has_infinite_values else found
    return Validation(
        model=copy.model,
        smaller_copy=copy.description,
        states=sum(len(stage.states) for stage in found.stages),
        optimum=model.sign * found.optimum + 0.0,
        policy_value=model.sign * found.achieved + 0.0,
        gap=found.gap,
        max_error=max(float(np.abs(stage.error).max()) for stage in own.stages),
        weighted_error=weighed.mean([np.abs(stage.error) for stage in own.stages]),
        error_criterion=criterion,
        wrong_states=int(sum(map(np.count_nonzero, found.is_wrong))),
        wrong_share=found.mean(found.is_wrong),
        mistakes=_mistakes(found, mistakes),
        bounds=tuple(bounds),
        notes=_notes(copy, found, criterion, solution.prices is not None),
        sample=_sample(own, weighed),
    )
