"""Aggregation that refines itself, given only a budget."""

import contextlib
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from lpadp.aggregation.baselines import (
    FIT_TOLERANCE,
    Fit,
    extension,
    fit_trend,
    forgiving,
    relative_weights,
)
from lpadp.aggregation.disaggregation import Members, listed_states
from lpadp.aggregation.quadratic import Quadratic
from lpadp.aggregation.reduction import Reduction, Solved, unsolved
from lpadp.aggregation.refinement.knots import PROBES, finer_grid, first_grid, on_valid_states
from lpadp.aggregation.refinement.race import Race, Round
from lpadp.aggregation.refinement.trial import Stopped, Trial
from lpadp.aggregation.schemes.grid import Grid
from lpadp.aggregation.schemes.hard import partition
from lpadp.aggregation.schemes.scheme import Aggregation
from lpadp.aggregation.schemes.soft import Representatives
from lpadp.alp.solve import solve_alp
from lpadp.basis import Polynomial
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.lookahead import look_ahead
from lpadp.mdp.model import Model
from lpadp.mdp.policy import ValueFunction
from lpadp.mdp.residuals import residuals
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import SolveError, TooLargeError, whole_number
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import (
    Budget,
    OutOfTime,
    Status,
    seconds_since,
    within,
    working_seconds,
)

_UNVISITED = 0.02
"""The weight that is spread evenly, so that no state goes without."""
_FIRST_GROUPS, _FIRST_NODES = 16, 3**8
_ALP_STATES = 4_000
_FIRST_GRID_SHARE, _PROBE_SHARE, _FEWEST_PROBES = 0.3, 0.04, 8
"""The shares of a time limit, where the model's functions may be slow."""
DEFAULT_STATES = 5_000
_STATES_WHEN_TIMED = 200_000
_GROWTH = 1.5
_WHOLE_SHARE = 0.3
"""Of the time, for finding out whether slow functions give few enough states to solve whole."""
_GRACE = 0.1


class Refiner(ABC):
    def __init__(
        self, model: Model, baseline: ValueFunction | None, most: int, seed: int, budget: Budget
    ) -> None:
        self.model, self.baseline, self.most = forgiving(model), baseline, most
        self.seed, self.budget, self.rng = seed, budget, generator(seed, "refinement")

    @abstractmethod
    def refined(self, last: Solved | None, trial: Trial, size: int) -> Solved | None:
        """The solution on about `size` aggregate states, or None if no refinement would help."""

    def hedged(self, last: Solved, trial: Trial) -> Solved | None:
        """Another solution on the same aggregation, for when its policy has done badly."""
        return None


