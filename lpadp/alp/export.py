"""The approximate LP written out, in the user's sense and unscaled weights."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

from lpadp.alp.constraint_states import Sample
from lpadp.alp.cost_budgets import PricedRows
from lpadp.alp.master import Master
from lpadp.alp.rows import SIDE_ROW, BellmanRows, Rows
from lpadp.alp.side_constraints import weight_keys
from lpadp.alp.smoothed import GROUPS
from lpadp.alp.solution import AlpSolution, from_variables
from lpadp.lp.description import Description, Names
from lpadp.lp.export import ChangedSolution, Export, check_size, keys_of
from lpadp.mdp.solution import Solution
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.time_limits import Budget

_TRIAL_ROWS = 200
_UNMEASURED = "the policy may not keep the budget: what it spends was not measured"


@dataclass(frozen=True, eq=False)
class AlpExport(Export):
    """A row for each action of each distinct state of `sample`, or for the actions that it has."""

    solved: AlpSolution
    problem: BellmanRows
    objective: FloatArray
    sample: Sample
    side: dict[str, Rows]
    violation_budget: float | None

    @staticmethod
    def of(
        solved: AlpSolution,
        master: Master,
        sample: Sample | None,
        side: dict[str, Rows],
        violation_budget: float | None,
    ) -> "AlpExport":
        """With no sample, the rows are the generated ones that the LP kept to the end."""
        if sample is None:
            labels = master.rows.labels[master.rows.labels[:, 0] != SIDE_ROW]
            times, states, actions = np.split(labels, [1, 1 + solved.model.dimension], axis=1)
            sample = Sample(times.ravel(), states.copy(), actions.copy())
        return AlpExport(solved, master.problem, master.objective, sample, side, violation_budget)

    def _variables(self) -> tuple[Names, FloatArray]:
        """The names, and the factors that turn the user's variables into the problem's."""
        problem = self.problem
        factors = np.ones(problem.count - GROUPS * (self.violation_budget is not None))
        factors[: problem.weight_count + problem.has_gain] = problem.model.sign
        names: Names = {"weight": weight_keys(problem)} | (
            {"gain": [None]} if problem.has_gain else {}
        )
        if isinstance(problem, PricedRows):
            names["price"], factors[problem.price_columns] = (
                range(len(problem.units)),
                problem.units,
            )
        if helpers := len(factors) - sum(map(len, names.values())):
            names["helper"] = range(helpers)
        return names, factors

    def names(self) -> tuple[Names, None]:
        return self._variables()[0], None

    def _distinct(self) -> tuple[Sample, IntArray]:
        sample = self.sample
        given = [sample.times, sample.states, *([] if sample.actions is None else [sample.actions])]
        _, firsts, counts = np.unique(np.column_stack(given), True, False, True, axis=0)
        return sample[firsts], counts

    def describe(self) -> Description:
        problem, model = self.problem, self.problem.model
        (columns, factors), (distinct, counts) = self._variables(), self._distinct()
        pairs, owners = distinct.with_all_actions(model)
        assert pairs.actions is not None
        few = slice(None, None, 1 + len(pairs) // _TRIAL_ROWS)
        trial = problem.build(pairs.times[few], pairs.states[few], pairs.actions[few])
        held = sum(csr_array(each.matrix).nnz for each in self.side.values())
        check_size(held + csr_array(trial.matrix).nnz * few.step)

        side = {name: rows for name, rows in self.side.items() if len(rows.costs)}
        rows = Rows.joined(
            [problem.build(pairs.times, pairs.states, pairs.actions), *side.values()]
        )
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
            **from_variables(self.problem, variables),
            method="changed-lp",
            status=solved.status,
            iterations=1,
            objective=solved.objective,
            bound=None,
            occupancy=None,
            violation=None,
            spending=None,
            spending_half_width=None,
            notes=(_UNMEASURED,) * isinstance(self.problem, PricedRows),
            seconds=budget.elapsed,
        )
