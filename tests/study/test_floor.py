"""No automatic solve ends below the simple rules, and one that had no time says so."""

import itertools

import networkx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import optimal_values, random_arrays, service_actions, service_outcomes

import lpadp
from lpadp.improvement.hints import Hints
from lpadp.runtime.time_limits import Budget, CompileClock
from lpadp.study.auto import exact_if_it_fits

ONLY_RULES = ["exact", "alp", "aggregation", "improvement"]


def idle(states, t=0):
    return 0 * states[:, 0]


def stock(kind=lpadp.MDP, **criterion):
    """Demand is 2 for sure. An order arrives a step later, so the myopic policy never orders."""

    def outcomes(state, order):
        left = state[0] - 2
        return [(1.0, min(max(left, 0) + order, 8), order + max(left, -10 * left))]

    return kind(lambda state: range(5), outcomes, 2, **criterion)


CRITERIA = [{"discount": 0.9}, {"criterion": "average"}, {"horizon": 20}]


@pytest.mark.parametrize("criterion", CRITERIA)
def test_a_fixed_action_beats_a_poor_heuristic(criterion):
    class WithHeuristic(lpadp.MDP):
        def heuristics(self):
            return {"never": idle}

    for model in stock(**criterion), stock(WithHeuristic, **criterion):
        solution = lpadp.solve(model, exclude=ONLY_RULES)
        assert solution.winner == "always 2" and solution.policy([[2]]) == [2]


@pytest.mark.parametrize("criterion", CRITERIA)
def test_a_familys_own_method_must_beat_the_rules(criterion, tmp_path):
    class WithMethod(lpadp.MDP):
        def methods(self):
            def never(model, **options):
                fields = {"method": "never", "status": "solved", "seconds": 0, "iterations": 1}
                return lpadp.Solution(model=model, value=idle, policy=idle, **fields)

            return {"never": never}

    model = stock(WithMethod, **criterion)
    lpadp.solve(model).save(tmp_path / "plan.npz")
    assert lpadp.load_solution(tmp_path / "plan.npz", model).policy([[2]]) == [2]


@settings(max_examples=8, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.sampled_from([1e-6, 1.0, 1e6]))
def test_the_rules_alone_give_the_best_fixed_action(seed, unit):
    P, costs = random_arrays(seed)
    model = lpadp.TabularMDP(P, costs=unit * costs, horizon=12)
    everywhere = np.flatnonzero(np.isfinite(costs).all(axis=0))
    fixed = [np.full(len(P), action) for action in everywhere]
    best = min(lpadp.evaluate_exact(model, actions).mean for actions in fixed)
    found = lpadp.solve(model, exclude=ONLY_RULES, seed=seed)
    assert lpadp.evaluate_exact(model, found.policy).mean <= best + 0.01 * abs(best)


def test_a_rule_whose_cost_grows_slowly_is_no_start():
    def outcomes(state, serve):
        cost = 5.0 * serve + 1e-3 * state[0]
        return [(0.5, state[0] + 1 - serve, cost), (0.5, max(state[0] - 2 * serve, 0), cost)]

    model = lpadp.MDP(lambda state: [0, 1], outcomes, 0, criterion="average")
    solution = lpadp.solve(model, exclude=ONLY_RULES)
    assert solution.policy(np.full((50, 1), 10**6)).any()


def test_excluded_heuristics_leave_the_search_its_own_policy_under_a_horizon():
    class WithOptimum(lpadp.MDP):
        def heuristics(self):
            return {"two": lambda states: 2 + idle(states)}

    model = stock(WithOptimum, horizon=20)
    solution = lpadp.solve(model, exclude=["heuristics", "exact", "alp", "aggregation"])
    assert solution.method == "improvement"
    assert lpadp.evaluate_exact(model, solution.policy).mean == pytest.approx(2 * 20, rel=0.06)


def test_an_lp_that_wins_keeps_its_duals():
    P, costs = random_arrays(1)
    model = lpadp.TabularMDP(P, costs=costs, discount=0.9)
    solution = lpadp.solve(model, exclude=["exact", "heuristics", "aggregation", "improvement"])
    assert (solution.method, solution.winner) == ("alp", "alp")
    assert solution.occupancy.weights.sum() == pytest.approx(10)
    assert solution.from_pyomo(solution.to_pyomo()).objective == pytest.approx(solution.objective)
    assert solution.bound <= optimal_values(P, costs, 0.9)[0] + 1e-6


