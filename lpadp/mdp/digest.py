"""A digest of a model as built, or of any other object, which tells whether it has changed.

It covers the numbers and the user's code, with all that this code refers to. So it sees a change
in an imported module or in what was read from a file, and none in a comment.
"""

import contextlib
import dis
import functools
import hashlib
import itertools
import types
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any

import numba
import numpy as np

from lpadp.mdp.model import Model
from lpadp.runtime.errors import is_users_module
from lpadp.runtime.input_files import import_for_model

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic, PurePath)
_CACHES = {"_best", "_batches", "_built", "_stated_in", "stopped"}
"""What our models fill in as they are used."""
_GLOBAL_GENERATOR = np.random.random.__self__  # type: ignore[attr-defined,unused-ignore]
"""SciPy's distributions refer to it, and its state is new in each process."""
_CLASS_NOISE = {"__dict__", "__weakref__", "__doc__", "__slotnames__", "__firstlineno__"}


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _function_parts(function: types.FunctionType) -> list[Any]:
    scope, code = function.__globals__, function.__code__
    used = {}
    steps = list(_instructions(code)) if is_users_module(scope.get("__name__")) else []
    for before, step in itertools.pairwise(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            used[step.argval] = scope.get(step.argval)
        elif step.opname == "IMPORT_NAME":
            used[f"import {step.argval}"] = _neighbour(code, step.argval, before.argval)
    defaults = function.__defaults__, function.__kwdefaults__
    return [code, used, function.__closure__, *defaults, vars(function)]


def _neighbour(code: types.CodeType, name: str, members: Any) -> types.ModuleType | None:
    """What an import inside a function will give, if it is of a file beside the function's."""
    beside = Path(code.co_filename).parent / name.partition(".")[0]
    if name and (beside.is_dir() or beside.with_suffix(".py").is_file()):
        with contextlib.suppress(Exception):  # The solve names the fault, if it gets there.
            return import_for_model(name, members)
    return None


def _reduced(value: Any) -> list[Any]:
    """What pickle would keep of an object. Locks, files and pointers have nothing."""
    try:
        pieces = value.__reduce_ex__(4)
    except Exception:
        return [getattr(value, "__dict__", None)]
    return [list(piece) if isinstance(piece, Iterator) else piece for piece in pieces]


def _attributes(value: object) -> dict[str, Any]:
    def is_cache(name: str) -> bool:
        is_ours = name in _CACHES and not is_users_module(type(value).__module__)
        return is_ours or isinstance(getattr(type(value), name, None), functools.cached_property)

    return {name: each for name, each in vars(value).items() if not is_cache(name)}


def _numba_parts(value: Any) -> list[Any]:
    """For a typed container, an instance of a jitclass, or a type such as `int64`."""
    if hasattr(value, "__len__"):
        return [dict(value) if hasattr(value, "keys") else list(value)]
    kind: Any = None
    with contextlib.suppress(ValueError):
        kind = numba.typeof(value)
    if hasattr(kind, "struct"):
        return [{name: getattr(value, name) for name in kind.struct}, kind.methods, kind.jit_props]
    return [str(value)]


def _parts(value: Any) -> Iterable[Any]:
    if value is _GLOBAL_GENERATOR:
        return []
    match value:
        case np.ndarray():
            if value.dtype.hasobject:
                return [value.tolist()]
            data = np.ravel(value).view(np.uint8)
            return str(value.dtype), value.shape, hashlib.sha256(np.asarray(data).data).digest()
        case tuple() | list():
            return value
        case dict() | types.MappingProxyType():
            return [*value, *value.values(), getattr(value, "default_factory", None)]
        case set() | frozenset():
            return sorted(value, key=repr)
        case types.FunctionType():
            return _function_parts(value)
        case types.CodeType():
            return value.co_code, value.co_consts, value.co_names
        case types.CellType():
            return [value.cell_contents] if value != types.CellType() else []
        case property():
            return [value.fget]
        case types.ModuleType() if is_users_module(value.__name__):
            return [{name: each for name, each in vars(value).items() if name[:2] != "__"}]
        case type() if is_users_module(value.__module__):
            own = {name: each for name, each in vars(value).items() if name not in _CLASS_NOISE}
            return value.__name__, value.__bases__, own
        case types.ModuleType() | type():
            return [value.__name__]
    inner = getattr(value, "__wrapped__", None)
    if isinstance(inner, types.FunctionType) and not is_users_module(type(value).__module__):
        return [inner]  # Without the state of a cache or a compiler.
    if type(value).__module__.startswith("numba."):
        return _numba_parts(value)
    if isinstance(value, Model) or type(value).__module__.startswith("lpadp."):
        is_plain = hasattr(value, "__dict__") and "__reduce__" not in vars(type(value))
        return [_attributes(value)] if is_plain else _reduced(value)
    return _reduced(value)


def _walk(model: object) -> Iterator[tuple[object, str]]:
    """All that the model refers to, each with a text that stands for it."""
    waiting = [model]
    seen: dict[int, tuple[int, object]] = {}  # It holds each object, so that no id comes twice.
    while waiting:
        value = waiting.pop()
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, _PLAIN):
            yield value, f"{hex(value) if type(value) is int else ascii(value)},"
        elif id(value) in seen and not isinstance(value, tuple):
            yield value, f"@{seen[id(value)][0]},"
        else:
            if not isinstance(value, tuple):
                seen[id(value)] = len(seen), value
            parts = list(_parts(value))
            if is_users_module(type(value).__module__):
                parts.append(type(value))
            yield value, f"{type(value).__name__}({len(parts)},"
            waiting += parts


def model_digest(model: object) -> str:
    """It is equal for two objects that were built from the same code and numbers."""
    digest = hashlib.sha256()
    for _, text in _walk(model):
        digest.update(text.encode())
    return digest.hexdigest()[:32]


def code_in(model: object) -> list[types.CodeType]:
    return [value for value, _ in _walk(model) if isinstance(value, types.CodeType)]
