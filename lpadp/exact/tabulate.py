"""From a model to a finite problem: list its states and, where that pays, its transitions."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, cast

import numpy as np

from lpadp.exact.iteration import MAX_ENTRIES
from lpadp.exact.numbering import Escape, Space, escape_error
from lpadp.exact.table import OptionTable
from lpadp.mdp.enumeration import StateSearch, forecast_count, layers, next_states, seems_unbounded
from lpadp.mdp.kinds.tabular import SparseRows
from lpadp.mdp.kinds.truncated import cut_box
from lpadp.mdp.model import Model
from lpadp.mdp.records import NONE, Dynamics, copy_state, write_option
from lpadp.mdp.state_index import StateIndex
from lpadp.mdp.transitions import LEFT_OVER
from lpadp.runtime.arrays import FloatArray, IndexArray, IntArray, scratch
from lpadp.runtime.compiled import Record, inlined, kernel
from lpadp.runtime.errors import ModelError, TooLargeError
from lpadp.runtime.memory import APPROXIMATE, count_text, memory_limit, require_memory
from lpadp.runtime.time_limits import Budget, Pace

Asked = Mapping[int, IntArray]
"""By time, the states to list besides those that the start leads to."""
NONE_ASKED: Asked = MappingProxyType({})

_FIRST_BATCH = 16
_ENTRIES_PER_BATCH = 1 << 22
_COMPILED_PATIENCE, _PYTHON_PATIENCE = 2_000_000, 100_000
_OVERFLOWING = 2**48
_OUTCOMES_PER_STATE = 10
"""Where states have more than this, patience is counted in outcomes."""
_LISTED_BYTES = 400
"""A low estimate of a listed state's share of the memory."""


def _patience(model: Model) -> int:
    """How many states take about a second to list."""
    return _COMPILED_PATIENCE if model.is_compiled else _PYTHON_PATIENCE


