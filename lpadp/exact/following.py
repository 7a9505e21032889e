"""A policy's figure with no noise, from a list of the states that it reaches from the start.

The limits are counts, so the outcome does not depend on the clock unless time runs out.
"""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from lpadp.exact.asking import Asker, checked_probabilities, has_memory
from lpadp.mdp.box import UNBOUNDED
from lpadp.mdp.enumeration import LEFT_OVER, Search
from lpadp.mdp.kinds.events import EventModel
from lpadp.mdp.kinds.sampled import SampledModel
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy, as_actions
from lpadp.mdp.second_costs import SecondCost
from lpadp.mdp.state_index import StateIndex, add_states, state_numbers
from lpadp.mdp.transitions import transitions
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import TooLargeError
from lpadp.runtime.memory import require_memory
from lpadp.runtime.time_limits import Budget, Pace, deadline

MOST_STATES = 1 << 20
_STATES_ON_TRIAL = 1 << 16
"""Where nothing says that the states are few."""
_OUTCOMES_PER_STATE = 20
_PERIODS = 4
"""With a horizon, the pairs of a state and a time may be this many times the limit."""
_LAYER_STATES = 64
"""The overhead of one more step from the start, as a number of states."""
_THIN_LAYERS = 128
_MOST_OPEN_SHARE, _OUTLIER = 1 / 12, 1000
"""A part of the states is worth solving if few are on its edge, or if one costs far more."""
_MOST_LEAK, _CUT_ROUNDING = 1e-10, 1e-6


class Figure(NamedTuple):
    mean: float
    """In the user's sense. Under total cost it may be infinite, or NaN if it has no limit."""
    allowance: float = 0.0
    """For the states that were left out, or 0 if the figure is exact. It is not a proof."""


class Moves(NamedTuple):
    """Each state's expected cost, and all its outcomes."""

    costs: FloatArray
    owners: IntArray
    chances: FloatArray
    next_states: IntArray


def moves_of(model: Model, states: IntArray, actions: IntArray, t: int) -> Moves:
    """Under one checked action in each state. Staying put is listed too."""
    listed = transitions(model, states, actions, t)
    owners = np.repeat(np.arange(len(states)), np.diff(listed.first_outcomes()))
    left = 1 - np.bincount(owners, listed.probabilities, len(states))
    stays = np.flatnonzero(left > LEFT_OVER)
    return Moves(
        np.add.reduceat(listed.costs, listed.first_options()[:-1]),
        np.concatenate([owners, stays]),
        np.concatenate([listed.probabilities, left[stays]]),
        np.concatenate([listed.next_states, states[stays]]),
    )


def _every_action(model: Model, states: IntArray, t: int) -> tuple[IntArray, IntArray]:
    """Each available action (m, k), with the row of its state."""
    listed, owners = transitions(model, states, None, t), np.arange(len(states))
    actions = np.zeros((len(states), 0), np.int64)
    for part in range(1, listed.groups):
        first, end = (listed.option_start[owners * listed.groups + part + i] for i in (0, 1))
        if (end - first).sum() > MOST_STATES * _OUTCOMES_PER_STATE:
            raise TooLargeError(f"{model.name} has too many actions to list")
        rows = np.repeat(np.arange(len(owners)), end - first)
        options = first[rows] + np.arange(len(rows)) - np.searchsorted(rows, rows)
        owners, actions = owners[rows], np.hstack([actions[rows], listed.labels[options]])
    return owners, actions


