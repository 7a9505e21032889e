"""Calling a user's function: whether it takes the time, and whether its result is sound."""

import contextlib
import inspect
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lpadp.runtime.arrays import FloatArray, as_floats
from lpadp.runtime.errors import InputError, LpadpError, ModelError, failure_text
from lpadp.runtime.time_limits import OutOfTime

UserFunction = Callable[..., Any]


@dataclass(frozen=True)
class _TimeByKeyword:
    """Passes its last argument on as `t=`."""

    function: UserFunction

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments[:-1], t=arguments[-1])


def with_time(function: UserFunction, usual: int) -> UserFunction | None:
    """The function, to be called with the time after its `usual` arguments. None if it takes none.

    It takes the time if it has a further argument named `t`, or one that has no default.
    """
    try:
        parameters = inspect.signature(getattr(function, "py_func", function)).parameters
    except ValueError:  # Some built-in functions have no signature.
        return None
    in_order = [each for each in parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    if len(in_order) > usual:
        following = in_order[usual]
        if following.name == "t" or following.default is following.empty:
            return function
    if "t" in parameters and parameters["t"] not in in_order[:usual]:
        return _TimeByKeyword(function)
    return None


class BatchFunction:
    """A user's function of `usual` arrays, such as a policy, called as `function(*arrays, t=t)`.

    It gets copies of the arrays, which it may change. It gets the time only under a horizon, and
    only if it takes it.
    """

    def __init__(self, function: UserFunction, horizon: int | None, usual: int = 1) -> None:
        timed = with_time(function, usual) if horizon else None
        self.takes_time = timed is not None
        self._function = function if timed is None else timed

    def __call__(self, *arrays: NDArray[Any], t: int = 0) -> Any:
        copies = [array.copy() for array in arrays]
        return self._function(*copies, t) if self.takes_time else self._function(*copies)


@contextlib.contextmanager
def errors_of(what: str, kind: type[InputError] = InputError) -> Iterator[None]:
    """Turn whatever a user's function raises into an error that begins with `what`."""
    try:
        yield
    except (LpadpError, OutOfTime):
        raise
    except Exception as error:
        raise kind(f"{what}: {failure_text(error)}") from error


def one_per_state(result: Any, count: int, what: str) -> FloatArray:
    """A function's result as `count` finite numbers, which may come as a column."""
    numbers = as_floats(result, what)
    if numbers.shape not in ((count,), (count, 1)):
        raise InputError(f"{what} must have shape ({count},), not {numbers.shape}")
    return numbers.ravel()


def integers(value: Any, length: int, what: str) -> tuple[int, ...]:
    """A state or an action as a tuple. A lone integer counts as a tuple of one."""
    entries = value if hasattr(value, "__len__") else (value,)
    try:
        numbers = tuple(map(operator.index, entries))
    except TypeError:
        whole = all(
            isinstance(e, (int, float, np.integer, np.floating, np.bool_)) and e % 1 == 0
            for e in entries
        )
        numbers = tuple(map(int, entries)) if whole else ()
    if len(numbers) != length or not -(2**62) < min(numbers) <= max(numbers) < 2**62:
        plural = "s" if length > 1 else ""
        raise ModelError(f"{what} must be {length} integer{plural}, not {value!r}")
    return numbers
