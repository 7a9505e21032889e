"""What an exact solve returns: a solution, whose values and policy are looked up in arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import scipy  # It loads scipy.sparse on first use, which a small solve never needs.
from numpy.typing import ArrayLike

from lpadp.exact.numbering import Schedule
from lpadp.mdp.box import UNBOUNDED, Box
from lpadp.mdp.model import Model
from lpadp.mdp.policy import ActionChances, CompiledPolicy, CompiledValue, as_actions
from lpadp.mdp.records import NONE, Dynamics, Rule, Values, copy_state, find_option
from lpadp.mdp.solution import Solution
from lpadp.mdp.storing import Stored, box_data, matrix_data
from lpadp.mdp.transitions import owners_of
from lpadp.runtime.arrays import BoolArray, FloatArray, IndexArray, IntArray, kernel_ready, scratch
from lpadp.runtime.compiled import Record, record
from lpadp.runtime.errors import InputError, whole_number
from lpadp.runtime.noise import generator, stream_keys, uniform
from lpadp.runtime.time_limits import Budget

_TRIES = 100
_NAMED_STATES = 5


@record()
class _Finder(NamedTuple):
    """Finds a state's place. One beyond the trusted box is first drawn in toward the start.

    Coordinates shrink in proportion, and none that is off the start's level lands on it. So a
    queue keeps its length relative to the others, and is not made to look empty.
    """

    schedule: Record
    start: IntArray
    lower: IntArray
    upper: IntArray
    """±UNBOUNDED on a side where the model was not cut off."""
    spacing: IntArray
    free: BoolArray
    """Coordinates that cost nothing. They stop at their face, and draw in no other."""
    near: IntArray

    def stretch(self, state: IntArray) -> float:
        most = 1.0
        for axis in range(len(state)):
            if not self.lower[axis] <= state[axis] <= self.upper[axis] and not self.free[axis]:
                face = self.lower[axis] if state[axis] < self.lower[axis] else self.upper[axis]
                room = max(abs(face - self.start[axis]), self.spacing[axis] / 2)
                most = max(most, abs(state[axis] - self.start[axis]) / room)
        return most

    def place(self, state: IntArray, t: int) -> int:
        inside = True
        for axis in range(len(state)):
            inside &= self.lower[axis] <= state[axis] <= self.upper[axis]
        own: int = self.schedule.number(state, t) if inside else NONE
        if own != NONE:
            return own
        stretch = self.stretch(state)
        for _ in range(_TRIES):  # Not every point of a box need be a state.
            for axis in range(len(state)):
                offset, spacing = state[axis] - self.start[axis], self.spacing[axis]
                face = self.lower[axis] if offset < 0 else self.upper[axis]
                if abs(face) < UNBOUNDED:
                    levels = int(np.ceil(abs(offset) / spacing / stretch - 1e-9))
                    offset = np.sign(offset) * levels * spacing
                level = self.start[axis] + offset
                self.near[axis] = min(max(level, self.lower[axis]), self.upper[axis])
            number: int = self.schedule.number(self.near, t)
            if number != NONE:
                return number
            stretch *= 1.05
        return NONE


@record(Values)
class _TableValues(NamedTuple):
    finder: Record
    table: FloatArray
    last_time: int
    moved: IntArray

    def at(self, state: IntArray, t: int) -> float:
        finder, t = self.finder, min(t, self.last_time)
        place, stretch = finder.place(state, t), finder.stretch(state)
        if place == NONE:
            return np.nan
        if stretch == 1:
            return float(self.table[place])
        base = self.table[max(finder.schedule.number(finder.start, t), 0)]
        return float(base + stretch * (self.table[place] - base))

    def shift(self, state: IntArray, t: int, coordinates: IndexArray, deltas: IntArray) -> float:
        copy_state(state, self.moved)
        for entry in range(len(deltas)):
            self.moved[coordinates[entry]] += deltas[entry]
        return self.at(self.moved, t) - self.at(state, t)


@record(Rule)
class _TableActions(NamedTuple):
    finder: Record
    table: IntArray
    last_time: int

    def choose(
        self, dynamics: Dynamics, state: IntArray, t: int, memory: IntArray, part: int
    ) -> int:
        place = self.finder.place(state, min(t, self.last_time))
        option = NONE if place == NONE else find_option(dynamics, state, part, self.table[place])
        if option == NONE:
            option = dynamics.options(state, part)[0]
            while not dynamics.available(state, option):
                option += 1
        return option


@dataclass(eq=False, repr=False)
class _ByPlace:
    """A `table` with a row for each place in the schedule."""

    model: Model
    schedule: Schedule
    table: Any
    trusted: Box | None = None

    def _stored(self) -> dict[str, Any]:
        return {"model": self.model, "states": self.schedule, "trusted": box_data(self.trusted)}

    @staticmethod
    def _schedule_in(stored: Stored) -> Schedule:
        model, schedule = stored.model, stored.get("states", Schedule)
        is_timed = len(schedule.spaces) == (model.horizon or 0) + 1
        is_short = model.is_numbered and schedule.spaces[0].count != model.state_count
        if not is_timed or (is_short and not stored.has("trusted")):
            raise InputError(f"the states are not those of {model.name}")
        return schedule

    def _check_fits(self, states: IntArray, actions: IntArray, t: int) -> None:
        """Each action is available, and leads only to states that the table holds."""
        model, spaces = self.model, self.schedule.spaces
        as_actions(model, states := model.as_states(states), actions, t)
        later = spaces[min(t + 1, len(spaces) - 1)]
        if model.box is None or later.count != model.box.size:
            after = model.list_transitions(states, actions, t).next_states
            if (missing := later.find(after) < 0).any():
                stray = model.state_name(after[missing.argmax()])
                raise InputError(f"the policy leads to {stray}, where it has no action")

    def _finder(self) -> _Finder:
        model = self.model
        endless = np.full(model.dimension, UNBOUNDED)
        box = self.trusted or Box(-endless, endless)
        near = scratch(model.dimension, np.int64)
        spacing = np.ones_like(endless) if self.trusted is None else self.schedule.spacing
        numbers, free = self.schedule.compiled(), model.free_axes
        return _Finder(numbers, model.start, box.lower, box.upper, spacing, free, near)

    def _places(self, states: IntArray, t: int) -> IntArray:
        """For a model that was not cut off."""
        spaces, t = self.schedule.spaces, t if self.model.horizon else 0
        numbers = spaces[t].find(states)
        if (numbers < 0).any():
            when = "" if spaces[0] is spaces[-1] else f" at t = {t}"
            stray = self.model.state_name(states[np.argmin(numbers)])
            raise InputError(f"the start does not lead to {stray}{when}, so it was not solved")
        return numbers + int(self.schedule.firsts[t])


class TableValue(_ByPlace, CompiledValue):
    """`table` follows the schedule, in the user's sense. Beyond `trusted` it goes on linearly."""

    saved_as = "value/table"
    table: FloatArray

    def __call__(self, states: ArrayLike, t: int = 0) -> FloatArray:
        batch, t = self.model.as_states(states), whole_number("t", t, 0)
        if (horizon := self.model.horizon) is not None and t > horizon:
            raise InputError(f"values are for t = 0 to {horizon}, not {t}")
        if self.trusted is None:
            return self.table[self._places(batch, t)]
        return self.compiled_values(batch, t)

    def compiled(self) -> Record:
        moved = scratch(self.model.dimension, np.int64)
        return _TableValues(self._finder(), self.table, self.model.horizon or 0, moved)

    def stored(self) -> dict[str, Any]:
        return {**self._stored(), "values": self.table}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        schedule = cls._schedule_in(stored)
        table = stored.floats("values", [int(schedule.firsts[-1])], finite=False)
        return cls(stored.model, schedule, table, stored.box("trusted"))

    def __repr__(self) -> str:
        return f"<table of {len(self.table):,} values>"


