"""A sweep as a table, as plain data for JSON, as a plot and as a page."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from lpadp.report import html
from lpadp.report.axes import COLOURS, GREY, RED, axes, label, legend, printable
from lpadp.report.summary import estimate_data, number, text_table
from lpadp.runtime.errors import InputError, require_extra, suggestion
from lpadp.runtime.files import PathLike, check_writable, replacing
from lpadp.simulation.estimate import Estimate
from lpadp.study.sweeps.points import Point, Sweep, values_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SIZE = (7.5, 4.2)
_PLOT_KINDS = ("png", "svg", "pdf")
_MOST_NAMED_LINES = 12
_MARKERS = "s^vDPX<>"


def sweep_data(sweep: Sweep) -> dict[str, Any]:
    points = [
        {
            "values": point.values,
            "status": point.status,
            "method": point.method,
            "objective": number(point.objective),
            "bound": number(point.bound),
            "policy_value": point.policy_value and estimate_data(point.policy_value),
            "seconds": point.seconds,
            "heuristics": {name: estimate_data(each) for name, each in point.heuristics.items()},
            "message": point.message,
        }
        for point in sweep
    ]
    return {
        "instance": sweep.name,
        "status": sweep.status,
        "measure": sweep.measure,
        "keys": sweep.keys,
        "reused": sweep.reused,
        "notes": sweep.notes,
        "points": points,
    }


def _cells(sweep: Sweep) -> dict[str, list[str]]:
    """The table's columns by heading, without the empty ones."""
    # The space keeps a key named "bound" apart from the bound.
    columns = {f"{key} ": [f"{p.values[key]:.12g}" for p in sweep] for key in sweep.keys}
    columns[sweep.measure.split()[0]] = [p.figure for p in sweep]
    columns["bound"] = ["" if p.bound is None else f"{p.bound:.7g}" for p in sweep]
    columns["method"] = [(p.method or "") + p.shortfall for p in sweep]
    for name in sweep.heuristic_names:
        columns[name] = [p.heuristics[name].brief if name in p.heuristics else "" for p in sweep]
    return {heading: cells for heading, cells in columns.items() if any(cells)}


def _remarks(sweep: Sweep) -> list[str]:
    by_message = defaultdict(list)
    for point in sweep:
        by_message[point.message].append(values_text(point.values))
    remarks = [
        f"{first} and {len(others)} more: {message}" if others else f"{first}: {message}"
        for message, (first, *others) in by_message.items()
        if message
    ]
    estimates = [each for p in sweep for each in (p.policy_value, *p.heuristics.values()) if each]
    if any(estimate.steps for estimate in estimates):
        remarks.append("± is a 95% interval, from fresh random numbers that all points share.")
    if sweep.status == "interrupted":
        remarks.append("Interrupted: only the finished points are shown.")
    return [*remarks, *sweep.notes]


def sweep_table(sweep: Sweep, width: int = 80) -> Group:
    """Columns that do not fit in the width go into further tables, which repeat the keys."""
    columns = _cells(sweep)
    widths = {heading: max(map(len, [heading, *cells])) + 3 for heading, cells in columns.items()}
    keys, tables = list(columns)[: len(sweep.keys)], list[list[str]]()
    for heading in list(columns)[len(keys) :]:
        if not tables or sum(widths[each] for each in [*tables[-1], heading]) > width + 3:
            tables.append(keys.copy())
        tables[-1].append(heading)
    parts: list[Text | Table] = [
        Text.assemble((printable(sweep.name), "bold"), f": {sweep.measure}")
    ]
    for headings in tables:
        rows, left = (
            zip(*map(columns.__getitem__, headings), strict=True),
            [h == "method" for h in headings],
        )
        parts += [Text(), text_table([printable(each).strip() for each in headings], rows, left)]
    return Group(*parts, *(Text(printable(remark)) for remark in _remarks(sweep)))


def _mean(estimate: Estimate | None) -> float:
    return estimate.mean if estimate is not None and estimate.stable else math.nan


def _draw(ax: "Axes", x: list[float], estimates: list[Estimate | None], **style: Any) -> None:
    """A line with intervals. It has gaps where there is no figure, and hollow unconverged ones."""
    means = list(map(_mean, estimates))
    widths = [each.half_width if each and each.stable else math.nan for each in estimates]
    ax.errorbar(x, means, widths, capsize=2.5 if any(w > 0 for w in widths) else 0, **style)
    rough = [
        m if e and not e.converged else math.nan for m, e in zip(means, estimates, strict=True)
    ]
    style.update(ls="none", markerfacecolor="white", zorder=4)
    ax.plot(x, rough, **style)


def _lines(sweep: Sweep, key: str) -> dict[str, list[Point]]:
    """The points in order of `key`, for each combination of the other keys."""
    lines = defaultdict(list)
    for point in sweep:
        others = {name: value for name, value in point.values.items() if name != key}
        lines[", ".join(f"{value:.12g}" for value in others.values())].append(point)
    return {name: sorted(line, key=lambda p: p.values[key]) for name, line in lines.items()}


