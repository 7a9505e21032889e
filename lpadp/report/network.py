"""A model's network, from its `graph()` or from a small table's transitions."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import networkx as nx
import numpy as np

from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.solution import Solution
from lpadp.report.axes import BLUE, GREEN, GREY, RED, SIZE, axes, label
from lpadp.report.window import is_fixed
from lpadp.runtime.errors import InputError, TooLargeError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Point = tuple[float, float]

_MOST_NODES = 300
_MOST_EDGES = 2_000
_MOST_STATES = 24
_MOST_LABELS = 40
_MOST_EDGE_LABELS = 24
_MOST_ARROWS = 150
_FAINT = "#cbd2da"
_BLANK = {"color": "white", "pad": 0.5}

# For a drawing in columns. At its natural size a unit of height is an inch.
_MOST_COLUMNS, _MOST_ROWS = 12, 10
_MOST_ROUTES = 100
_COLUMN_PITCH, _ROW_PITCH = 1.3, 1.15
_HALF_WIDTH, _HALF_HEIGHT = 0.37, 0.19
_ABOVE, _BELOW = 0.95, 0.6
_STUB = 0.22
"""The length of an arrow from or to the outside."""
_LETTERS = 9
"""What a box holds before the drawing is stretched sideways."""
_MOST_STRETCH = 1.8


@dataclass(frozen=True)
class Drawing:
    draw: Callable[["Axes"], None]
    size: tuple[float, float]
    caption: str
    table: tuple[Sequence[str], Sequence[Sequence[object]]] | None = None
    """Its headings and rows."""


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


def _lines(graph: "nx.Graph[Any]", node: Any) -> list[object]:
    given = graph.nodes[node].get("label", node)
    return given if isinstance(given, list) else [given]


def _text(lines: list[object], letters: int) -> str:
    return "\n".join(label(line, letters) for line in lines)


def _free_text(graph: "nx.Graph[Any]", node: Any) -> str:
    """With no column to show a node's group, its name takes the place of the details."""
    lines, group = _lines(graph, node), graph.nodes[node].get("group")
    return _text(lines if group is None else [lines[0], f"at {group}"], 18)


def _draw_graph(graph: "nx.Graph[Any]", ax: "Axes") -> None:
    places, boxes = _places(graph), {}
    if len(graph) <= _MOST_LABELS:
        texts = {node: _free_text(graph, node) for node in graph}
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
        written = nx.draw_networkx_edge_labels(
            graph, places, notes, font_size=7, rotate=False, bbox=_BLANK, ax=ax, **curve
        )
        for text in written.values():
            text.set_zorder(4)
    points = np.array(list(places.values()), float)
    middle, reach = (points.max(0) + points.min(0)) / 2, np.ptp(points, axis=0)
    reach = np.maximum(reach, 0.3 * reach.max() or 1.0) * (0.66, 0.6)
    ax.set(xlim=middle[0] + [-reach[0], reach[0]], ylim=middle[1] + [-reach[1], reach[1]])
    ax.set_axis_off()


def _route(source: Point, target: Point, shift: float) -> list[Point]:
    """Straight to a neighbouring column, and otherwise along the lanes between the boxes."""
    (x, y), (to_x, to_y) = source, target
    if abs(abs(to_x - x) - _COLUMN_PITCH) < 1e-9:
        side, lift = np.sign(to_x - x) * _HALF_WIDTH, np.sign(to_x - x) * 0.05
        return [(x + side, y + lift), (to_x - side, to_y + lift)]
    out, back = x + _COLUMN_PITCH / 2 + 0.1 * shift, to_x - _COLUMN_PITCH / 2 + 0.1 * shift
    lane = y + (-_ROW_PITCH if to_y <= y else _ROW_PITCH) / 2 + 0.13 * shift
    y, to_y = y - 0.11 + 0.05 * shift, to_y - 0.11 + 0.05 * shift
    corners = [(out, y), (out, lane), (back, lane), (back, to_y)]
    return [(x + _HALF_WIDTH, y), *corners, (to_x - _HALF_WIDTH, to_y)]


