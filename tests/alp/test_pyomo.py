"""The MIP oracle, and models that decide by MIP, against brute force."""

import numpy as np
import pyomo.environ as pyo
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyomo_cases import STATES, listed_shop, number, pyomo_shop, shop_arrays, shop_step
from reference import optimal_values, staged_values, whole_lp

import lpadp
from lpadp.alp import PyomoOracle
from lpadp.basis import Decay, Indicator, PiecewiseLinear, Polynomial, linear_value

BASES = [Polynomial(1), Polynomial(2), PiecewiseLinear([1.5]) + Decay(0.5, [1])]
START = np.eye(len(STATES))[0]


def leftover(state):
    return 2 * state[0] - abs(state[1] - 1)


@pytest.mark.parametrize(("basis", "sign"), list(zip(BASES, [1, -1, 1], strict=True)))
def test_the_oracle_reaches_the_lp_with_every_row(basis, sign):
    model = listed_shop(1, sign, discount=0.8)
    solution = lpadp.solve_alp(model, basis, oracle=PyomoOracle(shop_step(1, sign)))
    expected = whole_lp(*shop_arrays(1), basis(STATES), 0.8, relevance=START)
    assert solution.status == "solved"
    assert sign * solution.bound == pytest.approx(expected, rel=1e-6)


def test_the_oracle_bounds_an_average_cost():
    solution = lpadp.solve_alp(pyomo_shop(2, criterion="average"), Polynomial(1), "all")
    assert solution.bound == pytest.approx(whole_lp(*shop_arrays(2), BASES[0](STATES), 1), rel=1e-6)


def test_the_oracle_takes_the_time_and_a_terminal_value():
    def step(m, t):
        return shop_step(3, fee=float(t))(m)

    model = lpadp.PyomoMDP(step, (0, 0), horizon=2, terminal=leftover)
    values = np.array([leftover(state) for state in STATES], float)
    for t in (1, 0):
        values = staged_values(*shop_arrays(3, fee=t), 1, values)[0]
    solution = lpadp.solve_alp(model, Indicator(STATES), STATES)
    assert solution.value(STATES) == pytest.approx(values, abs=1e-6)
    listed = listed_shop(3, horizon=2, terminal=leftover)
    searched = lpadp.solve_alp(listed, BASES[0], oracle=PyomoOracle(shop_step(3), leftover))
    scanned = lpadp.solve_alp(listed, BASES[0], STATES, relevance="start")
    assert searched.bound == pytest.approx(scanned.objective, rel=1e-5)


def test_the_oracle_bounds_a_total_cost():
    def step(m):
        m.left, m.hurry = pyo.Var(domain=pyo.Integers, bounds=(0, 5)), pyo.Var(domain=pyo.Binary)
        going, chance = m.left - lpadp.positive_part(m.left - 1), 0.5 + 0.4 * m.hurry
        cost = 1 + 0.5 * m.hurry
        outcomes = [(going * chance, m.left - 1, cost), (going * (1 - chance), m.left, cost)]
        return lpadp.Step(m.left, m.hurry, outcomes)

    def outcomes(state, hurry):
        (left,), chance, cost = state, 0.5 + 0.4 * hurry, 1 + 0.5 * hurry
        return [(chance, left - 1, cost), (1 - chance, left, cost)] if left else [(1, 0, 0)]

    model = lpadp.MDP(lambda state: [0, 1], outcomes, 5, criterion="total")
    solution = lpadp.solve_alp(model, Polynomial(1), oracle=PyomoOracle(step, least_cost=1))
    assert solution.bound == pytest.approx(5 * 1.5 / 0.9, rel=1e-6)


@settings(max_examples=6)
@given(st.integers(0, 9999), st.sampled_from([1, -1]), st.integers(1, 5), st.booleans())
def test_no_bound_crosses_the_optimum_when_cut_short(seed, sign, rounds, by_time):
    def interrupt(progress):
        if progress.detail.startswith(f"round {rounds + 1},"):
            raise KeyboardInterrupt

    model = pyomo_shop(seed, sign, discount=0.8)
    stop = {"time_limit": 1e-6} if by_time else {"progress": interrupt}
    solution = lpadp.solve_alp(model, BASES[seed % 3], STATES, oracle=model.oracle(), **stop)
    assert sign * solution.bound <= optimal_values(*shop_arrays(seed), 0.8)[0] + 1e-9


@pytest.mark.parametrize("fee", [0.0, 4.0])
def test_an_oracle_that_misstates_the_model_is_caught(fee):
    oracle = PyomoOracle(shop_step(1, fee=fee))
    with pytest.raises(lpadp.ModelError, match="disagrees with the model"):
        lpadp.solve_alp(listed_shop(1, discount=0.8), Polynomial(1), oracle=oracle)


