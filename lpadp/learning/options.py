"""The options of a batch of states, for methods that weigh each one."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import scipy.sparse

from lpadp.learning.algebra import Matrix
from lpadp.learning.exploration import GREEDY, Exploration, pick
from lpadp.mdp.kinds.sampled import States
from lpadp.mdp.model import Model
from lpadp.mdp.transitions import transitions
from lpadp.runtime.arrays import FloatArray, IntArray


class Options:
    """A choice takes one option in each of a state's groups, of which the first is no decision."""

    def __init__(self, model: Model, states: States, t: int) -> None:
        self.states, self.t = states, t
        self.listed = listed = transitions(model, states, t=t)
        self.costs, self.labels, self.starts = listed.costs, listed.labels, listed.option_start
        self.owners = np.repeat(np.arange(len(states)), np.diff(listed.first_options()))
        self.decided = np.ones(len(self.costs), np.bool_)
        self.decided[listed.first_options()[:-1]] = False

    @cached_property
    def chances(self) -> Matrix:
        """(options, outcomes)."""
        probabilities, starts = self.listed.probabilities, self.listed.outcome_start
        shape = len(self.costs), len(probabilities)
        return scipy.sparse.csr_array((probabilities, np.arange(shape[1]), starts), shape)

    def drift(self, function: Callable[[States], FloatArray]) -> tuple[FloatArray, FloatArray]:
        """f at each state, and each option's share in E f(next state) − f(state)."""
        count = len(self.states)
        values = function(np.concatenate([self.states, self.listed.next_states]))
        here = np.repeat(values[:count], np.diff(self.listed.first_outcomes()), axis=0)
        return values[:count], self.chances @ (values[count:] - here)

    def choose(
        self,
        scores: FloatArray,
        rule: Exploration = GREEDY,
        rng: np.random.Generator | None = None,
        spreads: FloatArray | None = None,
    ) -> IntArray:
        """A choice for each state, (n, groups)."""
        return pick(scores, self.starts, rule, rng, spreads).reshape(-1, self.listed.groups)

    def actions(self, choice: IntArray) -> IntArray:
        size = (self.listed.groups - 1) * self.labels.shape[1]
        return self.labels[choice[:, 1:]].reshape(-1, size)
