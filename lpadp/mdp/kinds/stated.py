"""What the models that are stated by a user's functions have in common."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lpadp.mdp.criterion import Criterion
from lpadp.mdp.model import Model
from lpadp.runtime.arrays import as_floats, as_integers
from lpadp.runtime.errors import InputError, ModelError, checked_sense


class StatedModel(Model):
    """A model whose functions may take the time. With `real`, its states are floats."""

    def __init__(
        self,
        name: str,
        sense: str,
        criterion: Criterion,
        start: Sequence[float] | float,
        timed: bool,
        real: bool = False,
    ) -> None:
        sense = checked_sense(sense)
        self.name, self.sense, self.criterion, self.varies_with_time = name, sense, criterion, timed
        entries: Any = (as_floats if real else as_integers)(start, "start")
        self.start = np.atleast_1d(entries).copy()
        if self.start.ndim != 1 or not self.start.size:
            kind = "numbers" if real else "integers"
            raise InputError(f"start must be a tuple of {kind}, not {start!r}")
        self.check_criterion()

    def check_criterion(self) -> None:
        if self.varies_with_time and self.horizon is None:
            raise ModelError("functions that take the time t need a horizon")
