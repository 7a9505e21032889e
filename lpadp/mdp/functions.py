"""A model from two functions."""

import contextlib
import copyreg
import ctypes
import functools
import itertools
import warnings
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numba
import numpy as np

from lpadp.mdp import listed
from lpadp.mdp.arrays import FloatArray, IntArray, as_floats
from lpadp.mdp.compiled import Record
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.errors import InputError, ModelError
from lpadp.mdp.listers import Functions, UserFunction, takes_time
from lpadp.mdp.model import Model
from lpadp.mdp.records import Fault
from lpadp.mdp.stated import StatedModel


@dataclass
class _Worker:
    """One thread's store, with the callback that must outlive it."""

    store: listed.Listed
    callback: object
    raised: list[BaseException]


@functools.lru_cache(maxsize=8)
def _machine_code(functions: Functions) -> Any:
    """Kept, so that a worker that is sent a model again does not compile it again."""
    return functions.compile()


def _plain(function: UserFunction) -> Any:
    return getattr(function, "py_func", function)


def _compiles(functions: Functions) -> bool:
    if not all(map(numba.extending.is_jitted, (functions.actions, functions.outcomes))):
        return False
    try:
        _machine_code(functions)
    except numba.core.errors.NumbaError as error:
        warnings.warn(f"the model runs at Python speed, because: {error}", stacklevel=3)
        return False
    return True


class _Stores:
    """All of a model that holds addresses in this process. A pickled copy starts afresh."""

    def __init__(self, functions: Functions, is_compiled: bool) -> None:
        self._functions, self.is_compiled = functions, is_compiled
        self.idle: list[_Worker] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _Stores, (self._functions, self.is_compiled)

    @functools.cached_property
    def _code(self) -> Any:
        """It must outlive the stores that hold its address."""
        return _machine_code(self._functions)

    def take(self) -> _Worker:
        with contextlib.suppress(IndexError):
            return self.idle.pop()
        functions = self._functions
        raised: list[BaseException] = []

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
                        answer = functions.list_in_python(store)
                except GeneratorExit:
                    return
                except BaseException as error:
                    raised.append(error)
                    answer = listed.RAISED

        next(lister := answers())
        if raised:
            raise raised.pop()
        callback = self._code.ctypes if self.is_compiled else listed.Lister(lister.send)
        address = ctypes.cast(callback, ctypes.c_void_p).value or 0
        timed = functions.actions_timed or functions.outcomes_timed
        store = listed.Listed.empty(address, functions.dimension, functions.action_size, timed)
        return _Worker(store, callback, raised)


def _refuse_to_pickle(store: listed.Listed) -> NoReturn:
    raise TypeError("a model's dynamics() record holds addresses in this process; send the model")


copyreg.pickle(listed.Listed, _refuse_to_pickle)


class MDP(StatedModel):
    """A model from `actions(state)` and `outcomes(state, action)`, over tuples of integers.

    `outcomes` gives (probability, next_state, cost) triples, or rewards with `sense="max"`.
    With a horizon, either function may take a last argument `t`, and `terminal(state)` gives
    the final value. Results are kept for reuse, so both must depend on their arguments alone.
    When both are under `numba.njit`, nothing calls Python and all cores are used.
    `coordinate_names` name the entries of a state in decisions, tables and plots.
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
    ) -> None:
        if not (callable(actions) and callable(outcomes)):
            raise InputError("actions and outcomes must be functions")
        timed = takes_time(actions, 1), takes_time(outcomes, 2)
        super().__init__(name, sense, Criterion.of(discount, horizon, criterion), start, any(timed))
        self._terminal = terminal
        self._names = super().coordinate_names if coordinate_names is None else coordinate_names
        self._names = tuple(map(str, np.atleast_1d(self._names)))
        if not len(self._names) == len(set(map(str.casefold, self._names))) == self.dimension:
            raise InputError(f"coordinate_names must be {self.dimension} different names")
        self.action_shape = self._first_action_shape(actions, timed[0])
        self._functions = Functions(
            actions, outcomes, *timed, self.dimension, self.action_size, self.sign
        )
        self._stores = _Stores(self._functions, _compiles(self._functions))
        self.parallel = self._stores.is_compiled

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
        worker = self._stores.take()
        try:
            yield worker.store
        except Fault:
            if worker.raised:
                error = worker.raised.pop()
                raise error from error.__cause__
            raise self._explain(worker.store) from None
        finally:
            self._stores.idle.append(worker)

    def _explain(self, store: listed.Listed) -> ModelError:
        fault, option = store.header[[listed.FAULT, listed.FAULTY_OPTION]]
        place = self._functions.place(store.key.tolist())
        if fault == listed.RAISED:
            # Compiled code loses the error and its line, so repeat the call, in Python first.
            functions = self._functions
            plain = {key: _plain(getattr(functions, key)) for key in ("actions", "outcomes")}
            replace(functions, **plain).list_in_python(store)
            functions.list_in_python(store)
            return ModelError(f"{place}: the compiled functions raised an error")
        if fault == listed.NO_ACTION:
            return ModelError(f"{place} has no action")
        if fault == listed.NO_ROOM:
            return ModelError(
                f"{place} has more than {len(store.costs):,} actions "
                f"or {len(store.probabilities):,} outcomes"
            )
        chances = store.probabilities[slice(*store.outcome_start[option : option + 2])]
        problem = {
            listed.REPEATED_ACTION: "the action is listed twice",
            listed.BAD_PROBABILITY: f"a probability is {chances.min(initial=np.inf):.10g}",
            listed.BAD_SUM: f"the probabilities sum to {chances.sum():.10g}, not 1",
            listed.BAD_COST: f"the expected {self.payoff} is {self.sign * store.costs[option]}",
        }[fault]
        return ModelError(f"{place}, action {self.action_name(store.labels[option])}: {problem}")

    def terminal(self, states: IntArray) -> FloatArray:
        if not callable(self._terminal):
            return as_floats(np.full(len(states), self._terminal), "terminal values")
        distinct, inverse = np.unique(states, axis=0, return_inverse=True)
        values = np.empty(len(distinct))
        for row, state in enumerate(map(tuple, distinct.tolist())):
            try:
                values[row] = as_floats(self._terminal(state), "its value").item()
            except Exception as error:
                raise ModelError(f"terminal({state}): {type(error).__name__}: {error}") from error
        return values[inverse.ravel()]

    def same_dynamics(self, other: Model) -> bool:
        return isinstance(other, MDP) and other._functions == self._functions
