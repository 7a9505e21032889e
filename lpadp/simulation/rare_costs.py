"""What outcomes that a simulation seldom or never draws could add to its mean.

The unlikely outcomes of a sample of visited states are taken on purpose. Each is run on beside
the likeliest outcome of its state, on common random numbers, and the difference is its effect.

A large cost that only several unlikely steps lead to is found by importance sampling. Short walks
begin with an unlikely outcome and favour further ones. Each is weighted by its likelihood ratio,
as in the failure biasing of reliability models.
"""

from collections.abc import Generator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lpadp.mdp.model import Model
from lpadp.mdp.state_index import distinct
from lpadp.mdp.transitions import Moves, moves_of
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import failure_text
from lpadp.runtime.threads import batches
from lpadp.runtime.time_limits import OutOfTime
from lpadp.simulation.estimate import half_width
from lpadp.simulation.replications import Replications
from lpadp.simulation.shared_runs import Simulation

_WALK_STEPS = 16
_MOST_WALKS = 256
_BIASES = 0.5, 0.9
"""The chance of an unlikely outcome, in one half of the walks and in the other."""
_OUTLIER = 1000
"""A cost is large if it is so many times the median of the states that the walks start from."""
_UNLIKELY, _COMMON_DRAWS = 0.01, 2000
"""An outcome is tried unless it is likelier than this, or could have been drawn this often."""
_ENOUGH_DRAWS = 30
_SMALL_SHIFT = 1 / 16
"""One draw that moves the mean by less than this share of the half-width is ordinary noise."""
_OBSERVATIONS = 256
_MOST_ENTRIES = 1 << 22
_SCREENED_BATCHES, _SCREENED_STEPS = 32, 2
_WALKS_EXCESS = 2
_BLOCKS = 8
_FOLLOWED = 16
_LASTING_STEPS = 1 << 14

Work = Generator[None, None, "RareOutcomes"]


def _draw(
    moves: Moves, biases: FloatArray, rng: np.random.Generator
) -> tuple[IntArray, FloatArray]:
    """Each walk's outcome and likelihood ratio. Unlikely is under half of the likeliest.

    With a bias of 1, a walk that has no unlikely outcome gets the ratio 0.
    """
    owners, chances, count = moves.owners, moves.chances, len(biases)
    likeliest = np.zeros(count)
    np.maximum.at(likeliest, owners, chances)
    is_unlikely = (chances > 0) & (chances < likeliest[owners] / 2)
    unlikely = np.bincount(owners, is_unlikely, count)
    bias = (biases * (unlikely > 0))[owners]
    biased = (1 - bias) * chances + bias * is_unlikely / np.maximum(unlikely[owners], 1)
    order = np.argsort(owners, kind="stable")
    places = np.searchsorted(np.cumsum(biased[order]), np.arange(count) + rng.random(count))
    drawn = order[np.minimum(places, len(order) - 1)]
    ratios = chances[drawn] / np.maximum(biased[drawn], 1e-300)
    return drawn, ratios * ((unlikely > 0) | (biases < 1))


class RareOutcomes(NamedTuple):
    """Rates are for one episode or, under average cost, for one step."""

    rates: FloatArray = np.zeros(0)
    effects: FloatArray = np.zeros(0)
    """The change in cost from one draw, largest in size first."""
    lasting_rate: float = 0.0
    lasting_effect: float = 0.0
    """The change in the mean from outcomes that a run does not come back from."""
    fault: str = ""
    """The error that ended the search, if one did."""

    @property
    def size(self) -> float:
        """What they would add to the mean if all were costs."""
        return float(self.rates @ np.abs(self.effects))

    def allowance(self, exposure: float, width: float) -> float:
        """To add to the half-width of a mean over so many episodes or steps.

        A shortfall counts twice, since the rates and effects are themselves estimates.
        """
        shifts = np.abs(self.effects) / exposure
        shifts = np.where(shifts > _SMALL_SHIFT * width, shifts, 0)
        return abs(self._lasting(exposure)) + 2 * float(self._shortfalls(exposure) @ shifts)

    def missed(self, exposure: float) -> float:
        """The cost that such a mean may well lack."""
        return self._lasting(exposure) + float(self._shortfalls(exposure) @ self.effects) / exposure

    def _shortfalls(self, exposure: float) -> FloatArray:
        """Outcomes with λ expected draws fall short by about √λ, or by all if λ is small."""
        draws = np.minimum(np.cumsum(self.rates) * exposure, _ENOUGH_DRAWS)
        return np.diff(np.minimum(draws, np.sqrt(draws)), prepend=0)

    def _lasting(self, exposure: float) -> float:
        return self.lasting_effect if self.lasting_rate * exposure < _ENOUGH_DRAWS else 0.0


