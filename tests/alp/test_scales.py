"""Other units, and a large penalty that is never paid, leave answers and bounds as they were."""

import itertools

import numpy as np
import pyomo.environ as pyo
import pytest
import scipy.sparse
from budget_cases import KINDS, OPTIONS, Case, least
from factored_cases import optimum, random_factored
from hypothesis import given, settings
from hypothesis import strategies as st

import lpadp
from lpadp import Action, FactoredModel, Local, positive_part
from lpadp.basis import Indicator, Polynomial, linear_value
from lpadp.lp.description import Description
from lpadp.lp.mip import MixedProgram
from lpadp.models import NetworkRevenue

seeds, signs = st.integers(0, 999), st.sampled_from([1, -1])
units, penalties = st.sampled_from([1e-6, 1.0, 1e6]), st.sampled_from([1e12, 1e9, 1e6])
POINTS = np.array(list(itertools.product(range(2), repeat=8)))


@settings(max_examples=60)
@given(seeds, units, penalties, st.sampled_from(["column", "difference", "big M"]))
def test_a_mip_sees_small_costs_beside_a_large_one(seed, unit, large, place):
    rng = np.random.default_rng(seed)
    costs, matrix = -rng.uniform(1, 2, 8), rng.integers(5, 30, (3, 8)).astype(float)
    room = matrix.sum(axis=1) // 2
    if place == "column":
        costs[rng.integers(8)] = large
    elif place == "difference":
        matrix[0], room[0] = np.eye(8)[1] - np.eye(8)[0], 0
        costs -= large * matrix[0]
    else:
        matrix[0, 0], room[0], costs[0] = -large, 20, 1.5
    best = (POINTS[(room >= POINTS @ matrix.T).all(axis=1)] @ costs).min()
    program = Description(
        objective=unit * costs,
        matrix=scipy.sparse.csr_array(matrix),
        row_lower=room - np.inf,
        row_upper=room,
        lower=np.zeros(8),
        upper=np.ones(8),
        integer=np.ones(8, bool),
    )
    found, rounding = MixedProgram(program).solve(), 1e-14 * large * (place == "difference")
    assert (matrix @ found.values <= room).all()
    assert found.values @ costs == pytest.approx(best, abs=1e-6 + rounding)
    assert best - 1e-6 - rounding <= found.bound / unit <= best


def reservoir(kind, large, unit, sign):
    """A pump lifts up to 2 units a day, and more only at a penalty. `kind` is how that is said."""

    def step(m):
        m.level = pyo.Var(domain=pyo.Integers, bounds=(0, 5))
        m.lift = pyo.Var(domain=pyo.Integers, bounds=(0, 5))
        m.mode = pyo.Var(domain=pyo.Integers, bounds=(0, 2 if kind == "difference" else 1))
        m.room = pyo.Constraint(expr=unit * (m.level + m.lift) <= unit * 5)
        if kind == "difference":
            m.within = pyo.Constraint(expr=m.mode <= m.lift)
            forced = m.lift - m.mode
        elif kind == "positive part":
            forced = positive_part(m.lift - 2)
        else:
            forced = m.mode if kind == "flag" else 1 - m.mode
            m.pump = pyo.Constraint(expr=unit * m.lift <= unit * (2 + large * forced))
        dry = 0.3 + 0.1 * positive_part(1 - m.lift)
        outcomes = []
        for chance, use in (1 - dry, 1), (dry, 4):
            end = m.level + m.lift - use
            cost = 0.7 * positive_part(end) + 5.3 * positive_part(-end) + large * forced
            outcomes.append((chance, [positive_part(end)], sign * unit * cost))
        return lpadp.Step([m.level], [m.lift, m.mode], outcomes)

    return lpadp.PyomoMDP(step, 0, discount=0.8, sense="min" if sign > 0 else "max")


def reservoir_values():
    """Each level's and lift's optimal cost, by value iteration."""
    level, lift = np.arange(6)[:, None], np.arange(3)
    dry, values = 0.3 + 0.1 * (lift == 0), np.zeros(6)
    for _ in range(200):
        scores = np.where(level + lift > 5, np.inf, 0.0)
        for chance, use in (1 - dry, 1), (dry, 4):
            end = np.minimum(level + lift, 5) - use
            left = np.maximum(end, 0)
            scores += chance * (0.7 * left + 5.3 * (left - end) + 0.8 * values[left])
        values = scores.min(axis=1)
    return scores


@pytest.mark.parametrize("kind", ["flag", "complement", "positive part", "difference"])
@pytest.mark.parametrize(("large", "unit", "sign"), [(1e9, 1e-6, -1), (1e12, 1, 1), (1e3, 1e9, 1)])
def test_a_pyomo_models_bound_and_decisions_are_the_optimal_ones(kind, large, unit, sign):
    model, scores, basis = reservoir(kind, large, unit, sign), reservoir_values(), Indicator(6)
    values, rounding = scores.min(axis=1), 1e-13 * large * (kind in ("complement", "difference"))
    bound = sign * lpadp.solve_alp(model, basis, oracle=model.oracle()).bound / unit
    assert values[0] - 1e-4 - 3 * rounding <= bound <= values[0]
    policy = lpadp.greedy(model, linear_value(basis, sign * unit * values, 1))
    assert policy(range(6))[:, 0].tolist() == scores.argmin(axis=1).tolist()


