"""The loop around every method: limits, learning curves, and the choice of what to return."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lpadp.learning.task import SLOW_RUNS, DivergenceError, Pacing, Task
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.policy import Policy, ValueFunction
from lpadp.mdp.solution import Solution
from lpadp.runtime.arrays import FloatArray
from lpadp.runtime.threads import serial_blas
from lpadp.runtime.time_limits import (
    Budget,
    Ending,
    OutOfTime,
    seconds_since,
    until_stopped,
    within,
    working_seconds,
)
from lpadp.simulation.choosing import Difference, PairedRuns
from lpadp.simulation.estimate import half_width
from lpadp.simulation.policies import greedy, zero_value
from lpadp.simulation.replications import runs_compiled

_CHECKPOINT_GROWTH = 1.5
_COMPILED_STEPS, _PYTHON_STEPS = 4096, 512
_SCORE_SHARE = 0.04
"""Of a time limit, where the model's functions may be slow. Scoring ends at five times that."""
_FEWEST_RUNS = 4
_FEWEST_STEPS = 16
_SCORE = "rough figure at each checkpoint"
_GRACE_SECONDS = 0.3
_TOO_FEW_STEPS = (
    "the limit was too short to try enough steps, and the values diverged, so the policy is the "
    "best from before; give more time, or a smaller basis"
)
_NO_GAIN = (
    "the learned policy was measured to be worse than the one that learning began with, so the "
    "policy is that one, and only the values are learned; try more time or another basis"
)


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
    """A learned policy, with its learning curves."""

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


class _Scored(NamedTuple):
    costs: FloatArray
    snapshot: Snapshot
    checkpoint: Checkpoint


class _Scorer:
    """Scores policies on common random numbers, and keeps the best and the latest."""

    def __init__(self, task: Task, pacing: Pacing) -> None:
        self._task, self._pacing, self._model = task, pacing, pacing.original
        self._runs: PairedRuns | None = None
        self._best: _Scored
        self._latest: _Scored
        self._first: tuple[FloatArray, Policy] | None = None
        self.curve: list[Checkpoint] = []
        self.seconds = 0.0
        """How long the last scoring took."""

    def _runs_for(self, policy: Policy) -> PairedRuns:
        model, affordable = self._model, self._pacing.steps_in(_SCORE_SHARE)
        fast = runs_compiled(model, policy)
        steps = _COMPILED_STEPS if fast else _PYTHON_STEPS
        if model.discount < 1:
            steps = min(steps, math.ceil(5 / (1 - model.discount)))
        count = 64 if fast and steps > _PYTHON_STEPS else 256
        count = SLOW_RUNS if model.is_slow else count
        steps = model.horizon or int(min(steps, max(affordable / 2 / _FEWEST_RUNS, _FEWEST_STEPS)))
        count = int(min(count, max(affordable / steps, _FEWEST_RUNS)))
        return PairedRuns(model, count, steps, seed=self._task.seed, purpose="learning curve")

    def _costs(self, policy: Policy, runs: PairedRuns) -> FloatArray | None:
        """None if it takes too long, as when a policy runs away to ever new states."""
        foreseen = runs.runs * runs.steps * self._pacing.step_seconds
        allowed = Budget(max(5 * _SCORE_SHARE * self._task.budget.limit, 2 * foreseen))
        with contextlib.suppress(OutOfTime), within(allowed, _GRACE_SECONDS):
            return runs.costs(policy)
        return None

    def score(self, snapshot: Snapshot) -> None:
        """Add a checkpoint to the curve, unless the policy is too slow to score."""
        task, sign = self._task, self._model.sign
        if self.curve and self.seconds < _SCORE_SHARE * task.budget.limit / 4:
            self._lengthen()
        began, runs = task.budget.elapsed, self._runs or self._runs_for(snapshot.policy)
        if (costs := self._costs(snapshot.policy, runs)) is None:
            if not self.curve:
                self._pacing.step_seconds *= 16
            return
        final, width = sign * float(costs.mean()), half_width(costs)
        point = Checkpoint(task.iteration - 1, task.steps, began, final, width, sign * task.spent)
        self._runs, self._latest = runs, _Scored(costs, snapshot, point)
        if not self.curve or costs.mean() <= self._best.costs.mean():
            self._best = self._latest
        self.curve.append(point)
        self.seconds = task.budget.elapsed - began
        task.budget.note(_SCORE, final)
        task.budget.report("Learning", f"{task.steps:,} steps, about {final:.5g}")

    def _lengthen(self) -> None:
        """Scoring was quicker than foreseen. Score the best so far again, on more steps."""
        assert self._runs is not None
        policy, work = self._best.snapshot.policy, self._runs.runs * self._runs.steps
        self._pacing.step_seconds = max(self.seconds, 1e-6) / work
        longer = self._runs_for(policy) if self._pacing.is_active else self._runs
        if longer.runs * longer.steps < 2 * work or (costs := self._costs(policy, longer)) is None:
            return
        self._runs = longer
        self._best = self._latest = self._best._replace(costs=costs)
        if self._first is not None:
            self.score_first(self._first[1])

    def score_first(self, policy: Policy) -> None:
        """Score the policy that learning began with, which is no checkpoint."""
        assert self._runs is not None
        self._first = None  # Should this be stopped, costs from other runs must not remain.
        if (costs := self._costs(policy, self._runs)) is not None:
            self._first = costs, policy

    @property
    def incumbent(self) -> _Scored:
        """The latest, unless it is clearly worse than the best."""
        return self._best if _is_worse(self._latest.costs, self._best.costs) else self._latest

    def better_first(self) -> Policy | None:
        """The policy that learning began with, if the incumbent is clearly worse."""
        if self._first is None:
            return None
        costs, policy = self._first
        return policy if _is_worse(self.incumbent.costs, costs) else None


