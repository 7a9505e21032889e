"""Unbounded models: solve on a box, and grow it until the answer stops moving.

A box loses whatever would leave it, so a policy may gain by parking at a face. The faces that
grow are therefore those that the box's own optimal policy visits.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lpadp.exact import markov
from lpadp.exact.faces import GROWTH, Faces, distances, hull
from lpadp.exact.finite import Algorithm, Initial, solve_finite
from lpadp.exact.horizon import schedule_of
from lpadp.exact.iteration import Limits
from lpadp.exact.lookup import TablePolicy, TableValue
from lpadp.exact.numbering import Space
from lpadp.exact.solution import ExactSolution
from lpadp.exact.tabulate import ListingTimeout, require_listed, tabulate
from lpadp.mdp.box import UNBOUNDED, Box
from lpadp.mdp.kinds.events import EventModel
from lpadp.mdp.kinds.truncated import ClampedModel, Truncation, cut_faces
from lpadp.mdp.model import Model
from lpadp.mdp.solution import Solution
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray
from lpadp.runtime.errors import NeverEnds, SolveError, TooLargeError
from lpadp.runtime.time_limits import Budget, Status

TOLERANCE = 5e-4
_FIRST_SHARE, _LAST_SECONDS = 0.1, 0.6
TRUSTED = 0.6
"""The policy is used within this share of the way to a face. Beyond it, the face lures it."""
_DECIDING = 1e-3
"""A decision turns on small differences between values, so these are solved that much finer."""


def _cut_off(model: Model, box: Box, asked: Mapping[int, IntArray]) -> Model:
    """As `truncated`, except that a coordinate that costs nothing overflows at its face.

    If it were full there instead, it would hold up the events that feed it, on a box of any size.
    """
    if isinstance(model, EventModel):
        if not (free := model.free_axes).any():
            return model.within(box)
        model = model.within(Box(box.lower, np.where(free, UNBOUNDED, box.upper)))
    return ClampedModel(model, box, asked)


def _region(core: Box, box: Box, cut: BoolArray, share: float, spacing: IntArray) -> Box:
    reach = np.ceil(share * (distances(core, box) // spacing)).astype(np.int64) * spacing
    lower = np.where(cut[0], core.lower - reach[0], -UNBOUNDED)
    return Box(lower, np.where(cut[1], core.upper + reach[1], UNBOUNDED))


def answer_of(solution: Solution) -> float:
    """The gain, or the start's value."""
    model = solution.model
    if model.criterion.kind != "average":
        return float(solution.value(model.start[None])[0])
    gain = solution.bound if solution.gain is None else solution.gain
    return np.nan if gain is None else gain


def solve_on_box(
    smaller: Model, algorithm: Algorithm, initial: Initial | None, limits: Limits
) -> ExactSolution:
    """Solve a truncated copy."""
    if smaller.box is not None:
        require_listed(smaller, smaller.box.size)
    if (spaces := schedule_of(smaller, limits.budget)) is None:
        shape = (smaller.box or smaller.limits).shape  # type: ignore[union-attr]
        raise TooLargeError(f"a box of shape {shape} holds too many states of {smaller.name}")
    return solve_finite(smaller, spaces, algorithm, initial, limits)


def for_uncut(
    model: Model, inner: ExactSolution, box: Box, core: Box | None = None
) -> ExactSolution:
    """A truncated copy's solution, for use on the model. Nothing is proved if the box cuts."""
    cut, schedule = cut_faces(model, inner.model), inner.value.schedule
    regions = [
        _region(core or hull(model, {}), box, cut, share, schedule.spacing) if cut.any() else None
        for share in (1, TRUSTED)
    ]
    outer = dataclasses.replace(
        inner,
        model=model,
        value=TableValue(model, schedule, inner.value.table, regions[0]),
        policy=TablePolicy(model, schedule, inner.policy.table, regions[1]),
    )
    if not cut.any():
        return outer
    return dataclasses.replace(
        outer,
        status="truncated" if inner.status == "solved" else inner.status,
        bound=None,
        error_bound=None,
        truncation=Truncation(box, None, answer_of(inner)),
    )


class _Figures(NamedTuple):
    """What must stop moving: the answer, and the values and actions in the states asked about."""

    answer: float
    error: float
    """The solver's own, in the answer."""
    values: FloatArray
    actions: IntArray

    @staticmethod
    def of(inner: ExactSolution, asked: Mapping[int, IntArray]) -> "_Figures":
        answer, size = answer_of(inner), inner.model.action_size
        error = abs(answer - inner.bound) if inner.bound is not None and np.isfinite(answer) else 0
        values = [inner.value(states, t) for t, states in asked.items()]
        actions = [inner.policy(states, t).reshape(-1, size) for t, states in asked.items()]
        return _Figures(
            answer,
            error,
            np.concatenate([[answer], *values]),
            np.concatenate([np.zeros((1, size), np.int64), *actions]),
        )

    def change(self, before: "_Figures", tol: float) -> float:
        """The largest relative change. One that comes with a new action weighs much more."""
        least = max(abs(self.answer), (self.error + before.error) / tol)
        with np.errstate(divide="ignore", invalid="ignore"):
            shares = np.abs(self.values - before.values) / np.maximum(np.abs(self.values), least)
        shares = np.where(self.values == before.values, 0, np.nan_to_num(shares, nan=np.inf))
        shares[(self.actions != before.actions).any(axis=1)] /= 10 * _DECIDING
        return float(shares.max())


