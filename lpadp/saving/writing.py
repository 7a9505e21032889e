"""Writing a solution as one .npz file: arrays, a JSON header and a checksum. Nothing is pickled."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lpadp.mdp.criterion import Criterion
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.model import Model
from lpadp.mdp.storing import Given, box_data, is_variant, kind_of, saved_method
from lpadp.runtime.errors import InputError
from lpadp.runtime.files import PathLike, check_writable, replacing
from lpadp.runtime.time_limits import stoppable
from lpadp.saving import user_functions
from lpadp.saving.fingerprint import fingerprint, outline
from lpadp.saving.kinds import family_class
from lpadp.saving.probes import Probes, probes_of

if TYPE_CHECKING:
    from lpadp.mdp.solution import Solution

VERSION = 1
HEADER, CHECKSUM = "lpadp_solution", "checksum"
FIGURES = ("gain", "objective", "bound", "error_bound", "violation", "reduced_gain")
TEXTS = ("proof", "winner", "algorithm")
ARRAYS = ("weights", "prices", "gains", "spending", "spending_half_width", "parameters")
_MOST_COMPRESSED_BYTES = 8 << 20


def checksum(arrays: Mapping[str, NDArray[Any]]) -> NDArray[np.uint8]:
    """SHA-256 of each array's name, type, shape and bytes, in the order of their names."""
    digest = hashlib.sha256()
    for name in sorted(arrays.keys() - {CHECKSUM}):
        array = arrays[name]
        digest.update(f"{name} {array.dtype.str} {list(array.shape)}\n".encode())
        digest.update(array.ravel().view(np.uint8).data)
    return np.frombuffer(digest.digest(), np.uint8)


def model_data(model: Model) -> dict[str, Any] | None:
    """All that is needed to build it again, or None for a model that is a user's code."""
    if isinstance(model, TabularMDP):
        return {"family": "table", "parameters": model.stored(), **outline(model)}
    family = kind_of(model)
    if family is None or "terminal" in vars(model) or family_class(family) is not type(model):
        return None
    return {"family": family, "parameters": model.stored(), **outline(model)}  # type: ignore[attr-defined]


class _Writer:
    """Turns data into JSON in which arrays and pieces are references to `arrays` and `pieces`."""

    def __init__(self, solution: "Solution") -> None:
        self._solution, self._model = solution, solution.model
        self.arrays: dict[str, NDArray[Any]] = {}
        self.pieces: list[dict[str, Any]] = []
        """Each refers only to those before it."""
        self._done: dict[int, tuple[object, Any]] = {}

    @cached_property
    def probes(self) -> Probes:
        return probes_of(self._model, self._solution.policy)

    def plain(self, data: Any) -> Any:
        if isinstance(data, np.generic):
            data = data.item()
        if isinstance(data, float) and not math.isfinite(data):
            return {"number": str(data)}
        if data is None or isinstance(data, str | int | float):
            return data
        if isinstance(data, list | tuple):
            return list(map(self.plain, data))
        if isinstance(data, dict):
            return {"keys": {key: self.plain(each) for key, each in data.items()}}
        thing = data.piece(self._model.dimension) if isinstance(data, Given) else data
        if id(thing) not in self._done:
            role = data.role if isinstance(data, Given) else None
            self._done[id(thing)] = thing, self._reference(thing, role)
        return self._done[id(thing)][1]

    def _reference(self, thing: Any, role: Any) -> dict[str, Any]:
        if isinstance(thing, np.ndarray):
            self.arrays[name := f"a{len(self.arrays)}"] = thing
            return {"array": name}
        if isinstance(thing, Model):
            return self._other_model(thing)
        if (method := saved_method(thing)) and self._is_rebuildable(method[0]):
            return self._piece("method", {"of": method[0], "name": method[1]})
        if (kind := kind_of(thing)) and self._is_rebuildable(thing):
            return self._piece(kind, thing.stored())
        if role is None:
            raise InputError(f"this solution holds a {type(thing).__name__}, which cannot be saved")
        given = Given(thing, role)
        if (table := user_functions.tabulated(self._model, given)) is not None:
            return self._piece(table.saved_as, table.stored())
        return self._piece(
            "own", user_functions.description(self._model, given, self.probes.states)
        )

    def _is_rebuildable(self, piece: object) -> bool:
        """Not if it was made for another model that is a user's code."""
        own = getattr(piece, "model", self._model)
        is_ours = is_variant(own, self._model) or self._model.same_dynamics(own)
        return is_ours or model_data(own) is not None

    def _other_model(self, model: Model) -> dict[str, Any]:
        if not is_variant(model, self._model) and (data := model_data(model)) is not None:
            return self._piece("other-model", data)
        return self._piece("model", {"criterion": model.criterion.keywords()})

    def _piece(self, kind: str, fields: dict[str, Any]) -> dict[str, Any]:
        piece = {"kind": kind, "fields": self.plain(fields)}
        self.pieces.append(piece)
        return {"piece": len(self.pieces) - 1}


def _solution_data(solution: "Solution") -> dict[str, Any]:
    occupancy, cut = solution.occupancy, solution.truncation
    after, criterion = (getattr(solution, k, None) for k in ("post_decision_value", "criterion"))
    return {
        **{key: getattr(solution, key) for key in ("method", "status", "seconds", "iterations")},
        **{key: getattr(solution, key, None) for key in (*FIGURES, *TEXTS, *ARRAYS)},
        "lines": solution.describe(),
        "notes": solution.notes,
        "criterion": criterion.keywords() if isinstance(criterion, Criterion) else None,
        "value": Given(solution.value, "value"),
        "policy": Given(solution.policy, "policy"),
        "post_decision_value": None if after is None else Given(after, "value"),
        "occupancy": None if occupancy is None else dict(vars(occupancy)),
        "truncation": None if cut is None else {**vars(cut), "box": box_data(cut.box)},
        "history": list(map(dataclasses.asdict, solution.history)),
    }


@stoppable
def write_solution(solution: "Solution", path: PathLike) -> None:
    check_writable(path)
    model, writer = solution.model, _Writer(solution)
    if (data := model_data(model)) is None:
        data = {**outline(model), "fingerprint": fingerprint(model, writer.probes, solution.policy)}
    header = {
        "version": VERSION,
        "model": writer.plain(data),
        "solution": writer.plain(_solution_data(solution)),
        "pieces": writer.pieces,
    }
    arrays = {HEADER: np.frombuffer(json.dumps(header).encode(), np.uint8), **writer.arrays}
    arrays[CHECKSUM] = checksum(arrays)
    is_small = sum(array.nbytes for array in arrays.values()) <= _MOST_COMPRESSED_BYTES
    with replacing(path) as file:
        (np.savez_compressed if is_small else np.savez)(file, **arrays)  # type: ignore[arg-type]
