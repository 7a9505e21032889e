"""The deterministic LP, and the affine approximate LP in its compact form.

Both choose the chance q[t, j] of accepting each request, so that the expected seats r[t, i] never
fall below 0. The affine one adds q[t, j] ≤ r[t, i] on each leg i of j (Vossen and Zhang 2015).
Those rows are slack while every leg expects a whole seat, so only a last stretch of periods, the
*tail*, needs them. With an empty tail this is the deterministic LP.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse

from lpadp.lp import LinearProgram
from lpadp.mdp.arrays import FloatArray
from lpadp.mdp.budget import Budget, ProgressCallback
from lpadp.mdp.solution import Status
from lpadp.models.revenue.prices import BidPricePolicy, affine_value, reserves_for
from lpadp.models.revenue.solution import RevenueSolution

if TYPE_CHECKING:
    from lpadp.models.revenue.network import NetworkRevenue

_FIRST_TAIL = 16


def _feasible_weights(model: "NetworkRevenue", final: FloatArray, rents: FloatArray) -> FloatArray:
    """(periods, 1 + legs): an affine function that satisfies every Bellman inequality.

    A seat's price is `final` plus the `rents` (tail, uses) still to come, and the constant
    collects what the fares earn beyond both. This holds for any figures that are at least 0, so
    the bound does not rest on the LP's accuracy.
    """
    itineraries, legs = model.uses
    tail = slice(model.periods - len(rents), None)
    by_leg = np.zeros((model.periods + 1, model.dimension))
    by_leg[-1] = final
    np.add.at(by_leg[:-1][tail].T, legs, rents.T)
    prices = by_leg[::-1].cumsum(axis=0)[::-1]
    surplus = model.probabilities * (model.present_fares - prices[1:] @ model.incidence)
    np.subtract.at(surplus[tail].T, itineraries, rents.T)
    constants = np.maximum(surplus, 0).sum(axis=1)[::-1].cumsum()[::-1]
    return np.column_stack([constants, prices[:-1]])


def _program(model: "NetworkRevenue", tail: int) -> LinearProgram:
    """The columns are q, then r from the tail's start on. The rows are balances, then q ≤ r."""
    sparse: Any = scipy.sparse
    head = model.periods - tail
    demand, revenue = model.probabilities, model.probabilities * model.present_fares
    if model.discount == 1:  # The head's periods then differ in nothing that matters.
        demand, revenue = (np.vstack([a[:head].sum(axis=0), a[head:]]) for a in (demand, revenue))
        head = 1
    stretch_of = np.maximum(np.arange(len(demand)) - head + 1, 0)
    stretches = sparse.eye_array(tail + 1, format="csr")
    sold = sparse.kron(stretches[stretch_of].T, model.incidence * 1.0, "csr") * demand.ravel()
    left = sparse.kron(
        stretches - sparse.eye_array(tail + 1, k=-1), sparse.eye_array(model.dimension)
    )
    itineraries, legs = model.uses
    accepted = sparse.kron(
        sparse.eye_array(tail, len(demand), k=head),
        sparse.eye_array(model.parts, format="csr")[itineraries],
    )
    held = sparse.kron(stretches[:-1], sparse.eye_array(model.dimension, format="csr")[legs])

    seats = np.zeros(left.shape[0])
    upper = np.append(np.ones(demand.size), seats + np.inf)
    objective = np.append(revenue / model.typical_fare, seats)
    # Seats only fall, so bounds on the last suffice. Others would take part of the prices.
    lower = np.zeros(len(objective))
    lower[demand.size : -model.dimension] = -np.inf
    program = LinearProgram(objective, lower, upper, maximise=True)
    seats[: model.dimension] = model.capacities
    program.add_rows(sparse.hstack([sold, left], "csr"), seats, seats)
    if tail:
        program.add_rows(sparse.hstack([accepted, -held], "csr"), upper=0.0)
    return program


def _solve(model: "NetworkRevenue", method: str, longest: int, budget: Budget) -> RevenueSolution:
    """Lengthen the tail until the rows before it are slack, or it is `longest`."""
    legs, uses = model.dimension, len(model.uses[0])
    weights = _feasible_weights(model, np.zeros(legs), np.zeros((0, uses)))
    status: Status = "time_limit"
    tail = rounds = 0
    try:
        while not budget.spent:
            outcome = _program(model, tail).solve(budget.remaining)
            if outcome.status != "optimal":
                break
            final = np.maximum(-outcome.column_duals[-legs:], 0) * model.typical_fare
            rents = np.maximum(outcome.row_duals[(tail + 1) * legs :], 0) * model.typical_fare
            weights, rounds = _feasible_weights(model, final, rents.reshape(tail, uses)), rounds + 1
            seats_before_tail = outcome.values[-(tail + 1) * legs :][:legs]
            if tail == longest or seats_before_tail.min() >= 1:
                status = "solved"
                break
            tail = min(max(2 * tail, _FIRST_TAIL), longest)
            budget.report("Solving the affine LP", f"with the last {tail} periods in full")
    except KeyboardInterrupt:
        status = "interrupted"
    value, weights = affine_value(model, weights)
    bound = float(weights[0, 0] + weights[0, 1:] @ model.capacities)
    return RevenueSolution(
        model=model,
        method=method,
        status=status,
        value=value,
        policy=BidPricePolicy(value, reserves_for(model, weights[:, 1:])),
        iterations=rounds,
        objective=bound,
        weights=weights,
        bound=bound,
        seconds=budget.elapsed,
    )


def solve_deterministic(
    model: "NetworkRevenue",
    *,
    time_limit: float | None = None,
    seed: int = 0,
    progress: ProgressCallback | None = None,
) -> RevenueSolution:
    """The LP in which demand equals its mean, and the policy that charges its duals throughout."""
    return _solve(model, "deterministic", 0, Budget(time_limit, progress))


def solve_affine(
    model: "NetworkRevenue",
    *,
    time_limit: float | None = None,
    seed: int = 0,
    progress: ProgressCallback | None = None,
) -> RevenueSolution:
    """The approximate LP with V_t(x) = weights[t, 0] + weights[t, 1:] · x, over all states."""
    return _solve(model, "affine", model.periods, Budget(time_limit, progress))
