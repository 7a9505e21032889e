"""Run the proofs from the cheapest to the dearest, and keep the best bound."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lpadp.mdp.box import UNBOUNDED
from lpadp.mdp.solution import Bound
from lpadp.models.queueing.bounds.flows import ROUNDING, Flows
from lpadp.models.queueing.bounds.quadratic import QuadraticExport, quadratic_bound
from lpadp.models.queueing.bounds.search import Search
from lpadp.runtime.errors import SolveError, TooLargeError
from lpadp.runtime.time_limits import Budget, Status


class _Reach(NamedTuple):
    """The most queues for each quadratic LP. Its time grows about as their fourth power."""

    full: int
    sparse: int


_QUICK, _PATIENT = _Reach(full=50, sparse=180), _Reach(full=200, sparse=500)
_MAX_TRUNCATED_QUEUES = 40
_GRACE = 0.1
"""Seconds for the LP after the time limit. A small network's takes far less."""


def _is_unbounded(flows: Flows) -> bool:
    return bool((flows.topology.capacities == UNBOUNDED).all())


def _quadratic(flows: Flows, seconds: float, is_sparse: bool) -> Bound | None:
    value = quadratic_bound(flows, seconds, is_sparse)
    proof, export = (
        "sparse quadratic" if is_sparse else "quadratic",
        QuadraticExport(flows, is_sparse),
    )
    return None if value is None else Bound(value, proof, formulation=export)


def quadratic_alone(flows: Flows, seconds: float) -> Bound | None:
    if not _is_unbounded(flows):
        return None
    if flows.queues > _PATIENT.sparse:
        raise TooLargeError(
            f"the quadratic bound takes at most {_PATIENT.sparse} queues, not {flows.queues:,}"
        )
    return _quadratic(flows, seconds, is_sparse=flows.queues > _PATIENT.full)


def _without_capacities(flows: Flows, budget: Budget) -> Iterator[Bound | None]:
    yield Bound(_service_bound(flows), "time in service")
    reach = _PATIENT if math.isfinite(budget.remaining) else _QUICK
    # The other proofs stand even if HiGHS fails on rates of very different sizes.
    with contextlib.suppress(SolveError):
        if _QUICK.full < flows.queues <= reach.sparse and not budget.spent:
            yield _quadratic(flows, budget.remaining, is_sparse=True)
        if flows.queues <= (_QUICK if budget.spent else reach).full:
            yield _quadratic(flows, max(budget.remaining, _GRACE), is_sparse=False)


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
            budget.report("Proving a bound", f"at least {bound.value:.6g}, by {bound.proof}")

    def offer_truncated(value: float, states: int) -> None:
        offer(Bound(value, f"truncation to {states:,} states"))

    try:
        if _is_unbounded(flows):
            for bound in _without_capacities(flows, budget):
                offer(bound)
        status: Status = "time_limit" if budget.spent else "iteration_limit"
        if flows.queues <= _MAX_TRUNCATED_QUEUES:
            status = Search(flows, budget, best.value, offer_truncated).run()
    except KeyboardInterrupt:
        status = "interrupted"
    return replace(best, status=status)
