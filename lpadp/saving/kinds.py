"""The kinds of piece that a saved solution may hold. A file can name these and no others."""

import pkgutil
from typing import Any

from lpadp.mdp.model import Model
from lpadp.runtime.errors import InputError

# Each is imported when it is needed, to keep the others out of the start-up.
KINDS = {
    "basis/function": "basis.base:Function",
    "basis/product": "basis.base:Product",
    "basis/selection": "basis.base:Selection",
    "basis/sum": "basis.base:Sum",
    "basis/terms": "basis.base:NamedTerms",
    "cost/second": "mdp.second_costs:SecondCost",
    "function/bins": "aggregation.schemes.bins:BinNumbers",
    "function/blocks": "aggregation.bisimulation:BlockNumbers",
    "function/features": "aggregation.schemes.bins:BinFeatures",
    "function/labels": "aggregation.schemes.hard:Labels",
    "function/table": "saving.user_functions:Tabulated",
    "membership/cells": "aggregation.schemes.bins:ByCell",
    "membership/grid": "aggregation.schemes.grid:Grid",
    "membership/keys": "aggregation.schemes.hard:ByKey",
    "membership/matrix": "aggregation.membership:StoredMembership",
    "membership/nearest": "aggregation.schemes.soft:ByDistance",
    "numbering/keys": "learning.stores:Numbering",
    "numbering/states": "exact.numbering:Schedule",
    "policy/cautious": "improvement.cautious:CautiousPolicy",
    "policy/fixed": "improvement.simple_rules:FixedPolicy",
    "policy/greedy": "simulation.policies:GreedyPolicy",
    "policy/interpolated": "aggregation.refinement.simulated:InterpolatedPolicy",
    "policy/mip": "alp.mip_policy:MipPolicy",
    "policy/on-scenarios": "simulation.scenarios:PolicyOnScenarios",
    "policy/priced": "alp.cost_budgets:PricedPolicy",
    "policy/random": "simulation.policies:RandomPolicy",
    "policy/randomised": "exact.lookup:RandomisedPolicy",
    "policy/table": "exact.lookup:TablePolicy",
    "store/beliefs": "learning.beliefs:CorrelatedBeliefs",
    "store/linear": "learning.stores:Linear",
    "store/locally-linear": "learning.beliefs:LocallyLinear",
    "store/monotone": "learning.beliefs:Monotone",
    "store/table": "learning.stores:Table",
    "value/backed-up": "improvement.rollout:BackedUpValue",
    "value/baseline": "aggregation.lifted:CheckedBaseline",
    "value/checked": "simulation.policies:CheckedValue",
    "value/factors": "learning.learned_factors:LearnedFactors",
    "value/learned": "learning.approximation:Approximation",
    "value/lifted": "aggregation.lifted:LiftedValue",
    "value/linear": "basis.value:LinearValue",
    "value/none": "improvement.search.solve:NoValue",
    "value/of-policy": "improvement.search.solve:PolicyCost",
    "value/quadratic": "aggregation.quadratic:Quadratic",
    "value/simulated": "improvement.rollout:SimulatedValue",
    "value/staged": "basis.value:StagedValue",
    "value/table": "exact.lookup:TableValue",
}


def class_of(kind: str, model: Model) -> Any:
    """One of `KINDS`, or of the classes that the model lists in `saved_kinds`."""
    if kind in KINDS:
        return pkgutil.resolve_name(f"lpadp.{KINDS[kind]}")
    for own in model.saved_kinds:
        if own.saved_as == kind:
            return own
    raise InputError(f"this lpadp knows no such kind for {model.name}; a newer one may")
