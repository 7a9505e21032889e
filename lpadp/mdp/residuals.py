"""The Bellman residual TV − V of a value function, and the bounds that follow from it.

A V whose residual is nowhere negative lies below the optimal cost, because applying the Bellman
operator can only raise it. Any other V is first moved until that holds. Residuals are costs.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lpadp.mdp.criterion import Criterion
from lpadp.mdp.lookahead import Lookahead, look_ahead
from lpadp.mdp.model import Model
from lpadp.mdp.policy import Policy, ValueFunction, as_actions
from lpadp.mdp.transitions import LISTED_STATES, free_stays
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray
from lpadp.runtime.threads import batches

_ROUNDING = 64 * float(np.finfo(np.float64).eps)


def residuals_of(
    ahead: Lookahead, discount: float, gain: float = 0.0, now: FloatArray | None = None
) -> FloatArray:
    """cost + discount × E V(x′) − V(x) − gain, from a lookahead on V.

    Where V depends on the time, `now` is V(x) as a cost at the time of the decision.
    """
    held = (1 - discount) * ahead.value if now is None else now - discount * ahead.value
    return ahead.cost + (discount * ahead.drift - (held + gain))


def residuals(
    model: Model,
    value: ValueFunction,
    states: IntArray,
    actions: IntArray | None = None,
    t: int = 0,
) -> FloatArray:
    """TV − V under the model's own criterion, for the greedy actions or for given ones (n, k)."""
    ahead = look_ahead(model, value, states, model.discount, actions, t)
    now = None if model.horizon is None else model.sign * value(states, t)
    return residuals_of(ahead, model.discount, now=now)


class Endings(NamedTuple):
    """For each state, how the process can end there under total cost."""

    can_end: BoolArray
    """Whether some action surely stays for free."""
    actions: IntArray
    """Such an action, (n, k), where there is one."""
    has_ended: BoolArray
    """Whether, besides, no action leaves the state or earns anything."""
    cheapest: FloatArray
    """The least cost of a step."""

    @staticmethod
    def of(model: Model, states: IntArray, actions: IntArray | None = None) -> "Endings":
        """With all the actions of checked states, or only one given action (n, k) in each."""
        pieces = []
        for rows in batches(len(states), LISTED_STATES):
            few = states[rows]
            listed = model.list_transitions(few, None if actions is None else actions[rows])
            stays = free_stays(listed, few)
            cheapest, sources = listed.least(listed.costs).sum(axis=1), listed.outcome_owners()
            has_ended = stays.some & (cheapest == 0)
            has_ended[sources[(listed.next_states != few[sources]).any(axis=1)]] = False
            pieces.append((stays.some, stays.actions, has_ended, cheapest))
        return Endings(*map(np.concatenate, zip(*pieces, strict=True)))

    @property
    def least_cost(self) -> float:
        """Of a step before the end."""
        return float(self.cheapest[~self.has_ended].min(initial=math.inf))


def optimum_bound(
    criterion: Criterion, start: float, least: FloatArray, least_cost: float = 0.0
) -> float | None:
    """A lower bound on the optimal cost, given each period's least residual over all states.

    `start` is V(start) or, under average cost, the gain that was taken off the residuals. Under
    total cost, the residual of ending is −V, and `least_cost` is as in `Endings`.
    """
    if not np.isfinite(least).all():
        return None
    if criterion.kind != "total":
        return start + _over_time(criterion, least)
    if least_cost <= 0:  # Nothing limits the number of steps over which residuals add up.
        return None
    # Lowering V mends the states where the process ends, and then shrinking it mends the others.
    shortfall = max(-float(least[0]), 0.0)
    return (start - shortfall) / (1 + shortfall / least_cost)


def _over_time(criterion: Criterion, by_period: FloatArray) -> float:
    """What a figure for each period adds up to. With no horizon, one stands for every period."""
    if criterion.kind == "finite":
        return float(by_period @ criterion.discount ** np.arange(len(by_period)))
    return float(by_period[0]) / (1 if criterion.kind == "average" else 1 - criterion.discount)


@dataclass(frozen=True)
class ErrorBound:
    """Each figure is proved, and infinite where the residual proves nothing."""

    optimum: float
    """No policy does better than this from the start state."""
    values: float
    """max |value − optimal value| at time 0 is at most this. Infinite under average cost."""
    policy: float
    """From no state is the policy worse than optimal by more than this."""


def proved_errors(
    model: Model, value: ValueFunction, policy: Policy, states: IntArray
) -> ErrorBound:
    """`states` holds the start, and all that its members lead to."""
    levels = model.sign * value(states)
    if not np.isfinite(levels).all():
        return ErrorBound(-model.sign * math.inf, math.inf, math.inf)

    def extremes(t: int) -> FloatArray:
        """The least and the largest residual, and the largest under the policy."""
        if t == model.horizon:
            best = taken = model.sign * (model.terminal(states) - value(states, t))
        else:
            actions = as_actions(model, states, policy(states, t), t)
            best, taken = (residuals(model, value, states, a, t) for a in (None, actions))
        size = np.abs(value(states, t) if t else levels).max()
        slack = _ROUNDING * (size + np.abs(best).max())
        return np.array([best.min() - slack, best.max() + slack, taken.max() + slack])

    start = model.sign * float(value(model.start[None])[0])
    if model.criterion.kind == "total":
        return _total_errors(model, policy, states, levels, start, extremes(0))
    by_period = np.array([extremes(t) for t in range((model.horizon or 0) + 1)])
    low, high, worst = (_over_time(model.criterion, each) for each in by_period.T)
    if model.criterion.kind == "average":
        return ErrorBound(model.sign * low, math.inf, worst - low)
    return ErrorBound(model.sign * (start + low), max(high, -low), worst - low)


def _total_errors(
    model: Model,
    policy: Policy,
    states: IntArray,
    levels: FloatArray,
    start: float,
    extremes: FloatArray,
) -> ErrorBound:
    """If every step before the end costs at least c > 0, a cost J takes at most J / c steps.

    So with V = 0 at the end, V / (1 − low / c) ≤ J* ≤ V / (1 − high / c).
    """
    endings = Endings.of(model, states)
    if endings.least_cost <= 0 or levels[endings.has_ended].any():
        return ErrorBound(-model.sign * math.inf, math.inf, math.inf)
    shares = (extremes / endings.least_cost).tolist()
    low, high, worst = (1 / (1 - share) if share < 1 else math.inf for share in shares)
    if len(ends := states[endings.has_ended]):
        taken = Endings.of(model, ends, as_actions(model, ends, policy(ends)))
        if not taken.can_end.all():  # The policy goes on paying where it could stay for free.
            worst = math.inf
    top = max(float(np.abs(levels).max()), np.finfo(np.float64).tiny)
    return ErrorBound(model.sign * low * start, top * max(1 - low, high - 1), top * (worst - low))
