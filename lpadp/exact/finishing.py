"""Greedy decisions under total cost, where a tie can hide a loop that never ends."""

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import dijkstra

from lpadp.exact.lookup import TablePolicy
from lpadp.exact.numbering import Schedule, Space
from lpadp.exact.tabulate import tabulate
from lpadp.exact.tolerance import typical_cost
from lpadp.mdp.model import Model
from lpadp.mdp.policy import ValueFunction
from lpadp.runtime.time_limits import Budget

_MOST_STATES = 250_000
_TIE = 1e-6


def finishing_policy(model: Model, value: ValueFunction) -> TablePolicy | None:
    """Of each state's best actions, the one that can come nearest to an absorbing state.

    None if there are too many states to list, or if every step before the end has a cost, since
    a loop then never ties.
    """
    if model.box is None or model.box.size > _MOST_STATES:
        return None
    space = Space(model.box)
    table = tabulate(model, space, Budget(None))
    moves, owners, count = table.matrix.tocoo(), table.owners, space.count
    options, targets = (axis[moves.data > 0] for axis in moves.coords)
    busy = (table.costs != 0) & (table.costs < np.inf)
    busy[options[(targets != owners[options]) & (table.costs[options] < np.inf)]] = True
    in_play = np.bincount(owners, busy, count) > 0
    if not (table.costs[in_play[owners]] <= 0).any():
        return None
    values = model.sign * value(space.states())
    if not np.isfinite(values).all():
        return None
    scores = table.costs + table.matrix @ values
    least = scores[table.least(scores)][owners]
    tie = _TIE * np.maximum(np.abs(least), typical_cost(table.costs))
    best = scores <= least + tie
    content = owners[best & ~busy & (np.abs(values[owners]) <= tie)]
    ends = np.union1d(np.flatnonzero(~in_play), content)
    options, targets = options[best[options]], targets[best[options]]
    backward = scipy.sparse.csr_array(
        (np.ones(len(targets)), (targets, owners[options])), (count, count)
    )
    distances = np.full(count, np.inf)
    if len(ends):
        distances = dijkstra(backward, indices=ends, unweighted=True, min_only=True)
    nearest = np.where(best, float(count), np.inf)
    np.minimum.at(nearest, options, distances[targets])
    return TablePolicy(model, Schedule([space]), table.option_actions(table.least(nearest)))
