"""States at which to compare two models: those near the start, and those far along walks."""

import contextlib
from typing import NamedTuple

import numpy as np

from lpadp.mdp.kinds.factored import FactoredModel
from lpadp.mdp.kinds.implicit_actions import UnlistedModel
from lpadp.mdp.kinds.sampled import SampledModel, States
from lpadp.mdp.model import Model
from lpadp.mdp.policy import Policy
from lpadp.mdp.transitions import transitions
from lpadp.runtime.arrays import IntArray
from lpadp.runtime.errors import InputError
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget, one_call

_NEAR, _FAR, _STEPS, _PATIENCE, _DIRECTIONS, _FARTHEST = 1000, 500, 1200, 40, 24, 10**6
_OUTCOMES, _PYTHON_OUTCOMES, _SLOW_OUTCOMES = 2_000_000, 400_000, 40_000
_MOST_OPTIONS = 100_000
_SECONDS = 3.0
"""For each kind of probe, which only slow functions need."""
_TRIED_WALKS, _TRIED_STEPS, _NUDGED_ENTRIES = 3, 12, 16


class Probes(NamedTuple):
    times: IntArray
    states: States
    actions: IntArray | None = None
    """For a model that cannot list its actions, one to try in each state."""


def _timed(model: Model, t: int) -> int:
    return t * (model.varies_with_time or (isinstance(model, SampledModel) and bool(model.horizon)))


class _Explorer:
    """Lists states, within a limit on the outcomes listed."""

    def __init__(self, model: Model) -> None:
        self.model, self.outcomes, self.options, self.listed = model, 0, 0, 0
        limit = _OUTCOMES if model.is_compiled else _PYTHON_OUTCOMES
        self.limit = _SLOW_OUTCOMES if getattr(model, "is_slow", False) else limit

    def step(self, states: States, t: int, seen: list[States]) -> tuple[IntArray, States]:
        """Each outcome's state, by its row, and next state. Notes rows (time, state) in `seen`."""
        listed = transitions(self.model, states, t=t if self.model.horizon else 0)
        seen.append(np.column_stack([np.full(len(states), _timed(self.model, t)), states]))
        self.outcomes += len(listed.next_states) + len(states)
        self.options, self.listed = self.options + len(listed.costs), self.listed + len(states)
        owners = np.repeat(np.arange(len(states)), np.diff(listed.first_outcomes()))
        return owners, listed.next_states

    def near(self, seen: list[States]) -> None:
        model, known = self.model, set[tuple[float, ...]]()
        layer, budget = model.start[None], Budget(_SECONDS)
        for t in range(min(model.horizon or _NEAR, _NEAR)):
            affordable = (self.limit / 3 - self.outcomes) * (self.listed + 1) / (self.outcomes + 1)
            seconds = max(budget.elapsed - budget.compile_seconds, 1e-9)
            in_time = self.listed * (_SECONDS / seconds - 1) if t else 1
            room, time = max(int(min(_NEAR - len(known), affordable, in_time)), 0), _timed(model, t)
            keys = dict.fromkeys((time, *state) for state in layer.tolist())
            if not (fresh := [key for key in keys if key not in known][:room]):
                return
            known.update(fresh)
            layer = self.step(np.array(fresh, model.start.dtype)[:, 1:].copy(), t, seen)[1]

    def far(self, seen: list[States]) -> None:
        """Each walk presses on in a direction of its own, however unlikely, to find the limits."""
        model, rng = self.model, generator(0, "probes")
        size = model.dimension
        axes = rng.permutation(size)[: _DIRECTIONS // 2, None] == np.arange(size)
        upward = np.vstack([axes, np.ones(size)])
        directions = np.vstack([upward, -upward, np.zeros(size)])
        walkers = np.tile(model.start, (len(directions), 1))
        records, last_record, budget = np.full(len(walkers), -np.inf), 0, Budget(_SECONDS)
        for t in range(min(model.horizon or _STEPS, _STEPS)):
            owners, after = self.step(walkers, t, seen)
            gains = ((after - walkers[owners]) * directions[owners]).sum(axis=1)
            order = np.lexsort((gains + 1.2 * rng.random(len(gains)), owners))
            walkers[owners[order]] = after[order]  # The last of each walker's is its best.
            if ((reached := (walkers * directions).sum(axis=1)) > records).any():
                records, last_record = np.maximum(records, reached), t
            is_stuck = t > last_record + _PATIENCE and not model.varies_with_time
            is_lost = np.abs(walkers - model.start).max() > _FARTHEST
            if is_stuck or is_lost or self.outcomes > self.limit or budget.has_used(1):
                return


def _evenly(rows: States, count: int) -> States:
    return rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(np.int64)]


def _listed(model: Model) -> Probes | None:
    explorer, near, far = _Explorer(model), list[States](), list[States]()
    for explore, seen in ((explorer.near, near), (explorer.far, far)):
        with contextlib.suppress(InputError):  # A model may break where no good policy goes.
            explore(seen)
    if not near:
        return None
    share = min(1.0, _MOST_OPTIONS * explorer.listed / explorer.options / (_NEAR + _FAR))
    walked = np.concatenate([near[0], *far])
    ends = _evenly(walked[np.append(walked.argmin(0), walked.argmax(0))], 4 * _DIRECTIONS)
    kept = np.concatenate(near)[: int(share * _NEAR) + 1], _evenly(walked, int(share * _FAR)), ends
    # With a horizon, the walks' last states lead to terminal values.
    rows = np.unique(np.concatenate([*kept, *far[-1:]]), axis=0)
    return Probes(rows[:, 0].astype(np.int64), rows[:, 1:].copy())


def _scattered(model: FactoredModel) -> Probes:
    entries = len(model.actions) * model.dimension * max(model.levels)
    count = int(np.clip(_OUTCOMES // entries, 8, _FAR))
    drawn = generator(0, "probes").integers(model.levels, size=(count, model.dimension))
    states = np.unique(np.vstack([model.box.lower, model.box.upper, drawn]), axis=0)
    return Probes(np.zeros(len(states), np.int64), states)


def _tried(model: Model, policy: Policy) -> Probes:
    """Short walks. Each action comes with its neighbours, which show where the constraints lie."""
    rng, size = generator(0, "probes"), model.action_size
    units = (rng.permutation(size)[:_NUDGED_ENTRIES, None] == np.arange(size)).astype(np.int64)
    nudges = np.vstack([np.zeros(size, np.int64), units, -units])
    states, steps = np.tile(model.start, (_TRIED_WALKS, 1)), []
    with contextlib.suppress(InputError):
        for step in range(min(model.horizon or _TRIED_STEPS, _TRIED_STEPS)):
            t = step if model.horizon else 0
            if isinstance(model, UnlistedModel):
                actions = model.random_actions(states, rng, t)
            else:
                actions = np.asarray(policy(states, t=t), np.int64).reshape(len(states), size)
            listed = transitions(model, states, actions, t)
            tries = (actions[:, None] + nudges).reshape(-1, size)
            steps.append((np.full(len(tries), t), np.repeat(states, len(nudges), axis=0), tries))
            starts = listed.first_outcomes()
            states = listed.next_states[rng.integers(starts[:-1], starts[1:])]
    if not steps:
        return Probes(np.zeros(1, np.int64), model.start[None], nudges[:1])
    return Probes(*map(np.concatenate, zip(*steps, strict=True)))


@one_call()
def probes_of(model: Model, policy: Policy) -> Probes:
    """Sorted by time. `policy` gives the actions of a model that has no other way to find one."""
    if isinstance(model, FactoredModel):
        return _scattered(model)
    return _listed(model) or _tried(model, policy)
