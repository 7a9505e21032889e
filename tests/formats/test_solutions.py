import importlib
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from pyomo_cases import pyomo_shop
from saving_cases import airline, assert_same, own_queue, refused, round_trip, table

import lpadp
from lpadp import aggregation, basis, learning
from lpadp.improvement.cautious import cautious
from lpadp.models import ControlledQueue, LostSales, QueueingNetwork, examples
from lpadp.saving.pieces import piece_class

QUICK = {"iterations": 2, "runs": 16}
KINDS_OF_VERSION_1 = {
    "basis": "function product selection sum terms",
    "cost": "second",
    "function": "bins blocks features labels table",
    "membership": "cells grid keys matrix nearest",
    "numbering": "keys states",
    "policy": "cautious fixed greedy interpolated mip on-scenarios priced random randomised table",
    "store": "beliefs linear locally-linear monotone table",
    "value": "backed-up baseline checked factors learned lifted "
    "linear none of-policy quadratic simulated staged table",
}
FAMILY = """
from lpadp.models import ControlledQueue

class Desk(ControlledQueue):
    saved_as = "desk"

    def __init__(self, rate, **criterion):
        super().__init__(rate, [0.3, 0.5], [0, 2], capacity=9, **criterion)
        self.rate = rate

    def stored(self):
        return {"rate": self.rate}

    @classmethod
    def restored(cls, stored, **criterion):
        return cls(stored.number("rate", 0, 0.5), **criterion)
"""


def with_policy(model, policy):
    """As a race returns a heuristic."""
    from lpadp.improvement.search.solve import no_value

    fields = {"method": "heuristics", "status": "solved", "seconds": 0.0, "iterations": 0}
    return lpadp.Solution(model=model, value=no_value, policy=policy, **fields)


def same_cost(loaded, solution):
    """On its own model and on the original, since a table or a family has two copies now."""
    wanted = lpadp.evaluate(solution.model, solution.policy, precision=0.3, seed=1)
    for model in (loaded.model, solution.model):
        found = lpadp.evaluate(model, loaded.policy, precision=0.3, seed=1)
        assert (found.mean, found.half_width) == (wanted.mean, wanted.half_width)


@pytest.fixture(scope="module")
def network():
    return lpadp.load("criss-cross-il", discount=0.9)


@pytest.fixture(scope="module")
def fitted(network):
    return lpadp.solve_alp(
        network, basis.Polynomial(2), states=np.indices((4, 4, 4)).T.reshape(-1, 3)
    )


def test_each_kind_that_was_ever_written_or_that_a_class_writes_can_be_read():
    kinds = {f"{a}/{b}" for a, names in KINDS_OF_VERSION_1.items() for b in names.split()}
    root = Path(lpadp.__file__).parent
    for path in root.rglob("*.py"):
        if path.relative_to(root).parts[0] != "models":
            kinds.update(re.findall(r'^ +saved_as = "(.+)"', path.read_text("utf-8"), re.MULTILINE))
    model = own_queue()
    assert [kind for kind in kinds if piece_class(kind, model) is None] == []
    assert all(piece_class(kind, model).saved_as == kind for kind in kinds)


@pytest.mark.parametrize("criterion", [{"discount": 0.9}, {"horizon": 3, "terminal": range(6)}])
@pytest.mark.parametrize(
    "method", ["exact", "alp", "aggregation", "avi", "q-learning", "actor-critic", "rollout"]
)
def test_methods_on_a_table(method, criterion, tmp_path):
    options = {} if method in ("exact", "alp", "aggregation") else QUICK
    solution = lpadp.solve(table(**criterion), method, **options)
    loaded = round_trip(solution, tmp_path)
    same_cost(loaded, solution)
    assert loaded.to_frame().equals(solution.to_frame())
    round_trip(loaded, tmp_path)
    moved = solution.for_model(table(**criterion))
    assert moved.policy(range(6)).tolist() == solution.policy(range(6)).tolist()