def _arrow(ax: "Axes", path: list[Point], colour: str, size: float) -> None:
    graph = nx.path_graph(len(path), nx.DiGraph)
    *turns, last = graph.edges
    style: dict[str, Any] = {"ax": ax, "edge_color": colour, "node_size": 0, "width": size / 8}
    nx.draw_networkx_edges(graph, dict(enumerate(path)), turns, arrows=False, **style)
    nx.draw_networkx_edges(graph, dict(enumerate(path)), [last], arrowsize=size + 2, **style)


class _Columns:
    """A graph whose nodes each have a `group`, drawn with a column for each group."""

    def __init__(self, graph: "nx.Graph[Any]") -> None:
        self.graph = graph
        self.groups: dict[Any, list[Any]] = defaultdict(list)
        for node in graph:
            self.groups[graph.nodes[node].get("group")].append(node)
        self.rows = max(map(len, self.groups.values()))
        self.width = _COLUMN_PITCH * len(self.groups) + 0.3
        self.height = _ROW_PITCH * (self.rows - 1) + _ABOVE + _BELOW
        # Long names and labelled routes need more width.
        longest = max(len(str(_lines(graph, node)[0])) for node in graph)
        least = 1.3 if nx.get_edge_attributes(graph, "label") else 1.0
        self.stretch = min(max(longest / _LETTERS, least), _MOST_STRETCH)

    @property
    def fits(self) -> bool:
        is_small = len(self.groups) <= _MOST_COLUMNS and self.rows <= _MOST_ROWS
        return None not in self.groups and is_small and self.graph.size() <= _MOST_ROUTES

    @property
    def size(self) -> tuple[float, float]:
        width = self.width * self.stretch
        scale = min(max(SIZE[0] / width, 1.0), 1.25)
        return max(scale * width, SIZE[0]), scale * self.height

    def draw(self, ax: "Axes") -> None:
        from matplotlib.patches import FancyBboxPatch

        graph, letters = self.graph, round(_LETTERS * self.stretch)
        room = np.array(ax.get_position(original=True).size) * ax.figure.bbox.size / ax.figure.dpi
        size = 9.5 * min(room[0] / self.width / self.stretch, room[1] / self.height, 1.3)

        def write(x: float, y: float, text: object, colour: str, **style: Any) -> None:
            style = {"ha": "center", "va": "center", "fontsize": 0.85 * size, **style}
            ax.text(x, y, label(text, letters + 2), color=colour, **style)

        def box(x: float, top: float, wide: float, high: float, **style: Any) -> None:
            style["boxstyle"] = "round,pad=0,rounding_size=0.05"
            ax.add_patch(FancyBboxPatch((x - wide / 2, top - high), wide, high, **style))

        places: dict[Any, Point] = {}
        for column, (group, nodes) in enumerate(self.groups.items()):
            x = column * _COLUMN_PITCH
            box(x, 0.9, 1.0, _ROW_PITCH * (len(nodes) - 1) + 1.38, color="#eef2f6", zorder=0)
            write(x, 0.76, group, "black", fontweight="bold", fontsize=size)
            if note := graph.graph.get("groups", {}).get(group):
                write(x, 0.6, note, GREY)
            places |= {node: (x, -_ROW_PITCH * row) for row, node in enumerate(nodes)}

        for node, (x, y) in places.items():
            top, bottom = y + _HALF_HEIGHT, y - _HALF_HEIGHT
            box(x, top, 2 * _HALF_WIDTH, 2 * _HALF_HEIGHT, facecolor="white", edgecolor=BLUE)
            if inflow := graph.nodes[node].get("inflow"):
                _arrow(ax, [(x - 0.28, top + _STUB), (x - 0.28, top)], GREEN, size)
                write(x - 0.2, top + 0.12, inflow, GREEN, ha="left")
            if outflow := graph.nodes[node].get("outflow"):
                _arrow(ax, [(x, bottom), (x, bottom - _STUB)], GREY, size)
                write(x + 0.08, bottom - 0.12, outflow, GREY, ha="left")
        texts = {node: _text(_lines(graph, node), letters) for node in graph}
        nx.draw_networkx_labels(graph, places, texts, font_size=size, ax=ax)

        shifts = itertools.cycle((0.0, 1.0, -1.0, 0.5, -0.5))
        for source, target, note in graph.edges(data="label"):
            path = _route(places[source], places[target], 0.0)
            if len(path) > 2:
                path = _route(places[source], places[target], next(shifts))
            colour = BLUE if places[target][0] > places[source][0] else RED
            _arrow(ax, path, colour, size)
            if note is not None:
                middle = len(path) // 2
                x, y = np.average(path[middle - 1 : middle + 1], axis=0, weights=(0.7, 0.3))
                write(x, y, note, colour, bbox=_BLANK)
        left = -_COLUMN_PITCH / 2 - 0.15
        ax.set(xlim=(left, left + self.width), ylim=(_ABOVE - self.height, _ABOVE))
        ax.set_aspect(1 / self.stretch)
        ax.set_axis_off()


