"""No output replaces a file that the model read, and no sweep outlives a change in one."""

import functools
import os
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from sweep_cases import means
from typer.testing import CliRunner

import lpadp
from lpadp.cli import app

# It walks to its last state, and from then on pays the toll in every step.
ROAD = """import functools, pathlib, lpadp, numpy, pandas
{top}
def model(length=2):
    {build}
    def outcomes(state, action):
        is_last = state[0] == length - 1
        return [(1.0, state, {toll})] if is_last else [(1.0, (state[0] + 1,), 0)]
    return lpadp.MDP(lambda state: [0], outcomes, (0,), criterion="average")
"""
READS = {
    "open": "float(open('toll.csv').read())",
    "pathlib": "float((pathlib.Path(__file__).parent / 'toll.csv').read_text())",
    "numpy": "float(numpy.loadtxt('./toll.csv'))",
    "pandas": "pandas.read_csv('toll.csv', header=None).iloc[0, 0]",
}
TIMES = {
    "import": {"top": "TOLL = READ", "toll": "TOLL"},
    "build": {"build": "toll = READ", "toll": "toll"},
    "lazy": {"toll": "READ"},
    "cached": {"top": "@functools.cache\ndef toll(): return READ", "toll": "toll()"},
    "helper": {"toll": "__import__('tolls').toll()"},
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("toll.csv").write_text("3")
    Path("tolls.py").write_text(f"TOLL = {READS['open']}\ndef toll(): return TOLL * 1")
    yield
    sys.modules.pop("tolls", None)


def write_road(when, how="open", length=2):
    text = ROAD.format(**{"top": "", "build": ""} | TIMES[when]).replace("READ", READS[how])
    Path("road.py").write_text(text.replace("length=2", f"length={length}"))


def run(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.mark.parametrize("when", TIMES)
@pytest.mark.parametrize(
    ("command", "how"),
    [
        ("solve road.py --out link.npz", "open"),
        ("solve road.py --policy-out toll.csv", "pathlib"),
        ("solve road.py --report hard.html", "numpy"),
        ("compare road.py --report link.npz", "pandas"),
        ("validate road.py --report toll.csv", "open"),
        ("sweep road.py --vary length=2,3 --out toll.csv", "pathlib"),
        ("sweep road.py --vary length=2,3 --plot link.svg", "numpy"),
        ("decide plan.npz --model road.py --state 0 --out toll.csv", "pandas"),
        ("solve road.py --report tolls.py", "open"),
    ],
)
def test_a_command_refuses_before_the_work(command, how, when):
    write_road(when, how)
    os.link("toll.csv", "hard.html")
    for name in "link.npz", "link.svg":
        os.symlink("toll.csv", name)
    if "plan.npz" in command:
        lpadp.solve(lpadp.load("road.py")).save("plan.npz")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = run(command)
    assert (result.exit_code, result.stdout, "would overwrite" in result.stderr) == (2, "", True)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    "command", ["solve road.py --policy-out", "sweep road.py --vary length=300 --out"]
)
def test_a_result_goes_beside_a_file_that_was_read_late(command, monkeypatch):
    monkeypatch.setattr("lpadp.saving.models._MOST_TRIED", 4)
    write_road("lazy", length=300)
    result = run(f"{command} toll.csv")
    assert (result.exit_code, "toll-1.csv" in result.stderr, "road" in result.stdout) == (2, 1, 1)
    assert Path("toll.csv").read_text() == "3"
    assert len(Path("toll-1.csv").read_text().splitlines()) > 1


@pytest.mark.parametrize("when", TIMES)
def test_the_calls_that_write_refuse(when):
    write_road(when)
    solution = lpadp.solve(lpadp.load("road.py"))
    for write in (
        solution.save,
        functools.partial(lpadp.write_policy, solution),
        lambda path: lpadp.write_report(path, solution),
        lpadp.sweep("road.py", {"length": [2]}).to_csv,
    ):
        for path in "toll.csv", "road.py", "tolls.py":
            with pytest.raises(lpadp.InputError, match="would overwrite"):
                write(path)
    assert Path("toll.csv").read_text() == "3"


def test_a_file_that_no_model_needs_may_be_written_again():
    lpadp.save_model(lpadp.TabularMDP([[[1]]], [[2]], discount=0.5), "table.npz")
    model = lpadp.load("table.npz")
    with pytest.raises(lpadp.InputError, match="would overwrite"):
        lpadp.solve(model).save("table.npz")
    lpadp.save_model(model.with_criterion(discount=0.75), "table.npz")
    for _ in range(2):
        lpadp.solve(lpadp.load("table.npz")).save("plan.npz")
        assert lpadp.load_solution("plan.npz").values == pytest.approx([8])
        assert Path("plan.npz").read_bytes()


@pytest.mark.parametrize("when", TIMES)
def test_a_sweep_sees_a_changed_file_that_matters_only_far_away(when, monkeypatch):
    monkeypatch.setattr("lpadp.saving.models._MOST_TRIED", 4)
    write_road(when)

    def swept(**options):
        found = lpadp.sweep("road.py", {"length": [30, 40]}, store="points", **options)
        return found.reused, pytest.approx(means(found))

    with ThreadPoolExecutor(1) as executor:
        assert swept(executor=executor if when == "lazy" else None) == (0, [3, 3])
    assert swept() == (2, [3, 3])
    Path("toll.csv").write_text("70")
    assert [swept(), swept()] == [(0, [70, 70]), (2, [70, 70])]
    if when == "helper":
        Path("tolls.py").write_text(Path("tolls.py").read_text().replace("* 1", "* 10"))
        assert swept() == (0, [700, 700])


def test_a_sweep_sees_a_change_that_no_file_shows(monkeypatch):
    database = sqlite3.connect(":memory:")

    def road(scale):
        def outcomes(state, action):
            toll = database.execute("pragma user_version").fetchone()[0]
            return [(1.0, state, scale * toll)]

        return lpadp.MDP(lambda state: [0], outcomes, (0,), discount=0.5)

    for toll, reused in (3, 0), (3, 1), (5, 0):
        database.execute(f"pragma user_version = {toll}")
        found = lpadp.sweep(road, {"scale": [1]}, store="points")
        assert (found.reused, means(found)) == (reused, pytest.approx([2 * toll]))
    database.close()


def test_a_point_from_an_outdated_cache_says_so_and_is_never_reused():
    toll = functools.cache(lambda: float(Path("toll.csv").read_text()))

    def road(scale):
        return lpadp.MDP(lambda s: [0], lambda s, a: [(1.0, s, scale * toll())], 0, discount=0.5)

    lpadp.sweep(road, {"scale": [1]}, store="points")
    Path("toll.csv").write_text("70")
    assert "Clear the model's cache" in lpadp.sweep(road, {"scale": [1]}, store="points").notes[0]
    toll.cache_clear()
    assert means(lpadp.sweep(road, {"scale": [1]}, store="points")) == pytest.approx([140])


@pytest.mark.parametrize("source", ["script", "imported first"])
def test_what_the_program_read_before_it_built_the_model_is_spared(source):
    if source == "script":
        toll = float(Path("toll.csv").read_text())
        model = lpadp.TabularMDP([[[1.0]]], [[toll]], discount=0.5)
    else:
        sys.path.insert(0, os.getcwd())
        __import__("tolls")
        write_road("helper")
        model = lpadp.load("road.py")
    solution = lpadp.solve(model)
    for write in solution.save, functools.partial(lpadp.write_policy, solution):
        with pytest.raises(lpadp.InputError, match="name another file"):
            write("toll.csv")
    assert Path("toll.csv").read_text() == "3" and not list(Path().glob(".lpadp*"))


def test_an_earlier_output_that_the_program_read_is_replaced():
    Path("policy.csv").write_text("state,action,value,action_at_1\n0,0,7,0\n")
    assert Path("policy.csv").read_text()
    for toll in 1.0, 2.0:
        solution = lpadp.solve(lpadp.TabularMDP([[[1.0]]], [[toll]], discount=0.5))
        solution.save("plan.npz")
        lpadp.write_policy(solution, "policy.csv")
        assert Path("plan.npz").read_bytes()
        assert float(Path("policy.csv").read_text().split(",")[-1]) == pytest.approx(2 * toll)
    assert lpadp.load_solution("plan.npz").value([[0]]) == pytest.approx(4)
    lpadp.sweep(solution.model, {"horizon": [2]}).to_csv("policy.csv")
    assert Path("policy.csv").read_text().startswith("horizon")
