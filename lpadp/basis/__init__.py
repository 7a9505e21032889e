"""Basis functions. Combine them with `+` (side by side) and `*` (all pairwise products)."""

from lpadp.basis.base import Basis, Function
from lpadp.basis.standard import Decay, Indicator, PiecewiseLinear, Polynomial, Radial
from lpadp.basis.value import linear_value

__all__ = [
    "Basis",
    "Decay",
    "Function",
    "Indicator",
    "PiecewiseLinear",
    "Polynomial",
    "Radial",
    "linear_value",
]
