"""How the search makes value functions: by a recipe for a fit, and by policy iteration."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lpadp.alp.rows import BellmanRows
from lpadp.basis.value import LinearValue
from lpadp.improvement.bellman import BellmanError, actions_of, projected, squared, tested
from lpadp.improvement.cautious import CautiousPolicy, cautious
from lpadp.improvement.hints import hints_for
from lpadp.improvement.search.duels import Duels, states_at
from lpadp.mdp.box import Box
from lpadp.mdp.lookahead import look_ahead
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy, Policy, ValueFunction, randomises, remembers
from lpadp.mdp.state_index import sorted_distinct
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.time_limits import Budget
from lpadp.simulation.choosing import Candidate
from lpadp.simulation.policies import RandomPolicy, greedy
from lpadp.simulation.replications import Replications

_STEP = 0.5
"""How far policy iteration moves toward a policy's own value function."""
_LEAD = 4.0
"""The lead of its tests, as a multiple of the steps between two observations of a run."""
_PENALTY = 4.0
"""The weight of its penalty, as a multiple of the same steps."""
_DAMPING = 0.7
_ENOUGH_GAIN = 0.02
_LEAST_STATES, _STATES_PER_COLUMN = 12_000, 16
_DETOURS, _STATES_PER_DETOUR = 4, 8


class Range(NamedTuple):
    least: float
    most: float
    step: float
    """The usual size of a mutation."""
    is_ratio: bool = False
    """Whether the step is one of the logarithm."""

    def moved(self, setting: float, step: float) -> float:
        moved = setting * math.exp(step) if self.is_ratio else setting + step
        return min(max(moved, self.least), self.most)


RANGES = {
    "spread": Range(0.3, 8.0, 0.25, is_ratio=True),
    "evenness": Range(0.0, 1.0, 0.25),
    "scatter": Range(0.1, 1.2, 0.2),
    "visited": Range(0.001, 0.9, 1.0, is_ratio=True),
    "focus": Range(0.0, 6.0, 1.0),
    "caution": Range(0.3, 30.0, 0.9, is_ratio=True),
    "steps": Range(0.5, 12.0, 1.2, is_ratio=True),
    "freedom": Range(0.0, 4.0, 1.0),
}


@dataclass(frozen=True)
class Recipe:
    rung: int = 0
    """Which of the bases."""
    spread: float = 1.6
    """How far the wide sample reaches."""
    evenness: float = 0.4
    """How far the mean of each scattered coordinate is moved toward the mean of all."""
    scatter: float = 0.6
    """The deviation of each scattered state's log-normal factor, which puts a few far out."""
    visited: float = 0.003
    """The share of the sample that is drawn from the visits."""
    focus: float = 4.0
    """A state's relevance falls with this power of its cost."""
    caution: float = 6.0
    """How many times a negative residual counts."""
    steps: float = 12.0
    """The most Gauss–Newton steps, rounded down. With none, a fit is a step of policy iteration."""
    freedom: float = 0.0
    """The cost, as a multiple of the mean, up to which a policy may take risky options."""

    def mutated(self, names: Sequence[str], rng: np.random.Generator) -> "Recipe":
        """With two of the named settings moved at random, each within its range."""
        changes: dict[str, Any] = {}
        for name in rng.choice(names, min(2, len(names)), replace=False).tolist():
            allowed, old = RANGES[name], getattr(self, name)
            step = allowed.step * rng.choice([-1, 1]) * rng.uniform(0.5, 1.5)
            new = allowed.moved(old, step)
            changes[name] = allowed.moved(old, -step) if new == old else new
        return replace(self, **changes)


_ON_DETOURS = Recipe(spread=1.0, visited=0.5, focus=1.5, caution=1.0, steps=1.5)
_FOR_PENALTY = Recipe(focus=3.0)


def scattered(
    recipe: Recipe, box: Box, visits: IntArray, count: int, rng: np.random.Generator
) -> IntArray:
    """States of the box, with geometric coordinates `spread` times as large as those visited."""
    means = (visits - box.lower).mean(axis=0)
    means = recipe.spread * (recipe.evenness * means.mean() + (1 - recipe.evenness) * means) + 0.05
    scaled = means * np.exp(recipe.scatter * rng.standard_normal((count, 1)))
    levels = rng.geometric(1 / (1 + scaled)) - 1
    return np.asarray(box.lower + levels % (box.upper - box.lower + 1))


