"""Policies that work harder at each decision: limited lookahead, and rollout."""

import math

import numpy as np
from numpy.typing import ArrayLike

from lpadp.improvement.bases import zero_value
from lpadp.improvement.samples import distinct
from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.errors import InputError, whole_number
from lpadp.mdp.lookahead import look_ahead
from lpadp.mdp.model import Model
from lpadp.mdp.noise import generator
from lpadp.mdp.policy import AnyPolicy, Policy, ValueFunction
from lpadp.mdp.solution import Solution
from lpadp.simulation.policies import checked_value, greedy
from lpadp.simulation.replications import Replications

_RUNS_AT_ONCE = 1 << 16
_NEGLIGIBLE_WEIGHT, _UNDISCOUNTED_STEPS = 1e-3, 1000


def _value_of(model: Model, value: ValueFunction | Solution) -> ValueFunction:
    function = value.value if isinstance(value, Solution) else value
    if not callable(function):
        raise InputError(f"a value function must be a function of states, not {value!r}")
    return checked_value(model, function)


def lookahead(
    model: Model, value: ValueFunction | Solution, depth: int = 2, discount: float | None = None
) -> Policy:
    """The first action of the best plan for `depth` steps, after which `value` takes over.

    Expectations are exact, so the work grows with the states within `depth` steps.
    """
    factor = model.discount if discount is None else Criterion.of(discount).discount

    def backed_up(later: ValueFunction) -> ValueFunction:
        def values(states: ArrayLike, t: int = 0) -> FloatArray:
            batch, places = distinct(model.as_states(states))
            ahead = look_ahead(model, later, batch, factor, t=t if model.horizon else 0)
            return model.sign * (ahead.cost + factor * (ahead.value + ahead.drift))[places]

        return checked_value(model, values)

    function = _value_of(model, value)
    for _ in range(whole_number("depth", depth) - 1):
        function = backed_up(function)
    return greedy(model, function, discount)


def rollout(
    model: Model,
    policy: AnyPolicy | Solution,
    value: ValueFunction | Solution | None = None,
    *,
    steps: int | None = None,
    runs: int = 64,
    seed: int = 0,
) -> Policy:
    """The action that is best if `policy` takes the next `steps`, and `value` then takes over.

    Each next state is valued by `runs` simulations, on the same random numbers for all states.
    By default they last to the horizon, or until the discount has fallen to 0.001, or 1,000 steps.
    """
    return greedy(model, simulated_values(model, policy, value, steps, runs, seed))


def simulated_values(
    model: Model,
    policy: AnyPolicy | Solution,
    value: ValueFunction | Solution | None,
    steps: int | None,
    runs: int,
    seed: int,
) -> ValueFunction:
    """The values that `rollout` is greedy on."""
    base = policy.policy if isinstance(policy, Solution) else policy
    final = _value_of(model, zero_value(model) if value is None else value)
    runs, seed = whole_number("runs", runs), whole_number("seed", seed, 0)
    length = _default_steps(model) if steps is None else whole_number("steps", steps)

    def simulated(states: IntArray, t: int) -> FloatArray:
        starts, end = np.repeat(states, runs, axis=0), min(t + length, model.horizon or t + length)
        rng = generator(seed, "rollout")
        paths = Replications(
            model, base, rng, len(starts), model.discount, starts=starts, t=t, streams=runs
        )
        while paths.t < end:
            paths.advance(end)
        totals = model.sign * paths.costs + model.discount ** (end - t) * final(paths.states, end)
        return np.asarray(totals.reshape(-1, runs).mean(axis=1))

    def values(states: ArrayLike, t: int = 0) -> FloatArray:
        batch, places = distinct(model.as_states(states))
        pieces = np.array_split(batch, min(1 + len(batch) * runs // _RUNS_AT_ONCE, len(batch)))
        return np.concatenate([simulated(piece, t) for piece in pieces])[places]

    return values


def _default_steps(model: Model) -> int:
    if model.horizon is not None:
        return model.horizon
    if model.discount == 1:
        return _UNDISCOUNTED_STEPS
    return math.ceil(math.log(_NEGLIGIBLE_WEIGHT) / math.log(max(model.discount, 1e-9)))
