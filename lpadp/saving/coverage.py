"""The states that a plan covers: all of them where that is affordable, or else a wide spread."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lpadp.mdp.box import UNBOUNDED, Box
from lpadp.mdp.enumeration import Search
from lpadp.mdp.kinds.factored import FactoredModel
from lpadp.mdp.kinds.implicit_actions import UnlistedModel
from lpadp.mdp.kinds.sampled import SampledModel, States
from lpadp.mdp.model import Model
from lpadp.mdp.transitions import transitions
from lpadp.runtime.arrays import IntArray
from lpadp.runtime.errors import InputError
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget
from lpadp.saving.probes import Probes

Period = tuple[int, States]
"""A time, and states at that time. At the horizon, they have only their terminal values."""

SECONDS = 5.0
"""For listing the states of slow functions. Counts of outcomes limit the others."""
_OUTCOMES, _PYTHON_OUTCOMES = 20_000_000, 2_000_000
_OUTCOMES_PER_STATE = 5
"""What it costs to open a state, beside its outcomes."""
_SPREAD_SHARE = 0.1
"""Of the affordable states, where they cannot be all."""
_FARTHEST, _LEAP, _LEAP_OUTCOMES = 10**6, 1.2, 10_000


def _affordable(model: Model, probes: Probes) -> int:
    if isinstance(model, FactoredModel):
        outcomes = float(len(model.actions) * model.dimension * max(model.levels))
    else:
        some = probes.states[probes.times == (t := int(probes.times[-1]))]
        some = some[:: 1 + len(some) // 16]
        outcomes = len(transitions(model, some, t=t).next_states) / len(some)
    limit = _OUTCOMES if model.is_compiled else _PYTHON_OUTCOMES
    return 1 + int(limit / (outcomes + _OUTCOMES_PER_STATE))


def nearest_states(model: Model, count: int) -> States:
    """Up to `count`, in the order in which the start leads to them."""
    if isinstance(model, FactoredModel | UnlistedModel):
        return model.start[None]
    if isinstance(model, SampledModel):
        return np.vstack([model.start, transitions(model, model.start[None]).next_states])[:count]
    (search := Search(model)).run(count)
    return search.states[:count].copy()


def _tabulated(model: Model, spaces: Sequence[Any], most: int) -> list[Period]:
    """The states of a table's periods, or a sample of them."""
    rng = generator(0, "coverage")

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


def _scattered(model: Model, box: Box, count: int) -> IntArray:
    """Evenly along a bounded coordinate, and over all sizes along another."""
    draws = generator(0, "coverage").random((count, model.dimension))
    sides = np.where(box.upper < UNBOUNDED, box.upper - box.lower + 1.0, np.inf)
    offsets = np.where(np.isinf(sides), _FARTHEST**draws - 1, draws * sides)
    return np.asarray(box.lower + offsets.astype(np.int64))


def _leaps(model: Model, states: States) -> Iterator[States]:
    """From the outermost states, ever farther along each axis while the model leads outward."""
    budget = Budget(SECONDS / 5)
    for axis, side in itertools.product(range(model.dimension), (1, -1)):
        state = states[np.argmax(side * states[:, axis])][None].copy()
        with contextlib.suppress(InputError):
            while 0 < (distance := abs(state[0, axis] - model.start[axis])) < _FARTHEST:
                moves = side * (transitions(model, state).next_states[:, axis] - state[0, axis])
                step = moves.max(initial=0)
                if step <= 0 or len(moves) > _LEAP_OUTCOMES or budget.has_used(1):
                    break
                yield state.copy()
                state[0, axis] += side * step * math.ceil((_LEAP - 1) * distance / step)


def _reachable(model: Model, probes: Probes, most: int) -> States:
    box, spread = model.box, int(_SPREAD_SHARE * most) + 1
    rng = generator(0, "coverage")
    if box is not None and not isinstance(model, SampledModel):
        return rng.permutation(box.states()) if box.size <= most else _scattered(model, box, spread)
    states = probes.states
    if not isinstance(model, SampledModel):
        search = Search(model)
        with contextlib.suppress(InputError):  # A model may break where no good policy goes.
            # Most models that a short search does not exhaust have no end.
            if search.run(most // 4 + 1, Budget(SECONDS)):
                return rng.permutation(search.states)
        states = np.concatenate([search.states, states])
    # Compiled code checks no index, so it sees only states that the start is known to lead to.
    far = [] if model.is_compiled else list(_leaps(model, states))
    return np.concatenate([*far, rng.permutation(states)[: spread // 4]])


def _by_period(model: Model, most: int) -> Iterator[Period]:
    """Those that the start leads to at each time, thinned to an equal share."""
    states, rng, budget = model.start[None], generator(0, "coverage"), Budget(SECONDS)
    horizon = min(model.horizon or 1, most // 20)
    with contextlib.suppress(InputError):
        for t in range(horizon):
            after = transitions(model, states, t=t).next_states
            yield t, states
            if budget.has_used(1) or not len(after):
                return
            states = rng.permutation(np.unique(after, axis=0))[: most // 4 // horizon + 1]
        if horizon == model.horizon:
            yield horizon, states


def covered_states(model: Model, probes: Probes, policy: object) -> list[Period]:
    """Each period's states are shuffled, so that the first few are spread like the rest."""
    if probes.actions is not None:
        return []
    most = _affordable(model, probes)
    if (schedule := getattr(policy, "schedule", None)) is not None:
        return _tabulated(model, schedule.spaces, most)
    if model.horizon is not None and not isinstance(model, FactoredModel):
        return list(_by_period(model, most))
    return [(0, _reachable(model, probes, most))]
