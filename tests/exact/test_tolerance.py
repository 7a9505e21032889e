"""The tolerance holds in each state, in any units, beside huge penalties and rare moves."""

from fractions import Fraction

import numpy as np
import pytest
import rational_reference as rational
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import SMALL_QUEUES, optimal_values, small_network_arrays, staged_values

import lpadp
from lpadp.exact.iteration import typical_cost
from lpadp.models import QueueingNetwork

METHODS = ["auto", "vi", "pi", "mpi", "lp", "dual-lp"]
CRITERIA = [
    {"discount": 0.9},
    {"discount": 1 - 1e-12},
    {"criterion": "average"},
    {"criterion": "total"},
    {"horizon": 3},
]
TOL = 1e-6


def table(P, costs, **options):
    return lpadp.TabularMDP(scipy.sparse.csr_array(P.reshape(-1, len(P))), costs, **options)


def figures_of(solution):
    if solution.gain is None:
        return solution.values
    return (
        np.full(len(solution.values), solution.gain) if solution.gains is None else solution.gains
    )


def awkward(rng, criterion):
    """Rare moves, free steps, gains, separate classes, and a penalty that may be unavoidable."""
    P = np.zeros((4, 2, 4))
    for row in P.reshape(-1, 4):
        np.add.at(row, rng.integers(4, size=2), [1, rng.choice([2, 1, 0, 1e-7, 1e-18])])
    is_total = "total" in criterion.values()
    costs = rng.integers(0 if is_total else -1, 4, (4, 2)).astype(float)
    costs[0, 1] = 1
    costs[rng.integers(1, 4)] += rng.choice([0, 1e9, 1e15])
    if is_total:
        P[-1, 0], costs[-1, 0] = np.eye(4)[-1], 0
    return P / P.sum(axis=2, keepdims=True), costs


def check(P, costs, criterion, method, optimum, unit):
    solution = lpadp.solve_exact(table(P, costs, **criterion), method=method)
    assert solution.status == "solved"
    states = np.arange(len(P))
    policy = [solution.policy(states, t=t) for t in range(criterion.get("horizon", 1))]
    own = rational.figures(P, costs, policy if "horizon" in criterion else policy[0], criterion)
    for found, achieved, best in zip(figures_of(solution), own, optimum, strict=True):
        if best == np.inf:
            assert found == np.inf
            continue
        allowed = TOL * max(abs(best), unit)
        assert abs(Fraction(found) - best) <= min(allowed, solution.error_bound + 1e-100)
        assert achieved - best <= allowed
    if optimum[0] < np.inf:
        gap = optimum[0] - Fraction(solution.bound)
        assert -1e-100 <= gap <= TOL * max(abs(optimum[0]), unit)


@pytest.mark.parametrize("criterion", CRITERIA, ids=str)
@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(0, 2**32), st.sampled_from(METHODS), st.sampled_from([1e-9, 1e-3, 1e9]))
def test_units_unused_penalties_and_order_change_nothing(criterion, seed, method, unit):
    rng = np.random.default_rng(seed)
    P, costs = awkward(rng, criterion)
    optimum = rational.optimum(P, costs, criterion)
    check(P, costs, criterion, method, optimum, 1)
    check(P, unit * costs, criterion, method, rational.optimum(P, unit * costs, criterion), unit)
    dearer = np.c_[costs, costs[:, 0] + 10.0 ** rng.choice([9, 12, 30])]
    check(P[:, [0, 1, 0]], dearer, criterion, method, optimum, 1)
    order = rng.permutation(4)
    check(P[order][..., order], costs[order], criterion, method, [optimum[s] for s in order], 1)


def test_a_typical_cost_ignores_zeros_and_penalties():
    costs = np.array([0, 0, 0, 0, 5, -6, 7, np.inf, *[1e9] * 20])
    assert typical_cost(costs) == 4
    assert typical_cost(costs / 1024) == 4 / 1024
    assert typical_cost(np.zeros(3)) == 0


def server(count, penalty):
    """A queue with three speeds, and a penalty on its last state. Its first can be made the end."""
    P, levels = np.zeros((count, 3, count)), np.arange(count)
    for action, speed in enumerate([0.1, 0.45, 0.7]):
        np.add.at(P, (levels, action, np.minimum(levels + 1, count - 1)), 0.2)
        np.add.at(P, (levels, action, np.maximum(levels - 1, 0)), speed)
        np.add.at(P, (levels, action, levels), 0.8 - speed)
    costs = 0.5 * levels[:, None] + [0, 2, 9]
    costs[-1] += penalty
    return P, costs


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("criterion", [{"discount": 0.95}, *CRITERIA[2:]], ids=str)
@pytest.mark.parametrize(("count", "penalty"), [(120, 1e18), (700, 1e12)])
def test_a_distant_penalty_leaves_the_near_states_as_they_were(count, penalty, criterion, method):
    solutions = []
    for P, costs in server(count, penalty), server(80, 0):
        if "total" in criterion.values():
            P[0], costs[0] = np.eye(len(P))[0], 0
        solutions.append(lpadp.solve_exact(table(P, costs, start=1, **criterion), method=method))
    found, plain = solutions
    assert found.status == "solved"
    assert figures_of(found)[:20] == pytest.approx(figures_of(plain)[:20], rel=2 * TOL)
    assert found.policy(np.arange(1, 20)).tolist() == plain.policy(np.arange(1, 20)).tolist()
    own = lpadp.evaluate_exact(found.model, found.policy).mean
    assert own == pytest.approx(figures_of(plain)[1], rel=2 * TOL)
    assert own * (1 - TOL) <= found.bound <= own * (1 + 1e-13)
    if (pairs := found.occupancy) is not None and "horizon" not in criterion:
        assert (pairs.actions == found.policy(pairs.states)).all()


