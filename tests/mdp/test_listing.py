"""Listing and numbering states, options and actions, against brute force in plain Python."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import lpadp
from lpadp import Box, Criterion, Event, EventModel, Option
from lpadp.mdp import enumeration
from lpadp.mdp.state_index import distinct, sorted_distinct, states_in
from lpadp.mdp.transitions import all_actions, combinations

quick = settings(derandomize=True, deadline=None, max_examples=40)
shapes = st.tuples(st.integers(1, 20), st.integers(1, 3))


@quick
@given(arrays(np.int64, shapes, elements=st.integers(-2, 3)), st.sampled_from([1, 0.5]))
def test_distinct_rows_agree_with_numpy(rows, scale):
    rows = rows * scale
    found, numbers = distinct(rows)
    assert found.tolist() == list(map(list, dict.fromkeys(map(tuple, rows.tolist()))))
    assert (found[numbers] == rows).all()
    for keys in rows, rows[:, 0], abs(rows[:, 0]), rows[:, 0].astype(str):
        expected, places = np.unique(keys, axis=0, return_inverse=True)
        found, numbers = sorted_distinct(keys)
        assert np.array_equal(found, expected) and np.array_equal(numbers, places.ravel())


@quick
@given(arrays(np.int64, shapes, elements=st.integers(1, 3)))
def test_combinations_are_the_products_of_each_states_groups(sizes):
    counter = itertools.count()
    groups = [[[next(counter) for _ in range(size)] for size in row] for row in sizes]
    expected = [(row, *each) for row, own in enumerate(groups) for each in itertools.product(*own)]
    assert list(map(tuple, np.column_stack(combinations(sizes)).tolist())) == expected


def stepping(**options):
    """The step at time t is 0 or t, around a circle of 7."""

    def outcomes(state, action, t):
        return [(1.0, ((state[0] + action * t) % 7,), 1.0 - action)]

    return lpadp.MDP(lambda state: [0, 1], outcomes, (0,), **options)


def test_layers_hold_what_each_time_can_reach():
    model, expected = stepping(horizon=4), [{0}]
    for t in range(4):
        expected.append({(x + step) % 7 for x in expected[-1] for step in (0, t)})

    def listed(limit, **options):
        return [
            set(states_in(each).ravel()) for each in enumeration.layers(model, limit, **options)
        ]

    total = sum(map(len, expected[1:]))
    assert listed(total) == expected
    assert listed(total - 1) == listed(total, widest=6) == expected[:-1]
    assert listed(99, others={1: np.array([[4]])})[2] == {0, 1, 4, 5}
    assert enumeration.fits(model, 7, total)
    assert not enumeration.fits(model, 6, total) and not enumeration.fits(model, 7, total - 1)
    assert enumeration.listed_states(model, 99) is None
    assert lpadp.check_model(model).states == sum(map(len, expected[:-1]))
    assert not lpadp.check_model(model, limit=8).complete


def test_a_table_has_the_states_that_only_later_moves_reach():
    table = lpadp.policy_table(lpadp.solve(stepping(horizon=5)))
    assert sorted(table["state"]) == list("0123456")


def workshop(upper=(2, 1), **changes):
    serving = [[Option(-1), Option(c, [Event(0.2, {c: -1})], needs=c)] for c in range(2)]
    arguments = {
        "box": Box([0, 0], list(upper)),
        "parts": serving,
        "background": [Event(0.1, {0: 1}), Event(0.1, {1: 1})],
        "unit_costs": 1.0,
        "criterion": Criterion("average"),
    }
    return EventModel(**arguments | changes)


def test_states_are_counted_without_a_search():
    endless = workshop((2, lpadp.mdp.UNBOUNDED))
    assert enumeration.known_count(workshop()) == 6 and enumeration.most_states(endless) == math.inf
    assert enumeration.listed_states(workshop(), 5) is None
    assert enumeration.listed_states(endless, 10**9) is None
    limited = stepping(horizon=2, box=9)
    assert enumeration.known_count(limited) is None and enumeration.most_states(limited) == 10


def _allowed_by_events(state):
    return set(itertools.product(*([-1, c] if state[c] else [-1] for c in range(2))))


def _simulator():
    def step(state, action, rng):
        return state, 0.0

    return lpadp.Simulator(_allowed_by_events, step, (0, 0), discount=0.5)


@pytest.mark.parametrize("build", [workshop, _simulator])
def test_each_kind_lists_checks_and_draws_the_same_actions(build):
    model, states = build(), workshop().box.states()
    expected = {
        (*state, *action) for state in states.tolist() for action in _allowed_by_events(state)
    }

    def pairs(states, actions):
        return set(map(tuple, np.hstack([states, actions]).tolist()))

    owners, actions = all_actions(model, states)
    assert pairs(states[owners], actions) == expected and len(owners) == len(expected)
    tried = np.array(list(itertools.product(range(3), range(2), [-1, 0, 1], [-1, 0, 1])))
    allowed = tried[model.allows(tried[:, :2].copy(), tried[:, 2:].copy(), 0)]
    assert pairs(allowed[:, :2], allowed[:, 2:]) == expected
    many = np.repeat(states, 100, axis=0)
    assert pairs(many, model.random_actions(many, np.random.default_rng(0))) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"background": [Event(0.1, {0: 0.5})]}, "by integers"),
        ({"parts": [[Option(0.5)]]}, "labels must be integers"),
        ({"box": Box([0, 3], [2, 1])}, "least and a largest level"),
        ({"unit_costs": [1, 2, 3]}, "one number, or 2"),
        ({"criterion": "average"}, "such as Criterion"),
    ],
)
def test_a_bad_event_model_is_refused(changes, message):
    with pytest.raises(lpadp.InputError, match=message):
        workshop(**changes)


@pytest.mark.parametrize(
    "fields", [("discounted",), ("finite",), ("mean",), ("average", 0.9), ("total", 1.0, 5)]
)
def test_a_criterion_cannot_contradict_itself(fields):
    with pytest.raises(lpadp.InputError, match="criterion"):
        Criterion(*fields)


def test_a_layer_keeps_the_states_where_nothing_need_happen():
    growing = workshop((9, 9), parts=[[Option(0)]], criterion=Criterion.of(horizon=3))
    sizes = [len(states_in(layer)) for layer in enumeration.layers(growing, 99)]
    assert sizes == [1, 3, 6, 10]  # At time t, at most t have arrived.
    sure = workshop(
        (9, 9),
        parts=[[Option(0)]],
        background=[Event(0.5, {0: 1}), Event(0.5, {1: 1})],
        criterion=growing.criterion,
    )
    assert [len(states_in(layer)) for layer in enumeration.layers(sure, 99)] == [1, 2, 3, 4]
