"""A simulator-only model from plain functions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lpadp.mdp.arrays import FloatArray, IntArray, as_floats
from lpadp.mdp.calls import check_deadlines
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.errors import InputError, ModelError, whole_number
from lpadp.mdp.frozen import refresh
from lpadp.mdp.listers import UserFunction, integers, takes_time
from lpadp.mdp.model import Model
from lpadp.mdp.sampled import SampledModel, States
from lpadp.mdp.stated import StatedModel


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
        given = [(actions, 1), (step, 3)] + [(post_decision, 2)] * (post_decision is not None)
        if not all(callable(function) for function, _ in given):
            raise InputError("actions, step and post_decision must be functions")
        self.samples, self._terminal = whole_number("samples", samples), terminal
        self._timed = {f: takes_time(f, usual) for f, usual in given if f is not None}
        timed, real = any(self._timed.values()), np.asarray(start).dtype.kind == "f"
        super().__init__(
            name, sense, Criterion.of(discount, horizon, criterion), start, timed, real
        )
        self._actions, self._step, self._post_decision = actions, step, post_decision
        refresh(actions, step, post_decision, terminal)
        self.action_shape = tuple(np.shape(self._offered(self.start.tolist(), 0)[0])[:1])
        if post_decision is not None:
            self.post_decision = self._post_decision_states

    @property
    def distinct_periods(self) -> int:
        return super().distinct_periods if self.varies_with_time else 1

    def _call(self, function: Callable[..., Any], t: int, state: list[Any], *more: Any) -> Any:
        check_deadlines()
        try:
            return function(tuple(state), *more, *[t] * self._timed.get(function, False))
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
