"""Writing a solution as one .npz file, and loading it: arrays, a JSON header and a checksum.

What is kept follows from the solution's dataclass fields, whatever its class. A file holds data
alone. Nothing is pickled.
"""

import dataclasses
import hashlib
import json
import os
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from lpadp.exact.solution import TablePolicy
from lpadp.formats.archive import Arrays, read_arrays
from lpadp.mdp.box import UNBOUNDED
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.kinds.truncated import Truncation
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.policy import Policy, ValueFunction
from lpadp.mdp.second_costs import as_list
from lpadp.mdp.solution import Occupancy, Solution
from lpadp.mdp.storing import Given, Role, Stored, box_data
from lpadp.runtime.arrays import FloatArray
from lpadp.runtime.errors import InputError, TooLargeError
from lpadp.runtime.files import PathLike, check_ordinary, check_writable, reading, replacing
from lpadp.runtime.time_limits import Status, Trace, stoppable
from lpadp.saving.fingerprint import criterion_in, fingerprint, outline
from lpadp.saving.models import Unmatched, model_data, model_for
from lpadp.saving.pieces import PieceReader, PieceWriter, blaming_the_file, is_plain

VERSION = 1
HEADER, CHECKSUM = "lpadp_solution", "checksum"
_MOST_COMPRESSED_BYTES = 8 << 20
_USUAL_FIGURES = (
    *("algorithm", "error_bound", "gains", "parameters"),
    *("post_decision_value", "reduced_gain", "spending", "violation"),
)
"""On a loaded solution, each is None if its method does not give it."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SavedSolution(Solution):
    """A solution from a file. Its method's own figures are attributes, as on the original."""

    lines: tuple[str, ...] = ()
    """What `describe` gave when it was saved."""
    own_figures: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The fields that the method added to `Solution`, by name."""

    def __getattr__(self, name: str) -> Any:
        # A file must not supply a special method, such as `__deepcopy__`.
        if name.startswith("_") or name not in vars(self).get("own_figures", ()):
            raise AttributeError(f"this saved solution has no {name!r}")
        return self.own_figures[name]

    def describe(self) -> list[str]:
        return [*(note for note in self.notes if note not in self.lines), *self.lines]


def _as_data(entry: Any) -> Any:
    """One of the library's records as plain data, which `_READERS` turn back."""
    match entry:
        case Criterion():
            return entry.keywords()
        case Occupancy():
            return dict(vars(entry))
        case Truncation():
            return {**vars(entry), "box": box_data(entry.box)}
        case (Trace(), *_):
            return list(map(dataclasses.asdict, entry))
    return entry


def _kept_fields(solution: Solution) -> dict[str, Any]:
    """Each field that is plain data or a marked function, unless its `saved_as` is None."""
    entries, roles = {}, {"value": "value", "policy": "policy"}
    for field in dataclasses.fields(solution):
        if (role := field.metadata.get("saved_as", "")) is not None:
            entries[field.name] = getattr(solution, field.name)
            roles.setdefault(field.name, role)
    if isinstance(solution, SavedSolution):  # It is being saved again.
        entries |= entries.pop("own_figures")
        roles |= dict.fromkeys(solution.own_figures, "value")
    kept = {}
    for name, entry in entries.items():
        if roles[name] and callable(entry):
            kept[name] = Given(entry, typing.cast(Role, roles[name]))
        elif is_plain(data := _as_data(entry)):
            kept[name] = data
    return kept | {"lines": solution.describe()}


def _status(stored: Stored, key: str) -> str:
    if (status := stored.get(key, str)) not in typing.get_args(Status):
        raise InputError(f"{status!r} is no status")
    return status


def _trace(stored: Stored) -> Trace:
    seconds, figures = (
        tuple(each.number(key) for each in stored.each(key)) for key in ("seconds", "figures")
    )
    return Trace(stored.get("name", str), seconds, figures, stored.get("is_error", bool))


def _occupancy(stored: Stored) -> Occupancy:
    model, weights = stored.solved, stored.floats("weights", [None])
    count = len(weights)
    return Occupancy(
        stored.array("states", [count, model.dimension]),
        stored.array("actions", [count, *model.action_shape]),
        weights,
        stored.integers("times", [count]) if stored.has("times") else None,
    )


def _truncation(stored: Stored) -> Truncation:
    if (box := stored.box("box")) is None:
        raise InputError("a truncation needs a box")
    change = stored.number("change") if stored.has("change") else None
    return Truncation(box, change, stored.number("answer"))


def _figure(stored: Stored, key: str) -> Any:
    """A field whose type only its method knows."""
    entry = stored.fields[key]
    if key == "criterion" and isinstance(entry, dict):
        return criterion_in(stored)
    return tuple(entry) if isinstance(entry, list) else entry


_READERS: dict[object, Callable[[Stored, str], Any]] = {
    int: Stored.whole,
    **dict.fromkeys([float, float | None], Stored.number),
    **dict.fromkeys([str, str | None], lambda stored, key: stored.get(key, str)),
    FloatArray | None: Stored.array,
    Status: _status,
    ValueFunction: lambda stored, key: stored.function(key, "value"),
    Policy: lambda stored, key: stored.function(key, "policy"),
    Occupancy | None: lambda stored, key: _occupancy(stored.section(key)),
    Truncation | None: lambda stored, key: _truncation(stored.section(key)),
    tuple[str, ...]: lambda stored, key: tuple(stored.texts(key)),
    tuple[Trace, ...]: lambda stored, key: tuple(_trace(e.section(key)) for e in stored.each(key)),
}
"""The checked way to read each type that a field of `Solution` has."""