def test_a_restricted_model_may_come_from_functions():
    class Working(lpadp.MDP):
        def suggest_improvement(self):
            fast = lpadp.MDP(lambda s: service_actions(s)[-1:], service_outcomes, 0, discount=0.9)
            return Hints(restricted=fast)

    model = Working(service_actions, service_outcomes, 0, criterion="average")
    levels = np.arange(13)[:, None]
    only = [service_actions(tuple(state))[-1] for state in levels]
    assert lpadp.solve(model, "alp").policy(levels).tolist() == only


@pytest.mark.parametrize("method", ["auto", "alp"])
def test_a_bound_that_the_policy_refutes_is_withheld(method):
    class Boastful(lpadp.MDP):
        def prove_bound(self, budget):
            return lpadp.Bound(1e3, "wishful")

    options = {"exclude": ["exact", "improvement", "aggregation"]} if method == "auto" else {}
    solution = lpadp.solve(stock(Boastful, discount=0.9), method, **options)
    assert solution.bound is None and "withheld" in solution.describe()[0]


@pytest.fixture
def slow_model(monkeypatch):
    """Each call of its outcomes takes 10 ms, on a clock that nothing else moves."""
    calls = itertools.count(1)
    monkeypatch.setattr(CompileClock, "seconds", 0.0)
    monkeypatch.setattr("lpadp.runtime.compiled.CompileClock", type("Unused", (), {}))
    clock = type("Clock", (), {"now": 0.0, "perf_counter": staticmethod(lambda: clock.now)})
    monkeypatch.setattr("lpadp.runtime.time_limits.time", clock)

    def outcomes(state, action):
        clock.now = next(calls) / 100
        moved = [(*state[1:], (state[0] + step + action) % 50) for step in range(3)]
        return [(1 / 3, after, sum(state) + action) for after in moved]

    return lpadp.MDP(lambda state: range(3), outcomes, (0,) * 6, discount=0.95), clock


@pytest.mark.parametrize(
    "method",
    ["auto", "exact", "alp", "aggregation", "bellman", "improvement", "q-learning", "api-lstd"],
)
def test_slow_functions_are_not_called_long_after_the_limit(slow_model, method):
    model, clock = slow_model
    try:
        assert lpadp.solve(model, method, time_limit=5).status == "time_limit"
    except lpadp.SolveError as error:
        assert not isinstance(error, KeyboardInterrupt)
    assert clock.now < 7


def test_a_solve_that_had_no_time_says_so_first(slow_model):
    solution = lpadp.solve(slow_model[0], time_limit=1)
    first = solution.describe()[0]
    assert "too short" in first and "Python" in first and first in repr(solution)


def test_a_bellman_fit_does_not_idle_a_network():
    network = lpadp.load("criss-cross-bm")
    policy = lpadp.solve(network, "bellman", prove=False).policy
    assert lpadp.evaluate(network, policy, 0.05).mean < 1.2 * 2.829  # The published optimum.


@pytest.mark.parametrize("is_truncated", [False, True])
def test_a_stated_box_is_solved_exactly_where_no_limit_is_given(monkeypatch, is_truncated):
    def outcomes(state, step):
        return [(1.0, 2000, 0.0)] if state[0] == 2000 else [(1.0, state[0] + step, 1.0 + step)]

    monkeypatch.setattr("lpadp.study.auto._DEFAULT_SECONDS", 0.01)
    model = lpadp.MDP(lambda state: [0, 1], outcomes, 0, box=2000, criterion="average")
    model = lpadp.truncated(model, 2000) if is_truncated else model
    assert lpadp.solve(model).gain == pytest.approx(0, abs=1e-6)


def test_a_family_that_is_cut_off_plans_its_exact_solve_like_the_family(monkeypatch):
    monkeypatch.setattr("lpadp.study.auto._DEFAULT_SECONDS", 0.001)
    model = lpadp.truncated(lpadp.models.SysAdmin(networkx.path_graph(6), discount=0.9), 1)
    assert model.box and model.outer_box
    assert exact_if_it_fits(model, Budget(None), None, False, None) is None
