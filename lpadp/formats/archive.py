"""Tabular models in NumPy's .npz files. Nothing is pickled."""

import contextlib
import math
import os
import sys
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from numpy.lib import format as npy
from numpy.typing import NDArray

from lpadp.formats.assembly import OwnActionsMDP
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.model import Model
from lpadp.runtime.arrays import as_integers
from lpadp.runtime.errors import InputError, suggestion
from lpadp.runtime.files import PathLike, replacing
from lpadp.runtime.input_files import forget_input
from lpadp.runtime.memory import require_memory

_TEXT_BYTES = 150
"""A name as a Python string, in a tuple and a set."""
_SPARSE = ("data", "indices", "indptr", "shape")
_SCIPY_MARKS = ("format", "_is_array")
_CRITERION = ("discount", "horizon", "criterion")
_NAMES = ("state_names", "action_names")
_FIGURES = ("costs", "rewards", "terminal")
_SINGLES = ("start", "first_axis")
_KEYS = ("P", *_SPARSE, *_FIGURES, *_CRITERION, *_SINGLES, *_NAMES, "action_labels")
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError),  # In the archive.
    *(ValueError, TypeError, SyntaxError, tokenize.TokenError, MemoryError),  # In an array.
    OverflowError,
)

Arrays = dict[str, NDArray[Any]]


def _key(member: str) -> str:
    key = member.removesuffix(".npy")
    if key == "lpadp_solution":
        raise InputError("this is a saved solution, for lpadp.load_solution or lpadp decide")
    if key not in (*_KEYS, *_SCIPY_MARKS):
        unnamed = "save each array by name, as in np.savez(path, P=P, costs=c)"
        advice = unnamed if key == "arr_0" else suggestion(key, _KEYS)
        raise InputError(f"unknown array {key!r}; {advice}")
    return key


def _loaded_bytes(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int:
    """What an array will take once it is in use, from its header, which must fit its size."""
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("it is not compressed as NumPy does it")
    with archive.open(member) as stream:
        old = npy.read_magic(stream) == (1, 0)
        shape, _, kind = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(stream)
        count, held = math.prod(shape), member.file_size - stream.tell()
    if kind.hasobject:
        raise ValueError("it needs pickle, which could run code")
    # Only an array that is read to its end has its checksum tested.
    if count * kind.itemsize != held or (count and not held):
        raise ValueError(f"its header says {shape} of {kind}, but it has {held:,} bytes")
    in_place = kind.kind in "fi" and kind.itemsize >= 4
    return held + count * (_TEXT_BYTES if kind.kind in "SU" else 0 if in_place else 8)


@contextlib.contextmanager
def _damage_means(problem: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"{problem} ({error})") from None


def read_arrays(path: PathLike, key_of: Callable[[str], str]) -> Arrays:
    """The arrays of an .npz file, under `key_of` each member's name, if they fit in memory."""
    arrays, needed = {}, 0
    unreadable = "{} is not a plain array of numbers or text".format
    with (
        open(path, "rb") as file,
        _damage_means("this is not a readable .npz file"),
        zipfile.ZipFile(file) as archive,
    ):
        members = {key_of(member.filename): member for member in archive.infolist()}
        # A damaged list of members can hide some in the comment of another.
        if len(members) < len(archive.infolist()) or any(m.comment for m in members.values()):
            raise ValueError("its list of arrays is damaged, or has one twice")
        for key, member in members.items():
            with _damage_means(unreadable(key)):
                needed += _loaded_bytes(archive, member)
        require_memory(needed, "its arrays", "store P in the sparse form, or in float32")
        for key, member in members.items():
            with _damage_means(unreadable(key)), archive.open(member) as stream:
                arrays[key] = npy.read_array(stream, allow_pickle=False)
    return arrays


def _plain(array: NDArray[Any]) -> Any:
    """As Python's numbers and strings."""
    if array.dtype.kind == "U" and array.size:
        codes = np.ascontiguousarray(array).ravel().view(array.dtype.str[0] + "u4")
        if ((codes > sys.maxunicode) | (codes >> 11 == 0xD800 >> 11)).any():
            raise InputError("a name holds a code that is not a character")
    return (np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array).tolist()


def _single(arrays: Arrays, key: str) -> Any:
    if arrays[key].size != 1:
        raise InputError(f"{key} must be one value, not an array of shape {arrays[key].shape}")
    return _plain(arrays[key].reshape(()))


def _matrix(arrays: Arrays) -> Any:
    missing = [key for key in _SPARSE if key not in arrays]
    if "P" in arrays:
        if len(missing) < len(_SPARSE):
            raise InputError("give either P or data, indices, indptr and shape, not both")
        return arrays["P"]
    if missing:
        raise InputError(f"P is missing, and so is {missing[0]} of its sparse form")
    if "format" in arrays and (layout := _single(arrays, "format")) != "csr":
        raise InputError(f"the sparse form must be csr, not {layout}; save P.tocsr()")
    indices, indptr, shape = (
        arrays[key] if arrays[key].dtype == np.int32 else as_integers(arrays[key], key)
        for key in _SPARSE[1:]
    )
    try:
        return scipy.sparse.csr_array((arrays["data"], indices, indptr), tuple(shape.tolist()))
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"data, indices, indptr and shape are not a CSR matrix: {error}") from None


def read_archive(path: Path, overrides: dict[str, Any]) -> TabularMDP:
    """The model in an .npz file. `overrides` change its criterion."""
    arrays = read_arrays(path, _key)
    stated = {key: _single(arrays, key) for key in _CRITERION if key in arrays}
    keywords = Criterion.keywords_after(stated, overrides)
    for key in arrays.keys() & _FIGURES:
        if arrays[key].dtype.kind not in "fiub":
            raise InputError(f"{key} must hold real numbers, not {arrays[key].dtype}")
        keywords[key] = arrays[key]
    for key in arrays.keys() & _NAMES:
        keywords[key] = list(map(str, _plain(arrays[key].ravel())))
    keywords |= {key: _single(arrays, key) for key in _SINGLES if key in arrays}
    if "action_labels" not in arrays:
        return TabularMDP(_matrix(arrays), **keywords)
    labels, table = keywords.pop("action_names", ()), arrays["action_labels"]
    return OwnActionsMDP(_matrix(arrays), labels=labels, action_labels=table, **keywords)


def save_model(model: Model, path: PathLike) -> None:
    """Write a tabular model as an .npz file that `load` reads back."""
    if not isinstance(model, Model) or (table := model.as_table()) is None:
        raise InputError(f"only a tabular model can be saved as arrays, not {model!r}")
    if Path(path).suffix.casefold() != ".npz":
        raise InputError(f"{os.fspath(path)}: the name of a saved model must end in .npz")
    matrix = table.transition_matrix
    terminal = table.terminal(table.box.states())
    fields = {
        **{key: getattr(matrix, key) for key in _SPARSE},
        f"{table.payoff}s": table.sign * table.costs + 0.0,
        **table.criterion.keywords(),
        "start": table.start.item(),
        "terminal": terminal if terminal.any() else None,
        "state_names": table.state_names,
        "action_names": table.labels or table.action_names,
        "action_labels": table.action_labels,
    }
    forget_input(path, unless_read_by_code=True)  # A loaded model may be saved in its own place.
    with replacing(path) as file:
        np.savez(file, **{key: value for key, value in fields.items() if value is not None})
