"""A tighter bound and a better policy, from legs that sell together.

Both start from the best split of the fares among single legs. Legs that are joined in a group
pool their shares and must agree on each sale, so the groups' revenues add to a tighter bound
than the legs' do. The policy's value function adds how each remaining pair of legs interacts.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from lpadp.mdp import Solution
from lpadp.models.revenue.prices import BidPricePolicy, LegTable, SeatValue, tabled_value
from lpadp.models.revenue.recursion import Subnetwork, cells_by_leg
from lpadp.models.revenue.separable import FareSplit
from lpadp.runtime import (
    Budget,
    FloatArray,
    IntArray,
    ProgressCallback,
    generator,
    positive_number,
    until_stopped,
    whole_number,
)
from lpadp.simulation import PairedRuns

if TYPE_CHECKING:
    from lpadp.models.revenue.network import NetworkRevenue

_LEGS_PLACED = 1500
"""The effort of one grouping, over all its random restarts."""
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


def _grown(gains: FloatArray, sizes: FloatArray, room: float, order: IntArray) -> IntArray:
    """Start a group at each leg still free, and add the leg that gains most while any fits."""
    labels = np.full(len(order), -1)
    for leg in order:
        pull, left, label = np.zeros(len(order)), room, leg
        while labels[leg] < 0:
            labels[leg], pull, left = label, pull + gains[leg], left - sizes[leg]
            wanted = pull * ((labels < 0) & (sizes <= left))
            leg = wanted.argmax() if wanted.any() else leg
    return labels


def _polish(gains: FloatArray, sizes: FloatArray, room: float, labels: IntArray) -> None:
    """Move a leg, or swap two, for as long as that gains."""
    legs = np.arange(len(labels))
    pull = gains @ (labels[:, None] == legs)
    least_gain, changed = 1e-9 * gains.max(), True
    while changed:
        changed = False
        for leg in legs:
            own, left = labels[leg], room - np.bincount(labels, sizes, len(legs))
            joining, growth = pull[leg, labels] - pull[leg, own], sizes[leg] - sizes
            moves = joining * (sizes[leg] <= left[labels])
            swaps = joining + pull[:, own] - pull[legs, labels] - 2 * gains[leg]
            swaps *= (growth <= left[labels]) & (-growth <= left[own])
            best = np.maximum(moves, swaps)
            other = best.argmax()
            if best[other] > least_gain:
                changed = True
                swapped = [(other, own)] if swaps[other] > moves[other] else []
                for moved, label in [(leg, labels[other]), *swapped]:
                    pull[:, labels[moved]] -= gains[moved]
                    pull[:, label] += gains[moved]
                    labels[moved] = label


def best_groups(
    gains: FloatArray, cells: IntArray, most_cells: float, rng: np.random.Generator
) -> tuple[list[list[int]], float]:
    """Groups whose `cells` multiply to at most `most_cells`, and the sum of the gains inside them.

    `gains` is symmetric, with one entry for each pair of legs. A leg too large stays alone.
    """
    sizes, room = np.log(cells), np.log(most_cells) + 1e-9

    def attempt() -> IntArray:
        labels = _grown(gains, sizes, room, rng.permutation(len(cells)))
        _polish(gains, sizes, room, labels)
        return labels

    def gain(labels: IntArray) -> float:
        return float(gains[labels[:, None] == labels].sum() / 2)

    restarts = min(1 + _LEGS_PLACED // len(cells), 2 * len(cells))
    best = max((attempt() for _ in range(restarts)), key=gain)
    return [np.flatnonzero(best == label).tolist() for label in np.unique(best)], gain(best)


def _unless_timed(work: float, budget: Budget) -> float:
    return work if budget.is_unlimited else math.inf


class _LegJoining:
    """Holds the best bound and value function so far, so that it can be stopped at any time."""

    def __init__(self, split: FareSplit, budget: Budget, seed: int) -> None:
        self._split, self._budget, self._seed = split, budget, seed
        self._model = model = split.model
        self._cells, self._rng = cells_by_leg(model), generator(seed, "groups of legs")
        self._gains = np.zeros((model.dimension, model.dimension))
        """How much the bound falls when two legs are joined."""
        self.bound, self.largest_group = split.bound, 1
        self.value, self.policy_source = tabled_value(model, split.terms), "single legs"
        self.cut_short = False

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

    def interactions(self) -> list[LegTable]:
        """v_ik − v_i − v_k for pairs of legs, in at most half of the time left."""
        split, terms, work = self._split, list[LegTable](), 0
        pairs, times = self._pairs()
        allowed = self._budget.share(0.5)
        for legs in pairs:
            pair = Subnetwork(self._model, legs)
            if (work := work + pair.work) > _unless_timed(_PAIR_WORK, allowed) or allowed.spent:
                break
            first, second = (split.terms[leg].table[times] for leg in legs)
            joint = pair.values(split.shares, self._budget, times).table
            terms.append(LegTable(legs, times, joint - first[:, :, None] - second[:, None]))
            self._gains[legs, legs[::-1]] += max(-terms[-1].at_start, 0)
        self.cut_short = allowed.spent
        return terms

    def improve_policy(self, interactions: list[LegTable]) -> None:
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
        if not across or self._earns_as_much(value):
            self.value = value
            self.policy_source = f"{len(groups)} groups of legs and {len(across)} pairs across them"

    def _earns_as_much(self, value: SeatValue) -> bool:
        """Whether its bid prices do as well as the incumbent's, on the same requests."""
        model, seed, purpose = self._model, self._seed, "choice of bid prices"
        runs = PairedRuns(
            model, _TRIAL_PATHS, model.periods, seed=seed, purpose=purpose, budget=self._budget
        )
        return runs.difference(BidPricePolicy(value), BidPricePolicy(self.value)).mean <= 0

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


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _SubnetworkSolution(Solution):
    policy_source: str
    largest_group: int

    def details(self) -> list[str]:
        return [
            f"bid prices from {self.policy_source}",
            f"bound from groups of up to {self.largest_group} of {self.model.dimension} legs",
        ]


def solve_subnetworks(
    model: "NetworkRevenue",
    *,
    max_states: int = 1 << 25,
    tol: float = 1e-4,
    time_limit: float | None = None,
    seed: int = 0,
    progress: ProgressCallback | None = None,
) -> Solution:
    """The family's best bound and policy. On a small network both are exact.

    The bound's groups grow up to `max_states` states each, at 17 bytes a state, as far as the
    time limit allows. With no limit they grow for a few seconds. Each stage ends when it
    would lower the bound by less than the share `tol`.
    """
    budget, tol = Budget(time_limit, progress), positive_number("tol", tol, below=1)
    max_states, seed = whole_number("max_states", max_states), whole_number("seed", seed, 0)
    split = FareSplit(model)
    splitting = Budget(budget.remaining / 2 + 1e-9, progress)
    status = split.improve(tol, splitting, _unless_timed(_SPLIT_WORK, budget))
    joining = _LegJoining(split, budget, seed)
    if status != "interrupted":
        with until_stopped() as ending:
            joining.improve_policy(joining.interactions())
            joining.tighten_bound(max_states, tol)
            ending.status = "time_limit" if joining.cut_short else status
        status = ending.status
    return _SubnetworkSolution(
        model=model,
        method="subnetworks",
        status=status,
        value=joining.value,
        policy=BidPricePolicy(joining.value),
        iterations=split.steps,
        bound=joining.bound,
        history=splitting.trace("bound from single legs"),
        policy_source=joining.policy_source,
        largest_group=joining.largest_group,
        seconds=budget.elapsed,
    )
