"""Solutions against dense value iteration and closed forms."""

import numpy as np
import pytest
from aggregation_cases import (
    CRITERIA,
    KINDS,
    crossing,
    crossing_arrays,
    iterate,
    optimum,
    policy_cost,
    random_arrays,
    random_scheme,
    single_queue,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import lpadp
from lpadp.aggregation import Grid, Hard, Quantiles, error_bound, reduce
from lpadp.basis import Polynomial, linear_value
from lpadp.mdp.policy import CompiledPolicy

quick = settings(derandomize=True, deadline=None, max_examples=12)
seeds = st.integers(0, 10**6)


def assert_values(found, wanted, gain):
    """Under average cost, values are relative."""
    offset = 0 if gain is None else (found - wanted)[0]
    assert np.allclose(found - offset, wanted, atol=1e-5)


@pytest.mark.parametrize("name", CRITERIA)
@quick
@given(seeds, st.sampled_from(KINDS), st.booleans(), st.booleans())
def test_both_forms_solve_their_fixed_point_equations(name, seed, kind, shared, biased):
    rng, criterion = np.random.default_rng(seed), CRITERIA[name]
    P, costs = random_arrays(rng, ends=name == "total")
    scheme, shares, members = random_scheme(rng, kind, 12)
    base = np.append(0, rng.random(11)) * biased
    final = rng.random(12) * (name == "finite")

    def backup(corrections, discount):
        q = costs + discount * P @ (base + shares @ corrections) - base[:, None]
        return (members @ q).min(axis=1) if shared else members @ q.min(axis=1)

    last = members @ (final - base) if name == "finite" else 0
    corrections, gain = iterate(backup, len(members), criterion, last)
    sign = rng.choice([-1, 1])
    payoffs = {"costs": costs} if sign > 0 else {"rewards": -costs}
    model = lpadp.TabularMDP(P, **payoffs, terminal=sign * final, **criterion)
    baseline = (lambda x: sign * base[x[:, 0]]) if biased else None
    solution = lpadp.solve_aggregate(model, scheme, shared_action=shared, baseline=baseline)
    assert solution.status == "solved"
    assert_values(sign * solution.values, base + shares @ corrections, gain)
    assert solution.reduced_gain == (gain and pytest.approx(sign * gain))
    q = costs + model.discount * P @ (sign * solution.value(range(12), 1))
    assert np.allclose(q[range(12), solution.policy(range(12))], q.min(axis=1))


@pytest.mark.parametrize("name", CRITERIA)
def test_singletons_give_exact_dynamic_programming(name):
    P, costs = random_arrays(np.random.default_rng(1), ends=name == "total")
    values, gain = optimum(P, costs, CRITERIA[name])
    model = lpadp.TabularMDP(P, costs, start=3, **CRITERIA[name])
    solution = lpadp.solve_aggregate(model, Hard(np.arange(12)[::-1]))
    assert_values(solution.values, values, gain)
    assert solution.bound == pytest.approx(values[3] if gain is None else gain)
    assert solution.error.policy < 1e-5


@quick
@given(seeds)
def test_hard_aggregation_errs_by_at_most_the_spread_over_one_less_the_discount(seed):
    rng = np.random.default_rng(seed)
    P, costs = random_arrays(rng, 30)
    best = optimum(P, costs, {"discount": 0.6})[0]
    labels = best.argsort().argsort() // rng.integers(2, 8)
    spread = max(np.ptp(best[labels == label]) for label in set(labels))
    solution = lpadp.solve_aggregate(lpadp.TabularMDP(P, costs, discount=0.6), Hard(labels))
    assert 0 < np.abs(solution.values - best).max() <= spread / (1 - 0.6)


@pytest.mark.parametrize("name", CRITERIA)
@quick
@given(seeds, st.sampled_from(KINDS))
def test_the_error_bound_holds(name, seed, kind):
    rng, criterion = np.random.default_rng(seed), CRITERIA[name]
    P, costs = random_arrays(rng, ends=name == "total")
    model = lpadp.TabularMDP(P, rewards=-costs, start=5, **criterion)
    solution = lpadp.solve_aggregate(model, random_scheme(rng, kind, 12)[0])
    error, (best, gain) = solution.error, optimum(P, costs, criterion)
    if name == "finite":
        loss = np.zeros(12)
        for t in reversed(range(5)):
            loss = (costs + 0.95 * P @ loss)[range(12), solution.policy(range(12), t)]
        loss -= best
    else:
        values, own_gain = policy_cost(P, costs, solution.policy(range(12)), criterion)
        loss = values - best if gain is None else own_gain - gain
    assert error == error_bound(solution)
    assert np.max(loss) <= error.policy + 1e-9
    assert np.abs(solution.values + best).max() <= error.values + 1e-9
    assert -solution.bound <= (best[5] if gain is None else gain) + 1e-9


def test_a_group_that_never_ends_is_explained():
    P, costs = random_arrays(np.random.default_rng(0), ends=True)
    with pytest.raises(lpadp.SolveError, match="an aggregate state of their own"):
        lpadp.solve_aggregate(lpadp.TabularMDP(P, costs, criterion="total"), Hard([0, 1] * 6))


@pytest.mark.parametrize("name", ["discounted", "average", "finite"])
def test_own_actions_with_separable_decisions(name):
    states, _, P, costs = crossing_arrays(3)
    shares = np.eye(10)[states.sum(axis=1)]
    members = (shares / shares.sum(axis=0)).T
    wanted, gain = iterate(
        lambda r, discount: members @ (costs + discount * P @ (shares @ r)).min(axis=1),
        10,
        CRITERIA[name],
    )
    solution = lpadp.solve_aggregate(crossing(3, **CRITERIA[name]), Hard(lambda x: x.sum(axis=1)))
    assert_values(solution.aggregate_values, wanted, gain)


def test_data_that_vary_with_time():
    def outcomes(state, action, t):
        return [(0.5, (min(state[0] + action, 2),), (t - 1.5) * action), (0.5, (0,), state[0])]

    model = lpadp.MDP(lambda s: (0, 1), outcomes, (0,), horizon=4, terminal=lambda s: -3.0 * s[0])

    def best(x, t):
        if t == 4:
            return -3.0 * x
        triples = (outcomes((x,), action, t) for action in (0, 1))
        return min(sum(p * (c + best(y, t + 1)) for p, (y,), c in each) for each in triples)

    solution = lpadp.solve_aggregate(model, Grid([[0, 1, 2]]))
    for t in range(5):
        assert np.allclose(solution.value([0, 1, 2], t), [best(x, t) for x in range(3)])
    with pytest.raises(lpadp.InputError, match="varies with time"):
        reduce(model, Grid([[0, 1, 2]]))


def test_the_edge_does_not_reward_parking():
    """This queue averages 3 jobs. Cut at 6, it seems to average under 2."""
    seen = set()
    model = single_queue(seen=seen, criterion="average")
    solution = lpadp.solve_aggregate(model, Grid([range(7)]))
    assert seen == set(range(7))
    assert solution.reduced_gain == pytest.approx(3, rel=0.01)
    assert lpadp.solve_exact(reduce(model, Grid([range(7)]))).gain == pytest.approx(3, rel=0.01)
    assert np.diff(solution.value([0, 50])) == pytest.approx(50 * 51 / 0.2, rel=0.02)
    assert solution.policy([6, 7, 500]).tolist() == [1, 1, 1]
    assert lpadp.solve_aggregate(model, Grid([range(7)], extend=False)).reduced_gain < 2


def test_a_fitted_quadratic_undoes_the_spread_of_a_coarse_grid():
    model, grid = single_queue(criterion="average"), Grid([[0, 4, 8, 12]])
    assert lpadp.solve_aggregate(model, grid).reduced_gain > 4
    curved = lpadp.solve_aggregate(model, grid, baseline="quadratic")
    assert curved.reduced_gain == pytest.approx(3, rel=0.01)


def test_a_discounted_stand_in_keeps_the_models_criterion():
    states, _, P, costs = crossing_arrays(3)
    solution = lpadp.solve_aggregate(crossing(3), Grid([range(4)] * 3), discount=0.9)
    assert np.allclose(solution.value(states), optimum(P, costs, {"discount": 0.9})[0])
    assert solution.model.criterion.kind == "average"
    assert solution.bound <= optimum(P, costs, CRITERIA["average"])[1]


def test_an_exact_baseline_needs_no_correction():
    exact = linear_value(Polynomial(2), [0, 5, 5], 1)
    model = single_queue(criterion="average")
    solution = lpadp.solve_aggregate(model, Quantiles(4, features=exact), baseline=exact)
    assert solution.aggregation.size == 4
    assert np.allclose(solution.aggregate_values, 0, atol=1e-5)
    assert solution.reduced_gain == pytest.approx(3)


def test_compiled_simulation_takes_the_same_decisions_as_the_policy():
    model = crossing(discount=0.97)
    solution = lpadp.solve_aggregate(model, Grid([[0, 1, 3]] * 3))
    assert isinstance(solution.policy, CompiledPolicy)
    slow = lpadp.greedy(model, lambda x: solution.value(x))
    compiled, plain = (lpadp.evaluate(model, policy, 0.1) for policy in (solution.policy, slow))
    assert compiled.mean == pytest.approx(plain.mean)