def detours(
    model: Model,
    policy: AnyPolicy,
    visits: IntArray,
    count: int,
    steps: float,
    rng: np.random.Generator,
    budget: Budget,
) -> IntArray:
    """States on the way back from about `steps` random actions. Each one can be reached.

    Detours begin most often at rare visits, and later ones also where earlier ones led.
    """

    def states_of(policy: AnyPolicy, starts: IntArray, times: IntArray) -> IntArray:
        runs = Replications(model, policy, rng, len(starts), starts=starts)
        return states_at(runs, times, budget)

    times_away = np.unique(np.ceil(steps * np.array([0.25, 0.5, 1, 2]))).astype(np.int64)
    times_back = max(round(steps / 2), 1) * np.arange(_STATES_PER_DETOUR)
    run_count, found = count // (_DETOURS * _STATES_PER_DETOUR) + 1, list[IntArray]()
    for _ in range(_DETOURS):
        pool = np.concatenate([rng.choice(visits, count // _DETOURS + 1), *found])
        starts = rng.choice(pool, run_count, p=_rarity(pool))
        ends = states_of(RandomPolicy(model), starts, times_away)
        found.append(states_of(policy, rng.choice(ends, run_count), times_back))
    return np.concatenate(found)[:count]


def _rarity(states: IntArray) -> FloatArray:
    """Probabilities that favour states with a seldom seen level in some coordinate."""
    rarity = np.zeros(len(states))
    for column in states.T:
        _, levels, repeats = np.unique(column, return_inverse=True, return_counts=True)
        rarity += repeats[levels] ** -0.5
    return np.asarray(rarity / rarity.sum())


@dataclass(frozen=True)
class FittedValue:
    recipe: Recipe
    rows: BellmanRows
    variables: FloatArray
    ceiling: float
    """The cost up to which its policy may take risky options."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Fitted(Candidate):
    """A candidate that the search has made."""

    fit: FittedValue


class WideSample(NamedTuple):
    """Distinct states, with a policy's actions."""

    states: IntArray
    actions: IntArray
    relevance: FloatArray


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
        rows: BellmanRows, spacing: int, sample: WideSample, budget: Budget
    ) -> "PolicyIteration":
        penalty = _PENALTY * spacing * squared(rows, *sample, budget)[:-1, :-1]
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


class Fitter:
    """Makes one stage's candidates, from the visits of the policies in its duels."""

    def __init__(self, duels: Duels, rng: np.random.Generator) -> None:
        self._duels, self._stage, self._budget = duels, duels.stage, duels.contest.budget
        self._model = model = duels.contest.model
        self._rng, self._restricted = rng, hints_for(model).restricted
        self._open_box = None if model.is_finite else model.box
        """Wide samples are scattered over it. Where there is none, they come from detours."""
        self.rows = [BellmanRows(model, basis, model.criterion) for basis in duels.bases]
        self.first = _ON_DETOURS if self._open_box is None else Recipe()
        self._zero = self.rows[0].value(np.zeros(self.rows[0].count))

    @property
    def settings(self) -> list[str]:
        """Those of a recipe that are worth varying here."""
        names = ["spread", "visited", "focus", "caution"]
        names += ["steps"] if self._open_box is None else ["evenness", "scatter"]
        # Risky options seldom help, so they wait until the other settings are roughly right.
        return [*names, "freedom"] if self._stage.number and self._restricted is not None else names

    def fit(self, recipe: Recipe, source: Candidate) -> Fitted:
        """Lower the Bellman error, beginning with the value function of the source's policy."""
        rows, scale, budget = self.rows[recipe.rung], self._stage.scale, self._budget
        count = max(scale * _LEAST_STATES, _STATES_PER_COLUMN * max(scale, 0.25) * rows.count)
        growth = min(1.25**self._stage.number, 3)
        sample, mean_cost = self._sample(recipe, source, int(growth * count), batches=2)
        ceiling = recipe.freedom * mean_cost

        def cautiously(value: ValueFunction, states: IntArray) -> IntArray:
            return actions_of(self._model, self._policy(value, ceiling), states)

        decide = None if self._restricted is None else cautiously
        error = BellmanError(rows, sample.states, sample.relevance, recipe.caution, decide)
        first, before = error.of_policy(sample.actions, budget), math.inf
        for step, point in enumerate(error.descend(first, _DAMPING, budget)):
            if step + 1 > recipe.steps or point.error > (1 - _ENOUGH_GAIN) * before:
                break
            before = point.error
        fit = FittedValue(recipe, rows, point.variables, ceiling)
        return self._candidate("Bellman-error fit", fit)

    def iterations(self, start: Candidate, richer: bool) -> Iterator[Fitted]:
        """Endless steps of policy iteration, or none if no basis holds the start's values."""
        if (fit := self._fit_of(start, richer)) is None:
            return
        duels, batches, latest = self._duels, 1 + self._stage.number, start
        recipe = _ON_DETOURS if self._open_box is None else _FOR_PENALTY
        sample, _ = self._sample(recipe, start, int(self._stage.scale * _LEAST_STATES), batches)
        iteration = PolicyIteration.held_on(fit.rows, duels.spacing, sample, self._budget)
        while True:
            states, actions = duels.runs(latest).visits(batches)
            variables = iteration.step(fit.variables, states, actions, self._budget)
            fit = replace(fit, variables=variables)
            yield (latest := self._candidate("policy iteration", fit))

    def average(self, of_what: str, fits: list[FittedValue], ceiling: float) -> Fitted:
        """Fits on different samples err in different ways, and their mean often beats them all."""
        variables = np.mean([fit.variables for fit in fits], axis=0)
        mean = replace(fits[-1], variables=variables, ceiling=ceiling)
        return self._candidate(f"average of {of_what}", mean)

    def _candidate(self, kind: str, fit: FittedValue) -> Fitted:
        value = fit.rows.value(fit.variables)
        policy = self._policy(value, fit.ceiling)
        return Fitted(f"{kind} on {fit.rows.basis}", "improvement", policy, value, fit=fit)

    def _policy(self, value: ValueFunction, ceiling: float) -> Policy:
        if self._restricted is None:
            return greedy(self._model, value)
        return cautious(self._model, value, self._model.discount, self._restricted, ceiling)

    def _fit_of(self, start: Candidate, richer: bool) -> FittedValue | None:
        """A fit on its own or a richer basis, or a given start's values on any basis that suits."""
        if not isinstance(start, Fitted):
            own, recipe, rungs = None, self.first, list(range(len(self.rows)))
        else:
            own, recipe = start.fit, start.fit.recipe
            rungs = [min(max(recipe.rung + 1, 2), len(self.rows) - 1)] if richer else []
        ceiling = start.policy.ceiling if isinstance(start.policy, CautiousPolicy) else 0.0
        for rung in rungs:
            if (variables := variables_of(start.value, self.rows[rung])) is not None:
                return FittedValue(replace(recipe, rung=rung), self.rows[rung], variables, ceiling)
        return own

    def _sample(
        self, recipe: Recipe, source: Candidate, count: int, batches: int
    ) -> tuple[WideSample, float]:
        """So many batches of the source's visits mixed with wider states, and its mean cost."""
        model, rng, wide = self._model, self._rng, count - int(recipe.visited * count)
        runs, policy = self._duels.runs(source), source.policy
        visits = runs.visits(batches)[0]
        if remembers(policy) or randomises(policy):  # The state does not settle its action.
            policy = self._policy(runs.reading().critic, 0.0)
        if self._open_box is None:
            steps = recipe.spread * self._duels.spacing / 2
            others = detours(model, policy, visits, wide, steps, rng, self._budget)
        else:
            others = scattered(recipe, self._open_box, visits, wide, rng)
        usual = rng.choice(visits, int(2048 * self._stage.scale))
        states, places = sorted_distinct(np.concatenate([rng.choice(visits, count - wide), others]))
        actions = actions_of(model, policy, states)
        costs = look_ahead(model, self._zero, states, 1, actions).cost
        mean = look_ahead(model, self._zero, usual, 1, actions_of(model, policy, usual)).cost.mean()
        least = min(costs.min(), mean)
        sizes = 0.3 + (costs - least) / ((mean - least) or 1.0)
        relevance = np.bincount(places) * sizes**-recipe.focus
        return WideSample(states, actions, relevance / relevance.sum()), float(mean)
