"""A policy's replications, in batches that suit its speed, and shared among any workers.

A run's random numbers depend on its key and the time alone. So neither the split nor the length
of a round, both of which follow the clock, has any effect on a result.
"""

import contextlib
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy, CompiledPolicy, is_stateless, remembers
from lpadp.mdp.second_costs import SecondCost
from lpadp.runtime.arrays import IntArray
from lpadp.runtime.time_limits import Budget, OutOfTime, seconds_since, working_seconds
from lpadp.runtime.workers import Workers
from lpadp.simulation.replications import Observations, Replications, RunState, runs_compiled
from lpadp.simulation.samplers import observe

LEAST_SECONDS = 0.03
"""A task costs some milliseconds, so none gets less work than this."""
_MOST_SECONDS = 0.5
"""A running task cannot be cancelled, so none gets more."""
_PYTHON_GRAIN = 16
"""BLAS rounds the last rows of a batch differently, unless their number is a multiple of this."""
FULL_BATCH = 512
"""A call to Python costs as much as a thousand steps, so each serves this many runs."""
_TIMED_STEPS = 24
_QUICK_STEP_SECONDS = 0.002


def _can_be_split(model: Model, policy: AnyPolicy) -> bool:
    """A Python function may keep a state, such as a generator, which copies would repeat."""
    if isinstance(policy, CompiledPolicy):  # Outside kernels, it may draw from its own generator.
        return runs_compiled(model, policy)
    return is_stateless(policy) and not remembers(policy)


