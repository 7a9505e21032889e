"""List a model's states."""

from typing import NamedTuple

import numpy as np

from lpadp.mdp.arrays import IntArray
from lpadp.mdp.box import Box
from lpadp.mdp.budget import Budget
from lpadp.mdp.compiled import Record, inlined, kernel, record
from lpadp.mdp.errors import TooLargeError
from lpadp.mdp.memory import APPROXIMATE, require_memory
from lpadp.mdp.model import Model
from lpadp.mdp.parallel import batches
from lpadp.mdp.records import NONE, Dynamics, copy_state
from lpadp.mdp.state_index import StateIndex, add_states

_STATES_PER_CALL = 1 << 14
"""Kernels cannot be interrupted, so each call is short."""
_OUTCOMES_PER_WALK_STEP = 4
LEFT_OVER = 1e-13
"""Less probability than this left over by a list of outcomes is rounding."""


@inlined
def _successors(dynamics: Dynamics, state: IntArray, scratch: IntArray, visitor: Record) -> bool:
    """Show the visitor every next state, until it returns False."""
    for part in range(-1, dynamics.parts()):
        options = (0, 1) if part < 0 else dynamics.options(state, part)
        for option in range(options[0], options[1]):
            if part >= 0 and not dynamics.available(state, option):
                continue
            span = dynamics.background() if part < 0 else dynamics.outcomes(option)
            for outcome in range(span[0], span[1]):
                if dynamics.chance(state, outcome) > 0:
                    copy_state(state, scratch)
                    dynamics.move(scratch, outcome)
                    if visitor.add(scratch) == NONE:
                        return False
    return True


@inlined
def _chance_of(dynamics: Dynamics, state: IntArray, span: tuple[int, int]) -> float:
    total = 0.0
    for outcome in range(span[0], span[1]):
        total += dynamics.chance(state, outcome)
    return total


@inlined
def _may_stay(dynamics: Dynamics, state: IntArray) -> bool:
    """Whether some decision leaves probability over, which keeps the state where it is."""
    listed = _chance_of(dynamics, state, dynamics.background())
    for part in range(dynamics.parts()):
        least = np.inf
        first, end = dynamics.options(state, part)
        for option in range(first, end):
            if dynamics.available(state, option):
                least = min(least, _chance_of(dynamics, state, dynamics.outcomes(option)))
        listed += least
    return listed < 1 - LEFT_OVER / 2


@kernel
def _expand(
    dynamics: Dynamics, states: IntArray, t: int, index: StateIndex, scratch: IntArray
) -> int:
    """Add the successors of the states to the index. Return how many states had room."""
    for number in range(len(states)):
        dynamics.open(states[number], t)
        if not _successors(dynamics, states[number], scratch, index):
            return number
        if _may_stay(dynamics, states[number]) and index.add(states[number]) == NONE:
            return number
    return len(states)


@kernel
def _search(
    dynamics: Dynamics, index: StateIndex, first: int, scratch: IntArray
) -> tuple[int, bool]:
    """Add the successors of states from `first` on. Return where it stopped, and if it is full."""
    number = first
    while number < min(index.filled[0], first + _STATES_PER_CALL):
        dynamics.open(index.states[number], 0)
        if not _successors(dynamics, index.states[number], scratch, index):
            return number, True
        number += 1
    return number, False


def _grown(index: StateIndex, capacity: int) -> StateIndex:
    needed = capacity * (10 * index.states.shape[1] + 16)
    require_memory(needed, f"listing up to {capacity:,} states", APPROXIMATE)
    grown = StateIndex.empty(index.states.shape[1], max(capacity, len(index.states)))
    for few in batches(len(index.states)):
        add_states(grown, index.states[few])
    return grown


