"""The exact cost of a given policy."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from lpadp.exact import markov
from lpadp.exact.asking import Asker, checked_probabilities, has_memory
from lpadp.exact.following import exact_cost
from lpadp.exact.horizon import schedule_of
from lpadp.exact.iteration import quiet_overflow, require_finite
from lpadp.exact.numbering import Space
from lpadp.exact.tabulate import require_listed, tabulate
from lpadp.mdp.box import Box
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.kinds.truncated import cut_faces, truncated
from lpadp.mdp.model import Model
from lpadp.mdp.policy import as_actions
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import InputError, SolveError, TooLargeError
from lpadp.runtime.time_limits import Budget, OutOfTime, stoppable

_FEW_STATES = 1000

_Rows = tuple[csr_array, FloatArray]
"""A policy's transition matrix and expected costs."""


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
    _visits: Callable[[], FloatArray] = field(repr=False)
    _stationary: Callable[[], FloatArray] | None = field(repr=False)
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


def _decisions(model: Model, policy: Any, states: IntArray, t: int, budget: Budget) -> Any:
    """What the policy says about these states: actions, probabilities, or None for uniform."""
    if getattr(policy, "is_uniform", False):
        return None
    if has_memory(model, policy):
        raise InputError(f"{policy!r} has a memory, so only simulation can evaluate it")
    if not callable(policy) and not hasattr(policy, "action_probabilities"):
        if hasattr(policy, "policy"):
            raise InputError(f"{policy!r} is not a policy; pass its .policy")
        return policy
    asker = Asker(model, policy, budget)
    return asker.at_once(states, t) if budget.is_unlimited else asker(states, t)


def _rows(model: Model, policy: Any, space: Space, targets: Space, t: int, budget: Budget) -> _Rows:
    states = space.states()
    said = _decisions(model, policy, states, t, budget)
    columns_of = getattr(policy, "columns_of", None)
    is_matrix = np.ndim(said) == 2 and np.shape(said)[1] > 1 and not model.action_shape
    if said is not None and not (is_matrix or columns_of):
        actions = as_actions(model, states, said, t)
        table = tabulate(model, space, budget, t=t, targets=targets, actions=actions)
        return table.matrix, table.costs
    table = tabulate(model, space, budget, t=t, targets=targets)
    options = np.flatnonzero(table.costs < np.inf)
    owners = table.owners[options]
    weights = np.ones(len(options))
    if said is not None:
        actions = table.option_actions(options)
        columns = columns_of(actions) if columns_of else actions[:, 0]
        weights = checked_probabilities(model, states, said, owners, columns)
    weights /= np.bincount(owners, weights)[owners]
    used = weights > 0
    shape = space.count, len(table.costs)
    mixing = csr_array((weights[used], (owners[used], options[used])), shape=shape)
    return csr_array(mixing @ table.matrix), np.asarray(mixing @ table.costs)


def _totals(chain: markov.Chain, costs: FloatArray) -> FloatArray:
    """±inf where a run may collect costs for ever, and NaN where their sum has no limit."""
    busy, totals = chain.recurrent & (costs != 0), np.zeros(len(costs))
    totals[~chain.recurrent] = chain.transient.solve(costs[~chain.recurrent])
    if busy.any():
        gains, tiny = chain.gains(costs), 1e-12 * chain.gains(np.abs(costs))
        mixed = costs[busy].min() < 0 < costs[busy].max()
        rising, falling = (gains > tiny, gains < -tiny) if mixed else (costs > 0, costs < 0)
        for limit, sources in (np.inf, rising), (-np.inf, falling), (np.nan, ~(rising | falling)):
            with np.errstate(invalid="ignore"):
                totals[markov.reaching(chain.moves, busy & sources)] += limit
    return totals


