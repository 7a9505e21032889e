"""Adapters from a user's two functions, plain or under Numba, to the stores that they fill.

A store reserves much address space, so the process has a few, and lends each to one model on one
thread at a time.
"""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Generator, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import overload

from lpadp.mdp.kinds.function_cache import (
    COSTS,
    KEY,
    LABELS,
    NEXT_STATES,
    NO_ROOM,
    OPTION_ROOM,
    OUTCOME_ROOM,
    OUTCOME_START,
    PROBABILITIES,
    RAISED,
    STORED,
    FunctionStore,
    Limits,
    Lister,
    reset,
)
from lpadp.mdp.user_calls import UserFunction, integers
from lpadp.runtime.compiled import fixed
from lpadp.runtime.errors import ModelError, failure_text
from lpadp.runtime.forking import lock_for_this_process
from lpadp.runtime.frozen_values import held_values, refresh
from lpadp.runtime.interrupts import aside
from lpadp.runtime.intrinsics import as_tuple, pointer
from lpadp.runtime.memory import memory_limit
from lpadp.runtime.threads import core_count
from lpadp.runtime.time_limits import check_deadlines, current_call

_compiling = lock_for_this_process()


@dataclass(frozen=True)
class Functions:
    """A user's dynamics."""

    actions: UserFunction
    outcomes: UserFunction
    actions_timed: bool
    outcomes_timed: bool
    dimension: int
    action_size: int
    sign: float
    limits: Limits

    def place(self, key: list[int]) -> str:
        """Where a fault lies, given a state followed by its time."""
        state = f"state {tuple(key[:-1])}"
        return f"{state} at t = {key[-1]}" if self.actions_timed or self.outcomes_timed else state

    def list_in_python(self, store: FunctionStore) -> int:
        """The work of a `Lister`. Errors name the state and the action."""
        key = store.key.tolist()
        state, action = tuple(key[:-1]), None
        actions_time = key[-1:] if self.actions_timed else []
        outcomes_time = key[-1:] if self.outcomes_timed else []
        labels, costs, ends, probabilities = [], [], [], []
        next_states, pack = [], struct.Struct(f"{self.dimension}q").pack
        most_actions, most_outcomes = len(store.costs), len(store.probabilities)
        try:
            for action in self.actions(state, *actions_time):
                labels.append(integers(action, self.action_size, "an action"))
                check_deadlines()
                expected = 0.0
                for chance, after, cost in self.outcomes(state, action, *outcomes_time):
                    if chance != 0:
                        try:
                            next_states.append(pack(*after))
                        except (struct.error, TypeError):  # Packing takes only exact integers.
                            after = integers(after, self.dimension, "a next state")
                            next_states.append(pack(*after))
                        probabilities.append(chance := float(chance))
                        expected += chance * cost
                        if len(probabilities) > most_outcomes:
                            return NO_ROOM
                costs.append(self.sign * expected)
                ends.append(len(probabilities))
                if len(labels) > most_actions:
                    return NO_ROOM
        except Exception as error:
            where = self.place(key) + ("" if action is None else f", action {action}")
            if isinstance(error, ModelError):
                raise ModelError(f"{where}: {error}") from None
            if "unpack" in (text := failure_text(error)):
                text += "; outcomes must be (probability, next_state, cost)"
            raise ModelError(f"{where}: {text}") from error
        option = int(store.header[STORED])
        outcome = int(store.outcome_start[option])
        options = slice(option, option + len(labels))
        outcomes = slice(outcome, outcome + len(probabilities))
        if options.stop > len(store.costs) or outcomes.stop > len(store.probabilities):
            return NO_ROOM
        if labels:
            store.labels[options], store.costs[options] = labels, costs
            store.outcome_start[1:][options] = [outcome + end for end in ends]
            store.probabilities[outcomes] = probabilities
            store.next_states[outcomes].reshape(-1)[:] = np.frombuffer(b"".join(next_states), "q")
        return len(labels)

    def compile(self) -> Any:
        """A `Lister` in machine code, for two functions under `numba.njit`."""
        actions, outcomes = self.actions, self.outcomes
        actions_timed, outcomes_timed = self.actions_timed, self.outcomes_timed
        dimension, action_size, sign = self.dimension, self.action_size, self.sign
        state_like = fixed(dimension)

        @numba.njit  # type: ignore[untyped-decorator]
        def list_state(address: int) -> int:
            header = numba.carray(pointer(address), NEXT_STATES + 1, np.int64)
            option_room, outcome_room = header[OPTION_ROOM], header[OUTCOME_ROOM]
            key = numba.carray(pointer(header[KEY]), dimension + 1, np.int64)
            labels = numba.carray(pointer(header[LABELS]), (option_room, action_size), np.int64)
            costs = numba.carray(pointer(header[COSTS]), option_room, np.float64)
            starts = numba.carray(pointer(header[OUTCOME_START]), option_room + 1, np.int64)
            chances = numba.carray(pointer(header[PROBABILITIES]), outcome_room, np.float64)
            shape = outcome_room, dimension
            next_states = numba.carray(pointer(header[NEXT_STATES]), shape, np.int64)
            state, t = as_tuple(key, state_like), key[dimension]
            option = header[STORED]
            outcome = starts[option]
            for action in actions(state, t) if actions_timed else actions(state):
                if option == option_room:
                    return NO_ROOM
                _put(labels[option], action)
                expected = 0.0
                triples = outcomes(state, action, t) if outcomes_timed else outcomes(state, action)
                for chance, after, cost in triples:
                    if outcome == outcome_room:
                        return NO_ROOM
                    if chance != 0:
                        _put(next_states[outcome], after)
                        chances[outcome] = chance
                        expected += chance * cost
                        outcome += 1
                costs[option] = sign * expected
                option += 1
                starts[option] = outcome
            return int(option - header[STORED])

        def lister(address: int) -> int:
            try:
                return int(list_state(address))
            except Exception:
                return RAISED

        return numba.cfunc("int64(int64)")(lister)


def _put(row: Any, value: Any) -> None:
    """In compiled code: write a number or a tuple into a row, raising unless it fits exactly."""


@overload(_put, strict=False)  # type: ignore[untyped-decorator]
def _compile_put(row: Any, value: Any) -> Any:
    def put_entries(row: Any, value: Any) -> None:
        position = 0
        for entry in numba.literal_unroll(value):
            if position == len(row) or int(entry) != entry:
                raise ValueError
            row[position] = entry
            position += 1
        if position < len(row):
            raise ValueError

    if isinstance(value, (types.Number, types.Boolean)):
        return lambda row, value: _put(row, (value,))
    return put_entries


@dataclass(eq=False)
class Loan:
    """A store that holds what these functions gave during one call of the library."""

    functions: Functions
    call: object
    store: FunctionStore = field(init=False)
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
                answer = RAISED

    next(lister := answers())
    if loan.raised:
        raise loan.raised.pop()
    return Lister(lister.send)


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
        store = FunctionStore.empty(*shape, memory_limit() / (4 * core_count()))
    if old is not None:
        del old.store  # It is in a cycle with its callback, which would put off its release.
    address = ctypes.cast(pointer, ctypes.c_void_p).value or 0
    timed = functions.actions_timed or functions.outcomes_timed
    loan.store = reset(store, address, timed, functions.limits)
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
