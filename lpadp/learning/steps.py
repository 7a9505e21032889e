"""Step sizes, and the smoothing of one table entry."""

import math
from typing import NamedTuple

from lpadp.runtime.arrays import FloatArray
from lpadp.runtime.compiled import inlined, record
from lpadp.runtime.errors import InputError, positive_number

MEAN, VISITS, VARIANCE = range(3)
"""A table entry's estimate, its number of updates, and the smoothed square of its errors."""
UNKNOWN_SPREAD = 1e100


@record()
class StepSize(NamedTuple):
    """Update n, counted from 1, has the step first × (delay / (delay + n − 1))^power."""

    first: float
    delay: float
    power: float

    def at(self, n: float) -> float:
        return self.first * math.pow(self.delay / (self.delay + n - 1), self.power)


def fraction(name: str, value: object) -> float:
    """`value` as a float from 0 to 1, or an error that names the argument."""
    if isinstance(value, int | float) and 0 <= value <= 1:
        return float(value)
    raise InputError(f"{name} must be between 0 and 1, not {value!r}")


def constant(size: float) -> StepSize:
    """The same size at every step."""
    return StepSize(fraction("a step size", positive_number("a step size", size)), 1.0, 0.0)


def harmonic(delay: float = 1.0) -> StepSize:
    """delay / (delay + n − 1). The default gives the plain mean."""
    return StepSize(1.0, positive_number("delay", delay), 1.0)


def polynomial(power: float = 0.6) -> StepSize:
    """1 / n^power."""
    return StepSize(1.0, 1.0, fraction("power", power))


def checked_step(step: StepSize | None, default: StepSize) -> StepSize:
    if step is not None and not isinstance(step, StepSize):
        raise InputError(f"a step size is one such as constant(0.1) or harmonic(10), not {step!r}")
    return step or default


@inlined
def smooth(entry: FloatArray, error: float, step: StepSize) -> float:
    """Move an entry by its own next step × `error`, and return that step."""
    entry[VISITS] += 1
    size = step.at(entry[VISITS])
    entry[MEAN] += size * error
    entry[VARIANCE] += size * (error * error - entry[VARIANCE])
    return size


@inlined
def standard_error(entry: FloatArray) -> float:
    """Of an entry's estimate. Nothing is known until it has been updated twice."""
    return math.sqrt(entry[VARIANCE] / entry[VISITS]) if entry[VISITS] > 1 else UNKNOWN_SPREAD
