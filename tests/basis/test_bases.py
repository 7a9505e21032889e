import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import SMALL_QUEUES

import lpadp
from lpadp.basis import (
    Atom,
    Basis,
    Decay,
    Function,
    Indicator,
    PiecewiseLinear,
    Polynomial,
    Radial,
    Terms,
    linear_value,
)
from lpadp.mdp.lookahead import look_ahead

X = np.array([[0, 0], [2, 3], [5, 1], [-1, 700]])
x, y = X.T.astype(float)
one = np.ones(len(X))


class Neighbours(Basis):
    def terms(self, dimension):
        return [(), *((Atom.power(c + 1), Atom.power(c)) for c in range(dimension - 1))]


class InPython(Basis):
    def __init__(self, function):
        self.function = function

    def evaluate(self, states):
        return self.function(states)


@pytest.mark.parametrize(
    ("basis", "columns"),
    [
        (Polynomial(2), [one, x, y, x * x, x * y, y * y]),
        (Polynomial(2, coordinates=[1]), [one, y, y * y]),
        (Decay([0.5, 0.9]), [one, 0.5**x, 0.5**y, 0.9**x, 0.9**y]),
        (PiecewiseLinear([2]), [one, x, np.maximum(x - 2, 0), y, np.maximum(y - 2, 0)]),
        (Indicator([[2, 3], [2, 1]]), [[0, 1, 0, 0], [0, 0, 0, 0]]),
        (Indicator(3, coordinates=[0]), [x == 0, x == 1, x == 2]),
        (
            Radial([[1, 2]], [2, 400]),
            [one, np.exp(-(((x - 1) / 2) ** 2 + ((y - 2) / 400) ** 2) / 2)],
        ),
        (Function(lambda s: s.max(axis=1)), [np.maximum(x, y)]),
        (Polynomial(0) + (lambda s: s % 2), [one, x % 2, y % 2]),
        (Polynomial(1, [0]) * Decay(0.5, [0]), [one, 0.5**x, x, x * 0.5**x]),
        (Polynomial(1, [0]) * Function(lambda s: s), [x, y, x * x, x * y]),
        (Neighbours(), [one, x * y]),
        (InPython(lambda s: s.max(axis=1)) + Neighbours(), [np.maximum(x, y), one, x * y]),
        (
            Terms([(Atom.hinge(1, 2), Atom.decay(0, 0.5), Atom.power(1, 2)), (Atom.equals(0, 5),)]),
            [np.maximum(y - 2, 0) * 0.5**x * y**2, x == 5],
        ),
        (Terms([(Atom.bump(0, 1, 2),)]), [np.exp(-(((x - 1) / 2) ** 2) / 2)]),
    ],
)
def test_columns_match_their_formulas(basis, columns):
    np.testing.assert_allclose(basis(X), np.transpose(columns), rtol=1e-12)


def test_polynomials_have_every_monomial_once():
    states = np.random.default_rng(0).integers(0, 6, (500, 4))
    assert np.linalg.matrix_rank(Polynomial(3)(states)) == math.comb(7, 3)
    assert Polynomial(2).names(2) == ["1", "x0", "x1", "x0^2", "x0*x1", "x1^2"]


PIECES = [
    Polynomial(1),
    Polynomial(3),
    Decay([0.5, 0.99]),
    PiecewiseLinear([1, 4]),
    Indicator([[0, 0, 0], [1, 0, 2]]),
    Radial([[1, 1, 1], [3, 0, 2]], 2.0),
]


@given(*[st.sampled_from(PIECES)] * 3, st.sampled_from([3, 900]), st.integers(0, 99))
def test_compiled_differences_equal_differences_of_features(a, b, c, reach, seed):
    rng, basis = np.random.default_rng(seed), a * b + c
    model, states = lpadp.models.QueueingNetwork(SMALL_QUEUES), rng.integers(0, reach, (30, 3))
    weights = rng.normal(size=basis(states).shape[1])
    fast = look_ahead(model, linear_value(basis, weights, 3), states, 0.9)
    plain = look_ahead(model, lambda s, t: basis(s) @ weights, states, 0.9)
    noise = 1e-12 * (np.abs(basis(states + 1)) @ np.abs(weights)).max()
    np.testing.assert_allclose(fast.value, plain.value, atol=noise)
    np.testing.assert_allclose(fast.drift, plain.drift, atol=noise)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Polynomial(-1), "degree"),
        (lambda: Decay(1.5), "decay ratio"),
        (lambda: Polynomial(2, [0, 5])(X), "coordinates from 0 to 1"),
        (lambda: Radial([[1, 2, 3]], 1)(X), "does not fit 2 coordinates"),
        (lambda: Polynomial(9)(np.zeros((1, 30))), "the limit is"),
        (lambda: Function(lambda s: np.ones(3))(X), r"shape \(4, K\)"),
        (lambda: Function(lambda s: s * np.nan)(X), "finite"),
        (lambda: InPython(lambda s: np.ones(3))(X), r"InPython must return shape \(4, K\)"),
        (lambda: InPython(lambda s: s * np.nan)(X), "finite"),
        (lambda: Basis()(X), "must define terms"),
        (lambda: Terms([])(X), "needs a term"),
        (lambda: Terms([Atom.power(0)])(X), "a tuple of atoms"),
        (lambda: (Terms([Atom.power(0)]) * Polynomial(1))(X), "a tuple of atoms"),
        (lambda: Terms([(Atom.power(2),)])(X), "coordinate 2, but they are 0 to 1"),
        (lambda: Terms([(Atom.power(0, 0.5),)])(X), "out of range"),
        (lambda: Terms([(Atom.bump(0, 1, 0),)])(X), "out of range"),
        (lambda: Polynomial(1)([[np.nan, 1]]), "finite"),
    ],
)
def test_bad_bases_are_explained(make, message):
    with pytest.raises(lpadp.InputError, match=message):
        make()


def test_a_subclass_gives_one_lp_compiled_or_in_python_and_its_terms_are_saved(tmp_path):
    model = lpadp.models.QueueingNetwork(SMALL_QUEUES, discount=0.9)
    states = np.random.default_rng(0).integers(0, 3, (200, 3))
    plain = InPython(lambda s: np.c_[np.ones(len(s)), s[:, 1:] * s[:, :-1]])
    compiled, in_python = (lpadp.solve_alp(model, each, states) for each in (Neighbours(), plain))
    assert compiled.objective == pytest.approx(in_python.objective)
    compiled.save(tmp_path / "plan.npz")
    loaded = lpadp.load_solution(tmp_path / "plan.npz")
    assert loaded.value.basis.names(3) == ["1", "x0*x1", "x1*x2"]
    np.testing.assert_array_equal(loaded.value(states), compiled.value(states))


def test_terms_stay_as_they_were_given():
    growing, bases = [], []
    for power in range(3):
        growing.append((Atom.power(0, power),))
        bases.append(Terms(growing))
    assert [basis([[2]]).tolist() for basis in bases] == [[[1]], [[1, 2]], [[1, 2, 4]]]
    assert Terms(term for term in growing) == bases[-1]
