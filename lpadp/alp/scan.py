"""Find the violated rows among listed states, without building the others."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from lpadp.alp.generation import TOLERANCE, Finding, RowFinder
from lpadp.alp.master import Master
from lpadp.alp.rows import BellmanRows, Rows, Sample, period_slices
from lpadp.lp.highs import dense
from lpadp.mdp.lookahead import Lookahead, look_ahead, look_ahead_listed
from lpadp.mdp.model import Model
from lpadp.mdp.policy import ValueFunction
from lpadp.mdp.residuals import Endings, residuals_of
from lpadp.mdp.transitions import LISTED_STATES, Transitions
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.threads import batches, serial_blas
from lpadp.runtime.time_limits import Budget
from lpadp.runtime.workers import Held, Workers
from lpadp.simulation.policies import Tabulated

GROUPS = 64
"""The number of slack variables in a smoothed LP."""
_STATES_AT_ONCE = 1 << 17
_ROWS_AT_ONCE = 1 << 14
_ALWAYS_CHECKED = 1 << 15
"""So many states are checked even when the time is up, since that may prove a bound."""
_KEPT_BYTES = 1 << 29
_ROUNDING = 1e-14
_SHORTLIST_PER_VARIABLE, _LEAST_SHORTLIST = 30, 5_000
_PILOT_PER_VARIABLE, _MOST_SPARE_PILOTS = 4, 2_000


class ScanRequest(NamedTuple):
    """What a scan should report. It says no more than is needed, since workers must send it."""

    typical_cost: float = 1.0
    tolerance: float | None = None
    """Report only the states whose violation is a larger share than this. None reports all."""
    proves: bool = False
    """Whether a bound will rest on the largest violation."""
    with_all_shares: bool = False


class Violations(NamedTuple):
    """The worst row of each state that a scan reports."""

    positions: IntArray
    """Where the states are in the whole sample."""
    actions: IntArray
    amounts: FloatArray
    shares: FloatArray
    """Each amount over the size of its row's terms."""
    all_shares: FloatArray
    """The same for every state that was scanned, if that was requested."""
    largest: FloatArray
    """Each period's largest violation, with an allowance for rounding in a proof."""


class Shard:
    """A sample's states from position `first` on, with what is worth keeping between scans."""

    def __init__(self, sample: Sample, first: int = 0) -> None:
        self._sample, self._first = sample, first
        self._endings: Endings | None = None
        self._kept: dict[tuple[bool, int], tuple[Transitions, FloatArray]] = {}
        """A Python basis's values, by whether all states were scanned and the batch's start."""
        self._kept_for: BellmanRows | None = None

    def endings(self, model: Model) -> Endings:
        if self._endings is None:
            self._endings = Endings.of(model, self._sample.states, self._sample.actions)
        return self._endings

    def forget_shortlist(self) -> None:
        self._kept = {key: kept for key, kept in self._kept.items() if key[0]}

    def scan(
        self,
        problem: BellmanRows,
        variables: FloatArray,
        request: ScanRequest,
        among: IntArray | None = None,
        budget: Budget | None = None,
    ) -> Violations:
        """Scan all the states, or those at the sorted positions `among`."""
        model, discount = problem.model, problem.discount
        sample = self._sample if among is None else self._sample[among]
        value = problem.value(variables)
        is_compiled = problem.basis.closed_form(model.dimension) is not None
        keeps_features = not is_compiled and not model.horizon
        ahead_on: ValueFunction = value
        covers_model = request.proves and among is None
        if covers_model and is_compiled and not model.horizon and (table := model.as_table()):
            # Each state's value is then worked out once, not for each transition into it.
            ahead_on = Tabulated(value, table)

        actions = np.empty((len(sample), model.action_size), np.int64)
        amounts, shares = np.empty((2, len(sample)))
        largest = np.full(problem.periods, -np.inf)
        at_once = LISTED_STATES if keeps_features else _STATES_AT_ONCE
        for t, piece in period_slices(sample.times, at_once):
            if budget is not None and piece.start >= _ALWAYS_CHECKED:
                budget.check_overrun()
            few, rows = sample[piece], piece if among is None else among[piece]
            if keeps_features:
                key = among is None, piece.start
                ahead = self._look_ahead_kept(problem, key, few, value.weights)
            else:
                ahead = look_ahead(model, ahead_on, few.states, discount, few.actions, t)
            now = model.sign * value(few.states, t) if model.horizon else None
            over = -residuals_of(ahead, discount, problem.gain(variables), now)
            sizes = np.abs(ahead.cost) + np.abs(discount * ahead.drift)
            if problem.criterion.kind == "total":
                endings = self.endings(model)
                ends = endings.can_end[rows] & (ahead.value > over)
                over[ends], ahead.actions[ends] = ahead.value[ends], endings.actions[rows][ends]
            if (charges := problem.charges(variables, self._first, rows)) is not None:
                over, sizes = over - charges, sizes + np.abs(charges)
            actions[piece], amounts[piece] = ahead.actions, over
            shares[piece] = over / (sizes + request.typical_cost)
            rounding = _ROUNDING * (sizes + np.abs(ahead.value)) if request.proves else 0.0
            largest[t] = np.max(over + rounding, initial=largest[t])

        tolerance = request.tolerance
        kept = np.arange(len(sample)) if tolerance is None else np.flatnonzero(shares > tolerance)
        positions = self._first + (kept if among is None else among[kept])
        all_shares = shares if request.with_all_shares else np.zeros(0)
        return Violations(
            positions, actions[kept], amounts[kept], shares[kept], all_shares, largest
        )

    def _look_ahead_kept(
        self, problem: BellmanRows, key: tuple[bool, int], few: Sample, weights: FloatArray
    ) -> Lookahead:
        """A Python basis is slow to call, so its values are kept while they fit in memory."""
        model = problem.model
        if self._kept_for is not problem:
            self._kept, self._kept_for = {}, problem
        if key in self._kept:
            listed, features = self._kept[key]
        else:
            listed = model.list_transitions(few.states, few.actions)
            features = problem.basis(np.concatenate([few.states, listed.next_states]))
            held = sum(f.nbytes + each.next_states.nbytes for each, f in self._kept.values())
            if held < _KEPT_BYTES or not key[0]:
                self._kept[key] = listed, features
        ahead = Lookahead.empty(model, len(few))
        look_ahead_listed(listed, features @ weights, problem.discount, model.sign, ahead)
        return ahead


