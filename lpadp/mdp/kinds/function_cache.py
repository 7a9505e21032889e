"""Dynamics that a function lists one state at a time, checked and kept for the next visit."""

import copyreg
import ctypes
from typing import NamedTuple, NoReturn

import numpy as np

from lpadp.mdp.records import NONE, Dynamics, Fault, Values, copy_state
from lpadp.mdp.state_index import StateIndex, sorted_distinct
from lpadp.mdp.transitions import SUM_TOLERANCE
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray, kernel_ready
from lpadp.runtime.compiled import record
from lpadp.runtime.intrinsics import call_address

_ROUNDING = 1e-12
_STATE_ROOM = 1 << 19
_OPTION_ROOM = 1 << 21
_OUTCOME_WORDS = 1 << 25

Limits = tuple[tuple[int, ...], tuple[int, ...]]

Lister = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
"""Given the address of `header`, lists the state in `key` after the options already stored.

It returns the number of options, or one of the two codes below.
"""
RAISED, NO_ROOM = -1, -2
NO_ACTION, REPEATED_ACTION, BAD_PROBABILITY, BAD_SUM, BAD_COST, OUTSIDE = range(-3, -9, -1)

# The entries of `header`.
STORED, FIRST_OPTION, END_OPTION, FAULT, FAULTY_OPTION, OPTION_ROOM, OUTCOME_ROOM = range(7)
KEY, LABELS, COSTS, OUTCOME_START, PROBABILITIES, NEXT_STATES = range(7, 13)


