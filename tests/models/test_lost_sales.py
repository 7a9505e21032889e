"""The lost-sales family against its definition, written out plainly, and published costs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import lpadp
from lpadp.basis import Polynomial, linear_value
from lpadp.mdp.enumeration import reachable_states
from lpadp.mdp.lookahead import look_ahead
from lpadp.models import LostSales

DEMANDS = np.arange(600)


def inventory(lead_time, penalty=9, distribution="poisson", mean=5, **options):
    demand = {"distribution": distribution, "mean": mean}
    return LostSales(lead_time, penalty=penalty, demand=demand, **options)


def chances(model):
    mean = model.demand.mean
    if model.demand.distribution == "poisson":
        return stats.poisson.pmf(DEMANDS, mean)
    return stats.geom.pmf(DEMANDS + 1, 1 / (1 + mean))


def period(model, state, order):
    """The next state and the cost under each demand."""
    left, lost = np.maximum(state[0] - DEMANDS, 0), np.maximum(DEMANDS - state[0], 0)
    following = np.tile([*state[1:], order], (len(DEMANDS), 1))
    following[:, 0] += left
    return following, model.holding_cost * left + model.penalty * lost


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    state=st.lists(st.integers(0, 9), min_size=1, max_size=4),
    extra_stock=st.sampled_from([0, 0, 0, 300]),
    distribution=st.sampled_from(["poisson", "geometric"]),
    mean=st.floats(0.2, 8),
    penalty=st.floats(0, 40),
)
def test_a_period_follows_the_definition(state, extra_stock, distribution, mean, penalty):
    model = inventory(len(state), penalty, distribution, mean, holding_cost=1.5)
    states = np.array([[state[0] + extra_stock, *state[1:]]])
    basis = Polynomial(2)
    weights = np.random.default_rng(0).normal(size=basis(states).shape[1])
    value = linear_value(basis, weights, len(state))
    orders = range(max(model.max_position - states.sum(), 0) + 1)
    periods = [period(model, states[0], order) for order in orders]
    expected = [chances(model) @ (cost + value(after)) for after, cost in periods]

    assert model.list_transitions(states).labels[1:, 0].tolist() == list(orders)
    for form in (value, lambda batch, t: value(batch)):  # Shifted, and listed one by one.
        best = look_ahead(model, form, states, 1.0)
        assert best.cost + best.value + best.drift == pytest.approx(min(expected), 1e-9, 1e-9)


@pytest.mark.parametrize(("lead_time", "max_order"), [(1, 3), (2, None), (3, 0), (3, 2), (4, 3)])
def test_the_states_are_counted_without_listing_them(lead_time, max_order):
    model = inventory(lead_time, mean=2, max_order=max_order)
    states, complete = reachable_states(model, 10**6)
    assert complete
    assert len(states) == model.state_count


def test_base_stock_rules_order_up_to_their_level():
    model, states = inventory(3), [[0, 0, 0], [4, 5, 6], [10, 5, 4], [30, 1, 1]]
    assert model.base_stock(20)(states).tolist() == [20, 5, 1, 0]
    assert model.capped_base_stock(20, 4)(states).tolist() == [4, 4, 1, 0]
    assert inventory(3, max_order=9).base_stock(20)(states).tolist() == [9, 5, 1, 0]
    with pytest.raises(lpadp.InputError, match="max_position=99"):
        model.base_stock(99)
    with pytest.raises(lpadp.InputError, match=r"\(1, -2, 0\) is not a state"):
        model.base_stock(20)([[1, -2, 0]])


# Zipkin (2008), for mean demand 5 and holding cost 1, at lead times 1 to 4.
OPTIMA = {
    ("poisson", 4): (4.04, 4.40, 4.60, 4.73),
    ("poisson", 9): (5.44, 6.09, 6.53, 6.84),
    ("geometric", 4): (9.82, 10.24, 10.47, 10.61),
    ("geometric", 9): (14.51, 15.50, 16.14, 16.58),
}


@pytest.mark.parametrize("lead_time", [1, 2, 3, 4])
@pytest.mark.parametrize(("distribution", "penalty"), OPTIMA)
def test_published_optima(distribution, penalty, lead_time):
    solution = lpadp.solve_exact(inventory(lead_time, penalty, distribution))
    assert round(solution.gain, 2) == OPTIMA[distribution, penalty][lead_time - 1]


@pytest.mark.parametrize(("penalty", "published"), [(4, 5.20), (9, 7.27)])
def test_published_costs_of_the_best_base_stock_policy(penalty, published):
    model = inventory(4, penalty)
    policy = model.heuristics()["base-stock"]
    assert round(lpadp.evaluate_exact(model, policy).gain, 2) == published
    estimate = lpadp.evaluate(model, policy, precision=0.002)
    assert estimate.mean == pytest.approx(published, abs=0.005 + 2 * estimate.half_width)


@pytest.mark.parametrize("distribution", ["poisson", "geometric"])
def test_the_search_finds_the_best_level_and_cap(distribution):
    model = inventory(2, 6, distribution, mean=2)
    costs = {
        (level, cap): lpadp.evaluate_exact(model, model.capped_base_stock(level, cap)).gain
        for level in range(model.max_position + 1)
        for cap in range(level + 1)
    }
    found = model.heuristics()["capped-base-stock"]
    assert lpadp.evaluate_exact(model, found).gain <= 1.001 * min(costs.values())


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    lead_time=st.integers(1, 3),
    distribution=st.sampled_from(["poisson", "geometric"]),
    mean=st.floats(0.5, 2.5),
    penalty=st.floats(0.5, 12),
    max_order=st.none() | st.integers(1, 4),
    criterion=st.sampled_from([{}, {"discount": 0.8}, {"horizon": 6}]),
)
def test_the_limit_on_the_position_loses_nothing(
    lead_time, distribution, mean, penalty, max_order, criterion
):
    def optimum(**limits):
        model = inventory(lead_time, penalty, distribution, mean, **limits, **criterion)
        solution = lpadp.solve_exact(model, tol=1e-9)
        return model, solution.value([model.start])[0] if criterion else solution.gain

    model, limited = optimum(max_order=max_order)
    roomy = optimum(max_order=max_order, max_position=model.max_position + 8)[1]
    assert limited == pytest.approx(roomy, rel=1e-7)
    if max_order is None:
        assert optimum(max_order=model.newsvendor_order)[1] == pytest.approx(roomy, rel=1e-7)


def test_the_suggested_alp_beats_base_stock():
    model = lpadp.load("lost-sales-4")
    policy = lpadp.solve_alp(model, samples=4000).policy
    assert 6.835 < lpadp.evaluate_exact(model, policy).gain < 7.1


INSTANCE = """
model = "lost-sales"
lead_time = 2
holding_cost = 1
penalty = 4
demand = { distribution = "Geometric", mean = 5 }
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("lead_time = 2", "lead_time = 0", "lead_time is 0"),
        ("lead_time = 2", "lead_time = 2.5", "lead_time is 2.5"),
        ("lead_time", "leadtime", "did you mean 'lead_time'"),
        ("penalty = 4", "", "penalty is missing"),
        ("holding_cost = 1", "holding_cost = 0", "holding_cost is 0"),
        ("Geometric", "normal", "demand: distribution is 'normal'"),
        ("mean", "maen", "demand: unknown key 'maen'; did you mean 'mean'"),
        ('{ distribution = "Geometric", mean = 5 }', "5", "must be a table"),
        ("penalty = 4", 'penalty = 4\ncriterion = "total"', "total cost is infinite"),
        ("penalty = 4", "penalty = 1e9\nmax_order = 1", "larger units"),
    ],
)
def test_a_bad_instance_names_the_field(tmp_path, old, new, message):
    path = tmp_path / "shop.toml"
    path.write_text(INSTANCE.replace(old, new))
    with pytest.raises(lpadp.InputError, match=f"shop.toml: .*{message}"):
        lpadp.load(path)
