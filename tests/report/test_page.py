import dataclasses
import json
import re
import sys

import matplotlib
import pytest
from report_cases import Page, criss_cross, machine
from typer.testing import CliRunner

import lpadp
from lpadp.cli import app
from lpadp.improvement.search.solve import PolicyCost, no_value
from lpadp.models.examples import AmericanPut, Inventory

NETWORK = """model = "queueing-network"
queues = [
  { name = "q1", server = "A", arrival_rate = 0.6, service_rate = 2, capacity = 6, next = "q2" },
  { name = "q2", server = "B", service_rate = 2, capacity = 6 },
  { name = "q3", server = "A", arrival_rate = 0.6, service_rate = 2, capacity = 6 },
]
"""
ERRORS = "Errors against exact DP"


def written(folder, *arguments, **options):
    lpadp.write_report(folder / "page.html", *arguments, **options)
    page = Page(folder / "page.html")
    assert "failed with" not in page.text.get("Left out", "")
    return page


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def solution():
    return lpadp.solve(criss_cross(), "alp")


@pytest.fixture
def instance(tmp_path):
    (tmp_path / "net.toml").write_text(NETWORK)
    return tmp_path / "net.toml"


def test_a_page_has_every_section_with_the_exact_figures(solution, tmp_path):
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path"}):
        page = written(tmp_path, solution)
        assert matplotlib.rcParams["text.usetex"] and matplotlib.rcParams["svg.fonttype"] == "path"
    assert page.plots == {
        "Policies": 1,
        "Network": 1,
        "Switching regions": 2,
        "Value function": 2,
        "Convergence": 1,
        ERRORS: 1,
    }
    own = lpadp.evaluate_exact(solution.model, solution.policy).mean
    assert f"alp {own:.7g}" in page.text["Policies"]
    optimum = float(re.search(r"optimal cost (\S+)", page.text[ERRORS])[1])
    assert optimum == pytest.approx(lpadp.solve_exact(solution.model).gain, rel=1e-5)
    assert [path.name for path in tmp_path.iterdir()] == ["page.html"]


def test_a_smaller_copy_is_declared(tmp_path):
    solution = lpadp.solve(criss_cross(capacity=None), "alp", prove=False)
    validation = lpadp.validate(solution.model, solution, max_states=1000)
    comparison = lpadp.compare(solution.model, {"alp": solution}, 0.1)
    page = written(tmp_path, solution, comparison, validation)
    assert "a copy with its states kept from (0, 0, 0) to (9, 9, 9)" in page.text[ERRORS]
    assert "No bound" in page.text["Policies"]


def test_what_does_not_apply_is_left_out_with_a_reason(solution, tmp_path):
    fifo = solution.model.heuristics()["fifo"]
    stopped = dataclasses.replace(
        solution, policy=fifo, value=no_value, history=(), status="interrupted"
    )
    page = written(tmp_path, stopped)
    assert page.plots == {"Policies": 1, "Network": 1, "Switching regions": 2}
    assert "interrupted" in page.text["Solves"]
    assert "no value function" in page.text["Left out"]


def test_a_heuristics_values_are_not_worked_out_on_a_large_model(solution, tmp_path, monkeypatch):
    monkeypatch.setattr("lpadp.report.page._STATES", 10)
    rule = solution.model.heuristics()["c-mu"]
    chosen = dataclasses.replace(solution, policy=rule, value=PolicyCost(solution.model, rule))
    comparison = lpadp.Comparison({"alp": lpadp.Estimate(2.0, 0.0)}, {})
    assert written(tmp_path, chosen, comparison).text["Left out"].count("no value function") == 2


