"""`evaluate_exact` and `evaluate` list a policy's chain and solve it in the same way."""

import itertools
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lpadp
from lpadp.exact import markov
from lpadp.exact.evaluate import listed_figure
from lpadp.exact.policy_rows import PolicyRows
from lpadp.runtime.time_limits import Budget

CRITERIA = [{"discount": 0.9}, {"horizon": 6}, {"criterion": "total"}, {"criterion": "average"}]
COUNT = 14


def sparse_arrays(seed):
    """Each action leads to three states and to the last, a free end. None leads to state 0."""
    rng = np.random.default_rng(seed)
    P, costs = np.zeros((COUNT, 2, COUNT)), 10 ** rng.uniform(0, 5, (COUNT, 2))
    for row in P.reshape(-1, COUNT):
        np.add.at(row, [*rng.integers(1, COUNT, 3), -1], rng.dirichlet(np.ones(4)))
    return P, costs


def dense_mean(P, costs, chances, start, discount=1.0, horizon=None, criterion=None):
    moves, costs = np.einsum("sa,sat->st", chances, P), (chances * costs).sum(axis=1)
    if criterion == "average":
        return np.linalg.matrix_power((moves + np.eye(COUNT)) / 2, 1 << 14)[start] @ costs
    shares, total = np.eye(COUNT)[start], 0.0
    for _ in range(horizon or 20_000):
        shares, total = discount * shares @ moves, total + shares @ costs
        if shares @ costs < 1e-18 and not horizon:
            break
    return total


@pytest.mark.parametrize("options", CRITERIA, ids=str)
@settings(max_examples=12, derandomize=True, deadline=None)
@given(seed=st.integers(0, 9999), is_table=st.booleans(), draws=st.booleans())
def test_both_calls_give_the_true_mean_and_agree_to_the_last_bit(options, seed, is_table, draws):
    P, costs = sparse_arrays(seed)
    if options.get("criterion") == "total":
        P[-1], costs[-1] = np.eye(COUNT)[-1], 0

    def outcomes(state, action):
        row, cost = P[state[0], action], costs[state[0], action]
        return [(row[after], (after,), cost) for after in np.flatnonzero(row)[::-1]]

    if is_table:
        model = lpadp.TabularMDP(P, costs, start=5, first_axis="state", **options)
    else:
        model = lpadp.MDP(lambda state: [0, 1], outcomes, (5,), **options)
    policy = lpadp.RandomPolicy(model) if draws else lambda states: states[:, 0] % 2
    chances = np.full((COUNT, 2), 0.5) if draws else np.eye(2)[np.arange(COUNT) % 2]
    found = lpadp.evaluate(model, policy)
    assert (found.mean, found.half_width) == (lpadp.evaluate_exact(model, policy).mean, 0)
    assert found.mean == pytest.approx(dense_mean(P, costs, chances, 5, **options), rel=1e-9)


def test_a_thin_chain_leaves_out_the_states_that_the_policy_avoids():
    def outcomes(state, action):
        if action:
            return [(1.0, (-1,), 1e300)]
        return [(0.9, (min(state[0] + 1, 400),), state[0]), (0.1, (0,), 1)]

    def actions(state):
        return [0, 1] if state[0] == 0 else [int(state[0] < 0)]

    model = lpadp.MDP(actions, outcomes, (0,), discount=0.99)

    def policy(states):
        return (states[:, 0] < 0).astype(int)

    moves = 0.9 * np.eye(401, k=1) + 0.1 * np.eye(401)[0]
    moves[-1, -1] = 0.9
    truth = np.linalg.solve(np.eye(401) - 0.99 * moves, 0.9 * np.arange(401) + 0.1)[0]
    found = lpadp.evaluate(model, policy)
    assert found.mean == lpadp.evaluate_exact(model, policy).mean == pytest.approx(truth)


def test_rows_are_renumbered_from_the_start_in_the_order_of_their_outcomes():
    targets = np.array([0, 3, 2, 2, 1], np.int32)
    rows = PolicyRows(
        np.arange(4.0), np.array([1, 2, 1, 1]), np.array([1, 0.3, 0.7, 1, 1]), targets
    )
    reached = rows.from_start(1)
    assert (reached.costs.tolist(), reached.targets.tolist()) == ([1, 3, 2], [1, 2, 0, 2])


def test_probabilities_that_are_rounded_count_as_rescaled():
    class Coin:
        def __call__(self, states, t=0):
            return np.random.default_rng().integers(2, size=len(states))

        def action_probabilities(self, states, t=0):
            return np.full((len(states), 2), 0.499996)

    model = lpadp.TabularMDP(np.ones((1, 2, 1)), [[1.0, 3.0]], horizon=2000)
    assert lpadp.evaluate(model, Coin()).mean == pytest.approx(4000, rel=1e-12)


