"""Limits on a linear objective that hold for any duals, however inexact.

With any duals, costs · x is a constant plus a term for each column and each row: a rate times the
distance from one of its bounds. No term is negative at a feasible point, so the constant is a
lower bound (Neumaier and Shcherbina 2004), and smaller rates give an objective that is no larger.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from lpadp.lp.description import ROUNDING, Description
from lpadp.mdp.arrays import BoolArray, FloatArray

_SLACK, _RELATIVE_SLACK = 1e-6, 1e-12


@dataclass(frozen=True)
class Region:
    """lower ≤ x ≤ upper, and row_lower ≤ matrix @ x ≤ row_upper."""

    rows: Description
    lower: FloatArray
    upper: FloatArray
    transposed: csr_array
    sizes: csr_array
    """Those of the transposed matrix's entries."""

    @staticmethod
    def of(own: Description) -> "Region":
        transposed = csr_array(own.matrix.T)
        return Region(own, own.lower, own.upper, transposed, abs(transposed))

    def within(self, lower: FloatArray, upper: FloatArray) -> "Region":
        return replace(self, lower=lower, upper=upper)

    def holds(self, point: FloatArray) -> bool:
        rows = self.rows
        sums = rows.matrix @ point
        excess = np.maximum(sums - rows.row_upper, rows.row_lower - sums)
        strays = np.maximum(point - self.upper, self.lower - point)
        fits = excess <= _SLACK + _RELATIVE_SLACK * np.abs(sums)
        return bool(fits.all() and strays.max(initial=0) <= _SLACK)

    def widths(self, point: FloatArray) -> FloatArray:
        """Each column's range. Where it has no end, the point's own size stands in for it."""
        widths = self.upper - self.lower
        return np.where(widths < np.inf, widths, 1 + np.abs(point))

    def terms(self, costs: FloatArray, duals: FloatArray, point: FloatArray) -> "Terms":
        rows = self.rows
        duals = duals * np.isfinite(np.where(duals > 0, rows.row_lower, rows.row_upper))
        rates = np.concatenate([costs - self.transposed @ duals, duals])
        levels = np.concatenate([point, rows.matrix @ point])
        lower = np.concatenate([self.lower, rows.row_lower])
        upper = np.concatenate([self.upper, rows.row_upper])
        ends = np.where(rates > 0, lower, upper)
        has_end = np.isfinite(ends)
        distances = np.where(has_end, levels - ends, np.sign(rates) * (1 + np.abs(levels)))
        return Terms(self, costs, point, rates, distances, has_end, lower < upper)


@dataclass(frozen=True)
class Terms:
    """An objective's terms at one point: the columns', and then the rows'."""

    region: Region
    costs: FloatArray
    point: FloatArray
    rates: FloatArray
    distances: FloatArray
    has_end: BoolArray
    can_move: BoolArray

    @property
    def gap(self) -> float:
        """The most by which any point can be better than this one."""
        return float(self.rates @ self.distances)

    @property
    def floor(self) -> float:
        return float(self.costs @ self.point) - self.gap - self.rounding(0.0)

    def rounding(self, cap: float) -> float:
        """How far the objective may be misstated, if no rate is taken to be over `cap`."""
        region, point = self.region, self.point
        own, duals = np.split(np.abs(self.rates), [len(point)])
        errors = ROUNDING * (np.abs(self.costs) + region.sizes @ duals)
        return float(errors @ (np.abs(point) + region.widths(point) * (own <= cap + errors)))

    def capped(self, cap: float) -> tuple[FloatArray, float]:
        """Costs and a constant that are nowhere above the objective, with no rate over `cap`."""
        region, count = self.region, len(self.point)
        heights = abs(region.rows.matrix).max(axis=1).toarray().ravel()
        caps = self.can_move * cap / np.concatenate([np.ones(count), np.maximum(heights, 1.0)])
        rates = np.where(self.has_end, np.clip(self.rates, -caps, caps), self.rates)
        costs = rates[:count] + region.transposed @ rates[count:]
        here = self.costs @ self.point - (self.rates - rates) @ self.distances
        return costs, float(here - costs @ self.point) - self.rounding(cap)
