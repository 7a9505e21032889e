"""The reduced model against the lecture's formula, computed densely."""

import numpy as np
import pytest
import scipy.sparse
from aggregation_cases import (
    KINDS,
    crossing,
    crossing_arrays,
    random_arrays,
    random_scheme,
    single_queue,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.interpolate import RegularGridInterpolator

import lpadp
from lpadp.aggregation import (
    Bins,
    Features,
    Grid,
    Hard,
    Quantiles,
    Representatives,
    Soft,
    Visits,
    reduce,
)

quick = settings(derandomize=True, deadline=None, max_examples=10)
seeds = st.integers(0, 10**6)


def assert_is_formula(reduced, P, costs, shares, members):
    lacks = members @ np.isinf(costs) > 0
    wanted = np.einsum("mi,iuj,jn->mun", members, P, shares, optimize=True) * ~lacks[..., None]
    assert np.allclose(reduced.transition_matrix.toarray().reshape(wanted.shape), wanted)
    means = members @ np.where(np.isinf(costs), 0, costs)
    assert np.allclose(reduced.costs, np.where(lacks, np.inf, means))


@pytest.mark.parametrize("kind", KINDS)
@quick
@given(seeds)
def test_tabular_models_reduce_by_the_formula(kind, seed):
    rng = np.random.default_rng(seed)
    P, costs = random_arrays(rng)
    costs[rng.integers(12), 1] = np.inf
    scheme, shares, members = random_scheme(rng, kind, 12)
    model = lpadp.TabularMDP(scipy.sparse.csr_array(P.reshape(-1, 12)), costs, discount=0.9)
    assert_is_formula(reduce(model, scheme), P, costs, shares, members)


def test_sense_names_start_and_terminal_values_carry_over(tmp_path):
    P, rewards = random_arrays(np.random.default_rng(0), 4, 2)
    model = lpadp.TabularMDP(
        P, rewards=rewards, horizon=3, terminal=[1, 2, 3, 7], start=1, action_names=["go", "stay"]
    )
    reduced = reduce(model, Hard(["a", "b", "a", "b"]))
    assert (reduced.sense, reduced.horizon, reduced.start[0]) == ("max", 3, 1)
    assert reduced.action_names == ("go", "stay")
    assert np.allclose(-reduced.costs, (rewards[:2] + rewards[2:]) / 2)
    assert reduced.terminal(np.array([[0], [1]])).tolist() == [2, 4.5]
    lpadp.save_model(reduced, tmp_path / "reduced.npz")
    assert np.allclose(lpadp.load(tmp_path / "reduced.npz").costs, reduced.costs)


def kuhn_shares(axes, states):
    """From the definition: barycentric coordinates in the simplex of the sorted fractions."""
    shares = np.zeros((len(states), *map(len, axes)))
    for row, state in zip(shares, states, strict=True):
        place = np.array([np.interp(x, a, range(len(a))) for x, a in zip(state, axes, strict=True)])
        corner = np.minimum(place.astype(int), np.array(row.shape) - 2)
        steps = np.eye(len(axes), dtype=int)[np.argsort(corner - place)]
        vertices = corner + np.vstack([0 * corner, np.cumsum(steps, axis=0)])
        weights = np.linalg.solve(np.vstack([vertices.T, np.ones(len(vertices))]), [*place, 1])
        row[tuple(vertices.T)] = weights
    return shares.reshape(len(states), -1)


@pytest.mark.parametrize("interpolation", ["multilinear", "simplex"])
@settings(quick, max_examples=4)
@given(seeds)
def test_grids_on_a_network_with_separable_decisions(interpolation, seed):
    rng = np.random.default_rng(seed)
    states, actions, P, costs = crossing_arrays(4)
    axes = [np.unique([0, 4, *rng.integers(0, 5, 1)]) for _ in range(3)]
    grid = Grid(axes, interpolation)
    shares = kuhn_shares(axes, states)
    if interpolation == "multilinear":
        units = np.eye(grid.size).reshape(*grid.shape, -1)
        shares = RegularGridInterpolator(axes, units)(states)
    reduced = reduce(crossing(4), grid)
    assert reduced.actions.tolist() == actions.tolist()
    assert_is_formula(reduced, P, costs, shares, np.isclose(shares, 1).T.astype(float))


WORK = np.array([[1, 0, 1], [1, 1, 0]])


@pytest.mark.parametrize(
    ("scheme", "keys_of"),
    [
        (Hard(lambda x: x.sum(axis=1)), lambda x: x.sum(axis=1, keepdims=True)),
        (Features(lambda x: x @ WORK.T), lambda x: x @ WORK.T),
        (Bins([[2], [1, 3]], WORK), lambda x: (x @ WORK.T >= [2, 1]) + 1 * (x @ WORK.T >= [9, 3])),
        (Quantiles(2), lambda x: x // 2),
    ],
)
def test_groups_on_a_network(scheme, keys_of):
    states, _, P, costs = crossing_arrays(3)
    groups = np.unique(keys_of(states), axis=0, return_inverse=True)[1].ravel()
    shares = np.eye(groups.max() + 1)[groups]
    assert_is_formula(reduce(crossing(3), scheme), P, costs, shares, (shares / shares.sum(0)).T)


@quick
@given(seeds, st.integers(1, 4))
def test_representatives_share_by_inverse_distance(seed, neighbours):
    rng = np.random.default_rng(seed)
    chosen, states = np.unique(rng.integers(0, 9, (20, 3)), axis=0), rng.integers(0, 12, (60, 3))
    chosen = rng.permutation(chosen)
    aggregation = Representatives(chosen, neighbours).aggregate(crossing(), rng)
    distances = np.linalg.norm(states[:, None] - chosen, axis=2)
    ranks = distances.argsort(axis=1, kind="stable").argsort(axis=1)
    wanted = (ranks < neighbours) / (distances + 1e-30)
    wanted /= wanted.sum(axis=1, keepdims=True)
    assert np.allclose(aggregation.probabilities(states).toarray(), wanted)


def test_bins_of_an_unbounded_model_hold_what_their_edges_say():
    rng = np.random.default_rng(0)
    aggregation = Bins([[2, 9], [1, 5]], WORK).aggregate(crossing(), rng)
    states = rng.integers(0, 7, (200, 3))
    work = states @ WORK.T
    wanted = np.column_stack([np.digitize(work[:, 0], [2, 9]), np.digitize(work[:, 1], [1, 5])])
    assert (aggregation.labels[aggregation.probabilities(states).indices] == wanted).all()


def test_disaggregation_follows_a_policys_visits():
    scheme = Hard(lambda x: np.minimum(x[:, 0] // 2, 3), Visits(lambda x: np.ones(len(x), int)))
    aggregation = reduce(single_queue(0.2, 0.4, criterion="average"), scheme).aggregation
    # The stationary distribution halves with each job.
    shares = aggregation.disaggregation.toarray()[0] @ (aggregation.states[:, 0] == 0)
    assert shares == pytest.approx(2 / 3, abs=0.015)


def test_unvisited_groups_fall_back_on_equal_weights():
    model = lpadp.TabularMDP(*random_arrays(np.random.default_rng(0), 4), discount=0.9)
    reduced = reduce(model, Hard([0, 0, 1, 1], disaggregation=[0, 1, 1, 1]))
    assert np.allclose(reduced.costs, [[0.25, 0.75, 0, 0], [0, 0, 0.5, 0.5]] @ model.costs)


def test_groups_that_the_sample_leads_to_get_members():
    scheme = Hard(lambda x: np.minimum(x[:, 0], 9), disaggregation=[0, 1])
    assert reduce(single_queue(discount=0.9), scheme).state_count == 10


def test_a_label_beyond_the_sample_joins_the_nearest_group():
    reduced = reduce(single_queue(discount=0.9), Hard(lambda x: x[:, 0], disaggregation=[0]))
    assert reduced.aggregation.probabilities([10**6]).indices == [reduced.state_count - 1]


def test_members_that_share_no_action_are_named():
    P, costs = random_arrays(np.random.default_rng(0), 4, 2)
    costs[1, 0] = costs[3, 1] = np.inf
    model, scheme = lpadp.TabularMDP(P, costs, discount=0.9), Hard([5, 8, 5, 8])
    with pytest.raises(lpadp.InputError, match=r"label 8.*state 1 has only 1; state 3 has only 0"):
        reduce(model, scheme)
    assert lpadp.solve_aggregate(model, scheme).policy([1, 3]).tolist() == [1, 0]


def test_spaced_grids():
    assert Grid.uniform([12, 2], 4).axes[0].tolist() == [0, 4, 8, 12]
    assert Grid.uniform([12, 2], 4).axes[1].tolist() == [0, 1, 2]
    assert Grid.geometric(68, 7, lower=5).axes[0].tolist() == [5, 6, 8, 12, 20, 36, 68]
    assert Grid.geometric(6, 6).axes[0].tolist() == [0, 1, 2, 3, 4, 6]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Hard([0, 1]), r"labels must have shape \(4,\)"),
        (lambda: Hard([0, 1, np.nan, 2]), "labels must be finite"),
        (lambda: Soft(np.ones((4, 2)), np.eye(4)[:2]), "aggregation, row 0.*sum to 2"),
        (lambda: Soft(np.ones((4, 1)), [[2, -1, 0, 0]]), "disaggregation, row 0.*-1"),
        (lambda: Soft(np.eye(4), np.eye(3)), "disaggregation must have shape"),
        (lambda: Soft(np.eye(3), np.eye(3)), "3 rows, but there are 4 states"),
        (lambda: Grid([[0, 2, 2]]), "axis 0 must increase"),
        (lambda: Grid([0, 3]), "a list of coordinates for each dimension"),
        (lambda: Grid([[0, 4]]), "not a state"),
        (lambda: Grid([[0], [0]]), "2 axes"),
        (lambda: Grid([[0, 3]], "simplx"), "did you mean 'simplex'"),
        (lambda: Grid([range(100)] * 9), "over the limit"),
        (lambda: Bins([[1], [2]]), "1 features, but edges for 2"),
        (lambda: Quantiles(0), "bins must be"),
        (lambda: Features(lambda x: x[:2]), "must have shape"),
        (lambda: Representatives([1, 1]), "repeated"),
        (lambda: [0, 0, 1, 1], "scheme must be"),
    ],
)
def test_bad_schemes_are_explained(make, message):
    model = lpadp.TabularMDP(*random_arrays(np.random.default_rng(0), 4), discount=0.9)
    with pytest.raises(lpadp.InputError, match=message):
        reduce(model, make())
