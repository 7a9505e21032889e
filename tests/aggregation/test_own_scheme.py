"""A scheme written from exported names alone, against dense products and the built-in schemes."""

import numpy as np
import pytest
import scipy.sparse
from aggregation_cases import single_queue
from hypothesis import given, settings
from hypothesis import strategies as st

import lpadp
from lpadp.aggregation import Aggregation, Automatic, Grid, Scheme, reduce

KNOTS = np.array([0, 1, 3, 7, 15, 30])


class Own(Scheme):
    def __init__(self, *arguments):
        self.arguments = arguments

    def aggregate(self, model, rng):
        return Aggregation.of(model, *self.arguments)


def tents(states):
    return np.column_stack([np.interp(states[:, 0], KNOTS, unit) for unit in np.eye(len(KNOTS))])


def sparse_tents(states):
    return scipy.sparse.csr_array(tents(states))


def table(rng, count=6):
    P, costs = rng.dirichlet(np.ones(count), (count, 2)), rng.random((count, 2))
    return lpadp.TabularMDP(P, costs, discount=0.9), P, costs


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.integers(1, 8), st.booleans())
def test_the_reduced_model_is_the_triple_product(seed, members, repeats):
    rng = np.random.default_rng(seed)
    (model, P, costs), shares = table(rng), rng.dirichlet(np.ones(3), 6)
    states = rng.integers(6, size=members) if repeats else rng.permutation(6)
    reduced = reduce(model, Own(states, lambda batch: shares[batch[:, 0]]))
    weights = (shares[states] / shares[states].sum(axis=0)).T
    expected = np.einsum("mi,iuj,jn->mun", weights, P[states], shares)
    np.testing.assert_allclose(reduced.transition_matrix.toarray(), expected.reshape(6, 3))
    np.testing.assert_allclose(reduced.costs, weights @ costs[states])


@pytest.mark.parametrize("function", [tents, sparse_tents])
def test_on_an_unbounded_model_it_equals_a_grid_and_loads_with_its_function(function, tmp_path):
    model, states, path = single_queue(discount=0.9), np.arange(50), tmp_path / "plan.npz"
    expected = lpadp.solve_aggregate(model, Grid([KNOTS], extend=False))
    lpadp.solve_aggregate(model, Own(KNOTS, function)).save(path)
    loaded = lpadp.load_solution(path, model, functions=[function])
    np.testing.assert_allclose(loaded.value(states), expected.value(states), rtol=1e-6)
    assert loaded.policy(states).tolist() == expected.policy(states).tolist()
    for others in ([], [lambda batch: tents(batch)[:, ::-1]]):
        with pytest.raises(lpadp.InputError, match="tents"):
            lpadp.load_solution(path, model, functions=others)


class OwnGrid(Grid):
    """A subclass inherits no name in files."""


@pytest.mark.parametrize("scheme", [Own(KNOTS, tents), OwnGrid([KNOTS])])
def test_on_a_table_the_file_holds_all_that_it_needs(scheme, tmp_path):
    model, states = table(np.random.default_rng(0), 31)[0], np.arange(31)
    solution = lpadp.solve_aggregate(model, scheme)
    solution.save(tmp_path / "plan.npz")
    values = lpadp.load_solution(tmp_path / "plan.npz").value(states)
    np.testing.assert_allclose(values, np.interp(states, KNOTS, solution.aggregate_values))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((KNOTS, np.eye(6)), "must be a function"),
        ((KNOTS, lambda x: tents(x) * (1 + (x == 7))), r"state \(7,\): the probabilities sum to 2"),
        ((KNOTS, lambda x: tents(x)[:1]), r"shape \(6, 6\), not \(1, 6\)"),
        ((KNOTS[:-1], tents), "aggregate state 5"),
        ((KNOTS, tents, np.eye(5)), r"disaggregation must have shape \(6, 6\)"),
    ],
)
def test_a_faulty_scheme_is_named(arguments, message):
    with pytest.raises(lpadp.InputError, match=message):
        lpadp.solve_aggregate(single_queue(discount=0.9), Own(*arguments))


@pytest.mark.parametrize("method", [reduce, lpadp.learning.q_learning])
def test_an_automatic_scheme_is_not_parted_from_its_baseline(method):
    with pytest.raises(lpadp.InputError, match="scheme must be one such as"):
        method(single_queue(discount=0.9), Automatic())
