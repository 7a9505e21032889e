"""The worked tables of Powell's chapter 17, with their misprints corrected, and its examples."""

import numpy as np
import pytest

import lpadp
from lpadp import learning
from lpadp.learning import Table, epsilon_greedy, harmonic
from lpadp.models import examples

PRICES = np.array(
    [
        [1.21, 1.09, 1.15, 1.17, 1.08, 1.12, 1.16, 1.22, 1.08, 1.15],
        [1.08, 1.12, 1.08, 1.12, 1.15, 1.22, 1.14, 1.18, 1.11, 1.14],
        [1.17, 1.17, 1.22, 1.18, 1.10, 1.23, 1.13, 1.21, 1.09, 1.18],
        [1.15, 1.13, 1.35, 1.15, 1.27, 1.17, 1.19, 1.28, 1.10, 1.22],
    ]
).T
"""Table 17.3."""


class ScriptedOffers(examples.AssetSelling):
    """A single path gets the given offers. Expected rewards do not depend on the draws."""

    def __init__(self, offers):
        super().__init__(3, holding_cost=2)
        self.script = iter([price for row in offers for price in [*row, 0]])

    def noise(self, rng, count, t):
        return np.full(count, next(self.script) if count == 1 else 0.0)


def held_values(offers, double_pass):
    def hold(states, t):
        return (t == 3) * states[:, 0].astype(int)

    solution = learning.value_iteration(
        ScriptedOffers(offers),
        Table(harmonic()),
        post_decision=True,
        double_pass=double_pass,
        exploration=hold,
        runs=1,
        iterations=len(offers),
    )
    assert solution.chosen.iterations == len(offers)
    return [solution.post_decision_value([1], t).item() for t in range(3)]


@pytest.mark.parametrize(
    ("rows", "expected"), [(1, [30, 34, 31]), (2, [31, 31.5, 30.5]), (3, [32.33, 30.5, 31.33])]
)
def test_table_17_1_single_pass(rows, expected):
    offers = [[30, 34, 31], [24, 21, 30], [35, 24, 33]][:rows]
    assert held_values(offers, False) == pytest.approx(expected, abs=0.005)


def test_table_17_2_double_pass():
    assert held_values([[30, 34, 31]], True) == pytest.approx([30, 34, 31])
    assert held_values([[30, 34, 31], [24, 21, 27]], True) == pytest.approx([26.5, 29.5, 29])


def rule_at_time_3(prices, **options):
    paths = np.stack([prices[:, :-1], prices[:, 1:]], axis=2)
    payoffs = np.maximum(1.2 - prices[:, 1:], 0)

    def basis(x):
        return np.column_stack([x[:, 0] ** 0, x[:, 0], x[:, 1], x[:, 1] ** 2])

    rule = learning.fit_stopping(
        paths, payoffs, basis, discount=0.95, in_the_money=False, **options
    )
    return rule, paths, payoffs


def test_tables_17_4_to_17_6_regression():
    rule, _, payoffs = rule_at_time_3(PRICES)
    assert payoffs[:, -1] == pytest.approx([0.05, 0.07, 0, 0.05, 0, 0.03, 0.01, 0, 0.1, 0])
    assert rule.stores[1].weights == pytest.approx([2.9321, -0.2187, -4.3692, 1.7932], abs=1e-4)

    misprinted = PRICES.copy()
    misprinted[6, 1] = 1.44
    rule, paths, payoffs = rule_at_time_3(misprinted)
    assert rule.stores[1].weights == pytest.approx([0.0058, -0.1234, 0.6011, -0.3903], abs=1e-4)
    holding = [4155, 3662, 2497, 3346, 5285, 414, 899, 1610, 6032, 3099]
    assert rule.continuation(paths[:, 1], 1) == pytest.approx(0.95e-5 * np.array(holding), abs=2e-5)
    assert (np.flatnonzero(rule.stops(paths[:, 1], payoffs[:, 1], 1)) + 1).tolist() == [5, 7, 9]


@pytest.mark.parametrize("realised", [True, False])
def test_both_kinds_of_observation_at_time_2(realised):
    rule, paths, payoffs = rule_at_time_3(PRICES, realised=realised)
    holding = rule.continuation(paths[:, 1], 1)
    worth = np.where(
        payoffs[:, 1] > holding, payoffs[:, 1], 0.95 * payoffs[:, 2] if realised else holding
    )
    features = np.c_[np.ones(10), paths[:, 0], paths[:, 0, 1] ** 2]
    assert rule.stores[0].weights == pytest.approx(np.linalg.lstsq(features, worth)[0], abs=1e-4)


def test_the_put_has_its_published_value():
    model = examples.AmericanPut(36, 0.2, 1)
    rule = model.fit(20_000)
    assert model.price(rule, 10_000).mean == pytest.approx(4.478, rel=0.005)
    plain = lpadp.evaluate(model, model.policy(rule), 0.03)
    assert abs(plain.mean - 4.478) < 2 * plain.half_width


