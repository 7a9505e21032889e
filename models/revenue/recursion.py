"""The dynamic program of a few legs, which earn only their shares of the fares.

A table has one more level below 0 on every leg, with a hugely negative value. So a sale is a
fixed step back through the flat table, and no loop has to ask whether seats are left.

With a smoothing s > 0, a sale that gains z is accepted with chance a = (z + s) / 2s, cut to
[0, 1], and counts a(z + s − sa). That is differentiable, and never below max(z, 0).
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lpadp.models.revenue.prices import LegTable, strides_of
from lpadp.runtime import (
    BoolArray,
    Budget,
    FloatArray,
    IntArray,
    in_parallel,
    inlined,
    kernel,
    kernel_ready,
)

if TYPE_CHECKING:
    from lpadp.models.revenue.network import NetworkRevenue

_OVERSOLD = -1e200
_BLOCK = 1024
"""Cells that stay in the fastest cache while every itinerary passes over them."""
_CELLS_PER_CORE = 1 << 16
_NEGLIGIBLE_CHANCE = 1e-14
"""Dropping less likely states keeps clear of subnormal numbers, which are slow."""


class _Recursion(NamedTuple):
    is_state: BoolArray
    first_state: int
    steps: IntArray
    """How far back in the table each itinerary's sale leads."""
    probabilities: FloatArray
    fares: FloatArray
    smoothing: float


@inlined
def _acceptance(raised_gain: float, slope: float) -> float:
    chance = raised_gain * slope
    chance = chance if chance > 0 else 0.0
    return chance if chance < 1 else 1.0


@inlined
def _add_gains(
    out: FloatArray,
    kept: FloatArray,
    sold: FloatArray,
    chance: float,
    fare: float,
    smoothing: float,
) -> None:
    if smoothing == 0:
        for cell in range(len(out)):
            gain = fare + sold[cell] - kept[cell]
            out[cell] += chance * (gain if gain > 0 else 0.0)
    else:
        slope = 0.5 / smoothing
        for cell in range(len(out)):
            raised = fare + smoothing + sold[cell] - kept[cell]
            accepted = _acceptance(raised, slope)
            out[cell] += chance * accepted * (raised - smoothing * accepted)


@kernel
def _back_up(
    recursion: _Recursion,
    tables: FloatArray,
    rows: IntArray,
    earliest: int,
    latest: int,
    first: int,
    end: int,
) -> None:
    """Fill cells `first` to `end` for t from `latest` down. Time t is in tables[rows[t]]."""
    for t in range(latest, earliest - 1, -1):
        now, later = tables[rows[t]], tables[rows[t + 1]]
        for low in range(max(first, recursion.first_state), end, _BLOCK):
            high = min(low + _BLOCK, end)
            out, kept, is_state = now[low:high], later[low:high], recursion.is_state[low:high]
            for cell in range(len(out)):
                out[cell] = kept[cell]
            for j, step in enumerate(recursion.steps):
                chance, fare = recursion.probabilities[t, j], recursion.fares[t, j]
                if chance > 0:
                    sold = later[low - step : high - step]
                    _add_gains(out, kept, sold, chance, fare, recursion.smoothing)
            for cell in range(len(out)):
                out[cell] = out[cell] if is_state[cell] else _OVERSOLD


@kernel
def _count_sales(
    recursion: _Recursion, tables: FloatArray, work: FloatArray, sales: FloatArray
) -> None:
    """Carry the distribution of the state forward from a full last cell. `work` is 3 rows of 0."""
    first, slope = recursion.first_state, 0.5 / recursion.smoothing
    now, following, flow = work[0, first:], work[1, first:], work[2, first:]
    following[-1] = 1.0
    for t in range(len(sales)):
        kept = tables[t + 1, first:]
        for cell in range(len(now)):
            now[cell] = following[cell] if following[cell] > _NEGLIGIBLE_CHANCE else 0.0
            following[cell] = now[cell]
        for j, step in enumerate(recursion.steps):
            chance = recursion.probabilities[t, j]
            raised_fare = recursion.fares[t, j] + recursion.smoothing
            sold, arrivals = tables[t + 1, first - step :], work[1, first - step :]
            total = 0.0
            for cell in range(len(now)):
                accepted = _acceptance(raised_fare + sold[cell] - kept[cell], slope)
                flow[cell] = chance * accepted * now[cell]
                following[cell] -= flow[cell]
                total += flow[cell]
            for cell in range(len(now)):
                arrivals[cell] += flow[cell]
            sales[t, j] = total


