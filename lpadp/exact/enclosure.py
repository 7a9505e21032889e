"""Policy iteration that proves an interval for each state, where one residual for all cannot.

That is so where values differ by many orders of magnitude, and where a chain mixes slowly. Values
leave each option an excess, c + P v − v, and the problem with those excesses as its costs has the
error of v as its value. Solved with excesses lowered by their rounding, it gives a lower bound. The
policy evaluated with raised ones gives an upper bound. Both are checked against the equations.
Where floats have too few digits for that, the same is done in decimals.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lpadp.exact import markov
from lpadp.exact.elimination import (
    MOST_WORK,
    Elimination,
    Numbers,
    cheap_order,
    decimals,
    with_digits,
)
from lpadp.exact.graph import Graph
from lpadp.exact.iteration import ROUNDING, Answer, Limits, require_finite
from lpadp.exact.table import Table
from lpadp.exact.tolerance import typical_cost
from lpadp.mdp.arrays import BoolArray, FloatArray, IntArray

_DIGITS = 0, 40, 120, 360, 1080, 3240
"""0 stands for floats."""
_CORRECTION = 1e-5
"""An error that is worth proving is below this share of a value, and so is its rounding."""
_TIED_ROUNDS = 200
_CLEAR = 1000
"""An improvement this many times its rounding is beyond doubt."""
_WORK = 8 * MOST_WORK

Solver = Callable[[Numbers], Numbers]


class _Unproved(Exception):
    """The arithmetic has too few digits."""


class _Exhausted(Exception):
    """The rounds or the work that a solve may take have run out."""


class Enclosure(NamedTuple):
    """Each state's optimal value or gain, and the policy's own, lie within its error of its figure.

    The error is infinite where nothing could be proved.
    """

    options: IntArray
    figures: FloatArray
    errors: FloatArray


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
            raise _Exhausted
        self.rounds += 1

    def allowed(self, figures: FloatArray) -> FloatArray:
        """The error that the tolerance leaves on each side of each figure."""
        return self.limits.tol / 2 * np.maximum(np.abs(figures), self.unit)

    def is_met(self, found: Enclosure) -> bool:
        return bool((found.errors <= self.allowed(found.figures)).all())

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


class _Evaluated(NamedTuple):
    options: IntArray
    values: Numbers
    gains: Numbers
    """0 where there are none."""


class Equations:
    """Bellman's, under a discount. With none, state 0 is the end, which a policy must reach."""

    def __init__(self, table: Table, discount: float, effort: Effort) -> None:
        self.table, self.effort, self._discount = table, effort, discount
        self.available = table.costs < np.inf
        matrix = table.matrix
        self._rows = np.repeat(np.arange(len(table.costs)), np.diff(matrix.indptr))
        moving = matrix.indices != table.owners[self._rows]
        self._rows, self._targets = self._rows[moving], matrix.indices[moving]
        self._moves = discount * matrix.data[moving]

    def use(self, digits: int) -> None:
        self.digits, self._last = digits, None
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

    def excess(self, costs: Numbers, given: _Evaluated) -> tuple[Numbers, Numbers]:
        """Each option's c + P v − v − g, summed over differences of v, and a limit on its error."""
        own, gains = given.values[self.table.owners], given.gains[self.table.owners]
        rises = self._chances * (given.values[self._targets] - own[self._rows])
        self.effort.work -= 4 * len(rises) * self._pace
        terms = abs(costs), self._sums(abs(rises)), self._stopping * abs(own), abs(gains)
        noise: Any = sum(self.rounding * term for term in terms)
        return costs - gains + self._sums(rises) - self._stopping * own, noise

    def blur(self, given: _Evaluated) -> Numbers:
        """How far rounding the values themselves moves each option's excess."""
        sizes = self.rounding * (abs(given.values) + self.numbers(self.effort.unit))
        return (self._moving + self._stopping) * sizes[self.table.owners]

    @property
    def _pace(self) -> float:
        return self.digits and 1 + (self.digits / 150) ** 2

    def _solver(self, options: IntArray, inside: BoolArray) -> Solver:
        """For the policy's total until it leaves these states. Elsewhere that is 0."""
        effort = self.effort
        rows = self._discount * self.table.matrix[options[inside]]
        leaving = 1 - self._discount + rows @ (~inside).astype(float)
        system = markov.System(rows[:, inside], leaving, effort.limits.budget)
        if self.digits:
            most = min(MOST_WORK, effort.work / self._pace)
            if (order := cheap_order(system.moves, most, effort.check)) is None:
                raise _Exhausted
            effort.work -= order.work * self._pace
            outside = self._sums(np.where(inside[self._targets], 0, self._chances))
            leaving = self._stopping + outside[options[inside]]
            factors = Elimination(system.moves, leaving, order, effort.check)

        def solve(given: Numbers) -> Numbers:
            x = self.numbers(np.zeros(len(given)))
            if self.digits:
                x[inside] = factors.solve(given[inside])
            else:
                floor = min(_CORRECTION * effort.unit / 1000, np.abs(given).max())
                x[inside] = system.refined(given[inside], floor=floor)
            return np.asarray(x)

        return solve

    def _prepared(self, options: IntArray) -> Any:
        if self._last is None or not np.array_equal(self._last[0], options):
            self._last: Any = None  # Its memory goes before the next one's comes.
            self._last = options, self._prepare(options)
        return self._last[1]

    def _prepare(self, options: IntArray) -> Any:
        inside = self.binding()
        if self._discount == 1 and not markov.reaching(self.table.matrix[options], ~inside).all():
            raise _Unproved
        return self._solver(options, inside)

    def evaluate(self, costs: Numbers, options: IntArray) -> _Evaluated:
        values = self._prepared(options)(costs[options])
        return _Evaluated(options, values, 0 * values)

    def relaxed(self, given: _Evaluated) -> _Evaluated:
        """Gauss–Seidel passes carry an improvement far, where a round moves it by one step."""
        values = given.values.copy()
        for forward in True, False:
            self.table.relax(values, self._discount, 0.0, forward)
        return given._replace(values=values)

    def figures(self, given: _Evaluated) -> Numbers:
        return given.values

    def binding(self) -> BoolArray:
        """The states that have an equation."""
        return np.arange(self.table.count) >= (self._discount == 1)


