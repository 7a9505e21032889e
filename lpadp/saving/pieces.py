"""Data as JSON in which arrays and pieces are references, and back.

A piece is a value function, a policy or a part of one. Each refers only to those before it.
"""

import contextlib
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from lpadp.formats.archive import Arrays
from lpadp.mdp.model import Model
from lpadp.mdp.policy import Policy
from lpadp.mdp.storing import Given, Role, Stored, kind_of, saved_method
from lpadp.runtime.errors import InputError
from lpadp.saving import user_functions
from lpadp.saving.fingerprint import criterion_in
from lpadp.saving.models import Unmatched, is_variant, model_data, restored_model, saved_class
from lpadp.saving.probes import Probes, probes_of

_NONSENSE = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RecursionError)
# The modules whose classes a file may name. They are imported in turn, the light ones first.
MODULES = (
    "lpadp.mdp.storing",
    "lpadp.mdp.second_costs",
    "lpadp.basis.base",
    "lpadp.basis.value",
    "lpadp.simulation.policies",
    "lpadp.exact.numbering",
    "lpadp.exact.solution",
    "lpadp.simulation.scenarios",
    "lpadp.improvement.cautious",
    "lpadp.improvement.simple_rules",
    "lpadp.improvement.rollout",
    "lpadp.aggregation.membership",
    "lpadp.aggregation.lifted",
    "lpadp.aggregation.schemes.grid",
    "lpadp.aggregation.schemes.hard",
    "lpadp.aggregation.schemes.bins",
    "lpadp.aggregation.schemes.soft",
    "lpadp.aggregation.bisimulation",
    "lpadp.learning.stores",
    "lpadp.learning.beliefs",
    "lpadp.learning.approximation",
    "lpadp.learning.q_table",
    "lpadp.aggregation.refinement.simulated",
    "lpadp.improvement.search.solve",
    "lpadp.alp.cost_budgets",
    "lpadp.alp.pyomo_model",
)


def piece_class(kind: str, model: Model) -> Any:
    return saved_class(kind, MODULES, model.saved_kinds)


def is_plain(data: Any) -> bool:
    """Whether it is made only of numbers, text, arrays, lists and dictionaries."""
    if isinstance(data, np.ndarray | np.generic):
        return data.dtype.kind in "biufU"
    if type(data) in (list, tuple):  # A named tuple would lose its names.
        return all(map(is_plain, data))
    if isinstance(data, dict):
        return all(isinstance(key, str) and is_plain(each) for key, each in data.items())
    return data is None or isinstance(data, str | int | float)


