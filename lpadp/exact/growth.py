"""Unbounded models: solve on a box, and grow it until the answer stops moving.

A box loses whatever would leave it, so a policy may gain by parking at a face. The faces that
grow are therefore those that the box's own optimal policy visits.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lpadp.exact import markov
from lpadp.exact.criteria import ALGORITHMS, Algorithm, Initial, solve_finite
from lpadp.exact.faces import GROWTH, Faces, distances, hull
from lpadp.exact.iteration import Limits
from lpadp.exact.numbering import Space
from lpadp.exact.policy_rows import rows_of
from lpadp.exact.solution import ExactSolution, TablePolicy, TableValue, name_states
from lpadp.exact.tabulate import NONE_ASKED, Asked, require_listed, schedule_of
from lpadp.mdp.box import UNBOUNDED, Box
from lpadp.mdp.kinds.truncated import ClampedModel, Truncation, cut_faces, stopped_moves, truncated
from lpadp.mdp.model import Model
from lpadp.mdp.policy import surely
from lpadp.mdp.solution import Solution
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray
from lpadp.runtime.errors import NeverEnds, SolveError, TooLargeError
from lpadp.runtime.time_limits import Budget, OutOfTime, Status, until_stopped

TOLERANCE = 5e-4
_FIRST_SHARE = 0.1
"""Of the time, for listing the first box."""
_LAST_SECONDS = 0.6
_TRUSTED = 0.6
"""The policy is used within this share of the way to a face. Beyond it, the face lures it."""
_DECIDING = 1e-3
"""A decision turns on small differences between values, so these are solved that much finer."""
_SETTLED = 1 - 1 / GROWTH
"""A state within this share of the way to the faces has as much room as the start had on the box
before, which was enough."""
_REASONS: dict[Status, str] = {
    "time_limit": "time ran out before the answer settled",
    "iteration_limit": "the answer did not settle on the largest box that could be solved",
}


def _cut_off(model: Model, box: Box) -> Model:
    """As `truncated`, except that a coordinate that costs nothing overflows at its face.

    If it were full there instead, it would hold up the events that feed it, on a box of any size.
    """
    if not (free := model.free_axes).any():
        return truncated(model, box)
    partly = model.within(Box(box.lower, np.where(free, UNBOUNDED, box.upper)))
    return ClampedModel(partly or model, box)


def _region(core: Box, box: Box, cut: BoolArray, share: float, spacing: IntArray) -> Box:
    reach = np.ceil(share * (distances(core, box) // spacing)).astype(np.int64) * spacing
    lower = np.where(cut[0], core.lower - reach[0], -UNBOUNDED)
    return Box(lower, np.where(cut[1], core.upper + reach[1], UNBOUNDED))


def _answer_of(solution: Solution) -> float:
    """The gain, or the start's value."""
    model = solution.model
    if model.criterion.kind != "average":
        return float(solution.value(model.start[None])[0])
    gain = solution.bound if solution.gain is None else solution.gain
    return np.nan if gain is None else gain


def solve_on_box(
    smaller: Model, algorithm: Algorithm, limits: Limits, asked: Asked = NONE_ASKED
) -> ExactSolution:
    """Solve a truncated copy."""
    if smaller.box is not None:
        require_listed(smaller, smaller.box.size)
    if (spaces := schedule_of(smaller, limits.budget, asked)) is None:
        shape = (smaller.box or smaller.outer_box).shape  # type: ignore[union-attr]
        raise TooLargeError(f"a box of shape {shape} holds too many states of {smaller.name}")
    return solve_finite(smaller, spaces, algorithm, limits)


