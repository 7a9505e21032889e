"""LPs as Pyomo models and as files, read back by Pyomo's and HiGHS's own interfaces."""

import re
import shutil
import subprocess

import highspy
import numpy as np
import pyomo.environ as pyo
import pytest
import scipy.sparse
from budget_cases import KINDS, Case, least
from reference import small_network

import lpadp
from lpadp.alp import Convex, Decreasing, PyomoConstraints
from lpadp.basis import Polynomial
from lpadp.lp import export
from lpadp.lp.description import Description
from lpadp.lp.export import write_file
from lpadp.models import NetworkRevenue


def read(path):
    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    assert highs.readModel(str(path)) == highspy.HighsStatus.kOk
    highs.run()
    assert highs.getModelStatus() == highspy.HighsModelStatus.kOptimal
    return highs


def by_highs(path):
    return read(path).getObjectiveValue()


def by_cbc(path):
    answer = path.with_suffix(".answer")
    subprocess.run(["cbc", path, "solve", "solution", answer], check=True, capture_output=True)
    return float(re.match(r"Optimal - objective value (\S+)", answer.read_text())[1])


def by_glpsol(path):
    answer, form = path.with_suffix(".answer"), {".lp": "--lp", ".mps": "--freemps"}[path.suffix]
    subprocess.run(["glpsol", form, path, "-o", answer], check=True, capture_output=True)
    return float(re.search(r"OPTIMAL\nObjective: .*= (\S+)", answer.read_text())[1])


READERS = [by_highs] + [by_cbc] * bool(shutil.which("cbc"))
READERS += [by_glpsol] * bool(shutil.which("glpsol"))


