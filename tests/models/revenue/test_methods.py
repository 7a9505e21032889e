"""The family's methods against listed LPs, the exact optimum and published bounds."""

import itertools
import json
import math
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from revenue_cases import (
    affine_features,
    approximate_lp,
    every_state,
    examples,
    networks,
    random_network,
    revenue,
    separable_features,
    stopped_after,
    values,
)
from scipy import optimize
from typer.testing import CliRunner

import lpadp
from lpadp.cli import app
from lpadp.models import NetworkRevenue
from lpadp.models.revenue import read_network, recursion, subnetworks
from lpadp.models.revenue.subnetworks import best_groups

METHODS = ["deterministic", "affine", "piecewise-linear", "subnetworks"]
DATA = Path(__file__).parents[4] / "shared" / "data" / "revenue"


@examples(25)
@given(networks)
def test_the_deterministic_lp_is_the_textbook_one(model):
    fares = np.outer(model.discount ** np.arange(model.horizon), model.fares).ravel()
    limits = [(0, demand) for demand in model.probabilities.ravel()]
    uses = np.tile(model.incidence, model.horizon)
    best = -optimize.linprog(-fares, uses, model.capacities, bounds=limits).fun
    assert lpadp.solve(model, "deterministic").bound == pytest.approx(best, abs=1e-6)


@examples(25)
@given(networks)
def test_the_compact_affine_lp_equals_the_listed_one(model):
    solution, features = lpadp.solve(model, "affine"), affine_features(model)
    assert solution.status == "solved"
    assert solution.bound == pytest.approx(approximate_lp(model, features), abs=1e-6)
    for t in range(model.horizon):
        assert solution.value(every_state(model), t) == pytest.approx(
            features @ solution.weights[t]
        )


@pytest.mark.parametrize("discount", [None, 0.99])
def test_the_affine_lp_loses_nothing_by_merging_early_periods(discount):
    chances = np.outer(np.linspace(1, 2, 60), [0.05, 0.06, 0.04])
    model = NetworkRevenue([4, 5], [[1, 0, 1], [0, 1, 1]], [3, 4, 9], chances, discount=discount)
    solution = lpadp.solve(model, "affine")
    assert solution.iterations < 4  # The fourth round would hold every period.
    assert solution.bound == pytest.approx(approximate_lp(model, affine_features(model)))


@examples(25)
@given(networks)
def test_the_best_split_of_fares_equals_the_listed_separable_lp(model):
    solution = lpadp.solve(model, "piecewise-linear")
    listed = approximate_lp(model, separable_features(model))
    assert solution.status == "solved"
    assert solution.bound == pytest.approx(listed, rel=1e-4, abs=1e-6)


@examples(25)
@given(networks)
def test_a_small_network_is_solved_exactly(model):
    solution, optimal = lpadp.solve(model), values(model)
    assert (solution.method, solution.status) == ("subnetworks", "solved")
    assert solution.bound == pytest.approx(optimal[0, -1])
    assert values(model, solution.policy) == pytest.approx(optimal)


@examples(120)
@given(networks, st.sampled_from(METHODS), st.integers(0, 12), st.booleans())
def test_no_bound_crosses_the_optimum_wherever_a_solve_stops(model, method, stage, interrupt):
    with stopped_after(int(1.8**stage) - 1, interrupt):
        solution = lpadp.solve(model, method)
    optimal = values(model)
    assert solution.bound >= optimal[0, -1] - 1e-9
    if method != "subnetworks":
        for t in range(model.horizon + 1):
            assert (solution.value(every_state(model), t) >= optimal[t] - 1e-9).all()


@pytest.mark.parametrize("method", METHODS)
def test_a_solve_that_is_cut_short_says_so_and_has_a_policy(method):
    model = random_network(3, least_seats=1)
    with stopped_after(0, interrupt=True):
        interrupted = lpadp.solve(model, method)
    late = lpadp.solve(model, method, time_limit=1e-9)
    assert (interrupted.status, late.status) == ("interrupted", "time_limit")
    assert 0 < revenue(model, late.policy) <= late.bound


@examples(20)
@given(st.integers(0, 10**6), st.sampled_from([1, 20, 100]))
def test_groups_give_a_bound_between_the_optimum_and_that_of_single_legs(seed, max_states):
    model = random_network(seed, legs=5, itineraries=8, periods=8, most_seats=2, least_seats=1)
    with mock.patch.object(subnetworks, "_GROUP_ENTRIES", 1):
        joined = lpadp.solve(model, max_states=max_states)
    single = lpadp.solve(model, "piecewise-linear", tol=1e-4)
    assert revenue(model) - 1e-9 <= joined.bound <= single.bound + 1e-9


@pytest.mark.parametrize("room", [10**6, 5200], ids=["every period", "every other period"])
def test_pairs_of_legs_recover_most_of_what_single_legs_lose(room):
    incidence = np.hstack([np.eye(4), [[1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 1, 0], [0, 1, 0, 1]]])
    fares = incidence.sum(axis=0) * [9, 11, 10, 12, 9, 10, 8, 9]
    chances = np.kron(np.linspace([1, 0], [0, 0.6], 40), np.full(8, 0.12))
    model = NetworkRevenue([6, 5, 7, 5], np.tile(incidence, 2), [*fares, *4 * fares], chances)
    with mock.patch.multiple(subnetworks, _GROUP_ENTRIES=1, _PAIR_ENTRIES=room):
        paired = lpadp.solve(model, max_states=1)
    single, best = lpadp.solve(model, "piecewise-linear"), revenue(model)
    assert best - revenue(model, paired.policy) < (best - revenue(model, single.policy)) / 2


