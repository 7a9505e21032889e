"""List the Markov chain of one policy: in given states, or as far as the start leads."""

import contextlib
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy  # It loads scipy.sparse on first use, which a horizon never needs.
from numpy.typing import NDArray

from lpadp.exact.iteration import MAX_ENTRIES
from lpadp.exact.numbering import escape_error
from lpadp.mdp.enumeration import StateSearch
from lpadp.mdp.model import Model
from lpadp.mdp.policy import (
    ActionChances,
    action_chances,
    as_chances,
    from_probabilities,
    is_stateless,
    randomises,
)
from lpadp.mdp.records import NONE, Dynamics, copy_state, find_option
from lpadp.mdp.second_costs import SecondCost
from lpadp.mdp.state_index import StateIndex, extended, state_numbers, states_in
from lpadp.mdp.transitions import LEFT_OVER, runs
from lpadp.mdp.user_calls import BatchFunction, errors_of
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.compiled import kernel
from lpadp.runtime.errors import LpadpError, TooLargeError
from lpadp.runtime.memory import require_memory
from lpadp.runtime.time_limits import BATCH_SECONDS, Budget, OutOfTime, Pace, within

NO_LIST = LpadpError, OutOfTime, MemoryError
"""What ends a list: a limit, or a fault of the policy or the model, which no run need meet."""
LAYER_STATES = 64
"""The overhead of one more step from the start, as a number of states."""
_THIN_LAYERS = 128
_OUTCOMES_PER_STATE = 20
_PERIODS = 4
"""With a horizon, the pairs of a state and a time may be this many times the limit."""
_FIRST_BATCH = 1024
_BYTES_PER_OUTCOME = 60.0
_REPEATS = 1024
_NOISE = 1e-9
"""Probabilities that differ by less than this are the same."""


class PolicyRows(NamedTuple):
    """Each state's expected cost, in the user's sense, and its outcomes.

    The outcomes stay in the model's order, so that their sums do not depend on the numbering.
    """

    costs: FloatArray
    lengths: IntArray
    """How many outcomes each state has."""
    chances: FloatArray
    targets: NDArray[np.int32]

    @staticmethod
    def joined(pieces: Sequence["PolicyRows"]) -> "PolicyRows":
        return PolicyRows._make(map(np.concatenate, zip(*pieces, strict=True)))

    def _starts(self) -> NDArray[np.int32]:
        return np.cumsum(np.append(0, self.lengths), dtype=np.int32)

    def expected(self, values: FloatArray) -> FloatArray:
        """P values."""
        return np.add.reduceat(self.chances * values.take(self.targets), self._starts()[:-1])

    def arrivals(self, shares: FloatArray, width: int) -> FloatArray:
        """shares P, over `width` targets."""
        flows = np.repeat(shares, self.lengths) * self.chances
        return np.asarray(np.bincount(self.targets, flows, width), np.float64)

    def _as_listed(self) -> "scipy.sparse.csr_array":
        entries = self.chances, self.targets, self._starts()
        return scipy.sparse.csr_array(entries, shape=(len(self.costs),) * 2, copy=True)

    def matrix(self) -> "scipy.sparse.csr_array":
        """P, where the targets are the states themselves."""
        matrix = self._as_listed()
        matrix.sum_duplicates()
        return matrix

    def from_start(self, start: int) -> "PolicyRows":
        """Those of the states that the start leads to, numbered as a `Follower` would."""
        from scipy.sparse.csgraph import breadth_first_order

        order = breadth_first_order(self._as_listed(), start, return_predecessors=False)
        numbers = np.empty(len(self.costs), np.int32)
        numbers[order] = np.arange(len(order))
        owners, places = runs(self.lengths[order])
        entries = self._starts()[order][owners] + places
        targets = numbers[self.targets[entries]]
        return PolicyRows(self.costs[order], self.lengths[order], self.chances[entries], targets)


@kernel
def _list_outcomes(
    dynamics: Dynamics,
    states: IntArray,
    actions: IntArray,
    t: int,
    costs: FloatArray,
    lengths: IntArray,
    chances: FloatArray,
    after: IntArray,
) -> int:
    """Under one action in each state, as far as there is room. Return how many there are."""
    count = 0
    for row in range(len(states)):
        state, first = states[row], count
        dynamics.open(state, t)
        costs[row], left = dynamics.state_cost(state), 1.0
        for part in range(-1, dynamics.parts()):
            option = NONE if part < 0 else find_option(dynamics, state, part, actions[row])
            costs[row] += 0.0 if part < 0 else dynamics.option_cost(option)
            span = dynamics.background() if part < 0 else dynamics.outcomes(option)
            for outcome in range(span[0], span[1]):
                chance = dynamics.chance(state, outcome)
                if chance > 0:
                    if count < len(after):
                        chances[count] = chance
                        copy_state(state, after[count])
                        dynamics.move(after[count], outcome)
                    left -= chance
                    count += 1
        if left > LEFT_OVER:
            if count < len(after):
                chances[count] = left
                copy_state(state, after[count])
            count += 1
        lengths[row] = count - first
    return count


