"""Gradient search in policy space, with and without a critic in its estimates."""

import math
from collections import defaultdict
from typing import Any, NamedTuple, Unpack

import numpy as np
import scipy.sparse

from lpadp.basis.base import BasisLike
from lpadp.learning.algebra import Matrix, require_system, scaled_rows, solver
from lpadp.learning.approximation import Approximation, Move, store_for
from lpadp.learning.evaluators import Evaluator
from lpadp.learning.iteration import checked_evaluator, moves_of
from lpadp.learning.soft_policy import SoftPolicy
from lpadp.learning.steps import StepSize, checked_step, constant, fraction, harmonic
from lpadp.learning.stores import Table
from lpadp.learning.task import Task
from lpadp.learning.training import LearnedSolution, Settings, Snapshot, task_for, train
from lpadp.mdp.kinds.sampled import States
from lpadp.mdp.model import Model
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import whole_number
from lpadp.runtime.time_limits import Budget, stoppable

_LARGEST_DIVERGENCE = 0.05
"""Kullback and Leibler's, between the policies before and after a step."""
_PRIOR_VISITS, _DAMPING = 2.0, 1e-4
_NEGLIGIBLE_WEIGHT = 1e-4


def _simulate(task: Task, actor: SoftPolicy) -> tuple[list[Move], list[Matrix]]:
    """Paths, and for each step the gradients of the logarithms of its actions' probabilities."""
    slopes = []

    def decide(states: States, t: int) -> IntArray:
        actions, slope = actor.draw(states, t, task.rng)
        slopes.append(slope)
        return actions

    return moves_of(task, decide), slopes


class Gradient(NamedTuple):
    mean: FloatArray
    half_width: FloatArray
    """Of each entry's 95% interval."""


@stoppable
def gradient(policy: SoftPolicy, runs: int = 1000, seed: int = 0) -> Gradient:
    """The gradient of the value from the start state by `policy.weights`, from likelihood ratios.

    It is the mean over paths of Σ discount^t × (what followed t) × ∇ log probability(action t).
    """
    model = policy.model
    task = Task(
        model, False, Budget(None), seed, starts="start", runs=whole_number("runs", runs, 2)
    )
    if model.horizon is None:
        task.length = math.ceil(-math.log(_NEGLIGIBLE_WEIGHT) * task.reach)
    moves, slopes = _simulate(task, policy)
    paths: dict[int, Matrix] = defaultdict(int)
    for move, returns in Approximation(task, Table()).returns(moves, 1.0):
        # The other paths' mean is a baseline that adds no bias.
        excess = (returns - returns.mean()) * runs / (runs - 1)
        paths[policy.period(move.t)] += scaled_rows(slopes[move.t], task.discount**move.t * excess)
    mean, square = np.zeros((2, *policy.weights.shape))
    for period, each in paths.items():
        mean[period], square[period] = each.mean(axis=0), (each * each).mean(axis=0)
    return Gradient(model.sign * mean, 1.96 * np.sqrt(np.abs(square - mean**2) / (runs - 1)))


def _natural_step(slopes: list[Matrix], advantages: FloatArray) -> FloatArray:
    """The gradient in the metric of the Fisher information, so that units do not matter."""
    is_dense = isinstance(slopes[0], np.ndarray)
    stacked: Matrix = np.concatenate(slopes) if is_dense else scipy.sparse.vstack(slopes, "csr")
    require_system(stacked)
    fisher, deviation = stacked.T @ stacked, float(advantages.std())
    if is_dense:
        metric = fisher + _DAMPING * np.diag(fisher.diagonal())
    else:
        metric = fisher + _PRIOR_VISITS * scipy.sparse.eye_array(fisher.shape[0])
    step = -solver(metric, metric.diagonal())(stacked.T @ (advantages - advantages.mean()))
    divergence = step @ (fisher @ step) / (2 * len(advantages))
    scale = max(deviation, math.sqrt(abs(divergence) / _LARGEST_DIVERGENCE))
    return step / scale if scale > 0 else 0 * step


@stoppable
def actor_critic(
    model: Model,
    basis: BasisLike | None = None,
    store: Any = None,
    evaluator: Evaluator | None = None,
    *,
    trace: float = 0.5,
    step: StepSize | None = None,
    **settings: Unpack[Settings],
) -> LearnedSolution:
    """Improve a `SoftPolicy` on `basis` by the λ-returns of a critic, which is kept in `store`.

    The solution's policy takes the actor's likeliest action, and its values are the critic's.
    """
    first, method = (
        store_for(model, basis if store is None else store, False),
        checked_evaluator(evaluator),
    )
    task = task_for(model, not isinstance(first, Table), settings)
    critic, actor = Approximation(task, first), SoftPolicy(task.model, basis)
    trace, steps = fraction("trace", trace), checked_step(step, constant(1))

    def iterate() -> None:
        moves, slopes = _simulate(task, actor)
        method.fit(critic, moves, max(harmonic().at(task.iteration), 0.5))
        periods = defaultdict[int, list[tuple[Matrix, FloatArray]]](list)
        for move, returns in critic.returns(moves, trace):
            advantages = returns - critic.at(np.asarray(move.points), move.t)
            periods[actor.period(move.t)].append((slopes[move.t], advantages))
        for period, pairs in periods.items():
            change = _natural_step([s for s, _ in pairs], np.concatenate([a for _, a in pairs]))
            actor.move(period, steps.at(task.iteration) * change)

    def snapshot() -> Snapshot:
        return critic.snapshot()._replace(policy=actor.likeliest())

    return train(
        task, "actor-critic" if trace < 1 else "policy-gradient", iterate, snapshot, settings
    )


def policy_gradient(
    model: Model,
    basis: BasisLike | None = None,
    *,
    step: StepSize | None = None,
    **settings: Unpack[Settings],
) -> LearnedSolution:
    """Improve a `SoftPolicy` by the costs that really followed its actions.

    Fitted values serve only as a baseline, and for what would follow the end of a path.
    """
    return actor_critic(model, basis, trace=1.0, step=step, **settings)
