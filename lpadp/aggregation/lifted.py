"""Values of aggregate states, lifted to the original states."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp.aggregation.membership import CompiledMembership, Membership, Mix
from lpadp.aggregation.quadratic import NO_BASELINE, Quadratic
from lpadp.mdp.model import Model
from lpadp.mdp.policy import CompiledValue, ValueFunction
from lpadp.mdp.records import Values, copy_state
from lpadp.mdp.storing import Given, Stored
from lpadp.runtime.arrays import FloatArray, IndexArray, IntArray, as_floats, kernel_ready, scratch
from lpadp.runtime.compiled import Record, record
from lpadp.runtime.errors import InputError, whole_number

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
            "membership": self.membership,
            "values": self.table,
            "baseline": None if self.baseline is None else Given(self.baseline, "value"),
        }

    @classmethod
    def restored(cls, stored: Stored) -> "LiftedValue":
        model, membership = stored.model, stored.get("membership", Membership)  # type: ignore[type-abstract]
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
            baseline.compiled() if isinstance(baseline, _Compiles) else NO_BASELINE,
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
        values = as_floats(self.function(batch.copy()), "the baseline's values")
        if values.shape not in ((len(batch),), (len(batch), 1)):
            raise InputError(f"the baseline must give shape ({len(batch)},), not {values.shape}")
        return values.ravel()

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
