"""Loading a saved solution. A file holds data alone, and names nothing that could be run."""

import contextlib
import json
import os
import typing
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lpadp.formats.archive import read_arrays
from lpadp.formats.kinds import class_of
from lpadp.formats.saved_models import Unmatched, model_for, restored_model
from lpadp.mdp import saving, stand_ins
from lpadp.mdp.arrays import FloatArray
from lpadp.mdp.box import UNBOUNDED
from lpadp.mdp.budget import Trace
from lpadp.mdp.calls import stoppable
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.errors import InputError, TooLargeError
from lpadp.mdp.files import PathLike, check_ordinary, reading
from lpadp.mdp.fingerprint import criterion_in
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.policy import ValueFunction, heuristics_of
from lpadp.mdp.solution import Occupancy, Solution, Status
from lpadp.mdp.spending import as_list
from lpadp.mdp.storing import Given, Stored, kind_of
from lpadp.mdp.truncation import Truncation

_NONSENSE = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RecursionError)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SavedSolution(Solution):
    """A solution from a file. A figure that its method does not give is None."""

    lines: tuple[str, ...] = ()
    criterion: Criterion | None = None
    """What the values approximate, where the method says."""
    algorithm: str | None = None
    error_bound: float | None = None
    violation: float | None = None
    reduced_gain: float | None = None
    gains: FloatArray | None = None
    spending: FloatArray | None = None
    spending_half_width: FloatArray | None = None
    parameters: FloatArray | None = None
    post_decision_value: ValueFunction | None = None

    def describe(self) -> list[str]:
        return [*(note for note in self.notes if note not in self.lines), *self.lines]


def _key(member: str) -> str:
    if not member.endswith(".npy"):
        raise Unmatched(f"this is not a saved solution, since it holds {member!r}")
    return member.removesuffix(".npy")


def _read_arrays(path: PathLike) -> dict[str, NDArray[Any]]:
    check_ordinary(path)
    with open(path, "rb") as file:
        if not b"PK\x03\x04".startswith(file.read(4)):
            raise InputError("this is not a saved solution")
    try:
        arrays = read_arrays(path, _key)
    except (TooLargeError, Unmatched):
        raise
    except InputError as error:
        raise InputError(f"the file is cut short or damaged: {error}") from None
    if saving.HEADER not in arrays:
        hint = "; it holds a model, which lpadp.load reads" * bool(arrays.keys() & {"P", "indptr"})
        raise InputError(f"this is not a saved solution{hint}")
    return arrays


def _header(arrays: dict[str, NDArray[Any]]) -> dict[str, Any]:
    header: dict[str, Any] = json.loads(arrays[saving.HEADER].tobytes())
    if (version := Stored(header, None).whole("version", 1)) > saving.VERSION:
        raise Unmatched(
            f"it is in format {version}, and this lpadp reads up to {saving.VERSION}; upgrade lpadp"
        )
    if not np.array_equal(arrays.get(saving.CHECKSUM, ()), saving.checksum(arrays)):
        raise InputError("its contents do not match their checksum")
    return header


def _own_functions(data: Any, dimension: int) -> Iterator[Any]:
    """The user's functions within some pieces."""
    if isinstance(data, Given):
        data = data.piece(dimension)
        if not kind_of(data):
            yield data
    if kind_of(data) and not isinstance(data, Model):
        data = data.stored()
    if isinstance(data, list | dict):
        for each in data.values() if isinstance(data, dict) else data:
            yield from _own_functions(each, dimension)


def _offered(model: Model, winner: object) -> Iterator[Any]:
    """The functions in what the model itself suggests, which its user need not give again."""
    from lpadp.alp.suggestion import suggestion_for
    from lpadp.improvement.hints import hints_for
    from lpadp.learning.approximation import store_for

    rules = heuristics_of(model)
    yield from (rules[name] for name in sorted(rules, key=lambda name: name != winner))
    stores = [store_for(model, None, after) for after in (False, True)]
    parts = [*stores, suggestion_for(model).basis, *hints_for(model).bases]
    yield from _own_functions([Given(part, "function") for part in parts], model.dimension)


