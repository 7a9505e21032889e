"""Finite horizons, by backward induction."""

from collections.abc import Callable

import numpy as np

from lpadp.exact.iteration import ROUNDING, Answer, overflow, require_finite
from lpadp.exact.numbering import Space
from lpadp.exact.problem import Problem
from lpadp.exact.tabulate import (
    asked_of,
    finite_space,
    most_listed,
    out_of_time,
    patience,
    seems_endless,
)
from lpadp.mdp.enumeration import Search, next_states
from lpadp.mdp.model import Model
from lpadp.mdp.state_index import StateIndex
from lpadp.runtime.arrays import FloatArray
from lpadp.runtime.errors import ModelError, SolveError
from lpadp.runtime.memory import require_memory
from lpadp.runtime.time_limits import Budget, Status


def _layers(model: Model, horizon: int, budget: Budget) -> list[Space] | None:
    """The states that the start can lead to at each time."""
    asked = asked_of(model)

    def layer(index: StateIndex, t: int) -> Space:
        if t in asked:
            index = StateIndex.of(np.concatenate([Space(index).states(), asked[t]]))
        return Space(index)

    layers, room = [layer(StateIndex.of(model.start[None]), 0)], most_listed() // 4
    for t in range(horizon):
        if (index := next_states(model, layers[-1].states(), t, room, budget)) is None:
            if budget.spent:
                raise out_of_time(model)
            return None
        layers.append(layer(index, t + 1))
        room -= layers[-1].count
        if layers[-1].count * (horizon - 1 - t) > room:
            return None
    return layers


def _closure(model: Model, layers: list[Space], budget: Budget) -> Space | None:
    """All the layers' states, if no time leads out of them. Then each has a value at every time."""
    union = Space(StateIndex.of(np.concatenate([layer.states() for layer in layers])))
    if union.count * len(layers) > 20 * sum(layer.count for layer in layers) + 100_000:
        return None
    for t in range(len(layers) - 1):
        index = next_states(model, union.states(), t, union.count, budget)
        if index is None or (union.find(Space(index).states()) < 0).any():
            return None
    model.terminal(union.states())
    return union


def schedule_of(model: Model, budget: Budget) -> list[Space] | None:
    """The states at times 0 to the horizon, if there is one. None if they seem endless."""
    horizon = model.horizon or 0
    if not horizon or model.box is not None or (model.is_finite and not model.varies_with_time):
        space = finite_space(model, budget)
        return None if space is None else [space] * (horizon + 1)
    # A state that no run can be in at some time may break the model there, and that is no fault.
    if not model.varies_with_time:
        try:
            search = Search(model)
            endless = seems_endless(model, search, patience(model) // 50, budget)
            if not endless and search.run(patience(model), budget):
                return [Space(search.index)] * (horizon + 1)
        except ModelError:
            pass
    layers = _layers(model, horizon, budget)
    try:
        union = _closure(model, layers, budget) if layers and model.varies_with_time else None
    except ModelError:
        union = None
    return layers if union is None else [union] * (horizon + 1)


def induct(
    model: Model,
    spaces: list[Space],
    stage: Callable[[int], Problem],
    budget: Budget,
    given: FloatArray | None = None,
) -> Answer:
    """Back up from the horizon. Given values are kept, and their residuals bound their error.

    If it is cut short, the earliest decisions that it reached stand in for those before.
    """
    ends = np.cumsum([0, *(space.count for space in spaces)])
    what = f"a plan for {ends[-1]:,} states and times"
    instead = "use a shorter horizon, a discount in its place, or an approximate method"
    require_memory(ends[-1] * 8.0 * (1 + model.action_size), what, instead)
    values = np.zeros(ends[-1]) if given is None else given
    actions = np.empty((ends[-2], model.action_size), np.int64)
    values[ends[-2] :] = model.sign * model.terminal(spaces[-1].states())
    horizon = reached = len(spaces) - 1
    error = 0.0
    status: Status = "solved"
    try:
        for t in reversed(range(horizon)):
            if budget.spent and reached < horizon:
                status = "time_limit"
                break
            problem, own = stage(t), values[ends[t] : ends[t + 1]]
            residual, choices = np.empty(problem.count), problem.no_choices()
            later = values[ends[t + 1] : ends[t + 2]]
            sweep = problem.backup(later, own, model.discount, residual, choices)
            actions[ends[t] : ends[t + 1]] = problem.actions(choices)
            if given is None:
                own += residual
            size = max(sweep.high, -sweep.low)
            error = model.discount * error + (ROUNDING * size if given is None else size)
            reached = t
            if t % (1 + horizon // 20) == 0:
                budget.report("Solving exactly", f"back to time {t}")
    except KeyboardInterrupt:
        status = "interrupted"
    if not np.isfinite(error):
        raise overflow()
    require_finite(values)
    if not reached:
        return Answer(values, actions, "solved", horizon, error)
    if reached == horizon or spaces[0] is not spaces[reached]:
        if status == "interrupted":
            raise KeyboardInterrupt
        raise SolveError(f"the solve was cut short at time {reached}, with no plan before it")
    for array in values, actions:
        array[: ends[reached]].reshape(reached, -1)[:] = array[
            ends[reached] : ends[reached + 1]
        ].ravel()
    return Answer(values, actions, status, horizon - reached, None)
