"""One rule says whether a user's function is given the time."""

import functools

import numpy as np
import pytest

import lpadp
from lpadp.mdp.user_calls import BatchFunction

STATES = np.zeros((1, 1), np.int64)


@pytest.mark.parametrize(
    ("function", "answer"),
    [
        (lambda states: "none", "none"),
        (lambda t: "none", "none"),
        (lambda states, scale=2: scale, 2),
        (lambda states, period: period, 5),
        (lambda states, t=0: t, 5),
        (lambda states, t, /: t, 5),
        (lambda states, *, t: t, 5),
        (lambda states, scale=2, t=0: scale * t, 10),
        (functools.partial(lambda states, scale, t: scale * t, scale=3), 15),
    ],
)
def test_the_time_reaches_a_function_that_takes_it(function, answer):
    assert BatchFunction(function, horizon=9)(STATES, t=5) == answer


def test_a_function_gets_copies_and_no_time_without_a_horizon():
    def meddling(states, t=-1):
        states += 1
        return t

    assert BatchFunction(meddling, horizon=None)(STATES, t=5) == -1 and not STATES.any()


def test_a_model_gets_the_time_after_another_default_argument():
    def outcomes(state, action, price=2.0, t=0):
        return [(1.0, state, price * t)]

    def step(state, action, rng, price=2.0, t=0):
        return state, price * t

    listed = lpadp.MDP(lambda state: [0], outcomes, 0, horizon=4)
    simulated = lpadp.Simulator(lambda state: [0], step, 0, horizon=4)
    assert lpadp.solve(listed).value([[0]]) == pytest.approx(2 * (1 + 2 + 3))
    assert lpadp.evaluate(simulated, lambda states: 0 * states).mean == pytest.approx(12)


class _Menu(lpadp.SampledModel):
    start, criterion = np.array([0]), lpadp.Criterion.of(0.5)

    def __init__(self, menu):
        self._menu = menu

    def menu(self, states, t):
        return self._menu(len(states))

    def noise(self, rng, count, t):
        return np.zeros(count)

    def step(self, states, actions, noise, t):
        return states, np.zeros(len(states))


def test_a_menu_may_give_its_integer_actions_flat():
    model = _Menu(lambda count: ([2] * count, [3, 4] * count))
    allowed = model.allows(np.zeros((3, 1), np.int64), np.array([[3], [5], [4]]), 0)
    assert allowed.tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("menu", "message"),
    [(([2], [1]), "that many actions"), (([0], []), "no action"), (([1], [0.5]), "integers")],
)
def test_a_bad_menu_is_named(menu, message):
    with pytest.raises(lpadp.ModelError, match=message):
        _Menu(lambda count: menu).list_transitions(STATES)