def _require_room(outcomes: int, other_bytes: int) -> None:
    needed = outcomes * _BYTES_PER_OUTCOME + other_bytes
    require_memory(needed, "listing a policy's moves", "use simulation")


def rows_of(
    model: Model,
    states: IntArray,
    taken: ActionChances,
    t: int,
    number: Callable[[IntArray], IntArray],
    budget: Budget,
    cost: SecondCost | None = None,
    most_outcomes: int = MAX_ENTRIES,
) -> PolicyRows:
    """`number` numbers a batch of next states, with −1 for one that should not be reached."""
    pieces, outcomes, width = [], 0, _OUTCOMES_PER_STATE
    for few in Pace(first=_FIRST_BATCH).over(len(taken.owners), budget):
        sources, actions = states.take(taken.owners[few], axis=0), taken.actions[few]
        costs, lengths = np.empty(len(sources)), np.empty(len(sources), np.int64)
        while True:  # A second pass has room for all.
            chances = np.empty(width * len(sources))
            after = np.empty((len(chances), model.dimension), np.int64)
            out = costs, lengths, chances, after
            with model.dynamics_for(sources, actions, t) as dynamics:
                count = _list_outcomes(dynamics, sources, actions, t, *out)
            if outcomes + count > most_outcomes:
                raise TooLargeError(f"a policy has too many outcomes in {model.name} to list")
            _require_room(outcomes + count, 8 * count * model.dimension)
            if count <= len(chances):
                break
            width = 2 * count // len(sources)
        targets, outcomes = number(after[:count]).astype(np.int32), outcomes + count
        if targets[stray := targets.argmin()] < 0:
            raise escape_error(model, sources[runs(lengths)[0][stray]], after[stray])
        costs = model.sign * costs if cost is None else cost(sources, actions, t)
        pieces.append(PolicyRows(costs, lengths, chances[:count], targets))
    by_action = PolicyRows.joined(pieces)
    if len(taken.owners) == len(states):
        return by_action
    firsts = np.searchsorted(taken.owners, np.arange(len(states)))
    return PolicyRows(
        np.add.reduceat(taken.chances * by_action.costs, firsts),
        np.add.reduceat(by_action.lengths, firsts),
        np.repeat(taken.chances, by_action.lengths) * by_action.chances,
        by_action.targets,
    )


class Asker:
    """Asks a policy about a few states at a time, until the budget is spent."""

    def __init__(self, model: Model, policy: Any, budget: Budget) -> None:
        self._model, self._policy, self._budget, self._pace = model, policy, budget, Pace()
        function = None if randomises(policy) else policy
        if randomises(policy) and not hasattr(policy, "action_chances"):
            function = getattr(policy, "action_probabilities", None)
        self._function = BatchFunction(function, model.horizon) if callable(function) else None

    def answer(self, states: IntArray, t: int) -> Any:
        """Actions or probabilities. None for an array, or a policy that lists its own chances."""
        if self._function is None:
            return None
        if self._budget.is_unlimited:
            return np.array(self._function(states, t=t))
        batches = self._pace.over(len(states), self._budget)
        return np.concatenate([np.array(self._function(states[few], t=t)) for few in batches])

    def chances(self, states: IntArray, answer: Any, t: int) -> ActionChances:
        """What an `answer` means."""
        model, policy = self._model, self._policy
        if not randomises(policy):
            return as_chances(model, states, policy if answer is None else answer, t)
        if answer is None:
            return action_chances(model, policy, states, t)
        return from_probabilities(model, states, answer, t)

    def draws(self, states: IntArray, t: int) -> bool:
        """Whether it answers one batch in two ways, in a moment's trial on these states."""
        if self._function is None or is_stateless(self._policy):
            return False
        sample = states[np.linspace(0, len(states), _REPEATS, endpoint=False, dtype=np.int64)]
        with contextlib.suppress(Exception):  # It may be written for the whole list of states.
            for few in Pace().over(_REPEATS, Budget(4 * BATCH_SECONDS)):
                first, second = self.answer(sample[few], t), self.answer(sample[few], t)
                if not np.allclose(first, second, 0, _NOISE, equal_nan=True):
                    return True
        return False


