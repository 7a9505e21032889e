"""Small revenue networks, and their dynamic program written out plainly."""

import itertools

import numpy as np
from hypothesis import strategies as st

from lpadp.models import NetworkRevenue


def random_network(seed, legs=3, itineraries=5, periods=6, most_seats=3, least_seats=0, **options):
    """Routes of any length, with some fares and probabilities of 0."""
    rng = np.random.default_rng(seed)
    incidence = rng.random((legs, itineraries)) < 0.35
    incidence[rng.integers(legs, size=itineraries), np.arange(itineraries)] = True
    fares = rng.integers(0, 20, itineraries) * incidence.sum(axis=0)
    probabilities = rng.dirichlet(np.ones(itineraries + 1), periods)[:, 1:]
    probabilities *= rng.random(probabilities.shape) < 0.9
    capacities = rng.integers(least_seats, most_seats + 1, legs)
    return NetworkRevenue(capacities, incidence, fares, probabilities, **options)


networks = st.builds(
    random_network,
    seed=st.integers(0, 10**6),
    legs=st.integers(1, 4),
    itineraries=st.integers(1, 6),
    periods=st.integers(1, 9),
    least_seats=st.sampled_from([1, 0]),
    discount=st.sampled_from([None, None, 0.8]),
)


def every_state(model):
    return np.array(list(itertools.product(*(range(seats + 1) for seats in model.capacities))))


def values(model, policy=None):
    """(periods + 1, states): the revenue to come under `policy`, by default the best one."""
    states = every_state(model)
    after = states[:, None] - model.incidence.T
    possible = (after >= 0).all(axis=2)
    following = np.ravel_multi_index(after.T, model.capacities + 1, mode="clip").T
    table = np.zeros((model.horizon + 1, len(states)))
    for t in reversed(range(model.horizon)):
        later = model.discount * table[t + 1]
        gain = model.fares + later[following] - later[:, None]
        accept = gain > 0 if policy is None else policy(states, t=t)
        table[t] = later + (gain * accept * possible) @ model.probabilities[t]
    return table


def revenue(model, policy=None):
    """The expected revenue from the start."""
    return values(model, policy)[0, -1]
