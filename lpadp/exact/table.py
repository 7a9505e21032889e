"""A finite problem whose transition matrix is stored."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

from lpadp.exact.iteration import Backup, Choices, FiniteProblem, Successors, typical_cost
from lpadp.mdp.kinds.tabular import sparse_rows, stochastic
from lpadp.runtime.arrays import FloatArray, IndexArray, IntArray
from lpadp.runtime.compiled import Record, inlined, kernel, record, signed
from lpadp.runtime.intrinsics import short_loop
from lpadp.runtime.threads import in_parallel

_ENTRIES_PER_THREAD = 120_000
_SHORT_ROW = 32
"""Reading a row this short costs less than a mispredicted test of whether to read it."""
_AHEAD, _CACHED_ENTRIES = 24, 1_500_000


@inlined
def _expectation(rows: Record, row: int, values: FloatArray) -> float:
    """Dividing by the row's own sum removes its rounding, which 1 / (1 − discount) would grow."""
    first, end = rows.span(row)
    total = mass = 0.0
    for entry in range(first, end):
        total += rows.entries[entry] * values[rows.column(first, entry)]
        mass += rows.entries[entry]
    return total / mass


@inlined
def _best(
    rows: Record,
    costs: FloatArray,
    first: int,
    end: int,
    values: FloatArray,
    discount: float,
    floor: float,
) -> tuple[float, int]:
    """No option scores less than its cost plus `floor`, so many rows need not be read."""
    least, best = np.inf, first
    for option in range(first, end):
        if costs[option] < np.inf and (floor == -np.inf or costs[option] + floor < least):
            score = costs[option]
            if discount:
                score += discount * _expectation(rows, option, values)
            best = option if score < least else best
            least = min(least, score)
    return least, signed(best) - signed(first)


@kernel
def _backup(
    rows: Record,
    starts: IndexArray,
    costs: FloatArray,
    values: FloatArray,
    own: FloatArray,
    discount: float,
    floor: float,
    residual: FloatArray,
    choices: Choices,
    first: int,
    end: int,
) -> tuple[float, float, float, float, int]:
    low, high, least, most, changed = np.inf, -np.inf, np.inf, -np.inf, 0
    for state in range(np.uint64(first), np.uint64(end)):
        last = starts[state + np.uint64(1)]
        score, choice = _best(rows, costs, starts[state], last, values, discount, floor)
        residual[state] = excess = score - own[state]
        changed += choice != choices[state, 0]
        choices[state, 0] = choice
        low, high = min(low, excess), max(high, excess)
        least, most = min(least, own[state]), max(most, own[state])
    return low, high, least, most, changed


@kernel
def _relax(
    rows: Record,
    starts: IndexArray,
    costs: FloatArray,
    values: FloatArray,
    discount: float,
    gain: float,
    first: int,
    end: int,
    step: int,
) -> None:
    for state in range(first, end, step):
        options = starts[state], starts[state + 1]
        score = _best(rows, costs, options[0], options[1], values, discount, -np.inf)[0]
        values[state] = min(values[state], score - gain)


@inlined
def _look_ahead(rows: Record, starts: IndexArray, choices: Choices, state: int) -> None:
    ahead = np.uint64(min(signed(state) + _AHEAD, len(choices) - 1))
    rows.prefetch(starts[ahead] + np.uint32(choices[ahead, 0]))


@kernel
def _follow(
    rows: Record,
    starts: IndexArray,
    choices: Choices,
    residual: FloatArray,
    centre: float,
    discount: float,
    share: float,
    values: FloatArray,
    after: FloatArray,
    first: int,
    end: int,
) -> tuple[float, float]:
    low, high = np.inf, -np.inf
    for state in range(np.uint64(first), np.uint64(end)):
        if len(rows.entries) > _CACHED_ENTRIES:
            _look_ahead(rows, starts, choices, state)
        option = starts[state] + np.uint32(choices[state, 0])
        step = residual[state] - centre
        values[state] += share * step
        ahead = discount * (_expectation(rows, option, residual) - centre)
        after[state] = excess = share * ahead + (1 - share) * step
        low, high = min(low, excess), max(high, excess)
    return low, high


@record(Successors)
class _ChosenRows(NamedTuple):
    rows: Record
    starts: IndexArray
    choices: Choices

    def successors(self, state: int, columns: IndexArray, chances: FloatArray) -> int:
        rows = self.rows
        _look_ahead(rows, self.starts, self.choices, state)
        first, end = rows.span(self.starts[state] + np.uint32(self.choices[state, 0]))
        if signed(end - first) <= len(columns):
            mass = 0.0
            for entry in range(first, end):
                short_loop()
                mass += rows.entries[entry]
            scale = 1 / mass
            for entry in range(first, end):
                short_loop()
                columns[entry - first] = rows.column(first, entry)
                chances[entry - first] = scale * rows.entries[entry]
        return signed(end - first)


