"""A number that the user changes between two calls is seen, wherever it is read."""

import functools
import importlib
import multiprocessing
import sys
import types
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numba
import numpy as np
import pyomo.environ as pyo
import pytest
import scipy.sparse

import lpadp
from lpadp.basis import Polynomial
from lpadp.runtime.transport import packed, unpacked


def paying(outcomes, **options):
    """One state, so the value is twice the fee."""
    return lpadp.MDP(lambda state: [0], outcomes, 0, discount=0.5, **options)


def value(model):
    return lpadp.solve_exact(model).value([[0]])[0]


@pytest.mark.parametrize("form", ["function", "method", "partial", "cached"])
def test_a_compiled_helper_of_a_plain_function(form):
    fee = 1.0
    charge = numba.njit(lambda: fee)

    class Shop:
        def outcomes(self, state, action):
            return [(1.0, state, self.cost())]

        def cost(self):
            return charge()

    forms = {
        "function": lambda state, action: [(1.0, state, charge())],
        "method": Shop().outcomes,
        "partial": functools.partial(lambda cost, state, action: [(1.0, state, cost())], charge),
        "cached": functools.lru_cache(0)(lambda state, action: [(1.0, state, charge())]),
    }
    model = paying(forms[form])
    assert value(model) == pytest.approx(2)
    fee = 4.0
    assert value(model) == pytest.approx(8)


def test_a_compiled_function_that_was_tried_before_the_change():
    package = types.ModuleType("package")
    package.settings = types.ModuleType("settings")
    package.settings.fee = 1.0
    outcomes = numba.njit(lambda state, action: [(1.0, state, package.settings.fee)])
    assert outcomes((0,), 0)[0][2] == 1
    package.settings.fee = 3.0
    assert value(paying(outcomes)) == pytest.approx(6)


def test_a_compiled_second_cost():
    use = 1.0
    spent = numba.njit(lambda states, actions: use * actions)
    model = lpadp.MDP(lambda s: [0, 1], lambda s, a: [(1.0, s, 1.0 - a)], 0, criterion="average")
    budget = lpadp.CostBudget(spent, 0.5)
    assert lpadp.solve_exact(model, constraints=budget).gain == pytest.approx(0.5)
    use = 2.0
    assert lpadp.solve_exact(model, constraints=budget).gain == pytest.approx(0.75)


def test_a_step_in_pyomo():
    fee, most = 5.0, 1

    def step(m):
        m.level = pyo.Var(domain=pyo.Integers, bounds=(0, most))
        m.target = pyo.Var(domain=pyo.Integers, bounds=(0, most))
        return lpadp.Step([m.level], [m.target], [(1.0, [m.target], fee - m.target)])

    model, basis = lpadp.PyomoMDP(step, 0, criterion="average"), Polynomial(1)
    oracle = model.oracle()
    assert lpadp.solve_alp(model, basis, oracle=oracle).bound == pytest.approx(4, abs=1e-5)
    fee = 7.0
    assert lpadp.evaluate(model, lambda states: 1 + 0 * states).mean == pytest.approx(6)
    fee, most = 3.0, 2
    solution = lpadp.solve_alp(model, basis, oracle=oracle)
    assert solution.bound == pytest.approx(1, abs=1e-5)
    assert lpadp.evaluate(model, solution.policy).mean == pytest.approx(1, abs=0.02)


def test_a_compiled_function_that_a_worker_has_met():
    fee = 1.0
    inner = numba.njit(lambda: fee)
    charge = numba.njit(lambda: inner())
    first = unpacked(packed(charge, "it"))
    assert first is unpacked(packed(charge, "it"))
    fee = 2.0
    assert (first(), unpacked(packed(charge, "it"))()) == (1, 2)


TOLLS = """import dataclasses, enum, threading, lpadp
FEE, LOCK = 1.0, threading.Lock()

class Way(enum.Enum):
    NORTH = 1

@dataclasses.dataclass
class Road:
    way: Way = Way.NORTH
    fee = 0

def outcomes(state, action):
    return [(1.0, state, (FEE + Road().fee) / 2 * (Road().way is Way.NORTH))]

def locked():
    with LOCK:
        return FEE

def model(fee):
    global FEE
    FEE = Road.fee = fee
    return lpadp.MDP(lambda state: [0], outcomes, 0, discount=0.5)
"""


@pytest.fixture
def tolls(tmp_path, monkeypatch):
    (tmp_path / "changed_tolls.py").write_text(TOLLS)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("changed_tolls")
    del sys.modules["changed_tolls"]


@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_a_sweep_that_sets_a_number_in_a_module(tolls, kind):
    spawn = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor(1) if kind == "threads" else ProcessPoolExecutor(1, spawn) as pool:
        found = lpadp.sweep(tolls.model, {"fee": [2, 3, 4]}, method="exact", executor=pool)
    np.testing.assert_allclose([point.policy_value.mean for point in found], [4, 6, 8])


def test_what_cannot_be_copied_from_a_module_is_sent_by_name(tolls):
    assert unpacked(packed(tolls.locked, "it")) is tolls.locked
    assert unpacked(packed([tolls.outcomes, tolls.Road], "it"))[1] is tolls.Road


@pytest.mark.parametrize("form", [np.array, lambda P: scipy.sparse.csr_array(P.reshape(6, 2))])
def test_probabilities_that_were_changed_in_place_are_refused(form):
    P, costs = form(np.full((2, 3, 2), 0.5)), [[5, 5, 5], [0, 0, 0]]
    model = lpadp.TabularMDP(P, costs, discount=0.5)
    assert lpadp.solve_alp(model, Polynomial(1), "all").bound == pytest.approx(7.5)
    (P.reshape(-1) if isinstance(P, np.ndarray) else P.data)[:2] = 0, 1
    for method in "alp", "exact":
        with pytest.raises(lpadp.ModelError, match="P has changed"):
            lpadp.solve(model, method)
    assert value(lpadp.TabularMDP(P, costs, discount=0.5)) == pytest.approx(6)


def test_sorting_a_sparse_matrix_in_place_is_no_change():
    P = scipy.sparse.csr_array(([0.25, 0.5, 0.25, 1], [1, 0, 1, 1], [0, 3, 4]), (2, 2))
    model = lpadp.TabularMDP(P, [[3], [0]], discount=0.5)
    P.sum_duplicates()
    assert value(model) == pytest.approx(4)
