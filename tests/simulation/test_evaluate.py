import math

import numba
import numpy as np
import pytest
import scipy.stats
from reference import (
    ending_arrays,
    optimal_values,
    random_arrays,
    service_actions,
    service_arrays,
    service_outcomes,
    small_network,
    small_network_arrays,
    staged_values,
    stationary,
)

import lpadp
from lpadp.basis import Polynomial, linear_value
from lpadp.models import ControlledQueue, QueueingNetwork
from lpadp.simulation.estimate import half_width
from lpadp.simulation.replications import Replications


def simulated(*arguments, **options):
    return lpadp.evaluate(*arguments, exact=False, **options)


def assert_agrees(estimate, exact):
    assert estimate.stable and estimate.converged
    assert abs(estimate.mean - exact) <= 2 * estimate.half_width


def constant(action):
    return lambda states: np.full(len(states), action)


def test_the_interval_is_students():
    samples = np.random.default_rng(0).normal(size=32)
    expected = scipy.stats.t.ppf(0.975, 31) * scipy.stats.sem(samples)
    assert half_width(samples) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("load", "precision"), [(0.5, 0.02), (0.9, 0.05)])
def test_intervals_cover_the_mm1_mean_95_percent_of_the_time(load, precision):
    model = QueueingNetwork([{"name": "q", "server": "A", "arrival_rate": load, "service_rate": 1}])
    policy = model.priority(["q"])
    estimates = [lpadp.evaluate(model, policy, precision, seed) for seed in range(200)]
    assert all(estimate.half_width <= precision * estimate.mean for estimate in estimates)
    covered = sum(abs(each.mean - load / (1 - load)) <= each.half_width for each in estimates)
    assert 182 <= covered <= 197


def test_intervals_cover_a_discounted_cost_95_percent_of_the_time():
    P, costs = random_arrays(0, actions=1)
    model, exact = lpadp.TabularMDP(P, costs=costs, discount=0.8), optimal_values(P, costs, 0.8)[0]
    estimates = [simulated(model, lpadp.RandomPolicy(model), seed=seed) for seed in range(200)]
    assert 182 <= sum(abs(each.mean - exact) <= each.half_width for each in estimates) <= 198


def test_a_distant_start_is_forgotten():
    def outcomes(state, action):
        return [(0.3, (state[0] + 1,), state[0]), (0.7, (max(state[0] - 1, 0),), state[0])]

    model = lpadp.MDP(lambda state: [0], outcomes, start=(3000,), criterion="average")
    assert_agrees(simulated(model, lpadp.RandomPolicy(model)), 0.75)


def test_a_plain_function_follows_the_same_paths_as_a_compiled_policy():
    model = lpadp.load("reentrant-6")
    weights = np.random.default_rng(0).random(28)
    for policy in (
        model.heuristics()["max-pressure"],
        lpadp.greedy(model, linear_value(Polynomial(2), weights, 6)),
    ):
        pair = [
            Replications(model, p, np.random.default_rng(0), 40) for p in (policy, policy.__call__)
        ]
        for runs in pair:
            while runs.t < 1500:
                runs.advance(1500)
        assert (pair[0].states == pair[1].states).all()
        np.testing.assert_allclose(pair[0].costs, pair[1].costs)


def test_results_do_not_depend_on_the_number_of_cores(monkeypatch):
    model, results = lpadp.load("criss-cross-bm"), []
    for cores in (1, 3):
        monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", cores)
        solution = lpadp.solve_alp(model, discount=0.999)
        policies = [solution.policy, *model.heuristics().values()]
        results.append(
            (solution.weights.tolist(), [lpadp.evaluate(model, p, 0.03) for p in policies])
        )
    assert results[0] == results[1]


def test_a_finite_network_matches_its_stationary_distribution():
    states, actions, P, costs = small_network_arrays()
    model, rows = small_network(), np.arange(len(states))
    for name in ("longest-queue", "max-pressure"):
        policy = model.heuristics()[name]
        taken = [actions.tolist().index(action) for action in policy(states).tolist()]
        exact = stationary(P[rows, taken]) @ costs[rows, taken]
        assert_agrees(simulated(model, policy, 0.003), exact)
        table = lpadp.compare(model)
        assert (table[name].mean, table[name].half_width) == (pytest.approx(exact), 0)
        assert table["fifo"].half_width > 0


def test_an_option_is_paid_for_in_every_step():
    model = ControlledQueue(0.2, [0.3, 0.6], [1.0, 5.0])
    assert_agrees(simulated(model, constant(1)), 5.5)
    assert_agrees(simulated(model, lpadp.RandomPolicy(model)), 3 + 0.2 / (0.45 - 0.2))


def test_a_horizon_passes_the_time_and_adds_the_terminal_reward():
    (P, costs), terminal = random_arrays(1), np.arange(8.0)
    values = staged_values(P, costs, 5, terminal, 0.9)
    model = lpadp.TabularMDP(P, rewards=-costs, horizon=5, discount=0.9, terminal=-terminal)

    def best(states, t):
        return (costs + 0.9 * P @ values[t + 1]).argmin(axis=1)[states[:, 0]]

    for policy in (best, lpadp.greedy(model, lambda states, t: -values[t, states[:, 0]])):
        assert_agrees(simulated(model, policy), -values[0, 0])


