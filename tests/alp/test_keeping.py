"""A policy from an approximate LP keeps its budgets, or the solution says that it may not."""

import numpy as np
import pytest
from budget_cases import Case
from hypothesis import given
from hypothesis import strategies as st

import lpadp
from lpadp import CostBudget
from lpadp.alp import budget_policy
from lpadp.basis import Indicator, Polynomial

kinds, seeds = st.sampled_from(["discounted", "average", "finite"]), st.integers(0, 999)


def spent(case, policy):
    """By the policy's own chain."""
    total, now = np.zeros(len(case.spends)), np.eye(6)[0]
    for t in range(case.model.horizon or 400):
        t_given = t if case.model.horizon else 0
        if hasattr(policy, "action_probabilities"):
            chances = policy.action_probabilities(range(6), t_given)
        else:
            chances = np.eye(case.costs.shape[1])[policy(range(6), t_given)]
        flows = now[:, None] * chances
        step = np.tensordot(case.spends, flows)
        total = step if case.kind == "average" else total + case.model.discount**t * step
        now = np.tensordot(flows, case.P)
    return total


@pytest.fixture
def many_states(monkeypatch):
    monkeypatch.setattr(budget_policy, "_FEW_STATES", 1)


@pytest.fixture
def unlistable(monkeypatch, many_states):
    monkeypatch.setattr(budget_policy, "exact_cost", lambda *given, **options: None)


@given(kinds, seeds, st.sampled_from([1, -1]), st.integers(1, 2))
def test_with_few_states_the_policy_is_the_best_within_the_budgets(kind, seed, sign, count):
    case = Case(kind, seed, sign, count)
    if (optimum := case.optimum()) is None:
        with pytest.raises(lpadp.SolveError, match="no policy stays within"):
            lpadp.solve_alp(case.model, Polynomial(1), "all", constraints=case.budgets)
        return
    solution = lpadp.solve_alp(case.model, Polynomial(1), "all", constraints=case.budgets)
    assert solution.status == "solved"
    assert solution.spending == pytest.approx(spent(case, solution.policy))
    assert (solution.spending <= np.add(case.limits, 1e-7)).all()
    assert sign * lpadp.evaluate_exact(case.model, solution.policy).mean == pytest.approx(optimum)


@pytest.mark.parametrize("kind", ["discounted", "average", "finite"])
@pytest.mark.parametrize(("seed", "count", "slack"), [(1, 1, 0.15), (2, 1, 0.05), (3, 2, 0.5)])
def test_other_prices_give_a_policy_within_the_budgets(many_states, kind, seed, count, slack):
    case = Case(kind, seed, (-1) ** seed, count, slack)
    solution = lpadp.solve_alp(case.model, Indicator(6), "all", constraints=case.budgets)
    assert solution.status == "solved"
    assert solution.spending == pytest.approx(spent(case, solution.policy))
    assert (solution.spending <= case.limits).all()


@pytest.mark.parametrize("kind", ["discounted", "average", "finite"])
def test_simulation_finds_one_too_and_it_can_be_saved(unlistable, kind, tmp_path):
    case = Case(kind, 1)
    solution = lpadp.solve(case.model, "alp", basis=Indicator(6), constraints=case.budgets)
    true = spent(case, solution.policy)
    assert solution.status == "solved" and true <= case.limits
    assert abs(solution.spending - true) <= 2 * solution.spending_half_width + 1e-9
    solution.save(tmp_path / "plan")
    assert spent(case, lpadp.load_solution(tmp_path / "plan", case.model).policy) == true


def test_a_second_cost_of_the_state_alone_is_kept_on_endless_states():
    def outcomes(state, cools):
        (heat,) = state
        return [(0.5, (heat + 1,), cools), (0.5, (max(heat - 3 * cools, 0),), cools)]

    model = lpadp.MDP(lambda state: [0, 1], outcomes, (0,), horizon=12)
    budget = CostBudget(lambda states, actions: states[:, 0], 20.0)
    solution = lpadp.solve_alp(model, Polynomial(2), np.arange(14), constraints=budget)
    assert solution.status == "solved"
    assert lpadp.evaluate(model, solution.policy, cost=budget.cost).mean <= 20
    assert lpadp.evaluate(model, solution.policy).mean < 6


def test_a_solve_says_first_that_it_found_no_policy_within_the_budgets(many_states):
    """Only a policy that draws its action keeps both."""
    model = lpadp.TabularMDP(np.full((3, 2, 3), 1 / 3), [[1, 2]] * 3, criterion="average")
    budgets = [CostBudget([[1, 0]] * 3, 0.6), CostBudget([[0, 1]] * 3, 0.6)]
    for time_limit in None, 1e-9:
        solution = lpadp.solve_alp(model, constraints=budgets, time_limit=time_limit)
        assert solution.status != "solved"
        assert "the budget" in solution.describe()[0]
