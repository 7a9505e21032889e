"""The loop around every method: limits, learning curves, and the choice of what to return."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import numpy as np

from lpadp.learning.task import SLOW_RUNS, Starts, Task
from lpadp.mdp.arrays import FloatArray
from lpadp.mdp.budget import Budget, OutOfTime, ProgressCallback
from lpadp.mdp.errors import InputError, suggestion, whole_number
from lpadp.mdp.interrupts import watching
from lpadp.mdp.model import Model
from lpadp.mdp.noise import generator
from lpadp.mdp.parallel import serial_blas
from lpadp.mdp.policy import Policy, ValueFunction
from lpadp.mdp.sampled import SampledModel
from lpadp.mdp.solution import Solution, Status
from lpadp.simulation.estimate import half_width
from lpadp.simulation.replications import Replications, runs_compiled

USUAL_ITERATIONS = 100
_CHECKPOINT_GROWTH = 1.5
_COMPILED_STEPS, _PYTHON_STEPS = 4096, 512


class Settings(TypedDict, total=False):
    """What every method takes. An iteration simulates `runs` paths of `length` steps."""

    iterations: int | None
    """By default 100, or as many as fit in the time limit if there is one."""
    runs: int | None
    length: int | None
    starts: Starts | None
    """Where paths begin: states, a sampler, or "start"."""
    discount: float | None
    """Learn a discounted stand-in, as is always done for average cost."""
    time_limit: float | None
    seed: int
    progress: ProgressCallback | None


def task_for(model: Model, generalises: bool, settings: Settings) -> Task:
    if not isinstance(model, Model):
        raise InputError(f"learning needs a model, not {model!r}")
    for name in settings.keys() - Settings.__annotations__.keys():
        raise InputError(f"unknown setting {name!r}; {suggestion(name, Settings.__annotations__)}")
    given: dict[str, Any] = {k: v for k, v in settings.items() if k != "iterations"}
    budget = Budget(given.pop("time_limit", None), given.pop("progress", None))
    return Task(model, generalises, budget, **given)


class Snapshot(NamedTuple):
    """What has been learned so far, safe from further training."""

    value: ValueFunction
    policy: Policy
    weights: FloatArray | None = None
    post_decision_value: ValueFunction | None = None


class Checkpoint(NamedTuple):
    """A point on the learning curves, in the user's sense."""

    iterations: int
    steps: int
    seconds: float
    final: float
    """What the policy of that moment achieves in a short simulation, without exploring."""
    half_width: float
    cumulative: float
    """The sum of all that was paid or earned while learning."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LearnedSolution(Solution):
    """A learned policy, with the course of its learning."""

    curve: tuple[Checkpoint, ...]
    """The policy's score and the cumulative cost or reward, at ever wider intervals."""
    chosen: Checkpoint
    """The last checkpoint, unless an earlier one was clearly better."""
    post_decision_value: ValueFunction | None = None
    """The value of the state after the decision, where the method learned one."""

    def describe(self) -> list[str]:
        lines = [f"{self.iterations:,} iterations, {self.curve[-1].steps:,} simulated steps"]
        if self.chosen is not self.curve[-1]:
            lines.append(f"kept iteration {self.chosen.iterations:,}, as the last policy was worse")
        return lines


class _Judge:
    """Scores policies on common random numbers, and keeps the best and the latest."""

    def __init__(self, task: Task, model: Model) -> None:
        self._task, self._model = task, model
        self._shape: tuple[int, int] | None = None
        self.curve: list[Checkpoint] = []
        self._kept: list[tuple[FloatArray, Snapshot, Checkpoint]] = []
        self.seconds = 0.0
        """How long the last scoring took."""

    def _costs(self, policy: Policy) -> FloatArray:
        model = self._model
        if self._shape is None:
            fast = runs_compiled(model, policy)
            steps = _COMPILED_STEPS if fast else _PYTHON_STEPS
            if model.discount < 1:
                steps = min(steps, math.ceil(5 / (1 - model.discount)))
            count = 64 if fast and steps > _PYTHON_STEPS else 256
            is_slow = isinstance(model, SampledModel) and model.is_slow
            self._shape = SLOW_RUNS if is_slow else count, model.horizon or steps
        count, steps = self._shape
        rng = generator(self._task.seed, "learning curve")
        runs = Replications(model, policy, rng, count, model.discount)
        while runs.t < steps:
            runs.advance(steps)
        if model.horizon is not None:
            return runs.costs + model.sign * model.discount**steps * model.terminal(runs.states)
        return runs.costs / (steps if model.criterion.kind == "average" else 1)

    def score(self, snapshot: Snapshot, iterations: int) -> None:
        task, sign, began = self._task, self._model.sign, self._task.budget.elapsed
        costs = self._costs(snapshot.policy)
        final, width = sign * float(costs.mean()), half_width(costs)
        point = Checkpoint(iterations, task.steps, began, final, width, sign * task.spent)
        self.curve.append(point)
        latest = costs, snapshot, point
        self._kept = [min([latest, *self._kept], key=lambda each: each[0].mean()), latest]
        self.seconds = task.budget.elapsed - began
        task.budget.note("rough figure at each checkpoint", final)
        task.budget.report("Learning", f"{task.steps:,} steps, about {final:.5g}")

    def winner(self) -> tuple[Snapshot, Checkpoint]:
        best, latest = self._kept
        loss = latest[0] - best[0]
        return (best if loss.mean() > half_width(loss) else latest)[1:]


@watching()
def train(
    task: Task,
    method: str,
    iterate: Callable[[], None],
    snapshot: Callable[[], Snapshot],
    settings: Settings,
    *,
    rivals: Sequence[Snapshot] = (),
    adopt: Callable[[Snapshot], None] = lambda leader: None,
    judged_on: Model | None = None,
) -> LearnedSolution:
    """Iterate until a limit, scoring the policy at ever wider intervals.

    `rivals` are scored first, and `adopt` hears of the leader after each scoring. No method here
    can tell that it has converged, so the status always names the limit.
    """
    model, budget, wanted = judged_on or task.model, task.budget, settings.get("iterations")
    limit = USUAL_ITERATIONS if budget.is_unlimited else math.inf
    limit = limit if wanted is None else whole_number("iterations", wanted)
    judge, done, due = _Judge(task, model), 0, 1.0
    status: Status = "iteration_limit"

    def score(candidate: Snapshot) -> None:
        judge.score(candidate, done)
        adopt(judge.winner()[0])

    # Overflow is divergence, which the task's checks report.
    with serial_blas(), np.errstate(over="ignore", invalid="ignore"):
        try:
            for rival in rivals:
                score(rival)
            try:
                while done < limit:
                    iterate()
                    done, task.iteration = done + 1, done + 2
                    if done < limit and budget.remaining <= judge.seconds:
                        raise OutOfTime
                    if due <= done < limit:
                        score(snapshot())
                        due = _CHECKPOINT_GROWTH * done
            except OutOfTime:
                status = "time_limit"
            if not judge.curve or judge.curve[-1].steps < task.steps:
                score(snapshot())
        except KeyboardInterrupt:  # The stores may be half updated, so no more is scored.
            status = "interrupted"
    if not judge.curve:
        raise KeyboardInterrupt
    result, chosen = judge.winner()
    return LearnedSolution(
        model=model,
        method=method,
        status=status,
        seconds=budget.elapsed,
        iterations=done,
        curve=tuple(judge.curve),
        chosen=chosen,
        history=budget.trace("rough figure at each checkpoint"),
        **result._asdict(),
    )
