"""What a user's subclass of `Model` declares, or keeps for itself, is read rightly."""

import contextlib
import threading
from dataclasses import dataclass

import numpy as np
import pytest

import lpadp
from lpadp.mdp import offers


def outcomes(state, action):
    return [(1.0, (min(max(state[0] + action, 0), 3),), state[0] + 0.5 * abs(action))]


class Tank(lpadp.Model):
    """A level from 0 to 3, which costs itself. The actions −1, 0 and 1 move it."""

    start, criterion = np.array([2]), lpadp.Criterion.of(0.5)

    def __init__(self, **attributes):
        self.inner = lpadp.MDP(lambda state: [-1, 0, 1], outcomes, 2, discount=0.5)
        self.threads = set()
        vars(self).update(attributes)

    @contextlib.contextmanager
    def dynamics(self):
        self.threads.add(threading.current_thread())
        with self.inner.dynamics() as record:
            yield record


def test_a_model_that_is_not_parallel_stays_on_one_thread_when_truncated():
    model = Tank(parallel=False)
    smaller = lpadp.truncated(model, 2)
    smaller.random_actions(np.ones((20_000, 1), np.int64), np.random.default_rng(0))
    assert model.threads == {threading.current_thread()}
    assert not model.is_compiled and not smaller.is_compiled


def test_kernels_cannot_run_a_model_that_lists_no_actions():
    assert Tank().has_dynamics and not Tank(lists_actions=False).has_dynamics


def test_a_models_own_data_are_not_taken_for_declarations(tmp_path):
    model = Tank(action_count=3, limits=[5, 7], programs=["day", "night"], parallel=False)
    assert not offers(model, "programs")
    lpadp.solve(model).save(path := tmp_path / "tank.npz")
    solution = lpadp.load_solution(path, model)
    assert solution.policy([[2], [1], [0]]).tolist() == [-1, -1, 0]
    assert solution.value([[2]]) == pytest.approx(2.5 + 0.5 * 1.5)


def test_a_simulators_step_may_be_an_object_that_has_no_hash():
    @dataclass
    class Step:
        cost: float

        def __call__(self, state, action, rng):
            return state, self.cost

    model = lpadp.Simulator(lambda state: [0], Step(2.0), 0, horizon=3)
    assert lpadp.evaluate(model, lambda states: 0 * states).mean == pytest.approx(6)
