"""Find the violated rows among sampled states, without building the others."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lpadp.alp.rows import BellmanRows, Rows
from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.lookahead import LISTED_STATES, Lookahead, look_ahead, look_ahead_listed
from lpadp.mdp.policy import CompiledValue
from lpadp.mdp.transitions import Transitions, transitions
from lpadp.simulation.policies import random_actions

TOLERANCE = 1e-9
"""A row may be violated by this share of the size of its terms."""
_STATES_AT_ONCE = 1 << 17
_KEPT_BYTES = 1 << 29
_SHORTLIST_PER_VARIABLE = 30
_LEAST_SHORTLIST = 3_000
_PILOT_PER_VARIABLE = 4


@dataclass(frozen=True)
class Finding:
    """What a search for violated rows found."""

    rows: Rows | None
    complete: bool
    """Whether every row was looked at, so that the two figures below cover them all."""
    violation: float
    """The largest, in the units of one step's cost, with an allowance for rounding."""
    relative_violation: float


class Scan:
    """The rows of `states`: those of every action, or of the one given for each state.

    Most searches look only at a shortlist, the states that were nearest to violation when all
    were last scanned.
    """

    def __init__(
        self,
        rows: BellmanRows,
        states: IntArray,
        actions: IntArray | None,
        rng: np.random.Generator,
    ) -> None:
        self._rows, self._states, self._actions, self._rng = rows, states, actions, rng
        self._size = max(_SHORTLIST_PER_VARIABLE * rows.count, _LEAST_SHORTLIST)
        self._kept: dict[tuple[bool, int], tuple[Transitions, FloatArray]] = {}
        self._shortlist: IntArray | None = None
        if len(states) > 2 * self._size:
            self._shortlist = rng.choice(len(states), self._size, replace=False)

    def pilot(self, relevance: FloatArray | None) -> Rows:
        """A few rows at random, half of them by relevance."""
        model, count = self._rows.model, len(self._states)
        size = _PILOT_PER_VARIABLE * self._rows.count + 20
        picked = self._rng.choice(count, min(size, count), replace=False)
        if relevance is not None:
            picked = np.union1d(picked, self._rng.choice(count, size, p=relevance))
        states = self._states[picked]
        if self._actions is not None:
            return self._rows.build(states, self._actions[picked])
        return self._rows.build(states, random_actions(model, states, self._rng))

    def search(
        self, variables: FloatArray, typical_cost: float, most: int, complete: bool
    ) -> Finding:
        """Up to `most` of the worst rows, at most one for each state."""
        among = None if complete else self._shortlist
        states = self._states if among is None else self._states[among]
        given = self._actions if among is None or self._actions is None else self._actions[among]
        excess = np.empty(len(states))
        actions = np.empty((len(states), self._rows.model.action_size), np.int64)
        violation, discount, gain = -np.inf, self._rows.discount, self._rows.gain(variables)
        for piece, ahead in self._look_ahead(variables, states, given, among is None):
            held, drift = (1 - discount) * ahead.value + gain, discount * ahead.drift
            over = held - drift - ahead.cost
            sizes = np.abs(ahead.cost) + np.abs(drift) + typical_cost
            excess[piece], actions[piece] = over / sizes, ahead.actions
            if among is None:
                violation = max(violation, np.max(over + 1e-14 * (sizes + np.abs(ahead.value))))
        worst = np.flatnonzero(excess > TOLERANCE)
        if len(worst) > most:
            worst = worst[np.argpartition(excess[worst], -most)[-most:]]
        if among is None and self._shortlist is not None:
            self._relist(excess)
        rows = self._rows.build(states[worst], actions[worst]) if len(worst) else None
        return Finding(rows, among is None, float(violation), float(excess.max()))

    def _relist(self, excess: FloatArray) -> None:
        self._shortlist = np.argpartition(excess, -self._size)[-self._size :]
        self._kept = {key: kept for key, kept in self._kept.items() if key[0]}

    def _look_ahead(
        self, variables: FloatArray, states: IntArray, given: IntArray | None, complete: bool
    ) -> Iterator[tuple[slice, Lookahead]]:
        model, discount, value = self._rows.model, self._rows.discount, self._rows.value(variables)
        compiled = isinstance(value, CompiledValue)
        step = _STATES_AT_ONCE if compiled else LISTED_STATES
        for first in range(0, len(states), step):
            piece = slice(first, first + step)
            actions = None if given is None else given[piece]
            if compiled:
                yield piece, look_ahead(model, value, states[piece], discount, actions)
                continue
            listed, features = self._features((complete, first), states[piece], actions)
            ahead = Lookahead.empty(model, len(states[piece]))
            look_ahead_listed(listed, features @ value.weights, discount, model.sign, ahead)
            yield piece, ahead

    def _features(
        self, key: tuple[bool, int], states: IntArray, actions: IntArray | None
    ) -> tuple[Transitions, FloatArray]:
        """A Python basis is slow to call, so its values are kept while they fit in memory."""
        if key in self._kept:
            return self._kept[key]
        listed = transitions(self._rows.model, states, actions)
        features = self._rows.basis(np.concatenate([states, listed.next_states]))
        held = sum(f.nbytes + each.next_states.nbytes for each, f in self._kept.values())
        if held < _KEPT_BYTES or not key[0]:
            self._kept[key] = listed, features
        return listed, features
