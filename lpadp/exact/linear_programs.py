"""The exact linear programs, and the policy that an occupancy implies.

The primal is: maximise relevance · v subject to matrix @ v ≤ costs, with a row for each option.
Its dual is: minimise costs · x subject to x @ matrix = relevance and x ≥ 0, over occupancies x.

A *pair* is a state, a time under a horizon, and an action. Its occupancy is the expected
discounted number of times that it occurs or, under average cost, its share of the steps.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

from lpadp.exact import markov
from lpadp.exact.iteration import typical_cost
from lpadp.exact.lattice import Stages, stages_of
from lpadp.exact.numbering import Schedule, Space
from lpadp.exact.solution import RandomisedPolicy, TableValue
from lpadp.exact.table import OptionTable
from lpadp.lp import LinearProgram
from lpadp.lp.description import Description, Names
from lpadp.lp.export import ChangedSolution, Export, check_size, keys_of
from lpadp.lp.highs import require_room
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.model import Model
from lpadp.mdp.second_costs import CostBudget, SecondCost
from lpadp.mdp.solution import Occupancy, Solution
from lpadp.mdp.state_index import sorted_distinct
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray
from lpadp.runtime.errors import SolveError
from lpadp.runtime.time_limits import Budget

_LARGEST = 1e5
"""The largest cost that HiGHS is given, in typical costs."""
_NOISE = 1e-8
"""Occupancies up to this size, from HiGHS, say nothing about a state's action."""
_AGREEMENT = 1e-5


class BellmanProgram(NamedTuple):
    matrix: csr_array
    costs: FloatArray
    relevance: FloatArray

    def solve(self, dual: bool, budget: Budget) -> FloatArray:
        """Values to start from. They are 0 if HiGHS's tolerances cannot resolve the problem."""
        if not len(self.relevance):
            return np.zeros(0)
        # Scaled to a huge penalty, the other costs would vanish. Cut down, it still deters.
        most = _LARGEST * typical_cost(self.costs)
        costs = np.clip(self.costs, -most, most)
        scale = float(np.abs(costs).max()) or 1.0
        if dual:
            program = LinearProgram(costs / scale, lower=0.0)
            program.add_rows(csr_array(self.matrix.T), self.relevance, self.relevance)
        else:
            program = LinearProgram(self.relevance, maximise=True)
            program.add_rows(self.matrix, upper=costs / scale)
        with contextlib.suppress(SolveError):
            outcome = program.solve(budget.remaining)
            if outcome.status == "optimal":
                return scale * (outcome.row_duals if dual else outcome.values)
        budget.check()
        return np.zeros(len(self.relevance))


def _parts(table: OptionTable) -> tuple[IntArray, csr_array, csr_array]:
    """The available options, with matrices that pick each one's state and next states."""
    options = np.flatnonzero(table.costs < np.inf)
    places = np.arange(len(options)), table.owners[options]
    own = csr_array((np.ones(len(options)), places), (len(options), table.count))
    return options, own, table.matrix[options]


def bellman_program(
    stages: Sequence[OptionTable], discount: float, final: FloatArray | None = None
) -> BellmanProgram:
    """Of one table or, with the `final` values at a horizon, of one for each time.

    Rows and columns run through the times. Every state at time 0 starts with weight 1.
    """
    rows = sum(int(np.count_nonzero(table.costs < np.inf)) for table in stages)
    states = sum(table.count for table in stages)
    require_room(rows + states, rows + sum(table.matrix.nnz for table in stages))
    options, own, ahead = zip(*map(_parts, stages), strict=True)
    costs = [table.costs[each] for table, each in zip(stages, options, strict=True)]
    now, later = own[0], ahead[0]
    if final is not None:
        costs[-1] += discount * (ahead[-1] @ final)
        now = scipy.sparse.block_diag(own, "csr")
        later = scipy.sparse.block_diag([csr_array((0, stages[0].count)), *ahead], "csr")
        later = later[:, :states]
    relevance = (np.arange(states) < stages[0].count).astype(float)
    return BellmanProgram(csr_array(now - discount * later), np.concatenate(costs), relevance)


def program_values(
    table: OptionTable, criterion: Criterion, dual: bool, budget: Budget
) -> FloatArray:
    """By the LP of a criterion that has no horizon."""
    matrix, costs, relevance = bellman_program([table], criterion.discount)
    if criterion.kind == "total":  # State 0, with option 0 alone, is the end. It gets no column.
        program = BellmanProgram(csr_array(matrix[1:, 1:]), costs[1:], relevance[1:])
        return np.append(0.0, program.solve(dual, budget))
    if criterion.kind == "average":  # g + h(x) ≤ c + E h(x′), for the least gain g of any state.
        gain = csr_array(np.ones((len(costs), 1)))
        matrix = csr_array(scipy.sparse.hstack([matrix, gain], format="csr"))
        relevance = np.append(0 * relevance, 1)
    return BellmanProgram(matrix, costs, relevance).solve(dual, budget)[: table.count]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OccupancySolution(Solution):
    """`value` and `objective` are those of the policy itself, which may be randomised."""

    policy: RandomisedPolicy
    spending: FloatArray
    """What the policy spends of each budget."""

    def details(self) -> list[str]:
        spent = [f"spends {each:.6g} of budget {n}" for n, each in enumerate(self.spending, 1)]
        return [repr(self.policy).strip("<>"), *spent]


