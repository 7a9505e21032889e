"""Automatic schemes against published optima and dense value iteration."""

import json

import numpy as np
import pytest
from aggregation_cases import crossing, optimum, policy_cost, single_queue
from typer.testing import CliRunner

import lpadp
from lpadp.aggregation import Automatic
from lpadp.cli import app


def test_criss_cross_reaches_its_published_optimum():
    model = crossing()
    solution = lpadp.solve_aggregate(model, Automatic(300))
    estimate = lpadp.evaluate(model, solution.policy, precision=0.004)
    assert solution.status == "solved"
    assert max(each.size for each in solution.rounds) <= 300
    assert estimate.mean == pytest.approx(2.829, rel=0.008)


def test_a_quadratic_value_function_is_found_on_a_few_nodes():
    solution = lpadp.solve_aggregate(single_queue(criterion="average"), Automatic(6))
    assert np.diff(solution.value([0, 40])) == pytest.approx(40 * 41 / 0.2, rel=0.02)


def triangle(size, **criterion):
    """Two stocks that share a shelf and are to be sold off. Off the shelf it makes no sense."""

    def actions(state):
        return () if sum(state) > size else (0, 1, 2) if any(state) else (0,)

    def outcomes(state, action):
        x, y = state
        if not x + y:
            return [(1.0, state, 0.0)]
        sold = [(x, y), (max(x - 1, 0), y), (x, max(y - 1, 0))][action]
        back = (x + 1, y) if x + y < size else state
        swap = (x - 1, y + 1) if x else state
        cost = 1 + 0.02 * x**2 + 0.3 * y + 2.0 * (action == 1)
        return [(0.6, sold, cost), (0.2, back, cost), (0.2, swap, cost)]

    states = [(x, y) for x in range(size + 1) for y in range(size + 1 - x)]
    P, costs = np.zeros((len(states), 3, len(states))), np.full((len(states), 3), np.inf)
    for row, state in enumerate(states):
        for action in actions(state):
            for chance, after, cost in outcomes(state, action):
                P[row, action, states.index(after)] += chance
                costs[row, action] = cost
    model = lpadp.MDP(actions, outcomes, (size // 2, size // 2), **criterion)
    return model, states, P, costs


@pytest.mark.parametrize("criterion", [{"discount": 0.95}, {"criterion": "total"}, {"horizon": 30}])
def test_a_model_whose_states_do_not_fill_a_box(criterion):
    model, states, P, costs = triangle(16, **criterion)
    solution, start = lpadp.solve_aggregate(model, Automatic(60)), states.index((8, 8))
    values = np.zeros(len(states))
    for t in reversed(range(model.horizon or 400)):
        actions = solution.policy(states, t)
        values = (costs + model.discount * P @ values)[range(len(states)), actions]
    assert solution.aggregation.size <= 60
    assert values[start] <= 1.02 * optimum(P, costs, criterion)[0][start]


def test_a_tabular_model_with_shuffled_states():
    criterion = {"discount": 0.95}
    _, states, P, costs = triangle(16, **criterion)
    order = np.random.default_rng(0).permutation(len(states))
    P, costs, start = P[order][:, :, order], costs[order], order.argsort()[states.index((8, 8))]
    model = lpadp.TabularMDP(P, costs, start=start, **criterion)
    solution, best = lpadp.solve_aggregate(model, Automatic(75)), optimum(P, costs, criterion)[0]
    values = policy_cost(P, costs, solution.policy(range(len(P))), criterion)[0]
    assert solution.aggregation.size <= 75
    assert values[start] <= 1.05 * best[start]
    assert np.allclose(lpadp.solve(model, "aggregation").values, best)


def test_ctrl_c_returns_the_best_so_far():
    def interrupt(report):
        if report.phase == "Aggregating":
            raise KeyboardInterrupt

    solution = lpadp.solve_aggregate(crossing(), progress=interrupt)
    assert (solution.status, len(solution.rounds)) == ("interrupted", 1)
    assert solution.policy([[0, 5, 5]]).tolist() == [[2, 1]]


def test_a_time_limit_returns_the_best_so_far():
    solution = lpadp.solve_aggregate(crossing(rate=0.9), time_limit=0.05)
    assert solution.status == "time_limit"
    assert np.isfinite(solution.value([[1, 2, 3]])).all()


def test_the_command_line():
    arguments = ["solve", "criss-cross-il", "--method", "aggregation", "--no-heuristics", "--json"]
    result = json.loads(CliRunner().invoke(app, arguments).stdout)
    assert (result["method"], result["status"]) == ("aggregation", "solved")
    assert result["policy_value"]["mean"] == pytest.approx(0.671, rel=0.02)