@record(Dynamics)
class FunctionStore(NamedTuple):
    """The store is emptied when it fills. Memory that is never touched costs nothing."""

    lister: int
    header_address: int
    timed: bool
    header: IntArray
    key: IntArray
    """The open state, and then its time."""
    known: StateIndex
    option_start: IntArray
    labels: IntArray
    costs: FloatArray
    outcome_start: IntArray
    probabilities: FloatArray
    next_states: IntArray
    limits: IntArray
    """(2, d): the least and the largest level of each coordinate."""
    used_slots: IntArray
    """Each known state's slot, so that a store with few is quickly emptied."""

    @staticmethod
    def empty(dimension: int, action_size: int, most_bytes: float) -> "FunctionStore":
        outcome_room = min(_OUTCOME_WORDS, int(most_bytes) // 8) // (dimension + 1)
        header = np.zeros(NEXT_STATES + 1, np.int64)
        key = np.zeros(dimension + 1, np.int64)
        labels = np.empty((_OPTION_ROOM, action_size), np.int64)
        costs = np.empty(_OPTION_ROOM)
        outcome_start = np.zeros(_OPTION_ROOM + 1, np.int64)
        probabilities = np.empty(outcome_room)
        next_states = np.empty((outcome_room, dimension), np.int64)
        shared = (labels, costs, outcome_start, probabilities, next_states)
        header[OPTION_ROOM], header[OUTCOME_ROOM] = _OPTION_ROOM, outcome_room
        header[KEY:] = [array.ctypes.data for array in (key, *shared)]
        known = StateIndex.empty(dimension + 1, _STATE_ROOM)
        option_start = np.zeros(_STATE_ROOM + 1, np.int64)
        limits, used = np.empty((2, dimension), np.int64), np.empty(_STATE_ROOM, np.int64)
        own = header, key, known, option_start, *shared, limits, used
        return FunctionStore(0, header.ctypes.data, False, *own)

    def open(self, state: IntArray, t: int) -> None:
        copy_state(state, self.key)
        self.key[-1] = t if self.timed else 0
        number = self.known.find(self.key)
        if number == NONE:
            number = self.store()
        self.header[FIRST_OPTION] = self.option_start[number]
        self.header[END_OPTION] = self.option_start[number + 1]

    def store(self) -> int:
        """List, check and keep the state in `key`, and return its number."""
        full = self.known.filled[0] == _STATE_ROOM
        count = NO_ROOM if full else call_address(self.lister, self.header_address)
        if count == NO_ROOM:
            self.known.filled[0] = self.header[STORED] = 0
            for slot in range(len(self.known.slots)):
                self.known.slots[slot] = 0
            count = call_address(self.lister, self.header_address)
        first = self.header[STORED]
        self.header[FAULT] = NO_ACTION if count == 0 else min(count, 0)
        for option in range(first, first + count):
            self.header[FAULT], self.header[FAULTY_OPTION] = self.fault_in(first, option), option
            if self.header[FAULT]:
                break
        if self.header[FAULT]:
            raise Fault
        number = self.known.add(self.key)
        self.used_slots[number] = self.known.slot(self.key)
        self.option_start[number + 1] = self.header[STORED] = first + count
        return number

    def fault_in(self, first_option: int, option: int) -> int:
        """What is wrong with an option, or 0 once its probabilities are rescaled to sum to 1."""
        for earlier in range(first_option, option):
            same = True
            for entry in range(self.labels.shape[1]):
                same &= self.labels[earlier, entry] == self.labels[option, entry]
            if same:
                return REPEATED_ACTION
        first, end = self.outcomes(option)
        total = 0.0
        for outcome in range(first, end):
            # 1 − p − q may round to just below 0.
            if not self.probabilities[outcome] >= -_ROUNDING:
                return BAD_PROBABILITY
            total += self.probabilities[outcome]
            for axis in range(self.limits.shape[1]):
                level = self.next_states[outcome, axis]
                is_inside = self.limits[0, axis] <= level <= self.limits[1, axis]
                if not is_inside and self.probabilities[outcome] > _ROUNDING:
                    return OUTSIDE
                if not is_inside:
                    self.probabilities[outcome] = 0.0
        if not abs(total - 1) <= SUM_TOLERANCE:
            return BAD_SUM
        for outcome in range(first, end):
            self.probabilities[outcome] = max(self.probabilities[outcome], 0.0) / total
        self.costs[option] /= total
        return 0 if np.isfinite(self.costs[option]) else BAD_COST

    def options(self, state: IntArray, part: int) -> tuple[int, int]:
        return self.header[FIRST_OPTION], self.header[END_OPTION]

    def label(self, state: IntArray, option: int, entry: int) -> int:
        return int(self.labels[option, entry])

    def option_cost(self, option: int) -> float:
        return float(self.costs[option])

    def outcomes(self, option: int) -> tuple[int, int]:
        return self.outcome_start[option], self.outcome_start[option + 1]

    def chance(self, state: IntArray, outcome: int) -> float:
        return float(self.probabilities[outcome])

    def move(self, state: IntArray, outcome: int) -> float:
        copy_state(self.next_states[outcome], state)
        return 0.0

    def rise(self, values: Values, state: IntArray, t: int, here: float, outcome: int) -> float:
        return values.at(self.next_states[outcome], t) - here

    def anchor(self, values: Values, state: IntArray, t: int) -> float:
        """Each option's probabilities sum to 1, so `here` cancels."""
        return 0.0


class Consequences(NamedTuple):
    """Of n states and actions, with m outcomes each. Only available ones need be filled."""

    available: BoolArray
    costs: FloatArray
    """(n,): expected, to be minimised."""
    probabilities: FloatArray
    """(n, m)."""
    next_states: IntArray
    """(n, m, d)."""


def filled_store(states: IntArray, actions: IntArray, found: Consequences) -> FunctionStore:
    """A store with just the available ones of these pairs, which are distinct and sorted."""
    (distinct, owners), kept, size = sorted_distinct(states), found.available, states.shape[1]
    return FunctionStore(
        lister=0,
        header_address=0,
        timed=False,
        header=np.zeros(NEXT_STATES + 1, np.int64),
        key=np.zeros(size + 1, np.int64),
        known=StateIndex.of(kernel_ready(np.pad(distinct, ((0, 0), (0, 1))), np.int64)),
        option_start=np.searchsorted(owners[kept], np.arange(len(distinct) + 1)),
        labels=kernel_ready(actions[kept], np.int64),
        costs=found.costs[kept],
        outcome_start=np.arange(kept.sum() + 1) * found.probabilities.shape[1],
        probabilities=found.probabilities[kept].ravel(),
        next_states=kernel_ready(found.next_states[kept].reshape(-1, size), np.int64),
        limits=np.zeros((2, size), np.int64),
        used_slots=np.zeros(0, np.int64),
    )


def reset(store: FunctionStore, lister: int, timed: bool, limits: Limits) -> FunctionStore:
    """The same memory, emptied for another model."""
    store.known.slots[store.used_slots[: store.known.filled[0]]] = 0
    store.known.filled[0] = store.header[STORED] = 0
    store.limits[:] = limits
    return store._replace(lister=lister, timed=timed)


def _refuse_to_pickle(store: FunctionStore) -> NoReturn:
    raise TypeError("a model's dynamics() record holds addresses in this process; send the model")


copyreg.pickle(FunctionStore, _refuse_to_pickle)
