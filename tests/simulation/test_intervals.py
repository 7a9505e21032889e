"""Figures that a plain simulation would get wrong, or could not give in time."""

import itertools
import math
import time
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import stationary

import lpadp
from lpadp.models import QueueingNetwork

CRITERIA = [{"discount": 0.9}, {"horizon": 25}, {"criterion": "total"}, {"criterion": "average"}]


def first(states):
    return np.zeros(len(states), int)


def chain(outcomes, start=(0,), **options):
    return lpadp.MDP(lambda state: [0], lambda state, action: outcomes(*state), start, **options)


def dense_figure(P, costs, discount=1.0, horizon=None, criterion=None):
    """From state 0. Under total cost the last state is the end."""
    if horizon:
        return sum(np.linalg.matrix_power(P, t)[0] @ costs for t in range(horizon))
    if criterion == "average":
        return stationary(P) @ costs
    size = len(P) - (criterion == "total")
    return np.linalg.solve(np.eye(size) - discount * P[:size, :size], costs[:size])[0]


def machine(chance, bill, delay, options):
    """Wear from 0 to 3. At 2 it may break, and the bill comes `delay` steps later."""
    ending = 0.1 * (options.get("criterion") == "total")
    P, costs = np.zeros((6 + delay, 6 + delay)), np.r_[1.0:5, np.ones(delay), bill, 0]
    for wear in range(4):
        P[wear, 4], P[wear, -1] = chance * (wear == 2), ending
        P[wear, [0, min(wear + 1, 3)]] += (1 - P[wear].sum()) / 2
    P[range(4, 5 + delay), [*range(5, 5 + delay), 0]] = 1
    P[-1, -1 if ending else 0] = 1
    return P, costs


@pytest.mark.parametrize("options", CRITERIA, ids=str)
@settings(max_examples=8, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 999), unit=st.sampled_from([1e-6, 1, 1e6]), sign=st.sampled_from([1, -1])
)
def test_a_listed_figure_is_exact_in_any_order_and_units(options, seed, unit, sign):
    P, costs = machine(1e-7, 1e8, 2, options)
    names = 100 * np.random.default_rng(seed).permutation(len(P))

    def outcomes(state, action):
        if action:  # Endless states and a penalty, which the policy never meets.
            return [(1.0, (state[0] + 1,), sign * 1e15)]
        row = names.tolist().index(state[0])
        return [
            (p, (name,), sign * unit * costs[row]) for p, name in zip(P[row], names, strict=True)
        ]

    sense = "min" if sign > 0 else "max"
    model = lpadp.MDP(lambda state: [0, 1], outcomes, (names[0],), sense=sense, **options)
    found = lpadp.evaluate(model, first)
    assert found.mean == pytest.approx(sign * unit * dense_figure(P, costs, **options), rel=1e-7)
    assert (found.half_width, found.converged) == (0, True)
    second = lpadp.evaluate(model, first, cost=lambda states, actions: states[:, 0] == names[1])
    assert second.mean == pytest.approx(dense_figure(P, np.eye(len(P))[1], **options), rel=1e-7)


def test_a_function_that_draws_or_counts_is_simulated_and_one_with_a_cache_is_not():
    def outcomes(state, action):
        return [(1.0, (1 - state[0],), 1.0 + action)]

    model = lpadp.MDP(lambda state: [0, 1], outcomes, (0,), criterion="average")
    rng, calls, cache = np.random.default_rng(0), [0], {}

    def counting(states):
        calls[0] += 1
        return np.full(len(states), int(calls[0] % 64 == 0))

    for policy, expected in [
        (lambda states: 1 * (rng.random(len(states)) < 1e-4), 1.0001),
        (lambda states: np.random.default_rng().integers(2, size=len(states)), 1.5),
        (counting, 1 + 1 / 64),
    ]:
        found = lpadp.evaluate(model, policy)
        assert found.steps > 0 and found.mean == pytest.approx(expected, abs=2e-3)
    cached = lpadp.evaluate(model, lambda states: [cache.setdefault(x, x) for x in states[:, 0]])
    assert (cached.mean, cached.half_width, cached.steps) == (pytest.approx(1.5), 0, 0)


