import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from reference import (
    optimal_values,
    random_arrays,
    service_actions,
    service_arrays,
    service_outcomes,
    small_network,
    small_network_arrays,
    whole_lp,
)

import lpadp
from lpadp.alp import AllStates, Geometric, Mixture, Uniform, Visits
from lpadp.basis import Decay, Function, Indicator, Polynomial, Radial

seeds = st.integers(0, 9999)


@given(seeds, st.sampled_from([0.5, 0.95, 0.9999]), st.sampled_from([1, -1]))
def test_an_indicator_basis_gives_exact_dynamic_programming(seed, discount, sign):
    P, costs = random_arrays(seed)
    payoff = {"costs": costs} if sign > 0 else {"rewards": -costs}
    model = lpadp.TabularMDP(P, **payoff, discount=discount)
    solution, exact = (
        lpadp.solve_alp(model, Indicator(8), "all"),
        optimal_values(P, costs, discount),
    )
    np.testing.assert_allclose(solution.values, sign * exact, rtol=1e-6, atol=1e-6)
    assert (solution.policy(np.arange(8)) == (costs + discount * P @ exact).argmin(axis=1)).all()
    assert solution.bound == pytest.approx(sign * exact[0], rel=1e-6, abs=1e-6)


def test_a_wide_indicator_basis_equals_the_exact_solver():
    model = small_network(capacity=8, discount=0.95)
    states = model.box.states()
    solution = lpadp.solve_alp(model, Indicator(states) + Polynomial(0), "all")
    exact = lpadp.solve_exact(model, tol=1e-9)
    np.testing.assert_allclose(solution.value(states), exact.value(states), rtol=1e-6)


@given(seeds, st.integers(0, 3))
def test_it_lies_below_the_optimum_and_within_the_de_farias_van_roy_bound(seed, degree):
    (P, costs), basis, states = random_arrays(seed, 12), Polynomial(degree), np.arange(12)
    relevance = np.random.default_rng(seed).dirichlet(np.ones(12))
    model = lpadp.TabularMDP(P, costs=costs, discount=0.9)
    values = lpadp.solve_alp(model, basis, "all", relevance=relevance).values
    exact = optimal_values(P, costs, 0.9)
    assert (values <= exact + 1e-7).all()
    # Any fit's largest error is at least the best one's, so a minimax fit gives the sharpest test.
    errors = np.c_[np.r_[basis(states), -basis(states)], -np.ones(24)]
    minimax = scipy.optimize.linprog(
        np.eye(degree + 2)[-1], errors, np.r_[exact, -exact], bounds=(None, None)
    )
    assert relevance @ (exact - values) <= 2 / (1 - 0.9) * minimax.fun + 1e-7


BASES = [Polynomial(2), Polynomial(3), Polynomial(1) * Decay(0.5), Function(Polynomial(2))]


@given(seeds, st.sampled_from(BASES), st.sampled_from([0.95, 1.0]), st.booleans())
def test_the_objective_is_that_of_the_whole_lp(seed, basis, discount, idling):
    states, _, P, costs = small_network_arrays(idling=idling)
    rng = np.random.default_rng(seed)
    picked = rng.integers(0, len(states), 150)  # With repeats, which count.
    options = {"discount": discount, "relevance": rng.random(150)} if discount < 1 else {}
    solution = lpadp.solve_alp(small_network(idling=idling), basis, states[picked], **options)
    expected = whole_lp(P, costs, basis(states), discount, picked, options.get("relevance"))
    assert solution.objective == pytest.approx(expected, rel=1e-6)
    assert solution.bound is None
    np.testing.assert_allclose(solution.value(states), basis(states) @ solution.weights)


@pytest.mark.parametrize("discount", [0.95, None])
def test_occupancies_solve_the_dual(discount):
    states, actions, P, costs = small_network_arrays()
    basis, factor = Polynomial(2), discount or 1.0
    solution = lpadp.solve_alp(small_network(), basis, states, discount=discount)
    occupancy = solution.occupancy
    s = [states.tolist().index(state) for state in occupancy.states.tolist()]
    a = [actions.tolist().index(action) for action in occupancy.actions.tolist()]
    flow = occupancy.weights @ (basis(states)[s] - factor * P[s, a] @ basis(states))
    np.testing.assert_allclose(flow, basis(states).mean(axis=0) * (factor < 1), atol=1e-7)
    assert occupancy.weights @ costs[s, a] == pytest.approx(solution.objective)
    assert occupancy.weights.sum() == pytest.approx(1 / (1 - factor) if discount else 1)