def for_uncut(
    model: Model, inner: ExactSolution, box: Box, core: Box | None = None
) -> ExactSolution:
    """A truncated copy's solution, for use on the model. Nothing is proved if the box cuts."""
    cut, schedule = cut_faces(model, inner.model), inner.value.schedule
    regions = [
        _region(core or hull(model, {}), box, cut, share, schedule.spacing) if cut.any() else None
        for share in (1, _TRUSTED)
    ]
    outer = replace(
        inner,
        model=model,
        value=TableValue(model, schedule, inner.value.table, regions[0]),
        policy=TablePolicy(model, schedule, inner.policy.table, regions[1]),
    )
    if not cut.any():
        return outer
    return replace(
        outer,
        status="truncated" if inner.status == "solved" else inner.status,
        bound=None,
        error_bound=None,
        truncation=Truncation(box, None, _answer_of(inner)),
    )


class _Figures(NamedTuple):
    """What must stop moving: the answer, and the values and actions in the states asked about."""

    answer: float
    error: float
    """The solver's own, in the answer."""
    values: FloatArray
    actions: IntArray

    @staticmethod
    def of(inner: ExactSolution, asked: Asked) -> "_Figures":
        answer, size = _answer_of(inner), inner.model.action_size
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
    states = space.states()
    moves = rows_of(model, states, surely(inner.policy.table), 0, space.find, budget).matrix()
    visits = markov.Process(moves, model.criterion, budget).visits(space.only(model.start), 1e-10)
    shares = visits / visits.sum()
    # A clamped move ends on the face, but an event that would pass it does not happen.
    depth = 1 if model.box is None else np.maximum(faces.longest, 1)
    ends = box.lower, box.upper
    return np.array([[shares[at].sum() for at in (abs(states - end) < depth).T] for end in ends])


def _stopped(model: Model, smaller: Model, faces: Faces) -> IntArray:
    """(2, d): the longest move that each face has stopped."""
    stopped = stopped_moves(model, smaller)
    return stopped if model.box is None else stopped * np.maximum(faces.longest, 1)


def _unsettled(best: ExactSolution, status: Status, budget: Budget) -> ExactSolution:
    return replace(best, status=status, gain=None, gains=None, seconds=budget.elapsed)


def solve_unbounded(model: Model, algorithm: Algorithm, limits: Limits) -> ExactSolution:
    """Where time runs out before any box is solved, small boxes get a moment more."""
    try:
        return _Growth(model, limits).solve(algorithm)
    except OutOfTime:
        extra = replace(limits, budget=Budget(_LAST_SECONDS))
    try:
        solution = _Growth(model, extra).solve(replace(algorithm, initial=None))
    except (NeverEnds, TooLargeError):
        raise OutOfTime from None
    if solution.status == "truncated":
        return _unsettled(solution, "time_limit", limits.budget)
    return replace(solution, seconds=limits.budget.elapsed)


def _affordable_states(model: Model, budget: Budget) -> float:
    """How many states a first box may have, and leave time for larger ones."""
    if budget.is_unlimited:
        return math.inf
    return _FIRST_SHARE * budget.remaining / max(model.seconds_per_state(), 1e-12)


