"""Growing boxes, the status of their figures, and decisions beyond them."""

import csv
import functools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import lpadp
from lpadp.cli import app
from lpadp.exact import faces, tabulate
from lpadp.mdp.box import Box
from lpadp.models.controlled_queue import ControlledQueue
from lpadp.runtime.time_limits import Budget
from lpadp.study.validation.validate import listable_copy

UNITS = st.sampled_from([1, -1, 7, 100, -1000, 10**9])
OFFSETS = st.integers(-(10**7), 10**7)


@pytest.fixture(autouse=True, scope="module")
def short_search():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tabulate, "_PYTHON_PATIENCE", 1000)
        patch.setattr(faces, "_ENOUGH_STATES", 2000)
        yield


def start_value(solution):
    return solution.value(solution.model.start[None])[0]


def orchard(units=(1, 1), offsets=(0, 0), money=1.0, **options):
    """A tree grows, and from a height of 6 it bears fruit. Felling it pays only for 9 or more."""

    def outcomes(state, fell):
        levels = [divmod(x - o, u) for x, o, u in zip(state, offsets, units, strict=True)]
        assert not any(rest for _, rest in levels), "no run leads here"
        (height, _), (fruit, _) = levels
        listed = [(0.75, (height + 1, fruit), 0), (0.25, (height, fruit + (height >= 6)), 0)]
        for p, after, reward in [(1.0, (0, 0), 3 * (height >= 9) + fruit)] if fell else listed:
            scaled = tuple(o + u * x for x, o, u in zip(after, offsets, units, strict=True))
            yield p, scaled, money * reward

    return lpadp.MDP(lambda state: (0, 1), outcomes, offsets, sense="max", **options)


@functools.cache
def orchard_values(discount, size=150):
    height, fruit = np.indices((size, size))
    values, up = np.zeros((size, size)), np.minimum(np.arange(size) + 1, size - 1)
    for _ in range(300):
        waits = 0.75 * values[up] + 0.25 * np.where(height >= 6, values[:, up], values)
        values = np.maximum(discount * waits, 3 * (height >= 9) + fruit + discount * values[0, 0])
    return values


@settings(max_examples=5)
@given(st.tuples(UNITS, UNITS), st.tuples(OFFSETS, OFFSETS), st.sampled_from([1e-9, 1, 1e12]))
def test_units_and_offsets_leave_the_answer_and_the_decisions_the_same(units, offsets, money):
    solution = lpadp.solve_exact(orchard(units, offsets, money, discount=0.9))
    wanted = orchard_values(0.9)
    assert solution.status == "truncated"
    assert start_value(solution) / money == pytest.approx(wanted[0, 0], rel=1e-3)
    levels = np.array([[3, 0], [8, 0], [12, 6], [10**5, 10**4]])
    assert solution.policy(offsets + levels * units).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("criterion", [{"criterion": "average"}, {"horizon": 40}])
