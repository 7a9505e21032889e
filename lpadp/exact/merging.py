"""Merge sets of states in which a policy can move at will, and lift a policy back from them."""

import numpy as np
from scipy.sparse import csgraph, csr_array, vstack

from lpadp.exact.graph import Graph
from lpadp.exact.table import Table
from lpadp.mdp.arrays import BoolArray, FloatArray, IntArray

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


def flattened(
    table: Table, values: FloatArray, flat: FloatArray
) -> tuple[Table, IntArray, IntArray]:
    """Merge the states that free moves join, where their values differ by at most `flat`.

    Return the table, each row's option and each state's group. State 0 stays alone. Moving at will
    within a group can only lower a total cost, and no free cycle is left.
    """
    free = np.flatnonzero(table.costs == 0)
    rows, targets = table.matrix[free].tocoo().coords
    sources = table.owners[free[rows]]
    level = (np.abs(values[sources] - values[targets]) <= flat[sources]) & (sources * targets > 0)
    edges = sources[level].astype(np.int32), targets[level]
    joined = csr_array((np.ones(level.sum()), edges), (table.count,) * 2)
    groups = csgraph.connected_components(joined, directed=False)[1].astype(np.int64)
    nowhere = np.zeros(0, np.int64)
    rough, origins = merged(table, np.flatnonzero(table.costs < np.inf), groups, nowhere)
    cycles, inner = Graph(rough).end_components((rough.costs == 0) & (rough.owners > 0))
    keys = np.where(cycles < 0, np.arange(rough.count), rough.count + cycles)
    groups = np.unique(keys, return_inverse=True)[1][groups]
    return *merged(table, origins[~inner], groups, nowhere), groups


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