def assert_exports_reach(result, optimum, folder):
    block = result.to_pyomo()
    pyo.SolverFactory("highs").solve(block)
    reached = [pyo.value(block.objective)]
    for name in ("model.lp", "model.MPS"):
        result.write_lp(folder / name)
        path = (folder / name).rename(folder / name.lower())
        sign = block.objective.sense if path.suffix == ".mps" else 1
        reached += [sign * reader(path) for reader in READERS]
    if isinstance(result, lpadp.Solution):
        again = result.from_pyomo(result.to_pyomo())
        reached.append(again.objective)
        assert again.bound is None
    assert reached == pytest.approx([optimum] * len(reached), rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("reader", [by_highs, by_cbc, by_glpsol])
@pytest.mark.parametrize("suffix", [".lp", ".mps"])
@pytest.mark.parametrize("maximise", [True, False])
def test_other_solvers_find_the_same_optimum(reader, suffix, maximise, tmp_path):
    if reader not in READERS:
        pytest.skip("this solver is not installed")
    rows = scipy.sparse.csr_array([[1.0, 1, 0, 0], [1, -1, 0, 0], [0, 0, 0, 0], [0, 0, 1, 0]])
    description = Description(
        objective=np.array([2.0, 1, 1, 0]),
        matrix=rows,
        row_lower=np.array([-3, 1, -np.inf, -5]),
        row_upper=np.array([7, 1, 4, np.inf]),
        lower=np.full(4, -np.inf),
        upper=np.array([np.inf, np.inf, -2, np.inf]),
        maximise=maximise,
        offset=100.0,
        columns={"x": range(4)},
        rows={"r": range(4)},
    )
    write_file(description, path := tmp_path / f"model{suffix}")
    optimum = 100 + (2 * 4 + 3 - 2 if maximise else 2 * -1 - 2 - 5)
    assert reader(path) == pytest.approx(-optimum if maximise and suffix == ".mps" else optimum)


def airline(**options):
    return NetworkRevenue(
        [2, 3], [[1, 0, 1], [0, 1, 1]], [4, 5, 7], [0.3, 0.2, 0.4], horizon=8, **options
    )


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("kind", KINDS)
def test_the_exact_lp_has_the_optimum_with_and_without_budgets(kind, sign, tmp_path):
    case = Case(kind, 3, sign)
    free = least(kind, case.P, case.costs, case.terminal)
    assert_exports_reach(lpadp.solve_exact(case.model), sign * free, tmp_path)
    within = lpadp.solve_exact(case.model, constraints=case.budgets)
    assert_exports_reach(within, sign * case.optimum(), tmp_path)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("kind", KINDS)
def test_the_approximate_lp_has_its_objective_under_every_option(kind, sign, tmp_path):
    def with_helper(m):
        m.top = pyo.Var(bounds=(0, 30))
        m.below = pyo.Constraint(list(m.weight), rule=lambda m, *k: sign * m.weight[k] <= m.top)

    case, states = Case(kind, 3, sign), [0, 0, 1, 2, 3, 4, 5, 5]
    variants = [
        {"violation_budget": 0.05, "constraints": [Convex(), PyomoConstraints(with_helper)]}
    ]
    variants.append({"constraints": case.budgets} if kind != "total" else {"columns": 2})
    for options in variants:
        solution = lpadp.solve_alp(case.model, Polynomial(2), states, **options)
        assert_exports_reach(solution, solution.objective, tmp_path)


def test_rows_are_in_the_users_own_weights_with_every_joint_action():
    model = small_network(2, discount=0.9)
    solution = lpadp.solve_alp(model, Polynomial(2), "all")
    block = solution.to_pyomo()
    assert list(block.weight) == Polynomial(2).names(3)
    assert len(block.bellman) == sum(
        (1 + (a > 0) + (c > 0)) * (1 + (b > 0)) for a, b, c in model.box.states()
    )
    block.weight.set_values(dict(zip(block.weight, solution.weights, strict=True)))
    assert min(row.uslack() for row in block.bellman.values()) == pytest.approx(0, abs=1e-7)
    assert block.bellman[1, 2, 0, 0, -1].ub == 1 + 2 * 2


def test_an_oracles_lp_has_the_generated_rows(tmp_path):
    solution = lpadp.solve_alp(airline())
    assert_exports_reach(solution, solution.objective, tmp_path)


def test_an_oracles_lp_has_its_side_rows_too(tmp_path):
    free, flat = (lpadp.solve_alp(airline(), constraints=each) for each in (None, Decreasing()))
    assert flat.objective > free.objective
    assert_exports_reach(flat, flat.objective, tmp_path)


@pytest.mark.parametrize("discount", [None, 0.9])
@pytest.mark.parametrize("method", ["deterministic", "affine"])
def test_the_revenue_lps_have_their_bounds(method, discount, tmp_path):
    solution = lpadp.solve(airline(discount=discount), method)
    assert_exports_reach(solution, solution.bound, tmp_path)
    again = solution.from_pyomo(solution.to_pyomo())
    assert again.value([[2, 3]])[0] == pytest.approx(solution.bound)


@pytest.mark.parametrize("name", ["single-queue", "criss-cross-bm"])
def test_the_quadratic_bound_of_a_network(name, tmp_path):
    queues = [{"name": "q", "server": "A", "service_rate": 2, "arrival_rate": 1, "holding_cost": 7}]
    model = (
        lpadp.models.QueueingNetwork(queues, criterion="average")
        if name == "single-queue"
        else lpadp.load(name)
    )
    bound = model.quadratic_bound()
    assert_exports_reach(bound, bound.value, tmp_path)
    assert "x0^2/2" in bound.to_pyomo().weight


def test_a_changed_approximate_lp_equals_the_solve_with_that_change():
    def cap(m):
        m.cap = pyo.Constraint(expr=m.weight["x0"] + m.weight["x1"] <= 5)

    model = small_network(2, discount=0.9)
    solution = lpadp.solve_alp(model, Polynomial(2), "all")
    block = solution.to_pyomo()
    cap(block)
    changed = solution.from_pyomo(block)
    direct = lpadp.solve_alp(model, Polynomial(2), "all", constraints=PyomoConstraints(cap))
    assert changed.objective == pytest.approx(direct.objective) != solution.objective
    assert changed.value(model.box.states()).mean() == pytest.approx(direct.objective)
    assert changed.weights[1] == pytest.approx(block.weight["x0"].value)

    block.weight["x2"].domain = pyo.Integers
    block.weight["x0*x1"].fix(0.25)
    whole = solution.from_pyomo(block)
    assert (whole.weights[3] % 1, whole.weights[5]) == (0, 0.25)
    block.weight["1"].setlb(1e6)
    with pytest.raises(lpadp.SolveError, match="the changed LP is infeasible"):
        solution.from_pyomo(block)
    with pytest.raises(lpadp.InputError, match="lacks weight"):
        solution.from_pyomo(pyo.ConcreteModel())


def test_a_constraint_on_occupancies_gives_a_randomised_policy():
    case = Case("discounted", 3)
    solution = lpadp.solve_exact(case.model)
    block = solution.to_pyomo()
    spent = sum(case.spends[0][pair] * x for pair, x in block.occupancy.items())
    block.limit = pyo.Constraint(expr=spent <= case.limits[0])
    changed = solution.from_pyomo(block)
    assert changed.values[0] == pytest.approx(case.optimum())
    assert np.count_nonzero(changed.action_probabilities(range(6))) == 7


def test_a_users_text_stays_text(tmp_path):
    names = ["a b", "a_b", "x\nEND\n>= 3: \\ é" + "y" * 300]
    P, costs = np.full((3, 2, 3), 1 / 3), np.arange(6.0).reshape(3, 2)
    model = lpadp.TabularMDP(P, costs, discount=0.5, state_names=names, action_names=["-1", "free"])
    solution = lpadp.solve_exact(model)
    assert_exports_reach(solution, 2.0, tmp_path)
    assert (names[2], "free") in solution.to_pyomo().occupancy
    for name in ("model.lp", "model.mps"):
        columns = read(tmp_path / name).getLp().col_names_
        assert len(set(columns)) == 6
        assert "occupancy(a_b,free)" in columns


def test_a_refused_export_leaves_the_file_alone(tmp_path, monkeypatch):
    model, path = small_network(2, discount=0.9), tmp_path / "model.lp"
    path.write_text("kept")
    monkeypatch.setattr(export, "MAX_ENTRIES", 100)
    for solution in lpadp.solve_exact(model), lpadp.solve_alp(model, Polynomial(2), "all"):
        with pytest.raises(lpadp.TooLargeError, match="limit for an export"):
            solution.write_lp(path)
        with pytest.raises(lpadp.InputError, match=r"ends in \.lp or \.mps"):
            solution.write_lp(tmp_path / "model.txt")
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("model.lp", "kept")]
    with pytest.raises(lpadp.InputError, match="no LP behind it"):
        lpadp.solve(airline(), "subnetworks").to_pyomo()
