"""The automatic choice: solve exactly if that fits, and otherwise race the other routes."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from lpadp.improvement.race import Attempt, Entrant
from lpadp.improvement.search import Search
from lpadp.improvement.solve import improve, myopic, solution_of, starting_policies, until_stopped
from lpadp.mdp.budget import Budget, ProgressCallback
from lpadp.mdp.errors import InputError, ModelError, SolveError, suggestion, whole_number
from lpadp.mdp.methods import Method, own_methods
from lpadp.mdp.model import Model
from lpadp.mdp.solution import Solution, Status
from lpadp.study.knockout import Knockout

ROUTES = ("exact", "heuristics", "alp", "aggregation", "improvement")
_RIVAL_SHARE, _DEFAULT_RIVAL_SECONDS = 0.05, 3.0
_RIVALS_AFTER = 0.3
"""The share of the time after which the rivals run, if the search's first stage is not over."""
_EPISODIC_SHARE = 0.25
_TOTAL_STAND_IN = 0.995


def solve_automatically(
    model: Model,
    *,
    methods: Mapping[str, Method],
    exclude: Iterable[str] | str = (),
    time_limit: float | None = None,
    seed: int = 0,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> Solution:
    """The best policy that the routes not in `exclude` find in the time."""
    budget, seed = Budget(time_limit, progress), whole_number("seed", seed, 0)
    routes = _allowed([*own_methods(model), *ROUTES], exclude)
    if routes[0] in own_methods(model):
        own = methods[routes[0]]
        return own(model, time_limit=time_limit, seed=seed, progress=progress, **options)
    if options:
        raise InputError(
            f"the automatic choice takes no {next(iter(options))}=; name the method that it is for"
        )
    choice = _Choice(model, methods, routes, seed, budget, progress)
    return (
        choice.search() if model.criterion.kind in ("average", "discounted") else choice.knockout()
    )


def _allowed(known: list[str], exclude: Iterable[str] | str | None) -> list[str]:
    names = [exclude] if isinstance(exclude, str) else list(exclude or ())
    excluded = [str(name).casefold() for name in names]
    for name in excluded:
        if name not in known:
            raise InputError(f"exclude names no route {name!r}; {suggestion(name, known)}")
    if not (allowed := [route for route in known if route not in excluded]):
        raise InputError("exclude leaves no route")
    return allowed


@dataclass
class _Choice:
    model: Model
    methods: Mapping[str, Method]
    routes: list[str]
    seed: int
    budget: Budget
    progress: ProgressCallback | None
    solutions: dict[Entrant, Solution] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    def search(self) -> Solution:
        """Discounted or on average: improve on the heuristics, and let rivals challenge."""
        starts, budget = starting_policies(self.model), self.budget
        search = Search(self.model, starts, self.seed, budget, "heuristics" in self.routes)
        rivals = self._rivals(_RIVAL_SHARE if "improvement" in self.routes else 0.3)

        def race_the_rivals() -> None:
            for rival in rivals:
                search.offer(rival)

        def work() -> None:
            search.begin()
            for _ in search.candidates() if "improvement" in self.routes else ():
                if search.has_done_enough:
                    break
                if (
                    search.stage
                    or budget.elapsed * (1 - _RIVALS_AFTER) > _RIVALS_AFTER * budget.remaining
                ):
                    race_the_rivals()
            race_the_rivals()

        status = until_stopped(work)
        return self._result(search.winner(), starts, search.attempts, status)

    def knockout(self) -> Solution:
        """With a horizon or in total: gather a policy from each route, and drop losers early."""
        starts = starting_policies(self.model)
        contest = Knockout(self.model, self.seed, self.budget)

        def work() -> None:
            contest.enter(each for each in starts if each.route in self.routes)
            contest.enter(self._rivals(_EPISODIC_SHARE))
            if "improvement" in self.routes and not self.model.varies_with_time:
                contest.enter([self._improved_stand_in()])
            contest.run()

        status = until_stopped(work)
        return self._result(contest.leader(), starts, contest.attempts(), status)

    def _seconds(self, share: float, default: float | None) -> float | None:
        budget = self.budget
        budget.check()
        if budget.is_unlimited:
            return default
        return min(share * (budget.elapsed + budget.remaining), budget.remaining / 2) + 1e-6

    def _rivals(self, share: float) -> Iterator[Entrant]:
        """Each is solved when it is asked for, and only once."""
        default = _DEFAULT_RIVAL_SECONDS * share / _RIVAL_SHARE
        for route in ("alp", "aggregation"):
            if route not in self.routes or route not in self.methods:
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
        found = improve(stand_in, time_limit=seconds, seed=self.seed, progress=self.progress)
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
            winner = untested[0] if untested else myopic(self.model)
        sign, own = self.model.sign, self.solutions.get(winner)
        proved = [
            s for s in self.solutions.values() if s.bound is not None and s.model is self.model
        ]
        bound = max((sign * s.bound for s in proved if s.bound is not None), default=None)
        return solution_of(
            self.model,
            winner,
            attempts,
            status,
            self.budget,
            objective=None if own is None else own.objective,
            bound=None if bound is None else sign * bound,
        )
