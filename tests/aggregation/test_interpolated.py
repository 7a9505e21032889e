"""The default scheme for simulated models, against plain dynamic programming on a fine lattice."""

import functools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from realvalued_cases import Dam, Wear, earnings, lattice_optimum, one_at_a_time

import lpadp
from lpadp.aggregation import Automatic
from lpadp.mdp.criterion import Criterion
from lpadp.models import examples


@pytest.fixture(autouse=True)
def less_work(monkeypatch):
    monkeypatch.setattr("lpadp.aggregation.refinement.simulated._SLOW_CALLS", 4_000)
    monkeypatch.setattr("lpadp.aggregation.refinement.simulated._BATCHED_CALLS", 500_000)


@functools.cache
def optimum(**criterion):
    return lattice_optimum(Dam(**criterion))


@pytest.mark.parametrize(
    "criterion", [{"horizon": 12}, {"discount": 0.9}, {"criterion": "average"}]
)
def test_a_dam_earns_what_a_fine_lattice_does(criterion):
    model = Dam(**criterion)
    solution = lpadp.solve_aggregate(model, Automatic(150))
    best, rule = optimum(**criterion)
    assert earnings(model, solution.policy) > 0.985 * earnings(model, rule)
    found = solution.reduced_gain or solution.value(model.start)[0]
    assert found == pytest.approx(best, rel=0.03) and solution.bound is None


@settings(max_examples=4, derandomize=True, deadline=None)
@given(st.sampled_from([1e-6, 1e5]), st.sampled_from([-3.0, 1e3]), st.sampled_from([1e-9, 1e9]))
def test_units_and_an_unused_penalty_change_nothing(litre, datum, coin):
    plain, model = Dam(horizon=6), Dam(horizon=6, litre=litre, datum=datum, coin=coin, fine=1e12)
    ours, theirs = (lpadp.solve_aggregate(each, Automatic(60)) for each in (plain, model))
    wanted = earnings(plain, ours.policy)
    assert earnings(model, theirs.policy) / coin == pytest.approx(wanted, rel=0.015)


def test_a_rare_large_loss_is_weighed_by_its_probability():
    """Insuring costs 1, and the loss is 0 or `size`, with probability 0.01."""

    class Insurance(Wear):
        criterion, samples = Criterion.of(0.5), 8

        def __init__(self, size):
            self.size = size

        def noise(self, rng, count, t):
            return rng.random((count, 2))

        def step(self, states, actions, noise, t):
            return noise[:, :1], np.where(actions[:, 0], 1, self.size * (noise[:, 1] < 0.01))

    assert [lpadp.solve_aggregate(Insurance(n)).policy([0.3])[0] for n in (50, 200)] == [0, 1]


def test_slow_wear_is_repaired_in_time():
    """It pays to repair every √(2 × price / rate) steps, which costs √(2 × price × rate)."""
    solution = lpadp.solve_aggregate(Wear(), Automatic(100))
    assert solution.reduced_gain == pytest.approx(math.sqrt(2 * 300 * 0.001), rel=0.05)
    assert solution.policy([0.5, 1.0]).tolist() == [0, 1]


def test_a_system_that_explodes_when_left_alone_is_kept_near_zero():
    class Balance(Wear):
        def step(self, states, actions, noise, t):
            return 1.5 * states + 0.5 - actions + 100 * (noise - 0.001), states[:, 0] ** 2

    # A push is ±0.5 and noise at most 0.1, so the optimal policy stays within 0.6 of zero.
    policy = lpadp.solve_aggregate(Balance()).policy
    assert policy([-0.5, -0.2, 0.2, 0.5]).tolist() == [0, 0, 1, 1]


def test_a_put_is_worth_what_regression_finds():
    put = examples.AmericanPut(dates=4)
    solution = lpadp.solve_aggregate(put)
    assert solution.value(put.start)[0] == pytest.approx(put.price(put.fit()).mean, rel=0.01)


def test_nodes_that_are_no_states_and_actions_that_no_node_has():
    """Two stocks share a room of 1. An action names the whole percent to fill the first to."""

    def step(state, action, rng):
        assert sum(state) <= 1 + 1e-9
        first = action[0] / 100
        return (first, (1 - first) * rng.random()), abs(first - 0.4)

    def actions(state):
        level = round(100 * state[0])
        return [(each, 7) for each in range(max(level - 3, 0), min(level + 4, 101))]

    model = lpadp.Simulator(actions, step, (0.9, 0.0), discount=0.9, samples=2)
    policy = lpadp.solve_aggregate(model, Automatic(12)).policy
    assert policy([[0.8, 0.1], [0.61, 0.2]]).tolist() == [[77, 7], [58, 7]]


def test_a_decision_simulates_nothing_and_survives_saving(tmp_path):
    model, calls = one_at_a_time(Dam(horizon=4), samples=4)
    solution = lpadp.solve_aggregate(model, Automatic(30))
    solution.save(tmp_path / "plan")
    loaded = lpadp.load_solution(tmp_path / "plan", model)
    states, before = np.column_stack([np.linspace(0, 10, 40), np.arange(40) % 3]), len(calls)
    assert np.array_equal(loaded.policy(states, t=2), solution.policy(states, t=2))
    assert len(calls) == before and len(set(solution.policy(states, t=2))) > 1


@pytest.mark.parametrize("criterion", [{"horizon": 5}, {"discount": 0.8}])
def test_a_baseline_is_corrected(criterion):
    model = Dam(**criterion)
    solution = lpadp.solve_aggregate(model, Automatic(100), baseline=lambda x: 50 - 3 * x[:, 0])
    assert solution.value(model.start)[0] == pytest.approx(optimum(**criterion)[0], rel=0.03)


def test_a_given_grid_sees_the_time_though_the_model_does_not_say_that_it_varies():
    model = Dam(horizon=6)
    model.samples = 500
    grid = lpadp.aggregation.Grid([np.linspace(0, 10, 41), [0, 1, 2]])
    found = lpadp.solve_aggregate(model, grid).value(model.start)[0]
    assert found == pytest.approx(optimum(horizon=6)[0], rel=0.05)


def test_a_shared_action_changes_nothing_on_a_grid_and_draws_prove_nothing():
    model = Dam(horizon=3)
    own, shared = (lpadp.solve_aggregate(model, Automatic(30), shared_action=s) for s in (0, 1))
    assert np.array_equal(own.aggregate_values, shared.aggregate_values)
    with pytest.raises(lpadp.InputError, match="draws prove no bound"):
        lpadp.aggregation.error_bound(own)
