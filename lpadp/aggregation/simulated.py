"""The automatic scheme for a model that can only be simulated: ever finer grids over its paths.

Work is counted in calls, each of which is one step from one state with one draw.
"""

import contextlib
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lpadp.aggregation.interpolated import load_kernels, solve_on_grid
from lpadp.aggregation.knots import bends_of, grid_over
from lpadp.aggregation.race import Round
from lpadp.aggregation.reduction import Solved, unsolved
from lpadp.mdp.budget import Budget, OutOfTime, seconds_since, working_seconds
from lpadp.mdp.calls import within
from lpadp.mdp.errors import TooLargeError
from lpadp.mdp.noise import generator
from lpadp.mdp.policy import Policy, ValueFunction
from lpadp.mdp.sampled import SampledModel
from lpadp.mdp.solution import Status
from lpadp.simulation.estimate import half_width
from lpadp.simulation.policies import greedy
from lpadp.simulation.scenarios import Scenarios
from lpadp.simulation.wandering import Paths, follow, path_shape, wander

_FIRST_CELLS = 128
"""Nodes × scenarios in the first round."""
_GROWTH, _LEAST_GROWTH = 6, 1.3
_SLOW_CALLS, _BATCHED_CALLS = 400_000, 16_000_000
"""In the last round, where there is no time limit."""
_ENOUGH_DRAWS, _ENOUGH_STEPS = 1024, 8192
"""With fewer, the finest grid may yet miss a rare loss or a slow drift."""
_TIME_SHARE = 0.75
_SCENARIO_SHARE, _PATH_SHARE = 1 / 8, 1 / 40
_MOST_PATH_STEPS, _MOST_PAIRS = 1 << 16, 1 << 22


class _Candidate(NamedTuple):
    solved: Solved
    policy: Policy


