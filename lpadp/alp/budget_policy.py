"""Find a policy that keeps its budgets. The greedy one at an approximate LP's prices may not."""

import contextlib
import math
from dataclasses import dataclass, replace

import numpy as np

from lpadp.alp.cost_budgets import PricedPolicy, PricedRows
from lpadp.alp.generation import RowGeneration
from lpadp.alp.solution import AlpSolution
from lpadp.exact.cost_budgets import FIRST_PENALTY, OverBudget, budget_units, cheapest_mixture
from lpadp.exact.evaluate import exact_cost
from lpadp.exact.linear_programs import OccupancySolution
from lpadp.exact.solve import solve_exact
from lpadp.mdp.enumeration import all_states
from lpadp.mdp.model import Model
from lpadp.mdp.second_costs import CostBudget
from lpadp.runtime.arrays import FloatArray
from lpadp.runtime.errors import LpadpError, SolveError
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget, OutOfTime, until_stopped, within
from lpadp.simulation.estimate import half_width
from lpadp.simulation.evaluate import Evaluation, measurements
from lpadp.simulation.replications import Replications

_FEW_STATES, _FEW_PLACES = 20_000, 500_000
"""Up to so many states, and pairs of a state and a period, the policy is worked out exactly."""
_PRICE_ROUNDS = 7
_BISECTIONS = 6
_CHECKS = 3
_LEAST_STEPS, _TRIAL_STEPS = 32, 1024
_LEAST_RUNS, _MOST_RUNS = 128, 4096
_TRIAL_SHARE, _SEARCH_SHARE = 1 / 16, 0.6
"""The shares of the time that one policy's trial may take, and all the trials together."""
_FORGOTTEN = 1e-3
"""A trial ends once the discount has fallen to this."""
_PRECISION = 0.01
_ROUNDING = 1e-9
_CHECK_STEPS = 1 << 23


def part_of(budget: Budget, share: float) -> Budget:
    """This share of the time that is left, with the same reports of progress."""
    seconds = share * budget.remaining + 1e-9
    return Budget(seconds, lambda news: budget.report(news.phase, news.detail))


def _step_weights(model: Model, steps: int) -> FloatArray:
    """Each step's part in the criterion. The later steps stand in for those that follow them."""
    weights, later = model.discount ** np.arange(steps, dtype=float), np.arange(steps) >= steps // 4
    if model.horizon:
        return weights
    if model.criterion.kind == "average":
        return np.asarray(later / later.sum())
    return np.asarray(weights + later / later.sum() * model.discount**steps / (1 - model.discount))


@dataclass(frozen=True, eq=False)
class _Measured:
    variables: FloatArray
    policy: PricedPolicy
    cost: float
    spending: FloatArray
    widths: FloatArray
    """Of the 95% intervals, or 0 where the figures are exact."""
    is_confirmed: bool
    """Whether its figures are exact, or from random numbers that played no part in the choice."""

    @property
    def most_spent(self) -> FloatArray:
        """The most that it may spend, with room for the noise of a later check."""
        spare = np.minimum(self.widths, _PRECISION * np.abs(self.spending))
        return self.spending + self.widths + (0 if self.is_confirmed else spare)