class _Forks(NamedTuple):
    """Pairs of states that differ by one unlikely outcome."""

    states: IntArray
    """(n, 2, d): after the unlikely outcome, and after the likeliest."""
    times: IntArray
    """When they are reached, or 0 with no horizon."""
    rates: FloatArray
    weights: FloatArray
    """The discount up to then."""
    kinds: IntArray

    def even_shares(self) -> FloatArray:
        """The same for each kind, so that the many outcomes of one do not crowd out another."""
        shares: FloatArray = 1 / np.bincount(self.kinds)[self.kinds]
        return shares / float(shares.sum())

    def sample(self, shares: FloatArray, count: int, rng: np.random.Generator) -> "_Forks":
        """A systematic sample, whose rates stand for those of all."""
        ends = np.cumsum(shares)
        rows = np.searchsorted(ends, (np.arange(count) + rng.random()) * ends[-1] / count)
        drawn = _Forks._make(array[rows] for array in self)
        return drawn._replace(rates=drawn.rates * ends[-1] / (count * shares[rows]))


def _forks(
    model: Model, states: IntArray, actions: IntArray, t: int, unlikely: float
) -> tuple[IntArray, FloatArray, IntArray]:
    """Unlikely next states beside the likeliest (m, 2, d), their chances, and the likeliest.

    In a factored model, one coordinate at a time is unlikely.
    """
    if (factored := model.as_factored()) is not None:
        chances = factored.step(states, actions)[1]
        owners, coordinates, levels = np.nonzero((chances > 0) & (chances < unlikely))
        usual = chances.argmax(axis=2)
        both = np.repeat(usual[owners, None], 2, axis=1)
        both[np.arange(len(owners)), 0, coordinates] = levels
        return both, chances[owners, coordinates, levels], usual
    moves = moves_of(model, states, actions, t)
    order = np.lexsort((-moves.chances, moves.owners))
    usual = moves.next_states[order[np.searchsorted(moves.owners[order], range(len(states)))]]
    rare = moves.chances < unlikely
    both = np.stack([moves.next_states[rare], usual[moves.owners[rare]]], axis=1)
    return both, moves.chances[rare], usual


