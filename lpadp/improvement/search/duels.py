"""Duels between two policies, with most of the simulation's noise taken out.

For any function V, the residual cost + discount × E V(x′) − V(x) has a known relation to the
policy's cost: its long-run mean is the average cost, and its discounted sum is the discounted
cost less V(start). The nearer V is to the policy's own value function, the less the residual
varies (Henderson and Glynn's approximating martingale). So that function, the policy's *critic*, is
fitted by least-squares temporal differences, and residuals are averaged in place of costs.
"""

import functools
import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from lpadp.alp.rows import BellmanRows
from lpadp.improvement.bellman import projected, tested
from lpadp.improvement.hints import bases_from, hints_for
from lpadp.mdp.lookahead import look_ahead
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy, ValueFunction
from lpadp.mdp.residuals import residuals_of
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import InputError
from lpadp.runtime.time_limits import Budget
from lpadp.simulation.choosing import Candidate, Difference
from lpadp.simulation.contests import Contest
from lpadp.simulation.policies import RandomPolicy
from lpadp.simulation.replications import Observations, Replications
from lpadp.simulation.samplers import observe, spaced_times

SLOW_MODEL_SECONDS = 90.0
"""With no time limit, how long a search may take on a model whose functions are slow."""
_USUAL_STATES = 500_000
"""About how many states a first stage meets at full scale."""
_LEAST_SCALE = 1 / 64
_RUNS = 32
_OBSERVATIONS, _LEAST_PER_EPISODE = 512, 64
_FIRST_BATCHES, _MOST_BATCHES = 4, 256
_KEPT_BATCHES = 4
_BATCHES_AT_ONCE = 8
"""On workers, for which one batch is often too little."""

_Batch = tuple[IntArray, IntArray]
"""Observed states and their actions, run by run."""


def require_endless(model: Model) -> None:
    if model.criterion.kind not in ("average", "discounted"):
        raise InputError(
            f"this method takes discounted and average costs, not costs {model.criterion}"
        )


@dataclass(frozen=True)
class SearchStage:
    """A part of a search. Each has fresh random numbers, so that luck does not last."""

    number: int = 0
    scale: float = 1.0
    """The share of the usual samples and runs."""

    @staticmethod
    def first(model: Model, budget: Budget) -> "SearchStage":
        """At the scale that a slow model leaves time for: 1, ½, ¼, …"""
        seconds = SLOW_MODEL_SECONDS if budget.is_unlimited else budget.limit
        share = seconds / max(_USUAL_STATES * model.seconds_per_state(), seconds)
        return SearchStage(0, max(2.0 ** math.floor(math.log2(share)), _LEAST_SCALE))

    def next(self) -> "SearchStage":
        return SearchStage(self.number + 1, min(2 * self.scale, 1.0))

    @property
    def most_batches(self) -> int:
        """The length of the longest duel."""
        return min(_FIRST_BATCHES << self.number, _MOST_BATCHES)

    @property
    def observations(self) -> int:
        """Of each run, in one batch."""
        return int(_OBSERVATIONS * self.scale)


def first_visits(
    contest: Contest, policy: AnyPolicy, stage: SearchStage, rng: np.random.Generator
) -> IntArray:
    """A few states from short runs, from which to plan the first duels."""
    times = 3 * np.arange(max(int(128 * stage.scale), 4))
    return states_at(Replications(contest.model, policy, rng, _RUNS), times, contest.budget)


def states_at(runs: Replications, times: IntArray, budget: Budget) -> IntArray:
    """Run by run. Asking for the actions too keeps to the kernel that the duels have compiled."""
    return observe(runs, times, budget, with_actions=True).by_run()[0]


def _spacing(model: Model, visits: IntArray, count: int, rng: np.random.Generator) -> int:
    """About the number of steps in which each coordinate changes twice."""
    states = rng.choice(visits, count)
    runs = Replications(model, RandomPolicy(model), rng, count, starts=states)
    runs.advance(1)
    changes = (runs.states != states).sum() / count
    return int(np.clip(2 * model.dimension / max(changes, 1e-9), 2, 256))