class TablePolicy(_ByPlace, CompiledPolicy):
    """`table` (n, k) follows the schedule. Beyond `trusted` it acts as in a like state inside."""

    saved_as = "policy/table"
    name = "exact"
    table: IntArray

    def __call__(self, states: ArrayLike, t: int = 0) -> IntArray:
        model = self.model
        if self.trusted is not None:
            return super().__call__(states, t)
        batch, t = model.as_states(states), model.as_time(t)
        return model.for_user(self.table[self._places(batch, t)])

    def extended(
        self, solution: Solution, asked: Mapping[int, IntArray], budget: Budget
    ) -> Solution:
        """A truncated solution with this policy, solved further if these states need that."""
        from lpadp.exact.growth import extended

        return extended(solution, self, asked, budget) if self.trusted else solution

    def compiled(self) -> Record:
        return _TableActions(self._finder(), self.table, (self.model.horizon or 1) - 1)

    def stored(self) -> dict[str, Any]:
        return {**self._stored(), "actions": self.table}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        model, schedule = stored.model, cls._schedule_in(stored)
        periods, firsts = model.horizon or 1, schedule.firsts
        limits = () if (tabular := model.as_table()) is None else (0, tabular.action_count - 1)
        table = stored.integers("actions", (int(firsts[periods]), model.action_size), *limits)
        policy = cls(model, schedule, table, stored.box("trusted"))
        if stored.is_new and policy.trusted is None:
            for t, space in enumerate(schedule.spaces[:periods]):
                policy._check_fits(space.states(), table[firsts[t] : firsts[t + 1]], t)
        return policy

    def __repr__(self) -> str:
        return f"<table of {len(self.table):,} actions>"


