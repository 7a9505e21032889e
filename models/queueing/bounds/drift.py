"""The drift of a quadratic function of the queue lengths, which is affine for each decision."""

import numpy as np
import scipy.sparse

from lpadp.models.queueing.bounds.flows import ROUNDING, Flows
from lpadp.runtime.arrays import FloatArray, IntArray

Sparse = scipy.sparse.csr_array


def picker(columns: IntArray, width: int) -> Sparse:
    """The matrix that takes a vector to its entries at `columns`. An entry at −1 is zero."""
    rows = np.flatnonzero(columns >= 0)
    return Sparse((np.ones(len(rows)), (rows, columns[rows])), shape=(len(columns), width))


def _weight_index(flows: Flows, is_sparse: bool) -> IntArray:
    """The weight behind each entry of Q, and in a last row behind each entry of b, or −1."""
    costly, routing = np.flatnonzero(flows.costs), flows.topology.routing
    paired = np.outer(flows.costs > 0, flows.costs > 0)
    if is_sparse:
        paired &= (flows.server_of[:, None] == flows.server_of) | (routing + routing.T > 0)
    rows, columns = np.nonzero(np.triu(paired))
    index = np.full((flows.queues + 1, flows.queues), -1)
    index[rows, columns] = index[columns, rows] = np.arange(len(rows))
    index[-1, costly] = len(rows) + np.arange(len(costly))
    return index


class Drift:
    """Linear maps from the weights of q(x) = ½ xᵀ Q x + b · x to its expected change in a step.

    With d queues, option i < d serves queue i and option d + s idles server s. The last option,
    which is always in force, holds the arrivals. Option o adds to the drift at x

        (constants @ weights)[o] + Σ_j x_j (slopes @ weights)[j × options + o].

    Queues that cost nothing have no weights, because a good policy may let them grow for ever.
    A sparse Q pairs only queues that share a server or pass jobs to each other.
    """

    def __init__(self, flows: Flows, is_sparse: bool = False) -> None:
        self.costs, self.queues, self.servers = flows.costs, flows.queues, flows.servers
        self.options = self.queues + self.servers + 1
        self.server_of = np.concatenate([flows.server_of, np.arange(self.servers)])
        """The server of each option but the last."""
        self.possible = np.ones((self.queues, self.options - 1), np.bool_)
        """Entry (j, o) tells whether option o can be taken while queue j holds jobs."""
        self.possible[np.arange(self.queues), self.queues + flows.server_of] = flows.idling

        self._index = index = _weight_index(flows, is_sparse)
        self.weight_count = count = int(index.max()) + 1

        def entries(rows: IntArray, columns: IntArray) -> Sparse:
            return picker(np.where((rows >= 0) & (columns >= 0), index[rows, columns], -1), count)

        sources, targets = flows.sources, flows.targets
        changes = picker(targets, self.queues) - picker(sources, self.queues)
        rates = Sparse(
            (flows.rates, (sources % self.options, np.arange(len(sources)))),
            shape=(self.options, len(sources)),
        )
        velocities = scipy.sparse.kron(scipy.sparse.eye_array(self.queues), rates @ changes)
        self.slopes = Sparse(velocities @ picker(index[:-1].ravel(), count))
        squares = entries(sources, sources) + entries(targets, targets)
        rises = squares / 2 - entries(sources, targets) + changes @ picker(index[-1], count)
        self.constants = Sparse(rates @ rises)

    def weight_places(self) -> list[tuple[int, int]]:
        """Each weight's entry (i, j) of Q, with i ≤ j. Entry j of b has i = `queues`."""
        numbers, firsts = np.unique(self._index, return_index=True)
        return [divmod(first, self.queues) for first in firsts[numbers >= 0].tolist()]

    def repaired(self, weights: FloatArray) -> FloatArray:
        """Shrink the weights until cost + drift has no negative slope, under any decision.

        An LP meets that condition only to a tolerance, and the slightest negative slope would
        outweigh everything else far enough out.
        """
        slopes = (self.slopes @ weights).reshape(self.queues, self.options)
        sizes = (abs(self.slopes) @ np.abs(weights)).reshape(slopes.shape).sum(axis=1)
        least = np.full((self.servers, self.queues), np.inf)
        np.minimum.at(least, self.server_of, np.where(self.possible, slopes[:, :-1], np.inf).T)
        fall = ROUNDING * sizes - slopes[:, -1] - least.sum(axis=0)
        too_steep = fall > self.costs
        return weights * float(np.min(self.costs[too_steep] / fall[too_steep], initial=1.0))
