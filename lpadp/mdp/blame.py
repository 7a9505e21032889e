"""Finding the line of a user's own code from which an error came."""

import contextlib
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from types import FrameType

from lpadp.mdp.errors import InputError, LpadpError, ModelError

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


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
