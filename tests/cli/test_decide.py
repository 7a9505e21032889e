import csv
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from saving_cases import ACTIONS, STATES, airline, table
from typer.testing import CliRunner

import lpadp
from lpadp.cli import app
from lpadp.formats.states import parse_state, read_states
from lpadp.mdp.lookahead import look_ahead
from lpadp.models.examples import ShortestPath

SCRIPT = """
import lpadp

def outcomes(state, action):
    return [(1.0, ((state[0] + action) % 3,), FEE * action + state[0])]

model = lpadp.MDP(lambda state: [0, 1], outcomes, (0,), discount=0.9)
"""


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def decided(*arguments):
    result = run("decide", *arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["decisions"]


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    path = tmp_path_factory.mktemp("decide") / "plan.npz"
    options = "--method", "alp", "--discount", 0.9, "--no-heuristics", "--precision", 0.5
    assert run("solve", "criss-cross-il", *options, "--out", path).exit_code == 0
    return path


@pytest.mark.parametrize("criterion", [{"discount": 0.9}, {"horizon": 2, "terminal": range(6)}])
def test_action_values_are_a_tables_q_values(criterion):
    model = table(**criterion)
    solution, t = lpadp.solve_exact(model), (model.horizon or 1) - 1
    later = np.arange(6) if model.horizon else solution.values
    wanted = -model.costs + model.discount * (model.transition_matrix @ later).reshape(6, 3)
    found = solution.action_values(STATES, t)
    assert found.values == pytest.approx(wanted[np.isfinite(wanted)])
    assert found.options[found.chosen, 0].tolist() == wanted.argmax(axis=1).tolist()
    frame = solution.to_frame(t=t)
    assert frame["state"].tolist() == STATES
    assert frame["action"].tolist() == [ACTIONS[a] for a in wanted.argmax(axis=1)]
    assert frame["value"].to_numpy() == pytest.approx(wanted.max(axis=1), rel=1e-5)


def test_each_part_is_valued_with_the_others_as_chosen(plan):
    solution = lpadp.load_solution(plan)
    model, states = solution.model, np.array([[3, 2, 1], [0, 4, 0]])
    found = solution.action_values(pd.DataFrame(states, columns=["q1", "q2", "q3"]).iloc[:, ::-1])
    whole = found.actions[found.rows]
    whole[np.arange(len(whole)), found.parts] = found.options[:, 0]
    ahead = look_ahead(model, solution.value, states[found.rows], 0.9, whole)
    assert found.values == pytest.approx(ahead.cost + 0.9 * (ahead.value + ahead.drift))
    row = pd.Series({"q3": 1, "q2": 2, "q1": 3})
    assert solution.action_values(row).states.tolist() == [[3, 2, 1]]
    assert np.bincount(found.rows).tolist() == [3 + 2, 3]
    assert list(found.to_frame()) == ["q1", "q2", "q3", "part", "action", "chosen", "value"]


def test_a_policy_that_draws_shows_its_probabilities():
    solution = lpadp.solve_exact(table(), constraints=lpadp.CostBudget(np.eye(6, 3) + 0.2, 2.5))
    found, wanted = solution.action_values(range(6)), solution.action_probabilities(range(6))
    assert np.array_equal(found.probabilities, wanted[found.rows, found.options[:, 0]])


def test_learners_show_the_figures_that_they_decide_by():
    learned = lpadp.solve(table(), "q-learning", iterations=1)
    assert learned.action_values([0]).values == pytest.approx(learned.value.factors([0])[1])
    model = ShortestPath()
    found = lpadp.solve(model, iterations=2).action_values(model.start)
    assert found.values[found.chosen] == pytest.approx(found.state_values)
    assert found.values.min() == pytest.approx(found.state_values[0])


def test_a_state_in_any_spelling(plan):
    spellings = "3,2,1", "(3, 2, 1)", "3 2 1", "Q3=1, q1=3, q2=2"
    first, *others = decided(plan, *(f"--state={text}" for text in spellings))
    assert others == [first] * 3 and first["state"] == {"q1": 3, "q2": 2, "q3": 1}
    served = lpadp.load_solution(plan).policy([3, 2, 1])[0]
    assert list(first["action"].values()) == [["q1", "q2", "q3", "idle"][q] for q in served]
    shown = run("decide", plan, "--state", "3,2,1").stdout
    assert all(f"{option['value']:.8g}" in shown for option in first["options"])


def test_states_as_a_spreadsheet_saves_them(plan, tmp_path):
    (path := tmp_path / "in.csv").write_bytes(
        b"\xef\xbb\xbfMonday;;;\r\nQ3;note;q1;Q2\r\n1;x;3;2,0\r\n;;;\r\n0;y;0;4\r\n"
    )
    assert decided(plan, "--states", path) == decided(plan, "--state=3,2,1", "--state=0,4,0")


def test_awkward_names_survive_and_never_run(tmp_path):
    lpadp.solve_exact(table()).save(plan := tmp_path / "plan.npz")
    (path := tmp_path / "in.csv").write_text('State\n\'=A1\nNA\n007\n"b, c"\n')
    out = tmp_path / "out.csv"
    assert run("decide", plan, "--states", path, "--out", out).exit_code == 0
    rows = list(csv.DictReader(out.read_text().splitlines()))
    assert [row["state"] for row in rows if row["chosen"] == "True"] == [
        "'=A1",
        "NA",
        "007",
        "b, c",
    ]
    assert [row["action"] for row in rows[:3]] == ["keep", "'-fix", "sell"]
    assert decided(plan, "--state", "=A1")[0]["state"] == "=A1"


def test_each_row_may_have_its_own_time(tmp_path):
    (solution := lpadp.solve(airline(), "exact")).save(plan := tmp_path / "plan.npz")
    (path := tmp_path / "in.csv").write_text("t,leg_0,leg_1\n7,1,1\n0,1,1\n7,2,0\n")
    found = decided(plan, "--states", path, "--brief")
    for record, (t, *state) in zip(found, [(7, 1, 1), (0, 1, 1), (7, 2, 0)], strict=True):
        assert (record["t"], record["value"]) == (t, solution.value(state, t)[0])
        accepted = [name == "accept" for name in record["action"].values()]
        assert accepted == solution.policy(state, t)[0].tolist()
    assert found[0] == decided(plan, "--state", "1,1", "--t", 7, "--brief")[0] != found[1]


def test_a_model_in_a_script(tmp_path):
    (script := tmp_path / "mine.py").write_text(SCRIPT.replace("FEE", "0.5"))
    plan = tmp_path / "plan.npz"
    assert run("solve", script, "--out", plan).exit_code == 0
    assert decided(plan, "--model", script, "--state", "2")[0]["action"] == "1"
    assert "--model FILE" in run("decide", plan, "--state", "2").stderr
    script.write_text(SCRIPT.replace("FEE", "0.75"))
    assert "0.75, not 0.5" in run("decide", plan, "--model", script, "--state", "2").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either --state or --states"),
        (["--state", "1,2"], "3 numbers (q1, q2, q3), not 2"),
        (["--state", "q1=1,q2=1"], "q3 is missing"),
        (["--state", "q1=1,q2=1,q4=1"], "no 'q4'"),
        (["--state", "1,2,-3"], "not a state"),
        (["--state", "1,2,2.5"], "must be integers"),
        (["--state", "1,2,x"], "must be a number"),
        (["--states", "bad.csv"], "bad.csv: line 3: (1, -2, 3) is not a state"),
        (["--states", "none.csv"], "No such file"),
        (["--states", "bad.csv", "--out", "./bad.csv"], "would overwrite the input"),
    ],
)
def test_bad_input_is_named(plan, arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.csv").write_text("q1,q2,q3\n1,2,3\n1,-2,3\n1,2,3\n")
    result = run("decide", plan, *arguments)
    assert result.exit_code == 2 and message in result.stderr


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(text=st.text("0123456789,;=q\n\r\"' .-e(\x00", max_size=24))
def test_any_text_gives_states_or_a_message(plan, text):
    model, path = lpadp.load("criss-cross-il"), plan.with_name("any.csv")
    path.write_text("q1,q2,q3\n" + text, newline="")
    for read in (lambda: parse_state(model, text), lambda: read_states(path, model)[0]):
        try:
            states = read()
        except lpadp.InputError:
            continue
        assert states.shape[1] == 3 and states.min() >= 0


def test_outputs_are_checked_before_the_solve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lpadp, "solve", None)
    lpadp.save_model(table(), "m.npz")
    for options, message in [
        (["--out", "m.npz"], "overwrite the input"),
        (["--out", "a", "--policy-out", "./a"], "overwrite the file of --out"),
        (["--out", "no/a"], "no folder"),
    ]:
        assert message in run("solve", "m.npz", *options).stderr


