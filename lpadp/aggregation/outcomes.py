"""What can happen in the disaggregation's support, as sparse matrices."""

from dataclasses import dataclass

import numpy as np

from lpadp.aggregation.membership import Matrix, indicator
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.model import Model
from lpadp.mdp.policy import ValueFunction
from lpadp.mdp.state_index import StateIndex, state_numbers
from lpadp.mdp.transitions import transitions
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import TooLargeError
from lpadp.runtime.memory import require_memory

MAX_PAIRS = 50_000_000
"""The most support states × distinct actions in a reduced model."""
_ROUNDING = 1e-14
_PILOT_STATES = 128


def distinct(states: IntArray) -> tuple[IntArray, IntArray]:
    """The distinct rows in order of first appearance, and each row's number among them."""
    if states.dtype.kind == "f":  # Real states are compared by their bits, with −0 made 0.
        found, numbers = distinct((states + 0.0).view(np.int64))
        return found.view(np.float64), numbers
    index = StateIndex.of(states)
    return index.states[: index.filled[0]].copy(), state_numbers(index, states)


def sorted_distinct(rows: IntArray) -> tuple[IntArray, IntArray]:
    """The distinct rows in lexicographic order, and each row's number among them."""
    found, numbers = distinct(rows)
    order = np.lexsort(found.T[::-1])
    return found[order], np.argsort(order)[numbers]


def outcomes_per_state(model: Model, states: IntArray, t: int = 0) -> float:
    """An estimate from a few of the states."""
    pilot = states[:: 1 + len(states) // _PILOT_STATES].copy()
    return len(transitions(model, pilot, t=t).probabilities) / len(pilot)


def runs(counts: IntArray) -> tuple[IntArray, IntArray]:
    """For runs of these lengths laid end to end: each item's run, and its place in the run."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


@dataclass(frozen=True, eq=False)
class Options:
    """The options of N states. As in `Transitions`, each state has 1 + parts groups of them."""

    model: Model
    first: IntArray
    """(N, groups): each group's first option."""
    counts: IntArray
    """(N, groups)."""
    labels: IntArray
    plain_costs: FloatArray
    targets: IntArray
    """(J, d): the states themselves and all that they lead to, each once."""
    own: IntArray
    """(N,): each state's number among the targets."""
    moves: Matrix
    """(options, J). The probability left over keeps the state where it is."""
    masses: FloatArray
    """(options,): the row sums of `moves`."""

    @staticmethod
    def of(model: Model, states: IntArray, t: int = 0) -> "Options":
        if len(states) > _PILOT_STATES:
            words = outcomes_per_state(model, states, t) * (3 * model.dimension + 8)
            what = f"listing {len(states):,} states' transitions"
            require_memory(8 * words * len(states), what, "use fewer aggregate states or members")
        listed = transitions(model, states, t=t)
        targets, numbers = distinct(np.concatenate([states, listed.next_states]))
        moves = Matrix(
            (listed.probabilities, numbers[len(states) :], listed.outcome_start),
            shape=(len(listed.costs), len(targets)),
        )
        return Options(
            model,
            listed.option_start[:-1].reshape(len(states), -1),
            np.diff(listed.option_start).reshape(len(states), -1),
            listed.labels,
            listed.costs,
            targets,
            numbers[: len(states)],
            moves,
            np.asarray(moves @ np.ones(len(targets))),
        )

    @property
    def joint_count(self) -> float:
        """The number of state-action pairs."""
        return float(self.counts.prod(axis=1, dtype=np.float64).sum())

    def least(self, scores: FloatArray) -> FloatArray:
        """(N, groups): the least of each group's scores."""
        return np.minimum.reduceat(scores, self.first.ravel()).reshape(self.first.shape)

    def excess(self, scores: FloatArray) -> FloatArray:
        """How far each option's score is above the least in its group."""
        return scores - np.repeat(self.least(scores), self.counts.ravel())

    def costs(self, baseline: ValueFunction | None) -> FloatArray:
        """The options' costs. With a baseline b, an action's add up to c + discount × E b′ − b."""
        if baseline is None:
            return self.plain_costs
        model = self.model
        levels = model.sign * baseline(self.targets)
        here = levels[self.own]
        rises = self.moves @ levels - self.masses * np.repeat(here, self.counts.sum(axis=1))
        costs: FloatArray = self.plain_costs + model.discount * rises
        costs[self.first[:, 0]] -= (1 - model.discount) * here
        return costs


@dataclass(frozen=True, eq=False)
class Pairs:
    """The state-action pairs of N states, with the parts of each decision multiplied out."""

    options: Options
    actions: IntArray
    """(A, k): the distinct actions, sorted."""
    cells: IntArray
    """i·A + u for each pair."""
    chosen: IntArray
    """(pairs, groups): the options that make it up."""

    @staticmethod
    def of(options: Options, limit: float = MAX_PAIRS) -> "Pairs":
        model, count = options.model, len(options.first)
        _check_size(options.joint_count, limit)
        owners, chosen = np.arange(count), options.first[:, :1]
        for group in range(1, options.first.shape[1]):
            pairs, places = runs(options.counts[owners, group])
            owners = owners[pairs]
            chosen = np.column_stack([chosen[pairs], options.first[owners, group] + places])
        labels = options.labels[chosen[:, 1:]].reshape(len(owners), -1)
        if isinstance(model, TabularMDP):
            actions, columns = np.arange(model.action_count).reshape(-1, 1), labels[:, 0]
        else:
            actions, columns = sorted_distinct(labels)
        _check_size(count * len(actions), limit)
        return Pairs(options, actions, owners * len(actions) + columns, chosen)

    def rows(self) -> Matrix:
        """(N·A, J): the transition probabilities, empty for an action that a state lacks."""
        options, (count, groups) = self.options, self.chosen.shape
        starts = np.arange(count + 1) * groups
        picks = Matrix(
            (np.ones(self.chosen.size), self.chosen.ravel(), starts), (count, len(options.masses))
        )
        left_over = 1 - picks @ options.masses
        left_over[left_over < _ROUNDING] = 0.0
        own = options.own[self.cells // len(self.actions)]
        stays = indicator(own, len(options.targets), left_over)
        places = indicator(self.cells, len(options.first) * len(self.actions))
        return Matrix(places.T.tocsr() @ (picks @ options.moves + stays))

    def costs(self, baseline: ValueFunction | None) -> FloatArray:
        """(N, A), infinite for an action that a state lacks."""
        table = np.full((len(self.options.first), len(self.actions)), np.inf)
        table.ravel()[self.cells] = self.options.costs(baseline)[self.chosen].sum(axis=1)
        return table


def _check_size(count: float, limit: float) -> None:
    if count > limit:
        raise TooLargeError(
            f"one action for each aggregate state takes {count:.3g} state-action pairs, over the "
            f"limit of {limit:.3g}; let solve_aggregate give each state its own action"
        )
