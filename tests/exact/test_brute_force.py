"""Every method against a search over all policies, with dense algebra that shares no code."""

import itertools

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import lpadp

METHODS = [
    "auto",
    "value-iteration",
    "policy-iteration",
    "modified-policy-iteration",
    "primal-lp",
    "dual-lp",
]
TOL = 1e-7
quick = settings(derandomize=True, deadline=None, max_examples=60)


@st.composite
def problems(draw, least_cost=-2):
    """Few successors and whole costs, so that ties, cycles and separate classes are common."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    states, actions, most = rng.integers(1, 6), rng.integers(1, 4), rng.integers(1, 4)
    P = np.zeros((states, actions, states))
    for row in P.reshape(-1, states):
        np.add.at(row, rng.integers(states, size=most), rng.integers(1, 4, most))
    costs = rng.integers(least_cost, 4, (states, actions)).astype(float)
    costs[:, 1:][rng.random((states, actions - 1)) < 0.2] = np.inf
    return P / P.sum(axis=2, keepdims=True), costs


def chains(P, costs):
    own = np.arange(len(P))
    for policy in itertools.product(*(np.flatnonzero(np.isfinite(row)) for row in costs)):
        yield P[own, policy], costs[own, policy]


def limit(moves):
    power = (moves + np.eye(len(moves))) / 2
    for _ in range(40):
        power = power @ power
        power /= power.sum(axis=1, keepdims=True)
    return np.where(power > 1e-12, power, 0)


def total(moves, costs):
    ends = limit(moves)
    bias = np.linalg.solve(np.eye(len(moves)) - moves + ends, costs)
    return np.where(ends @ np.abs(costs) > 0, np.inf, bias)


def check(P, costs, figure, **criterion):
    optimal = np.min([figure(*chain) for chain in chains(P, costs)], axis=0)
    finite, own = np.isfinite(optimal), np.arange(len(P))
    slack = TOL * max(1, np.abs(optimal[finite]).max())
    matrix = scipy.sparse.csr_array(P.reshape(-1, len(P)))
    for method, sign in zip(METHODS, itertools.cycle([1, -1])):
        payoffs = {"costs": costs} if sign > 0 else {"rewards": -costs}
        model = lpadp.TabularMDP(matrix, **payoffs, **criterion)
        solution = lpadp.solve_exact(model, TOL, method=method)
        assert solution.status == "solved", method
        found = solution.values
        if solution.gain is not None:
            assert found[0] == 0
            found = np.full(len(P), solution.gain) if solution.gains is None else solution.gains
        np.testing.assert_allclose(sign * found, optimal, rtol=0, atol=slack, err_msg=method)
        policy = solution.policy(own)
        achieved = figure(P[own, policy], costs[own, policy])
        np.testing.assert_allclose(achieved, optimal, rtol=0, atol=slack, err_msg=method)
        assert optimal[0] - 2 * slack <= sign * solution.bound <= optimal[0] + 1e-11
    exact = lpadp.evaluate_exact(model, solution.policy)
    evaluated = sign * (exact.values if exact.gains is None else exact.gains)
    np.testing.assert_allclose(evaluated[finite], achieved[finite], rtol=1e-9, atol=1e-9)


@quick
@given(problems(), st.sampled_from([0.0, 0.5, 0.95]))
def test_discounted(problem, discount):
    def value(moves, costs):
        return np.linalg.solve(np.eye(len(moves)) - discount * moves, costs)

    check(*problem, value, discount=discount)


@quick
@given(problems())
def test_average(problem):
    check(*problem, lambda moves, costs: limit(moves) @ costs, criterion="average")


@quick
@given(problems(least_cost=0))
def test_total_with_free_cycles_and_traps(problem):
    P, costs = problem
    P[-1, 0], costs[-1, 0] = np.eye(len(P))[-1], 0
    check(P, costs, total, criterion="total")


@quick
@given(problems(least_cost=-1))
def test_total_with_gains_is_solved_or_refused(problem):
    P, costs = problem
    P[-1], costs[-1] = np.eye(len(P))[-1], 0
    endless = any(
        ((limit(moves) @ own < 1e-9) & (limit(moves) @ np.abs(own) > 0)).any()
        for moves, own in chains(P, costs)
    )
    if endless:
        with pytest.raises(lpadp.ModelError, match=r"(infinite|no limit) from state"):
            lpadp.solve_exact(lpadp.TabularMDP(P, costs, criterion="total", first_axis="state"))
    else:
        check(P, costs, total, criterion="total")


@settings(quick, max_examples=25)
@given(problems(), st.integers(1, 2), st.sampled_from([0.9, 1.0]))
def test_horizon(problem, horizon, discount):
    P, costs = problem
    terminal = np.arange(len(P), dtype=float)
    plans = terminal[None]
    for _ in range(horizon):
        plans = np.concatenate([c + discount * plans @ moves.T for moves, c in chains(P, costs)])
    matrix = scipy.sparse.csr_array(P.reshape(-1, len(P)))
    model = lpadp.TabularMDP(matrix, costs, horizon=horizon, discount=discount, terminal=terminal)
    for method in METHODS:
        solution = lpadp.solve_exact(model, method=method)
        np.testing.assert_allclose(solution.values, plans.min(axis=0), atol=1e-7)
        achieved = lpadp.evaluate_exact(model, solution.policy).values
        np.testing.assert_allclose(achieved, plans.min(axis=0), atol=1e-7)
