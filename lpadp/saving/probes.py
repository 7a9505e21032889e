"""The states at which two models are compared.

The *probes* are a few, near the start and far along walks, at which every figure is kept. The
*covered* states are all those of a plan where that is affordable, or else a wide spread.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lpadp.exact.solution import RandomisedPolicy, TablePolicy
from lpadp.mdp.box import UNBOUNDED, Box
from lpadp.mdp.enumeration import StateSearch, reachable_states, sampled_layers
from lpadp.mdp.hooks import offers
from lpadp.mdp.kinds.factored import FactoredModel
from lpadp.mdp.model import Model
from lpadp.mdp.policy import Policy
from lpadp.runtime.arrays import IntArray, States
from lpadp.runtime.errors import InputError
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget, one_call

_NEAR_PROBES = 1000
_FAR_PROBES = 500
_PROBE_OUTCOMES = 2_000_000
_PYTHON_PROBE_OUTCOMES = 400_000
_SLOW_PROBE_OUTCOMES = 40_000
_PROBE_OPTIONS = 100_000
_PROBE_SECONDS = 3.0
"""For each kind of probe. Only slow functions need it, since counts of outcomes limit the rest."""
_FARTHEST = 10**6

COVER_SECONDS = 5.0
_COVER_OUTCOMES = 20_000_000
_PYTHON_COVER_OUTCOMES = 2_000_000
_OUTCOMES_PER_STATE = 5
"""What it costs to open a state, beside its outcomes."""
_SPREAD_SHARE = 0.1
"""The share of the affordable states that is covered, where they cannot be all."""

Period = tuple[int, States]
"""A time, and states at that time. At the horizon, they have only their terminal values."""

_breaking_allowed = contextlib.suppress(InputError)
"""A model may break where no good policy goes."""


class Probes(NamedTuple):
    times: IntArray
    states: States
    actions: IntArray | None = None
    """For a model that cannot list its actions, one to try in each state."""


class _Explorer:
    """Lists states as rows (time, state), within a limit on the outcomes listed."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.states = self.options = self.outcomes = 0
        limit = _PROBE_OUTCOMES if model.is_compiled else _PYTHON_PROBE_OUTCOMES
        self._limit = _SLOW_PROBE_OUTCOMES if model.is_slow else limit
        # A simulator's expectations rest on other draws in each period.
        self._is_timed = model.varies_with_time or bool(model.horizon and model.as_simulator())

    def _step(self, states: States, t: int) -> tuple[IntArray, States]:
        """Each outcome's state, by its row, and its next state."""
        listed = self.model.list_transitions(states, t=t if self.model.horizon else 0)
        self.states += len(states)
        self.options += len(listed.costs)
        self.outcomes += len(listed.next_states) + len(states)
        return listed.outcome_owners(), listed.next_states

    def _rows(self, states: States, t: int) -> States:
        return np.column_stack([np.full(len(states), t if self._is_timed else 0), states])

    def near(self) -> Iterator[States]:
        """Layer after layer from the start."""
        layer, budget = self.model.start[None], Budget(_PROBE_SECONDS)
        known: set[tuple[float, ...]] = set()
        for t in range(min(self.model.horizon or _NEAR_PROBES, _NEAR_PROBES)):
            affordable = (self._limit / 3 - self.outcomes) * (self.states + 1) / (self.outcomes + 1)
            seconds = max(budget.elapsed - budget.compile_seconds, 1e-9)
            in_time = self.states * (_PROBE_SECONDS / seconds - 1) if t else 1
            room = max(int(min(_NEAR_PROBES - len(known), affordable, in_time)), 0)
            keys = dict.fromkeys(map(tuple, self._rows(layer, t).tolist()))
            if not (fresh := [key for key in keys if key not in known][:room]):
                return
            known.update(fresh)
            rows = np.array(fresh, self.model.start.dtype)
            layer = self._step(rows[:, 1:].copy(), t)[1]
            yield rows

    def far(self, axes: int = 12, steps: int = 1200, patience: int = 40) -> Iterator[States]:
        """Each walk presses on in a direction of its own, however unlikely, to find the limits."""
        model, rng, budget = self.model, generator(0, "probes"), Budget(_PROBE_SECONDS)
        upward = np.vstack([_unit_vectors(model.dimension, axes, rng), np.ones(model.dimension)])
        directions = np.vstack([upward, -upward, np.zeros(model.dimension)])
        walkers = np.tile(model.start, (len(directions), 1))
        records, last_record = np.full(len(walkers), -np.inf), 0
        for t in range(min(model.horizon or steps, steps)):
            owners, after = self._step(walkers, t)
            yield self._rows(walkers, t)
            gains = ((after - walkers[owners]) * directions[owners]).sum(axis=1)
            order = np.lexsort((gains + 1.2 * rng.random(len(gains)), owners))
            walkers[owners[order]] = after[order]  # The last of each walker's is its best.
            if ((reached := (walkers * directions).sum(axis=1)) > records).any():
                records, last_record = np.maximum(records, reached), t
            is_stuck = t > last_record + patience and not model.varies_with_time
            is_lost = np.abs(walkers - model.start).max() > _FARTHEST
            if is_stuck or is_lost or self.outcomes > self._limit or budget.has_used(1):
                return


