"""Ctrl-C at known points: what comes back, and which files are written."""

import _thread
import json
import operator
import signal
import sys
import threading

import numpy as np
import pytest
from typer.testing import CliRunner

import lpadp
from lpadp.alp import Geometric, constraint_states
from lpadp.cli import app
from lpadp.mdp.kinds import function_adapters, function_cache
from lpadp.runtime import threads
from lpadp.runtime.compiled import kernel
from lpadp.runtime.interrupts import aside, watching
from lpadp.runtime.time_limits import Budget


@pytest.fixture(autouse=True)
def _as_in_a_terminal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def press(*arguments, **keywords):
    signal.raise_signal(signal.SIGINT)


@pytest.fixture
def press_at(monkeypatch):
    """Send one SIGINT, at the first report of a phase. Returns the phases that come later."""

    def arrange(wanted):
        report, later = Budget.report, []

        def reporting(budget, phase, detail):
            if later or phase.startswith(wanted):
                later.append(phase)
                if len(later) == 1:
                    press()
            report(budget, phase, detail)

        monkeypatch.setattr(Budget, "report", reporting)
        return later

    return arrange


def run(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def files(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("phase", "saved"), [("Solving the LP", "interrupted"), ("Simulating alp", "solved")]
)
def test_solve_still_writes_its_files(press_at, tmp_path, phase, saved):
    press_at(phase)
    options = "--method=alp", "--precision=1e-6", "--out=plan", "--report=page", "--json"
    result = run("solve", "criss-cross-il", *options)
    data = json.loads(result.stdout)
    assert (result.exit_code, data["status"]) == (0, "interrupted")
    assert not data["policy_value"]["converged"]
    assert files(tmp_path) == {"plan", "page"}
    assert lpadp.load_solution("plan").status == saved
    page = (tmp_path / "page").read_text(encoding="utf-8")
    assert "interrupted" in page and "<table" in page and "<svg" not in page


def test_a_method_with_no_policy_says_so_and_touches_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr("lpadp.alp.master.Master.solve", press)
    (tmp_path / "plan").write_text("old")
    result = run("solve", "criss-cross-il", "--method=alp", "--out=plan", "--report=page")
    assert (result.exit_code, result.stdout) == (130, "")
    assert result.stderr.splitlines()[-1] == "interrupted before there was a policy"
    assert files(tmp_path) == {"plan"} and (tmp_path / "plan").read_text() == "old"


def test_a_slow_policy_table_is_left_as_it_was(monkeypatch, tmp_path):
    released = threading.Event()

    def endless(value):
        press()
        aside(lambda: released.wait(60))

    monkeypatch.setattr("lpadp.formats.decisions._cell", endless)
    (tmp_path / "table").write_text("old")
    result = run("solve", "single-queue", "--method=alp", "--out=plan", "--policy-out=table")
    released.set()
    assert "no time to write table" in result.stderr and "Interrupted" in result.stdout
    assert files(tmp_path) == {"plan", "table"} and (tmp_path / "table").read_text() == "old"


def test_a_double_tap_does_not_lose_the_solution(press_at, monkeypatch):
    press_at("Solving the LP")
    monkeypatch.setattr("lpadp.runtime.interrupts._ECHO_SECONDS", 600)
    monkeypatch.setattr("lpadp.runtime.files.os.fsync", press)
    assert run("solve", "criss-cross-il", "--method=alp", "--out=plan").exit_code == 0
    assert lpadp.load_solution("plan").status == "interrupted"


def test_compare_does_not_go_on_to_the_next_method(press_at):
    press_at("Solving the LP")
    data = json.loads(run("compare", "criss-cross-il", "alp", "bellman", "--json").stdout)
    assert data["interrupted"] and [each["name"] for each in data["solutions"]] == ["alp"]


def test_validate_does_not_go_on_to_the_exact_solve(press_at):
    later = press_at("Solving the LP")
    result = run("validate", "criss-cross-il", "--json")
    assert (result.exit_code, json.loads(result.stdout)["status"]) == (130, "interrupted")
    assert len(later) == 1


def test_auto_falls_back_on_a_heuristic(monkeypatch):
    monkeypatch.setattr("lpadp.study.auto.exact_if_it_fits", press)
    model = lpadp.load("criss-cross-il")
    solution = lpadp.solve(model)
    assert (solution.status, solution.winner) == ("interrupted", next(iter(model.heuristics())))


def test_a_rival_with_no_policy_ends_the_race(monkeypatch):
    monkeypatch.setattr("lpadp.alp.master.Master.solve", press)
    monkeypatch.setattr("lpadp.solve_aggregate", pytest.fail)
    solution = lpadp.solve(lpadp.load("criss-cross-il"), exclude=["exact", "improvement"])
    assert (solution.status, solution.method) == ("interrupted", "heuristics")


@pytest.mark.parametrize(("method", "phase"), [("auto", "Growing the box"), ("bellman", "Fitting")])
def test_the_start_stands_until_something_is_measured_beside_it(press_at, method, phase):
    model = lpadp.load("criss-cross-il")
    start = lpadp.solve(model, "alp", prove=False)
    press_at(phase)
    solution = lpadp.solve(model, method, start=start)
    assert solution.status == "interrupted" and solution.policy is start.policy


def test_ctrl_c_leaves_the_compiler_to_finish(monkeypatch):
    @kernel
    def doubled(number):
        return 2 * number

    compile_, released = doubled.compile, threading.Event()

    def slowly(signature):
        if not released.is_set():
            _thread.interrupt_main()
        assert released.wait(60)
        return compile_(signature)

    monkeypatch.setattr(doubled, "compile", slowly)
    with pytest.raises(KeyboardInterrupt):
        doubled(2)
    released.set()
    assert doubled(3) == 6


def test_a_thread_that_waits_for_the_compiler_does_not_hold_the_caller(monkeypatch):
    monkeypatch.setattr(threads, "core_count", lambda: 2)
    released, finished = threading.Event(), []

    def work(rows):
        if rows.start == 0:
            press()
        finished.append(aside(lambda: released.wait(60)))

    with pytest.raises(KeyboardInterrupt):
        threads.in_parallel(work, 2)
    released.set()
    assert not finished


def test_ctrl_c_waits_for_an_import(monkeypatch, tmp_path):
    (tmp_path / "fragile.py").write_text("import signal\nsignal.raise_signal(2)\nwhole = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("lpadp.runtime.interrupts._IMPORT_SECONDS", 60)
    released = threading.Event()
    with pytest.raises(KeyboardInterrupt), watching():
        __import__("fragile")
        aside(lambda: released.wait(60))
    released.set()
    assert sys.modules.pop("fragile").whole


def test_ctrl_c_in_a_destructor_is_not_lost():
    class Dying:
        __del__ = press

    released = threading.Event()
    with pytest.raises(KeyboardInterrupt), watching():
        Dying()
        aside(lambda: released.wait(60))
    released.set()


def test_ctrl_c_between_compiled_code_and_a_python_model_is_raised(capfd):
    model = lpadp.MDP(lambda x: [0], lambda x, a: [(1.0, (x[0] + 1,), 1.0)], 0, discount=0.9)
    with model.dynamics():
        pass
    worker = function_adapters._idle[-1]
    # Both calls come from C, so the signal is pending when the callback begins.
    answers = list(map(operator.call, [_thread.interrupt_main, worker.callback], [2, 0]))
    assert answers[1] == function_cache.RAISED
    assert isinstance(worker.raised.pop(), KeyboardInterrupt) and not capfd.readouterr().err


def test_a_sample_in_batches_is_the_same_and_a_time_limit_cuts_it(monkeypatch):
    model, sampler = lpadp.load("criss-cross-il", discount=0.9), Geometric(0.9)
    whole = lpadp.solve_alp(model, states=sampler, samples=5000)
    monkeypatch.setattr(constraint_states, "_BATCH", 2000)
    batched = lpadp.solve_alp(model, states=sampler, samples=5000, time_limit=1e6)
    assert np.array_equal(batched.states, whole.states)
    assert batched.objective == pytest.approx(whole.objective)
    cut = lpadp.solve_alp(model, states=sampler, samples=5000, time_limit=1e-9)
    assert cut.status == "time_limit" and np.array_equal(cut.states, whole.states[:2000])


def test_a_very_deep_lookahead_is_refused():
    with pytest.raises(lpadp.TooLargeError, match="depth is 200"):
        lpadp.lookahead(lpadp.load("criss-cross-il"), lambda states, t=0: states[:, 0], depth=200)


def test_a_method_with_no_policy_yet_raises_an_lpadp_error():
    def basis(states):
        raise KeyboardInterrupt

    with pytest.raises(lpadp.SolveError) as raised:
        lpadp.solve_alp(lpadp.load("single-queue"), basis)
    assert isinstance(raised.value, KeyboardInterrupt)
