"""Choose violated rows that differ from one another."""

from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.compiled import kernel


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
