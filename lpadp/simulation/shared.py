"""Replications that are shared among workers, each of which advances some of the runs.

A run's random numbers depend on its key and the time alone. So neither the split nor the length
of a round, both of which follow the clock, has any effect on a result.
"""

import contextlib
import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from lpadp.basis.value import StagedValue
from lpadp.mdp.arrays import IntArray
from lpadp.mdp.budget import Budget, CompileClock
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy, PolicyWithMemory
from lpadp.mdp.spending import SecondCost
from lpadp.mdp.workers import Held, Workers
from lpadp.simulation.policies import GreedyPolicy
from lpadp.simulation.replications import Replications, Snapshot, runs_compiled

LEAST_SECONDS = 0.03
"""A task costs some milliseconds, so none gets less work than this."""
_MOST_SECONDS = 0.5
"""A running task cannot be cancelled, so none gets more."""
_PYTHON_GRAIN = 16
"""BLAS rounds the last rows of a batch differently, unless their number is a multiple of this."""

Looks = tuple[IntArray, IntArray]


def can_be_split(model: Model, policy: Any) -> bool:
    """A Python function may keep a state, such as a generator, which copies would repeat."""
    value = policy.value if type(policy) is GreedyPolicy and model.lists_actions else None
    is_staged = isinstance(value, StagedValue) and value.basis.closed_form(model.dimension)
    if is_staged or runs_compiled(model, policy):
        return True
    return getattr(policy, "is_stateless", False) and not isinstance(policy, PolicyWithMemory)


@dataclass(frozen=True)
class _Subject:
    model: Model
    policy: AnyPolicy
    cost: SecondCost | None


class Simulation:
    """The source of one policy's replications, which learns how long their steps take."""

    def __init__(
        self,
        model: Model,
        policy: AnyPolicy,
        cost: SecondCost | None = None,
        workers: Workers | None = None,
    ) -> None:
        self.model, self.policy, self.cost = model, policy, cost
        self.workers = workers if workers is not None and can_be_split(model, policy) else None
        self._seconds, self._steps = 0.0, 0

    def start(self, rng: np.random.Generator, count: int, discount: float = 1.0) -> Replications:
        if self.workers is None:
            return Replications(self.model, self.policy, rng, count, discount, cost=self.cost)
        return _Shared(self, self.workers, rng, count, discount)

    def sent_ahead(self) -> "Simulation":
        """So that a policy that cannot be sent is refused before any long work."""
        if self.workers is not None:
            _ = self.held
        return self

    @functools.cached_property
    def held(self) -> Held[_Subject]:
        assert self.workers is not None
        what = "the policy" if self.cost is None else "the policy or the second cost"
        return self.workers.hold(_Subject(self.model, self.policy, self.cost), what)

    @property
    def pace(self) -> float:
        """The seconds for a step of one run, or 0 until enough have been timed."""
        return self._seconds / self._steps if self._steps and self._seconds >= LEAST_SECONDS else 0

    def record(self, seconds: float, steps: int) -> None:
        if seconds >= _MOST_SECONDS / 4:  # Enough to go by, and more recent.
            self._seconds, self._steps = 0.0, 0
        self._seconds, self._steps = self._seconds + seconds, self._steps + steps


def _working_clock() -> float:
    return time.perf_counter() - CompileClock.seconds


def _carry_on(
    subject: _Subject, snapshot: Snapshot, discount: float, until: int, times: IntArray
) -> tuple[Snapshot, Looks | None, float]:
    """The task: advance some runs, looking at `times`. It also tells the seconds that it took."""
    began, unused = _working_clock(), np.random.default_rng(0)
    count = len(snapshot.spent)
    runs = Replications(subject.model, subject.policy, unused, count, discount, cost=subject.cost)
    runs.restore(snapshot)
    looks = runs.look_at(times, Budget(None)) if len(times) else None
    while runs.t < until:
        runs.advance(until)
    return runs.snapshot(), looks, max(_working_clock() - began, 0.0)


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

    def trace(self, times: IntArray) -> Looks:
        pieces, reach = self._plan(int(times[-1]))
        if not pieces or reach < times[0]:
            with self._timed():
                return super().trace(times)
        near = times[times <= reach]
        states, actions = zip(*self._send(pieces, int(near[-1]), near), strict=True)
        return np.concatenate(states), np.concatenate(actions)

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
        snapshots, looks, seconds = zip(*self._workers.map(_carry_on, calls), strict=True)
        if self._workers.rounds > 1:  # The first is all overhead.
            self._simulation.record(sum(seconds), count * (until - self.t))
        self.restore(Snapshot.joined(snapshots))
        return list(looks)

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        began, t = _working_clock(), self.t
        yield
        self._simulation.record(max(_working_clock() - began, 0), len(self.states) * (self.t - t))
