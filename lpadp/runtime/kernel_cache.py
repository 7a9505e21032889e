"""Compiled kernels on disk. A cache that is missing, full or damaged costs only compile time."""

import contextlib
import functools
import hashlib
import pickle
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba.core import caching
from numba.core.runtime import rtsys


@functools.cache
def _source_digest() -> str:
    """A digest of every file with compiled code. Constants that kernels read must live in one."""
    package = Path(__file__).parents[1]
    families = package / "models" if (package / "models").is_dir() else package.parent / "models"
    files = [path for folder in (package, families) for path in folder.rglob("*.py")]
    declares = re.compile(rb"\n@(kernel|inlined|record|intrinsic|register_model)")
    sources = sorted(set(filter(declares.search, map(Path.read_bytes, files))))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4)


class _FilePerSignature(caching.IndexDataCacheFile):  # type: ignore[misc]
    """Numba numbers its files in an index, where two processes can give two kernels one number.

    A file starts with a checksum, since damaged machine code would load and run.
    """

    def _path(self, key: Any) -> Path:
        digest = hashlib.sha256(f"{self._source_stamp} {self._version} {key}".encode())
        name = f"{self._index_name.removesuffix('.nbi')}.{digest.hexdigest()[:24]}.nbc"
        return Path(self._cache_path, name)

    def save(self, key: Any, data: Any) -> None:
        content = self._dump((key, data))
        with self._open_for_write(self._path(key)) as file:
            file.write(_checksum(content) + content)

    def load(self, key: Any) -> Any:
        try:
            saved = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, content = saved[:4], saved[4:]
        if not content or checksum != _checksum(content):
            return None
        saved_key, data = pickle.loads(content)
        return data if saved_key == key else None


class _KeyedCache(caching.FunctionCache):  # type: ignore[misc]
    """Numba's cache watches only a kernel's own file; this one is keyed on all of them."""

    def __init__(self, function: Callable[..., Any], is_covered: Callable[[Any], bool]) -> None:
        super().__init__(function)
        name, self._is_covered = self._impl.filename_base, is_covered
        self._cache_file = _FilePerSignature(self.cache_path, name, _source_digest())

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba would first import all that it needs to compile, which takes longer than a small
        # solve. Finished code needs only the runtime, and a compilation does its own imports.
        rtsys.initialize(context)
        return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if all(map(self._is_covered, signature)):
            with contextlib.suppress(OSError):
                super().save_overload(signature, compiled)


def cache_for(function: Callable[..., Any], is_covered: Callable[[Any], bool]) -> Any:
    """`is_covered` says whether an argument's type has all its compiled code in our own files."""
    try:
        return _KeyedCache(function, is_covered)
    except RuntimeError:  # Numba found no folder that it may write to.
        return caching.NullCache()
