"""The settings of one Bellman-error fit, and the fit that they lead to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lpadp.alp.rows import BellmanRows
from lpadp.basis import Basis
from lpadp.basis.value import LinearValue
from lpadp.improvement.bellman import BellmanError, actions_of
from lpadp.improvement.cautious import cautious
from lpadp.improvement.equations import projected, squared, tested
from lpadp.improvement.samples import detours, distinct, resample, scattered
from lpadp.mdp.lookahead import look_ahead
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy, Policy, ValueFunction
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.time_limits import Budget
from lpadp.simulation.policies import greedy

_STEP, _LEAD, _HOLD = 0.5, 4.0, 4.0
"""The last two are in spacings between looks."""
_DAMPING, _ENOUGH_GAIN = 0.7, 0.02
_LEAST_STATES, _STATES_PER_COLUMN = 12_000, 16


@dataclass(frozen=True)
class PolicyIteration:
    """Visits say nothing of the states that they miss, where a free step can lose stability.

    So a step also pays for changing the Bellman residuals of the wider sample.
    """

    rows: BellmanRows
    spacing: int
    penalty: FloatArray

    @staticmethod
    def held_on(
        rows: BellmanRows,
        spacing: int,
        sample: tuple[IntArray, IntArray, FloatArray],
        budget: Budget,
    ) -> "PolicyIteration":
        penalty = _HOLD * spacing * squared(rows, *sample, budget)[:-1, :-1]
        penalty[rows.weight_count :] = penalty[:, rows.weight_count :] = 0  # The gain is free.
        return PolicyIteration(rows, spacing, penalty)

    def step(
        self, variables: FloatArray, states: IntArray, actions: IntArray, budget: Budget
    ) -> FloatArray:
        """Move toward the value function of the policy that made these visits."""
        sums = tested(self.rows, states, actions, _LEAD * self.spacing, budget) / len(states)
        sums[:-1, :-1] += self.penalty
        sums[:-1, -1] += self.penalty @ variables
        sums[-1, :-1] += np.diag(self.penalty)
        return variables + _STEP * (projected(sums) - variables)


def variables_of(value: object, rows: BellmanRows) -> FloatArray | None:
    """A value function as variables of a basis that has all its terms, or None for any other."""
    if not isinstance(value, LinearValue):
        return None
    own, wanted = (basis.closed_form(rows.model.dimension) for basis in (value.basis, rows.basis))
    if own is None or wanted is None or not set(own.terms) <= set(wanted.terms):
        return None
    places = {wanted.terms[column]: place for place, column in enumerate(rows.columns)}
    weights = rows.model.sign * value.weights
    return np.bincount([places[term] for term in own.terms], weights, rows.count).astype(float)


@dataclass(frozen=True)
class Recipe:
    rung: int = 0
    """Which of the bases."""
    spread: float = 1.6
    """How far the wide sample reaches."""
    evenness: float = 0.4
    scatter: float = 0.6
    visited: float = 0.003
    """The share of the sample that is drawn from the visits."""
    focus: float = 4.0
    """A state's relevance falls with this power of its cost."""
    caution: float = 6.0
    steps: float = 12.0
    """The most Gauss–Newton steps, rounded down. With none, a fit is a step of policy iteration."""
    freedom: float = 0.0
    """The cost, as a multiple of the mean, up to which a policy may take risky options."""

    def varied(self, names: Sequence[str], rng: np.random.Generator) -> "Recipe":
        """With some of the named settings changed at random."""
        changes: dict[str, Any] = {}
        for name in rng.choice(names, min(2, len(names)), replace=False).tolist():
            step, least, most, is_ratio = _RANGES[name]
            shift, old = step * rng.choice([-1, 1]) * rng.uniform(0.5, 1.5), getattr(self, name)
            for move in (shift, -shift):
                changes[name] = min(
                    max(old * math.exp(move) if is_ratio else old + move, least), most
                )
                if changes[name] != old:
                    break
        return replace(self, **changes)


_ON_DETOURS = Recipe(spread=1.0, visited=0.5, focus=1.5, caution=1.0, steps=1.5)
_TO_HOLD = Recipe(focus=3.0)
_RANGES = {
    "spread": (0.25, 0.3, 8.0, True),
    "evenness": (0.25, 0.0, 1.0, False),
    "scatter": (0.2, 0.1, 1.2, False),
    "visited": (1.0, 0.001, 0.9, True),
    "focus": (1.0, 0.0, 6.0, False),
    "caution": (0.9, 0.3, 30.0, True),
    "steps": (1.2, 0.5, 12.0, True),
    "freedom": (1.0, 0.0, 4.0, False),
}


