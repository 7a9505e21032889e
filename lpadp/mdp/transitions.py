"""The options and outcomes of a batch of states, listed in arrays.

Ask the model for them: `list_transitions`, `list_choices`, `allows` and `random_actions`. The
functions here that end in `from_dynamics` are how a model with dynamics answers.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy  # It loads scipy.sparse on first use, which a small solve never needs.

from lpadp.mdp.records import NONE, Dynamics, copy_state, find_option, random_option, write_option
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray, States
from lpadp.runtime.compiled import Record, inlined, kernel
from lpadp.runtime.errors import TooLargeError
from lpadp.runtime.memory import require_memory
from lpadp.runtime.noise import stream_keys, uniform

if TYPE_CHECKING:
    from lpadp.mdp.model import Model

SUM_TOLERANCE = 1e-5
"""How far probabilities may sum from 1. It admits float32 rounding; rows are then rescaled."""
_NO_CHANCE = 1e-9
LEFT_OVER = 1e-13
"""Less probability than this left over by a list of outcomes is rounding."""
LISTED_STATES = 4096
"""How many states to list at once for a value function that runs in Python."""
MAX_ENTRIES = 100_000_000
"""The most pairs × entries of a state and an action."""


def owners_of(starts: IntArray) -> IntArray:
    """For runs laid end to end that begin at these offsets: each item's run."""
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))


def runs(counts: IntArray) -> tuple[IntArray, IntArray]:
    """For runs of these lengths laid end to end: each item's run, and its place in the run."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def combinations(sizes: IntArray) -> tuple[IntArray, IntArray]:
    """Every way to take one option from each of a state's groups, which have `sizes` (n, groups).

    Return each combination's state (m,) and its options (m, groups), numbered through all groups.
    """
    firsts = np.cumsum(sizes).reshape(sizes.shape) - sizes
    owners, ranks = runs(sizes.prod(axis=1))
    chosen = firsts[owners]
    for group in reversed(range(sizes.shape[1])):
        ranks, places = np.divmod(ranks, sizes[owners, group])
        chosen[:, group] += places
    return owners, chosen


class Transitions(NamedTuple):
    """What can happen in n states, with separable decisions kept apart.

    Each state has `groups` = 1 + parts groups of options. The first holds a single option, for
    the state's own cost and background; the others are the parts, with their available options.
    Costs are to be minimised, and the probability left over keeps the state where it is.
    """

    groups: int
    option_start: IntArray
    """(n · groups + 1,): where each group's options begin."""
    labels: IntArray
    """(options, entries per part)."""
    costs: FloatArray
    outcome_start: IntArray
    """(options + 1,): where each option's outcomes begin."""
    probabilities: FloatArray
    next_states: IntArray
    """(outcomes, d)."""

    def first_options(self) -> IntArray:
        """(n + 1,): where each state's options begin."""
        return self.option_start[:: self.groups]

    def first_outcomes(self) -> IntArray:
        """(n + 1,): where each state's outcomes begin."""
        return self.outcome_start[self.first_options()]

    def group_sizes(self) -> IntArray:
        """(n, groups): how many options each group has."""
        return np.diff(self.option_start).reshape(-1, self.groups)

    def option_owners(self) -> IntArray:
        """(options,): the row of each option's state."""
        return owners_of(self.first_options())

    def outcome_owners(self) -> IntArray:
        """(outcomes,): the row of each outcome's state."""
        return owners_of(self.first_outcomes())

    def decided(self) -> BoolArray:
        """(options,): whether each belongs to a part, and so is not a state's first."""
        is_decided = np.ones(len(self.costs), np.bool_)
        is_decided[self.first_options()[:-1]] = False
        return is_decided

    def action_costs(self) -> FloatArray:
        """(n,): the cost of each state's action, where only one is listed."""
        return np.add.reduceat(self.costs, self.first_options()[:-1])

    def actions(self, chosen: IntArray) -> IntArray:
        """The actions (m, k) that take these options (m, groups)."""
        return self.labels[chosen[:, 1:]].reshape(-1, (self.groups - 1) * self.labels.shape[1])

    def least(self, scores: FloatArray) -> FloatArray:
        """(n, groups): the least of each group's scores, given one for each option."""
        return np.minimum.reduceat(scores, self.option_start[:-1]).reshape(-1, self.groups)

    def excess(self, scores: FloatArray) -> FloatArray:
        """(options,): how far each option's score is above the least in its group."""
        return scores - np.repeat(self.least(scores), np.diff(self.option_start))

    def matrix(self, columns: IntArray | None = None, width: int = 0) -> "scipy.sparse.csr_array":
        """The probabilities, with a row for each option.

        Each outcome has a column of its own, or else the one in `columns`, of `width` in all.
        """
        if columns is None:
            width = len(self.probabilities)
            columns = np.arange(width)
        entries = self.probabilities, columns, self.outcome_start
        return scipy.sparse.csr_array(entries, shape=(len(self.costs), width))


