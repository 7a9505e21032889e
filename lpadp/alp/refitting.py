"""Where a slow model allows only a few runs, they miss the states that the greedy policy visits.

So the policy's own runs are added to them, and the LP is solved again while there is time.
"""

from collections.abc import Callable
from dataclasses import replace

from lpadp.alp.constraint_states import Source
from lpadp.alp.generation import Generation
from lpadp.alp.solution import AlpSolution
from lpadp.runtime.errors import SolveError
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget
from lpadp.simulation.replications import Replications

_REFITTING_SHARE = 0.6
_TRIAL_STEPS, _STATES_PER_TRIAL_STEP = 100, 3
_CLEARLY_WORSE = 0.1


def refitted(
    first: AlpSolution,
    fit: Callable[[], tuple[AlpSolution, Generation]],
    source: Source,
    seed: int,
    budget: Budget,
) -> AlpSolution:
    """The last fit that did not do clearly worse than those before it, in one short run."""
    model = first.model
    steps = min(model.horizon or _TRIAL_STEPS, len(first.states) // _STATES_PER_TRIAL_STEP)

    def trial(solution: AlpSolution) -> float:
        run = Replications(model, solution.policy, generator(seed, "refitting"), 1, model.discount)
        while run.t < steps:
            run.advance(steps)
        return float(run.costs[0])

    best = latest = first
    if budget.has_used(_REFITTING_SHARE):
        return first
    try:
        least = trial(first)
        while not budget.has_used(_REFITTING_SHARE):
            source.walker = latest.policy
            latest, generation = fit()
            if generation.status != "solved":
                best = replace(best, status=latest.status)
                break
            if (cost := trial(latest)) <= least + _CLEARLY_WORSE * abs(least):
                best, least = latest, min(cost, least)
    except KeyboardInterrupt:
        best = replace(best, status="interrupted")
    except SolveError:  # The first fit stands.
        pass
    return best