def test_the_general_methods_also_learn_to_hold_the_put():
    model = examples.AmericanPut(dates=5)
    for solution in (lpadp.solve(model, iterations=10), lpadp.solve_aggregate(model)):
        assert lpadp.evaluate(model, solution.policy, 0.02).mean > 4.2  # At once it pays 4.


@pytest.mark.parametrize("method", [learning.value_iteration, learning.policy_iteration])
def test_asset_selling_finds_the_thresholds(method):
    thresholds = [0.5]
    while len(thresholds) < 10:
        thresholds.insert(0, (1 + thresholds[0] ** 2) / 2)
    solution = method(examples.AssetSelling(), post_decision=True, iterations=30, runs=256)
    found = [solution.post_decision_value([1], t).item() for t in range(10)]
    assert found == pytest.approx(500 + 100 * np.array(thresholds), abs=9)
    assert solution.policy([[1, 599], [1, 560]], t=1).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("options", "escapes"),
    [
        ({"exploration": epsilon_greedy(0)}, False),
        ({"exploration": epsilon_greedy(0), "initial": 200.0}, True),
        ({"exploration": epsilon_greedy(0.2)}, True),
        ({"exploration": learning.boltzmann(10)}, True),
        ({"exploration": learning.interval_estimation(2)}, True),
        ({"exploration": learning.perturbed(10)}, True),
    ],
)
def test_only_exploration_escapes_the_trap(options, escapes):
    model, settings = examples.exploration_trap(), {"starts": "start", "runs": 8, "iterations": 5}
    table = Table(learning.constant(0.5), options.get("initial", 0.0))
    for solution in (
        learning.q_learning(model, step=table.step, **options, **settings),
        learning.value_iteration(model, table, exploration=options["exploration"], **settings),
    ):
        assert solution.policy([0]).item() == escapes


def test_an_optimistic_trucker_sees_more_cities_and_earns_more():
    model, results = examples.NomadicTrucker(), []
    for initial in (0.0, 1000.0):
        solution = learning.value_iteration(
            model,
            Table(harmonic(20), initial),
            post_decision=True,
            exploration=epsilon_greedy(0),
            runs=1,
            length=500,
            iterations=1,
        )
        results.append((solution.post_decision_value(np.arange(12)) != initial).sum())
    assert results[0] < results[1] == 12


def test_the_shortest_path_learns_each_nodes_expected_cost():
    model, rng = examples.ShortestPath(layers=3), np.random.default_rng(0)
    exact = np.zeros(model.goal + 1)
    for node in reversed(range(model.goal)):
        seen = model.mean_costs[node] * rng.uniform(0, 2, (20_000, 3))
        exact[node] = (seen + exact[model.heads[node]]).min(axis=1).mean()
    solution = learning.value_iteration(model, post_decision=True, iterations=30)
    nodes = np.arange(1, model.goal + 1)
    assert solution.post_decision_value(nodes) == pytest.approx(exact[1:], abs=1)


@pytest.mark.parametrize(
    ("model", "optimum", "share"),
    [
        (examples.Budgeting(30, 6), 6 * 5**0.5, 0.99),
        (examples.Budgeting(30, 6, log=True), 6 * np.log(5), 0.99),
        (examples.Inventory(4), None, 0.93),
        (examples.LoseTicTacToe(), None, 0.9),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_post_decision_values_nearly_solve_the_exercises(model, optimum, share):
    solution = learning.value_iteration(model, post_decision=True, iterations=50)
    exact = lpadp.solve_exact(model).value(model.start[None]).item()
    assert exact == pytest.approx(optimum or exact)
    assert lpadp.evaluate_exact(model, solution.policy).mean >= share * exact


def test_the_tic_tac_toe_features_of_figure_17_8():
    board = np.array([[0, 0, 1, 1, -1, -1, -1, 1, -1]])
    assert examples.LoseTicTacToe.features(board).tolist() == [[1, 0, 1, 1]]


def test_blood_follows_the_substitutions_and_learning_saves_it_for_surges():
    from lpadp.models.examples.blood import LINKS, TYPES

    pairs = {(TYPES[stock % 8], TYPES[demand % 8]) for stock, demand in LINKS}
    assert len(pairs) == 27
    assert {to for of, to in pairs if of == "A-"} == {"A-", "A+", "AB-", "AB+"}

    model, rng = examples.BloodManagement(weeks=5), np.random.default_rng(1)
    arrivals = np.array([model.noise(rng, 10, t) for t in range(model.horizon)])
    foresight = np.array([model.perfect_information(arrivals[:-1, n]) for n in range(10)])
    used = []
    for policy in (model.heuristics()["myopic"], lpadp.solve(model, iterations=10).policy):
        states, total = np.tile(model.start, (10, 1)), 0
        for t, noise in enumerate(arrivals):
            actions = policy(states, t)
            assert model.allows(states, actions, t).all()
            states, rewards = model.step(states, actions, noise, t)
            total += rewards
        assert (total <= foresight + 1e-6).all()
        # Five fresh units of O-, and five elective operations that need AB+.
        used.append(policy(5 * (np.eye(40)[0] + np.eye(40)[39]), 2).sum())
    assert used[0] == 5 > used[1]
