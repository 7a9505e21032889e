"""Measure policies by simulation."""

from collections.abc import Sequence
from dataclasses import replace

from lpadp.mdp.budget import Budget, OutOfTime, ProgressCallback
from lpadp.mdp.engines import AnyExecutor
from lpadp.mdp.errors import positive_number, whole_number
from lpadp.mdp.interrupts import watching
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.noise import generator
from lpadp.mdp.policy import AnyPolicy
from lpadp.mdp.spending import CostLike, SecondCost
from lpadp.mdp.workers import Workers, workers_for
from lpadp.simulation.episodes import Episodes
from lpadp.simulation.estimate import Estimate
from lpadp.simulation.long_run import LongRun
from lpadp.simulation.replications import runs_compiled
from lpadp.simulation.shared import Simulation

DEFAULT_SECONDS = 300.0
DEFAULT_STEPS = 2**34
_REPLICATIONS = 64
_PYTHON_REPLICATIONS = 512
"""A call to Python costs as much as a thousand steps, so each serves more runs."""

Measurement = LongRun | Episodes


def measurements(
    model: Model,
    policies: Sequence[AnyPolicy],
    precision: float,
    seed: int,
    purpose: str = "evaluation",
    cost: SecondCost | None = None,
    workers: Workers | None = None,
) -> list[Measurement]:
    """One for each policy, not yet run, on common random numbers.

    Methods that choose among policies pass a `purpose` of their own, which keeps their random
    numbers out of any evaluation.
    """
    require_model(model)
    precision = positive_number("precision", precision, below=1)
    simulations = [Simulation(model, policy, cost, workers).sent_ahead() for policy in policies]
    if model.criterion.kind != "average":
        return [Episodes(each, generator(seed, purpose), precision) for each in simulations]
    compiled = cost is None and all(runs_compiled(model, policy) for policy in policies)
    count = _REPLICATIONS if compiled else _PYTHON_REPLICATIONS
    return [LongRun(each, generator(seed, purpose), count, precision) for each in simulations]


def measure(
    measurement: Measurement, budget: Budget, max_steps: int, name: str, least_length: int = 0
) -> Estimate:
    """Extend a measurement until it converges, a limit is reached or the user interrupts."""
    try:
        while not measurement.estimate.converged or measurement.length < least_length:
            for _ in measurement.extend():
                if budget.spent or measurement.steps > max_steps:
                    return measurement.estimate
            budget.report(f"Simulating {name}", f"{measurement.steps:,} steps")
            if measurement.estimate.stable is False:
                break
    except OutOfTime:  # The workers did not answer in time.
        pass
    except KeyboardInterrupt:
        return replace(measurement.estimate, interrupted=True)
    return measurement.estimate


@watching()
def evaluate(
    model: Model,
    policy: AnyPolicy,
    precision: float = 0.01,
    seed: int = 0,
    *,
    cost: CostLike | None = None,
    time_limit: float | None = DEFAULT_SECONDS,
    max_steps: int = DEFAULT_STEPS,
    executor: "AnyExecutor | None" = None,
    progress: ProgressCallback | None = None,
) -> Estimate:
    """Simulate `policy` from the start state until half_width ≤ precision × |mean|.

    A plain function is called with a batch of states (n, d), one for each replication, and with
    `t=` if the model has a horizon and the function takes it. At a limit or on Ctrl-C, the
    estimate so far is returned with `converged` False.

    `cost` measures a second cost in place of the model's own, as `CostBudget` states one.
    `executor` shares the replications among its workers, with no effect on the result.
    """
    budget, max_steps = Budget(time_limit, progress), whole_number("max_steps", max_steps)
    second = None if cost is None else SecondCost(model, cost)
    workers = workers_for(executor, model, budget)
    (measurement,) = measurements(model, [policy], precision, seed, cost=second, workers=workers)
    return measure(measurement, budget, max_steps, "the policy")
