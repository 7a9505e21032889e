"""The automatic choice, judged by exact evaluation."""

import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest
from reference import (
    optimal_values,
    random_arrays,
    service_actions,
    service_arrays,
    service_outcomes,
    staged_values,
)

import lpadp
from lpadp.runtime.time_limits import Budget

EXAMPLES = Path(__file__).parents[2] / "examples"
SEARCH_ALONE = ["exact", "alp", "aggregation"]
P, COSTS = service_arrays()
LEVELS = np.arange(13)


class Queue(lpadp.MDP):
    """Its second heuristic is optimal."""

    def __init__(self, **criterion):
        super().__init__(service_actions, service_outcomes, (0,), **criterion)

    def heuristics(self):
        best = (COSTS + 0.95 * P @ optimal_values(P, COSTS, 0.95)).argmin(axis=1)
        return {"slow": lambda x: 0 * x[:, 0], "best": lambda x: best[x[:, 0]]}


def cost(policy):
    actions = policy(LEVELS[:, None])
    return np.linalg.solve(np.eye(13) - 0.95 * P[LEVELS, actions], COSTS[LEVELS, actions])[0]


OPTIMUM = optimal_values(P, COSTS, 0.95)[0]


def test_what_fits_is_solved_exactly():
    chances, costs = random_arrays(0)
    table = lpadp.solve(lpadp.TabularMDP(chances, costs=costs, discount=0.9))
    assert table.values == pytest.approx(optimal_values(chances, costs, 0.9), abs=1e-4)
    listed = lpadp.solve(Queue(discount=0.95))
    assert listed.method == "exact" and cost(listed.policy) == pytest.approx(OPTIMUM)


def test_a_heuristic_that_nothing_beats_is_kept():
    solution = lpadp.solve(Queue(discount=0.95), exclude=["exact", "aggregation", "improvement"])
    assert (solution.method, solution.winner) == ("heuristics", "best")
    names = [attempt.name for attempt in solution.attempts]
    assert names[:2] == ["slow", "best"] and names[-1] == "alp"
    assert solution.value([[0]]) == pytest.approx(OPTIMUM, rel=0.01)


def test_an_excluded_heuristic_is_never_returned_and_the_seed_fixes_the_winner():
    model = Queue(discount=0.95)
    solution = lpadp.solve(model, exclude=[*SEARCH_ALONE, "heuristics"], seed=3)
    assert solution.method == "improvement" and cost(solution.policy) < 1.001 * OPTIMUM
    again = lpadp.solve(model, exclude=[*SEARCH_ALONE, "heuristics"], seed=3)
    assert (again.weights == solution.weights).all()


def test_a_horizon_gets_a_knockout(monkeypatch):
    monkeypatch.setattr("lpadp.study.racing._DEFAULT_SECONDS", np.inf)  # No rival is cut short.
    model = lpadp.MDP(service_actions, service_outcomes, (6,), horizon=30)
    solution = lpadp.solve(model, exclude=["exact", "aggregation"])
    values = np.zeros(13)
    for t in reversed(range(30)):
        actions = solution.policy(LEVELS[:, None], t)
        values = COSTS[LEVELS, actions] + P[LEVELS, actions] @ values
    assert values[6] < 1.03 * staged_values(P, COSTS, 30, np.zeros(13))[0][6]
    assert len(solution.attempts) >= 2 and "alp" in [each.name for each in solution.attempts]


@pytest.mark.parametrize("readings", [2, 30, 1500])
def test_the_time_limit_returns_the_best_so_far(monkeypatch, readings):
    ticks = itertools.count()
    monkeypatch.setattr(Budget, "elapsed", property(lambda budget: next(ticks)))
    model = lpadp.MDP(service_actions, service_outcomes, (0,), discount=0.95)
    solution = lpadp.solve(model, exclude=SEARCH_ALONE, time_limit=readings)
    assert solution.status == "time_limit" or readings == 1500
    assert cost(solution.policy) <= (
        1.01 * OPTIMUM if readings == 1500 else cost(lambda x: 0 * LEVELS)
    )


def test_ctrl_c_returns_the_best_so_far():
    def press(progress):
        if progress.detail.startswith("2 tried"):
            raise KeyboardInterrupt

    solution = lpadp.solve(Queue(discount=0.95), exclude=SEARCH_ALONE, progress=press)
    assert solution.status == "interrupted" and cost(solution.policy) == pytest.approx(OPTIMUM)


def test_a_network_gets_near_its_published_optimum(monkeypatch):
    monkeypatch.setattr("lpadp.improvement.search.schedule._DEFAULT_WORK", 0.5)
    network = lpadp.load("criss-cross-bm")
    solution = lpadp.improve(network, network.heuristics()["c-mu"])
    estimate = lpadp.evaluate(network, solution.policy, 0.005)
    assert estimate.mean == pytest.approx(2.829, rel=0.015)  # Dai and Gluzman (2022).


@pytest.mark.parametrize(
    ("file", "name", "size"), [("hotel_admission", "hotel", 7), ("machine_repair", "workshop", 3)]
)
def test_a_users_model_needs_no_hints(file, name, size):
    model = runpy.run_path(str(EXAMPLES / f"{file}.py"))[name](size)
    found, best = lpadp.solve(model, exclude=SEARCH_ALONE), lpadp.solve_exact(model)
    ours, optimal = (lpadp.evaluate_exact(model, each.policy).mean for each in (found, best))
    assert ours == pytest.approx(optimal, rel=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": ["heuristic"]}, "did you mean 'heuristics'"),
        ({"exclude": [*SEARCH_ALONE, "heuristics", "improvement"]}, "no route"),
        ({"samples": 10}, "name the method"),
    ],
)
def test_bad_options_get_a_clear_error(options, message):
    with pytest.raises(lpadp.InputError, match=message):
        lpadp.solve(Queue(discount=0.95), **options)
