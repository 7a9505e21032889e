"""The arguments of `solve_alp`, checked against each other and given their defaults."""

import math
import numbers
from collections.abc import Sequence

from lpadp.alp.constraint_states import Relevance, StatesLike, StateSource
from lpadp.alp.oracles.elimination import elimination_for
from lpadp.alp.oracles.oracle import Oracle
from lpadp.alp.side_constraints import WeightConstraint
from lpadp.alp.suggestion import suggestion_for
from lpadp.basis.base import BasisLike, as_basis
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.model import Model
from lpadp.mdp.second_costs import CostBudget, as_list
from lpadp.runtime.errors import InputError, whole_number
from lpadp.simulation.samplers import AllStates, Sampler, Visits

_SAMPLES_FOR_PILOT = 2_000
_SAMPLES_BY_MIP = 300
_SAMPLES_BY_SIMULATOR = 2_000
_NEED_LISTED_STATES = ("decisions=", "columns=", "violation_budget=", "a CostBudget")
_CONFLICTS = (
    ("columns=", "horizon"),
    ("columns=", "violation_budget="),
    ("constraints=", "columns="),
    ("a CostBudget", "violation_budget="),
)

Constraint = WeightConstraint | CostBudget


class AlpOptions:
    """What defines the LP. `basis` is None only where columns come from the default pool."""

    def __init__(
        self,
        model: Model,
        *,
        basis: BasisLike | None,
        states: StatesLike | None,
        samples: int | None,
        decisions: int | None,
        relevance: Relevance | None,
        discount: float | None,
        oracle: Oracle | None,
        columns: int | None,
        violation_budget: float | None,
        constraints: Constraint | Sequence[Constraint] | None,
    ) -> None:
        self.model, self.criterion = model, model.criterion
        if discount is not None:
            kind = None if model.horizon else "discounted"
            self.criterion = Criterion.of(discount, model.horizon, kind)
        self.decisions = None if decisions is None else whole_number("decisions", decisions)
        self.columns = None if columns is None else whole_number("columns", columns)
        self.violation_budget = given = violation_budget
        if given is not None and not (isinstance(given, numbers.Real) and 0 <= given < math.inf):
            raise InputError(f"violation_budget must be a number, at least 0, not {given!r}")
        listed = as_list(constraints)
        if not all(isinstance(each, Constraint) for each in listed):
            raise InputError(
                "constraints must be such as lpadp.alp.Convex(), lpadp.alp.PyomoConstraints(...) "
                f"or lpadp.CostBudget(...), not {constraints!r}"
            )
        self.cost_budgets = [each for each in listed if isinstance(each, CostBudget)]
        self.weight_constraints = [each for each in listed if isinstance(each, WeightConstraint)]
        if oracle is not None and not isinstance(oracle, Oracle):
            raise InputError(f"oracle must be an lpadp.alp.Oracle, not {oracle!r}")
        self.oracle = oracle
        self.needs_listed_states = self._check_conflicts()

        self.basis = None if basis is None else as_basis(basis)
        if self.basis is None and columns is None:
            self.basis = suggestion_for(model).basis
        may_search = _calls_for_oracle(model, states, samples) and not self.needs_listed_states
        if oracle is None and self.basis is not None and may_search:
            self.oracle = model.oracle() or elimination_for(model, self.basis, self.criterion)
        is_default = states is None and relevance is None
        self.oracle_sets_relevance = is_default and self.oracle is not None
        self.source = self._source(states, samples, self._relevance(relevance))
        self.can_draw_more = self.source.is_drawn and self.oracle is None

    def _check_conflicts(self) -> bool:
        """Refuse arguments that do not combine. Return whether any of them needs listed states."""
        is_given = {
            "decisions=": self.decisions is not None,
            "columns=": self.columns is not None,
            "violation_budget=": self.violation_budget is not None,
            "constraints=": bool(self.weight_constraints or self.cost_budgets),
            "a CostBudget": bool(self.cost_budgets),
            "horizon": self.criterion.horizon is not None,
        }
        listed_only = [name for name in _NEED_LISTED_STATES if is_given[name]]
        if listed_only and self.oracle is not None:
            raise InputError(f"{listed_only[0]} works on listed states, so it takes no oracle")
        for one, other in _CONFLICTS:
            if is_given[one] and is_given[other]:
                raise InputError(f"an LP with {one} takes no {other}")
        return bool(listed_only)

    def _relevance(self, given: Relevance | None) -> Relevance | None:
        is_average = self.criterion.kind == "average"
        if given is None:
            from_start = self.oracle_sets_relevance or (self.cost_budgets and not is_average)
            return "start" if from_start else None
        if is_average:
            raise InputError(
                "relevance has no place in an average-cost LP; give a discount= as well"
            )
        # In the long run it does not matter where the process starts.
        counts_from_start = self.cost_budgets and self.model.criterion.kind != "average"
        if counts_from_start and not isinstance(given, str):
            raise InputError("a budget counts from the start state, so it takes no other relevance")
        return given

    def _source(
        self, states: StatesLike | None, samples: int | None, relevance: Relevance | None
    ) -> StateSource:
        model = self.model
        if states is None and self.oracle is not None and model.has_dynamics:
            return StateSource(model, Visits(), samples or _SAMPLES_FOR_PILOT, relevance)
        is_all = isinstance(states, str | AllStates)
        states = suggestion_for(model).sampler if states is None else states
        if samples is None and isinstance(states, Sampler) and not (is_all or model.has_dynamics):
            samples = _SAMPLES_BY_MIP if model.lists_outcomes else _SAMPLES_BY_SIMULATOR
        return StateSource(model, states, samples, relevance)


def _calls_for_oracle(model: Model, states: StatesLike | None, samples: int | None) -> bool:
    """Whether the states are left to the model's own oracle, if it has one."""
    if model.has_dynamics:
        return states is None and samples is None
    wants_all = isinstance(states, str | AllStates)
    if wants_all and not model.lists_outcomes:
        raise InputError(f"{model.name} can only be simulated, so its states cannot all be listed")
    return wants_all
