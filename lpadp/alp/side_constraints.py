"""Side constraints on an approximate LP's weights. They leave any proof of a bound intact."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

from lpadp.alp.rows import BellmanRows, Rows, Sample, period_slices
from lpadp.lp.description import Key
from lpadp.mdp.model import Model
from lpadp.mdp.state_index import distinct
from lpadp.mdp.user_calls import errors_of
from lpadp.runtime.arrays import FloatArray, IntArray, as_integers
from lpadp.runtime.errors import InputError, TooLargeError

_LONGEST_AXIS = 10_000
_MOST_ENTRIES = 50_000_000

SideRows = tuple[csr_array, FloatArray]
"""matrix @ variables ≤ limits, where the matrix may stop short of the last variables."""


class WeightConstraint(ABC):
    @abstractmethod
    def rows(self, problem: BellmanRows, sample: Sample) -> SideRows: ...


def weight_keys(problem: BellmanRows) -> list[Key]:
    """Each distinct column's formula, or else its number, after the period under a horizon."""
    names, columns = problem.basis.names(problem.model.dimension), problem.columns.tolist()
    keys = [names[column] for column in columns] if names else columns
    keys = keys if len(set(keys)) == len(keys) else columns
    if problem.criterion.horizon:
        return [(t, key) for t in range(problem.periods) for key in keys]
    return list(keys)


def _anchors(model: Model, states: IntArray, coordinate: int, steps: int) -> IntArray:
    """The states, and a line through the start, moved to leave room for steps up the coordinate."""
    box, levels = model.box, states[:, coordinate]
    low, high = levels.min(), levels.max()
    if box is not None:
        low, top = box.lower[coordinate], box.upper[coordinate]
        high = top if top - low <= _LONGEST_AXIS else high
    line = np.tile(model.start, (min(high - low + 1, _LONGEST_AXIS), 1))
    line[:, coordinate] = low + np.arange(len(line))
    points = np.concatenate([states, line])
    if box is not None:
        points[:, coordinate] = np.minimum(points[:, coordinate], top - steps)
        points = points[points[:, coordinate] >= low]
    return distinct(points)[0]


@dataclass(frozen=True)
class _Shape(WeightConstraint):
    """Along each of `coordinates`, all by default: at the LP's states, and through the start."""

    coordinates: Sequence[int] | int | None = None
    stencil: ClassVar[tuple[int, ...]]
    """Σ stencil[n] × V(x + n steps) ≤ 0."""

    def rows(self, problem: BellmanRows, sample: Sample) -> SideRows:
        model, every = problem.model, range(problem.model.dimension)
        given = every if self.coordinates is None else self.coordinates
        coordinates = as_integers(given, "coordinates").ravel().tolist()
        if not coordinates or not set(coordinates) <= set(every):
            raise InputError(f"{self} needs coordinates from 0 to {model.dimension - 1}")
        periods, held = [], 0
        for _, piece in period_slices(sample.times, len(sample)):
            blocks = []
            for coordinate in coordinates:
                points = _anchors(model, sample.states[piece], coordinate, len(self.stencil) - 1)
                if held + len(points) * len(problem.columns) > _MOST_ENTRIES:
                    raise TooLargeError(
                        f"{self} takes over {_MOST_ENTRIES:,} coefficients; use fewer states"
                    )
                step = np.arange(model.dimension) == coordinate
                terms = (f * problem.basis(points + n * step) for n, f in enumerate(self.stencil))
                block = np.asarray(sum(terms))[:, problem.columns]
                blocks.append(csr_array(model.sign * distinct(block[block.any(axis=1)])[0]))
                held += blocks[-1].nnz
            periods.append(scipy.sparse.vstack(blocks))
        matrix = csr_array(scipy.sparse.block_diag(periods))
        return matrix, np.zeros(matrix.shape[0])


class Increasing(_Shape):
    """V(x + e) ≥ V(x), for a step e up each of `coordinates`."""

    stencil = (1, -1)


class Decreasing(_Shape):
    """V(x + e) ≤ V(x), for a step e up each of `coordinates`."""

    stencil = (-1, 1)


class Convex(_Shape):
    """V(x + 2e) − V(x + e) ≥ V(x + e) − V(x), for a step e up each of `coordinates`."""

    stencil = (-1, 2, -1)


class Concave(_Shape):
    """V(x + 2e) − V(x + e) ≤ V(x + e) − V(x), for a step e up each of `coordinates`."""

    stencil = (1, -2, 1)


@dataclass(frozen=True)
class PyomoConstraints(WeightConstraint):
    """`add(m)` puts linear constraints on `m.weight`, and may add continuous variables.

    `m.weight` is indexed as in `to_pyomo()`: by the formulas of `basis.names(d)`, or by column
    for a basis of Python functions, after the period under a horizon.
    """

    add: Callable[[Any], object]

    def rows(self, problem: BellmanRows, sample: Sample) -> SideRows:
        import pyomo.environ as pyo

        from lpadp.lp.from_pyomo import read_block

        block = pyo.ConcreteModel()
        block.weight = weight = pyo.Var(weight_keys(problem))
        with errors_of("the constraints' function"):
            self.add(block)
        for variable in weight.values():
            if variable.fixed:
                variable.bounds = variable.value, variable.value
                variable.unfix()
        if next(block.component_data_objects(pyo.Objective, active=True), None) is not None:
            raise InputError("constraints on the weights take no objective; see to_pyomo()")
        # A variable that only has bounds must become a column too.
        block.every_weight = pyo.Objective(expr=sum(weight.values()))
        own, variables, _ = read_block(block)
        if own.is_integer.any():
            raise InputError("constraints on the weights take no integer variables; see to_pyomo()")
        numbers = {id(variable): number for number, variable in enumerate(weight.values())}
        places = np.array([numbers.get(id(variable), -1) for variable in variables])
        signs = np.where(places < 0, 1.0, problem.model.sign)
        places[places < 0] = problem.reserve(int(np.sum(places < 0)))
        placed = csr_array((signs, (np.arange(len(places)), places)))
        both = scipy.sparse.vstack([own.matrix @ placed, placed], format="csr")
        limits = np.concatenate([own.row_upper, own.upper, -own.row_lower, -own.lower])
        is_finite = limits < math.inf
        return scipy.sparse.vstack([both, -both], format="csr")[is_finite], limits[is_finite]


def side_rows(
    problem: BellmanRows, sample: Sample, constraints: Sequence[WeightConstraint]
) -> dict[str, Rows]:
    """The rows of each kind of constraint. Call it first, since it may add variables."""
    found = [(type(each).__name__.lower(), *each.rows(problem, sample)) for each in constraints]
    groups: dict[str, list[Rows]] = {}
    for name, own, limits in found:
        matrix = csr_array((own.data, own.indices, own.indptr), (len(limits), problem.count))
        groups.setdefault(name, []).append(problem.side_rows(matrix, limits))
    return {name: Rows.joined(blocks) for name, blocks in groups.items()}
