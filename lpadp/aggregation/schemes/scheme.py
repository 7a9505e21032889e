"""What a scheme is, and what it gives for one model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lpadp.aggregation.membership import (
    ByFunction,
    Matrix,
    Membership,
    StoredMembership,
    as_probabilities,
)
from lpadp.mdp.box import Box
from lpadp.mdp.enumeration import listed_states
from lpadp.mdp.model import Model
from lpadp.mdp.policy import ValueFunction
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import InputError
from lpadp.runtime.noise import generator

_LISTED_BOX, _LISTED_COMPILED, _LISTED_PYTHON = 1_000_000, 250_000, 50_000


def states_if_few(model: Model) -> IntArray | None:
    """Every state, or None if they cannot be listed in a moment."""
    if model.box is not None:
        return listed_states(model, math.inf if model.is_numbered else _LISTED_BOX)
    return listed_states(model, _LISTED_COMPILED if model.is_compiled else _LISTED_PYTHON)


@dataclass(frozen=True, eq=False, repr=False)
class Aggregation:
    """The two sets of probabilities that tie a model to M aggregate states.

    A scheme of your own makes one with `Aggregation.of`.
    """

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

    @staticmethod
    def of(
        model: Model,
        states: ArrayLike,
        probabilities: Callable[[IntArray], Any],
        disaggregation: Any = None,
        description: str = "a given scheme",
    ) -> "Aggregation":
        """From the `states` (N, d) that stand for the aggregate states, and a function.

        `probabilities` maps any states (n, d) to their shares (n, M) in the aggregate states.
        `disaggregation` (M, N) says which of `states` each aggregate state stands for; by default
        it stands for each in proportion to its share. Both matrices may be dense or sparse.
        """
        if not callable(probabilities):
            raise InputError(f"probabilities must be a function of states, not {probabilities!r}")
        support = model.as_states(states)
        membership: Membership = ByFunction(model, probabilities)
        if disaggregation is None:
            shares = membership(support)
            if not (totals := shares.sum(axis=0)).all():
                raise InputError(f"none of states has a share in aggregate state {totals.argmin()}")
            disaggregation = shares.multiply(1 / totals).T
        matrix = as_probabilities(disaggregation, "disaggregation")
        if matrix.shape != (wanted := (membership.size, len(support))):
            raise InputError(f"disaggregation must have shape {wanted}, not {matrix.shape}")
        if model.box is not None and (every := states_if_few(model)) is not None:
            # As a matrix it can run in kernels, and be saved as data.
            membership = StoredMembership(model.box, membership(every))
        return Aggregation(model, description, support, matrix, membership)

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


def aggregation_of(model: Model, scheme: Scheme, seed: int) -> Aggregation:
    if not isinstance(scheme, Scheme):
        raise InputError(f"scheme must be one such as Hard(labels) or Grid(axes), not {scheme!r}")
    found = scheme.aggregate(model, generator(seed, "aggregation"))
    if not isinstance(found, Aggregation):
        raise InputError(
            f"{type(scheme).__name__}.aggregate must return an Aggregation, such as "
            f"Aggregation.of(model, states, probabilities), not a {type(found).__name__}"
        )
    return found
