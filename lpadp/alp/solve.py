"""The approximate linear program (Schweitzer and Seidmann 1985; de Farias and Van Roy 2003)."""

import contextlib
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lpadp.alp.columns.generation import ColumnGeneration
from lpadp.alp.columns.pools import ExponentialPool, GivenPool
from lpadp.alp.constraint_states import Relevance, StatesLike, StateSource
from lpadp.alp.cost_budgets import PricedRows
from lpadp.alp.generation import RowFinder, RowGeneration
from lpadp.alp.master import Master, Unbounded
from lpadp.alp.oracles.elimination import elimination_for
from lpadp.alp.oracles.oracle import Oracle, OracleSearch
from lpadp.alp.oracles.pyomo_mip import MipScan
from lpadp.alp.rows import BellmanRows, Rows, Sample
from lpadp.alp.scan import GROUPS, ListedStates, Scan, Shards, SmoothedScan
from lpadp.alp.side_constraints import WeightConstraint, side_rows
from lpadp.alp.solution import AlpExport, AlpSolution, solution_from
from lpadp.alp.suggestion import suggestion_for
from lpadp.basis import Polynomial
from lpadp.basis.base import BasisLike, as_basis
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.hooks import offers
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.second_costs import CostBudget, as_list
from lpadp.mdp.transitions import LISTED_STATES
from lpadp.runtime.errors import InputError, SolveError, whole_number
from lpadp.runtime.executors import AnyExecutor
from lpadp.runtime.noise import generator
from lpadp.runtime.threads import serial_blas
from lpadp.runtime.time_limits import Budget, ProgressCallback, stoppable, until_stopped
from lpadp.runtime.workers import Workers, workers_for
from lpadp.simulation.choosing import PairedRuns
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
_MOST_DOUBLINGS = 6
_FITS_FOR_COLUMNS = 20
"""About how many LPs a choice of columns solves."""
_SHARE_WITH_BUDGETS = 0.4
"""Of the time, for the LP. The rest goes on a policy that keeps the budgets."""
_REFITTING_SHARE = 0.6
"""No refit starts once this share of the time has gone."""
_TRIAL_STEPS, _STATES_PER_TRIAL_STEP = 100, 3
_CLEARLY_WORSE = 0.1

Constraint = WeightConstraint | CostBudget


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
    options = _AlpOptions(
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


class _AlpOptions:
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


@dataclass(frozen=True)
class _AlpSolver:
    options: _AlpOptions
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
