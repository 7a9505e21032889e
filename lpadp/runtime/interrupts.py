"""Ctrl-C, raised only where it is safe and never lost."""

import _thread
import contextlib
import math
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from types import FrameType
from typing import Any, TypeVar

from lpadp.runtime.errors import Interrupted

Result = TypeVar("Result")

_POLL_SECONDS = 0.02
_IMPORT_SECONDS = 1.0
"""How long an import may put Ctrl-C off. A package that is cut short may not import again."""
_PATIENCE_SECONDS = 0.5
"""After Ctrl-C, how long a method may wait for the compiler in order to return what it has."""
_ECHO_SECONDS = 2.0
"""A double tap, or a signal that a launcher passes on as well, must not lose the result."""
_ASIDE = "lpadp aside"

_own = threading.local()


def _imports_under_way(frame: FrameType | None) -> int:
    return sum(each.f_code.co_name == "_find_and_load" for each, _ in traceback.walk_stack(frame))


class Watch:
    """The handler of SIGINT during one call of the library, or one command."""

    def __init__(self) -> None:
        self.is_interrupted = False
        self.deadline = math.inf
        """When to stop waiting for work that runs aside."""
        self._is_held = self._is_own_press = False
        self._pressed_at = -math.inf
        self._imports = _imports_under_way(sys._getframe())
        self._put_off_until: float | None = None
        self._timers: list[threading.Timer] = []

    def __call__(self, number: int, frame: FrameType | None) -> None:
        now, is_own = time.monotonic(), self._is_own_press
        self.is_interrupted, self._is_own_press = True, False
        if not is_own:
            if now < self._pressed_at + _ECHO_SECONDS:
                return
            is_first, self._pressed_at = self._pressed_at == -math.inf, now
            if self._is_held and is_first:
                return
        if not self._is_held and _imports_under_way(frame) > self._imports:
            self._put_off_until = self._put_off_until or now + _IMPORT_SECONDS
            if now < self._put_off_until:
                return self.press_after(_POLL_SECONDS)
        self.forget_presses()
        self.deadline = now + _PATIENCE_SECONDS
        raise KeyboardInterrupt

    def press_after(self, seconds: float) -> None:
        def press() -> None:
            self._is_own_press = True
            _thread.interrupt_main()

        self._timers.append(timer := threading.Timer(seconds, press))
        timer.start()

    def forget_presses(self) -> None:
        timers, self._timers, self._put_off_until = self._timers, [], None
        for timer in timers:
            timer.cancel()
        for timer in timers:
            timer.join()

    def hold(self) -> None:
        """From now on the first Ctrl-C is only noted, except within `attempt`."""
        self.forget_presses()
        self._is_held, self.deadline = True, math.inf

    def attempt(self, work: Callable[[], Result], seconds: float = math.inf) -> Result | None:
        """What `work` returns, or None if Ctrl-C ends it. After `seconds`, Ctrl-C is pressed."""
        result = None
        try:
            try:
                self._is_held = False
                if seconds < math.inf:
                    self.press_after(seconds)
                result = work()
            finally:
                self.forget_presses()
        except KeyboardInterrupt:
            self.is_interrupted = True
        self.hold()
        return result


def _current() -> Watch | None:
    handler = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    return handler if is_main and isinstance(handler, Watch) else None


@contextlib.contextmanager
def watching() -> Iterator[Watch]:
    """Handle Ctrl-C for a while, unless the program has a handler of its own."""
    is_main = threading.current_thread() is threading.main_thread()
    watch = _current() or Watch()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield watch
        return
    usual_hook = sys.unraisablehook

    def press_again(lost: Any) -> None:
        """Python drops what a destructor or a weak reference's callback raises."""
        if lost.exc_type is KeyboardInterrupt:
            watch.press_after(_POLL_SECONDS)
        else:
            usual_hook(lost)

    try:
        signal.signal(signal.SIGINT, watch)
        sys.unraisablehook = press_again
        yield watch
    except KeyboardInterrupt as error:
        # Only here, on the way out: within a solve, a `SolveError` means "try something else".
        raise Interrupted("interrupted before there was a result") from error
    finally:
        sys.unraisablehook = usual_hook
        signal.signal(signal.SIGINT, signal.default_int_handler)
        watch.forget_presses()


@contextlib.contextmanager
def unless(cancelled: threading.Event) -> Iterator[None]:
    """For a thread that no signal reaches: this event ends its waits in `aside`."""
    _own.cancelled = cancelled
    try:
        yield
    finally:
        _own.cancelled = None


def aside(work: Callable[[], Result]) -> Result:
    """Do in another thread what Ctrl-C cannot stop, or would break, such as compiling.

    Ctrl-C ends only the wait. The work runs to its end, so it must change nothing of the caller's.
    """
    cancelled = getattr(_own, "cancelled", None)
    if cancelled is None and threading.current_thread() is not threading.main_thread():
        return work()
    future, watch = Future[Result](), _current()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=_ASIDE).start()
    while not wait([future], _POLL_SECONDS).done:
        if (cancelled and cancelled.is_set()) or (watch and time.monotonic() > watch.deadline):
            raise KeyboardInterrupt
    return future.result()


def is_busy_aside() -> bool:
    return any(thread.name == _ASIDE for thread in threading.enumerate())