def test_scaling_and_dependent_columns_change_nothing():
    model, plain = lpadp.load("four-queue"), Polynomial(2)
    states = np.random.default_rng(0).geometric(0.05, (8000, 4)) - 1

    def awkward(x):
        scaled = plain(x) * np.logspace(-12, 14, 15)
        return np.c_[scaled, scaled[:, 3] - 7 * scaled[:, 4], np.zeros(len(x))]

    expected = lpadp.solve_alp(model, plain, states, discount=0.99)
    for basis in (awkward, plain + plain, Polynomial(1) * Polynomial(1)):
        solution = lpadp.solve_alp(model, basis, states, discount=0.99)
        assert solution.objective == pytest.approx(expected.objective, rel=1e-7)
        np.testing.assert_allclose(solution.value(states), expected.value(states), rtol=1e-5)


@pytest.mark.parametrize(
    "rare", [Indicator([[0], [1], [40]]), Decay(0.3), Radial([[0], [25_000]], 3)]
)
def test_columns_that_matter_in_few_states_are_used(rare):
    model, basis = lpadp.load("single-queue"), Polynomial(2) + rare
    solution = lpadp.solve_alp(model, basis, AllStates(relevance=Geometric(0.9)))
    x, value = np.arange(50_000), solution.value(np.arange(50_000))
    up, down = value[np.minimum(x + 1, 49_999)] - value, value[np.maximum(x - 1, 0)] - value
    backup = [x + 60 * q**3 + 0.98 * (value + 0.2 * up + q * down) for q in (0.2, 0.4, 0.6, 0.8)]
    assert (value <= np.min(backup, axis=0) + 1e-6 * (x + 100)).all()
    costs = solution.occupancy.states[:, 0] + 60 * (0.2 + 0.2 * solution.occupancy.actions) ** 3
    assert solution.occupancy.weights @ costs == pytest.approx(solution.objective, rel=1e-6)
    without = lpadp.solve_alp(model, Polynomial(2), AllStates(relevance=Geometric(0.9)))
    assert solution.objective >= without.objective * (1 - 1e-7)


@pytest.mark.parametrize("degree", [2, 3, 4, 6])
def test_a_fit_near_zero_is_optimal_though_far_rows_are_huge(degree):
    model, x = lpadp.load("single-queue"), np.arange(50_000)
    solution = lpadp.solve_alp(model, Polynomial(degree), AllStates(relevance=Geometric(0.9)))
    # The duals prove it: they meet each column's equation, and give the same objective.
    (states,), rates = solution.occupancy.states.T, 0.2 + 0.2 * solution.occupancy.actions
    for power in range(degree + 1):
        column = x.astype(float) ** power
        up, down = column[np.minimum(states + 1, 49_999)], column[np.maximum(states - 1, 0)]
        rows = column[states] - 0.98 * (0.2 * up + rates * down + (0.8 - rates) * column[states])
        assert solution.occupancy.weights @ rows == pytest.approx(0.1 * 0.9**x @ column, rel=1e-5)
    dual_objective = solution.occupancy.weights @ (states + 60 * rates**3)
    assert dual_objective == pytest.approx(solution.objective, rel=1e-6)


def test_a_function_model_needs_no_hints():
    model = lpadp.MDP(service_actions, service_outcomes, start=(0,), discount=0.9)
    P, costs = service_arrays()
    listed = lpadp.solve_alp(model, Indicator(13), "all")
    np.testing.assert_allclose(listed.value(np.arange(13)), optimal_values(P, costs, 0.9))
    default = lpadp.solve_alp(model)
    expected = whole_lp(P, costs, default.basis(np.arange(13)), 0.9, default.states[:, 0])
    assert default.objective == pytest.approx(expected, rel=1e-6)


def test_sampled_decisions_relax_the_lp():
    model, basis = small_network(discount=0.9), Polynomial(2)
    full, few, many = (lpadp.solve_alp(model, basis, "all", decisions=n) for n in (None, 1, 100))
    assert few.objective > full.objective * 1.001
    assert many.objective == pytest.approx(full.objective)
    assert few.bound is None


def test_an_unbounded_sample_grows_but_given_states_are_explained():
    model = lpadp.load("four-queue", discount=0.99)
    solution = lpadp.solve_alp(model, Polynomial(3), Geometric(0.9), samples=5)
    assert solution.status == "solved"
    assert len(solution.states) > 5
    with pytest.raises(lpadp.SolveError, match=r"unbounded: the 5 states given"):
        lpadp.solve_alp(model, Polynomial(3), solution.states[:5])


