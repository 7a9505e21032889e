"""The search for a better policy, as a method."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

from numpy.typing import ArrayLike

from lpadp.improvement.bases import zero_value
from lpadp.improvement.race import Attempt, Entrant
from lpadp.improvement.search import Search
from lpadp.mdp.arrays import FloatArray
from lpadp.mdp.budget import Budget, OutOfTime, ProgressCallback, Trace
from lpadp.mdp.calls import stoppable
from lpadp.mdp.engines import AnyExecutor
from lpadp.mdp.errors import InputError, SolveError, whole_number
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy, Policy, heuristics_of
from lpadp.mdp.solution import Solution, Status
from lpadp.mdp.state_index import StateIndex, state_numbers
from lpadp.mdp.storing import Given, Stored
from lpadp.simulation.policies import RandomPolicy, greedy

_SHOWN = 8


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RacedSolution(Solution):
    winner: str
    repeat: str
    """A call that gives the same policy again."""
    attempts: tuple[Attempt, ...]

    def describe(self) -> list[str]:
        """The winner and the kinds of attempt, whose rough figures are no estimates to show."""
        names = dict.fromkeys(attempt.name.split(" on <")[0] for attempt in self.attempts)
        tried = [f"tried {len(self.attempts)} policies: {', '.join(list(names)[:_SHOWN])}"]
        tried = [line + ", …" * (len(names) > _SHOWN) for line in tried if names]
        return [f"chose {self.winner}", *tried, f"to repeat: {self.repeat}"]


def myopic(model: Model) -> Entrant:
    call = "lpadp.greedy(model, lambda states, t=0: 0 * states[:, 0])"
    return Entrant("myopic", "improvement", greedy(model, zero_value(model)), None, call)


def starting_policies(model: Model) -> list[Entrant]:
    """The model's heuristics or, where it has none, the myopic and the random policy."""
    return [
        Entrant(name, "heuristics", policy, None, f"model.heuristics()[{name!r}]")
        for name, policy in heuristics_of(model).items()
    ] or [
        myopic(model),
        Entrant("random", "improvement", RandomPolicy(model), None, "lpadp.RandomPolicy(model)"),
    ]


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
    **figures: Any,
) -> RacedSolution:
    return RacedSolution(
        model=model,
        method=winner.route,
        status=status,
        value=(value := winner.value or PolicyCost(model, winner.policy)),
        policy=cast(Policy, winner.policy),
        seconds=budget.elapsed,
        iterations=len(attempts),
        weights=getattr(value, "weights", None),
        winner=winner.name,
        repeat=winner.repeat,
        attempts=tuple(attempts),
        history=Trace.of(
            "rough figure of each leader", ((a.seconds, a.figure) for a in attempts if a.led)
        ),
        **figures,
    )


@stoppable
def improve(
    model: Model,
    start: Mapping[str, AnyPolicy | Solution] | AnyPolicy | Solution | None = None,
    *,
    candidate: int | None = None,
    time_limit: float | None = None,
    seed: int = 0,
    executor: "AnyExecutor | None" = None,
    progress: ProgressCallback | None = None,
) -> RacedSolution:
    """Improve on the best of the `start` policies, which are the model's heuristics by default.

    `candidate` returns the search's candidate with that number, whether or not it is the best.
    """
    budget = Budget(time_limit, progress)
    wanted = None if candidate is None else whole_number("candidate", candidate)
    starts = starting_policies(model) if start is None else _given(start)
    search = Search(
        model,
        starts,
        seed,
        budget,
        start_argument=None if start is None else "start",
        executor=executor,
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
    winner = chosen[0] if chosen else search.winner() or starts[0]
    return solution_of(model, winner, search.attempts, status, budget)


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
