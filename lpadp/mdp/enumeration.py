"""List a model's states."""

import numpy as np

from lpadp.mdp.arrays import IntArray
from lpadp.mdp.compiled import kernel
from lpadp.mdp.errors import TooLargeError
from lpadp.mdp.model import Model
from lpadp.mdp.records import NONE, Dynamics, copy_state
from lpadp.mdp.state_index import StateIndex

_STATES_PER_CALL = 1 << 16
"""Kernels cannot be interrupted, so each call is short."""


@kernel
def _search(
    dynamics: Dynamics, index: StateIndex, first: int, scratch: IntArray
) -> tuple[int, bool]:
    """Add the successors of states from `first` on. Return where it stopped, and if it is full."""
    number = first
    while number < min(index.filled[0], first + _STATES_PER_CALL):
        state = index.states[number]
        dynamics.open(state, 0)
        for part in range(-1, dynamics.parts()):
            options = (0, 1) if part < 0 else dynamics.options(state, part)
            for option in range(options[0], options[1]):
                if part >= 0 and not dynamics.available(state, option):
                    continue
                span = dynamics.background() if part < 0 else dynamics.outcomes(option)
                for outcome in range(span[0], span[1]):
                    if dynamics.chance(state, outcome) > 0:
                        copy_state(state, scratch)
                        dynamics.move(scratch, outcome)
                        if index.add(scratch) == NONE:
                            return number, True
        number += 1
    return number, False


def reachable_states(model: Model, limit: int) -> tuple[IntArray, bool]:
    """Up to `limit` states that the start leads to, nearest first, and whether that is all."""
    index = StateIndex.of(model.start[None], min(limit, 1024))
    scratch = np.empty(model.dimension, np.int64)
    searched = 0
    while searched < index.filled[0]:
        with model.dynamics() as dynamics:
            searched, full = _search(dynamics, index, searched, scratch)
        if full:
            if len(index.states) == limit:
                return index.states, False
            index = StateIndex.of(index.states, min(limit, 4 * len(index.states)))
    return index.states[: index.filled[0]].copy(), True


def all_states(model: Model, limit: int) -> IntArray:
    """The model's box in C order or, where it has none, the states that the start leads to."""
    if model.box is None:
        states, complete = reachable_states(model, limit)
        if complete:
            return states
    elif model.box.size <= limit:
        return model.box.states()
    raise TooLargeError(f"{model.name} has more than {limit:,} states, too many to list")
