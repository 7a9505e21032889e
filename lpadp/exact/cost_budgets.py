"""The exact LP with budgets, by decomposition (Dantzig and Wolfe 1960).

Every occupancy is a mixture of those of deterministic policies. A small LP mixes the policies
found so far and prices the budgets. Dynamic programming at those prices gives the next policy and
a proved bound, far faster than a solver would solve the whole LP.
"""

from dataclasses import dataclass, replace

import numpy as np

from lpadp.exact.criteria import Algorithm, solve_without_horizon
from lpadp.exact.horizon import induct
from lpadp.exact.iteration import Limits, quiet_overflow
from lpadp.exact.lattice import stages_of
from lpadp.exact.linear_programs import AllPairs, OccupancyExport, OccupancySolution
from lpadp.exact.numbering import Space
from lpadp.lp import LinearProgram
from lpadp.mdp.model import Model
from lpadp.mdp.second_costs import CostBudget
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import InputError, SolveError
from lpadp.runtime.time_limits import Status, until_stopped

_PRECISION = 1e-9
_PENALTY_GROWTH = 100.0
FIRST_PENALTY, _LARGEST_PENALTY = 1e3, 1e13
"""On overspending, where costs and spending have both been scaled to about 1."""
_LEAST_SHARE = 1e-11
_STEEPEST = 1e7
"""The largest penalty that HiGHS can take. Under a larger one the costs are scaled down."""
_OVERSPENT = 1e-5


class OverBudget(SolveError):
    """No policy stays within the budgets."""


@dataclass(frozen=True)
class _PolicyMix:
    shares: FloatArray
    prices: FloatArray
    figures: FloatArray
    """Its cost, and what it spends of each budget."""
    is_within: bool


def budget_units(limits: FloatArray, spending: FloatArray) -> FloatArray:
    """Each budget's size. For one of about 0, the least that an action spends (a row) sets it."""
    sizes = np.abs(spending)
    least = sizes.min(axis=1, where=sizes > 0, initial=np.inf)
    least = np.maximum(np.where(least < np.inf, least, 1.0), 1e-14 * sizes.max(axis=1))
    return np.asarray(np.maximum(np.abs(limits), np.where(limits == 0, 1.0, 1e-4) * least))


def cheapest_mixture(
    figures: FloatArray, limits: FloatArray, units: FloatArray, penalty: float
) -> _PolicyMix:
    """Of policies, each a column with its cost and its spending. Overspending has a penalty."""
    cost_unit = (np.abs(figures[0]).max() or 1.0) * max(penalty / _STEEPEST, 1.0)
    scaled, count = figures / np.append(cost_unit, units)[:, None], len(limits)
    # A policy that spends a budget many times over can have only a small share.
    most = 1 / np.maximum(np.abs(scaled).max(axis=0), 1.0)
    program = LinearProgram(
        np.append(most * scaled[0], np.full(count, min(penalty, _STEEPEST))),
        lower=0.0,
        primal_feasibility_tolerance=_PRECISION / 10,
        dual_feasibility_tolerance=_PRECISION / 10,
    )
    program.add_rows(np.hstack([most * scaled[1:], -np.eye(count)]), upper=limits / units)
    program.add_rows(np.append(np.maximum(most, _LEAST_SHARE), np.zeros(count))[None], 1.0, 1.0)
    outcome = program.solve()
    shares = most * np.maximum(outcome.values[:-count], 0)
    mixed = figures @ (shares := shares / shares.sum())
    prices = np.maximum(-outcome.row_duals[:count], 0) * cost_unit / units
    return _PolicyMix(shares, prices, mixed, bool((mixed[1:] <= limits + _PRECISION * units).all()))


