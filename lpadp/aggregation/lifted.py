"""Values of aggregate states, lifted to the original states and added to a baseline."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp.aggregation.membership import ByFunction, CompiledMembership, Membership, Mix
from lpadp.mdp.box import Box
from lpadp.mdp.model import Model
from lpadp.mdp.policy import CompiledValue, ValueFunction
from lpadp.mdp.records import Values, copy_state
from lpadp.mdp.storing import Given, Stored, box_data
from lpadp.mdp.user_calls import one_per_state
from lpadp.runtime.arrays import FloatArray, IndexArray, IntArray, kernel_ready, scratch
from lpadp.runtime.compiled import Record, record
from lpadp.runtime.errors import InputError, whole_number


@record()
class _Quadratic(NamedTuple):
    """It serves for a trend, an extension and no baseline, so kernels compile once for all."""

    weights: FloatArray
    """Empty for zero."""
    lower: IntArray
    upper: IntArray
    """Empty where there is no edge."""

    def nearest(self, state: IntArray, axis: int) -> float:
        if not len(self.lower):
            return 0.0
        return float(min(max(state[axis], self.lower[axis]), self.upper[axis]))

    def at(self, state: IntArray, t: int) -> float:
        total, count = 0.0, len(state) if len(self.weights) else 0
        term = count
        for axis in range(count):
            slope = edge_slope = self.weights[axis]
            for other in range(axis, count):
                slope += self.weights[term] * state[other]
                edge_slope += self.weights[term] * self.nearest(state, other)
                term += 1
            total += slope * state[axis] - edge_slope * self.nearest(state, axis)
        return total


def quadratic_terms(states: IntArray) -> FloatArray:
    """The coordinates, then the products x[i]·x[j] for i ≤ j."""
    points = states.astype(np.float64)
    first, second = np.triu_indices(states.shape[1])
    return np.hstack([points, points[:, first] * points[:, second]])


@dataclass(frozen=True, eq=False, repr=False)
class Quadratic:
    """quadratic_terms(x) @ weights. With an `edge`, only its rise from that box's nearest point."""

    saved_as = "value/quadratic"

    weights: FloatArray
    edge: Box | None = None

    def __call__(self, states: ArrayLike, t: int = 0) -> FloatArray:
        batch = np.asarray(states)
        values = self._plain(batch)
        if self.edge is not None:
            values -= self._plain(batch.clip(self.edge.lower, self.edge.upper))
        return values

    def _plain(self, states: IntArray) -> FloatArray:
        dimension, points = states.shape[1], states.astype(np.float64)
        products = np.zeros((dimension, dimension))
        products[np.triu_indices(dimension)] = self.weights[dimension:]
        slopes = points @ products + self.weights[:dimension]
        return np.asarray(np.einsum("ij,ij->i", slopes, points))

    def compiled(self) -> Record:
        edge = self.edge or Box(*np.zeros((2, 0), np.int64))
        return _Quadratic(self.weights, edge.lower, edge.upper)

    def stored(self) -> dict[str, Any]:
        return {"weights": self.weights, "edge": box_data(self.edge)}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        size = stored.solved.dimension
        return cls(stored.floats("weights", [size * (size + 3) // 2]), stored.box("edge"))

    def __repr__(self) -> str:
        return "a fitted quadratic" if self.edge is None else "a fitted quadratic beyond the edge"


_NO_BASELINE = Quadratic(np.zeros(0)).compiled()
_Compiles = CompiledValue | Quadratic


@record(Values)
class _Lifted(NamedTuple):
    splitter: Record
    mix: Mix
    table: FloatArray
    baseline: Record
    moved: IntArray
    anchor: FloatArray
    """(1,): the value at the anchor, or NaN until it is next needed."""

    def value(self, state: IntArray, t: int) -> float:
        total, period = self.baseline.at(state, t), min(t, len(self.table) - 1)
        for entry in range(self.splitter.split(state, self.mix)):
            total += self.mix.shares[entry] * self.table[period, self.mix.nodes[entry]]
        return float(total)

    def at(self, state: IntArray, t: int) -> float:
        self.anchor[0] = self.value(state, t)
        return float(self.anchor[0])

    def shift(self, state: IntArray, t: int, coordinates: IndexArray, deltas: IntArray) -> float:
        # With a horizon, the time may have moved on since the anchor was valued.
        is_stale = np.isnan(self.anchor[0]) or len(self.table) > 1
        copy_state(state, self.moved)
        while True:  # One call of `value` serves both points, which halves the code to compile.
            for entry in range(0 if is_stale else len(deltas)):
                self.moved[coordinates[entry]] += deltas[entry]
            value = self.value(self.moved, t)
            if not is_stale:
                return float(value - self.anchor[0])
            self.anchor[0], is_stale = value, False

    def place(self, coordinate: int, level: int) -> None:
        self.anchor[0] = np.nan


class LiftedValue:
    """value(x) = baseline(x) + Σ aggregation(x, m) × table[m].

    The table has one row, or with a horizon one for each time from 0 to the horizon.
    """

    saved_as = "value/lifted"

    def __init__(
        self,
        model: Model,
        membership: Membership,
        table: FloatArray,
        baseline: ValueFunction | None,
    ) -> None:
        self.model, self.membership, self.baseline = model, membership, baseline
        self.table: FloatArray = kernel_ready(table, np.float64)

    def __call__(self, states: ArrayLike, t: int = 0) -> FloatArray:
        batch, last = self.model.as_states(states), len(self.table) - 1
        if whole_number("t", t, 0) > last > 0:
            raise InputError(f"values are known at t = 0 to {last}, not at {t}")
        values: FloatArray = self.membership(batch) @ self.table[min(t, last)]
        return values if self.baseline is None else values + self.baseline(batch)

    def stored(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "membership": Given(self.membership, "function"),
            "values": self.table,
            "baseline": None if self.baseline is None else Given(self.baseline, "value"),
        }

    @classmethod
    def restored(cls, stored: Stored) -> "LiftedValue":
        model, membership = stored.model, stored.function("membership", "function")
        if not isinstance(membership, Membership):
            membership = ByFunction(model, membership)
        table = stored.floats("values", [(model.horizon or 0) + 1, membership.size], finite=False)
        baseline = stored.function("baseline", "value") if stored.has("baseline") else None
        return lift(model, membership, table, baseline)

    def __repr__(self) -> str:
        return f"<value function lifted from {self.table.shape[1]:,} aggregate states>"


class _CompiledLiftedValue(LiftedValue, CompiledValue):
    saved_as = LiftedValue.saved_as
    membership: CompiledMembership

    def compiled(self) -> Record:
        baseline = self.baseline
        return _Lifted(
            self.membership.compiled(),
            Mix.empty(self.membership.width),
            self.table,
            baseline.compiled() if isinstance(baseline, _Compiles) else _NO_BASELINE,
            scratch(self.model.dimension, np.int64),
            scratch(1),
        )


@dataclass(frozen=True, repr=False)
class CheckedBaseline:
    """A user's function, or a value function at time 0."""

    saved_as = "value/baseline"

    model: Model
    function: ValueFunction

    def __call__(self, states: ArrayLike, t: int = 0) -> FloatArray:
        batch = self.model.as_states(states)
        return one_per_state(self.function(batch.copy()), len(batch), "the baseline's values")

    def stored(self) -> dict[str, Any]:
        return {"function": Given(self.function, "function")}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        return cls(stored.solved, stored.function("function", "function"))

    def __repr__(self) -> str:
        return "a given function"


def lift(
    model: Model, membership: Membership, table: FloatArray, baseline: ValueFunction | None
) -> LiftedValue:
    """The lifted value function, compiled if the membership and the baseline are."""
    compiles = isinstance(membership, CompiledMembership) and (
        baseline is None or isinstance(baseline, _Compiles)
    )
    return (_CompiledLiftedValue if compiles else LiftedValue)(model, membership, table, baseline)
