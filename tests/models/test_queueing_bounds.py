import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st
from queueing_bound_cases import Ticks, decisions, grid, networks, optimum, queue

import lpadp
from lpadp.models.queueing import QueueingNetwork
from lpadp.models.queueing.bounds import Flows, quadratic, search
from lpadp.models.queueing.bounds.iteration import ValueIteration
from lpadp.models.queueing.bounds.quadratic import Drift
from lpadp.models.queueing.bounds.truncation import RegionShape, first_values, truncate


def quick(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None)


def line(count, servers):
    """One route through all the queues, which takes the servers in turn."""
    rates = 1.2 * count / servers + np.arange(count) % 5
    names = [*map(str, range(count)), None]
    return QueueingNetwork(
        [
            queue(names[i], str(i % servers), rates[i], float(i == 0), next=names[i + 1])
            for i in range(count)
        ]
    )


def listed_quadratic_bound(network):
    """The approximate LP over every joint decision, at states near the origin and along rays."""
    costs = network.topology.holding_costs
    states = grid([2] * len(costs))
    first, second = np.triu_indices(len(costs))

    def features(x):
        x = x * (costs > 0)
        return np.hstack([x, x[:, first] * x[:, second]])

    def residuals(x, events):
        drift = sum(rate * (features(x + change) - features(x)) for rate, change in events)
        return np.column_stack([x @ costs, drift])

    corners, slopes = [], []
    for allowed, events in decisions(network, states):
        x = states[allowed]
        corners.append(residuals(x, events))
        rays = np.eye(len(costs), dtype=int)[x.any(axis=0)]
        slopes.append(residuals(rays, events) - residuals(0 * rays, events))
    corners, slopes = np.vstack(corners), np.vstack(slopes)
    rows = np.vstack([corners, slopes])
    has_gain = np.arange(len(rows)) < len(corners)
    matrix = np.column_stack([has_gain, -rows[:, 1:]])
    return -scipy.optimize.linprog(
        -np.eye(rows.shape[1])[0], matrix, rows[:, 0], bounds=(None, None)
    ).fun


def iterate(network, bulks, limit, sweep_count):
    flows = Flows(network)
    region = RegionShape(flows, np.array(bulks)).region(limit)
    iteration = ValueIteration(region, truncate(flows, region), first_values(region, None))
    for _ in range(sweep_count):
        iteration.sweep()
    return region, iteration


@pytest.mark.parametrize("name", ["criss-cross-bh", "four-queue", "eight-queue", "reentrant-9"])
def test_quadratic_bound_equals_the_lp_over_all_joint_decisions(name):
    network = lpadp.load(name)
    assert network.quadratic_bound().value == pytest.approx(listed_quadratic_bound(network))


@quick(25)
@given(networks(most_queues=6, most_servers=4, loads=(0.3, 0.97)))
def test_quadratic_bound_equals_that_lp_on_random_networks(network):
    listed = listed_quadratic_bound(network)
    assert network.quadratic_bound().value == pytest.approx(listed, rel=1e-6, abs=1e-7)


def test_smaller_teams_give_a_bound_that_is_nearly_as_good(monkeypatch):
    network = line(8, 4)
    monkeypatch.setattr(quadratic, "_JOINT_OPTIONS", 0)
    assert 0.95 < network.quadratic_bound().value / listed_quadratic_bound(network) < 1 + 1e-9


def test_a_sparse_quadratic_takes_over_on_large_networks():
    network = line(51, 17)
    bound = lpadp.bound(network)
    assert bound.proof == "sparse quadratic"
    assert (1 / network.topology.service_rates).sum() < bound.value
    assert bound.value < network.quadratic_bound().value


def test_many_servers_need_no_list_of_joint_decisions():
    """Thirty separate queues have 2³⁰ decisions, and each is an M/M/1 queue."""
    rates = 1.1 + np.arange(30) / 10
    network = QueueingNetwork([queue(str(rate), str(rate), rate, 1) for rate in rates])
    assert network.quadratic_bound().value == pytest.approx((1 / (rates - 1)).sum())


@quick(15)
@given(networks(), st.integers(0, 99))
def test_repair_leaves_no_negative_slope(network, seed):
    drift = Drift(Flows(network))
    weights = drift.repaired(100 * np.random.default_rng(seed).normal(size=drift.weight_count))
    slopes = (drift.slopes @ weights).reshape(drift.queues, drift.options)
    for j in range(drift.queues):
        options = [(drift.server_of == s) & drift.possible[j] for s in range(drift.servers)]
        assert drift.costs[j] + slopes[j, -1] + sum(slopes[j, :-1][o].min() for o in options) >= 0


