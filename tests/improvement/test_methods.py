"""The improvement methods, against dynamic programming written out in NumPy."""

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
    staged_values,
    stationary,
)

import lpadp
from lpadp.alp.rows import BellmanRows
from lpadp.basis import Decay, Function, Indicator, Polynomial
from lpadp.improvement.search.duels import PolicyRuns, SearchStage
from lpadp.improvement.search.solve import solution_of
from lpadp.improvement.simple_rules import myopic
from lpadp.runtime.time_limits import Budget
from lpadp.simulation.contests import Contest

P, COSTS = service_arrays()
LEVELS = np.arange(13)
STATES = LEVELS[:, None]
seeds = st.integers(0, 10**6)


def queue(**criterion):
    return lpadp.MDP(service_actions, service_outcomes, (0,), **criterion)


def from_arrays(P, costs, sense="min", **criterion):
    sign = 1 if sense == "min" else -1

    def outcomes(state, action):
        return [
            (p, (y,), sign * costs[state[0], action]) for y, p in enumerate(P[state[0], action])
        ]

    def actions(state):
        return np.flatnonzero(np.isfinite(costs[state[0]])).tolist()

    return lpadp.MDP(actions, outcomes, (0,), sense=sense, **criterion)


def threshold(level):
    return lambda states: (states[:, 0] >= level).astype(int)


def gain(actions):
    return stationary(P[LEVELS, actions]) @ COSTS[LEVELS, actions]


def discounted_values(actions, discount):
    return np.linalg.solve(np.eye(13) - discount * P[LEVELS, actions], COSTS[LEVELS, actions])


BEST_GAIN = min(gain(threshold(level)(STATES)) for level in range(14))


@given(seeds, st.sampled_from(["min", "max"]))
def test_a_complete_basis_fits_the_optimal_values(seed, sense):
    chances, costs = random_arrays(seed)
    model, states = from_arrays(chances, costs, sense, discount=0.8), np.arange(8)
    solution = lpadp.solve_bellman(model, Indicator(8), states, damping=1, tol=1e-9)
    assert model.sign * solution.value(states) == pytest.approx(
        optimal_values(chances, costs, 0.8), abs=1e-5
    )


def test_under_average_cost_a_complete_basis_gives_the_optimal_gain():
    solution = lpadp.solve_bellman(queue(criterion="average"), Indicator(13), STATES)
    assert gain(solution.policy(STATES)) == pytest.approx(BEST_GAIN)


@pytest.mark.parametrize("caution", [1, 5])
def test_a_polish_starts_at_the_lps_error_and_ends_at_a_minimum(caution):
    model, relevance = queue(discount=0.9), 0.8**LEVELS / np.sum(0.8**LEVELS)

    def error(weights):
        values = Polynomial(2)(STATES) @ weights
        residuals = (COSTS + 0.9 * P @ values).min(axis=1) - values
        return np.sqrt(relevance @ (np.where(residuals < 0, caution, 1) * residuals**2))

    alp = lpadp.solve_alp(model, Polynomial(2), STATES)
    polished = lpadp.solve_bellman(
        model, states=STATES, start=alp, relevance=relevance, caution=caution, tol=1e-10
    )
    least = scipy.optimize.minimize(error, polished.weights, method="Nelder-Mead").fun
    assert polished.errors[0] == pytest.approx(error(alp.weights))
    assert polished.errors[-1] == pytest.approx(error(polished.weights))
    assert polished.errors[-1] == pytest.approx(least, rel=1e-3)  # The minimum is at a kink.
    assert (np.diff(polished.errors) < 0).all()


def test_a_fit_that_is_cut_short_says_so():
    model = queue(discount=0.9)
    short = lpadp.solve_bellman(model, Indicator(13), STATES, damping=0.1, max_iterations=2)
    assert (short.status, short.iterations) == ("iteration_limit", 2)


def test_rows_from_the_terms_that_move_equal_those_from_all_features():
    model, basis = lpadp.load("four-queue"), Polynomial(2) * Decay([0.5])
    states = np.random.default_rng(0).integers(0, 3, (60, 4)) ** 8
    actions = model.heuristics()["c-mu"](states)
    times = np.zeros(60, int)
    closed = BellmanRows(model, basis, model.criterion)
    plain = BellmanRows(model, Function(basis.__call__), model.criterion)
    expected = plain.build(times, states, actions).matrix[:, closed.columns]
    assert closed.build(times, states, actions).matrix[:, :-1] == pytest.approx(expected)


@pytest.mark.parametrize("criterion", [{"criterion": "average"}, {"discount": 0.9}])
def test_runs_with_a_perfect_critic_have_no_noise(criterion):
    chances, costs = random_arrays(1)
    model, actions = from_arrays(chances, costs, **criterion), costs.argmin(axis=1)
    chain, paid = chances[np.arange(8), actions], costs.min(axis=1)
    values = np.linalg.solve(np.eye(8) - 0.9 * chain, paid)
    exact = stationary(chain) @ paid if model.discount == 1 else 0.1 * values[0]
    contest, rows = (
        Contest(model, 0, Budget(None)),
        BellmanRows(model, Indicator(8), model.criterion),
    )
    runs = PolicyRuns(contest, SearchStage(), rows, 2, lambda states: actions[states[:, 0]])
    reading = runs.reading()
    assert reading.figures == pytest.approx(exact, rel=1e-4) != reading.costs


