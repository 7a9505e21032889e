"""Values beyond the edge of a grid or of representative states."""

import numpy as np

from lpadp.aggregation.quadratic import Quadratic
from lpadp.aggregation.scheme import Aggregation
from lpadp.aggregation.trend import fit_trend
from lpadp.mdp.budget import Budget
from lpadp.mdp.transitions import transitions


def leaks(aggregation: Aggregation) -> bool:
    """Whether a step from the support can cross the aggregation's edge."""
    model, extent = aggregation.model, aggregation.extent
    if extent is None:
        return False
    if model.box is not None and extent.holds(np.array([model.box.lower, model.box.upper])).all():
        return False
    return not extent.holds(transitions(model, aggregation.states).next_states).all()


def extension(aggregation: Aggregation, budget: Budget) -> Quadratic | None:
    """A baseline that is 0 within the edge and follows the fitted trend beyond it.

    So a step outward costs what it would in the model, where a level extension makes it free.
    """
    if aggregation.extent is None or not leaks(aggregation):
        return None
    solved = fit_trend(aggregation, budget, np.ones(aggregation.size))
    if solved.status == "interrupted":
        raise KeyboardInterrupt
    assert isinstance(solved.value.baseline, Quadratic)
    return Quadratic(solved.value.baseline.weights, aggregation.extent)
