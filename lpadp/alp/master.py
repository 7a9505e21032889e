"""The restricted master of row generation: the rows found so far, inside a temporary box.

Raw columns differ by many orders of magnitude, and are nearly or wholly dependent. So HiGHS is
given scaled variables, in which a few *pilot* rows have orthogonal columns. A column that depends
on others in the pilot becomes zero, but stays in the LP, in case a later row tells them apart.
"""

from dataclasses import replace

import numpy as np
import scipy.linalg
import scipy.sparse

from lpadp.alp.rows import BellmanRows, Rows
from lpadp.basis.least_squares import norms, orthonormaliser
from lpadp.lp.highs import SMALLEST_ENTRY, LinearProgram, Matrix, Outcome, dense, divided
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.compiled import kernel
from lpadp.runtime.errors import SolveError

_STRAY_LENGTH = 300.0
"""A row this many times as long as the pilot's longest calls for a new scaling."""
_NOISE = 1e-8
_SPARSE_SHARE, _SPARSE_COLUMNS = 0.1, 100
_PILOT_ROWS_PER_COLUMN = 40
_FIRST_BOX, _BOX_GROWTH, _LARGEST_BOX = 1e2, 100.0, 1e10
_MOST_RESCALINGS = 20
_DUAL_TOLERANCE = 1e-7
_LP_TOLERANCE = 1e-9
_KEPT_PER_VARIABLE = 2
"""So many of the tightest rows are never dropped."""
_CANDIDATES_PER_ROW = 5
_MOST_COSINE = 0.75
_FAR_CHEAPER = 1e-3
"""Binding rows whose costs are below this share of the pilot's call for a new scaling."""
_OPTIONS: dict[str, str | float] = {
    "solver": "simplex",
    "presolve": "off",
    # The rows have length 1, so Devex pivots well. Exact edge weights are costly to restart.
    "simplex_dual_edge_weight_strategy": 1,
    "simplex_scale_strategy": 0,
    "primal_feasibility_tolerance": _LP_TOLERANCE,
    "dual_feasibility_tolerance": _LP_TOLERANCE,
}


def typical_size(figures: FloatArray) -> float:
    """A size at the low end of those that are not 0, which a large penalty does not change."""
    sizes = np.abs(figures[figures != 0])
    return float(np.quantile(sizes, 0.1, method="lower")) if len(sizes) else 1.0


