import numba
import numpy as np
import pytest
from reference import optimal_values, service_actions, service_arrays, service_outcomes

import lpadp
from lpadp.basis import Indicator
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.kinds import function_adapters
from lpadp.runtime.threads import core_count


def test_plain_and_compiled_functions_give_the_same_model():
    exact, estimates = optimal_values(*service_arrays(), 0.9), []
    for wrap in (lambda function: function, numba.njit):
        model = lpadp.MDP(wrap(service_actions), wrap(service_outcomes), (0,), discount=0.9)
        solution = lpadp.solve_alp(model, Indicator(13), "all")
        np.testing.assert_allclose(solution.value(np.arange(13)), exact)
        estimates.append(lpadp.evaluate(model, solution.policy).mean)
    assert model.is_compiled
    assert estimates[0] == pytest.approx(estimates[1])


@pytest.mark.parametrize("wrap", [lambda function: function, numba.njit])
def test_tuple_actions_rewards_generators_and_repeated_next_states(wrap):
    def actions(state):
        return [(0, 5), (1, 7)]

    def outcomes(state, action):
        yield 0.5, (action[0], 3), 1.0 * action[1]
        yield 0.5, (action[0], 3), 0.0

    model = lpadp.MDP(wrap(actions), wrap(outcomes), (0, 3), discount=0.5, sense="max")
    solution = lpadp.solve_alp(model, Indicator([[0, 3], [1, 3]]), "all")
    assert solution.policy([[0, 3]]).tolist() == [[1, 7]]
    assert solution.bound == pytest.approx(7)


def faulty(fault):
    def actions(state):
        if state == (2,) and fault in ("none", "twice"):
            return [] if fault == "none" else [1, 1]
        return [0, 1]

    def outcomes(state, action):
        if state == (2,) and action == 1 and not isinstance(fault, str):
            return fault() if callable(fault) else fault
        return [(1.0, (min(state[0] + 1, 3),), 1.0)]

    return lpadp.MDP(actions, outcomes, (0,), discount=0.9)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("none", " has no action"),
        ("twice", ", action 1: the action is listed twice"),
        ([(0.9, (0,), 1)], ", action 1: the probabilities sum to 0.9"),
        ([], ", action 1: the probabilities sum to 0"),
        ([(1.5, (0,), 1), (-0.5, (1,), 1)], ", action 1: a probability is -0.5"),
        ([(np.nan, (0,), 1)], ", action 1: a probability is nan"),
        ([(1, (0,), np.inf)], ", action 1: the expected cost is inf"),
        ([(1, (0, 0), 1)], ", action 1: a next state must be 1 integer"),
        ([(1, (0.5,), 1)], ", action 1: a next state must be 1 integer"),
        ([(1, (2**70,), 1)], ", action 1: a next state must be 1 integer"),
        ([(1, (0,))], ", action 1: .*probability, next_state, cost"),
        (lambda: 1 / 0, ", action 1: ZeroDivisionError"),
    ],
)
def test_a_fault_names_its_state_and_action(fault, message):
    for use in (lpadp.check_model, lambda model: lpadp.evaluate(model, lpadp.RandomPolicy(model))):
        with pytest.raises(lpadp.ModelError, match=r"state \(2,\)" + message):
            use(faulty(fault))


def test_an_error_in_compiled_functions_is_named_too():
    @numba.njit
    def outcomes(state, action):
        return [(1.0, (state[0] + 1,), 1 / (3 - state[0]))]

    model = lpadp.MDP(numba.njit(service_actions), outcomes, (0,), discount=0.9)
    with pytest.raises(lpadp.ModelError, match=r"state \(3,\), action 0: ZeroDivisionError"):
        lpadp.check_model(model)


def test_rounded_probabilities_pass():
    third = np.float32(1 / 3)
    checked = lpadp.check_model(faulty([(third, (x,), 1) for x in range(3)]))
    assert (checked.states, checked.complete) == (4, True)


