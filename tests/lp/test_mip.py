"""MIPs through the checked adapter, and the traps of HiGHS and Pyomo."""

import itertools
import subprocess
import sys

import numpy as np
import pyomo.environ as pyo
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import lpadp
from lpadp.lp.description import Description
from lpadp.lp.from_pyomo import ExpressionReader, read_block
from lpadp.lp.mip import MixedProgram


def binary_program(objective, matrix, lower, upper, **options):
    count = len(objective)
    return MixedProgram(
        Description(
            objective=objective,
            matrix=scipy.sparse.csr_array(matrix),
            row_lower=lower,
            row_upper=upper,
            lower=np.zeros(count),
            upper=np.ones(count),
            **{"integer": np.ones(count, bool), **options},
        )
    )


@given(st.integers(0, 9999), st.booleans(), st.sampled_from([1e-8, 1.0, 1e9]))
def test_the_bound_is_the_optimum_and_not_within_the_default_gap(seed, maximise, unit):
    rng = np.random.default_rng(seed)
    weights, sign = rng.integers(5, 30, (2, 8)).astype(float), 1 if maximise else -1
    gains, room = unit * (1 + 1e-5 * rng.random(8)), weights.sum(axis=1) / 2
    points = np.array(list(itertools.product((0, 1), repeat=8)))
    best = (points[(points @ weights.T <= room).all(axis=1)] @ gains).max()
    program = binary_program(sign * gains, weights, np.zeros(2), room, maximise=maximise)
    found = program.solve()
    assert found.values @ gains == pytest.approx(best, rel=1e-8)
    assert best <= sign * found.bound <= best * (1 + 1e-8)
    assert sign * program.solve(seconds=0.0).bound >= best


def test_a_search_that_is_cut_short_gives_the_dual_bound_each_time():
    rng = np.random.default_rng(0)
    matrix, planted = rng.integers(0, 100, (5, 40)).astype(float), rng.integers(0, 2, 40)
    gains, sums = rng.random(40), matrix @ planted
    program = binary_program(gains, matrix, sums, sums, maximise=True)
    for seconds in (0.05, 0.6, 0.0):
        found = program.solve(seconds=seconds)
        assert found.status == "time_limit"
        assert gains @ planted <= found.bound < gains.sum()


def test_with_no_integer_variable_the_bound_is_not_highs_zero():
    row = np.ones((1, 2))
    program = binary_program(np.array([2.0, 3.0]), row, [1.5], [np.inf], integer=None, offset=1.0)
    assert program.solve().bound == pytest.approx(4.5)


def test_a_program_can_be_infeasible_for_integers_alone():
    found = binary_program(np.ones(2), np.array([[2.0, 2.0]]), [1.0], [1.0]).solve()
    assert (found.status, found.values, found.bound) == ("infeasible", None, np.inf)


def small_block():
    m = pyo.ConcreteModel()
    m.x, m.y = pyo.Var(domain=pyo.Integers, bounds=(-2.5, 3)), pyo.Var(bounds=(0, 9))
    m.fixed = pyo.Var(initialize=2)
    m.fixed.fix()
    m.band = pyo.Constraint(expr=(1, m.x + m.y + m.fixed, 6.5))
    m.goal = pyo.Objective(expr=3 * m.x + m.y + 10, sense=pyo.maximize)
    return m


def test_a_pyomo_model_keeps_its_sense_constant_ranges_and_fixed_variables():
    found = MixedProgram(read_block(small_block())[0]).solve()
    assert found.values.tolist() == pytest.approx([3, 1.5])
    assert found.bound == pytest.approx(20.5)


def test_an_oversized_coefficient_is_refused_and_not_dropped():
    m = small_block()
    m.huge = pyo.Constraint(expr=1e16 * m.x <= 1)
    with pytest.raises(lpadp.SolveError, match="coefficient is 1e"):
        MixedProgram(read_block(m)[0])


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (lambda m: pyo.Constraint(expr=m.x * m.y <= 1), "nonlinear"),
        (lambda m: pyo.Constraint(expr=m.fixed >= 3), "infeasible"),
        (lambda m: pyo.Objective(expr=m.x), "several active objectives"),
    ],
)
def test_what_cannot_be_compiled_is_an_input_error(part, message):
    m = small_block()
    m.part = part(m)
    with pytest.raises(lpadp.InputError, match=message):
        read_block(m)


@pytest.mark.parametrize("reach", [3, 400])
@pytest.mark.parametrize(
    "formula",
    [
        lambda x, y: x * y - 2 * x,
        lambda x, y: abs(x - 2 * y + 0.5) - abs(y) / 4,
        lambda x, y: lpadp.positive_part(lpadp.positive_part(x + y) - 1) * (1 - y),
        lambda x, y: lpadp.positive_part(0.3 * x - y) - (x - 1) ** 2,
    ],
)
def test_an_encoded_expression_can_take_only_its_true_value(formula, reach):
    m = pyo.ConcreteModel()
    m.x = pyo.Var(domain=pyo.Integers, bounds=(-reach, reach))
    m.y = pyo.Var(domain=pyo.Integers, bounds=(-1, 2))
    reader = ExpressionReader(m)
    form = reader.form(formula(m.x, m.y))
    columns = [max(reader.form(variable)) for variable in (m.x, m.y)]
    *row, constant = reader.encoder.matrix([form]).toarray()[0]
    own = reader.encoder.description()
    program = MixedProgram(own, reader.encoder.complete)
    for point in [(-reach, 2), (0, 0), (1, -1), (reach, 1)]:
        lower, upper = own.lower.copy(), own.upper.copy()
        lower[columns] = upper[columns] = point
        program.set_bounds(lower, upper)
        ends = [sign * program.solve(sign * np.array(row)).bound + constant for sign in (1, -1)]
        assert ends == pytest.approx([formula(*point)] * 2, abs=1e-4)


def test_ordinary_use_never_imports_pyomo():
    code = "import sys, lpadp.cli, lpadp.alp.solve; sys.exit('pyomo' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_family_that_suggests_an_lp_does_not_import_the_solver():
    code = "import sys, lpadp; lpadp.load('four-queue'); sys.exit('highspy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
