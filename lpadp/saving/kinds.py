"""The classes that a saved solution may name.

A file gives only a name, which is compared with the `saved_as` of the classes in a fixed list of
modules. So it cannot choose what is imported or called.
"""

import importlib
import sys
from collections.abc import Iterable
from importlib import metadata
from typing import Any

from lpadp.mdp.model import Model

# They are imported in turn until one has the class, so the light and common ones come first.
MODULES = (
    "lpadp.mdp.storing",
    "lpadp.mdp.second_costs",
    "lpadp.basis.base",
    "lpadp.basis.value",
    "lpadp.simulation.policies",
    "lpadp.exact.numbering",
    "lpadp.exact.lookup",
    "lpadp.simulation.scenarios",
    "lpadp.improvement.cautious",
    "lpadp.improvement.simple_rules",
    "lpadp.improvement.rollout",
    "lpadp.aggregation.membership",
    "lpadp.aggregation.lifted",
    "lpadp.aggregation.schemes.grid",
    "lpadp.aggregation.schemes.hard",
    "lpadp.aggregation.schemes.bins",
    "lpadp.aggregation.schemes.soft",
    "lpadp.aggregation.bisimulation",
    "lpadp.learning.stores",
    "lpadp.learning.beliefs",
    "lpadp.learning.approximation",
    "lpadp.learning.q_table",
    "lpadp.aggregation.refinement.simulated",
    "lpadp.improvement.search.solve",
    "lpadp.alp.cost_budgets",
    "lpadp.alp.mip_policy",
)


def _first_named(name: str, members: Iterable[Any]) -> Any:
    classes = (member for member in members if isinstance(member, type))
    return next((each for each in classes if vars(each).get("saved_as") == name), None)


def _defined_in(modules: Iterable[str], name: str) -> Any:
    loaded_first = sorted(modules, key=lambda module: module not in sys.modules)
    imported = map(importlib.import_module, loaded_first)
    return _first_named(name, (member for each in imported for member in vars(each).values()))


def piece_class(kind: str, model: Model) -> Any:
    """The class of this name among the model's `saved_kinds` or in `MODULES`, or None."""
    return _first_named(kind, model.saved_kinds) or _defined_in(MODULES, kind)


def family_class(family: str) -> Any:
    """The model class of this name, in the module of the entry point of this name, or None."""
    entries = metadata.entry_points(group="lpadp.families", name=family)
    return _defined_in([entry.module for entry in entries], family)
