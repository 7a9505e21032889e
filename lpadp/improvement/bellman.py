"""The Bellman-error method (Bertsekas, Dynamic Programming and Optimal Control, volume II).

Its systems are small and dense, and are sums over many states' Bellman rows.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from lpadp.alp.constraint_states import Relevance, StatesLike, StateSource
from lpadp.alp.rows import BellmanRows
from lpadp.alp.suggestion import suggestion_for
from lpadp.basis.base import Basis, BasisLike, as_basis
from lpadp.basis.least_squares import ridge_solver
from lpadp.basis.value import LinearValue
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.lookahead import look_ahead
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.policy import AnyPolicy, ValueFunction, as_actions
from lpadp.mdp.residuals import residuals_of
from lpadp.mdp.solution import Solution
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import InputError, SolveError, positive_number, whole_number
from lpadp.runtime.noise import generator
from lpadp.runtime.threads import core_count, in_parallel, serial_blas
from lpadp.runtime.time_limits import Budget, ProgressCallback, stoppable, until_stopped
from lpadp.simulation.policies import greedy

_BLOCK = 1024
_SQUARES_RIDGE, _PROJECTION_RIDGE = 1e-9, 1e-7
_HALVINGS = 5


def squared(
    rows: BellmanRows, states: IntArray, actions: IntArray, weights: FloatArray, budget: Budget
) -> FloatArray:
    """With each state's row [m, cost], Σ weight × [m, cost]ᵀ [m, cost]."""

    def block_sum(block: slice) -> FloatArray:
        matrix = rows.dense(states[block], actions[block])[1]
        matrix *= np.sqrt(weights[block])[:, None]
        return matrix.T @ matrix

    return _summed(rows, block_sum, len(states), budget)


def tested(
    rows: BellmanRows, states: IntArray, actions: IntArray, lead: float, budget: Budget
) -> FloatArray:
    """Σ testsᵀ [m, cost] over a last row that holds Σ tests², where tests = features + lead × m.

    With no lead these are the equations of least-squares temporal differences, which are very
    noisy on states sampled far apart. A lead of about that many steps steadies them and keeps any
    exact solution, as upwinding does for finite elements.
    """

    def block_sum(block: slice) -> FloatArray:
        tests, matrix = rows.dense(states[block], actions[block])
        tests += lead * matrix[:, :-1]
        squares = np.append(np.einsum("ij,ij->j", tests, tests), 0.0)
        return np.vstack([tests.T @ matrix, squares])

    return _summed(rows, block_sum, len(states), budget)


def _summed(
    rows: BellmanRows, block_sum: Callable[[slice], FloatArray], count: int, budget: Budget
) -> FloatArray:
    """Blocks are added in order, so that the sum does not depend on the number of cores."""

    def block_sums(firsts: range, some: slice) -> list[FloatArray]:
        return [block_sum(slice(first, first + _BLOCK)) for first in firsts[some]]

    total, firsts = np.zeros((rows.count + 1, rows.count + 1)), range(0, count, _BLOCK)
    at_once = core_count() if rows.model.is_compiled else 1
    with serial_blas():
        for turn in range(0, len(firsts), at_once):
            budget.check()
            now = firsts[turn : turn + at_once]
            for block in chain(*in_parallel(functools.partial(block_sums, now), len(now))):
                total += block
    return total


def least_squares_step(sums: FloatArray, variables: FloatArray) -> FloatArray:
    """The change in the variables that gives the least weighted squared residual."""
    matrix = sums[:-1, :-1]
    with serial_blas():
        solve = ridge_solver(matrix, np.diag(matrix), _SQUARES_RIDGE)
        return solve(sums[:-1, -1] - matrix @ variables)


def projected(sums: FloatArray) -> FloatArray:
    """The variables whose residuals are orthogonal to the tests."""
    with serial_blas():
        return ridge_solver(sums[:-1, :-1], sums[-1, :-1], _PROJECTION_RIDGE)(sums[:-1, -1])


def actions_of(model: Model, policy: Any, states: IntArray) -> IntArray:
    """A policy's checked actions (n, k)."""
    if not callable(policy):
        raise InputError(f"a policy must be a function of a batch of states, not {policy!r}")
    return as_actions(model, states, policy(states.copy()))


