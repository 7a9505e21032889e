"""From a model to a finite problem: list its states and, where that pays, its transitions."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lpadp.exact.lattice import Escape, Lattice, escape_error
from lpadp.exact.numbering import Space
from lpadp.exact.problem import MAX_ENTRIES, Problem
from lpadp.exact.table import Table
from lpadp.mdp.enumeration import LEFT_OVER, Search, forecast_count, seems_unbounded
from lpadp.mdp.kinds.sparse_rows import SparseRows
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.kinds.truncated import ClampedModel
from lpadp.mdp.model import Model
from lpadp.mdp.records import NONE, Dynamics, copy_state, find_option, write_option
from lpadp.runtime.arrays import FloatArray, IndexArray, IntArray, scratch
from lpadp.runtime.compiled import Record, inlined, kernel
from lpadp.runtime.errors import ModelError, SolveError, TooLargeError
from lpadp.runtime.memory import APPROXIMATE, count_text, memory_limit, require_memory
from lpadp.runtime.time_limits import Budget, Pace

_FIRST_BATCH, _ENTRIES_PER_BATCH = 16, 1 << 22
_COMPILED_PATIENCE, _PYTHON_PATIENCE = 2_000_000, 100_000
_OVERFLOWING = 2**48
_OUTCOMES_PER_STATE = 10
"""Where states have more than this, patience is counted in outcomes."""
_LISTED_BYTES = 400
"""A low estimate of a listed state's share of the memory."""


def patience(model: Model) -> int:
    """How many states take about a second to list."""
    return _COMPILED_PATIENCE if model.is_compiled else _PYTHON_PATIENCE


def most_listed() -> int:
    return int(memory_limit() // _LISTED_BYTES)


def require_listed(model: Model, count: float, about: str = "") -> None:
    """Refuse states that are too many to store with their transitions."""
    what = f"listing {about}{count_text(count)} states of {model.name}"
    require_memory(count * _LISTED_BYTES, what, APPROXIMATE)


class ListingTimeout(SolveError):
    """Time ran out before there was a problem to solve."""


def out_of_time(model: Model) -> SolveError:
    return ListingTimeout(f"time ran out while listing the states of {model.name}")


def _third(budget: Budget) -> Budget:
    return Budget(budget.remaining / 3 + 1e-9)


def seems_endless(model: Model, search: Search, limit: int, budget: Budget) -> bool:
    """Whether the search passes `limit` states, or as much work, and moves then lead outward
    for as long again.

    It leaves time to solve on a box.
    """
    try:
        if search.run(limit, _third(budget), _OUTCOMES_PER_STATE * limit):
            return False
    except ModelError:  # A state that keeps doubling soon overflows.
        if np.abs(search.states - model.start).max() > _OVERFLOWING:
            return True
        raise
    outcomes = max(search.outcomes, 4 * len(search.states))
    return seems_unbounded(model, search.states, outcomes, _third(budget))


def asked_of(model: Model) -> Mapping[int, IntArray]:
    """By time, the states to list besides those that the start leads to."""
    return model.asked if isinstance(model, ClampedModel) else {}


def finite_space(model: Model, budget: Budget) -> Space | None:
    """The model's box, or else the states that the start leads to. None if they seem endless."""
    if model.box is not None:
        if (size := model.box.size) == float("inf"):
            return None
        needed = size * (16 + 4 * model.parts + 8 * model.action_size)
        require_memory(needed, f"the {count_text(size)} states of {model.name}", APPROXIMATE)
        return Space(model.box)
    require_listed(model, model.state_count or 0)
    search = Search(model, *asked_of(model).values())
    if not model.is_finite and seems_endless(model, search, patience(model), budget):
        return None
    limits = model.limits if isinstance(model, ClampedModel) else None
    if limits and limits.size > most_listed() and not search.run(patience(model), budget):
        require_listed(model, forecast_count(search.states, limits), "about ")
    if search.run(most_listed(), budget):
        return Space(search.index)
    if budget.spent:
        raise out_of_time(model)
    if model.is_finite:
        require_listed(model, most_listed() + 1, "at least ")
    return None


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
    dynamics: Dynamics,
    states: IntArray,
    t: int,
    actions: IntArray,
    numbers: Record,
    out: _Piece,
    work: IntArray,
) -> tuple[int, int, int]:
    """List each combination of options, or only the given actions, while there is room.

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
                if len(actions):
                    chosen[part] = find_option(dynamics, state, part, actions[number])
                else:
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
            turned = NONE if len(actions) else parts - 1
            while turned >= 0:
                chosen[turned] = _next_available(dynamics, state, turned, chosen[turned])
                if chosen[turned] != NONE:
                    break
                turned -= 1
            if turned < 0:
                break
        out.option_ends[number] = row
    return len(states), row, entry


def _listed(
    model: Model, states: IntArray, t: int, actions: IntArray, targets: Space, room: int
) -> _Piece:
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
                done, rows, entries = _list(
                    dynamics, states, t, actions, targets.numbers, out, work
                )
        except Escape:
            raise escape_error(model, *work[: 2 * model.dimension].reshape(2, -1)) from None
        if done:
            counts = done, rows, rows, rows, entries, entries
            return _Piece(
                *(
                    np.asarray(array)[:count].copy()
                    for array, count in zip(out, counts, strict=True)
                )
            )
        room *= 8


def _offsets(ends: list[IndexArray]) -> IndexArray:
    joined: list[IndexArray] = [np.zeros(1, np.uint32)]
    for piece in ends:
        joined.append(piece + joined[-1][-1])
    return np.concatenate(joined)


def tabulate(
    model: Model,
    space: Space,
    budget: Budget,
    *,
    t: int = 0,
    targets: Space | None = None,
    actions: IntArray | None = None,
) -> Table:
    """A row for every action of every state, or only for the checked `actions` (n, k)."""
    if isinstance(model, TabularMDP) and actions is None:
        starts = np.arange(0, model.costs.size + 1, model.action_count, dtype=np.uint32)
        return Table(model.rows, starts, model.costs.ravel())
    targets = targets or space
    given = np.zeros((0, model.action_size), np.int64) if actions is None else actions
    pieces: list[_Piece] = []
    done = entries = size = 0
    pace, room = Pace(max(patience(model) // 16, 1), _FIRST_BATCH), 1 << 12
    while done < space.count:
        if budget.spent:
            raise out_of_time(model)
        with pace as batch:
            rows = slice(done, done + batch)
            piece = _listed(model, space.states(rows), t, given[rows], targets, room)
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
    return Table(
        matrix, _offsets(option_ends), np.concatenate(costs), np.concatenate(labels), targets.count
    )


def problem_of(model: Model, space: Space, budget: Budget, t: int = 0) -> Problem:
    """The cheapest form to sweep: a box needs no stored matrix."""
    if space.box is None or isinstance(model, TabularMDP) or not model.is_compiled:
        return tabulate(model, space, budget, t=t)
    return Lattice(model, space, t)
