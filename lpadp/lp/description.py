"""A linear or mixed-integer program as plain arrays, in the user's own variables and units."""

from collections.abc import Sequence
from dataclasses import dataclass

import scipy.sparse

from lpadp.mdp.arrays import BoolArray, FloatArray


@dataclass(frozen=True, eq=False, kw_only=True)
class Description:
    """Optimise objective · x + offset, with lower ≤ x ≤ upper, row_lower ≤ matrix @ x ≤ row_upper.

    Names may be any text, and are needed only to show the program to a user.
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
    column_names: Sequence[str] = ()
    row_names: Sequence[str] = ()
