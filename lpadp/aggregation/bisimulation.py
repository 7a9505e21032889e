"""Lossless reduction: the coarsest bisimulation (Givan, Dean and Greig 2003), and its ε-version.

The partition is refined by random signatures. Each block gets a random number, and a state's
signature is the expected number of its next block. Equal probabilities into every block give equal
signatures up to rounding, and unequal ones almost never do. So a round is one product with a
vector, and one sort.
"""

import math
import numbers
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.sparse import eye_array, kron

from lpadp.aggregation.membership import Matrix, indicator, narrowed
from lpadp.aggregation.outcomes import OptionMatrix, PairMatrix
from lpadp.aggregation.schemes.hard import Hard
from lpadp.mdp.enumeration import listed_states
from lpadp.mdp.kinds.tabular import SparseRows, sparse_rows
from lpadp.mdp.model import Model
from lpadp.mdp.state_index import StateIndex, state_numbers
from lpadp.mdp.storing import Stored
from lpadp.mdp.transitions import runs
from lpadp.runtime.arrays import FloatArray, IntArray, kernel_ready
from lpadp.runtime.compiled import inlined, kernel
from lpadp.runtime.errors import InputError, TooLargeError
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import stoppable

_ROUNDING = 1e-12
_NO_CHANCE = 4e-16
"""What 1 − p − q may leave where it is 0."""
_RARE = 1e-6
_QUIET_ROUNDS = 2
"""Signatures can agree by chance, so the partition must stand up to fresh ones this often."""
_FEW = 32
"""When under 1 in this many states has moved, only their predecessors are looked at."""
_MOST_STATES = 5_000_000


def coarsest_blocks(matrix: Matrix, traits: FloatArray) -> IntArray:
    """Each state's block, given transitions (S·A, S) and the traits (S, k) that must agree."""
    partition, everyone = _Partition(matrix), np.arange(len(traits))
    for column in traits.T:
        # An entry is compared relative to its own size, so that a huge one hides no others.
        if column.min() <= 0:
            partition.split(everyone, np.sign(column))
        partition.split(everyone, np.log(np.abs(column) + (column == 0)).clip(max=1e3))
    quiet, has_rare_moves = 0, bool(((matrix.data > _NO_CHANCE) & (matrix.data < _RARE)).any())
    while quiet < _QUIET_ROUNDS:
        moved = partition.split(everyone, partition.signatures())
        if has_rare_moves and not len(moved):
            moved = partition.split(everyone, partition.signatures_of_rare_moves())
        quiet = 0 if len(moved) else quiet + 1
        while 0 < len(moved) < len(everyone) / _FEW:
            moved = partition.split(*partition.signatures_near(moved))
    return partition.blocks


class _Partition:
    def __init__(self, matrix: Matrix) -> None:
        count = matrix.shape[1]
        self._matrix, self._actions = matrix, matrix.shape[0] // count
        self._rng = generator(0, "bisimulation")
        self.blocks = np.zeros(count, np.int64)
        self._sizes, self._count = np.zeros(count, np.int64), 1
        self._sizes[0] = count

    @cached_property
    def _sources(self) -> Matrix:
        return Matrix(self._matrix.T)

    def _numbers(self, count: int) -> FloatArray:
        return 1 + self._rng.random(count)

    def _over_actions(self, expected: FloatArray) -> FloatArray:
        weights = self._numbers(self._actions) / self._actions
        return np.asarray(expected.reshape(-1, self._actions) @ weights)

    def signatures(self) -> FloatArray:
        return self._over_actions(self._matrix @ self._numbers(self._count)[self.blocks])

    def signatures_of_rare_moves(self) -> FloatArray:
        """From roots of the probabilities into blocks. A tiny one may lead to a huge cost."""
        into = self._matrix @ indicator(self.blocks, self._count)
        into.data = np.maximum(into.data - _NO_CHANCE, 0.0) ** 0.25
        return self._over_actions(into @ self._numbers(self._count) / np.diff(into.indptr).max())

    def signatures_near(self, moved: IntArray) -> tuple[IntArray, FloatArray]:
        """The states that lead to the newest blocks, with signatures from those blocks alone."""
        sources, blocks = self._sources, self.blocks[moved] - self.blocks[moved].min()
        owners, places = runs(sources.indptr[moved + 1] - sources.indptr[moved])
        entries = sources.indptr[moved][owners] + places
        states, actions = np.divmod(sources.indices[entries], self._actions)
        terms = sources.data[entries] * self._numbers(blocks.max() + 1)[blocks[owners]]
        states, numbers = np.unique(states, return_inverse=True)
        sums = np.bincount(numbers, terms * self._numbers(self._actions)[actions]) / self._actions
        return states[sums > _ROUNDING], sums[sums > _ROUNDING]

    def split(self, states: IntArray, signatures: FloatArray) -> IntArray:
        """Cut these states' blocks wherever signatures differ, and return the states that move.

        A block's other states keep its number or, if there are none, its largest piece does.
        """
        if not len(states):
            return states
        order = np.argsort(signatures)
        keys = self.blocks[states[order]].astype(np.min_scalar_type(self._count))
        order = order[np.argsort(keys, kind="stable")]
        states = states[order]
        blocks = self.blocks[states]
        begins = (np.diff(blocks) != 0) | (np.diff(signatures[order]) > _ROUNDING)
        firsts = np.flatnonzero(np.append(True, begins))
        sizes, parents = np.diff(firsts, append=len(states)), blocks[firsts]
        eldest = np.flatnonzero(np.diff(parents, prepend=-1))
        is_whole = np.add.reduceat(sizes, eldest) == self._sizes[parents[eldest]]
        leaves = np.ones(len(firsts), np.bool_)
        leaves[np.lexsort((-sizes, parents))[eldest[is_whole]]] = False
        fresh = self._count + np.arange(leaves.sum())
        np.subtract.at(self._sizes, parents[leaves], sizes[leaves])
        self._sizes[fresh], self._count = sizes[leaves], self._count + len(fresh)
        moved = states[np.repeat(leaves, sizes)]
        self.blocks[moved] = np.repeat(fresh, sizes[leaves])
        return moved