def test_a_penalty_far_out_in_an_endless_queue_is_counted():
    def outcomes(jobs):
        cost = jobs + 1e13 * (jobs >= 25)
        return [(0.25, (jobs + 1,), cost), (0.75, (max(jobs - 1, 0),), cost)]

    found = lpadp.evaluate(chain(outcomes, criterion="average"), first)
    assert found.converged and 0 < found.half_width < 0.01
    assert abs(found.mean - (0.5 + 1e13 / 3**25)) <= found.half_width


@pytest.mark.parametrize("options", CRITERIA, ids=str)
@pytest.mark.parametrize("delay", [0, 9])
def test_an_outcome_that_is_never_drawn_widens_the_interval(options, delay):
    P, costs = machine(1e-12, 1e14, delay, options)
    model = lpadp.TabularMDP(P[:, None], costs[:, None], **options)
    found = lpadp.evaluate(model, lpadp.RandomPolicy(model), 0.05, exact=False)
    assert not found.converged and "rare" in found.reason
    assert abs(found.mean - dense_figure(P, costs, **options)) <= found.half_width


@pytest.mark.parametrize("options", CRITERIA, ids=str)
def test_intervals_cover_a_cost_that_is_drawn_a_few_times(options):
    P, costs = machine(2e-5 if options.get("criterion") == "average" else 5e-4, 2000, 1, options)
    model = lpadp.TabularMDP(P[:, None], costs[:, None], **options)
    policy, truth = lpadp.RandomPolicy(model), dense_figure(P, costs, **options)
    found = [lpadp.evaluate(model, policy, 0.1, seed, exact=False) for seed in range(30)]
    assert all(each.converged for each in found)
    assert sum(abs(each.mean - truth) <= each.half_width for each in found) >= 26


def test_a_rare_disaster_is_noticed_among_states_that_are_too_many_to_list():
    def outcomes(is_broken, *digits):
        if is_broken:
            return [(1.0, (0, *digits), 1e13)]
        moves = [(0.1 - 1e-13, (0, *digits[1:], digit), digits[0]) for digit in range(10)]
        return [*moves, (1e-12, (1, *digits), 0)]

    found = lpadp.evaluate(chain(outcomes, (0,) * 10, horizon=12), first, time_limit=10)
    assert not found.converged and found.half_width > 110  # 11 chances, each worth 10.


@pytest.mark.parametrize("options", CRITERIA[2:], ids=str)
def test_a_rare_trap_is_noticed_however_unlikely(options):
    P, costs = machine(1e-14, 6, 0, options)
    P[4] = np.eye(6)[4]
    model = lpadp.TabularMDP(P[:, None], costs[:, None], **options)
    found = lpadp.evaluate(model, lpadp.RandomPolicy(model), exact=False)
    assert not found.converged and found.mean + found.half_width > 5.5


def test_a_rare_way_out_of_the_listed_states_is_not_passed_over():
    def outcomes(age):
        return [(1.0, (age + 1,), 7)] if age else [(1 - 1e-15, (0,), 1), (1e-15, (1,), 1)]

    model = chain(outcomes, criterion="average")
    found = lpadp.evaluate(model, lpadp.RandomPolicy(model), time_limit=10)
    assert not found.converged and abs(found.mean - 7) <= found.half_width + 1e-9


def test_a_policy_that_fails_after_a_rare_outcome_has_no_converged_figure():
    P, costs = machine(1e-12, 1e14, 0, {})
    model = lpadp.TabularMDP(P[:, None], costs[:, None], discount=0.9)
    found = lpadp.evaluate(model, lambda states: np.zeros(4, int)[states[:, 0]])
    assert not found.converged and "IndexError" in found.reason


