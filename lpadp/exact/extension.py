"""Carry a truncated solve on to states that its box does not settle."""

from collections.abc import Mapping

import numpy as np

from lpadp.exact.faces import GROWTH
from lpadp.exact.finite import ALGORITHMS
from lpadp.exact.growth import TOLERANCE, TRUSTED, continued, solve_growing
from lpadp.exact.iteration import Limits
from lpadp.exact.lookup import TablePolicy
from lpadp.exact.solution import name_states
from lpadp.mdp.box import UNBOUNDED, Box
from lpadp.mdp.solution import Solution
from lpadp.runtime.arrays import IntArray
from lpadp.runtime.errors import SolveError, TooLargeError
from lpadp.runtime.time_limits import Budget, Status

_SETTLED = 1 - 1 / GROWTH
"""A state within this share of the way to the faces has as much room as the start had on the box
before, which was enough."""
_REASONS: dict[Status, str] = {
    "time_limit": "time ran out before the answer settled",
    "iteration_limit": "the answer did not settle on the largest box that could be solved",
}


def _doubtful(solution: Solution, policy: TablePolicy, asked: Mapping[int, IntArray]) -> IntArray:
    """The states that were not solved, or lie near enough to a face for it to sway them."""
    assert solution.truncation is not None
    box, start, trusted = solution.truncation.box, solution.model.start, policy.trusted
    assert trusted is not None
    has_settled = solution.truncation.change is not None and solution.status == "truncated"
    share = _SETTLED if has_settled else TRUSTED
    lower, upper = (
        start + (share * (end - start)).astype(np.int64) for end in (box.lower, box.upper)
    )
    sure = Box(
        np.where(trusted.lower > -UNBOUNDED, lower, -UNBOUNDED),
        np.where(trusted.upper < UNBOUNDED, upper, UNBOUNDED),
    )
    spaces = policy.schedule.spaces
    return np.concatenate(
        [states[~sure.holds(states) | (spaces[t].find(states) < 0)] for t, states in asked.items()]
    )


def extended(
    solution: Solution, policy: TablePolicy, asked: Mapping[int, IntArray], budget: Budget
) -> Solution:
    """The solution if it holds in the states `asked` at each time, or else one that does."""
    model, truncation = solution.model, solution.truncation
    if truncation is None or not len(doubtful := _doubtful(solution, policy, asked)):
        return solution
    limits, initial = Limits(budget, TOLERANCE), continued(solution)
    try:
        wider = solve_growing(model, ALGORITHMS["auto"], initial, limits, asked, truncation.box)
    except (SolveError, TooLargeError) as error:
        reason = str(error)
    else:
        if wider.status == "interrupted":
            raise KeyboardInterrupt
        if wider.status not in _REASONS:
            return wider
        reason = _REASONS[wider.status]
    advice = (
        "Give lpadp decide a longer --time-limit" if budget.spent else "Ask about nearer states"
    )
    raise SolveError(
        f"{model.name} was {repr(truncation).strip('<>')}, which does not settle "
        f"{name_states(model, doubtful)}, and the solve could not be extended so far: {reason}. "
        f"{advice}, or take solution.policy(states), which acts as in a like state further in"
    )