@given(seeds, st.integers(1, 3), st.sampled_from(["min", "max"]))
def test_lookahead_is_greedy_after_that_many_backups(seed, depth, sense):
    chances, costs = random_arrays(seed)
    model = from_arrays(chances, costs, sense, discount=0.9)
    guess = 5 * np.random.default_rng(seed).normal(size=8)
    later = staged_values(chances, costs, depth - 1, guess, 0.9)[0]
    policy = lpadp.lookahead(model, lambda states: model.sign * guess[states[:, 0]], depth)
    assert (policy(np.arange(8)) == (costs + 0.9 * chances @ later).argmin(axis=1)).all()


def test_lookahead_to_the_horizon_is_optimal_whatever_the_value():
    optimal = staged_values(P, COSTS, 4, 9.3 * LEVELS)
    model = queue(horizon=4, terminal=lambda state: 9.3 * state[0])
    policy = lpadp.lookahead(model, lambda states, t: -50.0 * states[:, 0], depth=9)
    for t in range(4):
        assert (policy(STATES, t) == (COSTS + P @ optimal[t + 1]).argmin(axis=1)).all()


def test_rollout_is_a_step_of_policy_iteration():
    model, slow = queue(discount=0.95), threshold(99)
    scores = COSTS + 0.95 * P @ discounted_values(slow(STATES), 0.95)
    clear = np.abs(scores[:, 0] - scores[:, 1]) > 0.4
    actions = lpadp.rollout(model, slow, runs=400)(STATES)
    assert clear.sum() >= 10 and (actions == scores.argmin(axis=1))[clear].all()


def test_a_short_rollout_hands_over_to_the_value_function():
    model, optimal = queue(discount=0.95), optimal_values(P, COSTS, 0.95)
    best = (COSTS + 0.95 * P @ optimal).argmin(axis=1)
    policy = lpadp.rollout(
        model, lambda x: best[x[:, 0]], lambda x: optimal[x[:, 0]], steps=2, runs=2000
    )
    assert (policy(STATES) == best).all()


def test_direct_search_finds_the_best_threshold():
    found = lpadp.direct_search(
        queue(criterion="average"), lambda point: threshold(point[0]), [8], steps=2, halvings=1
    )
    assert gain(found.policy(STATES)) == pytest.approx(BEST_GAIN)
    assert gain(threshold(found.parameters[0])(STATES)) == pytest.approx(BEST_GAIN)


def test_a_policys_number_named_value_is_not_taken_for_a_value_function():
    def policy(point):
        rule = threshold(point[0])
        rule.value = point[0]
        return rule

    model = lpadp.TabularMDP(P, costs=COSTS, discount=0.9)
    found = lpadp.direct_search(model, policy, [3], max_trials=1)
    assert found.value(STATES) == pytest.approx(discounted_values(found.policy(STATES), 0.9))


def test_improvement_starts_from_a_given_policy():
    found = lpadp.improve(queue(criterion="average"), threshold(99))
    assert found.attempts[0].name == "the start"
    assert gain(found.policy(STATES)) < 0.6 * gain(threshold(99)(STATES))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lpadp.solve_bellman(queue(horizon=3)), "discounted and average"),
        (lambda: lpadp.solve_bellman(queue(discount=0.9), damping=2), "at most 1"),
        (lambda: lpadp.solve_bellman(queue(discount=0.9), states=STATES, start=3), "a function"),
        (lambda: lpadp.improve(queue(horizon=3)), "discounted and average"),
        (lambda: lpadp.improve(queue(discount=0.9), {}), "no policy"),
        (lambda: lpadp.lookahead(queue(discount=0.9), np.sum, depth=0), "depth"),
        (lambda: lpadp.rollout(queue(discount=0.9), threshold(1), runs=0), "runs"),
        (lambda: lpadp.direct_search(queue(discount=0.9)), "and a start"),
        (lambda: lpadp.direct_search(queue(discount=0.9), threshold, [1], [1, 2]), "steps"),
    ],
)
def test_bad_input_gets_a_clear_error(call, message):
    with pytest.raises(lpadp.InputError, match=message):
        call()


def test_the_myopic_policys_flat_value_is_not_its_value_function():
    model = lpadp.TabularMDP(np.full((2, 2, 2), 0.5), [[1, 2], [4, 3]], discount=0.5)
    solution = solution_of(model, myopic(model), [], "solved", Budget(None))
    assert solution.values == pytest.approx([3, 5]) and solution.weights is None


@pytest.mark.parametrize("method", [lpadp.improve, lpadp.direct_search, lpadp.solve_bellman])
def test_a_method_refuses_a_name_and_a_table_whose_matrix_has_changed(method):
    with pytest.raises(lpadp.InputError, match="this needs a model"):
        method("four-queue")
    chances, costs = random_arrays(0)
    model = lpadp.TabularMDP(chances, costs=costs, discount=0.9)
    chances *= 0.5
    with pytest.raises(lpadp.ModelError, match="P has changed"):
        method(model)
