"""The states that a policy visits, and answers from a solution at states that it may not know.

A point is a state followed by the time, which is 0 where there is no horizon.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lpadp.mdp.enumeration import next_states, reachable_states
from lpadp.mdp.kinds.sampled import SampledModel
from lpadp.mdp.model import Model
from lpadp.mdp.policy import CompiledPolicy, PolicyWithMemory
from lpadp.mdp.solution import Solution
from lpadp.runtime.arrays import BoolArray, IntArray
from lpadp.runtime.errors import InputError, LpadpError, SolveError
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget
from lpadp.simulation.replications import Replications, runs_compiled

Points = NDArray[Any]

_RUNS, _SLOW_RUNS, _LOOKS = 64, 16, 128
_STEPS, _PYTHON_STEPS, _EPISODE_STEPS = 20_000, 400, 128
_SECONDS = 2.0
_LISTED = 20_000


@dataclass(frozen=True)
class Visits:
    points: Points
    actions: IntArray


_KEPT: weakref.WeakKeyDictionary[Solution, Visits] = weakref.WeakKeyDictionary()


def is_fixed(solution: Solution) -> bool:
    """Whether the state and the time settle the action, with no memory and no draw."""
    policy = solution.policy
    if isinstance(policy, CompiledPolicy):
        has_memory = policy.memory(solution.model.start[None], generator(0, "plots")).size > 0
        return not getattr(policy, "mixed_count", has_memory)
    return not isinstance(policy, PolicyWithMemory)


def _times(solution: Solution) -> list[int]:
    model = solution.model
    steps = _STEPS if model.is_compiled and runs_compiled(model, solution.policy) else _PYTHON_STEPS
    if model.horizon is not None:
        steps = model.horizon
    elif model.discount < 1:
        steps = min(steps, max(int(3 / (1 - model.discount)), 30))
    elif model.criterion.kind == "total":
        steps = _EPISODE_STEPS
    # Uneven gaps, so that a periodic chain shows all its phases.
    drawn = generator(0, "plots").choice(steps, min(steps, _LOOKS), replace=False)
    return sorted({0, (model.horizon or 0) // 2, *drawn.tolist()})


def visits(solution: Solution) -> Visits:
    """A short simulation, made once for each solution. A slow policy's is cut shorter."""
    if not isinstance(solution, Solution):
        raise InputError(f"this plot needs a Solution, not a {type(solution).__name__}")
    if solution not in _KEPT:
        model, budget = solution.model, Budget(_SECONDS)
        count = _RUNS if model.has_dynamics else _SLOW_RUNS
        runs = Replications(model, solution.policy, generator(0, "plotted visits"), count)
        points, actions, costs = [], [], []
        for t in _times(solution):
            while runs.t < t and not budget.spent:
                runs.advance(t)
            time = np.full(count, runs.t if model.horizon else 0)
            points.append(np.column_stack([runs.states, time]))
            actions.append(runs.actions().copy())
            costs.append(runs.costs.copy())
            if budget.spent:
                break
        spent = np.array(costs)
        # A run that has earned or paid, and then never does again, has most likely ended.
        may_end = model.criterion.kind == "total" or isinstance(model, SampledModel)
        going = ~(may_end & (spent == spent[-1]) & (spent != 0)).ravel()
        _KEPT[solution] = Visits(np.concatenate(points)[going], np.concatenate(actions)[going])
    return _KEPT[solution]


def reachable(model: Model) -> tuple[Points, bool]:
    """The first points that the start leads to, and whether that is all of them."""
    if model.horizon is None:
        states, is_all = reachable_states(model, _LISTED)
        return np.pad(states, ((0, 0), (0, 1))), is_all
    states, points = model.start[None], list[Points]()
    for t in range(model.horizon):
        points.append(np.column_stack([states, np.full(len(states), t)]))
        room = _LISTED - sum(map(len, points))
        if t + 1 < model.horizon:
            if room <= 0 or (index := next_states(model, states, t, room)) is None:
                return np.concatenate(points), False
            states = index.states[: index.filled[0]]
    return np.concatenate(points), True


def ask(model: Model, function: Callable[..., Any], points: Points) -> tuple[BoolArray, Any]:
    """Which points a policy or a value function answers for, and those answers.

    An exact solution refuses a state that the start does not lead to, and the rest of its batch
    with it, so a refused batch is halved. Where answers may be slow, batches are small.
    """
    answers: dict[int, Any] = {}
    refusal: LpadpError = InputError("no state lies in this range")
    function(model.start[None])  # One that knows no state at all need not be asked about each.
    budget = Budget(2 * _SECONDS)
    for t in np.unique(points[:, -1]).astype(int).tolist():
        call = functools.partial(function, t=t) if model.horizon else function
        rows = np.flatnonzero(points[:, -1] == t)
        waiting = np.array_split(rows, 1 + len(rows) // (1024 if model.has_dynamics else 16))
        while waiting:
            if budget.spent:
                raise SolveError("the solution is too slow to ask at so many states")
            batch = waiting.pop()
            try:
                answers |= zip(batch.tolist(), np.asarray(call(points[batch, :-1])), strict=True)
            except LpadpError as error:
                refusal = error
                waiting += np.array_split(batch, 2) if len(batch) > 1 else []
    if not answers:
        raise refusal
    order = sorted(answers)
    return np.isin(np.arange(len(points)), order), np.array([answers[row] for row in order])
