from importlib import resources

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lpadp
from lpadp.alp import Geometric
from lpadp.alp.columns.pricing import Columns, PenalisedOptimum, Penalty
from lpadp.basis import Decay, Indicator, Polynomial
from lpadp.models import ControlledQueue


def capped(tmp_path, name, capacity, **criterion):
    source = (resources.files("lpadp.instances") / f"{name}.toml").read_text()
    path = tmp_path / "capped.toml"
    path.write_text(source.replace("[[queues]]", f"[[queues]]\ncapacity = {capacity}"))
    return lpadp.load(path, **criterion)


def queue(**criterion):
    return ControlledQueue(0.3, [0.2, 0.6], [0.0, 4.0], capacity=40, **criterion)


def test_half_the_columns_reach_the_quartic_basis(tmp_path):
    model = capped(tmp_path, "four-queue", 15, discount=0.99)
    quartic = lpadp.solve_alp(model, Polynomial(4), states="all")
    half = len(quartic.weights) // 2
    chosen = lpadp.solve_alp(model, columns=half, states="all")
    assert (chosen.status, len(chosen.weights) <= half) == ("solved", True)
    assert chosen.objective >= quartic.objective
    again = lpadp.solve_alp(model, chosen.basis, states="all")
    assert again.objective == pytest.approx(chosen.objective)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    seed=st.integers(0, 10**6),
    kind=st.sampled_from(["discounted", "average", "total"]),
    columns=st.integers(1, 6),
    time_limit=st.sampled_from([None, 1e-9, 0.02]),
)
def test_no_bound_crosses_the_optimum(seed, kind, columns, time_limit):
    rng = np.random.default_rng(seed)
    P, costs = rng.dirichlet(np.full(12, 0.5), (12, 3)), rng.uniform(0.1, 5, (12, 3))
    if kind == "total":
        P[-1], costs[-1] = np.eye(12)[-1], 0.0
    sense = {"costs": costs} if seed % 2 else {"rewards": -costs}
    model = lpadp.TabularMDP(P, **sense, criterion=kind, discount=0.9 if kind[0] == "d" else None)
    values = np.zeros(12)
    for _ in range(2000):
        before, values = values, (costs + model.discount * P @ values).min(axis=1)
    optimum = values[0] - before[0] * (kind == "average")
    solution = lpadp.solve_alp(model, columns=columns, states="all", time_limit=time_limit)
    assert len(solution.weights) <= columns
    assert model.sign * solution.bound <= optimum + 1e-7


def test_it_finds_the_few_columns_that_make_up_the_value():
    rng, pool = np.random.default_rng(0), Indicator(30)
    values = np.full(30, 2.0)
    values[[4, 11, 23]] += [30, 50, 40]
    P = rng.dirichlet(np.ones(30), (30, 1))
    model = lpadp.TabularMDP(P, costs=values[:, None] - 0.9 * P @ values, discount=0.9)
    solution = lpadp.solve_alp(model, pool, states="all", columns=4)
    assert set(solution.basis.names(1)) == {"1", "[x0=4]", "[x0=11]", "[x0=23]"}
    assert solution.value(np.arange(30)) == pytest.approx(values)


@pytest.mark.parametrize("criterion", [{"discount": 0.95}, {}])
@pytest.mark.parametrize("in_python", [False, True])
def test_room_for_the_whole_pool_gives_its_objective(criterion, in_python):
    model, pool = queue(**criterion), Polynomial(2) + Decay([0.5, 0.8])
    given_pool = (lambda states: pool(states)) if in_python else pool
    chosen = lpadp.solve_alp(model, given_pool, states="all", columns=20)
    assert len(chosen.weights) <= 5
    assert chosen.objective == pytest.approx(lpadp.solve_alp(model, pool, states="all").objective)


def test_total_reward_that_no_constant_fits():
    def bets(state):
        return range(1, max(1, min(state[0], 20 - state[0])) + 1)

    def outcomes(state, bet):
        if state[0] in (0, 20):
            return [(1.0, state, 0.0)]
        return [
            (0.45, (state[0] + bet,), float(state[0] + bet == 20)),
            (0.55, (state[0] - bet,), 0),
        ]

    model = lpadp.MDP(actions=bets, outcomes=outcomes, start=(10,), criterion="total", sense="max")
    with pytest.raises(lpadp.SolveError, match="no weights"):
        lpadp.solve_alp(model, columns=1, states="all")
    assert 0.45 - 1e-9 <= lpadp.solve_alp(model, columns=5, states="all").value([[10]])[0] < 1


def test_nothing_grows_exponentially_beyond_a_sample():
    model = lpadp.load("criss-cross-bm")
    solution = lpadp.solve_alp(model, states=Geometric(0.8), samples=2000, columns=8)
    assert solution.bound is None
    assert np.abs(solution.basis([[10**4] * 3])).max() < 1e30


def test_a_stopped_search_returns_its_best_and_says_so():
    model, seen = queue(discount=0.95), []

    def interrupt(progress):
        if progress.phase == "Choosing basis functions":
            seen.append(float(progress.detail.split()[-1]))
            if len(seen) == 2:
                raise KeyboardInterrupt

    stopped = lpadp.solve_alp(model, columns=10, states="all", progress=interrupt)
    assert stopped.status == "interrupted"
    assert stopped.objective == pytest.approx(max(seen), rel=1e-5)
    assert lpadp.solve_alp(model, columns=10, time_limit=1e-9).status == "time_limit"


def test_prices_predict_what_a_column_adds_to_the_smoothed_problem():
    rng = np.random.default_rng(0)
    entries, costs = rng.normal(size=(400, 4)), rng.uniform(0, 1, 400)
    entries[:, 0] = 1.0
    columns = Columns(entries, rng.dirichlet(np.ones(400)) @ entries)
    penalty = Penalty(costs, np.full(400, 1 / 400), 1.0)
    narrow, wide = (
        PenalisedOptimum(penalty, columns[[0, 1, 2]], costs),
        PenalisedOptimum(penalty, columns, costs),
    )
    (price,), parts = narrow.price(columns[[3]])
    assert wide.duals @ entries == pytest.approx(columns.objective, abs=0.01)
    assert price**2 / (2 * (parts**2).sum()) == pytest.approx(wide.value - narrow.value, rel=0.2)
    assert wide.losses()[3] ** 2 / 2 == pytest.approx(wide.value - narrow.value, rel=0.2)


def test_bad_requests_are_refused():
    with pytest.raises(lpadp.InputError, match="at least 1"):
        lpadp.solve_alp(queue(), columns=0)
    with pytest.raises(lpadp.TooLargeError, match="limit is 500"):
        lpadp.solve_alp(queue(), columns=501)
    with pytest.raises(lpadp.InputError, match="horizon"):
        lpadp.solve_alp(queue(horizon=3), columns=3)