@pytest.mark.parametrize("load", [0.1, 0.9, 0.99])
def test_single_queue_is_exact(load):
    network = QueueingNetwork([queue("q", "s", 5, 5 * load, holding_cost=3)], clock_rate=100)
    exact = 3 * load / (1 - load)
    assert exact * (1 - 1e-6) < network.quadratic_bound().value <= exact
    assert exact * (1 - 1e-6) < network.prove_bound(Ticks(500)).value <= exact


def test_one_server_reaches_the_cost_of_the_best_priority_rule():
    (fast, slow), arrivals = (4.0, 1.0), (1.0, 0.5)
    queues = [
        queue("a", "s", fast, arrivals[0]),
        queue("b", "s", slow, arrivals[1], holding_cost=2),
    ]
    first, both = arrivals[0] / fast, arrivals[0] / fast + arrivals[1] / slow
    residual_work = arrivals[0] / fast**2 + arrivals[1] / slow**2
    stay = (1 / slow + residual_work / (1 - both)) / (1 - first)
    exact = first / (1 - first) + 2 * arrivals[1] * stay
    assert 0.995 * exact < lpadp.bound(QueueingNetwork(queues)).value <= exact


@pytest.mark.parametrize(
    ("case", "published"),
    [("il", 0.671), ("bl", 0.843), ("im", 2.084), ("bm", 2.829), ("ih", 9.970), ("bh", 15.228)],
)
def test_criss_cross_is_close_to_the_published_optimum(case, published):
    """The optima are those of Dai and Gluzman (2022), and not exact to their last digit."""
    bound = lpadp.bound(lpadp.load(f"criss-cross-{case}"))
    assert 0.98 * published < bound.value <= 1.001 * published


def test_a_queue_that_costs_nothing_can_keep_its_jobs_for_ever():
    queues = [queue("free", "s", 2, 1, next="dear", holding_cost=0), queue("dear", "t", 2)]
    assert lpadp.bound(QueueingNetwork(queues)).value == 0


def test_no_arrivals_or_no_costs_give_zero():
    for only in queue("q", "s", 2), queue("q", "s", 2, 1, holding_cost=0):
        network = QueueingNetwork([only])
        assert lpadp.bound(network).value == network.quadratic_bound().value == 0


def test_jobs_that_never_leave_do_not_stall_the_search():
    network = QueueingNetwork([queue("q", "s", 2, 1), queue("trap", "s", 1, next="trap")])
    assert 0.999 < lpadp.bound(network).value <= 1


def test_a_huge_network_still_gets_the_time_in_service():
    network = line(600, 300)
    bound = lpadp.bound(network)
    assert bound.proof == "time in service"
    assert bound.value == pytest.approx((1 / network.topology.service_rates).sum())
    with pytest.raises(lpadp.TooLargeError, match="at most"):
        network.quadratic_bound()


def check_every_stopping_point(network, exact, seed):
    rng = np.random.default_rng(seed)
    for ticks in 1, *rng.integers(2, 200, 2), 1000:
        assert 0 <= network.prove_bound(Ticks(ticks)).value <= exact
    assert network.prove_bound(Ticks(1000, int(rng.integers(2, 12)))).value <= exact


@quick(30)
@given(networks(most_queues=4, capacities=(1, 2, 4), loads=(0.3, 2.5)), st.integers(0, 99))
def test_no_bound_crosses_the_optimum_with_capacities(network, seed):
    exact = optimum(network)
    check_every_stopping_point(network, exact * (1 + 1e-5) + 1e-6, seed)
    assert network.quadratic_bound() is None
    if network.idling:
        assert lpadp.bound(network).value >= 0.99 * exact - 1e-4


@quick(20)
@given(networks(capacities=(None, None, None, 2), loads=(0.15, 0.35)), st.integers(0, 99))
def test_no_bound_crosses_the_optimum_without_capacities(network, seed):
    """At these loads, cutting the queues short moves the optimum by less than the slack allowed."""
    if not network.topology.holding_costs.all():
        queues = [
            q.model_copy(update={"holding_cost": q.holding_cost or 1})
            for q in network.topology.queues
        ]
        network = QueueingNetwork(queues, idling=network.idling)
    check_every_stopping_point(network, optimum(network, 11) * (1 + 1e-3), seed)


@quick(15)
@given(networks(capacities=(None, 1, 3)), st.integers(1, 9), st.integers(0, 99))
def test_a_region_has_the_states_that_its_rule_names(network, limit, seed):
    bulks = np.random.default_rng(seed).integers(1, 4, network.dimension)
    flows = Flows(network)
    cut = truncate(flows, RegionShape(flows, bulks).region(limit))
    states = grid(np.minimum(network.topology.capacities, limit) + 1)
    assert np.allclose(np.sort(cut.costs), np.sort(states[states @ bulks <= limit] @ flows.costs))


