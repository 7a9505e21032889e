"""Total cost: a stochastic shortest path problem, once its graph has been tidied.

A set of states in which a policy can stay for ever at no cost becomes one state that may stop.
States that cannot be sure to stop have an infinite cost, and are removed. In what remains every
endless policy has an infinite cost, so Bellman's equation has one solution.
"""

from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array, vstack

from lpadp.exact.graph import Graph
from lpadp.exact.iteration import Answer, Goal, Iterate, Limits, Step, converge, status_of
from lpadp.exact.multichain import solve_multichain
from lpadp.exact.problem import Sweep
from lpadp.exact.steps import Adaptive, Evaluation
from lpadp.exact.table import Table
from lpadp.mdp.arrays import BoolArray, FloatArray, IntArray
from lpadp.mdp.errors import ModelError, NeverEnds, SolveError

_STOP = -1
Namer = Callable[[BoolArray], str]
"""Names the marked states."""


def _merged(
    table: Table, options: IntArray, groups: IntArray, stopping: IntArray
) -> tuple[Table, IntArray]:
    """These options, with states merged into groups, and each row's option or `_STOP`.

    The `stopping` groups may also move to group 0 at no cost.
    """
    count, rows = groups.max() + 1, table.matrix[options]
    shape = len(options), max(count, 1)
    moves = csr_array((rows.data, groups[rows.indices].astype(np.int32), rows.indptr), shape)
    places = np.arange(len(stopping), dtype=np.int32), np.zeros(len(stopping), np.int32)
    stops = csr_array((np.ones(len(stopping)), places), (len(stopping), shape[1]))
    owners = np.concatenate([stopping, groups[table.owners[options]]])
    order = np.argsort(owners, kind="stable")
    origins = np.concatenate([np.full(len(stopping), _STOP), options])[order]
    matrix = csr_array(vstack([stops, moves], format="csr")[order])
    costs = np.where(origins == _STOP, 0.0, table.costs[origins])
    return Table.of(matrix, owners[order], costs), origins


class ShortestPath:
    """The tidied problem, `table`, whose state 0 is the end."""

    def __init__(self, original: Table, limits: Limits, payoff: str, name: Namer) -> None:
        self._original, self._graph = original, Graph(original)
        costs, owners, graph = original.costs, original.owners, self._graph
        self._available = available = costs < np.inf
        components, self._free = graph.end_components(costs == 0)
        self._resting = resting = components >= 0
        useful = available & ~self._free
        if (costs < 0).any():
            # A resting set from which no action leads out is an end. Others keep their choice.
            ends = resting & ~np.isin(components, components[owners[useful]])
        else:
            ends = resting
        keys = np.where(resting, components, original.count + np.arange(original.count))
        keys[ends] = -1
        useful &= ~ends[owners]
        if (costs < 0).any():
            self._refuse_free_lunch(self._reduced(keys, useful)[0], limits, payoff, name)
        self._safe = graph.surely_reaching(resting, available)
        self.finite = resting | (np.bincount(owners[self._safe], minlength=len(keys)) > 0)
        if not self.finite.any():
            raise NeverEnds(
                f"the total {payoff} is infinite from every state: none is absorbing and free of "
                f"{payoff}. Give a discount or a horizon, or use the average criterion"
            )
        keys[~self.finite] = -1
        self.table, self.origins = self._reduced(keys, useful & self._safe)

    def _reduced(self, keys: IntArray, useful: BoolArray) -> tuple[Table, IntArray]:
        self.groups: IntArray = np.unique(np.append(keys, -1), return_inverse=True)[1][:-1]
        stopping = np.unique(np.append(self.groups[self._resting], 0))
        return _merged(self._original, np.flatnonzero(useful), self.groups, stopping)

    def _refuse_free_lunch(self, table: Table, limits: Limits, payoff: str, name: Namer) -> None:
        """Every way to go on for ever must cost more than nothing, on average."""
        components, staying = Graph(table).end_components(table.owners > 0)
        if not (table.costs[staying] < 0).any():
            return
        groups = np.where(components >= 0, np.cumsum(components >= 0) - 1, 0)
        loops = _merged(table, np.flatnonzero(staying), groups, np.zeros(0, np.int64))[0]
        blank = Answer(np.zeros(0), np.zeros(0, np.int64), "iteration_limit", 0, None)
        tiny = 1e-10 * np.abs(loops.costs).max()
        if loops.costs.max() <= 0:
            gains = np.full(table.count, -np.inf)
        else:
            found = solve_multichain(
                loops, loops.least(loops.costs), Limits(limits.budget, 0), blank
            )
            if found.status == "interrupted":
                raise KeyboardInterrupt
            if found.gains is None or found.status == "time_limit":
                raise SolveError(
                    f"the solve was cut short before the total {payoff} was known finite"
                )
            gains = np.where(components >= 0, np.asarray(found.gains)[groups], np.inf)
        gains[components < 0] = np.inf
        for broken, problem in (
            (gains < -tiny, f"is infinite from {{}}: a policy can improve its {payoff} for ever"),
            (gains <= tiny, "has no limit from {}: a policy can cycle through figures that cancel"),
        ):
            if broken.any():
                states = self._graph.may_reach(broken[self.groups], self._available)
                raise ModelError(f"the total {payoff} {problem.format(name(states))}")

    def lifted(self, answer: Answer) -> Answer:
        """The answer on the original states. A merged set walks to the member that leaves it."""
        original = self._original
        chosen = self.origins[self.table.starts[:-1] + answer.actions[:, 0]]
        chosen = chosen[chosen != _STOP]
        leaves = np.zeros(original.count, np.bool_)
        leaves[original.owners[chosen]] = True
        options = original.least(np.where(self._free, -np.inf, original.costs))
        walks = self._graph.routes(leaves, self._free)
        options = np.where(walks >= 0, walks, options)
        options[original.owners[chosen]] = chosen
        answer.values = np.where(self.finite, answer.values[self.groups], np.inf)
        answer.actions = original.option_actions(options)
        return answer