class Search:
    """A breadth-first search of the states that the start leads to, which can be resumed."""

    def __init__(self, model: Model) -> None:
        self._model, self._searched = model, 0
        self.index = StateIndex.of(model.start[None])

    @property
    def states(self) -> IntArray:
        return self.index.states[: self.index.filled[0]]

    def run(self, limit: int, budget: Budget | None = None) -> bool:
        """Go on until there are `limit` states or time is up. True if there are no more."""
        scratch = np.empty(self._model.dimension, np.int64)
        while self._searched < self.index.filled[0]:
            if budget is not None and budget.spent:
                return False
            with self._model.dynamics() as dynamics:
                self._searched, full = _search(dynamics, self.index, self._searched, scratch)
            if full:
                if (room := len(self.index.states)) >= limit:
                    return False
                self.index = _grown(self.index, min(limit, max(4 * room, 1024)))
        return True


def reachable_states(model: Model, limit: int) -> tuple[IntArray, bool]:
    """Up to `limit` states that the start leads to, nearest first, and whether that is all."""
    search = Search(model)
    complete = search.run(limit)
    return search.states.copy(), complete


def next_states(model: Model, states: IntArray, t: int, limit: int) -> StateIndex | None:
    """Where these states can be after the decision at time `t`, or None if past `limit` states."""
    index = StateIndex.empty(model.dimension, 2 * len(states))
    scratch, done = np.empty(model.dimension, np.int64), 0
    while done < len(states):
        batch = states[done : done + _STATES_PER_CALL]
        with model.dynamics() as dynamics:
            fitted = _expand(dynamics, batch, t, index, scratch)
        done += fitted
        if fitted < len(batch):
            if len(index.states) >= limit:
                return None
            index = _grown(index, min(limit, 4 * len(index.states)))
    return index


@record()
class _Farthest(NamedTuple):
    start: IntArray
    state: IntArray
    tally: IntArray
    """The state's distance from the start, and how many states were compared."""

    def add(self, state: IntArray) -> int:
        distance = 0
        for axis in range(len(state)):
            distance += abs(state[axis] - self.start[axis])
        if distance > self.tally[0]:
            self.tally[0] = distance
            copy_state(state, self.state)
        self.tally[1] += 1
        return 0


@kernel
def _walk_outward(
    dynamics: Dynamics, farthest: _Farthest, state: IntArray, scratch: IntArray
) -> bool:
    """False once no move leads farther from the start."""
    end = farthest.tally[1] + _STATES_PER_CALL
    while farthest.tally[1] < end:
        distance = farthest.tally[0]
        copy_state(farthest.state, state)
        dynamics.open(state, 0)
        _successors(dynamics, state, scratch, farthest)
        if farthest.tally[0] == distance:
            return False
    return True


def seems_unbounded(model: Model, state: IntArray, steps: int, budget: Budget) -> bool:
    """Whether moves from this state lead ever farther from the start, for about `steps` steps
    or until time is up."""
    farthest = _Farthest(model.start, state.copy(), np.array([-1, 0]))
    scratch = np.empty((2, model.dimension), np.int64)
    while farthest.tally[1] < _OUTCOMES_PER_WALK_STEP * steps and farthest.tally[0] < 2**40:
        with model.dynamics() as dynamics:
            if not _walk_outward(dynamics, farthest, *scratch):
                return False
        if budget.spent:
            break
    return True


def forecast_count(states: IntArray, limits: Box) -> float:
    """About how many states a search will find before it meets a face, if it goes on growing as
    it has. `states` are those found so far, nearest first."""
    early, late = (
        np.abs([part.min(axis=0), part.max(axis=0)] - states[0]) + 1.0
        for part in (states[: len(states) // 8 + 1], states)
    )
    if not (growing := late > early).any():
        return len(states)
    room = np.abs(np.array([limits.lower, limits.upper], np.float64) - states[0]) + 1
    eightfolds = np.log(room / late)[growing] / np.log(late / early)[growing]
    return float(len(states) * 8 ** min(eightfolds.min(), 100))


def all_states(model: Model, limit: int) -> IntArray:
    """The model's box in C order or, where it has none, the states that the start leads to."""
    if model.box is None:
        states, complete = reachable_states(model, limit)
        if complete:
            return states
    elif model.box.size <= limit:
        return model.box.states()
    raise TooLargeError(
        f"{model.name} has more than {limit:,} states, too many to list; "
        "work with a sample of them, or with lpadp.truncated(model, box)"
    )