class Shards:
    """A sample, cut into one shard for each of the workers' slots."""

    def __init__(self, sample: Sample, model: Model, workers: Workers) -> None:
        # BLAS rounds by a row's place in its batch, so cut only between one machine's batches.
        pieces = period_slices(sample.times, _STATES_AT_ONCE if model.horizon else LISTED_STATES)
        cuts = np.array([*(piece.start for _, piece in pieces), len(sample)])
        even = np.linspace(0, len(sample), min(workers.slots, len(sample) // LISTED_STATES) + 1)
        edges = np.unique(cuts[np.abs(cuts - even[:, None]).argmin(axis=1)]).tolist()
        self.workers = workers
        self._held = [
            workers.hold(Shard(sample[first:end], first), "the states")
            for first, end in pairwise(edges)
        ]

    def scan(
        self, problem: Held[BellmanRows], variables: FloatArray, request: ScanRequest
    ) -> Violations:
        calls = [((shard, problem), (variables, request)) for shard in self._held]
        *by_state, largest = zip(*self.workers.map(_scan_on_worker, calls), strict=True)
        return Violations._make([*map(np.concatenate, by_state), np.max(largest, axis=0)])


def _scan_on_worker(shard: Shard, *arguments: Any) -> Violations:
    with serial_blas():
        return shard.scan(*arguments)


@dataclass(frozen=True)
class ListedStates:
    """The states of an LP, whatever its basis."""

    states: IntArray
    sample: Sample
    """Those states with their times and, unless every action has a row, once for each action."""
    weighed: Sample
    """The states in the objective."""
    relevance: FloatArray
    """Their weights there."""
    proves: bool
    """Whether the sample has every row of the model."""
    rng: np.random.Generator
    shards: Shards | None
    """The sample as the workers hold it, if there are any."""

    def pilot_rows(self, problem: BellmanRows) -> Rows:
        """A few of the sample's rows at random, and as many again by relevance."""
        sample, rng, relevance = self.sample, self.rng, self.relevance
        size = min(_PILOT_PER_VARIABLE * problem.count + 20, problem.count + _MOST_SPARE_PILOTS)
        picked = np.sort(rng.choice(len(sample), min(size, len(sample)), replace=False))
        if len(relevance) == len(sample) and np.ptp(relevance) > 0:
            picked = np.union1d(picked, rng.choice(len(sample), size, p=relevance))
        few = sample[picked]
        if few.actions is None:
            few = few.with_random_actions(problem.model, 1, rng)
        return problem.rows_of(few)


class Scan(RowFinder):
    """The rows of listed states: those of every action, or of the one given for each state.

    Most searches cover only a shortlist, the states that were nearest to violation when all were
    last scanned. Any workers do the scans of all states.
    """

    lists_rows = True

    def __init__(
        self, problem: BellmanRows, listed: ListedStates, budget: Budget | None = None
    ) -> None:
        self._problem, self._listed, self._budget = problem, listed, budget
        self._whole = Shard(listed.sample)
        if listed.shards is not None:
            self._held = listed.shards.workers.hold(problem, "the basis")
        self._shortlist: IntArray | None = None
        size = max(_SHORTLIST_PER_VARIABLE * problem.count, _LEAST_SHORTLIST)
        if len(listed.sample) > 2 * size:
            self._shortlist = np.sort(listed.rng.choice(len(listed.sample), size, replace=False))

    def search(self, master: Master, variables: FloatArray, complete: bool) -> Finding:
        """The worst rows, at most one for each state."""
        among = None if complete else self._shortlist
        renews_shortlist = complete and self._shortlist is not None
        request = ScanRequest(master.typical_cost, TOLERANCE, self._listed.proves, renews_shortlist)
        found = self.violations(variables, request, among)
        worst = _largest(found.shares, master.rows_per_search)
        rows = [self._rows(found, worst)] if len(worst) else []
        if among is not None:
            return Finding(rows, complete=False)
        if self._shortlist is not None:
            self._shortlist = _largest(found.all_shares, len(self._shortlist))
            self._whole.forget_shortlist()
        shares = np.divide(*rows[0].violations(variables, master.typical_cost)) if rows else 0.0
        return self._finding(variables, found, rows, np.max(shares))

    def violations(
        self, variables: FloatArray, request: ScanRequest, among: IntArray | None = None
    ) -> Violations:
        """Of all the states, or of those at the sorted positions `among`."""
        if self._listed.shards is None or among is not None:
            return self._whole.scan(self._problem, variables, request, among, self._budget)
        return self._listed.shards.scan(self._held, variables, request)

    def _rows(self, found: Violations, some: IntArray | slice) -> Rows:
        few = self._listed.sample[found.positions[some]]
        return self._problem.build(few.times, few.states, found.actions[some])

    def _finding(
        self, variables: FloatArray, found: Violations, rows: list[Rows], share: float
    ) -> Finding:
        """That of a scan of all states, whose worst row is violated by this share of its size."""
        problem, bound = self._problem, None
        if self._listed.proves:
            is_total = problem.criterion.kind == "total"
            least_cost = self._whole.endings(problem.model).least_cost if is_total else 0.0
            bound = problem.bound(variables, found.largest, least_cost)
        return Finding(rows, True, float(found.largest.max()), share, bound)


def _largest(figures: FloatArray, count: int) -> IntArray:
    """The sorted positions of the `count` largest, or of all if there are no more."""
    if len(figures) <= count:
        return np.arange(len(figures))
    return np.sort(np.argpartition(figures, -count)[-count:])


class SmoothedScan(Scan):
    """The rows of the smoothed approximate LP (Desai, Farias and Moallemi 2012).

    Rows may be violated, so long as the mean violation over the states is within a budget. A slack
    for each state would make the LP as wide as the sample. Here the states fall into GROUPS groups,
    each with one slack among the problem's extra variables. A group's row is the sum of the rows of
    its violated states. Once no such sum is violated, the weights satisfy the smoothed LP.
    """

    smoothing = 0.7

    def __init__(
        self, problem: BellmanRows, listed: ListedStates, budget: Budget, violation_budget: float
    ) -> None:
        super().__init__(problem, listed, budget)
        self._slacks = np.eye(GROUPS, problem.count, problem.count - GROUPS)
        self.slack_rows = problem.side_rows(
            np.vstack([-self._slacks, self._slacks.mean(axis=0)]),
            np.append(np.zeros(GROUPS), violation_budget),
        )
        """No slack is negative, and their mean is within the budget."""

    def search(self, master: Master, variables: FloatArray, complete: bool) -> Finding:
        request = ScanRequest(master.typical_cost, 0.0, self._listed.proves)
        found = self.violations(variables, request)
        matrix, costs = -self._slacks, np.zeros(GROUPS)
        for some in batches(len(found.positions), _ROWS_AT_ONCE):
            rows, groups = self._rows(found, some), found.positions[some] % GROUPS
            shares = np.full(len(groups), GROUPS / len(self._listed.sample))
            places = groups, np.arange(len(groups))
            adder = scipy.sparse.csr_array((shares, places), shape=(GROUPS, len(groups)))
            matrix, costs = matrix + dense(adder @ rows.matrix), costs + adder @ rows.costs
        cuts = Rows.joined([self._problem.side_rows(matrix, costs), self.slack_rows])
        sizes = np.abs(cuts.costs) + master.typical_cost
        worst = np.max((cuts.matrix @ variables - cuts.costs) / sizes)
        return self._finding(variables, found, [cuts] if worst > TOLERANCE else [], worst)