@dataclass
class _OutcomeSearch:
    simulation: Simulation
    rng: np.random.Generator
    observations: int
    common_rate: float
    visited: dict[int, IntArray] = field(default_factory=dict)
    """The states of the fresh runs, by time."""

    @property
    def model(self) -> Model:
        return self.simulation.model

    def pairs(
        self, starts: IntArray, length: int, unlikely: float
    ) -> Generator[None, None, _Forks]:
        """The unlikely outcomes along fresh runs. Their rates are for one whole run."""
        model, policy, rng = self.model, self.simulation.policy, self.rng
        early = self.observations // 4
        marks = np.linspace(min(early, length), length, self.observations - early + 1, dtype=int)
        edges = np.union1d(np.arange(marks[0]), marks)
        times = rng.integers(edges[:-1], edges[1:])
        runs, found = Replications(model, policy, rng, len(starts), starts=starts), []
        for t, span in zip(times.tolist(), np.diff(edges), strict=True):
            while runs.t < t:
                runs.advance(t)
                yield
            count, room = len(runs.states), 1 + _MOST_ENTRIES // (len(times) * model.dimension)
            both, chances, usual = _forks(model, runs.states, runs.actions(), t, unlikely)
            kept = rng.permutation(len(chances))[:room]
            visits = np.full(len(kept), span / count * len(chances) / max(len(kept), 1))
            found.append((both[kept], np.full(len(kept), t + 1), chances[kept], visits, usual))
            self.visited[t] = runs.states.copy()
            runs.keep(max(count * room // (len(chances) + 1), 2))
            yield
        return self._merged(*map(np.concatenate, zip(*found, strict=True)))

    def _merged(
        self,
        states: IntArray,
        times: IntArray,
        chances: FloatArray,
        visits: FloatArray,
        seen: IntArray,
    ) -> _Forks:
        """One pair for each state that an unlikely outcome leads to, at its earliest."""
        model = self.model
        weights, times = model.discount ** times.astype(float), times * bool(model.horizon)
        numbers = distinct(np.column_stack([states[:, 0], times]))[1]
        first = np.unique(numbers, return_index=True)[1]
        rates = np.bincount(numbers, chances * visits * weights) / (weights[first] + 1e-300)
        # A kind is an order of magnitude, and a coordinate that leaves its usual range.
        after = states[first, 0]
        is_new = (after < seen.min(axis=0)) | (after > seen.max(axis=0))
        coordinates = (is_new * np.arange(1, model.dimension + 1)).max(axis=1)
        kinds = 20 * coordinates + np.minimum(-np.log10(chances[first]), 19).astype(np.int64)
        return _Forks(states[first], times[first], rates, weights[first], kinds)

    def _run(self, states: IntArray, t: int, until: int) -> Generator[None, None, FloatArray]:
        """Move pairs of states on in place, and return the differences in cost."""
        model, simulation, count = self.model, self.simulation, len(states)
        starts = np.concatenate([states[:, 0], states[:, 1]])
        runs = Replications(
            model,
            simulation.policy,
            self.rng,
            2 * count,
            model.discount,
            starts=starts,
            t=t,
            streams=count,
            cost=simulation.cost,
        )
        while runs.t < until:
            runs.advance(until)
            yield
        states[:] = np.stack(np.split(runs.states, 2), axis=1)
        costs = runs.totals()
        return costs[:count] - costs[count:]

    def screen(self, pairs: _Forks, size: int) -> Generator[None, None, FloatArray]:
        """The effects within the first few steps."""
        effects = np.zeros(len(pairs.times))
        for t in np.unique(pairs.times).tolist():
            rows = np.flatnonzero(pairs.times == t)
            until = min(t + _SCREENED_STEPS, self.model.horizon or _SCREENED_STEPS)
            for few in batches(len(rows), size):
                effects[rows[few]] = yield from self._run(pairs.states[rows[few]], t, until)
        return effects * pairs.weights

    def follow(self, pairs: _Forks, end: int) -> Generator[None, None, FloatArray]:
        """The effects up to a time. Each pair joins the run at its own."""
        effects = np.zeros(len(pairs.times))
        for t, until in pairwise([*np.unique(pairs.times).tolist(), end]):
            # Those that ran up to the horizon have had their final values.
            rows = np.flatnonzero(pairs.times <= t if t < until else pairs.times == t)
            added = yield from self._run(states := pairs.states[rows], t, until)
            effects[rows] += self.model.discount ** (t - pairs.times[rows]) * added
            pairs.states[rows] = states
        return effects * pairs.weights

    def persist(self, pairs: _Forks, effects: FloatArray, length: int) -> Work:
        """With no discount, go on with the pairs that stay apart and still differ in cost."""
        rates, live = pairs.rates, np.arange(len(effects))
        counted, drifts = np.ones(len(effects)), np.zeros(len(effects))
        while len(live) and length <= _LASTING_STEPS:
            states, blocks = pairs.states[live], np.zeros((_BLOCKS, len(live)))
            for block in blocks:
                block[:] = yield from self._run(states, 0, length // _BLOCKS)
            pairs.states[live], totals = states, blocks.sum(axis=0)
            effects[live] += counted[live] * totals
            drifts[live], is_apart = totals / length, (states[:, 0] != states[:, 1]).any(axis=1)
            is_clear = np.abs(blocks.mean(axis=0)) > 2 * np.array([*map(half_width, blocks.T)])
            live, length = live[is_apart & is_clear], 2 * length
            if rates[live].sum() > self.common_rate:
                return _ranked(rates, effects)
            if len(live) > _FOLLOWED:  # The most telling go on, and count for the others too.
                stakes = (counted * rates * np.abs(drifts))[live]
                kept = np.argsort(-np.abs(drifts[live]), kind="stable")[:_FOLLOWED]
                counted[live := live[kept]] *= stakes.sum() / (stakes[kept].sum() + 1e-300)
        lasting = float(max(drifts[live], key=abs, default=0))
        if lasting and self.model.criterion.kind == "total":
            lasting *= np.inf
        return _ranked(rates, effects)._replace(
            lasting_rate=float(rates[live].sum()), lasting_effect=lasting
        )

    def outcomes(self, starts: IntArray, length: int, unlikely: float) -> Work:
        model, rng, size = self.model, self.rng, max(self.simulation.batch // 2, 1)
        pairs = yield from self.pairs(starts, length, unlikely)
        if not len(pairs.rates):
            return RareOutcomes()
        if model.criterion.kind == "average":
            pairs = pairs._replace(rates=pairs.rates / length)
        if len(pairs.rates) > _SCREENED_BATCHES * size:
            pairs = pairs.sample(pairs.even_shares(), _SCREENED_BATCHES * size, rng)
        variances = pairs.rates * (yield from self.screen(pairs, size)) ** 2
        pairs = pairs.sample(pairs.even_shares() + variances / (variances.sum() or 1), size, rng)
        if model.horizon is not None or model.discount < 1:
            effects = yield from self.follow(pairs, model.horizon or 2 * length)
            return _ranked(pairs.rates, effects)
        length = min(max(length, 64), 256)
        return (yield from self.persist(pairs, (yield from self.follow(pairs, length)), length))

    def walks(self, first: int, pool: IntArray) -> Generator[None, None, list[RareOutcomes]]:
        """After each step, the large costs that walks meet from a pool of visits at time `first`.

        Their rates are per step. A cost counts once for each unlikely step before it.
        """
        model, simulation, rng = self.model, self.simulation, self.rng.spawn(1)[0]
        count, (seen, numbers) = min(8 * simulation.batch, _MOST_WALKS), distinct(pool)
        visits = np.bincount(numbers)
        rows = rng.integers(len(visits), size=count)  # Or a state where runs end could take all.
        states, weights = seen[rows], visits[rows] / visits.mean() / count
        biases, usual, found = rng.choice(_BIASES, count), 0.0, []
        for step in range(min(_WALK_STEPS, (model.horizon or _WALK_STEPS) - first)):
            t = first + step if model.horizon else 0
            runs = Replications(model, simulation.policy, rng, count, starts=states, t=t)
            moves = moves_of(model, states, actions := runs.actions(), t)
            costs = moves.costs if simulation.cost is None else simulation.cost(states, actions, t)
            usual = usual if step else float(np.median(np.abs(costs)) or np.abs(costs).mean())
            is_large = (np.abs(costs) > _OUTLIER * usual) & bool(step)
            found.append(RareOutcomes(weights[is_large], costs[is_large] * model.discount**step))
            drawn, ratios = _draw(moves, biases if step else np.ones(count), rng)
            after = moves.next_states[drawn]
            has_ended = (moves.chances[drawn] == 1) & (after == states).all(axis=1)
            if not len(live := np.flatnonzero((ratios > 0) & ~is_large & ~has_ended)):
                break
            rows = np.resize(live, count)  # The others are split to take the free places.
            weights = (weights * ratios)[rows] / np.bincount(rows)[rows]
            states, biases = after[rows], biases[rows]
            yield
        return found

    def with_bad_luck(self, found: RareOutcomes, length: int) -> Work:
        """With the costs of several unlikely steps, if one step explains little of them."""
        model, visited = self.model, self.visited
        first, pool = 0, np.concatenate(list(visited.values()))
        if model.horizon is not None:
            first = max(t for t in visited if t <= max(model.horizon - _WALK_STEPS, 0) // 2)
            pool = visited[first]
        by_length = yield from self.walks(first, pool)
        is_average = model.criterion.kind == "average"
        steps = 1 if is_average else float((model.discount ** np.arange(length)).sum())
        # The walks of any one length count no cost twice.
        if steps * max(each.size for each in by_length) <= _WALKS_EXCESS * found.size:
            return found
        rates = np.concatenate([found.rates, *(steps * each.rates for each in by_length)])
        both = _ranked(rates, np.concatenate([each.effects for each in (found, *by_length)]))
        return found._replace(rates=both.rates, effects=both.effects)


def _ranked(rates: FloatArray, effects: FloatArray) -> RareOutcomes:
    order = np.argsort(-np.abs(effects))
    return RareOutcomes(rates[order], effects[order])


def rare_outcomes(
    simulation: Simulation,
    rng: np.random.Generator,
    starts: IntArray,
    length: int,
    steps: float,
    observations: int = _OBSERVATIONS,
    common_rate: float = np.inf,
) -> Work:
    """Those of runs of this length from `starts`, in a simulation that has taken `steps` steps.

    Outcomes that come more often than `common_rate` are not followed far.
    """
    model, unlikely = simulation.model, min(_UNLIKELY, _COMMON_DRAWS / steps)
    is_factored = model.as_factored() is not None
    if not (model.lists_outcomes or is_factored):
        return RareOutcomes()
    if (events := model.as_events()) is not None:
        chances = events.table.probabilities
        if chances[chances > 0].min(initial=1) >= unlikely:
            return RareOutcomes()
    search, found = _OutcomeSearch(simulation, rng, observations, common_rate), None
    try:
        found = yield from search.outcomes(starts, length, unlikely)
        if is_factored:  # A walk would have to list its outcomes, which are too many.
            return found
        return (yield from search.with_bad_luck(found, length))
    except OutOfTime:
        raise
    except Exception as error:  # A user's function may raise anything where no run has been.
        return found or RareOutcomes(fault=failure_text(error))
