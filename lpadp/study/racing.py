"""Race the rules, the approximate LP, aggregation and the search for improvements."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lpadp.improvement.knockout import Knockout
from lpadp.improvement.search.race import Entrant
from lpadp.improvement.search.schedule import Search
from lpadp.improvement.search.solve import (
    heuristic_entrants,
    short_of_time,
    solution_of,
    until_stopped,
)
from lpadp.improvement.simple_rules import myopic, trivial_rules
from lpadp.mdp.hooks import offers
from lpadp.mdp.kinds.factored import FactoredModel
from lpadp.mdp.model import Model
from lpadp.mdp.solution import Attempt, Bound, Method, Solution
from lpadp.runtime.errors import InputError, ModelError, SolveError
from lpadp.runtime.executors import AnyExecutor
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget, ProgressCallback, Status, within
from lpadp.simulation.workers import workers_for
from lpadp.study.proofs import with_tightest

_RIVAL_SHARE, _DEFAULT_RIVAL_SECONDS = 0.05, 1.5
_RIVALS_AFTER = 0.3
"""The share of the time after which the rivals run, if the search's first stage is not over."""
_EPISODIC_SHARE = 0.25
_MOST_GRID_DIMENSIONS = 8
"""Beyond this, a grid that fits a rival's share of the time has about two levels to an axis."""
_BOUND_SHARE = 1 / 3
_TOTAL_STAND_IN = 0.995
_KNOCKOUT_STEPS, _CHALLENGE_STEPS = 1 << 26, 1 << 18
_CHALLENGE_SECONDS = 2.0
"""With no time limit, the most that rules get to challenge a solution."""
_WITH_START = "{'the start': start, **model.heuristics()}"


def _is_untried(solution: Solution) -> bool:
    """Whether its method had no time, and so has only the myopic policy."""
    return not solution.iterations and solution.status == "time_limit"


