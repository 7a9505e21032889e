"""Direct search by simulation, over a heuristic's parameters or a value function's weights."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from lpadp.improvement.hints import hints_for
from lpadp.improvement.search.duels import Duels, SearchStage, first_visits, require_endless
from lpadp.improvement.search.solve import short_of_time, solution_of
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.policy import AnyPolicy
from lpadp.mdp.solution import Attempt, Solution
from lpadp.runtime.arrays import FloatArray, as_floats
from lpadp.runtime.errors import InputError, whole_number
from lpadp.runtime.time_limits import Budget, ProgressCallback, stoppable, until_stopped
from lpadp.simulation.choosing import Candidate
from lpadp.simulation.contests import Contest


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SearchedSolution(Solution):
    parameters: FloatArray
    """The best that were found."""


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
    halvings = whole_number("halvings", halvings, 0)
    max_trials = whole_number("max_trials", max_trials)
    require_model(model)
    require_endless(model)
    name = "the given policy"
    if policy is None and (own := hints_for(model).tunable) is not None:
        name, policy, start, steps = own.name, own.policy, own.start, own.steps
    if not callable(policy) or start is None:
        raise InputError("direct search needs a function from parameters to a policy, and a start")
    point, sizes = as_floats(start, "start").ravel().copy(), as_floats(steps, "steps").ravel()
    if len(sizes) not in (1, len(point)):
        raise InputError(f"steps must be one number, or one for each of {len(point)} parameters")
    axes = np.diag(np.broadcast_to(sizes, len(point)))
    moves = [sign * axis for axis in axes if axis.any() for sign in (1, -1)]

    def candidate_at(parameters: FloatArray) -> Candidate:
        made = policy(parameters.copy())
        value = getattr(made, "value", None)  # A greedy policy's, which the solution keeps.
        return Candidate(name, "direct-search", made, value if callable(value) else None)

    incumbent, attempts = candidate_at(point), list[Attempt]()

    def takes(duels: Duels, move: FloatArray) -> bool:
        """Take the move if it is a clear gain."""
        nonlocal incumbent, point
        try:
            candidate = candidate_at(point + move)
        except InputError:
            return False
        if wins := duels.beats(candidate, incumbent, errors=2):
            incumbent, point = candidate, point + move
        attempts.append(Attempt(name, duels.figure(candidate), budget.elapsed, wins))
        budget.report(
            "Searching", f"{len(attempts)} tried, best about {duels.figure(incumbent):.5g}"
        )
        return wins

    with until_stopped() as ending:
        contest, first = Contest(model, seed, budget), SearchStage.first(model, budget)
        visits = first_visits(contest, incumbent.policy, first, contest.rng("direct search"))
        for halved in range(halvings + 1):
            duels, has_moved = Duels(contest, SearchStage(halved, first.scale), visits), True
            while has_moved:
                has_moved = False
                for move in moves:
                    while len(attempts) < max_trials and takes(duels, move / 2**halved):
                        has_moved = True
    status = "iteration_limit" if len(attempts) >= max_trials else ending.status
    found = short_of_time(solution_of(model, incumbent, attempts, status, budget), budget, True)
    return SearchedSolution(**vars(found), parameters=point)
