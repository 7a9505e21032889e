"""Proved errors of a value function and its policy, from the Bellman residual at every state."""

import math
from dataclasses import dataclass

import numpy as np

from lpadp.aggregation.disaggregation import listed_states
from lpadp.aggregation.outcomes import Options
from lpadp.mdp.lookahead import look_ahead
from lpadp.mdp.model import Model
from lpadp.mdp.policy import ValueFunction, as_actions
from lpadp.mdp.solution import Solution
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import TooLargeError, whole_number
from lpadp.runtime.time_limits import stoppable

_ROUNDING = 64 * float(np.finfo(np.float64).eps)


@dataclass(frozen=True)
class ErrorBound:
    """Each figure is proved, and infinite where the residual proves nothing."""

    optimum: float
    """No policy does better than this from the start state."""
    values: float
    """max |value − optimal value| at time 0 is at most this. Infinite under average cost."""
    policy: float
    """From no state is the policy worse than optimal by more than this."""


def residuals(
    model: Model,
    value: ValueFunction,
    states: IntArray,
    actions: IntArray | None = None,
    t: int = 0,
) -> FloatArray:
    """TV − V as costs, for the greedy actions or for given ones."""
    ahead = look_ahead(model, value, states, model.discount, actions, t)
    now = ahead.value if model.horizon is None else model.sign * value(states, t)
    return ahead.cost + model.discount * ahead.drift + (model.discount * ahead.value - now)


@stoppable
def error_bound(solution: Solution, limit: int = 20_000_000) -> ErrorBound:
    """The bound for any solution of a model with at most `limit` states."""
    states = listed_states(solution.model, whole_number("limit", limit))
    if states is None:
        raise TooLargeError(f"the states of {solution.model.name} cannot be listed in {limit:,}")
    return bound_over(solution, states)


def bound_over(solution: Solution, states: IntArray) -> ErrorBound:
    """`states` holds the start, and all that its members lead to."""
    model, value = solution.model, solution.value
    levels = model.sign * value(states)
    if not np.isfinite(levels).all():
        return ErrorBound(-model.sign * math.inf, math.inf, math.inf)

    def extremes(t: int) -> FloatArray:
        """The least and the largest residual, and the largest under the policy."""
        if t == model.horizon:
            best = taken = model.sign * (model.terminal(states) - value(states, t))
        else:
            actions = as_actions(model, states, solution.policy(states, t), t)
            best, taken = (residuals(model, value, states, a, t) for a in (None, actions))
        size = np.abs(value(states, t) if t else levels).max()
        slack = _ROUNDING * (size + np.abs(best).max())
        return np.array([best.min() - slack, best.max() + slack, taken.max() + slack])

    start = model.sign * float(value(model.start[None])[0])
    if model.horizon is not None:
        low, high, worst = sum(model.discount**t * extremes(t) for t in range(model.horizon + 1))  # type: ignore[misc]
    elif model.criterion.kind == "discounted":
        low, high, worst = extremes(0) / (1 - model.discount)
    elif model.criterion.kind == "average":
        low, _, worst = extremes(0).tolist()
        return ErrorBound(model.sign * low, math.inf, worst - low)
    else:
        return _total_bound(model, states, levels, start, extremes(0))
    return ErrorBound(float(model.sign * (start + low)), float(max(high, -low)), float(worst - low))


def _total_bound(
    model: Model, states: IntArray, levels: FloatArray, start: float, extremes: FloatArray
) -> ErrorBound:
    """If every step before the end costs at least c > 0, a cost J takes at most J / c steps.

    So with V = 0 at the end, V / (1 − low / c) ≤ J* ≤ V / (1 − high / c).
    """
    options = Options.of(model, states)
    firsts = options.first[:, 0]
    costs = options.least(options.plain_costs).sum(axis=1)
    moves = options.moves.tocoo()
    owners = np.searchsorted(firsts, moves.row, side="right") - 1
    ends = costs == 0
    ends[owners[moves.col != options.own[owners]]] = False
    cheapest = float(costs[~ends].min(initial=math.inf))
    if cheapest <= 0 or (levels[ends] != 0).any():
        return ErrorBound(-model.sign * math.inf, math.inf, math.inf)
    low, high, worst = (
        1 / (1 - share) if share < 1 else math.inf for share in (extremes / cheapest).tolist()
    )
    top = max(float(np.abs(levels).max()), np.finfo(np.float64).tiny)
    return ErrorBound(model.sign * low * start, top * max(1 - low, high - 1), top * (worst - low))
