"""Function models, structured models and unbounded ones."""

import functools
import itertools

import numpy as np
import pytest

import lpadp
from lpadp.exact import steps, tabulate
from lpadp.models.lost_sales import LostSales

CRISS_CROSS = {"il": 0.671, "bl": 0.843, "im": 2.084, "bm": 2.829}
"""Dai and Gluzman (2022). The two heavy cases are in benchmarks/exact_models.py."""
LOST_SALES = {
    ("poisson", 4): [4.04, 4.40, 4.60, 4.73],
    ("poisson", 9): [5.44, 6.09, 6.53, 6.84],
    ("geometric", 4): [9.82, 10.24, 10.47, 10.61],
    ("geometric", 9): [14.51, 15.50, 16.14, 16.58],
}
"""Zipkin (2008), for lead times 1 to 4."""


@pytest.fixture(autouse=True)
def short_search(monkeypatch):
    monkeypatch.setattr(tabulate, "_PYTHON_PATIENCE", 3000)


@pytest.mark.parametrize("case", CRISS_CROSS)
def test_published_criss_cross_optima(case):
    solution = lpadp.solve_exact(lpadp.load(f"criss-cross-{case}"))
    assert (solution.status, solution.bound) == ("truncated", None)
    assert solution.gain == pytest.approx(CRISS_CROSS[case], rel=1e-3)
    assert solution.truncation.change <= 5e-4


@pytest.mark.parametrize(("distribution", "penalty"), LOST_SALES)
def test_published_lost_sales_optima(distribution, penalty):
    demand = {"distribution": distribution, "mean": 5}
    gains = [
        lpadp.solve_exact(LostSales(lead, penalty=penalty, demand=demand)).gain
        for lead in (1, 2, 3, 4)
    ]
    np.testing.assert_allclose(gains, LOST_SALES[distribution, penalty], rtol=0, atol=0.005)


def four_queue_arrays(capacities):
    """The four-queue network from its description, with idling only where a server has no work."""
    states = list(itertools.product(*(range(c + 1) for c in capacities)))
    number = {state: i for i, state in enumerate(states)}
    unit, rates = np.eye(4, dtype=int), [0.12, 0.12, 0.28, 0.28]
    service = [unit[1] - unit[0], -unit[1], unit[3] - unit[2], -unit[3]]
    P, costs = np.zeros((len(states), 4, len(states))), np.zeros((len(states), 4))
    for (i, state), (a, pair) in itertools.product(
        enumerate(states), enumerate(itertools.product((0, 3), (1, 2)))
    ):
        idles = any(not state[q] and state[3 - q] for q in pair)
        costs[i, a] = np.inf if idles else sum(state)
        for p, move in [(0.08, unit[0]), (0.08, unit[2]), *((rates[q], service[q]) for q in pair)]:
            P[i, a, number.get(tuple(state + move), i)] += p
        P[i, a, i] += 1 - P[i, a].sum()
    return np.array(states), P, costs


@pytest.mark.parametrize(
    "criterion", [{"discount": 0.99}, {"criterion": "average"}, {"horizon": 6}]
)
@pytest.mark.parametrize("method", ["auto", "mpi", "windows"])
def test_a_network_swept_in_place_equals_its_matrix(monkeypatch, criterion, method):
    states, P, costs = four_queue_arrays((3, 2, 3, 6))
    expected = lpadp.solve_exact(lpadp.TabularMDP(P, costs, **criterion), 1e-10, method="pi")
    if method == "windows":
        monkeypatch.setattr(steps, "_CHAIN_BYTES", 15_000)
        method = "auto"
    network = lpadp.truncated(lpadp.load("four-queue", **criterion), (3, 2, 3, 6))
    solution = lpadp.solve_exact(network, 1e-9, method=method)
    np.testing.assert_allclose(solution.value(states), expected.values, rtol=1e-6, atol=1e-5)
    start = expected.values[0] if expected.gain is None else expected.gain
    assert lpadp.evaluate_exact(network, solution.policy).mean == pytest.approx(start)


