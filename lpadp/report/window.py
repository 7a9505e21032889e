"""The part of the state space that a plot shows: two coordinates, with the others held."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lpadp.formats.policy_tables import state_texts
from lpadp.mdp.kinds.functions import MDP
from lpadp.mdp.kinds.sampled import SampledModel
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.solution import Solution
from lpadp.report.axes import label
from lpadp.report.visits import Points, reachable, visits
from lpadp.runtime.arrays import as_floats
from lpadp.runtime.errors import InputError, suggestion

if TYPE_CHECKING:
    from matplotlib.axis import Axis

Coordinate = int | str
Limits = tuple[float, float]

_LEAST_SPAN, _WHOLE_SPAN, _NAMED_TICKS, _HELD_SHOWN = 10, 40, 24, 3
_DENSE_SHARE = 0.05
"""With fewer states than this in the box around them, a slice would be mostly blank."""


def position(what: str, given: Coordinate, names: Sequence[str]) -> int:
    """A position among the names, from one of them or from a number."""
    if isinstance(given, str):
        if given not in names:
            raise InputError(f"{what} is {given!r}; {suggestion(given, names)}")
        return names.index(given)
    if not isinstance(given, numbers.Integral) or not 0 <= given < len(names):
        raise InputError(f"{what} must be a name, or from 0 to {len(names) - 1}, not {given!r}")
    return int(given)


@dataclass(frozen=True)
class Window:
    """Coordinates are those of a point, so the time is the last."""

    solution: Solution
    at: ArrayLike | None = None
    t: int | None = None

    @cached_property
    def seen(self) -> Points:
        return visits(self.solution).points

    @cached_property
    def names(self) -> list[str]:
        model = self.solution.model
        return [*model.coordinate_names, *["t"] * ((model.horizon or 1) > 1)]

    @cached_property
    def anchor(self) -> Points:
        """Where coordinates are held: by default halfway in time, at the medians of the visits."""
        model, seen = self.solution.model, self.seen
        t = (model.horizon or 0) // 2 if self.t is None else model.as_time(self.t)
        if self.at is not None:
            return np.append(model.as_states(np.reshape(self.at, (1, -1)))[0], t)
        apart = np.abs(seen[:, -1] - t)
        near = seen[apart == apart.min(), :-1]
        middle = np.quantile(near, 0.5, axis=0, method="lower")
        if self._has_gaps:
            middle = near[np.abs(near - middle).sum(axis=1).argmin()]
        return np.append(middle, t)

    @property
    def _has_gaps(self) -> bool:
        """Whether a vector between states may be no state, as with a user's functions."""
        model = self.solution.model
        return model.box is None and isinstance(model, MDP | SampledModel)

    @cached_property
    def _listed(self) -> tuple[Points, bool]:
        model = self.solution.model
        return reachable(model) if model.has_dynamics else (self.seen, False)

    @cached_property
    def can_slice(self) -> bool:
        """Whether enough states are known for a slice. If not, plots show the visited ones."""
        if self.at is not None or not self._has_gaps:
            return True
        is_flat = len(self.names) <= 2 and self.solution.model.has_dynamics
        points, is_all = self._listed
        is_dense = len(points) >= _DENSE_SHARE * np.prod(np.ptp(points, axis=0) + 1.0)
        return is_flat or (is_all and bool(is_dense))

    def pair(
        self, x: Coordinate | None, y: Coordinate | None, ranking: Sequence[int]
    ) -> tuple[int, int | None]:
        """The coordinates asked for, or else the first of `ranking`. A line has no second."""
        given = [None if c is None else position(n, c, self.names) for n, c in (("x", x), ("y", y))]
        if given[0] is not None and given[0] == given[1]:
            raise InputError("x and y must be different coordinates")
        spare = iter(sorted([c for c in ranking if c not in given][: given.count(None)]))
        first, second = (next(spare, None) if c is None else c for c in given)
        if first is None:
            raise InputError("the state has one coordinate, so give it as x")
        return first, second

    def _edge(self, coordinate: int) -> float:
        """The last level that is a state, or that a truncated solve did not just extrapolate to."""
        if (trusted := getattr(self.solution.value, "trusted", None)) is not None:
            return int(trusted.upper[coordinate])
        if self._has_gaps and self.at is None:
            return int(max(self._listed[0][:, coordinate].max(), self.seen[:, coordinate].max()))
        return math.inf

    def levels(self, coordinate: int, most: int, limits: Limits | None = None) -> NDArray[Any]:
        """At most `most` evenly spaced levels, by default over the range of the visits."""
        model = self.solution.model
        is_time, box = coordinate == model.dimension, model.box
        least, greatest = (0, (model.horizon or 1) - 1) if is_time else (-math.inf, math.inf)
        if box is not None and not is_time:
            least, greatest = int(box.lower[coordinate]), int(box.upper[coordinate])
        is_whole = is_time or self.seen.dtype.kind != "f"
        if limits is not None:
            if (ends := as_floats(limits, "limits")).shape != (2,) or ends[0] > ends[1]:
                raise InputError(f"limits must be (low, high), not {limits!r}")
            low, high = ends.tolist()
        elif is_time or isinstance(model, TabularMDP) or greatest - least <= _WHOLE_SPAN:
            low, high = least, greatest
        else:
            distinct = np.unique(self.seen, axis=0)[:, coordinate]
            low, high = distinct.min().item(), np.quantile(distinct, 0.99, method="higher").item()
            if is_whole and self.can_slice:
                low = least if low - least <= high - low else low
                high = min(max(high + (high - low) // 5, low + _LEAST_SPAN), self._edge(coordinate))
        low, high = max(low, least), min(high, greatest)
        if low > high:
            raise InputError(f"{self.names[coordinate]} takes no value within {limits}")
        if not is_whole:
            return np.linspace(low, high, most if high > low else 1)
        low, high = math.floor(low), math.floor(high)
        return np.arange(low, high + 1, (high - low) // most + 1)

    def grid(self, levels: dict[int, NDArray[Any]]) -> Points:
        """Every combination of the levels, the last one fastest, less any known to be no state."""
        points = np.tile(self.anchor, (math.prod(map(len, levels.values())), 1))
        for coordinate, mesh in zip(
            levels, np.meshgrid(*levels.values(), indexing="ij"), strict=True
        ):
            points[:, coordinate] = mesh.ravel()
        if self.at is not None or not self._has_gaps:
            return points
        known = set(map(tuple, np.vstack([self._listed[0], self.seen]).tolist()))
        return points[[point in known for point in map(tuple, points.tolist())]]

    def held(self, shown: Sequence[int | None]) -> str:
        """Where the coordinates that are not shown stand."""
        texts = [
            f"{name if len(name) < 16 else name[:15] + '…'} = {self.anchor[c]:g}"
            for c, name in enumerate(self.names)
            if c not in shown
        ]
        if len(texts) <= _HELD_SHOWN:
            return ", ".join(texts)
        time = self.solution.model.dimension
        others = "others at their medians" if self.at is None else "others as given"
        return others + f", {texts[-1]}" * (len(self.names) > time and time not in shown)

    def name_axis(self, axis: "Axis", coordinate: int, levels: NDArray[Any]) -> None:
        from matplotlib.ticker import MaxNLocator

        model = self.solution.model
        step = levels[1] - levels[0] if levels.dtype.kind != "f" and len(levels) > 1 else 1
        axis.set_label_text(label(self.names[coordinate]) + f", in steps of {step}" * int(step > 1))
        is_named = isinstance(model, TabularMDP) and model.state_names and coordinate == 0
        if is_named and len(levels) <= _NAMED_TICKS:
            names = [label(name, 14) for name in state_texts(model, levels[:, None])]
            slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
            is_crowded = len(names) * max(map(len, names)) > 40 and axis is axis.axes.xaxis
            axis.set_ticks(levels, names, fontsize="small", **slant if is_crowded else {})
        elif levels.dtype.kind != "f":
            axis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5], min_n_ticks=1))