@pytest.mark.parametrize("method", ["exact", "alp"])
@pytest.mark.parametrize("cost", [np.eye(6, 3) + 0.2, lambda states, actions: 0.2 + actions])
def test_budgets_keep_their_randomised_and_priced_policies(method, cost, tmp_path):
    limit = 2.5 if isinstance(cost, np.ndarray) else 5.0
    solution = lpadp.solve(table(), method, constraints=lpadp.CostBudget(cost, limit))
    assert solution.prices[0] > 0
    same_cost(round_trip(solution, tmp_path), solution)


def test_a_finishing_policy_keeps_its_way_out_of_a_tie(tmp_path):
    P = np.zeros((2, 2, 2))
    P[0, 0, 0] = P[0, 1, 1] = P[1, :, 1] = 1
    model = lpadp.TabularMDP(P, rewards=[[0, 1], [0, 0]], first_axis="state", criterion="total")
    exact = lpadp.solve_exact(model)
    solution = replace(exact, policy=lpadp.greedy(model, exact.value))
    assert round_trip(solution, tmp_path).policy([0]) == 1


def test_a_table_from_a_deleted_file_keeps_its_own_action_names(tmp_path):
    rows = [f"s{n},go{n}{a},s{(n + a) % 40},1,{n * a % 7}" for n in range(40) for a in (1, 2)]
    path = tmp_path / "m.csv"
    path.write_text("\n".join(["state,action,next_state,probability,cost", *rows]))
    solution = lpadp.solve(lpadp.load(path, criterion="average"))
    path.unlink()
    assert lpadp.policy_table(round_trip(solution, tmp_path)) == lpadp.policy_table(solution)


def test_every_basis_and_a_stand_in_discount(tmp_path):
    model, states = lpadp.load("criss-cross-il"), np.indices((5, 5, 5)).T.reshape(-1, 3)
    rich = basis.Polynomial(2) + basis.Decay([0.5]) * basis.PiecewiseLinear([2], [1])
    rich += basis.Indicator([[0, 0, 0]]) + basis.Radial([[1, 2, 1]], 2.0)
    solution = lpadp.solve_alp(model, rich, states=states, discount=0.9)
    loaded = round_trip(solution, tmp_path)
    assert loaded.policy.discount == 0.9
    assert np.array_equal(loaded.value.basis(states), rich(states))


def test_heuristics_and_cautious_policies(network, fitted, tmp_path):
    restricted = network.suggest_improvement().restricted
    careful = cautious(network, fitted.value, 0.9, restricted, 3.0)
    for policy in (*network.heuristics().values(), careful, lpadp.RandomPolicy(network, 3)):
        solution = with_policy(network, policy)
        same_cost(round_trip(solution, tmp_path), solution)


def test_lookahead_and_rollout(network, fitted, tmp_path):
    base = network.heuristics()["c-mu"]
    rollout = lpadp.rollout(network, base, fitted, steps=3, runs=4, seed=5)
    for policy in (lpadp.lookahead(network, fitted, 2), rollout):
        round_trip(replace(fitted, policy=policy), tmp_path)


def test_a_search_keeps_its_winner(network, tmp_path):
    solution = lpadp.direct_search(network, halvings=0, max_trials=1)
    loaded = round_trip(solution, tmp_path)
    assert loaded.winner == solution.winner
    assert np.array_equal(loaded.parameters, solution.parameters)


@pytest.mark.parametrize(
    "scheme",
    [
        aggregation.Grid([[0, 1, 3, 6]] * 3, "simplex"),
        aggregation.Representatives(np.indices((3, 3, 3)).T.reshape(-1, 3) * 2, 2),
        aggregation.Bins([[1, 3]] * 3, disaggregation=np.indices((5, 5, 5)).T.reshape(-1, 3)),
    ],
)
def test_lifts_on_a_network(network, scheme, tmp_path):
    round_trip(lpadp.solve_aggregate(network, scheme), tmp_path)


