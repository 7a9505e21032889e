"""A finite copy of a model, cut off at a box."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp.box import UNBOUNDED, Box
from lpadp.mdp.model import Model
from lpadp.mdp.records import Dynamics, Rule, Values, copy_state
from lpadp.runtime.arrays import BoolArray, IntArray, as_integers, scratch
from lpadp.runtime.compiled import Record, record
from lpadp.runtime.errors import InputError

_KEPT_BY_A_COPY = (
    *("name", "criterion", "sense", "start", "parts", "action_shape", "action_type"),
    *("varies_with_time", "parallel", "takes_any_vector", "clock_rate", "part_noun"),
    *("lists_outcomes", "terminal", "refresh", "seconds_per_state", "part_coordinates"),
    *("state_name", "action_name", "level_names", "option_texts"),
)


@dataclass(frozen=True, eq=False)
class Truncation:
    """The box on which a model was cut off and solved."""

    box: Box
    change: float | None
    """The relative change in the answer when the box last grew, or None for the first box."""
    answer: float
    """The gain or the start state's value on this box. It is the optimum only once settled."""

    def __repr__(self) -> str:
        ends = tuple(self.box.lower.tolist()), tuple(self.box.upper.tolist())
        change = "" if self.change is None else f", last change {self.change:.2g}"
        return f"<truncated to the box from {ends[0]} to {ends[1]}{change}>"


@record(Rule)
class _Chosen(NamedTuple):
    options: IntArray

    def choose(
        self, dynamics: Dynamics, state: IntArray, t: int, memory: IntArray, part: int
    ) -> int:
        return int(self.options[part])


@record(Dynamics)
class _Clamped(NamedTuple):
    inner: Record
    lower: IntArray
    upper: IntArray
    stopped: IntArray
    source: IntArray
    target: IntArray
    chosen: _Chosen

    def parts(self) -> int:
        return int(self.inner.parts())

    def open(self, state: IntArray, t: int) -> None:
        self.inner.open(state, t)

    def state_cost(self, state: IntArray) -> float:
        return float(self.inner.state_cost(state))

    def background(self) -> Record:
        return self.inner.background()

    def options(self, state: IntArray, part: int) -> Record:
        return self.inner.options(state, part)

    def available(self, state: IntArray, option: int) -> bool:
        return bool(self.inner.available(state, option))

    def label(self, state: IntArray, option: int, entry: int) -> int:
        return int(self.inner.label(state, option, entry))

    def option_cost(self, option: int) -> float:
        return float(self.inner.option_cost(option))

    def outcomes(self, option: int) -> Record:
        return self.inner.outcomes(option)

    def chance(self, state: IntArray, outcome: int) -> float:
        return float(self.inner.chance(state, outcome))

    def move(self, state: IntArray, outcome: int) -> float:
        before = self.state_cost(state)
        copy_state(state, self.source)
        self.inner.move(state, outcome)
        for axis in range(len(state)):
            if not self.lower[axis] <= state[axis] <= self.upper[axis]:
                side, length = int(state[axis] > self.upper[axis]), state[axis] - self.source[axis]
                self.stopped[side, axis] = max(self.stopped[side, axis], abs(length))
                state[axis] = min(max(state[axis], self.lower[axis]), self.upper[axis])
        return self.state_cost(state) - before

    def rise(self, values: Values, state: IntArray, t: int, here: float, outcome: int) -> float:
        copy_state(state, self.target)
        self.move(self.target, outcome)
        return values.at(self.target, t) - here

    def draw(
        self: Record, rule: Rule, state: IntArray, t: int, memory: IntArray, uniform: float
    ) -> Record:
        """The rule looks ahead on the clamped moves, and the model draws in its own way."""
        for part in range(self.parts()):
            self.chosen.options[part] = rule.choose(self, state, t, memory, part)
        return self.inner.draw(self.chosen, state, t, memory, uniform)


class ClampedModel(Model):
    """A model whose moves stop at the faces of a box.

    It has none of the model's bounds, heuristics or methods, which need not hold for it.
    """

    outer_box: Box

    def __init__(self, model: Model, limits: Box) -> None:
        if not model.has_dynamics:
            model.dynamics()  # It says what the model lacks.
        self.model, self.outer_box = model, limits
        self.box = None if model.box is None else limits
        self.stopped = np.zeros((2, model.dimension), np.int64)
        """The longest move that each lower and each upper face has stopped so far."""
        vars(self).update({name: getattr(model, name) for name in _KEPT_BY_A_COPY})

    @property
    def is_finite(self) -> bool:
        return True

    @contextlib.contextmanager
    def dynamics(self) -> Iterator[Record]:
        with self.model.dynamics() as inner:
            source, target = (scratch(self.dimension, np.int64) for _ in range(2))
            box, chosen = self.outer_box, _Chosen(scratch(self.parts, np.int64))
            yield _Clamped(inner, box.lower, box.upper, self.stopped, source, target, chosen)

    def check_criterion(self) -> None:
        self.model.with_criterion(**self.criterion.keywords())

    def as_states(self, states: ArrayLike) -> IntArray:
        return super().as_states(self.model.as_states(states))

    @property
    def coordinate_names(self) -> Sequence[str]:
        return self.model.coordinate_names

    @property
    def part_names(self) -> Sequence[str]:
        return self.model.part_names


def stopped_moves(model: Model, smaller: Model) -> IntArray:
    """(2, d): the longest move that each face of a truncated copy has stopped, once its states
    have been listed. Where the model has a box, it is 1 for each face that is cut."""
    if model.box is None or smaller.box is None:
        assert isinstance(smaller, ClampedModel)  # No other copy is without a box.
        return smaller.stopped
    cuts = smaller.box.lower > model.box.lower, smaller.box.upper < model.box.upper
    return np.array(cuts, np.int64)


def cut_faces(model: Model, smaller: Model) -> BoolArray:
    """(2, d): the faces at which a truncated copy differs, once its states have been listed."""
    return stopped_moves(model, smaller) > 0


def cut_box(model: Model) -> Box | None:
    """The box at whose faces a model's moves are stopped, if it is such a copy."""
    return model.outer_box if isinstance(model, ClampedModel) else None


def as_box(model: Model, box: Box | ArrayLike) -> Box:
    """A finite box around the start, from a `Box` or from the largest level of each coordinate."""
    if not isinstance(box, Box):
        upper = as_integers(box, "box")
        if upper.shape not in ((), model.start.shape):
            raise InputError(f"box must be one limit, or one for each of {model.dimension} axes")
        upper = np.broadcast_to(upper, model.start.shape).copy()
        mirrored = np.minimum(-np.abs(upper), 2 * model.start - upper)
        box = Box(mirrored if model.box is None else model.box.lower, upper)
    lower, upper = as_integers(box.lower, "box"), as_integers(box.upper, "box")
    if lower.shape != model.start.shape or upper.shape != model.start.shape:
        raise InputError(f"box must have {model.dimension} axes")
    if (own := model.box or model.outer_box) is not None:
        lower, upper = np.maximum(lower, own.lower), np.minimum(upper, own.upper)
    box = Box(lower, upper)
    if (upper >= UNBOUNDED).any() or not box.holds(model.start[None]).all():
        raise InputError(f"box must be finite and hold the start, {model.state_name(model.start)}")
    return box


def truncated(model: Model, box: Box | ArrayLike) -> Model:
    """A finite copy of the model, with the same states and actions inside `box`.

    In an event model, an event that would leave the box does not happen, as at a full queue.
    In any other, each coordinate of the next state stops at the box's face.
    """
    limits = as_box(model, box)
    return model.within(limits) or ClampedModel(model, limits)
