"""Slices of a solution: its values along a line, and where its policy switches in a plane."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp.model import Model
from lpadp.mdp.solution import Solution
from lpadp.report.axes import BLUE, COLOURS, axes, label, legend_below
from lpadp.report.window import Coordinate, Limits, Points, Window, ask, is_fixed, position, visits
from lpadp.runtime.arrays import IntArray
from lpadp.runtime.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_VALUE_LEVELS = 200
_LINES = 4
_DOTS = 400
_MARKED = 30
_LEVELS, _COARSE_LEVELS = 100, 16
_MOST_TICKS = 20
_NOTHING = "idle", "wait", "refuse"
_OTHER = "any other"
_PALE, _DARK = "#d5dae1", "#374151"


def by_spread(window: Window) -> list[int]:
    """The coordinates, from the one that varies most in the visits. The time comes second."""
    dimension = window.model.dimension
    order = np.argsort(-window.seen[:, :-1].std(axis=0), kind="stable").tolist()
    return [order[0], *range(dimension, len(window.names)), *order[1:]]


class ValueSlice:
    """The value along x, at a few levels of y. With no y known, the value of visited states."""

    def __init__(
        self, window: Window, x: Coordinate | None, y: Coordinate | None, xlim: Limits | None = None
    ) -> None:
        along, across = window.pair(x, y, by_spread(window))
        self.levels = levels = window.levels(along, _VALUE_LEVELS, xlim)
        if not window.can_slice:
            points = np.unique(window.seen, axis=0)
            points, across = points[:: len(points) // _DOTS + 1], None
            if xlim is not None:
                points = points[(points[:, along] >= xlim[0]) & (points[:, along] <= xlim[1])]
        elif across is None:
            points = window.grid({along: levels})
        else:
            lines = window.levels(across, _VALUE_LEVELS)
            picks = np.linspace(0, len(lines) - 1, _LINES).round().astype(int)
            points = window.grid({across: lines[np.unique(picks)], along: levels})
        answered, self.values = ask(window.model, window.solution.value, points)
        self.window, self.x, self.y, self.points = window, along, across, points[answered]

    def draw(self, ax: "Axes") -> None:
        from matplotlib import colormaps

        window = self.window
        xs, values = self.points[:, self.x], np.where(np.isfinite(self.values), self.values, np.nan)
        style = ".-" if len(self.levels) <= _MARKED else "-"
        if self.y is None:
            is_line = window.can_slice and not (window.model.is_numbered and self.x == 0)
            ax.plot(xs, values, style if is_line else ".", color=BLUE, ms=8)
        else:
            heights = np.unique(ys := self.points[:, self.y])
            colours = colormaps["viridis"](np.linspace(0, 0.8, len(heights)))
            lines = [
                ax.plot(xs[ys == y], values[ys == y], style, color=colour)[0]
                for y, colour in zip(heights, colours, strict=True)
            ]
            legend_below(ax, lines, self._line_names(heights))
        window.name_axis(ax.xaxis, self.x, self.levels)
        ax.set_ylabel("value")
        held = window.held([self.x, self.y]) if window.can_slice else "in the states visited"
        ax.set_title(label(held, 60), fontsize="small", loc="right")

    def _line_names(self, heights: Points) -> list[str]:
        if self.y is None:
            return ["value"]
        return [f"{self.window.names[self.y]} = {height:g}" for height in heights]

    def table(self) -> tuple[list[str], list[list[object]]]:
        """Some rows along x, with a column for each line."""
        xs = self.points[:, self.x]
        ys = 0 * xs if self.y is None else self.points[:, self.y]
        known = dict(zip(zip(xs, ys, strict=True), self.values, strict=True))
        levels, heights = np.unique(xs), np.unique(ys)
        levels = levels[:: (len(levels) - 1) // _MARKED + 1]
        names = self.window.level_names(self.x, levels) or levels.tolist()
        return [self.window.names[self.x], *self._line_names(heights)], [
            [name, *(known.get((x, y)) for y in heights)]
            for name, x in zip(names, levels, strict=True)
        ]


def plot_values(
    solution: Solution,
    ax: "Axes | None" = None,
    *,
    x: Coordinate | None = None,
    y: Coordinate | None = None,
    at: ArrayLike | None = None,
    t: int | None = None,
    xlim: Limits | None = None,
) -> "Axes":
    """Plot the value function along coordinate `x`, with a line for each of a few levels of `y`.

    Coordinates are names or positions, and "t" is the time. The others stay as in the state `at`
    at time `t`. The defaults come from the states that the policy visits.
    """
    ValueSlice(Window(solution, at, t), x, y, xlim).draw(ax := axes(ax))
    return ax


def _options(model: Model, part: int, actions: IntArray) -> IntArray:
    """The part's entries of each action."""
    return np.split(actions.reshape(len(actions), -1).astype(np.int64), model.parts, axis=1)[part]


