"""Discounted, total and finite-horizon costs, from independent episodes."""

import math
from collections.abc import Generator, Iterator

import numpy as np

from lpadp.mdp.arrays import FloatArray
from lpadp.mdp.budget import working_seconds
from lpadp.mdp.events import EventModel
from lpadp.mdp.transitions import free_stays, transitions
from lpadp.simulation.estimate import NO_LIMIT, half_width, undecided, unstable
from lpadp.simulation.measurement import TOO_SLOW, Measurement, is_falling
from lpadp.simulation.replications import Replications
from lpadp.simulation.shared import Simulation

_LARGEST_BATCH = 16_384
_LEAST_EPISODES_IF_ALIKE = 8_192
"""Episodes that all cost the same may yet have rare exceptions."""
_STAGE_WEIGHT = 1 / 16
"""A discounted episode runs in stages, over each of which the discount falls by this factor."""
_LEAST_STAGES = 3
_LAST_WEIGHT, _LEAST_SCOUTS = 2.0**-64, 32
"""A few episodes run on until the discount is this small, in case a large cost comes late."""
_USUAL_STEPS = 64
_STALLED_STEPS = 1 << 18


class Episodes(Measurement):
    def __init__(
        self, simulation: Simulation, rng: np.random.Generator, precision: float, careful: bool
    ) -> None:
        super().__init__(simulation, rng, precision, careful)
        discount = self._model.discount
        self._stage = 1
        if 0 < discount < 1:
            self._stage = math.ceil(math.log(_STAGE_WEIGHT) / math.log(discount))
        self._least_steps = (_LEAST_STAGES - 1) * self._stage
        """Before the stage that may be a discounted episode's last."""
        self._tail = 0.0
        """An allowance for the discounted cost after the episodes' end."""
        self._seconds_each = 0.0
        is_linear = isinstance(self._model, EventModel) and not self._model.table.any_priced
        self._may_cost_late = careful and self._model.criterion.kind == "discounted"
        self._may_cost_late &= not is_linear or simulation.cost is not None

    @property
    def length(self) -> int:
        return len(self.samples)

    @property
    def exposure(self) -> int:
        return len(self.samples)

    @property
    def _expected_steps(self) -> int:
        """Of an episode, or 0 under total cost, where nothing is known of it."""
        is_discounted = self._model.discount < 1
        return self._model.horizon or (self._least_steps + 2 * self._stage) * is_discounted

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
        final: FloatArray | float = 0.0
        if model.horizon is not None:
            yield from self._run(runs, model.horizon)
            if self.simulation.cost is None:
                final = model.discount**model.horizon * model.terminal(runs.states)
        elif model.discount < 1:
            yield from self._run_discounted(runs)
        elif (added := (yield from self._run_to_the_end(runs))).any():
            self._give_up(self._sign * added)
            return
        self.samples = np.concatenate([self.samples, self._sign * runs.costs + final])
        count = len(runs.states)
        self._seconds_each, length = (working_seconds() - began + 1e-9) / count, runs.t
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
            runs.keep(max(len(runs.states) // 2, _LEAST_SCOUTS))
            late += (added := (yield from self._run_stage(runs)))
            if added > negligible:
                self._least_steps = runs.t
        self._tail, self._may_cost_late = max(self._tail, late), False
        return self._least_steps > least

    def _run_to_the_end(self, runs: Replications) -> Generator[None, None, FloatArray]:
        """Until every episode has ended. If they stop ending, return the costs that they add."""
        box = self._model.box or self._model.limits
        patience = max(_STALLED_STEPS, 4 * box.size if box is not None and box.is_finite else 0)
        counts = [-1, -1]
        while True:
            costs, states = runs.costs.copy(), runs.states.copy()
            yield from self._run(runs, max(2 * runs.t, 32))
            last = runs.states.copy()
            ended = free_stays(transitions(self._model, last, runs.step()), last).some
            ended &= (runs.costs == costs) & (last == states).all(axis=1)
            counts.append(int(ended.sum()))
            is_stalled = runs.t >= patience and counts[-1] == counts[-3]
            if ended.all() or (is_stalled and not is_falling(np.abs(states), np.abs(last)).any()):
                return np.asarray(runs.costs - costs)
