"""What can happen in the disaggregation's support, as sparse matrices."""

from dataclasses import dataclass

import numpy as np

from lpadp.aggregation.membership import Matrix, indicator
from lpadp.mdp.model import Model
from lpadp.mdp.policy import ValueFunction
from lpadp.mdp.state_index import distinct, sorted_distinct
from lpadp.mdp.transitions import Transitions, combinations
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import TooLargeError
from lpadp.runtime.memory import require_memory

MAX_PAIRS = 50_000_000
"""The most support states × distinct actions in a reduced model."""
_ROUNDING = 1e-14
_PILOT_STATES = 128


def outcomes_per_state(model: Model, states: IntArray, t: int = 0) -> float:
    """An estimate from a few of the states."""
    pilot = states[:: 1 + len(states) // _PILOT_STATES].copy()
    return len(model.list_transitions(pilot, t=t).probabilities) / len(pilot)


@dataclass(frozen=True, eq=False)
class OptionMatrix:
    """The options of N states, with a column for each state that they lead to."""

    model: Model
    listed: Transitions
    """Without its next states, for which `targets` stands."""
    targets: IntArray
    """(J, d): the states themselves and all that they lead to, each once."""
    own: IntArray
    """(N,): each state's number among the targets."""
    moves: Matrix
    """(options, J). The probability left over keeps the state where it is."""
    masses: FloatArray
    """(options,): the row sums of `moves`."""

    @staticmethod
    def of(model: Model, states: IntArray, t: int = 0) -> "OptionMatrix":
        if len(states) > _PILOT_STATES:
            words = outcomes_per_state(model, states, t) * (3 * model.dimension + 8)
            what = f"listing {len(states):,} states' transitions"
            require_memory(8 * words * len(states), what, "use fewer aggregate states or members")
        listed = model.list_transitions(states, t=t)
        targets, numbers = distinct(np.concatenate([states, listed.next_states]))
        own, moves = numbers[: len(states)], listed.matrix(numbers[len(states) :], len(targets))
        listed = listed._replace(next_states=targets[:0])
        return OptionMatrix(model, listed, targets, own, moves, moves @ np.ones(len(targets)))

    @property
    def pair_count(self) -> float:
        return float(self.listed.group_sizes().prod(axis=1, dtype=np.float64).sum())

    def costs(self, baseline: ValueFunction | None) -> FloatArray:
        """The options' costs. With a baseline b, an action's add up to c + discount × E b′ − b."""
        if baseline is None:
            return self.listed.costs
        model, listed = self.model, self.listed
        levels = model.sign * baseline(self.targets)
        here = levels[self.own]
        rises = self.moves @ levels - self.masses * np.repeat(here, np.diff(listed.first_options()))
        costs: FloatArray = listed.costs + model.discount * rises
        costs[listed.first_options()[:-1]] -= (1 - model.discount) * here
        return costs


@dataclass(frozen=True, eq=False)
class PairMatrix:
    """The state-action pairs of N states, with the parts of each decision multiplied out."""

    options: OptionMatrix
    actions: IntArray
    """(A, k): the distinct actions, sorted."""
    cells: IntArray
    """i·A + u for each pair."""
    chosen: IntArray
    """(pairs, groups): the options that make it up."""

    @staticmethod
    def of(options: OptionMatrix, limit: float = MAX_PAIRS) -> "PairMatrix":
        _check_size(options.pair_count, limit)
        owners, chosen = combinations(options.listed.group_sizes())
        labels = options.listed.actions(chosen)
        if (tabular := options.model.as_table()) is not None:
            actions, columns = np.arange(tabular.action_count).reshape(-1, 1), labels[:, 0]
        else:
            actions, columns = sorted_distinct(labels)
        _check_size(len(options.own) * len(actions), limit)
        return PairMatrix(options, actions, owners * len(actions) + columns, chosen)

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
        places = indicator(self.cells, len(options.own) * len(self.actions))
        return Matrix(places.T.tocsr() @ (picks @ options.moves + stays))

    def costs(self, baseline: ValueFunction | None) -> FloatArray:
        """(N, A), infinite for an action that a state lacks."""
        table = np.full((len(self.options.own), len(self.actions)), np.inf)
        table.ravel()[self.cells] = self.options.costs(baseline)[self.chosen].sum(axis=1)
        return table


def _check_size(count: float, limit: float) -> None:
    if count > limit:
        raise TooLargeError(
            f"one action for each aggregate state takes {count:.3g} state-action pairs, over the "
            f"limit of {limit:.3g}; let solve_aggregate give each state its own action"
        )
