"""From the largest violation of any row to a proved bound on the optimum.

A V that satisfies every row lies below the optimal cost, because applying the Bellman operator
can only raise it. A V that misses by v is first moved until it satisfies them all.
"""

import numpy as np

from lpadp.alp.rows import BellmanRows
from lpadp.mdp.arrays import FloatArray


def proved_bound(
    problem: BellmanRows, variables: FloatArray, violations: FloatArray, least_cost: float = 0.0
) -> float | None:
    """A lower bound as a cost, given each period's largest violation over all states and actions.

    Under total cost, `least_cost` is the least cost of a step outside the absorbing states.
    """
    model, kind = problem.model, problem.criterion.kind
    if problem.criterion != model.criterion or not np.isfinite(violations).all():
        return None
    if kind == "average":
        return problem.gain(variables) - float(violations[0])
    start = model.sign * float(problem.value(variables)(model.start[None])[0])
    if kind == "discounted":
        return start - float(violations[0]) / (1 - problem.discount)
    if kind == "finite":
        return start - float(violations @ problem.discount ** np.arange(problem.periods))
    if least_cost <= 0:  # Nothing limits the number of steps over which violations add up.
        return None
    # Lowering V by v mends the absorbing states, and then shrinking it mends the others.
    violation = max(float(violations[0]), 0.0)
    return (start - violation) / (1 + violation / least_cost)