def _unit_vectors(size: int, most: int, rng: np.random.Generator) -> IntArray:
    return np.asarray(rng.permutation(size)[:most, None] == np.arange(size), np.int64)


def _evenly(rows: States, count: int) -> States:
    return rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(np.int64)]


def _until_broken(batches: Iterator[Any]) -> Iterator[Any]:
    with _breaking_allowed:
        yield from batches


def _explored(model: Model, most_extremes: int = 96) -> Probes | None:
    """None if even the start's actions cannot be listed."""
    explorer = _Explorer(model)
    if not (near := list(_until_broken(explorer.near()))):
        return None
    far = list(_until_broken(explorer.far()))
    affordable = _PROBE_OPTIONS * explorer.states / explorer.options
    share = min(1.0, affordable / (_NEAR_PROBES + _FAR_PROBES))
    walked = np.concatenate([near[0], *far])
    kept = [
        np.concatenate(near)[: int(share * _NEAR_PROBES) + 1],
        _evenly(walked, int(share * _FAR_PROBES)),
        _evenly(walked[np.append(walked.argmin(0), walked.argmax(0))], most_extremes),
        *far[-1:],  # With a horizon, the walks' last states lead to terminal values.
    ]
    rows = np.unique(np.concatenate(kept), axis=0)
    return Probes(rows[:, 0].astype(np.int64), rows[:, 1:].copy())


def _tried(model: Model, policy: Policy, walks: int = 3, steps: int = 12) -> Probes:
    """Short walks. Each action comes with its neighbours, which show where the constraints lie."""
    rng, size = generator(0, "probes"), model.action_size
    units = _unit_vectors(size, 16, rng)
    nudges = np.vstack([np.zeros(size, np.int64), units, -units])
    states, found = np.tile(model.start, (walks, 1)), []
    with _breaking_allowed:
        for step in range(min(model.horizon or steps, steps)):
            t = step if model.horizon else 0
            if not model.lists_actions and offers(model, "greedy"):
                actions = model.random_actions(states, rng, t)
            else:
                actions = np.asarray(policy(states, t=t), np.int64).reshape(len(states), size)
            listed = model.list_transitions(states, actions, t)
            tries = (actions[:, None] + nudges).reshape(-1, size)
            found.append((np.full(len(tries), t), np.repeat(states, len(nudges), axis=0), tries))
            starts = listed.first_outcomes()
            states = listed.next_states[rng.integers(starts[:-1], starts[1:])]
    if not found:
        return Probes(np.zeros(1, np.int64), model.start[None], nudges[:1])
    return Probes(*map(np.concatenate, zip(*found, strict=True)))


def _scattered(box: Box, count: int, rng: np.random.Generator) -> IntArray:
    """Evenly along a bounded coordinate, and over all sizes along another."""
    draws = rng.random((count, len(box.lower)))
    sides = np.where(box.upper < UNBOUNDED, box.upper - box.lower + 1.0, np.inf)
    offsets = np.where(np.isinf(sides), _FARTHEST**draws - 1, draws * sides)
    return np.asarray(box.lower + offsets.astype(np.int64))


def _entries_per_state(model: FactoredModel) -> int:
    return len(model.actions) * model.dimension * int(max(model.levels))


