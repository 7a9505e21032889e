"""How likely a policy is to take each action, however it says so."""

from typing import Any

import numpy as np

from lpadp.mdp.model import Model
from lpadp.mdp.policy import ActionChances, as_actions
from lpadp.mdp.transitions import SUM_TOLERANCE, all_actions
from lpadp.mdp.user_calls import BatchFunction
from lpadp.runtime.arrays import IntArray, as_floats
from lpadp.runtime.errors import InputError


def surely(actions: IntArray) -> ActionChances:
    """One checked action (n, k) in each state."""
    return ActionChances(np.arange(len(actions)), actions, np.ones(len(actions)))


def action_chances(model: Model, policy: Any, states: IntArray, t: int) -> ActionChances:
    """Of a policy that `randomises`, in checked states.

    Our own policies list them. A user's gives a matrix, from its `action_probabilities`.
    """
    if hasattr(policy, "action_chances") and (own := policy.action_chances(states, t)):
        as_actions(model, states[own.owners], own.actions, t)
        return ActionChances(*own)
    if not hasattr(policy, "action_probabilities"):
        raise InputError(f"{policy!r} draws its actions, and does not state their probabilities")
    matrix = BatchFunction(policy.action_probabilities, model.horizon)(states, t=t)
    return _from_matrix(model, states, matrix, t)


def as_chances(model: Model, states: IntArray, answer: Any, t: int) -> ActionChances:
    """From an action for each checked state, or from a matrix (n, A) of probabilities."""
    if np.ndim(answer) == 2 and np.shape(answer)[1] > 1 and not model.action_shape:
        return _from_matrix(model, states, answer, t)
    return surely(as_actions(model, states, answer, t))


def _from_matrix(model: Model, states: IntArray, given: Any, t: int) -> ActionChances:
    matrix = as_floats(given, "a policy's probabilities")
    owners, actions = all_actions(model, states, t)
    columns = actions[:, 0]
    has_rows = matrix.ndim == 2 and len(matrix) == len(states)
    if not (has_rows and 0 <= columns.min() <= columns.max() < matrix.shape[1]):
        wanted = (len(states), int(columns.max()) + 1)
        raise InputError(f"a policy's probabilities must have shape {wanted}, not {matrix.shape}")
    unavailable, sums = matrix.copy(), matrix.sum(axis=1)
    unavailable[owners, columns] = 0
    for broken, problem in (
        ((matrix < 0).any(axis=1), "include a negative one"),
        (np.abs(sums - 1) > SUM_TOLERANCE, "do not sum to 1"),
        (unavailable.any(axis=1), "include an action that is not available"),
    ):
        if broken.any():
            state = model.state_name(states[np.argmax(broken)])
            raise InputError(f"the policy's probabilities in state {state} {problem}")
    chances = matrix[owners, columns] / sums[owners]
    used = chances > 0
    return ActionChances(owners[used], actions[used], chances[used])
