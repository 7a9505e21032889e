"""The loop around every method: limits, learning curves, and the choice of what to return."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

import numpy as np

from lpadp.improvement.bases import zero_value
from lpadp.learning.pacing import Pacing
from lpadp.learning.task import SLOW_RUNS, DivergenceError, Starts, Task
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.kinds.sampled import SampledModel
from lpadp.mdp.model import Model
from lpadp.mdp.policy import Policy, ValueFunction
from lpadp.mdp.solution import Solution
from lpadp.runtime.arrays import FloatArray
from lpadp.runtime.errors import InputError, suggestion, whole_number
from lpadp.runtime.noise import generator
from lpadp.runtime.threads import serial_blas
from lpadp.runtime.time_limits import (
    Budget,
    OutOfTime,
    ProgressCallback,
    Status,
    seconds_since,
    within,
    working_seconds,
)
from lpadp.simulation.estimate import half_width
from lpadp.simulation.policies import greedy
from lpadp.simulation.replications import Replications, runs_compiled

USUAL_ITERATIONS = 100
_CHECKPOINT_GROWTH = 1.5
_COMPILED_STEPS, _PYTHON_STEPS = 4096, 512
_SCORE_SHARE, _FEWEST_RUNS, _FEWEST_STEPS = 0.04, 4, 16
"""Of a time limit, where the model's functions may be slow. Scoring ends at five times that."""
_GRACE_SECONDS = 0.3
_TOO_FEW_PATHS = (
    "the limit was too short to try enough paths, and the values diverged, so the policy is the "
    "best from before; give more time, or a smaller basis"
)
_NO_GAIN = (
    "the learned policy was measured to be worse than the one that learning began with, so the "
    "policy is that one, and only the values are learned; try more time or another basis"
)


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


def task_for(
    model: Model, generalises: bool, settings: Settings, begun: Budget | None = None
) -> Task:
    if not isinstance(model, Model):
        raise InputError(f"learning needs a model, not {model!r}")
    for name in settings.keys() - Settings.__annotations__.keys():
        raise InputError(f"unknown setting {name!r}; {suggestion(name, Settings.__annotations__)}")
    given: dict[str, Any] = {k: v for k, v in settings.items() if k != "iterations"}
    budget = Budget(given.pop("time_limit", None), given.pop("progress", None))
    return Task(model, generalises, begun or budget, **given)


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

    criterion: Criterion
    """What the values approximate. For average cost it is a discounted stand-in."""
    curve: tuple[Checkpoint, ...]
    """The policy's score and the cumulative cost or reward, at ever wider intervals."""
    chosen: Checkpoint
    """The last checkpoint, unless an earlier one was clearly better."""
    post_decision_value: ValueFunction | None = field(default=None, metadata={"saved_as": "value"})
    """The value of the state after the decision, where the method learned one."""

    def details(self) -> list[str]:
        lines = [f"{self.iterations:,} iterations, {self.curve[-1].steps:,} simulated steps"]
        if self.chosen is not self.curve[-1]:
            lines.append(f"kept iteration {self.chosen.iterations:,}, as the last policy was worse")
        return lines