@pytest.mark.parametrize(("basis", "sign"), list(zip(BASES, [-1, 1, -1], strict=True)))
def test_rows_by_mip_give_the_sampled_lp_and_a_greedy_policy(basis, sign):
    (P, costs), sampled = shop_arrays(4), np.array([0, 1, 2, 3, 4, 5, 5, 8, 10, 12, 15])
    solution = lpadp.solve_alp(pyomo_shop(4, sign, discount=0.8), basis, STATES[sampled])
    expected = whole_lp(P, costs, basis(STATES), 0.8, sampled)
    assert sign * solution.objective == pytest.approx(expected, rel=1e-6)
    assert solution.bound is None
    q = costs + 0.8 * P @ (sign * solution.value(STATES))
    assert q[np.arange(len(q)), number(solution.policy(STATES))] == pytest.approx(q.min(axis=1))


def test_simulation_matches_the_policys_exact_cost():
    model, (P, costs) = pyomo_shop(5, discount=0.7), shop_arrays(5)
    policy = lpadp.solve(model, samples=40).policy
    chosen = np.arange(len(P)), number(policy(STATES))
    exact = np.linalg.solve(np.eye(len(P)) - 0.7 * P[chosen], costs[chosen])[0]
    estimate = lpadp.evaluate(model, policy, precision=0.02, exact=False)
    assert estimate.converged
    assert abs(estimate.mean - exact) <= 2 * estimate.half_width


def picking(m):
    """Choose up to 20 of 60 jobs, in at most 3 of 6 rooms."""
    m.state = pyo.Var(domain=pyo.Binary)
    m.take, m.open = pyo.Var(range(60), domain=pyo.Binary), pyo.Var(range(6), domain=pyo.Binary)
    m.room = pyo.Constraint(range(60), rule=lambda m, job: m.take[job] <= m.open[job % 6])
    m.rooms = pyo.Constraint(expr=sum(m.open.values()) <= 3)
    m.jobs = pyo.Constraint(expr=sum(m.take.values()) <= 20 * m.state)
    reward = sum((100 * (job % 6) + job) * m.take[job] for job in range(60))
    return lpadp.Step(m.state, m.take, [(1, 1 - m.state, reward)])


def test_decisions_far_too_many_to_list_with_helper_variables():
    model = lpadp.PyomoMDP(picking, 1, discount=0.5, sense="max")
    solution = lpadp.solve_alp(model, Polynomial(1), "all")
    best = sum(100 * (job % 6) + job for job in range(60) if job % 6 >= 4)
    assert solution.bound == pytest.approx(best / (1 - 0.25))
    assert solution.policy([[1]])[0].tolist() == [job % 6 >= 4 for job in range(60)]
    four_rooms = np.arange(60) < 4
    with pytest.raises(lpadp.InputError, match="not available"):
        lpadp.evaluate(model, lambda states: np.outer(states, four_rooms))


def test_what_a_mip_cannot_do_gets_a_clear_error():
    model = pyomo_shop(1, discount=0.8)
    with pytest.raises(lpadp.InputError, match="cannot be put in a MIP"):
        lpadp.solve_alp(model, lambda states: states * 1.0, STATES)
    with pytest.raises(lpadp.InputError, match="decides by MIP"):
        lpadp.greedy(model, lambda states: states[:, 0])
    with pytest.raises(lpadp.InputError, match="list of each state's actions"):
        lpadp.check_model(model)
    with pytest.raises(lpadp.InputError, match="not available"):
        lpadp.evaluate(model, lambda states: 0 * states + 2)
    with pytest.raises(lpadp.InputError, match="not a state"):
        lpadp.greedy(model, linear_value(Polynomial(0), [0], 2))([[4, 0]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: [(0.9, m.x, 0)], "do not sum to 1"),
        (lambda m: [(1, m.x + m.a - 2, 0)], "outside the bounds"),
        (lambda m: [(1, m.x, pyo.exp(m.a))], "a MIP cannot state"),
        (lambda m: [(1, m.x, m.helper)], "only the state and the action"),
        (lambda m: [(1, [m.x, m.x], 0)], "like the state"),
        (lambda m: [(1, m.x)], "must be .probability, next_state, cost"),
        (lambda m: m.x.setub(None) or [(1, m.x, 0)], "finite bounds"),
        (lambda m: m.limit.add(m.x >= 1) and [(1, m.x, 0)], "has no action"),
    ],
)
def test_a_broken_step_is_refused_at_once(change, message):
    def step(m):
        m.x, m.a = pyo.Var(domain=pyo.Integers, bounds=(0, 3)), pyo.Var(domain=pyo.Binary)
        m.helper, m.limit = pyo.Var(bounds=(0, 1)), pyo.ConstraintList()
        return lpadp.Step(m.x, m.a, change(m))

    with pytest.raises(lpadp.InputError, match=message):
        lpadp.PyomoMDP(step, 0, discount=0.9)