def test_a_basis_with_no_feasible_weights_is_explained():
    model = lpadp.TabularMDP(np.ones((2, 1, 2)) / 2, costs=[[-1], [-1]], discount=0.5)
    with pytest.raises(lpadp.SolveError, match="constant"):
        lpadp.solve_alp(model, lambda x: 2 * x - 1, "all")


def test_limits_and_ctrl_c_return_the_weights_so_far():
    def interrupt(progress):
        if "round 3" in progress.detail:
            raise KeyboardInterrupt

    model = lpadp.load("four-queue", discount=0.99)
    stopped = lpadp.solve_alp(model, time_limit=1e-9), lpadp.solve_alp(model, progress=interrupt)
    assert [solution.status for solution in stopped] == ["time_limit", "interrupted"]
    assert all(solution.policy([[1, 1, 1, 1]]).shape == (1, 2) for solution in stopped)


def test_samplers_draw_from_their_distributions():
    rng, unbounded, capped = np.random.default_rng(0), lpadp.load("four-queue"), small_network()
    means = Geometric([0.5, 0.8, 0.9, 0.95]).draw(unbounded, 50_000, rng).mean(axis=0)
    np.testing.assert_allclose(means, [1, 4, 9, 19], rtol=0.03)
    counts = np.bincount(Geometric(0.5).draw(capped, 50_000, rng)[:, 0])
    np.testing.assert_allclose(counts / 50_000, np.array([8, 4, 2, 1]) / 15, atol=0.01)
    mixture = Mixture([Uniform(0), Uniform(lower=9, upper=11)], [3, 1])
    assert mixture.draw(unbounded, 50_000, rng).mean() == pytest.approx(2.5, rel=0.03)
    queue = lpadp.models.ControlledQueue(0.2, [0.4], [0.0])
    assert Visits().draw(queue, 100_000, rng).mean() == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"states": [[1, 2]]}, r"shape \(n, 4\)"),
        ({"states": [[0, 0, -1, 0]]}, r"\(0, 0, -1, 0\) is not a state"),
        ({"states": "all"}, "too many to list"),
        ({"states": Uniform()}, "finite upper end"),
        ({"states": [[0] * 4], "relevance": [1, 2], "discount": 0.9}, r"relevance.*shape \(1,\)"),
        ({"relevance": lambda x: x[:, 0]}, "average-cost"),
        ({"samples": 10**10}, "limit"),
        ({"discount": 1.2}, "discount"),
        ({"basis": "cubic"}, "a basis is"),
        ({"violation_budget": -1}, "violation_budget"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(lpadp.InputError, match=message):
        lpadp.solve_alp(lpadp.load("four-queue"), **options)


def test_the_longest_line_solves_without_listing_its_joint_decisions():
    model = lpadp.load("reentrant-21")
    solution = lpadp.solve_alp(model, Polynomial(1), Geometric(0.7), samples=2000, discount=0.99)
    assert solution.status == "solved"
    assert solution.violation < 1e-6
    assert solution.policy(solution.states).shape == (2000, 7)


def test_terminal_values_set_on_an_instance_count_in_the_last_decision():
    model = lpadp.models.ControlledQueue(0.3, [0.2, 0.6], [0, 4], capacity=5, horizon=2)
    model.terminal = lambda states: 100.0 * states[:, 0]
    solution, exact = lpadp.solve_alp(model, Indicator(6), "all"), lpadp.solve_exact(model)
    states = np.arange(6)
    assert solution.value(states, t=2).tolist() == (100.0 * states).tolist()
    assert solution.value(states) == pytest.approx(exact.value(states))
    assert solution.policy(states, t=1).tolist() == exact.policy(states, t=1).tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decisions": 2, "oracle": lpadp.alp.PyomoOracle(print)}, "decisions= works on listed"),
        ({"columns": 2, "constraints": lpadp.CostBudget(np.add, 1)}, "takes no columns"),
        ({"columns": 2, "violation_budget": 0}, "columns= takes no violation_budget"),
        (
            {"constraints": lpadp.CostBudget(np.add, 1), "violation_budget": 1},
            "CostBudget takes no",
        ),
        ({"oracle": "mip"}, "oracle must be"),
    ],
)
def test_arguments_that_do_not_combine_are_named(options, message):
    with pytest.raises(lpadp.InputError, match=message):
        lpadp.solve_alp(lpadp.load("single-queue"), **options)
