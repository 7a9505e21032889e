"""Number a model's states, so that their values fit in one array."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from lpadp.mdp.box import Box
from lpadp.mdp.model import Model
from lpadp.mdp.records import NONE, copy_state
from lpadp.mdp.state_index import StateIndex, state_numbers
from lpadp.mdp.storing import Stored, box_data
from lpadp.runtime.arrays import FloatArray, IntArray, scratch
from lpadp.runtime.compiled import Record, record
from lpadp.runtime.errors import InputError, ModelError


@record()
class BoxNumbers(NamedTuple):
    """C order."""

    lower: IntArray
    upper: IntArray

    def find(self, state: IntArray) -> int:
        number, inside = 0, True
        for axis in range(len(state)):
            inside &= (self.lower[axis] <= state[axis]) & (state[axis] <= self.upper[axis])
            number = number * (self.upper[axis] - self.lower[axis] + 1)
            number += state[axis] - self.lower[axis]
        return number if inside else NONE

    def decode(self, number: int, state: IntArray) -> None:
        for axis in range(len(state) - 1, -1, -1):
            side = self.upper[axis] - self.lower[axis] + 1
            state[axis] = self.lower[axis] + number % side
            number //= side

    def skip(self, state: IntArray, steps: int) -> None:
        """Move on in C order, no further than to the start of the next line."""
        axis = len(state) - 1
        state[axis] += steps
        while axis and state[axis] > self.upper[axis]:
            state[axis] = self.lower[axis]
            axis -= 1
            state[axis] += 1


class Space:
    """A finite set of states: a box, or those of an index."""

    def __init__(self, members: Box | StateIndex) -> None:
        self.box = members if isinstance(members, Box) else None
        self.numbers: Record
        if isinstance(members, Box):
            self.numbers, self.count = BoxNumbers(members.lower, members.upper), int(members.size)
        else:
            self.numbers, self.count = members, int(members.filled[0])

    def states(self, numbers: IntArray | slice = slice(None)) -> IntArray:
        if self.box is None:
            listed: IntArray = self.numbers.states[: self.count][numbers]
            return listed
        if isinstance(numbers, slice):
            numbers = np.arange(*numbers.indices(self.count))
        states: IntArray = np.stack(np.unravel_index(numbers, self.box.shape), axis=1)
        states += self.box.lower
        return states

    def find(self, states: IntArray) -> IntArray:
        """Each state's number, or −1."""
        if self.box is not None and states.shape[1] == 1:  # A table's solve then loads no kernel.
            offsets = states[:, 0] - self.box.lower[0]
            return np.where((offsets >= 0) & (offsets < self.count), offsets, NONE)
        return state_numbers(self.numbers, states)

    def number(self, state: IntArray) -> int:
        return int(self.find(state[None])[0])

    def only(self, state: IntArray) -> FloatArray:
        """The distribution that is sure of this state."""
        return np.asarray(np.arange(self.count) == self.number(state), np.float64)


class Escape(Exception):
    """A transition leaves the box."""


def escape_error(model: Model, state: IntArray, target: IntArray) -> ModelError:
    return ModelError(
        f"state {model.state_name(state)} leads to {tuple(target.tolist())}, outside the box"
    )


@record()
class _Repeated(NamedTuple):
    numbers: Record
    per_step: int

    def number(self, state: IntArray, t: int) -> int:
        number = self.numbers.find(state)
        return int(NONE if number == NONE else number + t * self.per_step)


@record()
class _Layered(NamedTuple):
    numbers: Record
    key: IntArray

    def number(self, state: IntArray, t: int) -> int:
        copy_state(state, self.key)
        self.key[-1] = t
        return int(self.numbers.find(self.key))


class Schedule:
    """The states at each time, numbered one time after another. Without a horizon there is one."""

    saved_as = "numbering/states"

    def __init__(self, spaces: Sequence[Space]) -> None:
        self.spaces = spaces
        self._layers: StateIndex | None = None
        if any(space is not spaces[0] for space in spaces):
            keys = [np.c_[s.states(), np.full(s.count, t)] for t, s in enumerate(spaces)]
            self._layers = StateIndex.of(np.ascontiguousarray(np.concatenate(keys)))

    def compiled(self) -> Record:
        """A record whose `number(state, t)` is a place in the arrays, or NONE."""
        if self._layers is not None:
            return _Layered(self._layers, scratch(self._layers.states.shape[1], np.int64))
        space = self.spaces[0]
        return _Repeated(space.numbers, space.count if len(self.spaces) > 1 else 0)

    @cached_property
    def spacing(self) -> IntArray:
        """The levels of each coordinate differ by multiples of this."""
        first = self.spaces[0]
        if first.box is not None:
            return np.ones_like(first.box.lower)
        states = first.states() if self._layers is None else self._layers.states[:, :-1]
        spacing: IntArray = np.maximum(np.gcd.reduce(states - states[0]), 1)
        return spacing

    @cached_property
    def firsts(self) -> IntArray:
        """Each time's first place, and then the number of places."""
        return np.cumsum([0, *(space.count for space in self.spaces)])

    def stored(self) -> dict[str, Any]:
        spaces = self.spaces[:1] if self._layers is None else self.spaces
        if self._layers is None and spaces[0].box is not None:
            return {"periods": len(self.spaces), "box": box_data(spaces[0].box)}
        return {
            "periods": len(self.spaces),
            "states": np.concatenate([space.states() for space in spaces]),
            "starts": np.cumsum([0, *(space.count for space in spaces)]),
        }

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        model = stored.solved
        periods = stored.whole("periods", 1, min((model.horizon or 0) + 1, 10**8))
        if (box := stored.box("box")) is not None:
            if not box.size < 2**48:
                raise InputError("the box is too large for a table")
            return cls([Space(box)] * periods)
        states = stored.integers("states", [None, model.dimension])
        starts = stored.starts("starts", len(states), least=1).tolist()
        spaces = [Space(StateIndex.of(states[first:end])) for first, end in pairwise(starts)]
        if len(spaces) not in (1, periods) or sum(each.count for each in spaces) < len(states):
            raise InputError("each period needs states of its own, all different")
        return cls(spaces * (periods // len(spaces)))