def _most_listed() -> int:
    return int(memory_limit() // _LISTED_BYTES)


def require_listed(model: Model, count: float, about: str = "") -> None:
    """Refuse states that are too many to store with their transitions."""
    what = f"listing {about}{count_text(count)} states of {model.name}"
    require_memory(count * _LISTED_BYTES, what, APPROXIMATE)


def _seems_endless(model: Model, search: StateSearch, limit: int, budget: Budget) -> bool:
    """Whether the search passes `limit` states, or as much work, and moves then lead outward
    for as long again.

    It leaves time to solve on a box.
    """
    try:
        if search.run(limit, budget.share(1 / 3), _OUTCOMES_PER_STATE * limit):
            return False
    except ModelError:  # A state that keeps doubling soon overflows.
        if np.abs(search.states - model.start).max() > _OVERFLOWING:
            return True
        raise
    outcomes = max(search.outcomes, 4 * len(search.states))
    return seems_unbounded(model, search.states, outcomes, budget.share(1 / 3))


def finite_space(model: Model, budget: Budget, asked: Asked = NONE_ASKED) -> Space | None:
    """The model's box, or else the states that the start leads to. None if they seem endless."""
    if model.box is not None:
        if (size := model.box.size) == float("inf"):
            return None
        needed = size * (16 + 4 * model.parts + 8 * model.action_size)
        require_memory(needed, f"the {count_text(size)} states of {model.name}", APPROXIMATE)
        return Space(model.box)
    require_listed(model, model.state_count or 0)
    search = StateSearch(model, *asked.values())
    if not model.is_finite and _seems_endless(model, search, _patience(model), budget):
        return None
    limits = cut_box(model)
    if limits and limits.size > _most_listed() and not search.run(_patience(model), budget):
        require_listed(model, forecast_count(search.states, limits), "about ")
    if search.run(_most_listed(), budget):
        return Space(search.index)
    budget.check()
    if model.is_finite:
        require_listed(model, _most_listed() + 1, "at least ")
    return None


def _layers(model: Model, horizon: int, budget: Budget, asked: Asked) -> list[Space] | None:
    """The states that the start can lead to at each time."""
    spaces, room = [], _most_listed() // 4
    for t, index in enumerate(layers(model, room, budget, asked)):
        spaces.append(Space(index))
        room -= spaces[t].count
        if t and spaces[t].count * (horizon - t) > room:
            return None
    if len(spaces) > horizon:
        return spaces
    budget.check()
    return None


def _closure(model: Model, spaces: list[Space], budget: Budget) -> Space | None:
    """All the layers' states, if no time leads out of them. Then each has a value at every time."""
    union = Space(StateIndex.of(np.concatenate([space.states() for space in spaces])))
    if union.count * len(spaces) > 20 * sum(space.count for space in spaces) + 100_000:
        return None
    for t in range(len(spaces) - 1):
        index = next_states(model, union.states(), t, union.count, budget)
        if index is None or (union.find(Space(index).states()) < 0).any():
            return None
    model.terminal(union.states())
    return union


def schedule_of(model: Model, budget: Budget, asked: Asked = NONE_ASKED) -> list[Space] | None:
    """The states at times 0 to the horizon, if there is one. None if they seem endless."""
    horizon = model.horizon or 0
    if not horizon or model.box is not None or (model.is_finite and not model.varies_with_time):
        space = finite_space(model, budget, asked)
        return None if space is None else [space] * (horizon + 1)
    # A state that no run can be in at some time may break the model there, and that is no fault.
    if not model.varies_with_time:
        try:
            search = StateSearch(model)
            endless = _seems_endless(model, search, _patience(model) // 50, budget)
            if not endless and search.run(_patience(model), budget):
                return [Space(search.index)] * (horizon + 1)
        except ModelError:
            pass
    spaces = _layers(model, horizon, budget, asked)
    try:
        union = _closure(model, spaces, budget) if spaces and model.varies_with_time else None
    except ModelError:
        union = None
    return spaces if union is None else [union] * (horizon + 1)


class _Piece(NamedTuple):
    """The rows of a batch of states. Ends are counted from the batch's first."""

    option_ends: IndexArray
    labels: IntArray
    costs: FloatArray
    entry_ends: IndexArray
    columns: IndexArray
    chances: FloatArray


@inlined
def _next_available(dynamics: Dynamics, state: IntArray, part: int, after: int) -> int:
    first, end = dynamics.options(state, part)
    for option in range(max(first, after + 1), end):
        if dynamics.available(state, option):
            return option
    return NONE


@kernel
def _list(
    dynamics: Dynamics, states: IntArray, t: int, numbers: Record, out: _Piece, work: IntArray
) -> tuple[int, int, int]:
    """List each combination of options while there is room.

    Return how many states, rows and entries are complete.
    """
    parts, size = dynamics.parts(), states.shape[1]
    state, target, chosen = work[:size], work[size : 2 * size], work[2 * size :]
    row = entry = 0
    for number in range(len(states)):
        copy_state(states[number], state)
        dynamics.open(state, t)
        complete, turned = (number, row, entry), -1
        while True:
            for part in range(turned + 1, parts):
                chosen[part] = _next_available(dynamics, state, part, NONE)
            if row == len(out.costs):
                return complete
            cost, left = dynamics.state_cost(state), 1.0
            for part in range(-1, parts):
                span = dynamics.background() if part < 0 else dynamics.outcomes(chosen[part])
                if entry + span[1] - span[0] >= len(out.columns):
                    return complete
                for outcome in range(span[0], span[1]):
                    chance = dynamics.chance(state, outcome)
                    if chance > 0:
                        copy_state(state, target)
                        dynamics.move(target, outcome)
                        column = numbers.find(target)
                        if column == NONE:
                            raise Escape
                        out.columns[entry], out.chances[entry] = column, chance
                        left -= chance
                        entry += 1
                if part >= 0:
                    cost += dynamics.option_cost(chosen[part])
                    write_option(dynamics, state, part, chosen[part], out.labels[row])
            if left > LEFT_OVER:
                out.columns[entry], out.chances[entry] = numbers.find(state), left
                entry += 1
            out.costs[row], out.entry_ends[row] = cost, entry
            row += 1
            turned = parts - 1
            while turned >= 0:
                chosen[turned] = _next_available(dynamics, state, turned, chosen[turned])
                if chosen[turned] != NONE:
                    break
                turned -= 1
            if turned < 0:
                break
        out.option_ends[number] = row
    return len(states), row, entry


def _listed(model: Model, states: IntArray, t: int, targets: Space, room: int) -> _Piece:
    """The rows of as many of the states as fit in `room` entries, and of at least one."""
    work = scratch(2 * model.dimension + model.parts, np.int64)
    while True:
        require_memory(
            room * (24 + 8 * model.action_size), f"the actions of {model.name}", APPROXIMATE
        )
        out = _Piece(
            np.empty(len(states), np.uint32),
            np.empty((room // 2, model.action_size), np.int64),
            np.empty(room // 2),
            np.empty(room // 2, np.uint32),
            np.empty(room, np.uint32),
            np.empty(room),
        )
        try:
            with model.dynamics() as dynamics:
                done, rows, entries = _list(dynamics, states, t, targets.numbers, out, work)
        except Escape:
            raise escape_error(model, *work[: 2 * model.dimension].reshape(2, -1)) from None
        if done:
            counts = done, rows, rows, rows, entries, entries
            used = zip(cast(tuple[Any, ...], out), counts, strict=True)
            return _Piece._make(array[:count].copy() for array, count in used)
        room *= 8


def _offsets(ends: list[IndexArray]) -> IndexArray:
    joined: list[IndexArray] = [np.zeros(1, np.uint32)]
    for piece in ends:
        joined.append(piece + joined[-1][-1])
    return np.concatenate(joined)


def tabulate(
    model: Model, space: Space, budget: Budget, t: int = 0, targets: Space | None = None
) -> OptionTable:
    """A row for every action of every state."""
    if (table := model.as_table()) is not None:
        starts = np.arange(0, table.costs.size + 1, table.action_count, dtype=np.uint32)
        return OptionTable(table.rows, starts, table.costs.ravel())
    targets = targets or space
    pieces: list[_Piece] = []
    done = entries = size = 0
    pace, room = Pace(max(_patience(model) // 16, 1), _FIRST_BATCH), 1 << 12
    while done < space.count:
        budget.check()
        with pace as batch:
            piece = _listed(model, space.states(slice(done, done + batch)), t, targets, room)
        pieces.append(piece)
        done, entries = done + len(piece.option_ends), entries + len(piece.columns)
        size += sum(array.nbytes for array in piece)
        # Early states may be unlike the rest, so the forecast is cautious.
        scale = max(space.count / done / 4, 1)
        require_memory(2 * size * scale, f"the transitions of {model.name}", APPROXIMATE)
        if entries > MAX_ENTRIES:
            raise TooLargeError(
                f"{model.name} has more than {MAX_ENTRIES:,} transitions; {APPROXIMATE}"
            )
        room = min(4 * room, _ENTRIES_PER_BATCH)
    option_ends, labels, costs, entry_ends, columns, chances = map(list, zip(*pieces, strict=True))
    matrix = SparseRows(_offsets(entry_ends), np.concatenate(columns), np.concatenate(chances))
    return OptionTable(
        matrix, _offsets(option_ends), np.concatenate(costs), np.concatenate(labels), targets.count
    )
