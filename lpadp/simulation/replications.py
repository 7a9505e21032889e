"""The simulator: independent runs of one policy from the start state, advanced together."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy, CompiledPolicy, GivenAction, PolicyWithMemory, as_actions
from lpadp.mdp.records import NONE, Dynamics, Rule, copy_state, write_option
from lpadp.mdp.second_costs import SecondCost
from lpadp.mdp.user_calls import BatchFunction
from lpadp.runtime.arrays import FloatArray, IntArray, private_copy
from lpadp.runtime.compiled import Record, kernel
from lpadp.runtime.errors import InputError
from lpadp.runtime.noise import stream_keys, uniform
from lpadp.runtime.time_limits import Budget, check_deadlines

_INTERLEAVED = 16
_CALL_SECONDS = 0.05
"""Kernels cannot be interrupted, so calls stop growing at about this length."""


class _Runs(NamedTuple):
    """One row for each replication."""

    keys: IntArray
    states: IntArray
    memory: IntArray
    times: IntArray
    standing: FloatArray
    """The state's own cost, and NaN before the first step."""
    weights: FloatArray
    costs: FloatArray
    """Carried from call to call, so that where calls end has no effect on the sums."""


@kernel
def _simulate(dynamics: Dynamics, rule: Rule, runs: _Runs, until: int, discount: float) -> None:
    """Advance each run to time `until`, or until its rule needs more memory.

    Each step waits for the one before, so where it can the loop takes turns between runs.
    """
    group = _INTERLEAVED if dynamics.is_light() and rule.is_light() else 1
    for first in range(0, len(runs.keys), group):
        t, weight, full = runs.times[first], runs.weights[first], False
        end = first + 1 if group == 1 else min(first + group, len(runs.keys))
        for run in range(first, end):
            dynamics.open(runs.states[run], t)
            rule.enter(dynamics, runs.states[run], t, runs.memory[run])
            if np.isnan(runs.standing[run]):
                runs.standing[run] = dynamics.state_cost(runs.states[run])
        while t < until and not full:
            for run in range(np.uint64(first), np.uint64(end)):
                state, memory = runs.states[run], runs.memory[run]
                dynamics.open(state, t)
                cost, outcome = dynamics.draw(rule, state, t, memory, uniform(runs.keys[run], t))
                runs.costs[run] += weight * (runs.standing[run] + cost)
                if outcome != NONE:
                    runs.standing[run] += dynamics.move(state, outcome)
                    full = rule.observe(dynamics, state, memory, outcome)
            t, weight = t + 1, weight * discount
        for run in range(first, end):
            runs.times[run], runs.weights[run] = t, weight


class Observations(NamedTuple):
    """What n runs showed at each of m times."""

    states: IntArray
    """(n, m, d)."""
    actions: IntArray
    """(n, m, k), or (n, m, 0) where they were not asked for."""
    costs: FloatArray
    """(n, m): each run's cost up to then."""

    @staticmethod
    def joined(parts: Sequence["Observations"], axis: int) -> "Observations":
        """Of more runs (axis 0), or of more times (axis 1)."""
        return Observations._make(np.concatenate(each, axis) for each in zip(*parts, strict=True))

    def by_time(self) -> IntArray:
        """The states (m · n, d): those of all runs at the first time, then at the second, …"""
        return self.states.swapaxes(0, 1).reshape(-1, self.states.shape[2])

    def by_run(self) -> tuple[IntArray, IntArray]:
        """The states (n · m, d) and actions (n · m, k): all of the first run, then the second, …"""
        count = self.costs.size
        return self.states.reshape(count, -1), self.actions.reshape(count, -1)


@kernel
def _trace(
    dynamics: Dynamics, rule: Rule, runs: _Runs, times: IntArray, discount: float, out: Observations
) -> None:
    """Advance a rule with no memory, and observe each run at each time."""
    for column in range(len(times)):
        t = times[column]
        _simulate(dynamics, rule, runs, t, discount)
        for run in range(len(runs.keys)):
            state, memory = runs.states[run], runs.memory[run]
            copy_state(state, out.states[run, column])
            out.costs[run, column] = runs.costs[run]
            dynamics.open(state, t)
            rule.enter(dynamics, state, t, memory)
            for part in range(dynamics.parts()):
                option = rule.choose(dynamics, state, t, memory, part)
                write_option(dynamics, state, part, option, out.actions[run, column])


def runs_compiled(model: Model, policy: AnyPolicy) -> bool:
    """Whether kernels can run this policy on this model. Any other is called from Python."""
    is_compiled = isinstance(policy, CompiledPolicy) and model.same_dynamics(policy.model)
    return is_compiled and model.has_dynamics


