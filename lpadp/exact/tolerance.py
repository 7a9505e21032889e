"""What a tolerance is relative to where a state's own value is near 0: a typical step's cost."""

import numpy as np

from lpadp.runtime.arrays import FloatArray

_EXPONENTS, _BIAS = 2048, 1023
_GAP = 7
"""Sizes this many powers of 2 apart, with none between, are of different kinds."""
_SHARE = 0.25
_BATCH = 1 << 20
SHARPER = 2.0**-30
"""Where steps are free, a penalty may pass for typical, so solves aim at this share of it."""


def is_mostly_free(costs: FloatArray) -> bool:
    return bool(2 * np.count_nonzero(costs == 0) >= np.count_nonzero(costs < np.inf))


def typical_cost(costs: FloatArray) -> float:
    """The lower quartile of the sizes of the costs, rounded down to a power of 2. 0 if all are.

    Zeros do not count. Nor do penalties, however many: these are the sizes above the first gap.
    """
    counts, bits = (
        np.zeros(_EXPONENTS, np.int64),
        np.asarray(costs, np.float64).ravel().view(np.int64),
    )
    for first in range(0, len(bits), _BATCH):
        exponents = (bits[first : first + _BATCH] >> 52) & (_EXPONENTS - 1)
        counts += np.bincount(exponents, minlength=_EXPONENTS)
    if not len(present := 1 + np.flatnonzero(counts[1:-1])):
        return 0.0
    lowest = present[: 1 + np.argmax(np.diff(present, append=2 * _EXPONENTS) > _GAP)]
    below = np.cumsum(counts[lowest])
    return float(2.0 ** (lowest[np.searchsorted(below, _SHARE * below[-1])] - _BIAS))
