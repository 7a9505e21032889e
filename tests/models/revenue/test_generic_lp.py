"""The generic approximate LP on revenue networks, beside the family's compact forms."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from revenue_cases import examples, networks, random_network, revenue, stopped_after

import lpadp
from lpadp.basis import PiecewiseLinear, Polynomial


@examples(10)
@given(networks)
def test_the_compact_forms_equal_the_generic_approximate_lp(model):
    bases = {"affine": Polynomial(1), "piecewise-linear": PiecewiseLinear([1, 2])}
    for method, basis in bases.items():
        generic = lpadp.solve_alp(model, basis, states="all", relevance="start")
        assert lpadp.solve(model, method).bound == pytest.approx(generic.bound, rel=1e-4, abs=1e-6)


@examples(15)
@given(networks)
def test_column_generation_through_the_mip_reaches_the_affine_bound(model):
    generated = lpadp.solve(model, "alp")
    assert generated.status == "solved"
    assert generated.bound == pytest.approx(lpadp.solve(model, "affine").bound, rel=1e-5, abs=1e-5)


def test_column_generation_through_the_mip_reaches_the_piecewise_linear_bound():
    model = random_network(4, least_seats=2)
    generated = lpadp.solve_alp(model, PiecewiseLinear([1, 2]), oracle=model.oracle())
    compact = lpadp.solve(model, "piecewise-linear")
    assert generated.bound == pytest.approx(compact.bound, rel=1e-4)
    assert generated.bound < 0.999 * lpadp.solve(model, "affine").bound


@examples(20)
@given(networks, st.integers(0, 4), st.booleans())
def test_column_generation_that_stops_early_still_bounds_the_optimum(model, rounds, interrupt):
    with stopped_after(rounds, interrupt):
        generated = lpadp.solve(model, "alp")
    assert generated.bound >= revenue(model) - 1e-9


def test_column_generation_out_of_time_says_so_and_is_above_the_affine_bound():
    model = random_network(1, periods=12, least_seats=2)
    generated = lpadp.solve(model, "alp", time_limit=1e-9)
    assert generated.status == "time_limit"
    assert generated.bound > lpadp.solve(model, "affine").bound
