"""Numba freezes the outside values that a function reads. Compile it again when they change."""

import contextlib
import types
import weakref
import zlib
from collections.abc import Hashable, Iterator
from typing import Any

import numba
import numpy as np

from lpadp.mdp.interrupts import aside

_COPIED_BYTES = 10**6
"""Numba copies arrays up to this size into the code, and refers to larger ones."""

_last_seen: "weakref.WeakKeyDictionary[Any, Hashable]" = weakref.WeakKeyDictionary()


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def _outside_values(function: types.FunctionType) -> Iterator[Any]:
    values = list(function.__defaults__ or ())
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Not yet assigned.
            values.append(cell.cell_contents)
    names = list(_names(function.__code__))
    for value in (*values, *map(function.__globals__.get, names)):
        yield from map(vars(value).get, names) if isinstance(value, types.ModuleType) else [value]


def refreshed(value: Any, callers: tuple[Any, ...] = ()) -> Hashable:
    """What compiled code holds of a value. A compiled function is first brought up to date."""
    if isinstance(value, np.ndarray):
        is_copied = value.nbytes <= _COPIED_BYTES
        return value.shape, zlib.crc32(value.tobytes()) if is_copied else value.ctypes.data
    if isinstance(value, tuple):
        return tuple(refreshed(entry, callers) for entry in value)
    if not numba.extending.is_jitted(value):
        return repr(value) if isinstance(value, int | float | str | np.generic) else None
    if value in callers:
        return None
    held = refreshed(tuple(_outside_values(value.py_func)), (*callers, value))
    if _last_seen.setdefault(value, held) != held:
        aside(value.recompile)
        _last_seen[value] = held
    return id(value), held
