"""Gymnasium's environments, checked by playing them."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

import lpadp


def play(env, policy, discount, seed):
    """An episode's first state and discounted return."""
    first, _ = env.reset(seed=seed)
    state, total, weight, over = first, 0.0, 1.0, False
    while not over:
        state, reward, over, _, _ = env.step(policy[state])
        total, weight = total + weight * reward, weight * discount
    return first, total


def test_taxi_is_paid_once():
    env = gymnasium.make("Taxi-v4")
    model = lpadp.from_gymnasium(env, discount=0.95)
    solution = lpadp.solve_exact(model, tol=1e-9)
    assert solution.values.max() == pytest.approx(20)
    policy = solution.policy(np.arange(500)).tolist()
    for seed in range(10):
        first, total = play(env, policy, 0.95, seed)
        assert model.start_distribution[first] == pytest.approx(1 / 300)
        assert solution.values[first] == pytest.approx(total)


def test_the_cliff_is_passed_in_thirteen_steps():
    model = lpadp.from_gymnasium("CliffWalking-v1", criterion="total")
    assert model.start.item() == 36
    assert lpadp.solve_exact(model).values[36] == pytest.approx(-13)


def test_a_slippery_lake_returns_what_its_value_says():
    env = gymnasium.make("FrozenLake-v1").unwrapped
    solution = lpadp.solve_exact(lpadp.from_gymnasium(env, discount=0.9))
    policy = solution.policy(np.arange(16)).tolist()
    returns = np.array([play(env, policy, 0.9, seed)[1] for seed in range(1000)])
    assert abs(returns.mean() - solution.values[0]) < 4 * returns.std() / np.sqrt(len(returns))


def test_a_state_may_be_both_entered_and_ended_in():
    table = [[[(0.5, 0, 1.0, False), (0.5, 0, 1.0, True)]]]
    model = lpadp.from_gymnasium(SimpleNamespace(P=table), criterion="total")
    np.testing.assert_allclose(lpadp.solve_exact(model).values, [2, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Blackjack-v1", "has no table P"),
        ("FrozenLak-v1", "FrozenLake"),
        (gymnasium.make("Taxi-v4", fickle_passenger=True), "fickle passenger"),
        (SimpleNamespace(P={0: {0: [(1.0, 0, 0.0)]}}), "must list"),
        (SimpleNamespace(P={0: {0: [(1.0, 7, 0.0, False)]}}), "from 0"),
        (SimpleNamespace(P={0: {0: [(0.9, 0, 0.0, False)]}}), "action '0': .* sum to 0.9"),
    ],
)
def test_an_environment_that_cannot_be_read_says_why(env, message):
    with pytest.raises(lpadp.InputError, match=message):
        lpadp.from_gymnasium(env, discount=0.9)


def test_walking_in_circles_for_nothing_does_not_pass_for_reaching_the_goal():
    lake = gymnasium.make("FrozenLake-v1", map_name="8x8", is_slippery=False)
    solution = lpadp.solve_exact(lpadp.from_gymnasium(lake, criterion="total"))
    state, is_over, is_cut = lake.reset(seed=0)[0], False, False
    while not (is_over or is_cut):
        state, reward, is_over, is_cut, _ = lake.step(solution.policy([state]).item())
    assert (reward, solution.values[0]) == (1, pytest.approx(1))
