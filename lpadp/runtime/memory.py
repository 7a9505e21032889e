"""How much memory a job may plan to use, and the refusal of one that would need more."""

import contextlib
import functools
import sys
from pathlib import Path

from lpadp.runtime.errors import TooLargeError

APPROXIMATE = "use a smaller box or model, or an approximate method such as alp or aggregation"
"""What to try where exact work does not fit."""

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_UNITS = ("MB", "GB", "TB", "PB")
_ALWAYS_FITS = 1e7
"""Less than Python and its libraries take, so not worth the time to ask the system."""


@functools.cache
def memory_limit() -> float:
    """In bytes: half of the machine's memory, or of the container's or `ulimit -v` if less."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:  # psutil sees only the host.
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    if sys.platform == "linux":
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return float(min(limit for limit in limits if limit > 0)) / 2


def count_text(count: float) -> str:
    """A count of any size, short enough for a message."""
    if count > 1e300:
        return "more than 1e+300"
    return f"{count:,.0f}" if count < 1e15 else f"{count:.3g}"


def _size_text(size: float) -> str:
    size = min(size, 1e300) / 1e6
    for unit in _UNITS:
        if size < 999.5 or unit == _UNITS[-1]:
            break
        size /= 1000
    return f"{size:.3g} {unit}"


def require_memory(needed: float, what: str, instead: str) -> None:
    """Refuse `what` before it allocates `needed` bytes, and say what to do `instead`."""
    if needed > _ALWAYS_FITS and needed > memory_limit():
        raise TooLargeError(
            f"{what} would take about {_size_text(needed)}, and the limit is "
            f"{_size_text(memory_limit())}, half of this machine's memory; {instead}"
        )