class _Rounds:
    def __init__(
        self,
        model: SampledModel,
        most: int,
        baseline: ValueFunction | None,
        seed: int,
        budget: Budget,
    ) -> None:
        self._model, self._most, self._baseline = model, most, baseline
        self._seed, self._budget, self._rng = seed, budget, generator(seed, "refinement")
        self._bends = np.ones(model.dimension)
        self._followed: list[Paths] = []
        self._wandered: list[Paths] = []
        self.rounds: list[Round] = []
        start = unsolved(model, baseline)
        self.leader = _Candidate(start, greedy(model, start.value))

    def run(self) -> Status:
        load_kernels(self._model)
        model, budget, began = self._model, self._budget, working_seconds()
        self._wandered.append(first := wander(model, 0, self._rng, budget))
        pace = seconds_since(began) / first.states[..., 0].size
        times = range(0, len(first.states), 1 + len(first.states) // 4)
        offered = [model.menu(first.states[t], t if model.horizon else 0)[0] for t in times]
        actions = float(np.mean(offered))
        most = min(self._most, _MOST_PAIRS / actions / (model.horizon or 1))
        per_cell = actions * model.distinct_periods
        done, calls = 0.0, _FIRST_CELLS * per_cell
        while True:
            affordable = _TIME_SHARE * budget.remaining / pace
            if budget.is_unlimited:
                affordable = max(_SLOW_CALLS if model.is_slow else _BATCHED_CALLS, done or calls)
            # A round that would leave too little for the next takes all that there is.
            calls = calls if affordable > _GROWTH / 2 * calls else affordable
            if calls < _LEAST_GROWTH * done:
                status: Status = "solved" if budget.is_unlimited else "time_limit"
                break
            began = working_seconds()
            is_finest = self._round(calls, calls / per_cell, most)
            pace, done, calls = seconds_since(began) / calls, calls, _GROWTH * calls
            if is_finest:
                status = "solved"
                break
        with contextlib.suppress(OutOfTime):
            spare = min(done / 2, _TIME_SHARE * budget.remaining / pace)
            self._try_looking_ahead(min(spare / actions / model.samples, _MOST_PATH_STEPS))
        return status

    def _round(self, calls: float, cells: float, most: float) -> bool:
        """Solve on one more grid. Return whether more work would gain nothing."""
        model, budget, rng = self._model, self._budget, self._rng
        steps = min(_PATH_SHARE * calls, _MOST_PATH_STEPS)
        base = self.leader.policy if self.rounds else None
        self._wandered = [*self._wandered[-1:], wander(model, steps, rng, budget, base)]
        paths = self._followed + self._wandered
        wandered = np.concatenate([each.visited for each in self._wandered])
        followed = np.concatenate([each.visited for each in self._followed or paths])
        size = cells / min(max(cells**0.3, 2), model.samples)
        grid = grid_over(followed, wandered, min(size, most), self._bends)
        count = min(max(int(cells / grid.size), 1), model.samples)
        scenarios = Scenarios.chosen(model, count, _SCENARIO_SHARE * calls, paths, rng, budget)
        visited = [np.concatenate([followed, wandered])]
        if model.distinct_periods > 1:
            visited = list(np.concatenate([each.states for each in paths], axis=1))
        aggregation, thinned = grid.aggregate(model, rng), scenarios.given_to(model)
        solved = solve_on_grid(model, thinned, aggregation, self._baseline, visited, budget)
        self._enter(_Candidate(*solved), steps)
        self._bends = bends_of(solved[0].value, grid, self._followed[0].visited)
        is_finest = size >= most or grid.size * _GROWTH < size
        has_draws = count == model.samples and scenarios.pool >= _ENOUGH_DRAWS
        return is_finest and has_draws and steps >= _ENOUGH_STEPS

    def _enter(self, newcomer: _Candidate, steps: float) -> None:
        """The newcomer is the finer, so it leads unless it is measured to be worse."""
        model, budget, size = self._model, self._budget, newcomer[0].aggregation.size
        entrants, self.leader = [newcomer, self.leader][: 1 + bool(self.rounds)], newcomer
        self.rounds.append(Round(size, math.nan, True, budget.elapsed))
        self._followed = [self._trial(each.policy, steps) for each in entrants]
        if _is_worse(self._followed[0], self._followed[-1]):
            self.leader = entrants[-1]
        figure = model.sign * float(self._followed[0].costs.mean())
        self.rounds[-1] = Round(size, figure, self.leader is newcomer, budget.elapsed)
        budget.note("rough figure of each refinement", figure)
        budget.report("Aggregating", f"{size:,} states: about {figure:.5g}")

    def _try_looking_ahead(self, steps: float) -> None:
        """Its decisions are dearer, but they see the costs that lie between a grid's nodes."""
        if math.prod(path_shape(self._model, steps)) <= steps:
            value = self.leader.solved.value
            ahead = greedy(self._model, value, value.model.discount)
            if _is_worse(self._trial(self.leader.policy, steps), self._trial(ahead, steps)):
                self.leader = self.leader._replace(policy=ahead)

    def _trial(self, policy: Policy, steps: float) -> Paths:
        """The leader's values stand for what follows, or a short trial would reward haste."""
        model, rng = self._model, generator(self._seed, "aggregation trials")
        shape, later = path_shape(model, steps), self.leader.solved.value
        return follow(model, policy, shape, rng, self._budget, later)


def _is_worse(one: Paths, other: Paths) -> bool:
    excess = one.costs - other.costs
    return bool(excess.mean() > half_width(excess))


def refine_by_simulation(
    model: SampledModel, most: int, baseline: ValueFunction | None, seed: int, budget: Budget
) -> tuple[Solved, Policy, list[Round]]:
    """With no time for one round, the policy is greedy on the baseline alone."""
    rounds = _Rounds(model, most, baseline, seed, budget)
    try:
        with within(budget):
            status = rounds.run()
    except OutOfTime:
        status = "time_limit"
    except (KeyboardInterrupt, TooLargeError) as stop:
        if not rounds.rounds:
            raise
        status = "iteration_limit" if isinstance(stop, TooLargeError) else "interrupted"
    return replace(rounds.leader.solved, status=status), rounds.leader.policy, rounds.rounds
