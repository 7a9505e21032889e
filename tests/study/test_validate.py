"""`validate` against dense linear algebra and brute force over policies."""

import dataclasses
import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import random_arrays
from typer.testing import CliRunner

import lpadp
from lpadp.basis import Indicator, Polynomial
from lpadp.cli import app
from lpadp.study.validation import audit

S, A = 5, 2
CRITERIA = [
    {"discount": 0.9},
    {"criterion": "average"},
    {"criterion": "total"},
    {"horizon": 3, "discount": 0.8},
]


def random_problem(seed, total=False):
    rng = np.random.default_rng(seed)
    P, costs = rng.dirichlet(np.ones(S), (S, A)), rng.uniform(0, 5, (S, A))
    if total:
        P[-1], costs[-1] = np.eye(S)[-1], 0
    return P, costs


def follow(P, costs, actions, kind, discount):
    """A stationary policy's values, its figure from state 0, and its visits."""
    chain, paid = P[range(S), actions], costs[range(S), actions]
    if kind == "average":
        visits = np.linalg.matrix_power(chain, 4096)[0]
        values = np.linalg.solve(np.eye(S) - chain + visits, paid)
        return values - values[0], visits @ paid, visits
    going = np.arange(S) < S - (kind == "total")
    inverse = np.linalg.inv(np.eye(S) - discount * chain * going)
    return inverse @ paid, inverse[0] @ paid, inverse[0]


def optimal(P, costs, kind, discount):
    runs = [follow(P, costs, a, kind, discount) for a in itertools.product(range(A), repeat=S)]
    return min(runs, key=lambda run: run[1])[:2]


def by_hand(model, table, policy=None, **fields):
    def value(states, t=0):
        return table[np.ravel(states)]

    kind = fields.pop("kind", lpadp.Solution)
    policy = policy or lpadp.greedy(model, value)
    common = {"method": "by hand", "status": "solved", "seconds": 0, "iterations": 0}
    return kind(model=model, value=value, policy=policy, **common, **fields)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 999), st.sampled_from(CRITERIA), st.sampled_from([1, -1]), st.booleans())
def test_every_figure_matches_brute_force(seed, criterion, sign, is_greedy):
    P, costs = random_problem(seed, criterion.get("criterion") == "total")
    model = lpadp.TabularMDP(P, **{"costs" if sign > 0 else "rewards": sign * costs}, **criterion)
    kind, discount = model.criterion.kind, model.discount
    guess = np.random.default_rng(seed).normal(0, 6, S)
    policy = None if is_greedy else lambda states, t=0: (np.ravel(states) + t + seed) % A
    solution = by_hand(model, sign * guess, policy)
    if kind == "finite":
        chosen = [solution.policy(np.arange(S), t) for t in range(3)]
        best, own, visits = [np.zeros(S)], np.zeros(S), [np.eye(S)[0]]
        for t in range(3):
            best.insert(0, (costs + discount * P @ best[0]).min(axis=1))
            own = (costs + discount * P @ own)[range(S), chosen[2 - t]]
            visits.append(discount * visits[-1] @ P[range(S), chosen[t]])
        errors, visits, optimum, achieved = guess - best[:3], visits[:3], best[0][0], own[0]
    else:
        best, optimum = optimal(P, costs, kind, discount)
        _, achieved, visits = follow(P, costs, solution.policy(np.arange(S)), kind, discount)
        errors = guess - best - guess[0] * (kind == "average")
        visits[-1] *= kind != "total"

    result = lpadp.validate(model, solution, mistakes=99)
    assert result.optimum == pytest.approx(sign * optimum)
    assert result.policy_value == pytest.approx(sign * achieved)
    assert result.gap == pytest.approx(achieved - optimum, abs=1e-6)
    assert result.max_error == pytest.approx(np.abs(errors).max())
    assert result.weighted_error == pytest.approx(np.average(np.abs(errors), weights=visits))
    losses = [mistake.loss for mistake in result.mistakes]
    assert losses == sorted(losses, reverse=True)
    assert sum(losses) == pytest.approx(achieved - optimum, abs=1e-6)
    assert {bound.holds for bound in result.bounds} == {True}
    assert result.smaller_copy is None


