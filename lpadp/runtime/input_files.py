"""The files that models have read in this process, as Python's audit events show them.

A read is a model's if the user's code makes it while lpadp is calling that code: as a model file
runs, in its `model()`, or later in `outcomes`. What the program read by itself before it built a
model may be that model's data too.
"""

import contextlib
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType, ModuleType
from typing import Any

from lpadp.runtime.errors import is_users_file, is_users_module

_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/fd/")
_Stamp = tuple[int, int, int] | None


@dataclass(frozen=True)
class _Input:
    spelling: str
    """As the model gave it, so that it follows a folder that is copied or moved."""
    stamp: _Stamp
    """At the latest read."""
    readers: frozenset[tuple[str, str]]
    """The file and name of each of the user's functions that was under way."""


_inputs: dict[str, _Input] = {}
_read_by_program: set[_Stamp] = set()
_read_before_a_model: set[_Stamp] = set()
_outputs: set[_Stamp] = set()


def _stamp(path: str) -> _Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _place(code: CodeType) -> tuple[str, str]:
    return code.co_filename, code.co_qualname


def note_input(path: str | os.PathLike[str], readers: Sequence[CodeType] = ()) -> None:
    """That these functions are reading it now or, with none, that a model depends on it."""
    earlier = _inputs.get(full := os.path.abspath(path))
    places = earlier.readers if earlier else frozenset()
    if readers or not places:
        _inputs[full] = _Input(os.fspath(path), _stamp(full), places.union(map(_place, readers)))


def _note_read(path: str, frame: FrameType | None) -> None:
    """By the user's functions on the stack that lpadp has called, or else by the program."""
    readers, is_ours = list[CodeType](), False
    while frame is not None:
        if (module := str(frame.f_globals.get("__name__"))).startswith("lpadp."):
            if readers:
                return note_input(path, readers)
            is_ours = True
        elif is_users_module(module):
            readers.append(frame.f_code)
        frame = frame.f_back
    if readers and not is_ours:
        _read_by_program.add(_stamp(path))


def note_new_model() -> None:
    _read_before_a_model.update(_read_by_program - _outputs)
    _read_by_program.clear()


def may_be_input(path: str | os.PathLike[str]) -> bool:
    """Whether the program read this file, as it is now, before it built a model."""
    stamp = _stamp(os.fspath(path))
    return stamp is not None and stamp[1] > 0 and stamp in _read_before_a_model


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" and event != "sqlite3.connect":
        return
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
        return
    # An error here would fail the open itself. A descriptor, for one, has no path.
    with contextlib.suppress(TypeError, ValueError, OSError):
        path = os.fsdecode(arguments[0])
        if is_users_file(os.path.abspath(path)) and not path.startswith(_SYSTEM_FOLDERS):
            source = importlib.util.source_from_cache(path) if "__pycache__" in path else path
            _note_read(source, sys._getframe().f_back)


sys.addaudithook(_audit)


def _names_of(target: str | os.PathLike[str]) -> list[str]:
    """The inputs that are this file, under any name or link."""
    if not os.path.exists(target):
        return []
    return [
        path for path in list(_inputs) if os.path.exists(path) and os.path.samefile(path, target)
    ]


def input_named(target: str | os.PathLike[str]) -> str | None:
    """What a model called this file, if one has read it."""
    return next((_inputs[path].spelling for path in _names_of(target)), None)


def forget_input(target: str | os.PathLike[str], *, unless_read_by_code: bool = False) -> None:
    for path in _names_of(target):
        if not (unless_read_by_code and _inputs[path].readers):
            del _inputs[path]


def note_output(target: str | os.PathLike[str]) -> None:
    forget_input(target)  # A model may have read, or looked for, a file that is gone.
    _outputs.add(_stamp(os.fspath(target)))


def content_digest(path: str) -> str:
    """Empty if it is not a file that can be read."""
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    return ""


def files_read_by(code: Iterable[CodeType]) -> dict[str, str | None]:
    """Each one's `content_digest`, or None if it has changed since it was last read."""
    places = set(map(_place, code))
    return {
        each.spelling: content_digest(path) if _stamp(path) == each.stamp else None
        for path, each in list(_inputs.items())
        if each.readers & places
    }


def import_for_model(name: str, members: Any) -> ModuleType:
    """Import now what a model's function will. Bytecode could hide an edit in the same second."""
    known, before, sys.dont_write_bytecode = set(sys.modules), sys.dont_write_bytecode, True
    try:
        return __import__(name, fromlist=members)
    finally:
        sys.dont_write_bytecode = before
        for new in sys.modules.keys() - known:
            if is_users_module(new) and (file := getattr(sys.modules[new], "__file__", None)):
                note_input(file)


def forget_outdated_modules() -> None:
    """Have the modules that models imported read afresh, if one or its data has changed."""
    imported = {
        name: file
        for name, module in list(sys.modules.items())
        if (file := getattr(module, "__dict__", {}).get("__file__")) in _inputs
        if is_users_module(name) and name != "__main__"
    }
    files = set(imported.values())
    if any(
        files & {path, *(file for file, _ in each.readers)} and _stamp(path) != each.stamp
        for path, each in list(_inputs.items())
    ):
        for name in imported:
            package, _, member = name.rpartition(".")
            del sys.modules[name]
            getattr(sys.modules.get(package), "__dict__", {}).pop(member, None)
