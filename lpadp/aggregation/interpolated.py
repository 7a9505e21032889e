"""A simulated model on a grid: its reduced problem, and the policy that interpolates it."""

from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from lpadp.aggregation.axes import STATE_FAULTS, on_valid_states
from lpadp.aggregation.grid import Grid
from lpadp.aggregation.lifted import LiftedValue, lift
from lpadp.aggregation.membership import Matrix, indicator, narrowed
from lpadp.aggregation.options import runs, sorted_distinct
from lpadp.aggregation.reduction import Solved
from lpadp.aggregation.scheme import Aggregation
from lpadp.exact.solve import solve_exact
from lpadp.mdp.arrays import FloatArray, IntArray, kernel_ready
from lpadp.mdp.budget import Budget, OutOfTime
from lpadp.mdp.errors import InputError
from lpadp.mdp.memory import require_memory
from lpadp.mdp.parallel import batches
from lpadp.mdp.policy import ValueFunction
from lpadp.mdp.sampled import SampledModel, States
from lpadp.mdp.state_index import StateIndex, state_numbers
from lpadp.mdp.storing import Stored
from lpadp.mdp.tabular import TabularMDP
from lpadp.simulation.policies import greedy

_STATES_AT_ONCE, _OUTCOMES_AT_ONCE = 1024, 1 << 16
_NEARLY_UNDISCOUNTED, _TOLERANCE = 1 - 1e-5, 1e-9
"""A discount keeps values finite on any grid, and tells classes of unequal gain apart."""


class InterpolatedPolicy:
    """Takes the action whose regret, interpolated between the nodes, is least.

    A regret is an action's Q-factor less the best one. So a decision simulates nothing, unless
    the state has an action that no node around it has. Then it looks ahead on `value`.
    """

    saved_as = "policy/interpolated"

    def __init__(
        self, model: SampledModel, value: LiftedValue, actions: IntArray, regrets: FloatArray
    ) -> None:
        """`regrets` is (periods, nodes, actions), with NaN where a node lacks the action."""
        self.model, self.value, self._actions, self._regrets = model, value, actions, regrets
        self._index = StateIndex.of(actions)

    def __call__(self, states: ArrayLike, t: int = 0) -> IntArray:
        model = self.model
        batch, t = model.as_states(states), model.as_time(t)
        actions = np.empty((len(batch), model.action_size), np.int64)
        for rows in batches(len(batch), _STATES_AT_ONCE):
            actions[rows] = self._decide(batch[rows], t)
        return model.for_user(actions)

    def _decide(self, states: States, t: int) -> IntArray:
        model, shares = self.model, self.value.membership(states)
        corners = self._regrets[t if model.horizon else 0][shares.indices]
        weights, firsts = shares.data[:, None] * ~np.isnan(corners), shares.indptr[:-1]
        with np.errstate(invalid="ignore"):
            means = np.add.reduceat(weights * np.nan_to_num(corners), firsts)
            means /= np.add.reduceat(weights, firsts)
        counts, offered = model.menu(states, t)
        (owners, places), columns = (
            runs(counts),
            state_numbers(self._index, kernel_ready(offered, np.int64)),
        )
        regrets = np.full((len(states), counts.max()), np.inf)
        regrets[owners, places] = np.where(columns < 0, np.nan, means[owners, columns])
        actions: IntArray = offered[np.cumsum(counts) - counts + regrets.argmin(axis=1)]
        if (unknown := np.isnan(regrets).any(axis=1)).any():
            ahead = greedy(model, self.value, self.value.model.discount)
            actions[unknown] = ahead(states[unknown], t).reshape(-1, model.action_size)
        return actions

    def stored(self) -> dict[str, Any]:
        table = {"actions": self._actions, "regrets": self._regrets}
        return {"model": self.model, "value": self.value, **table}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        model, value = stored.model, stored.get("value", LiftedValue)
        if not isinstance(model, SampledModel):
            raise InputError("interpolated regrets need a model that can only be simulated")
        actions = stored.integers("actions", [None, model.action_size])
        shape = [model.horizon or 1, value.membership.size, len(actions) or 1]
        return cls(model, value, actions, stored.floats("regrets", shape, finite=False))

    def __repr__(self) -> str:
        return f"<policy interpolated between {self.value.membership.size:,} nodes>"


class _Period(NamedTuple):
    """The nodes' actions, one after another, with costs to be minimised."""

    counts: IntArray
    actions: IntArray
    costs: FloatArray
    """With a baseline b, c + discount × E b′ − b."""
    final_costs: FloatArray
    """The same with the terminal values for b′, where the period can be the last."""
    moves: Matrix
    """(pairs, nodes)."""

    def least(self, factors: FloatArray) -> FloatArray:
        return np.minimum.reduceat(factors, np.cumsum(self.counts) - self.counts)