def test_the_boxes_are_the_same_in_any_units(criterion, monkeypatch):
    monkeypatch.setattr("lpadp.exact.tabulate._most_listed", lambda: 4000)
    units, offsets = np.array([-250, 10**6]), (77, -5)

    def model(units, offsets):
        def outcomes(state, serve):
            a, b = ((x - o) // u for x, o, u in zip(state, offsets, units, strict=True))
            moves = [(0.2, (a + 1, b)), (0.1, (a, b + 2))]
            moves.append((0.7, (max(a - 1, 0), b) if serve else (a, max(b - 1, 0))))
            return [(p, tuple(offsets + units * after), a + 2 * b) for p, after in moves]

        return lpadp.MDP(lambda state: (0, 1), outcomes, offsets, **criterion)

    plain = lpadp.solve_exact(model(np.array([1, 1]), (0, 0)))
    scaled = lpadp.solve_exact(model(units, offsets))
    assert scaled.truncation.answer == pytest.approx(plain.truncation.answer, rel=1e-9)
    assert np.array_equal(scaled.states, offsets + units * plain.states)


def test_the_copy_that_validation_lists_is_the_same_in_any_units():
    def copy_of(unit):
        def outcomes(state, action):
            return [(0.5, (state[0] + unit,), 1.0), (0.5, (state[0] - unit,), 0.0)]

        model = lpadp.MDP(lambda state: [0], outcomes, (0,), discount=0.9)
        return lpadp.solve_exact(listable_copy(model, 200).model).states

    assert np.array_equal(copy_of(1000), 1000 * copy_of(1))


def test_steps_with_no_common_unit():
    def outcomes(state, sell):
        (cents,) = state
        if sell:
            return [(1.0, (0,), float(cents >= 30 * 199))]
        return [(0.5, (cents + 199,), 0.0), (0.5, (cents + 201,), 0.0)]

    model = lpadp.MDP(lambda state: (0, 1), outcomes, (0,), discount=0.97, sense="max")
    assert start_value(lpadp.solve_exact(model)) == pytest.approx(0.97**30 / (1 - 0.97**31), 1e-3)


@pytest.mark.parametrize("jump", [-9000, 9000])
def test_a_rare_long_jump_is_seen(jump):
    """Only from level 12, and far away each step costs much."""

    def outcomes(state, action):
        (x,) = state
        rare, cost = 1e-4 * (x == 12), 1 + 1e6 * (abs(x) > 5000)
        return [(rare, (jump,), cost), (1 - rare, (x + 1,), cost)]

    solution = lpadp.solve_exact(lpadp.MDP(lambda state: [0], outcomes, (0,), discount=0.9))
    assert start_value(solution) == pytest.approx(10 + 1e-4 * 0.9**13 * 1e7, rel=1e-3)


def test_moves_that_grow_with_the_state_do_not_keep_the_box_growing():
    def outcomes(state, action):
        (x,) = state
        return [(0.01, (5 * x,), x), (0.5, (x + 1,), x), (0.49, (1,), x)]

    solution = lpadp.solve_exact(lpadp.MDP(lambda state: [0], outcomes, (1,), criterion="average"))
    assert (solution.status, solution.gain) == ("truncated", pytest.approx(0.99 / 0.45, rel=5e-3))


@pytest.mark.parametrize(
    ("step", "steps", "discount"),
    [
        (lambda x: x + (1 if x < 8 else 2500), 40, 0.97),
        (lambda x: 3 * x, 12, 0.9),
        (lambda x: x + 1, 1400, 0.999),
    ],
    ids=["longer moves further out", "tripling", "a long wait"],
)
def test_a_prize_that_is_far_in_levels_but_near_in_time_is_found(step, steps, discount):
    goal = functools.reduce(lambda x, _: step(x), range(steps), 1)

    def outcomes(state, claim):
        return [(1.0, (1,), float(state[0] >= goal))] if claim else [(1.0, (step(*state),), 0.0)]

    model = lpadp.MDP(lambda state: (0, 1), outcomes, (1,), discount=discount, sense="max")
    wanted = discount**steps / (1 - discount ** (steps + 1))
    assert start_value(lpadp.solve_exact(model)) == pytest.approx(wanted, rel=1e-3)


def test_a_season_that_goes_round_does_not_hide_an_endless_coordinate():
    def outcomes(state, action):
        return [(1.0, (state[0] + 1, (state[1] + 1000) % 7000), 1.0)]

    model = lpadp.MDP(lambda state: [0], outcomes, (0, 0), discount=0.9)
    assert tabulate.finite_space(model, Budget(None)) is None
    assert start_value(lpadp.solve_exact(model)) == pytest.approx(10)


def two_suppliers(**options):
    """Backorders have no limit, and a face that forgives them is cheaper than a fast order."""

    def outcomes(state, action):
        (net, due), (fast, slow) = state, action
        for left in range(net + fast - 2, net + fast + 1):
            yield 1 / 3, (left + due, slow), 12 * slow + 15 * fast + max(left, -0.4 * left)

    def actions(state):
        net, most = state[0], options.get("box") and 150
        fasts = range(2 if most and net < -most else 0, 1 if most and net > most else 3)
        return [(fast, slow) for fast in fasts for slow in range(1 if most and net > most else 3)]

    return lpadp.MDP(actions, outcomes, (0, 0), criterion="average", **options)


def test_a_policy_is_not_left_parked_at_a_face_that_forgives():
    """The twin forces its stock back, far from where a good policy goes, and so is finite."""
    finite = two_suppliers(box=Box(np.array([-160, 0]), np.array([160, 2])))
    model, optimum = two_suppliers(), lpadp.solve_exact(finite).gain
    assert lpadp.solve_exact(model, box=16).gain < 0.6 * optimum
    solution = lpadp.solve_exact(model)
    assert solution.gain == pytest.approx(optimum, rel=1e-3)
    assert lpadp.evaluate(model, solution.policy).mean == pytest.approx(optimum, rel=0.02)


def test_a_run_with_no_time_hands_over_a_policy_that_works_beyond_its_box():
    lpadp.solve_exact(model := two_suppliers(), time_limit=1e-6)  # It may have to compile.
    solution = lpadp.solve_exact(model, time_limit=1e-6)
    assert (solution.status, solution.gain, solution.bound) == ("time_limit", None, None)
    assert solution.policy([[10**6, 0]]).tolist() == [[0, 0]]


def ladder(top, **options):
    def outcomes(state, climb):
        return [(1.0, state, 4.0)] if state[0] == top else [(1.0, (state[0] + climb,), 1 - climb)]

    return lpadp.MDP(lambda s: (0, 1), outcomes, (0,), criterion="average", sense="max", **options)


def test_a_long_finite_model_is_solved_only_if_it_is_listed_whole():
    declared = lpadp.solve_exact(ladder(20_000, box=20_000))
    assert (declared.status, declared.gain) == ("solved", pytest.approx(4))
    assert lpadp.solve_exact(ladder(20_000)).status == "truncated"
    assert lpadp.solve_exact(ladder(50), box=49).status == "truncated"
    assert lpadp.solve_exact(ladder(50), box=50).status == "solved"


def clinic(capacity=None, **criterion):
    """Fast service pays only when the queue is long, and a face makes it seem not to."""
    return ControlledQueue(0.3, [0.25, 0.45, 0.65], [0, 4, 14], 1.0, capacity, **criterion)


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_the_status_is_in_every_output(tmp_path):
    solution = lpadp.solve(clinic(discount=0.99), "exact")
    assert (solution.status, solution.method, solution.bound) == ("truncated", "exact", None)
    assert "truncated" in repr(solution) and "not proved" in solution.describe()[-1]
    assert set(solution.to_frame([1, 2])["status"]) == {"truncated"}
    assert set(solution.action_values([1]).to_frame()["status"]) == {"truncated"}
    solution.save(plan := tmp_path / "plan.npz")
    assert lpadp.load_solution(plan).status == "truncated"
    assert "(truncated)" in run("decide", plan, "--state", 1).stdout
    data = json.loads(run("decide", plan, "--state", 1, "--json").stdout)
    assert (data["status"], data["values_are_exact"]) == ("truncated", False)
    run("decide", plan, "--state", 1, "--out", tmp_path / "out.csv")
    rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert {row["status"] for row in rows} == {"truncated"}


def test_a_budget_on_a_box_that_cuts_is_truncated_too():
    budget = lpadp.CostBudget(lambda states, actions: 1.0 * (actions > 0), 0.9)
    cut = lpadp.solve_exact(clinic(), constraints=budget, box=30)
    assert (cut.status, cut.bound) == ("truncated", None)
    assert lpadp.solve_exact(clinic(30), constraints=budget, box=30).status == "solved"


def test_a_truncation_that_an_earlier_release_saved_loads_as_truncated():
    sample = Path(__file__).parents[1] / "formats/saved/1/queue-truncated.npz"
    assert lpadp.load_solution(sample).status == "truncated"


@pytest.mark.parametrize(
    "criterion", [{"discount": 0.98}, {"discount": 0.999}, {}, {"horizon": 60}], ids=str
)
def test_decisions_near_the_faces_and_beyond_are_those_of_a_far_larger_model(criterion):
    solution = lpadp.solve_exact(clinic(**criterion))
    truth = lpadp.solve_exact(clinic(3000, **criterion), 1e-8)
    for state in [*range(0, 2 * solution.truncation.box.upper[0], 3), 700]:
        found, wanted = (each.action_values([state]) for each in (solution, truth))
        assert found.actions == wanted.actions
        np.testing.assert_allclose(found.values, wanted.values, rtol=2e-3, atol=1e-2)


def test_a_solve_is_extended_to_states_that_the_start_does_not_lead_to():
    solution = lpadp.solve_exact(orchard((10, 10), discount=0.9))
    found = solution.to_frame([[20, 70], [1000, 300]])
    np.testing.assert_allclose(found["value"], orchard_values(0.9)[[2, 100], [7, 30]], rtol=1e-3)


def test_decide_extends_a_saved_plan_or_says_why_it_cannot(tmp_path):
    lpadp.solve_exact(clinic(discount=0.98), box=12).save(plan := tmp_path / "plan.npz")
    states = [option for x in (1, 11, 400) for option in ("--state", x)]
    found = json.loads(run("decide", plan, *states, "--json").stdout)["decisions"]
    truth = lpadp.solve_exact(clinic(3000, discount=0.98))
    assert [int(each["action"]) for each in found] == truth.policy([1, 11, 400]).tolist()
    refused = run("decide", plan, "--state", 10**13)
    assert refused.exit_code == 1 and "state (10000000000000,)" in refused.stderr


@pytest.mark.parametrize("penalty", [1e9, 1e15])
@pytest.mark.parametrize("criterion", [{"horizon": 60}, {"discount": 0.99}], ids=str)
def test_an_unused_penalty_leaves_the_growth_and_the_bound_the_same(criterion, penalty):
    def model(actions):
        def outcomes(state, action):
            (x,) = state
            if action or x < 0:
                return [(1.0, (-1,), penalty)]
            return [(0.6, (x + 1,), x), (0.4, (max(x - 1, 0),), x)]

        return lpadp.MDP(lambda state: actions, outcomes, (0,), **criterion)

    wanted = lpadp.solve_exact(lpadp.truncated(model([0]), 2000), 1e-9).bound
    assert start_value(lpadp.solve_exact(model([0, 1]))) == pytest.approx(wanted, rel=1e-3)
    assert lpadp.solve_exact(lpadp.truncated(model([0, 1]), 2000)).bound == pytest.approx(wanted)