def _colours(count: int) -> list[Any]:
    from matplotlib import colormaps

    ramp = [colormaps["viridis"](0.9 * place / count) for place in range(count)]
    return list(COLOURS) if count <= 5 else ramp


def _estimates(point: Point) -> dict[str, Estimate | None]:
    bound = None if (figure := number(point.bound)) is None else Estimate(figure, 0.0)
    return {**point.heuristics, "policy": point.policy_value, "proved bound": bound}


def _styles(sweep: Sweep) -> dict[str, dict[str, Any]]:
    styles: dict[str, dict[str, Any]] = {
        "policy": {"color": COLOURS[0], "marker": "o", "markersize": 4, "zorder": 3}
    }
    if any(point.bound is not None for point in sweep):
        styles["proved bound"] = {"color": "black", "ls": "--", "marker": "_", "lw": 1}
    for name, colour, marker in zip(sweep.heuristic_names, cycle(COLOURS[1:]), cycle(_MARKERS)):
        styles[name] = {"color": colour, "ls": ":", "marker": marker, "markersize": 3.5, "lw": 1}
    return styles


def plot_sweep(sweep: Sweep, ax: "Axes | None" = None, key: str | None = None) -> "Axes":
    """The policy's figure with its interval, the bound and any heuristics, against `key`.

    By default that is the key with the most values. The other keys' values each get a colour.
    """
    key = key or max(sweep.keys, key=lambda name: len({point.values[name] for point in sweep}))
    if key not in sweep.keys:
        raise InputError(f"the sweep does not vary {key!r}; {suggestion(key, sweep.keys)}")
    ax, lines = axes(ax, _SIZE), _lines(sweep, key)
    from matplotlib.lines import Line2D
    from matplotlib.ticker import MaxNLocator

    is_grid, stride = len(sweep.keys) > 1, math.ceil(len(lines) / _MOST_NAMED_LINES)
    styles, colours = _styles(sweep), _colours(len(lines))
    for points, colour in zip(lines.values(), colours, strict=False):
        x = [float(point.values[key]) for point in points]
        for name, style in styles.items():
            figures = [_estimates(point).get(name) for point in points]
            _draw(ax, x, figures, **style | {"color": colour if is_grid else style["color"]})
    # In a grid the colours are for the other keys, and a grey sample stands for each kind of line.
    named = list(zip(lines, colours, strict=False))[::stride] if is_grid and lines else []
    entries = {name: Line2D([], [], color=colour, linewidth=4) for name, colour in named}
    for name, style in styles.items():
        style["color"] = GREY if is_grid else style["color"]
        entries[name] = Line2D([], [], **style)
    if missing := [float(p.values[key]) for p in sweep if math.isnan(_mean(p.policy_value))]:
        edge: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "clip_on": False}
        (crosses,) = ax.plot(missing, [1] * len(missing), "x", c=RED, **edge)
        entries["unstable or no result"] = crosses
    if all(isinstance(point.values[key], int) for point in sweep):
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    ax.set(xlabel=label(key, 60), ylabel=sweep.measure, title=label(sweep.name, 60))
    others = "\n".join(label(name) for name in sweep.keys if name != key)
    legend(
        ax,
        list(entries.values()),
        list(entries),
        title=others or None,
        title_fontsize="small",
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        frameon=False,
    )
    return ax


def plot_kind(path: PathLike) -> str:
    """The format of a plot's file. Call it before long work, to fail early."""
    require_extra("matplotlib")
    check_writable(path)
    if (kind := Path(path).suffix.casefold()[1:]) not in _PLOT_KINDS:
        raise InputError(f"cannot write {path}: a plot's name must end in .png, .svg or .pdf")
    return kind


def write_sweep_plot(sweep: Sweep, path: PathLike) -> None:
    kind = plot_kind(path)
    from matplotlib.figure import Figure

    figure = Figure(_SIZE, dpi=150, layout="constrained")
    plot_sweep(sweep, figure.add_subplot())
    with replacing(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format=kind)


def write_sweep_report(sweep: Sweep, path: PathLike) -> None:
    """One self-contained page, with a plot against each key, and the table."""
    varied = [key for key in sweep.keys if len({point.values[key] for point in sweep}) > 1]

    def plot(key: str) -> html.Markup:
        caption = f"The {sweep.measure} against {key}. Bars are 95% intervals."
        return html.figure(lambda ax: plot_sweep(sweep, ax, key), caption, _SIZE)

    columns = _cells(sweep)
    table = html.table(list(columns), zip(*columns.values(), strict=True))
    plots = list(map(plot, varied or sweep.keys[:1]))
    sections: dict[str, Sequence[str]] = {"Plots": plots, "Points": [table, *_remarks(sweep)]}
    html.write_page(path, sweep.name, sections, f"A sweep of {', '.join(sweep.keys)}")
