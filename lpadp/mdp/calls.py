"""One call of the library: how long results of a user's functions hold, and when it must end."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from lpadp.mdp.budget import Budget, OutOfTime, working_seconds
from lpadp.mdp.errors import SolveError
from lpadp.mdp.interrupts import watching

Function = TypeVar("Function", bound=Callable[..., Any])

_GRACE_SECONDS = 0.75
"""Past its limit, how long a method may go on calling a user's functions in order to finish."""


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
    _open_calls.extend([token] * is_own)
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
                each.late_since, each.grace, each.has_struck = None, _GRACE_SECONDS, True
                raise KeyboardInterrupt


@contextlib.contextmanager
def deadline(budget: Budget, grace: float = _GRACE_SECONDS) -> Iterator[Deadline]:
    """Hold a user's slow functions to the budget, even within one call of a kernel.

    They raise KeyboardInterrupt. If it gets this far, it becomes a `SolveError`.
    """
    own = Deadline(budget, grace)
    with watching() as watch, one_call():
        _thread.deadlines.extend([own] * (not budget.is_unlimited))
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
