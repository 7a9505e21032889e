"""Spread kernels over the cores with threads, which are safe to fork and cheap to start."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any, TypeVar, cast

import numba

from lpadp.runtime.forking import at_fork
from lpadp.runtime.interrupts import unless

Result = TypeVar("Result")

_worker = threading.local()


def core_count() -> int:
    """The cores that this process may use, or NUMBA_NUM_THREADS where that is set."""
    return int(numba.config.NUMBA_NUM_THREADS)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(core_count(), "lpadp", lambda: setattr(_worker, "busy", True))


at_fork(after_in_child=_pool.cache_clear)


@functools.cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401  (It brings a second BLAS, which must be loaded to be found.)
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()


def serial_blas() -> AbstractContextManager[Any]:
    """For work on small matrices between kernels, where BLAS's idle threads would hog the cores."""
    return cast(AbstractContextManager[Any], _blas().limit(limits=1, user_api="blas"))


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    """For an executor's task, whose neighbours already fill the cores."""
    before, _worker.busy = getattr(_worker, "busy", False), True
    try:
        yield
    finally:
        _worker.busy = before


def batches(count: int, size: int = 1 << 15) -> Iterator[slice]:
    """Slices that cover range(count). Ctrl-C is heard only between calls of compiled code."""
    return (slice(first, min(first + size, count)) for first in range(0, count, size))


def in_parallel(work: Callable[[slice], Result], count: int, grain: int = 1) -> list[Result]:
    """Call `work` on slices that cover range(count), one per core and none shorter than `grain`.

    What `work` computes for an item must not depend on the slice that holds it, so that results
    do not depend on the number of cores.
    """
    pieces = min(core_count(), count // grain)
    if pieces <= 1 or getattr(_worker, "busy", False):
        return [work(slice(0, count))]
    first, *rest = (
        slice(*ends) for ends in pairwise(count * i // pieces for i in range(pieces + 1))
    )
    cancelled, futures = threading.Event(), []

    def in_pool(piece: slice) -> Result:
        with unless(cancelled):
            return work(piece)

    try:
        for piece in rest:
            futures.append(_pool().submit(in_pool, piece))
        return [work(first), *(future.result() for future in futures)]
    finally:
        cancelled.set()  # A thread that waits for the compiler would hold the caller.
        wait(futures)
