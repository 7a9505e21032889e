"""Policy iteration that proves an interval for each state, where one residual for all cannot.

That is so where values differ by many orders of magnitude, and where a chain mixes slowly. Values
leave each option an excess, c + P v − v, and the problem with those excesses as its costs has the
error of v as its value. Solved with excesses lowered by their rounding, it gives a lower bound. The
policy evaluated with raised ones gives an upper bound. Both are checked against the equations.
Where floats have too few digits for that, the same is done in decimals.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lpadp.exact import markov
from lpadp.exact.elimination import (
    MOST_WORK,
    DecimalFactors,
    Numbers,
    cheap_order,
    decimals,
    with_digits,
)
from lpadp.exact.graph import Graph, flattened
from lpadp.exact.iteration import ROUNDING, FiniteAnswer, Limits, require_finite
from lpadp.exact.table import OptionTable
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray
from lpadp.runtime.time_limits import OutOfTime, until_stopped

_PROVABLE = 1e-5
"""An error that is worth proving is below this share of a value, and so is its rounding."""
_SLOW_DISCOUNT = 0.999
_WORK = 8 * MOST_WORK
_DIGITS = 0, 40, 120, 360, 1080, 3240
"""0 stands for floats."""
_CORRECTIONS = 4
_SLIGHT = 1e-9
"""A correction below this share of the values is the last."""
_TIED_ROUNDS = 200
_FLAT = 1e-12
"""Values that differ by at most this share lie on one plateau."""
_CLEAR = 1000
"""An improvement this many times its rounding is beyond doubt."""

Solver = Callable[[Numbers], Numbers]


class Unproved(Exception):
    """The arithmetic has too few digits."""


class Exhausted(Exception):
    """The rounds or the work that a solve may take have run out."""


@dataclass
class Effort:
    """The rounds that a proof has taken, and the multiplications of decimals left to it."""

    limits: Limits
    unit: float
    """A typical step's cost."""
    rounds: int
    work: float = _WORK

    def start_round(self) -> None:
        self.limits.budget.check()
        if self.rounds >= self.limits.rounds or self.work < 0:
            raise Exhausted
        self.rounds += 1

    def allowed(self, figures: FloatArray) -> FloatArray:
        """The error that the tolerance leaves on each side of each figure."""
        return self.limits.tol / 2 * np.maximum(np.abs(figures), self.unit)

    def finish(self, answer: FiniteAnswer, prove: Callable[[], bool]) -> FiniteAnswer:
        """`prove` improves the answer in place, and says whether it then meets the tolerance."""
        with until_stopped() as ending:
            if not prove():
                self.limits.budget.check()
                ending.status = "iteration_limit"
        answer.status, answer.rounds = ending.status, self.rounds
        return answer


class Evaluated(NamedTuple):
    options: IntArray
    values: Numbers
    gains: Numbers
    """0 where there are none."""


class Equations:
    """Bellman's equations. With no discount, state 0 is the end, which a policy must reach."""

    def __init__(self, table: OptionTable, discount: float, effort: Effort) -> None:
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
        self.effort.work -= 4 * len(self._moves) if digits else 0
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
        self.effort.work -= 4 * len(rises) * self._unit_work
        terms = abs(costs), self._sums(abs(rises)), self._stopping * abs(own), abs(gains)
        noise: Any = sum(self.rounding * term for term in terms)
        return costs - gains + self._sums(rises) - self._stopping * own, noise

    def blur(self, given: Evaluated) -> Numbers:
        """How far rounding the values themselves moves each option's excess."""
        sizes = self.rounding * (abs(given.values) + self.numbers(self.effort.unit))
        return np.asarray((self._moving + self._stopping) * sizes[self.table.owners])

    @property
    def _unit_work(self) -> float:
        """The work in one multiplication. That in floats does not count."""
        return 1 + (self.digits / 150) ** 2 if self.digits else 0

    def _solver(self, options: IntArray, inside: BoolArray) -> Solver:
        """For the policy's total until it leaves these states. Elsewhere that is 0."""
        effort, budget = self.effort, self.effort.limits.budget
        rows = self._discount * self.table.matrix[options[inside]]
        leaving = 1 - self._discount + rows @ (~inside).astype(float)
        system = markov.System(rows[:, inside], leaving, budget)
        if self._discount > _SLOW_DISCOUNT:
            system.expect_slow()
        if self.digits:
            most = min(MOST_WORK, effort.work / self._unit_work)
            if (order := cheap_order(system.moves, most, budget)) is None:
                raise Exhausted
            effort.work -= order.work * self._unit_work
            outside = self._sums(np.where(inside[self._targets], 0, self._chances))
            leaving = self._stopping + outside[options[inside]]
            factors = DecimalFactors(system.moves, leaving, order, budget)

        def solve(given: Numbers) -> Numbers:
            x = self.numbers(np.zeros(len(given)))
            if self.digits:
                x[inside] = factors.solve(given[inside])
            else:
                floor = min(_PROVABLE * effort.unit / 1000, np.abs(given).max())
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


