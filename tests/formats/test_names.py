"""Names that look like numbers, formulas or markup, from a file to every output."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

import lpadp
from lpadp.cli import app
from lpadp.formats.sheet import read_name
from lpadp.formats.states import parse_state, read_states

NAMES = ["NA", "007", "=A1", "[bold]", "1e5", "TRUE", "[/x]", ":smile:", "-1", "@a"]


@pytest.fixture
def table(tmp_path, monkeypatch):
    """A ring. In each state the action of that name moves on, and "idle" pays for ever."""
    monkeypatch.chdir(tmp_path)
    rows = [["state", "action", "next_state", "probability", "cost"]]
    for name, after in zip(NAMES, [*NAMES[1:], NAMES[0]], strict=True):
        rows += [[name, name, after, 1, 1], [name, "idle", name, 1, 2]]
    with open("ring.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return tmp_path / "ring.csv"


def run(*words):
    return CliRunner().invoke(app, words)


def test_names_reach_the_policy_file_and_an_archive(table):
    assert run("solve", "ring.csv", "--discount=0.9", "--policy-out=p.csv").exit_code == 0
    with open("p.csv", newline="") as file:
        states, actions, _ = zip(*list(csv.reader(file))[1:], strict=True)
    assert states == actions == tuple("'" * (name in ("=A1", "@a")) + name for name in NAMES)
    assert list(map(read_name, states)) == NAMES
    lpadp.save_model(lpadp.load(table, discount=0.9), "ring.npz")
    assert lpadp.policy_table(lpadp.solve(lpadp.load("ring.npz")))["action"] == NAMES


def test_names_reach_a_validation(table, monkeypatch):
    def idling(model, *_, **__):
        idle = model.action_names.index("idle")
        solution = lpadp.solve_exact(model)
        return replace(solution, policy=lambda states, t=0: np.full(len(states), idle))

    monkeypatch.setattr(lpadp, "solve", idling)
    words = "validate", "ring.csv", "--discount=0.9"
    mistakes = json.loads(run(*words, "--json").stdout)["mistakes"]
    assert {(m["state"], m["best_action"]) for m in mistakes} == {(name, name) for name in NAMES}
    shown = [line.split()[:3] for line in run(*words).stdout.splitlines()]
    assert [name for name in NAMES if [name, "idle", name] not in shown] == []


@pytest.mark.parametrize("name", NAMES)
def test_a_name_reaches_an_error_message(table, name):
    table.write_text(table.read_text().replace(f"{name},idle,{name},1,", f"{name},idle,{name},.5,"))
    result = run("solve", "ring.csv", "--discount=0.9")
    assert result.exit_code == 2
    assert f"state {name!r}, action 'idle'" in result.stderr


def test_a_saved_solution_is_not_taken_for_a_model(table):
    lpadp.solve(lpadp.load(table, discount=0.9)).save("plan.npz")
    with pytest.raises(lpadp.InputError, match="load_solution"):
        lpadp.load("plan.npz")


class Farm(lpadp.MDP):
    def level_names(self, coordinate):
        return ("dry", "wet", "7") if coordinate == 0 else None


def test_a_model_that_names_the_levels_of_one_coordinate_is_read_and_shown_by_them(tmp_path):
    def outcomes(state, action):
        return [(1 / 3, (weather, min(state[1] + action, 2)), -state[1]) for weather in range(3)]

    names = ["weather", "crop"]
    model = Farm(lambda state: [0, 1], outcomes, (0, 0), discount=0.5, coordinate_names=names)
    solution = lpadp.solve_exact(model)
    frame = solution.to_frame([[1, 2], [2, 0]])
    assert frame[names].to_numpy().tolist() == [["wet", 2], ["7", 0]]
    assert solution.to_frame(frame).equals(frame)
    frame.to_csv(tmp_path / "states.csv")
    assert read_states(tmp_path / "states.csv", model)[0].tolist() == [[1, 2], [2, 0]]
    assert parse_state(model, "crop=1, weather= wet").tolist() == [[1, 1]]
    with pytest.raises(lpadp.InputError, match=r"no weather is named 'wett'.*'wet'"):
        parse_state(model, "wett,1")
