"""Basis functions. Combine them with `+` (side by side) and `*` (all pairwise products)."""

from lpadp.basis.base import Basis, Function, Terms
from lpadp.basis.standard import Decay, Indicator, PiecewiseLinear, Polynomial, Radial
from lpadp.basis.terms import Atom, multiply
from lpadp.basis.value import linear_value

__all__ = [
    "Atom",
    "Basis",
    "Decay",
    "Function",
    "Indicator",
    "PiecewiseLinear",
    "Polynomial",
    "Radial",
    "Terms",
    "linear_value",
    "multiply",
]
