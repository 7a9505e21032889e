"""Nothing that holds only for a model is handed on to a truncated or changed copy of it."""

import contextlib
import copy
from pathlib import Path

import numpy as np
import pytest
from factored_cases import random_factored
from hypothesis import given, settings
from hypothesis import strategies as st
from queueing_bound_cases import networks, optimum, queue
from reference import random_arrays, service_actions, service_outcomes
from revenue_cases import random_network

import lpadp
from lpadp.basis import Polynomial
from lpadp.basis.value import linear_value
from lpadp.mdp.box import Box
from lpadp.models.controlled_queue import ControlledQueue
from lpadp.models.lost_sales import LostSales
from lpadp.models.queueing import QueueingNetwork
from lpadp.simulation.replications import Replications

FAMILIES = {
    "network": lambda seed: lpadp.load("criss-cross-bh"),
    "queue": lambda seed: ControlledQueue(0.3, [0.2, 0.35], [0, 1 + seed % 5]),
    "lost sales": lambda seed: LostSales(
        2, penalty=4, demand={"distribution": "poisson", "mean": 2}
    ),
    "revenue": lambda seed: random_network(seed, least_seats=2),
    "factored": lambda seed: random_factored(seed, discount=0.9),
    "functions": lambda seed: lpadp.MDP(service_actions, service_outcomes, (0,), discount=0.9),
    "table": lambda seed: lpadp.TabularMDP(*random_arrays(seed), discount=0.9),
}


def around(model, reach):
    return lpadp.truncated(model, Box(model.start - reach, model.start + reach))


def changed(model, change):
    if change == "copy":
        return copy.copy(model)
    if change == "smaller":
        return model.smaller_copy(20)[0] if lpadp.mdp.offers(model, "smaller_copy") else model
    if isinstance(change, int):
        return around(model, change)
    with contextlib.suppress(lpadp.InputError):
        return model.with_criterion(**change)
    return model


CHANGES = st.sampled_from(
    ["copy", "smaller", 1, 2, 4, {"discount": 0.6}, {"horizon": 3}, {"criterion": "average"}]
)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=6)
@given(st.integers(0, 99), st.lists(CHANGES, min_size=1, max_size=3))
def test_no_bound_crosses_the_optimum_of_a_copy(family, seed, changes):
    model = FAMILIES[family](seed)
    for change in changes:
        model = changed(model, change)
    if not model.is_finite:
        model = around(model, 3)
    exact = lpadp.solve_exact(model, 1e-8)
    best = exact.value(model.start[None])[0] if exact.gain is None else exact.gain
    proved = [lpadp.bound(model), getattr(model, "quadratic_bound", lambda: None)()]
    bounds = [exact.bound, *(each.value for each in proved if each is not None)]
    if family in ("network", "queue", "functions"):  # The others would each compile it again.
        with contextlib.suppress(lpadp.SolveError):
            bounds.append(lpadp.solve_alp(model, Polynomial(1), states="all").bound)
    for method in getattr(model, "methods", dict)():
        bounds.append(lpadp.solve(model, method).bound)
    assert exact.status == "solved"
    assert all(model.sign * (best - b) >= -1e-6 * (1 + abs(best)) for b in bounds if b is not None)


@given(networks(loads=(0.6, 0.95)), st.lists(st.integers(1, 4), min_size=3, max_size=3))
def test_a_truncated_network_is_the_network_with_those_capacities(network, levels):
    levels = levels[: network.dimension]
    small = lpadp.truncated(lpadp.truncated(network, levels), 3)
    pairs = zip(network.topology.queues, levels, strict=True)
    queues = [{**each.model_dump(), "capacity": min(most, 3)} for each, most in pairs]
    stated = QueueingNetwork(queues, idling=network.idling)
    assert small.quadratic_bound() is None
    assert lpadp.bound(small).value == lpadp.bound(stated).value <= optimum(stated) + 1e-5
    restricted = small.suggest_improvement().restricted
    assert restricted is None or restricted.box.shape == small.box.shape


@pytest.mark.parametrize("levels", [(0, 2, 3), (2, 0, 1), (2, 2, 0), (0, 0, 0)])
def test_a_queue_may_be_cut_to_nothing(levels, tmp_path):
    small = lpadp.truncated(lpadp.load("criss-cross-bh"), levels)
    solution = lpadp.solve_exact(small)
    assert lpadp.bound(small).value <= solution.gain + 1e-6
    solution.save(tmp_path / "plan.npz")
    assert lpadp.load_solution(tmp_path / "plan.npz").model.same_dynamics(small)


@pytest.mark.parametrize(
    "model",
    [
        QueueingNetwork([queue("a", "A", 1, 2)], discount=0.9),
        ControlledQueue(2 / 3, [1 / 3], [0], discount=0.9),
    ],
)
def test_a_truncated_copy_of_an_overloaded_model_has_an_average_cost(model, tmp_path):
    lpadp.solve_exact(lpadp.truncated(model, 2).with_criterion(criterion="average")).save(
        tmp_path / "plan.npz"
    )
    assert lpadp.load_solution(tmp_path / "plan.npz").gain == pytest.approx(10 / 7)


def test_the_uncut_network_s_bound_is_not_loaded_from_an_earlier_release_s_file(tmp_path):
    earlier = lpadp.load_solution(Path(__file__).with_name("samples") / "truncated-network.npz")
    assert (earlier.bound, earlier.proof) == (None, None)
    afresh = lpadp.solve(earlier.model, "alp")
    afresh.save(tmp_path / "plan.npz")
    assert lpadp.load_solution(tmp_path / "plan.npz").bound == afresh.bound <= 3.222


def test_a_clamped_copy_keeps_the_model_s_checks_and_names():
    stock, seats = around(FAMILIES["lost sales"](0), 2), around(random_network(0), 1)
    assert stock.coordinate_names == ["on_hand", "due_1"]
    with pytest.raises(lpadp.InputError, match="not a state"):
        stock.as_states([[-1, 0]])
    with pytest.raises(lpadp.ModelError, match="demand has 6 periods"):
        seats.with_criterion(horizon=9)


def test_a_simulated_rule_looks_ahead_on_the_clamped_moves():
    """Climbing pays, but not at the face."""

    def outcomes(state, climb):
        return [(1.0, (state[0] + climb,), 0.5 * climb)]

    model = lpadp.truncated(lpadp.MDP(lambda state: (0, 1), outcomes, (0,), horizon=50), 3)
    policy = lpadp.greedy(model, linear_value(Polynomial(1), [0, -5], 1))
    assert policy([[2], [3]]).tolist() == [1, 0]
    runs = Replications(model, policy, np.random.default_rng(0), 1)
    while runs.t < 20:
        runs.advance(20)
    assert runs.costs.tolist() == [1.5]
