"""A finite copy of a model, cut off at a box."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp.arrays import BoolArray, FloatArray, IntArray, as_integers, scratch
from lpadp.mdp.box import UNBOUNDED, Box
from lpadp.mdp.compiled import Record, record
from lpadp.mdp.errors import InputError
from lpadp.mdp.events import EventModel
from lpadp.mdp.model import Model
from lpadp.mdp.records import Dynamics, Rule, Values, copy_state


@dataclass(frozen=True, eq=False)
class Truncation:
    """The box on which an unbounded model was solved."""

    box: Box
    change: float | None
    """The relative change in the answer when the box last grew, or None for the first box."""
    answer: float
    """The gain or the start state's value on this box. It is the optimum only once settled."""

    def __repr__(self) -> str:
        ends = tuple(self.box.lower.tolist()), tuple(self.box.upper.tolist())
        change = "" if self.change is None else f", last change {self.change:.2g}"
        return f"<truncated to the box from {ends[0]} to {ends[1]}{change}>"


@record(Dynamics)
class _Clamped(NamedTuple):
    inner: Record
    lower: IntArray
    upper: IntArray
    crossed: BoolArray
    target: IntArray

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
        self.inner.move(state, outcome)
        for axis in range(len(state)):
            if not self.lower[axis] <= state[axis] <= self.upper[axis]:
                self.crossed[int(state[axis] > self.upper[axis]), axis] = True
                state[axis] = min(max(state[axis], self.lower[axis]), self.upper[axis])
        return self.state_cost(state) - before

    def rise(self, values: Values, state: IntArray, t: int, here: float, outcome: int) -> float:
        copy_state(state, self.target)
        self.move(self.target, outcome)
        return values.at(self.target, t) - values.at(state, t)

    def draw(self, rule: Rule, state: IntArray, t: int, memory: IntArray, uniform: float) -> Record:
        return self.inner.draw(rule, state, t, memory, uniform)


class ClampedModel(Model):
    """A model whose moves stop at the faces of a box."""

    def __init__(self, model: Model, limits: Box) -> None:
        self.model, self.limits = model, limits
        self.box = None if model.box is None else limits
        self.crossed = np.zeros((2, model.dimension), np.bool_)
        """The lower and the upper faces that have stopped a move so far."""
        self.name, self.criterion, self.sense = model.name, model.criterion, model.sense
        self.start, self.parts, self.parallel = model.start, model.parts, model.parallel
        self.action_shape, self.action_type = model.action_shape, model.action_type
        self.varies_with_time = model.varies_with_time

    @property
    def is_finite(self) -> bool:
        return True

    @contextlib.contextmanager
    def dynamics(self) -> Iterator[Record]:
        with self.model.dynamics() as inner:
            target = scratch(self.dimension, np.int64)
            yield _Clamped(inner, self.limits.lower, self.limits.upper, self.crossed, target)

    def terminal(self, states: IntArray) -> FloatArray:
        return self.model.terminal(states)

    def state_name(self, state: IntArray) -> str:
        return self.model.state_name(state)

    def action_name(self, action: IntArray) -> str:
        return self.model.action_name(action)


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
    if model.box is not None:
        lower, upper = np.maximum(lower, model.box.lower), np.minimum(upper, model.box.upper)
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
    if not isinstance(model, EventModel):
        return ClampedModel(model, limits)
    smaller = copy.copy(model)
    smaller.box = limits
    smaller.table = model.table._replace(lower=limits.lower, upper=limits.upper, can_block=True)
    return smaller
