"""The revenue model against its definition."""

import numpy as np
import pytest
from hypothesis import given, settings
from revenue_cases import every_state, networks, random_network, revenue, values

import lpadp
from lpadp.mdp.lookahead import look_ahead
from lpadp.models import NetworkRevenue


@settings(derandomize=True, deadline=None, max_examples=30)
@given(networks)
def test_the_optimal_values_satisfy_the_models_bellman_equation(model):
    states, optimal = every_state(model), values(model)

    def value(batch, t):
        return optimal[t, np.ravel_multi_index(batch.T, model.capacities + 1)]

    for t in range(model.horizon):
        ahead = look_ahead(model, value, states, model.discount, t=t)
        backed_up = -(ahead.cost + model.discount * (ahead.value + ahead.drift))
        assert backed_up == pytest.approx(optimal[t])
    policy = lpadp.greedy(model, value)
    assert policy(states, t=0).dtype == bool
    assert revenue(model, policy) == pytest.approx(optimal[0, -1])


def test_a_request_that_finds_a_leg_full_is_lost_even_if_accepted():
    model = random_network(1, periods=20, least_seats=1, discount=0.95)

    def accept_all(states, t):
        return np.ones((len(states), model.parts), bool)

    estimate = lpadp.evaluate(model, accept_all, exact=False)
    assert abs(estimate.mean - revenue(model, accept_all)) < 2 * estimate.half_width


def test_policies_that_share_a_seed_see_the_same_requests():
    model = NetworkRevenue([50, 50], np.eye(2), [3, 7], [0.3, 0.4], horizon=10)

    def mean(*action):
        def policy(states):
            return np.tile(action, (len(states), 1))

        return lpadp.evaluate(model, policy, precision=0.5).mean

    assert mean(True, False) + mean(False, True) == pytest.approx(mean(True, True), rel=1e-12)


def test_a_shorter_horizon_keeps_the_first_periods():
    model = random_network(2)
    assert np.array_equal(model.with_criterion(horizon=2).probabilities, model.probabilities[:2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"capacities": [1, -1]}, "cannot be negative"),
        ({"capacities": [1.5, 1]}, "must be integers"),
        ({"fares": [[1, 2]]}, "list of numbers"),
        ({"fares": [1, np.nan]}, "finite"),
        ({"incidence": [[1, 1]]}, "shape"),
        ({"incidence": [[2, 1], [0, 1]]}, "only 0 and 1"),
        ({"incidence": [[1, 0], [1, 0]]}, "itinerary 1 uses no leg"),
        ({"probabilities": [[0.1, 0.1], [0.6, 0.6]]}, "period 1 sum to 1.2"),
        ({"probabilities": [[0.1, -0.1]]}, "negative"),
        ({"probabilities": [0.1, 0.1]}, "need a horizon"),
        ({"probabilities": [0.1, 0.1], "horizon": 10**12}, "over the limit"),
        ({"horizon": 2}, "demand has 1 periods"),
        ({"criterion": "average"}, "horizon is finite"),
    ],
)
def test_bad_arrays_are_explained(change, message):
    good = {
        "capacities": [1, 1],
        "incidence": [[1, 1], [0, 1]],
        "fares": [1, 2],
        "probabilities": [[0.5, 0.5]],
    }
    with pytest.raises(lpadp.InputError, match=message):
        NetworkRevenue(**good | change)


@settings(derandomize=True, deadline=None, max_examples=8)
@given(networks)
def test_the_exact_solver_finds_the_optimum(model):
    solution, states = lpadp.solve_exact(model), every_state(model)
    assert solution.value(model.start[None], 0)[0] == pytest.approx(revenue(model))
    assert solution.policy(states, t=0).dtype == bool
    assert revenue(model, solution.policy) == pytest.approx(revenue(model))
