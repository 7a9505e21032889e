"""Run the proofs from the cheapest to the dearest, and keep the best bound.

The last is truncation, to larger and larger regions while that pays and is affordable.
"""

import bisect
import contextlib
import math
from dataclasses import dataclass, replace

import numpy as np

from lpadp.mdp import Bound
from lpadp.models.queueing.bounds import ROUNDING, Flows
from lpadp.models.queueing.bounds.iteration import ValueIteration
from lpadp.models.queueing.bounds.quadratic import quadratic_bound
from lpadp.models.queueing.bounds.truncation import (
    RegionShape,
    StateRegion,
    bytes_per_state,
    first_values,
    truncate,
)
from lpadp.runtime import (
    Budget,
    FloatArray,
    OutOfTime,
    SolveError,
    Status,
    TooLargeError,
    until_stopped,
)

_UNTIMED_QUEUES, _TIMED_QUEUES = (50, 180), (200, 500)
"""The most for the full quadratic LP and for the sparse one. Time grows as their fourth power."""
_MAX_TRUNCATED_QUEUES = 40
_GRACE = 0.1
"""Seconds for the LP after the time limit. A small network's takes far less."""
MEMORY = 1.7e9
"""The most bytes for one region."""
_DEFAULT_WORK = 1.8e9
"""With no time limit, the table entries that may be read. That takes a second or two."""
_CALL_OVERHEAD = 12_000
"""Starting a sweep takes about as long as sweeping this many states."""
_TOLERANCE = 2e-3
_GROWTH = 8
_PILOT_STATES = 300_000
_PILOT_SHARE = 0.1
"""The share of the time that goes to trying other shapes."""
_LAST_SHARE = 1.2
"""The last region may be too large to finish, since its last sweeps would add very little."""


def quadratic_alone(flows: Flows, seconds: float) -> Bound | None:
    if not flows.is_unbounded:
        return None
    most_full, most_sparse = _TIMED_QUEUES
    if flows.queues > most_sparse:
        raise TooLargeError(
            f"the quadratic bound takes at most {most_sparse} queues, not {flows.queues:,}"
        )
    return quadratic_bound(flows, seconds, is_sparse=flows.queues > most_full)


def _service_bound(flows: Flows) -> float:
    """What jobs cost while in service, up to the first queue where they could stay for free."""
    topology = flows.topology
    charged = (topology.holding_costs > 0) & topology.can_leave
    costs_ahead = charged * np.linalg.solve(
        np.eye(flows.queues) - topology.routing * charged[:, None],
        charged * topology.holding_costs / topology.service_rates,
    ).clip(0)
    # No service may lower them faster than its queue's cost, despite rounding in the solve.
    falls = topology.service_rates * (costs_ahead - topology.routing @ costs_ahead)
    falls += ROUNDING * topology.service_rates * costs_ahead
    excess = np.max(falls[charged] / topology.holding_costs[charged], initial=1.0)
    return float(topology.arrival_rates @ costs_ahead / excess)


class _OutOfReach(Exception):
    """The work allowed is done, or no region that can be afforded would beat the best bound."""


@dataclass(frozen=True)
class _RegionStage:
    """The outcome on one region. `effort` is in seconds, or with no time limit in work."""

    shape: RegionShape
    limit: int
    size: int
    bound: float
    effort: float

    def effort_for(self, limit: int) -> float:
        """A forecast. Sweeps grow as the limit squared, less what momentum saves."""
        states = (self.shape.size(limit) + _CALL_OVERHEAD) / (self.size + _CALL_OVERHEAD)
        return float(self.effort * states * (limit / self.limit) ** 1.5)

    def reach(self, effort: float, size: float) -> int:
        """The largest limit within the given effort and number of states."""
        larger = range(self.limit + 1, self.shape.limit_for(size) + 1)
        return self.limit + bisect.bisect(larger, effort, key=self.effort_for)


def _has_settled(stages: list[_RegionStage]) -> bool:
    """Whether the gains from larger regions have died down, or are about to."""
    last = stages[-1]
    if last.limit >= last.shape.full_limit:
        return True
    if len(stages) < 3:
        return False
    earlier, latest = np.diff([stage.bound for stage in stages[-3:]])
    forecast = latest**2 / earlier if earlier > latest > 0 else latest
    return bool(forecast <= _TOLERANCE / 2 * last.bound)


