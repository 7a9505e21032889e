"""Factored models: each coordinate moves on its own, given a few others and the action."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp.box import Box
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.model import Model
from lpadp.mdp.records import NONE, Dynamics, Fault, Rule, Values, copy_state, find_option
from lpadp.mdp.transitions import Choices
from lpadp.runtime.arrays import FloatArray, IndexArray, IntArray, as_floats, as_integers, scratch
from lpadp.runtime.compiled import Record, index, kernel, record, signed
from lpadp.runtime.errors import ModelError, TooLargeError, checked_sense
from lpadp.runtime.noise import uniform as stream

_STATE_BITS = 32
_STATE_MASK = (1 << _STATE_BITS) - 1
_DRAWN = _STATE_MASK
"""The outcome that leads to the state last drawn."""
MAX_LISTED_STATES = 2048
"""Every state can follow every other, so a list of outcomes grows as the square of this."""
MAX_TABLE_ENTRIES = 1 << 26
_SUM_TOLERANCE = 1e-6


def offsets(counts: Sequence[int]) -> IndexArray:
    return np.cumsum([0, *counts], dtype=np.uint32)


@record()
class Lookup(NamedTuple):
    """Where tables over a few coordinates, laid end to end in C order, have a state's entry."""

    entry_start: IndexArray
    scope_start: IndexArray
    coordinates: IndexArray
    strides: IntArray

    @staticmethod
    def of(scopes: Sequence[Sequence[int]], levels: Sequence[int]) -> "Lookup":
        shapes = [[levels[coordinate] for coordinate in scope] for scope in scopes]
        strides = [math.prod(shape[axis + 1 :]) for shape in shapes for axis in range(len(shape))]
        return Lookup(
            offsets([math.prod(shape) for shape in shapes]),
            offsets([len(scope) for scope in scopes]),
            np.array([coordinate for scope in scopes for coordinate in scope], np.uint32),
            np.array(strides, np.int64),
        )

    def entry(self, table: int, state: IntArray) -> int:
        entry = signed(self.entry_start[table])
        for axis in range(self.scope_start[table], self.scope_start[table + 1]):
            entry += self.strides[axis] * state[self.coordinates[axis]]
        return index(entry)


