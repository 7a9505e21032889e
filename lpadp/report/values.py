"""Slices of a value function."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from lpadp.formats.policy_tables import state_texts
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.solution import Solution
from lpadp.report.axes import BLUE, axes, label, legend_below
from lpadp.report.visits import Points, ask
from lpadp.report.window import Coordinate, Limits, Window
from lpadp.runtime.arrays import FloatArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEVELS, _LINES, _DOTS, _MARKED = 200, 4, 400, 30


def by_spread(window: Window) -> list[int]:
    """The coordinates, from the one that varies most in the visits. The time comes second."""
    dimension = window.solution.model.dimension
    order = np.argsort(-window.seen[:, :-1].std(axis=0), kind="stable").tolist()
    return [order[0], *range(dimension, len(window.names)), *order[1:]]


@dataclass(frozen=True)
class Slices:
    """The value along x, at a few levels of y. With no y known, the value of visited states."""

    window: Window
    x: int
    y: int | None
    levels: Points
    points: Points
    values: FloatArray

    @staticmethod
    def of(
        window: Window, x: Coordinate | None, y: Coordinate | None, xlim: Limits | None = None
    ) -> "Slices":
        along, across = window.pair(x, y, by_spread(window))
        levels = window.levels(along, _LEVELS, xlim)
        if not window.can_slice:
            points = np.unique(window.seen, axis=0)
            points, across = points[:: len(points) // _DOTS + 1], None
            if xlim is not None:
                points = points[(points[:, along] >= xlim[0]) & (points[:, along] <= xlim[1])]
        elif across is None:
            points = window.grid({along: levels})
        else:
            lines = window.levels(across, _LEVELS)
            picks = np.linspace(0, len(lines) - 1, _LINES).round().astype(int)
            points = window.grid({across: lines[np.unique(picks)], along: levels})
        solution = window.solution
        answered, values = ask(solution.model, solution.value, points)
        return Slices(window, along, across, levels, points[answered], values)

    def draw(self, ax: "Axes") -> None:
        from matplotlib import colormaps

        window, model = self.window, self.window.solution.model
        xs, values = self.points[:, self.x], np.where(np.isfinite(self.values), self.values, np.nan)
        is_unordered = isinstance(model, TabularMDP) and self.x == 0 and self.y is None
        style = ".-" if len(self.levels) <= _MARKED else "-"
        if self.y is None:
            ax.plot(
                xs, values, "." if is_unordered or not window.can_slice else style, color=BLUE, ms=8
            )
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
        model, xs = self.window.solution.model, self.points[:, self.x]
        ys = 0 * xs if self.y is None else self.points[:, self.y]
        known = dict(zip(zip(xs, ys, strict=True), self.values, strict=True))
        levels, heights = np.unique(xs), np.unique(ys)
        levels = levels[:: (len(levels) - 1) // _MARKED + 1]
        is_table = isinstance(model, TabularMDP) and self.x == 0
        names = state_texts(model, levels[:, None]) if is_table else levels.tolist()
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
    slices = Slices.of(Window(solution, at, t), x, y, xlim)
    slices.draw(ax := axes(ax))
    return ax
