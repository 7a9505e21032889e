"""Count, list and check a model's states, and say whether that can be done."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp.box import UNBOUNDED, Box
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.record_faults import check_records
from lpadp.mdp.records import NONE, Dynamics, copy_state
from lpadp.mdp.state_index import StateIndex, add_states, extended, sorted_distinct, states_in
from lpadp.mdp.transitions import LEFT_OVER
from lpadp.runtime.arrays import FloatArray, IntArray, States
from lpadp.runtime.compiled import Record, inlined, kernel, record
from lpadp.runtime.errors import TooLargeError, whole_number
from lpadp.runtime.memory import APPROXIMATE, require_memory
from lpadp.runtime.noise import generator
from lpadp.runtime.threads import batches
from lpadp.runtime.time_limits import Budget, Pace

_STATES_PER_CALL = 1 << 14
"""Kernels cannot be interrupted, so each call is short."""
_FIRST_CALL = 8
_NEWEST_STATES = 256
_MOST_WALKS = 5
_FARTHEST = 2**48
"""A walk ends this far out, before a user's integers overflow."""
MAX_STATES = 5_000_000
"""The most states to list for a model that is not a table already."""
MAX_DECISIONS = 50_000_000


@inlined
def _successors(
    dynamics: Dynamics, state: IntArray, scratch: IntArray, visitor: Record
) -> tuple[int, bool]:
    """Add every listed next state to the visitor.

    Return how many, or NONE once it has no room, and whether some decision leaves probability
    over, which keeps the state where it is.
    """
    count, listed = 0, 0.0
    for part in range(-1, dynamics.parts()):
        options = (0, 1) if part < 0 else dynamics.options(state, part)
        least = np.inf
        for option in range(options[0], options[1]):
            if part >= 0 and not dynamics.available(state, option):
                continue
            span = dynamics.background() if part < 0 else dynamics.outcomes(option)
            total = 0.0
            for outcome in range(span[0], span[1]):
                chance = dynamics.chance(state, outcome)
                if chance > 0:
                    copy_state(state, scratch)
                    dynamics.move(scratch, outcome)
                    if visitor.add(scratch) == NONE:
                        return NONE, False
                    count += 1
                    total += chance
            least = min(least, total)
        listed += least
    return count, listed < 1 - LEFT_OVER / 2


@kernel
def _expand(
    dynamics: Dynamics,
    sources: IntArray,
    filled: IntArray,
    are_indexed: bool,
    t: int,
    span: tuple[int, int],
    room: int,
    index: StateIndex,
    scratch: IntArray,
) -> tuple[int, int, bool]:
    """Add the successors of a span of the first `filled[0]` sources, or about `room` of them.

    Return where it stopped, how many it listed, and whether the index is full.
    """
    number, listed = span[0], 0
    while number < min(filled[0], span[1]) and listed < room:
        dynamics.open(sources[number], t)
        count, may_stay = _successors(dynamics, sources[number], scratch, index)
        if count == NONE or (may_stay and not are_indexed and index.add(sources[number]) == NONE):
            return number, listed, True
        number, listed = number + 1, listed + count
    return number, listed, False


def _grown(index: StateIndex, capacity: int) -> StateIndex:
    needed = capacity * (10 * index.states.shape[1] + 16)
    require_memory(needed, f"listing up to {capacity:,} states", APPROXIMATE)
    grown = StateIndex.empty(index.states.shape[1], max(capacity, len(index.states)))
    for few in batches(len(index.states)):
        add_states(grown, index.states[few])
    return grown


