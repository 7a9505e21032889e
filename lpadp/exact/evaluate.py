"""A policy's figures with no noise: in every state, or from the states that it reaches."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lpadp.exact.iteration import quiet_overflow, require_finite
from lpadp.exact.numbering import Space
from lpadp.exact.policy_rows import LAYER_STATES, NO_LIST, Asker, Follower, PolicyRows, rows_of
from lpadp.exact.tabulate import require_listed, schedule_of
from lpadp.mdp import enumeration
from lpadp.mdp.box import UNBOUNDED, Box
from lpadp.mdp.kinds.truncated import cut_faces, truncated
from lpadp.mdp.model import Model
from lpadp.mdp.policy import ActionChances, AnyPolicy, remembers
from lpadp.mdp.second_costs import SecondCost
from lpadp.mdp.solution import Solution
from lpadp.mdp.user_calls import errors_of
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import InputError, SolveError, TooLargeError
from lpadp.runtime.time_limits import Budget, OutOfTime, stoppable, within

if TYPE_CHECKING:
    from lpadp.exact.markov import Process

MOST_STATES = 1 << 20
_STATES_ON_TRIAL = 1 << 16
"""The limit where nothing says that the states are few."""
_FEW_STATES = 1000
_MOST_OPEN_SHARE = 1 / 12
_OUTLIER = 1000
"""A part of the states is worth solving if few are on its edge, or if one costs far more."""
_MOST_LEAK = 1e-10
_CUT_ROUNDING = 1e-6


@dataclass(frozen=True, eq=False, repr=False)
class PolicyValue:
    """A policy's figures with no noise, in the user's sense. Arrays follow `states`."""

    states: IntArray
    values: FloatArray
    """At time 0 for a horizon. Under average cost they are relative, 0 at the start state."""
    mean: float
    """The figure of the model's criterion: the start state's value, or its gain."""
    gains: FloatArray | None
    """Under average cost, the cost per step from each state."""
    _visits: Callable[[], FloatArray]
    _stationary: Callable[[], FloatArray] | None
    status: Literal["solved", "truncated"] = "solved"
    """With "truncated", the figures are those of a box that cuts the model short."""

    @property
    def gain(self) -> float | None:
        return None if self.gains is None else self.mean

    @cached_property
    def visits(self) -> FloatArray:
        """From the start: the expected discounted visits to each state, before the horizon or
        until the end. Under average cost, the share of the steps."""
        return self._visits()

    @cached_property
    def stationary(self) -> FloatArray | None:
        """The long-run share of the steps in each state, from the start. None with a horizon."""
        return None if self._stationary is None else self._stationary()

    def __repr__(self) -> str:
        figure = "value" if self.gains is None else "gain"
        kind = "exact" if self.status == "solved" else "truncated model's"
        return f"<{kind} {figure} {self.mean:.10g}, on {len(self.states):,} states>"


class Figure(NamedTuple):
    mean: float
    """In the user's sense. Under total cost it may be infinite, or NaN if it has no limit."""
    allowance: float = 0.0
    """For the states that were left out, or 0 if the figure is exact. It is not a proof."""


def _process(model: Model, rows: PolicyRows, budget: Budget) -> "Process":
    from lpadp.exact.markov import Process  # It brings much of SciPy.

    return Process(rows.matrix(), model.criterion, budget)


def _mean(model: Model, rows: PolicyRows, budget: Budget) -> float:
    """The figure of state 0."""
    return float(_process(model, rows, budget).figures(rows.costs)[0]) + 0.0


def _first_values(
    model: Model, rows_at: Callable[[int], PolicyRows], values: FloatArray
) -> FloatArray:
    """The values at time 0, from those at the horizon."""
    for t in reversed(range(model.horizon or 0)):
        rows = rows_at(t)
        values = require_finite(rows.costs + model.discount * rows.expected(values))
    return values


def _rows_by_time(
    model: Model, policy: Any, spaces: list[Space], budget: Budget
) -> Callable[[int], PolicyRows]:
    """Those of all the states. A period that is like the last one asked for is not listed again."""
    asker = Asker(model, policy, budget)
    is_stationary = spaces[0] is spaces[-1] and not model.varies_with_time
    last: tuple[ActionChances, PolicyRows] | None = None

    def rows_at(t: int) -> PolicyRows:
        nonlocal last
        budget.check()
        states, targets = spaces[t].states(), spaces[min(t + 1, len(spaces) - 1)]
        taken = asker.chances(states, asker.answer(states, t), t)
        if not (is_stationary and last and all(map(np.array_equal, taken, last[0]))):
            last = taken, rows_of(model, states, taken, t, targets.find, budget)
        return last[1]

    return rows_at


