"""Schemes in which a state shares in several aggregate states."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp.aggregation.membership import (
    CompiledMembership,
    Mix,
    Splitter,
    StoredMembership,
    as_probabilities,
    first_above,
    indicator,
)
from lpadp.aggregation.schemes.scheme import Aggregation, Scheme
from lpadp.mdp.box import Box
from lpadp.mdp.model import Model
from lpadp.mdp.state_index import distinct
from lpadp.mdp.storing import Stored
from lpadp.runtime.arrays import FloatArray, IntArray, States, as_points
from lpadp.runtime.compiled import Record, record
from lpadp.runtime.errors import InputError, whole_number


class Soft(Scheme):
    """Probabilities as matrices, dense or sparse: `aggregation` (S, M), `disaggregation` (M, S)."""

    def __init__(self, aggregation: Any, disaggregation: Any) -> None:
        self.aggregation = as_probabilities(aggregation, "aggregation")
        self.disaggregation = as_probabilities(disaggregation, "disaggregation")
        if self.disaggregation.shape != (wanted := self.aggregation.shape[::-1]):
            raise InputError(
                f"disaggregation must have shape {wanted}, not {self.disaggregation.shape}"
            )

    def aggregate(self, model: Model, rng: np.random.Generator) -> Aggregation:
        box, count = model.box, self.aggregation.shape[0]
        if box is None or not box.is_finite:
            raise InputError(f"Soft needs numbered states, and those of {model.name} are not")
        if count != box.size:
            raise InputError(f"aggregation has {count} rows, but there are {box.size} states")
        support = np.flatnonzero(np.bincount(self.disaggregation.indices, minlength=count))
        return Aggregation(
            model,
            "soft aggregation",
            np.column_stack(np.unravel_index(support, box.shape)) + box.lower,
            self.disaggregation[:, support],
            StoredMembership(box, self.aggregation),
        )


@record(Splitter)
class _NearestPoints(NamedTuple):
    """The points are sorted along one axis, so a search goes outward from the state's place."""

    points: FloatArray
    numbers: IntArray
    axis: int
    levels: FloatArray
    """The points' coordinates along that axis."""

    def split(self, state: IntArray, mix: Mix) -> int:
        count, distances = len(mix.nodes), mix.shares
        for entry in range(count):
            distances[entry] = np.inf
        middle = first_above(self.levels, 0, len(self.levels), state[self.axis])
        for point, step in ((middle - 1, -1), (middle, 1)):
            while 0 <= point < len(self.levels):
                if (self.levels[point] - state[self.axis]) ** 2 > distances[count - 1]:
                    break
                self.offer(state, point, mix)
                point += step
        if distances[0] == 0:
            mix.shares[0] = 1.0
            return 1
        total = 0.0
        for entry in range(count):
            mix.shares[entry] = 1 / np.sqrt(distances[entry])
            total += mix.shares[entry]
        for entry in range(count):
            mix.shares[entry] /= total
        return count

    def offer(self, state: IntArray, point: int, mix: Mix) -> None:
        """Insert a point among the nearest so far, whose squared distances are in `mix.shares`."""
        distance, number = 0.0, self.numbers[point]
        for coordinate in range(len(state)):
            distance += (self.points[point, coordinate] - state[coordinate]) ** 2
        for entry in range(len(mix.nodes) - 1, -1, -1):
            held = mix.shares[entry]
            if held < distance or (held == distance and mix.nodes[entry] < number):
                break
            if entry + 1 < len(mix.nodes):
                mix.nodes[entry + 1], mix.shares[entry + 1] = mix.nodes[entry], held
            mix.nodes[entry], mix.shares[entry] = number, distance


class ByDistance(CompiledMembership):
    """Shares among the nearest of some states, in inverse proportion to their distances."""

    saved_as = "membership/nearest"

    def __init__(self, states: States, neighbours: int) -> None:
        self._states, self.size, self.width = states, len(states), min(neighbours, len(states))
        axis = int(states.std(axis=0).argmax())
        order = np.argsort(states[:, axis], kind="stable")
        points = states[order].astype(np.float64)
        self._search = _NearestPoints(points, order, axis, points[:, axis].copy())

    def compiled(self) -> Record:
        return self._search

    def stored(self) -> dict[str, Any]:
        return {"states": self._states, "neighbours": self.width}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        states = as_points(stored.array("states", [None, stored.solved.dimension]), "states")
        if not (np.abs(states) < 1e100).all():
            raise InputError("a representative state is out of range")
        return cls(states, stored.whole("neighbours", 1, len(states)))


class Representatives(Scheme):
    """Each of `states` (M, d) is an aggregate state, and stands for the states nearest to it.

    With more `neighbours`, a state is shared among that many, by inverse Euclidean distance.
    `extend` is as for `Grid`, beyond the smallest box that holds them all.
    """

    def __init__(self, states: ArrayLike, neighbours: int = 1, *, extend: bool = True) -> None:
        self.states, self.extend = states, extend
        self.neighbours = whole_number("neighbours", neighbours)

    def aggregate(self, model: Model, rng: np.random.Generator) -> Aggregation:
        states = model.as_states(self.states)
        if not len(states):
            raise InputError("there are no representative states")
        numbers = distinct(states)[1]
        if len(repeats := np.flatnonzero(numbers != np.arange(len(states)))):
            raise InputError(f"representative {model.state_name(states[repeats[0]])} is repeated")
        return Aggregation(
            model,
            "representative states",
            states,
            indicator(numbers, len(states)),
            ByDistance(states, self.neighbours),
            labels=states,
            extent=Box(states.min(axis=0), states.max(axis=0)) if self.extend else None,
        )
