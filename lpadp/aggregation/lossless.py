"""Lossless reduction: the coarsest bisimulation (Givan, Dean and Greig 2003), and its ε-version."""

import math
import numbers
from typing import Any, Self

import numpy as np

from lpadp.aggregation.blocks import coarsest_blocks
from lpadp.aggregation.hard import Hard
from lpadp.aggregation.leaders import close_blocks
from lpadp.aggregation.members import listed_states
from lpadp.aggregation.membership import Matrix, indicator
from lpadp.aggregation.options import Options, Pairs
from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.calls import stoppable
from lpadp.mdp.errors import InputError, TooLargeError
from lpadp.mdp.model import Model
from lpadp.mdp.state_index import StateIndex, state_numbers
from lpadp.mdp.storing import Stored
from lpadp.mdp.tabular import TabularMDP

_MOST_STATES = 5_000_000


class BlockNumbers:
    saved_as = "function/blocks"

    def __init__(self, states: IntArray, blocks: IntArray) -> None:
        self._states, self._index, self._blocks = states, StateIndex.of(states), blocks

    def __call__(self, states: IntArray) -> IntArray:
        numbers = state_numbers(self._index, states)
        if (numbers < 0).any():
            raise InputError(
                f"state {tuple(states[numbers.argmin()].tolist())} is in no block, since the "
                "bisimulation covers only the states that its model's start leads to"
            )
        return self._blocks[numbers]

    def stored(self) -> dict[str, Any]:
        return {"states": self._states, "blocks": self._blocks}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        states = stored.integers("states", [None, stored.solved.dimension])
        return cls(states, stored.integers("blocks", [len(states) or 1]))


class Bisimulation(Hard):
    """A hard scheme whose blocks are numbered in order of their first states."""

    def __init__(self, model: Model, states: IntArray, blocks: IntArray, error: float) -> None:
        self.states, self.blocks = states, blocks
        self.size = int(blocks.max()) + 1
        self.error = error
        """Proved: the most by which the reduced model's optimal values differ from the model's."""
        if model.box is None:
            super().__init__(BlockNumbers(states, blocks), states)
        else:
            super().__init__(blocks)

    def __repr__(self) -> str:
        return f"<{len(self.states):,} states in {self.size:,} blocks, error {self.error:.3g}>"


@stoppable
def bisimulation(model: Model, tolerance: float = 0.0) -> Bisimulation:
    """The fewest blocks whose states have the same actions and, for each action, the same cost
    and the same probability of moving into every block. Rounding errors do not count.

    With a `tolerance`, a state may differ from its block's leader by that much in each cost, and
    in each sum of absolute differences of probabilities. There is then no one coarsest partition.
    """
    if not (isinstance(tolerance, numbers.Real) and 0 <= tolerance < math.inf):
        raise InputError(f"tolerance must be a number, at least 0, not {tolerance!r}")
    states, matrix, costs = _table(model)
    traits = costs if model.horizon is None else np.column_stack([costs, model.terminal(states)])
    if tolerance == 0:
        blocks = coarsest_blocks(matrix, traits)
    else:
        blocks = close_blocks(matrix, traits, float(tolerance))
    firsts = np.full(blocks.max() + 1, len(blocks))
    np.minimum.at(firsts, blocks, np.arange(len(blocks)))
    blocks = np.argsort(np.argsort(firsts))[blocks]
    error = _error(model, matrix, traits, blocks) if tolerance else 0.0
    return Bisimulation(model, states, blocks, error)


def _table(model: Model) -> tuple[IntArray, Matrix, FloatArray]:
    """The states, the transition matrix (S·A, S) and the costs (S, A)."""
    if isinstance(model, TabularMDP):
        return model.box.states(), model.transition_matrix, model.costs
    if model.varies_with_time:
        raise InputError(f"{model.name} varies with time, and a bisimulation may not")
    states = listed_states(model, _MOST_STATES if model.parallel else _MOST_STATES // 20)
    if states is None:
        raise TooLargeError(f"{model.name} has too many states to list, as a bisimulation must")
    pairs = Pairs.of(Options.of(model, states))
    return states, pairs.rows(), pairs.costs(None)


def _error(model: Model, matrix: Matrix, traits: FloatArray, blocks: IntArray) -> float:
    """A step of the reduced model errs by at most Δcost + discount × Δprobability × span(V) / 2."""
    from scipy.sparse import eye_array, kron

    actions, size = matrix.shape[0] // len(blocks), int(blocks.max()) + 1
    belongs = indicator(blocks, size)
    means = indicator(blocks, size, 1 / np.bincount(blocks)[blocks]).T
    known = np.where(np.isfinite(traits), traits, 0.0)
    gaps = np.abs(known - (means @ known)[blocks])
    into = matrix @ belongs
    spread, average = (kron(each, eye_array(actions), format="csr") for each in (belongs, means))
    chance_gap = float(abs(into - spread @ (average @ into)).sum(axis=1).max())
    cost_gap, costs = float(gaps[:, :actions].max()), traits[:, :actions]
    cost_span, discount = float(np.ptp(costs[np.isfinite(costs)])), model.discount
    if model.horizon is not None:
        error, span = float(gaps[:, -1].max()), float(np.ptp(traits[:, -1]))
        for _ in range(model.horizon):
            error = cost_gap + discount * (chance_gap * span / 2 + error)
            span = cost_span + discount * span
        return error
    if discount == 1:  # Only the solved values can tell, through the residual.
        return math.inf
    return (cost_gap + discount * chance_gap * cost_span / (1 - discount) / 2) / (1 - discount)
