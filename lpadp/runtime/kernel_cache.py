"""Compiled kernels on disk. A cache that is missing, full or damaged costs only compile time.

Numba's own cache watches only a kernel's file, and numbers its entries in an index that two
processes can spoil. Here a file's name is a digest of all the code and constants that went into
it, whichever package they came from, so a file never goes stale and needs no index.
"""

import contextlib
import functools
import hashlib
import inspect
import io
import os
import pickle
import sys
import types
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.environment import Environment
from numba.core.runtime import rtsys
from numba.core.serialize import NumbaPickler
from numba.extending import is_jitted

from lpadp.runtime.errors import ModelError, is_users_module
from lpadp.runtime.frozen_values import outside_values

_LIBRARIES = {"numba", "numpy", "llvmlite", *sys.stdlib_module_names}
_COMPILER_FILES = ("numba_internals.py", "kernel_cache.py")
_KEPT_PER_KERNEL = 200
_CHECKSUM_BYTES = 4
_UNKNOWN = " at 0x"
"""Marks an object that no other process could recognise, as an address in its `repr` does."""


class _Source(NamedTuple):
    """One ingredient of compiled code: a text that stands for it, and what it refers to."""

    text: str
    refers_to: Iterable[Any] = ()


_first_seen: dict[int, tuple[Any, _Source]] = {}


def _code_text(code: types.CodeType) -> str:
    constants = [_code_text(c) if inspect.iscode(c) else repr(c) for c in code.co_consts]
    return f"{code.co_code.hex()} {code.co_names} {code.co_argcount} {constants}"


@functools.cache
def _file_digest(path: str) -> str:
    with contextlib.suppress(OSError):
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    return _UNKNOWN


def _function_source(function: Any, settings: str = "") -> _Source:
    code = function.__code__
    if function.__module__.startswith("lpadp."):  # It reads no global that ever changes.
        return _Source(settings + _code_text(code), outside_values(function))
    text = settings + _code_text(code) + _file_digest(code.co_filename)
    return _Source(text, outside_values(function, exactly=True))


def _source_now(value: Any) -> _Source:
    if isinstance(value, KernelCache):
        return _function_source(value.function)
    if isinstance(value, np.ndarray):
        return _Source(f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}")
    if isinstance(value, tuple):
        return _Source(f"tuple of {len(value)}", (type(value), *value))
    module = str(getattr(value, "__module__", ""))
    is_librarys = module.partition(".")[0] in _LIBRARIES and not is_users_module(module)
    if inspect.ismodule(value) or (is_librarys and hasattr(value, "__name__")):
        return _Source(f"{module}.{value.__name__}")
    if inspect.isfunction(value):  # Compiled code can call one only through an `overload`.
        return _function_source(value) if module.startswith("lpadp.") else _Source(_UNKNOWN)
    if isinstance(cache := getattr(value, "_cache", None), KernelCache):
        return _Source("kernel", [cache])
    if is_jitted(value):
        if id(value) in _first_seen:
            is_unknown = _first_seen[id(value)][1].text == _UNKNOWN
        else:  # Code that Numba has already, here or on disk, may hold constants that have changed.
            is_unknown = bool(value.signatures or value.stats.cache_path)
        if is_unknown:
            return _Source(_UNKNOWN)
        options = value.targetoptions.items()
        settings = [(name, sorted(x) if isinstance(x, set) else x) for name, x in options]
        return _function_source(value.py_func, str(settings))
    if inspect.isfunction(defined := getattr(value, "__wrapped__", None)):  # An intrinsic.
        return _function_source(defined)
    if isinstance(value, type):
        facts = ("__name__", "_fields", "_field_defaults", "__members__", "class_type")
        methods = vars(value).get("__compiled_methods__", {})
        text = str([*(getattr(value, fact, None) for fact in facts), *methods])
        return _Source(text, list(methods.values()))
    return _Source(repr(value))


def _source_at_first(value: Any) -> _Source:
    """As it was before anything was compiled from it, since Numba freezes what it reads."""
    if id(value) not in _first_seen:
        _first_seen[id(value)] = value, _source_now(value)
    return _first_seen[id(value)][1]


def _digest(roots: Iterable[Any], source_of: Callable[[Any], _Source]) -> str:
    """Of the roots and all that they refer to. It starts with "?" if one of those is unknown."""
    texts, waiting, places = list[str](), list(roots), dict[int, int]()
    while waiting:
        value = waiting.pop()
        if callable(value) and id(value) in places:
            texts.append(f"as in {places[id(value)]}")
            continue
        places[id(value)] = len(texts)
        source = source_of(value)
        texts.append(source.text)
        waiting += source.refers_to
    whole = "\n".join(texts)
    digest = hashlib.sha256(whole.encode()).hexdigest()[:24]
    return f"?{digest}" if _UNKNOWN in whole else digest