def test_sharing_fronts_among_cores_changes_nothing(monkeypatch):
    queues = [
        queue("a", "s", 3, 1, next={"b": 0.6, "c": 0.3}),
        queue("b", "t", 2, next={"a": 0.2, "c": 0.5}),
        queue("c", "s", 4, next={"b": 0.1}),
    ]
    _, alone = iterate(QueueingNetwork(queues), [1, 1, 1], 20, 3)
    monkeypatch.setattr("lpadp.models.queueing.bounds.iteration._BATCH", 4)
    monkeypatch.setattr("lpadp.models.queueing.bounds.iteration._BATCHES_PER_CORE", 2)
    monkeypatch.setattr("lpadp.runtime.threads.core_count", lambda: 3)
    _, shared = iterate(QueueingNetwork(queues), [1, 1, 1], 20, 3)
    np.testing.assert_allclose(shared.values, alone.values, rtol=1e-13)


def test_the_search_keeps_to_its_memory_and_says_so(monkeypatch):
    monkeypatch.setattr(search, "MEMORY", 1e6)
    network = lpadp.load("criss-cross-bh")
    bound = network.prove_bound(Ticks(10**6))
    assert bound.status == "iteration_limit"
    assert network.quadratic_bound().value < bound.value < 0.98 * 15.228


def test_status_tells_why_the_search_ended():
    network = lpadp.load("criss-cross-bm")
    quadratic_value = network.quadratic_bound().value
    assert network.prove_bound(Ticks(10**6)).status == "solved"
    for budget, status in (Ticks(2), "time_limit"), (Ticks(10**6, 20), "interrupted"):
        bound = network.prove_bound(budget)
        assert (bound.status, bound.value) == (status, quadratic_value)


def test_solve_reports_the_same_bound_as_bound():
    network, reports = lpadp.load("criss-cross-bm"), []
    solution = lpadp.solve(network, "alp", samples=2000, progress=reports.append)
    bound = lpadp.bound(network)
    assert (solution.bound, solution.proof) == (bound.value, bound.proof)
    assert reports[-1].phase == "Proving a bound"
    assert lpadp.solve(network, "alp", samples=2000, prove=False).bound is None


def test_other_criteria_and_models_have_no_bound():
    discounted = lpadp.load("four-queue", discount=0.99)
    assert lpadp.bound(discounted) is discounted.quadratic_bound() is None
    assert lpadp.bound(lpadp.TabularMDP(np.ones((1, 1, 1)), costs=[[1]], discount=0.5)) is None


def test_bad_arguments_are_named():
    with pytest.raises(lpadp.InputError, match="time_limit"):
        lpadp.bound(lpadp.load("four-queue"), time_limit=-1)
    with pytest.raises(lpadp.InputError, match="needs a model"):
        lpadp.bound("four-queue")


def least_residual_everywhere(network, region, values):
    """Extend the values to all states by their running maximum, and apply the Bellman operator.

    The extension is constant along every axis beyond the box, and costs only rise there.
    """
    shape = np.minimum(network.topology.capacities, region.limit // region.bulks + 2) + 1
    states = grid(shape)
    inside = states @ region.bulks <= region.limit
    extended = np.full(len(states), -np.inf)
    extended[inside] = [values[region.number(state)] for state in states[inside]]
    extended = extended.reshape(shape)
    for axis in range(len(shape)):
        extended = np.maximum.accumulate(extended, axis)
    least = np.inf
    for allowed, events in decisions(network, states):
        x = states[allowed]
        residuals = x @ network.topology.holding_costs
        for rate, change in events:
            fits = (x + change <= network.topology.capacities).all(axis=1, keepdims=True)
            after = np.minimum(x + change * fits, shape - 1)
            rise = extended[tuple(after.T)] - extended[tuple(x.T)]
            residuals += rate / network.topology.least_clock_rate * rise * Flows(network).cost_unit
        least = residuals.min(initial=least)
    return least


@quick(40)
@given(networks(capacities=(None, None, 3), loads=(0.5, 0.98)), st.integers(0, 99))
def test_a_truncation_s_bound_has_a_certificate_on_the_whole_state_space(network, seed):
    rng = np.random.default_rng(seed)
    bulks, limit = rng.integers(1, 4, network.dimension), int(rng.integers(1, 14))
    region, iteration = iterate(network, bulks, limit, rng.choice([2, 10, 100]))
    bound = iteration.bracket()[0] * Flows(network).cost_unit
    assert bound <= least_residual_everywhere(network, region, iteration.values) + 1e-9
