"""Total cost: a stochastic shortest path problem, once its graph has been tidied.

A set of states in which a policy can stay for ever at no cost becomes one state that may stop.
States that cannot be sure to stop have an infinite cost, and are removed. In what remains every
endless policy has an infinite cost, so Bellman's equation has one solution.
"""

import math

import numpy as np

from lpadp.exact import markov
from lpadp.exact.enclosure import Effort, enclose_values
from lpadp.exact.graph import Graph, merged, unmerged
from lpadp.exact.iteration import (
    Backup,
    BellmanIterate,
    FiniteAnswer,
    Goal,
    Limits,
    Step,
    converge,
    typical_cost,
)
from lpadp.exact.multichain import component_gains
from lpadp.exact.numbering import Schedule, Space
from lpadp.exact.solution import TablePolicy, name_states
from lpadp.exact.steps import PolicyEvaluation
from lpadp.exact.table import OptionTable
from lpadp.exact.tabulate import tabulate
from lpadp.mdp.model import Model
from lpadp.mdp.policy import ValueFunction
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray
from lpadp.runtime.errors import ModelError, NeverEnds, SolveError
from lpadp.runtime.time_limits import Budget

_PATIENCE = 200
_FREE_CRAWL = 30
_ROUGH = 1e-12
"""Where a residual can prove nothing, it is brought down to this share of the largest value."""
_MOST_GREEDY_STATES = 250_000
_GREEDY_TIE = 1e-6


class ProperProblem:
    """The tidied problem, `table`, whose state 0 is the end."""

    def __init__(self, model: Model, space: Space, original: OptionTable, budget: Budget) -> None:
        self._model, self._space, payoff = model, space, model.payoff
        self._original, self._graph = original, Graph(original)
        costs, owners, graph = original.costs, original.owners, self._graph
        self._available = available = costs < np.inf
        components, self._free = graph.end_components(costs == 0)
        self._resting = resting = components >= 0
        useful = available & ~self._free
        ends, can_gain = resting, (costs < 0).any()
        if can_gain:  # Only a resting set from which no action leads out is then an end.
            ends = resting & ~np.isin(components, components[owners[useful]])
        keys = np.where(resting, components, original.count + np.arange(original.count))
        keys[ends] = -1
        useful &= ~ends[owners]
        if can_gain:
            self._refuse_endless_gain(self._reduced(keys, useful)[0], budget)
        self._safe = graph.surely_reaching(resting, available)
        self.finite = resting | (np.bincount(owners[self._safe], minlength=len(keys)) > 0)
        if not self.finite.any():
            raise NeverEnds(
                f"the total {payoff} is infinite from every state: none is absorbing and free of "
                f"{payoff}. Give a discount or a horizon, or use the average criterion"
            )
        keys[~self.finite] = -1
        self.table, self.origins = self._reduced(keys, useful & self._safe)

    def _reduced(self, keys: IntArray, useful: BoolArray) -> tuple[OptionTable, IntArray]:
        self.groups: IntArray = np.unique(np.append(keys, -1), return_inverse=True)[1][:-1]
        stopping = np.unique(np.append(self.groups[self._resting], 0))
        return merged(self._original, np.flatnonzero(useful), self.groups, stopping)

    def _refuse_endless_gain(self, table: OptionTable, budget: Budget) -> None:
        """Every way to go on for ever must cost more than nothing, on average."""
        payoff = self._model.payoff
        components, staying = Graph(table).end_components(table.owners > 0)
        gaining = table.owners[staying & (table.costs < 0)]
        if not len(gaining):
            return
        components[~np.isin(components, components[gaining])] = -1
        staying &= components[table.owners] >= 0
        if table.costs[staying].max() <= 0:
            gains, tiny = np.where(components >= 0, -np.inf, np.inf), np.zeros(table.count)
        else:
            effort = Effort(Limits(budget, 1e-6), typical_cost(table.costs[staying]), 0)
            found = component_gains(table, components, staying, table.costs, effort)
            if found is None or not found.is_close(effort):
                budget.check()
                raise SolveError(f"the total {payoff} could not be shown to be finite")
            gains = np.where(components >= 0, found.figures, np.inf)
            tiny = found.errors + 1e-12 * effort.unit
        for broken, problem in (
            (gains < -tiny, f"is infinite from {{}}: a policy can improve its {payoff} for ever"),
            (gains <= tiny, "has no limit from {}: a policy can cycle through figures that cancel"),
        ):
            if broken.any():
                sources = self._graph.may_reach(broken[self.groups], self._available)
                names = name_states(self._model, self._space.states()[sources])
                raise ModelError(f"the total {payoff} {problem.format(names)}")

    def lifted(self, answer: FiniteAnswer) -> FiniteAnswer:
        """The answer on the original states. A merged set walks to the member that leaves it."""
        original = self._original
        chosen = self.origins[self.table.starts[:-1] + answer.actions[:, 0]]
        staying = original.least(np.where(self._free, -np.inf, original.costs))
        options = unmerged(original, chosen, self._free, staying)
        answer.errors = None if answer.errors is None else answer.errors[self.groups]
        answer.values = np.where(self.finite, answer.values[self.groups], np.inf)
        answer.actions = original.option_actions(options)
        return answer


