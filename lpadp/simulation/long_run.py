"""Average cost, from long independent replications.

Each replication gives one number, its mean after the warm-up, so the interval needs no model of
the autocorrelation. The runs are cut into 16 to 32 equal blocks, which only serve to tell
whether they are long enough to have forgotten the start, and whether the cost keeps growing.
"""

from collections.abc import Iterator

import numpy as np

from lpadp.mdp.arrays import FloatArray
from lpadp.mdp.box import UNBOUNDED
from lpadp.simulation.estimate import Estimate, half_width, undecided, unstable
from lpadp.simulation.shared import Simulation

_BLOCKS = 16
_FIRST_BLOCK = 256
_WARM_UP_SHARE = 8
_MOST_CORRELATION = 0.25
"""Between neighbouring blocks. A block is then over 2.5 relaxation times, and the warm-up 5."""
_LEAST_CONSTANT_RUN = 1 << 16
"""A cost that has never varied may yet have rare jumps."""

# A stable policy's cost can rise for a while too, so growth must last or go far.
_LINEAR_GROWTH_STEPS = 1 << 22
_ANY_GROWTH_STEPS = 1 << 24
_FAR_WHEN_UNBOUNDED, _FAR_WHEN_UNKNOWN = 5_000, 50_000


class LongRun:
    def __init__(
        self, simulation: Simulation, rng: np.random.Generator, count: int, precision: float
    ) -> None:
        self._model, self.precision = simulation.model, precision
        self._sign = self._model.sign if simulation.cost is None else 1.0
        self._runs = simulation.start(rng, count)
        self._block = _FIRST_BLOCK
        self._totals = [np.zeros(count)]
        self.samples = np.zeros(0)
        """Each replication's figure, in the user's sense."""
        self.estimate = undecided(0)

    @property
    def steps(self) -> int:
        return self._runs.t * len(self._runs.states)

    @property
    def length(self) -> int:
        """Runs of equal length have used the same random numbers."""
        return self._runs.t

    def extend(self) -> Iterator[None]:
        """Lengthen the runs by up to a quarter and update the estimate, yielding often."""
        count = max(len(self._totals) + 3, _BLOCKS)
        for block in range(len(self._totals), count + 1):
            while self._runs.t < block * self._block:
                self._runs.advance(block * self._block)
                yield
            self._totals.append(self._runs.costs.copy())
        if count == 2 * _BLOCKS:
            self._totals, self._block = self._totals[::2], 2 * self._block
        self._update(self._sign * np.diff(self._totals, axis=0) / self._block)

    def _update(self, blocks: FloatArray) -> None:
        kept = blocks[len(blocks) // _WARM_UP_SHARE :]
        self.samples = kept.mean(axis=0)
        mean, width = float(self.samples.mean()), half_width(self.samples)
        alike = np.ptp(self.samples) == 0
        if alike:  # With no chance at work, a part of a cycle is the error.
            width = float(np.ptp(kept)) / 2
        allowed = self.precision * abs(mean)
        rises = None if self._model.is_finite else _rises(blocks)
        if rises is None:
            settled = alike or _is_settled(kept)
            tried = np.ptp(blocks) > 0 or self._runs.t >= _LEAST_CONSTANT_RUN
            done = bool(settled and tried and width <= allowed)
            self.estimate = Estimate(mean, width, True, done, self.steps)
        elif self._has_run_away(rises[-1] / rises[0]):
            self.estimate = unstable(rises[-1], self.steps)
        else:
            self.estimate = undecided(self.steps)

    def _has_run_away(self, acceleration: float) -> bool:
        """`acceleration` is 4 for a cost that grows like t, and 2 for one that grows like √t."""
        model, t = self._model, self._runs.t
        distance = np.abs(self._runs.states - model.start)
        if model.box is None:
            far = distance.max(axis=1).mean() >= _FAR_WHEN_UNKNOWN
        else:
            free = distance[:, model.box.upper >= UNBOUNDED]
            far = free.max(axis=1).mean() >= _FAR_WHEN_UNBOUNDED
        if acceleration > 3 and (far or t >= _LINEAR_GROWTH_STEPS):
            return True
        return acceleration > 1 and t >= _ANY_GROWTH_STEPS


def _rises(blocks: FloatArray) -> FloatArray | None:
    """The changes in cost over the last three doublings of time, if all clearly go one way."""
    count = len(blocks)
    windows = [blocks[count >> k + 1 : count >> k].mean(axis=0) for k in (3, 2, 1, 0)]
    changes = np.diff(windows, axis=0)
    rises: FloatArray = changes.mean(axis=1)
    noise = np.array([half_width(change) for change in changes]) + 1e-9 * np.abs(blocks).max()
    return rises if (rises > noise).all() or (rises < -noise).all() else None


def _is_settled(blocks: FloatArray) -> bool:
    """Whether the blocks show no trend, and are long beside the chain's memory."""
    half = len(blocks) // 2
    trend = blocks[half:].mean(axis=0) - blocks[:half].mean(axis=0)
    if abs(trend.mean()) > 1.5 * half_width(trend) + 1e-9 * np.abs(blocks).max():
        return False
    noise = blocks - blocks.mean(axis=1, keepdims=True)
    spread = np.mean(noise**2)
    return bool(np.mean(noise[1:] * noise[:-1]) <= _MOST_CORRELATION * spread)
