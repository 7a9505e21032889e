"""A model from two functions."""

import contextlib
import ctypes
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numba
import numpy as np

from lpadp.mdp import listed
from lpadp.mdp.arrays import FloatArray, IntArray, as_floats, as_integers
from lpadp.mdp.compiled import Record
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.errors import InputError, ModelError
from lpadp.mdp.listers import Functions, UserFunction, takes_time
from lpadp.mdp.model import Model
from lpadp.mdp.records import Fault


@dataclass
class _Worker:
    """One thread's store, with the callback that must outlive it."""

    store: listed.Listed
    callback: object
    raised: list[BaseException]


class MDP(Model):
    """A model from `actions(state)` and `outcomes(state, action)`, over tuples of integers.

    `outcomes` gives (probability, next_state, cost) triples, or rewards with `sense="max"`.
    With a horizon, either function may take a last argument `t`, and `terminal(state)` gives
    the final value. Results are kept for reuse, so both must depend on their arguments alone.
    When both are under `numba.njit`, nothing calls Python and all cores are used.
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
    ) -> None:
        if sense not in ("min", "max"):
            raise InputError(f"sense must be 'min' or 'max', not {sense!r}")
        if not (callable(actions) and callable(outcomes)):
            raise InputError("actions and outcomes must be functions")
        self.name, self.sense, self._terminal = name, sense, terminal
        self.criterion = Criterion.of(discount, horizon, criterion)
        self.start = np.atleast_1d(as_integers(start, "start")).copy()
        if self.start.ndim != 1 or not self.start.size:
            raise InputError(f"start must be a tuple of integers, not {start!r}")
        timed = takes_time(actions, 1), takes_time(outcomes, 2)
        self.varies_with_time = any(timed)
        self.check_criterion()
        self.action_shape = self._first_action_shape(actions, timed[0])
        self._functions = Functions(
            actions, outcomes, *timed, self.dimension, self.action_size, self.sign
        )
        self._compiled = self._compile()
        self.parallel = self._compiled is not None
        self._idle: list[_Worker] = []

    def _first_action_shape(self, actions: UserFunction, timed: bool) -> tuple[int, ...]:
        state = tuple(self.start.tolist())
        try:
            first = list(itertools.islice(actions(state, *[0] * timed), 1))
        except Exception as error:
            raise ModelError(f"state {state}: {type(error).__name__}: {error}") from error
        if not first:
            raise ModelError(f"state {state} has no action")
        return tuple(np.shape(first[0])[:1])

    def _compile(self) -> Record | None:
        functions = self._functions
        if not all(map(numba.extending.is_jitted, (functions.actions, functions.outcomes))):
            return None
        try:
            return functions.compile()
        except numba.core.errors.NumbaError as error:
            warnings.warn(f"the model runs at Python speed, because: {error}", stacklevel=3)
            return None

    def _new_worker(self) -> _Worker:
        functions = self._functions
        raised: list[BaseException] = []

        def list_state(header: int) -> int:
            try:
                return functions.list_in_python(store)
            except BaseException as error:  # It cannot pass through compiled code.
                raised.append(error)
                return listed.RAISED

        callback = listed.Lister(list_state) if self._compiled is None else self._compiled.ctypes
        address = ctypes.cast(callback, ctypes.c_void_p).value or 0
        store = listed.Listed.empty(
            address, self.dimension, self.action_size, self.varies_with_time
        )
        return _Worker(store, callback, raised)

    @contextlib.contextmanager
    def dynamics(self) -> Iterator[Record]:
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = self._new_worker()
        try:
            yield worker.store
        except Fault:
            if worker.raised:
                error = worker.raised.pop()
                raise error from error.__cause__
            raise self._explain(worker.store) from None
        finally:
            self._idle.append(worker)

    def _explain(self, store: listed.Listed) -> ModelError:
        fault, option = store.header[[listed.FAULT, listed.FAULTY_OPTION]]
        place = self._functions.place(store.key.tolist())
        if fault == listed.RAISED:
            self._functions.list_in_python(store)  # Compiled code loses the error, so repeat it.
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

    def check_criterion(self) -> None:
        if self.varies_with_time and self.horizon is None:
            raise ModelError("functions that take the time t need a horizon")

    def same_dynamics(self, other: Model) -> bool:
        return isinstance(other, MDP) and other._functions == self._functions
