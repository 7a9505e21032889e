"""Small models, and solutions of every kind that a file can hold."""

import json

import numpy as np
import pytest

import lpadp
from lpadp.models import NetworkRevenue
from lpadp.saving import solutions

STATES, ACTIONS = ["NA", "007", "=A1", "b, c", "e", "f"], ["keep", "-fix", "sell"]


def table(seed=0, **keywords):
    rng = np.random.default_rng(seed)
    P, rewards = rng.dirichlet(np.ones(6), (6, 3)), rng.random((6, 3))
    rewards[1, 2] = -np.inf
    names = {"state_names": STATES, "action_names": ACTIONS}
    return lpadp.TabularMDP(P, rewards=rewards, **names, **(keywords or {"discount": 0.9}))


def airline(**keywords):
    incidence, demand = [[1, 0, 1, 1], [0, 1, 1, 1]], [0.2, 0.3, 0.3, 0.2]
    return NetworkRevenue([3, 2], incidence, [5, 4, 7, 12], demand, horizon=8, **keywords)


def own_queue(arrival=0.3, price=2.0, room=300, speeds=(0, 1), **keywords):
    def actions(state):
        return speeds

    def outcomes(state, action):
        (x,), service = state, 0.35 + 0.2 * action
        cost = x + price * action
        return [
            (arrival, (min(x + 1, room),), cost),
            (service, (max(x - 1, 0),), cost),
            (1 - arrival - service, (x,), cost),
        ]

    return lpadp.MDP(actions, outcomes, **{"start": (0,), "discount": 0.9, **keywords})


def outcome_of(function, *arguments):
    try:
        return np.asarray(function(*arguments))
    except lpadp.LpadpError as error:
        return np.asarray(str(error))


def some_states(model, t=0):
    """States that random actions lead to by time t, or over a while if there is no horizon."""
    from lpadp.simulation.replications import Replications

    rng = np.random.default_rng(1)
    policy = lambda states, t=0: model.random_actions(states, rng, t)  # noqa: E731
    runs, end = Replications(model, policy, rng, 24), t if model.horizon else 12
    while runs.t < end:
        runs.advance(end)
    return runs.states


def assert_same(loaded, solution):
    model = solution.model
    assert type(loaded.value) is type(solution.value)
    assert type(loaded.policy) is type(solution.policy)
    assert (type(loaded.model), loaded.model.criterion) == (type(model), model.criterion)
    for t in {0, (model.horizon or 1) - 1}:
        states = some_states(model, t)
        for name in ("value", "policy", "action_probabilities"):
            ours, theirs = (outcome_of(getattr(s, name), states, t) for s in (loaded, solution))
            np.testing.assert_array_equal(ours, theirs, strict=True)
    for name in ("status", "method", "bound", "proof", "gain", "objective", "history", "seconds"):
        assert getattr(loaded, name) == getattr(solution, name)
    for name in ("weights", "prices", "values"):
        np.testing.assert_equal(getattr(loaded, name), getattr(solution, name))
    assert loaded.describe() == solution.describe()
    assert repr(loaded.truncation) == repr(solution.truncation)
    np.testing.assert_equal(*(s.occupancy and vars(s.occupancy) for s in (loaded, solution)))


def round_trip(solution, folder, model=None, **keywords):
    solution.save(folder / "plan")
    loaded = lpadp.load_solution(folder / "plan", model, **keywords)
    assert_same(loaded, solution)
    return loaded


def contents(path):
    with np.load(path) as file:
        arrays = dict(file)
    return json.loads(arrays[solutions.HEADER].tobytes()), arrays


def rewrite(path, header, arrays):
    """With a checksum that fits, so that the checks behind it are reached."""
    arrays = {**arrays, solutions.HEADER: np.frombuffer(json.dumps(header).encode(), np.uint8)}
    checksum = solutions.checksum(arrays)
    with open(path, "wb") as file:
        np.savez(file, **{**arrays, solutions.CHECKSUM: np.frombuffer(checksum, np.uint8)})


def refused(match, *arguments, **keywords):
    with pytest.raises(lpadp.InputError, match=match):
        lpadp.load_solution(*arguments, **keywords)
