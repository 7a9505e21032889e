"""The errors that lpadp raises."""

import difflib
import math
import numbers
from collections.abc import Iterable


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