def _record_classes(kinds: Iterable[Any]) -> list[type]:
    """The classes of the records among some Numba types, and of the records within those."""
    found: list[type] = []
    for kind in kinds:
        if isinstance(kind, numba.types.BaseTuple):
            found += [kind.instance_class] if hasattr(kind, "instance_class") else []
            found += _record_classes(kind.types)
    return found


def write_checked(path: Path, content: bytes) -> None:
    """With a checksum in front, since damaged machine code would load and run."""
    draft = path.with_suffix(f".{os.urandom(6).hex()}")
    try:
        draft.write_bytes(zlib.crc32(content).to_bytes(_CHECKSUM_BYTES) + content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_checked(path: Path) -> bytes | None:
    try:
        saved = path.read_bytes()
    except OSError:
        return None
    checksum, content = saved[:_CHECKSUM_BYTES], saved[_CHECKSUM_BYTES:]
    return content if content and int.from_bytes(checksum) == zlib.crc32(content) else None


def _dumps(compiled: Any, classes: list[type]) -> bytes:
    """The result names no module of the user's, which its reader might be unable to import."""

    class Pickler(NumbaPickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> int | None:
            return classes.index(value) if isinstance(value, type) and value in classes else None

        def reducer_override(self, value: Any) -> Any:
            if not isinstance(value, Environment):
                return super().reducer_override(value)
            rebuild, (_, *rest) = value.__reduce__()
            return rebuild, (__name__, *rest)

    Pickler(file := io.BytesIO(), protocol=5).dump(compiled)
    return file.getvalue()


def _loads(content: bytes, classes: list[type]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> type:
            return classes[number]

    return Unpickler(io.BytesIO(content)).load()


class KernelCache(NullCache):  # type: ignore[misc]
    """The files of one kernel, one for each signature. Numba calls it under its compiler lock."""

    def __init__(self, function: Any) -> None:
        self.function, self._name = function, function.__qualname__

    @functools.cached_property
    def _storage(self) -> Any:
        """Numba's choice of a folder, and its way to turn compiled code into plain data."""
        with contextlib.suppress(RuntimeError):  # It found no folder that it may write to.
            return CompileResultCacheImpl(self.function)
        return None

    def _key(self, signature: Any, context: Any, source_of: Callable[[Any], _Source]) -> str:
        compiler = [_file_digest(str(Path(__file__).with_name(name))) for name in _COMPILER_FILES]
        versions = numba.__version__, np.__version__, sys.version
        target = context.codegen().magic_tuple(), numba.config.BOUNDSCHECK
        setting = str((compiler, versions, target, self._name, list(map(str, signature))))
        return _digest([setting, self, *_record_classes(signature)], source_of)

    def _path(self, key: str) -> Path:
        module = Path(self.function.__code__.co_filename).stem
        name = f"{module}.{self.function.__name__.strip('<>')}.{key}.nbc"
        return Path(self._storage.locator.get_cache_path(), name)

    def _can_keep(self, key: str) -> bool:
        return not key.startswith("?") and self._storage is not None

    def load_overload(self, signature: Any, context: Any) -> Any:
        key = self._key(signature, context, _source_at_first)
        # Machine code is linked by name, so two versions of a kernel must not share one.
        self.function.__qualname__ = f"_{key.lstrip('?')}.{self._name}"
        if self._can_keep(key) and (content := read_checked(self._path(key))):
            # Numba would first import all that it needs to compile, which takes longer than a
            # small solve. Finished code needs only the runtime.
            rtsys.initialize(context)
            return self._storage.rebuild(context, _loads(content, _record_classes(signature)))
        if key != self._key(signature, context, _source_now):
            raise ModelError(
                "a global that compiled code reads has changed since that code was first used, so "
                "its parts would disagree; make the number a field of the record"
            )
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        key = self._key(signature, compiled.target_context, _source_at_first)
        if not self._can_keep(key) or compiled.library.has_dynamic_globals:
            return
        content = _dumps(self._storage.reduce(compiled), _record_classes(signature))
        with contextlib.suppress(OSError):
            (path := self._path(key)).parent.mkdir(parents=True, exist_ok=True)
            write_checked(path, content)
            versions = sorted(path.parent.glob(self._path("*").name), key=os.path.getmtime)
            for old in versions[:-_KEPT_PER_KERNEL]:
                old.unlink()