@record(Dynamics)
class FactoredDynamics(NamedTuple):
    """An option is an action's position. An outcome holds it, above the next state's number.

    Transition table c is coordinate c's usual one. The actions' own tables, the changes, follow.
    """

    labels: IntArray
    transitions: Lookup
    chances: FloatArray
    """(entries, most levels): the distribution of the next level."""
    change_start: IndexArray
    changed: IndexArray
    """The coordinate that each change governs."""
    terms: Lookup
    costs: FloatArray
    term_start: IndexArray
    """Where the state's own terms of the cost begin, and then each action's."""
    listed: IntArray
    """Every state, or none if they are too many."""
    state: IntArray
    usual: IndexArray
    """Each coordinate's entry of `chances` in the open state, by its usual table."""
    entries: IndexArray
    """The same under the option taken."""
    drawn: IntArray
    last: IntArray
    """The option last taken, and the one last valued."""
    usual_drift: FloatArray

    def open(self, state: IntArray, t: int) -> None:
        copy_state(state, self.state)
        for coordinate in range(len(state)):
            self.usual[coordinate] = self.transitions.entry(coordinate, state)
        self.last[0] = self.last[1] = NONE

    def sum_of_terms(self, state: IntArray, owner: int) -> float:
        total = 0.0
        for term in range(self.term_start[owner], self.term_start[owner + 1]):
            total += self.costs[self.terms.entry(term, state)]
        return total

    def state_cost(self, state: IntArray) -> float:
        return self.sum_of_terms(state, 0)

    def options(self, state: IntArray, part: int) -> tuple[int, int]:
        return 0, len(self.labels)

    def label(self, state: IntArray, option: int, entry: int) -> int:
        return int(self.labels[option])

    def option_cost(self, option: int) -> float:
        return self.sum_of_terms(self.state, option + 1)

    def outcomes(self, option: int) -> tuple[int, int]:
        first = option << _STATE_BITS
        return first, first + max(len(self.listed), 1)

    def changed_entry(self, change: int) -> int:
        return self.transitions.entry(len(self.state) + change, self.state)

    def take(self, option: int) -> None:
        if option != self.last[0]:
            self.last[0] = option
            for coordinate in range(len(self.state)):
                self.entries[coordinate] = self.usual[coordinate]
            for change in range(self.change_start[option], self.change_start[option + 1]):
                self.entries[self.changed[change]] = self.changed_entry(change)

    def chance(self, state: IntArray, outcome: int) -> float:
        if not len(self.listed):
            raise Fault
        self.take(outcome >> _STATE_BITS)
        product, after = 1.0, self.listed[outcome & _STATE_MASK]
        for coordinate in range(len(after)):
            product *= self.chances[self.entries[coordinate], index(after[coordinate])]
        return product

    def move(self, state: IntArray, outcome: int) -> float:
        before = self.state_cost(state)
        copy_state(self.drawn if outcome == _DRAWN else self.listed[outcome & _STATE_MASK], state)
        return self.state_cost(state) - before

    def rise(self, values: Values, state: IntArray, t: int, here: float, outcome: int) -> float:
        return values.at(self.listed[outcome & _STATE_MASK], t) - here

    def anchor(self, values: Values, state: IntArray, t: int) -> float:
        """Each option's probabilities sum to 1, so `here` cancels."""
        return 0.0

    def drift(
        self, values: Values, state: IntArray, t: int, here: float, span: tuple[int, int]
    ) -> float:
        if span[0] < span[1] and values.factorises():
            return self.blended_drift(values, t, here, span[0] >> _STATE_BITS)
        total = 0.0
        for outcome in range(span[0], span[1]):
            total += self.chance(state, outcome) * self.rise(values, state, t, here, outcome)
        return total

    def blended_drift(self, values: Values, t: int, here: float, option: int) -> float:
        """Options valued in turn share the usual tables' mean, and pay only for their changes."""
        if self.last[1] == NONE or option != self.last[1] + 1:
            total = values.at(self.state, t) - here
            for coordinate in range(len(self.state)):
                total += values.blend(coordinate, self.chances[self.usual[coordinate]])
            self.usual_drift[0] = total
        self.last[1], total = option, self.usual_drift[0]
        first, end = self.change_start[option], self.change_start[option + 1]
        for change in range(first, end):
            chances = self.chances[self.changed_entry(change)]
            total += values.blend(signed(self.changed[change]), chances)
        for change in range(first, end):
            coordinate = signed(self.changed[change])
            values.blend(coordinate, self.chances[self.usual[coordinate]])
        return float(total)

    def draw(
        self: Record, rule: Rule, state: IntArray, t: int, memory: IntArray, uniform: float
    ) -> tuple[float, int]:
        """Each coordinate has a random number of its own, the same under every policy."""
        option, key = rule.choose(self, state, t, memory, 0), signed(uniform * 2.0**53)
        self.take(option)
        for coordinate in range(len(state)):
            chances, left, drawn = (
                self.chances[self.entries[coordinate]],
                stream(key, coordinate),
                0,
            )
            for level in range(len(chances)):
                drawn = level if (left >= 0) & (chances[level] > 0) else drawn
                left -= chances[level]
            self.drawn[coordinate] = drawn
        return self.option_cost(option), _DRAWN


def _own_scratch(
    dimension: int,
) -> tuple[IntArray, IndexArray, IndexArray, IntArray, IntArray, FloatArray]:
    """The last fields of `FactoredDynamics`, for one thread."""
    state, drawn = scratch(dimension, np.int64), scratch(dimension, np.int64)
    usual, entries = scratch(dimension, np.uint32), scratch(dimension, np.uint32)
    return state, usual, entries, drawn, scratch(2, np.int64), scratch(1)


