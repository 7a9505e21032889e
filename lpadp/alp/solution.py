"""What an approximate LP returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lpadp.alp.constraint_states import Sample
from lpadp.alp.cost_budgets import PricedRows
from lpadp.alp.generation import Generation
from lpadp.alp.master import Master
from lpadp.alp.rows import SIDE_ROW, BellmanRows
from lpadp.basis import Basis
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.solution import Occupancy, Solution
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.time_limits import Budget
from lpadp.simulation.estimate import Estimate
from lpadp.simulation.policies import greedy


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AlpSolution(Solution):
    basis: Basis
    states: IntArray
    """The states that were listed for the LP, through all its periods."""
    relevance: tuple[IntArray, FloatArray] | None = None
    """The states that the objective weighs, and their weights. None where an oracle set them."""
    criterion: Criterion
    """The LP's own, which may be a stand-in for the model's."""
    violation: float | None
    """The most by which a row is violated. None if the solve stopped before it checked them all."""
    spending: FloatArray | None = None
    """What the policy spends of each budget, where that was measured."""
    spending_half_width: FloatArray | None = None
    """Of each figure's 95% confidence interval, or 0 where it is exact."""

    def details(self) -> list[str]:
        lines = [
            f"{self.basis}, {self.criterion}",
            f"LP objective {self.objective:.7g}, after {self.iterations} round"
            + "s" * (self.iterations != 1),
        ]
        if self.spending is None or self.spending_half_width is None:
            return lines
        origin = "" if hasattr(self.policy, "prices") else "from an exact solve of the few states: "
        spent = enumerate(map(Estimate, self.spending, self.spending_half_width), 1)
        lines.append(origin + repr(self.policy).strip("<>"))
        return lines + [f"spends {figure} of budget {n}" for n, figure in spent]


def from_variables(problem: BellmanRows, variables: FloatArray) -> dict[str, Any]:
    """The fields of a solution that its variables decide."""
    value = problem.value(variables)
    fields = {"value": value, "weights": value.weights}
    if isinstance(problem, PricedRows):
        policy = problem.policy(variables)
        return {**fields, "prices": policy.prices, "policy": policy}
    return {**fields, "policy": greedy(problem.model, value, problem.discount)}


def solution_from(generation: Generation, sample: Sample, budget: Budget) -> AlpSolution:
    master, variables = generation.master, np.asarray(generation.variables)
    problem, model = master.problem, master.problem.model
    return AlpSolution(
        model=model,
        method="alp",
        status=generation.status,
        **from_variables(problem, variables),
        iterations=generation.rounds,
        objective=model.sign * float(master.objective @ variables),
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
    labels, inverse = np.unique(master.rows.labels[active], axis=0, return_inverse=True)
    times, states, actions = np.split(labels, [1, 1 + model.dimension], axis=1)
    return Occupancy(
        states.copy(),
        actions.reshape(len(labels), *model.action_shape).astype(np.int64),
        np.bincount(inverse.ravel(), duals[active]).astype(np.float64),
        times.ravel().astype(np.int64) if model.horizon else None,
    )
