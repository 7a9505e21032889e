"""Numba freezes the outside values that a function reads. Compile it again when they change."""

import contextlib
import dis
import functools
import inspect
import types
import weakref
import zlib
from collections.abc import Hashable, Iterator
from typing import Any

import numba
import numpy as np

from lpadp.runtime.errors import is_users_module
from lpadp.runtime.interrupts import aside

_COPIED_BYTES = 10**6
"""Numba copies arrays up to this size into the code, and refers to larger ones."""

_last_seen: "weakref.WeakKeyDictionary[Any, Hashable]" = weakref.WeakKeyDictionary()


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def _globals_read(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _globals_read(inner)


def outside_values(function: types.FunctionType, exactly: bool = False) -> list[Any]:
    """Its defaults, and the values of the outer variables and globals that it may read.

    `exactly` is slower, and leaves out a global that only has the name of an attribute.
    """
    values = list(function.__defaults__ or ())
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Not yet assigned.
            values.append(cell.cell_contents)
    names = list(_names(function.__code__))
    values += map(function.__globals__.get, _globals_read(function.__code__) if exactly else names)
    opened = set()
    for value in values:  # It grows, for a name such as `package.settings.RATE`.
        if isinstance(value, types.ModuleType) and value not in opened:
            opened.add(value)
            values += [vars(value)[name] for name in names if name in vars(value)]
    return values


def held_values(value: Any, callers: tuple[Any, ...] = ()) -> Hashable:
    """What compiled code holds of a value. A compiled function is first brought up to date."""
    if isinstance(value, np.ndarray):
        is_copied = value.nbytes <= _COPIED_BYTES
        return value.shape, zlib.crc32(value.tobytes()) if is_copied else value.ctypes.data
    if isinstance(value, tuple):
        return tuple(held_values(entry, callers) for entry in value)
    if not numba.extending.is_jitted(value):
        return repr(value) if isinstance(value, int | float | str | np.generic) else None
    if value in callers or not is_users_module(value.__module__):
        return None
    outside = [held_values(each, (*callers, value)) for each in outside_values(value.py_func)]
    held = tuple(each for each in outside if each is not None)
    # At first sight, it may have been compiled with other values, in this run or in a cached one.
    if _last_seen.get(value, ()) != held:
        aside(value.recompile)
        _last_seen[value] = held
    return id(value), held


def _within(value: Any) -> list[Any]:
    """What a user's plain function, or another object of theirs, may call."""
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.FunctionType):
        return outside_values(value) if is_users_module(value.__globals__.get("__name__")) else []
    owners = [each for each in type(value).__mro__ if is_users_module(each.__module__)]
    if not (owners or callable(value)) or isinstance(value, type):
        return []
    parts = (part for each in (value, *owners) for part in getattr(each, "__dict__", {}).values())
    return list(filter(callable, parts))


def refresh(*functions: Any) -> None:
    """Bring up to date the compiled functions among these, and those that these call."""
    waiting, seen = list(functions), {id(None): None}
    while waiting:
        if id(value := waiting.pop()) not in seen:
            seen[id(value)] = value
            if numba.extending.is_jitted(value):
                held_values(value)
            else:
                waiting += _within(value)
