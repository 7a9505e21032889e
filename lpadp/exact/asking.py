"""Ask a policy what it does, within a time limit, and find out if it always says the same."""

import contextlib
import inspect
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from lpadp.mdp.digest import model_digest
from lpadp.mdp.kinds.function_cache import SUM_TOLERANCE
from lpadp.mdp.model import Model
from lpadp.mdp.policy import CompiledPolicy, PolicyWithMemory
from lpadp.runtime.arrays import FloatArray, IntArray, as_floats
from lpadp.runtime.errors import InputError
from lpadp.runtime.time_limits import BATCH_SECONDS, Budget, OutOfTime, Pace

_REPEATS = 1024


def has_memory(model: Model, policy: Any) -> bool:
    """Whether it declares one. A policy that states its probabilities only keeps random keys."""
    if getattr(policy, "is_uniform", False) or hasattr(policy, "action_probabilities"):
        return False
    return isinstance(policy, PolicyWithMemory) or (
        isinstance(policy, CompiledPolicy)
        and policy.memory(model.start[None], np.random.default_rng(0)).size > 0
    )


class Asker:
    """Calls a policy with no memory: its `action_probabilities`, if it has them."""

    def __init__(self, model: Model, policy: Any, budget: Budget) -> None:
        self._policy, self._budget, self._pace = policy, budget, Pace()
        self._function = getattr(policy, "action_probabilities", policy)
        self._is_timed = bool(model.horizon) and "t" in inspect.signature(self._function).parameters

    def at_once(self, states: IntArray, t: int) -> Any:
        timing = {"t": t} if self._is_timed else {}
        return self._function(states.copy(), **timing)

    def __call__(self, states: IntArray, t: int) -> Any:
        rows = self._pace.over(len(states), self._budget)
        return np.concatenate([self.at_once(states[few], t) for few in rows])

    def repeats(self, answers: Sequence[tuple[IntArray, int, Any]]) -> bool:
        """Whether it gives these (states, time, answer) again, backward, and changes nothing.

        A cache has been filled by now, but a counter or a generator moves on.
        """
        if isinstance(self._policy, CompiledPolicy) or getattr(self._policy, "is_stateless", False):
            return True
        before = self._state()
        for states, t, said in reversed(answers):
            if not self._agrees(states[::-1], t, said[::-1]):
                return False
        # A few states say little about a generator that is made afresh for each call.
        states, t, said = answers[-1]
        rows = np.arange(_REPEATS) % len(states)
        with contextlib.suppress(OutOfTime):
            for few in Pace().over(_REPEATS, Budget(4 * BATCH_SECONDS)):
                if not self._agrees(states[rows[few]], t, said[rows[few]]):
                    return False
        return self._state() == before

    def _agrees(self, states: IntArray, t: int, said: Any) -> bool:
        return np.array_equal(np.ravel(self(states, t)), np.ravel(said))

    def _state(self) -> tuple[str, object]:
        return model_digest([self._policy, np.random.get_state()]), random.getstate()  # noqa: NPY002


def checked_probabilities(
    model: Model, states: IntArray, given: Any, owners: IntArray, actions: IntArray
) -> FloatArray:
    """The probability of each available pair, from a matrix (S, A)."""
    matrix = as_floats(given, "a policy's probabilities")
    if len(matrix) != len(states) or not 0 <= actions.min() <= actions.max() < matrix.shape[1]:
        wanted = (len(states), int(actions.max()) + 1)
        raise InputError(f"a policy's probabilities must have shape {wanted}, not {matrix.shape}")
    weights: FloatArray = matrix[owners, actions]
    unavailable = matrix.copy()
    unavailable[owners, actions] = 0
    for broken, problem in (
        ((matrix < 0).any(axis=1), "include a negative one"),
        (np.abs(matrix.sum(axis=1) - 1) > SUM_TOLERANCE, "do not sum to 1"),
        (unavailable.any(axis=1), "include an action that is not available"),
    ):
        if broken.any():
            state = model.state_name(states[np.argmax(broken)])
            raise InputError(f"the policy's probabilities in state {state} {problem}")
    return weights