def _is_worse(costs: FloatArray, others: FloatArray) -> bool:
    """A few runs cannot show much, so there a loss counts from half of the usual margin."""
    loss = Difference.between(costs, others)
    return loss.mean > loss.half_width / (2 if loss.runs < SLOW_RUNS else 1)


def _checkpoints(
    task: Task, iterate: Callable[[], object], scorer: _Scorer, is_paced: bool
) -> Iterator[None]:
    """Iterate until a limit, and pause at ever wider intervals."""
    due = 1.0
    while (done := task.iteration) <= task.most_iterations:
        began = working_seconds()
        iterate()
        task.took(seconds := seconds_since(began))
        task.iteration += 1
        if done == task.most_iterations:
            return
        if task.budget.remaining <= scorer.seconds + (seconds if is_paced else 0):
            raise OutOfTime
        if done >= due:
            yield
            due = _CHECKPOINT_GROWTH * done


def train(
    task: Task,
    method: str,
    iterate: Callable[[], object],
    snapshot: Callable[[], Snapshot],
    *,
    start: Snapshot | None = None,
    rivals: Sequence[Snapshot] = (),
    adopt: Callable[[Snapshot], None] = lambda incumbent: None,
    scored_on: Task | None = None,
) -> LearnedSolution:
    """Call `iterate` until a limit of the task, and score a `snapshot` at ever wider intervals.

    `start` is what the method knows before it learns, by default nothing, so that it is myopic.
    `rivals` take its place and are scored first. `adopt` hears of the incumbent after each scoring.
    `scored_on` has the model that the policies are for, if they are learned on another.
    No method here can tell that it has converged, so the status always names the limit.
    """
    pacing, budget = (scored_on or task).pacing, task.budget
    scorer, notes = _Scorer(task, pacing), list[str]()

    def first() -> Snapshot:
        nothing = zero_value(pacing.original)
        return start or Snapshot(nothing, greedy(pacing.model, nothing))

    def score(candidate: Snapshot) -> None:
        is_first = not scorer.curve
        scorer.score(candidate)
        if scorer.curve:
            if is_first and not rivals and (start is None or start.policy is not candidate.policy):
                scorer.score_first(first().policy)
            adopt(scorer.incumbent.snapshot)

    def learn(ending: Ending) -> None:
        ending.status = "iteration_limit"
        for rival in rivals:
            score(rival)
            if not scorer.curve:  # Another rival could lead only because this one is slow.
                raise OutOfTime
        try:
            for _ in _checkpoints(task, iterate, scorer, pacing.is_active):
                score(snapshot())
        except OutOfTime:  # After Ctrl-C the stores may be half updated, so then no more is scored.
            ending.status = "time_limit"
        if not scorer.curve or scorer.curve[-1].steps < task.steps:
            score(snapshot())

    # Overflow is divergence, which the task's checks report.
    with serial_blas(), np.errstate(over="ignore", invalid="ignore"):
        try:
            with until_stopped(lambda: scorer.curve) as ending, within(budget, _GRACE_SECONDS):
                learn(ending)
        except DivergenceError:
            if not task.is_cut_down:
                raise
            ending.status = "time_limit"
            notes.append(_TOO_FEW_STEPS)
    if scorer.curve:
        _, result, chosen = scorer.incumbent
        if (better := scorer.better_first()) is not None:
            result = result._replace(policy=better)
            notes.append(_NO_GAIN)
    else:
        result, ending.status = rivals[0] if rivals else first(), "time_limit"
        chosen = Checkpoint(0, task.steps, budget.elapsed, math.nan, math.inf, math.nan)
    model, iterations = pacing.original, task.iteration - 1 if scorer.curve else 0
    if not (notes or iterations or ending.status == "interrupted"):
        notes.append(budget.too_short(model.is_compiled))
    is_discounted = task.discount < 1
    return LearnedSolution(
        model=model,
        method=method,
        status=ending.status,
        seconds=budget.elapsed,
        iterations=iterations,
        criterion=Criterion.of(task.discount, model.horizon) if is_discounted else model.criterion,
        curve=tuple(scorer.curve or [chosen]),
        chosen=chosen,
        notes=tuple(notes),
        history=budget.trace(_SCORE),
        **result._replace(policy=pacing.handed_over(result.policy))._asdict(),
    )
