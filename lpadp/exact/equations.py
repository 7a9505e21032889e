"""Bellman's equations in floats or decimals: a policy's solution, and what it leaves over."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lpadp.exact import markov
from lpadp.exact.elimination import MOST_WORK, Elimination, Numbers, cheap_order, decimals
from lpadp.exact.graph import Graph
from lpadp.exact.iteration import ROUNDING, Answer, Limits
from lpadp.exact.table import Table
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray

CORRECTION = 1e-5
"""An error that is worth proving is below this share of a value, and so is its rounding."""
_SLOW_DISCOUNT = 0.999
_WORK = 8 * MOST_WORK

Solver = Callable[[Numbers], Numbers]


class Unproved(Exception):
    """The arithmetic has too few digits."""


class Exhausted(Exception):
    """The rounds or the work that a solve may take have run out."""


@dataclass
class Effort:
    limits: Limits
    unit: float
    """A typical step's cost."""
    rounds: int
    work: float = _WORK

    def check(self) -> None:
        markov.check_time(self.limits.budget)

    def start_round(self) -> None:
        self.check()
        if self.rounds >= self.limits.rounds or self.work < 0:
            raise Exhausted
        self.rounds += 1

    def allowed(self, figures: FloatArray) -> FloatArray:
        """The error that the tolerance leaves on each side of each figure."""
        return self.limits.tol / 2 * np.maximum(np.abs(figures), self.unit)

    @contextlib.contextmanager
    def on(self, answer: Answer) -> Iterator[None]:
        """Work that may be cut short, which then leaves the answer as it was but for its status."""
        answer.status = "iteration_limit"
        try:
            yield
        except markov.OutOfTime:
            answer.status = "time_limit"
        except KeyboardInterrupt:
            answer.status = "interrupted"
        answer.rounds = self.rounds


class Evaluated(NamedTuple):
    options: IntArray
    values: Numbers
    gains: Numbers
    """0 where there are none."""


class Equations:
    """Bellman's, under a discount. With none, state 0 is the end, which a policy must reach."""

    def __init__(self, table: Table, discount: float, effort: Effort) -> None:
        self.table, self.effort, self._discount = table, effort, discount
        self.has_end = discount == 1
        self.available = table.costs < np.inf
        matrix = table.matrix
        self._rows = np.repeat(np.arange(len(table.costs)), np.diff(matrix.indptr))
        moving = matrix.indices != table.owners[self._rows]
        self._rows, self._targets = self._rows[moving], matrix.indices[moving]
        self._moves = discount * matrix.data[moving]

    def use(self, digits: int) -> None:
        """Work in decimals with this many digits or, for 0, in floats."""
        if digits and 4 * len(self._moves) > MOST_WORK:
            raise Exhausted
        self.digits = digits
        self._last: Any = None
        self.rounding = self.numbers(10.0) ** (3 - digits) if digits else ROUNDING
        self.effort.work -= 4 * len(self._moves) * bool(digits)
        self._chances, self._stopping = self.numbers(self._moves), self.numbers(1 - self._discount)
        self._moving = self._sums(self._chances)
        self.costs = self.numbers(np.where(self.available, self.table.costs, 0.0))

    def numbers(self, figures: Any) -> Any:
        return decimals(figures) if self.digits else figures

    def _sums(self, terms: Numbers) -> Numbers:
        sums: Numbers = np.zeros(len(self.available), terms.dtype)
        np.add.at(sums, self._rows, terms)
        return sums

    def excess(self, costs: Numbers, given: Evaluated) -> tuple[Numbers, Numbers]:
        """Each option's c + P v − v − g, summed over differences of v, and a limit on its error."""
        own, gains = given.values[self.table.owners], given.gains[self.table.owners]
        rises = self._chances * (given.values[self._targets] - own[self._rows])
        self.effort.work -= 4 * len(rises) * self._pace
        terms = abs(costs), self._sums(abs(rises)), self._stopping * abs(own), abs(gains)
        noise: Any = sum(self.rounding * term for term in terms)
        return costs - gains + self._sums(rises) - self._stopping * own, noise

    def blur(self, given: Evaluated) -> Numbers:
        """How far rounding the values themselves moves each option's excess."""
        sizes = self.rounding * (abs(given.values) + self.numbers(self.effort.unit))
        return np.asarray((self._moving + self._stopping) * sizes[self.table.owners])

    @property
    def _pace(self) -> float:
        return self.digits and 1 + (self.digits / 150) ** 2

    def _solver(self, options: IntArray, inside: BoolArray) -> Solver:
        """For the policy's total until it leaves these states. Elsewhere that is 0."""
        effort = self.effort
        rows = self._discount * self.table.matrix[options[inside]]
        leaving = 1 - self._discount + rows @ (~inside).astype(float)
        system = markov.System(rows[:, inside], leaving, effort.limits.budget)
        if self._discount > _SLOW_DISCOUNT:
            system.expect_slow()
        if self.digits:
            most = min(MOST_WORK, effort.work / self._pace)
            if (order := cheap_order(system.moves, most, effort.check)) is None:
                raise Exhausted
            effort.work -= order.work * self._pace
            outside = self._sums(np.where(inside[self._targets], 0, self._chances))
            leaving = self._stopping + outside[options[inside]]
            factors = Elimination(system.moves, leaving, order, effort.check)

        def solve(given: Numbers) -> Numbers:
            x = self.numbers(np.zeros(len(given)))
            if self.digits:
                x[inside] = factors.solve(given[inside])
            else:
                floor = min(CORRECTION * effort.unit / 1000, np.abs(given).max())
                x[inside] = system.refined(given[inside], floor=floor)
            return np.asarray(x)

        return solve

    def _prepared(self, options: IntArray) -> Any:
        if self._last is None or not np.array_equal(self._last[0], options):
            self._last = None  # Its memory goes before the next one's comes.
            self._last = options, self._prepare(options)
        return self._last[1]

    def _prepare(self, options: IntArray) -> Any:
        inside = self.binding()
        if self._discount == 1 and not markov.reaching(self.table.matrix[options], ~inside).all():
            raise Unproved
        return self._solver(options, inside)

    def evaluate(self, costs: Numbers, options: IntArray) -> Evaluated:
        values = self._prepared(options)(costs[options])
        return Evaluated(options, values, 0 * values)

    def relaxed(self, given: Evaluated) -> Evaluated:
        """Gauss–Seidel passes carry an improvement far, where a round moves it by one step."""
        values = given.values.copy()
        for forward in True, False:
            self.table.relax(values, self._discount, 0.0, forward)
        return given._replace(values=values)

    def figures(self, given: Evaluated) -> Numbers:
        return given.values

    def binding(self) -> BoolArray:
        """The states that have an equation."""
        return np.arange(self.table.count) >= (self._discount == 1)