@pytest.mark.parametrize("criterion", [{"discount": 0.95}, {"criterion": "average"}], ids=str)
@pytest.mark.parametrize("sense", ["costs", "rewards"])
def test_a_penalty_that_is_the_only_cost_hides_no_small_value(criterion, sense):
    """The fastest service is best, and the queue is very seldom full."""
    P, costs = server(200, 0)[0], np.zeros((200, 3))
    costs[25:], sign = 1e12, 1 if sense == "costs" else -1
    model = lpadp.TabularMDP(P, **{sense: sign * costs}, **criterion)
    if "discount" in criterion:
        best = staged_values(P, costs, 1000, np.zeros(200), 0.95)[0][0]
    else:
        best = 1e12 * (0.2 / 0.7) ** 25
    solution = lpadp.solve_exact(model)
    assert solution.status == "solved"
    own = lpadp.evaluate_exact(model, solution.policy).mean
    found = sign * np.array([figures_of(solution)[0], solution.bound, own])
    assert found == pytest.approx(best, rel=1e-4)


@pytest.mark.parametrize("criterion", CRITERIA, ids=str)
@settings(derandomize=True, deadline=None, max_examples=6)
@given(st.integers(0, 2**32))
def test_rewards_with_unused_penalties_of_many_sizes(criterion, seed):
    P, costs = awkward(np.random.default_rng(seed), criterion)
    optimum = np.array(rational.optimum(P, costs, criterion), float)
    dearer = np.c_[costs, costs[:, :1] + 10.0 ** np.array([3, 5, 7, 9, 14, 20])]
    rows = scipy.sparse.csr_array(P[:, [0, 1] + [0] * 6].reshape(-1, 4))
    solution = lpadp.solve_exact(lpadp.TabularMDP(rows, rewards=-dearer, **criterion))
    assert solution.status == "solved"
    assert -figures_of(solution) == pytest.approx(optimum, rel=TOL, abs=TOL)
    assert -solution.bound <= optimum[0]


def test_small_values_are_accurate_beside_large_ones():
    P, costs = server(300, 0)
    costs = costs**3
    found = lpadp.solve_exact(table(P, costs, discount=0.9)).values
    np.testing.assert_allclose(found, optimal_values(P, costs, 0.9), rtol=TOL)


@pytest.mark.parametrize("criterion", [{"discount": 0.2}, {"horizon": 2}], ids=str)
def test_a_box_swept_without_a_matrix_keeps_its_small_values(criterion):
    states, _, P, costs = small_network_arrays()
    queues = [{**queue, "capacity": 3} for queue in SMALL_QUEUES]
    queues[1]["holding_cost"] = 1e16
    costs += (1e16 - 2) * states[:, 1:2]
    solution = lpadp.solve_exact(QueueingNetwork(queues, idling=True, **criterion))
    if "horizon" in criterion:
        optimal = staged_values(P, costs, 2, np.zeros(len(P)))[0]
    else:
        optimal = staged_values(P, costs, 80, np.zeros(len(P)), 0.2)[0]
    assert solution.status == "solved"
    np.testing.assert_allclose(solution.value(states), optimal, rtol=TOL, atol=TOL)
    assert optimal[0] - TOL <= solution.bound <= optimal[0]


def test_a_huge_penalty_does_not_hide_that_every_cycle_costs_something():
    P = np.eye(3)[[[1, 2, 0], [0, 2, 1], [2, 2, 2]]]
    costs = np.array([[-1, 5, 1e15], [2, 1, 1e15], [0, 0, 0]])
    solution = lpadp.solve_exact(table(P, costs, criterion="total"))
    assert solution.values == pytest.approx([0, 1, 0])


def test_a_rare_state_of_huge_cost_counts_in_a_policys_gain():
    P, costs = server(700, 0)
    costs[60] = 1e35
    shares = (0.2 / 0.7) ** np.arange(700)
    found = lpadp.evaluate_exact(table(P, costs, criterion="average"), np.full(700, 2))
    assert found.gain == pytest.approx(shares @ costs[:, 2] / shares.sum(), rel=1e-9)


@pytest.mark.parametrize("method", METHODS)
def test_a_dear_state_that_is_left_for_good_does_not_set_the_tolerance(method):
    P = np.array([[[0.5, 0.5, 0]], [[0.25, 0.75, 0]], [[0.5, 0, 0.5]]])
    costs, criterion = np.array([[1], [3], [1e15]]), {"discount": 1 - 2**-52}
    check(P, costs, criterion, method, rational.optimum(P, costs, criterion), 1)
