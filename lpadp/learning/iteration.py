"""Approximate policy iteration, and the evaluation of a policy that it rests on."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Unpack, cast

import numpy as np

from lpadp.improvement.rollout import simulated_values
from lpadp.improvement.search.solve import no_value, starting_policies
from lpadp.learning.approximation import Approximation, Move, exploration_for, store_for
from lpadp.learning.evaluators import LSTD, Evaluator
from lpadp.learning.exploration import GREEDY, Exploration
from lpadp.learning.steps import StepSize, checked_step, harmonic
from lpadp.learning.stores import Table
from lpadp.learning.task import Task, Walk
from lpadp.learning.training import LearnedSolution, Settings, Snapshot, task_for, train
from lpadp.mdp.kinds.sampled import States
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy, Policy
from lpadp.runtime.arrays import IntArray
from lpadp.runtime.errors import InputError
from lpadp.runtime.time_limits import stoppable

_OPTIMISTIC_SHARE = 8
_ROLLOUT_RUNS, _ROLLOUT_STEPS = 4, 1000
_ROLLOUT_SHARE = 0.15


def checked_evaluator(evaluator: Evaluator | None) -> Evaluator:
    if evaluator is not None and not isinstance(evaluator, Evaluator):
        raise InputError(f"an evaluator is one such as LSTD(0.5), not {evaluator!r}")
    return evaluator or LSTD()


def moves_of(task: Task, decide: Callable[[States, int], IntArray]) -> list[Move]:
    """A batch of paths under `decide(states, t)`, which is taken as the policy to evaluate."""
    walk, moves, never = Walk(task), [], np.zeros(task.paths, np.bool_)
    while not walk.over:
        t, states = walk.t, walk.states
        costs, carry = walk.step(decide(states, t))
        moves.append(Move(t, states, costs, carry, walk.states, walk.states, costs, never))
    return moves


@stoppable
def fit_policy(
    model: Model,
    policy: AnyPolicy,
    store: Any = None,
    evaluator: Evaluator | None = None,
    **settings: Unpack[Settings],
) -> LearnedSolution:
    """Fit a store to the values of a given policy, which the solution keeps as its own.

    There is one iteration by default. The weights from several are averaged.
    """
    first, method = store_for(model, store, False, harmonic()), checked_evaluator(evaluator)
    task = task_for(model, not isinstance(first, Table), settings)
    values = Approximation(task, first)

    def iterate() -> None:
        moves = moves_of(task, lambda states, t: task.follow(policy, states, t))
        method.fit(values, moves, 1 / task.iteration)

    def snapshot() -> Snapshot:
        return values.snapshot()._replace(policy=cast(Policy, policy))

    settings, start = {"iterations": 1, **settings}, Snapshot(no_value, cast(Policy, policy))
    fitted = train(task, method.name, iterate, snapshot, settings, start=start)
    return replace(fitted, policy=start.policy)


@stoppable
def policy_iteration(
    model: Model,
    store: Any = None,
    evaluator: Evaluator | None = None,
    *,
    optimistic: bool = False,
    post_decision: bool = False,
    exploration: Exploration | AnyPolicy | None = None,
    step: StepSize | None = None,
    **settings: Unpack[Settings],
) -> LearnedSolution:
    """Simulate the greedy policy of the stored values, fit them to its costs, and repeat.

    optimistic: change the policy after an eighth as many paths, and one pass over them.
    exploration: by default none where paths start all over the state space.
    step: how far the weights move toward those of each evaluation.
    """
    first, method = store_for(model, store, post_decision), checked_evaluator(evaluator)
    task = task_for(model, not isinstance(first, Table), settings)
    if optimistic:
        method = method.partial()
        task.runs = settings.get("runs") or task.runs // _OPTIMISTIC_SHARE
    is_spread = len(task.starts) > 1 and not post_decision
    behaviour = exploration_for(model, exploration, GREEDY if is_spread else None)
    values, steps = Approximation(task, first, post_decision), checked_step(step, harmonic(5))

    def iterate() -> None:
        method.fit(values, list(values.moves(behaviour)), steps.at(task.iteration))

    name = f"api-{method.name}"
    return train(task, name, iterate, values.snapshot, settings, start=values.start())


@stoppable
def rollout_iteration(
    model: Model, policy: AnyPolicy | None = None, store: Any = None, **settings: Unpack[Settings]
) -> LearnedSolution:
    """Rollout done in advance: store the values that simulations of `policy` give, and repeat.

    The next policy is greedy on the store. The first is the model's best heuristic by default,
    and is returned if nothing beats it. All states are valued on the same random numbers.
    """
    first = store_for(model, store, False, harmonic(3))
    task = task_for(model, not isinstance(first, Table), settings)
    values, model = Approximation(task, first), task.model
    affordable = task.pacing.steps_in(_ROLLOUT_SHARE) / _ROLLOUT_RUNS**2 / (model.horizon or 2)
    steps = math.ceil(min(3 * task.reach, _ROLLOUT_STEPS, affordable))
    task.took(steps * task.budget.limit)  # Rollouts dwarf the paths, so begin with the fewest.
    stand_in = model if task.discount == model.discount else model.with_criterion(task.discount)
    bases = [entrant.policy for entrant in starting_policies(model)] if policy is None else [policy]
    leader, behaviour = [bases[0]], exploration_for(model, None)

    def iterate() -> None:
        # Valuing the states that the stored values lead to corrects them where they flatter.
        places = [(move.t, np.asarray(move.points)) for move in values.moves(behaviour)]
        if model.horizon is None:
            visited = task.rng.choice(np.concatenate([states for _, states in places]), task.paths)
            places = [(0, np.unique(np.concatenate([places[0][1], visited]), axis=0))]
        seed, later = int(task.rng.integers(2**62)), values.snapshot().value
        simulated = simulated_values(stand_in, leader[0], later, steps, _ROLLOUT_RUNS, seed)
        for t, states in places:
            values.update(states, t, model.sign * simulated(states, t))
            # The rollouts report only discounted costs, so there is no cumulative figure.
            task.count(
                len(states) * _ROLLOUT_RUNS * min(steps, (model.horizon or steps) - t), math.nan, 0
            )

    def adopt(best: Snapshot) -> None:
        leader[0] = best.policy

    rivals = [Snapshot(no_value, cast(Policy, base)) for base in bases]
    return train(task, "rollout", iterate, values.snapshot, settings, rivals=rivals, adopt=adopt)
