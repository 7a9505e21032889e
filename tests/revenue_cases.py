"""Small revenue networks, and their dynamic program written out plainly."""

import itertools
from unittest import mock

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from scipy import optimize, sparse

from lpadp.models import NetworkRevenue
from lpadp.runtime.time_limits import Budget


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


def approximate_lp(model, features):
    """The optimum of the approximate LP over `features` (states, K), with every row listed.

    The columns are the weights of each period, then each request's gain in each state.
    """
    states, periods = every_state(model), model.horizon
    after = states[:, None] - model.incidence.T
    state, itinerary = np.nonzero((after >= 0).all(axis=2))
    following = np.ravel_multi_index(after[state, itinerary].T, model.capacities + 1)
    owner = sparse.csr_array(np.arange(len(states))[:, None] == state, dtype=float)
    later = model.discount * sparse.eye_array(periods, k=1)
    expected_gain = sparse.block_diag([owner * row[itinerary] for row in model.probabilities])
    bellman = [sparse.kron(later - sparse.eye_array(periods), features), expected_gain]
    gain = [
        sparse.kron(later, features[following] - features[state]),
        -sparse.eye_array(periods * len(state)),
    ]
    rows, weights = sparse.block_array([bellman, gain]), periods * features.shape[1]
    limits = np.append(np.zeros(periods * len(states)), -np.tile(model.fares[itinerary], periods))
    objective = np.pad(features[-1], (0, rows.shape[1] - features.shape[1]))
    bounds = [(None, None)] * weights + [(0, None)] * (rows.shape[1] - weights)
    return optimize.linprog(objective, rows, limits, bounds=bounds).fun


def affine_features(model):
    return np.pad(every_state(model), ((0, 0), (1, 0)), constant_values=1).astype(float)


def separable_features(model):
    columns = zip(every_state(model).T, model.capacities, strict=True)
    return np.hstack([np.eye(capacity + 1)[seats] for seats, capacity in columns])


def examples(count):
    return settings(derandomize=True, deadline=None, max_examples=count)


def stopped_after(checks, interrupt):
    """Run out of time, or meet Ctrl-C, at a given look at the clock."""
    count = itertools.count()

    def spent(budget):
        looks = next(count)
        if interrupt and looks == checks:
            raise KeyboardInterrupt
        return not interrupt and looks >= checks

    return mock.patch.object(Budget, "spent", property(spent))
