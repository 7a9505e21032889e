"""A family that is written as the manual says gives right answers, and its faults are named."""

import itertools
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import pytest

import lpadp
from lpadp.basis import Polynomial, linear_value
from lpadp.mdp import CompiledPolicy, Dynamics, Rule, copy_state
from lpadp.runtime import kernel, record

TOP, DISCOUNT = 3, 0.8
STATES = list(itertools.product(range(TOP + 1), repeat=2))


@record(Dynamics)
class Counters(NamedTuple):
    """Two queues, each with a server that is off or on. Option 2q + 1 serves queue q.

    Outcome q is an arrival and 2 + q a service. Probability is left over, unevenly. A `flaw`
    breaks one rule, and is a field so that all the flaws share their kernels.
    """

    flaw: int
    after: np.ndarray

    def parts(self):
        return 2

    def state_cost(self, state):
        return state[0] + 2.0 * state[1]

    def background(self):
        return 0, 2

    def options(self, state, part):
        return 2 * part, 2 * part + 2

    def available(self, state, option):
        return state[option // 2] > 0 or (option % 2 == 0 and self.flaw != 1)

    def label(self, state, option, entry):
        return 0 if self.flaw == 2 else option % 2

    def option_cost(self, option):
        return np.nan if self.flaw == 3 else 0.5 * (option % 2)

    def outcomes(self, option):
        return 2 + option // 2, 2 + option // 2 + option % 2

    def chance(self, state, outcome):
        if outcome < 2:
            return 0.2 if state[outcome] < TOP + (self.flaw == 4) else 0.0
        return -0.1 if self.flaw == 5 else 0.4 if self.flaw == 6 else 0.25

    def move(self, state, outcome):
        before = self.state_cost(state)
        state[outcome % 2] += 1 if outcome < 2 else -1
        return 0.0 if self.flaw == 7 else self.state_cost(state) - before

    def rise(self, values, state, t, here, outcome):
        copy_state(state, self.after)
        self.move(self.after, outcome)
        return values.at(self.after, t) - (0.0 if self.flaw == 8 else here)


@record(Rule)
class From(NamedTuple):
    length: int

    def choose(self, dynamics, state, t, memory, part):
        return 2 * part + (state[part] >= self.length)


class ServeFrom(CompiledPolicy):
    def __init__(self, model, length):
        self.model, self.length = model, length

    def compiled(self):
        return From(self.length)


class Shop(lpadp.Model):
    start, box = np.array([1, 1]), lpadp.Box([0, 0], [TOP, TOP])
    criterion, parts, action_shape = lpadp.Criterion.of(DISCOUNT), 2, (2,)
    flaw, length = 0, 1

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def dynamics(self):
        return nullcontext(Counters(self.flaw, np.zeros(2, np.int64)))

    def heuristics(self):
        return {"eager": ServeFrom(self, self.length)}


def cost_by_linear_algebra(policy):
    chances, costs = np.eye(len(STATES)), np.zeros(len(STATES))
    for row, (state, action) in enumerate(zip(STATES, policy(STATES), strict=True)):
        costs[row] = state[0] + 2 * state[1] + 0.5 * action.sum()
        for queue, unit in enumerate(np.eye(2, dtype=int)):
            for chance, step in (0.2 * (state[queue] < TOP), unit), (0.25 * action[queue], -unit):
                if chance:
                    chances[row, STATES.index(tuple(state + step))] += chance
                    chances[row, row] -= chance
    return np.linalg.solve(np.eye(len(STATES)) - DISCOUNT * chances, costs)[STATES.index((1, 1))]


@pytest.mark.parametrize("kind", ["rule", "greedy"])
def test_a_record_with_only_the_plain_methods_simulates_rightly(kind):
    model = Shop()
    value = linear_value(Polynomial(1), np.array([100.0, 5.0, 10.0]), 2)
    policy = model.heuristics()["eager"] if kind == "rule" else lpadp.greedy(model, value)
    estimate = lpadp.evaluate(model, policy, exact=False)
    assert estimate.mean == pytest.approx(cost_by_linear_algebra(policy), rel=0.03)


def test_a_record_that_is_defined_again_runs_its_own_code():
    @kernel
    def ask(constant):
        return constant.answer()

    def define(number):
        @record()
        class Constant(NamedTuple):
            unused: int

            def answer(self):
                return number

        return Constant(0)

    assert [ask(define(number)) for number in (1, 2, 3)] == [1, 2, 3]


def test_a_sound_family_passes_its_check():
    checked = lpadp.check_model(Shop())
    assert checked.states == len(STATES) and checked.complete


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"flaw": 1}, r"state \(0, 1\).*no option is available"),
        ({"flaw": 2}, "the same label"),
        ({"flaw": 3}, "not finite"),
        ({"flaw": 4}, "out of the box"),
        ({"flaw": 5}, r"state \(1, 1\), option 1: .*negative"),
        ({"flaw": 6}, "more than 1"),
        ({"flaw": 7}, "`move` must return"),
        ({"flaw": 8}, "`rise` must return"),
        ({"parts": 1}, "`parts`"),
        ({"length": 0}, "'eager'.*not available in state"),
        ({"start": (1, 1)}, "Shop must set `start`"),
        ({"start": np.ones(2)}, "Shop must set `start`"),
        ({"criterion": "average"}, "Shop must set `criterion`"),
        ({"sense": "maximize"}, "sense must be"),
    ],
)
def test_a_familys_fault_is_named(attributes, message):
    with pytest.raises(lpadp.InputError, match=message):
        lpadp.check_model(Shop(**attributes))


