"""The theory's bounds on an approximation, each set beside the exact figure that it limits.

Everything here is a cost, so rewards have had their sign changed.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from lpadp.alp.solution import AlpSolution
from lpadp.basis.least_squares import least_squares
from lpadp.mdp.solution import Solution
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.study.validation.audit import Audit

_ROUNDING = 1e-7
"""Relative to the values: room for the exact solver's tolerance, and for the LP solver's."""
_FIT_ENTRIES = 40_000_000
_FIT_OPERATIONS = 2e9


@dataclass(frozen=True)
class BoundCheck:
    """The claim that `measured` ≤ `limit`."""

    name: str
    measured: float
    limit: float | None
    holds: bool | None
    """None where the claim's conditions are not met, which `note` explains."""
    note: str = ""


@runtime_checkable
class StatesBounds(Protocol):
    """A solution whose method has a theory of its own."""

    def theory(self, states: IntArray, optimal: FloatArray) -> Iterable[tuple[str, float, float]]:
        """(name, measured, limit) for each bound, given the optimal values in the user's sense."""


def _check(audit: Audit, name: str, measured: float, limit: float) -> BoundCheck:
    if not np.isfinite(limit):
        return BoundCheck(name, float(measured), None, None, "some cost is infinite")
    holds = measured <= limit + _ROUNDING * audit.scale
    return BoundCheck(name, float(measured), float(limit), bool(holds))


def residual_bounds(audit: Audit) -> Iterator[BoundCheck]:
    """What the Bellman residual TV − V of any value function V proves."""
    kind, discount = audit.model.criterion.kind, audit.model.discount
    residuals = [stage.residual for stage in audit.stages]
    if kind == "average":
        yield _check(audit, "least residual ≤ optimal gain", residuals[0].min(), audit.optimum)
        yield _check(audit, "optimal gain ≤ largest residual", audit.optimum, residuals[0].max())
    elif kind != "total":
        largest = [np.abs(residual).max() for residual in residuals]
        error = max(np.abs(stage.error).max() for stage in audit.stages)
        if kind == "finite":
            yield _check(audit, "value error ≤ sum of each step's residual", error, sum(largest))
        else:
            limit = largest[0] / (1 - discount)
            yield _check(audit, "value error ≤ residual / (1 − discount)", error, limit)


def policy_bound(audit: Audit) -> BoundCheck:
    """A greedy decision loses at most discount × the spread of the value error.

    One that is not greedy may also lose what it gives up by the approximation's own measure.
    """
    name = "policy gap ≤ steps × spread of the value error"
    if audit.gains_differ:
        return BoundCheck(name, audit.gap, None, None, "the optimal gain differs between states")
    errors = np.concatenate([stage.error for stage in audit.stages])
    # The values at a horizon have no error.
    spread = np.ptp(errors if audit.model.horizon is None else np.append(errors, 0.0))
    loss = audit.model.discount * spread + max(stage.slack.max() for stage in audit.stages)
    infinite = np.isinf(audit.gap) or audit.has_infinite_values
    return _check(audit, name, audit.gap, np.inf if infinite else audit.steps * loss)


def reported_bound(audit: Audit, bound: float) -> BoundCheck:
    """In the user's sense, since the solution reports it so."""
    optimum = audit.model.sign * audit.optimum
    if audit.model.sense == "min":
        return _check(audit, "reported bound ≤ optimum", bound, optimum)
    return _check(audit, "optimum ≤ reported bound", optimum, bound)


def _best_fit(features: FloatArray, target: FloatArray) -> float:
    """The largest error of a fit to `target`, which Lawson's reweighting brings near its least.

    The features are rescaled in place.
    """
    features /= np.maximum(np.maximum(features.max(axis=0), -features.min(axis=0)), 1e-300)
    weights, least = np.ones(len(target)), np.inf
    for _ in range(int(np.clip(_FIT_OPERATIONS / features.size / features.shape[1], 1, 30))):
        errors = np.abs(features @ least_squares(features, target, weights) - target)
        least = min(least, errors.max())
        weights *= errors
        if not weights.any():
            break
        weights /= weights.max()
    return float(least)


def alp_bounds(audit: Audit, solution: AlpSolution, is_own_model: bool) -> Iterator[BoundCheck]:
    """After de Farias and Van Roy (2003). They need every state's constraints to hold."""
    (stage,), model = audit.stages, audit.model
    gain = model.sign * (solution.objective or 0.0) if model.discount == 1 else 0.0
    violated = np.count_nonzero(stage.residual < gain - _ROUNDING * audit.scale)

    def check(name: str, measured: float, limit: float) -> BoundCheck:
        if violated:
            note = f"{violated:,} of the {len(stage.states):,} states violate a constraint"
            return BoundCheck(name, float(measured), None, None, note)
        return _check(audit, name, measured, limit)

    if model.discount == 1:
        yield check("the LP's gain is on the hopeful side", gain - audit.optimum, 0.0)
        return
    # The residual counts 1 / (1 − discount) times in the values, however small it is.
    excess = max(-stage.residual.min(), 0.0) / (1 - model.discount)
    yield check("the LP's values are on the hopeful side", stage.error.max(), excess)
    weighted = float(stage.visits @ np.abs(stage.error)) + 2 * excess
    if stage.slack.max() <= _ROUNDING * audit.scale:
        yield check("policy gap ≤ value error summed over visits", audit.gap, weighted)

    name = "relevance-weighted error ≤ 2 × best fit / (1 − discount)"
    if solution.relevance is None or not is_own_model:
        return
    states, relevance = solution.relevance
    if (optimal := audit.optimal_values(states)) is None:
        return
    error = float(relevance @ np.abs(model.sign * solution.value(states) - optimal))
    if violated:
        yield check(name, error, np.inf)
    elif solution.status != "solved":
        yield BoundCheck(name, error, None, None, "the LP was not solved to the end")
    elif len(stage.states) * solution.basis(states[:1]).size > _FIT_ENTRIES:
        yield BoundCheck(name, error, None, None, "the best fit is too large to compute")
    elif _best_fit(features := solution.basis(stage.states), np.ones(len(features))) > 1e-8:
        yield BoundCheck(name, error, None, None, "the basis does not span the constant")
    else:
        limit = 2 * _best_fit(features, stage.optimal) / (1 - model.discount)
        yield _check(audit, name, error, limit + 2 * excess)


def method_bounds(audit: Audit, solution: Solution, is_own_model: bool) -> Iterator[BoundCheck]:
    """The bounds of the solution's own method. `is_own_model` is False on a truncated copy."""
    is_endless = audit.model.criterion.kind in ("discounted", "average")
    if isinstance(solution, AlpSolution) and is_endless:
        yield from alp_bounds(audit, solution, is_own_model)
    if isinstance(solution, StatesBounds) and is_own_model:
        first = audit.stages[0]
        for claim in solution.theory(first.states, audit.model.sign * first.optimal):
            yield _check(audit, *claim)