def _face_shares(inner: ExactSolution, faces: Faces, budget: Budget) -> FloatArray:
    """(2, d): the share of the policy's steps at each face, or 1 if any face may matter."""
    model, space, box = inner.model, inner.value.schedule.spaces[0], faces.box()
    if model.criterion.kind in ("finite", "total") or faces.core.size > 1:
        return np.ones((2, model.dimension))
    moves = tabulate(model, space, budget, actions=inner.policy.table).matrix
    start = space.number(model.start)
    if model.criterion.kind == "average":
        shares = markov.Chain(moves, budget).stationary(start, accuracy=1e-10)
    else:
        first = (1 - model.discount) * (np.arange(space.count) == start)
        shares = markov.discounted(moves, model.discount, budget).solve(first, True, accuracy=1e-10)
    # A clamped move ends on the face, but an event that would pass it does not happen.
    states, depth = space.states(), np.maximum(faces.longest * (model.box is not None), 1)
    ends = box.lower, box.upper
    return np.array([[shares[at].sum() for at in (abs(states - end) < depth).T] for end in ends])


def _stopped(model: Model, smaller: Model, faces: Faces) -> IntArray:
    """(2, d): the longest move that each face has stopped."""
    if model.box is None and isinstance(smaller, ClampedModel):
        return smaller.stopped
    stopped: IntArray = cut_faces(model, smaller) * np.maximum(faces.longest, 1)
    return stopped


def _unsettled(best: ExactSolution, status: Status, budget: Budget) -> ExactSolution:
    return dataclasses.replace(best, status=status, gain=None, gains=None, seconds=budget.elapsed)


def solve_unbounded(
    model: Model, algorithm: Algorithm, initial: Initial | None, limits: Limits
) -> ExactSolution:
    """Where time runs out before any box is listed, small boxes get a moment more."""
    try:
        return solve_growing(model, algorithm, initial, limits)
    except ListingTimeout as timeout:
        extra = dataclasses.replace(limits, budget=Budget(_LAST_SECONDS))
        try:
            solution = solve_growing(model, algorithm, None, extra)
        except (NeverEnds, TooLargeError):
            raise timeout from None
    if solution.status == "truncated":
        return _unsettled(solution, "time_limit", limits.budget)
    return dataclasses.replace(solution, seconds=limits.budget.elapsed)


def _affordable_states(model: Model, budget: Budget) -> float:
    """How many states a first box may have, and leave time for larger ones."""
    if budget.is_unlimited:
        return math.inf
    return _FIRST_SHARE * budget.remaining / max(model.seconds_per_state(), 1e-12)


def solve_growing(
    model: Model,
    algorithm: Algorithm,
    initial: Initial | None,
    limits: Limits,
    asked: Mapping[int, IntArray] | None = None,
    last_box: Box | None = None,
) -> ExactSolution:
    """`asked` holds further states to settle, by time. They begin with as much room as the start
    had just before `last_box`."""
    budget, tol, asked = limits.budget, limits.tol, asked or {}
    finer = dataclasses.replace(limits, tol=max(tol * (_DECIDING if asked else 0.1), 1e-12))
    faces = Faces(model, hull(model, asked), _affordable_states(model, budget))
    if last_box is not None:
        faces.widen_to(distances(hull(model, {}), last_box) / GROWTH)
    best: ExactSolution | None = None
    before: _Figures | None = None
    grown = np.zeros_like(faces.reach, np.bool_)
    try:
        while True:
            smaller = _cut_off(model, box := faces.box(), asked)
            try:
                inner = solve_on_box(smaller, algorithm, initial, finer)
            except NeverEnds:  # The end may lie outside the box.
                faces.note(stopped := _stopped(model, smaller, faces), grown)
                if not stopped.any() or faces.points > 10 * faces.enough_states:
                    raise
                faces.grow(grown := stopped > 0, 2)
                continue
            outer = for_uncut(model, inner, box, faces.core)
            if outer.truncation is None:
                return outer
            if inner.status != "solved":
                return _unsettled(best or outer, inner.status, budget)
            now = _Figures.of(inner, asked)
            change, before = None if before is None else now.change(before, tol), now
            best = dataclasses.replace(outer, truncation=Truncation(box, change, now.answer))
            budget.report("Growing the box", f"{now.answer:.7g} on a box of shape {box.shape}")
            faces.note(stopped := _stopped(model, smaller, faces), grown)
            settled, cut = change is not None and change <= tol, stopped > 0
            seen = max(space.count for space in inner.value.schedule.spaces)
            if settled and (near := faces.look_further(seen)).any():
                grown, initial = near, None
                continue
            if settled and (grown | ~cut).all():
                return best
            # A face's effect on the answer is about its share of the steps times its distance.
            effects = np.where(cut, _face_shares(inner, faces, budget) * faces.strides, -1)
            if settled and (grown | (effects <= tol / 10)).all():
                return dataclasses.replace(best, seconds=budget.elapsed)
            faces.grow(grown := effects >= min(tol / 10, effects.max()))
            initial = continued(best)
            if budget.spent:
                return _unsettled(best, "time_limit", budget)
    except (KeyboardInterrupt, SolveError, TooLargeError) as error:
        if best is None:
            raise
        if isinstance(error, KeyboardInterrupt):
            return _unsettled(best, "interrupted", budget)
        return _unsettled(best, "time_limit" if budget.spent else "iteration_limit", budget)


def continued(solution: Solution) -> Initial | None:
    """A truncated solution's values, carried on to a larger box."""

    def values(space: Space) -> FloatArray:
        return np.nan_to_num(solution.model.sign * solution.value(space.states()))

    return None if solution.model.criterion.kind == "total" else values
