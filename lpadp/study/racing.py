"""Race the heuristics, the approximate LP, aggregation and the search for improvements."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from lpadp.improvement.race import Attempt, Entrant
from lpadp.improvement.search import Search
from lpadp.improvement.solve import improve, myopic, solution_of, starting_policies, until_stopped
from lpadp.mdp.bound import Bound, ProvesBound
from lpadp.mdp.budget import Budget, ProgressCallback
from lpadp.mdp.engines import AnyExecutor
from lpadp.mdp.errors import InputError, ModelError, SolveError
from lpadp.mdp.factored import FactoredModel
from lpadp.mdp.methods import Method
from lpadp.mdp.model import Model
from lpadp.mdp.solution import Solution, Status
from lpadp.study.knockout import Knockout
from lpadp.study.proofs import with_tightest

_RIVAL_SHARE, _DEFAULT_RIVAL_SECONDS = 0.05, 1.5
_RIVALS_AFTER = 0.3
"""The share of the time after which the rivals run, if the search's first stage is not over."""
_EPISODIC_SHARE = 0.25
_MOST_GRID_DIMENSIONS = 8
"""Beyond this, a grid that fits a rival's share of the time has about two levels to an axis."""
_BOUND_SHARE = 1 / 3
_TOTAL_STAND_IN = 0.995
_WITH_START = "{'the start': start, **model.heuristics()}"


