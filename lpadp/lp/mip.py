"""A mixed-integer program in HiGHS, to be solved many times with other objectives and bounds.

Its bounds hold however inexact the duals are. With any duals, costs · x is a constant plus one term
for each column and each row. A term is a rate times the distance from a bound of that column or
row, and is never negative at a feasible point. So the constant is a lower bound (Neumaier and
Shcherbina 2004), and making the rates smaller cannot raise the objective anywhere.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import highspy
import numpy as np
from scipy.sparse import csr_array

from lpadp.lp.description import ROUNDING, Description
from lpadp.lp.highs import STATUSES, LinearProgram, LpStatus, check_call
from lpadp.runtime.arrays import BoolArray, FloatArray
from lpadp.runtime.errors import SolveError

_SLACK, _RELATIVE_SLACK = 1e-6, 1e-12
_LARGEST_COST = 1e4
"""HiGHS sees each objective scaled to this, and its tolerances are in those units."""
_TOLERANCE = 1e-9
_INTEGER_TOLERANCE = 1e-7
"""HiGHS also prunes a branch that could gain no more than this."""
_RESIDUAL_TOLERANCE = 1e-5
_PRECISION = 1e-10
_NOISE = 1e-12
_WIDEST_SPREAD, _CAP = 1e4, 1e2
"""Costs over `_WIDEST_SPREAD` times the best point's gap are cut to `_CAP` times that gap."""
_MOST_PASSES = 6
_DEAF_SECONDS = 0.5
"""A search that takes longer starts again in a thread that Ctrl-C can stop."""
_LEAST_RELAXATION_SECONDS = 1.0
_RELAXATION_OPTIONS: dict[str, str | float] = {
    "solver": "simplex",
    "presolve": "off",
    "dual_feasibility_tolerance": _TOLERANCE,
}
_BRANCHING_OPTIONS: dict[str, str | float] = {
    "mip_rel_gap": 0.0,
    "mip_abs_gap": _TOLERANCE,
    "mip_feasibility_tolerance": _INTEGER_TOLERANCE,
    "dual_feasibility_tolerance": _TOLERANCE,
    # These cost more than the whole search of a small program.
    "mip_heuristic_run_feasibility_jump": False,
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_rens": False,
    "mip_heuristic_run_root_reduced_cost": False,
    "mip_allow_restart": False,
}


@dataclass(frozen=True)
class Region:
    """lower ≤ x ≤ upper, and row_lower ≤ matrix @ x ≤ row_upper."""

    rows: Description
    lower: FloatArray
    upper: FloatArray
    transposed: csr_array
    sizes: csr_array
    """The absolute values of the transposed matrix."""

    def holds(self, point: FloatArray) -> bool:
        rows = self.rows
        sums = rows.matrix @ point
        excess = np.maximum(sums - rows.row_upper, rows.row_lower - sums)
        strays = np.maximum(point - self.upper, self.lower - point)
        fits = excess <= _SLACK + _RELATIVE_SLACK * np.abs(sums)
        return bool(fits.all() and strays.max(initial=0) <= _SLACK)

    def widths(self, point: FloatArray) -> FloatArray:
        """Each column's range. Where it has no end, the point's own size stands in for it."""
        widths = self.upper - self.lower
        return np.where(widths < np.inf, widths, 1 + np.abs(point))

    def terms(self, costs: FloatArray, duals: FloatArray, point: FloatArray) -> "DualTerms":
        rows = self.rows
        duals = duals * np.isfinite(np.where(duals > 0, rows.row_lower, rows.row_upper))
        rates = np.concatenate([costs - self.transposed @ duals, duals])
        levels = np.concatenate([point, rows.matrix @ point])
        lower = np.concatenate([self.lower, rows.row_lower])
        upper = np.concatenate([self.upper, rows.row_upper])
        ends = np.where(rates > 0, lower, upper)
        has_end = np.isfinite(ends)
        distances = np.where(has_end, levels - ends, np.sign(rates) * (1 + np.abs(levels)))
        return DualTerms(self, costs, point, rates, distances, has_end, lower < upper)


