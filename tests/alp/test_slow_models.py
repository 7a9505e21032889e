"""An approximate LP fits its states to the time that a slow model or basis leaves it."""

from types import SimpleNamespace

import numpy as np
import pytest

import lpadp
from lpadp.alp import Geometric
from lpadp.basis import Polynomial
from lpadp.runtime.time_limits import CompileClock


@pytest.fixture
def clock(monkeypatch):
    """It moves only when the test says so."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(CompileClock, "seconds", 0.0)
    monkeypatch.setattr("lpadp.runtime.compiled.CompileClock", SimpleNamespace())
    monkeypatch.setattr("lpadp.runtime.time_limits.time", clock)
    return clock


def tanks(clock, seconds, **criterion):
    """Draining is always best. The last coordinate only makes the states many."""

    def outcomes(state, drains):
        clock.now += seconds
        level, label = state
        kept = max(level - 3 * drains, 0)
        return [(0.5, (min(kept + rain, 9), (2 * label + rain) % 99_991), kept) for rain in (1, 2)]

    return lpadp.MDP(lambda state: [0, 1], outcomes, (5, 0), **criterion)


@pytest.mark.parametrize("criterion", [{"discount": 0.9}, {"horizon": 30}])
@pytest.mark.parametrize("states", [None, "all", Geometric([0.7, 0.9999])])
def test_a_slow_model_gets_a_good_policy_within_the_limit(clock, criterion, states):
    model = tanks(clock, 0.004, **criterion)
    solution = lpadp.solve_alp(model, lambda x: x[:, :1] ** np.arange(2), states, time_limit=20)
    assert clock.now <= 20
    assert (solution.status, solution.bound) == ("time_limit", None)
    assert solution.policy([[level, 0] for level in range(1, 6)]).all()


@pytest.mark.parametrize("options", [{}, {"columns": 2}])
def test_a_slow_basis_gets_a_good_policy_within_the_limit(clock, options):
    def basis(states):
        clock.now += 0.001 * len(states)
        return states[:, :1] ** np.arange(3)

    model = tanks(clock, 0, discount=0.9)
    solution = lpadp.solve_alp(model, basis, time_limit=20, **options)
    assert clock.now <= 21
    assert solution.policy([[level, 0] for level in range(1, 6)]).all()


def test_a_limit_that_is_ample_changes_nothing(clock):
    model = tanks(clock, 1e-5, discount=0.9)
    free, limited = (
        lpadp.solve_alp(model, Polynomial(1), samples=300, time_limit=limit) for limit in (None, 20)
    )
    assert limited.status == "solved"
    assert limited.weights.tolist() == free.weights.tolist()
