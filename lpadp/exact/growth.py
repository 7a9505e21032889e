"""Unbounded models: solve on a box, and grow it until the answer stops moving.

A box loses whatever would leave it, so a policy may gain by parking at a face. The faces that
grow are therefore those that the box's own optimal policy visits.
"""

import dataclasses

import numpy as np

from lpadp.exact import markov
from lpadp.exact.finite import Algorithm, Initial, solve_finite
from lpadp.exact.horizon import schedule_of
from lpadp.exact.iteration import Limits
from lpadp.exact.lookup import TablePolicy, TableValue
from lpadp.exact.numbering import Space
from lpadp.exact.result import ExactSolution
from lpadp.exact.tabulate import ListingTimeout, require_listed, tabulate
from lpadp.mdp.arrays import BoolArray, FloatArray, IntArray
from lpadp.mdp.box import UNBOUNDED, Box
from lpadp.mdp.budget import Budget
from lpadp.mdp.errors import NeverEnds, SolveError, TooLargeError
from lpadp.mdp.model import Model
from lpadp.mdp.solution import Status
from lpadp.mdp.truncation import ClampedModel, Truncation, as_box, truncated

_GROWTH = 1.4
_FIRST_STATES, _FIRST_REACH = 2000, 16
_ENOUGH_STATES, _ENOUGH_REACH = 20_000, 1000
"""Of a model with no box nothing is known, so a smaller box may have missed what matters."""
_LAST_REACH, _LAST_SECONDS = 2, 1.0
"""Where time runs out before any box is listed, one this small gets this much more."""
_TRUSTED = 0.6
"""The policy is used within this share of the way to a face. Beyond it, the face lures it."""


def _box(model: Model, reach: IntArray) -> Box:
    """`reach` (2, d) is how far the lower and the upper faces lie from the start."""
    return as_box(model, Box(model.start - reach[0], model.start + reach[1]))


def _cut_faces(model: Model, smaller: Model, box: Box) -> BoolArray:
    if isinstance(smaller, ClampedModel):
        return smaller.crossed
    assert model.box is not None
    return np.array([box.lower > model.box.lower, box.upper < model.box.upper])


def _region(model: Model, box: Box, cut: BoolArray, share: float) -> Box:
    offsets = np.array([model.start - box.lower, box.upper - model.start])
    reach = np.ceil(share * offsets).astype(np.int64)
    lower = np.where(cut[0], model.start - reach[0], -UNBOUNDED)
    return Box(lower, np.where(cut[1], model.start + reach[1], UNBOUNDED))


def _answer(solution: ExactSolution) -> float:
    model = solution.model
    if model.criterion.kind != "average":
        return float(solution.value(model.start[None])[0])
    gain = solution.bound if solution.gain is None else solution.gain
    return np.nan if gain is None else gain


def _largest(solution: ExactSolution) -> float:
    table = solution.value.table
    return float(np.abs(table[np.isfinite(table)]).max(initial=0))


def _size(solution: ExactSolution) -> float:
    """What a change in the answer is measured against, in any units, also if the answer is 0."""
    assert solution.truncation is not None
    return max(abs(solution.truncation.answer), 1e-6 * min(_largest(solution), 1)) or 1.0


def _answer_share(last: ExactSolution | None) -> float:
    """A finite solve's tolerance is relative to 1 or to its largest value, not to the answer."""
    if last is None:
        return 1.0
    scale = min(_largest(last), 1) if last.model.criterion.kind == "average" else _largest(last)
    return min(_size(last) / (scale or 1.0), 1.0)


def _face_shares(solution: ExactSolution, box: Box, budget: Budget) -> FloatArray:
    """(2, d): the share of the policy's steps on each face, or 1 if any face may matter."""
    model, space = solution.model, solution.value.schedule.spaces[0]
    if model.criterion.kind in ("finite", "total"):
        return np.ones((2, model.dimension))
    moves = tabulate(model, space, budget, actions=solution.policy.table).matrix
    start = space.number(model.start)
    if model.criterion.kind == "average":
        shares = markov.Chain(moves, budget).stationary(start, accuracy=1e-10)
    else:
        first = (1 - model.discount) * (np.arange(space.count) == start)
        shares = markov.discounted(moves, model.discount, budget).solve(first, True, accuracy=1e-10)
    states = space.states()
    return np.array(
        [[shares[on].sum() for on in (states == end).T] for end in (box.lower, box.upper)]
    )