def test_how_the_groups_were_chosen_is_said_once_and_is_no_warning():
    solution = lpadp.solve(random_network(3, least_seats=1))
    assert solution.notes == ()
    assert [line.split(" from ")[0] for line in solution.describe()] == ["bid prices", "bound"]


def test_a_table_that_cores_share_gives_the_optimum():
    model = random_network(5, legs=4, itineraries=9, periods=12, least_seats=5, most_seats=7)
    with mock.patch.object(recursion, "_CELLS_PER_CORE", 100):
        assert lpadp.solve(model).bound == pytest.approx(revenue(model), rel=1e-12)


@examples(15)
@given(st.integers(0, 10**6))
def test_groups_are_the_best_that_fit(seed):
    rng = np.random.default_rng(seed)
    gains, cells = np.triu(rng.random((5, 5)), 1), rng.integers(3, 8, 5)
    groups, gain = best_groups(gains + gains.T, cells, 100, rng)
    assert sorted(itertools.chain(*groups)) == list(range(5))
    assert all(cells[legs].prod() <= 100 for legs in groups)
    best = max(
        gains[np.equal.outer(labels, labels)].sum()
        for labels in itertools.product(*(range(leg + 1) for leg in range(5)))
        if np.bincount(labels, np.log(cells)).max() <= math.log(100.5)
    )
    assert 0.9 * best <= gain <= best + 1e-12


@pytest.mark.parametrize("method", METHODS)
def test_a_policy_accepts_what_its_values_make_worthwhile(method):
    model = random_network(7, periods=12, least_seats=2, discount=0.9)
    solution, states = lpadp.solve(model, method), every_state(model)
    for t in (0, 5, 11):
        accepted, later = solution.policy(states, t=t), solution.value(states, t + 1)
        assert accepted.dtype == bool
        for j, route in enumerate(model.incidence.T):
            possible = (states >= route).all(axis=1)
            price = later[possible] - solution.value(states[possible] - route, t + 1)
            gain = model.fares[j] - model.discount * price
            clear = abs(gain) > 1e-5
            assert np.array_equal(accepted[possible, j][clear], gain[clear] > 0)
            assert not accepted[~possible, j].any()
    estimate = lpadp.evaluate(model, solution.policy, exact=False)
    assert abs(estimate.mean - revenue(model, solution.policy)) < 2 * estimate.half_width


def test_a_fare_that_equals_its_price_leaves_seats_for_the_dearer_requests_to_come():
    model = NetworkRevenue([5], [[1, 1]], [1, 10], [[1, 0]] * 8 + [[0, 1]] * 3)
    rules = model.heuristics()
    assert revenue(model, rules["first-come"]) == 5
    assert revenue(model, rules["fixed-prices"]) == 2 + 30


@pytest.mark.parametrize("unit", [1e-9, 1e9])
@pytest.mark.parametrize("method", METHODS)
def test_the_unit_of_money_does_not_matter(method, unit):
    model = random_network(11, least_seats=1)
    other = NetworkRevenue(model.start, model.incidence, unit * model.fares, model.probabilities)
    bound = lpadp.solve(model, method).bound
    assert lpadp.solve(other, method).bound / unit == pytest.approx(bound, rel=1e-4)


def test_a_network_too_large_for_tables_falls_back_on_the_affine_lp():
    model = NetworkRevenue([10_000], [[1, 1]], [1, 3], [0.5, 0.25], horizon=20_000)
    with pytest.raises(lpadp.TooLargeError, match="affine"):
        lpadp.solve(model, "piecewise-linear")
    solution = lpadp.solve(model)
    assert solution.method == "affine"
    assert solution.bound == pytest.approx(3 * 5000 + 5000, abs=2)


def test_the_command_line_knows_the_familys_methods():
    def run(*arguments):
        return CliRunner().invoke(app, [*arguments, "--json"])

    solved = json.loads(run("solve", "airline", "--method", "affine").stdout)
    assert solved["method"] == "affine"
    assert 0 < solved["policy_value"]["mean"] < solved["bound"]
    compared = json.loads(run("compare", "airline", "first-come", "deterministic").stdout)
    assert [policy["name"] for policy in compared["policies"]] == ["deterministic", "first-come"]
    assert "did you mean 'affine'" in run("solve", "airline", "--method", "afine").stderr


@pytest.mark.skipif(not DATA.is_dir(), reason="the public test problems are not here")
@pytest.mark.parametrize(
    ("name", "deterministic", "affine", "lagrangian"),
    [
        ("rm_200_4_1.0_4.0", 21_531, 21_348, 20_439),
        ("rm_200_4_1.6_8.0", 30_570, 30_335, 29_413),
        ("rm_200_8_1.6_8.0", 28_608, 28_118, 26_661),
        ("rm_600_4_1.6_8.0", 46_001, 45_742, 44_555),
    ],
)
def test_topaloglus_bounds(name, deterministic, affine, lagrangian):
    model = read_network(DATA / f"{name}.txt")
    assert round(lpadp.solve(model, "deterministic").bound) == deterministic
    assert round(lpadp.solve(model, "affine").bound) == affine
    assert 0.99 * lagrangian < lpadp.solve(model, "piecewise-linear", tol=0.01).bound < lagrangian
