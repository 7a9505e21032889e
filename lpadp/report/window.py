"""The part of the state space that a plot shows: two coordinates, with the others held.

A point is a state followed by the time, which is 0 where there is no horizon.
"""

import functools
import itertools
import math
import numbers
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lpadp.mdp.enumeration import layers, reachable_states
from lpadp.mdp.model import Model
from lpadp.mdp.policy import randomises, remembers
from lpadp.mdp.solution import Solution
from lpadp.mdp.state_index import states_in
from lpadp.report.axes import label, require_kind
from lpadp.runtime.arrays import BoolArray, IntArray, as_floats
from lpadp.runtime.errors import InputError, LpadpError, SolveError, suggestion
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget
from lpadp.simulation.replications import Replications, runs_compiled
from lpadp.simulation.samplers import observe

if TYPE_CHECKING:
    from matplotlib.axis import Axis

Points = NDArray[Any]
Coordinate = int | str
Limits = tuple[float, float]

_RUNS, _SLOW_RUNS = 64, 16
_OBSERVATIONS = 128
_STEPS, _PYTHON_STEPS, _EPISODE_STEPS = 20_000, 400, 128
_SECONDS = 2.0
_LISTED = 20_000
_LEAST_SPAN, _WHOLE_SPAN = 10, 40
_NAMED_TICKS = 24
_HELD_SHOWN = 3
_DENSE_SHARE = 0.05
"""With fewer states than this in the box around them, a slice would be mostly blank."""


_KEPT = weakref.WeakKeyDictionary[Solution, tuple[Points, IntArray]]()


def is_fixed(solution: Solution) -> bool:
    """Whether the state and the time settle the action, with no memory and no draw."""
    return not (remembers(solution.policy) or randomises(solution.policy))