def solve_on_box(
    model: Model, box: Box, algorithm: Algorithm, initial: Initial | None, limits: Limits
) -> tuple[ExactSolution, ExactSolution, BoolArray]:
    """The truncated copy's solution, the same for use on the model, and the faces that cut."""
    smaller, budget = truncated(model, box), limits.budget
    if smaller.box is not None:
        require_listed(model, box.size)
    if (spaces := schedule_of(smaller, budget)) is None:
        raise TooLargeError(f"a box of shape {box.shape} holds too many states of {model.name}")
    inner = solve_finite(smaller, spaces, algorithm, initial, limits)
    cut, schedule = _cut_faces(model, smaller, box), inner.value.schedule
    regions = [_region(model, box, cut, share) if cut.any() else None for share in (1, _TRUSTED)]
    outer = dataclasses.replace(
        inner,
        model=model,
        value=TableValue(model, schedule, inner.value.table, regions[0]),
        policy=TablePolicy(model, schedule, inner.policy.table, regions[1]),
    )
    if cut.any():
        truncation = Truncation(box, None, _answer(inner))
        outer = dataclasses.replace(outer, bound=None, error_bound=None, truncation=truncation)
    return inner, outer, cut


def _unsettled(best: ExactSolution, status: Status, budget: Budget) -> ExactSolution:
    return dataclasses.replace(best, status=status, gain=None, gains=None, seconds=budget.elapsed)


def _last_resort(
    model: Model, algorithm: Algorithm, limits: Limits, timeout: ListingTimeout
) -> ExactSolution:
    box = _box(model, np.full((2, model.dimension), _LAST_REACH))
    extra = dataclasses.replace(limits, budget=Budget(_LAST_SECONDS))
    try:
        solution = solve_on_box(model, box, algorithm, None, extra)[1]
    except (NeverEnds, TooLargeError):
        raise timeout from None
    if solution.truncation is None:
        return dataclasses.replace(solution, seconds=limits.budget.elapsed)
    return _unsettled(solution, "time_limit", limits.budget)


def solve_growing(
    model: Model, algorithm: Algorithm, initial: Initial | None, limits: Limits
) -> ExactSolution:
    budget, tol = limits.budget, limits.tol
    side = int(np.clip(_FIRST_STATES ** (1 / model.dimension) - 1, 2, _FIRST_REACH))
    reach = np.full((2, model.dimension), side)
    if model.box is not None:
        own = np.array([model.start - model.box.lower, model.box.upper - model.start])
        reach = np.where(own < UNBOUNDED // 2, own, reach)
    best: ExactSolution | None = None
    grown = np.zeros_like(reach, np.bool_)
    try:
        while True:
            box = _box(model, reach)
            finer = dataclasses.replace(limits, tol=max(tol / 10 * _answer_share(best), 1e-12))
            try:
                inner, outer, cut = solve_on_box(model, box, algorithm, initial, finer)
            except NeverEnds:  # The end may lie outside the box.
                if box.size > _ENOUGH_STATES * 10:
                    raise
                reach = 2 * reach
                continue
            if outer.truncation is None:
                return outer
            if inner.status != "solved":
                return _unsettled(best or outer, inner.status, budget)
            answer, change = outer.truncation.answer, None
            if best is not None and best.truncation is not None:
                before = best.truncation.answer
                change = 0.0 if answer == before else abs(answer - before) / _size(outer)
            best = dataclasses.replace(outer, truncation=Truncation(box, change, answer))
            budget.report("Growing the box", f"{answer:.7g} on a box of shape {box.shape}")
            settled = change is not None and change <= tol
            seen = inner.value.schedule.spaces[0].count
            short = cut & (reach < _ENOUGH_REACH)
            if settled and model.box is None and seen < _ENOUGH_STATES and short.any():
                more = np.ceil(reach * 3 / model.dimension**2).astype(np.int64)
                grown, reach, initial = short, reach + short * more, None
                continue
            if settled and (grown | ~cut).all():
                return best
            # A face's effect on the answer is about its share of the steps times its distance.
            effects = np.where(cut, _face_shares(inner, box, budget) * reach, -1)
            if settled and (grown | (effects <= tol / 10)).all():
                return dataclasses.replace(best, seconds=budget.elapsed)
            grown = effects >= min(tol / 10, effects.max())
            reach = np.where(grown, np.ceil(_GROWTH * reach), reach).astype(np.int64)
            initial = _continued(best) if model.criterion.kind != "total" else None
            if budget.spent:
                return _unsettled(best, "time_limit", budget)
    except (KeyboardInterrupt, SolveError, TooLargeError) as error:
        if best is None and isinstance(error, ListingTimeout):
            return _last_resort(model, algorithm, limits, error)
        if best is None:
            raise
        if isinstance(error, KeyboardInterrupt):
            return _unsettled(best, "interrupted", budget)
        return _unsettled(best, "time_limit" if budget.spent else "iteration_limit", budget)


def _continued(solution: ExactSolution) -> Initial:
    def values(space: Space) -> FloatArray:
        return np.nan_to_num(solution.model.sign * solution.value(space.states()))

    return values