class AllPairs:
    """Every pair, one period after another. Arrays over them include the unavailable ones."""

    def __init__(
        self, model: Model, spaces: list[Space], stage: Stages, budgets: list[CostBudget]
    ) -> None:
        self.model, self.spaces, self.start = model, spaces, spaces[0].number(model.start)
        periods = range(model.horizon or 1)
        self.tables = [stage(t).listed() for t in periods]
        counts = [table.count for table in self.tables]
        self._cuts = np.cumsum([len(table.costs) for table in self.tables])[:-1]
        sizes = np.concatenate([np.diff(table.starts) for table in self.tables]).astype(np.int64)
        self.owners = np.repeat(np.arange(len(sizes)), sizes)
        """Each pair's place in the schedule."""
        self.firsts = np.cumsum(sizes) - sizes
        """Each place's first pair."""
        self.times = np.repeat(np.arange(len(counts)), counts)
        self.states = np.concatenate([spaces[t].states() for t in periods])
        self.actions = np.concatenate(
            [table.option_actions(np.arange(len(table.costs))) for table in self.tables]
        )
        costs = np.concatenate([table.costs for table in self.tables])
        self.available = costs < np.inf
        self.costs = np.where(self.available, costs, 0.0)
        """With the terminal value in those of the last period."""
        self.final = model.sign * model.terminal(spaces[-1].states()) if model.horizon else None
        if self.final is not None:
            self.by_period(self.costs)[-1] += model.discount * (self.tables[-1].matrix @ self.final)
        self.limits = np.array([each.limit for each in budgets], np.float64)
        self.spending = np.zeros((len(budgets), len(costs)))
        for row, each in zip(self.spending, budgets, strict=True):
            cost = SecondCost(model, each.cost)
            for t, pairs in enumerate(self.by_period(np.arange(len(costs)))):
                pairs = pairs[self.available[pairs]]
                row[pairs] = cost(self.states[self.owners[pairs]], self.actions[pairs], t)

    def by_period(self, figures: Any) -> list[Any]:
        return np.split(figures, self._cuts)

    def ends(self) -> BoolArray:
        """Under total cost: the pairs that stay where they are for free."""
        staying = self.tables[0].matrix[np.arange(len(self.costs)), self.owners]
        return np.asarray((staying > 1 - 1e-12) & (self.costs == 0))

    def taking(self, pairs: IntArray) -> FloatArray:
        """The probabilities of the policy that takes these pairs, one for each place."""
        return np.bincount(pairs, minlength=len(self.costs)).astype(np.float64)

    def following(self, actions: IntArray) -> FloatArray:
        """The probabilities of the policy that takes these actions, one for each place."""
        is_taken = (self.actions == actions.reshape(len(actions), -1)[self.owners]).all(axis=1)
        return np.asarray(is_taken & self.available, np.float64)

    def _process(self, probabilities: FloatArray) -> markov.Process:
        used, matrix = np.flatnonzero(probabilities), self.tables[0].matrix
        mixing = csr_array((probabilities[used], (self.owners[used], used)), matrix.T.shape)
        return markov.Process(csr_array(mixing @ matrix), self.model.criterion, Budget(None))

    def occupancy(self, probabilities: FloatArray, first: FloatArray | None = None) -> FloatArray:
        """Of a policy, given as each pair's probability in its state.

        It sets out from the start, or from the distribution `first`.
        """
        shares = self.spaces[0].only(self.model.start) if first is None else first
        if not self.model.horizon:
            return self._process(probabilities).visits(shares)[self.owners] * probabilities
        flows = []
        for table, chances in zip(self.tables, self.by_period(probabilities), strict=True):
            flows.append(shares[table.owners] * chances)
            shares = self.model.discount * (flows[-1] @ table.matrix)
        return np.concatenate(flows)

    def listed(self, flows: FloatArray) -> Occupancy:
        """The pairs whose occupancy is positive."""
        model, seen = self.model, flows > 0
        places = self.owners[seen]
        times = self.times[places] if model.horizon else None
        return Occupancy(
            self.states[places], model.for_user(self.actions[seen]), flows[seen], times
        )

    def solution(
        self, wanted: FloatArray, elsewhere: FloatArray, **fields: Any
    ) -> OccupancySolution:
        """The policy with the occupancy `wanted`, which acts by `elsewhere` where that is 0."""
        model, totals = self.model, np.bincount(self.owners, wanted)[self.owners]
        probabilities = np.divide(wanted, totals, out=elsewhere.copy(), where=totals > 0)
        flows, figures = self.occupancy(probabilities), np.vstack([self.costs, self.spending])
        sizes = np.abs(figures) @ wanted + 1e-3 * np.abs(figures).max(axis=1)
        if (np.abs(figures @ (flows - wanted)) > _AGREEMENT * sizes).any():
            raise SolveError(
                "no stationary policy from the start state has the LP's occupancy, which uses "
                "states that do not lead to each other; solve with a discount or a horizon"
            )
        used = np.flatnonzero(probabilities)
        if (tabular := model.as_table()) is not None:
            actions, columns = np.arange(tabular.action_count)[:, None], self.actions[used, 0]
        else:
            actions, columns = sorted_distinct(self.actions[self.available])
            columns = columns[(np.cumsum(self.available) - 1)[used]]
        shape = len(self.firsts), len(actions)
        table = csr_array((probabilities[used], (self.owners[used], columns)), shape)
        policy = RandomisedPolicy(model, Schedule(self.spaces), table, actions)
        return OccupancySolution(
            model=model,
            value=TableValue(
                model, policy.schedule, model.sign * self._values(probabilities) + 0.0
            ),
            policy=policy,
            spending=self.spending @ flows,
            occupancy=self.listed(flows),
            **{"objective": model.sign * float(self.costs @ flows), **fields},
        )

    def _values(self, probabilities: FloatArray) -> FloatArray:
        """The policy's, as costs, in each place of the schedule."""
        if self.final is None:
            costs = np.add.reduceat(probabilities * self.costs, self.firsts)
            return self._process(probabilities).values(costs, self.start)[0]
        values, by_period = [self.final], self.by_period(probabilities)
        for table, chances in zip(self.tables[::-1], by_period[::-1], strict=True):
            later = self.model.discount * (table.matrix @ values[-1])
            scores = np.where(chances > 0, table.costs, 0) + later
            values.append(np.bincount(table.owners, chances * scores).astype(np.float64))
        return np.concatenate(values[::-1])


