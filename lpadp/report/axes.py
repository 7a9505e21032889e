"""What every plot shares: its axes, its colours, and names that Matplotlib takes as text."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lpadp.runtime.errors import InputError, require_extra

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

SIZE = (4.6, 3.4)
"""In inches. Text stays legible when a phone shrinks a plot this wide."""
BLUE, ORANGE, GREEN, RED, GREY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#6b7280"
COLOURS = (BLUE, ORANGE, GREEN, "#cc79a7", "#56b4e9", RED, "#f0e442", "#5b3a8c")
"""Mostly Okabe and Ito's, which colour-blind readers can tell apart."""

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: object) -> str:
    """On one line, and with nothing that UTF-8 or XML cannot hold."""
    return _UNPRINTABLE.sub(lambda found: " " if found[0].isspace() else "\ufffd", str(text))


def label(name: object, most: int = 28) -> str:
    """A user's name for a plot: never a formula, and cut in the middle to `most` characters."""
    text = printable(name)
    if len(text) > most:
        text = f"{text[: most // 2]}…{text[len(text) - (most - 1) // 2 :]}"
    return text.replace("$", r"\$")


def require_kind(given: object, kind: type, wanted: str) -> None:
    if not isinstance(given, kind):
        raise InputError(f"this plot needs {wanted}, not a {type(given).__name__}")


def axes(ax: "Axes | None", size: tuple[float, float] = SIZE) -> "Axes":
    """`ax`, or those of a new pyplot figure."""
    require_extra("matplotlib")
    from matplotlib.axes import Axes

    if ax is None:
        from matplotlib import pyplot

        return pyplot.subplots(figsize=size, layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise InputError(f"ax must be one Matplotlib Axes, not a {type(ax).__name__}")
    return ax


def legend(ax: "Axes", handles: Sequence["Artist"], names: Sequence[object], **style: Any) -> None:
    """A legend that keeps names with a leading underscore, which Matplotlib would drop."""
    box = ax.legend(handles, ["?"] * len(handles), **{"fontsize": "small", **style})
    for text, name in zip(box.get_texts(), names, strict=True):
        text.set_text(label(name))


def legend_below(ax: "Axes", handles: Sequence["Artist"], names: Sequence[str]) -> None:
    """Where it hides nothing, in as many columns as fit."""
    columns = min(max(48 // (max(len(label(name)) for name in names) + 4), 1), 5)
    place = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.2), "frameon": False}
    legend(ax, handles, names, ncols=columns, columnspacing=1, handlelength=1, **place)
