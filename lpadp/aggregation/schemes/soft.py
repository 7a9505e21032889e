"""Schemes in which a state shares in several aggregate states."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp.aggregation.membership import (
    CompiledMembership,
    Matrix,
    StoredMembership,
    indicator,
    require_shares,
)
from lpadp.aggregation.outcomes import distinct
from lpadp.aggregation.schemes.scheme import Aggregation, Scheme
from lpadp.aggregation.schemes.splitters import Nearest
from lpadp.mdp.box import Box
from lpadp.mdp.kinds.function_cache import SUM_TOLERANCE
from lpadp.mdp.kinds.sampled import States
from lpadp.mdp.model import Model
from lpadp.mdp.storing import Stored
from lpadp.runtime.arrays import as_points
from lpadp.runtime.compiled import Record
from lpadp.runtime.errors import InputError, whole_number
from lpadp.runtime.memory import require_memory


def _probabilities(given: Any, name: str) -> Matrix:
    try:
        if not hasattr(given, "tocsr"):
            instead = "pass a scipy.sparse matrix"
            require_memory(8 * np.size(given), f"{name} as a dense matrix", instead)
            given = np.asarray(given, np.float64)
            require_shares(int(np.count_nonzero(given)), name)
        matrix = Matrix(given)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a matrix of numbers: {error}") from error
    if matrix.ndim != 2:
        raise InputError(f"{name} must be a matrix, not of shape {matrix.shape}")
    matrix = matrix.astype(np.float64)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    if len(bad := np.flatnonzero(~(matrix.data > 0))):
        row = np.searchsorted(matrix.indptr, bad[0], side="right") - 1
        raise InputError(f"{name}, row {row}: a probability is {matrix.data[bad[0]]:.10g}")
    sums = matrix @ np.ones(matrix.shape[1])
    if len(bad := np.flatnonzero(np.abs(sums - 1) > SUM_TOLERANCE)):
        raise InputError(f"{name}, row {bad[0]}: the probabilities sum to {sums[bad[0]]:.10g}")
    matrix.data /= np.repeat(sums, np.diff(matrix.indptr))
    return matrix


class Soft(Scheme):
    """Probabilities as matrices, dense or sparse: `aggregation` (S, M), `disaggregation` (M, S)."""

    def __init__(self, aggregation: Any, disaggregation: Any) -> None:
        self.aggregation = _probabilities(aggregation, "aggregation")
        self.disaggregation = _probabilities(disaggregation, "disaggregation")
        if self.disaggregation.shape != (wanted := self.aggregation.shape[::-1]):
            raise InputError(
                f"disaggregation must have shape {wanted}, not {self.disaggregation.shape}"
            )

    def aggregate(self, model: Model, rng: np.random.Generator) -> Aggregation:
        box, count = model.box, self.aggregation.shape[0]
        if box is None or not box.is_finite:
            raise InputError(f"Soft needs numbered states, and those of {model.name} are not")
        if count != box.size:
            raise InputError(f"aggregation has {count} rows, but there are {box.size} states")
        support = np.flatnonzero(np.bincount(self.disaggregation.indices, minlength=count))
        return Aggregation(
            model,
            "soft aggregation",
            np.column_stack(np.unravel_index(support, box.shape)) + box.lower,
            self.disaggregation[:, support],
            StoredMembership(box, self.aggregation),
        )


class ByDistance(CompiledMembership):
    """Shares among the nearest of some states, in inverse proportion to their distances."""

    saved_as = "membership/nearest"

    def __init__(self, states: States, neighbours: int) -> None:
        self._states, self.size, self.width = states, len(states), min(neighbours, len(states))
        axis = int(states.std(axis=0).argmax())
        order = np.argsort(states[:, axis], kind="stable")
        points = states[order].astype(np.float64)
        self._search = Nearest(points, order, axis, points[:, axis].copy())

    def compiled(self) -> Record:
        return self._search

    def stored(self) -> dict[str, Any]:
        return {"states": self._states, "neighbours": self.width}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        states = as_points(stored.array("states", [None, stored.solved.dimension]), "states")
        if not (np.abs(states) < 1e100).all():
            raise InputError("a representative state is out of range")
        return cls(states, stored.whole("neighbours", 1, len(states)))


class Representatives(Scheme):
    """Each of `states` (M, d) is an aggregate state, and stands for the states nearest to it.

    With more `neighbours`, a state is shared among that many, by inverse Euclidean distance.
    `extend` is as for `Grid`, beyond the smallest box that holds them all.
    """

    def __init__(self, states: ArrayLike, neighbours: int = 1, *, extend: bool = True) -> None:
        self.states, self.extend = states, extend
        self.neighbours = whole_number("neighbours", neighbours)

    def aggregate(self, model: Model, rng: np.random.Generator) -> Aggregation:
        states = model.as_states(self.states)
        if not len(states):
            raise InputError("there are no representative states")
        numbers = distinct(states)[1]
        if len(repeats := np.flatnonzero(numbers != np.arange(len(states)))):
            raise InputError(f"representative {model.state_name(states[repeats[0]])} is repeated")
        return Aggregation(
            model,
            "representative states",
            states,
            indicator(numbers, len(states)),
            ByDistance(states, self.neighbours),
            labels=states,
            extent=Box(states.min(axis=0), states.max(axis=0)) if self.extend else None,
        )
