"""Writing a file so that it is either complete or untouched."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from lpadp.mdp.errors import InputError

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike) -> Path:
    """The file that `path` leads to. Call it before long work, to fail early."""
    target = Path(os.path.realpath(path))
    if os.path.exists(target) and not target.is_file():
        raise InputError(f"cannot write {path}: it is not an ordinary file")
    if not os.path.isdir(target.parent):
        raise InputError(f"cannot write {path}: there is no folder {target.parent}")
    if not all(os.access(p, os.W_OK) for p in (target.parent, target) if os.path.exists(p)):
        raise InputError(f"cannot write {path}: permission denied")
    return target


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
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)
