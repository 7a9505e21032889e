"""Aggregation that refines itself, given only a budget."""

from dataclasses import dataclass, replace

import numpy as np

from lpadp.aggregation.lifted import Quadratic
from lpadp.aggregation.reduction import (
    FIT_TOLERANCE,
    QuadraticFit,
    ReducedSolution,
    Reduction,
    extension,
    fit_trend,
    forgiving,
    relative_weights,
)
from lpadp.aggregation.refinement.knots import PROBES, finer_grid, first_grid, on_valid_states
from lpadp.aggregation.refinement.rounds import ByResiduals, PolicyTrial
from lpadp.aggregation.refinement.simulated import BySimulation
from lpadp.aggregation.schemes.grid import Grid
from lpadp.aggregation.schemes.hard import Members, partition
from lpadp.aggregation.schemes.scheme import Aggregation
from lpadp.alp.solve import solve_alp
from lpadp.basis import Polynomial
from lpadp.mdp.lookahead import look_ahead
from lpadp.mdp.model import Model
from lpadp.mdp.policy import ValueFunction
from lpadp.mdp.residuals import residuals
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import InputError, SolveError, whole_number
from lpadp.runtime.time_limits import Budget, seconds_since, working_seconds

_UNVISITED = 0.02
"""The weight that is spread evenly, so that no state goes without."""
_FIRST_GROUPS, _FIRST_NODES = 16, 3**8
_ALP_STATES = 4_000
_FEWEST_PROBES = 8
_FIRST_GRID_SHARE, _PROBE_SHARE = 0.3, 0.04
"""The shares of a time limit, where the model's functions may be slow."""