class _Follower:
    """Lists a policy's moves, in the user's sense, until there are too many."""

    def __init__(
        self, model: Model, policy: Any, cost: SecondCost | None, budget: Budget, most: int
    ) -> None:
        self.model, self.budget, self.most = model, budget, most
        self._policy, self._cost, self._pace = policy, cost, Pace()
        self._asker = Asker(model, policy, Budget(None))
        self._answers: list[tuple[IntArray, int, Any]] = []
        self._room = most * _OUTCOMES_PER_STATE * 8 // max(model.dimension, 8)
        self._outcomes = 0

    def _choices(self, states: IntArray, t: int) -> tuple[IntArray, IntArray, FloatArray]:
        """The rows of states, the actions that they may take, and their probabilities."""
        model, policy = self.model, self._policy
        if getattr(policy, "is_uniform", False):
            owners, actions = _every_action(model, states, t)
            return owners, actions, 1 / np.bincount(owners)[owners]
        self._answers.append((states, t, said := np.array(self._asker.at_once(states, t))))
        if not hasattr(policy, "action_probabilities"):
            return np.arange(len(states)), as_actions(model, states, said, t), np.ones(len(states))
        owners, actions = _every_action(model, states, t)
        columns = policy.columns_of(actions) if hasattr(policy, "columns_of") else actions[:, 0]
        weights = checked_probabilities(model, states, said, owners, columns)
        return owners[weights > 0], actions[weights > 0], weights[weights > 0]

    def moves(self, states: IntArray, t: int) -> Moves:
        model, pieces = self.model, []
        for few in self._pace.over(len(states), self.budget):
            owners, actions, weights = self._choices(states[few], t)
            own = moves_of(model, taken := states[few][owners], actions, t)
            costs = model.sign * own.costs if self._cost is None else self._cost(taken, actions, t)
            rows, chances = few.start + owners[own.owners], weights[own.owners] * own.chances
            pieces.append((np.bincount(owners, weights * costs), rows, chances, own.next_states))
            self._outcomes += len(rows)
            if self._outcomes > self._room:
                raise TooLargeError(f"{model.name} has too many outcomes to list")
            if self._outcomes > MOST_STATES:
                needed = self._outcomes * (80.0 + 24 * model.dimension)
                require_memory(needed, "listing a policy's moves", "simulate it")
        return Moves._make(map(np.concatenate, zip(*pieces, strict=True)))

    def is_repeatable(self, budget: Budget) -> bool:
        """Whether the policy has neither a hidden memory nor random numbers of its own."""
        by_time: dict[int, list[tuple[IntArray, Any]]] = {}
        for states, t, said in self._answers:
            by_time.setdefault(t, []).append((states, said))
        answers = [
            (np.concatenate([s for s, _ in pairs]), t, np.concatenate([a for _, a in pairs]))
            for t, pairs in by_time.items()
        ]
        return not answers or Asker(self.model, self._policy, budget).repeats(answers)


class _Chain:
    """States in the order of their discovery. The first `closed` have their moves listed."""

    def __init__(self, follower: _Follower, states: IntArray) -> None:
        self._follower, self._index = follower, StateIndex.of(states)
        self.closed = self.layers = 0
        self.pieces: list[tuple[FloatArray, IntArray, FloatArray, IntArray]] = []

    @property
    def count(self) -> int:
        return int(self._index.filled[0])

    def grow(self, layers: int) -> None:
        follower = self._follower
        while self.closed < (count := self.count) <= follower.most and self.layers < layers:
            moves = follower.moves(self._index.states[self.closed : count].copy(), 0)
            if (needed := count + len(moves.owners)) > len(self._index.states):
                self._index = StateIndex.of(self._index.states[:count], count + needed)
            add_states(self._index, moves.next_states)
            columns = state_numbers(self._index, moves.next_states)
            self.pieces.append((moves.costs, self.closed + moves.owners, moves.chances, columns))
            self.closed, self.layers = count, self.layers + 1


