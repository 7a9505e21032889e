"""The separable piecewise-linear approximate LP, as a search for the best split of the fares.

Split each fare among its legs, differently in each period, and let every leg sell on its own.
The sum of the legs' value functions satisfies every Bellman inequality, whatever the split
(Topaloglu 2009), and the best split gives the LP's optimum (Kunnumkal and Talluri 2014).
"""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse

from lpadp.mdp import Solution
from lpadp.models.revenue.prices import BidPricePolicy, tabled_value
from lpadp.models.revenue.recursion import Subnetwork, cells_by_leg
from lpadp.runtime import (
    Budget,
    FloatArray,
    ProgressCallback,
    Status,
    TooLargeError,
    in_parallel,
    positive_number,
    serial_blas,
    until_stopped,
)

if TYPE_CHECKING:
    from lpadp.models.revenue.network import NetworkRevenue

MAX_ENTRIES = 50_000_000
"""The limit on periods × seats, over all legs."""
MAX_SHARES = 5_000_000
"""The limit on periods × the legs of all itineraries. L-BFGS holds about 35 numbers for each."""
_FIRST_SMOOTHING = 0.2
"""As a share of the typical fare."""
_SHARPENING = 3.0
_USUAL_STAGES, _MOST_STAGES = 5, 30
_STEPS_PER_STAGE = 15, 150
"""The fewest, when work is short, and the most."""
_SOLVES_PER_STEP, _UPDATES_PER_SHARE = 6, 500
"""What a step costs, in the cell updates of a plain solve: smoothing and slopes, then L-BFGS."""
_WORK_PER_CORE = 2_000_000


def fits(model: "NetworkRevenue") -> bool:
    entries, shares = cells_by_leg(model).sum(), len(model.uses[0])
    return bool(model.periods * entries <= MAX_ENTRIES and model.periods * shares <= MAX_SHARES)


class FareSplit:
    """The best split so far, with the legs' value functions as `terms`, and their `bound`."""

    def __init__(self, model: "NetworkRevenue") -> None:
        if not fits(model):
            raise TooLargeError(
                f"tables by leg are limited to {MAX_ENTRIES:,} periods × seats and "
                f"{MAX_SHARES:,} periods × legs of itineraries; use the method 'affine'"
            )
        self.model = model
        self.steps = 0
        self.bound = math.inf
        self._legs = [Subnetwork(model, [leg]) for leg in range(model.dimension)]
        lengths = model.incidence.sum(axis=0)
        self._latest: FloatArray = (model.present_fares / lengths)[:, model.uses[0]]
        self._keep_if_better()

    def _keep_if_better(self) -> float:
        terms = [leg.values(self._latest) for leg in self._legs]
        bound = sum(term.at_start for term in terms)
        if bound < self.bound:
            self.shares, self.terms, self.bound = self._latest, terms, bound
        return bound

    def improve(self, tol: float, budget: Budget, most_work: float = math.inf) -> Status:
        """Minimise an ever less smoothed bound, until neither step nor smoothing matters."""
        if len(self.model.uses[0]) == self.model.parts:
            return "solved"
        smoothing = _FIRST_SMOOTHING * self.model.typical_fare
        step_work = _SOLVES_PER_STEP * sum(leg.work for leg in self._legs)
        steps_allowed = most_work / (step_work + _UPDATES_PER_SHARE * self.shares.size)
        stage_steps = int(np.clip(steps_allowed / _USUAL_STAGES, *_STEPS_PER_STAGE))
        with until_stopped() as ending:
            for _ in range(_MOST_STAGES):
                if self.steps > steps_allowed:
                    break
                before = self.bound
                smoothed = self._descend(smoothing, stage_steps, budget)
                excess = smoothed - self._keep_if_better()
                budget.note("bound from single legs", self.bound)
                budget.report("Splitting the fares", f"bound {self.bound:.7g}")
                allowance = tol * max(self.bound, 1e-9 * self.model.typical_fare)
                if excess > allowance:
                    smoothing /= _SHARPENING
                elif before - self.bound <= allowance:
                    return "solved"
            return "iteration_limit"
        self._keep_if_better()
        return ending.status

    def _smoothed(
        self, shares: FloatArray, smoothing: float, budget: Budget
    ) -> tuple[float, FloatArray]:
        revenues, sales = np.empty(len(self._legs)), np.empty_like(shares)

        def work(legs: slice) -> None:
            for number, leg in enumerate(self._legs[legs], legs.start):
                revenues[number], sales[:, leg.uses] = leg.smoothed(shares, smoothing, budget)

        in_parallel(work, len(self._legs), 1 + _WORK_PER_CORE // self._legs[0].work)
        return float(revenues.sum()), sales

    def _descend(self, smoothing: float, steps: int, budget: Budget) -> float:
        """Take L-BFGS steps from the latest split, and return the least smoothed bound."""
        from scipy.optimize import minimize

        start, unit = self._latest, self.model.typical_fare
        least = math.inf
        transfers, scales = _transfers(self.model)

        def bound_and_slope(point: FloatArray) -> tuple[float, FloatArray]:
            nonlocal least
            shares = start + (point.reshape(scales.shape) * scales * unit) @ transfers
            bound, sales = self._smoothed(shares, smoothing, budget)
            self.steps += 1
            if bound < least:
                least, self._latest = bound, shares
            return bound / unit, ((sales @ transfers.T) * scales).ravel()

        options: Any = {"maxiter": steps, "ftol": 1e-11, "gtol": 1e-11}
        origin = np.zeros(scales.size)
        with serial_blas():
            minimize(bound_and_slope, origin, jac=True, method="L-BFGS-B", options=options)
        return least


def _transfers(model: "NetworkRevenue") -> tuple[Any, FloatArray]:
    """Orthonormal ways to move money among the legs of one itinerary, and a scale for each period.

    The bound's curvature grows with the chance of a request, which the scales even out.
    """
    from scipy.linalg import helmert

    lengths = model.incidence.sum(axis=0)
    contrasts = {length: helmert(length) for length in np.unique(lengths)}
    transfers: Any = scipy.sparse.block_diag([contrasts[length] for length in lengths], "csr")
    chances = np.repeat(model.probabilities, lengths - 1, axis=1)
    return transfers, (chances + 1e-3 * chances.mean() + 1e-12) ** -0.5


def solve_piecewise_linear(
    model: "NetworkRevenue",
    *,
    tol: float = 1e-5,
    time_limit: float | None = None,
    seed: int = 0,
    progress: ProgressCallback | None = None,
) -> Solution:
    """The approximate LP with V_t(x) = Σ_i v_ti(x_i) for any functions v, over all states.

    It stops when a stage of the search lowers the bound by less than the share `tol`.
    """
    budget, tol = Budget(time_limit, progress), positive_number("tol", tol, below=1)
    split = FareSplit(model)
    status = split.improve(tol, budget)
    value = tabled_value(model, split.terms)
    return Solution(
        model=model,
        method="piecewise-linear",
        status=status,
        value=value,
        policy=BidPricePolicy(value),
        iterations=split.steps,
        objective=split.bound,
        bound=split.bound,
        history=budget.trace("bound from single legs"),
        seconds=budget.elapsed,
    )
