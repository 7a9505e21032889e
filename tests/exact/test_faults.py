"""Faults that users of other MDP tools have reported. Each ends in the right value or an error."""

import numpy as np
import pytest
import scipy.sparse

import lpadp

METHODS = ["auto", "vi", "pi", "mpi", "lp", "dual-lp"]


def model_of(rows, costs, **options):
    """`rows[s][a]` is a next state, or the probabilities of all of them."""
    identity = np.eye(len(rows))
    P = np.array([[identity[r] if np.isscalar(r) else r for r in row] for row in rows])
    return lpadp.TabularMDP(scipy.sparse.csr_array(P.reshape(-1, len(rows))), costs, **options)


def ring(states):
    own = np.arange(states, dtype=np.int32)
    return scipy.sparse.csr_array((np.ones(states), (own, (own + 1) % states)))


def test_sparse_input_stays_sparse():
    states = 300_000  # 720 GB if it were made dense.
    costs = (np.arange(states) == 0).astype(float)[:, None]
    values = lpadp.solve_exact(lpadp.TabularMDP(ring(states), costs, discount=0.99)).values
    np.testing.assert_allclose(values, 0.99 ** (-np.arange(states) % states), atol=1e-6)


def test_an_iteration_cap_is_reported_with_a_true_error_bound():
    model = model_of([[0], [1]], [[0], [1]], discount=0.99, start=1)
    solution = lpadp.solve_exact(model, method="vi", max_iterations=3)
    assert solution.status == "iteration_limit"
    assert 1 < np.abs(solution.values - [0, 100]).max() <= solution.error_bound
    assert solution.bound <= 100


def test_a_tolerance_beyond_rounding_is_not_called_solved():
    model = model_of([[0], [1]], [[0], [1]], discount=0.999999)
    assert lpadp.solve_exact(model, 1e-17).status == "iteration_limit"


@pytest.mark.parametrize("method", METHODS)
def test_values_are_not_off_by_a_constant(method):
    model = model_of([[[0.5, 0.5]], [[0.5, 0.5]]], [[1], [3]], discount=0.999)
    np.testing.assert_allclose(lpadp.solve_exact(model, method=method).values, [1999, 2001])


@pytest.mark.parametrize("method", ["lp", "dual-lp"])
def test_an_lp_gives_the_right_policy_in_states_that_it_never_visits(method):
    model = model_of([[0, 0], [1, 0], [2, 1]], [[1, 2], [5, 9], [4, 9]], criterion="average")
    solution = lpadp.solve_exact(model, method=method)
    assert solution.policy([0, 1, 2]).tolist() == [0, 1, 1]
    assert solution.occupancy.states.tolist() == [[0]]
    assert solution.occupancy.weights == pytest.approx([1])


@pytest.mark.parametrize("method", METHODS)
def test_an_unavailable_action_is_never_taken(method):
    junk = [np.nan, -3.0]
    model = model_of(
        [[junk, 1], [1, junk]], None, rewards=[[-np.inf, 1], [2, -np.inf]], discount=0.5
    )
    solution = lpadp.solve_exact(model, method=method)
    assert solution.policy([0, 1]).tolist() == [1, 0]
    np.testing.assert_allclose(solution.values, [3, 4], rtol=1e-6)


@pytest.mark.parametrize("criterion", [{"discount": 0.9999}, {"criterion": "average"}])
def test_policy_iteration_does_not_cycle_on_ties(criterion):
    rng = np.random.default_rng(0)
    P, values = rng.dirichlet(np.ones(30), (30, 4)), rng.normal(size=30)
    costs = values[:, None] - criterion.get("discount", 1) * P @ values  # Every action ties.
    solution = lpadp.solve_exact(lpadp.TabularMDP(P, costs, **criterion), method="pi")
    assert solution.status == "solved"
    assert solution.iterations <= 5
    np.testing.assert_allclose(solution.values - solution.values[0], values - values[0], atol=1e-5)


def test_rows_that_sum_to_nine_tenths_are_refused():
    with pytest.raises(lpadp.ModelError, match=r"state 1, action 0: .* sum to 0\.9,"):
        model_of([[0], [[0.5, 0.4]]], [[0], [1]], discount=0.9)


