"""Aggregation: schemes, the reduced models that they give, and their errors."""

from lpadp.aggregation.automatic import Automatic
from lpadp.aggregation.bins import Bins, Quantiles
from lpadp.aggregation.bound import ErrorBound, error_bound
from lpadp.aggregation.grid import Grid
from lpadp.aggregation.hard import Features, Hard
from lpadp.aggregation.lossless import Bisimulation, bisimulation
from lpadp.aggregation.scheme import Aggregation, Scheme
from lpadp.aggregation.soft import Representatives, Soft
from lpadp.aggregation.solve import AggregateSolution, ReducedMDP, reduce, solve_aggregate
from lpadp.alp.sampling import Visits

__all__ = [
    "AggregateSolution",
    "Aggregation",
    "Automatic",
    "Bins",
    "Bisimulation",
    "ErrorBound",
    "Features",
    "Grid",
    "Hard",
    "Quantiles",
    "ReducedMDP",
    "Representatives",
    "Scheme",
    "Soft",
    "Visits",
    "bisimulation",
    "error_bound",
    "reduce",
    "solve_aggregate",
]
