"""Quick comparisons of policies, with most of the simulation's noise taken out.

For any function V, the residual cost + discount × E V(x′) − V(x) has a known relation to the
policy's cost: its long-run mean is the average cost, and its discounted sum is the discounted
cost less V(start). The nearer V is to the policy's own value function, the less the residual
varies (Henderson and Glynn's approximating martingale). So a trial fits that function, its
*critic*, by least-squares temporal differences, and averages residuals in place of costs.

These figures only choose among policies. They are never reported as a policy's cost.
"""

import math
from dataclasses import dataclass

import numpy as np

from lpadp.alp.rows import BellmanRows
from lpadp.improvement.equations import projected, tested
from lpadp.mdp.lookahead import look_ahead
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy, CompiledPolicy, PolicyWithMemory, ValueFunction
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget
from lpadp.simulation.replications import Replications
from lpadp.simulation.samplers import observe
from lpadp.simulation.shared_runs import Simulation
from lpadp.simulation.workers import Workers

RUNS = 32
LOOKS = 512
_LEAST_EPISODE_LOOKS = 64
_KEPT_PIECES, _SAMPLED_PIECES = 4, 2
_PIECES_AT_ONCE = 8
"""On workers, for which one piece is often too little."""

_Piece = tuple[IntArray, IntArray]


def _run_by_run(states: IntArray, actions: IntArray) -> _Piece:
    return states.reshape(-1, states.shape[2]), actions.reshape(-1, actions.shape[2])


def look_at(runs: Replications, times: IntArray, budget: Budget) -> tuple[IntArray, IntArray]:
    """The states (n · looks, d) and actions of runs at rising times, run by run."""
    return observe(runs, times, budget, with_actions=True).by_run()


@dataclass(frozen=True)
class Course:
    """What trials share. Those on one course have common random numbers."""

    rows: BellmanRows
    """For the critics."""
    spacing: int
    """The mean number of steps between looks at a run."""
    seed: int
    purpose: str
    budget: Budget
    workers: Workers | None = None
    looks: int = LOOKS
    """At each run, in one piece."""

    @property
    def model(self) -> Model:
        return self.rows.model


@dataclass(frozen=True)
class Reading:
    """What a trial shows after some pieces. Figures are costs per step, one for each run."""

    costs: FloatArray
    figures: FloatArray
    """With less noise than the costs, unless the critic is of no use."""
    critic: ValueFunction

    @staticmethod
    def of(costs: FloatArray, residuals: FloatArray, critic: ValueFunction) -> "Reading":
        if not residuals.std() < costs.std():
            return Reading(costs, costs, critic)
        # Residuals say nothing of runs that drift away, so the costs must bear them out.
        deviation = 1.5 * np.median(np.abs(costs - np.median(costs)))
        doubt = costs.mean() - residuals.mean() - 4 * deviation / math.sqrt(RUNS)
        return Reading(costs, residuals + max(doubt, 0.0), critic)


