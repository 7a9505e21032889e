"""A million-state table reduced to a thousand states, beside SciPy's sparse triple product.

    python benchmarks/aggregation_speed.py

Our time runs from the labels to a checked model. SciPy gets its outer matrices for free, in
either order of multiplication, and is spared the costs.
"""

import numpy as np
import scipy.sparse
from common import best_time

import lpadp
from lpadp.aggregation import Hard, bisimulation, reduce

STATES, BLOCKS, ACTIONS, TARGETS = 1_000_000, 1_000, 2, 3


def planted(rng):
    """Each block leads to a few others, and each of its states to two random members of each."""
    members = rng.permutation(STATES).astype(np.int32).reshape(BLOCKS, -1)
    labels = np.empty(STATES, np.int64)
    labels[members] = np.arange(BLOCKS)[:, None]
    targets = rng.integers(0, BLOCKS, (BLOCKS, ACTIONS, TARGETS, 1))[labels]
    chances = rng.dirichlet(np.ones(TARGETS), (BLOCKS, ACTIONS))[labels]
    columns = members[targets, rng.integers(0, members.shape[1], (*chances.shape, 2))]
    first = chances * rng.random(chances.shape)
    entries = np.stack([first, chances - first], axis=-1)
    starts = np.arange(0, entries.size + 1, 2 * TARGETS, dtype=np.int32)
    P = scipy.sparse.csr_array((entries.ravel(), columns.ravel(), starts))
    P.resize(STATES * ACTIONS, STATES)
    return P, rng.integers(0, 2, (BLOCKS, ACTIONS))[labels], labels


def outer_matrices(labels):
    """With the 32-bit indices that suit SciPy best."""
    belongs = scipy.sparse.csr_array((np.ones(STATES), (np.arange(STATES), labels)))
    members = scipy.sparse.kron(belongs.T / np.bincount(labels)[:, None], np.eye(ACTIONS), "csr")
    members.eliminate_zeros()
    for matrix in (members, belongs):
        matrix.indices, matrix.indptr = scipy.sparse.safely_cast_index_arrays(matrix)
    return members, belongs


def race(name, model, P, labels):
    members, belongs = outer_matrices(labels)
    ours, reduced = best_time(lambda: reduce(model, Hard(labels)), 3)
    left, product = best_time(lambda: (members @ P) @ belongs, 2)
    right, _ = best_time(lambda: members @ (P @ belongs), 2)
    error = abs(reduced.transition_matrix - product).max()
    print(f"{name}: reduce {ours:.3f} s, SciPy {min(left, right):.3f} s, difference {error:.0e}")


def main():
    rng = np.random.default_rng(0)
    P, costs, labels = planted(rng)
    model = lpadp.TabularMDP(P, costs, discount=0.99)
    race("planted labels", model, P, labels)
    race("consecutive labels", model, P, np.arange(STATES) // (STATES // BLOCKS))
    seconds, found = best_time(lambda: bisimulation(model), 1)
    pairs = len(np.unique(found.blocks * BLOCKS + labels))
    verdict = "as planted" if pairs == found.size == BLOCKS else "NOT as planted"
    print(f"bisimulation: {found.size} blocks in {seconds:.2f} s, {verdict}")


if __name__ == "__main__":
    main()