@record(Rule)
class _Draws(NamedTuple):
    """The memory holds the key of the replication's own random numbers."""

    schedule: Record
    starts: IntArray
    chances: FloatArray
    labels: IntArray

    def choose(
        self, dynamics: Dynamics, state: IntArray, t: int, memory: IntArray, part: int
    ) -> int:
        place = self.schedule.number(state, t)
        entry, left = self.starts[place], uniform(memory[0], t)  # All the parts share one draw.
        while entry + 1 < self.starts[place + 1] and left >= self.chances[entry]:
            left -= self.chances[entry]
            entry += 1
        return find_option(dynamics, state, part, self.labels[entry])


class RandomisedPolicy(_ByPlace, CompiledPolicy):
    """`table` has a row for each place in the schedule, and a column for each of `actions` (A, k).

    Calling it draws an action. A simulation supplies its own random numbers.
    """

    saved_as = "policy/randomised"
    remembers = False
    table: "scipy.sparse.csr_array"

    def __init__(
        self, model: Model, schedule: Schedule, table: "scipy.sparse.csr_array", actions: IntArray
    ) -> None:
        super().__init__(model, schedule, table)
        self._actions, self._rng = actions, generator(0, "randomised policy")
        self._draws = kernel_ready(table.indptr, np.int64), table.data, actions[table.indices]
        self.mixed_count = int(np.count_nonzero(np.diff(table.indptr) > 1))
        """In how many states, over all times, it draws between actions."""
        self.randomises = self.mixed_count > 0

    @property
    def actions(self) -> IntArray:
        """The action behind each column of `action_probabilities`."""
        return self.model.for_user(self._actions)

    def _checked_places(self, states: IntArray, t: int) -> IntArray:
        return self._places(states, self.model.as_time(t) if self.model.horizon else 0)

    def action_chances(self, states: IntArray, t: int) -> ActionChances:
        rows = self.table[self._checked_places(self.model.as_states(states), t)]
        rows.eliminate_zeros()
        owners = owners_of(rows.indptr.astype(np.int64))
        return ActionChances(owners, self._actions[rows.indices], rows.data)

    def action_probabilities(self, states: ArrayLike, t: int = 0) -> FloatArray:
        return self.table[self._checked_places(self.model.as_states(states), t)].toarray()

    def compiled(self) -> Record:
        return _Draws(self.schedule.compiled(), *self._draws)

    def memory(self, states: IntArray, rng: np.random.Generator) -> IntArray:
        self._checked_places(states, 0)
        return stream_keys(rng, len(states)).reshape(-1, 1)

    def __call__(self, states: ArrayLike, t: int = 0) -> IntArray:
        batch = self.model.as_states(states)
        self._checked_places(batch, t)
        keys = stream_keys(self._rng, len(batch)).reshape(-1, 1)
        return self.model.for_user(self.decide(batch, keys, self.model.as_time(t)))

    def stored(self) -> dict[str, Any]:
        return {
            **self._stored(),
            "actions": self._actions,
            "probabilities": matrix_data(self.table),
            "draws": self._rng.bit_generator.state,
        }

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        model, schedule = stored.model, cls._schedule_in(stored)
        actions, periods = stored.integers("actions", [None, model.action_size]), model.horizon or 1
        table = stored.matrix("probabilities", (int(schedule.firsts[periods]), len(actions)))
        table = table.astype(np.float64)
        if not (table.data >= 0).all() or not np.allclose(table.sum(axis=1), 1):
            raise InputError("each state's probabilities must sum to 1")
        if model.horizon != stored.solved.horizon:
            raise InputError("the policy is for another horizon")
        policy = cls(model, schedule, table, actions)
        for t, space in enumerate(schedule.spaces[:periods]):
            rows = table[schedule.firsts[t] : schedule.firsts[t + 1]]
            states = np.repeat(space.states(), np.diff(rows.indptr), axis=0)
            policy._check_fits(states, actions[rows.indices], t)
        policy._rng = stored.generator("draws")
        return policy

    def __repr__(self) -> str:
        return f"<table of actions, drawn at random in {self.mixed_count:,} states>"


