"""Where a policy can stay for ever, and where it can surely get to. Only P's pattern matters."""

import numpy as np
from scipy.sparse import csgraph, csr_array

from lpadp.exact.table import Table
from lpadp.mdp.arrays import BoolArray, IntArray
from lpadp.mdp.compiled import kernel


@kernel
def _prune(
    starts: IntArray,
    entering: IntArray,
    owners: IntArray,
    allowed: BoolArray,
    left: IntArray,
    queue: IntArray,
) -> None:
    """Forbid each option that may lead to a state with none `left`, and so on."""
    end = 0
    for state in range(len(left)):
        if not left[state]:
            queue[end] = state
            end += 1
    while end:
        end -= 1
        state = queue[end]
        for option in entering[starts[state] : starts[state + 1]]:
            if allowed[option]:
                allowed[option] = False
                left[owners[option]] -= 1
                if not left[owners[option]]:
                    queue[end] = owners[option]
                    end += 1


@kernel
def _spread(
    starts: IntArray,
    entering: IntArray,
    owners: IntArray,
    allowed: BoolArray,
    steps: IntArray,
    via: IntArray,
    queue: IntArray,
) -> None:
    """Breadth first, backward from the states whose `steps` are 0, to those where it is −1."""
    first = end = 0
    for state in range(len(steps)):
        if not steps[state]:
            queue[end] = state
            end += 1
    while first < end:
        state = queue[first]
        first += 1
        for option in entering[starts[state] : starts[state + 1]]:
            if allowed[option] and steps[owners[option]] < 0:
                steps[owners[option]], via[owners[option]] = steps[state] + 1, option
                queue[end] = owners[option]
                end += 1


class Graph:
    def __init__(self, table: Table) -> None:
        self._table, self._queue = table, np.empty(table.count, np.int64)
        columns = table.matrix.tocsc()
        self._back = columns.indptr.astype(np.int64), columns.indices.astype(np.int64), table.owners

    def _counts(self, allowed: BoolArray) -> IntArray:
        return np.bincount(self._table.owners[allowed], minlength=self._table.count)

    def end_components(self, allowed: BoolArray) -> tuple[IntArray, BoolArray]:
        """The largest sets in which allowed options can stay for ever and reach every member.

        Return each state's set, or −1, and the options that stay inside one.
        """
        table, allowed = self._table, allowed.copy()
        while True:
            _prune(*self._back, allowed, left := self._counts(allowed), self._queue)
            options = np.flatnonzero(allowed)
            rows = table.matrix[options]
            owning = np.searchsorted(table.owners[options], np.arange(table.count + 1))
            edges = csr_array((rows.data, rows.indices, rows.indptr[owning]), (table.count,) * 2)
            edges = edges.copy()
            edges.sum_duplicates()  # SciPy's search can loop for ever on a repeated edge.
            labels = csgraph.connected_components(edges, connection="strong")[1]
            sources = np.repeat(options, np.diff(rows.indptr))
            leaving = sources[labels[table.owners[sources]] != labels[rows.indices]]
            if not len(leaving):
                return np.where(left > 0, labels, -1).astype(np.int64), allowed
            allowed[leaving] = False

    def _distances(self, targets: BoolArray, allowed: BoolArray) -> tuple[IntArray, IntArray]:
        steps, via = np.where(targets, 0, -1), np.full(len(targets), -1)
        _spread(*self._back, allowed, steps, via, self._queue)
        return steps, via

    def may_reach(self, targets: BoolArray, allowed: BoolArray) -> BoolArray:
        return self._distances(targets, allowed)[0] >= 0

    def surely_reaching(self, targets: BoolArray, allowed: BoolArray) -> BoolArray:
        """The options that keep a target within reach with probability 1."""
        allowed = allowed.copy()
        while (lost := allowed & ~self.may_reach(targets, allowed)[self._table.owners]).any():
            allowed &= ~lost
            _prune(*self._back, allowed, self._counts(allowed) + targets, self._queue)
        return allowed

    def routes(self, targets: BoolArray, allowed: BoolArray) -> IntArray:
        """For each state that has one, an allowed option that may bring a target nearer, or −1.

        Allowed options must keep a target within reach. The one that gets nearest on average wins.
        """
        table = self._table
        steps, via = self._distances(targets, allowed)
        ahead = table.matrix @ steps.astype(float)
        best = table.least(np.where(allowed, ahead, np.inf))
        return np.where((via >= 0) & (ahead[best] < steps - 1e-6), best, via)