class _PriceSearch:
    """A search for the cheapest greedy policy that keeps the budgets.

    The best mixture of the policies so far gives new prices, and the LP gives a new policy at those
    prices. Then bisection moves from the best policy within the budgets toward a cheaper one.
    """

    def __init__(self, lp: RowGeneration, limits: FloatArray, seed: int, budget: Budget) -> None:
        problem = lp.master.problem
        assert isinstance(problem, PricedRows)
        self._lp, self._problem, self._model = lp, problem, problem.model
        self._limits, self._seed, self._budget = limits, seed, budget
        self._units = budget_units(limits, problem.spending.T)
        self._can_list, self._steps = True, _TRIAL_STEPS
        if self._model.discount < 1:
            memory = math.log(_FORGOTTEN) / math.log(max(self._model.discount, _FORGOTTEN))
            self._steps = min(self._steps, math.ceil(memory))
        self._steps = self._model.horizon or self._steps
        self._runs = int(np.clip(256 * _TRIAL_STEPS // self._steps, _LEAST_RUNS, _MOST_RUNS))
        self.candidates: list[_Measured] = []

    def excess(self, candidate: _Measured) -> float:
        """The largest overspending, as a share of its budget."""
        shares = (candidate.most_spent - self._limits) / self._units
        return max(float(shares.max()) - _ROUNDING, 0.0)

    @property
    def best(self) -> _Measured:
        return min(self.candidates, key=lambda each: (self.excess(each), each.cost))

    def run(self) -> None:
        first = self._try(np.asarray(self._lp.variables))
        if self.excess(first) or first.policy.prices.any():
            self._search_prices()
            self._bisect()
        for attempt in range(_CHECKS):
            if (best := self.best).is_confirmed or (attempt and self.excess(best)):
                return
            self.candidates[self.candidates.index(best)] = self._checked(best, attempt)

    def _search_prices(self) -> None:
        asked: list[FloatArray] = []
        for _ in range(_PRICE_ROUNDS):
            if self._budget.has_used(_SEARCH_SHARE / (1 if self.excess(self.best) else 2)):
                return
            figures = np.array([[each.cost, *each.most_spent] for each in self.candidates]).T
            mixture = cheapest_mixture(figures, self._limits, self._units, FIRST_PENALTY / 10)
            blend = mixture.shares @ np.array([each.variables for each in self.candidates])
            if not any(np.allclose(mixture.prices, each, 0.02, 0) for each in asked):
                asked.append(mixture.prices)
                blend[self._problem.price_columns] = mixture.prices * self._problem.units
                share = Budget(2 * _TRIAL_SHARE * self._budget.limit)
                fixing = [self._problem.price_rows(sign, mixture.prices) for sign in (1, -1)]
                again = self._lp.with_rows(fixing, share)
                with contextlib.suppress(SolveError):
                    blend = again.run()
                if again.status == "interrupted":
                    raise KeyboardInterrupt
            elif not (self.excess(self.best) and mixture.is_within):
                return
            self._try(blend)

    def _bisect(self) -> None:
        kept = self.best
        cheaper = [each for each in self.candidates if each.cost < kept.cost]
        if self.excess(kept) or not cheaper:
            return
        over = min(cheaper, key=self.excess)
        for _ in range(_BISECTIONS):
            gain = self.best.cost - over.cost
            if self._budget.has_used(_SEARCH_SHARE) or gain < _PRECISION / 2 * abs(over.cost):
                return
            middle = self._try((kept.variables + over.variables) / 2)
            kept, over = (kept, middle) if self.excess(middle) else (middle, over)

    def _try(self, variables: FloatArray) -> _Measured:
        self._budget.report("Keeping the budget", f"policy {len(self.candidates) + 1}")
        policy = self._problem.policy(variables)
        exact = self._listed(policy) if self._can_list else None
        self._can_list = exact is not None
        figures, widths = self._simulated(policy) if exact is None else (exact, 0 * exact)
        tried = _Measured(variables, policy, figures[0], figures[1:], widths[1:], self._can_list)
        self.candidates.append(tried)
        return tried

    def _listed(self, policy: PricedPolicy) -> FloatArray | None:
        figures = []
        for cost in None, *self._problem.costs:
            share = Budget(_TRIAL_SHARE * self._budget.limit)
            if (figure := exact_cost(self._model, policy, share, cost=cost)) is None:
                return None
            figures.append(figure * (self._model.sign if cost is None else 1))
        return np.array(figures)

    def _simulated(self, policy: PricedPolicy) -> tuple[FloatArray, FloatArray]:
        """The cost and the spending in short runs on common random numbers, with their widths."""
        model, share = self._model, Budget(_TRIAL_SHARE * self._budget.limit)
        runs = Replications(model, policy, generator(self._seed, "budget trials"), self._runs)
        steps = np.zeros((self._steps, 1 + len(self._limits), self._runs))
        for t, step in enumerate(steps):
            self._budget.check()
            if share.spent and not model.horizon and t >= _LEAST_STEPS:
                self._steps = t
                break
            states, before = runs.states.copy(), runs.costs.copy()
            actions = runs.step()
            step[:] = runs.costs - before, *(c(states, actions, t) for c in self._problem.costs)
        totals = np.tensordot(_step_weights(model, self._steps), steps[: self._steps], 1)
        if model.horizon:
            totals[0] += model.sign * model.discount**model.horizon * model.terminal(runs.states)
        return totals.mean(axis=1), np.array([half_width(each) for each in totals])

    def _checked(self, candidate: _Measured, attempt: int) -> _Measured:
        """With its spending from a full measurement, precise enough to tell it from the limit."""
        found = []
        for n, cost in enumerate(self._problem.costs):
            room = abs(self._limits[n] - candidate.spending[n]) / (abs(candidate.spending[n]) or 1)
            precision, purpose = min(max(room / 3, _PRECISION), 0.1), f"budget check {attempt}"
            (run,) = measurements(
                self._model, [candidate.policy], precision, self._seed, purpose, cost
            )
            seconds = self._budget.remaining / (len(self._limits) - n) + 1e-9
            evaluation = Evaluation(run, "the spending", False, seconds, _CHECK_STEPS, None)
            evaluation.run()
            if (estimate := evaluation.estimate).interrupted:
                raise KeyboardInterrupt
            if estimate.stable is None and (self._budget.spent or run.steps < _CHECK_STEPS):
                raise OutOfTime
            found.append((estimate.mean, estimate.half_width) if estimate.stable else (np.inf, 0))
        spending, widths = np.transpose(found)
        return replace(candidate, spending=spending, widths=widths, is_confirmed=True)


def _solved_exactly(
    model: Model, budgets: list[CostBudget], budget: Budget
) -> OccupancySolution | None:
    """The best policy within the budgets, if the states are few."""
    try:
        with within(budget.share(1 / 4)):
            all_states(model, min(_FEW_STATES, _FEW_PLACES // (model.horizon or 1)))
        found = solve_exact(model, constraints=budgets, time_limit=budget.remaining / 2 + 1e-9)
    except (OverBudget, KeyboardInterrupt):
        raise
    except (LpadpError, OutOfTime):
        return None
    return found if isinstance(found, OccupancySolution) else None


def within_budgets(
    solution: AlpSolution, lp: RowGeneration, budgets: list[CostBudget], seed: int, budget: Budget
) -> AlpSolution:
    """The solution with a policy that keeps the budgets, or with a note that it has none."""
    limits = np.array([each.limit for each in budgets], float)
    own = part_of(budget, 1)
    search = _PriceSearch(lp, limits, seed, own)
    with until_stopped() as ending:
        if solution.status == "interrupted":
            raise KeyboardInterrupt
        if exact := _solved_exactly(solution.model, budgets, own):
            status = solution.status if exact.status == "solved" else exact.status
            solution = replace(solution, policy=exact.policy, status=status, is_exact=True)
            return replace(solution, spending=exact.spending, spending_half_width=0 * limits)
        search.run()
    stop = ending.status
    if stop == "solved":  # The status in case the search has found nothing.
        stop = "time_limit" if own.has_used(_SEARCH_SHARE) else "iteration_limit"
    if not search.candidates:
        note = "the policy may not keep the budget: the solve stopped before it was measured"
        return replace(solution, status=stop, notes=(note,))
    best = search.best
    solution = replace(solution, policy=best.policy)
    if not best.is_confirmed and not search.excess(best):
        note = "the policy may not keep the budget: it did in short runs, and there was no check"
        return replace(solution, status=stop, notes=(note,))
    solution = replace(solution, spending=best.spending, spending_half_width=best.widths)
    if not search.excess(best):
        return replace(solution, status=stop) if ending.status == "interrupted" else solution
    against = ", and ".join(map("{:.4g} against {:.4g}".format, best.most_spent, limits))
    note = f"no policy was found that keeps the budget: this one may spend {against}"
    return replace(solution, status=stop, notes=(note,))
