"""The quadratic bound (Kumar and Kumar 1994; Bertsimas, Paschalidis and Tsitsiklis 1994).

Write r(x, a) for the cost plus the drift of a quadratic. If r ≥ g for all states x and decisions
a, no policy costs less than g. As r is affine in x, that takes slopes of at least 0, and r ≥ g at
the least state that allows each decision.
"""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import scipy.sparse

from lpadp.lp import Description, Export, check_size
from lpadp.mdp import Bound
from lpadp.models.queueing.bounds import ROUNDING, Flows
from lpadp.runtime import FloatArray, IntArray

Sparse = scipy.sparse.csr_array
_JOINT_OPTIONS = 128
"""The LP has a row for most pairs of the teams' joint options."""
_COLUMNS = "weight", "share", "least_term", "least_slope"
_ROWS = "option_slope", "total_slope", "play_term", "pair_term"


def _picker(columns: IntArray, width: int) -> Sparse:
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
            return _picker(np.where((rows >= 0) & (columns >= 0), index[rows, columns], -1), count)

        sources, targets = flows.sources, flows.targets
        changes = _picker(targets, self.queues) - _picker(sources, self.queues)
        rates = Sparse(
            (flows.rates, (sources % self.options, np.arange(len(sources)))),
            shape=(self.options, len(sources)),
        )
        velocities = scipy.sparse.kron(scipy.sparse.eye_array(self.queues), rates @ changes)
        self.slopes = Sparse(velocities @ _picker(index[:-1].ravel(), count))
        squares = entries(sources, sources) + entries(targets, targets)
        rises = squares / 2 - entries(sources, targets) + changes @ _picker(index[-1], count)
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


def _teams(drift: Drift) -> list[list[IntArray]]:
    """The servers' options, in as few teams as have few joint options, but two if possible."""
    by_server = [np.flatnonzero(drift.server_of == server) for server in range(drift.servers)]
    for count in range(2, drift.servers):
        teams = [by_server[first::count] for first in range(count)]
        if sum(math.prod(map(len, team)) for team in teams) <= _JOINT_OPTIONS:
            return teams
    return [[options] for options in by_server]


class _Corners:
    """r(x, a) at the least state that allows a, which has one job in each queue served.

    A play is a joint option of one team of servers. At a corner, r is a sum of terms for the
    arrivals, for each team's play, and for each pair of plays. A play takes on a share of its
    pair terms with each other team, so that the least r can be bounded term by term.
    """

    def __init__(self, drift: Drift) -> None:
        teams = _teams(drift)
        plays = [(number, play) for number, team in enumerate(teams) for play in product(*team)]
        self.teams = len(teams)
        self.team_of = team_of = np.array([number for number, _ in plays])
        members = Sparse(
            np.array([np.bincount(play, minlength=drift.options) for _, play in plays])
        )
        held = members[:, : drift.queues]
        # Row u × plays + v is the drift that play v gives to the jobs that play u serves.
        crossed = Sparse(scipy.sparse.kron(held, members) @ drift.slopes)
        self.arrivals = drift.constants[-1:].toarray()[0]
        self.arrival_slopes = drift.slopes[drift.options - 1 :: drift.options]
        self.costs = held @ drift.costs
        self.singles = Sparse(
            members @ drift.constants + held @ self.arrival_slopes + crossed[:: len(plays) + 1]
        )
        first, second = np.nonzero(team_of[:, None] < team_of)
        self.pairs = crossed[first * len(plays) + second] + crossed[second * len(plays) + first]
        self._pair_teams = team_of[first] * self.teams + team_of[second]
        owners, rivals = np.nonzero(team_of[:, None] != np.arange(self.teams))
        self.share_count = len(owners)
        index = np.zeros((len(plays), self.teams), np.int64)
        index[owners, rivals] = np.arange(len(owners))
        self.shares_taken = Sparse(_picker(owners, len(plays)).T)
        by_first = _picker(index[first, team_of[second]], len(owners))
        self.shares_given = by_first + _picker(index[second, team_of[first]], len(owners))

    def least(self, weights: FloatArray, shares: FloatArray) -> float:
        """A lower bound on r at every corner, whatever the shares are."""
        singles = self.costs + self.singles @ weights + self.shares_taken @ shares
        pairs = self.pairs @ weights - self.shares_given @ shares
        total = self.arrivals @ weights
        total += _sum_of_minima(singles, self.team_of) + _sum_of_minima(pairs, self._pair_teams)
        size = 1 + np.abs(weights).sum() + np.abs(shares).sum()
        return float(total - ROUNDING * size)