@pytest.mark.parametrize(
    ("make", "method"),
    [
        (Inventory, "exact"),
        (AmericanPut, "api-lstd"),
        (lambda: lpadp.load("airline", horizon=20), "affine"),
        (lambda: machine(criterion="average"), "exact"),
        (machine, "q-learning"),
    ],
)
def test_each_kind_of_model_has_its_pictures(make, method, tmp_path):
    limit = None if method in ("exact", "affine") else 0.5  # A learner has a policy at any time.
    page = written(tmp_path, lpadp.solve(make(), method, time_limit=limit), validation=False)
    assert {"Policies", "Switching regions", "Value function"} <= page.plots.keys()


@pytest.mark.parametrize(
    ("error", "reason"),
    [(ZeroDivisionError("oops"), "ZeroDivisionError: oops"), (KeyboardInterrupt, "interrupted")],
)
def test_a_failure_in_one_section_keeps_the_others(error, reason, tmp_path):
    def broken(states, t=0):
        raise error

    solution = dataclasses.replace(lpadp.solve_exact(machine()), value=broken, error_bound=None)
    lpadp.write_report(tmp_path / "page.html", solution)
    page = Page(tmp_path / "page.html")
    assert "Network" in page.plots
    assert reason in page.text["Left out"]


@pytest.mark.parametrize("other", [{"start": 3}, {"terminal": 50.0}])
def test_a_bound_for_another_start_or_terminal_value_is_refused(other, tmp_path):
    solutions = [lpadp.solve_exact(machine(horizon=3, **changes)) for changes in ({}, other)]
    with pytest.raises(lpadp.InputError, match="about one model"):
        lpadp.write_report(tmp_path / "page.html", solutions, brief=True)


def test_solutions_by_one_method_stay_apart_and_other_models_are_refused(tmp_path):
    exact = lpadp.solve_exact(model := machine())
    assert "exact (2)" in written(tmp_path, [exact, exact]).text["Policies"]
    before = (tmp_path / "page.html").read_bytes()
    for wrong in ([exact, lpadp.solve_exact(model.with_criterion(0.5))], model, [], "exact"):
        with pytest.raises(lpadp.InputError):
            lpadp.write_report(tmp_path / "page.html", wrong)
    assert (tmp_path / "page.html").read_bytes() == before


def test_compare_keeps_auto_and_exact_and_a_saved_solution_apart(instance, tmp_path):
    model, plan, path = lpadp.load(instance), tmp_path / "plan.npz", tmp_path / "page.html"
    (saved := lpadp.solve(model, "alp")).save(plan)
    result = run("compare", instance, "auto", "exact", plan, "--report", path, "--json")
    means = {each["name"]: each["mean"] for each in json.loads(result.stdout)["policies"]}
    best, own = lpadp.solve_exact(model).gain, lpadp.evaluate_exact(model, saved.policy).mean
    assert means == pytest.approx({"auto": best, "exact": best, str(plan): own}, rel=1e-5)
    assert str(plan) in Page(path).text["Policies"]
    assert run("compare", "four-queue", plan).exit_code == 2


def test_compare_reports_on_heuristics_alone(instance, tmp_path):
    assert run("compare", instance, "c-mu", "--report", tmp_path / "page.html").exit_code == 0
    page = Page(tmp_path / "page.html")
    assert page.plots == {"Policies": 1, "Network": 1}
    assert "proved bound" in page.text["Policies"]


def test_validate_reports_its_own_figures(instance, tmp_path):
    data = json.loads(run("validate", instance, "--report", tmp_path / "p.html", "--json").stdout)
    assert f"error {data['max_error']:.4g}" in Page(tmp_path / "p.html").text[ERRORS]


@pytest.mark.parametrize("command", ["compare", "validate"])
def test_a_report_is_checked_before_the_solve(command, instance, tmp_path, monkeypatch):
    monkeypatch.setattr(lpadp, "solve", None)
    for path, message in ((instance, "overwrite"), (tmp_path / "no" / "p.html", "no folder")):
        result = run(command, instance, "--report", path)
        assert (result.exit_code, message in result.stderr) == (2, True)
    assert instance.read_text() == NETWORK
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "needs matplotlib" in run(command, instance, "--report", tmp_path / "p.html").stderr