class _Judge:
    """Scores policies on common random numbers, and keeps the best and the latest."""

    def __init__(self, task: Task, pacing: Pacing) -> None:
        self._task, self._pacing, self._model = task, pacing, pacing.original
        self._shape: tuple[int, int] | None = None
        self.curve: list[Checkpoint] = []
        self._kept: list[tuple[FloatArray, Snapshot, Checkpoint]] = []
        self._start: tuple[FloatArray, Policy] | None = None
        self.seconds = 0.0
        """How long the last scoring took."""

    def _shape_for(self, policy: Policy) -> tuple[int, int]:
        """How many runs, and of what length."""
        model, affordable = self._model, self._pacing.steps_in(_SCORE_SHARE)
        fast = runs_compiled(model, policy)
        steps = _COMPILED_STEPS if fast else _PYTHON_STEPS
        if model.discount < 1:
            steps = min(steps, math.ceil(5 / (1 - model.discount)))
        count = 64 if fast and steps > _PYTHON_STEPS else 256
        count = SLOW_RUNS if isinstance(model, SampledModel) and model.is_slow else count
        steps = model.horizon or int(min(steps, max(affordable / 2 / _FEWEST_RUNS, _FEWEST_STEPS)))
        return int(min(count, max(affordable / steps, _FEWEST_RUNS))), steps

    def _costs(self, policy: Policy, count: int, steps: int) -> FloatArray:
        model = self._model
        rng = generator(self._task.seed, "learning curve")
        runs = Replications(model, policy, rng, count, model.discount)
        while runs.t < steps:
            runs.advance(steps)
        if model.horizon is not None:
            return runs.costs + model.sign * model.discount**steps * model.terminal(runs.states)
        return runs.costs / (steps if model.criterion.kind == "average" else 1)

    def _measured(self, policy: Policy) -> FloatArray | None:
        """None if it takes too long, as when a policy runs away to ever new states."""
        self._shape = self._shape or self._shape_for(policy)
        foreseen = math.prod(self._shape) * self._pacing.step_seconds
        allowed = Budget(max(5 * _SCORE_SHARE * self._task.budget.limit, 2 * foreseen))
        try:
            with within(allowed, _GRACE_SECONDS):
                return self._costs(policy, *self._shape)
        except OutOfTime:
            if not self._kept:
                self._shape, self._pacing.step_seconds = None, 16 * self._pacing.step_seconds
            return None

    def score(self, snapshot: Snapshot, iterations: int) -> None:
        task, sign = self._task, self._model.sign
        if self._kept and self.seconds < _SCORE_SHARE * task.budget.limit / 4:
            self._lengthen()
        began = task.budget.elapsed
        if (costs := self._measured(snapshot.policy)) is None:
            return
        final, width = sign * float(costs.mean()), half_width(costs)
        point = Checkpoint(iterations, task.steps, began, final, width, sign * task.spent)
        self.curve.append(point)
        latest = costs, snapshot, point
        self._kept = [min([latest, *self._kept], key=lambda each: each[0].mean()), latest]
        self.seconds = task.budget.elapsed - began
        task.budget.note("rough figure at each checkpoint", final)
        task.budget.report("Learning", f"{task.steps:,} steps, about {final:.5g}")

    def _lengthen(self) -> None:
        """Scoring was quicker than foreseen. Score the best so far again, on more steps."""
        (_, best, point), short = self._kept[0], self._shape
        assert short is not None
        self._pacing.step_seconds = max(self.seconds, 1e-6) / math.prod(short)
        self._shape = self._shape_for(best.policy) if self._pacing.is_active else short
        if (
            math.prod(self._shape) < 2 * math.prod(short)
            or (costs := self._measured(best.policy)) is None
        ):
            self._shape = short
        else:
            self._kept = [(costs, best, point)] * 2
            if self._start is not None:
                self.compare_with(self._start[1])

    def compare_with(self, start: Policy) -> None:
        """Score the policy that learning began with."""
        self._start = None
        costs = self._measured(start)
        if costs is not None:
            self._start = costs, start

    def winner(self) -> tuple[Snapshot, Checkpoint]:
        return self._leader()[1:]

    def _leader(self) -> tuple[FloatArray, Snapshot, Checkpoint]:
        best, latest = self._kept
        return best if _is_worse(latest[0], best[0]) else latest

    def better_start(self) -> Policy | None:
        """The policy that learning began with, if the winner is worse."""
        if self._start is None or not _is_worse(self._leader()[0], self._start[0]):
            return None
        return self._start[1]


def _is_worse(costs: FloatArray, others: FloatArray) -> bool:
    """A few runs cannot show much, so there a loss counts from half of the usual margin."""
    loss = costs - others
    return bool(loss.mean() > half_width(loss) / (2 if len(loss) < SLOW_RUNS else 1))


