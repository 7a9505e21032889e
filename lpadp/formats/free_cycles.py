"""Taking the cycles that cost nothing out of a problem of reaching a target.

Under total cost a policy may end by staying for ever where that is free, and so never arrive.
"""

import numpy as np
from scipy.sparse import csr_array

from lpadp.exact.graph import Graph
from lpadp.exact.solve import solve_exact
from lpadp.exact.table import Table
from lpadp.mdp.arrays import BoolArray, FloatArray, IntArray
from lpadp.mdp.errors import SolveError
from lpadp.mdp.tabular import TabularMDP


def _best_exits(model: TabularMDP, cycles: IntArray, inside: BoolArray) -> BoolArray:
    """The state from which each set in `cycles` is best left, if it can be at a finite cost.

    Each set's members stand in a line, which is entered at its head. Each may leave by one of its
    own actions, or pass on for free. The last pays for ever if it stays.
    """
    count, width = model.costs.shape
    members = np.flatnonzero(cycles >= 0)
    members = members[np.argsort(cycles[members], kind="stable")]
    _, heads, lines = np.unique(cycles[members], return_index=True, return_inverse=True)
    entries, is_last = np.arange(count), np.append(np.diff(lines) > 0, True)
    entries[members] = members[heads[lines]]
    passing = members * width + inside.reshape(count, width)[members].argmax(axis=1)
    moves = model.transition_matrix.tocoo()
    kept = ~inside[moves.row]
    rows = np.append(moves.row[kept], passing)
    after = np.append(entries[moves.col[kept]], np.where(is_last, members, np.roll(members, -1)))
    matrix = csr_array(
        (np.append(moves.data[kept], np.ones(len(members))), (rows, after)), moves.shape
    )
    costs = np.where(inside, np.inf, model.costs.ravel())
    costs[passing] = is_last
    names = model.state_names
    lined_up = TabularMDP(matrix, costs.reshape(count, width), criterion="total", state_names=names)
    solution = solve_exact(lined_up, tol=1e-9)
    if solution.status == "interrupted":
        raise KeyboardInterrupt
    if solution.status != "solved":
        raise SolveError("the best way out of a cycle of weight 0 was not found; merge its nodes")
    leaving = (solution.policy(members) != passing % width) & np.isfinite(solution.value(members))
    exits = np.zeros(count, np.bool_)
    exits[members[leaving][np.unique(lines[leaving], return_index=True)[1]]] = True
    return exits


def costs_without_free_cycles(model: TabularMDP, targets: list[int]) -> FloatArray:
    """Costs (S, A) under which the best policy is the best of those that reach a target.

    Where free moves form cycles, only those that lead to the best way out stay available. With no
    way out, they cost 1 each, which makes the total infinite.
    """
    count, width = model.costs.shape
    costs, owners = model.costs.flatten(), np.repeat(np.arange(count), width)
    graph = Graph(Table.of(model.transition_matrix, owners, costs))
    cycles, inside = graph.end_components((costs == 0) & ~np.isin(owners, targets))
    if inside.any():
        exits = _best_exits(model, cycles, inside)
        routes = graph.routes(exits, inside)
        costs[inside] = np.where((exits | (routes >= 0))[owners[inside]], np.inf, 1.0)
        costs[routes[routes >= 0]] = 0.0
    return costs.reshape(count, width)