@one_call()
def probes_of(model: Model, policy: Policy) -> Probes:
    """Sorted by time. `policy` gives the actions of a model that has no other way to find one."""
    if (factored := model.as_factored()) is None:
        return _explored(model) or _tried(model, policy)
    count = int(np.clip(_PROBE_OUTCOMES // _entries_per_state(factored), 8, _FAR_PROBES))
    drawn = _scattered(factored.box, count, generator(0, "probes"))
    states = np.unique(np.vstack([factored.box.lower, factored.box.upper, drawn]), axis=0)
    return Probes(np.zeros(len(states), np.int64), states)


def nearest_states(model: Model, count: int) -> States:
    """Up to `count`, in the order in which the start leads to them."""
    start = model.start[None]
    if model.as_factored() is not None or not model.lists_actions:
        return start
    if not model.has_dynamics:
        return np.vstack([start, model.list_transitions(start).next_states])[:count]
    return reachable_states(model, count)[0][:count]


def _affordable_states(model: Model, probes: Probes) -> int:
    if (factored := model.as_factored()) is not None:
        outcomes: float = _entries_per_state(factored)
    else:
        some = probes.states[probes.times == (t := int(probes.times[-1]))]
        some = some[:: 1 + len(some) // 16]
        outcomes = len(model.list_transitions(some, t=t).next_states) / len(some)
    limit = _COVER_OUTCOMES if model.is_compiled else _PYTHON_COVER_OUTCOMES
    return 1 + int(limit / (outcomes + _OUTCOMES_PER_STATE))


def _of_table(
    model: Model, spaces: Sequence[Any], most: int, rng: np.random.Generator
) -> list[Period]:
    """The states of an exact solve's periods, or a sample of them."""

    def sample(some: Sequence[Any]) -> list[IntArray]:
        total = sum(space.count for space in some)
        share = 1.0 if total <= most else _SPREAD_SHARE * most / total
        sizes = [(space, math.ceil(share * space.count)) for space in some]
        return [space.states(rng.choice(space.count, size, replace=False)) for space, size in sizes]

    ends = [(model.horizon, sample(spaces[-1:])[0])] if model.horizon else []
    spaces = spaces[: model.horizon or 1]
    if model.varies_with_time:
        return [*ends, *enumerate(sample(spaces))]
    if len(spaces := list(dict.fromkeys(spaces))) == 1:
        return [*ends, (0, sample(spaces)[0])]
    states = np.unique(np.concatenate([space.states() for space in spaces]), axis=0)
    kept = len(states) if len(states) <= most else math.ceil(_SPREAD_SHARE * most)
    return [*ends, (0, rng.permutation(states)[:kept])]


def _leaps(
    model: Model, states: States, growth: float = 0.2, most_outcomes: int = 10_000
) -> Iterator[States]:
    """From the outermost states, ever farther along each axis while the model leads outward."""
    budget = Budget(COVER_SECONDS / 5)
    for axis, side in itertools.product(range(model.dimension), (1, -1)):
        state = states[np.argmax(side * states[:, axis])][None].copy()
        with _breaking_allowed:
            while 0 < (distance := abs(state[0, axis] - model.start[axis])) < _FARTHEST:
                moves = side * (model.list_transitions(state).next_states[:, axis] - state[0, axis])
                step = moves.max(initial=0)
                if step <= 0 or len(moves) > most_outcomes or budget.has_used(1):
                    break
                yield state.copy()
                state[0, axis] += side * step * math.ceil(growth * distance / step)


def _reachable(model: Model, probes: Probes, most: int, rng: np.random.Generator) -> States:
    box, spread, states = model.box, int(_SPREAD_SHARE * most) + 1, probes.states
    if model.has_dynamics and box is not None:
        return rng.permutation(box.states()) if box.size <= most else _scattered(box, spread, rng)
    if model.has_dynamics:
        search = StateSearch(model)
        with _breaking_allowed:
            # Most models that a short search does not exhaust have no end.
            if search.run(most // 4 + 1, Budget(COVER_SECONDS)):
                return rng.permutation(search.states)
        states = np.concatenate([search.states, states])
    # Compiled code checks no index, so it sees only states that the start is known to lead to.
    far = [] if model.is_compiled else list(_leaps(model, states))
    return np.concatenate([*far, rng.permutation(states)[: spread // 4]])


def _by_period(model: Model, horizon: int, most: int, rng: np.random.Generator) -> Iterator[Period]:
    """Those that the start leads to at each time, thinned to an equal share."""
    periods, budget = min(horizon, most // 20), Budget(COVER_SECONDS)
    layers = _until_broken(sampled_layers(model, most // 4 // max(periods, 1) + 1, rng))
    times = range(horizon + 1 if periods == horizon else periods)
    for t, (states, _) in zip(times, layers, strict=False):
        if len(states):
            yield t, states
        if budget.has_used(1):
            return


def covered_states(model: Model, probes: Probes, policy: object) -> list[Period]:
    """Each period's states are shuffled, so that the first few are spread like the rest."""
    if probes.actions is not None:
        return []
    most, rng = _affordable_states(model, probes), generator(0, "coverage")
    if isinstance(policy, TablePolicy | RandomisedPolicy):  # Only these hold a list of states.
        return _of_table(model, policy.schedule.spaces, most, rng)
    if model.horizon is not None and model.as_factored() is None:
        return list(_by_period(model, model.horizon, most, rng))
    return [(0, _reachable(model, probes, most, rng))]
