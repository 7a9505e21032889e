"""Fewer states, where a slow model or basis could not work through them all in the time."""

import numpy as np

from lpadp.alp.constraint_states import MOMENT, Sample
from lpadp.alp.rows import BellmanRows
from lpadp.alp.scan import Shard
from lpadp.runtime.arrays import IntArray
from lpadp.runtime.time_limits import Budget, Pace, working_seconds

_SCANNING_SHARE = 0.6
"""Of the time that is left."""
_ROUNDS, _WHOLE_SCANS, _SHORTLISTED = 25, 4, 5_000
"""About how many rounds an LP takes, how many scan all states, and the states in the others."""
_FIRST_STATES = 2


def affordable(
    problem: BellmanRows, sample: Sample, budget: Budget, fits: int = 1
) -> IntArray | None:
    """The positions of as many random states as fit in the time, or None if all of them do.

    Each batch is scanned twice, since what a model or a basis has worked out once may be kept.
    `fits` is about how many LPs will be solved on these states.
    """
    model = problem.model
    is_compiled = model.is_compiled and problem.basis.closed_form(model.dimension) is not None
    if budget.is_unlimited or is_compiled:
        return None
    order = np.random.default_rng(0).permutation(len(sample))
    left, done = max(_SCANNING_SHARE * budget.remaining, MOMENT), 0
    pace, variables = Pace(len(sample), _FIRST_STATES), np.zeros(problem.count)
    while done < len(sample):
        if done and left <= 0:
            return np.sort(order[:done])
        with pace as size:
            shard, times = Shard(sample[np.sort(order[done : done + size])]), [working_seconds()]
            for _ in range(2):
                shard.excesses(problem, variables, proves=False)
                times.append(working_seconds())
        first, second = np.diff(times)
        # A basis in Python is called again here, by the objective, and by a shortlist's scan.
        repeats = 1 if problem.basis.closed_form(model.dimension) else 3 * fits
        scans = _ROUNDS if done < _SHORTLISTED else _WHOLE_SCANS
        taken = repeats * first + scans * second
        left, done = left - taken, done + size
        if size >= 16 * _FIRST_STATES and taken / size * (len(sample) - done) <= left / 2:
            break
    return None
