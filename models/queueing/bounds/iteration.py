"""Gauss–Seidel value iteration on a truncated network, whose every iterate proves a bound.

A state's residual is its cost plus the least drift of the values that the servers can choose.
The truncation's optimal average cost lies between the least residual and the greatest.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from lpadp.models.queueing.bounds import ROUNDING
from lpadp.models.queueing.bounds.truncation import StateRegion, TruncatedNetwork
from lpadp.runtime import FloatArray, IntArray, in_parallel, kernel, record

_BATCH = 256
_BATCHES_PER_CORE = 64
_SWEEPS_PER_TRIAL = 16
_NEWTON_STEPS = 2
_MOMENTUM = 0.7


@record()
class _Batch(NamedTuple):
    """Scratch for states of one front, laid out so that the loops over them use SIMD."""

    drifts: FloatArray
    """The drift of the values under each queue's service, and last under the arrivals."""
    raises: FloatArray
    residuals: FloatArray
    rates: FloatArray
    best_drifts: FloatArray
    best_rates: FloatArray

    def load(self, cut: TruncatedNetwork, values: FloatArray, first: int, count: int) -> None:
        here = values[first : first + count]
        for option in range(len(cut.option_rates)):
            drifts, rate = self.drifts[option], cut.option_rates[option]
            for k in range(count):
                drifts[k] = -rate * here[k]
        for event in range(len(cut.rates)):
            drifts, rate = self.drifts[cut.sources[event]], cut.rates[event]
            successors = cut.successors[event, first : first + count]
            for k in range(count):
                drifts[k] += rate * values[successors[k]]
        for k in range(count):
            self.raises[k] = 0.0

    def decide(self, cut: TruncatedNetwork, first: int, count: int) -> None:
        """Each state's residual if its value alone were raised, and its rate of leaving."""
        costs = cut.costs[first : first + count]
        drifts, rate = self.drifts[-1], cut.option_rates[-1]
        for k in range(count):
            self.residuals[k] = costs[k] + drifts[k] - rate * self.raises[k]
            self.rates[k] = rate
        for server in range(len(cut.server_starts) - 1):
            for k in range(count):
                self.best_drifts[k] = self.best_rates[k] = 0.0
            for slot in range(cut.server_starts[server], cut.server_starts[server + 1]):
                drifts, rate = self.drifts[cut.served[slot]], cut.option_rates[cut.served[slot]]
                for k in range(count):
                    drift = drifts[k] - rate * self.raises[k]
                    is_better = drift < self.best_drifts[k]
                    self.best_rates[k] = rate if is_better else self.best_rates[k]
                    self.best_drifts[k] = drift if is_better else self.best_drifts[k]
            for k in range(count):
                self.residuals[k] += self.best_drifts[k]
                self.rates[k] += self.best_rates[k]


@kernel
def _fill_rim(cut: TruncatedNetwork, values: FloatArray) -> None:
    for state in range(len(cut.deletions)):
        highest = -np.inf
        for fewer in cut.deletions[state]:
            highest = max(highest, values[fewer])
        values[len(cut.costs) + state] = highest


@kernel
def _sweep(
    cut: TruncatedNetwork, values: FloatArray, starts: IntArray, batch: _Batch, gain: float
) -> None:
    """Give each state in turn the value at which its residual is `gain`."""
    for number in range(len(starts) - 1):
        first, count = starts[number], starts[number + 1] - starts[number]
        batch.load(cut, values, first, count)
        for _ in range(_NEWTON_STEPS):
            batch.decide(cut, first, count)
            for k in range(count):
                batch.raises[k] += (batch.residuals[k] - gain) / batch.rates[k]
        here = values[first : first + count]
        for k in range(count):
            here[k] += batch.raises[k]


