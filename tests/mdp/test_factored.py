import numpy as np
import pytest
from factored_cases import flattened, optimum, random_factored
from hypothesis import given, settings
from hypothesis import strategies as st

import lpadp
from lpadp import Action, FactoredModel, Local
from lpadp.basis import Decay, Polynomial, linear_value
from lpadp.mdp.lookahead import look_ahead

COIN = Local([], [0.5, 0.5])


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 10**6))
def test_expectations_match_the_flat_model(seed):
    model = random_factored(seed, discount=0.9)
    states, (P, costs) = model.box.states(), flattened(model)
    basis = Polynomial(2) * Decay(0.5)
    weights = np.random.default_rng(seed).normal(size=basis(states).shape[1])
    value = linear_value(basis, weights, model.dimension)
    scores = costs + 0.9 * model.sign * P @ value(states)
    labels = np.array(list(model.actions))
    for form in (value, lambda x, t=0: value(x)):  # Factorised, and then listed.
        best = look_ahead(model, form, states, 0.9)
        assert best.cost + 0.9 * (best.value + best.drift) == pytest.approx(scores.min(axis=1))
        last = look_ahead(model, form, states, 0.9, np.full((len(states), 1), labels[-1]))
        assert last.cost + 0.9 * (last.value + last.drift) == pytest.approx(scores[:, -1])


@pytest.mark.parametrize("seed", range(4))
def test_a_complete_basis_gives_the_optimum_and_simulation_agrees(seed):
    model = random_factored(seed, discount=0.8)
    solution = lpadp.solve_alp(model, lpadp.basis.Indicator(model.box.states()))
    assert solution.bound == pytest.approx(optimum(model))
    estimate = lpadp.evaluate(model, solution.policy, precision=0.02)
    assert estimate.mean == pytest.approx(optimum(model), abs=2 * estimate.half_width + 1e-9)


@pytest.mark.parametrize(
    ("transitions", "payoffs", "actions", "message"),
    [
        ([], [], [Action()], "at least one coordinate"),
        ([COIN], [], [], "one action"),
        ([[0.5, 0.5]], [], [Action()], "must be a Local"),
        ([Local([], [0.5, 0.4])], [], [Action()], "sum to 1"),
        ([Local([0], [[0, 1], [1.5, -0.5]])], [], [Action()], r"at the levels \(1,\)"),
        ([Local([1], np.eye(2))], [], [Action()], "distinct coordinates"),
        ([COIN], [Local([0, 0], np.eye(2))], [Action()], "distinct coordinates"),
        ([COIN], [Local([0], [1, 2, 3])], [Action()], r"shape \(2,\)"),
        ([COIN], Local([0], [1, 2]), [Action()], "list of Local"),
        ([COIN], [], [Action({1: COIN})], "no coordinate 1"),
        ([COIN], [], [Action({0: Local([], [1])})], "under action 0"),
        ([COIN], [], [None], "must be an Action"),
        ([COIN], [], {"wait": Action()}, "labels must be integers"),
    ],
)
def test_broken_models_are_explained(transitions, payoffs, actions, message):
    with pytest.raises(lpadp.InputError, match=message):
        FactoredModel(transitions, payoffs, actions, discount=0.9)
