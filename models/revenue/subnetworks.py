"""A tighter bound and a better policy, from legs that sell together.

Both start from the best split of the fares among single legs. Legs that are joined in a group
pool their shares and must agree on each sale, so the groups' revenues add to a tighter bound
than the legs' do. The policy's value function adds how each remaining pair of legs interacts.
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from lpadp.models.revenue.grouping import best_groups
from lpadp.models.revenue.prices import BidPricePolicy, SeatValue, Term, tabled_value
from lpadp.models.revenue.recursion import OutOfTime, Subnetwork, cells_by_leg
from lpadp.models.revenue.separable import FareSplit
from lpadp.models.revenue.solution import RevenueSolution
from lpadp.runtime.arrays import IntArray
from lpadp.runtime.errors import positive_number, whole_number
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget, ProgressCallback, Status
from lpadp.simulation.replications import Replications

if TYPE_CHECKING:
    from lpadp.models.revenue.network import NetworkRevenue

_GROUP_ENTRIES, _PAIR_ENTRIES = 1 << 22, 1 << 23
"""How many numbers the policy aims to keep for groups, and for pairs."""
_FEWEST_TIMES, _MOST_PAIR_CELLS = 20, 1 << 21
"""Interactions change slowly, so where room is short they are kept for some times only."""
_SPLIT_WORK, _PAIR_WORK, _GROUPING_WORK = 4e10, 8e10, 2e10
"""With no time limit, the most cell updates for each stage. 10¹⁰ take about a second."""
_CAUTION = 1.5
"""Larger tables leave the caches, so an update takes longer than the last grouping suggests."""
_GROWTH = 4
_WORTHWHILE = 1.02
"""A grouping is solved only if it promises this multiple of the last one's gain."""
_TRIAL_PATHS = 4096


def _half_of(budget: Budget, progress: ProgressCallback | None = None) -> Budget:
    return Budget(max(budget.remaining / 2, 1e-9), progress)


def _unless_timed(work: float, budget: Budget) -> float:
    return work if budget.remaining == math.inf else math.inf


