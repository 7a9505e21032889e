"""Average cost, from long independent replications.

Each replication gives one number, its mean after the warm-up, so the interval needs no model of
the autocorrelation. The runs are cut into 16 to 32 equal blocks, which only serve to tell
whether they are long enough to have forgotten the start, and whether the cost keeps growing.
"""

from collections.abc import Generator, Iterator
from functools import cached_property

import numpy as np

from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.box import UNBOUNDED
from lpadp.mdp.truncation import free_axes
from lpadp.simulation.estimate import half_width, undecided, unstable
from lpadp.simulation.measurement import TOO_SLOW, Measurement, is_falling
from lpadp.simulation.replications import Replications
from lpadp.simulation.shared import Simulation

_BLOCKS = 16
_FIRST_BLOCK = 256
_LEAST_RUN = _BLOCKS * _FIRST_BLOCK
_WARM_UP_SHARE = 8
_MOST_CORRELATION = 0.25
"""Between neighbouring blocks. A block is then over 2.5 relaxation times, and the warm-up 5."""
_LEAST_CONSTANT_RUN = 1 << 16
"""A cost that has never varied may yet have rare jumps."""

# A stable policy's cost can rise for a while too, so growth must last or go far.
_LINEAR_GROWTH_STEPS = 1 << 22
_ANY_GROWTH_STEPS = 1 << 24
_FAR_WHEN_UNBOUNDED, _FAR_WHEN_UNKNOWN = 5_000, 50_000
_SPAN, _LEAST_SPREAD = 16, 9
"""Over this factor of time a drift takes runs 16 times as far, and chance alone 4 times."""
_GROWN_PER_DRAINED = 4
"""A backlog that only moves from one coordinate to another is not growth."""


class LongRun(Measurement):
    def __init__(
        self,
        simulation: Simulation,
        rng: np.random.Generator,
        precision: float,
        careful: bool,
        count: int,
    ) -> None:
        super().__init__(simulation, rng, precision, careful)
        self._count, self._t, self._has_tried_early = count, 0, False
        # Slow runs may be cut short before the first full blocks, and still give a rough figure.
        self._block = 1 if simulation.calls_python else _FIRST_BLOCK
        self._totals: list[FloatArray] = []
        self._distances = {0: 0.0}
        """By time: how far the runs were from the start, where the model has no limit."""

    @cached_property
    def _runs(self) -> Replications:
        count = min(self._count, self.simulation.fit_batch(_LEAST_RUN // 2))
        self._totals.append(np.zeros(count))
        return self.simulation.start(self._rng, count)

    @property
    def length(self) -> int:
        return self._t

    @property
    def exposure(self) -> float:
        return self._t * len(self.samples) * (1 - 1 / _WARM_UP_SHARE)

    def extend(self) -> Iterator[None]:
        """Lengthen the runs by up to a quarter."""
        runs = self._runs
        while True:
            before = runs.states.copy()
            blocks = yield from self._lengthen(runs)
            is_settled = self._update(blocks, before)
            if self._is_time_for_rare_outcomes(is_settled):
                starts = runs.states[: max(self.simulation.batch // 4, 1)]
                yield from self._try_rare_outcomes(starts, min(runs.t // 8, _LEAST_RUN), self.steps)
                self._has_tried_early = not is_settled
                self._update(blocks, before)
            if runs.t >= _LEAST_RUN:
                return

    def _is_time_for_rare_outcomes(self, is_settled: bool) -> bool:
        """Runs that may not settle within the limit try them early, and again if they do."""
        if is_settled:
            return self._rare is None or self._has_tried_early
        has_figure = bool(self.estimate.stable) and self._t >= _FIRST_BLOCK
        return self._rare is None and has_figure and self.simulation.budget.has_used(1 / 2)

    def _lengthen(self, runs: Replications) -> Generator[None, None, FloatArray]:
        """Return each run's mean in each block."""
        count = max(len(self._totals) + 3, _BLOCKS)
        for block in range(len(self._totals), count + 1):
            while runs.t < block * self._block:
                self._advance(runs, block * self._block, _BLOCKS)
                self._t = runs.t
                yield
            self._totals.append(runs.costs.copy())
        self._totals = [totals[: len(runs.states)] for totals in self._totals]
        if count == 2 * _BLOCKS:
            self._totals, self._block = self._totals[::2], 2 * self._block
        return self._sign * np.diff(self._totals, axis=0) / self._block

    def _update(self, blocks: FloatArray, before: IntArray) -> bool:
        """Return whether the runs have forgotten the start."""
        kept, t = blocks[len(blocks) // _WARM_UP_SHARE :], self._t
        self.samples = kept.mean(axis=0)
        mean, width = float(self.samples.mean()), half_width(self.samples)
        alike = np.ptp(self.samples) == 0
        if alike:  # With no chance at work, a part of a cycle is the error.
            width = float(np.ptp(kept)) / 2
        last, self._distances[t] = float(blocks[-1].mean()), self._distance()
        if (rises := None if self._model.is_finite else _rises(blocks)) is None:
            is_settled = bool(t >= _LEAST_RUN and (alike or _is_settled(kept)))
            tried = bool(np.ptp(blocks) > 0) or t >= _LEAST_CONSTANT_RUN
            doubt = f"runs of {t:,} steps had not forgotten the start; {TOO_SLOW}"
            self._conclude(mean, width, is_settled and tried, "" if is_settled else doubt)
            return is_settled
        if rises[-1] * last > 0 and self._has_run_away(rises[-1] / rises[0], before):
            self.estimate = unstable(last, self.steps)
        else:
            trend = "rising" if rises[-1] > 0 else "falling"
            payoff = self._model.payoff if self.simulation.cost is None else "cost"
            self.estimate = undecided(
                self.steps,
                f"the {payoff} per step was {last:.4g} and still {trend} after {t:,} steps; "
                "raise time_limit or max_steps, or start from a more typical state",
            )
        return False

    def _distance(self) -> float:
        model = self._model
        distances = np.abs(self._runs.states - model.start)
        if model.box is not None:
            distances = distances[:, (model.box.upper >= UNBOUNDED) & ~free_axes(model)]
        return float(distances.max(axis=1, initial=0).mean())

    def _has_run_away(self, acceleration: float, before: IntArray) -> bool:
        """`acceleration` is 4 for a cost that grows like t, and 2 for one that grows like √t."""
        model, t, sizes = self._model, self._t, np.abs(self._runs.states)
        changes = sizes.mean(axis=0) - np.abs(model.start)
        if (is_falling(np.abs(before[: len(sizes)]), sizes) & (changes < 0)).any():
            return False
        if changes[changes > 0].sum() < -_GROWN_PER_DRAINED * changes[changes < 0].sum():
            return False
        earlier = max(each for each in self._distances if each <= t // _SPAN)
        if self._distances[t] <= _LEAST_SPREAD * self._distances[earlier]:
            return False
        far = self._distances[t] >= (
            _FAR_WHEN_UNKNOWN if model.box is None else _FAR_WHEN_UNBOUNDED
        )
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