class Enclosure(NamedTuple):
    """Each state's optimal value or gain, and the policy's own, lie within its error of its figure.

    The error is infinite where nothing could be proved.
    """

    options: IntArray
    figures: FloatArray
    errors: FloatArray

    def is_close(self, effort: Effort) -> bool:
        return bool((self.errors <= effort.allowed(self.figures)).all())


def improved(
    table: OptionTable, options: IntArray, allowed: BoolArray, scores: Numbers, tie: Numbers
) -> IntArray:
    """The allowed options of least score. The current one wins a tie, or rounds may cycle."""
    best = table.least(np.where(allowed, scores + tie, np.inf))
    return np.where(allowed[best] & ((scores + tie)[best] < (scores - tie)[options]), best, options)


def _evaluated(equations: Equations, options: IntArray) -> Evaluated:
    """To the last digit, since errors of the solve would pass for improvements."""
    now = equations.evaluate(equations.costs, options)
    for _ in range(0 if equations.digits else _CORRECTIONS):
        error = equations.evaluate(equations.excess(equations.costs, now)[0], now.options)
        now = Evaluated(now.options, now.values + error.values, now.gains + error.gains)
        if (abs(error.values) <= _SLIGHT * (abs(now.values) + equations.effort.unit)).all():
            break
    return now


def _settle(equations: Equations, options: IntArray) -> Evaluated:
    """Policy iteration. It keeps in `options` the last policy that it could evaluate."""
    seen, better = set(), options.copy()
    table, available = equations.table, equations.available
    while True:
        equations.effort.start_round()
        now = _evaluated(equations, better)
        options[:] = now.options
        if (key := hash(options.tobytes())) in seen:
            raise Unproved
        seen.add(key)
        excess, noise = equations.excess(equations.costs, now)
        better = improved(table, options, available, excess, noise + 4 * equations.blur(now))
        if np.array_equal(better, options):
            return now
        if len(seen) > 1 and not equations.digits:
            ahead = equations.relaxed(now)
            excess, noise = equations.excess(equations.costs, ahead)
            tie = _CLEAR * (noise + equations.blur(ahead))
            better = improved(table, better, available, excess, tie)


def _above(equations: Equations, options: IntArray, excess: Numbers, noise: Numbers) -> Numbers:
    """How far above the figures the policy's own can lie."""
    error = equations.evaluate(excess + 4 * noise, options)
    left, own_noise = equations.excess(excess + noise, error)
    if not (left + own_noise <= 0)[options][equations.binding()].all():
        raise Unproved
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
    table, seen = equations.table, set[int]()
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
    raise Unproved