class Choices(NamedTuple):
    """A row for each available option of each part of each state, in that order."""

    owners: IntArray
    parts: IntArray
    labels: IntArray
    """(m, entries per part)."""

    @staticmethod
    def of(listed: Transitions) -> "Choices":
        owners, groups = np.divmod(owners_of(listed.option_start), listed.groups)
        return Choices(owners[groups > 0], groups[groups > 0] - 1, listed.labels[groups > 0])

    @staticmethod
    def among(actions: IntArray, count: int) -> "Choices":
        """The same whole actions (A, k) in each of `count` states."""
        owners = np.repeat(np.arange(count), len(actions))
        return Choices(owners, np.zeros_like(owners), np.tile(actions, (count, 1)))

    def sizes(self) -> IntArray:
        """(n, parts): how many options each part has."""
        parts = self.parts.max(initial=0) + 1
        return np.bincount(self.owners * parts + self.parts).reshape(-1, parts)

    def are_in(self, actions: IntArray) -> BoolArray:
        """Whether each option belongs to its state's action (n, k)."""
        by_part = actions.reshape(len(actions), -1, self.labels.shape[1])
        return np.asarray((by_part[self.owners, self.parts] == self.labels).all(axis=1))

    def within(self, actions: IntArray) -> IntArray:
        """Whole actions (m, k): each state's action, with one part changed to the option."""
        whole = actions.reshape(len(actions), -1, self.labels.shape[1])[self.owners]
        whole[np.arange(len(whole)), self.parts] = self.labels
        return whole.reshape(len(whole), -1)


@inlined
def _append_outcomes(
    dynamics: Dynamics, state: IntArray, span: tuple[int, int], out: Transitions, count: int
) -> int:
    for outcome in range(span[0], span[1]):
        chance = dynamics.chance(state, outcome)
        if chance > 0:
            if count < len(out.probabilities):
                out.probabilities[count] = chance
                copy_state(state, out.next_states[count])
                dynamics.move(out.next_states[count], outcome)
            count += 1
    return count


@kernel
def _list(
    dynamics: Dynamics, states: IntArray, t: int, actions: IntArray, out: Transitions
) -> tuple[int, int]:
    """Fill `out` as far as it has room, and return the numbers of options and outcomes."""
    options = outcomes = 0
    for row in range(len(states)):
        state = states[row]
        dynamics.open(state, t)
        for part in range(-1, dynamics.parts()):
            if part < 0:
                first, end = 0, 1
            elif len(actions):
                first = find_option(dynamics, state, part, actions[row])
                end = first + 1
            else:
                first, end = dynamics.options(state, part)
            for option in range(first, end):
                if part >= 0 and not dynamics.available(state, option):
                    continue
                span = dynamics.background() if part < 0 else dynamics.outcomes(option)
                outcomes = _append_outcomes(dynamics, state, span, out, outcomes)
                if options < len(out.costs):
                    out.outcome_start[options + 1] = outcomes
                    if part < 0:
                        out.costs[options] = dynamics.state_cost(state)
                    else:
                        out.costs[options] = dynamics.option_cost(option)
                        for entry in range(out.labels.shape[1]):
                            out.labels[options, entry] = dynamics.label(state, option, entry)
                options += 1
            out.option_start[row * out.groups + part + 2] = options
    return options, outcomes