def _one_period(matrix: Matrix, periods: int) -> Matrix:
    """Rows over one period's variables, cut from the rows over all periods, and thinned out."""
    if periods == 1:
        return matrix
    width = matrix.shape[1] // periods
    folded = scipy.sparse.csr_array(scipy.sparse.coo_array(matrix).reshape((-1, width)))
    used = np.flatnonzero(np.diff(folded.indptr))
    return folded[used[:: 1 + len(used) // (_PILOT_ROWS_PER_COLUMN * width)]]


class Scaling:
    """variables = transform @ scaled variables, and rows are scaled to length 1."""

    def __init__(
        self, problem: BellmanRows, pilot: Matrix, sizes: FloatArray, typical_cost: float
    ) -> None:
        """Each pilot row is first divided by its entry of `sizes`."""
        periods, covered = problem.periods, problem.weight_count + problem.has_gain
        matrix = _one_period(divided(pilot[:, :covered], sizes), periods)
        scales, (count, width) = 1 / norms(matrix, axis=0), matrix.shape

        # Rotating would fill a sparse matrix, such as that of an indicator basis.
        block: Matrix
        is_wide = width >= _SPARSE_COLUMNS
        if is_wide and np.count_nonzero(dense(matrix)) <= _SPARSE_SHARE * count * width:
            block, dependent = scipy.sparse.diags_array(scales, format="csr"), np.zeros(width, bool)
        else:
            rotation, dependent = orthonormaliser(dense(matrix) * scales)
            block = scales[:, None] * rotation
        # A typical row then has a right side of about 1.
        unit = float(np.median(1 / norms(matrix @ block, axis=1)))

        extra = problem.count - covered
        blocks = [*[unit * block] * periods, typical_cost * np.eye(extra)]
        self.is_sparse = periods > 1 or not isinstance(block, np.ndarray)
        self.transform: Matrix = (
            scipy.sparse.csr_array(scipy.sparse.block_diag(blocks))
            if self.is_sparse
            else scipy.linalg.block_diag(*map(dense, blocks))
        )
        self._dependent = np.pad(np.tile(dependent, periods), (0, extra))
        self._scales = np.pad(np.tile(unit * scales, periods), (0, extra))
        self.longest = _STRAY_LENGTH * float((self.rows(pilot)[1] / sizes).max())
        """Beyond this length per unit of size, HiGHS's tolerance is too coarse for a row."""

    def rows(self, matrix: Matrix) -> tuple[Matrix, FloatArray]:
        """The rows in scaled variables, and the length that each was divided by."""
        matrix = scipy.sparse.csr_array(matrix) if self.is_sparse else dense(matrix)
        rotated = matrix @ self.transform
        if self._dependent.any():
            noise = _NOISE * norms(matrix * self._scales, axis=1)
            if isinstance(rotated, np.ndarray):
                rotated[(np.abs(rotated) < noise[:, None]) & self._dependent] = 0.0
            else:
                small = np.abs(rotated.data) < np.repeat(noise, np.diff(rotated.indptr))
                rotated.data[small & self._dependent[rotated.indices]] = 0.0
        lengths = norms(rotated, axis=1)
        return divided(rotated, lengths), lengths


@kernel
def pick_unlike(cosines: FloatArray, order: IntArray, limit: float, picked: IntArray) -> int:
    """Take rows in order, passing over those nearly parallel to one taken. Return the count."""
    count = 0
    for row in order:
        unlike = True
        for earlier in range(count):
            unlike &= cosines[row, picked[earlier]] < limit
        if unlike and count < len(picked):
            picked[count] = row
            count += 1
    return count


class Unbounded(SolveError):
    """The rows leave the objective unbounded."""


class Master:
    """Maximise objective · variables. The `pilot` rows set the scaling."""

    patience = 1
    """A row is dropped after this many solves in which it was slack."""

    def __init__(
        self, problem: BellmanRows, objective: FloatArray, pilot: Rows, first_rows: Rows
    ) -> None:
        self.problem, self.objective = problem, objective
        self._rows_per_round = problem.count + 5
        self.rows_per_search = _CANDIDATES_PER_ROW * self._rows_per_round
        # The objective sums over all states, so it has columns that the pilot may have missed.
        like_a_row = objective[None] * ((1 - problem.discount) or 1.0)
        self.pilot = Rows.joined([pilot, problem.side_rows(like_a_row, np.zeros(1))])
        self._box, self._rescalings = _FIRST_BOX, 0
        self._variables = np.zeros(problem.count)
        self.typical_cost = typical_size(pilot.costs)
        self._build(first_rows, self.pilot)

    def _sizes(self, rows: Rows) -> FloatArray:
        """The scale of each row at the present variables: its cost or its slack, if larger."""
        slacks = rows.costs - rows.matrix @ self._variables
        return np.asarray(self.typical_cost + np.maximum(np.abs(rows.costs), np.abs(slacks)))

    def _build(self, rows: Rows, pilot: Rows) -> None:
        self.scaling = Scaling(self.problem, pilot.matrix, self._sizes(pilot), self.typical_cost)
        scaled, (self._objective_length,) = self.scaling.rows(self.objective[None])
        direction = dense(scaled)[0]
        self._program = LinearProgram(direction, 0.0, 0.0, maximise=True, **_OPTIONS)
        self._used = direction != 0
        """A variable that nothing mentions stays at 0, not at an arbitrary side of the box."""
        self._outcome = Outcome("optimal", -np.inf, np.zeros(len(direction)))
        self.rows, self._lengths = rows[:0], np.zeros(0)
        self._slack_rounds = np.zeros(0, np.int64)
        self._dropped_at = np.inf
        self._append(rows, *self.scaling.rows(rows.matrix))
        self._set_box()

    def _set_box(self) -> None:
        reach = np.where(self._used, self._box, 0.0)
        self._program.set_bounds(-reach, reach)

    def _append(self, rows: Rows, matrix: Matrix, lengths: FloatArray) -> None:
        self._program.add_rows(matrix, upper=rows.costs / lengths)
        self.rows = Rows.joined([self.rows, rows])
        self._lengths = np.concatenate([self._lengths, lengths])
        self._slack_rounds = np.concatenate([self._slack_rounds, np.zeros(len(lengths), np.int64)])
        if not self._used.all():
            self._used |= np.ones(len(lengths)) @ (matrix * matrix) > 0
            self._set_box()

    def add(self, rows: Rows) -> int:
        """Add the rows that cut deepest and are unlike each other, and return how many."""
        matrix, lengths = self.scaling.rows(rows.matrix)
        if len(strays := np.flatnonzero(lengths > self.scaling.longest * self._sizes(rows))):
            self.pilot = Rows.joined([self.pilot, rows[strays]])
            self._build(Rows.joined([self.rows, rows[strays]]), self.pilot)
            return len(strays)
        depths = matrix @ self._outcome.values - rows.costs / lengths
        # HiGHS leaves small violations. A row violated no more would be added again and again.
        unseen = (self._outcome.activities - self._program.row_upper).max(initial=_LP_TOLERANCE)
        order = np.argsort(-depths, kind="stable")[: np.count_nonzero(depths > 2 * unseen)]
        picked = order[: self._rows_per_round].copy()
        if len(order) and isinstance(matrix, np.ndarray):
            picked = picked[: pick_unlike(matrix @ matrix.T, order, _MOST_COSINE, picked)]
        if len(picked):
            self._drop_slack_rows()
            self._append(rows[picked], matrix[picked], lengths[picked])
        return len(picked)

    def _drop_slack_rows(self) -> None:
        """Rows go only if the objective has fallen since any last went, so they cannot cycle."""
        keep = self._slack_rounds < self.patience
        slacks = self._program.row_upper - self._outcome.activities
        tightest = np.argsort(slacks, kind="stable")[: _KEPT_PER_VARIABLE * self.problem.count + 10]
        keep[tightest] = True
        objective = self._outcome.objective
        if not keep.all() and objective < self._dropped_at - _LP_TOLERANCE * abs(objective):
            self._program.keep_rows(keep)
            self.rows, self._lengths = self.rows[keep], self._lengths[keep]
            self._slack_rounds, self._dropped_at = self._slack_rounds[keep], objective

    def solve(self, seconds: float) -> FloatArray | None:
        """The best variables for the rows so far, or None if time ran out."""
        while (outcome := self._program.solve(seconds)).status == "infeasible":
            if not self._widen_box():
                is_total = self.problem.criterion.kind == "total"
                endless = "; or else some policy gains without limit" if is_total else ""
                raise SolveError(
                    "no weights satisfy the constraints. If the basis cannot make a constant, "
                    f"add one with + Polynomial(0){endless}"
                )
        if outcome.status == "unbounded":  # HiGHS takes a step as long as a wide box for a ray.
            raise Unbounded("the LP is unbounded")
        if outcome.status == "time_limit":
            return None
        self._outcome = outcome
        slack = self._program.row_upper - outcome.activities > 1e-6
        self._slack_rounds = (self._slack_rounds + 1) * slack
        self._variables = np.asarray(self.scaling.transform @ outcome.values)
        return self._variables

    def is_optimal(self) -> bool:
        """Whether the duals prove the solution optimal without the box, in the raw variables.

        HiGHS's verdict is not enough. If the variables were scaled for other rows than those that
        bind, a large gain can hide below its tolerance.
        """
        duals, entries = np.maximum(self.duals(), 0.0), abs(self.rows.matrix)
        residuals = np.abs(duals @ self.rows.matrix - self.objective)
        pilot = Rows.joined([self.pilot, self.rows])
        reach = norms(divided(pilot.matrix, self._sizes(pilot)), axis=0)
        noise = SMALLEST_ENTRY * (duals @ self._sizes(self.rows)) * reach
        return bool((residuals <= _DUAL_TOLERANCE * (duals @ entries) + noise).all())

    def rescale_for_small_costs(self) -> bool:
        """Scale for the rows that bind, if their costs are far below the pilot's. False if not.

        The pilot's actions were drawn at random, and may all have had a large penalty.
        """
        binding = self.rows[self._outcome.row_duals > _DUAL_TOLERANCE]
        most = np.abs(binding.costs).max(initial=0)
        if not 0 < most < _FAR_CHEAPER * self.typical_cost:
            return False
        self.typical_cost, self._variables = typical_size(binding.costs), 0 * self._variables
        eased = replace(self.pilot, costs=np.clip(self.pilot.costs, -most, most))
        self.pilot = Rows.joined([eased, binding])
        self._build(self.rows, self.pilot)
        return True

    def rescale(self, stuck: list[Rows]) -> bool:
        """Scale the variables for the present solution, and widen the box if it binds.

        `stuck` rows are violated, but by too little for HiGHS to see. False if this has been
        tried too often.
        """
        binds = np.abs(self._outcome.column_duals).max() > _LP_TOLERANCE
        if binds and not self._widen_box():
            raise Unbounded("the LP is unbounded")
        self._rescalings += 1
        self.pilot = Rows.joined([self.pilot, *stuck])
        self._build(self.rows, Rows.joined([self.pilot, self.rows]))
        return self._rescalings <= _MOST_RESCALINGS

    def _widen_box(self) -> bool:
        """False when the box is already as wide as the arithmetic allows."""
        if self._box >= _LARGEST_BOX:
            return False
        self._box, self._dropped_at = self._box * _BOX_GROWTH, np.inf
        self._set_box()
        return True

    def duals(self) -> FloatArray:
        """Each row's dual at the last solve, in the LP's own units."""
        return np.asarray(self._outcome.row_duals * self._objective_length / self._lengths)