class GainEquations(Equations):
    """Under average cost, for separate `components`, in each of which all states can meet."""

    def __init__(self, table: Table, components: IntArray, effort: Effort) -> None:
        super().__init__(table, 1.0, effort)
        self._components, self.has_end = components, False

    def _prepare(self, options: IntArray) -> Any:
        chain = markov.Chain(self.table.matrix[options], self.effort.limits.budget)
        inside = self.binding()
        inside[chain.anchors] = False
        solve = self._solver(options, inside)

        def per_cycle(figures: Numbers) -> tuple[Numbers, Numbers]:
            """The totals until an anchor: from each anchor, and from each other state."""
            totals = solve(figures[options])
            excess = self.excess(figures, Evaluated(options, totals, 0 * totals))[0]
            return excess[options[chain.anchors]], totals

        return chain, per_cycle, per_cycle(0 * self.costs + 1)

    def evaluate(self, costs: Numbers, options: IntArray) -> Evaluated:
        """A class's gain is the cost of a cycle from its anchor, over the cycle's length.

        A policy with several classes in a component is first made to head for the best.
        """
        chain, per_cycle, (lengths, steps) = self._prepared(options)
        cycles, totals = per_cycle(costs)
        gains = cycles / lengths
        ranking = np.argsort(gains, kind="stable")
        best = ranking[np.unique(self._components[chain.anchors[ranking]], return_index=True)[1]]
        if len(best) == len(gains):
            gains = gains[best][self._components]
            return Evaluated(options, totals - gains * steps, gains)
        worse = np.zeros(len(options), np.bool_)
        worse[np.delete(chain.anchors, best)] = True
        astray = markov.reaching(chain.moves, worse)
        routes = Graph(self.table).routes(~astray, self.available)
        return self.evaluate(costs, np.where(astray, routes, options))

    def relaxed(self, given: Evaluated) -> Evaluated:
        return given

    def figures(self, given: Evaluated) -> Numbers:
        return given.gains

    def binding(self) -> BoolArray:
        return np.ones(self.table.count, np.bool_)
