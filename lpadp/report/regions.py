"""Where a policy switches from one action to another."""

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp.model import Model
from lpadp.mdp.solution import Solution
from lpadp.report.axes import BLUE, COLOURS, axes, label, legend_below
from lpadp.report.structure import concerns, part_title
from lpadp.report.visits import Points, ask, is_fixed, visits
from lpadp.report.window import Coordinate, Limits, Window, position
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEVELS, _COARSE_LEVELS, _MOST_TICKS = 100, 16, 20
_NOTHING, _OTHER = ("idle", "wait", "refuse"), "any other"
_PALE, _DARK = "#d5dae1", "#374151"


def _options(model: Model, part: int, actions: IntArray) -> IntArray:
    """The part's entries of each action."""
    return np.split(actions.reshape(len(actions), -1).astype(np.int64), model.parts, axis=1)[part]


def _kinds(solution: Solution, part: int) -> IntArray:
    """A number for the part's choice at each visit."""
    own = _options(solution.model, part, visits(solution).actions)
    return np.unique(own, axis=0, return_inverse=True)[1].ravel()


def parts_by_variety(solution: Solution) -> list[int]:
    """The decision's parts, from the one whose most usual choice is least usual."""
    parts = range(solution.model.parts)
    return sorted(parts, key=lambda part: np.bincount(_kinds(solution, part)).max())


def _by_influence(window: Window, part: int) -> list[int]:
    """The coordinates that the part acts on, then the time, then the others.

    Within those, flags come last, and first the ones whose variance the choice explains best.
    """
    model, kinds = window.solution.model, _kinds(window.solution, part)
    centred = window.seen - window.seen.mean(axis=0)
    explained = [(np.bincount(kinds, c) ** 2 / np.bincount(kinds)).sum() for c in centred.T]
    shares = np.array(explained) / np.maximum((centred**2).sum(axis=0), 1e-300)
    own, is_flag = concerns(model, part), [len(np.unique(c)) <= 2 for c in centred.T]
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


@dataclass(frozen=True)
class Regions:
    window: Window
    part: int
    levels: dict[int, Points]
    """Of y, if there is one, and then of x."""
    picks: FloatArray
    """For each cell, a position in `words`, or a quantity if there are none. NaN if unknown."""
    words: list[str]
    is_slice: bool
    """Otherwise a cell has the choice made most often in its visits."""

    @staticmethod
    def of(
        window: Window,
        part: int,
        x: Coordinate | None = None,
        y: Coordinate | None = None,
        xlim: Limits | None = None,
        ylim: Limits | None = None,
    ) -> "Regions":
        solution, model = window.solution, window.solution.model
        along, across = window.pair(x, y, _by_influence(window, part))
        is_slice = is_fixed(solution) and window.can_slice
        if window.at is not None and not is_slice:
            raise InputError(
                "this policy remembers or draws, so a state does not settle its action"
            )
        most = (_LEVELS if is_slice else _LEVELS // 2) if model.has_dynamics else _COARSE_LEVELS
        levels = {} if across is None else {across: window.levels(across, most, ylim)}
        levels[along] = window.levels(along, most if levels else 4 * most, xlim)
        points, actions = window.seen, visits(solution).actions
        if is_slice:
            answered, actions = ask(model, solution.policy, points := window.grid(levels))
            points = points[answered]
        options = _options(model, part, actions)
        texts = model.option_texts(points[:, :-1], options)
        words, figures = _vocabulary(texts, options[:, 0].tolist(), is_line=across is None)
        picks = np.full([len(each) for each in levels.values()], np.nan)
        tally = Counter(zip(_cells(points, levels).tolist(), figures, strict=True))
        for (cell, figure), _ in reversed(tally.most_common()):
            if cell >= 0:
                picks.flat[cell] = figure
        return Regions(window, part, levels, picks, words, is_slice)

    @property
    def has_blanks(self) -> bool:
        return self.picks.ndim > 1 and bool(np.isnan(self.picks).any())

    @property
    def caption(self) -> str:
        part = part_title(self.window.solution.model, self.part)
        shown = " and ".join(self.window.names[c] for c in reversed(self.levels))
        return f"The choice{f' for {part}' * (self.window.solution.model.parts > 1)}, by {shown}."

    def draw(self, ax: "Axes") -> None:
        window, title = (
            self.window,
            label(part_title(self.window.solution.model, self.part), 40),
        )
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
        lines = [title] * (window.solution.model.parts > 1) + [label(held, 50)] * bool(held)
        ax.set_title("\n".join(lines), fontsize="medium")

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
        extent = left, right, bottom, top
        image = ax.imshow(
            self.picks,
            "viridis",
            aspect="auto",
            interpolation="none",
            origin="lower",
            extent=extent,
        )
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
    return words + [_OTHER] * (len(kept) < len(counts)), [places.get(t, len(kept)) for t in texts]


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
    regions = Regions.of(Window(solution, at, t), number, x, y, xlim, ylim)
    regions.draw(ax := axes(ax))
    return ax
