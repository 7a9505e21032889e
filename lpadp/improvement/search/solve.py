"""The search for a better policy as a method, and the solution that any race ends in."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, cast

from numpy.typing import ArrayLike

from lpadp.improvement.search.race import SearchRace
from lpadp.improvement.simple_rules import heuristic_rules, myopic
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.policy import AnyPolicy, Policy
from lpadp.mdp.solution import Attempt, Solution
from lpadp.mdp.state_index import StateIndex, state_numbers
from lpadp.mdp.storing import Given, Stored
from lpadp.runtime.arrays import FloatArray
from lpadp.runtime.errors import InputError, SolveError
from lpadp.runtime.executors import AnyExecutor
from lpadp.runtime.time_limits import (
    Budget,
    ProgressCallback,
    Status,
    Trace,
    stoppable,
    until_stopped,
)
from lpadp.runtime.workers import workers_for
from lpadp.simulation.choosing import Candidate
from lpadp.simulation.contests import Contest

Start = AnyPolicy | Solution


class NoValue:
    """Stands for the value function of a policy that has none."""

    saved_as = "value/none"

    def __call__(self, states: ArrayLike, t: int = 0) -> FloatArray:
        raise SolveError("the policy is a heuristic, and no value function was fitted to it")

    def stored(self) -> dict[str, Any]:
        return {}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        return cls()


no_value = NoValue()


class PolicyCost:
    """A policy's exact values, on a finite model. They are found when first needed."""

    saved_as = "value/of-policy"
    is_deferred = True

    def __init__(self, model: Model, policy: AnyPolicy) -> None:
        self.model, self._policy = model, policy

    @functools.cached_property
    def _exact(self) -> tuple[StateIndex, FloatArray]:
        from lpadp.exact.evaluate import evaluate_exact

        found = evaluate_exact(self.model, self._policy)
        return StateIndex.of(found.states), found.values

    def __call__(self, states: ArrayLike, t: int = 0) -> FloatArray:
        batch = self.model.as_states(states)
        if (t == 0 or self.model.horizon is None) and self.model.is_finite:
            with contextlib.suppress(InputError):
                index, table = self._exact
                if (numbers := state_numbers(index, batch)).min(initial=0) >= 0:
                    return table[numbers]
        return no_value(states, t)

    def stored(self) -> dict[str, Any]:
        return {"model": self.model, "policy": Given(self._policy, "policy")}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        return cls(stored.model, stored.function("policy", "policy"))


def solution_of(
    model: Model, winner: Candidate, attempts: Sequence[Attempt], status: Status, budget: Budget
) -> Solution:
    """The result of a race. It is the winner's own solution, where it has one for this model."""
    own = winner.solution
    if own is None or own.model is not model:
        own = Solution(
            model=model,
            method=winner.route,
            status=status,
            value=(value := winner.value or PolicyCost(model, winner.policy)),
            policy=cast(Policy, winner.policy),
            seconds=0.0,
            iterations=len(attempts),
            weights=getattr(value, "weights", None),
        )
    leaders = ((each.seconds, each.figure) for each in attempts if each.led)
    return replace(
        own,
        # An exact solve that did not finish is no optimum for having won.
        status=own.status if status == "solved" and own.method == "exact" else status,
        seconds=budget.elapsed,
        winner=winner.name,
        attempts=tuple(attempts),
        history=Trace.of("rough figure of each leader", leaders) or own.history,
    )


def short_of_time(solution: Solution, budget: Budget, has_tried: bool) -> Solution:
    """With a note, if time ran out before any policy was measured, or any but the given rules."""
    if not (budget.spent or solution.status == "time_limit") or (has_tried and solution.attempts):
        return solution
    what = "try anything but simple rules" if solution.attempts else "measure any policy"
    note = budget.too_short(solution.model.is_compiled, what)
    return replace(solution, notes=(note, *solution.notes))


@stoppable
def improve(
    model: Model,
    start: Mapping[str, Start] | Start | None = None,
    *,
    time_limit: float | None = None,
    seed: int = 0,
    executor: "AnyExecutor | None" = None,
    progress: ProgressCallback | None = None,
) -> Solution:
    """Improve on the best of the `start` policies, which are the model's heuristics by default."""
    budget = Budget(time_limit, progress)
    require_model(model)
    contest = Contest(model, seed, budget, workers_for(executor, model, budget))
    starts = heuristic_rules(model) if start is None else _given(start)
    race = SearchRace(contest, starts, trivial_route="improvement" if start is None else None)
    with until_stopped() as ending:
        race.run()
    winner = race.winner() or next(iter(starts), None) or myopic(model)
    found = solution_of(model, winner, race.attempts, ending.status, budget)
    return short_of_time(found, budget, race.has_searched)


def _given(start: Mapping[str, Start] | Start) -> list[Candidate]:
    named = start if isinstance(start, Mapping) else {"the start": start}
    if not named:
        raise InputError("start holds no policy")
    return [
        Candidate(str(name), "improvement", each.policy, each.value)
        if isinstance(each, Solution)
        else Candidate(str(name), "improvement", each)
        for name, each in named.items()
    ]