@pytest.mark.parametrize("options", CRITERIA, ids=str)
@pytest.mark.parametrize(("spares", "chance"), [(1, 1e-6), (8, 0.03)])
def test_a_cost_after_several_unlikely_steps_widens_the_interval(options, spares, chance):
    """Parts fail one by one, and are all renewed otherwise. The last failure has a bill."""
    ending, last = 0.1 * (options.get("criterion") == "total"), spares + 1
    P, costs = np.zeros((last + 2, last + 2)), np.r_[np.ones(last), 10 / chance**last, 0]
    P[range(last), range(1, last + 1)], P[:-1, -1] = chance, ending
    P[-1, -1 if ending else 0] = 1
    P[:, 0] += 1 - P.sum(axis=1)
    model = lpadp.TabularMDP(P[:, None], costs[:, None], **options)
    found = lpadp.evaluate(model, lpadp.RandomPolicy(model), 0.05, exact=False)
    truth = dense_figure(P, costs, **options)
    assert not found.converged and abs(found.mean - truth) <= found.half_width < 20 * truth


def test_a_rare_level_of_a_factored_model_widens_the_interval():
    wear = [[0.7, 0.3, 0], [0.5, 0.5 - 1e-13, 1e-13], [1, 0, 0]]
    parts = range(20)
    model = lpadp.FactoredModel(
        [lpadp.Local([c], wear) for c in parts],
        [lpadp.Local([c], [0, 1, 1e13]) for c in parts],
        [lpadp.Action()],
        horizon=10,
    )
    found = lpadp.evaluate(model, lpadp.RandomPolicy(model))
    truth = 20 * dense_figure(np.array(wear), np.array([0, 1, 1e13]), horizon=10)
    assert not found.converged and abs(found.mean - truth) <= found.half_width < 2 * truth


def test_a_box_that_cuts_the_model_is_not_called_exact():
    model = chain(lambda x: [(0.5, (0,), x), (0.5, (min(x + 1, 5),), x)], discount=0.9)
    statuses = [lpadp.evaluate_exact(model, first, box=box).status for box in (3, 5, None)]
    assert statuses == ["truncated", "solved", "solved"]


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(("when", "bill"), [(150, 1e9), (380, 1e19)])
def test_a_late_cost_is_not_cut_off(exact, when, bill):
    model = chain(lambda age: [(1.0, (age + 1,), 2 + bill * (age == when))], discount=0.9)
    found = lpadp.evaluate(model, lpadp.RandomPolicy(model), exact=exact)
    assert found.converged and abs(found.mean - 20 - bill * 0.9**when) <= found.half_width + 1e-9


def test_a_backlog_that_drains_is_not_unstable():
    def drains(jobs):
        return [(0.1, (jobs + 1,), jobs), (0.9, (max(jobs - 1, 0),), jobs)]

    def passes_on(cheap, dear):
        return [(1.0, (cheap - 1, dear + 1) if cheap else (0, max(dear - 1, 0)), cheap + 5 * dear)]

    for outcomes, start, trend in (
        (drains, (200_000,), "falling"),
        (passes_on, (90_000, 0), "rising"),
    ):
        model = chain(outcomes, start, criterion="average")
        found = lpadp.evaluate(model, lpadp.RandomPolicy(model), exact=False, max_steps=5 * 10**6)
        assert found.stable is None and trend in found.reason and "max_steps" in str(found)


@pytest.mark.parametrize(("sense", "slope"), list(itertools.product(["min", "max"], [1, -1])))
def test_an_unstable_figure_has_the_sign_that_it_ends_with(sense, slope):
    model = chain(lambda x: [(1.0, (x + 9,), slope * (x - 1e5))], criterion="average", sense=sense)
    found = lpadp.evaluate(model, lpadp.RandomPolicy(model), exact=False)
    assert (found.stable, found.mean) == (False, slope * math.inf)


def test_a_load_just_below_1_is_not_unstable(monkeypatch):
    monkeypatch.setattr("lpadp.simulation.measurement._LINEAR_GROWTH_STEPS", 2**16)
    monkeypatch.setattr("lpadp.simulation.measurement._ANY_GROWTH_STEPS", 2**17)
    model = QueueingNetwork(
        [{"name": "q", "server": "A", "arrival_rate": 0.9999, "service_rate": 1}]
    )
    for seed in range(3):
        assert (
            lpadp.evaluate(model, model.priority(["q"]), seed=seed, max_steps=2**25).stable is None
        )


