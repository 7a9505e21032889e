"""States for a fit: a policy's own visits, mixed with wider samples."""

import numpy as np

from lpadp.improvement.search.trial import look_at
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy
from lpadp.runtime.arrays import IntArray
from lpadp.runtime.time_limits import Budget
from lpadp.simulation.policies import RandomPolicy
from lpadp.simulation.replications import Replications

_DETOURS, _LOOKS_AFTER_A_DETOUR = 4, 8


def resample(visits: IntArray, count: int, rng: np.random.Generator) -> IntArray:
    return visits[rng.integers(len(visits), size=count)]


def distinct(states: IntArray) -> tuple[IntArray, IntArray]:
    """The distinct rows, and each row's place among them. NumPy's `axis=0` is far slower."""
    whole = np.ascontiguousarray(states).view(np.dtype((np.void, states.shape[1] * 8))).ravel()
    _, firsts, places = np.unique(whole, return_index=True, return_inverse=True)
    return states[firsts], places


def look_spacing(model: Model, visits: IntArray, rng: np.random.Generator, scale: float) -> int:
    """About the number of steps in which each coordinate changes twice."""
    states = resample(visits, int(1024 * scale), rng)
    runs = Replications(model, RandomPolicy(model), rng, len(states), starts=states)
    runs.advance(1)
    changes = (runs.states != states).sum() / len(states)
    return int(np.clip(2 * model.dimension / max(changes, 1e-9), 2, 256))


def scattered(
    model: Model,
    visits: IntArray,
    count: int,
    rng: np.random.Generator,
    spread: float,
    evenness: float,
    scatter: float,
) -> IntArray:
    """States of the model's box, with geometric coordinates `spread` times as large as visited.

    `evenness` moves each coordinate's mean toward that of all. Each state also has a log-normal
    factor of its own, with deviation `scatter`, so that a few lie far out.
    """
    box = model.box
    assert box is not None
    means = (visits - box.lower).mean(axis=0)
    means = spread * (evenness * means.mean() + (1 - evenness) * means) + 0.05
    scaled = means * np.exp(scatter * rng.standard_normal((count, 1)))
    levels = rng.geometric(1 / (1 + scaled)) - 1
    return np.asarray(box.lower + levels % (box.upper - box.lower + 1))


def detours(
    model: Model,
    policy: AnyPolicy,
    visits: IntArray,
    count: int,
    rng: np.random.Generator,
    steps: float,
    budget: Budget,
) -> IntArray:
    """States on the way back from about `steps` random actions. Each one can be reached.

    Detours begin most often at rare visits, and later ones also where earlier ones led.
    """
    found: list[IntArray] = []
    for _ in range(_DETOURS):
        pool = np.concatenate([resample(visits, count // _DETOURS + 1, rng), *found])
        runs = count // (_DETOURS * _LOOKS_AFTER_A_DETOUR) + 1
        starts = pool[rng.choice(len(pool), runs, p=_rarity(pool))]
        away = Replications(model, RandomPolicy(model), rng, runs, starts=starts)
        times = np.unique(np.ceil(steps * np.array([0.25, 0.5, 1, 2]))).astype(np.int64)
        ends = look_at(away, times, budget)[0]
        back = Replications(model, policy, rng, runs, starts=resample(ends, runs, rng))
        gap = max(round(steps / 2), 1)
        found.append(look_at(back, gap * np.arange(_LOOKS_AFTER_A_DETOUR), budget)[0])
    return np.concatenate(found)[:count]


def _rarity(states: IntArray) -> np.ndarray:
    """Probabilities that favour states with a seldom seen level in some coordinate."""
    rarity = np.zeros(len(states))
    for column in states.T:
        _, levels, repeats = np.unique(column, return_inverse=True, return_counts=True)
        rarity += repeats[levels] ** -0.5
    return np.asarray(rarity / rarity.sum())