def _period(
    model: SampledModel, grid: Aggregation, baseline: ValueFunction | None, t: int, budget: Budget
) -> _Period:
    counts, actions = model.menu(grid.states, t)
    states, chances = np.repeat(grid.states, counts, axis=0), model.scenario_chances(t)
    ends, pieces = model.horizon is not None and t + 1 == model.distinct_periods, []
    for rows in batches(len(states), 1 + _OUTCOMES_AT_ONCE // len(chances)):
        budget.check()
        after, costs = model.sampled_outcomes(states[rows], actions[rows], t)
        owners = np.arange(len(after)) // len(chances)
        expected = indicator(owners, len(costs), np.tile(chances, len(costs))).T.tocsr()
        weight = model.sign * model.discount
        if baseline is not None:
            costs = costs - model.sign * baseline(states[rows])
        final = costs + weight * (expected @ model.terminal(after)) if ends else costs
        if baseline is not None:
            costs = costs + weight * (expected @ baseline(after))
        pieces.append((costs, final, expected @ grid.membership(after)))
    all_costs, finals, moves = zip(*pieces, strict=True)
    matrix = Matrix(scipy.sparse.vstack(moves, "csr"))
    return _Period(
        counts,
        kernel_ready(actions, np.int64),
        np.concatenate(all_costs),
        np.concatenate(finals),
        matrix,
    )


def solve_on_grid(
    model: SampledModel,
    thinned: SampledModel,
    grid: Aggregation,
    baseline: ValueFunction | None,
    visited: list[States],
    budget: Budget,
) -> tuple[Solved, InterpolatedPolicy]:
    """Solve with the scenarios of `thinned`. `visited` holds valid states of each period."""
    valid = grid

    def period_at(t: int) -> _Period:
        nonlocal valid
        try:
            return _period(thinned, valid, baseline, t, budget)
        except STATE_FAULTS:  # Not every combination of coordinates is a state.
            valid = on_valid_states(grid, visited[t], t)
            return _period(thinned, valid, baseline, t, budget)

    periods, gain, working = model.horizon or 1, None, model
    period = period_at(model.distinct_periods - 1)
    if model.horizon is None:
        if model.discount == 1:
            working = model.with_criterion(discount=_NEARLY_UNDISCOUNTED)
        table = _stationary_values(period, working.discount, budget)[None]
        if model.criterion.kind == "average":
            gain = float(model.sign * (1 - working.discount) * table[0, grid.start])
    else:
        table = np.zeros((periods + 1, grid.size))
        table[periods] = model.sign * grid.average(model.terminal(valid.states), baseline)
    found = []
    for t in reversed(range(periods)):
        budget.check()
        period = period_at(t) if t + 1 < model.distinct_periods else period
        if t + 1 == model.horizon:
            factors = period.final_costs
        else:
            later = table[t + 1 if model.horizon else 0]
            factors = period.costs + working.discount * (period.moves @ later)
        table[t] = period.least(factors)
        found.append((period.counts, period.actions, factors - np.repeat(table[t], period.counts)))
    value = lift(working, grid.membership, model.sign * table, baseline)
    policy = InterpolatedPolicy(model, value, *_by_action(found[::-1]))
    return Solved(valid, value, "solved", periods, gain), policy


def load_kernels(model: SampledModel) -> None:
    """Solve a toy. Compiling shortens a time limit, so it must come before work is planned."""
    moves, actions = Grid([[0.5, 1.5]])(np.ones((4, 1))), np.arange(4).reshape(-1, 1) % 2
    toy = _Period(np.array([2, 2]), actions, np.arange(4.0), np.arange(4.0), moves)
    _by_action([(toy.counts, toy.actions, toy.costs)])
    if model.horizon is None:
        _stationary_values(toy, _NEARLY_UNDISCOUNTED, Budget(None))


def _stationary_values(period: _Period, discount: float, budget: Budget) -> FloatArray:
    owners, places = runs(period.counts)
    costs = np.full((len(period.counts), places.max() + 1), np.inf)
    costs[owners, places] = period.costs
    matrix = Matrix(indicator(owners * costs.shape[1] + places, costs.size).T @ period.moves)
    reduced = TabularMDP(narrowed(matrix), costs=costs, discount=discount)
    exact = solve_exact(reduced, tol=_TOLERANCE, time_limit=budget.remaining + 1e-3)
    if exact.status == "interrupted":
        raise KeyboardInterrupt
    if exact.status == "time_limit":
        raise OutOfTime
    return np.array(exact.value(np.arange(len(costs))))


def _by_action(found: list[tuple[IntArray, IntArray, FloatArray]]) -> tuple[IntArray, FloatArray]:
    """The distinct actions, and each period's regrets by node and action."""
    actions = sorted_distinct(np.concatenate([sorted_distinct(each)[0] for _, each, _ in found]))[0]
    shape, index = (len(found), len(found[0][0]), len(actions)), StateIndex.of(actions)
    require_memory(8 * np.prod(shape, dtype=float), "a regret for each action", "use fewer states")
    table = np.full(shape, np.nan)
    for row, (counts, offered, regrets) in zip(table, found, strict=True):
        row[runs(counts)[0], state_numbers(index, offered)] = regrets
    return actions, table
