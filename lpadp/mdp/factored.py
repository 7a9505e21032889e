"""Factored models: each coordinate moves on its own, given a few others and the action."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp.arrays import FloatArray, IntArray, as_floats, as_integers
from lpadp.mdp.box import Box
from lpadp.mdp.compiled import Record
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.errors import ModelError, TooLargeError, checked_sense
from lpadp.mdp.factored_dynamics import FactoredDynamics, Lookup, look_up, offsets, own_scratch
from lpadp.mdp.model import Model
from lpadp.mdp.records import Fault

MAX_LISTED_STATES = 2048
"""Every state can follow every other, so a list of outcomes grows as the square of this."""
MAX_TABLE_ENTRIES = 1 << 26
_SUM_TOLERANCE = 1e-6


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
        listable = self.box.size <= MAX_LISTED_STATES
        return FactoredDynamics(
            as_integers(list(self.actions), "the actions' labels"),
            Lookup.of([local.scope for local in tables], levels),
            np.concatenate([np.pad(row, ((0, 0), (0, widest - row.shape[1]))) for row in rows]),
            offsets([len(action.transitions) for action in actions]),
            np.array([c for action in actions for c in action.transitions], np.uint32),
            Lookup.of([term.scope for term in terms], levels),
            self.sign * np.concatenate([np.zeros(0), *(term.table.ravel() for term in terms)]),
            offsets([len(group) for group in payoffs]),
            self.box.states() if listable else np.zeros((0, len(levels)), np.int64),
            *own_scratch(len(levels)),
        )

    @contextmanager
    def dynamics(self) -> Iterator[Record]:
        fresh = own_scratch(self.dimension)
        try:
            yield FactoredDynamics._make((*self._tables[: -len(fresh)], *fresh))
        except Fault:
            raise TooLargeError(
                f"this needs a list of next states, and {self.name} has more than "
                f"{MAX_LISTED_STATES:,}. The approximate LP needs none, given a built-in basis "
                "and any criterion but the total"
            ) from None

    def same_dynamics(self, other: Model) -> bool:
        return isinstance(other, FactoredModel) and other._tables is self._tables

    def step(self, states: IntArray, actions: IntArray) -> tuple[FloatArray, FloatArray]:
        """For checked states and actions (n, 1): the costs, and each next level's probability.

        The costs are to be minimised. The probabilities have shape (n, d, most levels).
        """
        costs, entries = np.empty(len(states)), np.empty(states.shape, np.uint32)
        with self.dynamics() as dynamics:
            look_up(dynamics, states, actions, costs, entries)
        return costs, self._tables.chances.take(entries, axis=0)