def _table_graph(model: TabularMDP, solution: Solution | None) -> "nx.DiGraph[int]":
    _check_size(count := model.state_count, _MOST_STATES, "states")
    states, matrix = model.box.states(), model.transition_matrix
    names = model.state_texts(states)
    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from((state, {"label": name}) for state, name in enumerate(names))
    rows, targets = matrix.nonzero()
    moves = np.unique(np.column_stack([rows // model.action_count, targets]), axis=0).tolist()
    if solution is None or not is_fixed(solution):
        graph.add_edges_from(moves)
        graph.graph["caption"] = "The states, and the moves that some action can make."
        return graph
    graph.add_edges_from(moves if len(moves) <= 3 * count else (), colour=_FAINT)
    actions = np.ravel(solution.policy(states))
    chances = matrix[np.arange(count) * model.action_count + actions].toarray()
    for state, action in enumerate(model.action_texts(states, actions)):
        graph.add_node(state, label=[names[state], f"→ {action}"])
    for a, b in itertools.permutations(range(count), 2):
        if chance := chances[a, b]:
            graph.add_edge(a, b, colour=BLUE, width=0.6 + chance, label=f"{chance:.3g}")
    when = " at t = 0" if model.horizon else ""
    graph.graph["caption"] = (
        f"Each state with the policy's action{when}. Its moves are blue, and the rest of the "
        "probability stays. Any grey moves are other actions'."
    )
    return graph


def drawing_of(subject: Model | Solution) -> Drawing:
    solution = subject if isinstance(subject, Solution) else None
    require_model(model := subject.model if isinstance(subject, Solution) else subject)
    # A user's subclass may keep data of its own under the hook's name.
    graph = model.graph() if callable(model.graph) else None
    if graph is None and (table := model.as_table()) is not None:
        graph = _table_graph(table, solution)
    if not graph:
        raise InputError(f"{model.name} has no network to draw")
    _check_size(len(graph), _MOST_NODES, "nodes")
    _check_size(graph.number_of_edges(), _MOST_EDGES, "links")
    caption, figures = graph.graph.get("caption", "The model's graph."), graph.graph.get("table")
    if (columns := _Columns(graph)).fits:
        return Drawing(columns.draw, columns.size, f"{caption} Orange arrows lead back.", figures)
    scale = min(max(math.sqrt(len(graph) / 8), 1.0), 1.6) if len(graph) <= _MOST_LABELS else 1.0
    size = SIZE[0] * scale, SIZE[1] * scale
    return Drawing(functools.partial(_draw_graph, graph), size, caption, figures)


def plot_network(model: Model | Solution, ax: "Axes | None" = None) -> "Axes":
    """Draw a model's network. Given a solution, a small table's graph shows its policy too."""
    drawing = drawing_of(model)
    drawing.draw(ax := axes(ax, drawing.size))
    return ax
