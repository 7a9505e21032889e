"""Run the proofs from the cheapest to the dearest, and keep the best bound."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lpadp.mdp import Bound
from lpadp.models.queueing.bounds.flows import ROUNDING, Flows
from lpadp.models.queueing.bounds.quadratic import quadratic_bound
from lpadp.models.queueing.bounds.search import RegionSearch
from lpadp.models.queueing.network import QueueingNetwork
from lpadp.runtime import Budget, SolveError, TooLargeError, until_stopped

_UNTIMED_QUEUES, _TIMED_QUEUES = (50, 180), (200, 500)
"""The most for the full quadratic LP and for the sparse one. Time grows as their fourth power."""
_MAX_TRUNCATED_QUEUES = 40
_GRACE = 0.1
"""Seconds for the LP after the time limit. A small network's takes far less."""


def quadratic_alone(network: QueueingNetwork, seconds: float) -> Bound | None:
    flows = Flows(network)
    if not flows.is_unbounded:
        return None
    most_full, most_sparse = _TIMED_QUEUES
    if flows.queues > most_sparse:
        raise TooLargeError(
            f"the quadratic bound takes at most {most_sparse} queues, not {flows.queues:,}"
        )
    return quadratic_bound(flows, seconds, is_sparse=flows.queues > most_full)


def _without_capacities(flows: Flows, budget: Budget) -> Iterator[Bound | None]:
    yield Bound(_service_bound(flows), "time in service")
    quick = _UNTIMED_QUEUES[0]
    most_full, most_sparse = _UNTIMED_QUEUES if budget.is_unlimited else _TIMED_QUEUES
    # The other proofs stand even if HiGHS fails on rates of very different sizes.
    with contextlib.suppress(SolveError):
        if quick < flows.queues <= most_sparse and not budget.spent:
            yield quadratic_bound(flows, budget.remaining, is_sparse=True)
        if flows.queues <= (quick if budget.spent else most_full):
            yield quadratic_bound(flows, max(budget.remaining, _GRACE), is_sparse=False)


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


def prove(network: QueueingNetwork, budget: Budget) -> Bound:
    flows = Flows(network)
    best = Bound(0.0, "no cost is negative")
    if not (flows.costs.any() and flows.topology.arrival_rates.any()):
        return best

    def offer(bound: Bound | None) -> None:
        nonlocal best
        if bound is not None and bound.value > best.value:
            best = bound
            budget.report("Proving a bound", f"at least {bound.value:.6g}, by {bound.proof}")

    with until_stopped() as ending:
        if flows.is_unbounded:
            for bound in _without_capacities(flows, budget):
                offer(bound)
        ending.status = "time_limit" if budget.spent else "iteration_limit"
        if flows.queues <= _MAX_TRUNCATED_QUEUES:
            ending.status = RegionSearch(flows, budget, best.value, offer).run()
    return replace(best, status=ending.status)
