"""The bias of taking a maximum over noisy estimates."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from lpadp.runtime.arrays import as_floats
from lpadp.runtime.errors import InputError


def max_bias(means: ArrayLike, deviations: ArrayLike) -> float:
    """Clark's estimate of E max − max E, for independent normal estimates.

    The maximum of two has known moments. It is then treated as normal, and meets the next.
    A minimum has the same bias with the signs of the means and of the result changed.
    """
    centres, spreads = as_floats(means, "means").ravel(), as_floats(deviations, "deviations")
    if not centres.size or spreads.size not in (1, centres.size) or (spreads < 0).any():
        raise InputError("give some means, and one deviation for all or for each, none negative")
    variances, normal = np.broadcast_to(spreads.ravel() ** 2, centres.shape), NormalDist()
    (mean, variance), *others = zip(
        (centres - centres.max()).tolist(), variances.tolist(), strict=True
    )
    for other, own in others:
        if not (scale := math.sqrt(variance + own)):
            mean = max(mean, other)
            continue
        ahead, edge = normal.cdf((mean - other) / scale), scale * normal.pdf((mean - other) / scale)
        square = (
            (mean**2 + variance) * ahead + (other**2 + own) * (1 - ahead) + (mean + other) * edge
        )
        mean = mean * ahead + other * (1 - ahead) + edge
        variance = max(square - mean**2, 0.0)
    return float(mean)
