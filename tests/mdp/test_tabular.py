import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import lpadp


def arrays(states=4, actions=3):
    rng = np.random.default_rng(0)
    return rng.dirichlet(np.ones(states), (states, actions)), rng.normal(size=(states, actions))


def wide_indices(P):
    matrix = scipy.sparse.csr_array(P.reshape(-1, len(P)))
    matrix.indices, matrix.indptr = matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
    return matrix


FORMS = {
    "array": lambda P: P,
    "fortran": np.asfortranarray,
    "float32": lambda P: P.astype(np.float32),
    "csr": lambda P: scipy.sparse.csr_matrix(P.reshape(-1, len(P))),
    "csr64": wide_indices,
    "coo": lambda P: scipy.sparse.coo_array(P.reshape(-1, len(P))),
    "dense list": lambda P: list(P.transpose(1, 0, 2)),
    "sparse list": lambda P: [scipy.sparse.csc_array(p) for p in P.transpose(1, 0, 2)],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_matrix(form):
    P, r = arrays()
    model = lpadp.TabularMDP(FORMS[form](P), rewards=r, discount=0.9)
    matrix = model.transition_matrix.toarray()
    np.testing.assert_allclose(matrix, P.reshape(12, 4), rtol=1e-6)
    np.testing.assert_allclose(matrix.sum(axis=1), 1, rtol=1e-15)
    np.testing.assert_array_equal(model.costs, -r)


def test_the_users_arrays_are_shared_but_never_changed():
    P, c = arrays()
    P *= 1 + 1e-6
    P[1, 2], c[1, 2] = np.nan, np.inf
    matrix, costs = FORMS["csr"](P), c.copy()
    model = lpadp.TabularMDP(matrix, costs, discount=0.9)
    assert model.transition_matrix[[5]].nnz == 0
    assert np.shares_memory(model.rows.entries, matrix.data)
    np.testing.assert_array_equal(matrix.toarray(), P.reshape(12, 4))
    np.testing.assert_array_equal(costs, c)


@pytest.mark.parametrize("form", ["array", "csr"])
@pytest.mark.parametrize(
    ("row", "cost", "message"),
    [
        ([0.5, 0.4, 0, 0], 1, "sum to 0.9,"),
        ([0, 0, 0, 0], 1, "sum to 0, not 1; a cost of \\+inf"),
        ([1.5, -0.5, 0, 0], 1, "a probability is -0.5"),
        ([np.nan, 1, 0, 0], 1, "sum to nan"),
        ([1, 0, 0, 0], np.nan, "the cost is nan"),
        ([1, 0, 0, 0], -np.inf, "the cost is -inf"),
    ],
)
def test_a_fault_names_its_state_and_action(form, row, cost, message):
    P, c = arrays()
    P[2, 1], c[2, 1] = row, cost
    with pytest.raises(lpadp.ModelError, match=f"state 'c', action 'y': .*{message}"):
        lpadp.TabularMDP(FORMS[form](P), c, discount=0.9, state_names="abcd", action_names="xyz")


def test_an_index_out_of_range_is_refused():
    P, c = arrays()
    matrix = FORMS["csr"](P)
    matrix.indices[5] = -1
    with pytest.raises(lpadp.ModelError, match=r"state 0, action 1: .*out of range"):
        lpadp.TabularMDP(matrix, c, discount=0.9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"P": np.ones((3, 4, 4)) / 4, "first_axis": "state"}, r"\(4, 3, 4\) by state"),
        ({"first_axis": 0}, "first_axis must be"),
        ({"costs": np.ones((4, 3, 5))}, "costs must have shape"),
        ({"P": [np.eye(4)] * 2}, r"\(3, 4, 4\) by action, not \(2, 4, 4\)"),
        ({"P": scipy.sparse.eye_array(4)}, r"\(12, 4\)"),
        ({"P": np.full((4, 3, 4), "a")}, "real numbers"),
        ({"costs": np.ones(4)}, r"\(S, A\)"),
        ({"costs": np.full((4, 3), np.inf)}, "state 0 has no available action"),
        ({"rewards": np.ones((4, 3))}, "either"),
        ({"start": 4}, "start is 4"),
        ({"start": "e", "state_names": "abcd"}, "no state 'e'"),
        ({"state_names": "abca"}, "4 different names"),
        ({"terminal": [1, 2]}, "terminal"),
        ({"discount": None}, "no criterion"),
    ],
)
def test_bad_arguments_are_named(change, message):
    P, c = arrays()
    with pytest.raises(lpadp.InputError, match=message):
        lpadp.TabularMDP(**{"P": P, "costs": c, "discount": 0.9, **change})


