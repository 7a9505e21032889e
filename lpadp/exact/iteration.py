"""The loop behind every iterative method, what it asks of a problem, and how precise it can be.

It backs up, tests the bound, and takes a step. A problem's states are 0, 1, 2, …
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lpadp.runtime.arrays import FloatArray, IndexArray, IntArray
from lpadp.runtime.compiled import Record
from lpadp.runtime.errors import SolveError
from lpadp.runtime.threads import batches
from lpadp.runtime.time_limits import Budget, Status, until_stopped

if TYPE_CHECKING:
    from lpadp.exact.table import OptionTable

ROUNDING = 8 * float(np.finfo(np.float64).eps)
"""The relative error that is allowed for in one backup."""
_EXPONENTS, _BIAS = 2048, 1023
_GAP = 7
"""Sizes this many powers of 2 apart, with none between, are of different kinds."""
_QUARTILE = 0.25
SHARPER = 2.0**-30
"""Where steps are free, a penalty may pass for typical, so solves aim at this share of it."""

Choices = NDArray[np.int32]
"""(n, parts): each state's options, counted from the first of each part."""

MAX_ENTRIES = 2**31 - 1
_REPORT_SECONDS = 0.25
_DOUBTFUL = 20, 60, 180
"""After so many idle rounds, it asks whether the goal can be met at all."""
_LOST = 12
"""Idle rounds after which a goal finer than rounding is given up."""
_CRAWL = 3000
"""Rounds in which a spread should halve, and one more for every ten states."""

Stop = Status | Literal["stalled"]


def overflow() -> SolveError:
    return SolveError(
        "the values overflow; state the costs in larger units, and rule an action out with a "
        "cost of inf, not a huge one"
    )


def require_finite(figures: FloatArray) -> FloatArray:
    if not np.isfinite(figures).all():
        raise overflow()
    return figures


quiet_overflow = np.errstate(over="ignore", invalid="ignore")
"""Decorates work whose results pass through `require_finite`."""


def is_mostly_free(costs: FloatArray) -> bool:
    return bool(2 * np.count_nonzero(costs == 0) >= np.count_nonzero(costs < np.inf))


def typical_cost(costs: FloatArray) -> float:
    """The lower quartile of the sizes of the costs, rounded down to a power of 2. 0 if all are.

    Zeros do not count. Nor do penalties, however many: these are the sizes above the first gap.
    """
    bits = np.asarray(costs, np.float64).ravel().view(np.int64)
    counts = np.zeros(_EXPONENTS, np.int64)
    for few in batches(len(bits), 1 << 20):
        exponents = (bits[few] >> 52) & (_EXPONENTS - 1)
        counts += np.bincount(exponents, minlength=_EXPONENTS)
    if not len(present := 1 + np.flatnonzero(counts[1:-1])):
        return 0.0
    lowest = present[: 1 + np.argmax(np.diff(present, append=2 * _EXPONENTS) > _GAP)]
    below = np.cumsum(counts[lowest])
    return float(2.0 ** (lowest[np.searchsorted(below, _QUARTILE * below[-1])] - _BIAS))


class Backup(NamedTuple):
    """The ranges of the residual Tv − v and of v, and how many choices changed."""

    low: float
    high: float
    least: float
    most: float
    changed: int

    @staticmethod
    def merged(pieces: Sequence[tuple[float, float, float, float, int]]) -> "Backup":
        if len(pieces) == 1:
            return Backup(*pieces[0])
        low, high, least, most, changed = zip(*pieces, strict=True)
        return Backup(min(low), max(high), min(least), max(most), sum(changed))


class Successors(Protocol):
    """A record that lists the rows of one policy's Markov chain."""

    @abstractmethod
    def successors(self, state: int, columns: IndexArray, chances: FloatArray) -> int:
        """Write the row as far as there is room, and return its length."""

    def diagonal(self, state: int, discount: float, moving: float) -> float:
        """The entry of I − discount·P, given the discounted chance of going elsewhere."""
        return 1 - discount + moving


class FiniteProblem(ABC):
    count: int
    parts: int = 1
    row_length: float
    """About how many successors a state has under one policy."""

    @abstractmethod
    def backup(
        self,
        values: FloatArray,
        own: FloatArray,
        discount: float,
        residual: FloatArray,
        choices: Choices,
    ) -> Backup:
        """Write T(values) − own and the greedy choices."""

    @abstractmethod
    def chain(self, choices: Choices) -> Record:
        """A `Successors` record with scratch of its own."""

    @abstractmethod
    def actions(self, choices: Choices) -> IntArray:
        """The model's actions (n, k) that the choices stand for."""

    @abstractmethod
    def listed(self) -> "OptionTable":
        """The same problem with its matrix stored."""

    @abstractmethod
    def typical_step(self) -> float:
        """A typical step's cost."""

    def no_choices(self) -> Choices:
        return np.zeros((self.count, self.parts), np.int32)


