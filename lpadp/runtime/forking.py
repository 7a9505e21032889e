"""A forked process inherits locks and thread pools, but not the threads behind them."""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, on the systems that can fork."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


def lock_for_this_process() -> Any:
    """A lock that is free in a forked child, whichever thread held it in the parent."""
    lock: Any = threading.Lock()
    at_fork(after_in_child=lambda: lock._at_fork_reinit())
    return lock


def _stop_highs_threads() -> None:
    """A child would wait for them for ever, even if the user's own code started them.

    They belong to the forking thread, whose next solve starts new ones.
    """
    if solver := getattr(sys.modules.get("highspy"), "Highs", None):
        solver.resetThreadScheduler(True)


at_fork(before=_stop_highs_threads)
