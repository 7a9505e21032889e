"""The rules that anyone would try first. A solve must do no worse than these."""

import contextlib
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp.model import Model
from lpadp.mdp.policy import CompiledPolicy
from lpadp.mdp.records import NONE, Dynamics, Rule
from lpadp.mdp.storing import Stored
from lpadp.runtime.arrays import IntArray
from lpadp.runtime.compiled import Record, record
from lpadp.runtime.errors import InputError, ModelError
from lpadp.runtime.noise import generator
from lpadp.simulation.choosing import Candidate
from lpadp.simulation.policies import RandomPolicy, greedy, zero_value
from lpadp.simulation.replications import Replications

_MOST_FIXED_ACTIONS = 12
_RUNS, _STEPS, _DRAWS = 2, 4, 32
"""Actions are gathered by so many draws in each state of a few short random runs."""


@record(Rule)
class _Nearest(NamedTuple):
    action: IntArray

    def choose(
        self, dynamics: Dynamics, state: IntArray, t: int, memory: IntArray, part: int
    ) -> int:
        width = len(self.action) // dynamics.parts()
        first, end = dynamics.options(state, part)
        best, least = NONE, 0
        for option in range(first, end):
            if dynamics.available(state, option):
                distance = 0
                for entry in range(width):
                    label = dynamics.label(state, option, entry)
                    distance += abs(label - self.action[part * width + entry])
                if best == NONE or distance < least:
                    best, least = option, distance
        return best


class FixedPolicy(CompiledPolicy):
    """Always takes one action or, where that is not available, the first of those nearest to it."""

    saved_as = "policy/fixed"

    def __init__(self, model: Model, action: ArrayLike) -> None:
        self.model = model
        self.action = np.array(action, np.int64).reshape(model.action_size)

    def compiled(self) -> Record:
        return _Nearest(self.action)

    def decide(self, states: IntArray, memory: IntArray, t: int) -> IntArray:
        if self.model.has_dynamics:
            return super().decide(states, memory, t)
        choices = self.model.list_choices(states, t)
        order = np.lexsort((np.abs(choices.labels - self.action).sum(axis=1), choices.owners))
        return choices.labels[order[np.searchsorted(choices.owners, np.arange(len(states)))]]

    def stored(self) -> dict[str, Any]:
        return {"model": self.model, "action": self.action}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        return cls(stored.model, stored.integers("action", [stored.model.action_size]))

    def __repr__(self) -> str:
        return f"<policy that always takes {self.model.action_name(self.action)}, or the nearest>"


def heuristic_rules(model: Model) -> list[Candidate]:
    return [Candidate(name, "heuristics", policy) for name, policy in model.heuristics().items()]


def myopic(model: Model, route: str = "improvement") -> Candidate:
    return Candidate("myopic", route, greedy(model, zero_value(model)))


def _usual_actions(model: Model) -> IntArray:
    """Zero, and a spread of the actions near the start. They are the same for every seed."""
    rng, found = generator(0, "usual actions"), []
    runs = Replications(model, RandomPolicy(model), rng, _RUNS)
    for t in range(min(_STEPS, model.horizon or _STEPS)):
        runs.run_to(t)
        found.append(model.random_actions(np.repeat(runs.states, _DRAWS, axis=0), rng, t))
    actions = np.unique(np.concatenate(found), axis=0)
    spread = np.linspace(0, len(actions) - 1, _MOST_FIXED_ACTIONS).round().astype(np.int64)
    others = actions[np.unique(spread)]
    return np.vstack([0 * actions[0], others[others.any(axis=1)]])


def trivial_rules(model: Model, route: str) -> list[Candidate]:
    """Fixed actions, and the random and the myopic policy, with the quickest to simulate first."""
    try:
        actions = _usual_actions(model) if model.lists_actions else ()
    except ModelError:
        raise
    except InputError:  # The menu is too long, and every one of these rules needs it.
        return []
    rules = [
        Candidate(f"always {model.action_name(action)}", route, FixedPolicy(model, action))
        for action in actions
    ]
    rules.append(Candidate("random", route, RandomPolicy(model)))
    with contextlib.suppress(InputError):  # Some models can take no decision without a fit.
        rules.append(myopic(model, route))
    return rules
