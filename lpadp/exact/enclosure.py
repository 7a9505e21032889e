"""Policy iteration that proves an interval for each state, where one residual for all cannot.

That is so where values differ by many orders of magnitude, and where a chain mixes slowly. Values
leave each option an excess, c + P v − v, and the problem with those excesses as its costs has the
error of v as its value. Solved with excesses lowered by their rounding, it gives a lower bound. The
policy evaluated with raised ones gives an upper bound. Both are checked against the equations.
Where floats have too few digits for that, the same is done in decimals.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lpadp.exact import markov
from lpadp.exact.elimination import Numbers, with_digits
from lpadp.exact.equations import CORRECTION, Effort, Equations, Evaluated, Exhausted, Unproved
from lpadp.exact.graph import Graph, flattened
from lpadp.exact.iteration import ROUNDING, Answer, require_finite
from lpadp.exact.table import Table
from lpadp.runtime.arrays import FloatArray, IntArray

_DIGITS = 0, 40, 120, 360, 1080, 3240
"""0 stands for floats."""
_CORRECTIONS, _SLIGHT = 4, 1e-9
_TIED_ROUNDS = 200
_FLAT = 1e-12
"""Values that differ by at most this share lie on one plateau."""
_CLEAR = 1000
"""An improvement this many times its rounding is beyond doubt."""


class Enclosure(NamedTuple):
    """Each state's optimal value or gain, and the policy's own, lie within its error of its figure.

    The error is infinite where nothing could be proved.
    """

    options: IntArray
    figures: FloatArray
    errors: FloatArray

    def is_close(self, effort: Effort) -> bool:
        return bool((self.errors <= effort.allowed(self.figures)).all())


def _improved(equations: Equations, options: IntArray, excess: Numbers, tie: Numbers) -> IntArray:
    """The current choice wins a tie, or the iteration may cycle."""
    best = equations.table.least(np.where(equations.available, excess + tie, np.inf))
    return np.where((excess + tie)[best] < (excess - tie)[options], best, options)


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
    while True:
        equations.effort.start_round()
        now = _evaluated(equations, better)
        options[:] = now.options
        if (key := hash(options.tobytes())) in seen:
            raise Unproved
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
    noise += CORRECTION * smaller.blur(given)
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
    noise += numbers(CORRECTION) * equations.blur(now)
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
    if (below := _below_plateaus(equations, now, room, allowed, doubts)) is not None:
        yield down_to(below)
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
    options, found = options.copy(), None
    floor, doubts = np.full(len(options), floor), np.full(len(equations.available), doubts)
    for digits in _DIGITS:
        try:
            with with_digits(digits or 1):
                equations.use(digits)
                attempts = _enclosures(equations, options, floor, doubts)
                found = next(attempts)
                found = next(attempts)
            break
        except (Unproved, markov.TooSlow):
            continue
        except Exhausted:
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


def polish(table: Table, discount: float, effort: Effort, answer: Answer) -> Answer:
    """Finish a solve of discounted or total cost, from the answer's policy."""
    options = table.options_of(answer.actions)
    with effort.on(answer):
        found = enclose(Equations(table, discount, effort), options, _floor(table, discount))
        if found is not None:
            answer.values, answer.actions = found.figures, table.option_actions(found.options)
            answer.prove(found.errors if np.isfinite(found.errors).all() else None)
        if found is not None and found.is_close(effort):
            answer.status = "solved"
        else:
            effort.check()
    return answer
