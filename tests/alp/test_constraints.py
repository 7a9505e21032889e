"""Constraints on an approximate LP's weights, and budgets that it prices."""

import numpy as np
import pyomo.environ as pyo
import pytest
import scipy.optimize
from budget_cases import Case, least
from hypothesis import given
from hypothesis import strategies as st
from reference import optimal_values, random_arrays, small_network, small_network_arrays

import lpadp
from lpadp import CostBudget
from lpadp.alp import Concave, Convex, Decreasing, Increasing, PyomoConstraints
from lpadp.basis import Indicator, Polynomial

seeds, signs = st.integers(0, 9999), st.sampled_from([1, -1])
kinds = st.sampled_from(["discounted", "average", "finite"])
SHAPES = {Increasing: (1, -1), Decreasing: (1, 1), Convex: (2, -1), Concave: (2, 1)}


def best_mean(P, costs, features, side, limits):
    rows = (features[:, None] - 0.9 * P @ features)[np.isfinite(costs)]
    limits = np.append(costs[np.isfinite(costs)], limits)
    found = scipy.optimize.linprog(-features.mean(0), [*rows, *side], limits, bounds=(None, None))
    return -found.fun


def tabular(seed, sign):
    P, costs = random_arrays(seed)
    payoff = {"costs": costs} if sign > 0 else {"rewards": -costs}
    return lpadp.TabularMDP(P, **payoff, discount=0.9), P, costs


@given(seeds, signs, st.sampled_from(list(SHAPES)), st.sampled_from([Indicator(8), Polynomial(3)]))
def test_a_shape_gives_the_lp_with_its_rows_and_a_true_bound(seed, sign, shape, basis):
    (model, P, costs), (order, side), features = tabular(seed, sign), SHAPES[shape], basis(range(8))
    solution = lpadp.solve_alp(model, basis, "all", constraints=shape())
    rows = sign * side * np.diff(features, order, axis=0)
    expected = best_mean(P, costs, features, rows, np.zeros(len(rows)))
    assert sign * solution.objective == pytest.approx(expected, abs=1e-6)
    assert (side * np.diff(solution.values, order)).max() <= 1e-6
    assert sign * solution.bound <= optimal_values(P, costs, 0.9)[0] + 1e-9


def test_shapes_hold_in_every_period_and_only_along_their_coordinates():
    model, shapes = small_network(2, horizon=4), [Decreasing(1), Concave([0])]
    solution = lpadp.solve_alp(model, Polynomial(2), "all", constraints=shapes)
    for t in range(4):
        values = solution.value(model.box.states(), t).reshape(3, 3, 3)
        assert max(np.diff(values, axis=1).max(), np.diff(values, 2, axis=0).max()) <= 1e-6
        assert np.diff(values, axis=2).max() > 0.1


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("violation_budget", [None, 0.0])
def test_a_users_constraints_with_helper_variables(sign, violation_budget):
    def small(m):
        m.size = pyo.Var(["x0", "x0^2"])
        m.above = pyo.Constraint(
            ["x0", "x0^2"], [1, -1], rule=lambda m, k, s: s * m.weight[k] <= m.size[k]
        )
        m.total = pyo.Constraint(expr=sum(m.size.values()) <= 0.05)
        m.weight["x0^3"].fix(0.01)
        m.weight["1"].bounds = (None, 1) if sign > 0 else (-1, None)

    model, P, costs = tabular(0, sign)
    options = {"constraints": PyomoConstraints(small), "violation_budget": violation_budget}
    solution = lpadp.solve_alp(model, Polynomial(3), "all", **options)
    side = [[0, a, b, 0] for a in (1, -1) for b in (1, -1)] + [
        [1, 0, 0, 0],
        [0, 0, 0, sign],
        [0, 0, 0, -sign],
    ]
    expected = best_mean(P, costs, Polynomial(3)(range(8)), side, [0.05] * 4 + [1, 0.01, -0.01])
    assert sign * solution.objective == pytest.approx(expected, abs=1e-6)
    assert solution.weights[3] == pytest.approx(0.01)


@given(kinds, seeds, signs, st.integers(1, 2))
def test_a_full_basis_prices_a_budget_exactly(kind, seed, sign, count):
    case = Case(kind, seed, sign, count)
    if (optimum := case.optimum()) is None:
        with pytest.raises(lpadp.SolveError, match=r"no policy stays within the budget$"):
            lpadp.solve_alp(case.model, Indicator(6), "all", constraints=case.budgets)
        return
    solution = lpadp.solve_alp(case.model, Indicator(6), "all", constraints=case.budgets)
    assert optimum - 1e-5 <= sign * solution.bound <= optimum + 1e-9
    assert solution.prices.sum() == pytest.approx((optimum - case.optimum(1e-4)) / 1e-4, abs=1e-3)


@given(kinds, seeds, signs, st.sampled_from([None, 1e-9]))
def test_no_bound_crosses_the_optimum_within_a_budget(kind, seed, sign, time_limit):
    case = Case(kind, seed, sign)
    options = {"constraints": [*case.budgets, Convex()], "time_limit": time_limit}
    solution = lpadp.solve_alp(case.model, Polynomial(2), "all", **options)
    assert sign * solution.bound <= case.optimum() + 1e-9


def test_a_priced_policy_lists_joint_actions_and_simulation_measures_its_spending():
    def both_busy(states, actions):
        return (actions >= 0).all(axis=1)

    model, (states, actions, P, costs) = small_network(2, discount=0.9), small_network_arrays(2)
    spends = np.tile(both_busy(None, actions), (len(states), 1))
    budget = CostBudget(both_busy, 0.05)
    solution = lpadp.solve_alp(model, Indicator(states), "all", constraints=budget)
    assert solution.bound == pytest.approx(least("discounted", P, costs, 0, [spends], [0.05]))
    spent = lpadp.evaluate(model, solution.policy, 0.05, cost=both_busy, exact=False)
    assert abs(spent.mean - 0.05) <= 2 * spent.half_width
    assert lpadp.solve_alp(model, Polynomial(2), samples=500, constraints=budget).bound is None


def test_a_discounted_stand_in_takes_a_budget_per_step():
    model = lpadp.TabularMDP(np.ones((1, 3, 1)), rewards=[[0, 3, 4]], criterion="average")
    budget = CostBudget([[0, 1, 2]], 1.5)
    solution = lpadp.solve_alp(model, Polynomial(0), "all", discount=0.9, constraints=budget)
    assert (solution.prices[0], solution.objective) == pytest.approx((1, 35))
    assert solution.bound is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constraints": Convex}, "constraints must be"),
        ({"constraints": Convex(3)}, "coordinates from 0 to 0"),
        ({"constraints": Convex(), "columns": 2}, "takes no columns"),
        ({"constraints": PyomoConstraints(lambda m: m.weight["y"])}, "KeyError"),
        ({"constraints": PyomoConstraints(lambda m: m.weight["1"].setlb(1e4))}, "no weights"),
        ({"constraints": CostBudget(np.ones((8, 3)), 99), "relevance": np.ones(8)}, "the start"),
        ({"constraints": CostBudget(np.ones((8, 3)), 99), "discount": 0.5}, "another discount"),
        ({"constraints": CostBudget(np.ones((8, 3)), 9)}, "no policy stays within"),
    ],
)
def test_bad_constraints_get_a_clear_error(options, message):
    with pytest.raises(lpadp.LpadpError, match=message):
        lpadp.solve_alp(tabular(0, 1)[0], Polynomial(1), "all", **options)