def test_a_policy_that_draws_without_saying_how_has_no_exact_value():
    def coin(states):
        return np.zeros(len(states), int)

    coin.randomises = True
    model = lpadp.TabularMDP(np.ones((1, 2, 1)), [[1.0, 3.0]], discount=0.5)
    with pytest.raises(lpadp.InputError, match="does not state their probabilities"):
        lpadp.evaluate_exact(model, coin)


def test_a_randomised_solution_stands_for_its_policy_whatever_the_actions_are_called():
    model = lpadp.MDP(lambda s: [1, 2], lambda s, a: [(1.0, (0,), 2.0 - a)], (0,), discount=0.5)
    budget = lpadp.CostBudget(lambda states, actions: actions - 1, 0.5)
    solution = lpadp.solve_exact(model, constraints=budget)
    assert lpadp.evaluate_exact(model, solution).mean == pytest.approx(1.5)


def test_a_fault_of_the_solver_is_not_hidden_by_simulation(monkeypatch):
    monkeypatch.setattr(markov.Process, "figures", lambda self, costs: 1 / 0)
    model = lpadp.TabularMDP(np.ones((1, 1, 1)), [[1.0]], discount=0.5, first_axis="state")
    with pytest.raises(ZeroDivisionError):
        lpadp.evaluate(model, lambda states: 0 * states[:, 0])


def test_one_draw_of_a_function_is_not_passed_off_as_its_exact_value():
    model = lpadp.TabularMDP(np.full((3, 2, 3), 1 / 3), np.eye(3, 2), discount=0.5)
    rng = np.random.default_rng(0)

    def exploring(states):
        return (states[:, 0] == 2) & (rng.random(len(states)) < 0.1)

    with pytest.raises(lpadp.InputError, match="two answers for one state"):
        lpadp.evaluate_exact(model, lambda states: exploring(states).astype(int))


def three_states():
    """Action 1 costs 1 and action 0 nothing. The next state is uniform."""
    costs = np.tile([0.0, 1.0], (3, 1))
    return lpadp.TabularMDP(np.full((3, 2, 3), 1 / 3), costs, discount=0.5, first_axis="state")


def test_a_function_that_draws_into_one_array_is_seen_to_draw():
    rng, kept = np.random.default_rng(0), np.zeros(1024, int)

    def coin(states):
        kept[:] = rng.integers(2, size=len(kept))
        return kept[: len(states)]

    with pytest.raises(lpadp.InputError, match="two answers for one state"):
        lpadp.evaluate_exact(three_states(), coin)


def test_a_function_with_one_answer_is_not_taken_to_draw():
    cache, calls = {}, itertools.count()

    def cached_and_counted(states):
        next(calls)
        return [cache.setdefault(state, int(state > 0)) for state in states[:, 0].tolist()]

    def for_the_whole_list(states):
        return np.array([0, 1, 1]) * (states[:, 0] >= 0)

    def rounded_differently(states):
        chances = np.array([0, 1, 1])[states[:, 0]] * (1 - 1e-14 * next(calls))
        return np.column_stack([1 - chances, chances])

    for policy in cached_and_counted, for_the_whole_list, rounded_differently:
        assert lpadp.evaluate_exact(three_states(), policy).mean == pytest.approx(2 / 3)


class Tiring:
    """Its probabilities change from one call to the next."""

    def __init__(self, seconds_per_state=0.0):
        self.calls, self.asked, self.seconds_per_state = 0, 0, seconds_per_state

    def __call__(self, states):
        return np.zeros(len(states), int)

    def action_probabilities(self, states):
        self.calls, self.asked = self.calls + 1, self.asked + len(states)
        time.sleep(self.seconds_per_state * len(states))
        return np.tile([1 - 1 / self.calls, 1 / self.calls], (len(states), 1))


def test_probabilities_with_a_hidden_memory_get_no_exact_figure():
    assert listed_figure(three_states(), Tiring(), Budget(None)) is None


def test_slow_probabilities_are_not_all_asked_for_past_the_time_limit():
    model = lpadp.TabularMDP(np.full((300, 2, 300), 1 / 300), np.ones((300, 2)), discount=0.5)
    with pytest.raises(lpadp.SolveError, match="time ran out"):
        lpadp.evaluate_exact(model, policy := Tiring(0.02), time_limit=0.3)
    assert policy.asked < 300
