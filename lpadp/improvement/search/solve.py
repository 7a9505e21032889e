"""The search for a better policy, as a method."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, cast

from numpy.typing import ArrayLike

from lpadp.improvement.search.race import Entrant
from lpadp.improvement.search.schedule import Search
from lpadp.improvement.simple_rules import myopic, plain_rules
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy, Policy
from lpadp.mdp.solution import Attempt, Solution
from lpadp.mdp.state_index import StateIndex, state_numbers
from lpadp.mdp.storing import Given, Stored
from lpadp.runtime.arrays import FloatArray
from lpadp.runtime.errors import InputError, SolveError, positive_number, whole_number
from lpadp.runtime.executors import AnyExecutor
from lpadp.runtime.time_limits import Budget, OutOfTime, ProgressCallback, Status, Trace, stoppable


def heuristic_entrants(model: Model) -> list[Entrant]:
    return [
        Entrant(name, "heuristics", policy, None, f"model.heuristics()[{name!r}]")
        for name, policy in model.heuristics().items()
    ]


def starting_policies(model: Model) -> list[Entrant]:
    """The model's heuristics or, where it has none, the random and the myopic policy."""
    return heuristic_entrants(model) or plain_rules(model, "improvement")[::-1]


def until_stopped(work: Callable[[], None]) -> Status:
    """Do the work until it ends, its time is up, or Ctrl-C."""
    try:
        work()
    except OutOfTime:
        return "time_limit"
    except KeyboardInterrupt:
        return "interrupted"
    return "solved"


class NoValue:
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
    model: Model,
    winner: Entrant,
    attempts: Sequence[Attempt],
    status: Status,
    budget: Budget,
    own: Solution | None = None,
) -> Solution:
    """The result of a race. It is the winner's `own` solution, where it has one."""
    if own is None:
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
        repeat=winner.repeat,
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
    start: Mapping[str, AnyPolicy | Solution] | AnyPolicy | Solution | None = None,
    *,
    candidate: int | None = None,
    scale: float | None = None,
    time_limit: float | None = None,
    seed: int = 0,
    executor: "AnyExecutor | None" = None,
    progress: ProgressCallback | None = None,
) -> Solution:
    """Improve on the best of the `start` policies, which are the model's heuristics by default.

    `candidate` returns the search's candidate with that number, whether or not it is the best.
    `scale` is the share of the usual samples to begin with. By default it suits the model's speed.
    """
    budget = Budget(time_limit, progress)
    wanted = None if candidate is None else whole_number("candidate", candidate)
    starts = heuristic_entrants(model) if start is None else _given(start)
    search = Search(
        model,
        starts,
        seed,
        budget,
        start_argument=None if start is None else "start",
        executor=executor,
        scale=None if scale is None else min(max(positive_number("scale", scale), 1 / 64), 1),
        trivial_route="improvement" if start is None else None,
    )
    chosen: list[Entrant] = []

    def work() -> None:
        search.begin()
        for fitted in search.candidates():
            if search.count == wanted:
                return chosen.append(fitted)
            if wanted is None and search.has_done_enough:
                return
        if wanted is not None:
            raise InputError(f"the search ends after {search.count} candidates, before {wanted}")

    status = until_stopped(work)
    winner = next(iter(chosen), None) or search.winner() or next(iter(starts), None)
    found = solution_of(model, winner or myopic(model), search.attempts, status, budget)
    return short_of_time(found, budget, search.count > 0)


def _given(start: Mapping[str, AnyPolicy | Solution] | AnyPolicy | Solution) -> list[Entrant]:
    named = start if isinstance(start, Mapping) else {"the start": start}
    if not named:
        raise InputError("start holds no policy")
    return [
        Entrant(str(name), "improvement", each.policy, each.value, "the policy given as start")
        if isinstance(each, Solution)
        else Entrant(str(name), "improvement", each, None, "the policy given as start")
        for name, each in named.items()
    ]
