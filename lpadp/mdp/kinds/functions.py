"""A model from two functions.

The stores of all models from two functions, lent to one thread at a time.

A store reserves much address space, so the process has a few and models take turns with them.
"""

import contextlib
import ctypes
import functools
import itertools
import warnings
from collections.abc import Generator, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numba
import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp.box import UNBOUNDED, Box
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.kinds import function_cache
from lpadp.mdp.kinds.function_adapters import Functions
from lpadp.mdp.kinds.stated import StatedModel
from lpadp.mdp.model import Model
from lpadp.mdp.records import Fault
from lpadp.mdp.user_calls import UserFunction, with_time
from lpadp.runtime.arrays import FloatArray, IntArray, as_floats, as_integers
from lpadp.runtime.compiled import Record
from lpadp.runtime.errors import InputError, ModelError
from lpadp.runtime.forking import lock_for_this_process
from lpadp.runtime.frozen_values import held_values, refresh
from lpadp.runtime.interrupts import aside
from lpadp.runtime.memory import memory_limit
from lpadp.runtime.noise import generator
from lpadp.runtime.threads import core_count
from lpadp.runtime.time_limits import check_deadlines, current_call, working_seconds

_compiling = lock_for_this_process()
_TIMED_STATES, _TIMING_SECONDS = 9, 0.05


@dataclass(eq=False)
class Loan:
    """A store that holds what these functions gave during one call of the library."""

    functions: Functions
    call: object
    store: function_cache.Listed = field(init=False)
    callback: object = None
    """It must outlive the store's use of its address."""
    raised: list[BaseException] = field(default_factory=list)


_idle: list[Loan] = []
"""The latest comes last."""


@functools.lru_cache(maxsize=64)
def _compiled(functions: Functions, frozen_values: Hashable) -> Any:
    """Kept, so that a worker that is sent a model again does not compile it again."""
    return aside(functions.compile)


def machine_code(functions: Functions) -> Any:
    with _compiling:
        return _compiled(functions, held_values((functions.actions, functions.outcomes)))


def _python_lister(loan: Loan) -> Any:
    refresh(loan.functions.actions, loan.functions.outcomes)

    def answers() -> Generator[int, int, None]:
        """No error can pass through compiled code, and ctypes would drop it.

        Ctrl-C is raised as soon as Python runs again. A function would not yet be within its
        `try` by then, but a generator resumes there.
        """
        answer = 0
        while True:
            try:
                while True:
                    yield answer
                    answer = loan.functions.list_in_python(loan.store)
            except GeneratorExit:
                return
            except BaseException as error:
                loan.raised.append(error)
                answer = function_cache.RAISED

    next(lister := answers())
    if loan.raised:
        raise loan.raised.pop()
    return function_cache.Lister(lister.send)


def _take(candidates: list[Loan]) -> Loan | None:
    for loan in candidates:
        with contextlib.suppress(ValueError):  # Another thread was first.
            _idle.remove(loan)
            return loan
    return None


def _new_loan(functions: Functions, is_compiled: bool, call: object) -> Loan:
    loan, shape = Loan(functions, call), (functions.dimension, functions.action_size)
    loan.callback = machine_code(functions) if is_compiled else _python_lister(loan)
    pointer = getattr(loan.callback, "ctypes", loan.callback)
    spare = [each for each in _idle[:] if call is None or each.call is not call]
    old = _take(spare)
    if old is not None and shape == (old.functions.dimension, old.functions.action_size):
        store = old.store
    else:
        store = function_cache.Listed.empty(*shape, memory_limit() / (4 * core_count()))
    if old is not None:
        del old.store  # It is in a cycle with its callback, which would put off its release.
    address = ctypes.cast(pointer, ctypes.c_void_p).value or 0
    timed = functions.actions_timed or functions.outcomes_timed
    loan.store = function_cache.reset(store, address, timed, functions.limits)
    return loan


@contextlib.contextmanager
def borrowed(functions: Functions, is_compiled: bool) -> Iterator[Loan]:
    """A store for this thread, which holds no result from an earlier call of the library."""
    call = current_call()
    own = [each for each in _idle[::-1] if each.functions is functions and each.call is call]
    loan = _take(own if call is not None else []) or _new_loan(functions, is_compiled, call)
    try:
        yield loan
    finally:
        _idle.append(loan)
        if (oldest := _take(_idle[: -core_count() - 1])) is not None:
            del oldest.store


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

    takes_any_vector = False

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
        self.limits = None if box is None else _declared_box(box, self.start)
        far = np.full(self.dimension, UNBOUNDED - 1)
        ends = self.limits or Box(-far, far)
        limits = tuple(ends.lower.tolist()), tuple(ends.upper.tolist())
        self._functions = Functions(
            actions, outcomes, *timed, self.dimension, self.action_size, self.sign, limits
        )
        self.is_compiled = _compiles(self._functions)

    @property
    def is_finite(self) -> bool:
        return self.limits is not None

    @property
    def coordinate_names(self) -> Sequence[str]:
        return self._names

    def _first_action_shape(self, actions: UserFunction, timed: bool) -> tuple[int, ...]:
        state = tuple(self.start.tolist())
        try:
            first = list(itertools.islice(_plain(actions)(state, *[0] * timed), 1))
        except Exception as error:
            raise ModelError(f"state {state}: {type(error).__name__}: {error}") from error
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

    def _explain(self, store: function_cache.Listed) -> ModelError:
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
            + (f"outside the box from {lower} to {upper}" if self.limits else "too large"),
            function_cache.BAD_COST: f"the expected {self.payoff} is {payoff}",
        }[fault]
        return ModelError(f"{place}, action {self.action_name(store.labels[option])}: {problem}")

    def terminal(self, states: IntArray) -> FloatArray:
        if not callable(self._terminal):
            return as_floats(np.full(len(states), self._terminal), "terminal values")
        refresh(self._terminal)
        distinct, inverse = np.unique(states, axis=0, return_inverse=True)
        values = np.empty(len(distinct))
        for row, state in enumerate(map(tuple, distinct.tolist())):
            check_deadlines()
            try:
                values[row] = as_floats(self._terminal(state), "its value").item()
            except Exception as error:
                raise ModelError(f"terminal({state}): {type(error).__name__}: {error}") from error
        return values[inverse.ravel()]

    def same_dynamics(self, other: Model) -> bool:
        return isinstance(other, MDP) and other._functions == self._functions
