"""A solution must not be read as one for a model that has changed, nor by the wrong names."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
from typer.testing import CliRunner

import lpadp
from lpadp.cli import app


def run(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def season(salvage, early=lambda: 0.0):
    def outcomes(state, order):
        day, stock = state[0], min(state[1] + order, 3)
        return [(0.5, (day + 1, max(stock - d, 0)), 5 * min(stock, d) - 2 * order) for d in (0, 1)]

    def terminal(state):
        return salvage * state[1] if state[0] == 4 else early()

    return lpadp.MDP(lambda s: [0, 1], outcomes, (0, 0), horizon=4, sense="max", terminal=terminal)


def named(*states, **criterion):
    costs = np.array([[float(name), 2.0] for name in states])
    chances = np.full((len(states), 2, len(states)), 1 / len(states))
    return lpadp.TabularMDP(chances, costs=costs, state_names=states, **criterion)


@pytest.mark.parametrize("early", [lambda: 0.0, lambda: 1 / 0])
def test_a_value_that_is_paid_only_at_the_horizon_is_checked(tmp_path, early):
    lpadp.solve_exact(season(1, early)).save(tmp_path / "plan.npz")
    lpadp.load_solution(tmp_path / "plan.npz", season(1, early))
    with pytest.raises(lpadp.InputError, match="terminal value"):
        lpadp.load_solution(tmp_path / "plan.npz", season(9, early))


def test_a_small_model_with_a_horizon_is_compared_exactly():
    solution = lpadp.solve_exact(season(1))
    found = lpadp.compare(solution.model, {"never": lambda x: 0 * x[:, 0]}, exact=True)["never"]
    assert (found.mean, found.half_width, found.steps) == (0, 0, 0)


def test_a_solution_moves_only_to_a_model_in_the_same_order_and_is_then_no_optimum():
    solution = lpadp.solve(named("1", "3", discount=0.9))
    assert solution.for_model(named("1", "3", discount=0.5)).method == "start"
    with pytest.raises(lpadp.InputError, match="another order"):
        solution.for_model(named("3", "1", discount=0.9))


def test_a_frames_numbers_are_names_and_its_times_count():
    solution = lpadp.solve(named("1", "3", "0", horizon=3))
    frame = solution.to_frame(pandas.DataFrame({"state": [0, 3], "t": [2, 2]}))
    assert frame["state"].tolist() == ["0", "3"] and frame["value"].tolist() == [0, 2]
    with pytest.raises(lpadp.InputError, match="one time"):
        solution.to_frame(pandas.DataFrame({"state": [0, 3], "t": [1, 2]}))


@pytest.mark.parametrize(
    ("text", "message"), [("state,t,T\n1,1,2", "more than one"), ("state,t\n1,0\n1,7", "line 3")]
)
def test_doubtful_times_in_a_file_are_refused(tmp_path, monkeypatch, text, message):
    monkeypatch.chdir(tmp_path)
    lpadp.solve(named("1", "3", horizon=3)).save("plan.npz")
    (tmp_path / "states.csv").write_text(text)
    result = run("decide plan.npz --states states.csv")
    assert result.exit_code == 2 and message in result.stderr


def test_a_refused_command_leaves_a_table_as_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lpadp.save_model(named("1", "3", discount=0.9), "model.npz")
    (tmp_path / "kept.csv").write_text("kept")
    for line in ("sweep model.npz --vary discount=90,95", "solve model.npz"):
        assert run(f"{line} --out kept.csv").exit_code == 2
    assert (tmp_path / "kept.csv").read_text() == "kept"


SHOP = """import lpadp
def cost(p):
    from conf import params
    return p * params.RATE * cost.scale
cost.scale = SCALE
def model(p=1):
    return lpadp.MDP(lambda s: [0], lambda s, a: [(1.0, (0,), cost(p))], (0,), discount=0.5)
"""
SWEEPS = """import importlib, pathlib, sys, lpadp
sys.dont_write_bytecode = True
for rate, scale in ((1, 1), (1, 1), (7, 1), (7, 3)):
    pathlib.Path("conf/params.py").write_text(f"RATE = {rate}")
    pathlib.Path("shop.py").write_text(sys.argv[1].replace("SCALE", str(scale)))
    for name in ("conf", "conf.params"):
        sys.modules.pop(name, None)
    importlib.invalidate_caches()
    found = lpadp.sweep("shop.py", {"p": [1, 2]}, store="points.jsonl")
    print(found.reused, round(found[1].policy_value.mean), end=" ")
