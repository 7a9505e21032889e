import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import lpadp
from lpadp.cli import app


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_solve_prints_one_json_object_with_the_fixed_keys():
    result = run("solve", "criss-cross-il", "--method", "alp", "--json")
    data = json.loads(result.stdout)
    assert {"status", "method", "objective", "bound", "policy_value", "seconds"} <= data.keys()
    assert data["policy_value"]["mean"] == pytest.approx(0.671, rel=0.03)
    assert {"alp", "fifo", "c-mu"} <= {policy["name"] for policy in data["policies"]}
    assert "Simulating" in result.stderr


def test_solve_prints_the_cost_the_bound_and_the_gap():
    text = run("solve", "single-queue", "--method", "alp").stdout
    assert "proved bound" in text
    assert "gap" in text


def test_compare_takes_heuristics_and_priorities():
    result = run("compare", "criss-cross-bm", "FIFO", "priority:q3,q1,q2", "--json")
    policies = json.loads(result.stdout)["policies"]
    assert [policy["name"] for policy in policies] == ["fifo", "priority:q3,q1,q2"]
    assert policies[1]["worse_than_best_by"]["mean"] > 0


def test_an_unstable_policy_is_null_and_names_stay_text(tmp_path):
    rates = [10, 1.6, 10, 1.6]
    path = tmp_path / "[red]x.toml"
    path.write_text(
        'model = "queueing-network"\n'
        + "".join(
            f'[[queues]]\nname = "q{i}"\nserver = "{"ABBA"[i]}"\nservice_rate = {rates[i]}\n'
            + f'arrival_rate = 1\nnext = "q{i + 1}"\n' * (i % 2 == 0)
            for i in range(4)
        )
    )
    (policy,) = json.loads(run("compare", path, "last-buffer-first", "--json").stdout)["policies"]
    assert (policy["mean"], policy["stable"]) == (None, False)
    text = run("compare", path, "last-buffer-first").stdout
    assert "[red]x" in text
    assert "unstable" in text


def test_every_listed_instance_loads():
    names = [line.split()[0] for line in run("list").stdout.splitlines()]
    assert {"four-queue", "eight-queue", "single-queue", "reentrant-21"} <= set(names)
    assert [lpadp.load(name).name for name in names] == names


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["solve", "four-queues"], "did you mean 'four-queue'"),
        (["solve", "missing.toml"], "no such file"),
        (["solve", "four-queue", "--method", "apl"], "did you mean 'alp'"),
        (["solve", "four-queue", "--discount", "2"], "between 0 and 1"),
        (["solve", "four-queue", "--time-limit", "-1"], "time_limit"),
        (["solve", "four-queue", "--seed", "-1"], "seed"),
        (["compare", "four-queue", "priority:q1"], "each of the 4 queues"),
        (["compare", "four-queue", "lifo"], "did you mean 'fifo'"),
    ],
)
def test_bad_input_exits_with_2(arguments, message):
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_failed_solve_exits_with_1(monkeypatch):
    def fail(*arguments, **options):
        raise lpadp.SolveError("no luck")

    monkeypatch.setattr("lpadp.solve", fail)
    result = run("solve", "four-queue")
    assert result.exit_code == 1
    assert "no luck" in result.stderr


@pytest.mark.parametrize("argument", ["--help", "list"])
def test_light_commands_import_nothing_heavy(argument):
    script = f"""import sys; from lpadp.cli import app
app([{argument!r}], standalone_mode=False)
print("heavy:", sorted({{"numba", "pyomo", "numpy"}} & sys.modules.keys()))"""
    assert python("-c", script).endswith("heavy: []\n")


def test_a_second_run_compiles_nothing(tmp_path):
    table = tmp_path / "table.csv"
    table.write_text("state,action,next_state,probability,cost\na,go,b,1,1\nb,go,a,1,2\n")
    script = f"""from numba.core import event; from lpadp.cli import app
with event.install_recorder("numba:compile") as recorder:
    app(["solve", "criss-cross-il", "--method", "alp"], standalone_mode=False)
    app(["solve", {str(table)!r}, "--discount", "0.9"], standalone_mode=False)
print("compiled:", len(recorder.buffer))"""
    python("-c", script)
    assert python("-c", script).endswith("compiled: 0\n")
