"""Models that can only be simulated. Their states may be real-valued."""

import weakref
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lpadp.mdp.model import Model
from lpadp.mdp.transitions import Choices, Transitions, runs
from lpadp.runtime.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    States,
    as_floats,
    as_integers,
    as_rows,
)
from lpadp.runtime.errors import InputError, ModelError
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import check_deadlines, seconds_since, working_seconds

_FIRST_ROWS = 4
_CALL_SECONDS = 0.25
_rows_at_once = weakref.WeakKeyDictionary[type, int]()
"""How many rows each class's `step` last got through in that time."""


class SampledModel(Model):
    """A model stated by `menu`, `noise` and `step`, each for a whole batch of states.

    A subclass writes those three and sets `start` and `criterion`. It may set `sense`, `name`
    and, for actions of k integers, `action_shape = (k,)`, and add `terminal` and `post_decision`.
    In every method, states have shape (n, d) and actions (n, k), with k = 1 for an integer.

    Simulation draws fresh noise. An expectation is the mean over `samples` draws, the same
    for every state and action, so nothing that rests on one is a proof.
    """

    start: States
    """The start state, an array of shape (d,). States are real-valued if it holds floats."""
    lists_outcomes = False
    parallel = False
    takes_any_vector = False
    samples: int = 32
    """The number of draws behind an expectation."""
    weighted_draws: Sequence[tuple[NDArray[Any], FloatArray]] = ()
    """In a method's own copy: each period's draws and probabilities, in place of `scenarios`."""

    @abstractmethod
    def menu(self, states: States, t: int) -> tuple[IntArray, IntArray]:
        """How many actions each state has, (n,), and all of them, state by state, (m, k)."""

    @abstractmethod
    def noise(self, rng: np.random.Generator, count: int, t: int) -> NDArray[Any]:
        """`count` independent draws of what is random in the step from time t, one per row."""

    @abstractmethod
    def step(
        self, states: States, actions: IntArray, noise: NDArray[Any], t: int
    ) -> tuple[States, FloatArray]:
        """The next states (n, d) and the costs or rewards (n,), for one action and one draw each.

        It must use no other randomness than `noise`, and leave its arguments as they are.
        """

    def scenarios(self, t: int) -> NDArray[Any]:
        """The `samples` equally likely draws behind an expectation. Even quantiles do better."""
        return self.noise(generator(t, "sampled expectations"), self.samples, t)

    @property
    def distinct_periods(self) -> int:
        """How many periods may differ. Every function is given the time, so all may."""
        return self.horizon or 1

    def _draws(self, t: int) -> tuple[NDArray[Any], FloatArray]:
        if self.weighted_draws:
            return self.weighted_draws[min(t, len(self.weighted_draws) - 1)]
        return self.scenarios(t), self.scenario_chances(t)

    def scenario_chances(self, t: int) -> FloatArray:
        """The probabilities of the draws behind an expectation."""
        return self._draws(t)[1] if self.weighted_draws else np.full(self.samples, 1 / self.samples)

    def checked_menu(self, states: States, t: int) -> tuple[IntArray, IntArray]:
        """The `menu`, or a ModelError that says what is wrong with it."""
        counts, offered = self.menu(states, t)
        try:
            counts = as_integers(counts, "its counts")
            offered = as_rows(offered, "its actions", self.action_size)
        except InputError as error:
            raise ModelError(f"the menu of {self.name} at t = {t}: {error}") from None
        if counts.shape != (len(states),) or counts.sum() != len(offered):
            raise ModelError("a menu must give a count for each state, and that many actions")
        if counts.min(initial=1) < 1:
            raise ModelError(f"state {self.state_name(states[counts.argmin()])} has no action")
        return counts, offered

    def list_transitions(
        self, states: States, actions: IntArray | None = None, t: int = 0
    ) -> Transitions:
        """Draws stand for each action's outcomes. There is no background."""
        counts = np.ones(len(states), np.int64)
        if actions is None:
            counts, actions = self.checked_menu(states, t)
        after, own_costs = self.sampled_outcomes(np.repeat(states, counts, axis=0), actions, t)
        option_start = np.append(0, np.cumsum(np.column_stack([np.ones_like(counts), counts])))
        is_action = np.ones(option_start[-1], np.bool_)
        is_action[option_start[:-1:2]] = False
        labels = np.zeros((len(is_action), self.action_size), np.int64)
        costs = np.zeros(len(is_action))
        labels[is_action], costs[is_action] = actions, own_costs
        chances = self.scenario_chances(t)
        outcome_start = np.append(0, np.cumsum(is_action * len(chances)))
        chances = np.tile(chances, len(actions))
        return Transitions(2, option_start, labels, costs, outcome_start, chances, after)

    def list_choices(self, states: States, t: int = 0) -> Choices:
        counts, offered = self.checked_menu(states, t)
        owners = runs(counts)[0]
        return Choices(owners, np.zeros_like(owners), offered)

    def allows(self, states: States, actions: IntArray, t: int) -> BoolArray:
        counts, offered = self.checked_menu(states, t)
        same = (offered == np.repeat(actions, counts, axis=0)).all(axis=1)
        return np.asarray(np.logical_or.reduceat(same, np.cumsum(counts) - counts))

    def random_actions(self, states: States, rng: np.random.Generator, t: int = 0) -> IntArray:
        counts, offered = self.checked_menu(states, t)
        return np.asarray(offered[np.cumsum(counts) - counts + rng.integers(counts)])

    def advance(
        self, states: States, actions: IntArray, noise: NDArray[Any], t: int
    ) -> tuple[States, FloatArray]:
        """A checked `step`, with costs to be minimised.

        A batch that would take long goes in pieces, so that a time limit can end it.
        """
        pieces, first = list[tuple[States, FloatArray]](), 0
        while first < len(states) or not pieces:
            check_deadlines()
            rows = slice(first, first + _rows_at_once.get(type(self), _FIRST_ROWS))
            first, began = rows.stop, working_seconds()
            pieces.append(self._checked_step(states[rows], actions[rows], noise[rows], t))
            speed = len(pieces[-1][1]) / seconds_since(began)
            _rows_at_once[type(self)] = max(int(speed * _CALL_SECONDS), 1)
        after, costs = zip(*pieces, strict=True)
        return np.concatenate(after), np.concatenate(costs)

    def _checked_step(
        self, states: States, actions: IntArray, noise: NDArray[Any], t: int
    ) -> tuple[States, FloatArray]:
        after, payoffs = self.step(states, actions, noise, t)
        try:
            after, payoffs = self.as_states(after), as_floats(payoffs, f"{self.payoff}s")
        except InputError as error:
            raise ModelError(f"a step of {self.name} at t = {t}: {error}") from None
        if len(after) != len(states) or payoffs.shape != (len(states),):
            raise ModelError(f"a step must give one next state and one {self.payoff} per state")
        return after, self.sign * payoffs

    def sampled_outcomes(
        self, states: States, actions: IntArray, t: int
    ) -> tuple[States, FloatArray]:
        """The next states (n · draws, d) that stand for an expectation, and the mean costs."""
        t *= self.horizon is not None
        noise, chances = self._draws(t)
        pairs, draws = np.divmod(np.arange(len(states) * len(chances)), len(chances))
        after, costs = self.advance(states[pairs], actions[pairs], noise[draws], t)
        costs = costs.reshape(-1, len(chances))
        return after, costs @ chances if self.weighted_draws else costs.mean(axis=1)

    def as_states(self, states: ArrayLike) -> States:
        return as_rows(states, "states", self.dimension, real=self.start.dtype.kind == "f")

    def as_simulator(self) -> Self:
        return self
