"""The LP's rows, as the Bellman inequalities of states and actions.

The variables are a weight for each distinct column of the basis, as costs, and under average
cost a last one for the gain g. With V = Σ weight × column, state x and action a give

    V(x) − discount × E V(x′) [+ g]  ≤  cost(x, a).
"""

from dataclasses import dataclass

import numpy as np

from lpadp.basis import Basis, linear_value
from lpadp.basis.value import LinearValue
from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.compiled import kernel
from lpadp.mdp.errors import TooLargeError
from lpadp.mdp.model import Model
from lpadp.mdp.transitions import transitions

MAX_COLUMNS = 5_000
_ENTRIES_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Rows:
    """matrix @ variables ≤ costs, with each row's state and action side by side in `labels`."""

    matrix: FloatArray
    costs: FloatArray
    labels: IntArray


@kernel
def _combine(
    here: FloatArray,
    after: FloatArray,
    starts: IntArray,
    probabilities: FloatArray,
    discount: float,
    out: FloatArray,
) -> None:
    for row in range(len(here)):
        for column in range(here.shape[1]):
            out[row, column] = (1 - discount) * here[row, column]
        for outcome in range(starts[row], starts[row + 1]):
            weight = discount * probabilities[outcome]
            for column in range(here.shape[1]):
                out[row, column] -= weight * (after[outcome, column] - here[row, column])


class BellmanRows:
    """A discount of 1 means average cost."""

    def __init__(self, model: Model, basis: Basis, discount: float) -> None:
        self.model, self.basis, self.discount = model, basis, discount
        self.has_gain = discount == 1
        form = basis.closed_form(model.dimension)
        if form is None:
            self._width = basis(model.start[None]).shape[1]
            self._columns = np.arange(self._width)
        else:
            self._width = len(form.terms)
            first = {term: column for column, term in reversed(list(enumerate(form.terms)))}
            self._columns = np.sort(list(first.values()))
        if len(self._columns) > MAX_COLUMNS:
            raise TooLargeError(
                f"{basis} has {len(self._columns):,} distinct columns; "
                f"an approximate LP takes at most {MAX_COLUMNS:,}"
            )
        self.count = len(self._columns) + self.has_gain
        """The number of variables."""

    def _variables(self, columns: FloatArray, gain: float) -> FloatArray:
        distinct = columns if len(self._columns) == self._width else columns[..., self._columns]
        return np.insert(distinct, len(self._columns), gain, axis=-1) if self.has_gain else distinct

    def weights(self, variables: FloatArray) -> FloatArray:
        """One for each column of the basis, in the user's sense."""
        weights = np.zeros(self._width)
        weights[self._columns] = self.model.sign * variables[: len(self._columns)]
        return weights

    def gain(self, variables: FloatArray) -> float:
        return float(variables[-1]) if self.has_gain else 0.0

    def value(self, variables: FloatArray) -> LinearValue:
        return linear_value(self.basis, self.weights(variables), self.model.dimension)

    def objective(self, states: IntArray, relevance: FloatArray) -> FloatArray:
        """The relevance-weighted mean of V, or g."""
        if self.has_gain:
            return self._variables(np.zeros(self._width), 1.0)
        return self._variables(self.basis.weighted_sum(states, relevance), 0.0)

    def build(self, states: IntArray, actions: IntArray) -> Rows:
        listed = transitions(self.model, states, actions)
        starts = listed.first_outcomes()
        matrix = np.empty((len(states), self._width))
        step = 1 + _ENTRIES_AT_ONCE * len(states) // (self._width * (starts[-1] + len(states)))
        for first in range(0, len(states), step):
            ends = starts[first : first + step + 1]
            rows, outcomes = slice(first, first + step), slice(ends[0], ends[-1])
            features = self.basis(np.concatenate([states[rows], listed.next_states[outcomes]]))
            here, after = features[: len(ends) - 1], features[len(ends) - 1 :]
            chances = listed.probabilities[outcomes]
            _combine(here, after, ends - ends[0], chances, self.discount, matrix[rows])
        costs = listed.costs.reshape(len(states), -1).sum(axis=1)
        return Rows(self._variables(matrix, 1.0), costs, np.hstack([states, actions]))