class _Decomposition:
    def __init__(self, pairs: AllPairs, algorithm: Algorithm, limits: Limits) -> None:
        self._pairs, self._algorithm, self._limits = pairs, algorithm, limits
        self.policies: list[IntArray] = []
        self._figures: list[FloatArray] = []
        self._values = np.zeros(pairs.tables[0].count)
        self._penalty, self.units = FIRST_PENALTY, budget_units(pairs.limits, pairs.spending)
        self.bound: float | None = None
        self.best: _PolicyMix | None = None

    def run(self) -> Status:
        limits, mixture = self._limits, None
        prices = np.zeros(len(self._pairs.limits))
        while True:
            status, figures = self._price(prices)
            weights = np.append(1.0, prices)
            gain = np.inf if mixture is None else weights @ (mixture.figures - figures)
            is_best = gain <= _PRECISION * (weights @ np.abs(figures))
            if is_best and mixture is not None and status == "solved":
                if mixture.is_within:
                    return status
                self._raise_penalty(mixture)
            found = np.transpose(self._figures)
            mixture = cheapest_mixture(found, self._pairs.limits, self.units, self._penalty)
            prices, self.best = mixture.prices, mixture if mixture.is_within else self.best
            limits.budget.report(
                "Solving exactly", f"{len(self.policies)} policies, prices {prices}"
            )
            if status in ("time_limit", "interrupted") or (is_best and status != "solved"):
                return status
            limits.budget.check()
            if len(self.policies) >= limits.rounds:
                return "iteration_limit"

    @quiet_overflow
    def _price(self, prices: FloatArray) -> tuple[Status, FloatArray]:
        """Add the best policy at these prices, and return its cost and spending."""
        pairs, model = self._pairs, self._pairs.model
        if model.criterion.kind == "total":  # Or a policy could idle at the end and spend for ever.
            prices = np.maximum(prices, 1e-12 / np.maximum(pairs.spending.max(axis=1), 1e-100))
        charges = zip(pairs.tables, pairs.by_period(prices @ pairs.spending), strict=True)
        tables = [table.with_costs(table.costs + charge) for table, charge in charges]
        algorithm = replace(self._algorithm, initial=lambda space: self._values.copy())
        limits = replace(self._limits, rounds=np.inf)
        if model.horizon:
            answer = induct(model, pairs.spaces, tables.__getitem__, limits.budget)
        else:
            answer = solve_without_horizon(model, pairs.spaces[0], tables[0], algorithm, limits)
        least, values = answer.at(pairs.start), answer.values[: len(self._values)]
        if not np.isfinite(least):
            raise SolveError("no policy has a finite total of both the cost and the second cost")
        if (proved := answer.least_at(pairs.start)) is not None:
            bound = float(proved - prices @ pairs.limits)
            self.bound = bound if self.bound is None else max(self.bound, bound)
        self._values = np.where(np.isfinite(values), values, 0.0)
        policy = pairs.firsts + answer.actions[:, 0]
        flows = pairs.occupancy(pairs.taking(policy))
        self._figures.append(np.append(pairs.costs @ flows, pairs.spending @ flows))
        self.policies.append(policy)
        return answer.status, self._figures[-1]

    def _raise_penalty(self, mixture: _PolicyMix) -> None:
        if self._penalty >= _LARGEST_PENALTY:
            pairs = zip(mixture.figures[1:], self._pairs.limits, strict=True)
            nearest = ", and ".join(f"{spent:.7g} against {limit:.7g}" for spent, limit in pairs)
            raise OverBudget(f"no policy stays within the budget: the nearest spends {nearest}")
        self._penalty *= _PENALTY_GROWTH


def solve_constrained(
    model: Model,
    spaces: list[Space],
    budgets: list[CostBudget],
    algorithm: Algorithm,
    limits: Limits,
) -> OccupancySolution:
    pairs = AllPairs(model, spaces, stages_of(model, spaces, limits.budget), budgets)
    if model.criterion.kind == "total":
        ends = pairs.ends()
        can_end_free = np.isin(pairs.owners[ends], pairs.owners[ends & ~pairs.spending.any(axis=0)])
        if (pairs.spending < 0).any() or not can_end_free.all():
            raise InputError(
                "under total cost, a second cost cannot be negative, and must be 0 once the "
                "process has ended"
            )
    master = _Decomposition(pairs, algorithm, limits)
    with until_stopped() as ending:
        ending.status = master.run()
    status = ending.status
    if (best := master.best) is None:
        if status == "interrupted":
            raise KeyboardInterrupt
        reason = status.replace("_", " ")
        raise SolveError(f"the solve stopped ({reason}) before it had a policy within the budget")
    chosen = {n: pairs.taking(master.policies[n]) for n in np.flatnonzero(best.shares).tolist()}
    solution = pairs.solution(
        np.sum([best.shares[n] * pairs.occupancy(each) for n, each in chosen.items()], axis=0),
        chosen[int(best.shares.argmax())],
        method="exact",
        status=status,
        iterations=len(master.policies),
        bound=None if master.bound is None else model.sign * master.bound,
        prices=best.prices,
        seconds=limits.budget.elapsed,
    )
    if (solution.spending > pairs.limits + _OVERSPENT * master.units).any():
        raise SolveError(
            "no stationary policy from the start state keeps the budget as the LP's mixture of "
            "policies does; solve with a discount or a horizon"
        )
    is_gain = model.criterion.kind == "average" and status == "solved"
    return replace(
        solution,
        gain=solution.objective if is_gain else None,
        formulation=OccupancyExport(model, spaces, solution.policy, budgets),
    )
