"""A first guess at a region's values: those of a smaller region of the same shape, stretched.

It saves about a third of the sweeps. No proof depends on it.
"""

import numpy as np

from lpadp.models.queueing.bounds.region import Region, portions
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.compiled import kernel

_GROWTH_POWER = 2.3
"""Values grow as the square of the state, and a little faster as the rim moves away."""


@kernel
def _stretch(
    region: Region,
    values: FloatArray,
    small: Region,
    small_values: FloatArray,
    states: IntArray,
    count: int,
) -> None:
    state, corner = states[0], states[1]
    ratio = small.limit / region.rim_limit
    factor = (region.limit / small.limit) ** _GROWTH_POWER
    for _ in range(count):
        for queue in range(len(state)):
            corner[queue] = state[queue] * small.limit // region.rim_limit
        value = base = small_values[small.number(corner)]
        for queue in range(len(state)):
            corner[queue] += 1
            if small.bulk(corner) <= small.rim_limit and corner[queue] <= small.capacities[queue]:
                rise = small_values[small.number(corner)] - base
                value += rise * (state[queue] * ratio - corner[queue] + 1)
            corner[queue] -= 1
        values[region.number(state)] = factor * value
        region.advance(state)


def first_values(region: Region, smaller: tuple[Region, FloatArray] | None) -> FloatArray:
    """Values to start from, which are zero if there is no smaller region and its values."""
    values = np.zeros(len(region.places) + 1)
    values[-1] = np.inf
    if smaller is not None:
        states = np.zeros((2, len(region.bulks)), np.int64)
        for count in portions(region):
            _stretch(region, values, *smaller, states, count)
    return values
