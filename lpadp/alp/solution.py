"""What an approximate LP returns, and the LP written out in the user's sense and units."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

from lpadp.alp.cost_budgets import PricedRows
from lpadp.alp.generation import RowGeneration
from lpadp.alp.rows import SIDE_ROW, BellmanRows, Rows, Sample
from lpadp.alp.scan import GROUPS
from lpadp.alp.side_constraints import weight_keys
from lpadp.basis import Basis
from lpadp.lp.description import Description, Names
from lpadp.lp.export import ChangedSolution, Export, check_size, keys_of
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.solution import Occupancy, Solution
from lpadp.mdp.state_index import sorted_distinct
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.time_limits import Budget
from lpadp.simulation.estimate import Estimate

_TRIAL_ROWS = 200
_UNMEASURED = "the policy may not keep the budget: what it spends was not measured"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AlpSolution(Solution):
    basis: Basis
    states: IntArray = field(metadata={"saved_as": None})
    """The states that were listed for the LP, through all its periods."""
    relevance: tuple[IntArray, FloatArray] | None = field(default=None, metadata={"saved_as": None})
    """The states that the objective weighs, and their weights. None where an oracle set them."""
    criterion: Criterion
    """The LP's own, which may be a stand-in for the model's."""
    violation: float | None
    """The most by which a row is violated. None if the solve stopped before it checked them all."""
    spending: FloatArray | None = None
    """What the policy spends of each budget, where that was measured."""
    spending_half_width: FloatArray | None = None
    """Of each figure's 95% confidence interval, or 0 where it is exact."""
    is_exact: bool = False
    """Whether an exact solve replaced the LP's policy, in order to keep the budgets."""

    def details(self) -> list[str]:
        rounds = "1 round" if self.iterations == 1 else f"{self.iterations} rounds"
        lines = [
            f"{self.basis}, {self.criterion}",
            f"LP objective {self.objective:.7g}, after {rounds}",
        ]
        if self.spending is None or self.spending_half_width is None:
            return lines
        origin = "from an exact solve of the few states: " if self.is_exact else ""
        spent = enumerate(map(Estimate, self.spending, self.spending_half_width), 1)
        lines.append(origin + repr(self.policy).strip("<>"))
        return lines + [f"spends {figure} of budget {n}" for n, figure in spent]


def _from_variables(problem: BellmanRows, variables: FloatArray) -> dict[str, Any]:
    """The fields of a solution that its variables decide."""
    return {
        "value": problem.value(variables),
        "weights": problem.weights(variables),
        "policy": problem.policy(variables),
        "prices": problem.prices(variables),
    }


def solution_from(lp: RowGeneration, states: IntArray, budget: Budget) -> AlpSolution:
    problem, model = lp.master.problem, lp.master.problem.model
    return AlpSolution(
        model=model,
        method="alp",
        status=lp.status,
        **_from_variables(problem, np.asarray(lp.variables)),
        iterations=lp.rounds,
        objective=model.sign * lp.objective,
        bound=None if lp.bound is None else model.sign * lp.bound,
        occupancy=_occupancy(lp) if lp.status == "solved" else None,
        basis=problem.basis,
        states=states,
        criterion=problem.criterion,
        violation=lp.violation,
        history=budget.trace("LP objective"),
        seconds=budget.elapsed,
    )


def _occupancy(lp: RowGeneration) -> Occupancy | None:
    model, labels, duals = lp.master.problem.model, lp.master.rows.labels, lp.master.duals()
    if not (active := (duals > 0) & (labels[:, 0] != SIDE_ROW)).any():
        return None
    # A state that was sampled twice may have given the same row twice.
    labels, inverse = sorted_distinct(labels[active])
    pairs = Sample.labelled(labels, model.dimension)
    return Occupancy(
        pairs.states,
        np.asarray(pairs.actions).reshape(len(labels), *model.action_shape),
        np.bincount(inverse, duals[active]).astype(np.float64),
        pairs.times if model.horizon else None,
    )


