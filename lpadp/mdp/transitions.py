"""The options and outcomes of a batch of states, listed in arrays."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lpadp.mdp.kinds.sampled import SampledModel, States
from lpadp.mdp.model import Model
from lpadp.mdp.records import Dynamics, copy_state, find_option
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray
from lpadp.runtime.compiled import inlined, kernel
from lpadp.runtime.errors import TooLargeError
from lpadp.runtime.memory import require_memory

_NO_CHANCE = 1e-9
LISTED_STATES = 4096
"""How many states to list at once for a value function that runs in Python."""
MAX_ENTRIES = 100_000_000
"""The most pairs × entries of a state and an action."""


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


def _sampled(
    model: SampledModel, states: IntArray, actions: IntArray | None, t: int
) -> Transitions:
    """Draws stand for each action's outcomes. There is no background."""
    counts = np.ones(len(states), np.int64)
    if actions is None:
        counts, actions = model.menu(states, t)
    after, own_costs = model.sampled_outcomes(np.repeat(states, counts, axis=0), actions, t)
    option_start = np.append(0, np.cumsum(np.column_stack([np.ones_like(counts), counts])))
    is_action = np.ones(option_start[-1], np.bool_)
    is_action[option_start[:-1:2]] = False
    labels, costs = np.zeros((len(is_action), model.action_size), np.int64), 0.0 * is_action
    labels[is_action], costs[is_action] = actions, own_costs
    chances = model.scenario_chances(t)
    outcome_start = np.append(0, np.cumsum(is_action * len(chances)))
    chances = np.tile(chances, len(actions))
    return Transitions(2, option_start, labels, costs, outcome_start, chances, after)


def transitions(
    model: Model, states: IntArray, actions: IntArray | None = None, t: int = 0
) -> Transitions:
    """List every option of checked states, or only those of one checked action (n, k) in each."""
    if isinstance(model, SampledModel):
        return _sampled(model, states, actions, t)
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


class FreeStays(NamedTuple):
    """For each state: whether some listed action surely stays there for free, and if all do."""

    some: BoolArray
    every: BoolArray
    actions: IntArray
    """Such an action, (n, k), where there is one."""


def free_stays(listed: Transitions, states: IntArray) -> FreeStays:
    """Under total cost, such an action ends the process."""
    count, options = len(states), np.arange(len(listed.costs))
    own_states = np.repeat(states, np.diff(listed.first_outcomes()), axis=0)
    leaving = (listed.next_states != own_states).any(axis=1)
    still = listed.costs == 0
    still[np.repeat(options, np.diff(listed.outcome_start))[leaving]] = False
    picks = np.maximum.reduceat(np.where(still, options, -1), listed.option_start[:-1])
    picks = picks.reshape(count, -1)
    every = np.logical_and.reduceat(still, listed.first_options()[:-1])
    return FreeStays(picks.min(axis=1) >= 0, every, listed.labels[picks[:, 1:]].reshape(count, -1))


class Choices(NamedTuple):
    """A row for each option of each part of each state."""

    owners: IntArray
    parts: IntArray
    labels: IntArray
    """(m, entries per part)."""

    @staticmethod
    def of(listed: Transitions) -> "Choices":
        owners, groups = _places(listed)
        return Choices(owners[groups > 0], groups[groups > 0] - 1, listed.labels[groups > 0])

    @staticmethod
    def among(actions: IntArray, count: int) -> "Choices":
        """The same whole actions (A, k) in each of `count` states."""
        owners = np.repeat(np.arange(count), len(actions))
        return Choices(owners, np.zeros_like(owners), np.tile(actions, (count, 1)))

    def are_in(self, actions: IntArray) -> BoolArray:
        """Whether each option belongs to its state's action (n, k)."""
        by_part = actions.reshape(len(actions), -1, self.labels.shape[1])
        return np.asarray((by_part[self.owners, self.parts] == self.labels).all(axis=1))

    def within(self, actions: IntArray) -> IntArray:
        """Whole actions (m, k): each state's action, with one part changed to the option."""
        whole = actions.reshape(len(actions), -1, self.labels.shape[1])[self.owners]
        whole[np.arange(len(whole)), self.parts] = self.labels
        return whole.reshape(len(whole), -1)


def _places(listed: Transitions) -> tuple[IntArray, IntArray]:
    groups = np.repeat(np.arange(len(listed.option_start) - 1), np.diff(listed.option_start))
    return np.divmod(groups, listed.groups)


def expectations(
    listed: Transitions, states: States, held: BoolArray, function: Callable[[States], FloatArray]
) -> tuple[FloatArray, FloatArray]:
    """For each of `Choices.of(listed)`: a step's cost, to be minimised, and E function(next state).

    The other parts take the options that are marked in `held`, one for each part.
    """
    owners, groups = _places(listed)
    decided, count = groups > 0, len(owners)
    anchors = np.flatnonzero(decided)[held].reshape(len(states), -1)
    own = owners[decided]

    def totals(shares: FloatArray) -> FloatArray:
        fixed = shares[~decided][own] + shares[decided]
        if listed.groups == 2:
            return np.asarray(fixed)
        kept = shares[anchors]
        return np.asarray(fixed + (kept.sum(axis=1)[own] - kept[own, groups[decided] - 1]))

    sources = np.repeat(np.arange(count), np.diff(listed.outcome_start))
    later = function(listed.next_states) if len(sources) else np.zeros(0)
    with np.errstate(invalid="ignore"):
        means = totals(np.bincount(sources, listed.probabilities * later, count).astype(float))
        left = 1 - totals(np.bincount(sources, listed.probabilities, count).astype(float))
        # A state that cannot stay where it is may have no value at the next time.
        if (stays := left > _NO_CHANCE).any():
            staying, places = np.unique(own[stays], return_inverse=True)
            means[stays] += left[stays] * function(states[staying])[places]
    return totals(listed.costs), means


def all_actions(model: Model, states: IntArray, t: int = 0) -> tuple[IntArray, IntArray]:
    """Every available action (m, k) of checked states, after the row of the state of each."""
    all_owners, blocks = [], []
    room = limit = MAX_ENTRIES // (model.dimension + model.action_size)
    for first in range(0, len(states), LISTED_STATES):
        listed = transitions(model, states[first : first + LISTED_STATES], t=t)
        starts = listed.option_start[:-1].reshape(-1, listed.groups)[:, 1:]
        counts = np.diff(listed.option_start).reshape(-1, listed.groups)[:, 1:]
        if (total := counts.prod(axis=1, dtype=np.float64).sum()) > room:
            raise TooLargeError(
                f"the states have more than {limit:,} actions in all, too many to list; use "
                "fewer states, or decisions="
            )
        room -= int(total)
        sizes = counts.prod(axis=1)
        owners = np.repeat(np.arange(len(sizes)), sizes)
        ranks, parts = np.arange(len(owners)) - (np.cumsum(sizes) - sizes)[owners], []
        for part in reversed(range(model.parts)):
            ranks, digit = np.divmod(ranks, counts[owners, part])
            parts.append(listed.labels[starts[owners, part] + digit])
        all_owners.append(first + owners)
        blocks.append(np.hstack(parts[::-1]))
    return np.concatenate(all_owners), np.concatenate(blocks)
