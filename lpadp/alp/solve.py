"""The approximate linear program (Schweitzer and Seidmann 1985; de Farias and Van Roy 2003)."""

import functools
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lpadp.alp.columns.generation import ColumnGeneration
from lpadp.alp.constraint_states import Relevance, Sample, Source, States
from lpadp.alp.cost_budgets import PricedRows, PricedScan, PriceSign
from lpadp.alp.export import AlpExport
from lpadp.alp.generation import Constrained, Generation, RowFinder
from lpadp.alp.master import Master, Unbounded
from lpadp.alp.mip_policy import MipScan
from lpadp.alp.oracles.elimination import elimination_for
from lpadp.alp.oracles.oracle import Oracle, Search
from lpadp.alp.refitting import refitted
from lpadp.alp.rows import BellmanRows, Rows
from lpadp.alp.scan import Scan, pilot_rows, shards_of
from lpadp.alp.side_constraints import WeightConstraint, side_rows
from lpadp.alp.smoothed import GROUPS, Smoothed
from lpadp.alp.solution import AlpSolution, solution_from
from lpadp.alp.suggestion import suggestion_for
from lpadp.alp.thinning import affordable
from lpadp.basis import Polynomial
from lpadp.basis.base import Basis, BasisLike, as_basis
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.hooks import offers
from lpadp.mdp.kinds.sampled import SampledModel
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.second_costs import CostBudget, as_list
from lpadp.runtime.arrays import FloatArray
from lpadp.runtime.errors import InputError, SolveError, whole_number
from lpadp.runtime.executors import AnyExecutor
from lpadp.runtime.noise import generator
from lpadp.runtime.threads import serial_blas
from lpadp.runtime.time_limits import Budget, ProgressCallback, stoppable
from lpadp.simulation.samplers import AllStates, Sampler, Visits
from lpadp.simulation.workers import Workers, workers_for

_MOST_DOUBLINGS = 6
_FITS_FOR_COLUMNS = 20
_SHARE_WITH_BUDGETS = 0.4
"""Of the time, for the LP. The rest goes on a policy that keeps the budgets."""
_PILOT_SAMPLES = 2_000
_SAMPLES_BY_MIP, _SAMPLES_BY_SIMULATOR = 300, 2_000

Constraint = WeightConstraint | CostBudget


