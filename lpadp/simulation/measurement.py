"""A policy's figure by simulation, and when it may be called converged.

`Episodes` serves a horizon, a discount and total cost, and `LongRun` serves average cost.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lpadp.mdp.box import UNBOUNDED
from lpadp.mdp.transitions import free_stays
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray
from lpadp.runtime.time_limits import seconds_since, working_seconds
from lpadp.simulation.estimate import (
    LEAST_SAMPLES,
    NO_LIMIT,
    Estimate,
    half_width,
    undecided,
    unstable,
)
from lpadp.simulation.rare_costs import RareOutcomes, rare_outcomes
from lpadp.simulation.replications import Replications
from lpadp.simulation.samplers import WARM_UP_SHARE
from lpadp.simulation.shared_runs import Simulation

TOO_SLOW = "raise time_limit or max_steps, or make the policy and the model faster"
_RARE = (
    "outcomes too rare to be drawn often could move the mean by {:.3g}; raise time_limit, or "
    "evaluate a finite copy exactly, such as lpadp.truncated(model, box)"
)
_FAULT = "the figure leaves out rare outcomes, because trying them failed with {}"
_LARGEST_BATCH = 16_384
_LEAST_EPISODES_IF_ALIKE = 8_192
"""Episodes that all cost the same may yet have rare exceptions."""
_STAGE_WEIGHT = 1 / 16
"""A discounted episode runs in stages, over each of which the discount falls by this factor."""
_LEAST_STAGES = 3
_LEAST_LATE_EPISODES = 32
_LAST_WEIGHT = 2.0**-64
"""A few episodes run on until the discount is this small, in case a large cost comes late."""
_USUAL_STEPS = 64
_STALLED_STEPS = 1 << 18
_BLOCKS = 16
_FIRST_BLOCK = 256
_LEAST_RUN = _BLOCKS * _FIRST_BLOCK
_MOST_CORRELATION = 0.25
"""Between neighbouring blocks. A block is then over 2.5 relaxation times, and the warm-up 5."""
_LEAST_CONSTANT_RUN = 1 << 16
"""A cost that has never varied may yet have rare jumps."""

# A stable policy's cost can rise for a while too, so growth must last or go far.
_LINEAR_GROWTH_STEPS = 1 << 22
_ANY_GROWTH_STEPS = 1 << 24
_FAR_WHEN_UNBOUNDED, _FAR_WHEN_UNKNOWN = 5_000, 50_000
_SPAN, _LEAST_SPREAD = 16, 9
"""Over this factor of time a drift takes runs 16 times as far, and chance alone 4 times."""
_GROWN_PER_DRAINED = 4
"""A backlog that only moves from one coordinate to another is not growth."""


def is_falling(before: IntArray, after: IntArray) -> BoolArray:
    """For each coordinate, whether it has clearly fallen over the runs (n, d)."""
    changes = (after - before).astype(np.float64)
    return np.array([each.mean() < -2 * half_width(each) for each in changes.T])


@dataclass(eq=False)
class Measurement(ABC):
    """A `careful` one looks for costs that its runs would miss, before it converges."""

    simulation: Simulation
    _rng: np.random.Generator
    precision: float
    careful: bool

    def __post_init__(self) -> None:
        self._model = self.simulation.model
        self._sign = self._model.sign if self.simulation.cost is None else 1.0
        self._rare = None if self.careful else RareOutcomes()
        self._is_stuck = self._may_cost_late = False
        self._timed = np.zeros(2)
        """Recent seconds, and the steps that each run took in them."""
        self.steps = 0
        self.samples = np.zeros(0)
        """The figure of each episode or replication, in the user's sense."""
        self.allowance = 0.0
        """The part of the half-width that is for rare outcomes."""
        self.estimate = undecided(0, f"a limit came within the first steps; {TOO_SLOW}")

    @property
    def length(self) -> int:
        """Measurements of equal length have used the same random numbers."""
        return len(self.samples)

    @property
    def exposure(self) -> float:
        """The number of episodes or steps that the mean is over."""
        return len(self.samples)

    @abstractmethod
    def extend(self) -> Iterator[None]:
        """Simulate more and update the estimate, yielding often."""

    @property
    def awaits_rare_outcomes(self) -> bool:
        return self.allowance > self.precision * abs(self.estimate.mean)

    def is_hopeless(self, max_steps: int) -> bool:
        """Whether it would not converge even after so many steps."""
        if self._rare is None or not self.awaits_rare_outcomes:
            return self._is_stuck
        width = self.precision * (abs(self.estimate.mean) + min(self.allowance, 1e300))
        return self._rare.allowance(self.exposure * max_steps / self.steps, 0.0) > width

    def _advance(self, runs: Replications, until: int, goal: int) -> None:
        """One short call. If the runs would not reach time `goal` within the limit, drop some."""
        budget, began, t = self.simulation.budget, working_seconds(), runs.t
        runs.advance(until)
        self.steps += (runs.t - t) * len(runs.states)
        self._timed += working_seconds() - began, runs.t - t
        if self._timed[0] > budget.limit / 20 and runs.t < goal:
            needed = self._timed[0] / self._timed[1] * (goal - runs.t)
            if needed > budget.remaining:
                runs.keep(max(int(len(runs.states) * budget.remaining / (2 * needed)), 2))
                self.simulation.batch = len(runs.states)
            self._timed[:] = 0

    def _try_rare_outcomes(self, starts: IntArray, length: int, steps: float) -> Iterator[None]:
        rng = self._rng.spawn(1)[0]  # It leaves the common random numbers as they are.
        self._rare = yield from rare_outcomes(self.simulation, rng, starts, length, steps)

    def _conclude(self, mean: float, width: float, is_settled: bool, doubt: str = "") -> None:
        self.allowance = 0.0 if self._rare is None else self._rare.allowance(self.exposure, width)
        is_precise = width + self.allowance <= self.precision * abs(mean)
        if len(self.samples) < LEAST_SAMPLES:
            doubt = doubt or f"there was time for only {len(self.samples)} runs; {TOO_SLOW}"
        elif self._rare is None or (self._may_cost_late and is_precise):
            doubt = doubt or f"a limit came before the search for rare and late costs; {TOO_SLOW}"
        elif self._rare.fault:
            doubt, self._is_stuck = _FAULT.format(self._rare.fault), is_settled and is_precise
        elif self.allowance > width and not is_precise:
            doubt = _RARE.format(self.allowance)
        is_done = bool(is_settled and is_precise and not doubt)
        self.estimate = Estimate(
            mean, width + self.allowance, True, is_done, self.steps, reason=doubt
        )


