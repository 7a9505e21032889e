"""Models that can only be simulated. Their states may be real-valued."""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lpadp.mdp.criterion import Criterion
from lpadp.mdp.kinds.stated import StatedModel
from lpadp.mdp.model import Model
from lpadp.mdp.transitions import Choices, Transitions, runs
from lpadp.mdp.user_calls import UserFunction, integers, with_time
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray, States, as_floats, as_rows
from lpadp.runtime.errors import InputError, ModelError, whole_number
from lpadp.runtime.frozen_values import refresh
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import check_deadlines, seconds_since, working_seconds

__all__ = ["SampledModel", "Simulator", "States"]

_CALL_SECONDS, _FIRST_ROWS = 0.25, 4
_rows_at_once = weakref.WeakKeyDictionary[type, int]()
"""How many rows each class's `step` last got through in that time."""


class SampledModel(Model):
    """A model stated by `menu`, `noise` and `step`, each for a whole batch of states.

    Simulation draws fresh noise. An expectation is the mean over `samples` draws, the same
    for every state and action, so nothing that rests on one is a proof.
    """

    start: States
    lists_outcomes = False
    has_dynamics = False
    is_compiled = False
    takes_any_vector = False
    samples: int = 32
    """The number of draws behind an expectation."""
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

    def list_transitions(
        self, states: States, actions: IntArray | None = None, t: int = 0
    ) -> Transitions:
        """Draws stand for each action's outcomes. There is no background."""
        counts = np.ones(len(states), np.int64)
        if actions is None:
            counts, actions = self.menu(states, t)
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
        counts, offered = self.menu(states, t)
        owners = runs(counts)[0]
        return Choices(owners, np.zeros_like(owners), np.asarray(offered, np.int64))

    def allows(self, states: States, actions: IntArray, t: int) -> BoolArray:
        counts, offered = self.menu(states, t)
        same = (offered == np.repeat(actions, counts, axis=0)).all(axis=1)
        return np.asarray(np.logical_or.reduceat(same, np.cumsum(counts) - counts))

    def random_actions(self, states: States, rng: np.random.Generator, t: int = 0) -> IntArray:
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

    def as_simulator(self) -> Self:
        return self


class Simulator(SampledModel, StatedModel):
    """A model from `actions(state)` and `step(state, action, rng)`, over tuples.

    `step` returns (next_state, cost), or a reward with `sense="max"`, and takes all its
    randomness from the NumPy generator. States are real-valued if `start` holds a float.
    `post_decision(state, action)` gives the state after the decision and before chance.
    With a horizon each function may take a last argument `t`. Expectations are means over
    `samples` draws.
    """

    is_slow = True

    def __init__(
        self,
        actions: UserFunction,
        step: UserFunction,
        start: Sequence[float] | float,
        *,
        post_decision: UserFunction | None = None,
        samples: int = 32,
        discount: float | None = None,
        horizon: int | None = None,
        criterion: str | None = None,
        sense: str = "min",
        terminal: UserFunction | float = 0.0,
        name: str = "model",
    ) -> None:
        if not (
            callable(actions)
            and callable(step)
            and (post_decision is None or callable(post_decision))
        ):
            raise InputError("actions, step and post_decision must be functions")
        self.samples, self._terminal = whole_number("samples", samples), terminal
        self._timed: dict[UserFunction, bool] = {}
        actions, step = self._noting_time(actions, 1), self._noting_time(step, 3)
        if post_decision is not None:
            post_decision = self._noting_time(post_decision, 2)
        timed, real = any(self._timed.values()), np.asarray(start).dtype.kind == "f"
        super().__init__(
            name, sense, Criterion.of(discount, horizon, criterion), start, timed, real
        )
        self._actions, self._step, self._post_decision = actions, step, post_decision
        refresh(actions, step, post_decision, terminal)
        self.action_shape = tuple(np.shape(self._offered(self.start.tolist(), 0)[0])[:1])
        if post_decision is not None:
            self.post_decision = self._post_decision_states  # type: ignore[method-assign]

    @property
    def distinct_periods(self) -> int:
        return super().distinct_periods if self.varies_with_time else 1

    def _noting_time(self, function: UserFunction, usual: int) -> UserFunction:
        timed = with_time(function, usual)
        self._timed[timed or function] = timed is not None
        return timed or function

    def _call(self, function: Callable[..., Any], t: int, state: list[Any], *more: Any) -> Any:
        check_deadlines()
        try:
            if self._timed.get(function):
                return function(tuple(state), *more, t)
            return function(tuple(state), *more)
        except Exception as error:
            place = f"state {tuple(state)}" + (f", action {more[0]}" if more else "")
            raise ModelError(f"{place}: {type(error).__name__}: {error}") from error

    def _offered(self, state: list[Any], t: int) -> list[Any]:
        if not (offered := list(self._call(self._actions, t, state))):
            raise ModelError(f"state {tuple(state)} has no action")
        return offered

    def _plain(self, actions: IntArray) -> list[Any]:
        return list(map(tuple, actions.tolist()) if self.action_shape else actions[:, 0].tolist())

    def menu(self, states: States, t: int) -> tuple[IntArray, IntArray]:
        refresh(self._actions)
        menus = [self._offered(state, t) for state in states.tolist()]
        flat = [integers(each, self.action_size, "an action") for menu in menus for each in menu]
        counts = np.array(list(map(len, menus)), np.int64)
        return counts, np.array(flat, np.int64).reshape(-1, self.action_size)

    def noise(self, rng: np.random.Generator, count: int, t: int) -> NDArray[Any]:
        """A draw is the state of the generator that `step` gets."""
        return rng.integers(2**64, size=(count, 2), dtype=np.uint64)

    def step(
        self, states: States, actions: IntArray, noise: NDArray[Any], t: int
    ) -> tuple[States, FloatArray]:
        refresh(self._step)
        rng, results = np.random.Generator(np.random.PCG64(0)), []
        fresh: Any = rng.bit_generator.state
        rows = zip(states.tolist(), self._plain(actions), noise.tolist(), strict=True)
        for state, action, (high, low) in rows:
            fresh["state"]["state"] = high << 64 | low  # Far quicker than a new generator.
            rng.bit_generator.state = fresh
            results.append(self._call(self._step, t, state, action, rng))
        try:
            after, payoffs = zip(*results, strict=True) if results else ((), ())
            return np.reshape(after, states.shape), np.array(payoffs)
        except (TypeError, ValueError):
            raise ModelError(
                f"step must return (next_state, {self.payoff}) with a state of {self.dimension} "
                f"numbers, but its first result is {results[0]!r}"
            ) from None

    def _post_decision_states(self, states: States, actions: IntArray, t: int) -> States:
        assert self._post_decision is not None
        refresh(self._post_decision)
        pairs = zip(states.tolist(), self._plain(actions), strict=True)
        left = [self._call(self._post_decision, t, *pair) for pair in pairs]
        return np.reshape(left, (len(states), -1))

    def terminal(self, states: States) -> FloatArray:
        if not callable(final := self._terminal):
            return as_floats(np.full(len(states), final), "terminal values")
        refresh(final)
        return as_floats([self._call(final, 0, s) for s in states.tolist()], "terminal values")

    def same_dynamics(self, other: Model) -> bool:
        return isinstance(other, Simulator) and other._timed is self._timed