def _without_horizon(model: Model, policy: Any, space: Space, budget: Budget) -> PolicyValue:
    rows = _rows_by_time(model, policy, [space], budget)(0)
    start = space.number(model.start)
    values, gains = _process(model, rows, budget).values(rows.costs, start)
    mean = float((values if gains is None else gains)[start])
    if space.count <= _FEW_STATES:
        # Rounding follows the numbering, and `listed_figure` should give this mean to the last bit.
        mean = _mean(model, rows.from_start(start), budget)

    def visits() -> FloatArray:
        return _process(model, rows, Budget(None)).visits(space.only(model.start))

    def stationary() -> FloatArray:
        return _process(model, rows, Budget(None)).chain.stationary(space.only(model.start))

    return PolicyValue(space.states(), values, mean, gains, visits, stationary)


def _over_horizon(model: Model, policy: Any, spaces: list[Space], budget: Budget) -> PolicyValue:
    first = spaces[0]

    def visits() -> FloatArray:
        total, shares = np.zeros(first.count), first.only(model.start)
        rows_at = _rows_by_time(model, policy, spaces, Budget(None))
        for t, space in enumerate(spaces[:-1]):
            numbers = first.find(space.states())
            total[numbers[numbers >= 0]] += shares[numbers >= 0]
            shares = model.discount * rows_at(t).arrivals(shares, spaces[t + 1].count)
        return total

    final = model.terminal(spaces[-1].states())
    values = _first_values(model, _rows_by_time(model, policy, spaces, budget), final)
    mean = float(values[first.number(model.start)])
    return PolicyValue(first.states(), values, mean, None, visits, None)


@quiet_overflow
def policy_value(model: Model, policy: Any, budget: Budget) -> PolicyValue:
    """Over all the model's states. It raises `OutOfTime` once the budget is spent."""
    if not model.has_dynamics:
        model.dynamics()  # It says what the model lacks.
    if remembers(policy):
        raise InputError(f"{policy!r} has a memory, so only simulation can evaluate it")
    if (spaces := schedule_of(model, budget)) is None:
        raise TooLargeError(
            f"{model.name} has too many states to list; pass box= to evaluate the policy on a "
            "truncated copy, or measure it with lpadp.evaluate"
        )
    require_listed(model, max(spaces[0].count, spaces[-1].count))
    if model.horizon is None:
        return _without_horizon(model, policy, spaces[0], budget)
    return _over_horizon(model, policy, spaces, budget)


@stoppable
def evaluate_exact(
    model: Model,
    policy: Any,
    *,
    box: Box | ArrayLike | None = None,
    time_limit: float | None = None,
) -> PolicyValue:
    """Solve the linear equations of a policy, over all the model's states.

    `policy` is a function of a batch of states, an array with an action for each state, or an
    array (S, A) of probabilities, which a function may also return. An unbounded model needs a
    `box`, and the result is then that of `truncated(model, box)`, with the status "truncated".
    Past `time_limit` it raises a `SolveError`.
    """
    smaller = model if box is None else truncated(model, box)
    policy = policy.policy if isinstance(policy, Solution) else policy
    try:
        found = policy_value(smaller, policy, budget := Budget(time_limit))
    except OutOfTime:
        raise SolveError(
            "time ran out while evaluating the policy; give more time, or measure it with "
            "lpadp.evaluate"
        ) from None
    if Asker(smaller, policy, budget).draws(found.states, 0):
        raise InputError(
            "the policy gives two answers for one state; have it return its probabilities, or "
            "measure it with lpadp.evaluate"
        )
    is_cut = box is not None and cut_faces(model, smaller).any()
    return replace(found, status="truncated") if is_cut else found


def _is_worth_solving(part: PolicyRows) -> bool:
    """For the rows of only some of the states that a policy reaches."""
    size, sizes = len(part.costs), np.abs(part.costs)
    is_deep = part.targets.max() + 1 - size < _MOST_OPEN_SHARE * size
    return bool(is_deep or sizes.max() > _OUTLIER * sizes[:LAYER_STATES].mean())