@stoppable
def solve_alp(
    model: Model,
    basis: BasisLike | None = None,
    states: States | None = None,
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
    criterion = _criterion(model, discount)
    if criterion.kind == "average" and relevance is not None:
        raise InputError("relevance has no place in an average-cost LP; give a discount= as well")
    listed_only = {"decisions": decisions, "columns": columns, "violation_budget": violation_budget}
    wants_list = [f"{name}=" for name, value in listed_only.items() if value is not None]
    shapes, budgets = _sorted(constraints)
    if budgets:
        wants_list.append("constraints=CostBudget(...)")
        relevance = _relevance_with_budget(model, criterion, relevance)
    if oracle is not None and wants_list:
        raise InputError(f"{wants_list[0]} works on listed states, so it takes no oracle")
    if basis is not None or columns is None:
        basis = suggestion_for(model).basis if basis is None else as_basis(basis)
    cannot_list_all = not model.has_dynamics and isinstance(states, str | AllStates)
    if cannot_list_all and isinstance(model, SampledModel):
        raise InputError(f"{model.name} can only be simulated, so its states cannot all be listed")
    wants_search = cannot_list_all or (model.has_dynamics and states is None and samples is None)
    if oracle is None and basis is not None and wants_search and not wants_list:
        oracle = _own_oracle(model, basis, criterion)
    own_relevance = oracle is not None and states is None and relevance is None
    if states is None and oracle is not None and model.has_dynamics:
        states, samples = Visits(), samples or _PILOT_SAMPLES
    elif states is None:
        states = suggestion_for(model).sampler
    if not model.has_dynamics and isinstance(states, Sampler) and not cannot_list_all:
        usual = _SAMPLES_BY_SIMULATOR if isinstance(model, SampledModel) else _SAMPLES_BY_MIP
        samples = usual if samples is None else samples
    source = Source(model, states, samples, "start" if own_relevance else relevance)
    job = _Job(
        model,
        criterion,
        basis,
        None if decisions is None else whole_number("decisions", decisions),
        oracle,
        own_relevance,
        None if columns is None else whole_number("columns", columns),
        violation_budget,
        shapes,
        budgets,
        workers_for(executor if oracle is None else None, model, budget),
    )
    with serial_blas():
        return job.solve(source, seed, budget)


def _sorted(constraints: object) -> tuple[list[WeightConstraint], list[CostBudget]]:
    given = as_list(constraints)
    budgets = [each for each in given if isinstance(each, CostBudget)]
    shapes = [each for each in given if isinstance(each, WeightConstraint)]
    if len(budgets) + len(shapes) < len(given):
        raise InputError(
            "constraints must be such as lpadp.alp.Convex(), lpadp.alp.PyomoConstraints(...) "
            f"or lpadp.CostBudget(...), not {constraints!r}"
        )
    return [*shapes, PriceSign()] if budgets else shapes, budgets


def _relevance_with_budget(
    model: Model, criterion: Criterion, relevance: Relevance | None
) -> Relevance | None:
    """The relevance is where the priced process starts, which matters except in the long run."""
    if relevance is None:
        return None if criterion.kind == "average" else "start"
    if model.criterion.kind != "average" and not isinstance(relevance, str):
        raise InputError("a budget counts from the start state, so it takes no other relevance")
    return relevance


def _own_oracle(model: Model, basis: Basis, criterion: Criterion) -> Oracle | None:
    return model.oracle() or elimination_for(model, basis, criterion)


def _criterion(model: Model, discount: float | None) -> Criterion:
    if discount is None:
        return model.criterion
    return Criterion.of(discount, model.horizon, None if model.horizon else "discounted")


@dataclass(frozen=True)
class _Job:
    model: Model
    criterion: Criterion
    basis: Basis | None
    decisions: int | None
    oracle: Oracle | None
    oracle_sets_relevance: bool
    columns: int | None
    violation_budget: float | None
    shapes: list[WeightConstraint]
    budgets: list[CostBudget]
    workers: Workers | None

    def __post_init__(self) -> None:
        allowed = self.violation_budget
        if allowed is not None and not (
            isinstance(allowed, numbers.Real) and 0 <= allowed < np.inf
        ):
            raise InputError(f"violation_budget must be a number, at least 0, not {allowed!r}")
        if self.columns and (self.criterion.horizon or allowed is not None):
            raise InputError("columns= takes neither a horizon nor a violation_budget")
        if (self.columns and self.shapes) or (self.budgets and allowed is not None):
            raise InputError("constraints= takes no columns=, and a CostBudget no violation_budget")
        if self.oracle is not None and not isinstance(self.oracle, Oracle):
            raise InputError(f"oracle must be an lpadp.alp.Oracle, not {self.oracle!r}")

    def solve(self, source: Source, seed: int, budget: Budget) -> AlpSolution:
        rng = generator(seed, "constraint sampling")
        if self.budgets:
            from lpadp.alp.budget_policy import part_of, within_budgets

            solution, generation = self._fit(source, rng, part_of(budget, _SHARE_WITH_BUDGETS))
            solution = within_budgets(solution, generation, self.budgets, seed, budget)
            return replace(solution, seconds=budget.elapsed)
        solution, generation = self._fit(source, rng, budget)
        is_plain = self.oracle is None and self.columns is None
        if is_plain and source.has_walked and generation.status == "solved":
            fit = functools.partial(self._fit, source, rng, budget)
            solution = refitted(solution, fit, source, seed, budget)
        return replace(solution, seconds=budget.elapsed)

    def _fit(
        self, source: Source, rng: np.random.Generator, budget: Budget
    ) -> tuple[AlpSolution, Generation]:
        """Draw more states for as long as those so far leave the LP unbounded."""
        can_draw_more = source.is_drawn and self.oracle is None
        for _ in range(1 + (1 if self.budgets else _MOST_DOUBLINGS) * can_draw_more):
            sample = source.draw(rng, budget)
            weighted = source.weighted(sample)
            if self.oracle is None and not offers(self.model, "programs"):
                plain = BellmanRows(self.model, self.basis or Polynomial(1), self.criterion)
                kept = affordable(plain, sample, budget, _FITS_FOR_COLUMNS if self.columns else 1)
                sample, weighted = source.cut(sample, weighted, kept)
            weighed, weights = weighted
            try:
                generation, listed, side = self._generate(source, sample, weighted, rng, budget)
            except Unbounded:
                if budget.spent:
                    break
                continue
            relevance = None if self.oracle_sets_relevance else (weighed.states, weights)
            solution = replace(solution_from(generation, sample, budget), relevance=relevance)
            if source.is_cut_short and solution.status == "solved":
                solution = replace(solution, status="time_limit")
            export = AlpExport.of(solution, generation.master, listed, side, self.violation_budget)
            return replace(solution, formulation=export), generation
        has_every_row = self.oracle is not None or (source.is_complete and self.decisions is None)
        if source.is_cut_short:
            raise SolveError(
                f"the time sufficed for only {len(sample):,} states, which leave the LP unbounded; "
                "give more time, or use a smaller basis"
            )
        if self.budgets:
            doubt = "" if has_every_row else ", or else the states are too few to pin it down"
            raise SolveError(f"the LP is unbounded: no policy stays within the budget{doubt}")
        if has_every_row:
            raise SolveError("the LP is unbounded, so the optimal cost is infinite from some state")
        origin = "drawn" if can_draw_more else "given"
        raise SolveError(
            f"the LP is unbounded: the {len(sample):,} states {origin} do not pin down the "
            "weights, because the value can be raised without limit at states that they lead to. "
            "Spread more states more widely, with some near the start, or use a smaller basis"
        )

    def _generate(
        self,
        source: Source,
        sample: Sample,
        weighted: tuple[Sample, FloatArray],
        rng: np.random.Generator,
        budget: Budget,
    ) -> tuple[Generation, Sample | None, dict[str, Rows]]:
        """The finished loop, the sample if it lists the LP's rows, and the side rows by name."""
        model, (weighed, relevance) = self.model, weighted
        proves = source.is_complete and self.decisions is None
        if self.decisions is not None:
            sample = sample.with_random_actions(model, self.decisions, rng)
        if self.columns is not None or self.basis is None:
            shards = shards_of(sample, model, self.workers)
            choice = ColumnGeneration(
                model, self.criterion, self.basis, sample, weighted, proves, rng, budget, shards
            )
            return choice.run(self.columns or 1), sample, {}

        slacks = 0 if self.violation_budget is None else GROUPS
        problem: BellmanRows
        if self.budgets:
            sample = sample.with_all_actions(model)[0]
            problem = PricedRows(model, self.basis, self.criterion, self.budgets, sample)
        else:
            problem = BellmanRows(model, self.basis, self.criterion, slacks)
        side = side_rows(problem, sample, self.shapes)
        objective = source.objective(problem, weighed, relevance, budget)
        pilot, first_rows = pilot_rows(problem, sample, rng, relevance), None

        def scan() -> Scan:
            shards = shards_of(sample, model, self.workers)
            if self.budgets:  # This scan outlasts the LP's share of the time.
                return PricedScan(problem, sample, rng, proves, shards)
            return Scan(problem, sample, rng, proves, shards, budget)

        finder: RowFinder
        if self.oracle is not None:
            finder = Search(problem, self.oracle, budget)
            means = self.oracle.mean_features(self.basis) if self.oracle_sets_relevance else None
            if means is not None:
                objective = problem.objective_from(
                    np.tile(means / problem.periods, (problem.periods, 1))
                )
        elif self.violation_budget is not None:
            finder = smoothed = Smoothed(scan(), self.violation_budget)
            first_rows = smoothed.fixed_rows
        elif offers(model, "programs") and self.decisions is None:
            finder = MipScan(problem, sample, rng, budget)
        else:
            finder = scan()
        is_listed = not isinstance(finder, Search | MipScan)
        if side:
            finder = Constrained(finder, Rows.joined(list(side.values())))
        generation = Generation(Master(problem, objective, pilot, first_rows), finder, budget)
        generation.run()
        return generation, sample if is_listed else None, side