def _below_plateaus(
    equations: Equations, now: Evaluated, room: FloatArray, allowed: FloatArray, doubts: FloatArray
) -> FloatArray | None:
    """`_below`, with each plateau of the values taken as one state. None if that proves nothing.

    Free moves can keep a policy on a plateau for 10⁵⁰ steps, in which any rounding adds up.
    """
    if equations.digits or not equations.has_end:
        return None
    effort, whole = equations.effort, equations.table
    flat = _FLAT * np.maximum(np.abs(now.values), effort.unit)
    table, origins, groups = flattened(whole, now.values, flat)
    if table.count == whole.count or not np.diff(table.starts).all():
        return None

    def least(figures: FloatArray) -> FloatArray:
        lowest = np.full(table.count, np.inf)
        np.minimum.at(lowest, groups, figures)
        return lowest

    values, smaller = least(now.values), Equations(table, 1.0, effort)
    smaller.use(0)
    is_chosen = now.options[whole.owners[origins]] == origins
    options = np.maximum(Graph(table).routes(~smaller.binding(), is_chosen), 0)
    given = Evaluated(options, values, 0 * values)
    excess, noise = smaller.excess(smaller.costs - doubts[origins], given)
    noise += _PROVABLE * smaller.blur(given)
    try:
        depth = _below(
            smaller, options, excess, noise, np.full(table.count, np.inf), least(allowed)
        )
    except (Unproved, markov.TooSlow):
        return None
    return np.minimum(now.values - values[groups] + depth[groups], room)


def _enclosures(
    equations: Equations, options: IntArray, floor: FloatArray, doubts: FloatArray
) -> Iterator[Enclosure]:
    """First with only the floor for a lower bound, then with a close one."""
    now, effort, numbers = _settle(equations, options), equations.effort, equations.numbers
    excess, noise = equations.excess(equations.costs, now)
    noise += numbers(_PROVABLE) * equations.blur(now)
    exact = equations.figures(now)
    figures = require_finite(exact.astype(np.float64))
    # The chances are rounded, and so are the figures that are handed on.
    last_digits = ROUNDING * np.sqrt(len(figures)) * np.abs(figures)
    allowed = numbers(np.maximum(effort.allowed(figures), ROUNDING * effort.unit + last_digits))
    above = _above(equations, now.options, excess + numbers(doubts), noise)
    if (abs(above) > allowed).any():
        raise Unproved
    room = exact - numbers(floor)

    def down_to(below: Numbers) -> Enclosure:
        shift = np.minimum(np.maximum(-below, 0), above)  # Into the interval, if it lies outside.
        errors = np.maximum(np.maximum(above - shift, below + shift).astype(np.float64), 0)
        return Enclosure(now.options, (exact + shift).astype(np.float64), errors + last_digits)

    yield down_to(room)
    if (below := _below_plateaus(equations, now, room, allowed, doubts)) is None:
        below = _below(equations, now.options, excess - numbers(doubts), noise, room, allowed)
    yield down_to(below)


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
    options, found = options.copy(), None
    floor, doubts = np.full(len(options), floor), np.full(len(equations.available), doubts)
    for digits in _DIGITS:
        try:
            with with_digits(digits or 1):
                equations.use(digits)
                for enclosure in _enclosures(equations, options, floor, doubts):
                    found = enclosure
            break
        except (Unproved, markov.TooSlow):
            continue
        except Exhausted:
            break
        except OutOfTime:
            if found is None:
                raise
            break
    return found


def _floor(table: OptionTable, discount: float) -> FloatArray:
    """No value is below the least of 0 and each option's cost over its chance of ending."""
    going_on, gaining = np.arange(table.count) >= (discount == 1), table.costs < 0
    ending = 1 - discount + (table.matrix @ ~going_on)[gaining]
    with np.errstate(divide="ignore"):
        least = (table.costs[gaining] / ending).min(initial=0)
    return np.where(going_on, least * (1 + ROUNDING), 0.0)


def enclose_values(
    table: OptionTable, discount: float, effort: Effort, answer: FiniteAnswer
) -> FiniteAnswer:
    """Finish a solve of discounted or total cost, from the answer's policy."""

    def prove() -> bool:
        options, floor = table.options_of(answer.actions), _floor(table, discount)
        if (found := enclose(Equations(table, discount, effort), options, floor)) is None:
            return False
        answer.values, answer.actions = found.figures, table.option_actions(found.options)
        answer.prove(found.errors if np.isfinite(found.errors).all() else None)
        return found.is_close(effort)

    return effort.finish(answer, prove)
