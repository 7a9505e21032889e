import json
import subprocess
import sys
from pathlib import Path

import cloudpickle
import pytest
from typer.testing import CliRunner

import lpadp
from lpadp.cli import app

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))
HEAD = """import lpadp
def actions(state): return [0]
def outcomes(state, action): return [(1.0, (1 - state[0],), 3.0)]
"""
MDP = "lpadp.MDP(actions, outcomes, (0,), discount=0.5)"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def written(text, name="mine.py"):
    Path(name).write_text(text, encoding="utf-8")
    return name


def value(model):
    return lpadp.solve_exact(model).value([[0]])[0]


@pytest.mark.parametrize(
    ("body", "suffix"),
    [
        (f"other = {MDP}.with_criterion(0.9)\nmodel = {MDP}", ""),
        (f"def model(size=3): return {MDP}", ""),
        (f"shop = same = {MDP}", ""),
        (f"def shop(size=3): return {MDP}\ndef main(): lpadp.MDP(1 / 0)", ""),
        (f"model = {MDP}.with_criterion(0.9)\nshop = {MDP}", ":shop"),
        (f"def a(): return lpadp.MDP()\ndef b(): return {MDP}", ":b"),
        (f"model = {MDP}\nif __name__ == '__main__': 1 / 0", ""),
        (f"import argparse\nargparse.ArgumentParser().parse_args()\nmodel = {MDP}", ""),
    ],
)
def test_the_model_is_found(body, suffix):
    model = lpadp.load(written(HEAD + body) + suffix)
    assert (model.name, value(model)) == ("mine", pytest.approx(6))


def test_keywords_override_the_criterion():
    name = written(f"{HEAD}model = {MDP}")
    assert value(lpadp.load(name, discount=0.75)) == pytest.approx(12)
    assert value(lpadp.load(name, horizon=2)) == pytest.approx(4.5)
    assert lpadp.solve_exact(lpadp.load(name, criterion="average")).gain == pytest.approx(3)


@pytest.mark.parametrize("name", ["mine.toml", "mine.txt", "mine.py.csv", "mine", "mine.pyc"])
def test_no_other_file_is_run(name):
    with pytest.raises(lpadp.InputError):
        lpadp.load(written(f"open('ran', 'w').close()\n{HEAD}model = {MDP}", name))
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("", "defines no model"),
        (f"a = {MDP}\nb = {MDP}", "as in mine.py:a"),
        (f"def model(size): return {MDP}", "'size'; give it a default"),
        ("def model(): pass", "returned a NoneType"),
        ("model = (", "mine.py, line 4"),
        ("\nopen('missing.csv')", "'missing.csv' (mine.py, line 5)"),
        ("raise SystemExit(0)", "mine.py, line 4"),
        ("model = lpadp.MDP(actions, outcomes, (0,), discount=7)", "not 7 (mine.py, line 4)"),
        (f"def outcomes(s, a):\n  return [(1, (1,), 1 / (1 - s[0]))]\nmodel = {MDP}", "py, line 5"),
        (f"def outcomes(s, a):\n  raise SystemExit\nmodel = {MDP}", "mine.py, line 5"),
        (
            "def lazy(s):\n  yield s[3]\nmodel = lpadp.Simulator(lazy, outcomes, 0, horizon=2)",
            "mine.py, line 5",
        ),
    ],
)
def test_a_fault_in_the_file_is_a_message_with_its_line(body, message):
    result = CliRunner().invoke(app, ["solve", written(HEAD + body)], catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_prints_stay_out_of_the_json():
    body = f"def actions(state): return print('asked') or [0]\nprint('hello')\nmodel = {MDP}"
    result = CliRunner().invoke(app, ["solve", written(HEAD + body), "--json"])
    assert json.loads(result.stdout)["status"] == "solved"
    assert "hello" in result.stderr


def test_an_edited_sibling_is_read_afresh():
    name = written(f"{HEAD}import rates\nmodel = {MDP}.with_criterion(rates.DISCOUNT)")
    for discount in (0.25, 0.75):
        written(f"DISCOUNT = {discount}", "rates.py")
        assert lpadp.load(name).discount == discount


def test_an_error_in_compiled_code_has_its_state():
    name = written(f"""import lpadp, numba
actions = numba.njit(lambda state: [0])
@numba.njit(cache=True)
def outcomes(state, action):
    return [(1.0, (1,), 1 / (1 - state[0]))]
model = {MDP}""")
    result = CliRunner().invoke(app, ["solve", name], catch_exceptions=False)
    assert result.exit_code == 2
    assert "state (1,), action 0: ZeroDivisionError" in result.stderr
    assert [path.name for path in Path().iterdir()] == [name]


def test_the_functions_run_where_the_files_are_missing():
    written("import numba\n@numba.njit\ndef double(x): return 2 * x\nBASE = 10", "costs.py")
    name = written(f"""from __future__ import annotations
import dataclasses, lpadp, costs
@dataclasses.dataclass
class Price:
    each: int = 4
def actions(state): return [0]
def outcomes(state, action): return [(1.0, state, costs.BASE + costs.double(Price().each))]
model = {MDP}
model.step = outcomes""")
    parcel = cloudpickle.dumps(lpadp.load(name).step)
    Path(name).unlink()
    Path("costs.py").unlink()
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)((0,), 0))"
    done = subprocess.run([sys.executable, "-c", script], input=parcel, capture_output=True)
    assert done.stdout.strip() == b"[(1.0, (0,), 18)]", done.stderr.decode()


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_load_and_are_short(path):
    assert lpadp.load(path).name in ("hotel", "workshop")
    assert len(path.read_text().splitlines()) < 40