def train(
    task: Task,
    method: str,
    iterate: Callable[[], None],
    snapshot: Callable[[], Snapshot],
    settings: Settings,
    *,
    start: Snapshot | None = None,
    rivals: Sequence[Snapshot] = (),
    adopt: Callable[[Snapshot], None] = lambda leader: None,
    judged_by: Pacing | None = None,
) -> LearnedSolution:
    """Iterate until a limit, scoring the policy at ever wider intervals.

    `start` is what the method knows before it learns, by default nothing, so that it is myopic.
    `rivals` take its place and are scored first. `adopt` hears of the leader after each scoring.
    No method here can tell that it has converged, so the status always names the limit.
    """
    pacing, budget, wanted = judged_by or task.pacing, task.budget, settings.get("iterations")
    limit = USUAL_ITERATIONS if budget.is_unlimited else math.inf
    limit = limit if wanted is None else whole_number("iterations", wanted)
    judge, done, due = _Judge(task, pacing), 0, 1.0
    status: Status = "iteration_limit"
    notes: list[str] = []

    def first() -> Snapshot:
        nothing = zero_value(pacing.original)
        return start or Snapshot(nothing, greedy(pacing.model, nothing))

    def score(candidate: Snapshot) -> None:
        is_first = not judge.curve
        judge.score(candidate, done)
        if judge.curve:
            if is_first and not rivals and (start is None or start.policy is not candidate.policy):
                judge.compare_with(first().policy)
            adopt(judge.winner()[0])

    def learn() -> None:
        nonlocal done, due
        while done < limit:
            began = working_seconds()
            iterate()
            task.took(seconds := seconds_since(began))
            done, task.iteration = done + 1, done + 2
            if done < limit and budget.remaining <= judge.seconds + seconds * pacing.is_active:
                raise OutOfTime
            if due <= done < limit:
                score(snapshot())
                due = _CHECKPOINT_GROWTH * done

    # Overflow is divergence, which the task's checks report.
    with serial_blas(), np.errstate(over="ignore", invalid="ignore"):
        try:
            with within(budget, _GRACE_SECONDS):
                for rival in rivals:
                    score(rival)
                    if not judge.curve:  # Another rival could lead only because this one is slow.
                        raise OutOfTime
                try:
                    learn()
                except OutOfTime:
                    status = "time_limit"
                if not judge.curve or judge.curve[-1].steps < task.steps:
                    score(snapshot())
        except OutOfTime:
            status = "time_limit"
        except DivergenceError:
            if task.paths == task.runs:
                raise
            status, notes = "time_limit", [_TOO_FEW_PATHS]
        except KeyboardInterrupt:  # The stores may be half updated, so no more is scored.
            if not judge.curve:
                raise
            status = "interrupted"
    if judge.curve:
        (result, chosen), better = judge.winner(), judge.better_start()
        notes += [_NO_GAIN] * (better is not None)
        result = result._replace(policy=better or result.policy)
    else:
        result, done = rivals[0] if rivals else first(), 0
        chosen = Checkpoint(0, task.steps, budget.elapsed, math.nan, math.inf, math.nan)
    model = pacing.original
    return LearnedSolution(
        model=model,
        method=method,
        status=status if judge.curve else "time_limit",
        seconds=budget.elapsed,
        iterations=done,
        criterion=(
            Criterion.of(task.discount, model.horizon) if task.discount < 1 else model.criterion
        ),
        curve=tuple(judge.curve or [chosen]),
        chosen=chosen,
        notes=tuple(
            notes
            if notes or done or status == "interrupted"
            else [budget.too_short(model.is_compiled)]
        ),
        history=budget.trace("rough figure at each checkpoint"),
        **result._replace(policy=pacing.handed_over(result.policy))._asdict(),
    )
