"""Policies, measured costs and bounds for Markov decision problems too large to enumerate."""

import importlib
from typing import TYPE_CHECKING

# Their hooks must be in place before the program forks, or reads a model's data.
from lpadp.runtime import forking, input_files  # noqa: F401

# Names load on first use, so that `lpadp --help` imports nothing heavy.
_MODULES = ("aggregation", "alp", "basis", "learning", "models", "report")
_HOMES = {
    "lpadp.aggregation.solve": ("solve_aggregate",),
    "lpadp.alp.pyomo_model": ("PyomoMDP",),
    "lpadp.alp.solve": ("solve_alp",),
    "lpadp.exact.evaluate": ("evaluate_exact",),
    "lpadp.exact.solve": ("solve_exact",),
    "lpadp.formats.archive": ("save_model",),
    "lpadp.formats.environments": ("from_gymnasium",),
    "lpadp.formats.graphs": ("from_graph",),
    "lpadp.formats.instances": ("bundled", "load"),
    "lpadp.formats.policy_tables": ("policy_table", "write_policy"),
    "lpadp.saving.reading": ("load_solution",),
    "lpadp.report.page": ("write_report",),
    "lpadp.study.sweeps.sweep": ("Sweep", "sweep"),
    "lpadp.lp.step": ("Step", "positive_part"),
    "lpadp.improvement.bellman": ("solve_bellman",),
    "lpadp.improvement.direct_search": ("direct_search",),
    "lpadp.improvement.rollout": ("lookahead", "rollout"),
    "lpadp.improvement.search.solve": ("improve",),
    "lpadp.improvement.simple_rules": ("FixedPolicy",),
    "lpadp.mdp.box": ("Box",),
    "lpadp.mdp.check": ("check_model",),
    "lpadp.runtime.errors": (
        "InputError",
        "LpadpError",
        "ModelError",
        "SolveError",
        "TooLargeError",
    ),
    "lpadp.mdp.kinds.factored": ("Action", "FactoredModel", "Local"),
    "lpadp.mdp.kinds.functions": ("MDP",),
    "lpadp.mdp.model": ("Model",),
    "lpadp.mdp.kinds.sampled": ("SampledModel", "Simulator"),
    "lpadp.mdp.solution": ("Bound", "Solution"),
    "lpadp.mdp.second_costs": ("CostBudget",),
    "lpadp.mdp.kinds.tabular": ("TabularMDP",),
    "lpadp.mdp.kinds.truncated": ("truncated",),
    "lpadp.simulation.estimate": ("Estimate",),
    "lpadp.simulation.evaluate": ("evaluate",),
    "lpadp.simulation.policies": ("RandomPolicy", "greedy"),
    "lpadp.study.compare": ("Comparison", "compare"),
    "lpadp.study.solve": ("bound", "solve"),
    "lpadp.study.validation.validate": ("Validation", "validate"),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}

if TYPE_CHECKING:
    from lpadp import aggregation as aggregation
    from lpadp import alp as alp
    from lpadp import basis as basis
    from lpadp import learning as learning
    from lpadp import models as models
    from lpadp import report as report
    from lpadp.aggregation.solve import solve_aggregate as solve_aggregate
    from lpadp.alp.pyomo_model import PyomoMDP as PyomoMDP
    from lpadp.alp.solve import solve_alp as solve_alp
    from lpadp.exact.evaluate import evaluate_exact as evaluate_exact
    from lpadp.exact.solve import solve_exact as solve_exact
    from lpadp.formats.archive import save_model as save_model
    from lpadp.formats.environments import from_gymnasium as from_gymnasium
    from lpadp.formats.graphs import from_graph as from_graph
    from lpadp.formats.instances import bundled as bundled
    from lpadp.formats.instances import load as load
    from lpadp.formats.policy_tables import policy_table as policy_table
    from lpadp.formats.policy_tables import write_policy as write_policy
    from lpadp.improvement.bellman import solve_bellman as solve_bellman
    from lpadp.improvement.direct_search import direct_search as direct_search
    from lpadp.improvement.rollout import lookahead as lookahead
    from lpadp.improvement.rollout import rollout as rollout
    from lpadp.improvement.search.solve import improve as improve
    from lpadp.improvement.simple_rules import FixedPolicy as FixedPolicy
    from lpadp.lp.step import Step as Step
    from lpadp.lp.step import positive_part as positive_part
    from lpadp.mdp.box import Box as Box
    from lpadp.mdp.check import check_model as check_model
    from lpadp.mdp.kinds.factored import Action as Action
    from lpadp.mdp.kinds.factored import FactoredModel as FactoredModel
    from lpadp.mdp.kinds.factored import Local as Local
    from lpadp.mdp.kinds.functions import MDP as MDP
    from lpadp.mdp.kinds.sampled import SampledModel as SampledModel
    from lpadp.mdp.kinds.sampled import Simulator as Simulator
    from lpadp.mdp.kinds.tabular import TabularMDP as TabularMDP
    from lpadp.mdp.kinds.truncated import truncated as truncated
    from lpadp.mdp.model import Model as Model
    from lpadp.mdp.second_costs import CostBudget as CostBudget
    from lpadp.mdp.solution import Bound as Bound
    from lpadp.mdp.solution import Solution as Solution
    from lpadp.report.page import write_report as write_report
    from lpadp.runtime.errors import InputError as InputError
    from lpadp.runtime.errors import LpadpError as LpadpError
    from lpadp.runtime.errors import ModelError as ModelError
    from lpadp.runtime.errors import SolveError as SolveError
    from lpadp.runtime.errors import TooLargeError as TooLargeError
    from lpadp.saving.reading import load_solution as load_solution
    from lpadp.simulation.estimate import Estimate as Estimate
    from lpadp.simulation.evaluate import evaluate as evaluate
    from lpadp.simulation.policies import RandomPolicy as RandomPolicy
    from lpadp.simulation.policies import greedy as greedy
    from lpadp.study.compare import Comparison as Comparison
    from lpadp.study.compare import compare as compare
    from lpadp.study.solve import bound as bound
    from lpadp.study.solve import solve as solve
    from lpadp.study.sweeps.sweep import Sweep as Sweep
    from lpadp.study.sweeps.sweep import sweep as sweep
    from lpadp.study.validation.validate import Validation as Validation
    from lpadp.study.validation.validate import validate as validate
else:
    __all__ = sorted([*_MODULES, *_HOME_OF])

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return importlib.import_module(f"lpadp.{name}")
        if name in _HOME_OF:
            globals()[name] = getattr(importlib.import_module(_HOME_OF[name]), name)
            return globals()[name]
        raise AttributeError(f"module 'lpadp' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
