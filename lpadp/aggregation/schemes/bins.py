"""Hard aggregation by bins of features: given edges, or quantiles."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp.aggregation.membership import CompiledMembership, Membership, Mix, Splitter, first_above
from lpadp.aggregation.schemes.hard import (
    ByKey,
    Disaggregation,
    Keys,
    Members,
    feature_rows,
    partition,
)
from lpadp.aggregation.schemes.scheme import Aggregation, Scheme
from lpadp.mdp.model import Model
from lpadp.mdp.policy import CompiledValue
from lpadp.mdp.solution import Solution
from lpadp.mdp.storing import Given, Stored
from lpadp.runtime.arrays import FloatArray, IntArray, as_floats, as_integers
from lpadp.runtime.compiled import Record, record
from lpadp.runtime.errors import InputError

FeaturesLike = Solution | Callable[[IntArray], ArrayLike] | ArrayLike | None

_COMPILED_CELLS = 1 << 22


@record()
class _LinearFeatures(NamedTuple):
    weights: FloatArray
    """(features, d)."""

    def feature(self, state: IntArray, number: int) -> float:
        total = 0.0
        for coordinate in range(len(state)):
            total += self.weights[number, coordinate] * state[coordinate]
        return total


@record()
class _ValueFeature(NamedTuple):
    values: Record

    def feature(self, state: IntArray, number: int) -> float:
        return float(self.values.at(state, 0))


@record(Splitter)
class _Cells(NamedTuple):
    features: Record
    edges: FloatArray
    edge_start: IntArray
    groups: IntArray
    """The aggregate state of each cell, in C order."""

    def split(self, state: IntArray, mix: Mix) -> int:
        cell = 0
        for number in range(len(self.edge_start) - 1):
            first, end = self.edge_start[number], self.edge_start[number + 1]
            above = first_above(self.edges, first, end, self.features.feature(state, number))
            cell = cell * (end - first + 1) + above - first
        mix.nodes[0], mix.shares[0] = self.groups[cell], 1.0
        return 1


class BinFeatures:
    """A function of states, which kernels can call if it is linear or a compiled value."""

    saved_as = "function/features"

    def __init__(self, model: Model, given: FeaturesLike) -> None:
        self._source: Any = given.value if isinstance(given, Solution) else given
        self.count = 1 if isinstance(self._source, CompiledValue) else None
        """How many features there are, if kernels can call them."""
        if callable(self._source):
            return
        source: Any = np.eye(model.dimension) if given is None else given
        weights = as_floats(source, "features")
        self._source = weights = np.atleast_2d(weights)
        if weights.shape[1:] != (model.dimension,):
            raise InputError(
                f"as a matrix, features must have shape (k, {model.dimension}), not {weights.shape}"
            )
        self.count = len(weights)

    def __call__(self, states: IntArray) -> FloatArray:
        source = self._source
        return feature_rows(source if callable(source) else lambda x: x @ source.T, states)

    def compiled(self) -> Record:
        source = self._source
        return _ValueFeature(source.compiled()) if callable(source) else _LinearFeatures(source)

    def stored(self) -> dict[str, Any]:
        source = self._source
        return {"function": Given(source, "function")} if callable(source) else {"matrix": source}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        if stored.has("matrix"):
            return cls(stored.solved, stored.floats("matrix", [None, None]))
        return cls(stored.solved, stored.function("function", "function"))


class BinNumbers:
    """The bin that each feature of a state falls in."""

    saved_as = "function/bins"

    def __init__(self, features: BinFeatures, edges: list[FloatArray]) -> None:
        self.features, self.edges = features, edges

    def __call__(self, states: IntArray) -> Keys:
        columns, edges = self.features(states).T, self.edges
        if len(columns) != len(edges):
            raise InputError(f"there are {len(columns)} features, but edges for {len(edges)}")
        pairs = zip(edges, columns, strict=True)
        return np.column_stack([np.searchsorted(*pair, side="right") for pair in pairs])

    def compile(self, known: Keys) -> "ByCell | None":
        entries = len(self.edges) * math.prod(len(each) + 1 for each in self.edges)
        if self.features.count != len(self.edges) or entries > _COMPILED_CELLS:
            return None
        return ByCell(self, known)

    def stored(self) -> dict[str, Any]:
        return {"features": self.features, "edges": self.edges}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        edges = Bins([each.floats("edges", [None]) for each in stored.each("edges")]).edges
        return cls(stored.get("features", BinFeatures), edges)


class ByCell(CompiledMembership):
    """A cell that holds no member joins the nearest one that does."""

    saved_as = "membership/cells"

    width = 1

    def __init__(self, bins: BinNumbers, known: Keys):
        from scipy.spatial import KDTree

        self._bins, self._known, self.size = bins, known, len(known)
        cells = np.indices([len(each) + 1 for each in bins.edges]).reshape(len(bins.edges), -1).T
        self._groups = np.asarray(KDTree(known).query(cells)[1], np.int64)

    def compiled(self) -> Record:
        features, edges = self._bins.features.compiled(), self._bins.edges
        starts = np.cumsum([0, *map(len, edges)])
        return _Cells(features, np.concatenate(edges), starts, self._groups)

    def stored(self) -> dict[str, Any]:
        return {"bins": self._bins, "cells": self._known}

    @classmethod
    def restored(cls, stored: Stored) -> Membership:
        bins = stored.get("bins", BinNumbers)
        if not len(known := stored.integers("cells", [None, len(bins.edges)], 0)):
            raise InputError("there are no cells")
        return bins.compile(known) or ByKey(bins, known)


def _binned(
    model: Model, members: Members, features: BinFeatures, edges: list[FloatArray]
) -> Aggregation:
    bins = BinNumbers(features, edges)
    return partition(model, "bins", members, bins, bins.compile)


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
        features = BinFeatures(model, self.features)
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
        features = BinFeatures(model, self.features)
        members = Members.of(model, self.disaggregation, rng)
        columns = features(members.states).T
        if self.bins.size not in (1, len(columns)):
            raise InputError(f"there are {len(columns)} features, but bins for {self.bins.size}")
        pairs = zip(columns, np.broadcast_to(self.bins, len(columns)).tolist(), strict=True)
        edges = [_quantile_edges(column, members.weights, bins) for column, bins in pairs]
        return _binned(model, members, features, edges)


def _quantile_edges(column: FloatArray, weights: FloatArray, bins: int) -> FloatArray:
    """Midway between neighbouring values, so that rounding moves no member across an edge."""
    levels, numbers = np.unique(column, return_inverse=True)
    below = np.cumsum(np.bincount(numbers, weights)) / weights.sum()
    bins = min(bins, len(column))
    cuts = np.unique(np.searchsorted(below, np.arange(1, bins) / bins - 1e-12))
    cuts = cuts[cuts + 1 < len(levels)]
    return np.asarray((levels[cuts] + levels[cuts + 1]) / 2)
