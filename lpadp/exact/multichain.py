"""Average cost where one residual proves too little, as where the gain differs between states.

Every run ends up in an end component: a set of states that a policy can keep to, and in which all
can meet. Each has one best gain of its own. Which to end in is then a problem of total cost, whose
graph shows an escape to a better component however rare it is (de Alfaro 1997).
"""

from typing import Any

import numpy as np
from scipy.sparse import csgraph, csr_array

from lpadp.exact import markov
from lpadp.exact.elimination import Numbers
from lpadp.exact.enclosure import Effort, Enclosure, Equations, Evaluated, enclose, improved
from lpadp.exact.graph import STOP, Graph, merged, state_moves, unmerged
from lpadp.exact.iteration import FiniteAnswer
from lpadp.exact.table import OptionTable
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray
from lpadp.runtime.time_limits import Budget

_TIE = 1e-12
"""Relative differences below this are rounding."""
_LARGE_COMPONENT = 500


class GainEquations(Equations):
    """Under average cost, for separate `components`, in each of which all states can meet."""

    def __init__(self, table: OptionTable, components: IntArray, effort: Effort) -> None:
        super().__init__(table, 1.0, effort)
        self._components, self.has_end = components, False

    def _prepare(self, options: IntArray) -> Any:
        chain = markov.Chain(self.table.matrix[options], self.effort.limits.budget)
        inside = self.binding()
        inside[chain.anchors] = False
        solve = self._solver(options, inside)

        def per_cycle(figures: Numbers) -> tuple[Numbers, Numbers]:
            """The totals until an anchor: from each anchor, and from each other state."""
            totals = solve(figures[options])
            excess = self.excess(figures, Evaluated(options, totals, 0 * totals))[0]
            return excess[options[chain.anchors]], totals

        return chain, per_cycle, per_cycle(0 * self.costs + 1)

    def evaluate(self, costs: Numbers, options: IntArray) -> Evaluated:
        """A class's gain is the cost of a cycle from its anchor, over the cycle's length.

        A policy with several classes in a component is first made to head for the best.
        """
        chain, per_cycle, (lengths, steps) = self._prepared(options)
        cycles, totals = per_cycle(costs)
        gains = cycles / lengths
        ranking = np.argsort(gains, kind="stable")
        best = ranking[np.unique(self._components[chain.anchors[ranking]], return_index=True)[1]]
        if len(best) == len(gains):
            gains = gains[best][self._components]
            return Evaluated(options, totals - gains * steps, gains)
        worse = np.zeros(len(options), np.bool_)
        worse[np.delete(chain.anchors, best)] = True
        astray = markov.reaching(chain.moves, worse)
        routes = Graph(self.table).routes(~astray, self.available)
        return self.evaluate(costs, np.where(astray, routes, options))

    def relaxed(self, given: Evaluated) -> Evaluated:
        return given

    def figures(self, given: Evaluated) -> Numbers:
        return given.gains

    def binding(self) -> BoolArray:
        return np.ones(self.table.count, np.bool_)


def least_spread(table: OptionTable, residual: FloatArray) -> float:
    """By how much some optimal gains must differ, whatever the values behind this residual.

    In a class that no action leaves, the gain lies within the range of the class's own residuals.
    """
    chain = markov.Chain(state_moves(table), Budget(None))
    order = np.argsort(chain.classes)
    firsts = np.flatnonzero(np.diff(chain.classes[order], prepend=-1))
    own = residual[chain.recurrent][order]
    return float(np.minimum.reduceat(own, firsts).max() - np.maximum.reduceat(own, firsts).min())


def _cheapest(table: OptionTable, components: IntArray, staying: BoolArray) -> FloatArray:
    """The least cost within each state's component, which no gain there undercuts."""
    least = np.full(table.count + 1, np.inf)
    np.minimum.at(least, components[table.owners[staying]], table.costs[staying])
    return least[components]


def component_gains(
    table: OptionTable, components: IntArray, staying: BoolArray, scores: FloatArray, effort: Effort
) -> Enclosure | None:
    """The best gain within each state's component, or 0 outside them. Low `scores` go first."""
    inside = components >= 0
    places, staying = np.maximum(np.cumsum(inside) - 1, 0), staying & inside[table.owners]
    loops, origins = merged(table, np.flatnonzero(staying), places, np.zeros(0, np.int64))
    equations = GainEquations(loops, np.unique(components[inside], return_inverse=True)[1], effort)
    floor = _cheapest(table, components, staying)[inside]
    found = enclose(equations, loops.least(scores[origins]), floor)
    if found is None:
        return None
    options, gains, errors = (each[places] * inside for each in found)
    return Enclosure(origins[options], gains, errors)


