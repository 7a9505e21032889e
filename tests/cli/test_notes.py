"""What a reader must know about a solution reaches every command's output."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import lpadp
from lpadp.cli import app

NOTE = "the policy may not keep the budget"


@pytest.fixture
def noted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = lpadp.TabularMDP([[[1.0], [1.0]]], [[1.0, 2.0]], discount=0.5)
    solution = replace(lpadp.solve_exact(model), notes=(NOTE,))
    lpadp.save_model(model, "model.npz")
    solution.save("plan.npz")
    return solution


def run(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def test_decide_gives_a_saved_plans_notes_first(noted):
    assert run("decide plan.npz --state 0").stdout.startswith(NOTE)
    assert json.loads(run("decide plan.npz --state 0 --json").stdout)["notes"] == [NOTE]
    assert NOTE in run("decide plan.npz --state 0 --out actions.csv").stderr


def test_validate_gives_the_solutions_notes_before_its_own(noted, monkeypatch):
    monkeypatch.setattr(lpadp, "solve", lambda *arguments, **options: noted)
    assert json.loads(run("validate model.npz --json").stdout)["notes"][0] == NOTE