def with_penalties(case, large, unit):
    """The case's model with 40 more actions, which cost `large`."""
    rng = np.random.default_rng(0)
    P = np.concatenate([case.P, rng.dirichlet(np.ones(6), (6, 40))], axis=1)
    costs = np.hstack([case.costs, large * rng.uniform(1, 2, (6, 40))])
    return lpadp.TabularMDP(P, unit * costs, **OPTIONS[case.kind], terminal=unit * case.terminal)


@given(st.sampled_from(KINDS), seeds, penalties, units)
def test_listed_rows_and_a_changed_lp_reach_the_optimum(kind, seed, large, unit):
    case = Case(kind, seed)
    model, best = with_penalties(case, large, unit), least(kind, case.P, case.costs, case.terminal)
    solution = lpadp.solve_alp(model, Indicator(6), "all")
    if kind == "total":  # With steps that cost nothing there is no proof.
        assert solution.value([0]) / unit == pytest.approx([best])
    else:
        assert best - 1e-6 <= solution.bound / unit <= best + 1e-9
    exact = lpadp.solve_exact(model)
    assert exact.from_pyomo(exact.to_pyomo()).objective / unit == pytest.approx(best)
    smoothed = [
        lpadp.solve_alp(each, Polynomial(2), "all", violation_budget=0.01 * size).objective / size
        for each, size in [(model, unit), (with_penalties(case, 1e3, 1.0), 1.0)]
    ]
    assert smoothed[0] == pytest.approx(smoothed[1], abs=1e-5)


@given(st.sampled_from(["discounted", "average", "finite"]), seeds, penalties, units, st.booleans())
def test_a_budget_has_the_same_optimum(kind, seed, large, unit, is_second_cost_large):
    case = Case(kind, seed)
    model = with_penalties(case, 1e3 if is_second_cost_large else large, unit)
    spends = np.hstack([case.spends[0], np.full((6, 40), large * is_second_cost_large)])
    budget, best = lpadp.CostBudget(spends / unit, case.limits[0] / unit), case.optimum()
    exact = lpadp.solve_exact(model, constraints=budget)
    assert exact.objective / unit == pytest.approx(best)
    for solution in exact, lpadp.solve_alp(model, Indicator(6), "all", constraints=budget):
        assert best - 1e-5 <= solution.bound / unit <= best + 1e-9


@given(st.sampled_from(["discounted", "average", "finite"]), seeds, st.sampled_from([1e9, 1e12]))
def test_a_cheap_action_that_spends_a_budget_many_times_over_is_left_alone(kind, seed, large):
    case = Case(kind, seed)
    spends = np.hstack([case.spends[0], np.full((6, 40), large)])
    budget = lpadp.CostBudget(spends, case.limits[0])
    solution = lpadp.solve_exact(with_penalties(case, -3.0, 1.0), constraints=budget)
    assert solution.spending[0] <= case.limits[0] * (1 + 1e-7)
    assert solution.objective == pytest.approx(case.optimum(), abs=1e-4)


@pytest.mark.parametrize("large", [1e3, 1e9, 1e12])
def test_a_budget_is_kept_however_much_that_costs(large):
    model = lpadp.TabularMDP(np.ones((1, 2, 1)), [[1.0, large]], criterion="average")
    solution = lpadp.solve_exact(model, constraints=lpadp.CostBudget([[1, 0]], 0.25))
    assert solution.objective == pytest.approx(0.25 + 0.75 * large)


@given(seeds, penalties, units)
def test_variable_elimination_proves_the_same_bound(seed, large, unit):
    plain = random_factored(seed, discount=0.9)

    def scaled(payoffs):
        return [Local(each.scope, unit * each.table) for each in payoffs]

    actions = {n: Action(a.transitions, scaled(a.payoffs)) for n, a in plain.actions.items()}
    actions |= {n: Action({}, [Local([], plain.sign * large * unit)]) for n in range(100, 140)}
    options = {"sense": plain.sense, "start": plain.start, "discount": 0.9}
    model = FactoredModel(plain.transitions, scaled(plain.payoffs), actions, **options)
    found, usual = (lpadp.solve_alp(each, relevance="start") for each in (model, plain))
    assert found.bound / unit == pytest.approx(usual.bound, abs=1e-5)
    assert plain.sign * found.bound / unit <= plain.sign * optimum(plain) + 1e-9


@pytest.mark.parametrize("method", ["deterministic", "affine", "subnetworks", "alp"])
def test_a_fare_that_cannot_be_sold_leaves_a_revenue_bound_alone(method):
    def bound(fare, unit):
        uses, fares = [[1, 0, 1, 0], [0, 1, 1, 0], [0, 0, 0, 1]], unit * np.array([4, 5, 7, fare])
        model = NetworkRevenue([2, 3, 0], uses, fares, [0.3, 0.2, 0.3, 0.1], horizon=8)
        return lpadp.solve(model, method, prove=False).bound / unit

    assert [bound(1e12, 1e-6), bound(1e9, 1)] == pytest.approx([bound(9, 1)] * 2, rel=1e-3)
