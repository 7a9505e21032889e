"""Approximate linear programs: sampling and row generation."""

from lpadp.alp.constraints import Concave, Convex, Decreasing, Increasing, PyomoConstraints
from lpadp.alp.elimination import Elimination
from lpadp.alp.pyomo_oracle import PyomoOracle
from lpadp.alp.sampling import AllStates, Geometric, Mixture, Sampler, Uniform, Visits
from lpadp.alp.search import Answer, Oracle, Question
from lpadp.alp.suggestion import AlpSuggestion

__all__ = [
    "AllStates",
    "AlpSuggestion",
    "Answer",
    "Concave",
    "Convex",
    "Decreasing",
    "Elimination",
    "Geometric",
    "Increasing",
    "Mixture",
    "Oracle",
    "PyomoConstraints",
    "PyomoOracle",
    "Question",
    "Sampler",
    "Uniform",
    "Visits",
]
