"""Discounted, total and finite-horizon costs, from independent episodes."""

import math
from collections.abc import Generator, Iterator

import numpy as np

from lpadp.mdp.arrays import FloatArray
from lpadp.mdp.transitions import free_stays, transitions
from lpadp.simulation.estimate import Estimate, half_width, undecided, unstable
from lpadp.simulation.replications import Replications
from lpadp.simulation.shared import Simulation

_FIRST_BATCH, _LARGEST_BATCH = 512, 16_384
_LEAST_EPISODES_IF_ALIKE = 8_192
"""Episodes that all cost the same may yet have rare exceptions."""
_STAGE_WEIGHT = 1 / 16
"""A discounted episode runs in stages, over each of which the discount falls by this factor."""
_LEAST_STAGES = 3
_STALLED_STEPS = 1 << 18


class Episodes:
    def __init__(self, simulation: Simulation, rng: np.random.Generator, precision: float) -> None:
        self._model, self._cost = simulation.model, simulation.cost
        self._sign = self._model.sign if self._cost is None else 1.0
        self._simulation, self._rng, self.precision = simulation, rng, precision
        self._tail = 0.0
        """An allowance for the discounted cost after the episodes' end."""
        self.steps = 0
        self.samples = np.zeros(0)
        """Each episode's figure, in the user's sense."""
        self.estimate = undecided(0)

    @property
    def length(self) -> int:
        """Runs of equal length have used the same random numbers."""
        return len(self.samples)

    def extend(self) -> Iterator[None]:
        """Add a batch of episodes and update the estimate, yielding often."""
        model = self._model
        count = min(max(self.length, _FIRST_BATCH), _LARGEST_BATCH)
        runs = self._simulation.start(self._rng, count, model.discount)
        final: FloatArray | float = 0.0
        if model.horizon is not None:
            yield from self._run(runs, model.horizon)
            if self._cost is None:
                final = model.discount**model.horizon * model.terminal(runs.states)
        elif model.discount < 1:
            yield from self._run_discounted(runs)
        elif growth := (yield from self._run_to_the_end(runs)):
            self.estimate = unstable(self._sign * growth, self.steps)
            return
        self.samples = np.concatenate([self.samples, self._sign * runs.costs + final])
        alike = np.ptp(self.samples) == 0
        mean = float(self.samples[0] if alike else self.samples.mean())
        width = self._tail + (0.0 if alike else half_width(self.samples))
        tried = not alike or self.length >= _LEAST_EPISODES_IF_ALIKE
        done = tried and width <= self.precision * abs(mean)
        self.estimate = Estimate(mean, width, True, bool(done), self.steps)

    def _run(self, runs: Replications, until: int) -> Iterator[None]:
        while (before := runs.t) < until:
            runs.advance(until)
            self.steps += (runs.t - before) * len(runs.states)
            yield

    def _run_discounted(self, runs: Replications) -> Iterator[None]:
        """Until the last stage adds next to nothing. What follows is about 1/15 of that."""
        discount = self._model.discount
        stage = math.ceil(math.log(_STAGE_WEIGHT) / math.log(discount)) if discount else 1
        yield from self._run(runs, (_LEAST_STAGES - 1) * stage)
        while True:
            before = runs.costs.copy()
            yield from self._run(runs, runs.t + stage)
            added, total = abs(float((runs.costs - before).mean())), np.abs(runs.costs).mean()
            # After a stage with no cost at all, a large one may still be on its way.
            if (0 < added < self.precision / 20 * total) or discount**runs.t < 1e-16:
                self._tail = max(self._tail, added / 4)
                return

    def _run_to_the_end(self, runs: Replications) -> Generator[None, None, float]:
        """Until every episode has ended. If they stop ending, return the cost that they add."""
        box = self._model.box
        patience = max(_STALLED_STEPS, 4 * box.size if box is not None and box.is_finite else 0)
        counts = [-1, -1]
        while True:
            costs, states = runs.costs.copy(), runs.states.copy()
            yield from self._run(runs, max(2 * runs.t, 32))
            last = runs.states.copy()
            ended = free_stays(transitions(self._model, last, runs.step()), last).some
            ended &= (runs.costs == costs) & (last == states).all(axis=1)
            counts.append(int(ended.sum()))
            if ended.all() or (runs.t >= patience and counts[-1] == counts[-3]):
                return float((runs.costs - costs).sum())
