"""Measure policies: exactly where their states can be listed, and otherwise by simulation."""

import math
from collections.abc import Sequence
from dataclasses import replace

from lpadp.exact.evaluate import MOST_STATES, listed_figure
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.policy import AnyPolicy
from lpadp.mdp.second_costs import CostLike, SecondCost
from lpadp.runtime.errors import positive_number, whole_number
from lpadp.runtime.executors import AnyExecutor
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget, ProgressCallback, deadline, until_stopped
from lpadp.runtime.workers import Workers, workers_for
from lpadp.simulation.estimate import CTRL_C, NO_LIMIT, Estimate, undecided, unstable
from lpadp.simulation.measurement import Episodes, LongRun, Measurement
from lpadp.simulation.replications import runs_compiled
from lpadp.simulation.shared_runs import FULL_BATCH, Simulation

DEFAULT_SECONDS = 300.0
DEFAULT_STEPS = 2**34
_REPLICATIONS = 64
_FIRST_LISTING_SECONDS = 10.0
"""Simulation may be far quicker than a list, so it gets its turn after this long."""


def measurements(
    model: Model,
    policies: Sequence[AnyPolicy],
    precision: float,
    seed: int,
    purpose: str = "evaluation",
    cost: SecondCost | None = None,
    workers: Workers | None = None,
    budget: Budget | None = None,
) -> list[Measurement]:
    """One for each policy, not yet run, on common random numbers.

    Methods that choose among policies pass a `purpose` of their own, which keeps their random
    numbers out of any evaluation, and spares the search for late costs and rare outcomes. Slow
    policies begin with as few runs as fit in `budget`.
    """
    require_model(model)
    precision = positive_number("precision", precision, below=1)
    simulations = [Simulation(model, each, cost, workers, budget) for each in policies]
    careful = purpose == "evaluation"
    if model.criterion.kind != "average":
        return [Episodes(s, generator(seed, purpose), precision, careful) for s in simulations]
    compiled = cost is None and all(runs_compiled(model, policy) for policy in policies)
    count = _REPLICATIONS if compiled else FULL_BATCH
    return [LongRun(s, generator(seed, purpose), precision, careful, count) for s in simulations]


class Evaluation:
    """One policy's measurement, which can be taken further within its limits."""

    def __init__(
        self,
        measurement: Measurement,
        name: str,
        exact: bool,
        time_limit: float | None,
        max_steps: int,
        progress: ProgressCallback | None,
    ) -> None:
        self.measurement, self._name, self._progress = measurement, name, progress
        self._seconds, self._max_steps = Budget(time_limit).limit, max_steps
        self._lists_first = self._lists_again = exact
        self.listed: Estimate | None = None
        """The figure, if it is known without simulation."""
        self.interrupted = False

    @property
    def estimate(self) -> Estimate:
        estimate = self.listed or self.measurement.estimate
        if self.interrupted:
            reason = CTRL_C if estimate.stable is None else ""
            return replace(estimate, interrupted=True, reason=reason)
        return estimate

    def run(self, least_length: int = 0) -> None:
        """Until it converges, a limit is reached or the user interrupts."""
        if self.listed is not None or self._seconds <= 0:
            return
        simulation = self.measurement.simulation
        simulation.budget = budget = Budget(self._seconds, self._progress)
        if simulation.workers is not None:
            simulation.workers.budget = budget
        with deadline(budget, grace=0) as limit, until_stopped() as ending:
            if self._lists_first:
                self._lists_first = False
                self._list(budget.remaining / 3, None, _FIRST_LISTING_SECONDS)
            if self.listed is None:
                self._simulate(budget, least_length)
        self.interrupted = ending.status == "interrupted" and not limit.has_struck
        self._seconds = budget.remaining

    def _list(self, seconds: float, most_states: int | None, listing_seconds: float) -> None:
        simulation = self.measurement.simulation
        model, policy, share = simulation.model, simulation.policy, Budget(seconds + 1e-9)
        figure = listed_figure(
            model, policy, share, most_states, simulation.cost, listing_seconds=listing_seconds
        )
        if figure is None:
            return
        if math.isnan(figure.mean):
            self.listed = undecided(0, NO_LIMIT)
        elif math.isinf(figure.mean):
            self.listed = unstable(figure.mean, 0)
        elif figure.allowance <= self.measurement.precision * abs(figure.mean):
            self.listed = Estimate(figure.mean + 0.0, figure.allowance)

    def _is_listed_after_all(self, budget: Budget) -> bool:
        """Where simulation does badly, a longer list is worth its time."""
        if self._lists_again and budget.limit > _FIRST_LISTING_SECONDS:
            self._lists_again = False
            self._list(budget.remaining / 2, MOST_STATES, math.inf)
        return self.listed is not None

    def _simulate(self, budget: Budget, least_length: int) -> None:
        run = self.measurement
        while not run.estimate.converged or run.length < least_length:
            for _ in run.extend():
                budget.check()
                if run.steps > self._max_steps:
                    return
                if budget.has_used(1 / 4) and self._is_listed_after_all(budget):
                    return
            budget.report(f"Simulating {self._name}", f"{run.steps:,} steps")
            is_over = run.estimate.stable is False or run.is_hopeless(self._max_steps)
            if is_over or run.awaits_rare_outcomes:
                is_over |= self._is_listed_after_all(budget)
            if is_over:
                return


def evaluate(
    model: Model,
    policy: AnyPolicy,
    precision: float = 0.01,
    seed: int = 0,
    *,
    cost: CostLike | None = None,
    exact: bool = True,
    time_limit: float | None = DEFAULT_SECONDS,
    max_steps: int = DEFAULT_STEPS,
    executor: "AnyExecutor | None" = None,
    progress: ProgressCallback | None = None,
) -> Estimate:
    """The cost or reward of `policy` from the start state.

    It is exact where the states that the policy reaches can be listed in the time. Otherwise, or
    with `exact=False`, it is simulated until half_width ≤ precision × |mean|. At a limit or on
    Ctrl-C, the estimate so far is returned with `converged` False.

    A plain function is called with batches of states (n, d), and with `t=` if the model has a
    horizon and the function takes it.

    `cost` measures a second cost in place of the model's own, as `CostBudget` states one.
    `executor` shares the replications among its workers, with no effect on the result.
    """
    budget, max_steps = Budget(time_limit), whole_number("max_steps", max_steps)
    with deadline(Budget(None)):
        second = None if cost is None else SecondCost(model, cost)
        workers = workers_for(executor, model, budget)
        (run,) = measurements(model, [policy], precision, seed, cost=second, workers=workers)
        seconds = budget.remaining + 1e-9
        evaluation = Evaluation(run, "the policy", exact, seconds, max_steps, progress)
        evaluation.run()
    return evaluation.estimate