@dataclass(frozen=True)
class DescentPoint:
    variables: FloatArray
    error: float
    """The weighted mean of the squared residuals."""
    actions: IntArray
    weights: FloatArray


@dataclass(frozen=True)
class BellmanError:
    """Σ relevance(x) × (min over actions of [cost + discount × E V(x′)] − V(x) − g)².

    A negative residual, which the approximate LP would forbid, counts `caution` times.
    """

    rows: BellmanRows
    states: IntArray
    relevance: FloatArray
    caution: float = 1.0
    decide: Callable[[ValueFunction, IntArray], IntArray] | None = None
    """The actions (n, k) that a value function leads to, if they are not the greedy ones."""

    def at(self, variables: FloatArray) -> DescentPoint:
        rows, value = self.rows, self.rows.value(variables)
        given = None if self.decide is None else self.decide(value, self.states)
        ahead = look_ahead(rows.model, value, self.states, rows.discount, given)
        residuals = residuals_of(ahead, rows.discount, rows.gain(variables))
        weights = self.relevance * np.where(residuals < 0, self.caution, 1.0)
        return DescentPoint(variables, float(weights @ residuals**2), ahead.actions, weights)

    def of_policy(self, actions: IntArray, budget: Budget) -> FloatArray:
        """The variables with the least error when the actions are fixed."""
        sums = squared(self.rows, self.states, actions, self.relevance, budget)
        return least_squares_step(sums, np.zeros(self.rows.count))

    def descend(
        self, variables: FloatArray, damping: float, budget: Budget
    ) -> Iterator[DescentPoint]:
        """The start, and then fits with ever less error until no step finds one."""
        fit = self.at(variables)
        yield fit
        sums = squared(self.rows, self.states, fit.actions, fit.weights, budget)
        while True:
            step = least_squares_step(sums, fit.variables)
            tried = (self.at(fit.variables + damping / 2**k * step) for k in range(_HALVINGS))
            better = next((each for each in tried if each.error < fit.error), None)
            if better is None:
                return
            yield better
            sums, fit = self._updated(sums, fit, better, budget), better

    def _updated(
        self, sums: FloatArray, old: DescentPoint, new: DescentPoint, budget: Budget
    ) -> FloatArray:
        """Late steps change few rows, and only those are built again."""
        changed = (old.actions != new.actions).any(axis=1) | (old.weights != new.weights)
        if changed.mean() > 0.5:
            return squared(self.rows, self.states, new.actions, new.weights, budget)
        removed, added = (
            squared(self.rows, self.states[changed], f.actions[changed], f.weights[changed], budget)
            for f in (old, new)
        )
        return sums - removed + added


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
    states: StatesLike | None = None,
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
    require_model(model)
    if positive_number("damping", damping) > 1:
        raise InputError(f"damping must be at most 1, not {damping!r}")
    tol = positive_number("tol", tol)
    max_iterations = whole_number("max_iterations", max_iterations)
    polished = start.value if isinstance(start, Solution) else None
    if basis is None:
        basis = polished.basis if isinstance(polished, LinearValue) else suggestion_for(model).basis
    rows = BellmanRows(model, as_basis(basis), _criterion(model, discount))
    source = StateSource(
        model, suggestion_for(model).sampler if states is None else states, samples, relevance
    )
    sample, shares = source.weighted(source.draw(generator(seed, "Bellman-error sampling"), budget))
    error = BellmanError(rows, sample.states, shares, positive_number("caution", caution))

    errors: list[float] = []
    with until_stopped(lambda: errors) as ending:
        ending.status = "time_limit" if source.is_cut_short else "solved"
        for fit in error.descend(_first_variables(error, start, budget), damping, budget):
            variables, errors = fit.variables, [*errors, fit.error**0.5]
            budget.note("Bellman error", errors[-1])
            budget.report("Fitting", f"Bellman error {errors[-1]:.5g}")
            if len(errors) > 1 and errors[-1] > (1 - tol) * errors[-2]:
                break
            if len(errors) > max_iterations:
                ending.status = "iteration_limit"
                break
    if not errors:
        raise SolveError("the fit was stopped before it had a first value function")
    value = rows.value(variables)
    return BellmanSolution(
        model=model,
        method="bellman",
        status=ending.status,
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
