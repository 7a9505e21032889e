"""What an approximate LP returns, and the LP written out in the user's sense and units."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

from lpadp.alp.cost_budgets import PricedRows
from lpadp.alp.generation import RowGeneration
from lpadp.alp.master import Master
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


def solution_from(generation: RowGeneration, sample: Sample, budget: Budget) -> AlpSolution:
    master, variables = generation.master, np.asarray(generation.variables)
    problem, model = master.problem, master.problem.model
    return AlpSolution(
        model=model,
        method="alp",
        status=generation.status,
        **_from_variables(problem, variables),
        iterations=generation.rounds,
        objective=model.sign * generation.objective,
        bound=None if generation.bound is None else model.sign * generation.bound,
        occupancy=_occupancy(master) if generation.status == "solved" else None,
        basis=problem.basis,
        states=sample.states,
        criterion=problem.criterion,
        violation=generation.violation,
        history=budget.trace("LP objective"),
        seconds=budget.elapsed,
    )


def _occupancy(master: Master) -> Occupancy | None:
    model, duals = master.problem.model, master.duals()
    active = (duals > 0) & (master.rows.labels[:, 0] != SIDE_ROW)
    if not active.any():
        return None
    # A state that was sampled twice may have given the same row twice.
    labels, inverse = sorted_distinct(master.rows.labels[active])
    pairs = Sample.labelled(labels, model.dimension)
    return Occupancy(
        pairs.states,
        np.asarray(pairs.actions).reshape(len(labels), *model.action_shape),
        np.bincount(inverse, duals[active]).astype(np.float64),
        pairs.times if model.horizon else None,
    )


@dataclass(frozen=True, eq=False)
class AlpExport(Export):
    """A row for each pair in `sample` or, if it has only states, for all their actions."""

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

    def _distinct(self) -> tuple[Sample, IntArray]:
        sample = self.sample
        given = [sample.times, sample.states, *([] if sample.actions is None else [sample.actions])]
        _, firsts, counts = np.unique(
            np.column_stack(given), return_index=True, return_counts=True, axis=0
        )
        return sample[firsts], counts

    def describe(self) -> Description:
        problem, model = self.problem, self.problem.model
        (columns, factors), (distinct, counts) = self._variables(), self._distinct()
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
