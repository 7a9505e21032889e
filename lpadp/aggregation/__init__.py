"""Aggregation: schemes, the reduced models that they give, and their errors."""

from lpadp.aggregation.bisimulation import Bisimulation, bisimulation
from lpadp.aggregation.refinement.automatic import Automatic
from lpadp.aggregation.schemes.bins import Bins, Quantiles
from lpadp.aggregation.schemes.grid import Grid
from lpadp.aggregation.schemes.hard import Features, Hard
from lpadp.aggregation.schemes.scheme import Aggregation, Scheme
from lpadp.aggregation.schemes.soft import Representatives, Soft
from lpadp.aggregation.solve import (
    AggregateSolution,
    ReducedMDP,
    error_bound,
    reduce,
    solve_aggregate,
)
from lpadp.mdp.residuals import ErrorBound
from lpadp.simulation.samplers import Visits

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
