"""Find the violated rows among listed states, without building the others."""

from dataclasses import dataclass

import numpy as np

from lpadp.alp.generation import TOLERANCE, Finding
from lpadp.alp.proof import proved_bound
from lpadp.alp.rows import BellmanRows, Rows, runs_of
from lpadp.alp.sample import Sample
from lpadp.basis.value import LinearValue, StagedValue
from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.lookahead import LISTED_STATES, Lookahead, look_ahead, look_ahead_listed
from lpadp.mdp.policy import CompiledValue
from lpadp.mdp.transitions import FreeStays, Transitions, free_stays, transitions

_STATES_AT_ONCE = 1 << 17
_KEPT_BYTES = 1 << 29
_SHORTLIST_PER_VARIABLE, _LEAST_SHORTLIST = 30, 5_000
_PILOT_PER_VARIABLE, _MOST_SPARE_PILOTS = 4, 2_000
_ROUNDING = 1e-14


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
class Excesses:
    """Each state's worst row: its action, its violation, and the size of its terms."""

    actions: IntArray
    violations: FloatArray
    sizes: FloatArray
    largest: FloatArray
    """Each period's largest violation, with an allowance for rounding."""


class Scan:
    """The rows of a sample: those of every action, or of the one given for each state.

    Most searches look only at a shortlist, the states that were nearest to violation when all
    were last scanned. `proves` says that the sample has every row of the model.
    """

    smoothing = 0.0

    def __init__(
        self, problem: BellmanRows, sample: Sample, rng: np.random.Generator, proves: bool = False
    ) -> None:
        self.problem, self.sample, self.proves = problem, sample, proves
        self._size = max(_SHORTLIST_PER_VARIABLE * problem.count, _LEAST_SHORTLIST)
        self._kept: dict[tuple[bool, int], tuple[Transitions, FloatArray]] = {}
        self.shortlist: IntArray | None = None
        if len(sample) > 2 * self._size:
            self.shortlist = np.sort(rng.choice(len(sample), self._size, replace=False))
        self._stays, self._least_cost = None, 0.0
        if problem.criterion.kind == "total":
            self._stays, self._least_cost = self._find_ends()

    def _find_ends(self) -> tuple[FreeStays, float]:
        """Which states can stay for free, and the least cost of a step in those that need not."""
        model, found, least = self.problem.model, [], np.inf
        for _, piece in runs_of(self.sample.times, LISTED_STATES):
            few = self.sample[piece]
            listed = transitions(model, few.states, few.actions)
            found.append(free_stays(listed, few.states))
            cheapest = np.minimum.reduceat(listed.costs, listed.option_start[:-1])
            costs = cheapest.reshape(len(few), -1).sum(axis=1)
            least = costs[~found[-1].every].min(initial=least)
        return FreeStays(*map(np.concatenate, zip(*found, strict=True))), float(least)

    def search(
        self, variables: FloatArray, typical_cost: float, most: int, complete: bool
    ) -> Finding:
        """Up to `most` of the worst rows, at most one for each state."""
        among = None if complete else self.shortlist
        found = self.excesses(variables, among)
        relative = found.violations / (found.sizes + typical_cost)
        worst = np.flatnonzero(relative > TOLERANCE)
        if len(worst) > most:
            worst = np.sort(worst[np.argpartition(relative[worst], -most)[-most:]])
        few = self.sample[worst if among is None else among[worst]]
        rows = self.problem.build(few.times, few.states, found.actions[worst]) if len(few) else None
        if among is not None:
            return Finding(rows, complete=False)
        if self.shortlist is not None:
            self.shortlist = np.sort(np.argpartition(relative, -self._size)[-self._size :])
            self._kept = {key: kept for key, kept in self._kept.items() if key[0]}
        violation, bound = float(found.largest.max()), self.bound(variables, found)
        worst_share = (
            0.0 if rows is None else float(rows.violations(variables, typical_cost)[1].max())
        )
        return Finding(rows, True, violation, worst_share, bound)

    def bound(self, variables: FloatArray, found: Excesses) -> float | None:
        if not self.proves:
            return None
        return proved_bound(self.problem, variables, found.largest, self._least_cost)

    def excesses(self, variables: FloatArray, among: IntArray | None = None) -> Excesses:
        """Of all the states, or of those at the sorted positions `among`."""
        problem, model = self.problem, self.problem.model
        sample = self.sample if among is None else self.sample[among]
        value, discount = problem.value(variables), problem.discount
        actions = np.empty((len(sample), model.action_size), np.int64)
        violations, all_sizes = np.empty((2, len(sample)))
        out = Excesses(actions, violations, all_sizes, np.full(problem.periods, -np.inf))
        in_python = isinstance(value, LinearValue) and not isinstance(value, CompiledValue)
        for t, piece in runs_of(sample.times, LISTED_STATES if in_python else _STATES_AT_ONCE):
            few = sample[piece]
            if in_python:
                ahead = self._look_ahead_kept((among is None, piece.start), few, value.weights)
            else:
                ahead = look_ahead(model, value, few.states, discount, few.actions, t)
            if isinstance(value, StagedValue):
                held = model.sign * value(few.states, t) - discount * ahead.value
            else:
                held = (1 - discount) * ahead.value + problem.gain(variables)
            drift = discount * ahead.drift
            over = held - drift - ahead.cost
            if self._stays is not None:
                rows = piece if among is None else among[piece]
                ends = self._stays.some[rows] & (ahead.value > over)
                over[ends], ahead.actions[ends] = ahead.value[ends], self._stays.actions[rows][ends]
            sizes = np.abs(ahead.cost) + np.abs(drift)
            out.actions[piece], out.violations[piece], out.sizes[piece] = ahead.actions, over, sizes
            rounding = _ROUNDING * (sizes + np.abs(ahead.value)) if self.proves else 0.0
            out.largest[t] = np.max(over + rounding, initial=out.largest[t])
        return out

    def _look_ahead_kept(
        self, key: tuple[bool, int], few: Sample, weights: FloatArray
    ) -> Lookahead:
        """A Python basis is slow to call, so its values are kept while they fit in memory."""
        problem, model = self.problem, self.problem.model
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