class Trial:
    """One policy's runs, which grow by equal pieces. A reading never changes once it is taken."""

    def __init__(self, course: Course, policy: AnyPolicy) -> None:
        self.course, self.policy = course, policy
        self._rng = generator(course.seed, course.purpose)
        self._simulation = Simulation(course.model, policy, workers=course.workers)
        self._runs: Replications | None = None
        self._sums = np.zeros((course.rows.count + 1,) * 2)
        self._kept: list[_Piece] = []
        self._pieces: list[FloatArray] = []
        """For each piece, every run's mean cost and mean residual."""
        self._readings: list[Reading] = []

    @property
    def remembers(self) -> bool:
        model, policy = self.course.model, self.policy
        if isinstance(policy, CompiledPolicy):
            return bool(policy.memory(model.start[None], np.random.default_rng(0)).size)
        return isinstance(policy, PolicyWithMemory)

    def reading(self, pieces: int = 1) -> Reading:
        at_once = 1 if self._simulation.workers is None else _PIECES_AT_ONCE
        while missing := max(pieces - len(self._readings), 0):
            is_long = self.course.rows.has_gain
            for piece in self._long_runs(min(missing, at_once)) if is_long else [self._episodes()]:
                self._add(piece)
        return self._readings[pieces - 1]

    def latest(self) -> Reading:
        return self.reading(max(len(self._readings), 1))

    def visits(self, pieces: int = _SAMPLED_PIECES) -> tuple[IntArray, IntArray]:
        """A sample of the states visited, with their actions."""
        self.reading(pieces := min(pieces, _KEPT_PIECES))
        states, actions = map(np.concatenate, zip(*self._kept[:pieces], strict=True))
        return states, actions

    def _add(self, piece: _Piece) -> None:
        rows, count = self.course.rows, len(self._pieces) + 1
        if count & (count - 1) == 0 or count % 8 == 0:
            self._sums = self._sums + tested(rows, *piece, self.course.spacing, self.course.budget)
            critic: ValueFunction = rows.value(projected(self._sums))
            if count <= 2 * _KEPT_PIECES:  # The first critics are rough, so judge again.
                self._pieces[: len(self._kept)] = [self._means(critic, *k) for k in self._kept]
        else:
            critic = self._readings[-1].critic
        self._pieces.append(self._means(critic, *piece))
        costs, residuals = np.mean(self._pieces, axis=0)
        self._readings.append(Reading.of(costs, residuals, critic))
        if count <= _KEPT_PIECES:
            self._kept.append(piece)

    def _means(self, value: ValueFunction, states: IntArray, actions: IntArray) -> FloatArray:
        model, discount = self.course.model, self.course.rows.discount
        ahead = look_ahead(model, value, states, discount, actions)
        start = model.sign * value(model.start[None])[0]
        change = discount * ahead.drift + (1 - discount) * (start - ahead.value)
        both = np.stack([ahead.cost, ahead.cost + change])
        return np.asarray(both.reshape(2, RUNS, -1).mean(axis=2))

    def _long_runs(self, count: int) -> list[_Piece]:
        course, warm_up = self.course, 0
        if self._runs is None:
            self._runs = self._simulation.start(self._rng, RUNS)
            warm_up = course.looks * course.spacing
        # Uneven gaps, so that a periodic chain shows all its phases.
        gaps = [self._rng.integers(1, 2 * course.spacing, course.looks) for _ in range(count)]
        seen = observe(
            self._runs, self._runs.t + warm_up + np.cumsum(gaps), course.budget, with_actions=True
        )[:2]
        states, actions = (np.split(array, count, axis=1) for array in seen)
        return list(map(_run_by_run, states, actions))

    def _episodes(self) -> _Piece:
        """Looks at geometric times, stratified, stand for the discounted sum."""
        course, discount = self.course, self.course.rows.discount
        looks = min(_LEAST_EPISODE_LOOKS, course.looks)
        while looks < course.looks and looks * course.spacing * (1 - discount) < 1:
            looks *= 2
        left = 1 - (np.arange(looks) + self._rng.random(looks)) / looks
        times = (np.log(left) / math.log(max(discount, 1e-300))).astype(np.int64)
        runs = self._simulation.start(self._rng, RUNS * course.looks // looks)
        return look_at(runs, times, course.budget)


@dataclass(frozen=True)
class Verdict:
    """How much more a challenger costs than the holder, with the standard error."""

    excess: float
    error: float

    @staticmethod
    def of(differences: FloatArray) -> "Verdict":
        error = differences.std(ddof=1) / math.sqrt(len(differences))
        return Verdict(float(differences.mean()), float(error))

    def plus(self, cost: float) -> "Verdict":
        return Verdict(self.excess + cost, self.error)

    def wins(self, errors: float = 0.5) -> bool:
        return self.excess < -errors * self.error


def duel(challenger: Trial, holder: Trial, most_pieces: int) -> Verdict:
    """Double both trials until the result is plain, or a win has become unlikely."""
    pieces = 1
    while True:
        ours, theirs = challenger.reading(pieces), holder.reading(pieces)
        # Where a critic fails, common random numbers cancel more between the plain costs.
        verdict = min(
            Verdict.of(ours.figures - theirs.figures),
            Verdict.of(ours.costs - theirs.costs),
            key=lambda each: each.error,
        )
        hopeless = not verdict.excess < verdict.error * (1.5 if pieces == 1 else 0.5)
        if hopeless or pieces >= most_pieces or (pieces > 1 and verdict.wins(4)):
            return verdict
        pieces *= 2
