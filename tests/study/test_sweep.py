import csv
import dataclasses
import importlib
import json
import math
import multiprocessing
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from cluster_cases import killing_a_worker, local_cluster
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from sweep_cases import STEADY, means
from typer.testing import CliRunner

import lpadp
from lpadp.cli import app
from lpadp.mdp.digest import model_digest
from lpadp.report.sweeps import plot_sweep
from lpadp.study.sweeps.store import SweepStore
from lpadp.study.sweeps.sweep import grid

SAMPLE = Path(__file__).parent / "samples" / "version-1.sweep.jsonl"
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)
ONE_QUEUE = """model = "queueing-network"
[[queues]]
name = "q1"
server = "A"
arrival_rate = 0.5
service_rate = 1.0
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("steady.py").write_text(STEADY)
    Path("queue.toml").write_text(ONE_QUEUE)


def run(*arguments):
    return CliRunner().invoke(app, ["sweep", *arguments], catch_exceptions=False)


def timeless(sweep):
    return [dataclasses.replace(point, seconds=None) for point in sweep]


def test_a_grid_matches_the_formula_for_a_finite_queue():
    result = lpadp.sweep("queue.toml", {"queues.*.capacity": "2:3", "queues.q1.arrival_rate": [2]})
    # With idling allowed and no price on lost jobs, serving is still best.
    lengths = [np.average(range(size + 1), weights=2 ** np.arange(size + 1)) for size in (2, 3)]
    assert means(result) == pytest.approx(lengths)
    assert [point.policy_value.half_width for point in result] == [0, 0]
    assert list(result.to_frame()["queues.*.capacity"]) == [2, 3]


def test_points_share_their_random_numbers_and_equal_a_lone_solve():
    result = lpadp.sweep("criss-cross-il", {"queues.*.holding_cost": [1, 2]}, method="alp", seed=3)
    model = lpadp.load("criss-cross-il")
    alone = lpadp.evaluate(model, lpadp.solve(model, "alp", seed=3).policy, seed=3)
    assert alone.half_width > 0
    assert means(result) == pytest.approx([alone.mean, 2 * alone.mean], rel=1e-9)


def test_tables_and_finished_models_vary_their_criterion():
    Path("t.csv").write_text("state,action,next_state,probability,cost\na,go,b,1,3\nb,go,a,1,3\n")
    assert means(lpadp.sweep("t.csv", {"discount": [0.5, 0.75]})) == pytest.approx([6, 12])
    table = lpadp.load("t.csv", criterion="average")
    assert means(lpadp.sweep(table, {"horizon": "1:3"})) == pytest.approx([3, 6, 9])


def test_discounted_points_with_steps_of_different_lengths_say_so():
    vary = {"queues.q1.service_rate": [1, 2], "queues.q1.capacity": [3]}
    assert "clock_rate = 2.5" in lpadp.sweep("queue.toml", vary, discount=0.9).notes[0]
    assert not lpadp.sweep("queue.toml", vary | {"clock_rate": [2.5]}, discount=0.9).notes


def test_a_bad_point_is_a_row():
    result = lpadp.sweep("queue.toml", {"queues.q1.arrival_rate": [-1, 2, 0.5]})
    assert [point.status for point in result] == ["invalid", "unstable", "truncated"]
    assert "load of 2" in result[1].message
    assert result[2].policy_value.mean == pytest.approx(1, rel=0.03)

    def fragile(stock):
        def outcomes(state, action):
            return [(1.0, (1,), 1 / (stock - state[0]))]

        return lpadp.MDP(lambda state: [0], outcomes, (0,), discount=0.5)

    broken, sound = lpadp.sweep(fragile, {"stock": [1, 2]})
    assert "ZeroDivisionError" in broken.message
    assert "test_sweep.py, line" in broken.message
    assert sound.status == "solved"


def test_a_failed_point_is_tried_again(monkeypatch):
    def fail(*arguments, **options):
        raise lpadp.SolveError("no luck")

    with monkeypatch.context() as patch:
        patch.setattr("lpadp.study.sweeps.points.solve", fail)
        result = run("steady.py", "--vary", "cost=1")
    assert (result.exit_code, "no luck" in result.stdout) == (1, True)
    assert run("steady.py", "--vary", "cost=1").exit_code == 0


@pytest.mark.parametrize("error", ["MemoryError", "OSError(24, 'Too many open files')"])
@pytest.mark.parametrize("place", ["    def outcomes", "        return [("])
def test_one_point_that_lacks_resources_fails_the_command(monkeypatch, error, place):
    indent = place[: -len(place.lstrip())]
    fails = f"{indent}if cost == 2 and os.getenv('SHORT'): raise {error}\n{place}"
    Path("steady.py").write_text("import os\n" + STEADY.replace(place, fails))
    for short, code, status, reused in ("yes", 1, "failed", 0), ("", 0, "solved", 1):
        monkeypatch.setenv("SHORT", short)
        result = run("steady.py", "--vary", "cost=1,2", "--json")
        data = json.loads(result.stdout)
        assert (result.exit_code, data["reused"]) == (code, reused)
        assert [point["status"] for point in data["points"]] == ["solved", status]


def test_a_refuted_bound_is_withheld_and_a_truncated_point_is_shown_and_kept(monkeypatch):
    def solve(*arguments, **options):
        solution = lpadp.solve(*arguments, **options)
        return dataclasses.replace(solution, status="truncated", bound=9.0)

    monkeypatch.setattr("lpadp.study.sweeps.points.solve", solve)
    result = run("steady.py", "--vary", "cost=1")
    assert (result.exit_code, "(truncated)" in result.stdout) == (0, True)
    again = lpadp.sweep("steady.py", {"cost": [1]}, store="steady.sweep.jsonl")
    assert (again.reused, again[0].bound, "(truncated)" in repr(again)) == (1, None, True)
    assert means(again) == pytest.approx([2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lost-sales-2 --vary penality=1", "did you mean 'penalty'"),
        ("lost-sales-2 --vary mean=1", "did you mean 'demand.mean'"),
        ("steady.py --vary cots=1", "did you mean 'cost'"),
        ("steady.py --vary cost=1 --method exakt", "did you mean 'exact'"),
        ("steady.py --vary cost", "KEY=VALUES"),
        ("steady.py --vary cost=1 --vary cost=2", "twice"),
        ("steady.py --vary cost=0,05", "decimal points"),
        ("steady.py --vary cost=0,1,0,2", "decimal points"),
        ("steady.py --vary cost=0:1:1e-30", "limit of 10,000"),
        ("steady.py --vary cost=1:999 --vary scale=1:999", "998,001 points"),
        ("steady.py --vary discount=0.5 --discount 0.9", "both fixed"),
        ("steady.py:model --vary cost=1 --out steady.py", "would overwrite"),
        ("steady.py --vary cost=1 --store queue.toml", "does not begin as a sweep's file"),
        ("steady.py --vary cost=1 --plot a.doc", ".png"),
        ("steady.py --vary cost=1 --out no/a.csv", "no folder"),
    ],
)
def test_bad_input_is_refused_before_any_solve(arguments, message):
    result = run(*arguments.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert {path.name: path.read_text() for path in Path().iterdir()} == {
        "steady.py": STEADY,
        "queue.toml": ONE_QUEUE,
    }


@SEEDED
@given(st.integers(-50, 50), st.integers(0, 20), st.integers(-30, 30).filter(bool))
def test_a_range_gives_the_numbers_that_one_would_type(first, count, step):
    whole = [first + step * place for place in range(count + 1)]
    values = [point["x"] for point in grid({"x": f"{first}:{whole[-1]}:{step}"})]
    assert (values, set(map(type, values))) == (whole, {int})
    text = f"{first / 100}:{whole[-1] / 100}:{step / 100}"
    assert [point["x"] for point in grid({"x": text})] == [each / 100 for each in whole]


@SEEDED
@given(st.lists(st.sampled_from([*"0159.,:;-e_ %٣", "nan", "inf", "true", "9" * 400]), max_size=7))
def test_any_text_gives_its_own_numbers_or_a_message(pieces):
    text = "".join(pieces)
    try:
        values = [point["x"] for point in grid({"x": text})]
    except lpadp.InputError:
        return
    assert all(map(math.isfinite, values))
    if ":" in text:
        first, last = map(float, text.split(":")[:2])
        assert values[0] == first
        assert min(first, last) <= values[-1] <= max(first, last)
    else:
        assert values == list(map(float, text.split(",")))


def test_the_outputs_keep_names_as_text():
    Path("queue.toml").write_text(ONE_QUEUE.replace("q1", "<b>$_{$") + "capacity = 2\n")
    Path("=odd.py").write_text(STEADY.replace("cost=1", "mean=1").replace("* cost", "* 1 / mean"))
    files = ["--out", "a.csv", "--plot", "a.svg", "--report", "a.html"]
    result = run("queue.toml", "--vary", "queues.<b>$_{$.capacity=0,1", "--heuristics", *files)
    assert "invalid" in result.stdout
    assert "<b>" not in Path("a.html").read_text() + Path("a.svg").read_text()
    odd = lpadp.sweep("=odd.py", {"mean": [-2]})
    point = dataclasses.replace(odd[0], message="=A1")
    dataclasses.replace(odd, points=(point,)).to_csv("a.csv")
    (row,) = csv.DictReader(Path("a.csv").read_text().splitlines())
    assert (row["varied_mean"], row["message"]) == ("-2", "'=A1")
    assert float(row["mean"]) == pytest.approx(-1, rel=0.01)


def test_the_plot_has_a_line_and_a_bound_for_each_value_of_the_other_key():
    result = lpadp.sweep("steady.py", {"scale": [1, 10], "cost": [3, 1, 2]})
    ax = plot_sweep(result, Figure().add_subplot())
    assert ax.get_xlabel() == "cost"
    drawn = np.array([container[0].get_ydata() for container in ax.containers], float)
    assert drawn == pytest.approx(np.outer([1, 1, 10, 10], [2, 4, 6]), rel=0.01)


def test_more_values_reuse_the_stored_points():
    first = lpadp.sweep("steady.py", {"cost": [1, 2]}, store="s")
    Path("steady.py").write_text(f"# A comment changes nothing.\n{STEADY}")
    second = lpadp.sweep("steady.py", {"cost": [3, 2.0, 1]}, store="s")
    assert (second.reused, second[2], second.notes) == (2, first[0], ())
    assert means(second) == pytest.approx([6, 4, 2], rel=0.01)
    assert lpadp.sweep("steady.py", {"cost": [1]}, store="s", resume=False).reused == 0


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"method": "exact"}, {"time_limit": 99}, {"precision": 0.02}]
)
def test_other_settings_are_noticed_and_the_old_points_kept(change):
    lpadp.sweep("steady.py", {"cost": [1]}, store="s")
    other = lpadp.sweep("steady.py", {"cost": [1]}, store="s", **change)
    assert other.reused == 0
    assert f"another {next(iter(change)).replace('_', ' ')}" in other.notes[0]
    assert lpadp.sweep("steady.py", {"cost": [1]}, store="s").reused == 1


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [("steady.py", "* cost", "* 2 * cost"), ("rates.py", "* 1", "* 2"), ("rate.txt", "1", "2")],
)
def test_a_change_in_the_source_a_sibling_or_its_data_is_noticed(file, old, new):
    Path("rate.txt").write_text("1")
    Path("rates.py").write_text(
        "import pathlib\nRATE = float(pathlib.Path('rate.txt').read_text())\n"
        "class Tariff:\n    def rate(self): return RATE * 1\n"
    )
    Path("steady.py").write_text(
        "import rates\n" + STEADY.replace("scale *", "rates.Tariff().rate() *")
    )
    assert [lpadp.sweep("steady.py", {"cost": [1]}, store="s").reused for _ in "ab"] == [0, 1]
    Path(file).write_text(Path(file).read_text().replace(old, new))
    result = lpadp.sweep("steady.py", {"cost": [1]}, store="s")
    assert means(result) == pytest.approx([4], rel=0.01)
    assert "another model" in result.notes[0]


SCALED = """import functools
class Scaled:
    def __init__(self, function, by):
        functools.update_wrapper(self, function)
        self.by = by