@dataclass(frozen=True, eq=False)
class AlpExport(Export):
    """A row for each pair in `sample` or, if it has only states, for all their actions.

    Entries at the time `SIDE_ROW` are passed over, since `side` has those rows in full.
    """

    solved: AlpSolution
    problem: BellmanRows
    objective: FloatArray
    sample: Sample
    side: dict[str, Rows]
    violation_budget: float | None

    def _variables(self) -> tuple[Names, FloatArray]:
        """The names, and the factors that turn the user's variables into the problem's."""
        problem = self.problem
        factors = np.ones(problem.count - (0 if self.violation_budget is None else GROUPS))
        factors[: problem.weight_count + problem.has_gain] = problem.model.sign
        names: Names = {"weight": weight_keys(problem)}
        if problem.has_gain:
            names["gain"] = [None]
        if isinstance(problem, PricedRows):
            names["price"] = range(len(problem.units))
            factors[problem.price_columns] = problem.units
        if helpers := len(factors) - sum(map(len, names.values())):
            names["helper"] = range(helpers)
        return names, factors

    def names(self) -> tuple[Names, None]:
        return self._variables()[0], None

    def describe(self) -> Description:
        problem, model = self.problem, self.problem.model
        columns, factors = self._variables()
        labels, numbers = sorted_distinct(self.sample.labels()[self.sample.times != SIDE_ROW])
        distinct, counts = Sample.labelled(labels, model.dimension), np.bincount(numbers)
        pairs, owners = distinct.with_all_actions(model)
        few = slice(None, None, 1 + len(pairs) // _TRIAL_ROWS)
        trial = problem.rows_of(pairs[few])
        held = sum(csr_array(each.matrix).nnz for each in self.side.values())
        check_size(held + csr_array(trial.matrix).nnz * few.step)

        side = {name: rows for name, rows in self.side.items() if len(rows.costs)}
        rows = Rows.joined([problem.rows_of(pairs), *side.values()])
        names: Names = {"bellman": keys_of(model, pairs.times, pairs.states, pairs.actions)}
        names |= {name: range(len(each.costs)) for name, each in side.items()}
        matrix = csr_array(rows.matrix)[:, : len(factors)] @ scipy.sparse.diags_array(factors)
        objective, limits = self.objective[: len(factors)] * factors, rows.costs
        lower = np.full(len(factors), -np.inf)
        if self.violation_budget is not None:
            shape = len(limits), len(counts)
            slacks = csr_array((-np.ones(len(owners)), (np.arange(len(owners)), owners)), shape)
            mean = csr_array(counts[None] / counts.sum())
            matrix = scipy.sparse.block_array([[matrix, slacks], [None, mean]])
            objective, lower = (np.pad(each, (0, len(counts))) for each in (objective, lower))
            limits, names["violation_budget"] = np.append(limits, self.violation_budget), [None]
            columns["slack"] = keys_of(model, distinct.times, distinct.states, distinct.actions)
        endless = np.full(len(limits), np.inf)
        return Description(
            objective=model.sign * objective,
            matrix=csr_array(model.sign * matrix),
            row_lower=-endless if model.sign > 0 else -limits,
            row_upper=limits if model.sign > 0 else endless,
            lower=lower,
            upper=np.full(len(lower), np.inf),
            maximise=model.sign > 0,
            columns=columns,
            rows=names,
        )

    def solution(self, solved: ChangedSolution, budget: Budget) -> Solution:
        variables = np.pad(solved.values * self._variables()[1], (0, GROUPS))[: self.problem.count]
        return replace(
            self.solved,
            **_from_variables(self.problem, variables),
            method="changed-lp",
            status=solved.status,
            iterations=1,
            objective=solved.objective,
            bound=None,
            occupancy=None,
            violation=None,
            is_exact=False,
            spending=None,
            spending_half_width=None,
            notes=() if self.solved.prices is None else (_UNMEASURED,),
            seconds=budget.elapsed,
        )
