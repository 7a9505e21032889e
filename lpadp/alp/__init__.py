"""Approximate linear programs: sampling and row generation."""

from lpadp.alp.oracles.elimination import Elimination
from lpadp.alp.oracles.oracle import Answer, Oracle, Question
from lpadp.alp.oracles.pyomo_mip import PyomoOracle
from lpadp.alp.side_constraints import Concave, Convex, Decreasing, Increasing, PyomoConstraints
from lpadp.alp.suggestion import AlpSuggestion
from lpadp.simulation.samplers import AllStates, Geometric, Mixture, Sampler, Uniform, Visits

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
