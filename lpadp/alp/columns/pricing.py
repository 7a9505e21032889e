"""What adding, dropping or changing a column would be worth, judged by smoothed duals.

An LP has only as many positive duals as columns, so they favour functions that mend only those few
rows. Here each row has an exponential penalty in place of a limit, which spreads the duals over all
rows with little slack. The penalised problem is smooth, so a column's price and the curvature
along the column tell how much it would add.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg

from lpadp.basis.least_squares import norms, orthonormaliser
from lpadp.runtime.arrays import FloatArray

_STEEPEST = 3.0
"""Past this many temperatures of violation the penalty is quadratic, so it cannot overflow."""
_LEAST_CURVATURE = 1e-3
"""As a share of the mean. It keeps a step from ignoring rows that are slack for now."""
_NEWTON_STEPS = 40
_HALVINGS = 40
_SETTLED = 1e-4
_LEAST_GAIN = 1e-9
"""In temperatures. A column that would add less is not worth adding."""
_LEAST_NEW_PART = 1e-6


@dataclass(frozen=True)
class Columns:
    """Entries on some rows (n, K), and in the objective (K,)."""

    entries: FloatArray
    objective: FloatArray

    def __getitem__(self, columns: list[int]) -> "Columns":
        return Columns(self.entries[:, columns], self.objective[columns])

    def beside(self, other: "Columns") -> "Columns":
        entries = np.hstack([self.entries, other.entries])
        return Columns(entries, np.concatenate([self.objective, other.objective]))


@dataclass(frozen=True)
class Penalty:
    """Σ temperature × mass × exp(violation / temperature), over rows with these `costs`."""

    costs: FloatArray
    masses: FloatArray
    temperature: float

    def at(self, activities: FloatArray) -> tuple[float, FloatArray, FloatArray]:
        """The penalty, its slopes, which are the duals, and the roots of its curvatures."""
        violations = (activities - self.costs) / self.temperature
        beyond = np.maximum(violations - _STEEPEST, 0.0)
        curvatures = self.masses * np.exp(np.minimum(violations, _STEEPEST))
        total = self.temperature * float(curvatures @ (1 + beyond + beyond**2 / 2))
        floor = _LEAST_CURVATURE * self.masses @ curvatures / self.masses.sum()
        return total, curvatures * (1 + beyond), np.sqrt((curvatures + floor) / self.temperature)


def _inverse_root(matrix: FloatArray) -> FloatArray:
    """R such that matrix @ R is an orthonormal basis of the columns' span."""
    lengths = norms(matrix, axis=0)
    rotation, is_zero = orthonormaliser(matrix / lengths)
    return np.asarray(rotation[:, ~is_zero] / lengths[:, None])


class PenalisedOptimum:
    """The maximum of objective · variables − penalty.

    The search starts from the variables that bring the rows' left sides closest to `near`.
    """

    def __init__(self, penalty: Penalty, columns: Columns, near: FloatArray) -> None:
        self.penalty, self.columns = penalty, columns
        roots = penalty.at(near)[2]
        rotation = _inverse_root(columns.entries * roots[:, None])
        entries, objective = columns.entries @ rotation, columns.objective @ rotation
        point = self._newton(entries, objective, (near * roots**2) @ entries)
        self.variables, self.activities = rotation @ point, entries @ point
        total, self.duals, self._roots = penalty.at(self.activities)
        self.value = float(objective @ point - total)

    def _newton(self, entries: FloatArray, objective: FloatArray, point: FloatArray) -> FloatArray:
        penalty = self.penalty
        total, duals, roots = penalty.at(entries @ point)
        for _ in range(_NEWTON_STEPS):
            prices, weighted = objective - duals @ entries, entries * roots[:, None]
            step = scipy.linalg.lstsq(weighted.T @ weighted, prices, lapack_driver="gelsy")[0]
            if prices @ step <= _SETTLED * total:
                break
            for _ in range(_HALVINGS):
                trial = penalty.at(entries @ (point + step))
                if objective @ step > trial[0] - total:
                    break
                step = step / 2
            else:
                break
            point, (total, duals, roots) = point + step, trial
        return point

    @cached_property
    def _rotation(self) -> FloatArray:
        return _inverse_root(self.columns.entries * self._roots[:, None])

    def price(self, others: Columns) -> tuple[FloatArray, FloatArray]:
        """Other columns' prices and weighted entries, without the parts that these columns span."""
        (own_prices, own), (prices, parts) = (
            (each.objective - self.duals @ each.entries, each.entries * self._roots[:, None])
            for each in (self.columns, others)
        )
        directions = own @ self._rotation
        shares = directions.T @ parts
        least = _LEAST_NEW_PART * norms(parts, axis=0)
        parts -= directions @ shares
        is_new = np.einsum("ij,ij->j", parts, parts) > least**2
        return (prices - own_prices @ self._rotation @ shares) * is_new, parts * is_new

    def best_additions(self, pool: Columns, count: int) -> list[int]:
        """Up to `count` columns of the pool, each the best given those before it."""
        prices, parts = self.price(pool)
        squares = np.einsum("ij,ij->j", parts, parts)
        least, best, taken = _LEAST_NEW_PART * squares, [], np.zeros((0, len(prices)))
        for _ in range(count):
            gains = prices**2 / np.where(squares > least, squares, np.inf)
            if gains[column := int(np.argmax(gains))] <= _LEAST_GAIN * self.penalty.temperature:
                break
            best.append(column)
            length = np.sqrt(squares[column])
            shares = (parts[:, column] @ parts - taken[:, column] @ taken) / length
            prices, squares = prices - prices[column] / length * shares, squares - shares**2
            taken = np.vstack([taken, shares])
        return best

    def losses(self) -> FloatArray:
        """The root of twice what dropping each column would cost, once the others adjust."""
        return np.asarray(np.abs(self.variables) / norms(self._rotation, axis=1))


def damped_step(prices: FloatArray, parts: FloatArray) -> Callable[[float], FloatArray]:
    """For any length, about the best step within it for prices · step − |parts @ step|² / 2."""
    curvatures, axes = np.linalg.eigh(parts.T @ parts)
    dampings = np.geomspace(1e-12, 1e4, 64) * (curvatures[-1] or 1.0)
    steps = (prices @ axes) / (curvatures + dampings[:, None])
    lengths = np.linalg.norm(steps, axis=1)

    def within(length: float) -> FloatArray:
        first = min(np.count_nonzero(lengths > length), len(lengths) - 1)
        return np.asarray(axes @ steps[first] * (length / max(lengths[first], length)))

    return within
