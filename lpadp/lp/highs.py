"""A linear program in HiGHS that can change and be solved again from its last basis.

HiGHS reports trouble by status codes, drops tiny entries, accepts NaN, and can call a solution
optimal when it is not. So every input and call is checked, and so is every answer.
"""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import highspy
import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from lpadp.runtime.arrays import BoolArray, FloatArray
from lpadp.runtime.errors import SolveError, TooLargeError
from lpadp.runtime.interrupts import aside
from lpadp.runtime.memory import require_memory

SMALLEST_ENTRY = 1e-12
"""HiGHS treats matrix entries up to this size as zero. Callers scale so that they may be."""
LARGEST_ENTRY = 1e15
LARGEST_BOUND = 1e20
MAX_NONZEROS = 2**31 - 1
_LINE_BYTES, _NONZERO_BYTES = 900, 100
"""About what HiGHS and our own copies take during a solve."""
_RESIDUAL_TOLERANCE = 1e-6
_INTERRUPTIBLE_NONZEROS, _INTERRUPTIBLE_LINES = 200_000, 1_000
"""Larger LPs run in a thread that Ctrl-C can stop. For smaller ones that would cost too much."""

Matrix = FloatArray | scipy.sparse.csr_array
LpStatus = Literal["optimal", "infeasible", "unbounded", "time_limit"]
STATUSES: dict[Any, LpStatus] = {
    highspy.HighsModelStatus.kOptimal: "optimal",
    highspy.HighsModelStatus.kInfeasible: "infeasible",
    highspy.HighsModelStatus.kUnbounded: "unbounded",
    highspy.HighsModelStatus.kTimeLimit: "time_limit",
}


def stacked(blocks: Sequence[Matrix]) -> Matrix:
    """The blocks one above the other, dense if they all are."""
    dense = [block for block in blocks if isinstance(block, np.ndarray)]
    if len(dense) == len(blocks):
        return np.concatenate(dense)
    return scipy.sparse.vstack([scipy.sparse.csr_array(block) for block in blocks], format="csr")


def dense(matrix: Any) -> FloatArray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def divided(matrix: Matrix, divisors: FloatArray) -> Matrix:
    """Each row over its divisor."""
    if isinstance(matrix, np.ndarray):
        return matrix / divisors[:, None]
    return scipy.sparse.csr_array(scipy.sparse.diags_array(1 / divisors) @ matrix)


def _nothing() -> FloatArray:
    return np.zeros(0)


@dataclass(frozen=True)
class Outcome:
    """How an LP's solve ended: "optimal", "infeasible", "unbounded" or "time_limit".

    The rest is filled only for an optimal LP. `values` holds x, and `activities` holds rows @ x.
    A dual is the derivative of the objective by the active bound of its row or column.
    """

    status: LpStatus
    objective: float = math.nan
    values: FloatArray = field(default_factory=_nothing)
    activities: FloatArray = field(default_factory=_nothing)
    row_duals: FloatArray = field(default_factory=_nothing)
    column_duals: FloatArray = field(default_factory=_nothing)


def check_call(status: Any, call: str) -> None:
    if status == highspy.HighsStatus.kError:
        raise SolveError(f"HiGHS refused {call}")


def _finite(values: FloatArray, limit: float, what: str) -> FloatArray:
    if not np.abs(values).max(initial=0) < limit:
        worst = values[~(np.abs(values) < limit)][0]
        raise SolveError(
            f"an LP's {what} is {worst:g}, but must be below {limit:g}; change the units"
        )
    return values


def _bounds(values: ArrayLike, count: int) -> FloatArray:
    bounds = np.empty(count)
    bounds[:] = values
    _finite(bounds[~np.isinf(bounds)], LARGEST_BOUND, "bound")
    return bounds


def require_room(lines: int, nonzeros: int) -> None:
    """Refuse an LP too large to solve. `lines` counts its rows and its columns."""
    what, instead = f"an LP with {nonzeros:,} nonzeros", "use fewer states, or a method with no LP"
    if nonzeros > MAX_NONZEROS:
        raise TooLargeError(f"{what} is over the limit of {MAX_NONZEROS:,}; {instead}")
    require_memory(_LINE_BYTES * lines + _NONZERO_BYTES * nonzeros, what, instead)


