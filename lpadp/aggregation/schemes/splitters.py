"""The compiled forms of grids, bins and representative states."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lpadp.aggregation.membership import Mix, Splitter
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.compiled import Record, inlined, record


@inlined
def _rank(ordered: NDArray[Any], first: int, end: int, level: float) -> int:
    """The position of the first entry from `first` to `end` that is above `level`, or `end`."""
    while first < end:
        middle = (first + end) >> 1
        above = ordered[middle] > level
        first, end = (first, middle) if above else (middle + 1, end)
    return first


@record(Splitter)
class Interpolation(NamedTuple):
    """A state beyond the grid's edge is split like the nearest point on the edge."""

    knots: IntArray
    axis_start: IntArray
    strides: IntArray
    simplex: bool
    fractions: FloatArray
    steps: IntArray

    def split(self, state: IntArray, mix: Mix) -> int:
        corner = between = 0
        for axis in range(len(state)):
            first, end, level = self.axis_start[axis], self.axis_start[axis + 1], state[axis]
            knot = _rank(self.knots, first + 1, end, level) - 1
            corner += (knot - first) * self.strides[axis]
            below = self.knots[knot]
            if level > below and knot + 1 < end:
                self.fractions[between] = (level - below) / (self.knots[knot + 1] - below)
                self.steps[between] = self.strides[axis]
                between += 1
        if self.simplex:
            return self.walk_simplex(corner, between, mix)
        return self.fill_cell(corner, between, mix)

    def fill_cell(self, corner: int, between: int, mix: Mix) -> int:
        mix.nodes[0], mix.shares[0] = corner, 1.0
        for axis in range(between):
            half, fraction, step = 1 << axis, self.fractions[axis], self.steps[axis]
            for entry in range(half):
                mix.nodes[half + entry] = mix.nodes[entry] + step
                mix.shares[half + entry] = mix.shares[entry] * fraction
                mix.shares[entry] *= 1 - fraction
        return 1 << between

    def walk_simplex(self, corner: int, between: int, mix: Mix) -> int:
        """Kuhn's triangulation: step along the axes in order of falling fraction."""
        count, previous = 0, 1.0
        for _ in range(between):
            largest = 0
            for axis in range(between):
                largest = axis if self.fractions[axis] > self.fractions[largest] else largest
            fraction = self.fractions[largest]
            mix.nodes[count], mix.shares[count] = corner, previous - fraction
            count += fraction < previous
            corner, previous = corner + self.steps[largest], fraction
            self.fractions[largest] = 0.0
        mix.nodes[count], mix.shares[count] = corner, previous
        return count + 1


@record()
class LinearFeatures(NamedTuple):
    weights: FloatArray
    """(features, d)."""

    def feature(self, state: IntArray, number: int) -> float:
        total = 0.0
        for coordinate in range(len(state)):
            total += self.weights[number, coordinate] * state[coordinate]
        return total


@record()
class ValueFeature(NamedTuple):
    values: Record

    def feature(self, state: IntArray, number: int) -> float:
        return float(self.values.at(state, 0))


@record(Splitter)
class Cells(NamedTuple):
    features: Record
    edges: FloatArray
    edge_start: IntArray
    groups: IntArray
    """The aggregate state of each cell, in C order."""

    def split(self, state: IntArray, mix: Mix) -> int:
        cell = 0
        for number in range(len(self.edge_start) - 1):
            first, end = self.edge_start[number], self.edge_start[number + 1]
            above = _rank(self.edges, first, end, self.features.feature(state, number))
            cell = cell * (end - first + 1) + above - first
        mix.nodes[0], mix.shares[0] = self.groups[cell], 1.0
        return 1


@record(Splitter)
class Nearest(NamedTuple):
    """The points are sorted along one axis, so a search goes outward from the state's place."""

    points: FloatArray
    numbers: IntArray
    axis: int
    levels: FloatArray
    """The points' coordinates along that axis."""

    def split(self, state: IntArray, mix: Mix) -> int:
        count, distances = len(mix.nodes), mix.shares
        for entry in range(count):
            distances[entry] = np.inf
        middle = _rank(self.levels, 0, len(self.levels), state[self.axis])
        for point, step in ((middle - 1, -1), (middle, 1)):
            while 0 <= point < len(self.levels):
                if (self.levels[point] - state[self.axis]) ** 2 > distances[count - 1]:
                    break
                self.offer(state, point, mix)
                point += step
        if distances[0] == 0:
            mix.shares[0] = 1.0
            return 1
        total = 0.0
        for entry in range(count):
            mix.shares[entry] = 1 / np.sqrt(distances[entry])
            total += mix.shares[entry]
        for entry in range(count):
            mix.shares[entry] /= total
        return count

    def offer(self, state: IntArray, point: int, mix: Mix) -> None:
        """Insert a point among the nearest so far, whose squared distances are in `mix.shares`."""
        distance, number = 0.0, self.numbers[point]
        for coordinate in range(len(state)):
            distance += (self.points[point, coordinate] - state[coordinate]) ** 2
        for entry in range(len(mix.nodes) - 1, -1, -1):
            held = mix.shares[entry]
            if held < distance or (held == distance and mix.nodes[entry] < number):
                break
            if entry + 1 < len(mix.nodes):
                mix.nodes[entry + 1], mix.shares[entry + 1] = mix.nodes[entry], held
            mix.nodes[entry], mix.shares[entry] = number, distance
