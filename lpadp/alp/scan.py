"""Find the violated rows among listed states, without building the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from lpadp.alp.constraint_states import Sample
from lpadp.alp.generation import TOLERANCE, Finding, proved_bound
from lpadp.alp.rows import BellmanRows, Rows, runs_of
from lpadp.basis.value import LinearValue, StagedValue
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.lookahead import Lookahead, look_ahead, look_ahead_listed
from lpadp.mdp.model import Model
from lpadp.mdp.policy import CompiledValue, ValueFunction
from lpadp.mdp.transitions import LISTED_STATES, FreeStays, Transitions, free_stays, transitions
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.threads import Result, serial_blas
from lpadp.runtime.time_limits import Budget
from lpadp.simulation.policies import Tabulated
from lpadp.simulation.workers import Held, Workers

_STATES_AT_ONCE = 1 << 17
_ALWAYS_CHECKED = 1 << 15
"""So many states are checked even when the time is up, since that may prove a bound."""
_KEPT_BYTES = 1 << 29
_ROUNDING = 1e-14
_SHORTLIST_PER_VARIABLE, _LEAST_SHORTLIST = 30, 5_000
_PILOT_PER_VARIABLE, _MOST_SPARE_PILOTS = 4, 2_000


@dataclass(frozen=True)
class Excesses:
    """Each state's worst row: its action, its violation, and the size of its terms."""

    actions: IntArray
    violations: FloatArray
    sizes: FloatArray
    largest: FloatArray
    """Each period's largest violation, with an allowance for rounding."""

    def __getitem__(self, rows: IntArray) -> "Excesses":
        return Excesses(self.actions[rows], self.violations[rows], self.sizes[rows], self.largest)

    def relative(self, typical_cost: float) -> FloatArray:
        return self.violations / (self.sizes + typical_cost)

    @staticmethod
    def joined(parts: Sequence["Excesses"]) -> "Excesses":
        return Excesses(
            np.concatenate([part.actions for part in parts]),
            np.concatenate([part.violations for part in parts]),
            np.concatenate([part.sizes for part in parts]),
            np.max([part.largest for part in parts], axis=0),
        )