def test_total_cost_runs_until_absorption_and_a_loop_is_unstable():
    P, costs = ending_arrays(0)
    model, exact = lpadp.TabularMDP(P, costs=costs, criterion="total"), optimal_values(P, costs, 1)
    assert_agrees(simulated(model, lpadp.greedy(model, lambda s: exact[s[:, 0]])), exact[0])
    loop = lpadp.TabularMDP(np.eye(2)[:, None], costs=[[1], [0]], criterion="total")
    for measure in simulated, lpadp.evaluate:
        assert measure(loop, lpadp.RandomPolicy(loop)).mean == math.inf


def test_a_cost_that_comes_late_is_counted():
    def outcomes(state, action):
        return [(1.0, (min(state[0] + 1, 131),), 1e6 * (state[0] == 130))]

    model = lpadp.MDP(lambda state: [0], outcomes, (0,), discount=0.9)
    assert simulated(model, lpadp.RandomPolicy(model)).mean == pytest.approx(1e6 * 0.9**130)


def test_a_python_policy_can_keep_a_memory():
    class Hysteresis:
        """Serve fast from 4 jobs down to none."""

        def start(self, states):
            return np.zeros(len(states), int)

        def __call__(self, states, memory):
            return memory

        def update(self, memory, states, actions, next_states):
            return np.where(next_states[:, 0] >= 4, 1, memory * (next_states[:, 0] > 0))

    P, costs = service_arrays()
    chain = np.zeros((13, 2, 13, 2))
    for x, mode, y in np.ndindex(13, 2, 13):
        chain[x, mode, y, 1 if y >= 4 else mode * (y > 0)] = P[x, mode, y]
    exact = stationary(chain.reshape(26, 26)) @ costs.ravel()
    model = lpadp.MDP(service_actions, service_outcomes, (0,), criterion="average")
    assert_agrees(simulated(model, Hysteresis()), exact)


def test_an_unstable_priority_is_reported_as_unstable():
    # Rybko and Stolyar's network: each load is 0.7, but exits first leaves the servers starved.
    queues = [
        {"name": "1", "server": "A", "service_rate": 10, "arrival_rate": 1, "next": "2"},
        {"name": "2", "server": "B", "service_rate": 1 / 0.6},
        {"name": "3", "server": "B", "service_rate": 10, "arrival_rate": 1, "next": "4"},
        {"name": "4", "server": "A", "service_rate": 1 / 0.6},
    ]
    model = QueueingNetwork(queues)
    estimate = lpadp.evaluate(model, model.priority(["2", "4", "1", "3"]))
    assert (estimate.stable, estimate.mean, str(estimate)) == (False, math.inf, "unstable")
    assert lpadp.evaluate(model, model.priority(["1", "3", "2", "4"])).stable
    assert lpadp.evaluate(model, lambda states: np.full((len(states), 2), -1)).stable is False


def test_a_long_climb_to_a_finite_buffer_is_not_instability():
    model = ControlledQueue(0.6, [0.2], [0.0], capacity=20_000)
    assert_agrees(simulated(model, lpadp.RandomPolicy(model)), 20_000 - 0.5)


def test_a_run_that_is_cut_short_says_so():
    def interrupt(progress):
        raise KeyboardInterrupt

    model = lpadp.load("criss-cross-il")
    policy = model.heuristics()["c-mu"]
    short = lpadp.evaluate(model, policy, precision=1e-6, max_steps=10**6)
    assert not short.converged and "not converged" in str(short)
    assert lpadp.evaluate(model, policy, 1e-6, progress=interrupt).interrupted
    assert lpadp.evaluate(model, policy, time_limit=1e-9).stable is None


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda x: np.zeros((len(x), 2), int), r"action \(0, 0\).*state \(0, 0, 0, 0\)"),
        (lambda x: np.zeros(len(x), int), r"shape \(512, 2\)"),
        (lambda x: np.full((len(x), 2), 0.5), "integers"),
        ("fifo", "function of a batch"),
    ],
)
def test_a_bad_policy_is_explained(policy, message):
    with pytest.raises(lpadp.InputError, match=message):
        lpadp.evaluate(lpadp.load("four-queue"), policy)


def test_common_random_numbers_sharpen_a_comparison():
    # With equal rates every rule holds the same number of jobs on every path.
    queues = [{"name": n, "server": "A", "service_rate": 1, "arrival_rate": 0.3} for n in "ab"]
    same = lpadp.compare(QueueingNetwork(queues))
    assert all(gap.mean == pytest.approx(0, abs=1e-9) for gap in same.gaps.values())

    queues[0]["holding_cost"] = 1.1
    model = QueueingNetwork(queues)
    table = lpadp.compare(model, {"b": model.priority("ba"), "a": model.priority("ab")})
    first = 0.3 / 0.7  # The class served first is an M/M/1 queue of its own.
    assert list(table) == ["a", "b"]
    assert_agrees(table.gaps["b"], 0.1 * (1.5 - 2 * first))
    assert table.gaps["b"].half_width < table["a"].half_width / 2