"""


def test_a_sweep_sees_a_late_import_and_an_attribute(tmp_path):
    (tmp_path / "conf").mkdir()
    printed = subprocess.check_output([sys.executable, "-c", SWEEPS, SHOP], cwd=tmp_path, text=True)
    assert printed.split() == ["0", "4", "2", "4", "0", "28", "0", "84"]


def conveyor(length, change=lambda place, t: (0.0, 0.0), **criterion):
    """`change` adds to the price of a reset, and to the chance of moving on."""

    def outcomes(state, action, t=0):
        (place,), (dearer, faster) = state, change(state[0], t)
        if action:
            return [(1.0, (0,), 1e12 if action == 2 else 70 + dearer)]
        ahead = (min(place + 1, length - 1),)
        return [(0.4 + faster, ahead, place / 50), (0.6 - faster, state, place / 50)]

    rule = outcomes if "horizon" in criterion else lambda state, action: outcomes(state, action)
    return lpadp.MDP(lambda state: [0, 1, 2], rule, (0,), **criterion or {"discount": 0.9})


@pytest.mark.parametrize("method", ["exact", "alp"])
def test_a_change_in_any_one_state_is_caught(tmp_path, method):
    path, rng = tmp_path / "plan.npz", np.random.default_rng(0)
    lpadp.solve(conveyor(4000), method).save(path)
    lpadp.load_solution(path, conveyor(4000, lambda place, t: (1e-14, 1e-16)))
    for odd, step in zip(
        [3, *rng.integers(1300, 4000, 3)], 2 * [(1e-3, 0), (0, 1e-4)], strict=True
    ):
        changed = conveyor(4000, lambda place, t, x=odd, by=step: by if place == x else (0, 0))
        with pytest.raises(lpadp.InputError, match=rf"state \({odd},\)"):
            lpadp.load_solution(path, changed)


def test_a_change_in_one_state_at_one_time_is_caught(tmp_path):
    path = tmp_path / "plan.npz"
    lpadp.solve_exact(conveyor(99, horizon=90)).save(path)
    lpadp.load_solution(path, conveyor(99, horizon=90))
    with pytest.raises(lpadp.InputError, match=r"state \(37,\) at t = 81"):
        lpadp.load_solution(path, conveyor(99, lambda *at: (at == (37, 81), 0), horizon=90))
    for terminal in lambda state: state == (41,), lambda state: state == (2,):
        with pytest.raises(lpadp.InputError, match="terminal value"):
            lpadp.load_solution(path, conveyor(99, horizon=90, terminal=terminal))


def test_a_change_far_out_in_a_model_too_large_to_list_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr("lpadp.saving.probes._PYTHON_COVER_OUTCOMES", 20_000)
    path, basis = tmp_path / "plan.npz", lpadp.basis.Polynomial(1)
    lpadp.solve_alp(conveyor(900_000), basis, states=range(50)).save(path)
    lpadp.load_solution(path, conveyor(900_000))
    with pytest.raises(lpadp.InputError, match="not the model"):
        lpadp.load_solution(path, conveyor(900_000, lambda place, t: (place > 450_000, 0)))


def test_a_released_file_still_tells_its_factored_model_from_a_changed_one():
    def load(price=2.0, wearing=0.1):
        wear = [[1 - wearing, wearing, 0.0], [0.0, 0.8, 0.2], [0.0, 0.0, 1.0]]
        new, paid = lpadp.Local([], [1, 0, 0]), [lpadp.Local([], price)]
        model = lpadp.FactoredModel(
            [lpadp.Local([c], wear) for c in range(12)],
            [lpadp.Local([c, c + 1], [[0, 0, 1], [0, 0, 1], [1, 1, 9]]) for c in range(11)],
            {-1: lpadp.Action(), **{c: lpadp.Action({c: new}, paid) for c in range(12)}},
            discount=0.9,
        )
        functions = [lambda states: states.sum(axis=1), lambda states: states.argmax(axis=1)]
        path = Path(__file__).parent / "saved" / "1" / "own-factored.npz"
        return lpadp.load_solution(path, model, functions=functions)

    assert load().policy(np.eye(12, dtype=int)).tolist() == list(range(12))
    with pytest.raises(lpadp.InputError, match=r"2\.001, not 2"):
        load(price=2.001)
    with pytest.raises(lpadp.InputError, match="other probabilities"):
        load(wearing=0.1001)
