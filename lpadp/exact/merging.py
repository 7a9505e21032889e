"""Merge sets of states in which a policy can move at will, and lift a policy back from them."""

import numpy as np
from scipy.sparse import csr_array, vstack

from lpadp.exact.graph import Graph
from lpadp.exact.table import Table
from lpadp.mdp.arrays import BoolArray, IntArray

STOP = -1


def merged(
    table: Table, options: IntArray, groups: IntArray, stopping: IntArray
) -> tuple[Table, IntArray]:
    """These options, with states merged into groups, and each row's option or `STOP`.

    The `stopping` groups may also move to group 0 at no cost.
    """
    count, rows = groups.max() + 1, table.matrix[options]
    shape = len(options), max(count, 1)
    moves = csr_array((rows.data, groups[rows.indices].astype(np.int32), rows.indptr), shape)
    places = np.arange(len(stopping), dtype=np.int32), np.zeros(len(stopping), np.int32)
    stops = csr_array((np.ones(len(stopping)), places), (len(stopping), shape[1]))
    owners = np.concatenate([stopping, groups[table.owners[options]]])
    order = np.argsort(owners, kind="stable")
    origins = np.concatenate([np.full(len(stopping), STOP), options])[order]
    matrix = csr_array(vstack([stops, moves], format="csr")[order])
    costs = np.where(origins == STOP, 0.0, table.costs[origins])
    return Table.of(matrix, owners[order], costs), origins


def unmerged(table: Table, chosen: IntArray, inner: BoolArray, staying: IntArray) -> IntArray:
    """An option for each state, from those `chosen` for the groups.

    A group walks by its `inner` options to the member that leaves it. One that stops is `staying`.
    """
    chosen = chosen[chosen != STOP]
    leaves = np.zeros(table.count, np.bool_)
    leaves[table.owners[chosen]] = True
    walks = Graph(table).routes(leaves, inner)
    options = np.where(walks >= 0, walks, staying)
    options[table.owners[chosen]] = chosen
    return options
