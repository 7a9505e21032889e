"""What floats can hold, and what a tolerance is relative to where a value is near 0."""

import numpy as np

from lpadp.runtime.arrays import FloatArray
from lpadp.runtime.errors import SolveError
from lpadp.runtime.threads import batches

ROUNDING = 8 * float(np.finfo(np.float64).eps)
"""The relative error that is allowed for in one backup."""
_EXPONENTS, _BIAS = 2048, 1023
_GAP = 7
"""Sizes this many powers of 2 apart, with none between, are of different kinds."""
_QUARTILE = 0.25
SHARPER = 2.0**-30
"""Where steps are free, a penalty may pass for typical, so solves aim at this share of it."""


def overflow() -> SolveError:
    return SolveError(
        "the values overflow; state the costs in larger units, and rule an action out with a "
        "cost of inf, not a huge one"
    )


def require_finite(figures: FloatArray) -> FloatArray:
    if not np.isfinite(figures).all():
        raise overflow()
    return figures


quiet_overflow = np.errstate(over="ignore", invalid="ignore")
"""Decorates work whose results pass through `require_finite`."""


def is_mostly_free(costs: FloatArray) -> bool:
    return bool(2 * np.count_nonzero(costs == 0) >= np.count_nonzero(costs < np.inf))


def typical_cost(costs: FloatArray) -> float:
    """The lower quartile of the sizes of the costs, rounded down to a power of 2. 0 if all are.

    Zeros do not count. Nor do penalties, however many: these are the sizes above the first gap.
    """
    bits = np.asarray(costs, np.float64).ravel().view(np.int64)
    counts = np.zeros(_EXPONENTS, np.int64)
    for few in batches(len(bits), 1 << 20):
        exponents = (bits[few] >> 52) & (_EXPONENTS - 1)
        counts += np.bincount(exponents, minlength=_EXPONENTS)
    if not len(present := 1 + np.flatnonzero(counts[1:-1])):
        return 0.0
    lowest = present[: 1 + np.argmax(np.diff(present, append=2 * _EXPONENTS) > _GAP)]
    below = np.cumsum(counts[lowest])
    return float(2.0 ** (lowest[np.searchsorted(below, _QUARTILE * below[-1])] - _BIAS))