def test_a_full_store_is_emptied_and_refilled(monkeypatch):
    monkeypatch.setattr("lpadp.mdp.kinds.function_cache._OUTCOME_WORDS", 30)
    monkeypatch.setattr(function_adapters, "_idle", [])
    model = lpadp.MDP(service_actions, service_outcomes, (0,), discount=0.9)
    values = lpadp.solve_alp(model, Indicator(13), "all").value(np.arange(13))
    np.testing.assert_allclose(values, optimal_values(*service_arrays(), 0.9))


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"discount": 1}, Criterion("total")),
        ({"horizon": 3, "discount": 0.5}, Criterion("finite", 0.5, 3)),
        ({}, "no criterion"),
        ({"criterion": "avrage"}, "did you mean 'average'"),
        ({"criterion": "average", "discount": 0.9}, "takes no discount"),
        ({"criterion": "discounted"}, "needs a discount"),
        ({"horizon": 0}, "horizon"),
        ({"discount": float("nan")}, "between 0 and 1"),
    ],
)
def test_criteria(keywords, expected):
    if isinstance(expected, Criterion):
        assert Criterion.of(**keywords) == expected
    else:
        with pytest.raises(lpadp.InputError, match=expected):
            Criterion.of(**keywords)


def steady_cost(prices):
    """One state, so the value is the cheapest price over 1 − discount."""
    return lpadp.MDP(lambda s: [0, 1], lambda s, a: [(1.0, s, prices[a])], 0, discount=0.5)


@pytest.mark.parametrize("method", ["auto", "exact", "alp"])
def test_a_changed_number_is_seen_by_the_next_call(method):
    prices = [3.0, 5.0]
    model = steady_cost(prices)
    assert lpadp.solve(model, method).value([[0]]) == pytest.approx(6)
    prices[1] = 1.0
    solution = lpadp.solve(model, method)
    assert solution.value([[0]]) == pytest.approx(2) and solution.policy([[0]]) == [1]
    prices[1] = 7.0
    assert lpadp.evaluate_exact(model, solution.policy).mean == pytest.approx(
        2 * prices[solution.policy([[0]])[0]]
    )
    assert lpadp.greedy(model, solution.value)([[0]]) == [0]


def test_a_changed_number_is_seen_through_numba():
    fee, prices = 1.0, np.array([3.0, 5.0])

    @numba.njit
    def price(action):
        return prices[action] + fee

    actions = numba.njit(lambda s: [0, 1])
    model = lpadp.MDP(actions, numba.njit(lambda s, a: [(1.0, s, price(a))]), 0, discount=0.5)
    assert model.is_compiled and lpadp.solve(model).value([[0]]) == pytest.approx(8)
    fee, prices[1] = 0.0, 2.0
    assert lpadp.solve(model).value([[0]]) == pytest.approx(4)


def test_many_models_take_turns_with_a_few_stores():
    models = [steady_cost([price, 99.0]) for price in range(40)]
    values = [lpadp.solve(model).value([[0]])[0] for model in models]
    assert values == pytest.approx(2 * np.arange(40))
    assert len(function_adapters._idle) <= core_count() + 1


def test_a_declared_box_is_checked():
    def walk(box, start=0):
        return lpadp.MDP(
            lambda s: [0], lambda s, a: [(1.0, min(s[0] + 1, 9), 1.0)], start, discount=0.5, box=box
        )

    for box in 9, [9], [[-3], [12]], lpadp.Box(0, 9):
        assert walk(box).is_finite
        assert lpadp.solve_exact(walk(box)).value([[0]]) == pytest.approx(2)
    with pytest.raises(lpadp.ModelError, match=r"\(5,\), action 0: the next state \(6,\) is outsi"):
        lpadp.solve_exact(walk(5))
    with pytest.raises(lpadp.InputError, match="hold the start"):
        walk(5, start=7)
    with pytest.raises(lpadp.InputError, match="largest level of each"):
        walk([1, 2, 3])
