"""Aggregation that refines itself, given only a budget."""

import contextlib
import math
from dataclasses import dataclass, replace

from lpadp.aggregation.race import Race, Round
from lpadp.aggregation.reduction import Solved, unsolved
from lpadp.aggregation.refiners import GridRefiner, GroupRefiner, unreduced
from lpadp.aggregation.trial import Stopped
from lpadp.mdp.budget import Budget, OutOfTime
from lpadp.mdp.calls import within
from lpadp.mdp.errors import SolveError, TooLargeError, whole_number
from lpadp.mdp.model import Model
from lpadp.mdp.policy import ValueFunction
from lpadp.mdp.solution import Status
from lpadp.mdp.tabular import TabularMDP

DEFAULT_STATES = 5_000
_STATES_WHEN_TIMED = 200_000
_GROWTH = 1.5
_WHOLE_SHARE = 0.3
"""Of the time, for finding out whether slow functions give few enough states to solve whole."""
_GRACE = 0.1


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

    def most(self, budget: Budget) -> int:
        """The most aggregate states within this budget."""
        return int(self.states or (DEFAULT_STATES if budget.is_unlimited else _STATES_WHEN_TIMED))


def refine(
    model: Model, scheme: Automatic, baseline: ValueFunction | None, seed: int, budget: Budget
) -> tuple[Solved, list[Round]]:
    """Solve finer and finer reduced problems, and keep the one whose policy simulates best."""
    most = scheme.most(budget)
    kind = GroupRefiner if isinstance(model, TabularMDP) else GridRefiner
    refiner, race = kind(model, baseline, most, seed, budget), Race(model, seed, budget)
    status: Status = "solved"
    try:
        with contextlib.suppress(OutOfTime), within(budget.share(_WHOLE_SHARE), _GRACE):
            if whole := unreduced(model, int(scheme.states or DEFAULT_STATES), refiner.rng):
                return whole.solve(baseline, budget), []
        last, size = None, 1
        with within(budget, _GRACE):
            while size <= most and (last := refiner.refined(last, race.visits(), size)):
                if race.enter(last, last) and (hedged := refiner.hedged(last, race.leading)):
                    race.enter(hedged, last)
                reached = max(size, last.aggregation.size)
                size = min(math.ceil(reached * _GROWTH), most) + (reached == most)
    except OutOfTime:
        status = "time_limit"
    except Stopped as stop:
        status = stop.status
    except KeyboardInterrupt:
        status = "interrupted"
    except (SolveError, TooLargeError):
        if race.leader is None and not budget.spent:
            raise
        status = "time_limit" if budget.spent else "iteration_limit"
    if race.leader is None:
        if status == "interrupted":
            raise KeyboardInterrupt
        return unsolved(model, baseline), []
    leader = race.leader
    return leader if status == "solved" else replace(leader, status=status), race.rounds