@inlined
def _distance(into: SparseRows, row: int, other: int) -> float:
    """The sum of absolute differences between two rows with sorted columns."""
    entry, end = into.span(row)
    twin, twin_end = into.span(other)
    total, one = 0.0, np.uint64(1)
    while entry < end or twin < twin_end:
        ours = twin == twin_end or (entry < end and into.columns[entry] <= into.columns[twin])
        theirs = entry == end or (twin < twin_end and into.columns[twin] <= into.columns[entry])
        total += abs((into.entries[entry] if ours else 0) - (into.entries[twin] if theirs else 0))
        entry, twin = entry + one if ours else entry, twin + one if theirs else twin
    return total


@inlined
def _is_close(into: SparseRows, traits: FloatArray, state: int, other: int, most: float) -> bool:
    for trait in range(traits.shape[1]):
        ours, theirs = traits[state, trait], traits[other, trait]
        if ours != theirs and not abs(ours - theirs) <= most:
            return False
    actions, action = (len(into.starts) - 1) // len(traits), 0
    while (
        action < actions
        and _distance(into, state * actions + action, other * actions + action) <= most
    ):
        action += 1
    return action == actions


@kernel
def _follow_leaders(
    into: SparseRows,
    traits: FloatArray,
    tolerance: float,
    order: IntArray,
    keys: FloatArray,
    blocks: IntArray,
    leaders: IntArray,
    finer: IntArray,
) -> int:
    """Go through the states by block and then by key, which no close state's differs much from."""
    count = 0
    for state in order:
        finer[state] = count
        for number in range(count - 1, -1, -1):
            leader = leaders[number]
            if blocks[leader] != blocks[state] or keys[state] - keys[leader] > 2 * tolerance:
                break
            if _is_close(into, traits, state, leader, tolerance):
                finer[state] = number
                break
        if finer[state] == count:
            leaders[count] = state
            count += 1
    return count


def close_blocks(matrix: Matrix, traits: FloatArray, tolerance: float) -> IntArray:
    """Each state's block, given transitions (S·A, S) and the traits (S, k) that must be close."""
    count, rng = len(traits), generator(0, "bisimulation")
    traits = kernel_ready(traits, np.float64)
    levels = np.where(np.isfinite(traits), traits, 0.0).mean(axis=1)
    blocks, size = np.zeros(count, np.int64), 1
    while True:
        into = narrowed(matrix @ indicator(blocks, size))
        into.sort_indices()
        keys = levels + (into @ rng.uniform(-1, 1, size)).reshape(count, -1).mean(axis=1)
        order, leaders, finer = np.lexsort((keys, blocks)), *np.empty((2, count), np.int64)
        found = _follow_leaders(
            sparse_rows(into), traits, tolerance, order, keys, blocks, leaders, finer
        )
        if found == size:
            return blocks
        blocks, size = finer, found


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
    if (table := model.as_table()) is not None:
        return table.box.states(), table.transition_matrix, table.costs
    if model.varies_with_time:
        raise InputError(f"{model.name} varies with time, and a bisimulation may not")
    states = listed_states(model, _MOST_STATES if model.is_compiled else _MOST_STATES // 20)
    if states is None:
        raise TooLargeError(f"{model.name} has too many states to list, as a bisimulation must")
    pairs = PairMatrix.of(OptionMatrix.of(model, states))
    return states, pairs.rows(), pairs.costs(None)


def _error(model: Model, matrix: Matrix, traits: FloatArray, blocks: IntArray) -> float:
    """A step of the reduced model errs by at most Δcost + discount × Δprobability × span(V) / 2."""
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