def _chain(follower: _Follower) -> _Chain:
    """As far as it can be listed. A fault may lie where no run goes, and then it harms none."""
    model = follower.model
    chain = _Chain(follower, model.start[None])
    with contextlib.suppress(Exception), deadline(follower.budget, grace=0):
        chain.grow(_THIN_LAYERS)
        # A long thin chain is listed faster with all the model's states at once.
        with contextlib.suppress(Exception):
            is_thin = chain.closed < chain.count < _THIN_LAYERS * _LAYER_STATES
            if is_thin and (search := Search(model)).run(follower.most, follower.budget):
                (whole := _Chain(follower, search.states)).grow(1)
                return whole
        chain.grow(follower.most // _LAYER_STATES)
    return chain


def _without_horizon(follower: _Follower, budget: Budget, may_cut: bool) -> Figure | None:
    chain, model = _chain(follower), follower.model
    size, is_cut = chain.closed, chain.closed < chain.count
    costs, rows, chances, columns = map(np.concatenate, zip(*chain.pieces, strict=True))
    is_deep = chain.count - size < _MOST_OPEN_SHARE * size
    has_outlier = np.abs(costs).max() > _OUTLIER * np.abs(costs[:_LAYER_STATES]).mean()
    if is_cut and not (may_cut and (is_deep or has_outlier)):
        return None
    if not follower.is_repeatable(budget):
        return None
    from lpadp.exact.evaluate import start_figures  # It brings much of SciPy.

    mean, leak = start_figures(model.criterion, costs, (chances, (rows, columns)), budget)
    if not is_cut:
        return Figure(mean)
    if not (leak <= _MOST_LEAK and np.isfinite(mean)):
        return None
    steps = 1 / (1 - model.discount) if model.discount < 1 else size
    return Figure(mean, leak * steps * float(np.abs(costs).max()) + _CUT_ROUNDING * abs(mean))


def _over_horizon(follower: _Follower, horizon: int, own_cost: bool) -> Figure | None:
    """Carry the distribution of the state forward."""
    model, room = follower.model, _PERIODS * follower.most
    states, shares, total = model.start[None], np.ones(1), 0.0
    for t in range(horizon):
        work = max(len(states), _LAYER_STATES // _PERIODS)
        if work * (horizon - t) > room:
            return None
        moves, room = follower.moves(states, t), room - work
        total += model.discount**t * float(shares @ moves.costs)
        index = StateIndex.of(moves.next_states)
        flows = shares[moves.owners] * moves.chances
        shares = np.bincount(state_numbers(index, moves.next_states), flows).astype(np.float64)
        states = index.states[: len(shares)].copy()
    if own_cost:
        total += model.discount**horizon * float(shares @ model.terminal(states))
    return Figure(total)


def _is_endless(model: Model) -> bool:
    """Whether arrivals that no policy controls raise a coordinate with no limit."""
    if not isinstance(model, EventModel) or model.horizon is not None:
        return False
    table = model.table
    arrivals = slice(*table.event_start[-2:])
    is_open = model.box.upper[table.coordinates[arrivals]] >= UNBOUNDED
    return bool((is_open & (table.deltas[arrivals] > 0)).any())


def _usual_limit(model: Model) -> int:
    box = model.box or model.limits
    count = model.state_count or (np.inf if box is None else box.size)
    return MOST_STATES if count <= MOST_STATES else _STATES_ON_TRIAL


def listed_figure(
    model: Model,
    policy: AnyPolicy,
    budget: Budget,
    most_states: int | None = None,
    cost: SecondCost | None = None,
    *,
    listing_seconds: float = np.inf,
    may_cut: bool = True,
) -> Figure | None:
    """None where only simulation will do, which also names any fault of the policy or the model.

    With `may_cut`, a part of endless states is enough if the policy next to never leaves it.
    """
    if isinstance(model, SampledModel) or _is_endless(model) or budget.spent:
        return None
    most = most_states or _usual_limit(model)
    with contextlib.suppress(Exception), deadline(budget, grace=0):
        if not callable(policy) or has_memory(model, policy):
            return None
        listing = Budget(min(listing_seconds, budget.remaining) + 1e-9)
        follower = _Follower(model, policy, cost, listing, most)
        follower.moves(model.start[None], 0)
        if not follower.is_repeatable(listing):
            return None
        if model.horizon is None:
            return _without_horizon(follower, budget, may_cut)
        figure = _over_horizon(follower, model.horizon, cost is None)
        return figure if figure is not None and follower.is_repeatable(budget) else None
    return None


def exact_cost(
    model: Model,
    policy: AnyPolicy,
    budget: Budget,
    most_states: int | None = None,
    cost: SecondCost | None = None,
) -> float | None:
    """The policy's exact cost or reward, or None if its states cannot be listed in the limits."""
    figure = listed_figure(model, policy, budget, most_states, cost, may_cut=False)
    return None if figure is None else figure.mean
