import networkx as nx
import numpy as np
import pytest
from factored_cases import flattened, optimum, random_factored
from hypothesis import given, settings
from hypothesis import strategies as st

import lpadp
from lpadp.alp import Elimination, Question
from lpadp.basis import Decay, Polynomial, linear_value
from lpadp.models import SysAdmin

CRITERIA = [{"discount": 0.9}, {"criterion": "average"}, {"horizon": 3, "discount": 0.9}]
quick = settings(derandomize=True, deadline=None, max_examples=30)


@quick
@given(st.integers(0, 10**6))
def test_the_search_finds_the_worst_of_all_rows(seed):
    model = random_factored(seed, discount=0.9)
    basis = Polynomial(1) + Polynomial(2, [0, 1]) * Decay(0.5, [1])
    states, (P, costs) = model.box.states(), flattened(model)
    weights = np.random.default_rng(seed).normal(size=basis(states).shape[1])
    value = linear_value(basis, weights, model.dimension)
    as_costs = model.sign * value(states)
    violations = as_costs[:, None] - 0.9 * P @ as_costs - costs

    answer = Elimination(model).search(Question(model, value, 0.9, np.inf))
    rows = np.ravel_multi_index(answer.states.T, model.box.shape)
    found = violations[rows, np.searchsorted(list(model.actions), answer.actions)]
    assert answer.proved[0] == pytest.approx(violations.max())
    assert found.max() == pytest.approx(violations.max())


@quick
@given(st.integers(0, 10**6), st.sampled_from(CRITERIA), st.integers(1, 2))
def test_it_equals_the_enumerated_lp_and_its_bound_holds(seed, criterion, degree):
    model, basis = random_factored(seed, **criterion), Polynomial(degree)
    solution = lpadp.solve_alp(model, basis, oracle=Elimination(model))
    listed = lpadp.solve_alp(model, basis, states="all")
    assert solution.status == "solved"
    assert solution.objective == pytest.approx(listed.objective, rel=1e-6, abs=1e-7)
    assert model.sign * solution.bound <= model.sign * optimum(model) + 1e-9


@pytest.mark.parametrize("criterion", CRITERIA)
def test_a_solve_that_is_cut_short_still_has_a_bound(criterion):
    model = SysAdmin(nx.cycle_graph(7), **criterion)
    solution = lpadp.solve_alp(model, time_limit=1e-9)
    assert solution.status == "time_limit"
    assert solution.bound >= optimum(model)


def test_smoothing_and_perturbation_save_rounds():
    model = SysAdmin(nx.cycle_graph(30, nx.DiGraph))
    plain, steadied = (
        lpadp.solve_alp(model, model.basis(links=True), oracle=oracle)
        for oracle in (Elimination(model, smoothing=0, perturbation=0), Elimination(model))
    )
    assert steadied.objective == pytest.approx(plain.objective)
    assert steadied.iterations < plain.iterations


def test_a_wide_graph_is_refused_and_by_default_sampled():
    line = SysAdmin(nx.path_graph(30, nx.DiGraph))
    assert Elimination(line).width(line.basis()) == 1
    model = SysAdmin(nx.random_regular_graph(6, 50, seed=0))
    with pytest.raises(lpadp.TooLargeError, match="induced width"):
        lpadp.solve_alp(model, oracle=Elimination(model))
    solution = lpadp.solve_alp(model)
    assert (solution.status, solution.bound) == ("solved", None)


def test_bad_requests_are_explained():
    model = random_factored(0, discount=0.9)
    with pytest.raises(lpadp.InputError, match="FactoredModel"):
        Elimination(lpadp.load("single-queue"))
    with pytest.raises(lpadp.InputError, match="smoothing"):
        Elimination(model, smoothing=1)
    with pytest.raises(lpadp.InputError, match="perturbation"):
        Elimination(model, perturbation=-1)
    with pytest.raises(lpadp.InputError, match="built-in basis"):
        lpadp.solve_alp(model, lambda x: np.ones(len(x)), oracle=Elimination(model))
    with pytest.raises(lpadp.InputError, match="another model"):
        lpadp.solve_alp(random_factored(1, discount=0.9), oracle=Elimination(model))
    with pytest.raises(lpadp.InputError, match="but the total"):
        lpadp.solve_alp(model.with_criterion(criterion="total"), oracle=Elimination(model))