def test_the_solution_is_on_disk_before_evaluation_is_interrupted(tmp_path, monkeypatch):
    def interrupt(*arguments, **keywords):
        raise KeyboardInterrupt

    monkeypatch.setattr(lpadp, "compare", interrupt)
    lpadp.save_model(table(), tmp_path / "m.npz")
    run("solve", tmp_path / "m.npz", "--out", tmp_path / "plan")
    wanted = lpadp.solve_exact(table()).values
    assert lpadp.load_solution(tmp_path / "plan").values == pytest.approx(wanted)


def test_batches_of_states_keep_their_order(tmp_path, monkeypatch):
    plan, asked, out = tmp_path / "plan.npz", tmp_path / "states.csv", tmp_path / "out.csv"
    lpadp.solve_exact(table(horizon=3)).save(plan)
    pd.DataFrame({"state": STATES * 2, "t": [2, 0, 1, 1] * 3}).to_csv(asked, index=False)

    def answers():
        records = decided(plan, "--states", asked, "--out", out)
        return records, out.read_text(), run("decide", plan, "--states", asked).stdout

    at_once = answers()
    assert [record["t"] for record in at_once[0]] == [2, 0, 1, 1] * 3
    monkeypatch.setattr("lpadp.cli.commands._STATES_AT_ONCE", 5)
    assert answers() == at_once