@kernel
def _look_up(
    dynamics: Record, states: IntArray, actions: IntArray, costs: FloatArray, entries: IndexArray
) -> None:
    """Each state and action's cost, and each coordinate's entry of `chances`."""
    for row in range(len(states)):
        dynamics.open(states[row], 0)
        option = find_option(dynamics, states[row], 0, actions[row])
        dynamics.take(option)
        costs[row] = dynamics.state_cost(states[row]) + dynamics.option_cost(option)
        copy_state(dynamics.entries, entries[row])


class Local:
    """A function of a few coordinates: `table` has one axis for each one in `scope`.

    As a transition, it has one more axis, with the probability of each next level.
    """

    def __init__(self, scope: ArrayLike, table: ArrayLike) -> None:
        self.scope: tuple[int, ...] = tuple(as_integers(scope, "a scope").ravel().tolist())
        self.table = as_floats(table, "a table").copy()

    def __repr__(self) -> str:
        return f"Local({list(self.scope)}, <table of shape {self.table.shape}>)"


@dataclass(frozen=True)
class Action:
    """How an action differs from the usual: new transitions by coordinate, and further payoffs."""

    transitions: Mapping[int, Local] = field(default_factory=dict)
    payoffs: Sequence[Local] = ()


def _check_shape(local: Local, levels: Sequence[int], last: tuple[int, ...], what: str) -> None:
    if not isinstance(local, Local):
        raise ModelError(f"{what} must be a Local(scope, table), not {local!r}")
    if len({c for c in local.scope if 0 <= c < len(levels)}) < len(local.scope):
        raise ModelError(
            f"{what} has the scope {list(local.scope)}, but needs distinct coordinates "
            f"from 0 to {len(levels) - 1}"
        )
    shape = (*(levels[coordinate] for coordinate in local.scope), *last)
    if local.table.shape != shape:
        raise ModelError(f"{what} needs a table of shape {shape}, not {local.table.shape}")


def _checked_transition(local: Local, coordinate: int, levels: Sequence[int], owner: str) -> Local:
    """With rows that sum to 1 as nearly as the arithmetic allows."""
    if coordinate not in range(len(levels)):
        raise ModelError(f"there is no coordinate {coordinate!r} to change{owner}")
    what = f"the transition of coordinate {coordinate}{owner}"
    _check_shape(local, levels, (levels[coordinate],), what)
    sums = local.table.sum(axis=-1, keepdims=True)
    broken = (np.abs(sums - 1) > _SUM_TOLERANCE) | (local.table < 0)
    if broken.any():
        place = tuple(np.argwhere(broken)[0, :-1].tolist())
        raise ModelError(
            f"{what} has {local.table[place].tolist()} at the levels {place}; "
            "probabilities must not be negative, and must sum to 1"
        )
    return Local(local.scope, local.table / sums)


def _checked_payoffs(payoffs: Sequence[Local], levels: Sequence[int], owner: str) -> list[Local]:
    if not isinstance(payoffs, Sequence):
        raise ModelError(f"the payoffs{owner} must be a list of Local(scope, table)")
    for number, payoff in enumerate(payoffs):
        _check_shape(payoff, levels, (), f"payoff {number}{owner}")
    return list(payoffs)


def _checked_action(action: Action, label: int, levels: Sequence[int]) -> Action:
    if not isinstance(action, Action) or not isinstance(action.transitions, Mapping):
        raise ModelError(f"action {label} must be an Action({{coordinate: Local}}, payoffs)")
    owner = f" under action {label}"
    return Action(
        {c: _checked_transition(new, c, levels, owner) for c, new in action.transitions.items()},
        _checked_payoffs(action.payoffs, levels, owner),
    )


