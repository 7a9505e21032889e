"""Time limits: a call's budget, its reports of progress, and stopping with the best so far."""

import contextlib
import functools
import inspect
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar, cast

from lpadp.runtime.errors import SolveError, positive_number
from lpadp.runtime.interrupts import watching

Function = TypeVar("Function", bound=Callable[..., Any])

BATCH_SECONDS = 0.05
_MOST_NOTES = 1000
_GRACE_SECONDS = 0.5
"""Past its limit, how long a method may go on in order to finish a proof."""
_CALL_GRACE_SECONDS = 0.75
"""Past its limit, how long a method may go on calling a user's functions in order to finish."""


@dataclass(frozen=True)
class Progress:
    """One report: the phase, a line about it, and the seconds since the call began."""

    phase: str
    detail: str
    seconds: float


@dataclass(frozen=True)
class Trace:
    """A figure that shows a method's convergence, and the seconds at which it was taken."""

    name: str
    seconds: tuple[float, ...]
    figures: tuple[float, ...]
    is_error: bool = False
    """Whether it falls toward 0. Otherwise it is a cost or reward, in the user's units."""

    @staticmethod
    def of(
        name: str, points: Iterable[tuple[float, float]], is_error: bool = False
    ) -> tuple["Trace", ...]:
        """A history of one trace through the finite (seconds, figure) points, or an empty one."""
        if not (finite := [point for point in points if math.isfinite(point[1])]):
            return ()
        seconds, figures = zip(*finite, strict=True)
        return (Trace(name, seconds, figures, is_error),)


ProgressCallback = Callable[[Progress], None]


class OutOfTime(Exception):
    """Unwinds to a method's driver, which returns the best that it has."""


Status = Literal["solved", "truncated", "time_limit", "iteration_limit", "interrupted"]


@dataclass
class Ending:
    """Why some work ended. The work may set a status of its own, such as "iteration_limit"."""

    status: Status = "solved"


@contextlib.contextmanager
def until_stopped(has_result: Callable[[], object] = lambda: True) -> Iterator[Ending]:
    """Run a block until it ends, raises `OutOfTime` or meets Ctrl-C, and go on with what it has.

    Where `has_result()` is false there is nothing to go on with, and Ctrl-C is passed on.
    """
    ending = Ending()
    try:
        yield ending
    except OutOfTime:
        ending.status = "time_limit"
    except KeyboardInterrupt:
        if not has_result():
            raise
        ending.status = "interrupted"


class CompileClock:
    """The seconds that this process has spent compiling, which `compiled` keeps up to date."""

    seconds = 0.0


def working_seconds() -> float:
    """A clock that stops during compilation."""
    return time.perf_counter() - CompileClock.seconds


def seconds_since(began: float) -> float:
    """From a reading of `working_seconds`. Never 0, so that a speed can be found from it."""
    return max(working_seconds() - began, 1e-7)


class Pace:
    """Sizes batches to take a moment each, whether the time goes on each item or on each call.

    The sizes follow the clock, so results must not depend on them.
    """

    def __init__(self, most: int = 1 << 16, first: int = 1) -> None:
        self._most, self.size, self._lone_seconds = most, min(first, most), math.inf

    def __enter__(self) -> int:
        self._began = working_seconds()
        return self.size

    def __exit__(self, *raised: object) -> None:
        self._adjust(self.size, seconds_since(self._began))

    def over(self, count: int, budget: "Budget") -> Iterator[slice]:
        """Slices that cover range(count). It raises `OutOfTime` once the budget is spent."""
        first = 0
        while first < count:
            budget.check()
            size, began = min(self.size, count - first), working_seconds()
            yield slice(first, first := first + size)
            self._adjust(size, seconds_since(began))

    def _adjust(self, size: int, seconds: float) -> None:
        self._lone_seconds = min(self._lone_seconds, seconds if size == 1 else math.inf)
        overhead = self._lone_seconds if self._lone_seconds < math.inf else 0.0
        fitting = size * max(BATCH_SECONDS, 3 * overhead) / seconds
        self.size = max(int(min(fitting, 8 * self.size, self._most)), 1)


