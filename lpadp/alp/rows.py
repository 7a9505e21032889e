"""The LP's rows, as the Bellman inequalities of states and actions.

The variables are a weight for each distinct column of the basis, as costs. With
V = Σ weight × column, state x and action a give

    discounted      V(x) − discount × E V(x′) ≤ cost(x, a)
    average         V(x) − E V(x′) + g ≤ cost(x, a), with g one more variable
    total           V(x) − E V(x′) ≤ cost(x, a), or V(x) ≤ 0 if a stays at x for free
    finite horizon  V_t(x) − discount × E V_t+1(x′) ≤ cost(x, a), with weights for each period
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from lpadp.basis import Basis, linear_value
from lpadp.basis.terms import differences
from lpadp.basis.value import LinearValue, StagedValue
from lpadp.lp.highs import Matrix, stacked
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.model import Model
from lpadp.mdp.policy import Policy
from lpadp.mdp.residuals import optimum_bound
from lpadp.mdp.transitions import Transitions, all_actions, free_stays
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray, kernel_ready
from lpadp.runtime.compiled import kernel
from lpadp.runtime.errors import TooLargeError
from lpadp.runtime.threads import batches
from lpadp.simulation.policies import greedy
from lpadp.simulation.samplers import require_sample

MAX_COLUMNS = 5_000
MAX_VARIABLES = 200_000
SIDE_ROW = -1
"""The time in the label of a row that is not a Bellman inequality."""
_ENTRIES_AT_ONCE = 1 << 18
_WIDEST_DENSE = 500

_Step = tuple[FloatArray, FloatArray, FloatArray]
"""The costs, φ(x), and φ(x) − discount × E φ(x′)."""


@dataclass(frozen=True)
class Sample:
    """States with their times, which are sorted, and perhaps one action (n, k) for each."""

    times: IntArray
    states: IntArray
    actions: IntArray | None = None

    @staticmethod
    def labelled(labels: IntArray, dimension: int) -> "Sample":
        """The times, states and any actions in labels such as those of `Rows`."""
        times, states, actions = np.split(labels, [1, 1 + dimension], axis=1)
        # Real-valued states make the whole label real.
        taken = actions.astype(np.int64) if actions.shape[1] else None
        return Sample(times.ravel().astype(np.int64), states.copy(), taken)

    def labels(self) -> IntArray:
        """Each entry's time, state and any action side by side."""
        parts = self.times, self.states, self.actions
        return np.column_stack([part for part in parts if part is not None])

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, rows: IntArray | slice) -> "Sample":
        actions = None if self.actions is None else self.actions[rows]
        return Sample(self.times[rows], self.states[rows], actions)

    def with_random_actions(self, model: Model, each: int, rng: np.random.Generator) -> "Sample":
        require_sample(model, len(self) * each)
        times, states = np.repeat(self.times, each), np.repeat(self.states, each, axis=0)
        pieces = period_slices(times, len(times))
        actions = [model.random_actions(states[piece], rng, t) for t, piece in pieces]
        return Sample(times, states, np.concatenate(actions))

    def with_all_actions(self, model: Model) -> tuple["Sample", IntArray]:
        """An entry for each action, unless the actions are given, and where its state came from."""
        if self.actions is not None:
            return self, np.arange(len(self))
        owners, actions = [], []
        for t, piece in period_slices(self.times, len(self)):
            rows, listed = all_actions(model, self.states[piece], t)
            owners.append(piece.start + rows)
            actions.append(listed)
            require_sample(model, 4 * sum(map(len, owners)))
        rows = np.concatenate(owners)
        return Sample(self.times[rows], self.states[rows], np.concatenate(actions)), rows


@dataclass(frozen=True)
class Rows:
    """matrix @ variables ≤ costs. A row's label is its time, state and action side by side."""

    matrix: Matrix
    costs: FloatArray
    labels: IntArray

    def __getitem__(self, rows: IntArray | BoolArray | slice) -> "Rows":
        return Rows(self.matrix[rows], self.costs[rows], self.labels[rows])

    def violations(
        self, variables: FloatArray, typical_cost: float
    ) -> tuple[FloatArray, FloatArray]:
        """By how much each row is violated, and the size of its terms."""
        sizes = abs(self.matrix) @ np.abs(variables) + np.abs(self.costs) + typical_cost
        return self.matrix @ variables - self.costs, sizes

    @staticmethod
    def joined(blocks: Sequence["Rows"]) -> "Rows":
        if len(blocks) == 1:
            return blocks[0]
        return Rows(
            stacked([block.matrix for block in blocks]),
            np.concatenate([block.costs for block in blocks]),
            np.concatenate([block.labels for block in blocks]),
        )


