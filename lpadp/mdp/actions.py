"""Whole actions, for work that cannot take a separable decision one part at a time."""

import numpy as np

from lpadp.mdp.arrays import IntArray
from lpadp.mdp.errors import TooLargeError
from lpadp.mdp.lookahead import LISTED_STATES
from lpadp.mdp.model import Model
from lpadp.mdp.transitions import transitions

MAX_ENTRIES = 100_000_000
"""The most pairs × entries of a state and an action."""


def all_actions(model: Model, states: IntArray, t: int = 0) -> tuple[IntArray, IntArray]:
    """Every available action (m, k) of checked states, after the row of the state of each."""
    all_owners, blocks = [], []
    room = limit = MAX_ENTRIES // (model.dimension + model.action_size)
    for first in range(0, len(states), LISTED_STATES):
        listed = transitions(model, states[first : first + LISTED_STATES], t=t)
        starts = listed.option_start[:-1].reshape(-1, listed.groups)[:, 1:]
        counts = np.diff(listed.option_start).reshape(-1, listed.groups)[:, 1:]
        if (total := counts.prod(axis=1, dtype=np.float64).sum()) > room:
            raise TooLargeError(
                f"the states have more than {limit:,} actions in all, too many to list; use "
                "fewer states, or decisions="
            )
        room -= int(total)
        sizes = counts.prod(axis=1)
        owners = np.repeat(np.arange(len(sizes)), sizes)
        ranks, parts = np.arange(len(owners)) - (np.cumsum(sizes) - sizes)[owners], []
        for part in reversed(range(model.parts)):
            ranks, digit = np.divmod(ranks, counts[owners, part])
            parts.append(listed.labels[starts[owners, part] + digit])
        all_owners.append(first + owners)
        blocks.append(np.hstack(parts[::-1]))
    return np.concatenate(all_owners), np.concatenate(blocks)