@kernel
def _residual_range(
    cut: TruncatedNetwork, values: FloatArray, starts: IntArray, batch: _Batch
) -> tuple[float, float]:
    least, greatest = np.inf, -np.inf
    for number in range(len(starts) - 1):
        first, count = starts[number], starts[number + 1] - starts[number]
        batch.load(cut, values, first, count)
        batch.decide(cut, first, count)
        for k in range(count):
            least, greatest = min(least, batch.residuals[k]), max(greatest, batch.residuals[k])
    return least, greatest


class _Sharing:
    """Whether to share fronts among cores, which changes no result.

    The cores wait for each other at every front, so on a busy machine one alone is faster.
    """

    def __init__(self) -> None:
        self._seconds = {True: 0.0, False: 0.0}
        self._sweeps = 0

    @contextmanager
    def timed_choice(self) -> Iterator[bool]:
        self._sweeps += 1
        is_trial = self._sweeps % _SWEEPS_PER_TRIAL == 0
        shared = (self._seconds[True] <= self._seconds[False]) != is_trial
        began = time.perf_counter()
        yield shared
        self._seconds[shared] = (self._seconds[shared] + time.perf_counter() - began) / 2


class ValueIteration:
    """Sweeps run from the empty state outward, so a service mostly finds a fresh value.

    One sweep then looks ahead by a whole time between arrivals, however fast the clock is.
    """

    def __init__(self, region: StateRegion, cut: TruncatedNetwork, values: FloatArray) -> None:
        self._cut, self.values = cut, values
        self._inside = self.values[: len(cut.costs)]
        self._before = self._inside.copy()
        self._width = np.inf
        self._sharing = _Sharing()
        self._arrivals = np.flatnonzero(cut.sources < 0)
        fronts = region.front_starts[:-1].tolist()
        batches = [first for start, end in pairwise(fronts) for first in range(start, end, _BATCH)]
        self._starts = np.array([*batches, fronts[-1]])
        # A wide front is shared among the cores. The narrow ones between two take one call.
        edges = pairwise(np.searchsorted(self._starts, fronts).tolist())
        wide = {(first, end) for first, end in edges if end - first >= 2 * _BATCHES_PER_CORE}
        self._runs = [
            (self._starts[first : end + 1], (first, end) in wide)
            for first, end in pairwise(sorted({0, len(batches)}.union(*wide)))
        ]

    def _run(
        self, work: Callable[..., Any], starts: IntArray, shared: bool, *arguments: float
    ) -> list[Any]:
        def piece(part: slice) -> Any:
            batch = _Batch(np.empty((len(self._cut.option_rates), _BATCH)), *np.empty((5, _BATCH)))
            return work(
                self._cut, self.values, starts[part.start : part.stop + 1], batch, *arguments
            )

        return in_parallel(piece, len(starts) - 1, _BATCHES_PER_CORE if shared else len(starts))

    def sweep(self) -> None:
        cut, values = self._cut, self.values
        _fill_rim(cut, values)
        # The empty state's residual stands in for the gain, which keeps its value where it is.
        gain = cut.rates[self._arrivals] @ (values[cut.successors[self._arrivals, 0]] - values[0])
        with self._sharing.timed_choice() as shared:
            for starts, is_wide in self._runs:
                self._run(_sweep, starts, shared and is_wide, gain)

    def bracket(self) -> tuple[float, float]:
        """The least residual, less an allowance for rounding, and the greatest."""
        size = np.maximum(self._inside.max(), -self._inside.min()) + self._cut.costs.max()
        if not np.isfinite(size):
            return -np.inf, np.inf
        _fill_rim(self._cut, self.values)
        ranges = self._run(_residual_range, self._starts, True)
        return float(np.min(ranges) - ROUNDING * size), float(np.max(ranges))

    def extrapolate(self, width: float) -> None:
        """Go on in the direction taken since the last call, unless the bracket has widened."""
        momentum = _MOMENTUM if width < self._width else 0.0
        self._width = width
        # In place, since the arrays may fill most of the memory allowed.
        self._before -= self._inside
        self._before *= momentum
        self._inside -= self._before
        self._before += self._inside