@pytest.mark.parametrize("rounded", [lambda P: P * (1 + 1e-14), lambda P: P.astype(np.float32)])
def test_rounded_rows_give_the_values_of_the_rescaled_ones(rounded):
    rng = np.random.default_rng(1)
    P, costs = rounded(rng.dirichlet(np.ones(60), (60, 1))), rng.random((60, 1))
    moves = P[:, 0].astype(float) / P[:, 0].sum(axis=1, keepdims=True, dtype=float)
    expected = np.linalg.solve(np.eye(60) - 0.9999 * moves, costs[:, 0])
    solution = lpadp.solve_exact(lpadp.TabularMDP(P, costs, discount=0.9999), 1e-9)
    np.testing.assert_allclose(solution.values, expected, rtol=1e-9)


@pytest.mark.parametrize("method", METHODS)
def test_a_discount_of_one_is_total_cost(method):
    model = model_of([[[0.75, 0.25]], [1]], [[2], [0]], discount=1)
    np.testing.assert_allclose(lpadp.solve_exact(model, method=method).values, [8, 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("actions", "message"), [([], r"\(1,\) has no action"), ([0, 0], "listed twice")]
)
def test_missing_and_repeated_actions_are_named(actions, message):
    model = lpadp.MDP(
        lambda s: actions if s[0] else [0], lambda s, a: [(1.0, (1,), 0.0)], (0,), discount=0.9
    )
    with pytest.raises(lpadp.ModelError, match=message):
        lpadp.solve_exact(model)


def test_an_infinite_total_cost_is_not_a_number():
    rows, names = [[[0, 0.5, 0.5]], [1], [2]], ["risky", "trap", "home"]
    model = model_of(rows, [[1], [1e-9], [0]], criterion="total", state_names=names)
    solution = lpadp.solve_exact(model)
    assert solution.values.tolist() == [np.inf, np.inf, 0]
    assert solution.infinite_states.tolist() == [[0], [1]]
    assert "infinite from states 'risky', 'trap'" in solution.describe()[-1]
    assert lpadp.evaluate_exact(model, [0, 0, 0]).values.tolist() == [np.inf, np.inf, 0]
    with pytest.raises(lpadp.ModelError, match="infinite from every state"):
        lpadp.solve_exact(model_of([[1], [0]], [[1], [1]], criterion="total"))
    with pytest.raises(lpadp.ModelError, match="reward is infinite from state 0"):
        lpadp.solve_exact(model_of([[0, 1], [1, 1]], None, rewards=[[1, 0], [0, 0]], discount=1))


@pytest.mark.parametrize("method", METHODS)
def test_a_periodic_chain_has_its_mean_cost_as_gain(method):
    model = lpadp.TabularMDP(ring(7), np.arange(7.0)[:, None], criterion="average")
    assert lpadp.solve_exact(model, method=method).gain == pytest.approx(3, rel=1e-6)


def test_gains_that_differ_are_all_returned():
    model = model_of([[[0, 0.25, 0.75]], [1], [2]], [[9], [1], [5]], criterion="average")
    solution = lpadp.solve_exact(model)
    assert solution.gain == pytest.approx(4)
    np.testing.assert_allclose(solution.gains, [4, 1, 5])


def test_ones_own_random_policy_is_evaluated():
    model = model_of([[0, 1], [0, 1]], [[0, 1], [2, 3]], criterion="average")
    result = lpadp.evaluate_exact(model, [[0.5, 0.5], [0.25, 0.75]])
    np.testing.assert_allclose(result.stationary, [1 / 3, 2 / 3])
    assert result.gain == pytest.approx(0.5 / 3 + 2 * 2.75 / 3)
    assert lpadp.evaluate_exact(model, lpadp.RandomPolicy(model)).gain == pytest.approx(1.5)
    discounted = lpadp.evaluate_exact(model.with_criterion(discount=0.9), lambda s: 1 - s[:, 0])
    np.testing.assert_allclose(discounted.visits, np.array([1, 0.9]) / 0.19)
    assert discounted.mean == pytest.approx(2.8 / 0.19)
    with pytest.raises(lpadp.InputError, match="state 1 do not sum to 1"):
        lpadp.evaluate_exact(model, [[0.5, 0.5], [0.25, 0.5]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "valueiteration"}, "did you mean 'value-iteration'"),
        ({"tol": 0}, "tol"),
        ({"initial": [1, 2, 3]}, r"shape \(2,\)"),
        ({"box": -1}, "hold the start"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(lpadp.InputError, match=message):
        lpadp.solve_exact(model_of([[0], [1]], [[0], [1]], discount=0.9), **options)