def _times(solution: Solution) -> IntArray:
    model = solution.model
    steps = _STEPS if model.is_compiled and runs_compiled(model, solution.policy) else _PYTHON_STEPS
    if model.horizon is not None:
        steps = model.horizon
    elif model.discount < 1:
        steps = min(steps, max(int(3 / (1 - model.discount)), 30))
    elif model.criterion.kind == "total":
        steps = _EPISODE_STEPS
    # A picture is for all the states that runs pass through, however little the late ones weigh.
    drawn = generator(0, "plots").choice(steps, min(steps, _OBSERVATIONS), replace=False)
    return np.union1d([0, (model.horizon or 0) // 2], drawn)


def visits(solution: Solution) -> tuple[Points, IntArray]:
    """The points and actions of a short simulation, made once. A slow policy's is cut shorter."""
    require_kind(solution, Solution, "a Solution")
    if solution not in _KEPT:
        model, times = solution.model, _times(solution)
        count = _RUNS if model.has_dynamics else _SLOW_RUNS
        runs = Replications(model, solution.policy, generator(0, "plotted visits"), count)
        seen = observe(runs, times, Budget(_SECONDS), with_actions=True, may_stop_early=True)
        # A run that has earned or paid, and then never does again, has most likely ended.
        may_end = model.criterion.kind == "total" or model.as_simulator() is not None
        going = ~(may_end & (seen.costs == seen.costs[:, -1:]) & (seen.costs != 0))
        when = times[np.nonzero(going)[1]] if model.horizon else np.zeros(going.sum(), np.int64)
        _KEPT[solution] = np.column_stack([seen.states[going], when]), seen.actions[going]
    return _KEPT[solution]


def ask(model: Model, function: Callable[..., Any], points: Points) -> tuple[BoolArray, Any]:
    """Which points a policy or a value function answers for, and those answers.

    An exact solution refuses a state that the start does not lead to, and the rest of its batch
    with it, so a refused batch is halved. Where answers may be slow, batches are small.
    """
    answers: dict[int, Any] = {}
    refusal: LpadpError = InputError("no state lies in this range")
    function(model.start[None])  # One that knows no state at all need not be asked about each.
    budget = Budget(2 * _SECONDS)
    for t in np.unique(points[:, -1]).astype(int).tolist():
        call = functools.partial(function, t=t) if model.horizon else function
        rows = np.flatnonzero(points[:, -1] == t)
        waiting = np.array_split(rows, 1 + len(rows) // (1024 if model.has_dynamics else 16))
        while waiting:
            if budget.spent:
                raise SolveError("the solution is too slow to ask at so many states")
            batch = waiting.pop()
            try:
                answers |= zip(batch.tolist(), np.asarray(call(points[batch, :-1])), strict=True)
            except LpadpError as error:
                refusal = error
                waiting += np.array_split(batch, 2) if len(batch) > 1 else []
    if not answers:
        raise refusal
    order = sorted(answers)
    return np.isin(np.arange(len(points)), order), np.array([answers[row] for row in order])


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

    @property
    def model(self) -> Model:
        return self.solution.model

    @cached_property
    def seen(self) -> Points:
        return visits(self.solution)[0]

    @cached_property
    def names(self) -> list[str]:
        names = list(self.model.coordinate_names)
        return [*names, "t"] if (self.model.horizon or 1) > 1 else names

    @cached_property
    def anchor(self) -> Points:
        """Where coordinates are held: by default halfway in time, at the medians of the visits."""
        model, seen = self.model, self.seen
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
        return self.model.box is None and not self.model.takes_any_vector

    @cached_property
    def _listed(self) -> tuple[Points, bool]:
        """The first points that the start leads to, and whether that is all of them."""
        if not (model := self.model).has_dynamics:
            return self.seen, False
        if model.horizon is None:
            states, is_all = reachable_states(model, _LISTED)
            return np.pad(states, ((0, 0), (0, 1))), is_all
        by_time = map(states_in, itertools.islice(layers(model, _LISTED), model.horizon))
        points = [np.insert(states, model.dimension, t, axis=1) for t, states in enumerate(by_time)]
        return np.concatenate(points), len(points) == model.horizon

    @cached_property
    def can_slice(self) -> bool:
        """Whether enough states are known for a slice. If not, plots show the visited ones."""
        if self.at is not None or not self._has_gaps:
            return True
        is_flat = len(self.names) <= 2 and self.model.has_dynamics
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
        model = self.model
        is_time, box = coordinate == model.dimension, model.box
        least, greatest = (0, (model.horizon or 1) - 1) if is_time else (-math.inf, math.inf)
        if box is not None and not is_time:
            least, greatest = int(box.lower[coordinate]), int(box.upper[coordinate])
        is_whole = is_time or self.seen.dtype.kind != "f"
        if limits is not None:
            if (ends := as_floats(limits, "limits")).shape != (2,) or ends[0] > ends[1]:
                raise InputError(f"limits must be (low, high), not {limits!r}")
            low, high = ends.tolist()
        elif is_time or model.is_numbered or greatest - least <= _WHOLE_SPAN:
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
        points[:, list(levels)] = list(itertools.product(*levels.values()))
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
        time = self.model.dimension
        others = "others at their medians" if self.at is None else "others as given"
        holds_time = len(self.names) > time and time not in shown
        return f"{others}, {texts[-1]}" if holds_time else others

    def level_names(self, coordinate: int, levels: NDArray[Any]) -> list[str] | None:
        """None where the levels are just numbers."""
        names = self.model.level_names(coordinate) if coordinate < self.model.dimension else None
        return None if names is None else [names[level] for level in levels.tolist()]

    def name_axis(self, axis: "Axis", coordinate: int, levels: NDArray[Any]) -> None:
        from matplotlib.ticker import MaxNLocator

        step = levels[1] - levels[0] if levels.dtype.kind != "f" and len(levels) > 1 else 1
        name = label(self.names[coordinate])
        axis.set_label_text(f"{name}, in steps of {step}" if step > 1 else name)
        texts = self.level_names(coordinate, levels)
        if texts is not None and len(levels) <= _NAMED_TICKS:
            names = [label(name, 14) for name in texts]
            slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
            is_crowded = len(names) * max(map(len, names)) > 40 and axis is axis.axes.xaxis
            axis.set_ticks(levels, names, fontsize="small", **slant if is_crowded else {})
        elif levels.dtype.kind != "f":
            axis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5], min_n_ticks=1))
