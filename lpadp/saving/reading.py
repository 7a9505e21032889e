"""Loading a saved solution. A file holds data alone, and names nothing that could be run."""

import contextlib
import copy
import json
import os
import typing
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lpadp.formats.archive import read_arrays
from lpadp.formats.assembly import OwnActionsMDP
from lpadp.mdp.box import UNBOUNDED
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.digest import model_digest
from lpadp.mdp.kinds.events import EventModel
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.kinds.truncated import Truncation, truncated
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.policy import ValueFunction
from lpadp.mdp.second_costs import as_list
from lpadp.mdp.solution import Occupancy, Solution
from lpadp.mdp.storing import Given, Stored, kind_of
from lpadp.runtime.arrays import FloatArray
from lpadp.runtime.errors import InputError, TooLargeError
from lpadp.runtime.files import PathLike, check_ordinary, reading
from lpadp.runtime.time_limits import Status, Trace, stoppable
from lpadp.saving import user_functions, writing
from lpadp.saving.fingerprint import criterion_in, difference, fingerprint, outline_difference
from lpadp.saving.kinds import family_class, piece_class
from lpadp.saving.probes import Probes, probes_of
from lpadp.saving.writing import model_data
from lpadp.simulation.policies import RandomPolicy

_NONSENSE = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RecursionError)


class Unmatched(InputError):
    """The file is not damaged: it is of another kind, or needs something from the caller."""


def _table(stored: Stored, sense: str, criterion: dict[str, Any]) -> TabularMDP:
    payoffs = stored.floats("payoffs", [None, None], finite=False)
    matrix = stored.matrix("P", (payoffs.size, len(payoffs)), least=0)
    keywords: dict[str, Any] = {
        "costs" if sense == "min" else "rewards": payoffs,
        "terminal": stored.floats("terminal", [len(payoffs)]) if stored.has("terminal") else 0.0,
        **{key: stored.texts(key) for key in ("state_names", "action_names") if stored.has(key)},
        **criterion,
    }
    if not stored.has("action_labels"):
        return TabularMDP(matrix, **keywords)
    table = stored.integers("action_labels", payoffs.shape)
    return OwnActionsMDP(matrix, labels=stored.texts("labels"), action_labels=table, **keywords)


def restored_model(saved: Stored) -> Model:
    family, parameters = saved.get("family", str), saved.section("parameters")
    criterion = criterion_in(saved).keywords()
    model: Model
    if family == "table":
        model = _table(parameters, saved.get("sense", str), criterion)
    elif (kind := family_class(family)) is None:
        raise Unmatched(f"it is for the family {family!r}; install the package that provides it")
    else:
        model = kind.restored(parameters, **criterion)
    box = saved.box("box", model.dimension)
    if isinstance(model, EventModel) and box and not np.array_equal(box.upper, model.box.upper):
        model = truncated(model, box)
    model = copy.copy(model)
    model.name = saved.get("name", str)
    model.start = model.as_states(saved.array("start", [model.dimension])[None])[0]
    if found := outline_difference(model, saved):
        raise InputError(found)
    return model


def _table_difference(model: Model, saved: TabularMDP) -> str | None:
    assert isinstance(model, TabularMDP)
    if model.action_count != saved.action_count:
        return f"it has {model.action_count} actions, not {saved.action_count}"
    for key in ("state_names", "action_names", "labels"):
        now, before = getattr(model, key, None), getattr(saved, key, None)
        if now and before and now != before:
            return (
                f"its {'states' if key == 'state_names' else 'actions'} have other names or order"
            )
    return None


def _behaviour_difference(model: Model, saved: Model) -> str | None:
    are_tables = isinstance(model, TabularMDP) and isinstance(saved, TabularMDP)
    if not (are_tables or isinstance(model, type(saved))):
        return f"it is a {type(model).__name__}, not a {type(saved).__name__}"
    if isinstance(saved, TabularMDP) and (found := _table_difference(model, saved)):
        return found
    if are_tables and model.horizon is None and model.same_dynamics(saved):
        return None
    if isinstance(saved, TabularMDP):
        probes, policy = Probes(np.zeros(saved.state_count, np.int64), saved.box.states()), None
    else:
        probes = probes_of(saved, policy := RandomPolicy(saved))
        if model_digest(model_data(model)) == model_digest(model_data(saved)):
            policy = None  # With the same parameters, there is no need to look further.
    return difference(model, Stored(fingerprint(saved, probes, policy), saved))


def model_for(saved: Stored, given: Model | None, changed: bool) -> Model:
    """The model in the file or, once it is seen to be the same, the one given.

    A `changed` one need only have the same shape, and is used only if the file holds none.
    """
    name, is_whole = saved.get("name", str), saved.has("family")
    if given is None or (changed and is_whole):
        if not is_whole:
            raise Unmatched(
                f"it was solved on a model of your own ({name}), which a file cannot hold; "
                "give it, as in load_solution(path, model) or --model FILE"
            )
        return restored_model(saved)
    found = outline_difference(given, saved, shape_only=changed)
    if found is None and is_whole:
        found = _behaviour_difference(given, restored_model(saved))
    elif found is None and not changed:
        found = difference(given, saved.section("fingerprint"))
    if found is not None:
        raise Unmatched(f"{given.name} is not the model that was solved: {found}")
    return given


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
    if writing.HEADER not in arrays:
        hint = "; it holds a model, which lpadp.load reads" * bool(arrays.keys() & {"P", "indptr"})
        raise InputError(f"this is not a saved solution{hint}")
    return arrays


def _header(arrays: dict[str, NDArray[Any]]) -> dict[str, Any]:
    header: dict[str, Any] = json.loads(arrays[writing.HEADER].tobytes())
    if (version := Stored(header, None).whole("version", 1)) > writing.VERSION:
        raise Unmatched(
            f"it is in format {version}, and this lpadp reads up to {writing.VERSION}; "
            "upgrade lpadp"
        )
    if not np.array_equal(arrays.get(writing.CHECKSUM, ()), writing.checksum(arrays)):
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

    rules = model.heuristics()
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
        if kind == "own":
            return self._own(stored)
        if (found := piece_class(kind, model)) is None:
            raise InputError(f"this lpadp knows no such kind for {model.name}; a newer one may")
        return found.restored(stored)

    def _own(self, stored: Stored) -> Any:
        name = stored.get("name", str)
        given = [each.thing for each in self._functions]
        given += _own_functions(self._functions, stored.solved.dimension)
        for function in sorted(given, key=lambda each: user_functions.name_of(each) != name):
            if user_functions.is_described(function, stored):
                return function
        with contextlib.suppress(InputError):
            for function in _offered(stored.solved, self._winner):
                if user_functions.is_described(function, stored):
                    return function
        advice = (
            "none of the functions given has the same results"
            if self._functions
            else "give it, as in load_solution(path, model, functions=[...])"
        )
        raise Unmatched(f"it needs {user_functions.described(stored)}, which is not data; {advice}")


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
        **dict.fromkeys(writing.FIGURES, stored.number),
        **dict.fromkeys(writing.TEXTS, lambda key: stored.get(key, str)),
        **dict.fromkeys(writing.ARRAYS, stored.array),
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
