"""The small LP that row generation keeps: the rows found so far, inside a temporary box."""

import numpy as np

from lpadp.alp.rows import BellmanRows, Rows
from lpadp.alp.scaling import Scaling, dense
from lpadp.lp import LinearProgram, Outcome
from lpadp.lp.highs import Matrix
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
    """Maximise objective · variables. `pilot` sets the scaling, and is the default first rows."""

    def __init__(
        self,
        problem: BellmanRows,
        objective: FloatArray,
        pilot: Rows,
        first_rows: Rows | None = None,
    ) -> None:
        self.problem, self.objective, self.rows_per_round = problem, objective, problem.count + 5
        # The objective sums over all states, so it has columns that the pilot may have missed.
        like_a_row = objective[None] * ((1 - problem.discount) or 1.0)
        self._pilot = Rows.joined([pilot, problem.side_rows(like_a_row, np.zeros(1))])
        self._box = _FIRST_BOX
        self._build(first_rows or pilot)

    def _build(self, rows: Rows) -> None:
        self.scaling = Scaling(self.problem, self._pilot)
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

    def start_from(self, narrower: "Master") -> None:
        """Start hot from a solved LP with the same rows and fewer variables."""
        self._box = narrower._box
        self._set_box()
        self._program.start_from(narrower._program)

    @property
    def row_count(self) -> int:
        return len(self._lengths)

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
        if len(strays := self.scaling.strays(rows, lengths)):
            self._pilot = Rows.joined([self._pilot, rows[strays]])
            self._build(Rows.joined([self.rows, rows[strays]]))
            return len(strays)
        depths = matrix @ self._outcome.values - rows.costs / lengths
        order = np.argsort(-depths, kind="stable")[: np.count_nonzero(depths > 2 * _LP_TOLERANCE)]
        picked = order[: self.rows_per_round].copy()
        if len(order) and isinstance(matrix, np.ndarray):
            picked = picked[: _pick_unlike(matrix @ matrix.T, order, _MOST_COSINE, picked)]
        if len(picked):
            self._drop_slack_rows()
            self._append(rows[picked], matrix[picked], lengths[picked])
        return len(picked)

    def _drop_slack_rows(self) -> None:
        """Only when the objective has fallen since the last time, or rows could cycle."""
        keep = self._slack_rounds < _SLACK_ROUNDS
        objective = self._outcome.objective
        if not keep.all() and objective < self._dropped_at - _LP_TOLERANCE * abs(objective):
            self._program.keep_rows(keep)
            self.rows, self._lengths = self.rows[keep], self._lengths[keep]
            self._slack_rounds, self._dropped_at = self._slack_rounds[keep], objective

    def solve(self, seconds: float) -> FloatArray | None:
        """The best variables for the rows so far, or None if time ran out."""
        while (outcome := self._program.solve(seconds)).status == "infeasible":
            if not self.widen_box():
                raise SolveError(
                    "no weights satisfy the constraints. If the basis has no constant, add one "
                    "with + Polynomial(0)"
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

    def duals(self) -> FloatArray:
        """Each row's dual at the last solve, in the LP's own units."""
        return np.asarray(self._outcome.row_duals * self._objective_length / self._lengths)
