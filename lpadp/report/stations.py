"""A queueing network, drawn with a column for each server."""

import itertools
from typing import TYPE_CHECKING, Any

import networkx as nx
import numpy as np

from lpadp.mdp.box import UNBOUNDED
from lpadp.mdp.hooks import Routing
from lpadp.report.axes import BLUE, GREEN, GREY, RED, label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Point = tuple[float, float]

_MOST_SERVERS, _MOST_ROWS, _MOST_ROUTES = 12, 10, 100
_PITCH, _ROW = 1.3, 1.15
"""Between columns and between rows. At the natural size a unit of height is an inch."""
_LETTERS, _MOST_STRETCH = 9, 1.8
"""What a box holds before the drawing is stretched sideways."""
_WIDTH, _HEIGHT, _STUB = 0.37, 0.19, 0.22
"""Half a queue's box, and the length of an arrow from or to the outside."""
_ABOVE, _BELOW = 0.95, 0.6


def fits(topology: Routing) -> bool:
    rows = max(map(len, topology.servers.values()))
    few_routes = np.count_nonzero(topology.routing) <= _MOST_ROUTES
    return len(topology.servers) <= _MOST_SERVERS and rows <= _MOST_ROWS and bool(few_routes)


def _extent(topology: Routing) -> tuple[float, float]:
    rows = max(map(len, topology.servers.values()))
    return _PITCH * len(topology.servers) + 0.3, _ROW * (rows - 1) + _ABOVE + _BELOW


def _stretch(topology: Routing) -> float:
    """Long names and routes with probabilities need more width."""
    least = 1.3 if ((topology.routing > 0) & (topology.routing < 1)).any() else 1.0
    return min(max(max(map(len, topology.names)) / _LETTERS, least), _MOST_STRETCH)


def natural_size(topology: Routing) -> tuple[float, float]:
    width, height = _extent(topology)
    return width * _stretch(topology), height


def _route(source: Point, target: Point, shift: float) -> list[Point]:
    """Straight to a neighbouring column, and otherwise along the lanes between the boxes."""
    (x, y), (to_x, to_y) = source, target
    if abs(abs(to_x - x) - _PITCH) < 1e-9:
        side, lift = np.sign(to_x - x) * _WIDTH, np.sign(to_x - x) * 0.05
        return [(x + side, y + lift), (to_x - side, to_y + lift)]
    out, back = x + _PITCH / 2 + 0.1 * shift, to_x - _PITCH / 2 + 0.1 * shift
    lane = y + (-_ROW if to_y <= y else _ROW) / 2 + 0.13 * shift
    y, to_y = y - 0.11 + 0.05 * shift, to_y - 0.11 + 0.05 * shift
    corners = [(out, y), (out, lane), (back, lane), (back, to_y)]
    return [(x + _WIDTH, y), *corners, (to_x - _WIDTH, to_y)]


def _arrow(ax: "Axes", path: list[Point], colour: str, size: float) -> None:
    graph = nx.path_graph(len(path), nx.DiGraph)
    *turns, last = graph.edges
    style: dict[str, Any] = {"ax": ax, "edge_color": colour, "node_size": 0, "width": size / 8}
    nx.draw_networkx_edges(graph, dict(enumerate(path)), turns, arrows=False, **style)
    nx.draw_networkx_edges(graph, dict(enumerate(path)), [last], arrowsize=size + 2, **style)