class FactoredModel(Model):
    """Coordinate c has the levels 0, 1, …, and draws its next one from `transitions[c]`.

    The draws are independent, given the state and the action. A step's cost, or its reward with
    sense="max", is the sum of `payoffs` and the action's own. `actions` is a list, or a mapping
    from integers; each is available in every state.
    """

    name = "factored model"
    box: Box

    def __init__(
        self,
        transitions: Sequence[Local],
        payoffs: Sequence[Local],
        actions: Sequence[Action] | Mapping[int, Action],
        *,
        sense: str = "min",
        start: ArrayLike | None = None,
        discount: float | None = None,
        horizon: int | None = None,
        criterion: str | None = None,
    ) -> None:
        sense = checked_sense(sense)
        labelled = dict(actions if isinstance(actions, Mapping) else enumerate(actions))
        if not labelled or not len(transitions):
            raise ModelError("a factored model needs at least one coordinate and one action")
        if not all(isinstance(usual, Local) and usual.table.ndim for usual in transitions):
            raise ModelError("each transition must be a Local(scope, table of probabilities)")
        self.sense, self.criterion = sense, Criterion.of(discount, horizon, criterion)
        self.levels = levels = [usual.table.shape[-1] for usual in transitions]
        self.transitions = [
            _checked_transition(usual, c, levels, "") for c, usual in enumerate(transitions)
        ]
        self.payoffs = _checked_payoffs(payoffs, levels, "")
        self.actions = {label: _checked_action(a, label, levels) for label, a in labelled.items()}
        self.start = np.zeros(len(levels), np.int64)
        self.box = Box(self.start, np.array(levels, np.int64) - 1)
        if start is not None:
            self.start = self.as_states(as_integers(start, "start").reshape(1, -1))[0]
        self.lists_outcomes = self.box.size <= MAX_LISTED_STATES
        self._tables = self._compile()

    def _compile(self) -> FactoredDynamics:
        actions, levels, widest = list(self.actions.values()), self.levels, max(self.levels)
        tables = self.transitions + [new for each in actions for new in each.transitions.values()]
        payoffs = [self.payoffs, *(action.payoffs for action in actions)]
        terms = [term for group in payoffs for term in group]
        rows = [local.table.reshape(-1, local.table.shape[-1]) for local in tables]
        size = widest * sum(map(len, rows)) + sum(term.table.size for term in terms)
        if size > MAX_TABLE_ENTRIES:
            raise TooLargeError(
                f"the tables have {size:,} entries in all; the limit is {MAX_TABLE_ENTRIES:,}"
            )
        return FactoredDynamics(
            as_integers(list(self.actions), "the actions' labels"),
            Lookup.of([local.scope for local in tables], levels),
            np.concatenate([np.pad(row, ((0, 0), (0, widest - row.shape[1]))) for row in rows]),
            offsets([len(action.transitions) for action in actions]),
            np.array([c for action in actions for c in action.transitions], np.uint32),
            Lookup.of([term.scope for term in terms], levels),
            self.sign * np.concatenate([np.zeros(0), *(term.table.ravel() for term in terms)]),
            offsets([len(group) for group in payoffs]),
            self.box.states() if self.lists_outcomes else np.zeros((0, len(levels)), np.int64),
            *_own_scratch(len(levels)),
        )

    @contextmanager
    def dynamics(self) -> Iterator[Record]:
        fresh = _own_scratch(self.dimension)
        try:
            yield FactoredDynamics._make((*self._tables[: -len(fresh)], *fresh))
        except Fault:
            raise TooLargeError(
                f"this needs a list of next states, and {self.name} has more than "
                f"{MAX_LISTED_STATES:,}. The approximate LP needs none, given a built-in basis "
                "and any criterion but the total"
            ) from None

    def list_choices(self, states: IntArray, t: int = 0) -> Choices:
        return Choices.among(self._tables.labels[:, None], len(states))

    def as_factored(self) -> Self:
        return self

    def same_dynamics(self, other: Model) -> bool:
        return isinstance(other, FactoredModel) and other._tables is self._tables

    def step(self, states: IntArray, actions: IntArray) -> tuple[FloatArray, FloatArray]:
        """For checked states and actions (n, 1): the costs, and each next level's probability.

        The costs are to be minimised. The probabilities have shape (n, d, most levels).
        """
        costs, entries = np.empty(len(states)), np.empty(states.shape, np.uint32)
        with self.dynamics() as dynamics:
            _look_up(dynamics, states, actions, costs, entries)
        return costs, self._tables.chances.take(entries, axis=0)