@dataclass
class Racing:
    model: Model
    methods: Mapping[str, Method]
    routes: list[str]
    seed: int
    prove: bool
    budget: Budget
    progress: ProgressCallback | None
    unfinished: Solution | None
    """An exact solve that ran out of time, whose policy may yet be good."""
    failures: list[str]
    executor: "AnyExecutor | None" = None
    start: Solution | None = None
    solutions: dict[Entrant, Solution] = field(default_factory=dict)
    bounds: list[Bound] = field(default_factory=list)

    def run(self) -> Solution:
        self.routes = [*self.routes, "start"]
        is_endless = self.model.criterion.kind in ("average", "discounted")
        return self._search() if is_endless and self._can_improve else self._knockout()

    @property
    def _can_improve(self) -> bool:
        """Fits know nothing of time, and on a factored model they are far slower than its LP."""
        return not self.model.varies_with_time and not isinstance(self.model, FactoredModel)

    def _starts(self) -> list[Entrant]:
        """The given start comes first, so it is held until another policy beats it."""
        usual = starting_policies(self.model)
        if (start := self.start) is None:
            return usual
        given = Entrant("the start", "start", start.policy, start.value, "start.policy")
        return [given, *(each for each in usual if each.route == "heuristics")]

    def _search(self) -> Solution:
        """Improve on the heuristics, and let rivals challenge."""
        starts, budget = self._starts(), self.budget
        search = Search(
            self.model,
            starts,
            self.seed,
            budget,
            lambda s: s.route in self.routes,
            start_argument=None if self.start is None else _WITH_START if starts[1:] else "start",
            executor=self.executor,
        )
        rivals = self._rivals(_RIVAL_SHARE if "improvement" in self.routes else 0.3)

        @functools.cache
        def once_the_others() -> None:
            for rival in rivals:
                search.offer(rival)
            self._prove(_BOUND_SHARE * budget.limit)

        def work() -> None:
            search.begin()
            for _ in search.candidates() if "improvement" in self.routes else ():
                if search.has_done_enough:
                    break
                if search.stage or budget.elapsed > _RIVALS_AFTER * budget.limit:
                    once_the_others()
            once_the_others()
            # A proof starts afresh, so it needs clearly more time to get further.
            unfinished = any(bound.status == "time_limit" for bound in self.bounds)
            if unfinished and budget.remaining > 1.3 * _BOUND_SHARE * budget.limit:
                self._prove(budget.remaining)

        status = until_stopped(work)
        return self._result(search.winner(), starts, search.attempts, status)

    def _knockout(self) -> Solution:
        """Gather a policy from each route, and drop losers early."""
        starts = self._starts()
        contest = Knockout(self.model, self.seed, self.budget, self.executor)

        def work() -> None:
            contest.enter(each for each in starts if each.route in self.routes)
            contest.enter(self._rivals(_EPISODIC_SHARE))
            if "improvement" in self.routes and self._can_improve:
                contest.enter([self._improved_stand_in()])
            contest.run()

        status = until_stopped(work)
        return self._result(contest.leader(), starts, contest.attempts(), status)

    def _prove(self, seconds: float) -> None:
        """The proof ends early where more time would not help, and the search gets the rest."""
        if self.prove and isinstance(self.model, ProvesBound):
            self.budget.check()
            budget = Budget(min(seconds, self.budget.remaining) + 1e-9, self.progress)
            if (bound := self.model.prove_bound(budget)) is not None:
                self.bounds.append(bound)
                if bound.status == "interrupted":
                    raise KeyboardInterrupt

    def _seconds(self, share: float, default: float | None) -> float | None:
        budget = self.budget
        budget.check()
        if budget.is_unlimited:
            return default
        return min(share * budget.limit, budget.remaining / 2) + 1e-6

    def _rivals(self, share: float) -> Iterator[Entrant]:
        """Each is solved when it is asked for, and only once."""
        default = _DEFAULT_RIVAL_SECONDS * share / _RIVAL_SHARE
        if self.unfinished is not None:
            call = f"lpadp.solve(model, 'exact', time_limit={self.unfinished.seconds:.3g})"
            yield self._entrant("an unfinished exact solve", "exact", self.unfinished, call)
        for route in ("alp", "aggregation"):
            is_hopeless = route == "aggregation" and self.model.dimension > _MOST_GRID_DIMENSIONS
            if route not in self.routes or (is_hopeless and "improvement" in self.routes):
                continue
            seconds = self._seconds(share, default)
            try:
                solution = self.methods[route](
                    self.model, time_limit=seconds, seed=self.seed, progress=self.progress
                )
            except ModelError:
                raise
            except (InputError, SolveError) as error:
                self.failures.append(f"{route}: {error}")
                continue
            limit = f", time_limit={seconds:.3g}" * (solution.status == "time_limit")
            repeat = f"lpadp.solve(model, {route!r}, seed={self.seed}{limit})"
            yield self._entrant(route, route, solution, repeat)

    def _improved_stand_in(self) -> Entrant:
        """A policy for a discounted model whose runs last about as long."""
        model = self.model
        discount = model.discount * (1 - 1 / model.horizon if model.horizon else _TOTAL_STAND_IN)
        stand_in = model.with_criterion(discount, criterion="discounted")
        seconds = self._seconds(_EPISODIC_SHARE, None)
        found = improve(
            stand_in,
            time_limit=seconds,
            seed=self.seed,
            executor=self.executor,
            progress=self.progress,
        )
        call = f"model.with_criterion({discount!r}, criterion='discounted')"
        repeat = found.repeat.replace("(model", f"({call}", 1)
        return self._entrant(f"{found.winner}, discounted", found.method, found, repeat)

    def _entrant(self, name: str, route: str, solution: Solution, repeat: str) -> Entrant:
        entrant = Entrant(name, route, solution.policy, solution.value, repeat)
        self.solutions[entrant] = solution
        if solution.status == "interrupted":
            raise KeyboardInterrupt
        return entrant

    def _result(
        self, winner: Entrant | None, starts: list[Entrant], attempts: list[Attempt], status: Status
    ) -> Solution:
        if winner is None or winner.route not in self.routes:
            if status == "solved":
                reasons = "; ".join(self.failures) or "those that are left do not apply"
                raise SolveError(f"no route found a policy for {self.model.name}: {reasons}")
            # Nothing was measured in time, and the status says so.
            untested = [*self.solutions, *(s for s in starts if s.route in self.routes)]
            untested.sort(key=lambda each: each.route != "start")
            winner = untested[0] if untested else myopic(self.model)
        own = self.solutions.get(winner)
        by_rivals = [each for each in self.solutions.values() if each.model is self.model]
        solution = solution_of(
            self.model,
            winner,
            attempts,
            status,
            self.budget,
            objective=None if own is None else own.objective,
        )
        return with_tightest(solution, [*self.bounds, *by_rivals])
