"""The small LP that row generation keeps: the rows found so far, inside a temporary box."""

import numpy as np
import scipy.sparse

from lpadp.alp.rows import Rows
from lpadp.alp.scaling import Scaling
from lpadp.lp import LinearProgram, Outcome
from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.compiled import kernel
from lpadp.mdp.errors import SolveError

_FIRST_BOX, _BOX_GROWTH, _LARGEST_BOX = 1e2, 100.0, 1e10
_LP_TOLERANCE = 1e-9
_SLACK_ROUNDS = 3
"""A row is dropped after this many solves in which it was slack."""
_MOST_COSINE = 0.85
_OPTIONS: dict[str, str | float] = {
    "solver": "simplex",
    "presolve": "off",
    # The rows have length 1, so Devex pivots well. Exact edge weights are costly to restart.
    "simplex_dual_edge_weight_strategy": 1,
    "simplex_scale_strategy": 0,
    "primal_feasibility_tolerance": _LP_TOLERANCE,
    "dual_feasibility_tolerance": _LP_TOLERANCE,
}


class Unbounded(SolveError):
    """The rows leave the objective unbounded."""


@kernel
def _pick_unlike(cosines: FloatArray, order: IntArray, limit: float, picked: IntArray) -> int:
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


class Master:
    def __init__(self, objective: FloatArray, pilot: Rows) -> None:
        self.scaling = Scaling(pilot, objective)
        (direction,), (self._objective_length,) = self.scaling.rows(objective[None])
        self._program = LinearProgram(direction, 0.0, 0.0, maximise=True, **_OPTIONS)
        self._box = _FIRST_BOX
        self._used = direction != 0
        """A variable that nothing mentions stays at 0, not at an arbitrary side of the box."""
        self._outcome = Outcome("optimal", -np.inf, np.zeros(len(objective)))
        self._labels, self._lengths = pilot.labels[:0], np.zeros(0)
        self._slack_rounds = np.zeros(0, np.int64)
        self._dropped_at = np.inf
        self._append(pilot, *self.scaling.rows(pilot.matrix), np.arange(len(pilot.costs)))
        self._set_box()

    @property
    def row_count(self) -> int:
        return len(self._lengths)

    def _set_box(self) -> None:
        reach = np.where(self._used, self._box, 0.0)
        self._program.set_bounds(-reach, reach)

    def _append(
        self, rows: Rows, matrix: FloatArray, lengths: FloatArray, picked: IntArray
    ) -> None:
        matrix, lengths = matrix[picked], lengths[picked]
        block = scipy.sparse.csr_array(matrix) if self.scaling.is_sparse else matrix
        self._program.add_rows(block, upper=rows.costs[picked] / lengths)
        self._labels = np.concatenate([self._labels, rows.labels[picked]])
        self._lengths = np.concatenate([self._lengths, lengths])
        self._slack_rounds = np.concatenate([self._slack_rounds, np.zeros(len(picked), np.int64)])
        if not self._used.all():
            self._used |= matrix.any(axis=0)
            self._set_box()

    def add(self, rows: Rows, most: int) -> int:
        """Add up to `most` of the rows that cut deepest and are unlike each other."""
        matrix, lengths = self.scaling.rows(rows.matrix)
        depths = matrix @ self._outcome.values - rows.costs / lengths
        order = np.argsort(-depths, kind="stable")[: np.count_nonzero(depths > 2 * _LP_TOLERANCE)]
        picked = order[:most].copy()
        if len(order) and not self.scaling.is_sparse:
            picked = picked[: _pick_unlike(matrix @ matrix.T, order, _MOST_COSINE, picked)]
        if len(picked):
            self._drop_slack_rows()
            self._append(rows, matrix, lengths, picked)
        return len(picked)

    def _drop_slack_rows(self) -> None:
        """Only when the objective has fallen since the last time, or rows could cycle."""
        keep = self._slack_rounds < _SLACK_ROUNDS
        objective = self._outcome.objective
        if not keep.all() and objective < self._dropped_at - _LP_TOLERANCE * abs(objective):
            self._program.keep_rows(keep)
            self._labels, self._lengths = self._labels[keep], self._lengths[keep]
            self._slack_rounds, self._dropped_at = self._slack_rounds[keep], objective

    def solve(self, seconds: float) -> FloatArray | None:
        """The best variables for the rows so far, or None if time ran out."""
        while (outcome := self._program.solve(seconds)).status == "infeasible":
            if not self.widen_box():
                raise SolveError(
                    "no weights satisfy the constraints; add a constant to the basis, "
                    "for example with + Polynomial(0)"
                )
        if outcome.status != "optimal":
            return None
        self._outcome = outcome
        slack = self._program.row_upper - outcome.activities > 1e-6
        self._slack_rounds = (self._slack_rounds + 1) * slack
        return self.scaling.variables(outcome.values)

    @property
    def box_binds(self) -> bool:
        return bool(np.abs(self._outcome.column_duals).max() > _LP_TOLERANCE)

    def widen_box(self) -> bool:
        """False when the box is already as wide as the arithmetic allows."""
        if self._box >= _LARGEST_BOX:
            return False
        self._box, self._dropped_at = self._box * _BOX_GROWTH, np.inf
        self._set_box()
        return True

    def duals(self) -> tuple[IntArray, FloatArray]:
        """The labels of the rows with a positive dual, and those duals in the LP's own units."""
        duals = self._outcome.row_duals
        active = np.flatnonzero(duals > 0)
        return self._labels[active], duals[active] * self._objective_length / self._lengths[active]
