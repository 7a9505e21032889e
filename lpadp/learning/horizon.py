"""A steady-state problem, cut down to the next few steps from a given state."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from lpadp.exact.solve import solve_exact
from lpadp.mdp.model import Model
from lpadp.mdp.policy import Policy, ValueFunction
from lpadp.mdp.solution import Solution
from lpadp.runtime.arrays import IntArray
from lpadp.runtime.errors import InputError, whole_number
from lpadp.simulation.policies import CheckedValue


def finite_horizon(
    model: Model,
    horizon: int,
    start: ArrayLike | None = None,
    terminal: ValueFunction | None = None,
) -> Model:
    """The model over `horizon` steps from `start`, after which `terminal(states)` is collected."""
    if model.horizon is not None:
        raise InputError(f"{model.name} has a horizon already")
    cut = model.with_criterion(horizon=horizon)
    if start is not None:
        if len(states := model.as_states(start)) != 1:
            raise InputError(f"start must be one state, not {len(states)}")
        cut.start = states[0].copy()
    if terminal is not None:
        vars(cut)["terminal"] = CheckedValue(model, terminal)
    return cut


def receding_horizon(
    model: Model,
    horizon: int,
    solve: Callable[[Model], Solution] = solve_exact,
    terminal: ValueFunction | None = None,
) -> Policy:
    """In each new state, `solve` the next `horizon` steps from there and take the first action."""
    finite_horizon(model, whole_number("horizon", horizon))
    decided: dict[bytes, IntArray] = {}

    def policy(states: ArrayLike, t: int = 0) -> IntArray:
        batch = model.as_states(states)
        for state in batch:
            if state.tobytes() not in decided:
                plan = solve(finite_horizon(model, horizon, state, terminal))
                decided[state.tobytes()] = plan.policy(state[None], 0)
        return model.for_user(np.array([decided[state.tobytes()] for state in batch]))

    return policy