class _PythonPolicy:
    """A function of a batch of states, with the time or a memory if it takes one."""

    def __init__(self, model: Model, policy: Any, states: IntArray) -> None:
        if not callable(policy):
            hint = "; pass its .policy" if hasattr(policy, "policy") else ""
            raise InputError(
                f"a policy must be a function of a batch of states, not {policy!r}{hint}"
            )
        self._model, self._policy = model, policy
        self._call = BatchFunction(policy, model.horizon)
        # Not `remembers`: a compiled policy may remember, yet lack `start` and `update`.
        self.has_memory = isinstance(policy, PolicyWithMemory)
        self._memory = policy.start(states.copy()) if self.has_memory else None

    def act(self, states: IntArray, t: int) -> IntArray:
        check_deadlines()
        if self.has_memory:
            self._before = states.copy()
            self._actions = self._policy(states.copy(), self._memory)
        else:
            self._actions = self._call(states, t=t)
        return as_actions(self._model, states, self._actions, t)

    def observe(self, states: IntArray) -> None:
        if self.has_memory:
            self._memory = self._policy.update(
                self._memory, self._before, self._actions, states.copy()
            )


class RunState(NamedTuple):
    """All that some runs need in order to go on elsewhere."""

    runs: _Runs
    spent: FloatArray
    draws: IntArray
    t: int
    noise_key: int
    streams: int

    @staticmethod
    def joined(parts: Sequence["RunState"]) -> "RunState":
        width = max(part.runs.memory.shape[1] for part in parts)
        padded = (
            runs._replace(memory=np.pad(runs.memory, ((0, 0), (0, width - runs.memory.shape[1]))))
            for runs, *_ in parts
        )
        return parts[0]._replace(
            runs=_Runs._make(map(np.concatenate, zip(*padded, strict=True))),
            spent=np.concatenate([part.spent for part in parts]),
            draws=np.concatenate([part.draws for part in parts]),
        )