class LinearProgram:
    """Optimise objective · x, with lower ≤ x ≤ upper and the rows that are added.

    `options` are HiGHS's own. Its thread count is left alone, since the first run fixes it.
    """

    def __init__(
        self,
        objective: FloatArray,
        lower: ArrayLike = -math.inf,
        upper: ArrayLike = math.inf,
        *,
        maximise: bool = False,
        **options: str | float,
    ) -> None:
        self._solver, self._running, self._was_stopped = highspy.Highs(), threading.Lock(), False
        self._options = {"solver": "choose", "presolve": "choose", **options}
        self._set(output_flag=False, small_matrix_value=SMALLEST_ENTRY, **self._options)
        # HiGHS always minimises here: with some options, maximising crashes the process.
        self._sign = -1.0 if maximise else 1.0
        count = len(objective)
        self._columns = np.arange(count, dtype=np.int32)
        check_call(
            self._highs.addVars(count, _bounds(lower, count), _bounds(upper, count)), "columns"
        )
        self.set_objective(objective)
        self.matrix: Matrix = np.zeros((0, count))
        self.row_lower, self.row_upper = _nothing(), _nothing()

    @property
    def _highs(self) -> highspy.Highs:
        """After Ctrl-C, this waits for the run that was left to stop by itself."""
        if self._was_stopped:
            with self._running:
                self._solver.clearCallbacks()
                self._was_stopped = False
        return self._solver

    def _set(self, **options: str | float) -> None:
        for name, value in options.items():
            check_call(self._highs.setOptionValue(name, value), f"the option {name} = {value!r}")

    def set_objective(self, objective: FloatArray) -> None:
        """Replace the objective, which has an entry for each column."""
        self._objective = _finite(np.asarray(objective, np.float64), LARGEST_BOUND, "cost")
        costs = self._sign * self._objective
        check_call(self._highs.changeColsCost(len(self._columns), self._columns, costs), "costs")

    def set_bounds(self, lower: ArrayLike, upper: ArrayLike) -> None:
        """Replace the columns' bounds. Each is one number, or one for each column."""
        count = len(self._columns)
        bounds = _bounds(lower, count), _bounds(upper, count)
        check_call(self._highs.changeColsBounds(count, self._columns, *bounds), "bounds")

    def add_rows(
        self, rows: Matrix, lower: ArrayLike = -math.inf, upper: ArrayLike = math.inf
    ) -> None:
        """Add lower ≤ rows @ x ≤ upper. The rows are dense or CSR."""
        count, width = rows.shape
        if width != len(self._columns):
            raise SolveError(f"rows of {width} entries do not fit {len(self._columns)} columns")
        if isinstance(rows, np.ndarray):
            entries, starts = rows.ravel(), np.arange(count) * width
            columns = np.tile(self._columns, count)
        else:
            entries, starts, columns = rows.data, rows.indptr[:-1], rows.indices
        require_room(self.matrix.shape[0] + count + width, self._highs.getNumNz() + len(entries))
        _finite(entries, LARGEST_ENTRY, "coefficient")
        lowers, uppers = _bounds(lower, count), _bounds(upper, count)
        indices = starts.astype(np.int32), columns.astype(np.int32, copy=False)
        check_call(
            self._highs.addRows(count, lowers, uppers, len(entries), *indices, entries), "rows"
        )
        self.matrix = stacked([self.matrix, rows]) if self.matrix.shape[0] else rows
        self.row_lower = np.concatenate([self.row_lower, lowers])
        self.row_upper = np.concatenate([self.row_upper, uppers])

    def keep_rows(self, keep: BoolArray) -> None:
        """Delete the other rows. If they are slack, the next solve still starts hot."""
        gone = np.flatnonzero(~keep).astype(np.int32)
        check_call(self._highs.deleteRows(len(gone), gone), "to delete rows")
        self.matrix = self.matrix[keep]
        self.row_lower, self.row_upper = self.row_lower[keep], self.row_upper[keep]

    def solve(self, seconds: float = math.inf) -> Outcome:
        """Solve from the last basis. After a failure try cold, then by other means.

        Ctrl-C raises KeyboardInterrupt.
        """
        self._set(time_limit=self._highs.getRunTime() + seconds)  # Its clock runs across solves.
        last_resort = {"presolve": "off", "solver": "simplex", "simplex_scale_strategy": 2}
        attempts: list[dict[str, Any]] = [{}, {}, {"solver": "ipm", "presolve": "off"}, last_resort]
        for attempt in attempts:
            self._set(**attempt)
            outcome = self._run()
            if attempt:
                self._set(**self._options)
            # Presolve can report a feasible LP as infeasible.
            doubted = outcome and outcome.status == "infeasible" and attempt is not last_resort
            if outcome and not doubted:
                return outcome
            status = self._highs.modelStatusToString(self._highs.getModelStatus())
            check_call(self._highs.clearSolver(), "to start cold")
        raise SolveError(
            f"HiGHS found no accurate solution (its last status: {status}). Likely causes are "
            "nearly dependent columns, and coefficients of very different sizes"
        )

    def _run(self) -> Outcome | None:
        """One attempt, or None if its answer cannot be trusted."""
        highs = self._highs
        lines = min(highs.getNumRow(), highs.getNumCol())
        if highs.getNumNz() < _INTERRUPTIBLE_NONZEROS and lines < _INTERRUPTIBLE_LINES:
            highs.run()
        else:
            self._run_interruptibly()
        status = STATUSES.get(highs.getModelStatus())
        if status != "optimal":
            return None if status is None else Outcome(status)
        solution = highs.getSolution()
        values = np.array(solution.col_value)
        activities = self.matrix @ values
        if not self._meets_rows(values, activities, _RESIDUAL_TOLERANCE):
            return None
        duals = self._sign * np.array(solution.row_dual), self._sign * np.array(solution.col_dual)
        return Outcome("optimal", float(self._objective @ values), values, activities, *duals)

    def _meets_rows(self, values: FloatArray, activities: FloatArray, tolerance: float) -> bool:
        excess = np.maximum(activities - self.row_upper, self.row_lower - activities)
        if excess.max(initial=0) <= tolerance:
            return True
        return bool((excess <= tolerance * (1 + abs(self.matrix) @ np.abs(values))).all())

    def _run_interruptibly(self) -> None:
        """HiGHS is deaf in presolve, so Ctrl-C asks it to stop and does not wait until it has."""
        highs, stop = self._highs, threading.Event()

        def run() -> None:
            with self._running:
                if stop.is_set():
                    return
                for check in (highs.cbSimplexInterrupt, highs.cbIpmInterrupt, highs.cbMipInterrupt):
                    # HiGHS remembers an earlier interruption until a callback takes it back.
                    check.subscribe(lambda event: event.interrupt(stop.is_set()))
                highs.run()
                highs.resetThreadScheduler(False)  # Or the thread's end can hang on Windows.

        highs.clearCallbacks()
        try:
            aside(run)
        except KeyboardInterrupt:
            stop.set()
            self._was_stopped = True
            raise
