"""Each option's expected cost and next value, with the decision's other parts held fixed."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lpadp.mdp.arrays import BoolArray, FloatArray, IntArray
from lpadp.mdp.sampled import States
from lpadp.mdp.transitions import Transitions

_NO_CHANCE = 1e-9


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
