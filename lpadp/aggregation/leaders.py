"""Partition refinement up to a tolerance: a state joins a leader in its block that is close."""

import numpy as np

from lpadp.aggregation.membership import Matrix, indicator, narrowed
from lpadp.mdp.arrays import FloatArray, IntArray, kernel_ready
from lpadp.mdp.compiled import inlined, kernel
from lpadp.mdp.noise import generator
from lpadp.mdp.rows import SparseRows, sparse_rows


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
