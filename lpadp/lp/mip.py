"""A mixed-integer program in HiGHS, to be solved many times with other objectives and bounds."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import highspy
import numpy as np

from lpadp.lp.description import Description
from lpadp.lp.highs import _STATUSES, LinearProgram, Outcome, Status, _check
from lpadp.mdp.arrays import BoolArray, FloatArray
from lpadp.mdp.errors import SolveError

_TOLERANCE = 1e-9
"""For an objective whose largest coefficient is 1."""
_INTEGER_TOLERANCE = 1e-7
_RESIDUAL_TOLERANCE = 1e-5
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
class Found:
    """The best point found, if any, and a proved limit on the objective of every point."""

    status: Status
    values: FloatArray | None
    bound: float


class _Branching(LinearProgram):
    """Minimises by branch and bound."""

    def set_integer(self, integer: BoolArray) -> None:
        kinds = integer.astype(np.uint8) * int(highspy.HighsVarType.kInteger)
        _check(self._highs.changeColsIntegrality(len(kinds), self._columns, kinds), "integrality")

    def search(self, seconds: float) -> Found:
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

    def _attempt(self, deadline: float) -> Found | None:
        highs = self._highs
        for run, longest in ((highs.run, _DEAF_SECONDS), (self._run_interruptibly, math.inf)):
            left = max(deadline - time.perf_counter(), 0.0)
            _check(highs.clearSolver(), "to start cold")
            self._set(time_limit=min(left, longest))  # Unlike an LP's, its clock starts at 0.
            run()
            status = _STATUSES.get(highs.getModelStatus())
            if status != "time_limit" or left <= longest:
                break
        if status is None:
            return None
        info, values = highs.getInfo(), None
        if info.primal_solution_status == highspy.SolutionStatus.kSolutionStatusFeasible:
            values = np.array(highs.getSolution().col_value)
            activities, sizes = self.matrix @ values, 1 + abs(self.matrix) @ np.abs(values)
            excess = np.maximum(activities - self.row_upper, self.row_lower - activities)
            if not (excess <= _RESIDUAL_TOLERANCE * sizes).all():
                return None
        return Found(status, values, float(info.mip_dual_bound) if info.valid else -math.inf)


class MixedProgram:
    """The relaxation is solved first, from its last basis. Branching follows only if needed.

    `complete` may repair a rounded point, by setting the columns that the others determine.
    """

    def __init__(
        self, description: Description, complete: Callable[[FloatArray], FloatArray] | None = None
    ) -> None:
        self.description, self._complete = description, complete
        none = np.zeros(len(description.objective), np.bool_)
        self._integer = none if description.integer is None else description.integer
        self._bounds = description.lower, description.upper
        self._relaxation = replace(description, maximise=False).relaxation(**_RELAXATION_OPTIONS)
        self._branching: _Branching | None = None

    def set_bounds(self, lower: FloatArray, upper: FloatArray) -> None:
        self._bounds = lower, upper
        self._relaxation.set_bounds(lower, upper)

    def solve(self, objective: FloatArray | None = None, seconds: float = math.inf) -> Found:
        """With the description's sense and offset. With no time, the relaxation gives the bound."""
        own = self.description
        objective = own.objective if objective is None else objective
        scale = (float(np.abs(objective).max(initial=0)) or 1.0) * (-1 if own.maximise else 1)
        found = self._minimise(objective / scale, seconds)
        values = found.values
        if values is not None:
            values = np.where(self._integer, np.rint(values), values)
        return Found(found.status, values, scale * (found.bound - _TOLERANCE) + own.offset)

    def _mended(self, relaxed: Outcome, costs: FloatArray) -> FloatArray | None:
        """An integer point that is as good as the relaxation's, if one is at hand."""
        own, values = self.description, relaxed.values
        if np.abs(values - np.rint(values))[self._integer].max(initial=0) <= _TOLERANCE:
            return values
        if self._complete is None:
            return None
        values = self._complete(np.where(self._integer, np.rint(values), values))
        sums, (lower, upper) = own.matrix @ values, self._bounds
        excesses = sums - own.row_upper, own.row_lower - sums, values - upper, lower - values
        fits = np.concatenate(excesses).max() <= _INTEGER_TOLERANCE
        return values if fits and costs @ values <= relaxed.objective + _TOLERANCE else None

    def _minimise(self, costs: FloatArray, seconds: float) -> Found:
        began = time.perf_counter()
        self._relaxation.set_objective(costs)
        relaxed = self._relaxation.solve(max(seconds, _LEAST_RELAXATION_SECONDS))
        if relaxed.status != "optimal":
            bound = math.inf if relaxed.status == "infeasible" else -math.inf
            return Found(relaxed.status, None, bound)
        if (values := self._mended(relaxed, costs)) is not None:
            return Found("optimal", values, relaxed.objective)
        seconds -= time.perf_counter() - began
        if seconds <= 0:
            return Found("time_limit", None, relaxed.objective)
        if self._branching is None:
            own = self.description
            self._branching = _Branching(costs, maximise=False, **_BRANCHING_OPTIONS)
            self._branching.add_rows(own.matrix, own.row_lower, own.row_upper)
            self._branching.set_integer(self._integer)
        self._branching.set_objective(costs)
        self._branching.set_bounds(*self._bounds)
        found = self._branching.search(seconds)
        bound = math.inf if found.status == "infeasible" else max(found.bound, relaxed.objective)
        return Found(found.status, found.values, bound)
