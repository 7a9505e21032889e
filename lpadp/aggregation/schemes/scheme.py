"""What a scheme is, and what it gives for one model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lpadp.aggregation.membership import Matrix, Membership
from lpadp.mdp.box import Box
from lpadp.mdp.model import Model
from lpadp.mdp.policy import ValueFunction
from lpadp.runtime.arrays import FloatArray, IntArray


@dataclass(frozen=True, eq=False, repr=False)
class Aggregation:
    """The two sets of probabilities that tie a model to M aggregate states."""

    model: Model
    description: str
    states: IntArray
    """(N, d): the support of the disaggregation. No other state's transitions are listed."""
    disaggregation: Matrix
    """(M, N)."""
    membership: Membership
    labels: NDArray[Any] | None = None
    """What each aggregate state is called, where it has more than a number."""
    extent: Box | None = None
    """The box beyond which values have to be extended, if any."""

    @property
    def size(self) -> int:
        return int(self.disaggregation.shape[0])

    @property
    def start(self) -> int:
        """The aggregate state with the largest share in the start state."""
        shares = self.membership(self.model.start[None])
        return int(shares.indices[shares.data.argmax()])

    def probabilities(self, states: ArrayLike) -> Matrix:
        """The aggregation probabilities (n, M) of any states."""
        return self.membership(self.model.as_states(states))

    def average(self, values: FloatArray, baseline: ValueFunction | None = None) -> FloatArray:
        """Each aggregate state's mean of the support's `values` (N,), less the baseline's."""
        excess = values if baseline is None else values - baseline(self.states)
        return np.asarray(self.disaggregation @ excess)

    def name(self, node: int) -> str:
        label = "" if self.labels is None else f" (label {self.labels[node].tolist()!r})"
        return f"aggregate state {node}{label}"

    def __repr__(self) -> str:
        return f"<{self.description}: {self.size:,} aggregate states>"


class Scheme(ABC):
    """A way to aggregate states. A subclass defines `aggregate(model, rng)`."""

    @abstractmethod
    def aggregate(self, model: Model, rng: np.random.Generator) -> Aggregation:
        """The probabilities for this model."""
