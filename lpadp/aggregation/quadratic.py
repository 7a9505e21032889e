"""Quadratic baselines. One small record serves for a trend, an extension and no baseline at all,
so that kernels are compiled once for the three."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp.box import Box
from lpadp.mdp.storing import Stored, box_data
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.compiled import Record, record


@record()
class _Quadratic(NamedTuple):
    weights: FloatArray
    """Empty for zero."""
    lower: IntArray
    upper: IntArray
    """Empty where there is no edge."""

    def nearest(self, state: IntArray, axis: int) -> float:
        if not len(self.lower):
            return 0.0
        return float(min(max(state[axis], self.lower[axis]), self.upper[axis]))

    def at(self, state: IntArray, t: int) -> float:
        total, count = 0.0, len(state) if len(self.weights) else 0
        term = count
        for axis in range(count):
            slope = edge_slope = self.weights[axis]
            for other in range(axis, count):
                slope += self.weights[term] * state[other]
                edge_slope += self.weights[term] * self.nearest(state, other)
                term += 1
            total += slope * state[axis] - edge_slope * self.nearest(state, axis)
        return total


def terms(states: IntArray) -> FloatArray:
    """The coordinates, then the products x[i]·x[j] for i ≤ j."""
    points = states.astype(np.float64)
    first, second = np.triu_indices(states.shape[1])
    return np.hstack([points, points[:, first] * points[:, second]])


@dataclass(frozen=True, eq=False, repr=False)
class Quadratic:
    """terms(x) @ weights. With an `edge`, only its rise from the nearest point of that box."""

    saved_as = "value/quadratic"

    weights: FloatArray
    edge: Box | None = None

    def __call__(self, states: ArrayLike, t: int = 0) -> FloatArray:
        batch = np.asarray(states)
        values = self._plain(batch)
        if self.edge is not None:
            values -= self._plain(batch.clip(self.edge.lower, self.edge.upper))
        return values

    def _plain(self, states: IntArray) -> FloatArray:
        dimension, points = states.shape[1], states.astype(np.float64)
        products = np.zeros((dimension, dimension))
        products[np.triu_indices(dimension)] = self.weights[dimension:]
        slopes = points @ products + self.weights[:dimension]
        return np.asarray(np.einsum("ij,ij->i", slopes, points))

    def compiled(self) -> Record:
        edge = self.edge or Box(*np.zeros((2, 0), np.int64))
        return _Quadratic(self.weights, edge.lower, edge.upper)

    def stored(self) -> dict[str, Any]:
        return {"weights": self.weights, "edge": box_data(self.edge)}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        size = stored.solved.dimension
        return cls(stored.floats("weights", [size * (size + 3) // 2]), stored.box("edge"))

    def __repr__(self) -> str:
        return "a fitted quadratic" + " beyond the edge" * (self.edge is not None)


NO_BASELINE = Quadratic(np.zeros(0)).compiled()