class _Search:
    """Holds the best bound and value function so far, so that it can be stopped at any time."""

    def __init__(self, split: FareSplit, budget: Budget, seed: int) -> None:
        self._split, self._budget, self._seed = split, budget, seed
        self._model = model = split.model
        self._cells, self._rng = cells_by_leg(model), generator(seed, "groups of legs")
        self._gains = np.zeros((model.dimension, model.dimension))
        """How much the bound falls when two legs are joined."""
        self.bound, self.largest_group, self.cut_short = split.bound, 1, False
        self.value, self.policy_source = tabled_value(model, split.terms), "single legs"

    def _pairs(self) -> tuple[list[list[int]], IntArray]:
        """Those that share demand and have room, the busiest first, and the times to keep."""
        model = self._model
        revenue = (model.probabilities * model.present_fares).sum(axis=0)
        shared = np.triu((model.incidence * revenue) @ model.incidence.T, 1)
        # A trace of gain lets a group take in a pair that is not measured, or gains nothing alone.
        self._gains += 1e-6 * (shared + shared.T)
        pairs, cells = [], 1
        for pair in np.argwhere(shared)[np.argsort(-shared[shared > 0], kind="stable")]:
            if cells + self._cells[pair].prod() <= _MOST_PAIR_CELLS:
                cells += self._cells[pair].prod()
                pairs.append(pair.tolist())
        count = min(max(_PAIR_ENTRIES // cells, _FEWEST_TIMES), model.periods + 1)
        return pairs, np.linspace(0, model.periods, count).round().astype(np.int64)

    def interactions(self) -> list[Term]:
        """v_ik − v_i − v_k for pairs of legs, in at most half of the time left."""
        split, terms, work = self._split, list[Term](), 0
        (pairs, times), allowed = self._pairs(), _half_of(self._budget)
        for legs in pairs:
            pair = Subnetwork(self._model, legs)
            if (work := work + pair.work) > _unless_timed(_PAIR_WORK, allowed) or allowed.spent:
                break
            first, second = (split.terms[leg].table[times] for leg in legs)
            joint = pair.values(split.shares, self._budget, times).table
            terms.append(Term(legs, times, joint - first[:, :, None] - second[:, None]))
            self._gains[legs, legs[::-1]] += max(-terms[-1].at_start, 0)
        self.cut_short = allowed.spent
        return terms

    def improve_policy(self, interactions: list[Term]) -> None:
        self._budget.report("Choosing a policy", f"with {len(interactions)} pairs of legs")
        model, shares = self._model, self._split.shares
        room = _GROUP_ENTRIES // (model.periods + 1)
        while True:
            groups, _ = best_groups(self._gains, self._cells, max(room, 1), self._rng)
            parts = [Subnetwork(model, legs) for legs in groups]
            joined = sum(part.cells for part in parts if len(part.legs) > 1)
            if joined * (model.periods + 1) <= _GROUP_ENTRIES:
                break
            room //= 2
        terms = [part.values(shares, self._budget) for part in parts]
        self._offer_bound(sum(term.at_start for term in terms), groups)
        group_of = {leg: number for number, legs in enumerate(groups) for leg in legs}
        across = [term for term in interactions if len({group_of[leg] for leg in term.legs}) > 1]
        value = tabled_value(model, terms + across)
        # The sum is no relaxation, and on a dense network it could count an effect twice.
        if not across or self._trial(value) >= self._trial(self.value):
            self.value = value
            self.policy_source = f"{len(groups)} groups of legs and {len(across)} pairs across them"

    def _trial(self, value: SeatValue) -> float:
        """The revenue on requests that every trial sees, and no evaluation does."""
        model, rng = self._model, generator(self._seed, "choice of bid prices")
        runs = Replications(model, BidPricePolicy(value), rng, _TRIAL_PATHS, model.discount)
        while runs.t < model.periods:
            if self._budget.spent:
                raise OutOfTime
            runs.advance(model.periods)
        return -float(runs.costs.mean())

    def _offer_bound(self, bound: float, groups: list[list[int]]) -> None:
        if bound < self.bound:
            self.bound, self.largest_group = bound, max(map(len, groups))

    def tighten_bound(self, max_states: int, tol: float) -> None:
        """Solve ever larger groups. A grouping that could not finish in time is not begun."""
        budget, last_gain, seconds_per_update = self._budget, 0.0, 0.0
        most_work = _unless_timed(_GROUPING_WORK, budget)
        for shrinkings in range(int(math.log(max_states, _GROWTH)) // 2, -1, -1):
            room = max_states / _GROWTH**shrinkings
            groups, gain = best_groups(self._gains, self._cells, room, self._rng)
            if gain <= _WORTHWHILE * last_gain + tol * self.bound:
                continue
            parts = [Subnetwork(self._model, legs) for legs in groups]
            work = sum(part.work for part in parts)
            if work > most_work or _CAUTION * work * seconds_per_update > budget.remaining:
                return
            budget.report("Joining legs", f"bound {self.bound:.7g}, {len(groups)} groups next")
            began = budget.elapsed
            self._offer_bound(sum(p.revenue(self._split.shares, budget) for p in parts), groups)
            # A short solve is mostly overhead, which would make the next look too slow.
            last_gain, seconds_per_update = gain, max(budget.elapsed - began - 0.1, 0) / work


def solve_subnetworks(
    model: "NetworkRevenue",
    *,
    max_states: int = 1 << 25,
    tol: float = 1e-4,
    time_limit: float | None = None,
    seed: int = 0,
    progress: ProgressCallback | None = None,
) -> RevenueSolution:
    """The family's best bound and policy. On a small network both are exact.

    The bound's groups grow up to `max_states` states each, at 17 bytes a state, as far as the
    time limit allows. With no limit they grow for a few seconds. Each stage ends when it
    would lower the bound by less than the share `tol`.
    """
    budget, tol = Budget(time_limit, progress), positive_number("tol", tol, below=1)
    max_states, seed = whole_number("max_states", max_states), whole_number("seed", seed, 0)
    split, most_work = FareSplit(model), _unless_timed(_SPLIT_WORK, budget)
    splitting = _half_of(budget, progress)
    status: Status = split.improve(tol, splitting, most_work)
    search = _Search(split, budget, seed)
    try:
        if status != "interrupted":
            search.improve_policy(search.interactions())
            search.tighten_bound(max_states, tol)
            status = "time_limit" if search.cut_short else status
    except (OutOfTime, KeyboardInterrupt) as stop:
        status = "time_limit" if isinstance(stop, OutOfTime) else "interrupted"
    return RevenueSolution(
        model=model,
        method="subnetworks",
        status=status,
        value=search.value,
        policy=BidPricePolicy(search.value),
        iterations=split.steps,
        bound=search.bound,
        history=splitting.trace("bound from single legs"),
        notes=(
            f"bid prices from {search.policy_source}",
            f"bound from groups of up to {search.largest_group} of {model.dimension} legs",
        ),
        seconds=budget.elapsed,
    )
