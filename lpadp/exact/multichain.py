"""Average cost where one residual proves too little, as where the gain differs between states.

Every run ends up in an end component: a set of states that a policy can keep to, and in which all
can meet. Each has one best gain of its own. Which to end in is then a problem of total cost, whose
graph shows an escape to a better component however rare it is (de Alfaro 1997).
"""

import contextlib

import numpy as np
from scipy.sparse import csgraph, csr_array

from lpadp.exact import markov
from lpadp.exact.enclosure import Enclosure, enclose
from lpadp.exact.equations import Effort, Equations, GainEquations
from lpadp.exact.graph import STOP, Graph, merged, unmerged
from lpadp.exact.iteration import Answer
from lpadp.exact.table import Table
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray
from lpadp.runtime.time_limits import Budget

_TIE = 1e-12
"""Relative differences below this are rounding. The current choice wins a tie, or it may cycle."""
_LARGE = 500


def _all_moves(table: Table) -> csr_array:
    matrix = table.matrix
    by_state = matrix.data, matrix.indices, matrix.indptr[table.starts]
    moves = csr_array(by_state, (table.count, table.count), copy=True)
    moves.sum_duplicates()
    return moves


def least_spread(table: Table, residual: FloatArray) -> float:
    """By how much some optimal gains must differ, whatever the values behind this residual.

    In a class that no action leaves, the gain lies within the range of the class's own residuals.
    """
    chain = markov.Chain(_all_moves(table), Budget(None))
    order = np.argsort(chain.classes)
    firsts = np.flatnonzero(np.diff(chain.classes[order], prepend=-1))
    own = residual[chain.recurrent][order]
    return float(np.minimum.reduceat(own, firsts).max() - np.maximum.reduceat(own, firsts).min())


def _cheapest(table: Table, components: IntArray, staying: BoolArray) -> FloatArray:
    """The least cost within each state's component, which no gain there undercuts."""
    least = np.full(table.count + 1, np.inf)
    np.minimum.at(least, components[table.owners[staying]], table.costs[staying])
    return least[components]


def component_gains(
    table: Table, components: IntArray, staying: BoolArray, scores: FloatArray, effort: Effort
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


def _least_reachable(table: Table, figures: FloatArray) -> FloatArray:
    """For each state, the least figure of the states that it may lead to."""
    count, (levels, ranks) = table.count, np.unique(figures, return_inverse=True)
    back = _all_moves(table).T.tocoo()
    sources, targets = np.append(back.row, np.full(count, count)), np.append(back.col, range(count))
    lengths = np.append(np.ones(back.nnz), 1.0 + ranks * count)
    edges = sources.astype(np.int32), targets.astype(np.int32)
    distances = csgraph.dijkstra(csr_array((lengths, edges), (count + 1,) * 2), indices=[count])[0]
    return np.asarray(levels[(distances[:count].astype(np.int64) - 1) // count])


def _best_gains(table: Table, scores: FloatArray, effort: Effort) -> Enclosure | None:
    """A large component is not solved if it is best left even at its least cost."""
    components, staying = Graph(table).end_components(table.costs < np.inf)
    inside, leaving = components >= 0, (table.costs < np.inf) & ~staying
    keys = np.where(inside, components, table.count + np.arange(table.count))
    # In this order moves lead one way, as far as they can, which suits Gauss–Seidel passes.
    layers = csgraph.connected_components(_all_moves(table), connection="strong")[1]
    keys += 2 * table.count * layers.astype(np.int64)
    _, members, groups = np.unique(keys, return_index=True, return_inverse=True)
    members, groups = np.append(0, members), groups + 1
    stopping = np.unique(np.append(groups[inside], 0))
    choice, origins = merged(table, np.flatnonzero(leaving), groups, stopping)
    stops = (origins == STOP) & (choice.owners > 0)
    options = choice.least(np.where(origins == STOP, -np.inf, scores[origins]))
    is_put_off = (np.bincount(groups) > _LARGE) & (np.diff(choice.starts) > 1)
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


def _lower_bias(table: Table, best: Enclosure, effort: Effort, answer: Answer) -> None:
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
        answer.prove(np.maximum(best.errors, (gains - best.figures) * bool(seen)))
        seen.add(hash(options.tobytes()))
        scores = table.costs + matrix @ bias
        tie = _TIE * np.abs(table.costs) + matrix @ (_TIE * np.abs(bias))
        better = table.least(np.where(keeping, scores + tie, np.inf))
        improves = keeping[better] & ((scores + tie)[better] < (scores - tie)[options])
        options = np.where(improves, better, options)
        if effort.rounds >= effort.limits.rounds:
            return
        effort.rounds += bool(improves.any())


def solve_multichain(table: Table, effort: Effort, answer: Answer) -> Answer:
    """Finish a solve, from the answer's values."""
    with effort.on(answer):
        scores = table.costs + table.matrix @ answer.values
        if (best := _best_gains(table, scores, effort)) is not None:
            answer.actions, answer.gains = table.option_actions(best.options), best.figures
            answer.prove(best.errors)
            with contextlib.suppress(markov.TooSlow):
                _lower_bias(table, best, effort, answer)
                if best.is_close(effort):
                    answer.status = "solved"
        if answer.status != "solved":
            effort.check()
    return answer