def _sum_of_minima(values: FloatArray, groups: IntArray) -> float:
    minima = np.full(groups.max(initial=0) + 1, np.inf)
    np.minimum.at(minima, groups, values)
    return float(minima[np.unique(groups)].sum())


def _program(drift: Drift, corners: _Corners) -> Description:
    """The LP that chooses the quadratic.

    Its variables are the weights, the shares, each team's least term at a corner, and the least
    slope that each server can give to each queue.
    """
    queue, option = np.nonzero(drift.possible)
    floors = drift.queues * drift.servers
    floor_of = _picker(queue * drift.servers + drift.server_of[option], floors)
    floors_by_queue = _picker(np.arange(floors) // drift.servers, drift.queues).T
    team_of = _picker(corners.team_of, corners.teams)
    blocks: list[tuple[list[Any], FloatArray | float]] = [
        ([drift.slopes[queue * drift.options + option], None, None, -floor_of], 0.0),
        ([corners.arrival_slopes, None, None, floors_by_queue], -drift.costs),
        ([corners.singles, corners.shares_taken, -team_of, None], -corners.costs),
        ([corners.pairs, -corners.shares_given, None, None], 0.0),
    ]
    objective = np.concatenate(
        [corners.arrivals, np.zeros(corners.share_count), np.ones(corners.teams), np.zeros(floors)]
    )
    limits = np.concatenate([np.broadcast_to(lower, row[0].shape[0]) for row, lower in blocks])
    widths = drift.weight_count, corners.share_count, corners.teams, floors
    return Description(
        objective=objective,
        matrix=Sparse(scipy.sparse.block_array([row for row, _ in blocks])),
        row_lower=limits,
        row_upper=limits + np.inf,
        lower=objective - np.inf,
        upper=objective + np.inf,
        maximise=True,
        columns={name: range(width) for name, width in zip(_COLUMNS, widths, strict=True)},
        rows={name: range(row[0].shape[0]) for name, (row, _) in zip(_ROWS, blocks, strict=True)},
    )


@dataclass(frozen=True)
class _QuadraticExport(Export):
    flows: Flows
    is_sparse: bool

    def describe(self) -> Description:
        drift, unit = Drift(self.flows, self.is_sparse), self.flows.cost_unit
        plain = _program(drift, _Corners(drift))
        check_size(plain.matrix.nnz)
        queues = self.flows.queues
        weights = [
            f"x{j}" if i == queues else f"x{j}^2/2" if i == j else f"x{i}*x{j}"
            for i, j in drift.weight_places()
        ]
        columns = {**(plain.columns or {}), "weight": weights}
        return replace(plain, row_lower=unit * plain.row_lower, columns=columns)


def quadratic_bound(flows: Flows, seconds: float, is_sparse: bool) -> Bound | None:
    """The bound for a network without capacities, or None if the LP is not solved in time."""
    proof = "sparse quadratic" if is_sparse else "quadratic"
    trivial = Bound(0.0, proof, formulation=_QuadraticExport(flows, is_sparse))
    if not flows.costs.any():
        return trivial
    drift = Drift(flows, is_sparse)
    corners = _Corners(drift)
    outcome = _program(drift, corners).relaxation(solver="ipm").solve(seconds)
    if outcome.status != "optimal":
        return None
    ends = np.cumsum([drift.weight_count, corners.share_count])
    weights, shares, _ = np.split(outcome.values, ends)
    least = corners.least(drift.repaired(weights), shares)
    return replace(trivial, value=max(least, 0.0) * flows.cost_unit)
