"""Check a model before relying on it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp.enumeration import reachable_states
from lpadp.mdp.model import Model
from lpadp.mdp.transitions import transitions
from lpadp.runtime.errors import whole_number


@dataclass(frozen=True)
class Checked:
    """How many states passed, and whether they are all that the start leads to."""

    states: int
    complete: bool


def check_model(model: Model, states: ArrayLike | None = None, limit: int = 20_000) -> Checked:
    """Raise a ModelError, naming the state and action, at the first fault.

    It visits `states`, or else up to `limit` states nearest the start. Solvers make the same
    checks on each state that they meet, so this only finds a fault sooner.
    """
    limit = whole_number("limit", limit)
    if states is None and model.varies_with_time:
        return _check_over_time(model, limit)
    if states is None:
        batch, complete = reachable_states(model, limit)
    else:
        batch, complete = model.as_states(states), False
    transitions(model, batch)
    if model.horizon is not None:
        model.terminal(batch)
    return Checked(len(batch), complete)


def _check_over_time(model: Model, limit: int) -> Checked:
    horizon = model.horizon or 1
    room = max(limit // horizon, 1)
    batch, count, complete = model.start[None], 0, True
    for t in range(horizon):
        count += len(batch)
        batch = np.unique(transitions(model, batch, t=t).next_states, axis=0)
        batch, complete = batch[:room], complete and len(batch) <= room
    model.terminal(batch)
    return Checked(count, complete)
