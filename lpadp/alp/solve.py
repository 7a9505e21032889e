"""The approximate linear program (Schweitzer and Seidmann 1985; de Farias and Van Roy 2003)."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lpadp.alp.columns.generation import ColumnGeneration
from lpadp.alp.columns.pools import ExponentialPool, GivenPool
from lpadp.alp.constraint_states import Relevance, StatesLike
from lpadp.alp.cost_budgets import PricedRows
from lpadp.alp.generation import RowFinder, RowGeneration
from lpadp.alp.master import Master, Unbounded
from lpadp.alp.options import AlpOptions, Constraint
from lpadp.alp.oracles.oracle import Oracle, OracleSearch
from lpadp.alp.oracles.pyomo_mip import MipScan
from lpadp.alp.rows import BellmanRows, Rows, Sample
from lpadp.alp.scan import GROUPS, ListedStates, Scan, Shards, SmoothedScan
from lpadp.alp.side_constraints import side_rows
from lpadp.alp.solution import AlpExport, AlpSolution, solution_from
from lpadp.basis import Polynomial
from lpadp.basis.base import BasisLike
from lpadp.mdp.hooks import offers
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.transitions import LISTED_STATES
from lpadp.runtime.errors import SolveError
from lpadp.runtime.executors import AnyExecutor
from lpadp.runtime.noise import generator
from lpadp.runtime.threads import serial_blas
from lpadp.runtime.time_limits import Budget, ProgressCallback, stoppable, until_stopped
from lpadp.runtime.workers import Workers, workers_for
from lpadp.simulation.choosing import PairedRuns

_MOST_DOUBLINGS = 6
_FITS_FOR_COLUMNS = 20
"""About how many LPs a choice of columns solves."""
_SHARE_WITH_BUDGETS = 0.4
"""Of the time, for the LP. The rest goes on a policy that keeps the budgets."""
_REFITTING_SHARE = 0.6
"""No refit starts once this share of the time has gone."""
_TRIAL_STEPS, _STATES_PER_TRIAL_STEP = 100, 3
_CLEARLY_WORSE = 0.1


@stoppable
def solve_alp(
    model: Model,
    basis: BasisLike | None = None,
    states: StatesLike | None = None,
    *,
    samples: int | None = None,
    decisions: int | None = None,
    relevance: Relevance | None = None,
    discount: float | None = None,
    oracle: Oracle | None = None,
    columns: int | None = None,
    violation_budget: float | None = None,
    constraints: Constraint | Sequence[Constraint] | None = None,
    time_limit: float | None = None,
    seed: int = 0,
    executor: "AnyExecutor | None" = None,
    progress: ProgressCallback | None = None,
) -> AlpSolution:
    """Fit V = basis @ weights by an LP, and return it with its greedy policy.

    For costs, the LP maximises Σ relevance(x) V(x) subject to V(x) ≤ cost + discount × E V(x′),
    or under average cost g subject to g + V(x) ≤ cost + E V(x′). With a horizon, each period
    has its own weights. The basis and the states default to the model's own.

    states: the x, as an array (n, d), "all", or a sampler that draws `samples` of them.
    decisions: keep this many random actions' rows at each state, in place of all.
    relevance: a weight for each state, a function that gives them, or "start".
    discount: solve a discounted stand-in for the model.
    oracle: search all states for violated rows. Any `states` then serve only the objective.
    columns: choose this many basis functions, from `basis` or from a pool of our own.
    violation_budget: let rows be violated by this much on average (the smoothed ALP).
    constraints: on the weights, such as `Convex()`, and budgets on second costs.
    executor: its workers scan the states for violated rows, with no effect on the result.
    """
    require_model(model)
    budget = Budget(time_limit, progress)
    options = AlpOptions(
        model,
        basis=basis,
        states=states,
        samples=samples,
        decisions=decisions,
        relevance=relevance,
        discount=discount,
        oracle=oracle,
        columns=columns,
        violation_budget=violation_budget,
        constraints=constraints,
    )
    workers = workers_for(executor if options.oracle is None else None, model, budget)
    solver = _AlpSolver(options, generator(seed, "constraint sampling"), workers)
    with serial_blas():
        if options.cost_budgets:
            from lpadp.alp.budget_policy import part_of, within_budgets

            solution, lp = solver.fit(part_of(budget, _SHARE_WITH_BUDGETS))
            solution = within_budgets(solution, lp, options.cost_budgets, seed, budget)
        else:
            solution, lp = solver.fit(budget)
            is_plain = options.oracle is None and columns is None
            if lp.status == "solved" and is_plain and options.source.has_walked:
                solution = solver.refitted(solution, seed, budget)
    return replace(solution, seconds=budget.elapsed)


@dataclass(frozen=True)
class _AlpSolver:
    options: AlpOptions
    rng: np.random.Generator
    workers: Workers | None

    def fit(self, budget: Budget) -> tuple[AlpSolution, RowGeneration]:
        """Draw states and solve their LP. Draw more for as long as they leave it unbounded."""
        doublings = 1 if self.options.cost_budgets else _MOST_DOUBLINGS
        for _ in range(1 + doublings if self.options.can_draw_more else 1):
            listed = self._listed(budget)
            with contextlib.suppress(Unbounded):
                return self._solve(listed, budget)
            if budget.spent:
                break
        raise SolveError(self._why_unbounded(listed))

    def _listed(self, budget: Budget) -> ListedStates:
        options, model, source = self.options, self.options.model, self.options.source
        sample = source.draw(self.rng, budget)
        if options.oracle is not None or offers(model, "programs"):
            weighed, relevance = source.weighted(sample)
        else:
            plain = BellmanRows(model, options.basis or Polynomial(1), options.criterion)
            fits = _FITS_FOR_COLUMNS if options.columns else 1
            sample, weighed, relevance = source.thinned(sample, plain, budget, fits)
        states, shards = sample.states, None
        if options.decisions is not None:
            sample = sample.with_random_actions(model, options.decisions, self.rng)
        if options.cost_budgets:
            sample = sample.with_all_actions(model)[0]
        if self.workers is not None and self.workers.slots and len(sample) >= LISTED_STATES:
            shards = Shards(sample, model, self.workers)
        proves = source.is_complete and options.decisions is None
        return ListedStates(states, sample, weighed, relevance, proves, self.rng, shards)

    def _solve(self, listed: ListedStates, budget: Budget) -> tuple[AlpSolution, RowGeneration]:
        options, side = self.options, dict[str, Rows]()
        if options.columns is not None:
            pool = (
                ExponentialPool(listed, options.model, options.criterion)
                if options.basis is None
                else GivenPool(options.basis, options.model, options.criterion)
            )
            lp = ColumnGeneration(pool, listed, budget).run(options.columns)
        else:
            lp, side = self._row_generation(listed, budget)
            lp.run()
        solution, master = solution_from(lp, listed.states, budget), lp.master
        if not options.oracle_sets_relevance:
            solution = replace(solution, relevance=(listed.weighed.states, listed.relevance))
        if options.source.is_cut_short and solution.status == "solved":
            solution = replace(solution, status="time_limit")
        # Where a search found the rows, only those that the LP kept can be written out.
        kept = Sample.labelled(master.rows.labels, options.model.dimension)
        rows = listed.sample if lp.finder.lists_rows else kept
        export = AlpExport(
            solution, master.problem, master.objective, rows, side, options.violation_budget
        )
        return replace(solution, formulation=export), lp

    def _row_generation(
        self, listed: ListedStates, budget: Budget
    ) -> tuple[RowGeneration, dict[str, Rows]]:
        """The loop, ready to run, and its side rows by name."""
        options, model, basis = self.options, self.options.model, self.options.basis
        assert basis is not None
        oracle, criterion = options.oracle, options.criterion
        slacks = 0 if options.violation_budget is None else GROUPS
        problem = (
            PricedRows(model, basis, criterion, options.cost_budgets, listed.sample)
            if options.cost_budgets
            else BellmanRows(model, basis, criterion, slacks)
        )
        side = side_rows(problem, listed.sample, options.weight_constraints)
        if isinstance(problem, PricedRows):
            side["pricesign"] = problem.price_rows(-1)

        means = None
        if oracle is not None and options.oracle_sets_relevance:
            means = oracle.mean_features(basis)
        if means is None:
            objective = options.source.objective(problem, listed.weighed, listed.relevance, budget)
        else:
            periods = problem.periods
            objective = problem.objective_from(np.tile(means / periods, (periods, 1)))

        pilot = first_rows = listed.pilot_rows(problem)
        finder: RowFinder
        if oracle is not None:
            finder = OracleSearch(oracle, budget, oracle.smoothing_for(model))
        elif not options.needs_listed_states and (programs := model.programs(basis)):
            finder = MipScan(programs, listed, budget)
        elif options.violation_budget is not None:
            finder = SmoothedScan(problem, listed, budget, options.violation_budget)
            first_rows = finder.slack_rows
        else:
            # The search for a policy within budgets uses this scan after the LP's time is up.
            finder = Scan(problem, listed, None if options.cost_budgets else budget)
        master = Master(problem, objective, pilot, first_rows)
        return RowGeneration(master, finder, budget, list(side.values())), side

    def _why_unbounded(self, listed: ListedStates) -> str:
        options, count = self.options, len(listed.states)
        if options.source.is_cut_short:
            return (
                f"the time sufficed for only {count:,} states, which leave the LP unbounded; "
                "give more time, or use a smaller basis"
            )
        has_every_row = listed.proves or options.oracle is not None
        if options.cost_budgets:
            doubt = "" if has_every_row else ", or else the states are too few to pin it down"
            return f"the LP is unbounded: no policy stays within the budget{doubt}"
        if has_every_row:
            return "the LP is unbounded, so the optimal cost is infinite from some state"
        origin = "drawn" if options.can_draw_more else "given"
        return (
            f"the LP is unbounded: the {count:,} states {origin} do not pin down the "
            "weights, because the value can be raised without limit at states that they lead to. "
            "Spread more states more widely, with some near the start, or use a smaller basis"
        )

    def refitted(self, first: AlpSolution, seed: int, budget: Budget) -> AlpSolution:
        """Add runs of the latest policy and fit again, while there is time.

        This is for a slow model, whose few runs miss the states that the greedy policy visits.
        Return the last fit that did not do clearly worse than those before it, in one short run.
        """
        if budget.has_used(_REFITTING_SHARE):
            return first
        model = first.model
        steps = min(model.horizon or _TRIAL_STEPS, len(first.states) // _STATES_PER_TRIAL_STEP)
        trial = PairedRuns(model, 1, max(steps, 1), seed=seed, purpose="refitting")
        best = latest = first
        with contextlib.suppress(SolveError), until_stopped() as ending:
            least = trial.costs(first.policy)[0]
            while not budget.has_used(_REFITTING_SHARE):
                self.options.source.walker = latest.policy
                latest, lp = self.fit(budget)
                if lp.status != "solved":
                    ending.status = lp.status
                    break
                if (cost := trial.costs(latest.policy)[0]) <= least + _CLEARLY_WORSE * abs(least):
                    best, least = latest, min(cost, least)
        return best if ending.status == "solved" else replace(best, status=ending.status)