def test_lifts_on_a_table_need_no_function(tmp_path):
    halves, shares = np.repeat(np.eye(2), 3, axis=0), np.repeat(np.eye(2), 3, axis=1) / 3
    for scheme in (aggregation.Hard(lambda x: x[:, 0] % 2), aggregation.Soft(halves, shares)):
        options = {"shared_action": True, "baseline": lambda x: np.sqrt(x[:, 0])}
        round_trip(lpadp.solve_aggregate(table(), scheme, **options), tmp_path)
    own = basis.Polynomial(1) + (lambda x: np.cos(x[:, 0]))
    round_trip(lpadp.solve_alp(table(), own), tmp_path)


def test_own_functions_are_asked_for_and_checked(network, tmp_path):
    def roots(states):
        return np.sqrt(states)

    def longest(states):
        return np.array(["a", "b", "c"])[states.argmax(axis=1)]

    states = np.indices((4, 4, 4)).T.reshape(-1, 3)
    solution = lpadp.solve_alp(network, basis.Polynomial(1) + roots, states=states)
    round_trip(solution, tmp_path, functions=[longest, lambda x: x**0.5])
    refused("needs the function 'roots'.*functions=", tmp_path / "plan")
    refused("none of the functions given", tmp_path / "plan", functions=lambda x: x**0.51)
    lifted = lpadp.solve_aggregate(network, aggregation.Hard(longest, states))
    round_trip(lifted, tmp_path, functions=longest)


def test_an_exact_table_that_was_cut_off(tmp_path):
    model = ControlledQueue(0.2, [0.2, 0.5], [0, 3])
    solution = lpadp.solve_exact(model)
    loaded, far = round_trip(solution, tmp_path), [10**5]
    assert loaded.truncation and loaded.value(far) == solution.value(far)
    round_trip(lpadp.solve_exact(lpadp.truncated(model, 7)), tmp_path)


def test_lost_sales_and_sysadmin(tmp_path):
    demand = {"distribution": "poisson", "mean": 1}
    shop, ring = LostSales(2, penalty=4, demand=demand), lpadp.load("sysadmin-ring-10")
    for solution in (
        lpadp.solve_exact(shop),
        lpadp.solve_exact(shop.with_criterion(horizon=4)),
        with_policy(shop, shop.capped_base_stock(4, 2)),
        with_policy(ring, ring.heuristics()["safest-first"]),
        lpadp.solve_alp(ring, states=ring.box.states()[::3]),
    ):
        same_cost(round_trip(solution, tmp_path), solution)
        assert lpadp.load_solution(tmp_path / "plan", solution.model).model is solution.model


@pytest.mark.parametrize("method", ["affine", "piecewise-linear", "subnetworks"])
def test_bid_prices(method, tmp_path):
    solution = lpadp.solve(airline(discount=0.97, legs=["AB", "BC"]), method)
    loaded = round_trip(solution, tmp_path)
    same_cost(loaded, solution)
    assert loaded.model.coordinate_names == ["AB", "BC"]