class GainEquations(Equations):
    """Under average cost, for separate `components`, in each of which all states can meet."""

    def __init__(self, table: Table, components: IntArray, effort: Effort) -> None:
        super().__init__(table, 1.0, effort)
        self._components = components

    def _prepare(self, options: IntArray) -> Any:
        chain = markov.Chain(self.table.matrix[options], self.effort.limits.budget)
        inside = self.binding()
        inside[chain.anchors] = False
        solve = self._solver(options, inside)

        def per_cycle(figures: Numbers) -> tuple[Numbers, Numbers]:
            """The totals until an anchor: from each anchor, and from each other state."""
            totals = solve(figures[options])
            excess = self.excess(figures, _Evaluated(options, totals, 0 * totals))[0]
            return excess[options[chain.anchors]], totals

        return chain, per_cycle, per_cycle(0 * self.costs + 1)

    def evaluate(self, costs: Numbers, options: IntArray) -> _Evaluated:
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
            return _Evaluated(options, totals - gains * steps, gains)
        worse = np.zeros(len(options), np.bool_)
        worse[np.delete(chain.anchors, best)] = True
        astray = markov.reaching(chain.moves, worse)
        routes = Graph(self.table).routes(~astray, self.available)
        return self.evaluate(costs, np.where(astray, routes, options))

    def relaxed(self, given: _Evaluated) -> _Evaluated:
        return given

    def figures(self, given: _Evaluated) -> Numbers:
        return given.gains

    def binding(self) -> BoolArray:
        return np.ones(self.table.count, np.bool_)


def _improved(equations: Equations, options: IntArray, excess: Numbers, tie: Numbers) -> IntArray:
    """The current choice wins a tie, or the iteration may cycle."""
    best = equations.table.least(np.where(equations.available, excess + tie, np.inf))
    return np.where((excess + tie)[best] < (excess - tie)[options], best, options)


def _evaluated(equations: Equations, options: IntArray) -> _Evaluated:
    """To the last digit, since errors of the solve would pass for improvements."""
    first = equations.evaluate(equations.costs, options)
    if equations.digits:
        return first
    error = equations.evaluate(equations.excess(equations.costs, first)[0], first.options)
    return _Evaluated(first.options, first.values + error.values, first.gains + error.gains)


def _settle(equations: Equations, options: IntArray) -> _Evaluated:
    """Policy iteration. It keeps in `options` the last policy that it could evaluate."""
    seen, better = set(), options.copy()
    while True:
        equations.effort.start_round()
        now = _evaluated(equations, better)
        options[:] = now.options
        if (key := hash(options.tobytes())) in seen:
            raise _Unproved
        seen.add(key)
        excess, noise = equations.excess(equations.costs, now)
        better = _improved(equations, options, excess, noise + 4 * equations.blur(now))
        if np.array_equal(better, options):
            return now
        if len(seen) > 1 and not equations.digits:
            ahead = equations.relaxed(now)
            excess, noise = equations.excess(equations.costs, ahead)
            better = _improved(equations, better, excess, _CLEAR * (noise + equations.blur(ahead)))