def transitions_from_dynamics(
    model: "Model", states: IntArray, actions: IntArray | None, t: int
) -> Transitions:
    groups = model.parts + 1
    chosen = np.zeros((0, model.action_size), np.int64) if actions is None else actions
    options = outcomes = 0
    while True:  # The first pass counts, and the second fills.
        out = Transitions(
            groups,
            np.zeros(len(states) * groups + 1, np.int64),
            np.zeros((options, model.action_size // model.parts), np.int64),
            np.empty(options),
            np.zeros(options + 1, np.int64),
            np.empty(outcomes),
            np.empty((outcomes, model.dimension), np.int64),
        )
        opened = model.dynamics() if actions is None else model.dynamics_for(states, actions, t)
        with opened as dynamics:
            needed = _list(dynamics, states, t, chosen, out)
        if needed == (options, outcomes):
            return out
        options, outcomes = needed
        words = options * (2 + out.labels.shape[1]) + outcomes * (1 + model.dimension)
        require_memory(8 * words, f"the outcomes of {len(states):,} states", "use fewer states")


@kernel
def _mark_available(
    dynamics: Dynamics, states: IntArray, t: int, actions: IntArray, available: BoolArray
) -> None:
    for row in range(len(states)):
        dynamics.open(states[row], t)
        for part in range(dynamics.parts()):
            available[row] &= find_option(dynamics, states[row], part, actions[row]) != NONE


def availability_from_dynamics(
    model: "Model", states: IntArray, actions: IntArray, t: int
) -> BoolArray:
    available = np.ones(len(states), np.bool_)
    with model.dynamics_for(states, actions, t) as dynamics:
        _mark_available(dynamics, states, t, actions, available)
    return available


@kernel
def _draw_actions(
    dynamics: Dynamics, states: IntArray, t: int, keys: IntArray, actions: IntArray
) -> None:
    for row in range(len(states)):
        dynamics.open(states[row], t)
        for part in range(dynamics.parts()):
            draw = uniform(keys[row], t * dynamics.parts() + part)
            option = random_option(dynamics, states[row], part, draw)
            write_option(dynamics, states[row], part, option, actions[row])


def random_actions_from_dynamics(
    model: "Model", states: IntArray, rng: np.random.Generator, t: int
) -> IntArray:
    keys = stream_keys(rng, len(states))
    actions = np.empty((len(states), model.action_size), np.int64)

    def work(dynamics: Record, rows: slice) -> None:
        _draw_actions(dynamics, states[rows], t, keys[rows], actions[rows])

    model.spread_in_batches(work, len(states), grain=4096)
    return actions


class Moves(NamedTuple):
    """Each state's expected cost under one action, and all its outcomes, even that of staying."""

    costs: FloatArray
    owners: IntArray
    chances: FloatArray
    next_states: IntArray


def moves_of(model: "Model", states: IntArray, actions: IntArray, t: int) -> Moves:
    """Under one checked action in each state."""
    listed = model.list_transitions(states, actions, t)
    owners = listed.outcome_owners()
    left = 1 - np.bincount(owners, listed.probabilities, len(states))
    stays = np.flatnonzero(left > LEFT_OVER)
    return Moves(
        listed.action_costs(),
        np.concatenate([owners, stays]),
        np.concatenate([listed.probabilities, left[stays]]),
        np.concatenate([listed.next_states, states[stays]]),
    )


class FreeStays(NamedTuple):
    """For each state: whether some listed action surely stays there for free."""

    some: BoolArray
    actions: IntArray
    """Such an action, (n, k), where there is one."""


def free_stays(listed: Transitions, states: IntArray) -> FreeStays:
    """Under total cost, such an action ends the process."""
    count, options = len(states), np.arange(len(listed.costs))
    leaving = (listed.next_states != states[listed.outcome_owners()]).any(axis=1)
    still = listed.costs == 0
    still[owners_of(listed.outcome_start)[leaving]] = False
    picks = np.maximum.reduceat(np.where(still, options, -1), listed.option_start[:-1])
    picks = picks.reshape(count, -1)
    return FreeStays(picks.min(axis=1) >= 0, listed.actions(picks))


def expectations(
    listed: Transitions, states: States, held: BoolArray, function: Callable[[States], FloatArray]
) -> tuple[FloatArray, FloatArray]:
    """For each of `Choices.of(listed)`: a step's cost, to be minimised, and E function(next state).

    The other parts take the options that are marked in `held`, one for each part.
    """
    owners, groups = np.divmod(owners_of(listed.option_start), listed.groups)
    decided, count = groups > 0, len(owners)
    anchors = np.flatnonzero(decided)[held].reshape(len(states), -1)
    own = owners[decided]

    def totals(shares: FloatArray) -> FloatArray:
        fixed = shares[~decided][own] + shares[decided]
        if listed.groups == 2:
            return np.asarray(fixed)
        kept = shares[anchors]
        return np.asarray(fixed + (kept.sum(axis=1)[own] - kept[own, groups[decided] - 1]))

    sources = owners_of(listed.outcome_start)
    later = function(listed.next_states) if len(sources) else np.zeros(0)
    with np.errstate(invalid="ignore"):
        means = totals(np.bincount(sources, listed.probabilities * later, count).astype(float))
        left = 1 - totals(np.bincount(sources, listed.probabilities, count).astype(float))
        # A state that cannot stay where it is may have no value at the next time.
        if (stays := left > _NO_CHANCE).any():
            staying, places = np.unique(own[stays], return_inverse=True)
            means[stays] += left[stays] * function(states[staying])[places]
    return totals(listed.costs), means


def all_actions(model: "Model", states: IntArray, t: int = 0) -> tuple[IntArray, IntArray]:
    """Every available action (m, k) of checked states, after the row of the state of each."""
    all_owners, blocks = [], []
    room = limit = MAX_ENTRIES // (model.dimension + model.action_size)
    for first in range(0, len(states), LISTED_STATES):
        choices = model.list_choices(states[first : first + LISTED_STATES], t)
        sizes = choices.sizes()
        if (total := sizes.prod(axis=1, dtype=np.float64).sum()) > room:
            raise TooLargeError(
                f"the states have more than {limit:,} actions in all, too many to list; use "
                "fewer states, or decisions="
            )
        room -= int(total)
        owners, chosen = combinations(sizes)
        all_owners.append(first + owners)
        blocks.append(choices.labels[chosen].reshape(len(owners), -1))
    return np.concatenate(all_owners), np.concatenate(blocks)