@dataclass(slots=True)
class Goal:
    """When to stop: `allowed(sweep)` is the spread of the residual that proves enough."""

    discount: float
    allowed: Callable[[Backup], float]
    relative: bool = True
    """Whether a constant added to the values makes no difference."""
    is_met: Callable[["BellmanIterate"], bool] = lambda _: False
    """Another proof, for a spread that is still too wide."""

    def centre(self, low: float, high: float) -> float:
        return (low + high) / 2 if self.relative else 0.0

    def spread(self, low: float, high: float) -> float:
        return high - low if self.relative else 2 * max(high, -low)


class BellmanIterate:
    """Values, with the residual Tv − v and the greedy choices of their last backup."""

    def __init__(
        self, problem: FiniteProblem, goal: Goal, values: FloatArray, budget: Budget
    ) -> None:
        self.problem, self.goal, self.values, self.budget = problem, goal, values, budget
        self.residual, self.choices = np.empty(problem.count), problem.no_choices()
        self.rounds = 0
        self.idle = 0
        """Rounds since the spread was at its lowest."""

    def answer(self, stop: Stop) -> "FiniteAnswer":
        """The values and their greedy policy, with nothing proved yet."""
        status = "iteration_limit" if stop == "stalled" else stop
        return FiniteAnswer(self.values, self.problem.actions(self.choices), status, self.rounds)

    def is_blurred(self) -> bool:
        """Whether rounding hides all progress, or will keep the goal out of reach."""
        if self.noise > self.allowed and (self.spread <= 100 * self.noise or self.idle >= _LOST):
            return True
        return self.spread <= self.noise * min(self.idle, 1000) / 4

    def back_up(self) -> None:
        values, goal = self.values, self.goal
        # From zeros, the costs alone decide, which saves a pass over the matrix.
        discount = goal.discount if self.rounds or values.any() else 0.0
        sweep = self.problem.backup(values, values, discount, self.residual, self.choices)
        self.sweep, self.spread = sweep, goal.spread(sweep.low, sweep.high)
        self.centre, self.allowed = goal.centre(sweep.low, sweep.high), goal.allowed(sweep)
        self.noise = ROUNDING * max(sweep.most, -sweep.least, sweep.high, -sweep.low)
        self.rounds += 1
        if not math.isfinite(self.spread):
            raise overflow()


Step = Callable[[BellmanIterate], None]
"""Improves the values. It may overwrite the residual."""


@dataclass(slots=True)
class Limits:
    budget: Budget
    tol: float
    rounds: float = math.inf


@dataclass(slots=True)
class FiniteAnswer:
    """A finite problem's solution, as costs."""

    values: FloatArray
    actions: IntArray
    status: Status
    rounds: int
    error: float | None = None
    """A proved bound on the error of the values or, under average cost, of the gains."""
    gains: FloatArray | None = None
    """One for each state, or one for all."""
    errors: FloatArray | None = None
    """Each state's own bound, where they differ. `error` is the largest."""

    def prove(self, errors: FloatArray | None) -> None:
        self.errors, self.error = errors, None if errors is None else float(errors.max())

    def least_at(self, state: int) -> float | None:
        """A proved lower bound on the state's optimal value or gain."""
        error = self.error if self.errors is None else self.errors[state]
        return None if error is None else float(self.at(state) - error)

    def at(self, state: int) -> float:
        """The state's value or, under average cost, its gain."""
        if self.gains is None:
            return float(self.values[state])
        return float(self.gains[state if len(self.gains) > 1 else 0])


def converge(
    now: BellmanIterate,
    step: Step,
    limits: Limits,
    patience: float = math.inf,
    is_hopeless: Callable[[], bool] = lambda: False,
    crawl: int | None = None,
) -> Stop:
    """Step until the goal is met, or the iteration has stalled.

    It has stalled once rounding hides all progress, after `patience` rounds that neither lower the
    spread nor change the policy, after `crawl` rounds that do not halve it, or if it `is_hopeless`.
    """
    budget, crawl = limits.budget, crawl or _CRAWL + now.problem.count // 10
    lowest, waited, report_at = math.inf, 0.0, _REPORT_SECONDS
    to_halve, halve_by = math.inf, 0
    with until_stopped() as ending:
        while True:
            now.back_up()
            budget.note("Bellman residual", now.spread)
            if now.spread + now.noise <= now.allowed or now.goal.is_met(now):
                return "solved"
            if now.spread < lowest * (1 - 1e-9):
                lowest, waited, now.idle = now.spread, 0.0, 0
            else:
                waited, now.idle = waited + (0.05 if now.sweep.changed else 1), now.idle + 1
            if now.spread < to_halve / 2:
                to_halve, halve_by = now.spread, now.rounds + crawl
            is_stuck = waited > patience or now.rounds > halve_by
            if is_stuck or now.is_blurred() or (now.idle in _DOUBTFUL and is_hopeless()):
                return "stalled"
            if now.rounds >= limits.rounds:
                return "iteration_limit"
            if budget.spent:
                return "time_limit"
            if budget.elapsed > report_at:
                report_at = budget.elapsed + _REPORT_SECONDS
                detail = (
                    f"round {now.rounds}: residual {now.spread:.2g}, to reach {now.allowed:.2g}"
                )
                budget.report("Solving exactly", detail)
            step(now)
    now.back_up()  # Any values will do, even half updated, once the policy matches them.
    return ending.status
