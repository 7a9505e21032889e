"""Lossless reduction against planted partitions and refinement by the definition."""

import numpy as np
import pytest
import scipy.sparse
from aggregation_cases import CRITERIA, optimum, random_arrays
from hypothesis import given, settings
from hypothesis import strategies as st

import lpadp
from lpadp.aggregation import bisimulation, reduce

quick = settings(derandomize=True, deadline=None, max_examples=15)
seeds = st.integers(0, 10**6)


def by_first_appearance(keys):
    numbers = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def planted(rng, blocks=6, states=40):
    """Costs tell only two kinds of block apart, so the transitions must do the rest."""
    small = random_arrays(rng, blocks, 2)[0] + 0.1 * rng.random((blocks, 2, blocks))
    small /= small.sum(axis=2, keepdims=True)
    labels = rng.permutation(np.arange(states) % blocks)
    weights = rng.random((states, 2, states))
    weights /= (weights @ np.eye(blocks)[labels])[:, :, labels]
    costs = np.column_stack([labels % 2, np.full(states, 0.5)])
    return small[labels][:, :, labels] * weights, costs, labels


@quick
@given(seeds)
def test_a_planted_partition_is_recovered_and_loses_nothing(seed):
    P, costs, labels = planted(np.random.default_rng(seed))
    model = lpadp.TabularMDP(P, costs, discount=0.9)
    scheme = bisimulation(model)
    assert scheme.blocks.tolist() == by_first_appearance(labels)
    lifted = lpadp.solve_exact(reduce(model, scheme), tol=1e-9).values[scheme.blocks]
    assert np.allclose(lifted, optimum(P, costs, CRITERIA["discounted"])[0])


@quick
@given(seeds)
def test_it_agrees_with_refinement_in_whole_numbers(seed):
    rng = np.random.default_rng(seed)
    count = 200
    targets = (np.arange(count)[:, None, None] + rng.integers(0, 2, (count, 2, 2))) % count
    targets = targets if seed % 2 else rng.integers(0, 12, (count, 2, 2))
    costs = np.where(rng.random((count, 1)) < 0.05, [1.0, np.inf], 0.0)
    blocks, finer = None, by_first_appearance(map(tuple, costs))
    while finer != blocks:
        blocks = finer
        into = np.sort(np.array(blocks)[targets], axis=2) * np.isfinite(costs)[..., None]
        finer = by_first_appearance(zip(blocks, map(bytes, into), strict=True))
    model = lpadp.TabularMDP(np.eye(count)[targets].mean(axis=2), costs, discount=0.9)
    assert bisimulation(model).blocks.tolist() == blocks
    assert bisimulation(model, 1e-6).blocks.tolist() == blocks


def test_a_long_corridor_is_told_apart_step_by_step():
    states = np.arange(2000)
    steps = np.ones(2000), (states, np.maximum(states - 2, states % 2))
    P = scipy.sparse.csr_array(steps, shape=(2000, 2000))
    model = lpadp.TabularMDP(P, (states >= 2)[:, None], criterion="total")
    assert (bisimulation(model).blocks == states // 2).all()


@pytest.mark.parametrize("name", ["discounted", "finite"])
@quick
@given(seeds)
def test_the_tolerant_version_sees_through_noise_within_its_bound(name, seed):
    rng = np.random.default_rng(seed)
    P, costs, labels = planted(rng)
    P, costs = P * rng.uniform(1, 1 + 4e-5, P.shape), costs + rng.uniform(0, 1e-4, costs.shape)
    P /= P.sum(axis=2, keepdims=True)
    model = lpadp.TabularMDP(P, costs, **CRITERIA[name])
    assert bisimulation(model).size == 40
    assert bisimulation(model, 1e-4).blocks.tolist() == by_first_appearance(labels)
    for tolerance in (1e-4, 0.4):
        scheme = bisimulation(model, tolerance)
        lifted = lpadp.solve_exact(reduce(model, scheme), tol=1e-9).values[scheme.blocks]
        error = np.abs(lifted - optimum(P, costs, CRITERIA[name])[0]).max()
        assert error <= scheme.error + 1e-7 <= 150 * tolerance


def test_terminal_values_tell_states_apart():
    model = lpadp.TabularMDP(np.eye(3)[:, None], np.ones((3, 1)), horizon=2, terminal=[1, 2, 1])
    assert bisimulation(model).blocks.tolist() == [0, 1, 0]


def test_symmetry_in_a_model_from_two_functions():
    def outcomes(state, repair):
        if repair:
            return [(1.0, (0, 0, 0), 4.0)]
        worn = [tuple(min(x + (i == k), 2) for i, x in enumerate(state)) for k in range(3)]
        return [(1 / 3, after, sum(x**1.5 for x in state)) for after in worn]

    model = lpadp.MDP(lambda state: (0, 1), outcomes, (0, 0, 0), discount=0.9)
    scheme = bisimulation(model)
    assert scheme.blocks.tolist() == by_first_appearance(map(bytes, np.sort(scheme.states)))
    assert lpadp.solve_aggregate(model, scheme).error.values < 1e-5


def test_refusals():
    with pytest.raises(lpadp.TooLargeError, match="too many states"):
        bisimulation(lpadp.load("four-queue"))
    with pytest.raises(lpadp.InputError, match="tolerance"):
        bisimulation(lpadp.load("four-queue"), -1)
