import numpy as np
import pytest
import scipy.sparse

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
        ({"P": np.ones((3, 4, 4)) / 4}, "pass list"),
        ({"P": [np.eye(4)] * 2}, "3 matrices"),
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