def _start_from_above(table: OptionTable, now: BellmanIterate) -> None:
    """Start at the cost of a policy that heads for the end. From 0, news would travel slowly."""
    options = Graph(table).routes(np.arange(table.count) == 0, table.costs < np.inf)
    options[0] = 0
    only = OptionTable.of(table.matrix[options], np.arange(table.count), table.costs[options])
    rough = Goal(1.0, lambda sweep: 1e-6 * max(sweep.most, -sweep.least), False)
    first = BellmanIterate(only, rough, now.values, now.budget)
    if converge(first, PolicyEvaluation(), Limits(now.budget, 0, rounds=4)) == "interrupted":
        raise KeyboardInterrupt


def _ending_policy(table: OptionTable, now: BellmanIterate, tie: float) -> IntArray:
    """Of the options that tie, those that head for the end. A greedy policy may linger for ever."""
    graph, end = Graph(table), np.arange(table.count) == 0
    excess = table.costs + table.matrix @ now.values - now.values[table.owners]
    routes = graph.routes(end, excess <= tie)
    options = np.where(routes >= 0, routes, table.options(now.choices))
    if (ends := markov.reaching(table.matrix[options], end)).all():
        return options
    return np.where(ends, options, graph.routes(ends, table.costs < np.inf))


def solve_shortest_path(
    table: OptionTable, values: FloatArray | None, step: Step, limits: Limits
) -> FiniteAnswer:
    """With costs of at least c > 0 and residuals within ±r, the optimal values and the greedy
    policy's lie between v·c / (c ± r). Otherwise each state needs an enclosure of its own."""
    cheapest = table.costs[1:].min(initial=np.inf)
    enough = float(max(cheapest, 0) * min(limits.tol, 0.1) / 2.5)
    unit = typical_cost(table.costs)

    def allowed(sweep: Backup) -> float:
        rough = _ROUGH * max(sweep.most, -sweep.least, unit)
        return enough if enough > rough / 100 else rough

    goal = Goal(1.0, allowed, relative=False)
    now = BellmanIterate(
        table, goal, np.zeros(table.count) if values is None else values, limits.budget
    )
    if values is None:
        _start_from_above(table, now)
    # With free steps the proof's own policy iteration follows anyway, and it does not crawl.
    crawl = None if cheapest > 0 else _FREE_CRAWL + math.isqrt(table.count) // 4
    stop = converge(now, step, limits, _PATIENCE, crawl=crawl)
    now.values -= now.values[0]  # The equations hold as well with a constant added.
    answer = now.answer(stop)
    residual = (now.spread + now.noise) / 2
    if residual < cheapest:
        answer.prove(np.abs(now.values) * (residual / (cheapest - residual)))
    if residual <= enough / 2 and cheapest > 0:
        answer.status = "solved"
        return answer
    if stop not in ("solved", "stalled"):
        return answer
    answer.actions = table.option_actions(_ending_policy(table, now, 2 * residual))
    return enclose_values(table, 1.0, Effort(limits, unit, now.rounds), answer)


def finishing_policy(model: Model, value: ValueFunction) -> TablePolicy | None:
    """Greedy on `value`: of each state's best actions, the one that can come nearest to an end.

    Otherwise a tie can hide a loop that never ends. None if there are too many states to list, or
    if every step before the end has a cost, since a loop then never ties.
    """
    if model.box is None or model.box.size > _MOST_GREEDY_STATES:
        return None
    space = Space(model.box)
    table = tabulate(model, space, Budget(None))
    owners, (options, targets) = table.owners, table.matrix.tocoo().coords
    busy = (table.costs != 0) & (table.costs < np.inf)
    busy[options[targets != owners[options]]] = True
    in_play = np.bincount(owners, busy, space.count) > 0
    if not (table.costs[in_play[owners]] <= 0).any():
        return None
    values = model.sign * value(space.states())
    if not np.isfinite(values).all():
        return None
    scores = table.costs + table.matrix @ values
    least = scores[table.least(scores)][owners]
    tie = _GREEDY_TIE * np.maximum(np.abs(least), typical_cost(table.costs))
    best, ends = scores <= least + tie, ~in_play
    ends[owners[best & ~busy & (np.abs(values[owners]) <= tie)]] = True
    steps = Graph(table).distances(ends, best)[0]
    nearest, leading = (
        np.where(best, float(space.count), np.inf),
        best[options] & (steps[targets] >= 0),
    )
    np.minimum.at(nearest, options[leading], steps[targets[leading]])
    return TablePolicy(model, Schedule([space]), table.option_actions(table.least(nearest)))