class Episodes(Measurement):
    """Independent episodes, in batches that double their number."""

    def __post_init__(self) -> None:
        super().__post_init__()
        discount = self._model.discount
        self._stage = math.ceil(math.log(_STAGE_WEIGHT, discount)) if 0 < discount < 1 else 1
        self._least_steps = (_LEAST_STAGES - 1) * self._stage
        """Before the stage that may be a discounted episode's last."""
        self._tail = 0.0
        """An allowance for the discounted cost after the episodes' end."""
        self._seconds_each = 0.0
        events = self._model.as_events()
        is_linear = events is not None and not events.table.any_priced
        self._may_cost_late = self.careful and self._model.criterion.kind == "discounted"
        self._may_cost_late &= not is_linear or self.simulation.cost is not None

    @property
    def _expected_steps(self) -> int:
        """Of an episode, or 0 under total cost, where nothing is known of it."""
        if self._model.criterion.kind == "discounted":
            return self._least_steps + 2 * self._stage
        return self._model.horizon or 0

    def _next_count(self) -> int:
        simulation = self.simulation
        if not self.length:
            return simulation.fit_batch(self._expected_steps or _USUAL_STEPS)
        count = min(self.length, _LARGEST_BATCH)
        if simulation.calls_python:  # A step of too many runs would outlast the time limit.
            return int(min(count, max(0.8 * simulation.budget.remaining / self._seconds_each, 1)))
        return count

    def extend(self) -> Iterator[None]:
        """Add a batch of episodes."""
        model, count, began = self._model, self._next_count(), working_seconds()
        first_draw = self._rng.bit_generator.state
        runs = self.simulation.start(self._rng, count, model.discount)
        if model.horizon is not None:
            yield from self._run(runs, model.horizon)
        elif model.discount < 1:
            yield from self._run_discounted(runs)
        elif (added := (yield from self._run_to_the_end(runs))).any():
            self._give_up(self._sign * added)
            return
        self.samples = np.concatenate([self.samples, self._sign * runs.totals()])
        count = len(runs.states)
        self._seconds_each, length = seconds_since(began) / count, runs.t
        self._update()
        if self._rare is None:
            starts = np.tile(model.start, (max(count // 4, 1), 1))
            steps = min(length, 1 / (1 - model.discount)) if model.discount < 1 else length
            yield from self._try_rare_outcomes(starts, length, count * steps)
            self._update()
        if self._may_cost_late:
            is_late = yield from self._finds_late_cost(runs)
            self._rare = None if is_late else self._rare
            self._update()
            if is_late:
                self._rng.bit_generator.state = first_draw
                self.samples, self._tail = np.zeros(0), 0.0

    def _update(self) -> None:
        alike = np.ptp(self.samples) == 0
        mean = float(self.samples[0] if alike else self.samples.mean())
        width = self._tail + (0.0 if alike else half_width(self.samples))
        self._conclude(mean, width, not alike or self.length >= _LEAST_EPISODES_IF_ALIKE)

    def _give_up(self, added: FloatArray) -> None:
        """For episodes that do not end, and added these costs in the last half of their time."""
        mean, added = float(added.mean()), added[added != 0]
        if np.ptp(np.sign(added)) == 0 or abs(added.mean()) > 2 * half_width(added):
            self.estimate = unstable(mean, self.steps)
        else:
            self.estimate, self._is_stuck = undecided(self.steps, NO_LIMIT), True

    def _run(self, runs: Replications, until: int) -> Iterator[None]:
        while runs.t < until:
            self._advance(runs, until, 0 if self.length else self._expected_steps)
            if not self.estimate.stable:
                self.estimate = undecided(self.steps, self._unfinished(runs))
            yield

    def _unfinished(self, runs: Replications) -> str:
        if self._model.criterion.kind == "total":
            return f"not every episode had ended after {runs.t:,} steps; {TOO_SLOW}"
        needed = self._model.horizon or f"about {max(self._expected_steps, runs.t + 1):,}"
        return f"the first episodes had taken {runs.t:,} of {needed} steps; {TOO_SLOW}"

    def _run_stage(self, runs: Replications) -> Generator[None, None, float]:
        """Return the size of the mean cost that it adds."""
        before = runs.costs.copy()
        yield from self._run(runs, runs.t + self._stage)
        return abs(float((runs.costs - before[: len(runs.costs)]).mean()))

    def _negligible(self, runs: Replications) -> float:
        return self.precision / 20 * float(np.abs(runs.costs).mean())

    def _run_discounted(self, runs: Replications) -> Iterator[None]:
        """Until the last stage adds next to nothing. What follows is about 1/15 of that."""
        yield from self._run(runs, self._least_steps)
        while True:
            added = yield from self._run_stage(runs)
            # After a stage with no cost at all, a large one may still be on its way.
            if 0 < added < self._negligible(runs) or self._model.discount**runs.t < _LAST_WEIGHT:
                self._tail = max(self._tail, added / 4)
                return

    def _finds_late_cost(self, runs: Replications) -> Generator[None, None, bool]:
        """Run ever fewer episodes on. If a stage adds much, later episodes include it."""
        negligible, late, least = self._negligible(runs), 0.0, self._least_steps
        while self._model.discount**runs.t >= _LAST_WEIGHT:
            runs.keep(max(len(runs.states) // 2, _LEAST_LATE_EPISODES))
            late += (added := (yield from self._run_stage(runs)))
            if added > negligible:
                self._least_steps = runs.t
        self._tail, self._may_cost_late = max(self._tail, late), False
        return self._least_steps > least

    def _run_to_the_end(self, runs: Replications) -> Generator[None, None, FloatArray]:
        """Until every episode has ended. If they stop ending, return the costs that they add."""
        box = self._model.box or self._model.outer_box
        patience = max(_STALLED_STEPS, 4 * box.size if box is not None and box.is_finite else 0)
        counts = [-1, -1]
        while True:
            costs, states = runs.costs.copy(), runs.states.copy()
            yield from self._run(runs, max(2 * runs.t, 32))
            last = runs.states.copy()
            ended = free_stays(self._model.list_transitions(last, runs.step()), last).some
            ended &= (runs.costs == costs) & (last == states).all(axis=1)
            counts.append(int(ended.sum()))
            is_stalled = runs.t >= patience and counts[-1] == counts[-3]
            if ended.all() or (is_stalled and not is_falling(np.abs(states), np.abs(last)).any()):
                return np.asarray(runs.costs - costs)


@dataclass(eq=False)
class LongRun(Measurement):
    """Long independent replications.

    Each gives one number, its mean after the warm-up, so the interval needs no model of the
    autocorrelation. The runs are cut into 16 to 32 equal blocks, which only serve to tell whether
    they are long enough to have forgotten the start, and whether the cost keeps growing.
    """

    most_runs: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._t, self._has_tried_early = 0, False
        # Slow runs may be cut short before the first full blocks, and still give a rough figure.
        self._block = 1 if self.simulation.calls_python else _FIRST_BLOCK
        self._totals: list[FloatArray] = []
        self._distances = {0: 0.0}
        """By time: how far the runs were from the start, where the model has no limit."""

    @cached_property
    def _runs(self) -> Replications:
        count = min(self.most_runs, self.simulation.fit_batch(_LEAST_RUN // 2))
        self._totals.append(np.zeros(count))
        return self.simulation.start(self._rng, count)

    @property
    def length(self) -> int:
        return self._t

    @property
    def exposure(self) -> float:
        return self._t * len(self.samples) * (1 - 1 / WARM_UP_SHARE)

    def extend(self) -> Iterator[None]:
        """Lengthen the runs by up to a quarter."""
        runs = self._runs
        while True:
            before = runs.states.copy()
            blocks = yield from self._lengthen(runs)
            is_settled = self._update(blocks, before)
            if self._is_time_for_rare_outcomes(is_settled):
                starts = runs.states[: max(self.simulation.batch // 4, 1)]
                yield from self._try_rare_outcomes(starts, min(runs.t // 8, _LEAST_RUN), self.steps)
                self._has_tried_early = not is_settled
                self._update(blocks, before)
            if runs.t >= _LEAST_RUN:
                return

    def _is_time_for_rare_outcomes(self, is_settled: bool) -> bool:
        """Runs that may not settle within the limit try them early, and again if they do."""
        if is_settled:
            return self._rare is None or self._has_tried_early
        has_figure = bool(self.estimate.stable) and self._t >= _FIRST_BLOCK
        return self._rare is None and has_figure and self.simulation.budget.has_used(1 / 2)

    def _lengthen(self, runs: Replications) -> Generator[None, None, FloatArray]:
        """Return each run's mean in each block."""
        count = max(len(self._totals) + 3, _BLOCKS)
        for block in range(len(self._totals), count + 1):
            while runs.t < block * self._block:
                self._advance(runs, block * self._block, _BLOCKS)
                self._t = runs.t
                yield
            self._totals.append(runs.costs.copy())
        self._totals = [totals[: len(runs.states)] for totals in self._totals]
        if count == 2 * _BLOCKS:
            self._totals, self._block = self._totals[::2], 2 * self._block
        return self._sign * np.diff(self._totals, axis=0) / self._block

    def _update(self, blocks: FloatArray, before: IntArray) -> bool:
        """Return whether the runs have forgotten the start."""
        kept, t = blocks[len(blocks) // WARM_UP_SHARE :], self._t
        self.samples = kept.mean(axis=0)
        mean, width = float(self.samples.mean()), half_width(self.samples)
        alike = np.ptp(self.samples) == 0
        if alike:  # With no chance at work, a part of a cycle is the error.
            width = float(np.ptp(kept)) / 2
        last, self._distances[t] = float(blocks[-1].mean()), self._distance()
        if (rises := None if self._model.is_finite else _rises(blocks)) is None:
            is_settled = bool(t >= _LEAST_RUN and (alike or _is_settled(kept)))
            tried = bool(np.ptp(blocks) > 0) or t >= _LEAST_CONSTANT_RUN
            doubt = f"runs of {t:,} steps had not forgotten the start; {TOO_SLOW}"
            self._conclude(mean, width, is_settled and tried, "" if is_settled else doubt)
            return is_settled
        if rises[-1] * last > 0 and self._has_run_away(rises[-1] / rises[0], before):
            self.estimate = unstable(last, self.steps)
        else:
            trend = "rising" if rises[-1] > 0 else "falling"
            payoff = self._model.payoff if self.simulation.cost is None else "cost"
            self.estimate = undecided(
                self.steps,
                f"the {payoff} per step was {last:.4g} and still {trend} after {t:,} steps; "
                "raise time_limit or max_steps, or start from a more typical state",
            )
        return False

    def _distance(self) -> float:
        model = self._model
        distances = np.abs(self._runs.states - model.start)
        if model.box is not None:
            distances = distances[:, (model.box.upper >= UNBOUNDED) & ~model.free_axes]
        return float(distances.max(axis=1, initial=0).mean())

    def _has_run_away(self, acceleration: float, before: IntArray) -> bool:
        """`acceleration` is 4 for a cost that grows like t, and 2 for one that grows like √t."""
        model, t, sizes = self._model, self._t, np.abs(self._runs.states)
        changes = sizes.mean(axis=0) - np.abs(model.start)
        if (is_falling(np.abs(before[: len(sizes)]), sizes) & (changes < 0)).any():
            return False
        if changes[changes > 0].sum() < -_GROWN_PER_DRAINED * changes[changes < 0].sum():
            return False
        earlier = max(each for each in self._distances if each <= t // _SPAN)
        if self._distances[t] <= _LEAST_SPREAD * self._distances[earlier]:
            return False
        far = self._distances[t] >= (
            _FAR_WHEN_UNKNOWN if model.box is None else _FAR_WHEN_UNBOUNDED
        )
        if acceleration > 3 and (far or t >= _LINEAR_GROWTH_STEPS):
            return True
        return acceleration > 1 and t >= _ANY_GROWTH_STEPS


def _rises(blocks: FloatArray) -> FloatArray | None:
    """The changes in cost over the last three doublings of time, if all clearly go one way."""
    count = len(blocks)
    windows = [blocks[count >> k + 1 : count >> k].mean(axis=0) for k in (3, 2, 1, 0)]
    changes = np.diff(windows, axis=0)
    rises: FloatArray = changes.mean(axis=1)
    noise = np.array([half_width(change) for change in changes]) + 1e-9 * np.abs(blocks).max()
    return rises if (rises > noise).all() or (rises < -noise).all() else None


def _is_settled(blocks: FloatArray) -> bool:
    """Whether the blocks show no trend, and are long beside the chain's memory."""
    half = len(blocks) // 2
    trend = blocks[half:].mean(axis=0) - blocks[:half].mean(axis=0)
    if abs(trend.mean()) > 1.5 * half_width(trend) + 1e-9 * np.abs(blocks).max():
        return False
    noise = blocks - blocks.mean(axis=1, keepdims=True)
    spread = np.mean(noise**2)
    return bool(np.mean(noise[1:] * noise[:-1]) <= _MOST_CORRELATION * spread)
