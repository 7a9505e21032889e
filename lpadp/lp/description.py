"""A linear or mixed-integer program as plain arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

from lpadp.lp.highs import LinearProgram
from lpadp.runtime.arrays import BoolArray, FloatArray

ROUNDING = 2 * float(np.finfo(np.float64).eps)
_BIG = 100.0

Key = int | str | tuple[int | str, ...] | None
Names = dict[str, Sequence[Key]]
"""Consecutive columns or rows: each group's name, and its members' keys. A lone one has None."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Description:
    """Optimise objective · x + offset, with lower ≤ x ≤ upper, row_lower ≤ matrix @ x ≤ row_upper.

    `integer` marks the integer columns. `columns` and `rows` are needed only to show the program to
    a user. Each maps the name of a group of consecutive members to the members' keys, which are
    numbers, strings or tuples of them. The keys of a group with one unindexed member are [None].
    """

    objective: FloatArray
    matrix: scipy.sparse.csr_array
    row_lower: FloatArray
    row_upper: FloatArray
    lower: FloatArray
    upper: FloatArray
    maximise: bool = False
    offset: float = 0.0
    integer: BoolArray | None = None
    columns: Names | None = None
    rows: Names | None = None

    @property
    def is_integer(self) -> BoolArray:
        """Whether each column is integer."""
        return np.zeros(len(self.lower), np.bool_) if self.integer is None else self.integer

    def well_scaled(self) -> "Description":
        """The same feasible points, by rows with entries of about 1, as tolerances assume."""
        return self._without_big_m()._in_plain_units()

    def _without_big_m(self) -> "Description":
        """Cut an integer column's large entry to what makes its row slack (Savelsbergh 1994)."""
        entries, count = self.matrix.tocoo(), len(self.row_lower)
        rows, columns = entries.coords
        sides = np.isinf(self.row_lower).astype(float) - np.isinf(self.row_upper)
        pushes = sides[rows] * entries.data
        ends = np.where(pushes > 0, self.upper[columns], self.lower[columns])
        ends[pushes == 0] = 0.0
        limits = np.where(sides > 0, self.row_upper, -self.row_lower)
        surpluses = (np.bincount(rows, pushes * ends, count) - limits)[rows]
        is_big = self.is_integer[columns] & (surpluses > 0) & (np.abs(pushes) > _BIG * surpluses)
        data = np.where(is_big, np.copysign(surpluses, entries.data), entries.data)
        moved = (data - entries.data)[is_big] * ends[is_big]
        shifts = np.bincount(
            rows[is_big], moved + sides[rows[is_big]] * ROUNDING * abs(moved), count
        )
        return replace(
            self,
            matrix=scipy.sparse.csr_array((data, entries.coords), entries.shape),
            row_lower=self.row_lower + shifts,
            row_upper=self.row_upper + shifts,
        )

    def _in_plain_units(self) -> "Description":
        sizes = abs(self.matrix)
        sizes.eliminate_zeros()
        used, units = np.diff(sizes.indptr) > 0, np.ones(len(self.row_lower))
        least, most = (
            each.reduceat(sizes.data, sizes.indptr[:-1][used]) for each in (np.minimum, np.maximum)
        )
        units[used] = np.exp2(np.floor(np.log2(np.clip(1.0, least, most))))
        return self.with_rows_over(units)

    def with_rows_over(self, units: FloatArray) -> "Description":
        """The same program, with each row and its limits divided by a positive unit."""
        return replace(
            self,
            matrix=scipy.sparse.csr_array(scipy.sparse.diags_array(1 / units) @ self.matrix),
            row_lower=self.row_lower / units,
            row_upper=self.row_upper / units,
        )

    def relaxation(self, **options: Any) -> LinearProgram:
        """The LP without the offset and the integer restrictions. `options` are HiGHS's own."""
        program = LinearProgram(
            self.objective, self.lower, self.upper, maximise=self.maximise, **options
        )
        program.add_rows(self.matrix, self.row_lower, self.row_upper)
        return program
