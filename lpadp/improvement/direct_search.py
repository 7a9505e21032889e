"""Direct search by simulation, over a heuristic's parameters or a value function's weights."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from lpadp.improvement.hints import hints_for
from lpadp.improvement.search.race import (
    Entrant,
    Race,
    affordable_scale,
    first_visits,
    race_for,
    require_endless,
)
from lpadp.improvement.search.solve import short_of_time, solution_of, until_stopped
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy
from lpadp.mdp.solution import Attempt, Solution
from lpadp.runtime.arrays import FloatArray, as_floats
from lpadp.runtime.errors import InputError, whole_number
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget, ProgressCallback, stoppable


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SearchedSolution(Solution):
    parameters: FloatArray


@stoppable
def direct_search(
    model: Model,
    policy: Callable[[FloatArray], AnyPolicy] | None = None,
    start: ArrayLike | None = None,
    steps: ArrayLike = 1.0,
    *,
    halvings: int = 3,
    max_trials: int = 500,
    time_limit: float | None = None,
    seed: int = 0,
    progress: ProgressCallback | None = None,
) -> SearchedSolution:
    """Find parameters with a low cost for `policy(parameters)`, by compass search from `start`.

    Each parameter is moved by its step for as long as simulation confirms a gain. When none
    moves, the steps are halved and the simulations doubled, up to `halvings` times. A step of 0
    fixes a parameter. `policy` may raise an `InputError` to refuse a point. By default the
    model's own tunable heuristic is searched.
    """
    budget = Budget(time_limit, progress)
    halvings, max_trials = (
        whole_number("halvings", halvings, 0),
        whole_number("max_trials", max_trials),
    )
    require_endless(model)
    name = "the given policy"
    if policy is None and (own := hints_for(model).tunable) is not None:
        name, policy, start, steps = own.name, own.policy, own.start, own.steps
    if not callable(policy) or start is None:
        raise InputError("direct search needs a function from parameters to a policy, and a start")
    point, sizes = as_floats(start, "start").ravel().copy(), as_floats(steps, "steps").ravel()
    if len(sizes) not in (1, len(point)):
        raise InputError(f"steps must be one number, or one for each of {len(point)} parameters")
    moves = [row for row in np.diag(np.broadcast_to(sizes, len(point))) if row.any()]

    def entrant(parameters: FloatArray) -> Entrant:
        made, shown = policy(parameters.copy()), parameters.round(12).tolist()
        repeat = f"{name} with the parameters {shown}"
        return Entrant(name, "direct-search", made, getattr(made, "value", None), repeat)

    best, attempts = entrant(point), list[Attempt]()

    def tried(race: Race, move: FloatArray) -> bool:
        """Take the move if it is a clear gain."""
        nonlocal best, point
        try:
            challenger = entrant(point + move)
        except InputError:
            return False
        if wins := race.verdict(challenger, best).wins(2):
            best, point = challenger, point + move
        attempts.append(Attempt(name, race.figure(challenger), budget.elapsed, wins))
        budget.report("Searching", f"{len(attempts)} tried, best about {race.figure(best):.5g}")
        race.keep_only(best)
        return wins

    def settle(race: Race, scale: float) -> None:
        moved = True
        while moved:
            moved = False
            for move in (sign * scale * each for each in moves for sign in (1, -1)):
                while len(attempts) < max_trials and tried(race, move):
                    moved = True

    def work() -> None:
        scale, rng = affordable_scale(model, budget), generator(seed, "direct search")
        visits = first_visits(model, best.policy, rng, budget, scale)
        for stage in range(halvings + 1):
            settle(race_for(model, visits, stage, seed, budget, scale=scale)[0], 0.5**stage)

    status = until_stopped(work)
    status = "iteration_limit" if len(attempts) >= max_trials else status
    found = short_of_time(solution_of(model, best, attempts, status, budget), budget, True)
    return SearchedSolution(**vars(found), parameters=point)
