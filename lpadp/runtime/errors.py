"""The errors that lpadp raises, and the line of a user's own code from which one came."""

import contextlib
import difflib
import importlib.util
import math
import numbers
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class LpadpError(Exception):
    """The base of every error that lpadp raises."""


class InputError(LpadpError, ValueError):
    """A file, a model or an argument is wrong. The command line exits with 2."""


class ModelError(InputError):
    """A model breaks the rules at some state or action."""


class NeverEnds(ModelError):
    """Under total cost, a model has no state where it ends."""


class Overloaded(ModelError):
    """No policy keeps the model stable, so its average cost is infinite."""


class TooLargeError(InputError):
    """The job is past a stated limit."""


class SolveError(LpadpError):
    """A solve ended with no usable result. The command line exits with 1."""


class Interrupted(SolveError, KeyboardInterrupt):
    """Ctrl-C came before there was a result."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or all of them."""
    by_folded = {name.casefold(): name for name in known}
    nearest = difflib.get_close_matches(word.casefold(), by_folded, n=1)
    if nearest:
        return f"did you mean {by_folded[nearest[0]]!r}?"
    return f"expected one of: {', '.join(by_folded.values()) or '(none)'}"


def whole_number(name: str, value: object, least: int = 1) -> int:
    """`value` as an int, or an error that names the argument."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = int(value) if isinstance(value, numbers.Integral) else float(value)
        if number % 1 == 0 and number >= least:
            return int(number)
    raise InputError(f"{name} must be a whole number, at least {least}, not {value!r}")


def positive_number(name: str, value: object, below: float = math.inf) -> float:
    """`value` as a float strictly between 0 and `below`, or an error that names the argument."""
    if isinstance(value, numbers.Real) and 0 < float(value) < below:
        return float(value)
    wanted = "a positive number" if below == math.inf else f"above 0 and below {below:g}"
    raise InputError(f"{name} must be {wanted}, not {value!r}")


def checked_sense(sense: object) -> str:
    if sense not in ("min", "max"):
        raise InputError(f"sense must be 'min' or 'max', not {sense!r}")
    return str(sense)


def require_extra(extra: str, module: str | None = None) -> None:
    """A package that comes only with one of our extras. Call it before long work, to fail early."""
    if importlib.util.find_spec(module or extra) is None:
        raise InputError(
            f"this needs {extra}; install it with pip install '.[{extra}]' in a clone of lpadp"
        )


def is_users_file(path: str) -> bool:
    """Whether a file is outside Python itself and its installed packages."""
    installed = "site-packages" in path or "dist-packages" in path
    return os.path.isabs(path) and not (installed or path.startswith(_STANDARD_LIBRARY))


def is_users_module(module: str | None) -> bool:
    """A model file and its neighbours are not listed as modules, and a notebook has no file."""
    if str(module).partition(".")[0] == "lpadp":
        return False
    if module == "__main__" or module not in sys.modules:
        return True
    folders = getattr(found := sys.modules[module], "__path__", ())  # A package may have no file.
    return is_users_file(getattr(found, "__file__", None) or next(iter(folders), ""))


def _is_users(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    file = frame.f_code.co_filename
    return package != "lpadp" and file.endswith(".py") and is_users_file(file)


def users_line(error: BaseException) -> str | None:
    """The innermost place in the user's code that the error, or its cause, passed through."""
    if error.__cause__ not in (None, error) and (deeper := users_line(error.__cause__)):
        return deeper
    frames = traceback.walk_tb(error.__traceback__)
    places = [(frame.f_code.co_filename, line) for frame, line in frames if _is_users(frame)]
    if isinstance(error, SyntaxError) and is_users_file(error.filename or ""):
        places.append((str(error.filename), error.lineno or 1))
    if not places:
        return None
    file, line = places[-1]
    return f"{file.removeprefix(os.getcwd() + os.sep)}, line {line}"


def failure_text(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def explained(error: BaseException) -> str:
    """A message for the error, which ends with the user's file and line where there is one."""
    if isinstance(error, LpadpError):
        text = str(error)
    elif isinstance(error, MemoryError):
        text = "out of memory"
    else:
        text = f"{type(error).__name__}: {error.msg if isinstance(error, SyntaxError) else error}"
    place = users_line(error)
    return text if place is None or place in text else f"{text} ({place})"


@contextlib.contextmanager
def blaming() -> Iterator[None]:
    """Around a call of the user's code: whatever it raises is bad input."""
    try:
        yield
    except (Exception, SystemExit) as error:
        kind = type(error) if isinstance(error, InputError) else ModelError
        raise kind(explained(error)) from error
