"""Large costs that only several unlikely steps lead to, by importance sampling.

Short walks begin with an unlikely outcome and favour further ones. Each is weighted by its
likelihood ratio, as in the failure biasing of reliability models.
"""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from lpadp.exact.following import Moves, moves_of
from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.state_index import StateIndex, state_numbers
from lpadp.simulation.replications import Replications
from lpadp.simulation.shared import Simulation

STEPS, _MOST_WALKS = 16, 256
_BIASES = 0.5, 0.9
"""The chance of an unlikely outcome, in one half of the walks and in the other."""
_OUTLIER = 1000
"""A cost is large if it is so many times the median of the states that the walks start from."""


class LargeCosts(NamedTuple):
    rates: FloatArray
    """Per step. A cost counts once for each unlikely step before it, so they may be too high."""
    sizes: FloatArray
    least: float
    """The most that the walks of any one length add to the mean, which counts no cost twice."""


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


def large_costs(
    simulation: Simulation, rng: np.random.Generator, visited: IntArray, first: int
) -> Generator[None, None, LargeCosts]:
    """Those that are met from a sample of visits, at time `first`."""
    model, count = simulation.model, min(8 * simulation.batch, _MOST_WALKS)
    visits = np.bincount(state_numbers(index := StateIndex.of(visited), visited))
    rows = rng.integers(len(visits), size=count)  # Or a state where runs end could take them all.
    states, weights = index.states[rows], visits[rows] / visits.mean() / count
    biases, usual, found = rng.choice(_BIASES, count), 0.0, []
    for step in range(min(STEPS, (model.horizon or STEPS) - first)):
        t = first + step if model.horizon else 0
        runs = Replications(model, simulation.policy, rng, count, starts=states, t=t)
        moves = moves_of(model, states, actions := runs.actions(), t)
        costs = moves.costs if simulation.cost is None else simulation.cost(states, actions, t)
        usual = usual if step else float(np.median(np.abs(costs)) or np.abs(costs).mean())
        is_large = (np.abs(costs) > _OUTLIER * usual) & bool(step)
        found.append((weights[is_large], costs[is_large] * model.discount**step))
        drawn, ratios = _draw(moves, biases if step else np.ones(count), rng)
        has_ended = (moves.chances[drawn] == 1) & (moves.next_states[drawn] == states).all(axis=1)
        if not len(live := np.flatnonzero((ratios > 0) & ~is_large & ~has_ended)):
            break
        rows = np.resize(live, count)  # The others are split to take the free places.
        weights = (weights * ratios)[rows] / np.bincount(rows)[rows]
        states, biases = moves.next_states[drawn[rows]], biases[rows]
        yield
    rates, sizes = map(np.concatenate, zip(*found, strict=True))
    return LargeCosts(rates, sizes, max(float(each @ np.abs(size)) for each, size in found))
