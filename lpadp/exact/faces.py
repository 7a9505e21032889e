"""Where the faces of a growing box stand, in terms of the model's own moves.

No distance here is a plain number of levels, so the units of a coordinate make no difference.
"""

import math
from collections.abc import Mapping

import numpy as np

from lpadp.mdp.box import UNBOUNDED, Box
from lpadp.mdp.kinds.truncated import as_box
from lpadp.mdp.model import Model
from lpadp.mdp.state_index import distinct
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray

GROWTH = 1.4
_FIRST_STATES, _FIRST_LEVELS = 2000, 16
_ENOUGH_STATES, _ENOUGH_LEVELS, _ENOUGH_STRIDES = 20_000, 1000, 50
"""Of a model with no box nothing is known, so a smaller box may have missed what matters."""
_ENOUGH_OUTCOMES = 300_000
_FELT = 8
"""A cost counts for about this many times 1 / (1 − discount) steps."""
_FARTHEST = UNBOUNDED // 64
_SAMPLED_STEPS, _SAMPLED_STATES = 4, 8


def _early_moves(model: Model) -> tuple[IntArray, FloatArray, float]:
    """The lengths (n, d) and the chances of the moves from the start and its likely successors,
    and how many a state has."""
    states, lengths, chances, most = model.start[None], [], [], 1.0
    for t in range(min(model.horizon or _SAMPLED_STEPS, _SAMPLED_STEPS)):
        listed = model.list_transitions(states, t=t if model.horizon else 0)
        sources = states[listed.outcome_owners()]
        lengths.append(np.abs(listed.next_states - sources))
        chances.append(listed.probabilities)
        most = max(most, len(sources) / len(states))
        likeliest = np.lexsort([-listed.probabilities, ~lengths[-1].any(axis=1)])
        states = distinct(listed.next_states[likeliest])[0][:_SAMPLED_STATES]
    return np.concatenate(lengths), np.concatenate(chances), most


def _median(lengths: IntArray, chances: FloatArray) -> int:
    """Of the lengths that are not 0, if there are any."""
    order = np.argsort(lengths)
    passed = np.cumsum((chances * (lengths > 0))[order])
    return int(lengths[order][np.searchsorted(passed, passed[-1] / 2)]) if lengths.any() else 0


def hull(model: Model, asked: Mapping[int, IntArray]) -> Box:
    """The least box that holds the start and the states that are asked about."""
    states = np.concatenate([model.start[None], *asked.values()])
    return Box(states.min(axis=0), states.max(axis=0))


def distances(core: Box, box: Box) -> IntArray:
    """(2, d): how far the lower and the upper faces of a box lie outside its core."""
    return np.array([core.lower - box.lower, box.upper - core.upper])


class Faces:
    """The lower and the upper faces, which lie `reach` (2, d) outside a core.

    A coordinate's levels lie `spacing` apart, and its typical move is `stride`. Both are 0 until
    it has been seen to move.
    """

    def __init__(self, model: Model, core: Box, most_states: float = math.inf) -> None:
        self._model, self.core = model, core
        lengths, chances, outcomes = _early_moves(model)
        felt = _FELT / (1 - model.discount) if model.discount < 1 else 0
        self._enough_levels = int(max(_ENOUGH_LEVELS, min(felt, _ENOUGH_OUTCOMES / outcomes)))
        self.stride = np.array([_median(along, chances) for along in lengths.T])
        self.longest = lengths.max(axis=0, initial=0)
        self.spacing = np.gcd.reduce(lengths)
        if model.box is not None:  # Every point of it is a state.
            self.spacing = np.ones_like(self.stride)
        side = min(_FIRST_STATES, most_states) ** (1 / model.dimension) - 1
        self._first_levels = int(np.clip(side, 2, _FIRST_LEVELS))
        self.reach = np.zeros((2, model.dimension), np.int64)
        self.widen_to(np.maximum(self._first_levels * self.spacing, self.stride))
        if model.box is not None:
            own = distances(core, model.box)
            self.reach = np.where(own < UNBOUNDED // 2, own, self.reach)
        self._stopped = np.zeros_like(self.reach)
        self._ratios = np.zeros(self.reach.shape)
        self._is_proportional = np.zeros(self.reach.shape, np.bool_)

    def box(self) -> Box:
        lower, upper = self.reach
        return as_box(self._model, Box(self.core.lower - lower, self.core.upper + upper))

    def widen_to(self, reach: IntArray | FloatArray) -> None:
        """No face moves in, and each stays on a level of its coordinate."""
        spacing = np.maximum(self.spacing, 1)
        levels = np.ceil(np.minimum(reach, _FARTHEST) / spacing - 1e-9).astype(np.int64)
        self.reach = np.maximum(self.reach, levels * self.spacing)

    def grow(self, faces: BoolArray, factor: float = GROWTH) -> None:
        self.widen_to(faces * self._grown(factor))

    def _grown(self, factor: float) -> FloatArray:
        least = np.maximum(self.reach + self.stride, self._first_levels * self.spacing)
        grown: FloatArray = np.maximum(factor * self.reach, least)
        return grown

    def note(self, stopped: IntArray, grown: BoolArray) -> None:
        """Take in the longest move that each face stopped, after some had `grown`."""
        longest = stopped.max(axis=0)
        self.spacing = np.where(self.spacing > 0, self.spacing, np.gcd(*stopped))
        self.stride = np.where(self.stride > 0, self.stride, longest)
        # No box holds a move that grows with the state, such as a doubling.
        ratios = stopped / np.maximum(self.reach, np.maximum(self.spacing, 1) / 2)
        self._is_proportional |= grown & (stopped > 0) & np.isclose(ratios, self._ratios, 0.15, 0)
        self._stopped, self._ratios = stopped, ratios

    @property
    def strides(self) -> FloatArray:
        """How many typical moves each face lies out, and at least one."""
        return np.asarray(np.maximum(self.reach / np.maximum(self.stride, 1), 1))

    @property
    def points(self) -> int:
        """How many states the box would hold if every combination of levels were one."""
        sides = distances(Box(self.core.lower, self.core.lower), self.box()).sum(axis=0)
        return math.prod((sides // np.maximum(self.spacing, 1) + 1).tolist())

    @property
    def enough_states(self) -> float:
        """More where one typical move passes many states."""
        passed = np.prod(np.maximum(self.stride / np.maximum(self.spacing, 1), 1))
        return max(_ENOUGH_STATES, _ENOUGH_STRIDES * float(passed))

    def look_further(self, states: int) -> BoolArray:
        """Move out, and return, the faces that are too near for a steady answer to mean much.

        A face hides a jump that is longer than its reach, however often it grows a little.
        """
        movable = (self._stopped > 0) & (self.reach < _FARTHEST)
        jumped = movable & (self._stopped > self.reach) & ~self._is_proportional
        if jumped.any():
            self.widen_to(jumped * (self.reach + self._stopped))
            return jumped
        # Moves may be much longer at a face than near the start.
        stride = np.maximum(self.stride, self._stopped).astype(float)
        enough = np.maximum(self._enough_levels * self.spacing, 2 * _ENOUGH_STRIDES * stride)
        near: BoolArray = movable & (self.reach < enough)
        near &= self._model.box is None and states < self.enough_states
        if axes := near.any(axis=0).sum():
            self.widen_to(near * np.minimum(self._grown(1 + 3 / axes**2), enough))
        return near