@quiet_overflow
def start_figures(
    criterion: Criterion,
    costs: FloatArray,
    entries: tuple[FloatArray, tuple[IntArray, IntArray]],
    budget: Budget,
) -> tuple[float, float]:
    """From state 0 of a chain: its figure, and how often it moves to a state that has no cost
    listed. Such a move ends the run or, under average cost, starts it again.

    With no discount, a way out that few runs find but most then follow counts as certain.
    """
    (chances, (rows, columns)), end = entries, len(costs)
    leaks = np.bincount(rows, chances * (columns >= end), end + 1).astype(np.float64)
    columns = np.where(columns < end, columns, 0 if criterion.kind == "average" else end)
    places = np.append(rows, end), np.append(columns, end)
    moves = csr_array((np.append(chances, 1.0), places), shape=(end + 1, end + 1))
    costs = np.append(costs, 0.0)
    if criterion.kind == "discounted":
        system = markov.discounted(moves, criterion.discount, budget)
        return float(system.solve(costs)[0]), max(float(system.solve(leaks)[0]), 0.0)
    if criterion.kind == "total":
        chain = markov.Chain(moves, budget)
        escapes = _totals(chain, leaks)
        mean, leak = _totals(chain, costs)[0], max(escapes[0], 0.0)
    else:
        chain = markov.Chain(moves[:end, :end], budget)
        mean, escapes = chain.gains(costs[:end])[0], np.full(end, float(leaks.any()))
        leak = chain.stationary(0) @ leaks[:end] if leaks.any() else 0.0
        if leaks.any() and chain.recurrent[0]:
            escapes[1:] = markov.within(chain.moves, np.arange(end) > 0, budget).solve(leaks[1:end])
            escapes[0] = leaks[0]
    return float(mean), 1.0 if escapes[: 1 + end // 16].max() > 0.5 else float(leak)


def _without_horizon(model: Model, policy: Any, space: Space, budget: Budget) -> PolicyValue:
    moves, costs = _rows(model, policy, space, space, 0, budget)
    costs, start, gains = model.sign * costs, space.number(model.start), None
    unhurried = Budget(None)

    def stationary() -> FloatArray:
        return markov.Chain(moves, unhurried).stationary(start)

    def visits() -> FloatArray:
        if model.criterion.kind == "average":
            return stationary()
        if model.criterion.kind == "total":
            return markov.Chain(moves, unhurried).visits(start)
        first = (np.arange(space.count) == start).astype(float)
        system = markov.discounted(moves, model.discount, unhurried)
        return np.maximum(system.solve(first, transposed=True), 0)

    if model.criterion.kind == "discounted":
        values = markov.discounted(moves, model.discount, budget).solve(costs)
    elif model.criterion.kind == "total":
        values = _totals(markov.Chain(moves, budget), costs)
    else:
        chain = markov.Chain(moves, budget)
        values = chain.bias(costs, gains := chain.gains(costs))
        values = require_finite(values - values[start])
    mean = float((values if gains is None else gains)[start])
    return PolicyValue(space.states(), values, mean, gains, visits, stationary)


def _over_horizon(model: Model, policy: Any, spaces: list[Space], budget: Budget) -> PolicyValue:
    def rows(t: int, budget: Budget) -> _Rows:
        return _rows(model, policy, spaces[t], spaces[t + 1], t, budget)

    def visits() -> FloatArray:
        total, now = np.zeros(spaces[0].count), (np.arange(spaces[0].count) == start).astype(float)
        for t, space in enumerate(spaces[:-1]):
            numbers = spaces[0].find(space.states())
            total[numbers[numbers >= 0]] += now[numbers >= 0]
            now = model.discount * now @ rows(t, Budget(None))[0]
        return total

    start = spaces[0].number(model.start)
    values = model.terminal(spaces[-1].states())
    for t in reversed(range(len(spaces) - 1)):
        moves, costs = rows(t, budget)
        values = require_finite(model.sign * costs + model.discount * (moves @ values))
    return PolicyValue(spaces[0].states(), values, float(values[start]), None, visits, None)


@quiet_overflow
def policy_value(model: Model, policy: Any, budget: Budget) -> PolicyValue:
    if (spaces := schedule_of(model, budget)) is None:
        raise TooLargeError(
            f"{model.name} has too many states to list; pass box= to evaluate the policy on a "
            "truncated copy, or measure it with lpadp.evaluate"
        )
    require_listed(model, max(spaces[0].count, spaces[-1].count))
    try:
        if model.horizon is None:
            return _without_horizon(model, policy, spaces[0], budget)
        return _over_horizon(model, policy, spaces, budget)
    except OutOfTime:
        raise SolveError(
            "time ran out while asking the policy for its actions; give more time, or "
            "measure it with lpadp.evaluate"
        ) from None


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
    found = policy_value(smaller, policy, Budget(time_limit))
    if len(found.states) <= _FEW_STATES:
        # `evaluate` lists states in another order. Two exact means should not differ by rounding.
        mean = exact_cost(smaller, policy, Budget(time_limit), 10 * _FEW_STATES)
        if mean is not None and math.isclose(mean, found.mean, rel_tol=1e-12):
            found = replace(found, mean=mean + 0.0)
    is_cut = box is not None and cut_faces(model, smaller).any()
    return replace(found, status="truncated") if is_cut else found