def _above(equations: Equations, options: IntArray, excess: Numbers, noise: Numbers) -> Numbers:
    """How far above the figures the policy's own can lie."""
    error = equations.evaluate(excess + 4 * noise, options)
    left, own_noise = equations.excess(excess + noise, error)
    if not (left + own_noise <= 0)[options][equations.binding()].all():
        raise _Unproved
    return equations.figures(error)


def _below(
    equations: Equations,
    options: IntArray,
    excess: Numbers,
    noise: Numbers,
    room: Numbers,
    allowed: Numbers,
) -> Numbers:
    """How far below the figures the optimum can lie, which is known to be at most `room`."""
    table, seen = equations.table, set()
    while len(seen) < _TIED_ROUNDS and (key := hash(options.tobytes())) not in seen:
        seen.add(key)
        error = equations.evaluate(excess - 4 * noise, options)
        depth = -equations.figures(error)
        if (np.minimum(depth, room) > allowed).any():
            break
        left, own_noise = equations.excess(excess - noise, error)
        scores = np.where(equations.available, left - own_noise, np.inf)
        best = table.least(scores)
        broken = (scores[best] < 0) & (depth < room) & equations.binding()
        if not broken.any():
            return np.asarray(np.minimum(depth, room))
        options = np.where(broken, best, error.options)
        equations.effort.start_round()
    raise _Unproved


def _enclosures(
    equations: Equations, options: IntArray, floor: FloatArray, doubts: FloatArray
) -> Iterator[Enclosure]:
    """First with only the floor for a lower bound, then with a close one."""
    now, effort, numbers = _settle(equations, options), equations.effort, equations.numbers
    excess, noise = equations.excess(equations.costs, now)
    noise += numbers(_CORRECTION) * equations.blur(now)
    exact = equations.figures(now)
    figures = require_finite(exact.astype(np.float64))
    # The chances are rounded, and so are the figures that are handed on.
    last_digits = ROUNDING * np.sqrt(len(figures)) * np.abs(figures)
    allowed = numbers(np.maximum(effort.allowed(figures), ROUNDING * effort.unit + last_digits))
    above = _above(equations, now.options, excess + numbers(doubts), noise)
    if (abs(above) > allowed).any():
        raise _Unproved
    room = exact - numbers(floor)

    def down_to(below: Numbers) -> Enclosure:
        errors = np.maximum(np.maximum(above, below).astype(np.float64), 0)
        return Enclosure(now.options, figures, errors + last_digits)

    yield down_to(room)
    yield down_to(_below(equations, now.options, excess - numbers(doubts), noise, room, allowed))


def enclose(
    equations: Equations,
    options: IntArray,
    floor: FloatArray | float = -np.inf,
    doubts: FloatArray | float = 0.0,
) -> Enclosure | None:
    """Improve on a policy and prove the result, with as many digits as that takes.

    `floor` is known to lie below the values, and no backup lowers it. Each option's cost may be
    wrong by its `doubts`. If the work or the rounds run out, the result is wide, or None.
    """
    effort, options, found = equations.effort, options.copy(), None
    floor, doubts = np.full(len(options), floor), np.full(len(equations.available), doubts)
    for digits in _DIGITS:
        try:
            with with_digits(digits or 1):
                equations.use(digits)
                attempts = _enclosures(equations, options, floor, doubts)
                found = next(attempts)
                found = next(attempts)
            break
        except (_Unproved, markov.TooSlow):
            continue
        except _Exhausted:
            break
        except markov.OutOfTime:
            if found is None:
                raise
            break
    return found


def _floor(table: Table, discount: float) -> FloatArray:
    """No value is below the least of 0 and each option's cost over its chance of ending."""
    going_on, gaining = np.arange(table.count) >= (discount == 1), table.costs < 0
    ending = 1 - discount + (table.matrix @ ~going_on)[gaining]
    with np.errstate(divide="ignore"):
        least = (table.costs[gaining] / ending).min(initial=0)
    return np.where(going_on, least * (1 + ROUNDING), 0.0)


def polish(
    table: Table, discount: float, options: IntArray, limits: Limits, answer: Answer
) -> Answer:
    """Finish a solve of discounted or total cost that has stalled."""
    effort = Effort(limits, typical_cost(table.costs), answer.rounds)
    with effort.on(answer):
        found = enclose(Equations(table, discount, effort), options, _floor(table, discount))
        if found is not None:
            answer.values, answer.actions = found.figures, table.option_actions(found.options)
            answer.prove(found.errors if np.isfinite(found.errors).all() else None)
        if found is not None and effort.is_met(found):
            answer.status = "solved"
        else:
            effort.check()
    return answer
