"""The parts of the search, on a queue whose policies' costs are known exactly."""

import dataclasses
import gc
import itertools
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import service_arrays, stationary

import lpadp
from lpadp.basis import Polynomial
from lpadp.improvement.hints import Hints
from lpadp.improvement.search.duels import Duels, SearchStage
from lpadp.improvement.search.fitting import RANGES, Recipe, scattered
from lpadp.improvement.search.race import SearchRace
from lpadp.improvement.search.schedule import Proposal, Search
from lpadp.runtime.time_limits import Budget, CompileClock
from lpadp.simulation.choosing import Candidate
from lpadp.simulation.contests import Contest

P, COSTS = service_arrays()
LEVELS = np.arange(13)


def queue():
    model = lpadp.TabularMDP(P, costs=COSTS, criterion="average")
    model.suggest_improvement = lambda: Hints(bases=[Polynomial(k) for k in (2, 3, 4)])
    return model


def gain(candidate):
    actions = candidate.policy(LEVELS[:, None])
    return stationary(P[LEVELS, actions]) @ COSTS[LEVELS, actions]


def threshold(level, route="heuristics"):
    return Candidate(f"from {level}", route, lambda states: (states[:, 0] >= level).astype(int))


BEST_LEVEL = min(range(14), key=lambda level: gain(threshold(level)))


def slow_service(model):
    return Candidate("slow", "heuristics", lpadp.FixedPolicy(model, 0))


def contest_on(model):
    """A search with no limit ends 90 s after its budget was made, so each has a new one."""
    return Contest(model, 0, Budget(None))


def search_from(model, start, scale=1 / 8):
    return Search(contest_on(model), start, SearchStage(0, scale))


def test_only_a_better_candidate_becomes_the_incumbent():
    start, best = threshold(7), threshold(BEST_LEVEL)
    search = search_from(queue(), start)
    search.challenge(threshold(99))
    search.challenge(threshold(7))
    assert search.incumbent is start
    search.challenge(best)
    assert search.incumbent is best


def test_a_proposal_that_is_no_contender_never_meets_the_incumbent(monkeypatch):
    start, best = threshold(7), threshold(BEST_LEVEL)
    proposals = [Proposal(best, is_contender=False), Proposal(best)]
    monkeypatch.setattr(Search, "_schedule", lambda search: proposals)
    search = search_from(queue(), start)
    assert [search.incumbent for _ in search.steps()] == [start, best]


def test_a_duel_measures_the_difference_in_exact_cost():
    model, good, bad = queue(), threshold(BEST_LEVEL), threshold(8)
    duels = Duels(contest_on(model), SearchStage(), LEVELS[:, None])
    assert duels.lag(good, bad, base=bad) == pytest.approx(gain(good) / gain(bad) - 1, abs=0.01)
    assert duels.figure(good) == pytest.approx(gain(good), rel=0.01)
    runs = weakref.ref(duels.runs(bad))
    del bad
    gc.collect()
    assert runs() is None


def test_a_stage_fits_iterates_enriches_mutates_and_averages_in_that_order():
    model = queue()
    search = search_from(model, slow_service(model))
    first_stage = itertools.takewhile(lambda _: not search.stage.number, search.steps())
    tried = [step.candidate for step in first_stage]
    kinds = [each.name.split(" on ")[0] for each in tried]
    assert kinds[:3] == ["Bellman-error fit", "policy iteration", "policy iteration"]
    recipes = [each.fit.recipe for each in tried if each.name.startswith("Bellman")]
    assert recipes[1] == dataclasses.replace(recipes[0], rung=1)
    assert len({dataclasses.replace(each, rung=0) for each in recipes}) == 11
    assert kinds.count("average of fits") == 5 and "iteration" in kinds[-1]


