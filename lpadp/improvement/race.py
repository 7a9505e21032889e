"""Entrants, and the record of the duels between them."""

import math
from dataclasses import dataclass, field

from lpadp.improvement.trial import Course, Trial, Verdict, duel
from lpadp.mdp.policy import AnyPolicy, ValueFunction


@dataclass(frozen=True, eq=False)
class Entrant:
    name: str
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
            self.trial(challenger).figures(1)
            return Verdict(-math.inf, 0.0)
        return duel(self.trial(challenger), self.trial(holder), self.most_pieces)

    def figure(self, entrant: Entrant) -> float:
        """The entrant's cost or reward under the criterion, from what has been simulated."""
        model = self.course.model
        steps = 1 if model.discount == 1 else 1 / (1 - model.discount)
        return model.sign * steps * float(self.trial(entrant).figures().mean())

    def keep_only(self, *entrants: Entrant | None) -> None:
        self._trials = {e: trial for e, trial in self._trials.items() if e in entrants}
