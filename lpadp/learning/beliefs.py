"""Stores in which one observation teaches something about other points."""

import copy
from collections import deque
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp.basis import Polynomial
from lpadp.basis.base import BasisLike
from lpadp.learning.stores import Key, Linear, Numbering, StepSize, Store, checked_step, polynomial
from lpadp.mdp.state_index import sorted_distinct
from lpadp.mdp.storing import Stored
from lpadp.runtime.arrays import FloatArray, IntArray, States, as_floats, as_integers, as_rows
from lpadp.runtime.errors import InputError, positive_number, whole_number


class CorrelatedBeliefs(Store):
    """A normal belief about the values at `points` (M, p), updated by Bayes' rule.

    `noise` is the variance of one observation. Before each update the belief regains the share
    `forgetting` of its first `covariance` (M, M), since the values that it tracks move.
    """

    saved_as = "store/beliefs"

    def __init__(
        self,
        points: ArrayLike,
        covariance: ArrayLike,
        noise: float,
        initial: ArrayLike = 0.0,
        forgetting: float = 0.01,
    ) -> None:
        listed, self._numbering = as_rows(points, "points"), Numbering()
        self._numbering.add(listed)
        count, self._prior = len(listed), as_floats(covariance, "covariance")
        if self._numbering.count < count or self._prior.shape != (count, count):
            raise InputError(f"{count} distinct points need a covariance of that size")
        eigenvalues = np.linalg.eigvalsh(self._prior)
        if not np.allclose(self._prior, self._prior.T) or eigenvalues[0] < -1e-9 * eigenvalues[-1]:
            raise InputError("covariance must be symmetric and positive semidefinite")
        self.noise = positive_number("noise", noise)
        self.forgetting = forgetting and positive_number("forgetting", forgetting, below=1)
        self.means = np.zeros(count) + as_floats(initial, "initial")
        self.covariance = self._prior.copy()

    def _rows(self, points: States) -> IntArray:
        rows = self._numbering.find(points)
        if (rows < 0).any():
            raise InputError(f"{tuple(points[rows.argmin()].tolist())} is not among the points")
        return rows

    def __call__(self, points: States) -> FloatArray:
        return self.means[self._rows(points)]

    def update(self, points: States, targets: FloatArray) -> None:
        seen, groups, counts = np.unique(
            self._rows(points), return_inverse=True, return_counts=True
        )
        before = self.covariance + self.forgetting * (self._prior - self.covariance)
        surprise = np.bincount(groups, targets) / counts - self.means[seen]
        predicted = before[np.ix_(seen, seen)] + np.diag(self.noise / counts)
        gain = np.linalg.solve(predicted, before[seen]).T
        self.means = self.means + gain @ surprise
        self.covariance = before - gain @ before[seen]

    def spread(self, points: States) -> FloatArray:
        return np.asarray(np.sqrt(np.abs(self.covariance.diagonal()))[self._rows(points)])

    def stored(self) -> dict[str, Any]:
        """The means alone, which are all that decisions need."""
        return {"numbering": self._numbering, "means": self.means}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        beliefs, numbering = cls([[0]], [[1.0]], 1.0), stored.get("numbering", Numbering)
        beliefs._numbering, beliefs.means = numbering, stored.floats("means", [numbering.count])
        return beliefs


