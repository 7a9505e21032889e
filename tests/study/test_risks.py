"""Races see rare outcomes that their runs never draw, and hold on to an exact policy."""

import dataclasses

import numpy as np
import pytest

import lpadp
from lpadp.improvement.search.race import SearchRace
from lpadp.runtime.time_limits import OutOfTime
from lpadp.simulation.knockout import Knockout
from lpadp.study.methods import METHODS

CRITERIA = [{"discount": 0.9}, {"criterion": "average"}, {"horizon": 20}, {"criterion": "total"}]
ONLY_RULES = ["exact", "alp", "aggregation", "improvement"]
LEVELS = np.arange(4)[:, None]


def plant(chance, bill, price, is_forever=False, **criterion):
    """Wear is 0 to 3. Action 0 may lead to the bill in state 4, and action 1 has a price."""
    ending = 0.1 * (criterion.get("criterion") == "total")
    P, costs = np.zeros((6, 2, 6)), np.zeros((6, 2))
    for wear in range(4):
        P[wear, 0, 4], P[wear, :, 5], costs[wear] = chance, ending, (5 + wear, 5 + wear + price)
        for after in 0, min(wear + 1, 3):
            P[wear, :, after] = (1 - ending - np.array([chance, 0])) / 2
    P[4, :, 4 * is_forever], P[5, :, 5 * bool(ending)], costs[4] = 1, 1, bill
    return lpadp.TabularMDP(P, costs=costs, **criterion)


def excess(model, policy):
    """Over the better of the two fixed actions, as a share."""
    best = min(lpadp.evaluate_exact(model, np.full(6, action)).mean for action in (0, 1))
    return (lpadp.evaluate_exact(model, policy).mean - best) / abs(best)


@pytest.mark.parametrize("criterion", CRITERIA, ids=str)
@pytest.mark.parametrize(("bill", "price"), [(1e10, 3), (1e8, 3), (-4e9, -2)])
def test_the_rules_are_ranked_with_their_rare_costs_and_gains(criterion, bill, price):
    model = plant(1e-9, bill, price, **criterion)
    assert excess(model, lpadp.solve(model, exclude=ONLY_RULES).policy) < 1e-9


@pytest.mark.parametrize("criterion", CRITERIA[:2], ids=str)
def test_a_fit_that_runs_the_risk_does_not_beat_the_start(criterion):
    model = plant(1e-9, 1e10, 3, **criterion)
    solution = lpadp.improve(model, lpadp.FixedPolicy(model, 1))
    assert excess(model, solution.policy) < 1e-9


def test_a_rare_ruin_counts_in_full_under_average_cost():
    model = plant(1e-12, 20, 3, is_forever=True, criterion="average")
    assert (lpadp.solve(model, exclude=ONLY_RULES).policy(LEVELS) == 1).all()


def depot():
    """Orders of up to 3 arrive at once, and unmet demand waits. Ordering up to 3 costs 1.5."""

    def outcomes(state, order):
        left = [state[0] + order - demand for demand in range(4)]
        return [(0.25, stock, max(stock, -20 * stock)) for stock in left]

    return lpadp.MDP(lambda state: range(4), outcomes, 0, criterion="average")


@pytest.mark.parametrize("is_settled", [True, False])
@pytest.mark.parametrize(
    "last", [(Knockout, "enter"), (Knockout, "run"), (SearchRace, "_enter"), (SearchRace, "steps")]
)
def test_an_exact_policy_is_kept_wherever_the_time_ends(monkeypatch, is_settled, last):
    def out_of_time(*given, **options):
        raise OutOfTime

    model = depot()
    exact = lpadp.solve_exact(model, box=lpadp.Box([-40], [40]))
    exact = exact if is_settled else dataclasses.replace(exact, status="time_limit")
    monkeypatch.setattr("lpadp.study.auto.exact_if_it_fits", lambda *given: exact)
    monkeypatch.setattr(*last, out_of_time)
    solution = lpadp.solve(model, time_limit=600)
    assert lpadp.evaluate(model, solution.policy).mean == pytest.approx(1.5)


def test_a_rule_that_never_ends_loses_even_after_one_round(monkeypatch):
    def outcomes(state, action):
        """Action 0 does the dear half of the work at once, and never the rest."""
        left = state[0]
        after = min(left, 30) if action == 0 else max(left - 1, 0)
        return [(1.0, after, float(left))]

    def out_of_time(*given):
        raise OutOfTime

    monkeypatch.setattr(Knockout, "run", out_of_time)
    model = lpadp.MDP(lambda state: [0, 1], outcomes, 60, criterion="total")
    assert lpadp.evaluate(model, lpadp.solve(model, exclude=ONLY_RULES).policy).stable


@pytest.mark.parametrize("lists_actions", [True, False])
def test_a_method_that_had_no_time_says_so_first(monkeypatch, lists_actions):
    def untried(model, **options):
        fields = {"method": "alp", "status": "time_limit", "seconds": 0, "iterations": 0}
        return lpadp.Solution(model=model, value=None, policy=lpadp.FixedPolicy(model, 0), **fields)

    model = plant(0.1, 1, 3, horizon=5)
    monkeypatch.setitem(METHODS, "alp", dataclasses.replace(METHODS["alp"], function=untried))
    if not lists_actions:
        monkeypatch.setattr("lpadp.study.auto._only_method", lambda *given: "alp")
    solution = lpadp.solve(model, exclude=["exact", "aggregation", "improvement"], time_limit=600)
    assert solution.status == "time_limit" and "too short" in solution.describe()[0]


def test_a_cost_after_two_unlikely_steps_is_weighed_too():
    def outcomes(state, inspect):
        if state[0] == 2:
            return [(1.0, 0, 1e13)]
        chance = 1e-6 * (1 - inspect)
        return [(1 - chance, 0, 1.0 + 3 * inspect), (chance, state[0] + 1, 1.0)]

    model = lpadp.MDP(lambda state: [0, 1], outcomes, 0, criterion="average")
    assert lpadp.evaluate(model, lpadp.solve(model, exclude=ONLY_RULES).policy).mean == 4
