"""Sections of text, tables and plots as one HTML page, with no script and no outside file."""

import io
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING

from lpadp.report.axes import SIZE, printable
from lpadp.runtime.errors import require_extra
from lpadp.runtime.files import PathLike, replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1f2937; background: #fff; margin: 0 auto;
  max-width: 62rem; padding: 1rem 1rem 3rem; overflow-wrap: anywhere }
h1 { font-size: 1.8rem; line-height: 1.2; margin: 1rem 0 .25rem }
h2 { font-size: 1.25rem; margin: 2rem 0 .5rem; border-bottom: 1px solid #d1d5db }
p { margin: .5rem 0 }
nav { display: flex; flex-wrap: wrap; gap: 0 1rem; margin-top: .75rem }
a, summary { color: #0b5c94; cursor: pointer }
header p, figcaption, caption { color: #4b5563 }
figcaption, caption, table, summary { font-size: .9rem }
figure { display: inline-block; vertical-align: top; max-width: 100%; margin: .5rem .75rem .5rem 0 }
svg { display: block; width: 100%; height: auto }
.scroll { overflow-x: auto }
section > .scroll { display: inline-block; vertical-align: top; max-width: 100% }
table { border-collapse: collapse; margin: .5rem 0; font-variant-numeric: tabular-nums }
caption, th, td { text-align: left; vertical-align: top }
th, td { padding: .25rem 1.25rem .25rem 0; border-bottom: 1px solid #e5e7eb;
  overflow-wrap: break-word; max-width: 36rem }
th { border-color: #9ca3af; vertical-align: bottom }
.number { text-align: right }
td.number { white-space: nowrap }
@media print {
  body { font-size: 10pt; max-width: none; padding: 0 }
  nav { display: none }
  h2, summary { break-after: avoid }
  figure, tr { break-inside: avoid }
  figure.small { max-width: 47% }
  svg { min-width: 0 !important }
  th, td { overflow-wrap: anywhere }
  ::details-content { content-visibility: visible }
}
"""
_SVG_SETTINGS = {
    "svg.fonttype": "none",  # The browser draws the text, so it has every script's letters.
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_PIXELS_PER_INCH = 96
_LEAST_SCALE = 0.7
_FIGURE = re.compile(r"[-+−]?(\d|inf)[^a-df-z]*(\(not converged\))?")


class Markup(str):
    """Finished HTML, from `table` or `figure`. Any other string is a paragraph of text."""


def _text(text: object) -> str:
    return escape(printable(text))


def _cell(cell: object) -> str:
    return f"{cell + 0.0:.6g}" if isinstance(cell, float) else "" if cell is None else str(cell)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], folded: str = "") -> Markup:
    """Headings may be empty. With `folded`, the table opens from a line with that text."""
    cells = [list(map(_cell, row)) for row in rows]
    numeric = {
        place
        for place, column in enumerate(zip(*cells, strict=True))
        if headings and 2 * sum(bool(_FIGURE.fullmatch(c)) for c in column) > sum(map(bool, column))
    }

    def line(tag: str, row: Sequence[str]) -> str:
        kinds = (" class=number" if place in numeric else "" for place in range(len(row)))
        tagged = (f"<{tag}{k}>{_text(c)}</{tag}>" for k, c in zip(kinds, row, strict=True))
        return f"<tr>{''.join(tagged)}</tr>\n"

    head = f"<thead>{line('th', headings)}</thead>" if headings else ""
    html = f"<div class=scroll><table>{head}{''.join(line('td', r) for r in cells)}</table></div>"
    return Markup(
        f"<details><summary>{_text(folded)}</summary>{html}</details>" if folded else html
    )


def figure(
    draw: Callable[["Axes"], object], caption: str, size: tuple[float, float] = SIZE
) -> Markup:
    """Call `draw` on new axes, now, in our own style and without pyplot."""
    require_extra("matplotlib")
    import matplotlib.style
    from matplotlib.backends.backend_svg import FigureCanvasSVG
    from matplotlib.figure import Figure

    file = io.StringIO()
    with matplotlib.style.context(["default", _SVG_SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        canvas = FigureCanvasSVG(Figure(size, layout="constrained"))
        draw(canvas.figure.add_subplot())
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        canvas.figure.savefig(file, format="svg", dpi=200, metadata=blank)
    # HTML needs no prologue or namespace, and the groups' ids would repeat from plot to plot.
    drawing = re.sub(r'<g id="[^"]*"', "<g", file.getvalue().partition("<svg")[2].partition(">")[2])
    width, height = size
    pixels = width * _PIXELS_PER_INCH
    kind = " class=small" if width <= SIZE[0] else ""
    return Markup(
        f'<figure{kind} style="width:{pixels:.0f}px"><div class=scroll>'
        f'<svg viewBox="0 0 {72 * width:g} {72 * height:g}" role="img" '
        f'aria-label="{_text(caption)}" style="min-width:{pixels * _LEAST_SCALE:.0f}px">{drawing}'
        f"</div><figcaption>{_text(caption)}</figcaption></figure>"
    )


def write_page(
    path: PathLike, title: str, sections: Mapping[str, Sequence[str]], subtitle: str
) -> None:
    """`sections` has the parts under each heading."""
    links = "".join(f'<a href="#s{n}">{_text(heading)}</a>' for n, heading in enumerate(sections))
    body = "".join(
        f'<section id="s{number}"><h2>{_text(heading)}</h2>\n'
        + "".join(part if isinstance(part, Markup) else f"<p>{_text(part)}</p>" for part in parts)
        + "</section>\n"
        for number, (heading, parts) in enumerate(sections.items())
    )
    with replacing(path, text=True) as file:
        file.write(
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
            '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
            f"<title>{_text(title)}</title><style>{_STYLE}</style></head>\n"
            f"<body><header><h1>{_text(title)}</h1><p>{_text(subtitle)}</p>\n"
            f"<nav>{links}</nav></header><main>{body}</main></body></html>\n"
        )