def queue(**options):
    """Arrivals at 0.3 and service at 0.5, or at 0.4 for the same cost."""

    def outcomes(state, action):
        (x,), serve = state, (0.4, 0.5)[action]
        return [(0.3, (x + 1,), x), (serve, (max(x - 1, 0),), x), (0.7 - serve, state, x)]

    return lpadp.MDP(lambda state: (0, 1), outcomes, (0,), **options)


def test_an_unbounded_function_model_is_truncated():
    solution = lpadp.solve_exact(queue(criterion="average"))
    assert solution.gain == pytest.approx(0.6 / 0.4, rel=1e-4)
    assert solution.policy([[1], [20], [10**6]]).tolist() == [1, 1, 1]
    with pytest.raises(lpadp.TooLargeError, match="box="):
        lpadp.evaluate_exact(solution.model, solution.policy)
    slow = lpadp.evaluate_exact(solution.model, lambda states: 0 * states[:, 0], box=150)
    np.testing.assert_allclose(slow.stationary[:20], 0.25 * 0.75 ** np.arange(20))


def test_a_finite_function_model_past_the_first_search_is_exact():
    def outcomes(state, action):
        return [(1.0, (min(state[0] + 1, 4000),), float(state[0] < 4000))]

    solution = lpadp.solve_exact(lpadp.MDP(lambda state: [0], outcomes, (0,), criterion="total"))
    assert solution.truncation is None
    assert solution.value([[0], [3999]]) == pytest.approx([4000, 1])
    with pytest.raises(lpadp.InputError, match="does not lead to"):
        solution.value([[-1]])


@pytest.mark.parametrize("wrap", [5, 10**9])
@pytest.mark.parametrize("method", ["auto", "lp"])
def test_a_model_that_varies_with_time_equals_plain_recursion(wrap, method):
    def outcomes(state, action, t):
        ahead = (state[0] + action * (t + 1)) % wrap
        return [(0.7, (ahead,), np.sin(ahead + t)), (0.3, ((state[0] + 1) % wrap,), action)]

    @functools.cache
    def best(state, t):
        if t == 5:
            return state[0] / 7
        return max(
            sum(p * (r + best(y, t + 1)) for p, y, r in outcomes(state, a, t)) for a in (1, 2)
        )

    model = lpadp.MDP(
        lambda state: (1, 2), outcomes, (0,), horizon=5, sense="max", terminal=lambda s: s[0] / 7
    )
    solution = lpadp.solve_exact(model, method=method)
    assert solution.value([[0]])[0] == pytest.approx(best((0,), 0))
    assert solution.value([[3]], t=2)[0] == pytest.approx(best((3,), 2))
    assert lpadp.evaluate_exact(model, solution.policy).mean == pytest.approx(best((0,), 0))


def test_a_truncated_policy_works_on_beyond_its_box():
    model = lpadp.load("criss-cross-bm")
    solution = lpadp.solve_exact(model)
    edge = solution.truncation.box.upper
    far = np.random.default_rng(0).integers(edge - 1, 5 * edge, (300, 3))
    assert (solution.policy(far) >= 0).all()
    wider = lpadp.evaluate_exact(model, solution.policy, box=45)
    assert wider.gain == pytest.approx(CRISS_CROSS["bm"], rel=1e-3)


def test_an_unsettled_truncation_offers_no_optimum(monkeypatch):
    monkeypatch.setattr("lpadp.runtime.memory.memory_limit", lambda: 2e7)
    solution = lpadp.solve_exact(lpadp.load("criss-cross-bh"))
    assert (solution.status, solution.gain, solution.bound) == ("iteration_limit", None, None)
    assert solution.truncation.change > 0.01
    assert "need not be the optimum" in solution.describe()[-1]


def test_a_box_too_large_is_refused_at_once():
    with pytest.raises(lpadp.TooLargeError, match="GB"):
        lpadp.solve_exact(lpadp.truncated(lpadp.load("eight-queue"), 50))
    with pytest.raises(lpadp.TooLargeError, match="GB"):
        lpadp.solve_exact(lpadp.load("reentrant-21"))
