"""The race around a search: its candidates against the rules and the other routes' policies.

The race's leader is what a solve returns, and need not be the search's incumbent. The search may
start from a heuristic that the user has excluded, and a rival that was solved against the clock
must not change the candidates that a seed gives.
"""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, replace

from lpadp.improvement.search.duels import SearchStage, require_endless
from lpadp.improvement.search.schedule import Search
from lpadp.improvement.simple_rules import trivial_rules
from lpadp.mdp.policy import ValueFunction
from lpadp.mdp.solution import Attempt
from lpadp.simulation.choosing import Candidate
from lpadp.simulation.contests import Contest
from lpadp.simulation.knockout import Knockout

_SCREENING_STEPS = 1 << 17


@dataclass
class SearchRace:
    """Runs a search from the best of `starts`, and holds the best policy that it `may_return`.

    The trivial rules take part under the name of `trivial_route`, and with no `starts` the search
    begins from them. A `held` policy leads until a measured one beats it.
    """

    contest: Contest
    starts: list[Candidate]
    may_return: Callable[[Candidate], bool] = lambda each: True
    _: KW_ONLY
    trivial_route: str | None = "improvement"
    held: Candidate | None = None

    def __post_init__(self) -> None:
        require_endless(self.contest.model)
        self._leader = self.held
        self._critic: ValueFunction | None = None
        self._screening: Knockout | None = None
        self._has_begun = False
        self.has_searched = False
        """Whether any policy was fitted."""
        self.attempts: list[Attempt] = []

    def begin(self) -> None:
        """Race the starting policies. This and all that follows may raise `OutOfTime`."""
        stage = SearchStage.first(self.contest.model, self.contest.budget)
        rules = self._best_trivial_rules(stage.scale)
        starts = self.starts or rules
        self._search = Search(self.contest, starts[0], stage)
        if self.held is not None:
            self._enter(self.held, may_lead=False)
        for start in starts:
            self._search.challenge(start)
            self._enter(start, self._may_lead(start))
        if self.starts and rules and self._may_lead(rules[0]):
            self.offer(rules[0])
        self._has_begun = True

    def steps(self) -> Iterator[int]:
        """Search on from there. After each candidate, yield the number of its stage."""
        for candidate, is_contender in self._search.steps():
            self.has_searched = True
            self._enter(candidate, is_contender and self._may_lead(candidate))
            yield self._search.stage.number

    def run(self) -> None:
        """All of it, where no rival comes between the steps."""
        self.begin()
        for _ in self.steps():
            pass

    def offer(self, rival: Candidate) -> None:
        """Let a policy from outside challenge the leader."""
        self._enter(rival, may_lead=True)

    def winner(self) -> Candidate | None:
        """The leader, with its critic if it has no value function of its own."""
        leader = self._leader
        if self._screening is not None and not (leader and self._has_begun):
            best = self._screening.winner(leader, self.may_return)
            if best is not leader or not self.attempts:  # Its short runs are all there is.
                self.attempts = self.attempts + self._screening.attempts(best)
                return best
        if leader is None or leader.value is not None:
            return leader
        return replace(leader, value=self._critic)

    def _best_trivial_rules(self, scale: float) -> list[Candidate]:
        """The two best in short runs, unless they fall behind a start that may be returned."""
        if self.trivial_route is None:
            return []
        model, steps = self.contest.model, scale * _SCREENING_STEPS
        self._screening = screening = Knockout(self.contest, steps, by_clock=False)
        start = next(filter(self.may_return, self.starts), None)
        given = [each for each in (self.held, start) if each is not None]
        screening.enter([*given, *trivial_rules(model, self.trivial_route)])
        screening.run(*given)
        best = [each for each in screening.ranking() if each is not self.held][:2]
        if screening.is_unstable(best[-1]):
            best = best[:1]
        if start is None:
            return best
        return [each for each in best if each is not start and not screening.beats(start, each)]

    def _may_lead(self, candidate: Candidate) -> bool:
        """A duel is too short to show what a drift will cost."""
        screening, held = self._screening, self.held
        drifts = screening and held and screening.drifts(candidate, held)
        return self.may_return(candidate) and not drifts

    def _enter(self, candidate: Candidate, may_lead: bool) -> None:
        duels, budget = self._search.duels, self.contest.budget
        if may_lead and duels.beats(candidate, self._leader):
            self._leader = candidate
        has_led = candidate is self._leader
        self.attempts.append(
            Attempt(candidate.name, duels.figure(candidate), budget.elapsed, has_led)
        )
        if self._leader is not None:
            self._critic = duels.runs(self._leader).latest().critic
            detail = f"{len(self.attempts)} tried, best about {duels.figure(self._leader):.5g}"
            budget.report("Improving the policy", detail)
