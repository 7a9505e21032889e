"""Every criterion, oracles and the smoothed LP: right at the end, and a valid bound before it."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import (
    ending_arrays,
    optimal_values,
    random_arrays,
    small_network,
    small_network_arrays,
    staged_values,
    whole_lp,
)

import lpadp
from lpadp.alp import Answer, Oracle
from lpadp.basis import Indicator, Polynomial

KINDS = ["discounted", "average", "total", "finite"]
seeds, signs = st.integers(0, 9999), st.sampled_from([1, -1])


def case(kind, seed, sign=1):
    """A model, its arrays as costs, and its optimal cost from the start."""
    P, costs = ending_arrays(seed) if kind == "total" else random_arrays(seed, 6)
    terminal = np.arange(6.0) ** 2
    options, optimum = {
        "discounted": lambda: ({"discount": 0.9}, optimal_values(P, costs, 0.9)[0]),
        "average": lambda: ({"criterion": "average"}, whole_lp(P, costs, np.eye(6), 1)),
        "total": lambda: ({"criterion": "total"}, optimal_values(P, costs, 1)[0]),
        "finite": lambda: (
            {"horizon": 4, "discount": 0.8, "terminal": sign * terminal},
            staged_values(P, costs, 4, terminal, 0.8)[0, 0],
        ),
    }[kind]()
    payoff = {"costs": costs} if sign > 0 else {"rewards": -costs}
    return lpadp.TabularMDP(P, **payoff, **options), P, costs, optimum


class BruteForce(Oracle):
    def __init__(self, P, costs, proves=True, error=0.0):
        self.P, self.costs, self.proves, self.error = P, costs, proves, error

    def search(self, question):
        model, states = question.model, np.arange(len(self.P))
        times = range(model.horizon or 1)
        values = [model.sign * question.value(states, t) for t in [*times, len(times)]]
        excesses = [
            now[:, None] - question.discount * self.P @ later - self.costs
            for now, later in itertools.pairwise(values)
        ]
        worst = np.array([np.unravel_index(each.argmax(), each.shape) for each in excesses])
        proved = [each.max() - self.error for each in excesses] if self.proves else None
        return Answer(worst[:, 0], worst[:, 1], proved, times)


def stop_after(rounds):
    calls = itertools.count(1)

    def progress(report):
        if next(calls) > rounds:
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize("kind", KINDS)
@given(seed=seeds, sign=signs)
def test_an_indicator_basis_closes_the_gap(kind, seed, sign):
    model, _, _, optimum = case(kind, seed, sign)
    solution = lpadp.solve_alp(model, Indicator(6), "all")
    assert solution.bound == pytest.approx(sign * optimum, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@given(seed=seeds, sign=signs, degree=st.integers(0, 3), rounds=st.integers(1, 6))
def test_no_bound_crosses_the_optimum_whenever_the_solve_stops(kind, seed, sign, degree, rounds):
    model, P, costs, optimum = case(kind, seed, sign)
    ways = [{"states": "all"}, {"states": "all", "violation_budget": 0.3}]
    ways += [{"oracle": BruteForce(P, costs), "samples": 1}] * (kind != "total")
    for way in ways:
        solution = lpadp.solve_alp(model, Polynomial(degree), **way, progress=stop_after(rounds))
        assert sign * solution.bound <= optimum + 1e-9


@pytest.mark.parametrize("kind", ["discounted", "average", "finite"])
@given(seed=seeds, sign=signs)
def test_an_oracle_reaches_the_enumerated_lp(kind, seed, sign):
    model, P, costs, _ = case(kind, seed, sign)
    relevance = None if kind == "average" else "start"
    listed = lpadp.solve_alp(model, Polynomial(2), "all", relevance=relevance)
    searched = lpadp.solve_alp(model, Polynomial(2), oracle=BruteForce(P, costs), samples=1)
    assert searched.objective == pytest.approx(listed.objective, rel=1e-6, abs=1e-6)
    assert searched.bound == pytest.approx(listed.bound, rel=1e-6, abs=1e-6)


def test_only_a_proof_gives_a_bound():
    model, P, costs, _ = case("discounted", 0)
    assert lpadp.solve_alp(model, Polynomial(1), oracle=BruteForce(P, costs, False)).bound is None
    assert lpadp.solve_alp(model, Polynomial(1), "all", discount=0.5).bound is None
    with pytest.raises(lpadp.ModelError, match="oracle disagrees"):
        lpadp.solve_alp(model, Polynomial(1), oracle=BruteForce(P, costs, error=1.0))
    P, costs = ending_arrays(0)
    costs[0, 0] = 0.0  # A free step: nothing limits how many there are.
    free = lpadp.TabularMDP(P, costs=costs, criterion="total")
    assert lpadp.solve_alp(free, Polynomial(1), "all").bound is None


def test_each_period_has_its_own_weights():
    states, _, P, costs = small_network_arrays(capacity=2)
    solution = lpadp.solve_alp(small_network(2, horizon=25), Indicator(states), "all")
    exact = staged_values(P, costs, 25, np.zeros(len(P)))
    assert solution.weights.shape == (25, len(states))
    for t in (0, 10, 24, 25):
        np.testing.assert_allclose(solution.value(states, t), exact[t], atol=1e-6)
    estimate = lpadp.evaluate(solution.model, solution.policy, precision=0.02, exact=False)
    assert abs(estimate.mean - exact[0, 0]) < 2 * estimate.half_width


def test_states_that_depend_on_the_time_are_listed_by_period():
    def outcomes(state, action, t):
        assert state[0] <= t
        return [(0.5, (state[0] + action,), -1.0 * t * action), (0.5, state, 1.0)]

    model = lpadp.MDP(lambda state: [0, 1], outcomes, (0,), horizon=5, terminal=lambda s: s[0])
    # Action 1 changes the expected total by (1 − t) / 2, whatever the state.
    assert lpadp.solve_alp(model, Polynomial(1), "all").bound == pytest.approx(2.5 - 3)
    assert lpadp.solve_alp(model).policy([[1]], t=3) == [1]


@pytest.mark.parametrize("discount", [0.9, 1.0])
@pytest.mark.parametrize("allowed", [0.0, 0.01, 0.3])
def test_the_smoothed_lp_equals_the_one_with_a_slack_for_each_state(discount, allowed):
    states, _, P, costs = small_network_arrays(capacity=5)
    model, basis = small_network(5, discount=None if discount == 1 else discount), Polynomial(2)
    solution = lpadp.solve_alp(model, basis, states, violation_budget=allowed)
    expected = whole_lp(P, costs, basis(states), discount, violation_budget=allowed)
    assert solution.objective == pytest.approx(expected, rel=1e-6)