@dataclass
class _Expansion:
    """Adds to `index` the next states of `sources` at time t or, with none, of all in `index`."""

    model: Model
    index: StateIndex
    pace: Pace
    sources: IntArray | None = None
    t: int = 0
    expanded: int = 0
    outcomes: int = 0
    """How many have been listed, which measures the work."""

    def _queue(self) -> tuple[IntArray, IntArray, bool]:
        if self.sources is None:
            return self.index.states, self.index.filled, True
        return self.sources, np.array([len(self.sources)]), False

    def run(self, limit: int, budget: Budget | None = None, outcomes: int = UNBOUNDED) -> bool:
        """Go on to `limit` states, so many `outcomes` or the end of time. True if that is all."""
        scratch = np.empty(self.model.dimension, np.int64)
        while self.expanded < (queue := self._queue())[1][0]:
            if self.outcomes >= outcomes or (budget is not None and budget.spent):
                return False
            with self.pace as size, self.model.dynamics() as dynamics:
                span, room = (self.expanded, self.expanded + size), outcomes - self.outcomes
                self.expanded, listed, is_full = _expand(
                    dynamics, *queue, self.t, span, room, self.index, scratch
                )
            self.outcomes += listed
            if is_full:
                if (capacity := len(self.index.states)) >= limit:
                    return False
                self.index = _grown(self.index, min(limit, max(4 * capacity, 64)))
        return True


class StateSearch(_Expansion):
    """A breadth-first search from the start and any `others`, which can be resumed."""

    def __init__(self, model: Model, *others: IntArray) -> None:
        index = StateIndex.of(np.concatenate([model.start[None], *others]))
        super().__init__(model, index, Pace(_STATES_PER_CALL, _FIRST_CALL))

    @property
    def states(self) -> IntArray:
        return states_in(self.index)


def reachable_states(model: Model, limit: int) -> tuple[IntArray, bool]:
    """Up to `limit` states that the start leads to, nearest first, and whether that is all."""
    search = StateSearch(model)
    complete = search.run(limit)
    return search.states.copy(), complete


def next_states(
    model: Model, states: IntArray, t: int, limit: int, budget: Budget | None = None
) -> StateIndex | None:
    """Where these states can be after the decision at time `t`.

    None if that is more than `limit` states, or time runs out.
    """
    pace = Pace(_STATES_PER_CALL, _STATES_PER_CALL if model.is_compiled else _FIRST_CALL)
    step = _Expansion(model, StateIndex.empty(model.dimension, 2 * len(states)), pace, states, t)
    return step.index if step.run(limit, budget) else None


def layers(
    model: Model,
    limit: int,
    budget: Budget | None = None,
    others: Mapping[int, IntArray] | None = None,
    widest: int = UNBOUNDED,
) -> Iterator[StateIndex]:
    """The states that the start can lead to at each time, from 0 to the horizon.

    It ends early when time runs out, or before the layers after the first come to more than
    `limit` states in all or `widest` in one. It also sets out from any `others`, by time.
    """
    others = others or {}
    layer = StateIndex.of(np.concatenate([model.start[None], others.get(0, model.start[None])]))
    yield layer
    for t in range(model.horizon or 0):
        room = min(limit, widest)
        if (following := next_states(model, states_in(layer), t, room, budget)) is None:
            return
        layer = extended(following, others[t + 1]) if t + 1 in others else following
        if len(states_in(layer)) > room:
            return
        limit -= len(states_in(layer))
        yield layer


def sampled_layers(
    model: Model, width: int, rng: np.random.Generator
) -> Iterator[tuple[States, bool]]:
    """For each time from 0 to the horizon: up to `width` states that the start can lead to, in
    random order, and whether none has been left out so far. It suits a simulator too."""
    states, is_all = model.start[None], True
    for t in range(model.horizon or 0):
        after = sorted_distinct(model.list_transitions(states, t=t).next_states)[0]
        yield states, is_all
        states, is_all = rng.permutation(after)[:width], is_all and len(after) <= width
    yield states, is_all


@record()
class _Farthest(NamedTuple):
    start: IntArray
    weights: FloatArray
    state: IntArray
    distances: FloatArray
    """That of `state` from the start, and the greatest of the walk so far."""

    def add(self, state: IntArray) -> int:
        distance = 0.0
        for axis in range(len(state)):
            distance += self.weights[axis] * abs(state[axis] - self.start[axis])
        if distance > self.distances[0]:
            self.distances[0] = distance
            copy_state(state, self.state)
        return 0