class PieceWriter:
    """Collects the `arrays` and `pieces` that the encoded data of one solution refer to."""

    def __init__(self, model: Model, policy: Policy) -> None:
        self._model, self._policy = model, policy
        self.arrays: Arrays = {}
        self.pieces: list[dict[str, Any]] = []
        self._references: dict[int, tuple[object, Any]] = {}

    @cached_property
    def probes(self) -> Probes:
        return probes_of(self._model, self._policy)

    def encoded(self, data: Any) -> Any:
        if isinstance(data, np.generic):
            data = data.item()
        if isinstance(data, float) and not math.isfinite(data):
            return {"number": str(data)}
        if data is None or isinstance(data, str | int | float):
            return data
        if isinstance(data, list | tuple):
            return list(map(self.encoded, data))
        if isinstance(data, dict):
            return {"keys": {key: self.encoded(each) for key, each in data.items()}}
        role = data.role if isinstance(data, Given) else None
        thing = data if role is None else data.piece(self._model.dimension)
        if id(thing) not in self._references:  # Holding the thing keeps its id unique.
            self._references[id(thing)] = thing, self._reference(thing, role)
        return self._references[id(thing)][1]

    def _reference(self, thing: Any, role: Role | None) -> dict[str, Any]:
        if isinstance(thing, np.ndarray):
            self.arrays[name := f"a{len(self.arrays)}"] = thing
            return {"array": name}
        kind, fields = self._kind_and_fields(thing, role)
        piece = {"kind": kind, "fields": self.encoded(fields)}
        self.pieces.append(piece)
        return {"piece": len(self.pieces) - 1}

    def _kind_and_fields(self, thing: Any, role: Role | None) -> tuple[str, dict[str, Any]]:
        model = self._model
        if isinstance(thing, Model):
            if not is_variant(thing, model) and (data := model_data(thing)) is not None:
                return "other-model", data
            return "model", {"criterion": thing.criterion.keywords()}
        if (method := saved_method(thing)) and self._can_be_restored(method[0]):
            return "method", {"of": method[0], "name": method[1]}
        if self._can_be_restored(thing):
            return thing.saved_as, thing.stored()
        if role is None:
            raise InputError(f"this solution holds a {type(thing).__name__}, which cannot be saved")
        table = user_functions.tabulated(model, given := Given(thing, role))
        if table is not None and model.box is not None:
            return table.saved_as, table.stored()
        # Without a box, the function itself may know more states than its table.
        return "own", user_functions.description(model, given, self.probes.states) | {
            "table": table
        }

    def _can_be_restored(self, piece: object) -> bool:
        """A reader must know its class, and have the model that it was made for."""
        model, kind = self._model, kind_of(piece)
        if kind is None or piece_class(kind, model) is None:
            return False
        own = getattr(piece, "model", model)
        return is_variant(own, model) or model.same_dynamics(own) or model_data(own) is not None


class PieceReader:
    """The reverse. The caller's `functions`, or else the model's own, stand for a user's pieces.

    `winner` names the heuristic that is likeliest to be the policy.
    """

    def __init__(self, arrays: Arrays, functions: list[Any], winner: object) -> None:
        self._arrays, self._functions, self._winner = arrays, functions, winner
        self._pieces: list[Any] = []

    def decoded(self, data: Any) -> Any:
        match data:
            case list():
                return list(map(self.decoded, data))
            case {"keys": dict(keys)}:
                return {key: self.decoded(each) for key, each in keys.items()}
            case {"array": str(name)} if name in self._arrays:
                return self._arrays[name]
            case {"piece": int(number)} if 0 <= number < len(self._pieces):
                return self._pieces[number]
            case {"number": "inf" | "-inf" | "nan"}:
                return float(data["number"])
            case dict():
                raise InputError(f"{str(data)[:60]} refers to nothing")
        return data

    def restore(self, pieces: list[Any], model: Model) -> None:
        """Build the pieces, so that `decoded` can follow references to them."""
        for piece in pieces:
            with blaming_the_file(kind := Stored(piece, None).get("kind", str)):
                self._pieces.append(self._piece(kind, Stored(self.decoded(piece["fields"]), model)))

    def _piece(self, kind: str, stored: Stored) -> Any:
        model = stored.solved
        match kind:
            case "model":
                criterion = criterion_in(stored)
                is_same = criterion == model.criterion
                return model if is_same else model.with_criterion(**criterion.keywords())
            case "other-model":
                other = restored_model(stored)
                if (other.dimension, other.action_size) != (model.dimension, model.action_size):
                    raise InputError("its states or actions have another shape")
                return other
            case "method":
                owner = stored.fields["of"]
                return getattr(owner, owner.saved_methods[stored.get("name", str)])
            case "own":
                return user_functions.recognised(stored, self._functions, self._winner)
        if (found := piece_class(kind, model)) is None:
            raise InputError(f"this lpadp knows no such kind for {model.name}; a newer one may")
        return found.restored(stored)


@contextlib.contextmanager
def blaming_the_file(place: str = "the file is damaged") -> Iterator[None]:
    """Whatever goes wrong in building from a file's data is a fault of the file."""
    try:
        yield
    except Unmatched:
        raise
    except _NONSENSE as error:
        detail = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"{place}: {detail}") from None
