"""The table of methods, and a user's own method in every call and command."""

import dataclasses
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import lpadp
from lpadp.cli import app
from lpadp.study import methods

# Waiting costs the stock, and clearing it costs the price. The method clears from a level on.
FILE = """import lpadp

def model(price=4):
    def outcomes(state, clear):
        return [(1.0, 0, float(price))] if clear else [(1.0, min(state[0] + 1, 5), 1.0 * state[0])]

    return lpadp.MDP(lambda state: [0, 1], outcomes, 0, box=5, criterion="average")

def threshold(model, time_limit, seed, progress, level=1):
    return lpadp.Solution(
        model=model,
        method="anything",
        status="solved",
        value=lambda states, t=0: 1.0 * states[:, 0],
        policy=lambda states, t=0: 1 * (states[:, 0] >= level),
        seconds=0.0,
        iterations=1,
    )
"""
REGISTERED = FILE + 'lpadp.register_method("Threshold", threshold)\n'
ONLY_RULES = ["exact", "alp", "aggregation", "improvement"]


def cycle_cost(level, price=4):
    return (sum(range(level)) + price) / (level + 1)


@pytest.fixture(autouse=True)
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(REGISTERED)
    exec(FILE, names := {})
    with methods.with_added_methods({}):
        yield names


def run(line):
    result = CliRunner().invoke(app, [*line.split(), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_every_method_is_where_the_table_says_and_in_the_help():
    text = CliRunner().invoke(app, ["solve", "--help"]).stdout
    for name, entry in methods.METHODS.items():
        assert callable(entry.loaded()) and name in text


def test_a_registered_method_is_solved_validated_and_saved(mine):
    lpadp.register_method("threshold", mine["threshold"])
    model = mine["model"]()
    solution = lpadp.solve(model, "Threshold", level=4)
    assert solution.method == "threshold"
    assert lpadp.validate(model, solution).gap == pytest.approx(cycle_cost(4) - cycle_cost(2))
    solution.save("plan.npz")
    saved = lpadp.load_solution("plan.npz", model, functions=[solution.value, solution.policy])
    assert saved.method == "threshold"
    assert lpadp.compare(model, {"it": saved})["it"].mean == pytest.approx(cycle_cost(4))


def test_a_model_file_adds_its_method_to_every_command():
    solved = run("solve mine.py --method threshold")
    assert (solved["method"], solved["policy_value"]["mean"]) == ("threshold", cycle_cost(1))
    compared = run("compare mine.py threshold exact")["policies"]
    assert [each["mean"] for each in compared] == pytest.approx([cycle_cost(2), cycle_cost(1)])
    gap = run("validate mine.py --method threshold")["gap"]
    assert gap == pytest.approx(cycle_cost(1) - cycle_cost(2))
    (point,) = run("sweep mine.py --method threshold --vary price=6")["points"]
    assert point["policy_value"]["mean"] == pytest.approx(cycle_cost(1, 6))
    table = "def table(): return lpadp.TabularMDP([[[0, 1]] * 2] * 2, [[1, 2]] * 2, discount=0.5)"
    Path("mine.py").write_text(REGISTERED + table)
    run("solve mine.py:table --method threshold --out plan.npz")
    assert lpadp.load_solution("plan.npz").policy([0, 1]).tolist() == [0, 1]


def test_a_sweep_notices_a_change_in_the_method():
    def sweep():
        return lpadp.sweep("mine.py", {"price": [4]}, method="threshold", store="store")

    assert [sweep().reused for _ in range(2)] == [0, 1]
    Path("mine.py").write_text(REGISTERED.replace("level=1", "level=3"))
    result = sweep()
    assert result[0].policy_value.mean == pytest.approx(cycle_cost(3))
    assert "method's code" in result.notes[0]


def test_a_sweep_sends_the_method_to_its_workers():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        (point,) = lpadp.sweep("mine.py", {"price": [6]}, method="threshold", executor=pool)
    assert point.policy_value.mean == pytest.approx(cycle_cost(1, 6))


@pytest.mark.parametrize("criterion", [{"criterion": "average"}, {"horizon": 30}], ids=str)
@pytest.mark.parametrize("has_values", [True, False])
def test_a_rival_that_wins_the_race_keeps_its_own_solution(mine, criterion, has_values):
    @dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
    class WithLevel(lpadp.Solution):
        level: int

    def best(model, **options):
        fields = vars(mine["threshold"](model, level=2, **options))
        return WithLevel(**fields | ({} if has_values else {"value": None}), level=2)

    lpadp.register_method("best", best, races=True)
    lpadp.register_method("unfit", "pytest:fail", races=True, needs="is_compiled")
    model = mine["model"]().with_criterion(**criterion)
    solution = lpadp.solve(model, exclude=ONLY_RULES)
    assert (solution.method, solution.winner, solution.level) == ("best", "best", 2)
    assert lpadp.solve(model, exclude=[*ONLY_RULES, "best"]).method == "heuristics"


def test_a_method_gets_the_start_and_the_executor_that_it_asks_for(mine):
    def polish(model, *, earlier, executor, **options):
        return dataclasses.replace(earlier, iterations=executor.submit(abs, -7).result())

    lpadp.register_method("polish", polish, start_option="earlier", takes_executor=True)
    model = mine["model"]()
    start = mine["threshold"](model, None, 0, None)
    with ThreadPoolExecutor(1) as threads:
        found = lpadp.solve(model, "polish", start=start, executor=threads)
    assert (found.policy, found.iterations) == (start.policy, 7)


def test_an_installed_package_adds_a_method_by_its_entry_point(mine, monkeypatch, tmp_path):
    (tmp_path / "outside_methods.py").write_text(FILE)
    (info := tmp_path / "outside_methods-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: outside-methods\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[lpadp.methods]\nclear = outside_methods:threshold\n")
    monkeypatch.syspath_prepend(tmp_path)
    solution = lpadp.solve(mine["model"](), "clear", level=3)
    assert solution.method == "clear"
    assert solution.policy(np.arange(6)[:, None]).tolist() == [0, 0, 0, 1, 1, 1]
    with pytest.raises(lpadp.InputError, match="did you mean 'clear'"):
        lpadp.solve(mine["model"](), "claer")


@pytest.mark.parametrize(
    ("name", "function", "options", "message"),
    [
        ("ALP", lambda model, **options: None, {}, "a name that lpadp does not use"),
        ("new", lambda model: None, {}, "must take .*time_limit"),
        ("new", lambda model, **options: None, {"needs": ["list_actions"]}, "did you mean"),
        ("new", lambda model, **options: None, {"needs": "is_compiled"}, "needs compiled"),
        ("new", lambda model, **options: None, {}, "must return a Solution"),
        ("new", lambda model, **_: lpadp.solve(model.with_criterion(0.5)), {}, "that it was given"),
    ],
)
def test_a_faulty_method_gets_a_clear_error(mine, name, function, options, message):
    with pytest.raises(lpadp.InputError, match=message):
        lpadp.register_method(name, function, **options)
        lpadp.solve(mine["model"](), name)


@pytest.mark.parametrize("method", ["threshold", "own", "exact", "alp", "aggregation"])
def test_an_unknown_option_is_named(mine, method):
    lpadp.register_method("threshold", mine["threshold"])
    model = mine["model"]()
    model.methods = lambda: {"own": mine["threshold"]}
    with pytest.raises(lpadp.InputError, match="no option 'levle'"):
        lpadp.solve(model, method, levle=4)


def test_a_methods_own_type_error_is_not_blamed_on_an_option(mine):
    lpadp.register_method("new", lambda model, price, **_: mine["threshold"](price=price))
    with pytest.raises(TypeError, match="unexpected keyword argument 'price'"):
        lpadp.solve(mine["model"](), "new", price=4)


def test_a_heuristic_with_a_methods_name_or_capitals_keeps_its_own_figure():
    rules = '{"Late": lambda x: 1 * (x[:, 0] >= 5), "exact": lambda x: 1 + 0 * x[:, 0]}'
    shop = f"class Shop(lpadp.MDP):\n    def heuristics(self): return {rules}\n"
    built = FILE.replace("lpadp.MDP(", "Shop(").replace("def model", shop + "def model")
    Path("mine.py").write_text(built)
    assert run("solve mine.py")["policy_value"]["mean"] == pytest.approx(cycle_cost(2))
    means = {each["name"]: each["mean"] for each in run("compare mine.py")["policies"]}
    expected = {"auto": cycle_cost(2), "Late": cycle_cost(5), "exact": cycle_cost(0)}
    assert means == pytest.approx(expected)
    assert run("compare mine.py late")["policies"][0]["name"] == "Late"


def test_a_plain_function_is_saved_as_a_table_within_a_stated_box(mine):
    run("solve mine.py --method threshold --out plan.npz")
    found = run("decide plan.npz --model mine.py --state 0 --state 4")["decisions"]
    assert [(each["action"], each["value"]) for each in found] == [("0", 0), ("1", 4)]
    plan = lpadp.load_solution("plan.npz", model := mine["model"]())
    with pytest.raises(lpadp.InputError, match=r"does not lead to \(9,\).*functions="):
        plan.policy([9])
    own = mine["threshold"](model, None, 0, None)
    plan = lpadp.load_solution("plan.npz", model, functions=[own.value, own.policy])
    assert plan.policy is own.policy
    with pytest.raises(lpadp.InputError, match="same results"):
        lpadp.load_solution("plan.npz", model, functions=[lambda states: states[:, 0] + 1])