def _most_steps(table: Table, options: IntArray, limits: Limits) -> float:
    """A proved limit on the expected steps of any policy that uses only these options."""
    owners = table.owners[options]
    steps = Table.of(table.matrix[options], owners, np.where(owners > 0, -1.0, 0.0))
    now = Iterate(steps, Goal(1.0, lambda _: 1.0, False), np.zeros(table.count), limits.budget)
    if converge(now, Adaptive(), Limits(limits.budget, 0, rounds=40)) != "solved":
        return np.inf
    return -2 * now.sweep.least


def _start_from_above(now: Iterate) -> None:
    """Start at the cost of a policy that heads for the end. From 0, news would travel slowly."""
    table = now.problem
    assert isinstance(table, Table)
    options = Graph(table).routes(np.arange(table.count) == 0, table.costs < np.inf)
    options[0] = 0
    only = Table.of(table.matrix[options], np.arange(table.count), table.costs[options])
    rough = Goal(1.0, lambda sweep: 1e-6 * max(sweep.most, -sweep.least), False)
    first = Iterate(only, rough, now.values, now.budget)
    if converge(first, Evaluation(), Limits(now.budget, 0, rounds=4)) == "interrupted":
        raise KeyboardInterrupt


def solve_shortest_path(
    table: Table, values: FloatArray | None, step: Step, limits: Limits
) -> Answer:
    """With costs of at least c > 0 and residuals within ±r, the optimal values and the greedy
    policy's lie between v·c / (c ± r). Otherwise they are within r × the expected steps."""
    cheapest = table.costs[1:].min(initial=np.inf)

    def allowed(sweep: Sweep) -> float:
        return float(max(cheapest, 0) * min(limits.tol, 0.1) / 2)

    goal = Goal(1.0, allowed, relative=False)
    now = Iterate(table, goal, np.zeros(table.count) if values is None else values, limits.budget)
    if values is None:
        _start_from_above(now)
    ending = converge(now, step, limits)
    residual = (now.spread + now.noise) / 2
    size = max(now.sweep.most, -now.sweep.least)
    error = size * residual / (cheapest - residual) if residual < cheapest else None
    if not residual:
        error = 0.0
    elif ending == "stalled":
        enough = limits.tol * (size or 1.0) / 2
        slack = table.costs + table.matrix @ now.values - now.values[table.owners]
        margin = min(enough, 1e-8 * size) + residual
        # An option with more slack than the error cannot undercut the bound.
        error = residual * _most_steps(table, np.flatnonzero(slack <= margin), limits)
        if error <= margin:
            ending = "solved"
        else:
            # Bellman's equation holds to rounding, which only the policy's own steps can grow.
            own = residual * _most_steps(table, table.options(now.choices), limits)
            ending, error = "solved" if own <= enough else ending, None
    return Answer(now.values, now.actions(), status_of(ending), now.rounds, error)