class _ByKnots(ByResiduals):
    """Adds knots to a grid, under a quadratic trend unless there is a baseline."""

    _grid: Grid
    _probes: float = PROBES

    def candidate(
        self, last: ReducedSolution | None, trial: PolicyTrial, size: int
    ) -> ReducedSolution | None:
        model = forgiving(self.model)
        if last is None:
            self._grid = self._first_grid(trial)
        elif finer := self._finer_grid(last, trial, size):
            self._grid = finer
        else:
            return None
        aggregation = on_valid_states(self._grid.aggregate(model, self.rng), trial.states)
        return self._solve(aggregation, trial, last, None if last is None else last.value)

    def _solve(
        self,
        aggregation: Aggregation,
        trial: PolicyTrial,
        last: ReducedSolution | None,
        guess: ValueFunction | None,
    ) -> ReducedSolution:
        if self.baseline is not None or self.model.horizon is not None:
            baseline = self.baseline or extension(aggregation, self.budget)
            return Reduction(aggregation, False, FIT_TOLERANCE).solve(baseline, self.budget, guess)
        trend = self._first_trend() if last is None else last.value.baseline
        assert trend is None or isinstance(trend, Quadratic)
        centre = trial.states[trial.visits.argmax()]
        typical = float(trial.visits @ np.abs(trial.states - centre).sum(axis=1))
        relevance = relative_weights(aggregation.states, centre, typical)
        return fit_trend(aggregation, self.budget, relevance, trend, guess)

    def _first_grid(self, trial: PolicyTrial) -> Grid:
        size: float = min(self.most, _FIRST_NODES)
        if not self.model.is_compiled:
            affordable = self.budget.remaining * len(trial.states) / trial.seconds
            size = min(size, max(_FIRST_GRID_SHARE * affordable, 2))
            self._probes = _PROBE_SHARE * affordable / self.model.dimension
        return first_grid(self.model, trial, int(size))

    def _finer_grid(self, last: ReducedSolution, trial: PolicyTrial, size: int) -> Grid | None:
        model, began = forgiving(self.model), working_seconds()
        probes = int(min(max(self._probes, _FEWEST_PROBES), PROBES))
        finer = finer_grid(self._grid, model, last.value, trial, size, self.most, probes, self.rng)
        if not model.is_compiled:
            self._probes = probes * _PROBE_SHARE * self.budget.limit / seconds_since(began)
            if finer is None and probes < PROBES:  # A few probes may miss what there is to gain.
                self._probes = 4 * probes
                return self._finer_grid(last, trial, size)
        return finer

    def hedged(self, last: ReducedSolution, trial: PolicyTrial) -> ReducedSolution | None:
        """Under average cost a policy can chase small errors far ahead, and a discount hides them.

        Its time scale is the spread of the values over the spread of the costs.
        """
        if (model := self.model).criterion.kind != "average":
            return None
        ahead = look_ahead(model, last.value, trial.states, 1.0)
        values, costs = (trial.spread(each) for each in (ahead.value, ahead.cost))
        if not 0 < costs < values:
            return None
        stand_in = replace(last.aggregation, model=model.with_criterion(1 - costs / values))
        return self._solve(stand_in, trial, last, None)

    def _first_trend(self) -> Quadratic | None:
        """A grid with under three knots on some axes cannot see curvature, but an ALP can."""
        if 3**self.model.dimension <= min(max(self.most, 3**4), _FIRST_NODES):
            return None
        model, seconds = forgiving(self.model), max(self.budget.remaining / 2, 1e-3)
        try:
            alp = solve_alp(model, Polynomial(2), time_limit=seconds, seed=self.seed)
        except SolveError:
            return None
        if alp.status == "interrupted":
            raise KeyboardInterrupt
        states = alp.states[:: 1 + len(alp.states) // _ALP_STATES]
        fit = QuadraticFit(states, np.ones(len(states)))
        return Quadratic(fit.columns @ fit.coordinates(alp.value(states)))


class _ByGroups(ByResiduals):
    """Splits groups by their members' residuals (after Bertsekas and Castañon 1989).

    It is for tabular models, where neighbouring numbers need not be similar states.
    """

    _labels: IntArray

    def candidate(
        self, last: ReducedSolution | None, trial: PolicyTrial, size: int
    ) -> ReducedSolution | None:
        model = forgiving(self.model).as_table()
        assert model is not None
        states = model.box.states()
        weights = np.full(len(states), _UNVISITED / len(states))
        weights[trial.states[:, 0]] += trial.visits
        if last is None:
            self._labels, size = np.zeros(len(states), np.int64), min(_FIRST_GROUPS, self.most)
            errors = model.costs.min(axis=1)
        else:
            errors = residuals(model, last.value, states)
        labels = _split(self._labels, errors, weights, size)
        if last is not None and labels.max() == self._labels.max():
            return None
        self._labels = labels
        members = Members(states, weights, True)
        aggregation = partition(model, "groups by residual", members, lambda _: labels)
        return Reduction(aggregation, False, FIT_TOLERANCE).solve(self.baseline, self.budget)


def _split(labels: IntArray, errors: FloatArray, weights: FloatArray, size: int) -> IntArray:
    """Cut the groups with the largest weighted variance at their means, up to `size` groups."""
    labels, floor = labels.copy(), 1e-9 * np.abs(errors).max()
    while (count := int(labels.max()) + 1) < size:
        means = np.bincount(labels, weights * errors) / np.bincount(labels, weights)
        excess = errors - means[labels]
        spreads = np.bincount(labels, weights * excess**2 * (excess > floor))
        worst = np.argsort(-spreads)[: min(size - count, (count + 3) // 4)]
        worst = worst[spreads[worst] > 0]
        if not len(worst):
            break
        renamed = np.arange(count)
        renamed[worst] = count + np.arange(len(worst))
        labels = np.where(excess > floor, renamed[labels], labels)
    return labels


@dataclass(frozen=True)
class Automatic:
    """Refines where the Bellman residual, weighted by visits, is largest.

    It stops at `states` aggregate states or at the solve's time limit. The default is 5,000
    states, or as many as the time allows where there is a limit. Its aggregate states are of
    little use without the baseline that is fitted with them, so only `solve_aggregate` takes it.
    """

    states: int | None = None

    def __post_init__(self) -> None:
        if self.states is not None:
            whole_number("states", self.states)

    def refined(
        self,
        model: Model,
        shared_action: bool,
        baseline: ValueFunction | None,
        seed: int,
        budget: Budget,
    ) -> ReducedSolution:
        """The solution of the best refinement."""
        # A simulator has no exact residuals. On its grids both forms of the problem are the same.
        if (simulator := model.as_simulator()) is not None:
            return BySimulation(simulator, self.states, baseline, seed, budget).best()
        if shared_action:
            raise InputError("an automatic scheme gives each state its own action")
        kind = _ByKnots if model.as_table() is None else _ByGroups
        return kind(model, self.states, baseline, seed, budget).best()
