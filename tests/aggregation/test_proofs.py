"""Proved errors and lossless reduction, whatever the units and however large a penalty."""

import dataclasses
import itertools

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lpadp
from lpadp.aggregation import Hard, bisimulation, error_bound

STATES = 5
CRITERIA = [{"discount": 0.95}, {"criterion": "average"}, {"horizon": 4}, {"criterion": "total"}]
seeded = settings(max_examples=40, derandomize=True, deadline=None)


def start_values(P, costs, criterion):
    """Each stationary policy's cost from state 0, or with a horizon the optimum alone."""
    if "horizon" in criterion:
        values = np.zeros(STATES)
        for _ in range(criterion["horizon"]):
            values = (costs + P @ values).min(axis=1)
        return values[:1]
    found = []
    for actions in itertools.product(range(2), repeat=STATES):
        moves, paid = P[range(STATES), actions], costs[range(STATES), actions]
        if criterion.get("criterion") == "average":
            found.append(np.linalg.matrix_power(moves, 512)[0] @ paid)
        else:
            kept = slice(None if "discount" in criterion else -1)
            system = np.eye(STATES) - criterion.get("discount", 1) * moves
            found.append(np.linalg.solve(system[kept, kept], paid[kept])[0])
    return np.array(found)


@seeded
@given(
    st.integers(0, 999),
    st.sampled_from(CRITERIA),
    st.sampled_from([1e-12, 1.0, 1e12]),
    st.sampled_from([10.0, 1e9, 1e15]),
    st.sampled_from(["table", "copy", "truncated"]),
    st.sampled_from([2, STATES]),
)
def test_no_bound_crosses_the_optimum(seed, criterion, unit, penalty, form, groups):
    rng = np.random.default_rng(seed)
    P, costs = rng.dirichlet(np.ones(STATES), (STATES, 3)), rng.uniform(1, 2, (STATES, 3))
    costs[:, 2] = penalty
    if criterion.get("criterion") == "total":
        P[-1], costs[-1, :2] = np.eye(STATES)[-1], 0.0
    costs *= unit
    if form == "truncated":  # The cut turns the move to a far state into one to the last.

        def outcomes(state, action):
            if state[0] >= STATES:
                return [(1.0, state, 1e6 * unit)]
            targets = [*range(STATES - 1), 50]
            return [
                (p, (j,), costs[*state, action])
                for j, p in zip(targets, P[*state, action], strict=True)
            ]

        model = lpadp.truncated(
            lpadp.MDP(lambda s: range(3), outcomes, 0, **criterion), [STATES - 1]
        )
    elif form == "copy":
        model = lpadp.TabularMDP(P, costs=costs, discount=0.1)
        lpadp.solve_aggregate(model)
        model = model.with_criterion(**criterion)
    else:
        model = lpadp.TabularMDP(P, costs=costs, **criterion)
    solution = lpadp.solve_aggregate(model, Hard(lambda x: np.maximum(x[:, 0], STATES - groups)))
    best = start_values(P, costs, criterion).min()
    assert solution.bound <= best * (1 + 1e-13)
    assert abs(solution.value([0])[0] - best) <= solution.error.values + 1e-13 * best
    if groups == STATES:
        assert solution.bound == pytest.approx(best, rel=1e-4, abs=0)


@seeded
@given(
    st.lists(st.sampled_from([0.0, -1.0, 1.0, 1.001, 1e9, 1e18]), min_size=2, max_size=9),
    st.sampled_from([1e-20, 1.0, 1e20]),
)
def test_states_with_different_costs_never_share_a_block(costs, unit):
    stays = np.eye(len(costs))[:, None]
    model = lpadp.TabularMDP(stays, costs=unit * np.array(costs)[:, None], discount=0.9)
    blocks = bisimulation(model).blocks
    assert np.array_equal(blocks[:, None] == blocks, np.equal.outer(costs, costs))


@pytest.mark.parametrize("chance", [1e-10, 1e-14])
def test_a_rare_move_to_a_huge_cost_keeps_a_state_apart(chance):
    P = np.eye(4)
    P[1, [1, 3]] = P[2, [2, 3]] = 1 - chance, chance
    model = lpadp.TabularMDP(P[:, None], costs=[[1], [1], [1], [1 / chance]], discount=0.9)
    assert bisimulation(model).blocks.tolist() == [0, 1, 1, 2]


def test_a_state_that_was_not_listed_has_no_block():
    def outcomes(state, action):
        return [(1.0, ((state[0] + 1) % 3,), state[0])]

    model = lpadp.MDP(lambda state: [0], outcomes, 0, discount=0.5)
    solution = lpadp.solve_aggregate(model, bisimulation(model))
    assert solution.value([0]) == pytest.approx(1 / (1 - 0.5**3))
    with pytest.raises(lpadp.InputError, match=r"state \(77,\) is in no block"):
        solution.value([77])


def test_a_policy_that_pays_to_stay_at_the_end_has_no_finite_error():
    P = np.tile([0.0, 1.0], (2, 2, 1))
    model = lpadp.TabularMDP(P, [[4.0, 5.0], [0.0, 1.0]], first_axis="state", criterion="total")
    best = lpadp.solve_exact(model)
    paying = dataclasses.replace(best, policy=lambda states, t=0: np.ravel(states))
    assert error_bound(best).policy == pytest.approx(0, abs=1e-9)
    assert error_bound(paying).policy == np.inf
    assert error_bound(paying).optimum == pytest.approx(4)


def test_a_factored_model_whose_outcomes_are_too_many_to_list_has_a_bound():
    solution = lpadp.solve_alp(lpadp.models.SysAdmin(nx.cycle_graph(12)))
    assert not solution.model.lists_outcomes
    assert error_bound(solution).optimum == pytest.approx(solution.bound)


def test_a_lucky_draw_proves_nothing_of_a_policy_that_draws():
    def lucky(states, t=0):
        return np.zeros(len(states), int)

    lucky.randomises = True
    model = lpadp.TabularMDP(np.ones((1, 2, 1)), [[1.0, 9.0]], first_axis="state", discount=0.5)
    found = error_bound(dataclasses.replace(lpadp.solve_exact(model), policy=lucky))
    assert (found.optimum, found.policy) == (pytest.approx(2), np.inf)
