"""Check a model before relying on it."""

from dataclasses import dataclass

from numpy.typing import ArrayLike

from lpadp.mdp.enumeration import reachable_states, sampled_layers
from lpadp.mdp.model import Model
from lpadp.runtime.errors import whole_number
from lpadp.runtime.noise import generator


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
        width = max(limit // model.distinct_periods, 1)
        *periods, (last, complete) = sampled_layers(model, width, generator(0, "check"))
        model.terminal(last)
        return Checked(sum(len(layer) for layer, _ in periods), complete)
    if states is None:
        batch, complete = reachable_states(model, limit)
    else:
        batch, complete = model.as_states(states), False
    model.list_transitions(batch)
    if model.horizon is not None:
        model.terminal(batch)
    return Checked(len(batch), complete)