def _solution(stored: Stored) -> SavedSolution:
    types = typing.get_type_hints(SavedSolution)
    common = {
        name: _READERS.get(kind, _figure)(stored, name)
        for name, kind in types.items()
        if stored.has(name)
    }
    # Release 0.2.0 wrote in `repeat` a call that gave the policy again.
    own = {name: _figure(stored, name) for name in stored.fields if name not in (*types, "repeat")}
    own = dict.fromkeys(_USUAL_FIGURES) | own
    return SavedSolution(model=stored.solved, own_figures=own, **common)


def _corrected(solution: SavedSolution, saved_model: Stored) -> SavedSolution:
    """Without the two false claims that release 0.2.0 made about truncated models."""
    is_cut_off = isinstance(solution.policy, TablePolicy) and solution.policy.trusted is not None
    if is_cut_off and (solution.method, solution.status) == ("exact", "solved"):
        solution = dataclasses.replace(solution, status="truncated")
    # It gave a truncated network the parameters, and the bound, of the uncut one.
    if solution.proof is not None and saved_model.fields.get("family") == "queueing-network":
        queues = saved_model.section("parameters").get("queues", list)
        box = saved_model.box("box", len(queues))
        ends = zip(queues, box.upper.tolist(), strict=True) if box else ()
        if any((queue.get("capacity") or UNBOUNDED) > max(end, 1) for queue, end in ends):
            solution = dataclasses.replace(solution, bound=None, proof=None)
    return solution


def checksum(arrays: Arrays) -> bytes:
    """SHA-256 of each array's name, type, shape and bytes, in the order of their names."""
    digest = hashlib.sha256()
    for name in sorted(arrays.keys() - {CHECKSUM}):
        array = arrays[name]
        digest.update(f"{name} {array.dtype.str} {list(array.shape)}\n".encode())
        digest.update(array.ravel().view(np.uint8).data)
    return digest.digest()


def write_file(path: PathLike, header: dict[str, Any], arrays: Arrays) -> None:
    # The header comes first, so that `load` can say what this file is.
    arrays = {HEADER: np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays}
    arrays[CHECKSUM] = np.frombuffer(checksum(arrays), np.uint8)
    is_small = sum(array.nbytes for array in arrays.values()) <= _MOST_COMPRESSED_BYTES
    with replacing(path) as file:
        (np.savez_compressed if is_small else np.savez)(file, **arrays)  # type: ignore[arg-type]


def _array_name(member: str) -> str:
    if not member.endswith(".npy"):
        raise Unmatched(f"this is not a saved solution, since it holds {member!r}")
    return member.removesuffix(".npy")


def read_file(path: PathLike) -> tuple[dict[str, Any], Arrays]:
    """The header and the arrays, once the version and the checksum are seen to fit."""
    check_ordinary(path)
    with open(path, "rb") as file:
        if not b"PK\x03\x04".startswith(file.read(4)):
            raise InputError("this is not a saved solution")
    try:
        arrays = read_arrays(path, _array_name)
    except (TooLargeError, Unmatched):
        raise
    except InputError as error:
        raise InputError(f"the file is cut short or damaged: {error}") from None
    if HEADER not in arrays:
        is_model = "P" in arrays or "indptr" in arrays
        hint = "; it holds a model, which lpadp.load reads" if is_model else ""
        raise InputError(f"this is not a saved solution{hint}")
    with blaming_the_file():
        header = json.loads(arrays[HEADER].tobytes())
        if (version := Stored(header, None).whole("version", 1)) > VERSION:
            raise Unmatched(
                f"it is in format {version}, and this lpadp reads up to {VERSION}; upgrade lpadp"
            )
        if CHECKSUM not in arrays or arrays[CHECKSUM].tobytes() != checksum(arrays):
            raise InputError("its contents do not match their checksum")
    return header, arrays


@stoppable
def write_solution(solution: Solution, path: PathLike) -> None:
    check_writable(path)
    model, writer = solution.model, PieceWriter(solution.model, solution.policy)
    if (data := model_data(model)) is None:
        data = {**outline(model), "fingerprint": fingerprint(model, writer.probes, solution.policy)}
    header = {
        "version": VERSION,
        "model": writer.encoded(data),
        "solution": writer.encoded(_kept_fields(solution)),
        "pieces": writer.pieces,
    }
    write_file(path, header, writer.arrays)


@stoppable
def read_solution(
    path: PathLike, model: Model | None, functions: Iterable[Any] | Any, changed: bool
) -> SavedSolution:
    """With `changed`, the result's figures may not hold for its model, so it is only a start."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"load_solution takes a file's path first, not a {type(path).__name__}")
    if model is not None:
        require_model(model)
    given = as_list(functions)
    with reading(path):
        header, arrays = read_file(path)
        with blaming_the_file():
            reader = PieceReader(arrays, given, header["solution"]["keys"].get("winner"))
            saved_model = Stored(reader.decoded(header["model"]), None)
            model = model_for(saved_model, model, changed)
            reader.restore(Stored(header, None).get("pieces", list), model)
            solution = _solution(Stored(reader.decoded(header["solution"]), model))
            return _corrected(solution, saved_model)


def load_solution(
    path: PathLike, model: Model | None = None, *, functions: Iterable[Any] | Any = ()
) -> SavedSolution:
    """The solution that `solution.save(path)` wrote.

    A bundled family or a table is in the file. Give any other `model`, and in `functions` those of
    your own that the solution calls, such as a basis. One that behaves differently is an error.
    """
    return read_solution(path, model, functions, changed=False)