class Replications:
    """`count` runs, each with its own random numbers, which do not depend on the policy.

    They begin at time `t` in `starts` (count, d), by default the model's start state. With
    `streams`, run i has the same random numbers as run i + streams. A second `cost` is added up in
    place of the model's own, a step at a time.
    """

    def __init__(
        self,
        model: Model,
        policy: AnyPolicy,
        rng: np.random.Generator,
        count: int,
        discount: float = 1.0,
        *,
        starts: IntArray | None = None,
        t: int = 0,
        streams: int | None = None,
        cost: SecondCost | None = None,
    ) -> None:
        self._cost, self._spent = cost, np.zeros(count)
        self.model, self._discount = model, discount
        self.t = self._first_time = t
        keys = np.resize(stream_keys(rng, streams or count), count)
        states = np.tile(model.start, (count, 1)) if starts is None else starts.copy()
        policy_rng = np.random.default_rng(rng.integers(2**63))
        self._policy: CompiledPolicy | _PythonPolicy
        if runs_compiled(model, policy):
            self._policy = cast(CompiledPolicy, policy)
            memory, self._can_shrink = self._policy.memory(states, policy_rng), True
        else:
            self._policy = _PythonPolicy(model, policy, states)
            memory, self._can_shrink = np.zeros((count, 0), np.int64), not self._policy.has_memory
        times, standing = np.full(count, t, np.int64), np.full(count, np.nan)
        self._runs = _Runs(keys, states, memory, times, standing, np.ones(count), np.zeros(count))
        self._stride, self._streams = 1, streams or count
        self._noise_key, self._draws = int(keys[0]) % 2**64, np.arange(count) % self._streams
        self._local = threading.local()

    def snapshot(self, rows: slice = slice(None)) -> RunState:
        runs = _Runs._make(array[rows].copy() for array in self._runs)
        own = self._spent[rows].copy(), self._draws[rows]
        return RunState(runs, *own, self.t, self._noise_key, self._streams)

    def restore(self, snapshot: RunState) -> None:
        self._runs, self._spent, self._draws, self.t, self._noise_key, self._streams = snapshot

    def keep(self, count: int) -> None:
        """Drop all but the first runs, unless the policy holds a memory of its own for each."""
        if self._can_shrink and count < len(self.states):
            self.restore(self.snapshot(slice(count)))

    @property
    def states(self) -> IntArray:
        return self._runs.states

    @property
    def costs(self) -> FloatArray:
        """Each run's discounted cost so far."""
        return self._runs.costs if self._cost is None else self._spent

    def totals(self) -> FloatArray:
        """A copy of `costs`, with the terminal values if the runs are at the horizon."""
        model = self.model
        if self.t != model.horizon or self._cost is not None:
            return self.costs.copy()
        weight = model.sign * self._discount ** (self.t - self._first_time)
        return self.costs + weight * model.terminal(self.states)

    def run_to(self, until: int, budget: Budget | None = None) -> FloatArray:
        """Move all runs to time `until`, and return their `totals`. It may raise `OutOfTime`."""
        while self.t < until:
            if budget is not None:
                budget.check()
            self.advance(until)
        return self.totals()

    def step(self) -> IntArray:
        """Take one step, and return its actions, (n, k)."""
        states, t, weights = self.states.copy(), self.t, self._runs.weights.copy()
        if isinstance(self._policy, _PythonPolicy):
            self._advance(t + 1)
            actions = self._runs.memory
        else:
            actions = self.actions()
            self._advance(t + 1)
        if self._cost is not None:
            self._spent += weights * self._cost(states, actions, t)
        return actions

    def advance(self, until: int) -> None:
        """Move all runs toward time `until`, in one short call. Repeat until `t` is there."""
        if self._cost is None:
            self._advance(until)
        else:
            self.step()

    def _advance(self, until: int) -> None:
        if isinstance(self._policy, _PythonPolicy):
            self._take(self._policy.act(self.states, self.t))
            self._policy.observe(self.states)
            return
        until = min(until, self.t + self._stride)

        def simulate(dynamics: Record, rule: Record, runs: _Runs, rows: slice) -> None:
            _simulate(dynamics, rule, runs, until, self._discount)

        self._on_all_cores(self._policy, simulate, until)

    def trace(self, times: IntArray) -> Observations:
        """Move toward rising `times` in one short call, and observe at those reached, if any."""
        policy, model, count = self._policy, self.model, len(self.states)
        is_plain = not self._runs.memory.size and self._cost is None
        if isinstance(policy, CompiledPolicy) and is_plain and times[0] <= self.t + self._stride:
            near = times[: np.searchsorted(times, self.t + self._stride, side="right")].copy()
            seen = Observations(
                np.empty((count, len(near), model.dimension), np.int64),
                np.empty((count, len(near), model.action_size), np.int64),
                np.empty((count, len(near))),
            )

            def observe(dynamics: Record, rule: Record, runs: _Runs, rows: slice) -> None:
                own = Observations._make(array[rows] for array in seen)
                _trace(dynamics, rule, runs, near, self._discount, own)

            self._on_all_cores(policy, observe, int(near[-1]))
            return seen
        if self.t < times[0]:
            self.advance(int(times[0]))
        reached = int(np.searchsorted(times, self.t, side="right"))
        actions = self.actions() if reached else np.zeros((count, model.action_size), np.int64)
        now = self.states, actions, self.costs
        return Observations._make(np.repeat(array[:, None], reached, axis=1) for array in now)

    def _take(self, actions: IntArray) -> None:
        """One step with checked actions, which the memory then holds."""
        model, t = self.model, self.t
        self._runs = runs = self._runs._replace(memory=actions)
        if model.has_dynamics or (simulator := model.as_simulator()) is None:
            with model.dynamics_for(runs.states, actions, t) as dynamics:
                _simulate(dynamics, GivenAction(), runs, t + 1, self._discount)
        else:
            rng = np.random.default_rng([self._noise_key, t])
            noise = simulator.noise(rng, self._streams, t)[self._draws]
            runs.states[:], costs = simulator.advance(runs.states.copy(), actions, noise, t)
            runs.costs[:] += runs.weights * costs
            runs.weights[:] *= self._discount
        self.t += 1

    def actions(self) -> IntArray:
        """What each run would do now, (n, k)."""
        if isinstance(self._policy, _PythonPolicy):
            return self._policy.act(self.states, self.t)
        actions = self._policy.decide(self.states, self._runs.memory, self.t)
        return actions.reshape(len(actions), -1)

    def _on_all_cores(
        self,
        policy: CompiledPolicy,
        run: Callable[[Record, Record, _Runs, slice], None],
        until: int,
    ) -> None:
        began = time.perf_counter()

        def work(dynamics: Record, rows: slice) -> None:
            if not hasattr(self._local, "rule"):
                self._local.rule = policy.compiled()
            shared = self._runs
            written = (shared.states[rows], shared.standing[rows], shared.costs[rows])
            states, standing, costs = map(private_copy, written)
            own = _Runs._make(array[rows] for array in shared)
            own = own._replace(states=states, standing=standing, costs=costs)
            run(dynamics, self._local.rule, own, rows)
            shared.states[rows], shared.standing[rows], shared.costs[rows] = states, standing, costs

        while True:
            self.model.spread(work, len(self.states), grain=1 + 4096 // max(until - self.t, 1))
            if self._runs.times.min() == until:
                break
            memory = self._runs.memory
            self._runs = self._runs._replace(memory=np.hstack([memory, np.zeros_like(memory)]))
        if time.perf_counter() - began < _CALL_SECONDS / 4:
            self._stride = max(self._stride, 4 * (until - self.t))
        self.t = until
