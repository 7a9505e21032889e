"""Race the rules, the rival methods and the search for improvements."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from lpadp.improvement.search.race import SearchRace
from lpadp.improvement.search.solve import short_of_time, solution_of
from lpadp.improvement.simple_rules import heuristic_rules, myopic, trivial_rules
from lpadp.mdp.hooks import offers
from lpadp.mdp.model import Model
from lpadp.mdp.solution import Attempt, Bound, Solution
from lpadp.runtime.errors import InputError, ModelError, SolveError
from lpadp.runtime.executors import AnyExecutor
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget, ProgressCallback, Status, until_stopped, within
from lpadp.runtime.workers import workers_for
from lpadp.simulation.choosing import Candidate
from lpadp.simulation.contests import Contest
from lpadp.simulation.knockout import Knockout
from lpadp.study.compare import compare
from lpadp.study.methods import methods_for
from lpadp.study.solve import with_tightest

# A rival's usual share of the time: beside the search, with the search excluded, and in a knockout.
_SHARE_BESIDE_SEARCH = 0.05
_SHARE_WITHOUT_SEARCH = 0.3
_SHARE_IN_KNOCKOUT = 0.25
_DEFAULT_SECONDS = 30.0
"""With no time limit, the rivals get their shares of this."""
_RIVALS_AFTER = 0.3
"""The share of the time after which the rivals run, if the search's first stage is not over."""
_BOUND_SHARE = 1 / 3
_DISCOUNT_FOR_TOTAL_COST = 0.995
_KNOCKOUT_STEPS = 1 << 26
_CHALLENGE_STEPS = 1 << 18
_CHALLENGE_SECONDS = 2.0
"""With no time limit, the most that rules get to challenge a solution."""


def _is_untried(solution: Solution) -> bool:
    """Whether its method had no time, and so has only the myopic policy."""
    return not solution.iterations and solution.status == "time_limit"


