"""The deterministic LP, and the affine approximate LP in its compact form.

Both choose the chance q[t, j] of accepting each request, so that the expected seats r[t, i] never
fall below 0. The affine one adds q[t, j] ≤ r[t, i] on each leg i of j (Vossen and Zhang 2015).
Those rows are slack while every leg expects a whole seat, so only a last stretch of periods, the
*tail*, needs them. With an empty tail this is the deterministic LP.
"""

import itertools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import scipy.sparse

from lpadp.lp import ChangedSolution, Description, Export, check_size
from lpadp.mdp import Solution
from lpadp.models.revenue.prices import BidPricePolicy, affine_value, reserves_for
from lpadp.runtime import Budget, FloatArray, InputError, OutOfTime, ProgressCallback, until_stopped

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


def _program(model: "NetworkRevenue", tail: int) -> Description:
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
    seats[: model.dimension] = model.capacities
    matrix = sparse.block_array([[sold, left], [accepted, -held]], format="csr")
    return Description(
        objective=objective,
        matrix=matrix,
        row_lower=np.pad(seats, (0, held.shape[0]), constant_values=-np.inf),
        row_upper=np.pad(seats, (0, held.shape[0])),
        lower=lower,
        upper=upper,
        maximise=True,
    )


def _weights_from(
    model: "NetworkRevenue", tail: int, row_duals: FloatArray, column_duals: FloatArray
) -> FloatArray:
    legs = model.dimension
    rents = row_duals[(tail + 1) * legs :].reshape(tail, len(model.uses[0]))
    return _feasible_weights(model, np.maximum(-column_duals[-legs:], 0), np.maximum(rents, 0))


@dataclass(frozen=True)
class _AffineExport(Export):
    """The periods before the tail share one set of columns, "early", where they are alike."""

    model: "NetworkRevenue"
    tail: int

    def describe(self) -> Description:
        model, tail = self.model, self.tail
        check_size(3 * model.periods * len(model.uses[0]))
        plain, head = _program(model, tail), model.periods - tail
        periods = (
            ["early", *range(head, model.periods)] if model.discount == 1 else range(model.periods)
        )
        seats = list(itertools.product(range(head, model.periods + 1), range(model.dimension)))
        uses = np.transpose(model.uses).tolist()
        held = [(t, *use) for t in range(head, model.periods) for use in uses]
        return replace(
            plain,
            objective=plain.objective * model.typical_fare,
            columns={
                "accept": list(itertools.product(periods, range(model.parts))),
                "seats": seats,
            },
            rows={"balance": seats} | ({"has_seat": held} if tail else {}),
        )

    def solution(self, solved: ChangedSolution, budget: Budget) -> Solution:
        if solved.row_duals is None or solved.column_duals is None:
            raise InputError("bid prices are an LP's duals, so it can have no integer variables")
        weights = _weights_from(self.model, self.tail, solved.row_duals, solved.column_duals)
        return Solution(
            **_priced_by(self.model, weights),
            method="changed-lp",
            status=solved.status,
            iterations=1,
            objective=solved.objective,
            seconds=budget.elapsed,
        )


def _priced_by(model: "NetworkRevenue", weights: FloatArray) -> dict[str, Any]:
    value, weights = affine_value(model, weights)
    policy = BidPricePolicy(value, reserves_for(model, weights[:, 1:]))
    return {"model": model, "value": value, "weights": weights, "policy": policy}


def solve_compact(
    method: Literal["affine", "deterministic"],
    model: "NetworkRevenue",
    /,
    *,
    time_limit: float | None = None,
    seed: int = 0,
    progress: ProgressCallback | None = None,
) -> Solution:
    """The approximate LP with V_t(x) = weights[t, 0] + weights[t, 1:] · x, over all states.

    It lengthens the tail until the rows before it are slack. The deterministic LP has no tail.
    """
    budget, longest = Budget(time_limit, progress), model.periods if method == "affine" else 0
    legs, uses = model.dimension, len(model.uses[0])
    weights = _feasible_weights(model, np.zeros(legs), np.zeros((0, uses)))
    tail = rounds = 0
    with until_stopped() as ending:
        while True:
            budget.check()
            outcome = _program(model, tail).relaxation().solve(budget.remaining)
            if outcome.status != "optimal":
                raise OutOfTime
            duals = outcome.row_duals, outcome.column_duals
            weights = _weights_from(model, tail, *(model.typical_fare * each for each in duals))
            rounds += 1
            seats_before_tail = outcome.values[-(tail + 1) * legs :][:legs]
            if tail == longest or seats_before_tail.min() >= 1:
                break
            tail = min(max(2 * tail, _FIRST_TAIL), longest)
            budget.report("Solving the affine LP", f"with the last {tail} periods in full")
    bound = float(weights[0, 0] + weights[0, 1:] @ model.capacities)
    return Solution(
        **_priced_by(model, weights),
        method=method,
        status=ending.status,
        iterations=rounds,
        objective=bound,
        bound=bound,
        formulation=_AffineExport(model, longest),
        seconds=budget.elapsed,
    )