@dataclass(frozen=True)
class Reading:
    """What a policy's runs show after some batches, as a cost per step for each run."""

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
        doubt = costs.mean() - residuals.mean() - 4 * deviation / math.sqrt(_RUNS)
        return Reading(costs, residuals + max(doubt, 0.0), critic)


@dataclass
class PolicyRuns:
    """One policy's runs, which grow by equal batches. A reading never changes once it is taken.

    The runs of all policies in one stage have common random numbers.
    """

    contest: Contest
    stage: SearchStage
    rows: BellmanRows
    """For the critic."""
    spacing: int
    """The mean number of steps between two observations of a run."""
    policy: AnyPolicy

    def __post_init__(self) -> None:
        self._rng = self.contest.rng(f"improvement stage {self.stage.number}")
        self._simulation = self.contest.simulation(self.policy)
        self._runs: Replications | None = None
        self._sums = np.zeros((self.rows.count + 1,) * 2)
        self._kept: list[_Batch] = []
        self._means: list[FloatArray] = []
        """For each batch, every run's mean cost and mean residual."""
        self._readings: list[Reading] = []

    def reading(self, batches: int = 1) -> Reading:
        at_once = 1 if self._simulation.workers is None else _BATCHES_AT_ONCE
        while (missing := batches - len(self._readings)) > 0:
            count = min(missing, at_once)
            for batch in self._long_runs(count) if self.rows.has_gain else [self._episodes()]:
                self._add(batch)
        return self._readings[batches - 1]

    def latest(self) -> Reading:
        return self.reading(max(len(self._readings), 1))

    def visits(self, batches: int = 2) -> _Batch:
        """A sample of the states visited, with their actions."""
        self.reading(batches := min(batches, _KEPT_BATCHES))
        states, actions = map(np.concatenate, zip(*self._kept[:batches], strict=True))
        return states, actions

    def _add(self, batch: _Batch) -> None:
        rows, count = self.rows, len(self._means) + 1
        if count in (1, 2, 4) or count % 8 == 0:
            self._sums = self._sums + tested(rows, *batch, self.spacing, self.contest.budget)
            critic: ValueFunction = rows.value(projected(self._sums))
            if count <= 2 * _KEPT_BATCHES:  # The first critics are rough, so judge again.
                self._means[: len(self._kept)] = [self._judge(critic, *k) for k in self._kept]
        else:
            critic = self._readings[-1].critic
        self._means.append(self._judge(critic, *batch))
        costs, residuals = np.mean(self._means, axis=0)
        self._readings.append(Reading.of(costs, residuals, critic))
        if count <= _KEPT_BATCHES:
            self._kept.append(batch)

    def _judge(self, critic: ValueFunction, states: IntArray, actions: IntArray) -> FloatArray:
        """Each run's mean cost, and its mean residual on the scale of a cost per step."""
        model, discount = self.rows.model, self.rows.discount
        ahead = look_ahead(model, critic, states, discount, actions)
        start = model.sign * critic(model.start[None])[0]
        both = np.stack([ahead.cost, residuals_of(ahead, discount) + (1 - discount) * start])
        return np.asarray(both.reshape(2, _RUNS, -1).mean(axis=2))

    def _long_runs(self, count: int) -> list[_Batch]:
        observations, budget, warm_up = self.stage.observations, self.contest.budget, 0
        if self._runs is None:
            self._runs = self._simulation.start(self._rng, _RUNS)
            warm_up = observations * self.spacing
        times = spaced_times(self.spacing, count * observations, self._rng)
        seen = observe(self._runs, self._runs.t + warm_up + times, budget, with_actions=True)
        parts = (np.split(array, count, axis=1) for array in seen)
        return [each.by_run() for each in map(Observations, *parts)]

    def _episodes(self) -> _Batch:
        """Observations at geometric times, stratified, stand for the discounted sum."""
        observations, discount = self.stage.observations, self.rows.discount
        count = min(_LEAST_PER_EPISODE, observations)
        while count < observations and count * self.spacing * (1 - discount) < 1:
            count *= 2
        left = 1 - (np.arange(count) + self._rng.random(count)) / count
        times = (np.log(left) / math.log(max(discount, 1e-300))).astype(np.int64)
        runs = self._simulation.start(self._rng, _RUNS * observations // count)
        return observe(runs, times, self.contest.budget, with_actions=True).by_run()


def duel(challenger: PolicyRuns, incumbent: PolicyRuns, most_batches: int) -> Difference:
    """Double the runs of both until the result is plain, or a win has become unlikely."""
    batches = 1
    while True:
        ours, theirs = challenger.reading(batches), incumbent.reading(batches)
        # Where a critic fails, common random numbers cancel more between the plain costs.
        excess = min(
            Difference.between(ours.figures, theirs.figures),
            Difference.between(ours.costs, theirs.costs),
            key=lambda each: each.error,
        )
        has_hope = excess.mean < excess.error * (1.5 if batches == 1 else 0.5)
        if not has_hope or batches >= most_batches or (batches > 1 and excess.is_gain(4)):
            return excess
        batches *= 2


class Duels:
    """One stage's duels, planned from some `visits`. Each policy is simulated only once."""

    def __init__(self, contest: Contest, stage: SearchStage, visits: IntArray) -> None:
        self.contest, self.stage, self._risks, model = contest, stage, contest.risks, contest.model
        self.bases = hints_for(model).bases or bases_from(visits)
        """Ever richer ones. The critics use the first."""
        rng = contest.rng(f"spacing in improvement stage {stage.number}")
        self.spacing = _spacing(model, visits, int(1024 * stage.scale), rng)
        rows = BellmanRows(model, self.bases[0], model.criterion)
        self._new_runs = functools.partial(PolicyRuns, contest, stage, rows, self.spacing)
        self._runs = WeakKeyDictionary[Candidate, PolicyRuns]()
        self._steps = 1 if model.discount == 1 else 1 / (1 - model.discount)
        """Turns a cost per step into the criterion's figure."""

    def runs(self, candidate: Candidate) -> PolicyRuns:
        """They are large, and go when the candidate does."""
        if candidate not in self._runs:
            self._runs[candidate] = self._new_runs(candidate.policy)
        return self._runs[candidate]

    def beats(
        self, challenger: Candidate, incumbent: Candidate | None, errors: float = 0.5
    ) -> bool:
        """Whether it wins by so many standard errors. With no incumbent, it need only be run."""
        if incumbent is None:
            self.runs(challenger).reading()
            return True
        return self._excess(challenger, incumbent).is_gain(errors)

    def lag(self, challenger: Candidate, incumbent: Candidate, base: Candidate) -> float:
        """How much more the challenger costs than the incumbent, as a share of `base`'s cost."""
        size = abs(float(self.runs(base).reading().figures.mean()))
        return self._excess(challenger, incumbent).mean / (size or 1.0)

    def figure(self, candidate: Candidate) -> float:
        """Its cost or reward under the criterion, from what has been simulated."""
        missed = self._missed(candidate) if candidate in self._risks else 0.0
        return self.contest.model.sign * (self._cost(candidate) + self._steps * missed)

    def _excess(self, challenger: Candidate, incumbent: Candidate) -> Difference:
        """A rare cost cannot turn a loss into a win, so a loser's are seldom looked for."""
        excess = duel(self.runs(challenger), self.runs(incumbent), self.stage.most_batches)
        excess = excess.plus(-self._missed(incumbent))
        is_due = excess.is_gain(0.5) or challenger in self._risks
        if is_due or self._risks.may_be_gains(self._cost(incumbent)):
            return excess.plus(self._missed(challenger))
        return excess

    def _cost(self, candidate: Candidate) -> float:
        return self._steps * float(self.runs(candidate).latest().figures.mean())

    def _missed(self, candidate: Candidate) -> float:
        """The cost per step of the rare outcomes that a duel may not have observed."""
        self._risks.look_for(candidate, self._cost(candidate))
        exposure = 2 * _RUNS * self.stage.observations / self._steps
        return self._risks.missed(candidate, exposure) / self._steps
