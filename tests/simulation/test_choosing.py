"""Paired runs, knockouts and observed visits, against closed forms."""

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from reference import random_arrays

import lpadp
from lpadp.runtime.time_limits import Budget, OutOfTime
from lpadp.simulation import Difference, PairedRuns
from lpadp.simulation.choosing import Candidate
from lpadp.simulation.contests import Contest
from lpadp.simulation.knockout import Knockout
from lpadp.simulation.replications import Replications
from lpadp.simulation.samplers import observe, weighted_times

CRITERIA = [{"discount": 0.9}, {"criterion": "average"}, {"horizon": 6}]
PLACES = np.arange(5)


def ring(sign=1, **criterion):
    """Action a moves a + 1 places round a ring of 5, at a cost of the place + 10 a."""
    chances = np.stack([np.roll(np.eye(5), 1 + action, axis=1) for action in (0, 1)], axis=1)
    payoffs = {"costs" if sign > 0 else "rewards": sign * (PLACES[:, None] + [0.0, 10.0])}
    return lpadp.TabularMDP(chances, **payoffs, **criterion)


def runs_on(model, policy):
    return Replications(model, policy, np.random.default_rng(0), 3)


@given(st.integers(0, 10**6), st.sampled_from([2, 16, 200]))
def test_a_difference_is_that_of_the_paired_t_test(seed, count):
    costs, others = np.random.default_rng(seed).normal(size=(2, count))
    found, test = (
        Difference.between(costs + 0.3, others),
        scipy.stats.ttest_rel(costs + 0.3, others),
    )
    low, high = test.confidence_interval()
    assert found.half_width == pytest.approx((high - low) / 2, rel=1e-4)
    assert found.mean / found.error == pytest.approx(test.statistic)
    assert found.is_clear_loss() == (low > 0) and found.is_gain(1) == (test.statistic < -1)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_runs_figure_follows_the_criterion(sign):
    def cost(model, **options):
        return PairedRuns(model, 2, 7, **options).costs(lpadp.FixedPolicy(model, 0))

    path = np.array([0, 1, 2, 3, 4, 0, 1])
    assert cost(ring(sign, discount=0.5)) == pytest.approx(path @ 0.5 ** np.arange(7))
    assert cost(ring(sign, criterion="average"), warm_up=3) == pytest.approx(path[3:].mean())
    ending = ring(sign, horizon=3, discount=0.5, terminal=sign * 80.0 * PLACES)
    assert cost(ending) == pytest.approx(0.5 + 0.25 * 2 + 0.125 * 240)


def test_common_random_numbers_cancel_all_the_noise_that_policies_share():
    chances, costs = random_arrays(0)
    paid = costs.min(axis=1)[:, None] + [0, 0.01]
    model = lpadp.TabularMDP(chances[:, [0, 0]], costs=paid, criterion="average")
    cheap, dear = (lpadp.FixedPolicy(model, action) for action in (0, 1))
    runs = PairedRuns(model, 16, 50, seed=3)
    found = runs.difference(dear, cheap)
    assert found.mean == pytest.approx(0.01) and found.error < 1e-12 < runs.costs(cheap).std()
    assert (PairedRuns(model, 16, 50, seed=4).costs(cheap) != runs.costs(cheap)).any()


def test_paired_runs_refuse_what_would_give_no_figure():
    model = ring(criterion="average")
    policy = lpadp.FixedPolicy(model, 0)
    with pytest.raises(lpadp.InputError, match="warm-up"):
        PairedRuns(model, 4, 10, warm_up=10)
    with pytest.raises(lpadp.InputError, match="runs"):
        PairedRuns(model, 1, 10).difference(policy, policy)
    with pytest.raises(OutOfTime):
        PairedRuns(model, 4, 10, budget=Budget(1e-9)).costs(policy)


@pytest.mark.parametrize("criterion", CRITERIA, ids=str)
def test_a_knockout_picks_the_policy_with_the_least_exact_cost(criterion):
    rng = np.random.default_rng(5)
    chances, costs = rng.dirichlet(np.ones(6), (6, 5)), rng.uniform(1, 5, (6, 5))
    model = lpadp.TabularMDP(chances, costs=costs, **criterion)
    rules = [Candidate(str(a), "heuristics", lpadp.FixedPolicy(model, a)) for a in range(5)]
    exact = [lpadp.evaluate_exact(model, each.policy).mean for each in rules]
    knockout = Knockout(Contest(model, 0, Budget(None)), 1 << 22)
    knockout.enter(rules)
    knockout.run()
    best = rules[np.argmin(exact)]
    assert knockout.winner(None) is best and knockout.winner(rules[np.argmax(exact)]) is best


@pytest.mark.parametrize("is_compiled", [True, False])
@pytest.mark.parametrize("with_actions", [True, False])
def test_observations_are_of_the_given_times(is_compiled, with_actions):
    model, times = ring(criterion="average"), np.array([0, 1, 1, 4, 300, 303])
    policy = lpadp.FixedPolicy(model, 1) if is_compiled else lambda x: np.ones(len(x), int)
    seen = observe(runs_on(model, policy), times, with_actions=with_actions)
    path = 2 * np.arange(304) % 5
    assert (seen.states[:, :, 0] == path[times]).all()
    assert (seen.costs == np.append(0, np.cumsum(path + 10))[times]).all()
    assert seen.actions.shape == (3, 6, int(with_actions)) and (seen.actions == 1).all()
    assert (seen.by_time()[:, 0] == np.repeat(path[times], 3)).all()
    assert (seen.by_run()[0][:, 0] == np.tile(path[times], 3)).all()


def test_with_no_time_left_observing_stops_or_raises():
    model = ring(criterion="average")
    runs = runs_on(model, lpadp.FixedPolicy(model, 0))
    with pytest.raises(OutOfTime):
        observe(runs, [2, 3], Budget(1e-9))
    assert observe(runs, [2, 3], Budget(1e-9), may_stop_early=True).by_time().tolist() == [[2]] * 3


def test_weighted_times_are_as_dense_as_the_discount():
    times = weighted_times(ring(discount=0.9), 200, 4000)
    assert np.bincount(times)[:20] / 4000 == pytest.approx(0.1 * 0.9 ** np.arange(20), abs=1e-3)