@dataclass(frozen=True, eq=False)
class OccupancyExport(Export):
    """`policy` is the solved one, which stands in wherever a changed LP has no occupancy."""

    model: Model
    spaces: list[Space]
    policy: Any
    budgets: list[CostBudget]

    def _pairs(self) -> AllPairs:
        check_size(2 * sum(space.count for space in self.spaces))
        stage = stages_of(self.model, self.spaces, Budget(None))
        return AllPairs(self.model, self.spaces, stage, self.budgets)

    def names(self) -> tuple[Names, None]:
        return self._columns(self._pairs()), None

    def _columns(self, pairs: AllPairs) -> Names:
        places, actions = pairs.owners[pairs.available], pairs.actions[pairs.available]
        return {
            "occupancy": keys_of(self.model, pairs.times[places], pairs.states[places], actions)
        }

    def describe(self) -> Description:
        model, pairs = self.model, self._pairs()
        check_size(len(pairs.costs) + sum(table.matrix.nnz for table in pairs.tables))
        balance = bellman_program(pairs.tables, model.discount, pairs.final).matrix
        costs, spending = pairs.costs[pairs.available], pairs.spending[:, pairs.available]
        sources = np.eye(1, len(pairs.firsts), pairs.start)[0]
        rows: Names = {"balance": keys_of(model, pairs.times, pairs.states)}
        if model.criterion.kind == "total":  # To stay for free is to leave.
            ends = pairs.ends()[pairs.available]
            places = np.arange(len(costs)), pairs.owners[pairs.available]
            balance = balance + csr_array((ends.astype(np.float64), places), balance.shape)
        blocks = [csr_array(balance.T)]
        if model.criterion.kind == "average":
            blocks.append(csr_array(np.ones((1, len(costs)))))
            sources, rows["total"] = np.append(0 * sources, 1.0), [None]
        if self.budgets:
            blocks.append(csr_array(spending))
            rows["budget"] = range(len(self.budgets))
        return Description(
            objective=model.sign * costs,
            matrix=scipy.sparse.vstack(blocks, format="csr"),
            row_lower=np.append(sources, pairs.limits - np.inf),
            row_upper=np.append(sources, pairs.limits),
            lower=np.zeros(len(costs)),
            upper=np.full(len(costs), np.inf),
            maximise=model.sign < 0,
            columns=self._columns(pairs),
            rows=rows,
        )

    def solution(self, solved: ChangedSolution, budget: Budget) -> Solution:
        pairs = self._pairs()
        wanted = np.zeros(len(pairs.costs))
        wanted[pairs.available] = np.where(solved.values > _NOISE, solved.values, 0.0)
        periods = enumerate(self.spaces[: len(pairs.tables)])
        usual = np.concatenate([self.policy(space.states(), t=t) for t, space in periods])
        return pairs.solution(
            wanted,
            pairs.following(usual),
            method="changed-lp",
            status=solved.status,
            iterations=1,
            objective=solved.objective,
            seconds=budget.elapsed,
        )