class GridRefiner(Refiner):
    """Adds knots to a grid, under a quadratic trend unless there is a baseline."""

    _grid: Grid
    _probes: float = PROBES

    def refined(self, last: Solved | None, trial: Trial, size: int) -> Solved | None:
        model = self.model
        if last is None:
            self._grid = self._first_grid(trial)
        elif finer := self._finer_grid(last, trial, size):
            self._grid = finer
        else:
            return None
        aggregation = on_valid_states(self._grid.aggregate(model, self.rng), trial.states)
        guess = None if last is None else last.value
        if self.baseline is None and model.horizon is None:
            trend = self._first_trend() if last is None else last.value.baseline
            assert trend is None or isinstance(trend, Quadratic)
            return fit_trend(aggregation, self.budget, _relevance(aggregation, trial), trend, guess)
        reduction = Reduction(aggregation, False, FIT_TOLERANCE)
        baseline = self.baseline or extension(aggregation, self.budget)
        return reduction.solve(baseline, self.budget, guess)

    def _first_grid(self, trial: Trial) -> Grid:
        size: float = min(self.most, _FIRST_NODES)
        if not self.model.is_compiled:
            affordable = self.budget.remaining * len(trial.states) / trial.seconds
            size = min(size, max(_FIRST_GRID_SHARE * affordable, 2))
            self._probes = _PROBE_SHARE * affordable / self.model.dimension
        return first_grid(self.model, trial, int(size))

    def _finer_grid(self, last: Solved, trial: Trial, size: int) -> Grid | None:
        model, began = self.model, working_seconds()
        probes = int(min(max(self._probes, _FEWEST_PROBES), PROBES))
        finer = finer_grid(self._grid, model, last.value, trial, size, self.most, probes, self.rng)
        if not model.is_compiled:
            self._probes = probes * _PROBE_SHARE * self.budget.limit / seconds_since(began)
            if finer is None and probes < PROBES:  # A few probes may miss what there is to gain.
                self._probes = 4 * probes
                return self._finer_grid(last, trial, size)
        return finer

    def hedged(self, last: Solved, trial: Trial) -> Solved | None:
        """Under average cost, a policy can chase small errors far ahead. Discounting at the
        model's own time scale, the spread of the values over that of the costs, hides them."""
        model, trend = self.model, last.value.baseline
        if model.criterion.kind != "average":
            return None
        ahead = look_ahead(model, last.value, trial.states, 1.0)
        values, costs = (trial.spread(each) for each in (ahead.value, ahead.cost))
        if not 0 < costs < values:
            return None
        stand_in = replace(last.aggregation, model=model.with_criterion(1 - costs / values))
        if isinstance(trend, Quadratic):
            return fit_trend(stand_in, self.budget, _relevance(stand_in, trial), trend)
        return Reduction(stand_in, False, FIT_TOLERANCE).solve(trend, self.budget)

    def _first_trend(self) -> Quadratic | None:
        """A grid with under three knots on some axes cannot see curvature, but an ALP can."""
        if 3**self.model.dimension <= min(max(self.most, 3**4), _FIRST_NODES):
            return None
        seconds = max(self.budget.remaining / 2, 1e-3)
        try:
            alp = solve_alp(self.model, Polynomial(2), time_limit=seconds, seed=self.seed)
        except SolveError:
            return None
        if alp.status == "interrupted":
            raise KeyboardInterrupt
        states = alp.states[:: 1 + len(alp.states) // _ALP_STATES]
        fit = Fit(states, np.ones(len(states)))
        return Quadratic(fit.columns @ fit.coordinates(alp.value(states)))


def _relevance(aggregation: Aggregation, trial: Trial) -> FloatArray:
    centre = trial.states[trial.visits.argmax()]
    typical = trial.visits @ np.abs(trial.states - centre).sum(axis=1)
    return relative_weights(aggregation.states, centre, float(typical))


class GroupRefiner(Refiner):
    """Splits groups by their members' residuals (after Bertsekas and Castañon 1989).

    It is for tabular models, where neighbouring numbers need not be similar states.
    """

    _labels: IntArray

    def refined(self, last: Solved | None, trial: Trial, size: int) -> Solved | None:
        model = self.model
        assert isinstance(model, TabularMDP)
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


def unreduced(model: Model, most: int, rng: np.random.Generator) -> Reduction | None:
    """An aggregate state for each state, if there are at most `most`."""
    if (states := listed_states(model, most)) is None:
        return None
    aggregation = Representatives(states, extend=False).aggregate(model, rng)
    return Reduction(replace(aggregation, description="every state"), False)


@dataclass(frozen=True)
class Automatic:
    """Refines where the Bellman residual, weighted by visits, is largest.

    It stops at `states` aggregate states or at the solve's time limit. The default is 5,000
    states, or as many as the time allows where there is a limit.
    """

    states: int | None = None

    def __post_init__(self) -> None:
        if self.states is not None:
            whole_number("states", self.states)

    def most(self, budget: Budget) -> int:
        """The most aggregate states within this budget."""
        return int(self.states or (DEFAULT_STATES if budget.is_unlimited else _STATES_WHEN_TIMED))


def refine(
    model: Model, scheme: Automatic, baseline: ValueFunction | None, seed: int, budget: Budget
) -> tuple[Solved, list[Round]]:
    """Solve finer and finer reduced problems, and keep the one whose policy simulates best."""
    most = scheme.most(budget)
    kind = GroupRefiner if isinstance(model, TabularMDP) else GridRefiner
    refiner, race = kind(model, baseline, most, seed, budget), Race(model, seed, budget)
    status: Status = "solved"
    try:
        with contextlib.suppress(OutOfTime), within(budget.share(_WHOLE_SHARE), _GRACE):
            if whole := unreduced(model, int(scheme.states or DEFAULT_STATES), refiner.rng):
                return whole.solve(baseline, budget), []
        last, size = None, 1
        with within(budget, _GRACE):
            while size <= most and (last := refiner.refined(last, race.visits(), size)):
                if race.enter(last, last) and (hedged := refiner.hedged(last, race.leading)):
                    race.enter(hedged, last)
                reached = max(size, last.aggregation.size)
                size = min(math.ceil(reached * _GROWTH), most) + (reached == most)
    except OutOfTime:
        status = "time_limit"
    except Stopped as stop:
        status = stop.status
    except KeyboardInterrupt:
        status = "interrupted"
    except (SolveError, TooLargeError):
        if race.leader is None and not budget.spent:
            raise
        status = "time_limit" if budget.spent else "iteration_limit"
    if race.leader is None:
        if status == "interrupted":
            raise KeyboardInterrupt
        return unsolved(model, baseline), []
    leader = race.leader
    return leader if status == "solved" else replace(leader, status=status), race.rounds
