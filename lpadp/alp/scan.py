"""Find the violated rows among listed states, without building the others."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lpadp.alp.generation import TOLERANCE, Finding
from lpadp.alp.proof import proved_bound
from lpadp.alp.rows import BellmanRows, Rows
from lpadp.alp.sample import Sample
from lpadp.alp.shards import Excesses, Shard, Shards
from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.budget import Budget

_SHORTLIST_PER_VARIABLE, _LEAST_SHORTLIST = 30, 5_000
_PILOT_PER_VARIABLE, _MOST_SPARE_PILOTS = 4, 2_000


def pilot_rows(
    problem: BellmanRows,
    sample: Sample,
    rng: np.random.Generator,
    relevance: FloatArray | None = None,
) -> Rows:
    """A few of a sample's rows at random, and as many again by relevance."""
    size = min(_PILOT_PER_VARIABLE * problem.count + 20, problem.count + _MOST_SPARE_PILOTS)
    picked = np.sort(rng.choice(len(sample), min(size, len(sample)), replace=False))
    if relevance is not None and len(relevance) == len(sample) and np.ptp(relevance) > 0:
        picked = np.union1d(picked, rng.choice(len(sample), size, p=relevance))
    few = sample[picked]
    if few.actions is None:
        few = few.with_random_actions(problem.model, 1, rng)
    assert few.actions is not None
    return problem.build(few.times, few.states, few.actions)


@dataclass(frozen=True)
class Violated:
    """The positions of the states with a violated row, and their excesses."""

    positions: IntArray
    found: Excesses
    nearness: FloatArray
    """Every state's relative violation if a shortlist is to be drawn up, and otherwise empty."""

    @staticmethod
    def of(found: Excesses, typical_cost: float, tolerance: float, ranks: bool) -> "Violated":
        relative = found.relative(typical_cost)
        positions = np.flatnonzero(relative > tolerance)
        return Violated(positions, found[positions], relative if ranks else np.zeros(0))

    @staticmethod
    def joined(parts: Sequence["Violated"], starts: Sequence[int]) -> "Violated":
        return Violated(
            np.concatenate([p.positions + start for p, start in zip(parts, starts, strict=True)]),
            Excesses.joined([part.found for part in parts]),
            np.concatenate([part.nearness for part in parts]),
        )


def _violated_in(
    shard: Shard,
    problem: BellmanRows,
    variables: FloatArray,
    proves: bool,
    test: tuple[float, float, bool],
) -> Violated:
    return Violated.of(shard.excesses(problem, variables, proves), *test)


class Scan:
    """The rows of a sample: those of every action, or of the one given for each state.

    Most searches look only at a shortlist, the states that were nearest to violation when all
    were last scanned. `proves` says that the sample has every row of the model. With `shards`
    of the sample, the workers do the scans of all states.
    """

    smoothing = 0.0

    def __init__(
        self,
        problem: BellmanRows,
        sample: Sample,
        rng: np.random.Generator,
        proves: bool = False,
        shards: Shards | None = None,
        budget: Budget | None = None,
    ) -> None:
        self.problem, self.sample, self.proves = problem, sample, proves
        self._size = max(_SHORTLIST_PER_VARIABLE * problem.count, _LEAST_SHORTLIST)
        self._whole, self._shards, self._budget = Shard(sample), shards, budget
        if shards is not None:
            self._held = shards.workers.hold(problem, "the basis")
        self.shortlist: IntArray | None = None
        if len(sample) > 2 * self._size:
            self.shortlist = np.sort(rng.choice(len(sample), self._size, replace=False))
        is_total = problem.criterion.kind == "total"
        self._least_cost = self._whole.ends(problem.model)[1] if is_total else 0.0

    def search(
        self, variables: FloatArray, typical_cost: float, most: int, complete: bool
    ) -> Finding:
        """Up to `most` of the worst rows, at most one for each state."""
        among = None if complete else self.shortlist
        ranks = among is None and self.shortlist is not None
        violated = self.violated(variables, typical_cost, TOLERANCE, among, ranks)
        found, worst = violated.found, np.arange(len(violated.positions))
        if len(worst) > most:
            worst = np.sort(np.argpartition(found.relative(typical_cost), -most)[-most:])
        positions = violated.positions[worst]
        few = self.sample[positions if among is None else among[positions]]
        rows = self.problem.build(few.times, few.states, found.actions[worst]) if len(few) else None
        if among is not None:
            return Finding(rows, complete=False)
        if ranks:
            self.shortlist = np.sort(np.argpartition(violated.nearness, -self._size)[-self._size :])
            self._whole.forget_shortlist()
        violation, bound = float(found.largest.max()), self.bound(variables, found)
        worst_share = (
            0.0 if rows is None else float(rows.violations(variables, typical_cost)[1].max())
        )
        return Finding(rows, True, violation, worst_share, bound)

    def bound(self, variables: FloatArray, found: Excesses) -> float | None:
        if not self.proves:
            return None
        return proved_bound(self.problem, variables, found.largest, self._least_cost)

    def violated(
        self,
        variables: FloatArray,
        typical_cost: float,
        tolerance: float,
        among: IntArray | None = None,
        ranks: bool = False,
    ) -> Violated:
        """The states whose relative violation is over `tolerance`."""
        test = typical_cost, tolerance, ranks
        is_adjusted = type(self).excesses is not Scan.excesses  # Then a shard cannot tell.
        if self._shards is None or among is not None or is_adjusted:
            return Violated.of(self.excesses(variables, among), *test)
        parts = self._shards.map(_violated_in, self._held, variables, self.proves, test)
        return Violated.joined(parts, self._shards.starts)

    def excesses(self, variables: FloatArray, among: IntArray | None = None) -> Excesses:
        """Of all the states, or of those at the sorted positions `among`."""
        if self._shards is None or among is not None:
            return self._whole.excesses(self.problem, variables, self.proves, among, self._budget)
        return Excesses.joined(self._shards.map(Shard.excesses, self._held, variables, self.proves))
