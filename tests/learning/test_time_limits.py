"""Methods on slow functions, by a clock that only those functions move."""

import types

import numba
import numpy as np
import pytest
from realvalued_cases import Dam, earnings, lattice_optimum, one_at_a_time

import lpadp
from lpadp import learning
from lpadp.runtime.time_limits import CompileClock

METHODS = ["aggregation", "avi", "q-learning", "api-lstd", "actor-critic", "rollout"]


@pytest.fixture
def use_clock(monkeypatch):
    """One unit of time passes with each entry of a list."""
    monkeypatch.setattr(CompileClock, "seconds", 0.0)
    monkeypatch.setattr("lpadp.runtime.compiled.CompileClock", types.SimpleNamespace())

    def use(calls, seconds):
        clock = types.SimpleNamespace(perf_counter=lambda: seconds * len(calls))
        monkeypatch.setattr("lpadp.runtime.time_limits.time", clock)
        return clock.perf_counter

    return use


def slow_batches():
    calls = []

    class Slow(Dam):
        def step(self, states, *others):
            calls.extend([None] * len(states))
            return super().step(states, *others)

    return Slow(discount=0.9), calls


def slow_listing():
    calls = []

    def outcomes(state, order):
        calls.append(None)
        for demand in range(4):
            left = state[0] - demand
            yield 0.25, (max(left, 0) + state[1], *state[2:], order), max(left, -9 * left)

    return lpadp.MDP(lambda state: range(4), outcomes, (0,) * 5, criterion="average"), calls


KINDS = {
    "simulator": lambda: one_at_a_time(Dam(discount=0.9)),
    "batches": slow_batches,
    "listing": slow_listing,
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seconds", [0.001, 0.05])
def test_the_limit_is_kept_and_there_is_a_policy(use_clock, method, kind, seconds):
    model, calls = KINDS[kind]()
    now = use_clock(calls, seconds)
    solution = lpadp.solve(model, method, time_limit=5)
    assert now() < 6.2 and solution.policy(model.start[None]).shape == (1,)
    assert solution.iterations or "too short" in solution.describe()[0]
    assert solution.iterations or seconds > 0.001


@pytest.mark.parametrize(
    ("method", "seconds", "share"), [("aggregation", 0.001, 0.97), ("api-lstd", 0.0004, 0.9)]
)
def test_a_few_thousand_calls_give_a_useful_policy(use_clock, method, seconds, share, tmp_path):
    dam = Dam(horizon=10)
    model, calls = one_at_a_time(dam)
    use_clock(calls, seconds)
    solution = lpadp.solve(model, method, time_limit=10)
    myopic, best = earnings(dam, lambda x, t: np.full(len(x), 3)), lattice_optimum(dam)[1]
    assert myopic < 0.85 * earnings(dam, best)
    assert earnings(dam, solution.policy, 30) > share * earnings(dam, best, 30)
    solution.save(tmp_path / "plan")
    loaded = lpadp.load_solution(tmp_path / "plan", model)
    states, before = np.column_stack([np.linspace(0, 10, 30), np.arange(30) % 3]), len(calls)
    assert np.array_equal(loaded.policy(states, t=3), solution.policy(states, t=3))
    assert len(calls) - before < len(states) * 4 * model.samples


def test_values_that_diverge_on_paths_cut_short_by_the_limit_leave_the_best_policy(use_clock):
    class Exploding:
        fits = 0

        def fit(self, points, targets):
            self.fits += 1

        def predict(self, points):
            return np.full(len(points), 3.0**self.fits)

    model, calls = slow_listing()
    use_clock(calls, 0.01)
    settings = {"runs": 2, "starts": "start", "iterations": 20, "time_limit": 20}
    solution = learning.value_iteration(model, Exploding(), **settings)
    assert "diverged" in solution.describe()[0] and solution.policy(model.start[None]).shape == (1,)
    with pytest.raises(learning.DivergenceError):
        learning.value_iteration(model, Exploding(), length=4, **settings)


def test_one_pass_with_a_horizon_learns_to_keep_water():
    dam = Dam(horizon=10)
    policy = learning.policy_iteration(dam, iterations=1).policy
    assert earnings(dam, policy) > 0.95 * earnings(dam, lattice_optimum(dam)[1])


def test_a_learned_policy_that_is_worse_than_the_start_is_not_handed_over():
    """Each state's cost is its square. A line through the states above 0 says to go down."""

    def step(state, action, rng):
        return (state[0] - action,), state[0] ** 2

    model = lpadp.Simulator(lambda state: (0, 1), step, 0.0, discount=0.5, samples=1)
    starts, basis = np.linspace(20, 30, 9), lpadp.basis.Polynomial(1)
    solution = learning.policy_iteration(model, basis, starts=starts, length=2, iterations=1)
    assert solution.weights[1] > 0 and solution.policy([0.0]).tolist() == [0]
    assert "worse" in solution.describe()[0]


price = 1.0


@pytest.mark.parametrize("wrap", [lambda function: function, numba.njit], ids=["python", "numba"])
def test_a_changed_parameter_is_seen_by_the_next_solve(wrap, monkeypatch):
    def step(state, action, rng):
        return (0.5,), price if action else 2.0

    model = lpadp.Simulator(lambda state: (0, 1), wrap(step), 0.5, horizon=2, samples=1)
    scheme = lpadp.aggregation.Grid([[0.5]])
    assert lpadp.solve_aggregate(model, scheme).value([0.5]) == pytest.approx(2.0)
    monkeypatch.setitem(globals(), "price", 3.0)
    assert lpadp.solve_aggregate(model, scheme).value([0.5]) == pytest.approx(4.0)