@pytest.mark.parametrize("criterion", CRITERIA)
def test_an_exact_solution_has_no_gap_and_no_error(criterion):
    model = lpadp.TabularMDP(*random_problem(1, total="total" in criterion.values()), **criterion)
    result = lpadp.validate(model, lpadp.solve_exact(model, tol=1e-9))
    assert (result.gap, result.max_error) == pytest.approx((0, 0), abs=1e-6)
    assert (result.mistakes, result.wrong_states, result.bounds_hold) == ((), 0, True)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(0, 999), st.sampled_from(CRITERIA[:2]), st.sampled_from(["costs", "rewards"]))
def test_a_full_alp_meets_its_theory(seed, criterion, payoff):
    P, figures = random_problem(seed)
    model = lpadp.TabularMDP(P, **{payoff: figures}, **criterion)
    result = lpadp.validate(model, lpadp.solve_alp(model, Polynomial(1), "all"))
    assert [bound.holds for bound in result.bounds] == [True] * (6 if model.discount < 1 else 5)


def test_a_sampled_alp_is_not_held_to_constraints_that_it_lacks():
    model = lpadp.load("single-queue")
    solution = lpadp.solve_alp(model, Polynomial(2), [0, 1, 2, 3])
    result = lpadp.validate(model, solution)
    unmet = [bound for bound in result.bounds if bound.holds is None]
    assert len(unmet) == 3
    assert all("violate a constraint" in bound.note for bound in unmet)
    assert result.bounds_hold


def test_a_stand_in_is_judged_by_the_model_and_its_values_by_its_own_discount():
    P, costs = random_problem(5)
    model = lpadp.TabularMDP(P, costs, criterion="average")
    solution = lpadp.solve_alp(model, Indicator(S), "all", discount=0.1)
    result = lpadp.validate(model, solution)
    achieved = follow(P, costs, solution.policy(np.arange(S)), "average", 1)[1]
    assert result.gap == pytest.approx(achieved - optimal(P, costs, "average", 1)[1], abs=1e-6)
    assert result.max_error == pytest.approx(0, abs=1e-6)
    assert (result.error_criterion.discount, result.bounds_hold) == (0.1, True)


def test_false_claims_are_caught():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Boastful(lpadp.Solution):
        def theory(self, states, optimal):
            yield "no error", np.abs(self.value(states) - optimal).max(), 0.0

    model = lpadp.TabularMDP(*random_problem(2), discount=0.9)
    result = lpadp.validate(model, by_hand(model, np.zeros(S), kind=Boastful, bound=1000.0))
    failed = [bound.name for bound in result.bounds if not bound.holds]
    assert failed == ["reported bound ≤ optimum", "no error"]
    assert not result.bounds_hold


def test_a_policy_that_never_ends_has_an_infinite_gap():
    # State 0 can wait or finish, and state 2 is a trap that nothing leads to.
    P = np.eye(3)[[[0, 1], [1, 1], [2, 2]]]
    model = lpadp.TabularMDP(P, [[1, 5], [0, 0], [1, 1]], criterion="total")
    result = lpadp.validate(model, by_hand(model, np.zeros(3)))
    assert (result.optimum, result.gap, result.states) == (pytest.approx(5), np.inf, 2)
    assert (result.mistakes[0].state, result.mistakes[0].best_action) == ("0", "1")


def test_a_policy_may_pick_the_worse_of_two_closed_classes():
    P = np.eye(3)[[[1, 2], [1, 1], [2, 2]]]
    model = lpadp.TabularMDP(P, [[0, 9], [3, 3], [1, 1]], criterion="average")
    result = lpadp.validate(model, by_hand(model, np.zeros(3)))
    assert (result.optimum, result.gap) == pytest.approx((1, 2))
    assert result.bounds_hold


def test_an_unbounded_network_is_truncated():
    model = lpadp.load("criss-cross-il")
    result = lpadp.validate(
        model, lpadp.solve_alp(model, samples=2000, discount=0.99), max_states=2000
    )
    assert result.states <= 2000
    assert result.smaller_copy in result.notes[0]
    assert result.optimum == pytest.approx(0.671, abs=1e-3)  # Dai and Gluzman (2022).
    assert result.bounds_hold


@pytest.mark.parametrize("criterion", [{"discount": 0.5}, {"horizon": 5}])
def test_a_function_model_needs_no_box(criterion):
    model = lpadp.MDP(
        actions=lambda state: (1, 2),
        outcomes=lambda state, step: [(1.0, (state[0] + step,), float(step))],
        start=(0,),
        **criterion,
    )
    hasty = by_hand(model, np.zeros(999), lambda states, t=0: np.full(len(states), 2))
    result = lpadp.validate(model, hasty, max_states=200)
    assert result.gap == pytest.approx(5 if model.horizon else 2)
    assert (result.smaller_copy is None) == bool(model.horizon)


