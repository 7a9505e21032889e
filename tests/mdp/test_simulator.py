"""Simulator-only models, against the closed forms of a linear system with quadratic costs."""

import numpy as np
import pytest

import lpadp
from lpadp.aggregation import Grid, Hard
from lpadp.basis import Polynomial
from lpadp.mdp.criterion import Criterion

DISCOUNT = 0.8


def drifting(**options):
    """x′ = x / 2 + a normal draw. The action only costs, so 0 is best."""

    def step(state, action, rng):
        return (state[0] / 2 + rng.normal(),), state[0] ** 2 + action

    return lpadp.Simulator(lambda state: (1, 0), step, (0.5,), discount=DISCOUNT, **options)


class Drifting(lpadp.SampledModel):
    """The same, in batches."""

    start, criterion, samples = np.array([0.5]), Criterion.of(DISCOUNT), 100

    def menu(self, states, t):
        return np.full(len(states), 2), np.tile([1, 0], len(states))[:, None]

    def noise(self, rng, count, t):
        return rng.normal(size=(count, 1))

    def step(self, states, actions, noise, t):
        return states / 2 + noise, (states**2 + actions)[:, 0]


def true_value(x):
    curvature = 1 / (1 - DISCOUNT / 4)
    return curvature * (x**2 + DISCOUNT / (1 - DISCOUNT))


def test_evaluation_draws_fresh_noise():
    estimate = lpadp.evaluate(drifting(samples=1), lambda x: np.zeros(len(x), int), 0.05)
    assert abs(estimate.mean - true_value(0.5)) < 2 * estimate.half_width


def test_the_approximate_lp_takes_real_states_and_claims_no_bound():
    states = np.linspace(-3.3, 3.3, 15)[:, None]
    solution = lpadp.solve_alp(drifting(samples=400), Polynomial(2), states)
    assert solution.bound is None
    assert solution.value(states) == pytest.approx(true_value(states[:, 0]), rel=0.15)
    assert solution.value(states) == pytest.approx(Polynomial(2)(states) @ solution.weights)
    assert solution.policy([0.25, -1.5]).tolist() == [0, 0]
    assert lpadp.solve_alp(drifting(samples=4), samples=300).policy([0.1]).tolist() == [0]


def test_greedy_looks_ahead_with_the_time_and_the_terminal_value():
    def step(state, action, rng, t):
        return (state[0] + action[0] + 0.01 * rng.normal(), t), 0.0

    model = lpadp.Simulator(
        lambda state: [(-1, 7), (1, 7)], step, (0.0, 0), horizon=2, terminal=lambda s: s[0] ** 2
    )
    policy = lpadp.greedy(model, lambda x, t: -x[:, 0])
    assert policy([[0.4, 0], [-0.4, 0]], t=1).tolist() == [[-1, 7], [1, 7]]
    assert policy([[0.4, 0]], t=0).tolist() == [[1, 7]]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s, a, rng: 1 / 0, r"state \(0,\), action 0: ZeroDivisionError"),
        (lambda s, a, rng: ((0.5,), 1.0), "must be integers"),
        (lambda s, a, rng: ((0, 1), 1.0), "step must return"),
        (lambda s, a, rng: ((0,), np.nan), "must be finite"),
    ],
)
def test_a_broken_step_is_explained(step, message):
    model = lpadp.Simulator(lambda state: [0], step, 0, discount=0.5)
    with pytest.raises(lpadp.ModelError, match=message):
        lpadp.evaluate(model, lpadp.RandomPolicy(model))


def test_what_needs_probabilities_is_refused():
    for call in (lpadp.solve_exact, lambda model: lpadp.solve_alp(model, states="all")):
        with pytest.raises(lpadp.InputError, match="only be simulated"):
            call(drifting())
    with pytest.raises(lpadp.InputError, match="not available"):
        lpadp.evaluate(drifting(), lambda x: np.full(len(x), 2))


@pytest.mark.parametrize(
    "scheme",
    [Grid([np.arange(-3, 3.1, 0.5)]), Hard(lambda x: np.rint(3 * x[:, 0])), None],
    ids=["grid", "hard", "automatic"],
)
def test_aggregation_takes_real_states_and_claims_no_bound(scheme):
    solution = lpadp.solve_aggregate(Drifting(), scheme)
    states = np.array([-1.3, 0.1, 0.7])
    assert solution.bound is None
    assert solution.value(states) == pytest.approx(true_value(states), rel=0.25)
    assert solution.policy(states).tolist() == [0, 0, 0]


@pytest.mark.parametrize(("method", "iterations"), [("auto", 1), ("q-learning", 15)])
def test_learning_takes_real_states(method, iterations):
    solution = lpadp.solve(Drifting(), method, iterations=iterations)
    assert solution.value([0.5]) == pytest.approx(true_value(0.5), rel=0.25)