def name_states(model: Model, states: IntArray) -> str:
    names = ", ".join(model.state_name(state) for state in states[:_NAMED_STATES])
    if len(states) > _NAMED_STATES:
        names += f" and {len(states) - _NAMED_STATES:,} more"
    return f"state {names}" if len(states) == 1 else f"states {names}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ExactSolution(Solution):
    value: TableValue
    policy: TablePolicy
    algorithm: str
    error_bound: float | None
    """A proved limit on the error of every value or, under average cost, of every gain."""
    gains: FloatArray | None = None
    """Where the optimal gain differs between states, that of each of `states`."""

    @property
    def values(self) -> FloatArray | None:
        """For a tabular model, the value of every state at time 0."""
        if self.model.is_numbered and self.value.trusted is None:
            return self.value.table[: self.model.state_count].copy()
        return super().values

    @property
    def states(self) -> IntArray:
        """The states that were solved, at time 0."""
        return self.value.schedule.spaces[0].states()

    @property
    def infinite_states(self) -> IntArray:
        """The states from which every policy has an infinite total cost."""
        space = self.value.schedule.spaces[0]
        return space.states(np.flatnonzero(np.isinf(self.value.table[: space.count])))

    def details(self) -> list[str]:
        counts = {space.count for space in self.value.schedule.spaces}
        when = " in the largest period" if len(counts) > 1 else ""
        lines = [f"{max(counts):,} states{when}, {self.iterations:,} rounds of {self.algorithm}"]
        if self.error_bound is not None:
            lines.append(f"proved error at most {self.error_bound:.2g}")
        if self.gains is not None:
            low, high = self.gains.min(), self.gains.max()
            lines.append(f"the gain depends on the start, from {low:.6g} to {high:.6g}")
        if len(infinite := self.infinite_states):
            where = name_states(self.model, infinite)
            lines.append(f"the total {self.model.payoff} is infinite from {where}")
        if self.truncation is not None:
            lines.append(repr(self.truncation).strip("<>"))
            is_settled = self.status == "truncated"
            caveat = "is not proved optimal" if is_settled else "need not be the optimum"
            lines.append(f"{self.truncation.answer:.6g} on that box {caveat}")
        return lines
