"""Problems past the size of elimination, checked by optimality conditions and closed forms."""

import numba
import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import spsolve

import lpadp
from lpadp.exact import iteration
from lpadp.exact.table import OptionTable


def walk(side, seed, actions=3):
    """Random drifts and costs on a square. State 0 is absorbing and free under action 0."""
    rng = np.random.default_rng(seed)
    row, column = np.indices((side, side)).reshape(2, -1)
    near = [
        np.clip(row + down, 0, side - 1) * side + np.clip(column + right, 0, side - 1)
        for down, right in [(1, 0), (-1, 0), (0, 1), (0, -1)]
    ]
    targets = np.repeat(np.array(near, np.int32).T, actions, axis=0)
    targets[0] = 0
    chances = rng.dirichlet(np.ones(4), len(targets))
    starts = np.arange(0, targets.size + 1, 4, dtype=np.int32)
    costs = rng.uniform(0.5, 1, (side * side, actions))
    costs[0, 0] = 0
    return scipy.sparse.csr_array((chances.ravel(), targets.ravel(), starts)), costs


def policy_iteration(P, costs, discount, policy):
    own = np.arange(len(costs))
    while True:
        moves = P[own * costs.shape[1] + policy]
        matrix = (scipy.sparse.eye_array(len(own)) - discount * moves).tocsc()[1:, 1:]
        values = np.append(0, spsolve(matrix, costs[own, policy][1:]))
        scores = costs + discount * (P @ values).reshape(costs.shape)
        better = scores.min(axis=1) < scores[own, policy] - 1e-10
        if not better.any():
            return values
        policy = np.where(better, scores.argmin(axis=1), policy)


@pytest.mark.parametrize("method", ["auto", "pi"])
@pytest.mark.parametrize("discount", [0.9, 0.9999, 1])
@pytest.mark.parametrize("flat", [False, True])
def test_a_walk_to_a_goal(method, discount, flat):
    P, costs = walk(40, seed=1)
    costs = np.ceil(costs) if flat else costs
    model = lpadp.TabularMDP(P, costs, discount=discount)
    solution = lpadp.solve_exact(model, method=method)
    policy = solution.policy(np.arange(1600))
    optimal = policy_iteration(P, costs, discount, policy)
    assert solution.status == "solved"
    assert np.abs(solution.values - optimal).max() <= solution.error_bound + 1e-9
    assert solution.error_bound <= 1e-6 * optimal.max()
    achieved = lpadp.evaluate_exact(model, policy).values
    np.testing.assert_allclose(achieved, optimal, atol=1e-6 * optimal.max())
    assert lpadp.solve_exact(model, initial=optimal).iterations == 1


@pytest.mark.parametrize("method", ["auto", "pi", "mpi"])
def test_average_cost_agrees_with_the_lp(method):
    P, costs = walk(27, seed=2)
    costs[0, 0] = 2
    model = lpadp.TabularMDP(P, costs, criterion="average")
    occupancy = lpadp.solve_exact(model, method="dual-lp").occupancy
    optimal = occupancy.weights @ costs[occupancy.states[:, 0], occupancy.actions]
    solution = lpadp.solve_exact(model, method=method)
    assert solution.gain == pytest.approx(optimal, abs=2e-6)
    result = lpadp.evaluate_exact(model, solution.policy)
    assert result.gain == pytest.approx(optimal, abs=2e-6)
    moves = P[np.arange(729) * 3 + solution.policy(np.arange(729))]
    np.testing.assert_allclose(result.stationary @ moves, result.stationary, atol=1e-12)


def test_occupancies_price_the_mean_value():
    P, costs = walk(6, seed=3)
    for criterion in {"discount": 0.9}, {"criterion": "total"}, {"horizon": 4}:
        solution = lpadp.solve_exact(lpadp.TabularMDP(P, costs, **criterion), method="lp")
        pairs = solution.occupancy
        spent = pairs.weights @ costs[pairs.states[:, 0], pairs.actions]
        assert spent == pytest.approx(solution.values.mean())


def test_results_do_not_depend_on_the_cores(monkeypatch):
    model = lpadp.TabularMDP(*walk(260, seed=4), discount=0.95)
    network = lpadp.truncated(lpadp.load("four-queue", discount=0.9), 15)
    results = []
    for cores in 1, 3:
        monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", cores)
        results.append([lpadp.solve_exact(m).value.table for m in (model, network)])
    for one, other in zip(*results, strict=True):
        np.testing.assert_array_equal(one, other)


@pytest.mark.parametrize("status", ["interrupted", "time_limit"])
def test_a_solve_cut_short_keeps_a_true_bound(monkeypatch, status):
    P, costs = walk(20, seed=5)
    model = lpadp.TabularMDP(P, costs, discount=0.999, start=399)
    optimal = policy_iteration(P, costs, 0.999, np.zeros(400, int))

    def press_control_c(report):
        raise KeyboardInterrupt

    monkeypatch.setattr(iteration, "_REPORT_SECONDS", 0)
    stop = {"progress": press_control_c} if status == "interrupted" else {"time_limit": 1e-9}
    solution = lpadp.solve_exact(model, **stop)
    assert solution.status == status
    assert np.abs(solution.values - optimal).max() <= solution.error_bound
    assert solution.bound <= optimal[399]


def test_a_horizon_cut_short_says_so(monkeypatch):
    backup, calls = OptionTable.backup, iter(range(3))

    def interrupted(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return backup(*arguments)

    P, costs = walk(4, seed=6)
    expected = lpadp.solve_exact(lpadp.TabularMDP(P, costs, horizon=3))
    monkeypatch.setattr(OptionTable, "backup", interrupted)
    solution = lpadp.solve_exact(lpadp.TabularMDP(P, costs, horizon=9))
    assert (solution.status, solution.bound) == ("interrupted", None)
    np.testing.assert_array_equal(solution.policy(np.arange(16)), expected.policy(np.arange(16)))


def test_a_long_chain_with_a_far_horizon_settles_in_few_rounds():
    """Stock drains slowly, so a rough evaluation can make it pay to order at any level."""
    count, orders, demand = 8000, 3 * np.arange(4), np.arange(7)
    level = np.arange(count)[:, None] + orders
    left = np.clip(level[:, :, None] - demand, 0, count - 1).ravel()
    P = scipy.sparse.csr_array((np.full(len(left), 1 / 7), left, np.arange(0, len(left) + 1, 7)))
    lost = np.maximum(demand - level[:, :, None], 0).mean(axis=2)
    costs = 15.0 * (orders > 0) + orders + 0.1 * level + 10 * lost
    solution = lpadp.solve_exact(lpadp.TabularMDP(P, costs, discount=0.9999), max_iterations=12)
    assert solution.status == "solved"


def test_long_rows_that_go_unread_hide_no_better_action():
    rng = np.random.default_rng(7)
    P = rng.dirichlet(np.full(60, 0.05), (60, 8))
    rewards = rng.normal(size=(60, 8)) + 3 * rng.normal(size=(60, 1))
    solution = lpadp.solve_exact(lpadp.TabularMDP(P, rewards=rewards, discount=0.9), 1e-10)
    best = (rewards + 0.9 * P @ solution.values).max(axis=1)
    np.testing.assert_allclose(solution.values, best, atol=1e-7)


def test_modified_policy_iteration_takes_many_sweeps_a_round():
    model = lpadp.TabularMDP(*walk(15, seed=8), discount=0.99)
    plain, modified = (lpadp.solve_exact(model, method=m).iterations for m in ("vi", "mpi"))
    assert modified < plain / 10
