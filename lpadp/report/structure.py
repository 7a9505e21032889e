"""What a model tells about itself, through optional protocols, for drawing it."""

import numpy as np

from lpadp.mdp.hooks import HasLegs, HasQueues
from lpadp.mdp.model import Model


def concerns(model: Model, part: int) -> list[int]:
    """The coordinates that a part of the decision acts on, where the model tells."""
    if isinstance(model, HasQueues):
        return list(model.topology.servers.values())[part]
    if isinstance(model, HasLegs):
        return [int(leg) for leg in np.flatnonzero(model.incidence[:, part])]
    return []


def part_title(model: Model, part: int) -> str:
    kind = "server " if isinstance(model, HasQueues) else "itinerary " * isinstance(model, HasLegs)
    return kind + model.part_names[part]
