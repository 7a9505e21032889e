"""Entrants, and the record of the duels between them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lpadp.alp.rows import BellmanRows
from lpadp.basis import Basis
from lpadp.improvement.bases import bases_from
from lpadp.improvement.hints import hints_for
from lpadp.improvement.risks import Risks
from lpadp.improvement.samples import look_spacing
from lpadp.improvement.search.trial import LOOKS, RUNS, Course, Trial, Verdict, duel, look_at
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy, ValueFunction
from lpadp.runtime.arrays import IntArray
from lpadp.runtime.errors import InputError
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget
from lpadp.simulation.replications import Replications
from lpadp.simulation.workers import Workers

_FIRST_PIECES, _MOST_PIECES = 4, 256
SLOW_MODEL_SECONDS = 90.0
"""With no time limit, how long a search may take on a model whose functions are slow."""
_USUAL_STATES, _LEAST_SCALE = 500_000, 1 / 64
"""About how many states a first stage meets at full scale."""


@dataclass(frozen=True, eq=False)
class Entrant:
    name: str
    route: str
    policy: AnyPolicy
    value: ValueFunction | None
    repeat: str
    """A call that gives this policy again."""


@dataclass
class Race:
    """Duels on one course's random numbers. Each policy is simulated once, however many it has."""

    course: Course
    most_pieces: int
    risks: Risks
    _trials: dict[Entrant, Trial] = field(default_factory=dict)

    def trial(self, entrant: Entrant) -> Trial:
        if entrant not in self._trials:
            self._trials[entrant] = Trial(self.course, entrant.policy)
        return self._trials[entrant]

    def verdict(self, challenger: Entrant, holder: Entrant | None) -> Verdict:
        if holder is None:
            self.trial(challenger).reading()
            return Verdict(-math.inf, 0.0)
        verdict = duel(self.trial(challenger), self.trial(holder), self.most_pieces)
        verdict = verdict.plus(-self._missed(holder))
        if (
            verdict.wins()
            or challenger in self.risks
            or self.risks.may_be_gains(self._cost(holder))
        ):
            return verdict.plus(self._missed(challenger))
        return verdict

    @property
    def _steps(self) -> float:
        discount = self.course.model.discount
        return 1 if discount == 1 else 1 / (1 - discount)

    def _cost(self, entrant: Entrant) -> float:
        return self._steps * float(self.trial(entrant).latest().figures.mean())

    def _missed(self, entrant: Entrant) -> float:
        """The cost per step of the rare outcomes that a duel's looks may not have met."""
        self.risks.look_for(entrant, entrant.policy, self._cost(entrant))
        return self.risks.missed(entrant, 2 * RUNS * self.course.looks / self._steps) / self._steps

    def figure(self, entrant: Entrant) -> float:
        """The entrant's cost or reward under the criterion, from what has been simulated."""
        missed = self._missed(entrant) if entrant in self.risks else 0.0
        return self.course.model.sign * (self._cost(entrant) + self._steps * missed)

    def relative(self, verdict: Verdict, holder: Entrant) -> float:
        """A challenger's excess, as a share of the holder's cost."""
        return verdict.excess / (abs(float(self.trial(holder).reading().figures.mean())) or 1.0)

    def keep_only(self, *entrants: Entrant | None) -> None:
        self._trials = {e: trial for e, trial in self._trials.items() if e in entrants}


def first_visits(
    model: Model, policy: AnyPolicy, rng: np.random.Generator, budget: Budget, scale: float = 1.0
) -> IntArray:
    """A few states from short runs, from which to derive a first race."""
    times = np.arange(max(int(128 * scale), 4)) * 3
    return look_at(Replications(model, policy, rng, RUNS), times, budget)[0]


def require_endless(model: Model) -> None:
    if model.criterion.kind not in ("average", "discounted"):
        raise InputError(
            f"this method takes discounted and average costs, not costs {model.criterion}"
        )


def affordable_scale(model: Model, budget: Budget) -> float:
    """The share of the usual samples and runs that a slow model leaves time for: 1, ½, ¼, …"""
    seconds = SLOW_MODEL_SECONDS if budget.is_unlimited else budget.limit
    share = seconds / max(_USUAL_STATES * model.seconds_per_state(), seconds)
    return max(2.0 ** math.floor(math.log2(share)), _LEAST_SCALE)


def race_for(
    model: Model,
    visits: IntArray,
    stage: int,
    seed: int,
    budget: Budget,
    workers: Workers | None = None,
    scale: float = 1.0,
    risks: Risks | None = None,
) -> tuple[Race, Sequence[Basis]]:
    """A stage's race, with its own random numbers and ever longer duels, and the bases to fit."""
    bases, purpose = hints_for(model).bases or bases_from(visits), f"improvement stage {stage}"
    spacing = look_spacing(model, visits, generator(seed, f"spacing in {purpose}"), scale)
    rows = BellmanRows(model, bases[0], model.criterion)
    course = Course(rows, spacing, seed, purpose, budget, workers, int(LOOKS * scale))
    most_pieces = min(_FIRST_PIECES << stage, _MOST_PIECES)
    return Race(course, most_pieces, risks or Risks(model, seed, budget)), bases
