"""Adapters from a user's two functions, plain or under Numba, to a `Lister`."""

import struct
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import overload

from lpadp.mdp.kinds import function_cache
from lpadp.mdp.user_calls import UserFunction, integers, takes_time
from lpadp.runtime.compiled import fixed
from lpadp.runtime.errors import ModelError
from lpadp.runtime.intrinsics import as_tuple, pointer
from lpadp.runtime.time_limits import check_deadlines

__all__ = ["Functions", "takes_time"]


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
    limits: function_cache.Limits

    def place(self, key: list[int]) -> str:
        """Where a fault lies, given a state followed by its time."""
        timed = self.actions_timed or self.outcomes_timed
        return f"state {tuple(key[:-1])}" + f" at t = {key[-1]}" * timed

    def list_in_python(self, store: function_cache.Listed) -> int:
        """The work of a `Lister`. Errors name the state and the action."""
        key = store.key.tolist()
        state, t, action = tuple(key[:-1]), key[-1:], None
        labels, costs, ends, probabilities = [], [], [], []
        next_states, pack = [], struct.Struct(f"{self.dimension}q").pack
        most_actions, most_outcomes = len(store.costs), len(store.probabilities)
        try:
            for action in self.actions(state, *t * self.actions_timed):
                labels.append(integers(action, self.action_size, "an action"))
                check_deadlines()
                expected = 0.0
                for chance, after, cost in self.outcomes(state, action, *t * self.outcomes_timed):
                    if chance != 0:
                        try:
                            next_states.append(pack(*after))
                        except (struct.error, TypeError):  # Packing takes only exact integers.
                            after = integers(after, self.dimension, "a next state")
                            next_states.append(pack(*after))
                        probabilities.append(chance := float(chance))
                        expected += chance * cost
                        if len(probabilities) > most_outcomes:
                            return function_cache.NO_ROOM
                costs.append(self.sign * expected)
                ends.append(len(probabilities))
                if len(labels) > most_actions:
                    return function_cache.NO_ROOM
        except Exception as error:
            where = self.place(key) + ("" if action is None else f", action {action}")
            if isinstance(error, ModelError):
                raise ModelError(f"{where}: {error}") from None
            hint = "; outcomes must be (probability, next_state, cost)" * ("unpack" in str(error))
            raise ModelError(f"{where}: {type(error).__name__}: {error}{hint}") from error
        option = int(store.header[function_cache.STORED])
        outcome = int(store.outcome_start[option])
        options = slice(option, option + len(labels))
        outcomes = slice(outcome, outcome + len(probabilities))
        if options.stop > len(store.costs) or outcomes.stop > len(store.probabilities):
            return function_cache.NO_ROOM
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
            header = numba.carray(pointer(address), function_cache.NEXT_STATES + 1, np.int64)
            option_room, outcome_room = (
                header[function_cache.OPTION_ROOM],
                header[function_cache.OUTCOME_ROOM],
            )
            key = numba.carray(pointer(header[function_cache.KEY]), dimension + 1, np.int64)
            labels = numba.carray(
                pointer(header[function_cache.LABELS]), (option_room, action_size), np.int64
            )
            costs = numba.carray(pointer(header[function_cache.COSTS]), option_room, np.float64)
            starts = numba.carray(
                pointer(header[function_cache.OUTCOME_START]), option_room + 1, np.int64
            )
            chances = numba.carray(
                pointer(header[function_cache.PROBABILITIES]), outcome_room, np.float64
            )
            next_states = numba.carray(
                pointer(header[function_cache.NEXT_STATES]), (outcome_room, dimension), np.int64
            )
            state, t = as_tuple(key, state_like), key[dimension]
            option = header[function_cache.STORED]
            outcome = starts[option]
            for action in actions(state, t) if actions_timed else actions(state):
                if option == option_room:
                    return function_cache.NO_ROOM
                _put(labels[option], action)
                expected = 0.0
                triples = outcomes(state, action, t) if outcomes_timed else outcomes(state, action)
                for chance, after, cost in triples:
                    if outcome == outcome_room:
                        return function_cache.NO_ROOM
                    if chance != 0:
                        _put(next_states[outcome], after)
                        chances[outcome] = chance
                        expected += chance * cost
                        outcome += 1
                costs[option] = sign * expected
                option += 1
                starts[option] = outcome
            return int(option - header[function_cache.STORED])

        def lister(address: int) -> int:
            try:
                return int(list_state(address))
            except Exception:
                return function_cache.RAISED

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
