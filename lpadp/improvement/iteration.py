"""Damped policy iteration on a policy's own visits, held steady on a wider sample."""

from dataclasses import dataclass

import numpy as np

from lpadp.alp.rows import BellmanRows
from lpadp.basis.value import LinearValue
from lpadp.improvement.equations import projected, squared, tested
from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.budget import Budget

_STEP, _LEAD, _HOLD = 0.5, 4.0, 4.0
"""The last two are in spacings between looks."""


@dataclass(frozen=True)
class PolicyIteration:
    """Visits say nothing of the states that they miss, where a free step can lose stability.

    So a step also pays for changing the Bellman residuals of the wider sample.
    """

    rows: BellmanRows
    spacing: int
    penalty: FloatArray

    @staticmethod
    def held_on(
        rows: BellmanRows,
        spacing: int,
        sample: tuple[IntArray, IntArray, FloatArray],
        budget: Budget,
    ) -> "PolicyIteration":
        penalty = _HOLD * spacing * squared(rows, *sample, budget)[:-1, :-1]
        penalty[rows.weight_count :] = penalty[:, rows.weight_count :] = 0  # The gain is free.
        return PolicyIteration(rows, spacing, penalty)

    def step(
        self, variables: FloatArray, states: IntArray, actions: IntArray, budget: Budget
    ) -> FloatArray:
        """Move toward the value function of the policy that made these visits."""
        sums = tested(self.rows, states, actions, _LEAD * self.spacing, budget) / len(states)
        sums[:-1, :-1] += self.penalty
        sums[:-1, -1] += self.penalty @ variables
        sums[-1, :-1] += np.diag(self.penalty)
        return variables + _STEP * (projected(sums) - variables)


def variables_of(value: object, rows: BellmanRows) -> FloatArray | None:
    """A value function as variables of a basis that has all its terms, or None for any other."""
    if not isinstance(value, LinearValue):
        return None
    own, wanted = (basis.closed_form(rows.model.dimension) for basis in (value.basis, rows.basis))
    if own is None or wanted is None or not set(own.terms) <= set(wanted.terms):
        return None
    places = {wanted.terms[column]: place for place, column in enumerate(rows.columns)}
    weights = rows.model.sign * value.weights
    return np.bincount([places[term] for term in own.terms], weights, rows.count).astype(float)