def test_the_search_ends_at_the_optimum_after_three_full_stages_with_no_gain():
    model = queue()
    search = Search(Contest(model, 0, Budget(3600)), slow_service(model), SearchStage(0, 0.5))
    gains = [(search.stage.number, gain(search.incumbent)) for _ in search.steps()]
    best = gain(threshold(BEST_LEVEL))
    assert gains[-1][1] == pytest.approx(best)
    last_gain = min(stage for stage, cost in gains if cost < best + 1e-9)
    assert gains[-1][0] == last_gain + 3


@pytest.mark.parametrize(("compiling", "candidates"), [(0, 1), (1000, 3)])
def test_with_no_limit_slow_work_ends_the_search_but_slow_compiling_does_not(
    monkeypatch, compiling, candidates
):
    model = queue()
    search = search_from(model, slow_service(model))
    monkeypatch.setattr(Budget, "elapsed", 1000.0)
    monkeypatch.setattr(CompileClock, "seconds", CompileClock.seconds + compiling)
    assert len(list(itertools.islice(search.steps(), 3))) == candidates


def test_stages_grow_to_full_scale_and_their_duels_to_a_limit():
    stages = list(
        itertools.accumulate(range(8), lambda s, _: s.next(), initial=SearchStage(0, 1 / 4))
    )
    assert [each.scale for each in stages] == [0.25, 0.5] + [1] * 7
    assert [each.most_batches for each in stages] == [4, 8, 16, 32, 64, 128, 256, 256, 256]


@pytest.mark.parametrize(("seconds", "scale"), [(0, 1), (2e-5, 1), (7e-5, 1 / 4), (1, 1 / 64)])
def test_a_slow_model_begins_at_a_smaller_scale(seconds, scale):
    model = queue()
    model.seconds_per_state = lambda: seconds
    assert SearchStage.first(model, Budget(10.001)) == SearchStage(0, scale)


@given(st.integers(0, 10**6), st.lists(st.sampled_from(list(RANGES)), min_size=1, unique=True))
def test_a_mutation_moves_two_of_the_named_settings_within_their_ranges(seed, names):
    recipe, rng = Recipe(), np.random.default_rng(seed)
    for _ in range(20):
        before, after = vars(recipe), vars(recipe := recipe.mutated(names, rng))
        changed = {name for name in after if after[name] != before[name]}
        assert changed <= set(names) and len(changed) == min(2, len(names))
        assert all(RANGES[name].least <= after[name] <= RANGES[name].most for name in changed)


def test_scattered_states_reach_as_far_as_the_recipe_says():
    box, visits = lpadp.Box(np.array([1, 0]), np.full(2, 10**6)), np.array([[3, 10], [5, 30]])
    recipe = Recipe(spread=2, evenness=0, scatter=0)
    states = scattered(recipe, box, visits, 50_000, np.random.default_rng(0))
    assert (states - box.lower).mean(axis=0) == pytest.approx([6, 40], rel=0.03)


def test_a_rival_may_win_but_never_changes_the_candidates():
    def run(*rivals):
        model = queue()
        race = SearchRace(contest_on(model), [slow_service(model)], trivial_route=None)
        race.begin()
        for rival in rivals:
            race.offer(rival)
        list(itertools.islice(race.steps(), 6))
        return race.winner(), race.attempts[-6:]

    (_, alone), (winner, beside) = run(), run(threshold(BEST_LEVEL, "alp"))
    assert winner.route == "alp" and [each.name for each in alone] == [each.name for each in beside]
    assert [each.figure for each in beside] == pytest.approx([e.figure for e in alone], rel=5e-3)


def test_an_excluded_start_is_searched_from_but_not_returned():
    def is_fitted(candidate):
        return candidate.route == "improvement"

    start = threshold(BEST_LEVEL)
    race = SearchRace(contest_on(queue()), [start], is_fitted, trivial_route=None)
    race.begin()
    assert race.winner() is None
    next(race.steps())
    assert race.winner().name.startswith("Bellman-error fit")
