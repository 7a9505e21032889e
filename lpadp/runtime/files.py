"""Checks on files to read, and writing one so that it is either complete or untouched."""

import contextlib
import os
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from lpadp.runtime.errors import InputError, TooLargeError
from lpadp.runtime.input_files import input_named, may_be_input, note_output

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Whatever goes wrong in reading is bad input, and its message names the file."""
    name = os.fspath(path)
    try:
        yield
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{name}: this is not UTF-8 text; save the file as UTF-8") from None
    except InputError as error:
        raise type(error)(f"{name}: {error}") from error.__cause__


def check_size(path: PathLike, most_bytes: int) -> None:
    if os.path.getsize(path) > most_bytes:
        raise TooLargeError(f"a file of this kind may have at most {most_bytes >> 20:,} MB")


def check_ordinary(path: PathLike) -> None:
    """A pipe or a device may never end, and cannot be read twice."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError("this is not an ordinary file")


def overwritten_input(path: PathLike) -> str | None:
    """What writing here would destroy: a file that a model has read, or code that one may yet."""
    if (name := input_named(path)) is not None:
        return f"{name}, which the model has read"
    is_code = os.path.realpath(path).endswith(".py") and os.path.exists(path)
    return f"the Python file {path}" if is_code else None


def check_writable(path: PathLike) -> Path:
    """The file that `path` leads to. Call it before long work, to fail early."""
    target = Path(os.path.realpath(path))
    if os.path.exists(target) and not target.is_file():
        raise InputError(f"cannot write {path}: it is not an ordinary file")
    if not os.path.isdir(target.parent):
        raise InputError(f"cannot write {path}: there is no folder {target.parent}")
    if not all(os.access(p, os.W_OK) for p in (target.parent, target) if os.path.exists(p)):
        raise InputError(f"cannot write {path}: permission denied")
    if (lost := overwritten_input(path)) is not None:
        raise InputError(f"cannot write {path}: it would overwrite {lost}; name another file")
    return target


def check_outputs(outputs: Mapping[str, str | None], inputs: Iterable[str | None]) -> None:
    """Before long work: each option's file can be written, and is no input or other output."""
    taken = {path: f"the input {path}" for path in inputs if path and os.path.exists(path)}
    for option, path in outputs.items():
        if path is not None:
            if (lost := overwritten_input(path)) is not None:
                raise InputError(f"{option} would overwrite {lost}")
            target = check_writable(path)
            for other, what in taken.items():
                both_exist = target.exists() and os.path.exists(other)
                if target.samefile(other) if both_exist else str(target) == other:
                    raise InputError(f"{option} would overwrite {what}")
            taken[str(target)] = f"the file of {option}"


def _kind(path: Path) -> object:
    """What outputs of one kind share: an archive's first member, or a text's first headings."""
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.namelist()[:1]
    with open(path, "rb") as file:
        return file.readline(200).strip().split(b",")[:3]


def read_text(path: PathLike, most_bytes: int) -> str:
    """A UTF-8 file's text. Whatever goes wrong is an InputError that names the file."""
    with reading(path):
        check_ordinary(path)
        check_size(path, most_bytes)
        return Path(path).read_text(encoding="utf-8-sig")


@contextlib.contextmanager
def replacing(path: PathLike, *, text: bool = False) -> Iterator[IO[Any]]:
    """A new file, which takes the place of `path` once it is written without an error."""
    target = check_writable(path)
    draft = target.with_name(f".lpadp-{os.urandom(6).hex()}.part")
    try:
        with open(draft, "x", encoding="utf-8", newline="") if text else open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if may_be_input(target) and _kind(target) != _kind(draft):
            raise InputError(
                f"cannot write {path}: this program read it before it built a model, and it is "
                "not an earlier output of this kind; name another file, or delete it first"
            )
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
        note_output(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)