@dataclass(frozen=True)
class DualTerms:
    """An objective's terms at one point: the columns', and then the rows'."""

    region: Region
    costs: FloatArray
    point: FloatArray
    rates: FloatArray
    distances: FloatArray
    has_end: BoolArray
    can_move: BoolArray

    @property
    def gap(self) -> float:
        """The most by which any point can be better than this one."""
        return float(self.rates @ self.distances)

    @property
    def floor(self) -> float:
        return float(self.costs @ self.point) - self.gap - self.rounding(0.0)

    def rounding(self, cap: float) -> float:
        """How far the objective may be misstated, if no rate is taken to be over `cap`."""
        region, point = self.region, self.point
        own, duals = np.split(np.abs(self.rates), [len(point)])
        errors = ROUNDING * (np.abs(self.costs) + region.sizes @ duals)
        return float(errors @ (np.abs(point) + region.widths(point) * (own <= cap + errors)))

    def capped(self, cap: float) -> tuple[FloatArray, float]:
        """Costs and a constant that are nowhere above the objective, with no rate over `cap`."""
        region, count = self.region, len(self.point)
        heights = abs(region.rows.matrix).max(axis=1).toarray().ravel()
        caps = self.can_move * cap / np.concatenate([np.ones(count), np.maximum(heights, 1.0)])
        rates = np.where(self.has_end, np.clip(self.rates, -caps, caps), self.rates)
        costs = rates[:count] + region.transposed @ rates[count:]
        here = self.costs @ self.point - (self.rates - rates) @ self.distances
        return costs, float(here - costs @ self.point) - self.rounding(cap)


@dataclass(frozen=True)
class MipOutcome:
    """The best point found, if any, and a proved limit on the objective of every point."""

    status: LpStatus
    values: FloatArray | None
    bound: float


class _Branching(LinearProgram):
    """Minimises by branch and bound."""

    def __init__(self, own: Description) -> None:
        super().__init__(own.objective, maximise=False, **_BRANCHING_OPTIONS)
        self.add_rows(own.matrix, own.row_lower, own.row_upper)
        kinds = own.is_integer.astype(np.uint8) * int(highspy.HighsVarType.kInteger)
        check_call(
            self._highs.changeColsIntegrality(len(kinds), self._columns, kinds), "integrality"
        )

    def search(self, seconds: float) -> MipOutcome:
        """Presolve can call a feasible program infeasible, so that verdict is checked."""
        deadline = time.perf_counter() + seconds
        for presolve in ("on", "off"):
            self._set(presolve=presolve)
            found = self._attempt(deadline)
            if found is not None and (found.status != "infeasible" or presolve == "off"):
                return found
        status = self._highs.modelStatusToString(self._highs.getModelStatus())
        raise SolveError(
            f"HiGHS found no accurate solution of a MIP (its last status: {status}). Likely "
            "causes are very wide bounds, and coefficients of very different sizes"
        )

    def _attempt(self, deadline: float) -> MipOutcome | None:
        highs = self._highs
        for run, longest in ((highs.run, _DEAF_SECONDS), (self._run_interruptibly, math.inf)):
            left = max(deadline - time.perf_counter(), 0.0)
            check_call(highs.clearSolver(), "to start cold")
            self._set(time_limit=min(left, longest))  # Unlike an LP's, its clock starts at 0.
            run()
            status = STATUSES.get(highs.getModelStatus())
            if status != "time_limit" or left <= longest:
                break
        if status is None:
            return None
        info, values = highs.getInfo(), None
        if info.primal_solution_status == highspy.SolutionStatus.kSolutionStatusFeasible:
            values = np.array(highs.getSolution().col_value)
            if not self._meets_rows(values, self.matrix @ values, _RESIDUAL_TOLERANCE):
                return None
        return MipOutcome(status, values, float(info.mip_dual_bound) if info.valid else -math.inf)


