"""Hard aggregation by bins of features: given edges, or quantiles."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lpadp.aggregation.hard import feature_rows, partition
from lpadp.aggregation.members import Disaggregation, Keys, Members
from lpadp.aggregation.membership import CompiledMembership
from lpadp.aggregation.scheme import Aggregation, Scheme
from lpadp.aggregation.splitters import Cells, LinearFeatures, ValueFeature
from lpadp.mdp.arrays import FloatArray, IntArray, as_floats, as_integers
from lpadp.mdp.compiled import Record
from lpadp.mdp.errors import InputError
from lpadp.mdp.model import Model
from lpadp.mdp.policy import CompiledValue
from lpadp.mdp.solution import Solution

FeaturesLike = Solution | Callable[[IntArray], ArrayLike] | ArrayLike | None

_COMPILED_CELLS = 1 << 22


class _Features:
    """A function of states, which kernels can call if it is linear or a compiled value."""

    def __init__(self, model: Model, given: FeaturesLike) -> None:
        self.compiled: Callable[[], Record] | None = None
        source: Any = given.value if isinstance(given, Solution) else given
        if isinstance(source, CompiledValue):
            self.compiled = lambda: ValueFeature(source.compiled())
        if callable(source):
            self._function = source
            return
        weights = np.eye(model.dimension) if source is None else as_floats(source, "features")
        weights = np.atleast_2d(weights)
        if weights.shape[1:] != (model.dimension,):
            raise InputError(
                f"as a matrix, features must have shape (k, {model.dimension}), not {weights.shape}"
            )
        self._function = lambda states: states @ weights.T
        self.compiled = lambda: LinearFeatures(weights)

    def __call__(self, states: IntArray) -> FloatArray:
        return feature_rows(self._function, states)


class _ByCell(CompiledMembership):
    """A cell that holds no member joins the nearest one that does."""

    width = 1

    def __init__(self, features: Callable[[], Record], edges: list[FloatArray], known: Keys):
        from scipy.spatial import KDTree

        self._features, self._edges, self.size = features, edges, len(known)
        cells = np.indices([len(each) + 1 for each in edges]).reshape(len(edges), -1).T
        self._groups = np.asarray(KDTree(known).query(cells)[1], np.int64)

    def compiled(self) -> Record:
        starts = np.cumsum([0, *map(len, self._edges)])
        return Cells(self._features(), np.concatenate(self._edges), starts, self._groups)


def _binned(
    model: Model, members: Members, features: _Features, edges: list[FloatArray]
) -> Aggregation:
    def bins_of(states: IntArray) -> Keys:
        columns = features(states).T
        if len(columns) != len(edges):
            raise InputError(f"there are {len(columns)} features, but edges for {len(edges)}")
        pairs = zip(edges, columns, strict=True)
        return np.column_stack([np.searchsorted(*pair, side="right") for pair in pairs])

    def compile_(known: Keys) -> _ByCell | None:
        entries = len(edges) * math.prod(len(each) + 1 for each in edges)
        if features.compiled is None or entries > _COMPILED_CELLS:
            return None
        return _ByCell(features.compiled, edges, known)

    return partition(model, "bins", members, bins_of, compile_)


class Bins(Scheme):
    """Cuts each feature at its `edges`. A bin holds its lower edge, and the outer bins are open.

    `features` is the state's coordinates by default. It can be a matrix (k, d) of linear
    features, a function from (n, d) to (n, k) such as a basis, or a solution, for its values.
    """

    def __init__(
        self,
        edges: Iterable[ArrayLike],
        features: FeaturesLike = None,
        disaggregation: Disaggregation = None,
    ) -> None:
        self.edges = [as_floats(each, "edges") for each in edges] if np.iterable(edges) else []
        if not self.edges or any(e.ndim != 1 or (np.diff(e) <= 0).any() for e in self.edges):
            raise InputError("edges must hold an increasing list for each feature")
        self.features, self.disaggregation = features, disaggregation

    def aggregate(self, model: Model, rng: np.random.Generator) -> Aggregation:
        features = _Features(model, self.features)
        return _binned(model, Members.of(model, self.disaggregation, rng), features, self.edges)


class Quantiles(Scheme):
    """Like `Bins`, with up to `bins` bins of about equal weight for each feature."""

    def __init__(
        self, bins: ArrayLike, features: FeaturesLike = None, disaggregation: Disaggregation = None
    ) -> None:
        self.bins = as_integers(bins, "bins")
        if self.bins.ndim > 1 or not self.bins.size or self.bins.min() < 1:
            raise InputError("bins must be a positive number, or one for each feature")
        self.features, self.disaggregation = features, disaggregation

    def aggregate(self, model: Model, rng: np.random.Generator) -> Aggregation:
        features = _Features(model, self.features)
        members = Members.of(model, self.disaggregation, rng)
        columns = features(members.states).T
        if self.bins.size not in (1, len(columns)):
            raise InputError(f"there are {len(columns)} features, but bins for {self.bins.size}")
        pairs = zip(columns, np.broadcast_to(self.bins, len(columns)).tolist(), strict=True)
        edges = [_quantile_edges(column, members.weights, bins) for column, bins in pairs]
        return _binned(model, members, features, edges)


def even_bins(model: Model, states: int | None = None) -> Quantiles:
    """As many bins on each coordinate, for about `states` aggregate states, by default 200."""
    return Quantiles(max(int((states or 200) ** (1 / model.dimension)), 2))


def _quantile_edges(column: FloatArray, weights: FloatArray, bins: int) -> FloatArray:
    """Midway between neighbouring values, so that rounding moves no member across an edge."""
    levels, numbers = np.unique(column, return_inverse=True)
    below = np.cumsum(np.bincount(numbers, weights)) / weights.sum()
    bins = min(bins, len(column))
    cuts = np.unique(np.searchsorted(below, np.arange(1, bins) / bins - 1e-12))
    cuts = cuts[cuts + 1 < len(levels)]
    return np.asarray((levels[cuts] + levels[cuts + 1]) / 2)
