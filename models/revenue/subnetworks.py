"""A tighter bound and a better policy, from legs that sell together.

Both start from the best split of the fares among single legs. Legs that are joined in a group
pool their shares and must agree on each sale, so the groups' revenues add to a lower bound than
the legs' do. The policy adds to that how each remaining pair of connected legs interacts.
"""

import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from lpadp.mdp.budget import Budget, ProgressCallback
from lpadp.mdp.errors import positive_number, whole_number
from lpadp.mdp.noise import generator
from lpadp.mdp.solution import Status
from lpadp.models.revenue.grouping import best_groups
from lpadp.models.revenue.prices import BidPricePolicy, SeatValue, Term, tabled_value
from lpadp.models.revenue.recursion import OutOfTime, Subnetwork, cells_by_leg
from lpadp.models.revenue.separable import FareSplit
from lpadp.models.revenue.solution import RevenueSolution
from lpadp.simulation.replications import Replications

if TYPE_CHECKING:
    from lpadp.models.revenue.network import NetworkRevenue

_GROUP_ENTRIES, _PAIR_ENTRIES = 1 << 22, 1 << 25
"""The most numbers that the policy keeps for groups, and for pairs."""
_UNTIMED_WORK = 2e10
"""With no time limit, the most cell updates for one grouping: a few seconds."""
_GROWTH = 4
_WORTHWHILE = 1.02
"""A grouping is solved only if it promises this multiple of the last one's gain."""
_TRIAL_PATHS = 4096
_SPLITTING_TIME = 0.5
"""The share of a time limit that the search for a split may take."""


class _Search:
    """Holds the best bound and value function so far, so that it can be stopped at any time."""

    def __init__(self, split: FareSplit, budget: Budget, seed: int) -> None:
        self._split, self._budget, self._seed = split, budget, seed
        self._model = model = split.model
        self._cells, self._rng = cells_by_leg(model), generator(seed, "groups of legs")
        self._gains = np.zeros((model.dimension, model.dimension))
        """How much the bound falls when two legs are joined."""
        self.bound, self.largest_group = split.bound, 1
        self.value, self.policy_source = split.value(), "single legs"

    def _pairs(self) -> Iterator[Subnetwork]:
        """Those that share demand, the busiest first, as far as their tables have room."""
        model = self._model
        revenue = (model.probabilities * model.present_fares).sum(axis=0)
        shared = np.triu((model.incidence * revenue) @ model.incidence.T, 1)
        # A trace of gain lets a group take in a pair that is not measured, or gains nothing alone.
        self._gains += 1e-6 * (shared + shared.T)
        room = _PAIR_ENTRIES // (model.periods + 1)
        for pair in np.argwhere(shared)[np.argsort(-shared[shared > 0], kind="stable")]:
            if (cells := self._cells[pair].prod()) <= room:
                room -= cells
                yield Subnetwork(model, pair.tolist())

    def interactions(self) -> list[Term]:
        """For pairs of legs, v_ik − v_i − v_k."""
        split, terms = self._split, list[Term]()
        for pair in self._pairs():
            first, second = (split.tables[leg] for leg in pair.legs)
            table = pair.values(split.shares, self._budget) - first[:, :, None] - second[:, None]
            self._gains[pair.legs, pair.legs[::-1]] += max(-table[0, -1, -1], 0)
            terms.append((pair.legs, table))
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
        terms: list[Term] = [(part.legs, part.values(shares, self._budget)) for part in parts]
        self._offer_bound(sum(float(table[0].flat[-1]) for _, table in terms), groups)
        group_of = {leg: number for number, legs in enumerate(groups) for leg in legs}
        across = [term for term in interactions if len({group_of[leg] for leg in term[0]}) > 1]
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

    def tighten_bound(self, max_states: int, most_work: float) -> None:
        """Solve ever larger groups. A grouping that could not finish in time is not begun."""
        last_gain = seconds_per_update = 0.0
        for shrinkings in range(int(math.log(max_states, _GROWTH)) // 2, -1, -1):
            room = max_states / _GROWTH**shrinkings
            groups, gain = best_groups(self._gains, self._cells, room, self._rng)
            is_whole = math.isclose(gain, self._gains.sum() / 2, rel_tol=1e-12)
            if gain <= _WORTHWHILE * last_gain and not is_whole:
                continue
            parts = [Subnetwork(self._model, legs) for legs in groups]
            work = sum(part.work for part in parts)
            if work > most_work:
                return
            if work * seconds_per_update > self._budget.remaining:
                raise OutOfTime
            self._budget.report(
                "Joining legs", f"bound {self.bound:.7g}, {len(groups)} groups next"
            )
            began = time.perf_counter()
            revenues = [part.revenue(self._split.shares, self._budget) for part in parts]
            # A short solve is mostly overhead, which would make the next look too slow.
            seconds_per_update = max(time.perf_counter() - began - 0.1, 0) / work
            self._offer_bound(sum(revenues), groups)
            if is_whole:
                return
            last_gain = gain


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
    time limit allows. With no limit they grow for a few seconds. `tol` is for the split.
    """
    budget, tol = Budget(time_limit, progress), positive_number("tol", tol, below=1)
    max_states, seed = whole_number("max_states", max_states), whole_number("seed", seed, 0)
    splitting = Budget(_SPLITTING_TIME * max(budget.remaining, 1e-9), progress)
    most_work = _UNTIMED_WORK if budget.remaining == math.inf else math.inf
    split = FareSplit(model)
    status: Status = split.improve(tol, splitting)
    search = _Search(split, budget, seed)
    try:
        if status != "interrupted":
            search.improve_policy(search.interactions())
            search.tighten_bound(max_states, most_work)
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
        notes=(
            f"bid prices from {search.policy_source}",
            f"bound from groups of up to {search.largest_group} of {model.dimension} legs",
        ),
        seconds=budget.elapsed,
    )
