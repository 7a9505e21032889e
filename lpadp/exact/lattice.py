"""A finite problem on a box, swept straight from the model's dynamics with no stored matrix.

Each part of a decision is minimised on its own. In an event model, neighbours along the last axis
have the same options and moves, so a whole run of them is backed up with vector instructions.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lpadp.exact.iteration import Backup, Choices, FiniteProblem, Successors, typical_cost
from lpadp.exact.numbering import Escape, Space, escape_error
from lpadp.exact.table import OptionTable
from lpadp.exact.tabulate import tabulate
from lpadp.mdp.box import UNBOUNDED
from lpadp.mdp.model import Model
from lpadp.mdp.records import NONE, Dynamics, copy_state, write_option
from lpadp.runtime.arrays import FloatArray, IndexArray, IntArray, scratch
from lpadp.runtime.compiled import Record, kernel, record
from lpadp.runtime.errors import TooLargeError
from lpadp.runtime.time_limits import Budget, OutOfTime

_LONGEST_RUN = 256


@record(Successors)
class _Walker(NamedTuple):
    """One thread's place in the box."""

    dynamics: Record
    box: Record
    t: int
    margin: int
    """States at least this far from both ends of a line behave alike."""
    slope: float
    """The rise in the state's cost along such a run."""
    choices: Choices
    state: IntArray
    target: IntArray
    number: IntArray

    def visit(self, number: int) -> None:
        ahead = number - self.number[0]
        if self.number[0] > NONE and 0 <= ahead <= self.box.upper[-1] + 1 - self.state[-1]:
            self.box.skip(self.state, ahead)
        else:
            self.box.decode(number, self.state)
        self.number[0] = number
        self.dynamics.open(self.state, self.t)

    def run_length(self) -> int:
        level = self.state[-1]
        if level - self.box.lower[-1] < self.margin:
            return 1
        return int(max(min(self.box.upper[-1] - self.margin - level + 1, _LONGEST_RUN), 1))

    def destination(self, outcome: int) -> int:
        copy_state(self.state, self.target)
        self.dynamics.move(self.target, outcome)
        number: int = self.box.find(self.target)
        if number == NONE:
            raise Escape
        return number

    def add_drift(
        self, span: tuple[int, int], values: FloatArray, discount: float, out: FloatArray
    ) -> None:
        """Add discount × Σ chance × (V(next state) − V(state)) for each state of the run."""
        here = np.uint64(self.number[0])
        for outcome in range(span[0], span[1]):
            weight = discount * self.dynamics.chance(self.state, outcome)
            if weight > 0:
                there = np.uint64(self.destination(outcome))
                for k in range(np.uint64(len(out))):
                    out[k] += weight * (values[there + k] - values[here + k])

    def chosen(self, part: int) -> int:
        first = self.dynamics.options(self.state, part)[0]
        return int(first + self.choices[self.number[0], part])

    def successors(self, state: int, columns: IndexArray, chances: FloatArray) -> int:
        self.visit(state)
        dynamics, count = self.dynamics, 0
        for part in range(-1, dynamics.parts()):
            span = dynamics.background() if part < 0 else dynamics.outcomes(self.chosen(part))
            for outcome in range(span[0], span[1]):
                chance = dynamics.chance(self.state, outcome)
                if chance > 0:
                    if count < len(columns):
                        columns[count], chances[count] = self.destination(outcome), chance
                    count += 1
        return count


@kernel
def _backup(
    walker: Record,
    values: FloatArray,
    own: FloatArray,
    discount: float,
    residual: FloatArray,
    first: int,
    end: int,
    scores: FloatArray,
    best: IntArray,
) -> tuple[float, float, float, float, int]:
    dynamics, state, choices = walker.dynamics, walker.state, walker.choices
    low, high, least, most, changed = np.inf, -np.inf, np.inf, -np.inf, 0
    while first < end:
        walker.visit(first)
        run = min(walker.run_length(), end - first)
        total, score, lowest = scores[:run], scores[run : 2 * run], scores[2 * run : 3 * run]
        here, cost = np.uint64(first), dynamics.state_cost(state)
        for k in range(run):
            total[k] = 0.0
        walker.add_drift(dynamics.background(), values, discount, total)
        for part in range(dynamics.parts()):
            for k in range(run):
                lowest[k] = np.inf
            first_option, end_option = dynamics.options(state, part)
            for option in range(first_option, end_option):
                if dynamics.available(state, option):
                    price = dynamics.option_cost(option)
                    for k in range(run):
                        score[k] = price
                    walker.add_drift(dynamics.outcomes(option), values, discount, score)
                    for k in range(run):
                        best[k] = option - first_option if score[k] < lowest[k] else best[k]
                        lowest[k] = min(score[k], lowest[k])
            for k in range(np.uint64(run)):
                total[k] += lowest[k]
                changed += choices[here + k, part] != best[k]
                choices[here + k, part] = best[k]
        # Counted from the line's start, so that where a run begins has no effect on rounding.
        along = state[-1] - walker.box.lower[-1]
        if walker.slope:
            copy_state(state, walker.target)
            walker.target[-1] -= along
            cost = dynamics.state_cost(walker.target)
        for k in range(np.uint64(run)):
            value = own[here + k]
            excess = cost + walker.slope * (along + np.int64(k)) + total[k]
            residual[here + k] = excess = excess + (discount * values[here + k] - value)
            low, high = min(low, excess), max(high, excess)
            least, most = min(least, value), max(most, value)
        first += run
    return low, high, least, most, changed


