"""Budgets on second costs in an exact solve, against SciPy's solution of the whole LP."""

import numpy as np
import pytest
from budget_cases import KINDS, Case, least
from hypothesis import given
from hypothesis import strategies as st
from reference import small_network, small_network_arrays

import lpadp
from lpadp import CostBudget

seeds, signs = st.integers(0, 9999), st.sampled_from([1, -1])


@given(st.sampled_from(KINDS), seeds, signs, st.integers(1, 2))
def test_the_optimum_and_the_prices_are_those_of_the_whole_lp(kind, seed, sign, count):
    case = Case(kind, seed, sign, count)
    if (optimum := case.optimum()) is None:
        with pytest.raises(lpadp.SolveError, match="no policy stays within the budget"):
            lpadp.solve_exact(case.model, constraints=case.budgets)
        return
    solution = lpadp.solve_exact(case.model, constraints=case.budgets)
    own = solution.gain if kind == "average" else solution.values[0]
    assert solution.status == "solved"
    assert [sign * own, sign * solution.objective] == pytest.approx([optimum] * 2, abs=1e-5)
    assert optimum - 1e-3 <= sign * solution.bound <= optimum + 1e-9
    assert (solution.spending <= np.add(case.limits, 1e-6)).all()
    slope = (optimum - case.optimum(1e-4)) / 1e-4
    assert solution.prices.sum() == pytest.approx(slope, abs=1e-3)


@given(st.sampled_from(KINDS), seeds, signs, st.integers(1, 4))
def test_a_solve_that_is_cut_short_keeps_the_budget_and_a_true_bound(kind, seed, sign, rounds):
    case = Case(kind, seed, sign)
    try:
        solution = lpadp.solve_exact(case.model, constraints=case.budgets, max_iterations=rounds)
    except lpadp.SolveError as error:
        assert "before it had a policy within the budget" in str(error)
        return
    assert sign * solution.bound - 1e-9 <= case.optimum() <= sign * solution.objective + 1e-6
    assert solution.spending[0] <= case.limits[0] + 1e-6
    assert solution.status == "iteration_limit" or solution.bound == pytest.approx(
        solution.objective, abs=1e-3
    )


def test_ctrl_c_returns_the_best_mixture_so_far():
    def interrupt(progress):
        if progress.detail.startswith("2 policies"):
            raise KeyboardInterrupt

    case = Case("discounted", 3)
    solution = lpadp.solve_exact(case.model, constraints=case.budgets, progress=interrupt)
    assert solution.status == "interrupted"
    assert solution.bound <= case.optimum() <= solution.objective
    assert solution.spending[0] <= case.limits[0] + 1e-6


@pytest.mark.parametrize("kind", KINDS)
def test_simulation_draws_by_the_action_probabilities(kind):
    case = Case(kind, 3, -1, slack=0.02)
    solution = lpadp.solve_exact(case.model, constraints=case.budgets)
    chances = np.vstack([solution.action_probabilities(range(6), t) for t in range(3)])
    assert chances.sum(axis=1) == pytest.approx(1)
    assert np.count_nonzero(chances) > len(chances)
    for cost, exact in (None, -case.optimum()), (case.spends[0], case.limits[0]):
        estimate = lpadp.evaluate(case.model, solution.policy, 0.005, cost=cost, exact=False)
        assert abs(estimate.mean - exact) <= 2 * estimate.half_width


def test_one_state_takes_the_dear_action_as_often_as_it_can_afford():
    model = lpadp.TabularMDP(np.ones((1, 2, 1)), rewards=[[1, 5]], discount=0.5)
    solution = lpadp.solve_exact(model, constraints=CostBudget([[0, 2]], 1.0))
    assert solution.action_probabilities([0])[0] == pytest.approx([0.75, 0.25])
    assert solution.policy(np.zeros(20_000)).mean() == pytest.approx(0.25, abs=0.01)
    assert solution.prices == pytest.approx([2])
    with pytest.raises(lpadp.InputError, match="draws its actions at random"):
        lpadp.policy_table(solution)
    assert lpadp.solve_exact(model).action_probabilities([0]).tolist() == [[0, 1]]
    with pytest.raises(lpadp.SolveError, match="the nearest spends 0 against -1"):
        lpadp.solve_exact(model, constraints=CostBudget([[0, 2]], -1.0))
    assert lpadp.solve_exact(model, constraints=CostBudget([[0, 2]], 0)).objective == 2


def test_a_cost_that_joins_the_parts_of_a_decision():
    def both_busy(states, actions):
        return (actions >= 0).all(axis=1)

    model, (states, actions, P, costs) = small_network(2, discount=0.9), small_network_arrays(2)
    spends = np.tile(both_busy(None, actions), (len(states), 1))
    solution = lpadp.solve_exact(model, constraints=CostBudget(both_busy, 0.05))
    assert solution.objective == pytest.approx(least("discounted", P, costs, 0, [spends], [0.05]))
    assert solution.action_probabilities(states).shape == (
        len(states),
        len(solution.policy.actions),
    )
    spent = lpadp.evaluate(model, solution.policy, 0.05, cost=both_busy, exact=False)
    assert abs(spent.mean - 0.05) <= 2 * spent.half_width


def test_a_cost_may_vary_with_time():
    model = lpadp.TabularMDP(np.ones((1, 2, 1)), rewards=[[0, 1]], horizon=3)
    budget = CostBudget(lambda states, actions, t: (1 + t) * actions, 2.0)
    solution = lpadp.solve_exact(model, constraints=budget)
    taken = [solution.action_probabilities([0], t)[0, 1] for t in range(3)]
    assert taken == pytest.approx([1, 0.5, 0])
    assert [solution.value([0], t)[0] for t in range(4)] == pytest.approx([1.5, 0.5, 0, 0])


def test_a_mixture_that_no_stationary_policy_can_make_is_refused():
    stay_or_swap = [np.eye(2), np.eye(2)[::-1]]
    model = lpadp.TabularMDP(stay_or_swap, costs=[[0, 9], [1, 9]], criterion="average")
    with pytest.raises(lpadp.SolveError, match="no stationary policy"):
        lpadp.solve_exact(model, constraints=CostBudget([[1, 1], [0, 0]], 0.5))


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        (CostBudget(np.ones((2, 2)), 1), r"must have shape \(6, 3\)"),
        (CostBudget(np.full((6, 3), np.nan), 1), "must be finite"),
        (CostBudget(lambda states: states, 1), "called with a batch of states"),
        (CostBudget(lambda states, actions: 1.0, 1), "must have shape"),
        (CostBudget(-np.ones((6, 3)), 1), "cannot be negative"),
        (CostBudget(np.ones((6, 3)), 50), "0 once the process has ended"),
        (lpadp.alp.Convex(), "must each be an lpadp.CostBudget"),
    ],
)
def test_a_bad_budget_gets_a_clear_error(constraint, message):
    with pytest.raises(lpadp.LpadpError, match=message):
        lpadp.solve_exact(Case("total", 0).model, constraints=constraint)


def test_an_unbounded_model_needs_a_box():
    model, budget = lpadp.load("criss-cross-il"), CostBudget(lambda x, a: x[:, 2], 0.2)
    with pytest.raises(lpadp.InputError, match="box="):
        lpadp.solve_exact(model, constraints=budget)
    solution = lpadp.solve_exact(model, constraints=budget, box=[4, 4, 4])
    assert solution.spending == pytest.approx([0.2])
    assert solution.model.is_finite