LAYOUTS = {
    "array": lambda cube: cube,
    "nested lists": lambda cube: cube.tolist(),
    "matrices": list,
    "sparse matrices": lambda cube: list(map(scipy.sparse.csr_matrix, cube)),
    "one sparse matrix": lambda cube: scipy.sparse.coo_array(cube.reshape(-1, cube.shape[2])),
}


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    forms=st.tuples(st.sampled_from(list(LAYOUTS)), st.sampled_from(list(LAYOUTS))),
    first_axis=st.sampled_from(["state", "action"]),
    is_stated=st.booleans(),
)
def test_any_layout_is_read_rightly_or_asks_for_its_first_axis(shape, forms, first_axis, is_stated):
    P, _ = arrays(*shape)
    paid = np.random.default_rng(1).integers(-3, 4, P.shape) * 1.0
    given_P, rewards = (
        LAYOUTS[form](cube if first_axis == "state" else cube.swapaxes(0, 1))
        for form, cube in zip(forms, (P, paid), strict=True)
    )
    is_square = shape[0] == shape[1] > 1
    has_convention = {"one sparse matrix"} if first_axis == "action" else set()
    has_convention |= {"matrices", "sparse matrices"} if first_axis == "state" else set()
    stated = first_axis if is_stated or has_convention & set(forms) else None
    if is_square and not stated and {"array", "nested lists"} & set(forms):
        with pytest.raises(lpadp.InputError, match='first_axis="action"'):
            lpadp.TabularMDP(given_P, rewards=rewards, discount=0.9)
        return
    model = lpadp.TabularMDP(given_P, rewards=rewards, discount=0.9, first_axis=stated)
    np.testing.assert_allclose(model.transition_matrix.toarray().reshape(P.shape), P)
    np.testing.assert_allclose(-model.costs, (P * paid).sum(axis=2), atol=1e-14)


@pytest.mark.parametrize("form", LAYOUTS)
def test_a_cost_counts_only_on_a_transition_that_can_happen(form):
    P = np.array([[[1, 0], [0.5, 0.5], [0, 0]], [[0, 1], [0.25, 0.75], [1, 0]]])
    costs = np.array([[[2, np.inf], [1, np.inf], [np.inf] * 2], [[np.nan, 3], [4, 8], [0, 9]]])
    model = lpadp.TabularMDP(P, LAYOUTS[form](costs), discount=0.9, first_axis="state")
    assert model.costs.tolist() == [[2, np.inf, np.inf], [3, 7, 0]]


def test_an_archive_states_its_first_axis(tmp_path):
    (P, costs), path = arrays(3, 3), tmp_path / "model.npz"
    by_action = {"P": P.swapaxes(0, 1), "costs": np.tile(costs.T[:, :, None], 3), "discount": 0.9}
    np.savez(path, **by_action)
    with pytest.raises(lpadp.InputError, match="two ways"):
        lpadp.load(path)
    np.savez(path, **by_action, first_axis="action")
    model = lpadp.load(path)
    np.testing.assert_allclose(model.transition_matrix.toarray(), P.reshape(9, 3))
    np.testing.assert_allclose(model.costs, costs)