class _Reader:
    def __init__(self, arrays: dict[str, NDArray[Any]], functions: list[Given]) -> None:
        self._arrays, self._functions = arrays, functions
        self._pieces: list[Any] = []
        self._winner: object = None

    def data(self, plain: Any) -> Any:
        match plain:
            case list():
                return list(map(self.data, plain))
            case {"keys": dict(keys)}:
                return {key: self.data(each) for key, each in keys.items()}
            case {"array": str(name)} if name in self._arrays:
                return self._arrays[name]
            case {"piece": int(number)} if 0 <= number < len(self._pieces):
                return self._pieces[number]
            case {"number": "inf" | "-inf" | "nan"}:
                return float(plain["number"])
            case dict():
                raise InputError(f"{str(plain)[:60]} refers to nothing")
        return plain

    def solution(self, header: dict[str, Any], given: Model | None, changed: bool) -> SavedSolution:
        model = model_for(saved := Stored(self.data(header["model"]), None), given, changed)
        self._winner = header["solution"]["keys"].get("winner")
        for piece in Stored(header, None).get("pieces", list):
            with _within(kind := Stored(piece, None).get("kind", str)):
                self._pieces.append(self._piece(kind, Stored(self.data(piece["fields"]), model)))
        found = _solution(Stored(self.data(header["solution"]), model))
        is_false = found.proof is not None and _was_cut_afterwards(saved)
        return replace(found, bound=None, proof=None) if is_false else found

    def _piece(self, kind: str, stored: Stored) -> Any:
        model = stored.solved
        if kind == "model":
            criterion = criterion_in(stored)
            is_same = criterion == model.criterion
            return model if is_same else model.with_criterion(**criterion.keywords())
        if kind == "other-model":
            other = restored_model(stored)
            if (other.dimension, other.action_size) != (model.dimension, model.action_size):
                raise InputError("its states or actions have another shape")
            return other
        if kind == "method":
            owner = stored.fields["of"]
            return getattr(owner, owner.saved_methods[stored.get("name", str)])
        return self._own(stored) if kind == "own" else class_of(kind, model).restored(stored)

    def _own(self, stored: Stored) -> Any:
        name = stored.get("name", str)
        given = [each.thing for each in self._functions]
        given += _own_functions(self._functions, stored.solved.dimension)
        for function in sorted(given, key=lambda each: stand_ins.name_of(each) != name):
            if stand_ins.is_described(function, stored):
                return function
        with contextlib.suppress(InputError):
            for function in _offered(stored.solved, self._winner):
                if stand_ins.is_described(function, stored):
                    return function
        advice = (
            "none of the functions given has the same results"
            if self._functions
            else "give it, as in load_solution(path, model, functions=[...])"
        )
        raise Unmatched(f"it needs {stand_ins.described(stored)}, which is not data; {advice}")


@contextlib.contextmanager
def _within(place: str) -> Iterator[None]:
    """Whatever goes wrong in building from a file's data is a fault of the file."""
    try:
        yield
    except Unmatched:
        raise
    except _NONSENSE as error:
        detail = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"{place}: {detail}") from None


def _was_cut_afterwards(saved: Stored) -> bool:
    """Release 0.2.0 gave a truncated network the parameters, and the bound, of the uncut one."""
    if saved.fields.get("family") != "queueing-network":
        return False
    stated = [queue.get("capacity") for queue in saved.section("parameters").get("queues", list)]
    box = saved.box("box", len(stated))
    ends = zip(stated, box.upper.tolist(), strict=True) if box else ()
    return any((capacity or UNBOUNDED) > max(end, 1) for capacity, end in ends)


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


def _solution(stored: Stored) -> SavedSolution:
    readers: dict[str, Callable[[str], Any]] = {
        **dict.fromkeys(saving.FIGURES, stored.number),
        **dict.fromkeys(saving.TEXTS, lambda key: stored.get(key, str)),
        **dict.fromkeys(saving.ARRAYS, stored.array),
        "criterion": lambda key: criterion_in(stored),
        "notes": lambda key: tuple(stored.texts(key)),
        "post_decision_value": lambda key: stored.function(key, "value"),
        "occupancy": lambda key: _occupancy(stored.section(key)),
        "truncation": lambda key: _truncation(stored.section(key)),
    }
    if (status := stored.get("status", str)) not in typing.get_args(Status):
        raise InputError(f"{status!r} is no status")
    method, policy = stored.get("method", str), stored.function("policy", "policy")
    # Release 0.2.0 wrote "solved" for a box that cut the model off.
    if (method, status) == ("exact", "solved") and getattr(policy, "trusted", None) is not None:
        status = "truncated"
    return SavedSolution(
        model=stored.solved,
        method=method,
        status=typing.cast(Status, status),
        seconds=stored.number("seconds"),
        iterations=stored.whole("iterations"),
        value=stored.function("value", "value"),
        policy=policy,
        lines=tuple(stored.texts("lines")),
        history=tuple(_trace(each.section("history")) for each in stored.each("history")),
        **{key: read(key) for key, read in readers.items() if stored.has(key)},
    )


def load_solution(
    path: PathLike, model: Model | None = None, *, functions: Iterable[Any] | Any = ()
) -> SavedSolution:
    """The solution that `solution.save(path)` wrote.

    A bundled family or a table is in the file. Give any other `model`, and in `functions` those of
    your own that the solution calls, such as a basis. One that behaves differently is an error.
    """
    return read_solution(path, model, functions, changed=False)


@stoppable
def read_solution(
    path: PathLike, model: Model | None, functions: Iterable[Any] | Any, changed: bool
) -> SavedSolution:
    """With `changed`, the result's figures may not hold for its model, so it is only a start."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"load_solution takes a file's path first, not a {type(path).__name__}")
    if model is not None:
        require_model(model)
    given = [Given(each, "function") for each in as_list(functions)]
    with reading(path):
        arrays = _read_arrays(path)
        with _within("the file is damaged"):
            return _Reader(arrays, given).solution(_header(arrays), model, changed)