def _kinds(solution: Solution, part: int) -> IntArray:
    """A number for the part's choice at each visit."""
    _, actions = visits(solution)
    own = _options(solution.model, part, actions)
    return np.unique(own, axis=0, return_inverse=True)[1].ravel()


def parts_by_variety(solution: Solution) -> list[int]:
    """The decision's parts, from the one whose most usual choice is least usual."""
    parts = range(solution.model.parts)
    return sorted(parts, key=lambda part: np.bincount(_kinds(solution, part)).max())


def _by_influence(window: Window, part: int) -> list[int]:
    """The coordinates that the part acts on, then the time, then the others.

    Within those, flags come last, and first the ones whose variance the choice explains best.
    """
    model, kinds = window.model, _kinds(window.solution, part)
    centred = window.seen - window.seen.mean(axis=0)
    explained = [(np.bincount(kinds, c) ** 2 / np.bincount(kinds)).sum() for c in centred.T]
    shares = np.array(explained) / np.maximum((centred**2).sum(axis=0), 1e-300)
    own = model.part_coordinates(part)
    is_flag = [len(np.unique(c)) <= 2 for c in centred.T]
    return sorted(
        range(len(window.names)),
        key=lambda c: (c not in own, bool(own) and c != model.dimension, is_flag[c], -shares[c]),
    )


def _cells(points: Points, levels: dict[int, Points]) -> IntArray:
    """The cell of each point's nearest levels, in C order, or −1 for a point beyond them."""
    cells, inside = np.zeros(len(points), np.int64), np.ones(len(points), np.bool_)
    for coordinate, each in levels.items():
        places = np.rint((points[:, coordinate] - each[0]) / _step(each)).astype(np.int64)
        cells, inside = cells * len(each) + places, inside & (places >= 0) & (places < len(each))
    return np.where(inside, cells, -1)


def _step(levels: Points) -> float:
    return float(levels[1] - levels[0]) if len(levels) > 1 else 1.0


