"""A linear or mixed-integer program as plain arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import scipy.sparse

from lpadp.lp.highs import LinearProgram
from lpadp.mdp.arrays import BoolArray, FloatArray

Key = int | str | tuple[int | str, ...] | None
Names = dict[str, Sequence[Key]]
"""Consecutive columns or rows: each group's name, and its members' keys. A lone one has None."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Description:
    """Optimise objective · x + offset, with lower ≤ x ≤ upper, row_lower ≤ matrix @ x ≤ row_upper.

    Names are needed only to show the program to a user.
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

    def relaxation(self, **options: Any) -> LinearProgram:
        """The LP without the offset and the integer restrictions. `options` are HiGHS's own."""
        program = LinearProgram(
            self.objective, self.lower, self.upper, maximise=self.maximise, **options
        )
        program.add_rows(self.matrix, self.row_lower, self.row_upper)
        return program