def test_learning_stores(tmp_path):
    class Mean:
        def fit(self, X, y):
            self.level = y.mean()

        def predict(self, X):
            return self.level + X[:, 0]

    for store in (
        learning.Monotone([6]),
        learning.CorrelatedBeliefs(np.arange(6), np.eye(6) + 0.5, 1.0),
        learning.LocallyLinear(lambda x: x // 3),
        learning.Table(key=lambda x: x // 2),
        Mean(),
    ):
        round_trip(learning.value_iteration(table(), store, **QUICK), tmp_path)
    with pytest.raises(lpadp.InputError, match="Regressor store, which is not data"):
        learning.value_iteration(own_queue(), Mean(), **QUICK).save(tmp_path / "other")
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize("kind", ["AssetSelling", "NomadicTrucker", "AmericanPut"])
def test_simulators_need_only_their_model(kind, tmp_path):
    solution = lpadp.solve(getattr(examples, kind)(), **QUICK)
    round_trip(solution, tmp_path, getattr(examples, kind)())


def test_a_model_of_ones_own_is_recognised_by_what_it_does(tmp_path):
    solution, path = lpadp.solve_exact(own_queue()), tmp_path / "plan"
    round_trip(solution, tmp_path, own_queue(speeds=(1, 0)))
    refused("model of your own", path)
    for change, message in [
        ({"arrival": 0.300001}, "other next states or other probabilities"),
        ({"price": 2.5}, r"state \(0,\), action 1 has an expected cost of 2.5, not 2"),
        ({"room": 301}, r"in state \(300,\)"),
        ({"speeds": (0,)}, "action 1 is no longer available"),
        ({"discount": 0.8}, "discounted at 0.8, not discounted at 0.9"),
        ({"sense": "max"}, "sense is max, not min"),
        ({"start": (1,)}, "starts at"),
    ]:
        refused(message, path, own_queue(**change))


def test_a_limit_far_from_the_start_is_noticed_and_compiling_is_not(tmp_path):
    def tandem(room, wrap=lambda function: function):
        def outcomes(state, action):
            x, y = state
            moved = 1 if x > 0 and y < room else 0
            cost = float(x + y)
            return [
                (0.01, (x + 1, y), cost),
                (0.5, (x - moved, y + moved), cost),
                (0.49, (x, max(y - 1, 0)), cost),
            ]

        return lpadp.MDP(wrap(lambda state: [0]), wrap(outcomes), (0, 0), discount=0.9)

    model = tandem(150)
    with_policy(model, lpadp.RandomPolicy(model)).save(tmp_path / "plan")
    assert lpadp.load_solution(tmp_path / "plan", tandem(150, numba.njit)).model.is_compiled
    refused(r", 150\), action 0 has other", tmp_path / "plan", tandem(151))


def test_a_given_model_is_checked_against_the_one_in_the_file(network, fitted, tmp_path):
    fitted.save(path := tmp_path / "plan")
    queues = [queue.model_dump() for queue in network.topology.queues]
    assert_same(
        lpadp.load_solution(
            path, QueueingNetwork(queues, discount=0.9, clock_rate=network.clock_rate)
        ),
        fitted,
    )
    for change, message in (({"holding_cost": 2}, "expected cost"), ({"capacity": 999}, "999")):
        changed = [*queues[:2], queues[2] | change]
        refused(
            message, path, QueueingNetwork(changed, discount=0.9, clock_rate=network.clock_rate)
        )
    lpadp.solve_exact(table()).save(path)
    refused("in state 'NA', action 'keep'", path, table(1))


def test_for_model_looks_ahead_on_the_new_rates(network, fitted):
    queues = [queue.model_dump() for queue in network.topology.queues]
    slower = QueueingNetwork([queues[0] | {"service_rate": 0.1}, *queues[1:]], discount=0.9)
    moved, states = fitted.for_model(slower), np.indices((6, 6, 6)).T.reshape(-1, 3)
    assert np.array_equal(moved.policy(states), lpadp.greedy(slower, fitted.value)(states))
    assert not np.array_equal(moved.policy(states), fitted.policy(states))
    assert moved.objective is None and moved.policy.model is slower
    with pytest.raises(lpadp.InputError, match="another shape"):
        fitted.for_model(lpadp.load("four-queue"))


def test_a_table_is_not_moved_to_a_model_with_states_that_it_lacks():
    solution = lpadp.solve_exact(own_queue(room=5))
    assert solution.for_model(own_queue(0.2, room=5)).policy([5]) == solution.policy([5])
    with pytest.raises(lpadp.InputError, match=r"leads to \(6,\)"):
        solution.for_model(own_queue(room=6))


def test_decisions_by_mip(tmp_path):
    model = pyomo_shop(0, discount=0.9)
    value = basis.linear_value(basis.Polynomial(1), [0.0, -1.0, -2.0], 2)
    solution = replace(with_policy(model, lpadp.greedy(model, value)), value=value)
    solution.save(path := tmp_path / "plan")
    loaded, states = lpadp.load_solution(path, pyomo_shop(0, discount=0.9)), [[0, 0], [1, 0]]
    assert np.array_equal(loaded.policy(states), solution.policy(states))
    assert loaded.action_values(states).chosen.tolist() == [True, True]
    refused("not the model that was solved", path, pyomo_shop(1, discount=0.9))


def test_a_models_own_heuristic_and_basis_come_with_it(tmp_path):
    from lpadp.alp import AlpSuggestion, Visits

    def model():
        made = own_queue()
        rules = {f"over-{n}": lambda x, n=n: 1 * (x[:, 0] > n) for n in (1, 4)}
        suggestion = AlpSuggestion(basis.Polynomial(1) + (lambda x: x**1.5), Visits())
        made.heuristics, made.suggest_alp = lambda: rules, lambda: suggestion
        return made

    solved = model()
    round_trip(with_policy(solved, solved.heuristics()["over-4"]), tmp_path, model())
    round_trip(lpadp.solve_alp(solved, states=range(301)), tmp_path, model())


def test_a_factored_model_of_ones_own(tmp_path):
    def machine(wear):
        ageing = lpadp.Local([0], [[1 - wear, wear], [0, 1]])
        repair = lpadp.Action({0: lpadp.Local([], [1, 0])}, [lpadp.Local([], 3.0)])
        actions = [lpadp.Action(), repair]
        return lpadp.FactoredModel([ageing], [lpadp.Local(0, [0, 1])], actions, discount=0.9)

    round_trip(lpadp.solve_exact(machine(0.1)), tmp_path, machine(0.1))
    refused("other probabilities", tmp_path / "plan", machine(0.11))


def test_a_family_of_another_package(tmp_path, monkeypatch):
    (tmp_path / "desks.py").write_text(FAMILY)
    (info := tmp_path / "desks-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: desks\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[lpadp.families]\ndesk = desks:from_instance\n")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        round_trip(lpadp.solve_exact(importlib.import_module("desks").Desk(0.2)), tmp_path)
    refused("family 'desk'; install", tmp_path / "plan")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NewSolution(lpadp.Solution):
    figure: object = None
    criterion: str = "regret"
    solver: object = print
    samples: object = field(default=(1, 2), metadata={"saved_as": None})
    second_value: object = field(default=lambda x: x[:, 0] ** 2, metadata={"saved_as": "value"})


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
ARRAYS = arrays.arrays(st.sampled_from("?if"), arrays.array_shapes(min_dims=0, min_side=0))
FIGURES = st.recursive(
    SCALARS | ARRAYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=5,
)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(figure=FIGURES)
def test_a_new_methods_figures_are_kept_and_its_working_is_not(tmp_path_factory, figure):
    model, path = table(), tmp_path_factory.mktemp("new") / "plan"
    solution = NewSolution(**vars(with_policy(model, lpadp.RandomPolicy(model))), figure=figure)
    for _ in range(2):
        solution.save(path)
        solution = lpadp.load_solution(path)
        np.testing.assert_equal(solution.figure, figure)
        assert (solution.criterion, solution.second_value([3])) == ("regret", 9)
        assert not hasattr(solution, "solver") and not hasattr(solution, "samples")


def test_the_librarys_methods_keep_their_own_figures(network, fitted, tmp_path):
    loaded = round_trip(fitted, tmp_path)
    assert (loaded.criterion, loaded.violation) == (fitted.criterion, fitted.violation)
    assert not hasattr(loaded, "states") and not hasattr(loaded, "relevance")
    for each in (loaded, round_trip(loaded, tmp_path)):
        assert each.error_bound is each.algorithm is each.post_decision_value is None
    learned = lpadp.solve(examples.AssetSelling(), **QUICK)
    loaded = round_trip(learned, tmp_path, examples.AssetSelling())
    after = learned.model.post_decision(learned.model.start[None], np.zeros((1, 1), int), 0)
    assert loaded.post_decision_value(after) == learned.post_decision_value(after)


def test_a_policy_of_a_class_that_no_reader_knows_is_saved_as_a_function(tmp_path):
    class Shifts:
        saved_as, schedule = "policy/shifts", "nights"

        def __call__(self, states):
            return np.asarray(states)[:, 0] % 2

        def stored(self):
            return {}

    model = own_queue(room=9)
    with_policy(model, Shifts()).save(tmp_path / "plan")
    loaded = lpadp.load_solution(tmp_path / "plan", model, functions=Shifts())
    assert loaded.policy([[2], [3]]).tolist() == [0, 1]