def cells_by_leg(model: "NetworkRevenue") -> IntArray:
    """The length of each leg's axis. Seats beyond one for each period change nothing."""
    return np.minimum(model.capacities, model.periods) + 2


class Subnetwork:
    """`shares` is (periods, uses): the part of a fare that goes to each of `model.uses`."""

    def __init__(self, model: "NetworkRevenue", legs: Sequence[int]) -> None:
        self.legs = list(legs)
        self.uses = np.flatnonzero(np.isin(model.uses[1], self.legs))
        itineraries, self._use_start = np.unique(model.uses[0][self.uses], return_index=True)
        self._shape = cells_by_leg(model)[self.legs].tolist()
        self._states = (slice(1, None),) * len(self.legs)
        self._strides = strides_of(self._shape)
        self._steps = self._strides @ model.incidence[self.legs][:, itineraries]
        self._probabilities = kernel_ready(model.probabilities[:, itineraries], np.float64)
        self._times = np.arange(model.periods + 1)
        self.cells: int = math.prod(self._shape)
        self.work: int = self.cells * (int(np.count_nonzero(self._probabilities)) + model.periods)
        """The cell updates in one solve."""

    def _recursion(self, shares: FloatArray, smoothing: float) -> _Recursion:
        is_state = np.zeros(self._shape, np.bool_)
        is_state[self._states] = True
        fares = shares[:, self.uses]
        if len(self._use_start) < len(self.uses):
            fares = np.add.reduceat(fares, self._use_start, axis=1)
        return _Recursion(
            is_state.ravel(),
            int(self._strides.sum()),
            self._steps,
            self._probabilities,
            kernel_ready(fares, np.float64),
            smoothing,
        )

    def _solve(self, recursion: _Recursion, rows: IntArray, budget: Budget | None) -> FloatArray:
        tables = np.tile(np.where(recursion.is_state, 0.0, _OVERSOLD), (rows.max() + 1, 1))
        # Cores can share a table only within a period, and a call must be short enough to stop.
        stride = 1 if self.cells > _CELLS_PER_CORE else 16 * _CELLS_PER_CORE // self.cells
        for latest in range(len(self._probabilities) - 1, -1, -stride):
            if budget is not None:
                budget.check()

            def work(cells: slice, latest: int = latest) -> None:
                earliest = max(latest - stride + 1, 0)
                _back_up(recursion, tables, rows, earliest, latest, cells.start, cells.stop)

            in_parallel(work, self.cells, _CELLS_PER_CORE)
        return tables

    def revenue(self, shares: FloatArray, budget: Budget) -> float:
        """The best expected revenue from the start. It keeps two periods in memory."""
        return float(self._solve(self._recursion(shares, 0.0), self._times % 2, budget)[0, -1])

    def values(
        self, shares: FloatArray, budget: Budget | None = None, times: IntArray | None = None
    ) -> LegTable:
        """The best expected revenue to come, at `times` or at all of them."""
        kept = self._times if times is None else times
        rows = len(kept) + self._times % 2
        rows[kept] = np.arange(len(kept))
        tables = self._solve(self._recursion(shares, 0.0), rows, budget)[: len(kept)]
        return LegTable(self.legs, kept, tables.reshape(-1, *self._shape)[:, *self._states])

    def smoothed(
        self, shares: FloatArray, smoothing: float, budget: Budget
    ) -> tuple[float, FloatArray]:
        """The smoothed revenue, and its derivative by each fare: the expected sales."""
        recursion = self._recursion(shares, smoothing)
        tables = self._solve(recursion, self._times, budget)
        sales = np.empty_like(self._probabilities)
        _count_sales(recursion, tables, np.zeros((3, self.cells)), sales)
        return float(tables[0, -1]), sales