def test_a_solver_names_a_forgotten_start():
    class Bare(lpadp.Model):
        criterion = lpadp.Criterion("average")

    with pytest.raises(lpadp.ModelError, match="Bare must set `start`"):
        lpadp.solve(Bare())


def test_a_list_in_a_method_is_blamed_on_its_line():
    @record()
    class Wasteful(NamedTuple):
        place: int

        def answer(self):
            return [1.0, 2.0][self.place]

    @kernel
    def ask(wasteful):
        return wasteful.answer()

    line = Wasteful.answer.__code__.co_firstlineno + 1
    with pytest.raises(lpadp.ModelError, match=f"cannot make a list.*extending.py, line {line}"):
        ask(Wasteful(0))


def test_a_misspelt_optional_method_is_refused():
    with pytest.raises(TypeError, match=r"Counting\.observed; did you mean 'observe'"):

        @record(Rule)
        class Counting(NamedTuple):
            def choose(self, dynamics, state, t, memory, part):
                return 0

            def observed(self, dynamics, state, memory, outcome):
                return True


def test_a_helper_may_be_named_much_like_an_optional_method():
    @record(Rule)
    class Helped(NamedTuple):
        number: int

        def choose(self, dynamics, state, t, memory, part):
            return 0

        def is_right(self):
            return self.number == 1

    @kernel
    def ask(helped):
        return helped.is_right(), helped.is_light()

    assert ask(Helped(1)) == (True, False)


def test_a_greedy_policy_simulates_rightly_on_a_truncated_copy():
    copy = lpadp.truncated(Shop(), [2, 2])
    policy = lpadp.greedy(copy, linear_value(Polynomial(1), np.array([100.0, 5.0, 10.0]), 2))
    assert policy([[0, 2], [1, 1]]).tolist() == [[0, 1], [1, 1]]
    estimate = lpadp.evaluate(copy, policy, exact=False)
    assert estimate.mean == pytest.approx(lpadp.evaluate_exact(copy, policy).mean, rel=0.03)


def test_a_truncated_copy_can_do_no_more_than_its_model():
    assert not lpadp.truncated(Shop(lists_outcomes=False), [2, 2]).lists_outcomes
    walk = lpadp.Simulator(lambda state: [0], lambda *_: ((0.5,), 1.0), (0.0,), discount=0.5)
    with pytest.raises(lpadp.InputError, match="can only be simulated"):
        lpadp.truncated(walk, [2])


def test_a_family_may_offer_a_table_without_counting_its_states():
    table = lpadp.TabularMDP(np.full((2, 2, 2), 0.5), [[1.0, 0.0], [0.0, 1.0]], discount=0.5)

    class Tabled(lpadp.Model):
        start, box, criterion = table.start, table.box, table.criterion

        def dynamics(self):
            return table.dynamics()

        def as_table(self):
            return table

    assert lpadp.greedy(Tabled(), lambda states: states[:, 0])([0, 1]).tolist() == [1, 0]
