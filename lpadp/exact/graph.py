"""Where a policy can stay for ever, and where it can surely get to. Only P's pattern matters."""

import numpy as np
from scipy.sparse import csgraph, csr_array, vstack

from lpadp.exact.table import OptionTable
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray
from lpadp.runtime.compiled import kernel

STOP = -1


@kernel
def _spread(
    starts: IntArray,
    entering: IntArray,
    owners: IntArray,
    allowed: BoolArray,
    needed: IntArray,
    steps: IntArray,
    via: IntArray,
    queue: IntArray,
) -> None:
    first = end = 0
    for state in range(len(needed)):
        if not needed[state]:
            steps[state], queue[end] = 0, state
            end += 1
    while first < end:
        state = queue[first]
        first += 1
        for option in entering[starts[state] : starts[state + 1]]:
            if allowed[option]:
                allowed[option], owner = False, owners[option]
                needed[owner] -= 1
                if not needed[owner]:
                    steps[owner], via[owner], queue[end] = steps[state] + 1, option, owner
                    end += 1


def state_moves(table: OptionTable, allowed: BoolArray | None = None) -> csr_array:
    """From state to state, under all the allowed options at once."""
    rows, starts = table.matrix, table.starts.astype(np.int64)
    if allowed is not None:
        rows, starts = rows[allowed], np.append(0, np.cumsum(allowed))[starts]
    moves = csr_array((rows.data, rows.indices, rows.indptr[starts]), (table.count,) * 2, copy=True)
    moves.sum_duplicates()  # SciPy's search can loop for ever on a repeated edge.
    return moves


class Graph:
    def __init__(self, table: OptionTable) -> None:
        self._table, columns = table, table.matrix.tocsc()
        self._back = columns.indptr.astype(np.int64), columns.indices.astype(np.int64), table.owners

    def _search(self, allowed: BoolArray, needed: IntArray) -> tuple[IntArray, IntArray]:
        """Breadth first and backward: a state is found once `needed` of its allowed options may
        lead to states that are found. Every such option is struck from `allowed`.

        Return each state's steps and the option that it was found by, or −1.
        """
        steps, via, queue = (np.full(len(needed), -1) for _ in range(3))
        _spread(*self._back, allowed, needed, steps, via, queue)
        return steps, via

    def _prune(self, allowed: BoolArray, spared: BoolArray | bool = False) -> BoolArray:
        """Forbid each option that may lead to a state with none left. Return the other states."""
        counts = np.bincount(self._table.owners[allowed], minlength=self._table.count)
        return self._search(allowed, counts + spared)[0] < 0

    def end_components(self, allowed: BoolArray) -> tuple[IntArray, BoolArray]:
        """The largest sets in which allowed options can stay for ever and reach every member.

        Return each state's set, or −1, and the options that stay inside one.
        """
        table, allowed = self._table, allowed.copy()
        while True:
            alive = self._prune(allowed)
            _, labels = csgraph.connected_components(state_moves(table, allowed), True, "strong")
            options = np.flatnonzero(allowed)
            rows = table.matrix[options]
            sources = np.repeat(options, np.diff(rows.indptr))
            leaving = sources[labels[table.owners[sources]] != labels[rows.indices]]
            if not len(leaving):
                return np.where(alive, labels, -1).astype(np.int64), allowed
            allowed[leaving] = False

    def distances(self, targets: BoolArray, allowed: BoolArray) -> tuple[IntArray, IntArray]:
        """Each state's fewest steps to a target and the first option on that way, or −1."""
        return self._search(allowed.copy(), np.where(targets, 0, 1))

    def may_reach(self, targets: BoolArray, allowed: BoolArray) -> BoolArray:
        return self.distances(targets, allowed)[0] >= 0

    def surely_reaching(self, targets: BoolArray, allowed: BoolArray) -> BoolArray:
        """The options that keep a target within reach with probability 1."""
        allowed = allowed.copy()
        while (lost := allowed & ~self.may_reach(targets, allowed)[self._table.owners]).any():
            allowed &= ~lost
            self._prune(allowed, targets)
        return allowed

    def routes(self, targets: BoolArray, allowed: BoolArray) -> IntArray:
        """For each state that has one, an allowed option that may bring a target nearer, or −1.

        Allowed options must keep a target within reach. The one that gets nearest on average wins.
        """
        table = self._table
        steps, via = self.distances(targets, allowed)
        ahead = table.matrix @ steps.astype(float)
        best = table.least(np.where(allowed, ahead, np.inf))
        return np.where((via >= 0) & (ahead[best] < steps - 1e-6), best, via)


def merged(
    table: OptionTable, options: IntArray, groups: IntArray, stopping: IntArray
) -> tuple[OptionTable, IntArray]:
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
    return OptionTable.of(matrix, owners[order], costs), origins


def flattened(
    table: OptionTable, values: FloatArray, flat: FloatArray
) -> tuple[OptionTable, IntArray, IntArray]:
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


def unmerged(table: OptionTable, chosen: IntArray, inner: BoolArray, staying: IntArray) -> IntArray:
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