class Monotone(Store):
    """A table over 0 ≤ point < `shape`, which rises (1), falls (−1) or is free (0) on each axis.

    After an entry is smoothed, the entries that would break the order take its value.
    """

    saved_as = "store/monotone"

    def __init__(
        self,
        shape: Sequence[int],
        directions: ArrayLike = 1,
        step: StepSize | None = None,
        initial: float = 0.0,
    ) -> None:
        sizes = [whole_number("a table's size", size) for size in np.ravel(shape).tolist()]
        signs = as_integers(directions, "directions")
        if signs.shape not in ((), (len(sizes),)) or np.abs(signs).max() > 1:
            raise InputError(f"directions must be 1, −1 or 0, for all or each of {len(sizes)} axes")
        self.directions = np.broadcast_to(signs, len(sizes)).tolist()
        self.step = checked_step(step, polynomial())
        self.table, self._visits = np.full(sizes, float(initial)), np.zeros(sizes)

    def _places(self, points: States) -> IntArray:
        places = as_rows(points, "a monotone table's points", self.table.ndim)
        if (outside := ((places < 0) | (places >= self.table.shape)).any(axis=1)).any():
            stray = tuple(places[outside.argmax()].tolist())
            raise InputError(f"{stray} is outside a table of shape {self.table.shape}")
        return places

    def __call__(self, points: States) -> FloatArray:
        return np.asarray(self.table[tuple(self._places(points).T)])

    def _cone(self, place: tuple[int, ...], side: int) -> FloatArray:
        """A view of the entries that must be at least (side 1) or at most (−1) this one."""
        spans = (
            slice(0 if side * sign < 0 else x, None if side * sign > 0 else x + 1)
            for x, sign in zip(place, self.directions, strict=True)
        )
        return self.table[tuple(spans)]

    def update(self, points: States, targets: FloatArray) -> None:
        places, groups = sorted_distinct(self._places(points))
        counts = np.bincount(groups)
        means = np.bincount(groups, targets) / counts
        # The best-observed entries go last, and so overrule the others.
        for group in np.argsort(counts, kind="stable"):
            place = tuple(places[group])
            self._visits[place] += 1
            value = self.table[place]
            value += self.step.at(self._visits[place]) * (means[group] - value)
            above, below = self._cone(place, 1), self._cone(place, -1)
            np.maximum(above, value, out=above)
            np.minimum(below, value, out=below)

    def stored(self) -> dict[str, Any]:
        return {"values": self.table, "directions": np.array(self.directions)}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        values = stored.floats("values", None)
        store = cls(values.shape, stored.integers("directions", [values.ndim]))
        store.table[...] = values
        return store


class LocallyLinear(Store):
    """A `Linear` model of its own in each region. `regions` maps points to integer labels."""

    saved_as = "store/locally-linear"

    def __init__(
        self, regions: Key, basis: BasisLike | None = None, step: StepSize | None = None
    ) -> None:
        self._numbering, self._blank = Numbering(regions), Linear(basis or Polynomial(1), step)
        self._pieces: dict[int, Linear] = {}

    def __call__(self, points: States) -> FloatArray:
        regions, values = self._numbering.find(points), np.zeros(len(points))
        for region in np.unique(regions[regions >= 0]).tolist():
            values[regions == region] = self._pieces[region](points[regions == region])
        return values

    def update(self, points: States, targets: FloatArray) -> None:
        regions = self._numbering.add(points)
        for region in np.unique(regions).tolist():
            piece = self._pieces.setdefault(region, copy.copy(self._blank))
            piece.update(points[regions == region], targets[regions == region])

    def stored(self) -> dict[str, Any]:
        pieces = [self._pieces[region] for region in range(self._numbering.count)]
        return {"numbering": self._numbering, "pieces": pieces}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        store, numbering = cls(np.asarray), stored.get("numbering", Numbering)
        pieces = [each.get("pieces", Linear) for each in stored.each("pieces")]
        if len(pieces) != numbering.count:
            raise InputError("each region needs a piece")
        store._numbering, store._pieces = numbering, dict(enumerate(pieces))
        return store


class Regressor(Store):
    """Any object with `fit(X, y)` and `predict(X)`, refitted to the last `memory` updates."""

    def __init__(self, estimator: Any, memory: int = 4) -> None:
        if not (hasattr(estimator, "fit") and hasattr(estimator, "predict")):
            raise InputError(
                "a store is one such as Table(), a basis, or an object with fit and predict, "
                f"not {estimator!r}"
            )
        self.estimator = estimator
        self._batches = deque[tuple[States, FloatArray]](maxlen=whole_number("memory", memory))

    def __call__(self, points: States) -> FloatArray:
        if not self._batches:
            return np.zeros(len(points))
        return np.asarray(self.estimator.predict(points), np.float64).reshape(len(points))

    def update(self, points: States, targets: FloatArray) -> None:
        self._batches.append((points.copy(), targets.copy()))
        self.estimator.fit(*map(np.concatenate, zip(*self._batches, strict=True)))
