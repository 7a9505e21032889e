"""Run the proofs from the cheapest to the dearest, and keep the best bound."""

import contextlib
import math
from dataclasses import replace

import numpy as np

from lpadp.mdp.bound import Bound
from lpadp.mdp.box import UNBOUNDED
from lpadp.mdp.budget import Budget
from lpadp.mdp.errors import SolveError, TooLargeError
from lpadp.mdp.solution import Status
from lpadp.models.queueing.bounds.flows import ROUNDING, Flows
from lpadp.models.queueing.bounds.quadratic import quadratic_bound
from lpadp.models.queueing.bounds.search import Search

MAX_QUADRATIC_QUEUES = 400
"""The LP's size grows as the square of the queues, and its time about as the fifth power."""
_QUICK_QUADRATIC_QUEUES = 60
_MAX_TRUNCATED_QUEUES = 40
_GRACE = 0.1
"""Seconds for the LP after the time limit. A small network's takes far less."""


def _is_unbounded(flows: Flows) -> bool:
    return bool((flows.topology.capacities == UNBOUNDED).all())


def quadratic_alone(flows: Flows, seconds: float) -> Bound | None:
    if not _is_unbounded(flows):
        return None
    if flows.queues > MAX_QUADRATIC_QUEUES:
        raise TooLargeError(
            f"the quadratic bound takes at most {MAX_QUADRATIC_QUEUES} queues, not {flows.queues:,}"
        )
    value = quadratic_bound(flows, seconds)
    return None if value is None else Bound(value, "quadratic")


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


def prove(flows: Flows, budget: Budget) -> Bound:
    best = Bound(0.0, "no cost is negative")
    if not (flows.costs.any() and flows.topology.arrival_rates.any()):
        return best

    def offer(bound: Bound | None) -> None:
        nonlocal best
        if bound is not None and bound.value > best.value:
            best = bound
            budget.report("bound", f"at least {bound.value:.6g}, by {bound.proof}")

    def offer_truncated(value: float, states: int) -> None:
        offer(Bound(value, f"truncation to {states:,} states"))

    is_timed = math.isfinite(budget.remaining)
    status: Status = "iteration_limit"
    try:
        if _is_unbounded(flows):
            offer(Bound(_service_bound(flows), "time in service"))
        if flows.queues <= (MAX_QUADRATIC_QUEUES if is_timed else _QUICK_QUADRATIC_QUEUES):
            # The other proofs stand even if HiGHS fails on rates of very different sizes.
            with contextlib.suppress(SolveError):
                offer(quadratic_alone(flows, max(budget.remaining, _GRACE)))
            status = "time_limit" if budget.spent else "solved"
        if flows.queues <= _MAX_TRUNCATED_QUEUES:
            status = Search(flows, budget, best.value, offer_truncated).run()
    except KeyboardInterrupt:
        status = "interrupted"
    return replace(best, status=status)