@kernel
def _label(walker: Record, first: int, end: int, actions: IntArray) -> None:
    dynamics: Dynamics = walker.dynamics
    for number in range(first, end):
        walker.visit(number)
        for part in range(dynamics.parts()):
            write_option(dynamics, walker.state, part, walker.chosen(part), actions[number])


class Lattice(FiniteProblem):
    def __init__(self, model: Model, space: Space, budget: Budget, t: int) -> None:
        self.model, self.space, self._t = model, space, t
        self._table = functools.cache(lambda: tabulate(model, space, budget, t))
        self.count, self.parts, self.row_length = space.count, model.parts, 2 + model.parts
        self._margin, self._slope, self._grain = UNBOUNDED, 0.0, 2000
        if (events := model.as_events()) is not None and events.box.lower[-1] >= 0:
            table = events.table
            along = np.abs(table.deltas[table.coordinates == model.dimension - 1])
            self._margin, self._slope = int(along.max(initial=1)), float(table.unit_costs[-1])
            self._grain = 15_000

    def _walker(self, dynamics: Record, choices: Choices) -> _Walker:
        state, target = (scratch(self.model.dimension, np.int64) for _ in range(2))
        number = scratch(1, np.int64)
        number[0] = NONE
        given = self._t, self._margin, self._slope, choices, state, target, number
        return _Walker(dynamics, self.space.numbers, *given)

    def backup(
        self,
        values: FloatArray,
        own: FloatArray,
        discount: float,
        residual: FloatArray,
        choices: Choices,
    ) -> Backup:
        def work(dynamics: Record, part: slice) -> tuple[float, float, float, float, int]:
            walker = self._walker(dynamics, choices)
            room = scratch(3 * _LONGEST_RUN), scratch(_LONGEST_RUN, np.int64)
            try:
                return _backup(
                    walker, values, own, discount, residual, part.start, part.stop, *room
                )
            except Escape:
                raise escape_error(self.model, walker.state, walker.target) from None

        return Backup.merged(self.model.spread(work, self.count, self._grain))

    def chain(self, choices: Choices) -> Record:
        with self.model.dynamics() as dynamics:
            return self._walker(dynamics, choices)

    def actions(self, choices: Choices) -> IntArray:
        actions = np.empty((self.count, self.model.action_size), np.int64)

        def work(dynamics: Record, part: slice) -> None:
            _label(self._walker(dynamics, choices), part.start, part.stop, actions)

        self.model.spread(work, self.count, self._grain)
        return actions

    def listed(self) -> OptionTable:
        return self._table()

    def typical_step(self) -> float:
        """Each state's least cost will do, unless most of those are 0."""
        zeros, costs = np.zeros(self.count), np.empty(self.count)
        self.backup(zeros, zeros, 0.0, costs, self.no_choices())
        if 2 * np.count_nonzero(costs) < len(costs):
            try:
                costs = self.listed().costs
            except OutOfTime:
                return 0.0  # It loosens no tolerance.
            except TooLargeError:
                pass
        return typical_cost(costs)


Stages = Callable[[int], FiniteProblem]
"""Gives the problem of each period."""


def stages_of(model: Model, spaces: list[Space], budget: Budget, keeps_all: bool = False) -> Stages:
    """Each in the cheapest form to sweep: a box needs no stored matrix."""
    is_stationary = spaces[0] is spaces[-1] and not model.varies_with_time

    @functools.lru_cache(None if keeps_all else 1)
    def built(t: int) -> FiniteProblem:
        if spaces[t].box is not None and model.as_table() is None and model.is_compiled:
            return Lattice(model, spaces[t], budget, t)
        return tabulate(model, spaces[t], budget, t, spaces[min(t + 1, len(spaces) - 1)])

    return lambda t: built(0 if is_stationary else t)
