"""Models that can only be simulated. Their states may be real-valued."""

import weakref
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lpadp.mdp.arrays import BoolArray, FloatArray, IntArray, as_floats, as_rows
from lpadp.mdp.budget import seconds_since, working_seconds
from lpadp.mdp.calls import check_deadlines
from lpadp.mdp.compiled import Record
from lpadp.mdp.errors import InputError, ModelError
from lpadp.mdp.model import Model
from lpadp.mdp.noise import generator

States = NDArray[Any]
"""(n, d): int64, or float64 where the model's start state is."""

_CALL_SECONDS, _FIRST_ROWS = 0.25, 4
_rows_at_once = weakref.WeakKeyDictionary[type, int]()
"""How many rows each class's `step` last got through in that time."""


class SampledModel(Model):
    """A model stated by `menu`, `noise` and `step`, each for a whole batch of states.

    Simulation draws fresh noise. An expectation is the mean over `samples` draws, the same
    for every state and action, so nothing that rests on one is a proof.
    """

    start: States
    lists_actions = False  # Not to kernels, that is.
    parallel = False
    samples: int = 32
    """The number of draws behind an expectation."""
    is_slow: bool = False
    """True where each state of a batch takes a call of its own, so that batches should be small."""
    weighted_draws: Sequence[tuple[NDArray[Any], FloatArray]] = ()
    """In a method's own copy: each period's draws and probabilities, in place of `scenarios`."""

    @abstractmethod
    def menu(self, states: States, t: int) -> tuple[IntArray, IntArray]:
        """How many actions each state has, (n,), and all of them in order, (m, k)."""

    @abstractmethod
    def noise(self, rng: np.random.Generator, count: int, t: int) -> NDArray[Any]:
        """`count` independent draws of what is random in the step from time t."""

    @abstractmethod
    def step(
        self, states: States, actions: IntArray, noise: NDArray[Any], t: int
    ) -> tuple[States, FloatArray]:
        """The next states, and the costs or rewards, for one action and one draw in each state."""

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

    def allows(self, states: States, actions: IntArray, t: int) -> BoolArray:
        """Whether each state's action (n, k) is available."""
        counts, offered = self.menu(states, t)
        same = (offered == np.repeat(actions, counts, axis=0)).all(axis=1)
        return np.asarray(np.logical_or.reduceat(same, np.cumsum(counts) - counts))

    def random_actions(self, states: States, rng: np.random.Generator, t: int) -> IntArray:
        """One of each state's actions, (n, k), drawn uniformly."""
        counts, offered = self.menu(states, t)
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

    def dynamics(self) -> AbstractContextManager[Record]:
        raise InputError(
            f"this needs the probabilities of {self.name}, which can only be simulated; "
            "use a learning method, or solve_alp or solve_aggregate on sampled states"
        )


@runtime_checkable
class HasPostDecision(Protocol):
    def post_decision(self, states: States, actions: IntArray, t: int) -> States:
        """What each state (n, d) and action (n, k) leave, (n, p), before chance acts.

        The next state's distribution must depend on nothing else.
        """