class Regions:
    """One part's choice in each cell or, unless it `is_slice`, the most usual one in the visits.

    `levels` has those of y, if there is one, and then of x. For each cell, `picks` has a position
    in `words`, or a quantity if there are none, or NaN if it is unknown.
    """

    def __init__(
        self,
        window: Window,
        part: int,
        x: Coordinate | None = None,
        y: Coordinate | None = None,
        xlim: Limits | None = None,
        ylim: Limits | None = None,
    ) -> None:
        solution, model = window.solution, window.model
        along, across = window.pair(x, y, _by_influence(window, part))
        is_slice = is_fixed(solution) and window.can_slice
        if window.at is not None and not is_slice:
            raise InputError(
                "this policy remembers or draws, so a state does not settle its action"
            )
        most = (_LEVELS if is_slice else _LEVELS // 2) if model.has_dynamics else _COARSE_LEVELS
        levels = {} if across is None else {across: window.levels(across, most, ylim)}
        levels[along] = window.levels(along, most if levels else 4 * most, xlim)
        points, actions = visits(solution)
        if is_slice:
            answered, actions = ask(model, solution.policy, points := window.grid(levels))
            points = points[answered]
        options = _options(model, part, actions)
        texts = model.option_texts(points[:, :-1], options)
        self.words, figures = _vocabulary(texts, options[:, 0].tolist(), is_line=across is None)
        self.picks = np.full([len(each) for each in levels.values()], np.nan)
        tally = Counter(zip(_cells(points, levels).tolist(), figures, strict=True))
        for (cell, figure), _ in reversed(tally.most_common()):
            if cell >= 0:
                self.picks.flat[cell] = figure
        self.window, self.levels, self.is_slice = window, levels, is_slice
        self._title = f"{model.part_noun} {model.part_names[part]}".lstrip()

    @property
    def has_blanks(self) -> bool:
        return self.picks.ndim > 1 and bool(np.isnan(self.picks).any())

    @property
    def caption(self) -> str:
        whose = f" for {self._title}" if self.window.model.parts > 1 else ""
        shown = " and ".join(self.window.names[c] for c in reversed(self.levels))
        return f"The choice{whose}, by {shown}."

    def draw(self, ax: "Axes") -> None:
        window, title = self.window, label(self._title, 40)
        for axis, (coordinate, levels) in zip(
            (ax.xaxis, ax.yaxis), reversed(self.levels.items()), strict=False
        ):
            window.name_axis(axis, coordinate, levels)
        if self.picks.ndim == 1:
            self._draw_line(ax)
            ax.set_ylabel(title)
        else:
            self._draw_plane(ax, title)
        held = window.held(list(self.levels)) if self.is_slice else "most usual in the visits"
        lines = title if window.model.parts > 1 else "", label(held, 50)
        ax.set_title("\n".join(filter(None, lines)), fontsize="medium")

    def _draw_line(self, ax: "Axes") -> None:
        from matplotlib.ticker import MaxNLocator

        (levels,) = self.levels.values()
        ax.plot(levels, self.picks, "o", color=BLUE, markersize=6 if len(levels) < 50 else 2.5)
        if self.words:
            ax.set_yticks(range(len(self.words)), [label(word, 16) for word in self.words])
            ax.set_ylim(-0.5, len(self.words) - 0.5)
        else:
            ax.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        ax.grid(axis="y", alpha=0.3)

    def _draw_plane(self, ax: "Axes", title: str) -> None:
        from matplotlib.colors import ListedColormap
        from matplotlib.patches import Patch
        from matplotlib.ticker import MaxNLocator

        (bottom, top), (left, right) = (
            (each[0] - _step(each) / 2, each[-1] + _step(each) / 2) for each in self.levels.values()
        )
        style: dict[str, Any] = {"aspect": "auto", "interpolation": "none", "origin": "lower"}
        image = ax.imshow(self.picks, "viridis", extent=(left, right, bottom, top), **style)
        if not self.words:
            ax.figure.colorbar(image, ax=ax, label=title, ticks=MaxNLocator(integer=True))
            return
        bright = iter(COLOURS)
        colours = [next(bright, _DARK) for _ in self.words]
        if self.words[0] in _NOTHING:
            colours = [_PALE, *colours[:-1]]
        image.set(cmap=ListedColormap(colours), clim=(-0.5, len(colours) - 0.5))
        legend_below(ax, [Patch(color=colour) for colour in colours], self.words)


def _vocabulary(texts: list[str], numbers: list[int], is_line: bool) -> tuple[list[str], list[int]]:
    """The words to show and each choice's position among them, or else no words and quantities."""
    counts = Counter(texts)
    if texts == list(map(str, numbers)) and (is_line or len(counts) > len(COLOURS) // 2):
        return [], numbers
    kept = [word for word, _ in counts.most_common(_MOST_TICKS if is_line else len(COLOURS))]
    number_of = dict(zip(texts, numbers, strict=True))
    words = sorted(kept, key=lambda word: (word not in _NOTHING, number_of[word], word))
    places = {word: place for place, word in enumerate(words)}
    if len(kept) < len(counts):
        words.append(_OTHER)
    return words, [places.get(t, len(kept)) for t in texts]


def plot_regions(
    solution: Solution,
    ax: "Axes | None" = None,
    *,
    part: int | str | None = None,
    x: Coordinate | None = None,
    y: Coordinate | None = None,
    at: ArrayLike | None = None,
    t: int | None = None,
    xlim: Limits | None = None,
    ylim: Limits | None = None,
) -> "Axes":
    """Colour the plane of coordinates `x` and `y` by the choice of one part, such as a server.

    Coordinates are names or positions, and "t" is the time. The others stay as in the state `at`
    at time `t`. The defaults come from the states that the policy visits.
    """
    number = parts_by_variety(solution)[0]
    if part is not None:
        number = position("part", part, list(solution.model.part_names))
    Regions(Window(solution, at, t), number, x, y, xlim, ylim).draw(ax := axes(ax))
    return ax