class MixedProgram:
    """The relaxation is solved first, from its last basis. Branching follows only if needed.

    `complete` may repair a rounded point, by setting the columns that the others determine.
    """

    def __init__(
        self, description: Description, complete: Callable[[FloatArray], FloatArray] | None = None
    ) -> None:
        self.description, self._complete = description, complete
        own, transposed = description, csr_array(description.matrix.T)
        self._integer = own.is_integer
        self._region = Region(own, own.lower, own.upper, transposed, abs(transposed))
        self._relaxation = replace(own, maximise=False).relaxation(**_RELAXATION_OPTIONS)
        self._branching: _Branching | None = None

    def set_bounds(self, lower: FloatArray, upper: FloatArray) -> None:
        self._region = replace(self._region, lower=lower, upper=upper)
        self._relaxation.set_bounds(lower, upper)

    def solve(
        self, objective: FloatArray | None = None, seconds: float = math.inf, constant: float = 0.0
    ) -> MipOutcome:
        """With the description's sense and offset. With no time, the relaxation gives the bound."""
        own = self.description
        sign = -1.0 if own.maximise else 1.0
        costs = sign * (own.objective if objective is None else objective)
        found = self._minimise(costs, sign * (own.offset + constant), time.perf_counter() + seconds)
        return replace(found, bound=sign * found.bound)

    def _minimise(self, costs: FloatArray, constant: float, deadline: float) -> MipOutcome:
        """HiGHS cannot see small costs beside a large one, such as a penalty that is not paid.

        The best point so far shows how much is left to gain. Costs far above that are cut, which
        can only lower the objective, and the search is repeated on what is left.
        """
        region, best, bound = self._region, None, -math.inf
        capped, shift = costs, constant
        for _ in range(_MOST_PASSES):
            found, duals = self._search(capped, deadline)
            bound = max(bound, found.bound + shift - ROUNDING * abs(shift))
            if found.values is not None and (best is None or costs @ (found.values - best) < 0):
                best = found.values
            if best is None or found.status != "optimal":
                break
            value = float(costs @ best) + constant
            if value - bound <= _PRECISION * abs(value):
                break
            # Duals of 0 come first, since they add no rounding.
            for terms in (region.terms(capped, each, best) for each in (0 * duals, duals)):
                if np.abs(capped).max() > _WIDEST_SPREAD * terms.gap:
                    break
            else:
                break
            if terms.gap <= terms.rounding(0.0):
                bound = max(bound, terms.floor + shift - ROUNDING * abs(shift))
                break
            capped, lowered = terms.capped(_CAP * terms.gap)
            shift += lowered - ROUNDING * abs(shift)
        return MipOutcome(found.status, best, bound)

    def _search(self, costs: FloatArray, deadline: float) -> tuple[MipOutcome, FloatArray]:
        """One pass, and the duals of its relaxation."""
        scale = (float(np.abs(costs).max(initial=0)) or 1.0) / _LARGEST_COST
        costs, seconds = costs / scale, deadline - time.perf_counter()
        self._relaxation.set_objective(costs)
        relaxed = self._relaxation.solve(max(seconds, _LEAST_RELAXATION_SECONDS))
        duals = scale * relaxed.row_duals
        if relaxed.status != "optimal":
            bound = math.inf if relaxed.status == "infeasible" else -math.inf
            return MipOutcome(relaxed.status, None, bound), duals
        floor = self._region.terms(costs, relaxed.row_duals, relaxed.values).floor
        point = self._rounded(relaxed.values)
        if costs @ point <= relaxed.objective + _INTEGER_TOLERANCE and self._region.holds(point):
            return MipOutcome("optimal", point, scale * floor), duals
        if not self._integer.any():
            return MipOutcome("optimal", relaxed.values, scale * floor), duals
        if time.perf_counter() >= deadline:
            return MipOutcome("time_limit", None, scale * floor), duals
        found = self._branch(costs, self._region, deadline)
        # HiGHS may overlook a cost as small as its tolerance, over each column's whole range.
        unseen = _INTEGER_TOLERANCE + _TOLERANCE * self._region.widths(point).sum()
        return replace(found, bound=scale * max(found.bound - unseen, floor)), duals

    def _rounded(self, values: FloatArray) -> FloatArray:
        values = np.clip(values, self._region.lower, self._region.upper)
        whole = np.rint(values)
        if np.abs(values - whole).max() <= _NOISE:
            return whole
        values = np.where(self._integer, whole, values)
        return values if self._complete is None else self._complete(values)

    def _branch(self, costs: FloatArray, region: Region, deadline: float) -> MipOutcome:
        """Branch and bound in HiGHS, which accepts values that are only near integers.

        Where such a value has a large coefficient, rounding it may break a row. The search is then
        repeated below that integer, at it, and above it.
        """
        self._branching = self._branching or _Branching(self.description)
        self._branching.set_objective(costs)
        self._branching.set_bounds(region.lower, region.upper)
        found = self._branching.search(deadline - time.perf_counter())
        if found.values is None:
            return replace(found, bound=math.inf) if found.status == "infeasible" else found
        point, is_free = self._rounded(found.values), self._integer & (region.lower < region.upper)
        errors = is_free * np.abs(found.values - np.rint(found.values))
        if region.holds(point) or not errors.any():
            return replace(found, values=point)
        column = np.argmax(errors * region.sizes.sum(axis=1))
        level, parts = np.rint(found.values[column]), []
        for low, high in (-math.inf, level - 1), (level, level), (level + 1, math.inf):
            lower, upper = region.lower.copy(), region.upper.copy()
            lower[column], upper[column] = max(low, lower[column]), min(high, upper[column])
            if lower[column] <= upper[column]:
                part = replace(region, lower=lower, upper=upper)
                parts.append(self._branch(costs, part, deadline))
        points = [each.values for each in parts if each.values is not None]
        open_ended = (each.status for each in parts if each.status not in ("optimal", "infeasible"))
        status: LpStatus = next(open_ended, "optimal" if points else "infeasible")
        best = min(points, key=costs.__matmul__, default=None)
        return MipOutcome(status, best, min(each.bound for each in parts))