@kernel
def _walk_outward(
    dynamics: Dynamics,
    farthest: _Farthest,
    steps: int,
    most: int,
    tally: IntArray,
    state: IntArray,
    scratch: IntArray,
) -> int:
    """Move to the farthest next state, again and again. Return 1 for a walk without end, 0 for
    one that is stuck, or NONE. `tally` counts all outcomes, and those up to the last advance."""
    for _ in range(steps):
        copy_state(farthest.state, state)
        dynamics.open(state, 0)
        farthest.distances[0] = -1.0
        tally[0] += max(_successors(dynamics, state, scratch, farthest)[0], 1)
        if farthest.distances[0] > farthest.distances[1]:
            farthest.distances[1], tally[1] = farthest.distances[0], tally[0]
        # A coordinate that goes round, such as the season, may hold the walk up for a while.
        if tally[0] - tally[1] > most // 20:
            return 0
        for axis in range(len(state)):
            if abs(farthest.state[axis] - farthest.start[axis]) > _FARTHEST:
                return 1
        if tally[0] >= most:
            return 1
    return NONE


def _leads_outward(
    model: Model, weights: FloatArray, state: IntArray, outcomes: int, budget: Budget
) -> bool:
    farthest = _Farthest(model.start, weights, state.copy(), np.full(2, -1.0))
    tally, scratch = np.zeros(2, np.int64), np.empty((2, model.dimension), np.int64)
    pace = Pace(_STATES_PER_CALL, _FIRST_CALL)
    while True:
        with pace as steps, model.dynamics() as dynamics:
            ending = _walk_outward(dynamics, farthest, steps, outcomes, tally, *scratch)
        if ending != NONE:
            return bool(ending)
        if budget.spent:
            return bool(2 * tally[1] > tally[0])