def draw_stations(topology: Routing, ax: "Axes") -> None:
    from matplotlib.patches import FancyBboxPatch

    (width, height), stretch = _extent(topology), _stretch(topology)
    letters = round(_LETTERS * stretch)
    room = np.array(ax.get_position(original=True).size) * ax.figure.bbox.size / ax.figure.dpi
    size = 9.5 * min(room[0] / width / stretch, room[1] / height, 1.3)
    text: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": size}
    centred: dict[str, Any] = text | {"fontsize": 0.85 * size}
    small: dict[str, Any] = centred | {"ha": "left"}

    def box(x: float, y: float, wide: float, high: float, **style: Any) -> None:
        shape = "round,pad=0,rounding_size=0.05"
        ax.add_patch(FancyBboxPatch((x - wide / 2, y - high), wide, high, boxstyle=shape, **style))

    places: dict[int, Point] = {}
    loads = topology.loads()
    for column, (server, queues) in enumerate(topology.servers.items()):
        x = column * _PITCH
        box(x, 0.9, 1.0, _ROW * (len(queues) - 1) + 1.38, color="#eef2f6", zorder=0)
        ax.text(x, 0.76, label(server, letters + 2), fontweight="bold", **text)
        ax.text(x, 0.6, f"load {loads[server]:.3g}", color=GREY, **centred)
        places |= {queue: (x, -_ROW * row) for row, queue in enumerate(queues)}

    for queue, (x, y) in places.items():
        box(x, y + _HEIGHT, 2 * _WIDTH, 2 * _HEIGHT, facecolor="white", edgecolor=BLUE)
        if arrivals := topology.arrival_rates[queue]:
            _arrow(ax, [(x - 0.28, y + _HEIGHT + _STUB), (x - 0.28, y + _HEIGHT)], GREEN, size)
            ax.text(x - 0.2, y + _HEIGHT + 0.12, f"λ {arrivals:.3g}", color=GREEN, **small)
        if leaving := topology.leaving[queue]:
            _arrow(ax, [(x, y - _HEIGHT), (x, y - _HEIGHT - _STUB)], GREY, size)
            share = f"{leaving:.3g}" if leaving < 1 else "exit"
            ax.text(x + 0.08, y - _HEIGHT - 0.12, share, color=GREY, **small)

    graph = nx.from_numpy_array(topology.routing, create_using=nx.DiGraph)
    labels = {
        queue: f"{label(name, letters)}\nμ {topology.service_rates[queue]:.3g}"
        for queue, name in enumerate(topology.names)
    }
    nx.draw_networkx_labels(graph, places, labels, font_size=size, ax=ax)
    shifts = itertools.cycle((0.0, 1.0, -1.0, 0.5, -0.5))
    for source, target, share in graph.edges(data="weight"):
        path = _route(places[source], places[target], 0.0)
        if len(path) > 2:
            path = _route(places[source], places[target], next(shifts))
        colour = BLUE if places[target][0] > places[source][0] else RED
        _arrow(ax, path, colour, size)
        if share < 1:
            first = len(path) // 2 - 1  # The middle stretch.
            x, y = np.average(path[first : first + 2], axis=0, weights=(0.7, 0.3))
            blank = {"color": "white", "pad": 0.5}
            ax.text(x, y, f"{share:.3g}", color=colour, bbox=blank, **centred)
    left = -_PITCH / 2 - 0.15
    ax.set(xlim=(left, left + width), ylim=(_ABOVE - height, _ABOVE), aspect=1 / stretch)
    ax.set_axis_off()


def queue_table(topology: Routing) -> tuple[list[str], list[list[object]]]:
    server_of = {queue: name for name, queues in topology.servers.items() for queue in queues}

    def routes(queue: int) -> str:
        shares = topology.routing[queue]
        return ", ".join(
            topology.names[target] + f" ({shares[target]:.4g})" * bool(shares[target] < 1)
            for target in np.flatnonzero(shares)
        )

    headings = [
        "queue",
        "server",
        "arrival rate",
        "service rate",
        "holding cost",
        "capacity",
        "next",
    ]
    figures = (topology.arrival_rates, topology.service_rates, topology.holding_costs)
    return headings, [
        [
            name,
            server_of[queue],
            *(each[queue] for each in figures),
            topology.capacities[queue] if topology.capacities[queue] < UNBOUNDED else None,
            routes(queue),
        ]
        for queue, name in enumerate(topology.names)
    ]
