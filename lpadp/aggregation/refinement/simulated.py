"""The automatic scheme for a model that can only be simulated: ever finer grids over its paths.

Work is counted in calls, each of which is one step from one state with one draw.
"""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from lpadp.aggregation.lifted import LiftedValue, lift
from lpadp.aggregation.membership import Matrix, indicator, narrowed
from lpadp.aggregation.reduction import ReducedSolution, require_finished
from lpadp.aggregation.refinement.knots import STATE_FAULTS, bends_of, grid_over, on_valid_states
from lpadp.aggregation.refinement.rounds import Refinement
from lpadp.aggregation.schemes.grid import Grid
from lpadp.aggregation.schemes.scheme import Aggregation
from lpadp.exact.solve import solve_exact
from lpadp.mdp.kinds.sampled import SampledModel
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.policy import Policy, ValueFunction
from lpadp.mdp.state_index import StateIndex, sorted_distinct, state_numbers
from lpadp.mdp.storing import Stored
from lpadp.mdp.transitions import runs
from lpadp.runtime.arrays import FloatArray, IntArray, States, kernel_ready
from lpadp.runtime.errors import InputError
from lpadp.runtime.memory import require_memory
from lpadp.runtime.noise import generator
from lpadp.runtime.threads import batches
from lpadp.runtime.time_limits import (
    Budget,
    OutOfTime,
    Status,
    seconds_since,
    within,
    working_seconds,
)
from lpadp.simulation.choosing import Difference
from lpadp.simulation.policies import greedy
from lpadp.simulation.scenarios import Paths, Scenarios, follow, path_shape, wander

_STATES_AT_ONCE, _OUTCOMES_AT_ONCE = 1024, 1 << 16
_TOLERANCE = 1e-9
_NEARLY_UNDISCOUNTED = 1 - 1e-5
"""A discount keeps values finite on any grid, and tells classes of unequal gain apart."""
_FIRST_CELLS = 128
"""Nodes × scenarios in the first round."""
_GROWTH, _LEAST_GROWTH = 6, 1.3
_SLOW_CALLS, _BATCHED_CALLS = 400_000, 16_000_000
"""In the last round, where there is no time limit."""
_ENOUGH_DRAWS, _ENOUGH_STEPS = 1024, 8192
"""With fewer, the finest grid may yet miss a rare loss or a slow drift."""
_TIME_SHARE = 0.75
_SCENARIO_SHARE, _PATH_SHARE = 1 / 8, 1 / 40
_MOST_PATH_STEPS, _MOST_PAIRS = 1 << 16, 1 << 22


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
        owners, places = runs(counts)
        columns = state_numbers(self._index, kernel_ready(offered, np.int64))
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
        model, value = stored.model.as_simulator(), stored.get("value", LiftedValue)
        if model is None:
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
    actions, matrix = kernel_ready(actions, np.int64), Matrix(scipy.sparse.vstack(moves, "csr"))
    return _Period(counts, actions, np.concatenate(all_costs), np.concatenate(finals), matrix)


def _solve_on_grid(
    model: SampledModel,
    thinned: SampledModel,
    grid: Aggregation,
    baseline: ValueFunction | None,
    visited: list[States],
    budget: Budget,
) -> ReducedSolution:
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
    return ReducedSolution(valid, value, "solved", periods, gain, policy)


def _load_kernels(model: SampledModel) -> None:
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
    require_finished(exact.status)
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