class Simulation:
    """The source of one policy's replications, which learns how long their steps take."""

    def __init__(
        self,
        model: Model,
        policy: AnyPolicy,
        cost: SecondCost | None = None,
        workers: Workers | None = None,
        budget: Budget | None = None,
    ) -> None:
        self.model, self.policy, self.cost = model, policy, cost
        self.budget, self.batch = budget or Budget(None), FULL_BATCH
        self.workers = workers if workers is not None and _can_be_split(model, policy) else None
        self._seconds, self._steps = 0.0, 0
        if self.workers is not None:  # What cannot be sent is refused before any long work.
            what = "the policy" if cost is None else "the policy or the second cost"
            self.held = self.workers.hold((model, policy, cost), what)

    def start(self, rng: np.random.Generator, count: int, discount: float = 1.0) -> Replications:
        if self.workers is None:
            return Replications(self.model, self.policy, rng, count, discount, cost=self.cost)
        return _Shared(self, self.workers, rng, count, discount)

    @property
    def calls_python(self) -> bool:
        is_compiled = self.model.is_compiled and runs_compiled(self.model, self.policy)
        return not is_compiled or self.cost is not None

    def fit_batch(self, steps: int) -> int:
        """Lower `batch` if that many runs could not take so many steps in a part of the time."""
        if self.budget.is_unlimited or not self.calls_python:
            return self.batch
        slots = 1 if self.workers is None else self.workers.slots
        allowed = max(slots * self.budget.remaining / (3 * steps), _QUICK_STEP_SECONDS)
        try:
            fewer, count, before = 1, 2, self._step_seconds(1)
            allowed = max(allowed, 2 * before)  # The time for a call is spent in any case.
            while count < self.batch:
                seconds = self._step_seconds(count)
                if seconds + 3 * count * (seconds - before) / (count - fewer) > allowed:
                    break
                fewer, count, before = count, 4 * count, seconds
        except OutOfTime:
            raise
        except Exception:  # The simulation itself names a real fault.
            return self.batch
        self.batch = count
        return count

    def _step_seconds(self, count: int) -> float:
        rng, budget, seconds = np.random.default_rng(count), self.budget, list[float]()
        runs = Replications(self.model, self.policy, rng, count, cost=self.cost)
        while runs.t < min(self.model.horizon or _TIMED_STEPS, _TIMED_STEPS):
            budget.check()
            began = working_seconds()
            runs.advance(runs.t + 1)
            seconds.append(working_seconds() - began)
            if len(seconds) > 1 and sum(seconds) > budget.remaining / 50:
                break
        later = sorted(seconds[len(seconds) // 2 :])  # States near the start may be in a cache.
        return later[len(later) // 2]

    @property
    def pace(self) -> float:
        """The seconds for a step of one run, or 0 until enough have been timed."""
        return self._seconds / self._steps if self._steps and self._seconds >= LEAST_SECONDS else 0

    def record(self, seconds: float, steps: int) -> None:
        if seconds >= _MOST_SECONDS / 4:  # Enough to go by, and more recent.
            self._seconds, self._steps = 0.0, 0
        self._seconds, self._steps = self._seconds + seconds, self._steps + steps


def _carry_on(
    subject: tuple[Model, AnyPolicy, SecondCost | None],
    snapshot: RunState,
    discount: float,
    until: int,
    times: IntArray,
) -> tuple[RunState, Observations | None, float]:
    """The task: advance some runs, observing at `times`. It also tells the seconds that it took."""
    (model, policy, cost), began, unused = subject, working_seconds(), np.random.default_rng(0)
    runs = Replications(model, policy, unused, len(snapshot.spent), discount, cost=cost)
    runs.restore(snapshot)
    seen = observe(runs, times, with_actions=True) if len(times) else None
    while runs.t < until:
        runs.advance(until)
    return runs.snapshot(), seen, seconds_since(began)


class _Shared(Replications):
    """Calls that are too short to be worth sending run here."""

    def __init__(
        self,
        simulation: Simulation,
        workers: Workers,
        rng: np.random.Generator,
        count: int,
        discount: float,
    ) -> None:
        model, policy, cost = simulation.model, simulation.policy, simulation.cost
        super().__init__(model, policy, rng, count, discount, cost=cost)
        self._simulation, self._workers = simulation, workers
        self._grain = 1 if cost is None and runs_compiled(model, policy) else _PYTHON_GRAIN

    def advance(self, until: int) -> None:
        pieces, reach = self._plan(until)
        if pieces:
            self._send(pieces, reach, np.zeros(0, np.int64))
        else:
            with self._timed():
                super().advance(until)

    def trace(self, times: IntArray) -> Observations:
        pieces, reach = self._plan(int(times[-1]))
        if not pieces or reach < times[0]:
            with self._timed():
                return super().trace(times)
        near = times[times <= reach]
        return Observations.joined(self._send(pieces, int(near[-1]), near), axis=0)

    def _plan(self, until: int) -> tuple[int, int]:
        """The number of tasks, which may be 0, and the time that they are to reach."""
        workers, count = self._workers, len(self.states)
        most = min(workers.slots, count // self._grain)
        if not workers.rounds:  # One step shows at once whether the workers can do the job.
            return most, min(until, self.t + 1)
        step_seconds = self._simulation.pace * count
        tasks = step_seconds * (until - self.t) / LEAST_SECONDS
        if tasks < 2 or not most:
            return 0, until
        pieces = min(most, int(tasks))
        return pieces, min(until, self.t + 1 + int(pieces * _MOST_SECONDS / step_seconds))

    def _send(self, pieces: int, until: int, times: IntArray) -> list[Any]:
        count, held = len(self.states), [self._simulation.held]
        edges = [count // self._grain * i // pieces * self._grain for i in range(pieces)]
        calls = [
            (held, (self.snapshot(slice(*ends)), self._discount, until, times))
            for ends in pairwise([*edges, count])
        ]
        snapshots, seen, seconds = zip(*self._workers.map(_carry_on, calls), strict=True)
        if self._workers.rounds > 1:  # The first is all overhead.
            self._simulation.record(sum(seconds), count * (until - self.t))
        self.restore(RunState.joined(snapshots))
        return list(seen)

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        began, t = working_seconds(), self.t
        yield
        self._simulation.record(seconds_since(began), len(self.states) * (self.t - t))