def _least_reachable(table: OptionTable, figures: FloatArray) -> FloatArray:
    """For each state, the least figure of the states that it may lead to."""
    count, (levels, ranks) = table.count, np.unique(figures, return_inverse=True)
    back = state_moves(table).T.tocoo()
    sources, targets = np.append(back.row, np.full(count, count)), np.append(back.col, range(count))
    lengths = np.append(np.ones(back.nnz), 1.0 + ranks * count)
    edges = sources.astype(np.int32), targets.astype(np.int32)
    distances = csgraph.dijkstra(csr_array((lengths, edges), (count + 1,) * 2), indices=[count])[0]
    return np.asarray(levels[(distances[:count].astype(np.int64) - 1) // count])


def _best_gains(table: OptionTable, scores: FloatArray, effort: Effort) -> Enclosure | None:
    """A large component is not solved if it is best left even at its least cost."""
    components, staying = Graph(table).end_components(table.costs < np.inf)
    inside, leaving = components >= 0, (table.costs < np.inf) & ~staying
    keys = np.where(inside, components, table.count + np.arange(table.count))
    # In this order moves lead one way, as far as they can, which suits Gauss–Seidel passes.
    layers = csgraph.connected_components(state_moves(table), connection="strong")[1]
    keys += 2 * table.count * layers.astype(np.int64)
    _, members, groups = np.unique(keys, return_index=True, return_inverse=True)
    members, groups = np.append(0, members), groups + 1
    stopping = np.unique(np.append(groups[inside], 0))
    choice, origins = merged(table, np.flatnonzero(leaving), groups, stopping)
    stops = (origins == STOP) & (choice.owners > 0)
    options = choice.least(np.where(origins == STOP, -np.inf, scores[origins]))
    is_put_off = (np.bincount(groups) > _LARGE_COMPONENT) & (np.diff(choice.starts) > 1)
    while True:
        put_off = is_put_off[groups]
        own = component_gains(table, np.where(put_off, -1, components), staying, scores, effort)
        if own is None:
            return None
        gains = np.where(put_off, _cheapest(table, components, staying), own.figures)[members]
        errors = own.errors[members]
        choice.costs[:], doubts = stops * gains[choice.owners], stops * errors[choice.owners]
        floor = _least_reachable(
            choice, np.where(stops[choice.starts[:-1]], gains - errors, np.inf)
        )
        floor[0] = 0.0
        found = enclose(Equations(choice, 1.0, effort), options, floor, doubts)
        if found is None:
            return None
        if not (is_put_off & stops[found.options]).any():
            options = unmerged(table, origins[found.options], staying, own.options)
            return Enclosure(options, found.figures[groups], found.errors[groups])
        is_put_off[:] = False


def _lower_bias(table: OptionTable, best: Enclosure, effort: Effort, answer: FiniteAnswer) -> None:
    """Howard's policy iteration among the options that keep the gain (Puterman 1994, chapter 9)."""
    matrix, owners, options, seen = table.matrix, table.owners, best.options, set[int]()
    highest = best.figures + best.errors + _TIE * (np.abs(best.figures) + effort.unit)
    keeping = matrix @ (best.figures - best.errors) <= highest[owners]
    while hash(options.tobytes()) not in seen:
        chain, costs = markov.Chain(matrix[options], effort.limits.budget), table.costs[options]
        gains = chain.gains(costs)
        if seen and (gains > best.figures + effort.allowed(best.figures)).any():
            return  # A rare loss passed for a tie.
        bias = chain.bias(costs, gains)
        answer.values, answer.actions = bias, table.option_actions(options)
        answer.prove(np.maximum(best.errors, gains - best.figures) if seen else best.errors)
        seen.add(hash(options.tobytes()))
        scores = table.costs + matrix @ bias
        tie = _TIE * np.abs(table.costs) + matrix @ (_TIE * np.abs(bias))
        better = improved(table, options, keeping, scores, tie)
        if effort.rounds >= effort.limits.rounds or np.array_equal(better, options):
            return
        options, effort.rounds = better, effort.rounds + 1


def solve_multichain(table: OptionTable, effort: Effort, answer: FiniteAnswer) -> FiniteAnswer:
    """Finish a solve, from the answer's values."""

    def prove() -> bool:
        if (best := _best_gains(table, table.costs + table.matrix @ answer.values, effort)) is None:
            return False
        answer.actions, answer.gains = table.option_actions(best.options), best.figures
        answer.prove(best.errors)
        try:
            _lower_bias(table, best, effort, answer)
        except markov.TooSlow:
            return False
        return best.is_close(effort)

    return effort.finish(answer, prove)
