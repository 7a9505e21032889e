"""Aggregation that refines itself, given only a budget."""

import math
from dataclasses import dataclass, replace

from lpadp.aggregation.race import Race, Round
from lpadp.aggregation.reduction import Solved
from lpadp.aggregation.refiners import GridRefiner, GroupRefiner, unreduced
from lpadp.aggregation.trial import Stopped
from lpadp.mdp.budget import Budget
from lpadp.mdp.errors import SolveError, TooLargeError, whole_number
from lpadp.mdp.model import Model
from lpadp.mdp.policy import ValueFunction
from lpadp.mdp.solution import Status
from lpadp.mdp.tabular import TabularMDP

DEFAULT_STATES = 5_000
_STATES_WHEN_TIMED = 200_000
_GROWTH = 1.5


@dataclass(frozen=True)
class Automatic:
    """Refines where the Bellman residual, weighted by visits, is largest.

    It stops at `states` aggregate states or at the solve's time limit. The default is 5,000
    states, or as many as the time allows where there is a limit.
    """

    states: int | None = None

    def __post_init__(self) -> None:
        if self.states is not None:
            whole_number("states", self.states)


def refine(
    model: Model, scheme: Automatic, baseline: ValueFunction | None, seed: int, budget: Budget
) -> tuple[Solved, list[Round]]:
    """Solve finer and finer reduced problems, and keep the one whose policy simulates best."""
    most = int(scheme.states or DEFAULT_STATES)
    if scheme.states is None and budget.remaining < math.inf:
        most = _STATES_WHEN_TIMED
    kind = GroupRefiner if isinstance(model, TabularMDP) else GridRefiner
    refiner, race = kind(model, baseline, most, seed, budget), Race(model, seed, budget)
    status: Status = "solved"
    try:
        if whole := unreduced(model, int(scheme.states or DEFAULT_STATES), refiner.rng):
            return whole.solve(baseline, budget), []
        last, size = None, 1
        while size <= most and (last := refiner.refined(last, race.visits(), size)):
            if race.enter(last, last) and (hedged := refiner.hedged(last, race.leading)):
                race.enter(hedged, last)
            reached = max(size, last.aggregation.size)
            size = min(math.ceil(reached * _GROWTH), most) + (reached == most)
    except Stopped as stop:
        status = stop.status
    except KeyboardInterrupt:
        status = "interrupted"
    except (SolveError, TooLargeError):
        if race.leader is None:
            raise
        status = "time_limit" if budget.spent else "iteration_limit"
    if race.leader is None:
        if status == "interrupted":
            raise KeyboardInterrupt
        raise SolveError("the solve was stopped before it had a policy")
    leader = race.leader
    return leader if status == "solved" else replace(leader, status=status), race.rounds