def test_a_total_with_no_limit_says_so():
    model = chain(lambda x: [(1.0, (1 - x,), 2 * x - 1)], criterion="total")
    assert "never ends" in lpadp.evaluate(model, first).reason


class Clock:
    """Time that passes only when a slow function says so."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)
        monkeypatch.setattr("lpadp.runtime.time_limits.CompileClock", SimpleNamespace(seconds=0.0))

    def policy(self, for_call, for_state):
        clock = self

        class Slow:
            is_stateless = True

            def __call__(self, states, t=0):
                clock.now += for_call + for_state * len(states)
                return first(states)

        return Slow()


@pytest.mark.parametrize("slowness", [(0.03, 0), (0, 0.03)])
@pytest.mark.parametrize("options", [{"horizon": 20}, {"criterion": "average"}], ids=str)
def test_a_slow_policy_gives_what_it_has_within_the_limit(monkeypatch, slowness, options):
    def step(state, action, rng):
        return state, rng.random()

    model, clock = lpadp.Simulator(lambda state: [0], step, (0,), **options), Clock(monkeypatch)
    found = lpadp.evaluate(model, clock.policy(*slowness), 0.001, time_limit=5)
    assert clock.now < 5.5 and not found.converged and not found.interrupted
    assert abs(found.mean - 0.5 * options.get("horizon", 1)) <= 2 * found.half_width


@pytest.mark.parametrize("options", [{"discount": 0.9}, {"criterion": "average"}], ids=str)
def test_a_slow_policy_leaves_time_for_rare_outcomes(monkeypatch, options):
    P, costs = machine(1e-12, 1e14, 0, options)
    model = lpadp.TabularMDP(P[:, None], costs[:, None], **options)
    policy = Clock(monkeypatch).policy(0.005, 0)
    found = lpadp.evaluate(
        model, policy, exact=False, time_limit=4 if "discount" in options else 10
    )
    assert abs(found.mean - dense_figure(P, costs, **options)) <= found.half_width


def test_exact_work_on_a_slow_policy_ends_at_the_limit(monkeypatch):
    model = chain(lambda x: [(0.5, (0,), 1), (0.5, (min(x + 1, 999),), x)], discount=0.9)
    solution, clock = lpadp.solve_exact(model), Clock(monkeypatch)
    slow = clock.policy(0, 0.03)
    other = lpadp.Solution(
        model=model, method="own", status="solved", value=solution.value, policy=slow,
        seconds=0.0, iterations=0,
    )  # fmt: skip
    for work, subject in (lpadp.evaluate_exact, slow), (lpadp.validate, other):
        began = clock.now
        with pytest.raises(lpadp.SolveError, match="more time"):
            work(model, subject, time_limit=2)
        assert clock.now - began < 3


def test_each_compared_policy_has_its_own_limit_and_reason(monkeypatch):
    queue = {"name": "q", "server": "A", "arrival_rate": 0.5, "service_rate": 1}
    model, clock = QueueingNetwork([queue], discount=0.99), Clock(monkeypatch)

    def slow(states):
        clock.now += 0.05
        return np.where(states > 0, 0, -1)

    table = lpadp.compare(model, {"slow": slow, "quick": model.priority(["q"])}, 0.05, time_limit=2)
    assert table["quick"].converged and not table.interrupted and clock.now < 2.5
    assert table["slow"].stable is None and "raise time_limit" in repr(table)


@pytest.mark.parametrize("options", CRITERIA, ids=str)
def test_an_interval_of_no_width_holds_the_exact_mean_of_a_small_model(options):
    rng = np.random.default_rng(0)
    P, costs = rng.dirichlet(np.ones(30), (30, 1)), 10 ** rng.uniform(0, 6, (30, 1))
    P[-1], costs[-1] = np.eye(30)[-1 if options.get("criterion") == "total" else 0], 0
    model = lpadp.TabularMDP(P, costs, start=7, **options)
    found = lpadp.evaluate(model, first)
    assert (found.mean, found.half_width) == (lpadp.evaluate_exact(model, first).mean, 0)