def test_a_long_lead_time_is_shortened_and_solved_afresh():
    model = lpadp.load("lost-sales-6")
    solution = lpadp.solve_alp(model, Polynomial(2), samples=2000)
    result = lpadp.validate(model, solution, max_states=1000)
    assert result.smaller_copy == "a lead time of 2 in place of 6"
    assert round(result.optimum, 2) == 6.09  # Zipkin (2008).
    by_rule = lpadp.validate(
        model,
        dataclasses.replace(by_hand(model, None, "unused"), method="heuristics"),
        max_states=1000,
    )
    rule = result.model.heuristics()["capped-base-stock"]
    assert by_rule.policy_value == pytest.approx(lpadp.evaluate_exact(result.model, rule).gain)


def test_a_revenue_network_is_scaled_down_and_solved_afresh():
    model = lpadp.models.NetworkRevenue([40], [[1, 1]], [1, 3], [0.5, 0.3], horizon=100)
    result = lpadp.validate(model, lpadp.solve(model, "deterministic"), max_states=40)
    (seats,), chances = result.model.capacities, result.model.probabilities[0]
    assert (seats, *chances) == pytest.approx((3, 0.5 * 3 / 40, 0.3 * 3 / 40))
    values = np.zeros(seats + 1)
    for _ in range(100):
        values[1:] += np.maximum([1, 3] - np.diff(values)[:, None], 0) @ chances
    assert (result.optimum, result.bounds_hold) == (pytest.approx(values[-1]), True)


def test_the_command_prints_names_as_text_and_json(tmp_path):
    (tmp_path / "model.csv").write_text(
        "state,action,next_state,probability,reward\n"
        + "".join(f"[b]{s},[/stay],[b]{s},1,{s == 299:d}\n" for s in range(300))
        + "".join(f"[b]{s},on,[b]{s + 1},1,{-(s % 7) / 7}\n" for s in range(299))
    )
    command = ["validate", str(tmp_path / "model.csv"), "--discount", "0.99"]
    data = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert data["gap"] == pytest.approx(data["optimum"] - data["policy_value"]["mean"], abs=1e-6)
    assert (data["method"], data["states"], data["bounds_hold"]) == ("alp", 300, True)
    text = CliRunner().invoke(app, command).stdout
    assert data["mistakes"][0]["state"] in text
    assert "[/stay]" in text


def test_wrong_arguments_are_refused():
    model = lpadp.TabularMDP(*random_problem(0), discount=0.9)
    solution = by_hand(model, np.zeros(S))
    with pytest.raises(lpadp.InputError, match="then a Solution"):
        lpadp.validate(model, solution.policy)
    with pytest.raises(lpadp.InputError, match="the solution is for"):
        lpadp.validate(lpadp.load("four-queue"), solution)


def test_a_cautious_policy_names_the_discount_of_its_values():
    model = lpadp.load("criss-cross-bm")
    solution = lpadp.solve(model, "alp", discount=0.99, prove=False)
    own, carried = (
        lpadp.validate(model, each, max_states=500)
        for each in (solution, solution.for_model(model))
    )
    assert carried.error_criterion.discount == 0.99
    assert carried.max_error == pytest.approx(own.max_error)


def test_values_learned_with_a_discount_are_not_set_beside_average_ones():
    model = lpadp.TabularMDP(*random_arrays(0), criterion="average")
    solution = lpadp.solve(model, "q-learning", discount=0.8, time_limit=0.5)
    assert lpadp.validate(model, solution).error_criterion.discount == 0.8


def test_a_budgeted_solution_is_said_to_meet_an_optimum_with_no_budget():
    model = lpadp.TabularMDP(np.ones((1, 2, 1)), costs=[[2.0, 1.0]], discount=0.5)
    budget = lpadp.CostBudget(np.array([[0.0, 1.0]]), 1.0)
    found = lpadp.validate(model, lpadp.solve_exact(model, constraints=[budget]))
    assert found.gap == pytest.approx(1) and "no budget" in found.notes[0]


def test_the_best_fit_is_chebyshevs():
    points = np.linspace(-1, 1, 401)
    features = np.column_stack([points**0, points, points**2, 2 * points])
    assert 0.25 <= audit._best_fit(features, points**3) < 0.26  # x³ is within 1/4 of 3x/4.