class OptionTable(FiniteProblem):
    """State s has the options `starts[s]` up to `starts[s + 1]`: rows, with their costs.

    An option that costs +inf is unavailable. `labels` (options, k) are the actions, where these
    are not 0, 1, 2, … The rows have `width` columns, by default one for each state.
    """

    def __init__(
        self,
        rows: Record,
        starts: IndexArray,
        costs: FloatArray,
        labels: IntArray | None = None,
        width: int | None = None,
    ) -> None:
        self.rows, self.starts, self.costs, self.labels = rows, starts, costs, labels
        self.count = len(starts) - 1
        self.width = self.count if width is None else width
        self.row_length = len(rows.entries) / len(costs)
        self._grain = 1 + _ENTRIES_PER_THREAD * self.count // (len(rows.entries) + 4 * len(costs))

    @staticmethod
    def of(matrix: "scipy.sparse.csr_array", owners: IntArray, costs: FloatArray) -> "OptionTable":
        """The table of these rows, given the state of each in rising order."""
        starts = np.searchsorted(owners, np.arange(matrix.shape[1] + 1)).astype(np.uint32)
        return OptionTable(sparse_rows(matrix), starts, costs)

    def with_costs(self, costs: FloatArray) -> "OptionTable":
        return OptionTable(self.rows, self.starts, costs, width=self.width)

    @cached_property
    def matrix(self) -> "scipy.sparse.csr_array":
        return stochastic(self.rows, self.costs, self.width)

    @cached_property
    def owners(self) -> IntArray:
        """The state of each option."""
        return np.repeat(np.arange(self.count), np.diff(self.starts))

    def listed(self) -> "OptionTable":
        return self

    def typical_step(self) -> float:
        return typical_cost(self.costs)

    def options(self, choices: Choices) -> IntArray:
        return self.starts[:-1].astype(np.int64) + choices[:, 0]

    def least(self, scores: FloatArray) -> IntArray:
        """Each state's first option with the least score."""
        lowest = np.minimum.reduceat(scores, self.starts[:-1])
        ties = np.flatnonzero(scores == lowest[self.owners])
        return ties[np.searchsorted(ties, self.starts[:-1])]

    def option_actions(self, options: IntArray) -> IntArray:
        if self.labels is None:
            return (options - self.starts[self.owners[options]]).reshape(-1, 1)
        return self.labels[options]

    def options_of(self, actions: IntArray) -> IntArray:
        """The option behind each state's action (n, k)."""
        every = self.option_actions(np.arange(len(self.costs)))
        return self.least((every != actions[self.owners]).sum(axis=1, dtype=np.float64))

    def actions(self, choices: Choices) -> IntArray:
        if self.labels is None:
            return choices.astype(np.int64)
        return self.labels[self.options(choices)]

    def chain(self, choices: Choices) -> Record:
        return _ChosenRows(self.rows, self.starts, choices)

    def backup(
        self,
        values: FloatArray,
        own: FloatArray,
        discount: float,
        residual: FloatArray,
        choices: Choices,
    ) -> Backup:
        screen = discount and self.row_length > _SHORT_ROW
        floor = discount * float(values[values.argmin()]) if screen else -np.inf
        given = self.rows, self.starts, self.costs, values, own, discount, floor, residual, choices
        return Backup.merged(
            in_parallel(
                lambda part: _backup(*given, part.start, part.stop), self.count, self._grain
            )
        )

    def relax(self, values: FloatArray, discount: float, gain: float, forward: bool) -> None:
        """One Gauss–Seidel pass of v ← min(v, Tv − gain), which carries good news far."""
        stride = 100 * self._grain
        given = self.rows, self.starts, self.costs, values, discount, gain
        for done in range(0, self.count, stride):
            end, last = min(done + stride, self.count), self.count - 1
            _relax(*given, *((done, end, 1) if forward else (last - done, last - end, -1)))

    def follow(
        self,
        choices: Choices,
        residual: FloatArray,
        centre: float,
        discount: float,
        share: float,
        values: FloatArray,
        after: FloatArray,
    ) -> tuple[float, float]:
        """Add share × (residual − centre) to the values: one step under a fixed policy.

        Write that policy's new residual, less the centre, to `after`, and return its range.
        """
        given = self.rows, self.starts, choices, residual, centre, discount, share, values, after
        grain = 1 + int(_ENTRIES_PER_THREAD / (self.row_length + 4))
        pieces = in_parallel(lambda part: _follow(*given, part.start, part.stop), self.count, grain)
        lows, highs = zip(*pieces, strict=True)
        return min(lows), max(highs)