class _Discovered:
    """Numbers states in the order in which they are met."""

    def __init__(self, states: IntArray) -> None:
        self._index = StateIndex.of(states)

    @property
    def states(self) -> IntArray:
        return states_in(self._index)

    def number(self, states: IntArray) -> IntArray:
        self._index = extended(self._index, states)
        return state_numbers(self._index, states)


class Follower:
    """Lists the rows that a policy reaches from the start, up to about `most` states.

    The limits are counts, so the list does not depend on the clock unless time runs out.
    """

    def __init__(
        self, model: Model, policy: Any, cost: SecondCost | None, budget: Budget, most: int
    ) -> None:
        self._model, self._policy, self._cost = model, policy, cost
        self._budget, self._most, self._pace = budget, most, Pace()
        self._asker = Asker(model, policy, Budget(None))
        self._room = most * _OUTCOMES_PER_STATE * 8 // max(model.dimension, 8)
        self._outcomes = 0
        self._answers: dict[int, list[tuple[IntArray, Any]]] = {}
        """By time: states, and what the policy said there."""

    def ask(self, states: IntArray, t: int) -> ActionChances:
        with errors_of("the policy"):
            answer = self._asker.answer(states, t)
            if answer is not None:
                self._answers.setdefault(t, []).append((states, answer))
            return self._asker.chances(states, answer, t)

    def _rows(self, states: IntArray, t: int, found: _Discovered) -> PolicyRows:
        model, budget, pieces = self._model, self._budget, []
        for few in self._pace.over(len(states), budget):
            taken, room = self.ask(states[few], t), self._room - self._outcomes
            rows = rows_of(model, states[few], taken, t, found.number, budget, self._cost, room)
            pieces.append(rows)
            self._outcomes += len(rows.targets)
            _require_room(self._outcomes, 4 * found.states.nbytes)
        return PolicyRows.joined(pieces)

    def chain(self) -> PolicyRows | None:
        """Breadth first, as far as it can go. A target beyond the last row was not followed."""
        found, closed, layers = _Discovered(self._model.start[None]), 0, list[PolicyRows]()
        with contextlib.suppress(*NO_LIST), within(self._budget):
            for depth in range(max(self._most // LAYER_STATES, _THIN_LAYERS)):
                if not closed < (count := len(found.states)) <= self._most:
                    break
                is_thin = depth == _THIN_LAYERS and count < depth * LAYER_STATES
                if is_thin and (whole := self._thin_chain()):
                    return whole
                layers.append(self._rows(found.states[closed:count].copy(), 0, found))
                closed = count
        return PolicyRows.joined(layers) if layers else None

    def _thin_chain(self) -> PolicyRows | None:
        """A long, thin chain is listed faster with all the model's states at once."""
        with contextlib.suppress(*NO_LIST):
            if (search := StateSearch(self._model)).run(self._most, self._budget):
                return self._rows(search.states, 0, _Discovered(search.states)).from_start(0)
        return None

    def periods(self, horizon: int) -> tuple[list[PolicyRows], IntArray] | None:
        """The rows at each time, and the states at the horizon. None if they are too many."""
        states, room, periods = self._model.start[None], _PERIODS * self._most, []
        for t in range(horizon):
            work = max(len(states), LAYER_STATES // _PERIODS)
            if work * (horizon - t) > room:
                return None
            periods.append(self._rows(states, t, found := _Discovered(states[:0])))
            states, room = found.states.copy(), room - work
        return periods, states

    def is_repeatable(self, budget: Budget) -> bool:
        """Whether the policy gives its answers again, backward, and changes nothing as it does.

        One with a hidden memory or random numbers of its own does not. A cache is full by now.
        """
        if is_stateless(self._policy) or not self._answers:
            return True
        asker = Asker(self._model, self._policy, budget)
        with errors_of("the policy"):
            before = self._variables()
            for t, batches in reversed(self._answers.items()):
                states, answer = map(np.concatenate, zip(*batches, strict=True))
                again = asker.answer(states[::-1], t)
                if not np.array_equal(again.ravel(), answer[::-1].ravel()):
                    return False
            # A few states say little about a generator that is made afresh for each call.
            t, batches = next(reversed(self._answers.items()))
            states = np.concatenate([states for states, _ in batches])
            return not asker.draws(states, t) and self._variables() == before

    def _variables(self) -> tuple[str, object]:
        """All that the policy could change: what it refers to, and the global generators."""
        from lpadp.mdp.digest import model_digest

        return model_digest([self._policy, np.random.get_state()]), random.getstate()  # noqa: NPY002
