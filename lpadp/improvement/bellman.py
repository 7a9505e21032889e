"""The Bellman-error method (Bertsekas, Dynamic Programming and Optimal Control, volume II)."""

from dataclasses import dataclass

import numpy as np

from lpadp.alp.rows import BellmanRows
from lpadp.alp.sample import Relevance, Source, States
from lpadp.alp.suggestion import suggestion_for
from lpadp.basis.base import Basis, BasisLike, as_basis
from lpadp.basis.value import LinearValue
from lpadp.improvement.fitting import BellmanError, actions_of
from lpadp.mdp.arrays import FloatArray
from lpadp.mdp.budget import Budget, OutOfTime, ProgressCallback
from lpadp.mdp.calls import stoppable
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.errors import InputError, SolveError, positive_number, whole_number
from lpadp.mdp.lookahead import look_ahead
from lpadp.mdp.model import Model
from lpadp.mdp.noise import generator
from lpadp.mdp.policy import AnyPolicy
from lpadp.mdp.solution import Solution, Status
from lpadp.simulation.policies import greedy


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BellmanSolution(Solution):
    basis: Basis
    errors: tuple[float, ...]
    """The root of the weighted mean squared Bellman error, at the start and after each step."""

    def details(self) -> list[str]:
        first, last = self.errors[0], self.errors[-1]
        return [
            f"{self.basis}",
            f"Bellman error {first:.4g}, and {last:.4g} after {self.iterations} steps",
        ]


@stoppable
def solve_bellman(
    model: Model,
    basis: BasisLike | None = None,
    states: States | None = None,
    *,
    start: Solution | AnyPolicy | None = None,
    samples: int | None = None,
    relevance: Relevance | None = None,
    discount: float | None = None,
    damping: float = 0.7,
    caution: float = 1.0,
    tol: float = 1e-4,
    max_iterations: int = 200,
    time_limit: float | None = None,
    seed: int = 0,
    progress: ProgressCallback | None = None,
) -> BellmanSolution:
    """Fit V = basis @ weights to minimise Σ relevance × (TV − V − g)², with exact expectations.

    `basis`, `states`, `samples`, `relevance` and `discount` are as for `solve_alp`. `start` is a
    solution whose weights are polished, or a policy whose value function the fit begins from.
    Each step goes `damping` of the way to the Gauss–Newton point, or less if the error would
    rise. A negative residual counts `caution` times. The fit ends, near a local minimum, when a
    step lowers the error by less than the share `tol`.
    """
    budget = Budget(time_limit, progress)
    if positive_number("damping", damping) > 1:
        raise InputError(f"damping must be at most 1, not {damping!r}")
    tol, max_iterations = (
        positive_number("tol", tol),
        whole_number("max_iterations", max_iterations),
    )
    polished = start.value if isinstance(start, Solution) else None
    if basis is None:
        basis = polished.basis if isinstance(polished, LinearValue) else suggestion_for(model).basis
    rows = BellmanRows(model, as_basis(basis), _criterion(model, discount))
    source = Source(
        model, suggestion_for(model).sampler if states is None else states, samples, relevance
    )
    sample, shares = source.weighted(source.draw(generator(seed, "Bellman-error sampling"), budget))
    error = BellmanError(rows, sample.states, shares, positive_number("caution", caution))

    errors: list[float] = []
    status: Status = "time_limit" if source.is_cut_short else "solved"
    try:
        for fit in error.descend(_first_variables(error, start, budget), damping, budget):
            variables, errors = fit.variables, [*errors, fit.error**0.5]
            budget.note("Bellman error", errors[-1])
            budget.report("Fitting", f"Bellman error {errors[-1]:.5g}")
            if len(errors) > 1 and errors[-1] > (1 - tol) * errors[-2]:
                break
            if len(errors) > max_iterations:
                status = "iteration_limit"
                break
    except (OutOfTime, KeyboardInterrupt) as stop:
        if not errors:
            if isinstance(stop, KeyboardInterrupt):
                raise
            raise SolveError("the fit was stopped before it had a first value function") from None
        status = "time_limit" if isinstance(stop, OutOfTime) else "interrupted"
    value = rows.value(variables)
    return BellmanSolution(
        model=model,
        method="bellman",
        status=status,
        value=value,
        policy=greedy(model, value, rows.discount),
        seconds=budget.elapsed,
        iterations=len(errors) - 1,
        weights=value.weights,
        basis=rows.basis,
        errors=tuple(errors),
        history=budget.trace("Bellman error", is_error=True),
    )


def _criterion(model: Model, discount: float | None) -> Criterion:
    criterion = model.criterion if discount is None else Criterion.of(discount)
    if model.horizon is not None or criterion.kind == "total":
        raise InputError(
            "the Bellman-error method takes discounted and average costs, "
            f"not costs {model.criterion if model.horizon else criterion}"
        )
    return criterion


def _first_variables(
    error: BellmanError, start: Solution | AnyPolicy | None, budget: Budget
) -> FloatArray:
    rows, states = error.rows, error.states
    model, variables = rows.model, np.zeros(rows.count)
    if isinstance(start, Solution):
        value = start.value
        # Weights carry over when they are on the same columns. Otherwise only the policy does.
        if isinstance(value, LinearValue) and value.basis is rows.basis:
            variables[: rows.weight_count] = model.sign * value.weights[rows.columns]
            ahead = look_ahead(model, value, states, rows.discount)
            variables[rows.weight_count :] = error.relevance @ (ahead.cost + ahead.drift)
            return variables
        start = start.policy
    policy = greedy(model, rows.value(variables)) if start is None else start
    return error.of_policy(actions_of(model, policy, states), budget)