class BySimulation(Refinement):
    """Each round does several times the work of the one before."""

    model: SampledModel
    _bends: FloatArray
    _followed: Sequence[Paths] = ()
    """The latest trials of the candidate and the incumbent."""
    _wandered: Sequence[Paths] = ()

    def run(self) -> Status:
        with within(self.budget):
            return self._refine()

    def _refine(self) -> Status:
        _load_kernels(self.model)
        model, budget, began = self.model, self.budget, working_seconds()
        self._bends = np.ones(model.dimension)
        self._wandered = [first := wander(model, 0, self.rng, budget)]
        pace = seconds_since(began) / first.states[..., 0].size
        times = range(0, len(first.states), 1 + len(first.states) // 4)
        offered = [model.menu(first.states[t], t if model.horizon else 0)[0] for t in times]
        actions = float(np.mean(offered))
        most = min(self.most, _MOST_PAIRS / actions / (model.horizon or 1))
        per_cell = actions * model.distinct_periods
        done, calls = 0.0, _FIRST_CELLS * per_cell
        while True:
            affordable = _TIME_SHARE * budget.remaining / pace
            if budget.is_unlimited:
                affordable = max(_SLOW_CALLS if model.is_slow else _BATCHED_CALLS, done or calls)
            # A round that would leave too little for the next takes all that there is.
            calls = calls if affordable > _GROWTH / 2 * calls else affordable
            if calls < _LEAST_GROWTH * done:
                status: Status = "solved" if budget.is_unlimited else "time_limit"
                break
            began = working_seconds()
            is_finest = self._round(calls, calls / per_cell, most)
            pace, done, calls = seconds_since(began) / calls, calls, _GROWTH * calls
            if is_finest:
                status = "solved"
                break
        with contextlib.suppress(OutOfTime):
            spare = min(done / 2, _TIME_SHARE * budget.remaining / pace)
            self._try_looking_ahead(min(spare / actions / model.samples, _MOST_PATH_STEPS))
        return status

    def _round(self, calls: float, cells: float, most: float) -> bool:
        """Solve on one more grid. Return whether more work would gain nothing."""
        model, budget, rng = self.model, self.budget, self.rng
        steps = min(_PATH_SHARE * calls, _MOST_PATH_STEPS)
        base = self.incumbent.policy(model) if self.incumbent else None
        self._wandered = [*self._wandered[-1:], wander(model, steps, rng, budget, base)]
        paths = [*self._followed, *self._wandered]
        wandered = np.concatenate([each.visited for each in self._wandered])
        followed = np.concatenate([each.visited for each in self._followed or paths])
        size = cells / min(max(cells**0.3, 2), model.samples)
        grid = grid_over(followed, wandered, min(size, most), self._bends)
        count = min(max(int(cells / grid.size), 1), model.samples)
        scenarios = Scenarios.chosen(model, count, _SCENARIO_SHARE * calls, paths, rng, budget)
        visited = [np.concatenate([followed, wandered])]
        if model.distinct_periods > 1:
            visited = list(np.concatenate([each.states for each in paths], axis=1))
        aggregation, thinned = grid.aggregate(model, rng), scenarios.given_to(model)
        solved = _solve_on_grid(model, thinned, aggregation, self.baseline, visited, budget)
        self._challenge(solved, steps)
        self._bends = bends_of(solved.value, grid, self._followed[0].visited)
        is_finest = size >= most or grid.size * _GROWTH < size
        has_draws = count == model.samples and scenarios.pool >= _ENOUGH_DRAWS
        return is_finest and has_draws and steps >= _ENOUGH_STEPS

    def _challenge(self, candidate: ReducedSolution, steps: float) -> None:
        """The candidate is the finer, so it takes over unless it is measured to be worse."""
        earlier, self.incumbent = self.incumbent, candidate
        rivals = [candidate] if earlier is None else [candidate, earlier]
        self._followed = [
            self._follow(each.policy(self.model), candidate, steps) for each in rivals
        ]
        if _is_worse(self._followed[0], self._followed[-1]):
            self.incumbent = earlier
        self.record(candidate, self._followed[0].costs)

    def _try_looking_ahead(self, steps: float) -> None:
        """Its decisions are dearer, but they see the costs that lie between a grid's nodes."""
        if self.incumbent is None or math.prod(path_shape(self.model, steps)) > steps:
            return
        rivals = self.incumbent, replace(self.incumbent, own_policy=None)
        if _is_worse(*(self._follow(each.policy(self.model), each, steps) for each in rivals)):
            self.incumbent = rivals[1]

    def _follow(self, policy: Policy, later: ReducedSolution, steps: float) -> Paths:
        """The values of `later` stand for what follows, or a short trial would reward haste."""
        model, rng = self.model, generator(self.seed, "aggregation trials")
        return follow(model, policy, path_shape(model, steps), rng, self.budget, later.value)


def _is_worse(one: Paths, other: Paths) -> bool:
    return Difference.between(one.costs, other.costs).is_clear_loss()
