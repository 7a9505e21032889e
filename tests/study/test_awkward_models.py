"""Models on which a plausible shortcut gives a wrong answer."""

import json

import numpy as np
import pytest
from reference import optimal_values, random_arrays, whole_lp
from typer.testing import CliRunner

import lpadp
from lpadp.aggregation import Hard, reduce
from lpadp.cli import app


def test_a_truncation_looks_beyond_a_flat_start():
    def outcomes(state, action):
        return [(1.0, (state[0] + action,), (state[0] < 60) + 0.1 * action)]

    model = lpadp.MDP(lambda state: [0, 1], outcomes, (0,), discount=0.999)
    solution = lpadp.solve_exact(model)
    assert solution.value([0])[0] == pytest.approx(1.1 * (1 - 0.999**60) / 0.001, rel=1e-3)


def test_a_truncation_grows_to_take_in_a_distant_goal():
    def outcomes(state, action):
        x = state[0]
        return [(0.4, (x + 1,), 1.0), (0.6, (x - 1,), 1.0)] if x else [(1.0, state, 0.0)]

    model = lpadp.MDP(lambda state: [0], outcomes, (40,), criterion="total")
    assert lpadp.solve_exact(model).value([40])[0] == pytest.approx(40 / 0.2, rel=1e-3)


@pytest.mark.parametrize("unit", [1e-4, 1e-9])
def test_small_units_lose_no_accuracy(unit):
    fields = {"name": "q", "server": "A", "arrival_rate": 0.9, "service_rate": 1}
    queue = lpadp.models.QueueingNetwork([{**fields, "holding_cost": unit}])
    assert lpadp.solve_exact(queue).gain / unit == pytest.approx(9, rel=2e-3)
    P, costs = random_arrays(3, 30)
    average = lpadp.TabularMDP(P, costs=unit * costs, criterion="average")
    assert lpadp.solve_exact(average).gain / unit == pytest.approx(
        whole_lp(P, costs, np.eye(30), 1), abs=1e-5
    )
    values = lpadp.solve_exact(average.with_criterion(0.9)).values
    np.testing.assert_allclose(values / unit, optimal_values(P, costs, 0.9), atol=1e-4)


@pytest.mark.parametrize("method", ["alp", "aggregation"])
def test_a_tie_with_a_free_loop_goes_to_the_action_that_finishes(method):
    P = np.eye(3)[[[0, 1], [1, 2], [2, 2]]]
    model = lpadp.TabularMDP(P, rewards=[[0, 0], [0, 1], [0, 0]], criterion="total")
    assert lpadp.solve(model, method).policy([0, 1]).tolist() == [1, 1]


def test_a_winner_with_no_fitted_values_reports_its_own_cost():
    P, costs = random_arrays(0, actions=1)
    model = lpadp.TabularMDP(P, costs=costs, discount=0.9)
    solution = lpadp.solve(model, exclude=["exact"], time_limit=1e-6)
    np.testing.assert_allclose(solution.values, optimal_values(P, costs, 0.9), rtol=1e-5)


def test_a_large_cost_after_a_quiet_spell_is_counted():
    def outcomes(state, action):
        return [(1.0, (min(state[0] + 1, 101),), {0: 1.0, 100: 1e6}.get(state[0], 0.0))]

    model = lpadp.MDP(lambda state: [0], outcomes, (0,), discount=0.9)
    assert lpadp.evaluate(model, lpadp.RandomPolicy(model)).mean == pytest.approx(
        1 + 1e6 * 0.9**100
    )


def test_labels_held_as_objects_sort_as_numbers():
    model = lpadp.TabularMDP(np.eye(3)[:, None], costs=[[1], [2], [3]], discount=0.5)
    reduced = reduce(model, Hard(np.array([10, 2, -1], dtype=object)))
    np.testing.assert_allclose(lpadp.solve_exact(reduced).values, [6, 4, 2], rtol=1e-5)


def test_a_simulated_discounted_cost_reaches_json():
    result = CliRunner().invoke(
        app, ["compare", "four-queue", "fifo", "--discount", "0.9", "--json"]
    )
    assert json.loads(result.stdout)["policies"][0]["converged"] is True


@pytest.mark.parametrize("function", ["solve", "solve_alp", "solve_exact"])
def test_a_name_in_place_of_a_model_is_explained(function):
    with pytest.raises(lpadp.InputError, match=r"lpadp.load\('four-queue'\)"):
        getattr(lpadp, function)("four-queue")