rate = Scaled(lambda: 1, NUMBER)"""
JITCLASS = """import numba
@numba.experimental.jitclass([("by", numba.int64)])
class Rate:
    def __init__(self, by):
        self.by = by
rate = Rate(NUMBER)"""


@pytest.mark.parametrize(
    "setup",
    [
        "from scipy.stats import poisson\nrate = poisson(NUMBER)",
        "from numba import int64\nrate = int64, NUMBER",
        SCALED,
        JITCLASS,
    ],
    ids=["scipy", "numba type", "decorator", "jitclass"],
)
def test_a_digest_follows_the_objects_that_a_model_refers_to(setup):
    def digest(number):
        script = STEADY.replace("scale *", "bool(rate) *")
        Path("steady.py").write_text(f"{setup}\n{script}".replace("NUMBER", str(number)))
        np.random.seed()  # noqa: NPY002  (as in a new process)
        return model_digest(lpadp.load("steady.py"))

    assert digest(1) == digest(1) != digest(2)


def test_a_change_in_a_module_that_is_imported_late_is_noticed(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("steady.py").write_text(
        STEADY.replace("        return", "        import late\n        return")
    )
    digests = set()
    for rate in 1, 2, 2:
        Path("late.py").write_text(f"RATE = {rate}")
        importlib.invalidate_caches()
        digests.add(model_digest(lpadp.load("steady.py")))
        del sys.modules["late"]  # As in a new process.
    assert len(digests) == 2


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("criss-cross-il", "queues.q2.service_rate"),
        ("single-queue", "service_costs.2"),
        ("lost-sales-2", "demand.mean"),
        ("airline", "itineraries.30.fare"),
        ("sysadmin-ring-10", "reboot_cost"),
        ("steady.py", "cost"),
    ],
)
def test_a_digest_depends_on_the_numbers_and_not_on_use(name, key):
    used, same, other = (lpadp.load(name, changes={key: value}) for value in (3, 3, 4))
    used.heuristics()
    with used.dynamics():
        pass
    assert model_digest(used) == model_digest(same) != model_digest(other)


def test_ctrl_c_returns_the_finished_points_and_stores_no_other():
    def interrupt(progress):
        if progress.phase == "Solving cost = 2":
            raise KeyboardInterrupt

    result = lpadp.sweep("steady.py", {"cost": "1:3"}, store="s", progress=interrupt)
    assert (result.status, len(result)) == ("interrupted", 1)
    assert lpadp.sweep("steady.py", {"cost": "1:3"}, store="s").reused == 1


def test_a_killed_sweep_resumes():
    waits = """    if cost == 3 and os.environ.get("WAIT"):
        print("waiting", flush=True)
        time.sleep(600)
    def outcomes"""
    Path("steady.py").write_text("import os, time\n" + STEADY.replace("    def outcomes", waits))
    arguments = ["steady.py", "--vary", "cost=1:4", "--json"]
    command = ["env", "WAIT=1", sys.executable, "-m", "lpadp", "sweep", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert "waiting\n" in process.stderr
        process.kill()
    assert process.returncode == -signal.SIGKILL
    with open("steady.sweep.jsonl", "a") as file:
        file.write('{"point": {"val')  # As a kill in mid-write would leave it.
    data = json.loads(run(*arguments).stdout)
    assert (data["reused"], data["status"]) == (2, "finished")
    found = [point["policy_value"]["mean"] for point in data["points"]]
    assert found == pytest.approx([2, 4, 6, 8], rel=0.01)
    assert json.loads(run(*arguments).stdout)["reused"] == 4


def test_the_stored_sample_of_version_1_is_read():
    store = SweepStore(shutil.copy(SAMPLE, "s"))
    (record,) = store.at({"demand.mean": 5, "penalty": 9})
    assert record.point.bound == pytest.approx(6.09, abs=0.005)  # Zipkin (2008).
    assert record.point.heuristics["base-stock"].half_width > 0
    assert (store.damaged, record.settings.seed) == (0, 0)
    Path("s").write_text(SAMPLE.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(lpadp.InputError, match="upgrade"):
        SweepStore("s")


def test_an_unstable_figure_survives_the_store():
    (record,) = SweepStore(shutil.copy(SAMPLE, "s")).at({"demand.mean": 5, "penalty": 9})
    point = dataclasses.replace(
        record.point, policy_value=lpadp.Estimate(-math.inf, math.inf, False)
    )
    SweepStore("t").add(dataclasses.replace(record, point=point))
    assert SweepStore("t").at(point.values)[0].point == point
    json.loads(Path("t").read_text().splitlines()[1], parse_constant=pytest.fail)


def test_a_damaged_store_gives_the_true_point_or_none():
    text, values = SAMPLE.read_bytes(), {"demand.mean": 5, "penalty": 9}
    truth = SweepStore(shutil.copy(SAMPLE, "s")).at(values)
    pieces = st.sampled_from([b"", b"7", b"-", b"\n", b"\xff", b"NaN", b"true", b"[" * 5000, b'"'])

    @SEEDED
    @given(st.integers(0, len(text)), st.sampled_from([0, 1, 9, len(text)]), pieces)
    def check(start, length, piece):
        Path("s").write_bytes(text[:start] + piece + text[start + length :])
        try:
            assert SweepStore("s").at(values) in (truth, [])
        except lpadp.InputError as error:
            assert str(error).startswith("s ")

    check()


def test_threads_and_processes_give_the_same_points():
    vary = {"cost": [1, 2], "discount": [0.5, 7]}
    alone = timeless(lpadp.sweep("steady.py", vary))
    spawn = multiprocessing.get_context("spawn")
    for executor in ThreadPoolExecutor(2), ProcessPoolExecutor(1, spawn):
        with executor:
            assert timeless(lpadp.sweep("steady.py", vary, executor=executor)) == alone


def test_a_cluster_that_loses_a_worker_gives_the_same_points():
    vary = {"penalty": "4:9"}
    alone = lpadp.sweep("lost-sales-2", vary, heuristics=True)
    with local_cluster() as client:
        with killing_a_worker(client, prefix="solve_point"):
            executor = client
            spread = lpadp.sweep(
                "lost-sales-2", vary, heuristics=True, executor=executor, store="s"
            )
        # The file is gone before any worker could read it.
        Path("steady.py").write_text(f"import os\nos.remove(__file__)\n{STEADY}")
        result = run(
            "steady.py", "--vary", "cost=1,2", "--scheduler", client.scheduler.address, "--json"
        )
    assert timeless(spread) == timeless(alone)
    assert lpadp.sweep("lost-sales-2", vary, heuristics=True, store="s").reused == 6
    found = [point["policy_value"]["mean"] for point in json.loads(result.stdout)["points"]]
    assert found == pytest.approx([2, 4], rel=0.01)