class BoundSearch:
    """Holds the best bound so far, so that it can be stopped at any time."""

    def __init__(self, flows: Flows, budget: Budget) -> None:
        self._flows, self._budget = flows, budget
        self._best = Bound(0.0, "no cost is negative")
        self._is_timed = not budget.is_unlimited
        self._largest = MEMORY / bytes_per_state(flows)
        self._work = 0.0
        self._solved: dict[RegionShape, tuple[StateRegion, FloatArray]] = {}

    @property
    def _left(self) -> float:
        return self._budget.remaining if self._is_timed else _DEFAULT_WORK - self._work

    def run(self) -> Bound:
        flows = self._flows
        if not (flows.costs.any() and flows.topology.arrival_rates.any()):
            return self._best
        with until_stopped() as ending:
            if flows.is_unbounded:
                self._offer(Bound(_service_bound(flows), "time in service"))
                self._try_quadratics()
            ending.status = "time_limit" if self._budget.spent else "iteration_limit"
            if flows.queues <= _MAX_TRUNCATED_QUEUES:
                ending.status = self._try_regions()
        return replace(self._best, status=ending.status)

    def _offer(self, bound: Bound | None) -> None:
        if bound is not None and bound.value > self._best.value:
            self._best = bound
            self._budget.report("Proving a bound", f"at least {bound.value:.6g}, by {bound.proof}")

    def _try_quadratics(self) -> None:
        flows, budget, quick = self._flows, self._budget, _UNTIMED_QUEUES[0]
        most_full, most_sparse = _TIMED_QUEUES if self._is_timed else _UNTIMED_QUEUES
        # The other proofs stand even if HiGHS fails on rates of very different sizes.
        with contextlib.suppress(SolveError):
            if quick < flows.queues <= most_sparse and not budget.spent:
                self._offer(quadratic_bound(flows, budget.remaining, is_sparse=True))
            if flows.queues <= (quick if budget.spent else most_full):
                self._offer(quadratic_bound(flows, max(budget.remaining, _GRACE), is_sparse=False))

    def _try_regions(self) -> Status:
        shape = RegionShape(self._flows, np.ones(self._flows.queues, np.int64))
        try:
            # The first two regions pay for compiling, so forecasts start from a third.
            stages = [self._solve(shape, limit) for limit in (1, 2, 3)]
            if self._is_timed:
                trials = 2 * self._flows.queues
                if self._grow(stages, _PILOT_SHARE / trials, _PILOT_STATES):
                    return "solved"
                stages = self._reshape(stages)
            if self._grow(stages, _LAST_SHARE, self._largest):
                return "solved"
            if 2 * stages[-1].size > self._largest:
                return "iteration_limit"
        except _OutOfReach:
            return "iteration_limit"
        return "time_limit" if self._is_timed else "iteration_limit"

    def _grow(self, stages: list[_RegionStage], share: float, size: float) -> bool:
        """Add stages up to one that takes a share of what is left. True once they have settled."""
        while not _has_settled(stages):
            last = stages[-1]
            # A bound grows more slowly than the limit does, and a better shape adds a little.
            hoped_for = 1.25 * last.bound * last.reach(self._left, self._largest) / last.limit
            if hoped_for < self._best.value:
                raise _OutOfReach
            reach = last.reach(share * self._left, min(size, self._largest))
            if last.shape.size(reach) < 1.5 * last.size and reach < last.shape.full_limit:
                return False
            # Equal steps, so that the last two stages are not nearly the same.
            growth = math.log(last.shape.size(reach) / last.size, _GROWTH)
            steps = math.ceil(max(growth, math.log2(reach / last.limit)))
            limit = math.ceil(last.limit ** (1 - 1 / steps) * reach ** (1 / steps))
            stages.append(self._solve(last.shape, min(limit, reach)))
        return True

    def _reshape(self, stages: list[_RegionStage]) -> list[_RegionStage]:
        """Double a queue's bulk for as long as that raises the bound for the same number of states.

        Queues that a good policy keeps short then leave more room to the others.
        """
        smaller, pilot = stages[-2:]
        # Sizes come in steps, so allow for what size alone does to a bound.
        slope = (pilot.bound - smaller.bound) / math.log(pilot.size / smaller.size)

        def merit(stage: _RegionStage) -> float:
            return stage.bound - slope * math.log(stage.size)

        best, deadline = pilot, (1 - 2 * _PILOT_SHARE) * self._left
        for queue in range(self._flows.queues):
            while self._left > deadline:
                bulks = best.shape.bulks.copy()
                bulks[queue] *= 2
                shape = RegionShape(self._flows, bulks)
                if (limit := shape.limit_for(pilot.size)) < bulks[queue]:
                    break
                candidate = self._solve(shape, limit)
                if merit(candidate) <= merit(best) + _TOLERANCE * pilot.bound:
                    break
                best = candidate
        return stages if best is pilot else [best]

    def _solve(self, shape: RegionShape, limit: int) -> _RegionStage:
        """Iterate on one region until its optimum is bracketed closely."""
        flows, began = self._flows, self._left
        self._spend(0)
        region = shape.region(limit)
        values = first_values(region, self._solved.get(shape))
        self._solved = {shape: (region, values)}
        iteration = ValueIteration(region, truncate(flows, region), values)
        size, jobs, bound = len(region.places), limit // int(shape.bulks.min()), 0.0
        # Extrapolation is safe only after enough sweeps for the fast waves to have died down.
        sweeps_per_round = max(jobs // 5, 4)
        # The bracket never closes if some jobs can never leave.
        for _ in range(100 + 10 * jobs):
            for _ in range(sweeps_per_round):
                self._spend((size + _CALL_OVERHEAD) * (len(flows.rates) + flows.queues))
                iteration.sweep()
            least, greatest = iteration.bracket()
            bound = max(bound, least * flows.cost_unit)
            self._offer(Bound(bound, f"truncation to {region.front_starts[-2]:,} states"))
            if greatest - least <= _TOLERANCE * greatest + 1e-9:
                break
            iteration.extrapolate(greatest - least)
        return _RegionStage(shape, limit, size, bound, began - self._left)

    def _spend(self, work: float) -> None:
        self._work += work
        if self._left <= 0:
            raise OutOfTime if self._is_timed else _OutOfReach
