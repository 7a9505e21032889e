"""Partition refinement by random signatures.

Each block gets a random number, and a state's signature is the expected number of its next block.
Equal probabilities into every block give equal signatures up to rounding, and unequal ones
almost never do. So a round is one product with a vector, and one sort.
"""

from functools import cached_property

import numpy as np

from lpadp.aggregation.membership import Matrix, indicator
from lpadp.aggregation.options import runs
from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.noise import generator

_ROUNDING = 1e-12
_NO_CHANCE, _RARE = 4e-16, 1e-6
"""The first is what 1 − p − q may leave where it is 0."""
_QUIET_ROUNDS = 2
"""Signatures can agree by chance, so the partition must stand up to fresh ones this often."""
_FEW = 32
"""When under 1 in this many states has moved, only their predecessors are looked at."""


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
        self.blocks, self._sizes, self._count = np.zeros(count, np.int64), np.zeros(count, int), 1
        self._sizes[0] = count

    @cached_property
    def _sources(self) -> Matrix:
        return Matrix(self._matrix.T)

    def _numbers(self, count: int) -> FloatArray:
        return 1 + self._rng.random(count)

    def signatures(self) -> FloatArray:
        expected = self._matrix @ self._numbers(self._count)[self.blocks]
        weights = self._numbers(self._actions) / self._actions
        return np.asarray(expected.reshape(-1, self._actions) @ weights)

    def signatures_of_rare_moves(self) -> FloatArray:
        """From roots of the probabilities into blocks. A tiny one may lead to a huge cost."""
        into = self._matrix @ indicator(self.blocks, self._count)
        into.data = np.maximum(into.data - _NO_CHANCE, 0.0) ** 0.25
        expected = into @ self._numbers(self._count) / np.diff(into.indptr).max()
        weights = self._numbers(self._actions) / self._actions
        return np.asarray(expected.reshape(-1, self._actions) @ weights)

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