class _Growth:
    """One solve on growing boxes. `asked` holds the states to settle besides the start."""

    def __init__(self, model: Model, limits: Limits, asked: Asked = NONE_ASKED) -> None:
        self._model, self._asked = model, asked
        self._budget, self._tol = limits.budget, limits.tol
        self._finer = replace(limits, tol=max(limits.tol * (_DECIDING if asked else 0.1), 1e-12))
        self.faces = Faces(model, hull(model, asked), _affordable_states(model, limits.budget))
        self._best: ExactSolution | None = None

    def solve(self, algorithm: Algorithm) -> ExactSolution:
        """The solution on the last box, however the growth ends. With none, the cause is raised."""
        with until_stopped(lambda: self._best) as ending:
            try:
                return self._grow(algorithm)
            except (SolveError, TooLargeError):
                if self._best is None:
                    raise
                self._budget.check()
                ending.status = "iteration_limit"
        if self._best is None:
            raise OutOfTime
        return _unsettled(self._best, ending.status, self._budget)

    def _grow(self, algorithm: Algorithm) -> ExactSolution:
        model, faces, budget, tol = self._model, self.faces, self._budget, self._tol
        before: _Figures | None = None
        grown = np.zeros_like(faces.reach, np.bool_)
        while True:
            smaller = _cut_off(model, box := faces.box())
            try:
                inner = solve_on_box(smaller, algorithm, self._finer, self._asked)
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
                return _unsettled(self._best or outer, inner.status, budget)

            now = _Figures.of(inner, self._asked)
            change, before = None if before is None else now.change(before, tol), now
            self._best = best = replace(outer, truncation=Truncation(box, change, now.answer))
            budget.report("Growing the box", f"{now.answer:.7g} on a box of shape {box.shape}")
            faces.note(stopped := _stopped(model, smaller, faces), grown)
            settled, cut = change is not None and change <= tol, stopped > 0
            seen = max(space.count for space in inner.value.schedule.spaces)
            if settled and (near := faces.look_further(seen)).any():
                grown, algorithm = near, replace(algorithm, initial=None)
                continue
            if settled and (grown | ~cut).all():
                return best

            # A face's effect on the answer is about its share of the steps times its distance.
            effects = np.where(cut, _face_shares(inner, faces, budget) * faces.strides, -1)
            if settled and (grown | (effects <= tol / 10)).all():
                return replace(best, seconds=budget.elapsed)
            faces.grow(grown := effects >= min(tol / 10, effects.max()))
            algorithm = replace(algorithm, initial=_continued(best))
            budget.check()


def _continued(solution: Solution) -> Initial | None:
    """A truncated solution's values, carried on to a larger box."""

    def values(space: Space) -> FloatArray:
        return np.nan_to_num(solution.model.sign * solution.value(space.states()))

    return None if solution.model.criterion.kind == "total" else values


def _doubtful(solution: Solution, policy: TablePolicy, asked: Asked) -> IntArray:
    """The states that were not solved, or lie near enough to a face for it to sway them."""
    assert solution.truncation is not None
    box, start, trusted = solution.truncation.box, solution.model.start, policy.trusted
    assert trusted is not None
    has_settled = solution.truncation.change is not None and solution.status == "truncated"
    share = _SETTLED if has_settled else _TRUSTED
    lower, upper = (
        start + (share * (end - start)).astype(np.int64) for end in (box.lower, box.upper)
    )
    sure = Box(
        np.where(trusted.lower > -UNBOUNDED, lower, -UNBOUNDED),
        np.where(trusted.upper < UNBOUNDED, upper, UNBOUNDED),
    )
    spaces = policy.schedule.spaces
    return np.concatenate(
        [states[~sure.holds(states) | (spaces[t].find(states) < 0)] for t, states in asked.items()]
    )


def extended(solution: Solution, policy: TablePolicy, asked: Asked, budget: Budget) -> Solution:
    """The solution if it holds in the states `asked` at each time, or else one that does."""
    model, truncation = solution.model, solution.truncation
    if truncation is None or not len(doubtful := _doubtful(solution, policy, asked)):
        return solution
    try:
        growth = _Growth(model, Limits(budget, TOLERANCE), asked)
        # The states begin with as much room as the start had on the box before the last.
        growth.faces.widen_to(distances(hull(model, {}), truncation.box) / GROWTH)
        wider = growth.solve(replace(ALGORITHMS["auto"], initial=_continued(solution)))
    except OutOfTime:
        reason = _REASONS["time_limit"]
    except (SolveError, TooLargeError) as error:
        reason = str(error)
    else:
        if wider.status == "interrupted":
            raise KeyboardInterrupt
        if wider.status not in _REASONS:
            return wider
        reason = _REASONS[wider.status]
    advice = (
        "Give lpadp decide a longer --time-limit" if budget.spent else "Ask about nearer states"
    )
    raise SolveError(
        f"{model.name} was {repr(truncation).strip('<>')}, which does not settle "
        f"{name_states(model, doubtful)}, and the solve could not be extended so far: {reason}. "
        f"{advice}, or take solution.policy(states), which acts as in a like state further in"
    )