def period_slices(times: IntArray, longest: int) -> list[tuple[int, slice]]:
    """Slices of at most `longest` entries over which `times` is constant, each with its time."""
    edges = [0, *(np.flatnonzero(np.diff(times)) + 1).tolist(), len(times)]
    return [
        (int(times[first]), slice(first, min(first + longest, end)))
        for start, end in itertools.pairwise(edges)
        for first in range(start, end, longest)
    ]


@kernel
def _combine(
    features: FloatArray, starts: IntArray, chances: FloatArray, discount: float, out: FloatArray
) -> None:
    """φ(x) − discount × E φ(x′), from the features of the states and then of their outcomes."""
    for row in range(len(out)):
        here = features[row]
        for column in range(len(here)):
            out[row, column] = (1 - discount) * here[column]
        for outcome in range(starts[row], starts[row + 1]):
            weight, after = discount * chances[outcome], features[len(out) + outcome]
            for column in range(len(here)):
                out[row, column] -= weight * (after[column] - here[column])


class BellmanRows:
    """An LP's variables, and its rows for any states and actions.

    The variables are each period's weights, then any gain, then any that are reserved, and last
    `extra` ones for other rows to use. `criterion` is the LP's own, and may not be the model's.
    """

    def __init__(self, model: Model, basis: Basis, criterion: Criterion, extra: int = 0) -> None:
        self.model, self.basis, self.criterion = model, basis, criterion
        self.discount, self.periods = criterion.discount, criterion.horizon or 1
        self.has_gain, self._extra = criterion.kind == "average", extra
        form = basis.closed_form(model.dimension)
        if form is None:
            self._width = basis(model.start[None]).shape[1]
            self.columns = np.arange(self._width)
        else:
            self._width = len(form.terms)
            first = {term: column for column, term in reversed(list(enumerate(form.terms)))}
            self.columns = np.sort(list(first.values()))
        self.weight_count = self.periods * len(self.columns)
        self.count = self.weight_count + self.has_gain + extra
        """The number of variables."""
        if len(self.columns) > MAX_COLUMNS or self.count > MAX_VARIABLES:
            raise TooLargeError(
                f"{basis} has {len(self.columns):,} distinct columns, giving {self.count:,} "
                f"variables; the limits are {MAX_COLUMNS:,} and {MAX_VARIABLES:,}"
            )

    def reserve(self, count: int) -> IntArray:
        """Add variables ahead of the `extra` ones, before any row is built."""
        first, self.count = self.count - self._extra, self.count + count
        return np.arange(first, first + count)

    def weights(self, variables: FloatArray) -> FloatArray:
        """In the user's sense, with shape (K,), or (horizon, K)."""
        weights = np.zeros((self.periods, self._width))
        by_period = variables[: self.weight_count].reshape(self.periods, -1)
        weights[:, self.columns] = self.model.sign * by_period
        return weights if self.criterion.horizon else weights[0]

    def gain(self, variables: FloatArray) -> float:
        return float(variables[self.weight_count]) if self.has_gain else 0.0

    def value(self, variables: FloatArray) -> LinearValue | StagedValue:
        if self.criterion.horizon:
            return StagedValue(self.model, self.basis, self.weights(variables))
        return linear_value(self.basis, self.weights(variables), self.model.dimension)

    def policy(self, variables: FloatArray) -> Policy:
        return greedy(self.model, self.value(variables), self.discount)

    def prices(self, variables: FloatArray) -> FloatArray | None:
        """Those of the budgets on second costs, if there are any."""
        return None

    def charges(
        self, variables: FloatArray, first: int, rows: slice | IntArray
    ) -> FloatArray | None:
        """What the prices add to the costs of these rows of the sample, counted from `first`."""
        return None

    def bound(
        self, variables: FloatArray, violations: FloatArray, least_cost: float = 0.0
    ) -> float | None:
        """A lower bound as a cost, given each period's largest violation over all the model's rows.

        Under total cost, `least_cost` is the least cost of a step before the process ends.
        """
        model = self.model
        if self.criterion != model.criterion:
            return None
        if self.has_gain:
            start = self.gain(variables)
        else:
            start = model.sign * float(self.value(variables)(model.start[None])[0])
        return optimum_bound(self.criterion, start, -violations, least_cost)

    def objective(self, weighed: Sample, relevance: FloatArray) -> FloatArray:
        """Σ relevance × V, or g."""
        means = np.zeros((self.periods, self._width))
        if not self.has_gain:
            for t, piece in period_slices(weighed.times, len(weighed)):
                means[t] += self.basis.weighted_sum(weighed.states[piece], relevance[piece])
        return self.objective_from(means)

    def objective_from(self, means: FloatArray) -> FloatArray:
        """The objective, given each column's relevance-weighted sum in each period."""
        objective = np.zeros(self.count)
        if self.has_gain:
            objective[self.weight_count] = 1.0
        else:
            objective[: self.weight_count] = means[:, self.columns].ravel()
        return objective

    def build(self, times: IntArray, states: IntArray, actions: IntArray) -> Rows:
        """The rows of checked states and actions (n, k), fastest when `times` is sorted."""
        pieces = period_slices(times, 1 + _ENTRIES_AT_ONCE // self._width)
        return Rows.joined([self._build(t, states[each], actions[each]) for t, each in pieces])

    def dense(self, states: IntArray, actions: IntArray) -> tuple[FloatArray, FloatArray]:
        """Under discounting or average cost: each variable's feature, and each row with its cost.

        The feature of g is 1.
        """
        costs, here, change = self._step(0, states, actions)
        gain = np.ones((len(states), int(self.has_gain)))
        return np.hstack([here, gain]), np.hstack([change, gain, costs[:, None]])

    def rows_of(self, pairs: Sample) -> Rows:
        assert pairs.actions is not None
        return self.build(pairs.times, pairs.states, pairs.actions)

    def rebuild(self, labels: IntArray) -> Rows:
        return self.rows_of(Sample.labelled(labels, self.model.dimension))

    def side_rows(self, matrix: Matrix, limits: FloatArray) -> Rows:
        """Any other rows, matrix @ variables ≤ limits."""
        width = 1 + self.model.dimension + self.model.action_size
        return Rows(matrix, limits, np.full((len(limits), width), SIDE_ROW, np.int64))

    def _build(self, t: int, states: IntArray, actions: IntArray) -> Rows:
        costs, here, block = self._step(t, states, actions)
        if self.criterion.horizon:
            block = here if t + 1 == self.criterion.horizon else np.hstack([here, block - here])
        elif self.has_gain:
            block = np.hstack([block, np.ones((len(states), 1))])
        labels = np.hstack([np.full((len(states), 1), t), states, actions])
        return Rows(self._placed(block, t * len(self.columns)), costs, labels)

    def _step(self, t: int, states: IntArray, actions: IntArray) -> _Step:
        """On the distinct columns."""
        model, form = self.model.as_factored(), self.basis.closed_form(self.model.dimension)
        if model is None or form is None or self.criterion.kind == "total":
            costs, here, change = self._listed(t, states, actions)
        else:  # The model and the basis both factorise, so no outcomes need be listed.
            (costs, chances), here = model.step(states, actions), self.basis(states)
            change = here - self.discount * form.products.means(chances)
        if len(self.columns) < self._width:
            here, change = here[:, self.columns], change[:, self.columns]
        return costs, here, change

    def _listed(self, t: int, states: IntArray, actions: IntArray) -> _Step:
        model = self.model
        listed = model.list_transitions(states, actions, t)
        costs = listed.costs.reshape(len(states), -1).sum(axis=1)
        form = self.basis.closed_form(model.dimension)
        if form is not None and states.dtype.kind == "i":
            here, change = differences(form.incidence, states, listed, self.discount)
        else:
            here, change = self._differences(self.basis, states, listed)
        if self.criterion.kind == "total":
            ends = free_stays(listed, states).some
            change[ends] = here[ends]
        if t + 1 == self.criterion.horizon:
            final, fall = self._differences(lambda x: model.terminal(x)[:, None], states, listed)
            costs += model.sign * (final - fall).ravel()
        return costs, here, change

    def _differences(
        self, function: Callable[[IntArray], FloatArray], states: IntArray, listed: Transitions
    ) -> tuple[FloatArray, FloatArray]:
        """f(x), and f(x) − discount × E f(x′)."""
        starts = listed.first_outcomes()
        step = 1 + _ENTRIES_AT_ONCE * len(states) // (self._width * (starts[-1] + len(states)))
        heres, changes = [], []
        for rows in batches(len(states), step):
            ends = starts[rows.start : rows.stop + 1]
            outcomes = slice(ends[0], ends[-1])
            points = np.concatenate([states[rows], listed.next_states[outcomes]])
            features = kernel_ready(function(points), np.float64)
            heres.append(features[: len(ends) - 1].copy())
            changes.append(np.empty_like(heres[-1]))
            chances = listed.probabilities[outcomes]
            _combine(features, ends - ends[0], chances, self.discount, changes[-1])
        return np.concatenate(heres), np.concatenate(changes)

    def _placed(self, block: FloatArray, first: int) -> Matrix:
        """Rows over all the variables, with `block` from column `first` on."""
        if block.shape[1] == self.count <= _WIDEST_DENSE:
            return block
        if self.count <= _WIDEST_DENSE:
            return np.pad(block, ((0, 0), (first, self.count - first - block.shape[1])))
        own = scipy.sparse.csr_array(block)
        parts = own.data, own.indices + first, own.indptr
        return scipy.sparse.csr_array(parts, shape=(len(block), self.count))