class Budget:
    """The time limit of one call, and its reports of progress.

    Time spent compiling counts, but never takes more than half the limit from the work.
    """

    limit: float
    """The time limit in seconds, which is infinite if there is none."""

    def __init__(self, time_limit: float | None, progress: ProgressCallback | None = None) -> None:
        unlimited = time_limit is None or time_limit == math.inf
        self.limit = math.inf if unlimited else positive_number("time_limit", time_limit)
        self._progress = progress
        self._notes: dict[str, list[tuple[float, float]]] = {}
        self._began, self._compiled = time.perf_counter(), CompileClock.seconds

    @property
    def elapsed(self) -> float:
        """The seconds since the call began."""
        return time.perf_counter() - self._began

    @property
    def remaining(self) -> float:
        """The seconds that are left."""
        return max(self._end - self.elapsed, 0.0)

    @property
    def _end(self) -> float:
        return max(self.limit, self.limit / 2 + self.compile_seconds)

    @property
    def compile_seconds(self) -> float:
        """The seconds that have gone on compiling."""
        return CompileClock.seconds - self._compiled

    def has_used(self, share: float) -> bool:
        """Whether this share of the limit has gone on other things than compiling."""
        return self.elapsed - self.compile_seconds > share * self.limit

    @property
    def is_unlimited(self) -> bool:
        """Whether there is no time limit."""
        return self.limit == math.inf

    @property
    def spent(self) -> bool:
        """Whether no time is left."""
        return self.remaining == 0

    def share(self, share: float) -> "Budget":
        """A budget for this share of the time that is left."""
        return Budget(share * self.remaining + 1e-9)

    def too_short(self, is_compiled: bool, to: str = "try anything") -> str:
        """The note on a solution for which there was no time, with the cause."""
        if self.compile_seconds > self.limit / 4:
            cause = f"compiling took {self.compile_seconds:.0f} s, which the next run is spared"
        elif is_compiled:
            cause = "the model is too large for it; give more time"
        else:
            cause = "the model's Python functions are slow; make them faster, or give more time"
        return f"the limit of {self.limit:.3g} s was too short to {to}: {cause}"

    def check(self) -> None:
        """Raise `OutOfTime` once the time is spent."""
        if self.spent:
            raise OutOfTime

    def check_overrun(self) -> None:
        """For work that is worth finishing a little late, such as the proof of a bound."""
        if self.elapsed > self._end + _GRACE_SECONDS:
            raise OutOfTime

    def note(self, name: str, figure: float) -> None:
        """Record a figure for the solution's history. A long record loses every other entry."""
        notes = self._notes.setdefault(name, [])
        if len(notes) == _MOST_NOTES:
            del notes[1::2]
        notes.append((self.elapsed, float(figure)))

    def trace(self, name: str, is_error: bool = False) -> tuple[Trace, ...]:
        """What was noted under this name, if anything."""
        return Trace.of(name, self._notes.get(name, ()), is_error)

    def report(self, phase: str, detail: str) -> None:
        """Tell the progress callback, if there is one."""
        if self._progress is not None:
            self._progress(Progress(phase, detail, self.elapsed))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.deadlines: list[Deadline] = []


_thread = _Thread()
_open_calls: list[object] = []


def current_call() -> object | None:
    """A token for the latest call under way. A user may change a parameter between two calls."""
    return next(reversed(_open_calls), None)


@contextlib.contextmanager
def one_call(token: object = None) -> Iterator[None]:
    """Results of a user's functions may be kept within this block, and blocks inside it.

    With a `token`, they are shared only with blocks that have the same one.
    """
    is_own = token is not None or not _thread.depth
    token = object() if token is None else token
    if is_own:
        _open_calls.append(token)
    _thread.depth += 1
    try:
        yield
    finally:
        _thread.depth -= 1
        if is_own:
            _open_calls.remove(token)


@dataclass(eq=False)
class Deadline:
    budget: Budget
    grace: float
    late_since: float | None = None
    has_struck: bool = False


def check_deadlines() -> None:
    """Call this before a user's function. Once a method overruns, it ends as on Ctrl-C."""
    for each in _thread.deadlines:
        if each.budget.spent:
            now = working_seconds()
            each.late_since = each.late_since or now
            if now >= each.late_since + each.grace:
                each.late_since, each.grace, each.has_struck = None, _CALL_GRACE_SECONDS, True
                raise KeyboardInterrupt


@contextlib.contextmanager
def deadline(budget: Budget, grace: float = _CALL_GRACE_SECONDS) -> Iterator[Deadline]:
    """Hold a user's slow functions to the budget, even within one call of a kernel.

    They raise KeyboardInterrupt. If it gets this far, it becomes a `SolveError`.
    """
    own = Deadline(budget, grace)
    with watching() as watch, one_call():
        if not budget.is_unlimited:
            _thread.deadlines.append(own)
        try:
            yield own
        except KeyboardInterrupt:
            if watch.is_interrupted or not own.has_struck:
                raise
            raise SolveError(
                f"{budget.limit:.3g} s was too short for any result, because the model's "
                "functions are slow; give more time, or put them under numba.njit"
            ) from None
        finally:
            _thread.deadlines[:] = [each for each in _thread.deadlines if each is not own]
            own.has_struck &= not watch.is_interrupted


@contextlib.contextmanager
def within(budget: Budget, grace: float = 0.0) -> Iterator[None]:
    """Once the budget is spent, a call of the user's functions raises `OutOfTime`."""
    with deadline(budget, grace) as limit, watching() as watch:
        try:
            yield
        except KeyboardInterrupt:
            if watch.is_interrupted or not limit.has_struck:
                raise
            raise OutOfTime from None


def stoppable(method: Function) -> Function:
    """For a method that returns its best so far on Ctrl-C: it also does at its `time_limit`."""
    parameter = inspect.signature(method).parameters.get("time_limit")
    default = None if parameter is None else parameter.default

    @functools.wraps(method)
    def run(*arguments: Any, **options: Any) -> Any:
        with deadline(Budget(options.get("time_limit", default))) as limit:
            result = method(*arguments, **options)
        if limit.has_struck and getattr(result, "status", None) == "interrupted":
            return replace(result, status="time_limit")
        if limit.has_struck and getattr(result, "interrupted", False):
            return replace(result, interrupted=False)
        return result

    return cast(Function, run)
