"""Entrants, and the record of the duels between them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lpadp.alp.rows import BellmanRows
from lpadp.basis import Basis
from lpadp.improvement.bases import bases_from
from lpadp.improvement.hints import hints_for
from lpadp.improvement.samples import look_spacing
from lpadp.improvement.trial import RUNS, Course, Trial, Verdict, duel, look_at
from lpadp.mdp.arrays import IntArray
from lpadp.mdp.budget import Budget
from lpadp.mdp.errors import InputError
from lpadp.mdp.model import Model
from lpadp.mdp.noise import generator
from lpadp.mdp.policy import AnyPolicy, ValueFunction
from lpadp.mdp.workers import Workers
from lpadp.simulation.replications import Replications

_FIRST_PIECES, _MOST_PIECES = 4, 256


@dataclass(frozen=True, eq=False)
class Entrant:
    name: str
    route: str
    policy: AnyPolicy
    value: ValueFunction | None
    repeat: str
    """A call that gives this policy again."""


@dataclass(frozen=True)
class Attempt:
    """A policy that was tried. Its figure chose among policies, so it may be too good."""

    name: str
    figure: float
    """In the user's sense and units."""
    seconds: float
    led: bool = False
    """Whether it was ever the best so far."""


@dataclass
class Race:
    """Duels on one course's random numbers. Each policy is simulated once, however many it has."""

    course: Course
    most_pieces: int
    _trials: dict[Entrant, Trial] = field(default_factory=dict)

    def trial(self, entrant: Entrant) -> Trial:
        if entrant not in self._trials:
            self._trials[entrant] = Trial(self.course, entrant.policy)
        return self._trials[entrant]

    def verdict(self, challenger: Entrant, holder: Entrant | None) -> Verdict:
        if holder is None:
            self.trial(challenger).reading()
            return Verdict(-math.inf, 0.0)
        return duel(self.trial(challenger), self.trial(holder), self.most_pieces)

    def figure(self, entrant: Entrant) -> float:
        """The entrant's cost or reward under the criterion, from what has been simulated."""
        model = self.course.model
        steps = 1 if model.discount == 1 else 1 / (1 - model.discount)
        return model.sign * steps * float(self.trial(entrant).latest().figures.mean())

    def relative(self, verdict: Verdict, holder: Entrant) -> float:
        """A challenger's excess, as a share of the holder's cost."""
        return verdict.excess / (abs(float(self.trial(holder).reading().figures.mean())) or 1.0)

    def keep_only(self, *entrants: Entrant | None) -> None:
        self._trials = {e: trial for e, trial in self._trials.items() if e in entrants}


def first_visits(
    model: Model, policy: AnyPolicy, rng: np.random.Generator, budget: Budget
) -> IntArray:
    """A few states from short runs, from which to derive a first race."""
    if model.criterion.kind not in ("average", "discounted"):
        raise InputError(
            f"this method takes discounted and average costs, not costs {model.criterion}"
        )
    return look_at(Replications(model, policy, rng, RUNS), np.arange(128) * 3, budget)[0]


def race_for(
    model: Model,
    visits: IntArray,
    stage: int,
    seed: int,
    budget: Budget,
    workers: Workers | None = None,
) -> tuple[Race, Sequence[Basis]]:
    """A stage's race, with its own random numbers and ever longer duels, and the bases to fit."""
    bases, purpose = hints_for(model).bases or bases_from(visits), f"improvement stage {stage}"
    spacing = look_spacing(model, visits, generator(seed, f"spacing in {purpose}"))
    rows = BellmanRows(model, bases[0], model.criterion)
    course = Course(rows, spacing, seed, purpose, budget, workers)
    return Race(course, min(_FIRST_PIECES << stage, _MOST_PIECES)), bases
