"""Policies written as CSV, from Python and from the command line."""

import csv
import json
from dataclasses import replace

import networkx
import numpy as np
import pytest
from typer.testing import CliRunner

import lpadp
from lpadp.cli import app
from lpadp.formats.decisions import write_columns

WRITTEN = {
    "NA": "NA",
    "007": "007",
    "-5": "-5",
    "+1.5e3": "+1.5e3",
    "'quoted": "'quoted",
    'a, "b"\nc': 'a, "b"\nc',
    "[bold]é": "[bold]é",
    "=A1": "'=A1",
    "-5-5": "'-5-5",
    "-inf": "'-inf",
    "+": "'+",
    "@home": "'@home",
}


def rows_of(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def solve(*arguments):
    return CliRunner().invoke(app, ["solve", *map(str, arguments)])


@pytest.fixture
def model_file(tmp_path):
    """State i can stay for i a step, by an action of its own name, or for more."""
    with open(tmp_path / "model.csv", "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["state", "action", "next_state", "probability", "cost"])
        for cost, (name, written) in enumerate(WRITTEN.items()):
            writer.writerows([[name, "dear", name, 1, 99], [written, name, name, 1, cost]])
    return tmp_path / "model.csv"


def test_names_survive_from_the_model_to_the_policy(model_file):
    out = model_file.with_name("policy.csv")
    result = solve(model_file, "--discount", 0.95, "--policy-out", out, "--json", "--method", "alp")
    assert json.loads(result.stdout)["status"] == "solved"
    header, *rows = rows_of(out)
    assert header == ["state", "action", "value"]
    assert [row[:2] for row in rows] == [[cell, cell] for cell in WRITTEN.values()]
    np.testing.assert_allclose([float(row[2]) for row in rows], 20 * np.arange(12), atol=1e-3)
    assert lpadp.load(model_file, discount=0.5).state_names == tuple(WRITTEN)


def test_a_horizon_adds_the_later_actions(tmp_path):
    # Investing pays 3 a step from then on, so it is worth it until the last step.
    P = np.array([[[1, 0], [0, 1]], [[0, 1], [0, 1]]])
    rewards, names = [[1, 0], [3, -np.inf]], ["spend", "invest"]
    model = lpadp.TabularMDP(P, rewards=rewards, first_axis="state", horizon=3, action_names=names)
    lpadp.write_policy(lpadp.solve_exact(model), tmp_path / "policy.csv")
    assert rows_of(tmp_path / "policy.csv")[:2] == [
        ["state", "action", "value", "action_at_1", "action_at_2"],
        ["0", "invest", "6.0", "invest", "spend"],
    ]


def test_a_finite_family_lists_its_states_as_vectors(tmp_path):
    out = tmp_path / "orders.csv"
    assert solve("lost-sales-2", "--no-heuristics", "--policy-out", out).exit_code == 0
    orders = {state: int(order) for state, order, _ in rows_of(out)[1:]}
    assert len(orders) == lpadp.load("lost-sales-2").state_count
    assert orders["(0, 0)"] > orders["(10, 8)"]


@pytest.mark.parametrize(
    ("instance", "out", "message"),
    [
        ("four-queue", "policy.csv", "infinitely many states"),
        ("lost-sales-10", "policy.csv", "too many to list"),
        ("model.csv", "model.csv", "would overwrite the input"),
        ("model.csv", "missing/policy.csv", "there is no folder"),
        ("model.csv", ".", "not an ordinary file"),
    ],
)
def test_what_cannot_be_written_is_refused_first(model_file, monkeypatch, instance, out, message):
    monkeypatch.chdir(model_file.parent)
    monkeypatch.setattr(lpadp, "solve", lambda *args, **keywords: pytest.fail("it began to solve"))
    before = model_file.read_bytes()
    result = solve(instance, "--discount", 0.9, "--policy-out", out)
    assert result.exit_code == 2
    assert message in result.stderr
    assert [path.read_bytes() for path in model_file.parent.iterdir()] == [before]


def test_a_column_of_mixed_cells_is_written_as_text_and_numbers(tmp_path):
    write_columns(
        [{"a": [None, "=A1"], "b": [float("nan"), None], "c": [1.5, None]}], tmp_path / "t"
    )
    assert (tmp_path / "t").read_text().splitlines() == ["a,b,c", ",,1.5", "'=A1,,"]


def test_a_familys_decision_of_one_part_is_written_by_name():
    solution = lpadp.solve_exact(lpadp.models.SysAdmin(networkx.path_graph(2), discount=0.9))
    assert lpadp.policy_table(solution)["action"] == solution.to_frame()["action"].tolist()
    assert lpadp.policy_table(solution)["action"][0].startswith("reboot")


def test_no_table_passes_off_one_draw_as_a_random_policy(model_file):
    solution = lpadp.solve_exact(lpadp.load(model_file, discount=0.5))
    with pytest.raises(lpadp.InputError, match="at random"):
        lpadp.policy_table(replace(solution, policy=lpadp.RandomPolicy(solution.model)))


def test_a_table_has_gaps_where_the_start_cannot_lead_to_a_state_in_time():
    def outcomes(state, fast, t):  # It waits a step and then climbs, with a prize for height 3.
        prize = 5.0 * (state[0] == 3)
        return [(1.0, state[0] + (1 + fast if t else 0), fast * (1 + t / 10) - prize)]

    solution = lpadp.solve_exact(lpadp.MDP(lambda state: [0, 1], outcomes, 0, horizon=4))
    table = lpadp.policy_table(solution)
    rows = {state: cells for state, *cells in zip(*table.values(), strict=True)}
    assert rows.keys() == set("01234")
    assert rows["0"] == ["0", pytest.approx(1.1 - 5), "1", None, None]
    assert rows["1"] == [None, None, None, "1", None]
    assert rows["2"] == [None, None, None, "0", "0"]
    assert [sorted(solution.to_frame(t=t)["x0"]) for t in (0, 2)] == [[0], [1, 2]]
