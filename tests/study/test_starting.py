import json

import numpy as np
import pytest
from reference import small_network
from typer.testing import CliRunner

import lpadp
from lpadp.cli import app


def table(scale=1.0):
    rng = np.random.default_rng(0)
    chances = rng.dirichlet(np.full(30, 0.05), (30, 3))
    return lpadp.TabularMDP(chances, rewards=scale * rng.random((30, 3)), discount=0.95)


def stock(penalty, room=5):
    def outcomes(state, order):
        left = [state[0] + order - demand for demand in range(3)]
        return [(1 / 3, (max(x, 0),), max(x, -penalty * x) + (order > 0)) for x in left]

    return lpadp.MDP(
        actions=lambda state: range(room + 1 - state[0]),
        outcomes=outcomes,
        start=(0,),
        discount=0.9,
    )


@pytest.mark.parametrize("method", ["auto", "exact"])
def test_an_exact_solve_from_its_own_answer_ends_at_once(tmp_path, method):
    cold = lpadp.solve_exact(table(), tol=1e-10)
    cold.save(tmp_path / "plan.npz")
    warm = lpadp.solve(table(), method, start=tmp_path / "plan.npz")
    assert warm.iterations == 1 < cold.iterations
    assert warm.values == pytest.approx(cold.values)


@pytest.mark.parametrize("build", [table, stock])
def test_a_start_from_other_numbers_gives_the_new_optimum(tmp_path, build):
    lpadp.solve(build(1)).save(tmp_path / "plan.npz")
    warm = lpadp.solve(build(7), start=tmp_path / "plan.npz")
    assert warm.bound == pytest.approx(lpadp.solve_exact(build(7)).bound, rel=1e-5)


def test_a_table_carries_over_to_a_new_capacity(tmp_path):
    def queue(capacity):
        return small_network(capacity, discount=0.9)

    for before, after in (
        (stock(9, 2), stock(9, 6)),
        (stock(9, 6), stock(9, 2)),
        map(queue, (2, 4)),
    ):
        lpadp.solve(before).save(tmp_path / "plan.npz")
        warm = lpadp.solve(after, start=tmp_path / "plan.npz")
        assert warm.bound == pytest.approx(lpadp.solve_exact(after).bound, rel=1e-5)


def test_a_race_begins_with_the_start_whether_saved_or_carried_over(tmp_path, monkeypatch):
    monkeypatch.setattr("lpadp.improvement.search.schedule._DEFAULT_WORK", 1.0)
    model, options = lpadp.load("criss-cross-bm"), {"prove": False}
    options["exclude"] = ["exact", "alp", "aggregation"]
    lpadp.solve(model, "improvement").save(tmp_path / "plan.npz")
    busier = lpadp.load("criss-cross-bm", changes={"queues.q1.arrival_rate": 0.65})
    found = lpadp.solve(busier, start=tmp_path / "plan.npz", **options)
    names = [attempt.name for attempt in found.attempts]
    assert names[0] == "the start"
    start = lpadp.load_solution(tmp_path / "plan.npz").for_model(busier)
    again = lpadp.solve(busier, start=start, **options)
    states = np.random.default_rng(0).integers(9, size=(200, 3))
    assert np.array_equal(again.policy(states), found.policy(states))


def test_a_start_of_another_shape_or_for_another_method_is_refused(tmp_path):
    lpadp.solve(table()).save(tmp_path / "plan.npz")
    with pytest.raises(lpadp.InputError, match="another shape"):
        lpadp.solve(lpadp.load("criss-cross-bm"), start=tmp_path / "plan.npz")
    with pytest.raises(lpadp.InputError, match="cannot begin from a solution"):
        lpadp.solve(table(), "alp", start=tmp_path / "plan.npz")


def test_the_command_takes_a_start_and_never_overwrites_what_it_reads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lpadp.save_model(table(), "model.npz")
    (tmp_path / "mine.py").write_text("import lpadp\nmodel = lpadp.load('model.npz')\n")

    def run(line):
        return CliRunner().invoke(app, line.split(), catch_exceptions=False)

    first = json.loads(run("solve model.npz --out plan.npz --report page.html --json").stdout)
    second = json.loads(run("solve model.npz --start plan.npz --json").stdout)
    assert second["bound"] == pytest.approx(first["bound"], rel=1e-5)
    assert "<svg" in (tmp_path / "page.html").read_text(encoding="utf-8")
    for line in ("model.npz --start plan.npz --out plan.npz", "mine.py:model --policy-out mine.py"):
        result = run(f"solve {line}")
        assert result.exit_code == 2 and "would overwrite" in result.stderr
