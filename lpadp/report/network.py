"""A model's network: queues at servers, legs, machines, or a small table's transitions."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import networkx as nx
import numpy as np

from lpadp.formats.policy_tables import action_texts, state_texts
from lpadp.mdp.hooks import HasLegs, HasMachines, HasQueues, Routing
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.solution import Solution
from lpadp.report import stations
from lpadp.report.axes import BLUE, GREY, SIZE, axes, label
from lpadp.report.visits import is_fixed
from lpadp.runtime.errors import InputError, TooLargeError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_NODES, _MOST_EDGES, _MOST_STATES = 300, 2_000, 24
_MOST_LABELS, _MOST_EDGE_LABELS, _MOST_ARROWS = 40, 24, 150
_FAINT = "#cbd2da"


@dataclass(frozen=True)
class Drawing:
    draw: Callable[["Axes"], None]
    size: tuple[float, float]
    caption: str
    table: tuple[list[str], list[list[object]]] | None = None


def _check_size(count: int, most: int, what: str) -> None:
    if count > most:
        raise TooLargeError(f"{count:,} {what} are too many to draw; the limit is {most:,}")


def _places(graph: "nx.Graph[Any]") -> dict[Any, Any]:
    if len(given := nx.get_node_attributes(graph, "pos")) == len(graph):
        return given
    plain: nx.Graph[Any] = nx.Graph(graph.edges())
    if len(plain) < max(len(graph), 3) or not nx.is_connected(plain) or nx.density(plain) > 0.4:
        return dict(nx.circular_layout(graph))
    # From a circle the layout ends with a twist in a grid, so it starts from classical scaling.
    squares = nx.floyd_warshall_numpy(plain) ** 2
    centring = np.eye(len(plain)) - 1 / len(plain)
    sizes, directions = np.linalg.eigh(-centring @ squares @ centring)
    rough = nx.rescale_layout(directions[:, :-3:-1] * np.sqrt(np.abs(sizes[:-3:-1])))
    nudges = np.random.default_rng(0).normal(0, 0.01, rough.shape)
    return dict(nx.kamada_kawai_layout(plain, pos=dict(zip(plain, rough + nudges, strict=True))))


def _node_text(given: object) -> str:
    """A list holds lines."""
    return "\n".join(label(line, 18) for line in (given if isinstance(given, list) else [given]))


def _draw_graph(graph: "nx.Graph[Any]", ax: "Axes") -> None:
    """Nodes may have `pos` and `label`, and edges `label`, `colour` and `width`."""
    places, boxes = _places(graph), {}
    if len(graph) <= _MOST_LABELS:
        texts = {node: _node_text(graph.nodes[node].get("label", node)) for node in graph}
        frame = {"boxstyle": "round,pad=0.35", "facecolor": "white", "edgecolor": BLUE}
        boxes = nx.draw_networkx_labels(graph, places, texts, 8, bbox=frame, clip_on=False, ax=ax)
    else:
        nx.draw_networkx_nodes(graph, places, node_size=12, node_color=BLUE, ax=ax)
    edges = [(a, b, each) for a, b, each in graph.edges(data=True) if a != b]
    has_arrows = graph.is_directed() and len(edges) <= _MOST_ARROWS
    curve: dict[str, Any] = (
        {"connectionstyle": "arc3,rad=0.15", "node_size": 12} if has_arrows else {}
    )
    arrows: dict[str, Any] = curve | {"arrows": has_arrows}
    lines: Any = nx.draw_networkx_edges(
        graph,
        places,
        [(a, b) for a, b, _ in edges],
        width=[each.get("width", 1.0) for *_, each in edges],
        edge_color=[each.get("colour", GREY) for *_, each in edges],
        ax=ax,
        **arrows,
    )
    if has_arrows and boxes:
        for (a, b, each), arrow in zip(edges, lines, strict=True):
            # A box learns its size as it is drawn, so the arrows that stop at it come later.
            arrow.set(patchA=boxes[a].get_bbox_patch(), patchB=boxes[b].get_bbox_patch())
            arrow.set(zorder=3.1 if each.get("colour") == _FAINT else 3.2, in_layout=False)
    notes = {(a, b): label(each["label"], 12) for a, b, each in edges if "label" in each}
    if 0 < len(notes) <= _MOST_EDGE_LABELS:
        blank = {"color": "white", "pad": 0.5}
        written = nx.draw_networkx_edge_labels(
            graph, places, notes, font_size=7, rotate=False, bbox=blank, ax=ax, **curve
        )
        for text in written.values():
            text.set_zorder(4)
    points = np.array(list(places.values()), float)
    middle, reach = (points.max(0) + points.min(0)) / 2, np.ptp(points, axis=0)
    reach = np.maximum(reach, 0.3 * reach.max() or 1.0) * (0.66, 0.6)
    ax.set(xlim=middle[0] + [-reach[0], reach[0]], ylim=middle[1] + [-reach[1], reach[1]])
    ax.set_axis_off()


def _of_graph(graph: "nx.Graph[Any]", caption: str, table: Any = None) -> Drawing:
    _check_size(len(graph), _MOST_NODES, "nodes")
    _check_size(graph.number_of_edges(), _MOST_EDGES, "links")
    scale = min(max(math.sqrt(len(graph) / 8), 1.0), 1.6) if len(graph) <= _MOST_LABELS else 1.0
    size = SIZE[0] * scale, SIZE[1] * scale
    return Drawing(lambda ax: _draw_graph(graph, ax), size, caption, table)


def _of_queues(topology: Routing) -> Drawing:
    table = stations.queue_table(topology)
    if not stations.fits(topology):
        _check_size(len(topology.names), _MOST_NODES, "queues")
        graph = nx.from_numpy_array(topology.routing, create_using=nx.DiGraph)
        for server, queues in topology.servers.items():
            graph.add_nodes_from(
                (q, {"label": [topology.names[q], f"at {server}"]}) for q in queues
            )
        return _of_graph(graph, "The queues, and the routes between them.", table)
    caption = (
        "A column for each server, with its queues. λ is an arrival rate and μ a service rate. "
        "A route with no probability is certain, and orange ones lead back."
    )
    width, height = stations.natural_size(topology)
    scale = min(max(SIZE[0] / width, 1.0), 1.25)
    size = max(scale * width, SIZE[0]), scale * height
    return Drawing(lambda ax: stations.draw_stations(topology, ax), size, caption, table)


def _of_legs(model: HasLegs, legs: list[str]) -> Drawing:
    _check_size(len(legs), _MOST_NODES, "legs")
    requests = model.probabilities.sum(axis=0)
    shared = (model.incidence * requests) @ model.incidence.T
    demand = shared.diagonal()
    graph: nx.Graph[int] = nx.Graph()
    for leg, name in enumerate(legs):
        graph.add_node(
            leg, label=[name, f"{model.capacities[leg]} seats", f"demand {demand[leg]:.3g}"]
        )
    links = np.triu(shared, 1)
    for a, b in np.argwhere(links).tolist():
        graph.add_edge(a, b, width=0.5 + 4 * links[a, b] / links.max(), colour="#8fb8d4")
    if nx.is_connected(graph) and nx.is_bipartite(graph) and 1 < len(graph) <= 16:
        for row, side in enumerate(sorted(map(sorted, nx.bipartite.sets(graph)))):
            for place, leg in enumerate(side):
                graph.nodes[leg]["pos"] = ((place + 0.5) / len(side), -row)
    caption = (
        "Each leg's seats and expected requests. Two legs are joined where an itinerary uses "
        "both, more thickly the more requests they share."
    )
    rows = [list(row) for row in zip(legs, model.capacities, demand, strict=True)]
    return _of_graph(graph, caption, (["leg", "seats", "expected requests"], rows))


def _of_machines(model: HasMachines, names: list[str]) -> Drawing:
    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from((m, {"label": name}) for m, name in enumerate(names))
    graph.add_edges_from((n, m) for m, near in enumerate(model.neighbours) for n in near)
    is_mutual = all(graph.has_edge(b, a) for a, b in graph.edges)
    caption = "The machines, and the links along which a failure spreads."
    return _of_graph(graph.to_undirected() if is_mutual else graph, caption)


def _of_table(model: TabularMDP, solution: Solution | None) -> Drawing:
    _check_size(count := model.state_count, _MOST_STATES, "states")
    states, matrix = model.box.states(), model.transition_matrix
    names = state_texts(model, states)
    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from((state, {"label": name}) for state, name in enumerate(names))
    rows, targets = matrix.nonzero()
    moves = np.unique(np.column_stack([rows // model.action_count, targets]), axis=0).tolist()
    if solution is None or not is_fixed(solution):
        graph.add_edges_from(moves)
        return _of_graph(graph, "The states, and the moves that some action can make.")
    graph.add_edges_from(moves if len(moves) <= 3 * count else (), colour=_FAINT)
    actions = np.ravel(solution.policy(states))
    chances = matrix[np.arange(count) * model.action_count + actions].toarray()
    for state, action in enumerate(action_texts(model, states, actions)):
        graph.add_node(state, label=[names[state], f"→ {action}"])
    for a, b in itertools.permutations(range(count), 2):
        if chance := chances[a, b]:
            graph.add_edge(a, b, colour=BLUE, width=0.6 + chance, label=f"{chance:.3g}")
    caption = (
        f"Each state with the policy's action{' at t = 0' * bool(model.horizon)}. Its moves are "
        "blue, and the rest of the probability stays. Any grey moves are other actions'."
    )
    return _of_graph(graph, caption)


def drawing_of(subject: Model | Solution) -> Drawing:
    solution = subject if isinstance(subject, Solution) else None
    require_model(model := subject.model if isinstance(subject, Solution) else subject)
    if callable(model.graph) and (graph := model.graph()) is not None:
        return _of_graph(graph, "The model's graph.")
    if isinstance(model, HasQueues):
        return _of_queues(model.topology)
    if isinstance(model, HasLegs):
        return _of_legs(model, list(model.coordinate_names))
    if isinstance(model, HasMachines):
        return _of_machines(model, list(model.coordinate_names))
    if isinstance(model, TabularMDP):
        return _of_table(model, solution)
    raise InputError(f"{model.name} has no network to draw")


def plot_network(model: Model | Solution, ax: "Axes | None" = None) -> "Axes":
    """Draw a model's network. Given a solution, a small table's graph shows its policy too."""
    drawing = drawing_of(model)
    drawing.draw(ax := axes(ax, drawing.size))
    return ax
