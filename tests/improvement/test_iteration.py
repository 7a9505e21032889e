import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import random_arrays, stationary

import lpadp
from lpadp.alp.rows import BellmanRows
from lpadp.basis import Indicator, Polynomial, linear_value
from lpadp.improvement.search.fitting import PolicyIteration, variables_of
from lpadp.runtime.time_limits import Budget

STATES = np.arange(8)[:, None]


@given(st.integers(0, 10**6), st.sampled_from([0.9, 1.0]))
def test_steps_for_one_policy_settle_on_its_value_however_they_are_held(seed, discount):
    chances, costs = random_arrays(seed)
    criterion = {"discount": discount} if discount < 1 else {"criterion": "average"}
    model, actions = lpadp.TabularMDP(chances, costs=costs, **criterion), costs.argmin(axis=1)
    chain, paid = chances[np.arange(8), actions], costs.min(axis=1)
    rows, budget = BellmanRows(model, Indicator(8), model.criterion), Budget(None)
    sample = STATES, actions[:, None], np.random.default_rng(seed).dirichlet(np.ones(8))
    iteration, variables = PolicyIteration.held_on(rows, 2, sample, budget), np.zeros(rows.count)
    for _ in range(150):
        variables = iteration.step(variables, STATES, actions[:, None], budget)
    values, gain = rows.value(variables)(STATES), rows.gain(variables)
    assert values + gain == pytest.approx(paid + discount * chain @ values, abs=1e-3)
    if discount == 1:
        assert gain == pytest.approx(stationary(chain) @ paid, abs=1e-3)


def test_a_value_function_is_unchanged_on_a_richer_basis_and_fits_no_poorer_one():
    chances, costs = random_arrays(0)
    model = lpadp.TabularMDP(chances, rewards=-costs, criterion="average")
    value = linear_value(Polynomial(2), np.array([1.0, -2.0, 3.0]), 1)
    richer, poorer = (BellmanRows(model, Polynomial(k), model.criterion) for k in (3, 1))
    assert richer.value(variables_of(value, richer))(STATES) == pytest.approx(value(STATES))
    assert variables_of(value, poorer) is None