@dataclass
class Racing:
    model: Model
    methods: Mapping[str, Method]
    routes: list[str]
    seed: int
    prove: bool
    budget: Budget
    progress: ProgressCallback | None
    executor: "AnyExecutor | None" = None
    start: Solution | None = None
    unproved: Solution | None = None
    """An exact solve that ran out of time or was cut off at a box, whose policy may yet be good."""
    failures: list[str] = field(default_factory=list)
    solutions: dict[Entrant, Solution] = field(default_factory=dict)
    bounds: list[Bound] = field(default_factory=list)
    _has_run_short: bool = False
    """Whether some route had no time to find a policy."""

    def run(self) -> Solution:
        is_endless = self.model.criterion.kind in ("average", "discounted")
        return self._search() if is_endless and self._can_improve else self._knockout()

    def unless_beaten(self, found: Solution) -> Solution:
        """One method's solution, or else a rule that clearly does better."""
        model, budget = self.model, self.budget
        incumbent = Entrant(found.method, found.method, found.policy, found.value, "")
        seconds = _CHALLENGE_SECONDS if budget.is_unlimited else budget.remaining / 2
        own = Budget(seconds + 1e-9, self.progress)
        contest = Knockout(model, self.seed, own, _CHALLENGE_STEPS)

        @within(own)
        def work() -> None:
            contest.enter([incumbent, *self._rules()])
            contest.run(incumbent)

        if found.status == "interrupted" or until_stopped(work) == "interrupted":
            return replace(found, status="interrupted")
        best = contest.winner(None) or incumbent
        is_beaten = best is not incumbent and contest.beats(best, incumbent)
        notes = (budget.too_short(model.is_compiled),) * _is_untried(found)
        if not (is_beaten and self._is_confirmed(best, found, seconds)):
            return replace(found, seconds=budget.elapsed, notes=found.notes or notes)
        status: Status = "time_limit" if found.status == "time_limit" else "solved"
        rule = solution_of(model, best, contest.attempts(best), status, budget)
        return with_tightest(replace(rule, notes=notes), [found])

    def _is_confirmed(self, rule: Entrant, found: Solution, seconds: float) -> bool:
        """Whether a rule's win in short runs holds in a full measurement, which sees a slow drift.

        Where that cannot tell in the time, the short runs decide, but not against an exact solve.
        """
        from lpadp.study.compare import compare

        seed = int(generator(self.seed, "confirmation").integers(2**62))
        policies = {"rule": rule.policy, "found": found.policy}
        limit = min(seconds, self.budget.remaining) / 2 + 1e-9
        measured = compare(self.model, policies, seed=seed, time_limit=limit)
        ours, theirs = measured["rule"], measured["found"]
        if ours.stable is False or theirs.stable is False:
            return ours.stable is not False
        trails = {name: gap.mean > gap.half_width for name, gap in measured.gaps.items()}
        if ours.converged:
            is_open = not theirs.converged and not trails.get("rule")
            return trails.get("found", False) or (is_open and found.method != "exact")
        is_refuted = trails.get("rule") or (theirs.stable and not ours.stable)
        return found.method != "exact" and not is_refuted

    def untested(self, status: Status) -> Solution:
        """For a solve that ends before any policy is measured."""
        return self._result(None, [], status)

    @property
    def _can_improve(self) -> bool:
        """Fits know nothing of time, and on a factored model they are far slower than its LP."""
        model = self.model
        is_suited = model.has_dynamics and not isinstance(model, FactoredModel)
        return is_suited and not model.varies_with_time

    @property
    def _trivial_route(self) -> str | None:
        return next((each for each in ("heuristics", "improvement") if each in self.routes), None)

    def _may_return(self, entrant: Entrant) -> bool:
        return entrant.route in (*self.routes, "start")

    @functools.cached_property
    def _given(self) -> list[Entrant]:
        """The given start comes first, so it is held until another policy beats it."""
        start, rules = self.start, heuristic_entrants(self.model)
        if start is None:
            return rules
        return [Entrant("the start", "start", start.policy, start.value, "start.policy"), *rules]

    def _rules(self) -> list[Entrant]:
        route = self._trivial_route
        trivial = [] if route is None else trivial_rules(self.model, route)
        return [*filter(self._may_return, self._given), *trivial]

    def _search(self) -> Solution:
        """Improve on the heuristics, and let rivals challenge."""
        starts, budget = self._given, self.budget
        search = Search(
            self.model,
            starts,
            self.seed,
            budget,
            self._may_return,
            start_argument=None if self.start is None else _WITH_START if starts[1:] else "start",
            executor=self.executor,
            trivial_route=self._trivial_route or "improvement",
            incumbent=self._exact,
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
        return self._result(search.winner(), search.attempts, status, search.count > 0)

    def _knockout(self) -> Solution:
        """Gather a policy from each route, and drop losers early."""
        model, budget = self.model, self.budget
        steps = _KNOCKOUT_STEPS if model.is_compiled else _KNOCKOUT_STEPS >> 6
        workers = workers_for(self.executor, model, budget)
        contest = Knockout(model, self.seed, budget, steps, workers)

        @within(budget)
        def work() -> None:
            rules = self._rules()
            # On a model that can only be simulated, the last rule takes the longest by far.
            quick, slow = rules[: max(len(rules) - 1, 1)], rules[1:][-1:]
            contest.enter(filter(None, [self._exact, *quick]))
            contest.enter(self._rivals(_EPISODIC_SHARE))
            if "improvement" in self.routes and self._can_improve:
                contest.enter(self._improved_stand_in())
            contest.enter(slow)
            contest.run(self._exact)

        status = until_stopped(work)
        winner = contest.winner(self._exact)
        attempts = contest.attempts(winner)
        has_lacked_time = not budget.is_unlimited and (self._has_run_short or self.solutions)
        if status == "solved" and has_lacked_time and not self._has_raced_a_solution(attempts):
            status = "time_limit"
        return self._result(winner, attempts, status)

    def _has_raced_a_solution(self, attempts: list[Attempt]) -> bool:
        return not {each.name for each in self.solutions}.isdisjoint(e.name for e in attempts)

    def _prove(self, seconds: float) -> None:
        """The proof ends early where more time would not help, and the search gets the rest."""
        if self.prove and offers(self.model, "prove_bound"):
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
        return min(share * budget.limit, budget.remaining * max(share, 0.5)) + 1e-6

    @functools.cached_property
    def _exact(self) -> Entrant | None:
        if (exact := self.unproved) is None:
            return None
        call = f"lpadp.solve(model, 'exact', time_limit={exact.seconds:.3g})"
        return self._entrant("an exact solve with no proof", "exact", exact, call)

    def _lineup(self, share: float) -> list[tuple[str, str, float, dict[str, Any]]]:
        """Each rival's route, method, share of the time and options."""
        model = self.model
        has_grid = model.dimension <= _MOST_GRID_DIMENSIONS or "improvement" not in self.routes
        if model.has_dynamics:
            return [("alp", "alp", share, {})] + [("aggregation",) * 2 + (share, {})] * has_grid
        # A family that says how to store its values knows more than a grid does.
        grid = 0.0 if not has_grid else 0.2 if offers(model, "suggest_store") else 0.5
        options = {"post_decision": offers(model, "post_decision")}
        learner = "improvement", "api-lstd", 0.75 - grid, options
        return [("aggregation", "aggregation", grid, {})] * has_grid + [learner]

    def _rivals(self, usual_share: float) -> Iterator[Entrant]:
        """Each is solved when it is asked for, and only once."""
        for route, method, share, options in self._lineup(usual_share):
            if route not in self.routes:
                continue
            seconds = self._seconds(share, _DEFAULT_RIVAL_SECONDS * share / _RIVAL_SHARE)
            try:
                solution = self.methods[method](
                    self.model,
                    time_limit=seconds,
                    seed=self.seed,
                    progress=self.progress,
                    **options,
                )
            except ModelError:
                raise
            except (InputError, SolveError) as error:
                self.failures.append(f"{method}: {error}")
                continue
            if _is_untried(solution):
                self._has_run_short = True
                continue
            given = "".join(f", {key}={option!r}" for key, option in options.items())
            given += f", time_limit={seconds:.3g}" * (solution.status == "time_limit")
            repeat = f"lpadp.solve(model, {method!r}, seed={self.seed}{given})"
            yield self._entrant(method, route, solution, repeat)

    def _improved_stand_in(self) -> Iterator[Entrant]:
        """A fitted policy for a discounted model whose runs last about as long."""
        model = self.model
        discount = model.discount * (1 - 1 / model.horizon if model.horizon else _TOTAL_STAND_IN)
        stand_in = model.with_criterion(discount, criterion="discounted")
        budget = Budget(self._seconds(_EPISODIC_SHARE, None), self.progress)
        search = Search(
            stand_in,
            heuristic_entrants(stand_in),
            self.seed,
            budget,
            lambda start: start.route == "improvement",
            executor=self.executor,
            trivial_route="heuristics",  # They are in the knockout already.
        )

        @within(budget)
        def work() -> None:
            search.begin()
            for _ in search.candidates():
                if search.has_done_enough:
                    break

        status = until_stopped(work)
        if (best := search.winner()) is not None:
            call = f"model.with_criterion({discount!r}, criterion='discounted')"
            found = solution_of(stand_in, best, search.attempts, status, budget)
            repeat = best.repeat.replace("(model", f"({call}", 1)
            yield self._entrant(f"{best.name}, discounted", "improvement", found, repeat)
        elif status == "interrupted":
            raise KeyboardInterrupt

    def _entrant(self, name: str, route: str, solution: Solution, repeat: str) -> Entrant:
        entrant = Entrant(name, route, solution.policy, solution.value, repeat)
        self.solutions[entrant] = solution
        if solution.status == "interrupted":
            raise KeyboardInterrupt
        return entrant

    def _result(
        self,
        winner: Entrant | None,
        attempts: list[Attempt],
        status: Status,
        has_tried: bool = False,
    ) -> Solution:
        if winner is None or not attempts:
            if status == "solved":
                reasons = "; ".join(self.failures) or "those that are left do not apply"
                raise SolveError(f"no route found a policy for {self.model.name}: {reasons}")
            untested = [*self.solutions, *filter(self._may_return, self._given)]
            untested.sort(key=lambda each: each.route != "start")
            route = self._trivial_route or "improvement"
            winner = untested[0] if untested else myopic(self.model, route)
        by_rivals = {e: each for e, each in self.solutions.items() if each.model is self.model}
        found = solution_of(
            self.model, winner, attempts, status, self.budget, by_rivals.get(winner)
        )
        found = short_of_time(found, self.budget, has_tried or self._has_raced_a_solution(attempts))
        return with_tightest(found, [*self.bounds, *by_rivals.values()])
