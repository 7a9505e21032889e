"""Models from a user's functions of one state at a time."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numba
import numpy as np
from numpy.typing import ArrayLike, NDArray

from lpadp.mdp.box import UNBOUNDED, Box
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.kinds import function_cache
from lpadp.mdp.kinds.function_adapters import Functions, borrowed, machine_code
from lpadp.mdp.kinds.sampled import SampledModel
from lpadp.mdp.model import Model
from lpadp.mdp.records import Fault
from lpadp.mdp.state_index import sorted_distinct
from lpadp.mdp.user_calls import UserFunction, integers, with_time
from lpadp.runtime.arrays import FloatArray, IntArray, States, as_floats, as_integers
from lpadp.runtime.compiled import Record
from lpadp.runtime.errors import InputError, ModelError, checked_sense, failure_text, whole_number
from lpadp.runtime.frozen_values import refresh
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import check_deadlines, working_seconds

_TIMED_STATES = 9
_TIMING_SECONDS = 0.05


class StatedModel(Model):
    """A model whose functions may take the time. With `real`, its states are floats."""

    takes_any_vector = False
    _terminal: UserFunction | float

    def __init__(
        self,
        name: str,
        sense: str,
        criterion: Criterion,
        start: Sequence[float] | float,
        timed: bool,
        real: bool = False,
    ) -> None:
        self.name, self.sense = name, checked_sense(sense)
        self.criterion, self.varies_with_time = criterion, timed
        entries: Any = (as_floats if real else as_integers)(start, "start")
        self.start = np.atleast_1d(entries).copy()
        if self.start.ndim != 1 or not self.start.size:
            kind = "numbers" if real else "integers"
            raise InputError(f"start must be a tuple of {kind}, not {start!r}")
        self.check_criterion()

    def check_criterion(self) -> None:
        if self.varies_with_time and self.horizon is None:
            raise ModelError("functions that take the time t need a horizon")

    def terminal(self, states: States) -> FloatArray:
        if not callable(self._terminal):
            return as_floats(np.full(len(states), self._terminal), "terminal values")
        refresh(self._terminal)
        distinct, numbers = sorted_distinct(states)
        values = np.empty(len(distinct))
        for row, state in enumerate(map(tuple, distinct.tolist())):
            check_deadlines()
            try:
                values[row] = as_floats(self._terminal(state), "its value").item()
            except Exception as error:
                raise ModelError(f"terminal({state}): {failure_text(error)}") from error
        return values[numbers]


def _plain(function: UserFunction) -> Any:
    return getattr(function, "py_func", function)


def _compiles(functions: Functions) -> bool:
    if not all(map(numba.extending.is_jitted, (functions.actions, functions.outcomes))):
        return False
    try:
        machine_code(functions)
    except numba.NumbaError as error:
        warnings.warn(f"the model runs at Python speed, because: {error}", stacklevel=3)
        return False
    return True


def _declared_box(box: Box | ArrayLike, start: IntArray) -> Box:
    if isinstance(box, Box):
        box = [np.broadcast_to(end, np.shape(end) or start.shape) for end in (box.lower, box.upper)]
    ends = as_integers(box, "box")
    if ends.shape not in ((), start.shape, (2, len(start))):
        raise InputError(
            f"box must be the largest level of each of {len(start)} coordinates, or the "
            "least and the largest levels as two rows"
        )
    lower, upper = ends if ends.ndim == 2 else (np.minimum(start, 0), ends + 0 * start)
    if (start < lower).any() or (start > upper).any() or np.abs(ends).max() >= UNBOUNDED:
        raise InputError(f"box must be finite and hold the start, {tuple(start.tolist())}")
    return Box(lower, upper)


class MDP(StatedModel):
    """A model from `actions(state)` and `outcomes(state, action)`, over tuples of integers.

    `outcomes` gives (probability, next_state, cost) triples, or rewards with `sense="max"`.
    With a horizon, either function may take a last argument `t`, and `terminal(state)` gives
    the final value. Results are reused within one call of the library, and never in the next.
    When both are under `numba.njit`, nothing calls Python and all cores are used.
    `coordinate_names` name the entries of a state in decisions, tables and plots.
    `box` says that the model is finite: it is the largest level of each coordinate, counted
    from 0, or the least and the largest levels as two rows. No move may leave it.
    """

    def __init__(
        self,
        actions: UserFunction,
        outcomes: UserFunction,
        start: Sequence[int] | int,
        *,
        discount: float | None = None,
        horizon: int | None = None,
        criterion: str | None = None,
        sense: str = "min",
        terminal: UserFunction | float = 0.0,
        name: str = "model",
        coordinate_names: Sequence[str] | None = None,
        box: Box | ArrayLike | None = None,
    ) -> None:
        if not (callable(actions) and callable(outcomes)):
            raise InputError("actions and outcomes must be functions")
        timed_actions, timed_outcomes = with_time(actions, 1), with_time(outcomes, 2)
        timed = timed_actions is not None, timed_outcomes is not None
        actions, outcomes = timed_actions or actions, timed_outcomes or outcomes
        super().__init__(name, sense, Criterion.of(discount, horizon, criterion), start, any(timed))
        self._terminal = terminal
        self._names = super().coordinate_names if coordinate_names is None else coordinate_names
        self._names = tuple(map(str, np.atleast_1d(self._names)))
        if not len(self._names) == len(set(map(str.casefold, self._names))) == self.dimension:
            raise InputError(f"coordinate_names must be {self.dimension} different names")
        refresh(actions, outcomes)
        self.action_shape = self._first_action_shape(actions, timed[0])
        self.outer_box = None if box is None else _declared_box(box, self.start)
        far = np.full(self.dimension, UNBOUNDED - 1)
        ends = self.outer_box or Box(-far, far)
        limits = tuple(ends.lower.tolist()), tuple(ends.upper.tolist())
        self._functions = Functions(
            actions, outcomes, *timed, self.dimension, self.action_size, self.sign, limits
        )
        self.parallel = _compiles(self._functions)

    @property
    def is_finite(self) -> bool:
        return self.outer_box is not None

    @property
    def coordinate_names(self) -> Sequence[str]:
        return self._names

    def _first_action_shape(self, actions: UserFunction, timed: bool) -> tuple[int, ...]:
        state, plain = tuple(self.start.tolist()), _plain(actions)
        try:
            first = list(itertools.islice(plain(state, 0) if timed else plain(state), 1))
        except Exception as error:
            raise ModelError(f"state {state}: {failure_text(error)}") from error
        if not first:
            raise ModelError(f"state {state} has no action")
        return tuple(np.shape(first[0])[:1])

    @contextlib.contextmanager
    def dynamics(self) -> Iterator[Record]:
        with borrowed(self._functions, self.is_compiled) as loan:
            try:
                yield loan.store
            except Fault:
                if loan.raised:
                    error = loan.raised.pop()
                    raise error from error.__cause__
                raise self._explain(loan.store) from None

    def seconds_per_state(self) -> float:
        """The median along a short random walk, which a busy machine hardly changes."""
        if self.is_compiled:
            return 0.0
        rng, state, taken = generator(0, "timing"), self.start, list[float]()
        with self.dynamics() as store:
            for t in range(min(_TIMED_STATES, self.horizon or _TIMED_STATES)):
                store.key[:], began = [*state, t], working_seconds()
                first = store.header[function_cache.STORED]
                count = max(self._functions.list_in_python(store), 0)
                taken.append(working_seconds() - began)
                targets = store.next_states[slice(*store.outcome_start[[first, first + count]])]
                targets = targets[Box(*store.limits).holds(targets)]
                if not len(targets) or sum(taken) > _TIMING_SECONDS:
                    break
                state = rng.choice(targets)
        return float(np.median(taken))

    def _explain(self, store: function_cache.FunctionStore) -> ModelError:
        fault, option = store.header[[function_cache.FAULT, function_cache.FAULTY_OPTION]]
        place = self._functions.place(store.key.tolist())
        if fault == function_cache.RAISED:
            # Compiled code loses the error and its line, so repeat the call, in Python first.
            functions = self._functions
            plain = {key: _plain(getattr(functions, key)) for key in ("actions", "outcomes")}
            replace(functions, **plain).list_in_python(store)
            functions.list_in_python(store)
            return ModelError(f"{place}: the compiled functions raised an error")
        if fault == function_cache.NO_ACTION:
            return ModelError(f"{place} has no action")
        if fault == function_cache.NO_ROOM:
            return ModelError(
                f"{place} has more than {len(store.costs):,} actions "
                f"or {len(store.probabilities):,} outcomes"
            )
        outcomes = slice(*store.outcome_start[option : option + 2])
        chances, targets = store.probabilities[outcomes], store.next_states[outcomes]
        strays = targets[~Box(*store.limits).holds(targets) & (chances > 0)].tolist()
        lower, upper = self._functions.limits
        least, payoff = chances.min(initial=np.inf), self.sign * store.costs[option]
        problem = {
            function_cache.REPEATED_ACTION: "the action is listed twice",
            function_cache.BAD_PROBABILITY: f"a probability is {least:.10g}",
            function_cache.BAD_SUM: f"the probabilities sum to {chances.sum():.10g}, not 1",
            function_cache.OUTSIDE: f"the next state {tuple(next(iter(strays), ()))} is "
            + (f"outside the box from {lower} to {upper}" if self.outer_box else "too large"),
            function_cache.BAD_COST: f"the expected {self.payoff} is {payoff}",
        }[fault]
        return ModelError(f"{place}, action {self.action_name(store.labels[option])}: {problem}")

    def same_dynamics(self, other: Model) -> bool:
        return isinstance(other, MDP) and other._functions == self._functions


@dataclass(frozen=True, eq=False)
class _StateFunction:
    """One of a simulator's functions, which gets the time if it takes it."""

    function: UserFunction
    is_timed: bool

    @staticmethod
    def of(function: UserFunction, usual: int) -> "_StateFunction":
        timed = with_time(function, usual)
        return _StateFunction(function if timed is None else timed, timed is not None)

    def __call__(self, t: int, state: list[Any], *more: Any) -> Any:
        check_deadlines()
        try:
            if self.is_timed:
                return self.function(tuple(state), *more, t)
            return self.function(tuple(state), *more)
        except Exception as error:
            place = f"state {tuple(state)}" + (f", action {more[0]}" if more else "")
            raise ModelError(f"{place}: {failure_text(error)}") from error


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
        if not all(
            map(callable, (actions, step, step if post_decision is None else post_decision))
        ):
            raise InputError("actions, step and post_decision must be functions")
        self.samples, self._terminal = whole_number("samples", samples), terminal
        self._actions, self._step = _StateFunction.of(actions, 1), _StateFunction.of(step, 3)
        timed = self._actions.is_timed or self._step.is_timed
        if post_decision is not None:
            self._post_decision = _StateFunction.of(post_decision, 2)
            self.post_decision = self._post_decision_states  # type: ignore[method-assign]
            timed |= self._post_decision.is_timed
        goal = Criterion.of(discount, horizon, criterion)
        super().__init__(name, sense, goal, start, timed, np.asarray(start).dtype.kind == "f")
        refresh(actions, step, post_decision, terminal)
        self.action_shape = tuple(np.shape(self._offered(self.start.tolist(), 0)[0])[:1])

    @property
    def distinct_periods(self) -> int:
        return super().distinct_periods if self.varies_with_time else 1

    def _offered(self, state: list[Any], t: int) -> list[Any]:
        if not (offered := list(self._actions(t, state))):
            raise ModelError(f"state {tuple(state)} has no action")
        return offered

    def _as_given(self, actions: IntArray) -> list[Any]:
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
        rows = zip(states.tolist(), self._as_given(actions), noise.tolist(), strict=True)
        for state, action, (high, low) in rows:
            fresh["state"]["state"] = high << 64 | low  # Far quicker than a new generator.
            rng.bit_generator.state = fresh
            results.append(self._step(t, state, action, rng))
        try:
            after, payoffs = zip(*results, strict=True) if results else ((), ())
            return np.reshape(after, states.shape), np.array(payoffs)
        except (TypeError, ValueError):
            raise ModelError(
                f"step must return (next_state, {self.payoff}) with a state of {self.dimension} "
                f"numbers, but its first result is {results[0]!r}"
            ) from None

    def _post_decision_states(self, states: States, actions: IntArray, t: int) -> States:
        refresh(self._post_decision)
        pairs = zip(states.tolist(), self._as_given(actions), strict=True)
        left = [self._post_decision(t, *pair) for pair in pairs]
        return np.reshape(left, (len(states), -1))

    def same_dynamics(self, other: Model) -> bool:
        return isinstance(other, Simulator) and other._step is self._step
