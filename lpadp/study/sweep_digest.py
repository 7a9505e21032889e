"""A digest of a model as built, which tells whether a stored point still belongs to it.

It covers the model's numbers and the user's code, with all that this code refers to. So it sees
a change in a data file or an imported module, and none in a comment.
"""

import contextlib
import dis
import functools
import hashlib
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from lpadp.mdp.blame import is_users_file
from lpadp.mdp.model import Model

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic, PurePath)
_CACHES = {"_best", "_batches"}
"""What our models fill in as they are used."""
_GLOBAL_GENERATOR = np.random.random.__self__  # type: ignore[attr-defined,unused-ignore]
"""SciPy's distributions refer to it, and its state is new in each process."""
_CLASS_NOISE = {"__dict__", "__weakref__", "__doc__", "__slotnames__", "__firstlineno__"}


def _is_users(module: str | None) -> bool:
    """A model file and its neighbours are not listed as modules, and a notebook has no file."""
    if str(module).partition(".")[0] == "lpadp":
        return False
    if module == "__main__" or module not in sys.modules:
        return True
    folders = getattr(found := sys.modules[module], "__path__", ())  # A package may have no file.
    return is_users_file(getattr(found, "__file__", None) or next(iter(folders), ""))


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _function_parts(function: types.FunctionType) -> list[Any]:
    scope, code = function.__globals__, function.__code__
    used = {}
    steps = list(_instructions(code)) if _is_users(scope.get("__name__")) else []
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
            return __import__(name, fromlist=members)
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
        is_ours = name in _CACHES and not _is_users(type(value).__module__)
        return is_ours or isinstance(getattr(type(value), name, None), functools.cached_property)

    return {name: each for name, each in vars(value).items() if not is_cache(name)}


def _numba_parts(value: Any) -> list[Any]:
    """For a typed container, an instance of a jitclass, or a type such as `int64`."""
    if hasattr(value, "__len__"):
        return [dict(value) if hasattr(value, "keys") else list(value)]
    kind: Any = getattr(value, "_numba_type_", None)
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
        case types.ModuleType() if _is_users(value.__name__):
            return [{name: each for name, each in vars(value).items() if name[:2] != "__"}]
        case type() if _is_users(value.__module__):
            own = {name: each for name, each in vars(value).items() if name not in _CLASS_NOISE}
            return value.__name__, value.__bases__, own
        case types.ModuleType() | type():
            return [value.__name__]
    inner = getattr(value, "__wrapped__", None)
    if isinstance(inner, types.FunctionType) and not _is_users(type(value).__module__):
        return [inner]  # Without the state of a cache or a compiler.
    if type(value).__module__.startswith("numba."):
        return _numba_parts(value)
    if isinstance(value, Model) or type(value).__module__.startswith("lpadp."):
        is_plain = hasattr(value, "__dict__") and "__reduce__" not in vars(type(value))
        return [_attributes(value)] if is_plain else _reduced(value)
    return _reduced(value)


def model_digest(model: object) -> str:
    digest, waiting = hashlib.sha256(), [model]
    seen: dict[int, tuple[int, object]] = {}  # It holds each object, so that no id comes twice.
    while waiting:
        value = waiting.pop()
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, _PLAIN):
            digest.update(f"{hex(value) if type(value) is int else ascii(value)},".encode())
        elif id(value) in seen and not isinstance(value, tuple):
            digest.update(f"@{seen[id(value)][0]},".encode())
        else:
            if not isinstance(value, tuple):
                seen[id(value)] = len(seen), value
            parts = [*_parts(value), *[type(value)] * _is_users(type(value).__module__)]
            digest.update(f"{type(value).__name__}({len(parts)},".encode())
            waiting += parts
    return digest.hexdigest()[:32]
