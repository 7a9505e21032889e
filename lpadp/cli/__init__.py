"""The command line. Nothing heavy is imported until a command runs."""

import atexit
import gc
import io
import os
import sys

import lazy_loader  # type: ignore[import-untyped]

INTERRUPTED = 130
_OBJECTS_PER_COLLECTION = 200_000

# The commands load within `main`, where Ctrl-C prints no traceback.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submod_attrs={"commands": ["app"]})


def _run() -> None:
    from lpadp.cli.commands import app
    from lpadp.runtime.interrupts import is_busy_aside, watching

    with watching() as watch:
        try:
            app(prog_name="lpadp")
        except SystemExit as ending:
            if watch.is_interrupted and is_busy_aside() and isinstance(ending.code, int):
                # An ordinary exit would wait for the compiler.
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(ending.code)
            raise


def main() -> None:
    # Imports make many objects and little garbage. Searching them for cycles, as they load and
    # again at the exit, would take a quarter of a small solve.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A Windows pipe's code page lacks many letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _run()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
