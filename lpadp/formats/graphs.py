"""A networkx graph as a stochastic shortest path problem.

Under total cost a policy may stay for ever where that is free, and so never arrive. The cycles
that cost nothing are therefore taken out, all but the moves that lead to their best way out.
"""

import numbers
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.sparse import csr_array

from lpadp.exact.graph import Graph
from lpadp.exact.solve import solve_exact
from lpadp.exact.table import OptionTable
from lpadp.formats.assembly import OwnActionsMDP, TransitionList, assemble
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray
from lpadp.runtime.errors import InputError, SolveError, suggestion

if TYPE_CHECKING:
    import networkx

_STOP, _STUCK = "(stop)", "(stuck)"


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


def _costs_without_free_cycles(model: TabularMDP, targets: list[int]) -> FloatArray:
    """Costs (S, A) under which the best policy is the best of those that reach a target.

    Where free moves form cycles, only those that lead to the best way out stay available. With no
    way out, they cost 1 each, which makes the total infinite.
    """
    count, width = model.costs.shape
    costs, owners = model.costs.flatten(), np.repeat(np.arange(count), width)
    graph = Graph(OptionTable.of(model.transition_matrix, owners, costs))
    cycles, inside = graph.end_components((costs == 0) & ~np.isin(owners, targets))
    if inside.any():
        exits = _best_exits(model, cycles, inside)
        routes = graph.routes(exits, inside)
        costs[inside] = np.where((exits | (routes >= 0))[owners[inside]], np.inf, 1.0)
        costs[routes[routes >= 0]] = 0.0
    return costs.reshape(count, width)


class _GraphWalk:
    """Lists the transitions of a graph, node by node."""

    def __init__(self, graph: "networkx.Graph[Any]", weight: str | None, probability: str) -> None:
        self.graph, self.weight, self.probability = graph, weight, probability
        self.numbers = {node: number for number, node in enumerate(graph)}
        self.names = list(map(str, graph))
        if len(set(self.names)) < len(self.names):  # Such as 1 and "1".
            self.names = list(map(repr, graph))

    def number(self, node: Hashable, role: str) -> int:
        if node not in self.graph:
            advice = suggestion(str(node), self.names[:20])
            raise InputError(f"{role} is {node!r}, which is not a node of the graph; {advice}")
        return self.numbers[node]

    def spread(self, nodes: Any, role: str) -> dict[int, Any]:
        """Shares by number, from a node, several that are alike, or a dict of shares."""
        if nodes in self.graph or isinstance(nodes, str) or not isinstance(nodes, Collection):
            return {self.number(nodes, role): 1.0}
        if not nodes:
            raise InputError(f"{role} is empty")
        shares = nodes if isinstance(nodes, Mapping) else dict.fromkeys(nodes, 1 / len(set(nodes)))
        return {self.number(node, role): share for node, share in shares.items()}

    def edges(self, node: Hashable) -> Iterator[tuple[str, Hashable, Mapping[str, Any]]]:
        """The name, the far end and the attributes of each edge out of a node."""
        for end, attributes in self.graph.adj[node].items():
            name = self.names[self.numbers[end]]
            parallel: Any = attributes if self.graph.is_multigraph() else {None: attributes}
            for key, edge in parallel.items():
                yield name if len(parallel) == 1 else f"{name} ({key})", end, edge

    def outcomes(
        self, node: Hashable, end: Hashable, edge: Mapping[str, Any]
    ) -> Iterator[tuple[int, float, float]]:
        """The next state, the probability and the cost of each result of trying an edge."""
        cost = 1.0 if self.weight is None else edge.get(self.weight, 1.0)
        success = edge.get(self.probability, 1.0)
        shares = {self.numbers[node]: 1.0}
        if "otherwise" in edge:
            shares = self.spread(edge["otherwise"], f"'otherwise' of edge {(node, end)!r}")
        for figure in (cost, success, *shares.values()):
            if not isinstance(figure, (float, int, numbers.Real)):
                raise InputError(f"edge {(node, end)!r} has {figure!r} where a number belongs")
        yield self.numbers[end], success, cost
        if success < 1:
            yield from ((there, (1 - success) * share, cost) for there, share in shares.items())


def _check_attribute(graph: "networkx.Graph[Any]", name: str) -> None:
    """A name that the user chose, and that no edge has, is a slip."""
    if not any(name in edge for *_, edge in graph.edges(data=True)):
        known = sorted({str(key) for *_, edge in graph.edges(data=True) for key in edge})
        raise InputError(f"no edge has the attribute {name!r}; {suggestion(name, known)}")


def from_graph(
    graph: "networkx.Graph[Any]",
    target: Hashable | Collection[Hashable],
    *,
    start: Hashable | None = None,
    weight: str | None = "weight",
    probability: str = "probability",
) -> OwnActionsMDP:
    """The problem of reaching `target`, one node or any of several, at the least total cost.

    State s is the graph's node s, and action a tries its edge a. A try costs the edge's `weight`,
    and gets across with the edge's `probability`; both are 1 where absent. A failed try stays
    put, or goes where the edge's `otherwise` says: a node, a list of equally likely nodes, or a
    dict of nodes' shares. The start is by default the first node.

    Where edges of weight 0 form cycles, only those on the best way out of them are available.
    """
    if not hasattr(graph, "adj"):
        raise InputError(f"graph must be a networkx graph, not {type(graph).__name__}")
    for name in {weight, probability} - {None, "weight", "probability"}:
        _check_attribute(graph, str(name))
    walk = _GraphWalk(graph, weight, probability)
    targets = walk.spread(target, "the target")
    labels = {_STOP: 0, _STUCK: 1}
    rows: list[tuple[int, int, int, float, float]] = []
    for node, state in walk.numbers.items():
        if state in targets:
            rows.append((state, labels[_STOP], state, 1.0, 0.0))
        elif not graph.adj[node]:
            # Paying for ever makes a dead end's cost infinite.
            rows.append((state, labels[_STUCK], state, 1.0, 1.0))
        else:
            for name, end, edge in walk.edges(node):
                action = labels.setdefault(name, len(labels))
                rows += [(state, action, *outcome) for outcome in walk.outcomes(node, end, edge)]
    columns = np.array(rows, np.float64).T
    states, actions, next_states = columns[:3].astype(np.int64)
    listed = TransitionList(
        states, actions, next_states, columns[3], columns[4], "cost", walk.names, list(labels)
    )
    first = 0 if start is None else walk.number(start, "the start")
    model = assemble(
        listed, OwnActionsMDP, criterion="total", start=first, name=graph.name or "graph"
    )
    if np.count_nonzero(model.costs == 0) > len(targets):
        model.costs = _costs_without_free_cycles(model, list(targets))
        del model.transition_matrix  # It is worked out again, without the unavailable actions.
    return model