@dataclass
class Racing:
    """One automatic solve's race. A rival is a method that runs for a share of the time."""

    model: Model
    routes: list[str]
    budget: Budget
    seed: int = 0
    prove: bool = False
    progress: ProgressCallback | None = None
    executor: "AnyExecutor | None" = None
    start: Solution | None = None
    failures: list[str] = field(default_factory=list)
    _solutions: list[Candidate] = field(default_factory=list)
    """The candidates that a method found, as against rules."""
    _bounds: list[Bound] = field(default_factory=list)
    _has_run_short: bool = False
    """Whether some rival had no time to find a policy."""

    def run(self, unproved: Solution | None) -> Solution:
        """`unproved` is an exact solve that ran out of time, or was cut off at a box."""
        incumbent = None
        if unproved is not None:
            incumbent = self._candidate("an exact solve with no proof", "exact", unproved)
        if self._can_improve and self.model.criterion.kind in ("average", "discounted"):
            return self._search(incumbent)
        return self._knockout(incumbent)

    def _search(self, incumbent: Candidate | None) -> Solution:
        """Improve on the heuristics. After the first stage, the rivals challenge the best."""
        budget, improves = self.budget, "improvement" in self.routes
        search = SearchRace(
            self._contest(self.model, budget),
            self._starts,
            self._may_return,
            trivial_route=self._trivial_route or "improvement",
            held=incumbent,
        )
        with until_stopped() as ending:
            search.begin()
            steps = search.steps() if improves else iter(())
            for stage in steps:
                if stage or budget.elapsed > _RIVALS_AFTER * budget.limit:
                    break
            for rival in self._rivals(_SHARE_BESIDE_SEARCH if improves else _SHARE_WITHOUT_SEARCH):
                search.offer(rival)
            self._prove(_BOUND_SHARE * budget.limit)
            for _ in steps:
                pass
            # A proof starts afresh, so it needs clearly more time to get further.
            is_unfinished = any(bound.status == "time_limit" for bound in self._bounds)
            if is_unfinished and budget.remaining > 1.3 * _BOUND_SHARE * budget.limit:
                self._prove(budget.remaining)
        return self.result(search.winner(), search.attempts, ending.status, search.has_searched)

    def _knockout(self, incumbent: Candidate | None) -> Solution:
        """Gather a policy from each route, and drop losers early."""
        model, budget = self.model, self.budget
        steps = _KNOCKOUT_STEPS if model.is_compiled else _KNOCKOUT_STEPS // 64
        knockout = Knockout(self._contest(model, budget), steps)
        with until_stopped() as ending, within(budget):
            rules = self._rules()
            # On a model that can only be simulated, the last rule takes the longest by far.
            slowest = [rules.pop()] if len(rules) > 1 else []
            knockout.enter(rules if incumbent is None else [incumbent, *rules])
            knockout.enter(self._rivals(_SHARE_IN_KNOCKOUT))
            if self._can_improve and "improvement" in self.routes:
                knockout.enter(self._improved_under_discount())
            knockout.enter(slowest)
            knockout.run(incumbent)
        winner, status = knockout.winner(incumbent), ending.status
        attempts = knockout.attempts(winner)
        has_run_methods = self._has_run_short or self._solutions
        has_lacked_time = has_run_methods and not self._has_raced_any(attempts)
        if status == "solved" and has_lacked_time and not budget.is_unlimited:
            status = "time_limit"
        return self.result(winner, attempts, status)

    def unless_beaten(self, found: Solution) -> Solution:
        """One method's solution, or else a rule that clearly does better."""
        if found.status == "interrupted":
            return found
        model, budget = self.model, self.budget
        incumbent = Candidate.of(found.method, found.method, found)
        seconds = _CHALLENGE_SECONDS if budget.is_unlimited else budget.remaining / 2
        own = Budget(seconds + 1e-9, self.progress)
        knockout = Knockout(Contest(model, self.seed, own), _CHALLENGE_STEPS)
        with until_stopped() as ending, within(own):
            knockout.enter([incumbent, *self._rules()])
            knockout.run(incumbent)
        if ending.status == "interrupted":
            return replace(found, status="interrupted")
        best = knockout.winner(None) or incumbent
        is_beaten = best is not incumbent and knockout.beats(best, incumbent)
        notes = (budget.too_short(model.is_compiled),) if _is_untried(found) else ()
        if not (is_beaten and self._is_confirmed(best, found, seconds)):
            return replace(found, seconds=budget.elapsed, notes=found.notes or notes)
        status: Status = "time_limit" if found.status == "time_limit" else "solved"
        rule = solution_of(model, best, knockout.attempts(best), status, budget)
        return with_tightest(replace(rule, notes=notes), [found])

    def _is_confirmed(self, winner: Candidate, solution: Solution, seconds: float) -> bool:
        """Whether a rule's win in short runs holds in a full measurement, which sees a slow drift.

        Where that cannot tell in the time, the short runs decide, but not against an exact solve.
        """
        seed = int(generator(self.seed, "confirmation").integers(2**62))
        policies = {"rule": winner.policy, "found": solution.policy}
        limit = min(seconds, self.budget.remaining) / 2 + 1e-9
        measured = compare(self.model, policies, seed=seed, time_limit=limit)
        rule, found = measured["rule"], measured["found"]
        if rule.stable is False or found.stable is False:
            return rule.stable is not False
        clearly_worse = [name for name, gap in measured.gaps.items() if gap.mean > gap.half_width]
        if rule.converged and (found.converged or clearly_worse):
            return "found" in clearly_worse
        is_refuted = "rule" in clearly_worse or (found.stable and not rule.stable)
        return solution.method != "exact" and not is_refuted

    def result(
        self,
        winner: Candidate | None,
        attempts: list[Attempt],
        status: Status,
        has_searched: bool = False,
    ) -> Solution:
        """The winner's own solution, with the tightest bound that any route proved."""
        if winner is None or not attempts:
            if status == "solved":
                reasons = "; ".join(self.failures) or "those that are left do not apply"
                raise SolveError(f"no route found a policy for {self.model.name}: {reasons}")
            untested = [*self._solutions, *filter(self._may_return, self._starts)]
            untested.sort(key=lambda each: each.route != "start")
            route = self._trivial_route or "improvement"
            winner = untested[0] if untested else myopic(self.model, route)
        found = solution_of(self.model, winner, attempts, status, self.budget)
        found = short_of_time(found, self.budget, has_searched or self._has_raced_any(attempts))
        solved = filter(None, (each.solution for each in self._solutions))
        own = [each for each in solved if each.model is self.model]
        return with_tightest(found, [*self._bounds, *own])

    def _has_raced_any(self, attempts: list[Attempt]) -> bool:
        """Whether some method's solution was measured, and not just rules."""
        raced = {attempt.name for attempt in attempts}
        return any(each.name in raced for each in self._solutions)

    @property
    def _can_improve(self) -> bool:
        """Fits know nothing of time, and on a factored model they are far slower than its LP."""
        model = self.model
        return model.has_dynamics and model.as_factored() is None and not model.varies_with_time

    @property
    def _trivial_route(self) -> str | None:
        return next((each for each in ("heuristics", "improvement") if each in self.routes), None)

    def _may_return(self, candidate: Candidate) -> bool:
        return candidate.route in (*self.routes, "start")

    @functools.cached_property
    def _starts(self) -> list[Candidate]:
        """The given start comes first, so it is held until another policy beats it."""
        start, heuristics = self.start, heuristic_rules(self.model)
        if start is None:
            return heuristics
        return [Candidate("the start", "start", start.policy, start.value), *heuristics]

    def _rules(self) -> list[Candidate]:
        route = self._trivial_route
        trivial = [] if route is None else trivial_rules(self.model, route)
        return [*filter(self._may_return, self._starts), *trivial]

    def _rivals(self, usual_share: float) -> Iterator[Candidate]:
        """Each is solved when it is asked for."""
        model = self.model
        for name, entry in methods_for(model).items():
            if not (entry.race_terms and entry.route in self.routes and entry.suits(model)):
                continue
            if (terms := entry.race_terms(model, self.routes)) is None:
                continue
            share = terms.share or usual_share
            seconds = self._seconds(share) or share * _DEFAULT_SECONDS
            options = {"time_limit": seconds, "seed": self.seed, "progress": self.progress}
            try:
                solution = entry(model, **options, **terms.options)
            except ModelError:
                raise
            except (InputError, SolveError) as error:
                self.failures.append(f"{name}: {error}")
                continue
            if _is_untried(solution):
                self._has_run_short = True
            else:
                yield self._candidate(name, entry.route, solution)

    def _improved_under_discount(self) -> Iterator[Candidate]:
        """The search's policy for a discounted model whose runs last about as long."""
        model = self.model
        survival = 1 - 1 / model.horizon if model.horizon else _DISCOUNT_FOR_TOTAL_COST
        discounted = model.with_criterion(model.discount * survival, criterion="discounted")
        budget = Budget(self._seconds(_SHARE_IN_KNOCKOUT), self.progress)
        search = SearchRace(
            self._contest(discounted, budget),
            heuristic_rules(discounted),
            lambda start: start.route == "improvement",
            trivial_route="heuristics",  # They are in the knockout already.
        )
        with until_stopped(search.winner) as ending, within(budget):
            search.run()
        if (best := search.winner()) is not None:
            found = solution_of(discounted, best, search.attempts, ending.status, budget)
            yield self._candidate(f"{best.name}, discounted", "improvement", found)

    def _contest(self, model: Model, budget: Budget) -> Contest:
        return Contest(model, self.seed, budget, workers_for(self.executor, model, budget))

    def _candidate(self, name: str, route: str, solution: Solution) -> Candidate:
        candidate = Candidate.of(name, route, solution)
        self._solutions.append(candidate)
        if solution.status == "interrupted":
            raise KeyboardInterrupt
        return candidate

    def _seconds(self, share: float) -> float | None:
        """This share of the time limit, if there is one, and no more than is sure to be left."""
        budget = self.budget
        budget.check()
        if budget.is_unlimited:
            return None
        return min(share * budget.limit, budget.remaining * max(share, 0.5)) + 1e-6

    def _prove(self, seconds: float) -> None:
        """The proof ends early where more time would not help, and the search gets the rest."""
        if self.prove and offers(self.model, "prove_bound"):
            self.budget.check()
            budget = Budget(min(seconds, self.budget.remaining) + 1e-9, self.progress)
            if (bound := self.model.prove_bound(budget)) is not None:
                self._bounds.append(bound)
                if bound.status == "interrupted":
                    raise KeyboardInterrupt
