"""A randomised policy with weights, and gradient search on them with or without a critic."""

import math
from collections import defaultdict
from typing import Any, NamedTuple, Unpack

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from lpadp.alp.suggestion import suggestion_for
from lpadp.basis.base import BasisLike, as_basis
from lpadp.basis.value import StagedValue, linear_value
from lpadp.learning.approximation import Approximation, Move, moves_under
from lpadp.learning.evaluators import Evaluator, checked_evaluator
from lpadp.learning.exploration import OptionBatch, boltzmann
from lpadp.learning.stores import (
    Matrix,
    StepSize,
    Table,
    checked_step,
    constant,
    fraction,
    harmonic,
    one_hot,
    require_system,
    scaled_rows,
    solver,
)
from lpadp.learning.task import Settings, Task
from lpadp.learning.training import LearnedSolution, Snapshot, train
from lpadp.mdp.model import Model
from lpadp.mdp.policy import Policy
from lpadp.mdp.storing import FunctionTable
from lpadp.mdp.transitions import owners_of
from lpadp.runtime.arrays import FloatArray, IntArray, States
from lpadp.runtime.errors import InputError, whole_number
from lpadp.runtime.time_limits import stoppable
from lpadp.simulation.policies import greedy

_LEAST_COST_WEIGHT = 1e-12
_LARGEST_DIVERGENCE = 0.05
"""Kullback and Leibler's, between the policies before and after a step."""
_PRIOR_VISITS = 2.0
_DAMPING = 1e-4
_NEGLIGIBLE_WEIGHT = 1e-4


class SoftPolicy:
    """Takes an option with probability ∝ exp(−its features @ weights[t]).

    A tabular model with no basis has a weight for each state and action, in C order. Otherwise an
    option's features are its cost, and then the change that it makes in E basis(next state).
    `weights` has one row, or one for each period, and starts at the uniform policy.
    """

    def __init__(self, model: Model, basis: BasisLike | None = None) -> None:
        self.model, self.basis = model, None
        self._table = model.as_table() if basis is None else None
        if self._table is not None:
            width = self._table.costs.size
        else:
            self.basis = suggestion_for(model).basis if basis is None else as_basis(basis)
            width = 1 + self.basis(model.start[None]).shape[1]
        self.weights = np.zeros((model.horizon or 1, width))

    def period(self, t: int) -> int:
        """The row of `weights` for time t."""
        return t if self.model.horizon else 0

    def _features(self, options: OptionBatch) -> Matrix:
        model, width, listed = self.model, self.weights.shape[1], options.listed
        if self._table is not None:
            states, actions = options.states[options.owners, 0], listed.labels[:, 0]
            pairs = states * self._table.action_count + actions
            return scaled_rows(one_hot(pairs, width), options.decided.astype(np.float64))
        assert self.basis is not None
        if options.t + 1 != model.horizon:
            return np.column_stack([listed.costs, options.drift(self.basis)[1]])
        costs = listed.costs + model.sign * model.discount * options.drift(model.terminal)[1]
        return np.pad(costs[:, None], ((0, 0), (0, width - 1)))

    def _weigh(self, options: OptionBatch) -> tuple[Matrix, FloatArray, FloatArray]:
        """The options' features, scores and probabilities."""
        features, starts = self._features(options), options.listed.option_start
        scores = features @ self.weights[self.period(options.t)]
        odds = np.exp(-options.listed.excess(scores))
        return features, scores, odds / np.add.reduceat(odds, starts[:-1])[owners_of(starts)]

    def draw(self, states: States, t: int, rng: np.random.Generator) -> tuple[IntArray, Matrix]:
        """Actions (n, k), and the gradients (n, K) of the logarithms of their probabilities."""
        options = OptionBatch(self.model, states, t)
        features, scores, surprise = self._weigh(options)
        choice = options.choose(scores, boltzmann(1.0), rng)
        surprise[choice] -= 1
        by_state = surprise, np.arange(len(scores)), options.listed.first_options()
        return options.listed.actions(choice), scipy.sparse.csr_array(by_state) @ features

    def probabilities(self, states: ArrayLike, t: int = 0) -> FloatArray:
        """(n, A), for a tabular model."""
        model = self.model
        if (tabular := model.as_table()) is None:
            raise InputError("only a tabular model has its actions numbered")
        options = OptionBatch(model, model.as_states(states), model.as_time(t))
        table, rows = np.zeros((len(options.states), tabular.action_count)), options.decided
        table[options.owners[rows], options.listed.labels[rows, 0]] = self._weigh(options)[2][rows]
        return table

    def move(self, period: int, change: FloatArray) -> None:
        """Add to one row of `weights`."""
        self.weights[period] += change
        if self.basis is not None:  # So that the likeliest action is greedy on some value function.
            self.weights[period, 0] = max(self.weights[period, 0], _LEAST_COST_WEIGHT)

    def likeliest(self) -> Policy:
        """The policy that always takes what is now the likeliest action."""
        model = self.model
        if self._table is not None:
            costs = self._table.costs
            scores = np.where(costs < np.inf, self.weights.reshape(-1, *costs.shape), np.inf)
            return FunctionTable(model, scores.argmin(axis=2), "the likeliest actions")
        assert self.basis is not None
        discount = model.discount or 1.0
        scales = np.maximum(self.weights[:, :1], _LEAST_COST_WEIGHT) * discount
        weights = model.sign * self.weights[:, 1:] / scales
        if model.horizon is not None:  # A period's weights are on the next period's states.
            return greedy(model, StagedValue(model, self.basis, np.roll(weights, 1, axis=0)))
        return greedy(model, linear_value(self.basis, weights[0], model.dimension), discount)


def _simulate(task: Task, actor: SoftPolicy) -> tuple[list[Move], list[Matrix]]:
    """Paths, and for each step the gradients of the logarithms of its actions' probabilities."""
    slopes = []

    def decide(states: States, t: int = 0) -> IntArray:
        actions, slope = actor.draw(states, t, task.rng)
        slopes.append(slope)
        return actions

    return moves_under(task, decide), slopes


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
    task = Task(model, {"seed": seed, "starts": "start", "runs": whole_number("runs", runs, 2)})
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
    critic = Approximation.begun(model, basis if store is None else store, settings)
    task, method = critic.task, checked_evaluator(evaluator)
    actor = SoftPolicy(task.model, basis)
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

    return train(task, "actor-critic" if trace < 1 else "policy-gradient", iterate, snapshot)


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