class Shard:
    """Some states, or all, with what is worth keeping between checks of their rows."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self._ends: tuple[FreeStays, float] | None = None
        self._kept: dict[tuple[bool, int], tuple[Transitions, FloatArray]] = {}
        self._kept_for: BellmanRows | None = None

    def ends(self, model: Model) -> tuple[FreeStays, float]:
        """Which states can stay for free, and the least cost of a step in those that need not."""
        if self._ends is None:
            found, least = [], np.inf
            for _, piece in runs_of(self.sample.times, LISTED_STATES):
                few = self.sample[piece]
                listed = transitions(model, few.states, few.actions)
                found.append(free_stays(listed, few.states))
                cheapest = np.minimum.reduceat(listed.costs, listed.option_start[:-1])
                costs = cheapest.reshape(len(few), -1).sum(axis=1)
                least = costs[~found[-1].every].min(initial=least)
            self._ends = FreeStays(*map(np.concatenate, zip(*found, strict=True))), float(least)
        return self._ends

    def forget_shortlist(self) -> None:
        self._kept = {key: kept for key, kept in self._kept.items() if key[0]}

    def excesses(
        self,
        problem: BellmanRows,
        variables: FloatArray,
        proves: bool,
        among: IntArray | None = None,
        budget: Budget | None = None,
    ) -> Excesses:
        """Of all the states, or of those at the sorted positions `among`."""
        model = problem.model
        sample = self.sample if among is None else self.sample[among]
        value, discount = problem.value(variables), problem.discount
        stays = self.ends(model)[0] if problem.criterion.kind == "total" else None
        actions = np.empty((len(sample), model.action_size), np.int64)
        violations, all_sizes = np.empty((2, len(sample)))
        out = Excesses(actions, violations, all_sizes, np.full(problem.periods, -np.inf))
        in_python = isinstance(value, LinearValue) and not isinstance(value, CompiledValue)
        ahead_on: ValueFunction = value
        is_whole = proves and among is None
        if is_whole and isinstance(model, TabularMDP) and isinstance(value, CompiledValue):
            # Each state's value is then worked out once, not for each transition into it.
            ahead_on = Tabulated(value, model)
        for t, piece in runs_of(sample.times, LISTED_STATES if in_python else _STATES_AT_ONCE):
            if budget is not None and piece.start >= _ALWAYS_CHECKED:
                budget.check_overrun()
            few = sample[piece]
            if in_python:
                key = among is None, piece.start
                ahead = self._look_ahead_kept(problem, key, few, value.weights)
            else:
                ahead = look_ahead(model, ahead_on, few.states, discount, few.actions, t)
            if isinstance(value, StagedValue):
                held = model.sign * value(few.states, t) - discount * ahead.value
            else:
                held = (1 - discount) * ahead.value + problem.gain(variables)
            drift = discount * ahead.drift
            over = held - drift - ahead.cost
            if stays is not None:
                rows = piece if among is None else among[piece]
                ends = stays.some[rows] & (ahead.value > over)
                over[ends], ahead.actions[ends] = ahead.value[ends], stays.actions[rows][ends]
            sizes = np.abs(ahead.cost) + np.abs(drift)
            out.actions[piece], out.violations[piece], out.sizes[piece] = ahead.actions, over, sizes
            rounding = _ROUNDING * (sizes + np.abs(ahead.value)) if proves else 0.0
            out.largest[t] = np.max(over + rounding, initial=out.largest[t])
        return out

    def _look_ahead_kept(
        self, problem: BellmanRows, key: tuple[bool, int], few: Sample, weights: FloatArray
    ) -> Lookahead:
        """A Python basis is slow to call, so its values are kept while they fit in memory."""
        model = problem.model
        if self._kept_for is not problem:
            self._kept, self._kept_for = {}, problem
        if key in self._kept:
            listed, features = self._kept[key]
        else:
            listed = transitions(model, few.states, few.actions)
            features = problem.basis(np.concatenate([few.states, listed.next_states]))
            held = sum(f.nbytes + each.next_states.nbytes for each, f in self._kept.values())
            if held < _KEPT_BYTES or not key[0]:
                self._kept[key] = listed, features
        ahead = Lookahead.empty(model, len(few))
        look_ahead_listed(listed, features @ weights, problem.discount, model.sign, ahead)
        return ahead


class Shards:
    """One for each of the workers' slots."""

    def __init__(self, sample: Sample, model: Model, workers: Workers) -> None:
        # BLAS rounds by a row's place in its batch, so cut only between one machine's batches.
        batches = runs_of(sample.times, _STATES_AT_ONCE if model.horizon else LISTED_STATES)
        cuts = np.array([*(batch.start for _, batch in batches), len(sample)])
        even = np.linspace(0, len(sample), min(workers.slots, len(sample) // LISTED_STATES) + 1)
        edges = np.unique(cuts[np.abs(cuts - even[:, None]).argmin(axis=1)]).tolist()
        self.workers, self.starts = workers, edges[:-1]
        self._held = [
            workers.hold(Shard(sample[first:end]), "the states") for first, end in pairwise(edges)
        ]

    def map(
        self, function: Callable[..., Result], problem: Held[BellmanRows], *arguments: Any
    ) -> list[Result]:
        """function(shard, problem, *arguments) for each shard."""
        calls = [((shard, problem), (function, *arguments)) for shard in self._held]
        return self.workers.map(_with_serial_blas, calls)


def _with_serial_blas(
    shard: Shard, problem: BellmanRows, function: Callable[..., Result], *arguments: Any
) -> Result:
    with serial_blas():
        return function(shard, problem, *arguments)


def shards_of(sample: Sample, model: Model, workers: Workers | None) -> Shards | None:
    """None for a sample that is too small to be worth sending."""
    if workers is None or not workers.slots or len(sample) < LISTED_STATES:
        return None
    return Shards(sample, model, workers)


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