class Fitter:
    """Turns recipes into value functions and policies for one model."""

    def __init__(
        self,
        model: Model,
        bases: Sequence[Basis],
        restricted: Model | None,
        spacing: int,
        scale: float,
    ) -> None:
        self.model, self._restricted, self._spacing = model, restricted, spacing
        self._scale = scale
        self.rows = [BellmanRows(model, basis, model.criterion) for basis in bases]
        self._zero = self.rows[0].value(np.zeros(self.rows[0].count))
        self._scatters = model.box is not None and not model.is_finite
        self.settings = ["spread", "visited", "focus", "caution"]
        """Those that have an effect here."""
        self.settings += ["evenness", "scatter"] if self._scatters else ["steps"]
        self.settings += ["freedom"] * (restricted is not None)
        self.first = Recipe() if self._scatters else _ON_DETOURS

    def policy(self, value: ValueFunction, ceiling: float) -> Policy:
        if self._restricted is None:
            return greedy(self.model, value)
        return cautious(self.model, value, self.model.discount, self._restricted, ceiling)

    def _sample(
        self,
        recipe: Recipe,
        guide: AnyPolicy,
        visits: IntArray,
        count: int,
        rng: np.random.Generator,
        budget: Budget,
    ) -> tuple[tuple[IntArray, IntArray, FloatArray], float]:
        """Distinct states with `guide`'s actions and their relevance, and its mean cost."""
        model, wide = self.model, count - int(recipe.visited * count)
        if self._scatters:
            shape = recipe.spread, recipe.evenness, recipe.scatter
            others = scattered(model, visits, wide, rng, *shape)
        else:
            steps = recipe.spread * self._spacing / 2
            others = detours(model, guide, visits, wide, rng, steps, budget)
        usual = resample(visits, int(2048 * self._scale), rng)
        states, places = distinct(np.concatenate([resample(visits, count - wide, rng), others]))

        def costs_at(states: IntArray, actions: IntArray) -> FloatArray:
            return look_ahead(model, self._zero, states, 1, actions).cost

        actions = actions_of(model, guide, states)
        costs, typical = (
            costs_at(states, actions),
            costs_at(usual, actions_of(model, guide, usual)).mean(),
        )
        least = min(costs.min(), typical)
        scale = (typical - least) or 1.0
        relevance = np.bincount(places) * (0.3 + (costs - least) / scale) ** -recipe.focus
        return (states, actions, relevance / relevance.sum()), float(typical)

    def iteration(
        self,
        rows: BellmanRows,
        guide: AnyPolicy,
        visits: IntArray,
        rng: np.random.Generator,
        budget: Budget,
    ) -> PolicyIteration:
        recipe = _TO_HOLD if self._scatters else _ON_DETOURS
        count = int(self._scale * _LEAST_STATES)
        sample = self._sample(recipe, guide, visits, count, rng, budget)[0]
        return PolicyIteration.held_on(rows, self._spacing, sample, budget)

    def fit(
        self,
        recipe: Recipe,
        guide: AnyPolicy,
        visits: IntArray,
        effort: float,
        rng: np.random.Generator,
        budget: Budget,
    ) -> tuple[FloatArray, float]:
        """Variables that start as those of `guide`'s value function, and the policy's ceiling."""
        model, rows = self.model, self.rows[recipe.rung]
        per_column = _STATES_PER_COLUMN * max(self._scale, 0.25)
        count = int(effort * max(self._scale * _LEAST_STATES, per_column * rows.count))
        (states, actions, relevance), typical = self._sample(
            recipe, guide, visits, count, rng, budget
        )
        ceiling = recipe.freedom * typical

        def decide(value: ValueFunction, states: IntArray) -> IntArray:
            return actions_of(model, self.policy(value, ceiling), states)

        error = BellmanError(
            rows,
            states,
            relevance,
            recipe.caution,
            None if self._restricted is None else decide,
        )
        before = math.inf
        for step, fit in enumerate(
            error.descend(error.of_policy(actions, budget), _DAMPING, budget)
        ):
            if step + 1 > recipe.steps or fit.error > (1 - _ENOUGH_GAIN) * before:
                break
            before = fit.error
        return fit.variables, ceiling
