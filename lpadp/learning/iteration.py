"""Approximate value and policy iteration along simulated paths, and stopping on given ones."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike

from lpadp.basis import Polynomial
from lpadp.improvement.rollout import simulated_values
from lpadp.improvement.search.solve import no_value
from lpadp.learning.approximation import Approximation, as_store, exploration_for, moves_under
from lpadp.learning.evaluators import Evaluator, checked_evaluator
from lpadp.learning.exploration import GREEDY, Exploration
from lpadp.learning.stores import StepSize, Store, checked_step, constant, fraction, harmonic
from lpadp.learning.task import Settings, Task
from lpadp.learning.training import LearnedSolution, Snapshot, train
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy, Policy, ValueFunction
from lpadp.mdp.state_index import sorted_distinct
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray, as_floats
from lpadp.runtime.errors import InputError
from lpadp.runtime.time_limits import stoppable
from lpadp.simulation.policies import RandomPolicy, greedy, zero_value

_OPTIMISTIC_SHARE = 8
_ROLLOUT_RUNS = 4
_ROLLOUT_STEPS = 1000
_ROLLOUT_SHARE = 0.15


@stoppable
def value_iteration(
    model: Model,
    store: Any = None,
    *,
    post_decision: bool = False,
    double_pass: bool = False,
    exploration: Exploration | AnyPolicy | None = None,
    **settings: Unpack[Settings],
) -> LearnedSolution:
    """At each state of a path, move the stored value toward min (cost + discount × E value).

    post_decision: store values around the model's post-decision states, and take no expectation.
    double_pass: finish the paths first, and use the costs that followed as the observations.
    exploration: how to move on, as a rule or as a policy to follow.
    """
    is_noisy = post_decision or double_pass
    step = None if is_noisy else constant(1)
    values = Approximation.begun(model, store, settings, post_decision, step)
    task, behaviour = values.task, exploration_for(model, exploration)

    def forward() -> None:
        for move in values.moves(behaviour):
            has_ended = (move.carry == 0) & (task.discount > 0) & ~move.explored
            values.update(move.points, move.t, move.best * ~has_ended)
            values.learn_the_end(move)

    def forward_and_back() -> None:
        values.backward_pass(list(values.moves(behaviour)), trace=1.0)

    iterate = forward_and_back if double_pass else forward
    return train(task, "avi", iterate, values.snapshot, start=values.start())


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
    values = Approximation.begun(model, store, {"iterations": 1, **settings}, step=harmonic())
    task, method = values.task, checked_evaluator(evaluator)

    def iterate() -> None:
        method.fit(values, moves_under(task, policy), 1 / task.iteration)

    def snapshot() -> Snapshot:
        return values.snapshot()._replace(policy=cast(Policy, policy))

    start = Snapshot(no_value, cast(Policy, policy))
    fitted = train(task, method.name, iterate, snapshot, start=start)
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
    values = Approximation.begun(model, store, settings, post_decision)
    task, method = values.task, checked_evaluator(evaluator)
    if optimistic:
        method = method.partial()
        task.runs = settings.get("runs") or task.runs // _OPTIMISTIC_SHARE
    is_spread = len(task.starts) > 1 and not post_decision
    behaviour = exploration_for(model, exploration, GREEDY if is_spread else None)
    steps = checked_step(step, harmonic(5))

    def iterate() -> None:
        method.fit(values, list(values.moves(behaviour)), steps.at(task.iteration))

    name = f"api-{method.name}"
    return train(task, name, iterate, values.snapshot, start=values.start())


@stoppable
def rollout_iteration(
    model: Model, policy: AnyPolicy | None = None, store: Any = None, **settings: Unpack[Settings]
) -> LearnedSolution:
    """Rollout done in advance: store the values that simulations of `policy` give, and repeat.

    The next policy is greedy on the store. The first is the model's best heuristic by default,
    and is returned if nothing beats it. All states are valued on the same random numbers.
    """
    values = Approximation.begun(model, store, settings, step=harmonic(3))
    task, model = values.task, values.model
    affordable = task.pacing.steps_in(_ROLLOUT_SHARE) / _ROLLOUT_RUNS**2 / (model.horizon or 2)
    steps = math.ceil(min(3 * task.reach, _ROLLOUT_STEPS, affordable))
    task.took(steps * task.budget.limit)  # Rollouts dwarf the paths, so begin with the fewest.
    stand_in = model if task.discount == model.discount else model.with_criterion(task.discount)
    bases = [*model.heuristics().values()] if policy is None else [policy]
    bases = bases or [greedy(model, zero_value(model)), RandomPolicy(model)]
    incumbent, behaviour = bases[0], exploration_for(model, None)

    def iterate() -> None:
        # Valuing the states that the stored values lead to corrects them where they flatter.
        places = [(move.t, np.asarray(move.points)) for move in values.moves(behaviour)]
        if model.horizon is None:
            visited = task.rng.choice(np.concatenate([states for _, states in places]), task.paths)
            places = [(0, sorted_distinct(np.concatenate([places[0][1], visited]))[0])]
        seed, later = int(task.rng.integers(2**62)), values.snapshot().value
        simulated = simulated_values(stand_in, incumbent, later, steps, _ROLLOUT_RUNS, seed)
        for t, states in places:
            values.update(states, t, model.sign * simulated(states, t))
            length = min(steps, (model.horizon or steps) - t)
            # The rollouts report only discounted costs, so there is no cumulative figure.
            task.count(len(states) * _ROLLOUT_RUNS * length, math.nan, 0)

    def adopt(best: Snapshot) -> None:
        nonlocal incumbent
        incumbent = best.policy

    rivals = [Snapshot(no_value, cast(Policy, base)) for base in bases]
    return train(task, "rollout", iterate, values.snapshot, rivals=rivals, adopt=adopt)


@stoppable
def learn_along_paths(
    model: Model,
    method: str,
    decide: AnyPolicy,
    learned: Callable[[], tuple[ValueFunction, Policy]],
    **settings: Unpack[Settings],
) -> LearnedSolution:
    """A method of your own, with the limits, learning curves and choice of policy of the others.

    decide: the policy that the paths follow. It learns from the states that it is asked about.
    learned: gives the value function and policy so far, which further learning must not change.
    """
    task = Task(model, settings)

    def snapshot() -> Snapshot:
        return Snapshot(*learned())

    return train(task, method, lambda: moves_under(task, decide), snapshot, start=snapshot())


def _checked(paths: ArrayLike, payoffs: ArrayLike) -> tuple[FloatArray, FloatArray]:
    states, rewards = np.atleast_3d(as_floats(paths, "paths")), as_floats(payoffs, "payoffs")
    if rewards.ndim != 2 or states.shape[:2] != rewards.shape or not rewards.size:
        raise InputError("paths must have shape (n, T) or (n, T, d), and payoffs (n, T)")
    return states, rewards


@dataclass(frozen=True, eq=False)
class StoppingRule:
    """Stop at the first date whose payoff beats the estimated worth of going on, or at the last."""

    stores: tuple[Store | None, ...]
    """For each date but the last, E value at the next date. None where there was nothing to fit."""
    discount: float
    in_the_money: bool

    def continuation(self, states: FloatArray, t: int) -> FloatArray:
        """The discounted worth of not stopping in states (n, d) at date t."""
        store = self.stores[t]
        return np.zeros(len(states)) if store is None else self.discount * store(states)

    def stops(self, states: FloatArray, payoffs: FloatArray, t: int) -> BoolArray:
        if t == len(self.stores):
            return np.ones(len(states), np.bool_)
        chosen = payoffs > (0 if self.in_the_money else -np.inf)
        if chosen.any():
            chosen[chosen] = payoffs[chosen] > self.continuation(states[chosen], t)
        return chosen

    def dates(self, paths: ArrayLike, payoffs: ArrayLike) -> IntArray:
        """When each path stops. For an unbiased figure, pass paths that the rule never saw."""
        states, rewards = _checked(paths, payoffs)
        if rewards.shape[1] != len(self.stores) + 1:
            raise InputError(f"the rule is for paths of {len(self.stores) + 1} dates")
        dates, going = np.zeros(len(states), np.int64), np.arange(len(states))
        for t in range(rewards.shape[1]):
            dates[going] = t
            going = going[~self.stops(states[going, t], rewards[going, t], t)]
        return dates


def fit_stopping(
    paths: ArrayLike,
    payoffs: ArrayLike,
    store: Any = None,
    *,
    discount: float = 1.0,
    in_the_money: bool = True,
    realised: bool = True,
) -> StoppingRule:
    """Work back through `paths` (n, T) or (n, T, d), where stopping earns `payoffs` (n, T).

    This is the regression of Longstaff and Schwartz (2001).

    store: a basis or any store, by default a cubic. Each date gets its own.
    in_the_money: fit, and stop early, only where the payoff is positive.
    realised: regress on what a path went on to earn, and not on its estimated value.
    """
    states, rewards = _checked(paths, payoffs)
    blank, last = as_store(Polynomial(3) if store is None else store), rewards.shape[1] - 1
    stores: list[Store | None] = [None] * last
    discount, worth = fraction("discount", discount), rewards[:, last]
    for t in reversed(range(last)):
        fitted = rewards[:, t] > (0 if in_the_money else -np.inf)
        if fitted.any():
            stores[t] = fresh = copy.deepcopy(blank)
            fresh.update(states[fitted, t], worth[fitted])
        rule, worth = StoppingRule(tuple(stores), discount, in_the_money), discount * worth
        if not realised and fitted.any():
            worth[fitted] = rule.continuation(states[fitted, t], t)
        worth = np.where(rule.stops(states[:, t], rewards[:, t], t), rewards[:, t], worth)
    return StoppingRule(tuple(stores), discount, in_the_money)