def _figure_of_part(model: Model, part: PolicyRows, budget: Budget) -> Figure | None:
    """A move out of the part ends the run or, under average cost, starts it again.

    None unless such moves are next to never made. With no discount, a way out that few runs find
    but most then follow counts as certain.
    """
    size, kind = len(part.costs), model.criterion.kind
    leaks = part.expected(np.where(np.arange(part.targets.max() + 1) < size, 0.0, 1.0))
    if kind == "average":
        rows = part._replace(targets=part.targets * (part.targets < size))
    else:
        end = PolicyRows(np.zeros(1), np.ones(1, np.int64), np.ones(1), np.full(1, size, np.int32))
        rows = PolicyRows.joined([part._replace(targets=np.minimum(part.targets, size)), end])
        leaks = np.append(leaks, 0.0)
    process = _process(model, rows, budget)
    mean = float(process.figures(rows.costs)[0])
    if kind == "average":
        leak = float(process.visits(np.eye(1, size)[0]) @ leaks)
        escapes = process.chain.until_first(leaks) if process.chain.recurrent[0] else np.ones(1)
    else:
        escapes = process.figures(leaks)
        leak = max(escapes[0], 0.0)
    is_certain = kind != "discounted" and escapes[: 1 + size // 16].max() > 0.5
    if is_certain or not (leak <= _MOST_LEAK and np.isfinite(mean)):
        return None
    steps = 1 / (1 - model.discount) if model.discount < 1 else size
    return Figure(mean, float(leak * steps * np.abs(part.costs).max()) + _CUT_ROUNDING * abs(mean))


def _is_endless(model: Model) -> bool:
    """Whether arrivals that no policy controls raise a coordinate with no limit."""
    if (events := model.as_events()) is None or model.horizon is not None:
        return False
    table = events.table
    arrivals = slice(*table.event_start[-2:])
    is_open = events.box.upper[table.coordinates[arrivals]] >= UNBOUNDED
    return bool((is_open & (table.deltas[arrivals] > 0)).any())


@quiet_overflow
def listed_figure(
    model: Model,
    policy: AnyPolicy,
    budget: Budget,
    most_states: int | None = None,
    cost: SecondCost | None = None,
    *,
    listing_seconds: float = np.inf,
    may_cut: bool = True,
) -> Figure | None:
    """None where only simulation will do, which also names any fault of the policy or the model.

    With `may_cut`, a part of endless states is enough if the policy next to never leaves it.
    """
    if not (model.lists_outcomes and callable(policy)) or _is_endless(model) or budget.spent:
        return None
    if most_states is None:
        are_few = enumeration.most_states(model) <= MOST_STATES
        most_states = MOST_STATES if are_few else _STATES_ON_TRIAL
    with contextlib.suppress(*NO_LIST), within(budget):
        if remembers(policy):
            return None
        listing = Budget(min(listing_seconds, budget.remaining) + 1e-9)
        follower = Follower(model, policy, cost, listing, most_states)
        follower.ask(model.start[None], 0)
        if not follower.is_repeatable(listing):
            return None
        if model.horizon is None:
            return _figure_of_chain(model, follower, budget, may_cut)
        if (listed := follower.periods(model.horizon)) and follower.is_repeatable(budget):
            periods, last = listed
            with errors_of("the terminal value"):
                final = model.terminal(last) if cost is None else np.zeros(len(last))
            return Figure(float(_first_values(model, periods.__getitem__, final)[0]))
    return None


def _figure_of_chain(
    model: Model, follower: Follower, budget: Budget, may_cut: bool
) -> Figure | None:
    if (rows := follower.chain()) is None:
        return None
    is_part = rows.targets.max() >= len(rows.costs)
    is_enough = not is_part or (may_cut and _is_worth_solving(rows))
    if not (is_enough and follower.is_repeatable(budget)):
        return None
    return _figure_of_part(model, rows, budget) if is_part else Figure(_mean(model, rows, budget))


def exact_cost(
    model: Model, policy: AnyPolicy, budget: Budget, cost: SecondCost | None = None
) -> float | None:
    """The policy's exact cost or reward, or None if its states cannot be listed in the limits."""
    figure = listed_figure(model, policy, budget, cost=cost, may_cut=False)
    return None if figure is None else figure.mean