def seems_unbounded(model: Model, states: IntArray, outcomes: int, budget: Budget) -> bool:
    """Whether moves lead ever farther from the start, for so many outcomes or until time is up.

    `states` are those of a search, nearest first. Each coordinate is measured against its range
    among them, and one whose range has stopped growing only breaks ties.
    """
    early, late = (np.ptp(part, axis=0) for part in (states[: len(states) // 4 + 1], states))
    weights = np.where(late > early, 1.0, 1e-9) / np.maximum(late, 1)
    # Some of the newest states may be on their way back, so it tries each end of them.
    newest = states[-_NEWEST_STATES:]
    ends = np.ravel([newest.argmax(axis=0), newest.argmin(axis=0)], "F")[np.repeat(late > early, 2)]
    return any(
        _leads_outward(model, weights, newest[row], outcomes, budget)
        for row in list(dict.fromkeys([len(newest) - 1, *ends.tolist()]))[:_MOST_WALKS]
    )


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


def known_count(model: Model) -> float | None:
    """How many states there are, perhaps infinitely many, if that is known without a search."""
    return model.state_count if model.box is None else model.box.size


def most_states(model: Model) -> float:
    """An upper limit on the number of states that takes no search. It may be infinite."""
    if (count := known_count(model)) is not None:
        return count
    return math.inf if model.outer_box is None else model.outer_box.size


def listed_states(model: Model, limit: float, budget: Budget | None = None) -> IntArray | None:
    """The model's box in C order or, where it has none, the states that the start leads to.

    None if they are more than `limit`, if time runs out, or if no one search can find them.
    """
    if (known_count(model) or 0) > limit:
        return None
    if model.box is not None:
        return model.box.states()
    # What the start leads to at one time says nothing of the other times.
    if model.varies_with_time or not (model.has_dynamics and model.lists_outcomes):
        return None
    search = StateSearch(model)
    return search.states.copy() if search.run(int(limit), budget) else None


def fits(model: Model, limit: int, over_time: int) -> bool:
    """Whether there are at most `limit` states at any one time and, under a horizon, at most
    `over_time` pairs of a state and a time."""
    if (count := known_count(model)) is not None:
        return count <= limit and count * (model.horizon or 1) <= over_time
    if model.horizon is None:
        return reachable_states(model, limit)[1]
    return sum(1 for _ in layers(model, over_time, widest=limit)) > model.horizon


def all_states(model: Model, limit: int) -> IntArray:
    """The model's box in C order or, where it has none, the states that the start leads to."""
    if (known_count(model) or 0) <= limit:
        if model.box is not None:
            return model.box.states()
        states, complete = reachable_states(model, limit)
        if complete:
            return states
    raise TooLargeError(
        f"{model.name} has more than {limit:,} states, too many to list; "
        "work with a sample of them, or with lpadp.truncated(model, box)"
    )


def _at_any_time(model: Model, limit: int) -> IntArray:
    """`all_states`, and those that only the moves of later times lead to."""
    states = all_states(model, limit)
    if model.box is not None or not model.varies_with_time:
        return states
    index, walk = StateIndex.of(states), layers(model, MAX_DECISIONS, widest=limit)
    for _ in range(model.horizon or 0):
        if (layer := next(walk, None)) is None:
            raise TooLargeError(f"{model.name} has too many states to list")
        index = extended(index, states_in(layer))
    return states_in(index).copy()


def table_states(model: Model) -> IntArray:
    """The states that a policy's table has, or an error that says why it cannot be made."""
    if (table := model.as_table()) is not None:
        states = table.box.states()
    elif model.box is not None and not model.box.is_finite:
        raise TooLargeError(
            f"{model.name} has infinitely many states, so no table holds its policy; "
            "give it capacities, or ask about given states, as "
            "solution.policy(states) and lpadp decide do"
        )
    elif (model.state_count or 0) > MAX_STATES:
        raise TooLargeError(f"{model.name} has more than {MAX_STATES:,} states, too many to list")
    else:
        try:
            states = _at_any_time(model, MAX_STATES if model.is_compiled else MAX_STATES // 10)
        except TooLargeError as error:
            if model.horizon is None or model.box is not None:
                raise
            raise TooLargeError(
                f"a table asks about every state at every time, and without its horizon {error}; "
                "ask about given states, as solution.policy(states, t=t) and lpadp decide do"
            ) from None
    count = len(states) * (model.horizon or 1)
    what, instead = f"a table of {count:,} decisions", "save the solution, and use lpadp decide"
    if count > MAX_DECISIONS:
        raise TooLargeError(f"{what} is over the limit of {MAX_DECISIONS:,}; {instead}")
    require_memory(70 * count + 150 * len(states), what, instead)
    return states


@dataclass(frozen=True)
class Checked:
    """How many states passed, and whether they are all that the start leads to."""

    states: int
    complete: bool


def check_model(model: Model, states: ArrayLike | None = None, limit: int = 20_000) -> Checked:
    """Raise a ModelError, naming the state and action, at the first fault.

    It visits `states`, or else up to `limit` states nearest the start. Solvers check a model's
    functions in each state that they meet, but they trust a family's records.
    """
    require_model(model)
    limit = whole_number("limit", limit)
    if states is None and model.varies_with_time:
        width = max(limit // model.distinct_periods, 1)
        *periods, (last, complete) = sampled_layers(model, width, generator(0, "check"))
        for t, (layer, _) in enumerate(periods):
            if model.has_dynamics:
                check_records(model, layer, t)
        model.terminal(last)
        return Checked(sum(len(layer) for layer, _ in periods), complete)
    if states is None:
        batch, complete = reachable_states(model, limit)
    else:
        batch, complete = model.as_states(states), False
    if model.has_dynamics:
        check_records(model, batch)
    model.list_transitions(batch)
    if model.horizon is not None:
        model.terminal(batch)
    return Checked(len(batch), complete)
