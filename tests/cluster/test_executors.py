"""Work that is sent to an executor gives the very results of one machine."""

import multiprocessing
import threading
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor

import cloudpickle
import numba
import numpy as np
import pytest
from cluster_cases import Inline, outcome, send_everything
from hypothesis import given, settings
from hypothesis import strategies as st
from pyomo_cases import shop_step
from reference import (
    ending_arrays,
    random_arrays,
    service_actions,
    service_outcomes,
    small_network,
)

import lpadp
from lpadp.alp import Geometric
from lpadp.basis import Polynomial
from lpadp.models.examples import AmericanPut
from lpadp.runtime.threads import in_parallel

FEW = {"precision": 0.05, "exact": False, "max_steps": 600_000}


@pytest.fixture(autouse=True)
def _everything_is_sent(monkeypatch):
    send_everything(monkeypatch)


def service(wrap=lambda function: function, **options):
    return lpadp.MDP(wrap(service_actions), wrap(service_outcomes), 0, **options)


def table(**options):
    return lpadp.TabularMDP(*random_arrays(0), **options)


def stateless(policy):
    policy.is_stateless = True
    return policy


def assert_same_comparison(model, policies, executor=None):
    inline = Inline()
    shared = lpadp.compare(model, policies, **FEW, executor=executor or inline)
    assert shared.estimates == (alone := lpadp.compare(model, policies, **FEW)).estimates
    assert shared.gaps == alone.gaps
    assert executor or inline.tasks >= 3 * len(policies)


@pytest.mark.parametrize(
    "name", ["criss-cross-bh", "single-queue", "lost-sales-2", "sysadmin-ring-10", "airline"]
)
def test_each_familys_policies_are_simulated_alike(name):
    model = lpadp.load(name)
    assert_same_comparison(model, {**model.heuristics(), "random": lpadp.RandomPolicy(model)})


def test_a_memory_may_grow_in_some_pieces_only():
    model = lpadp.load("four-queue")
    assert_same_comparison(model, {"fifo": model.heuristics()["fifo"]})


@pytest.mark.parametrize(
    "model",
    [
        lambda: table(discount=0.9),
        lambda: table(horizon=4),
        lambda: lpadp.TabularMDP(*ending_arrays(0), criterion="total"),
        lambda: service(criterion="average"),
        lambda: service(numba.njit, discount=0.9),
    ],
)
def test_solved_policies_are_simulated_alike(model):
    model = model()
    solutions = {"exact": lpadp.solve(model, "exact")}
    if model.criterion.kind != "total":
        solutions["alp"] = lpadp.solve_alp(model, Polynomial(2), "all")
    assert_same_comparison(model, solutions)


def test_a_policy_of_a_copy_of_the_model_stays_compiled():
    model = table(discount=0.9)
    policy = lpadp.RandomPolicy(model.with_criterion(0.5))
    assert_same_comparison(model, {"random": policy})


@pytest.mark.parametrize(
    ("method", "options"),
    [("aggregation", {}), ("bellman", {"samples": 500, "max_iterations": 2})],
)
def test_a_methods_value_and_policy_survive_the_journey(method, options):
    model = small_network(discount=0.9)
    solution, states = lpadp.solve(model, method, prove=False, **options), model.box.states()
    value, policy = cloudpickle.loads(cloudpickle.dumps((solution.value, solution.policy)))
    assert value(states).tolist() == solution.value(states).tolist()
    assert policy(states).tolist() == solution.policy(states).tolist()


@pytest.mark.parametrize(
    ("model", "policy"),
    [
        (lambda: lpadp.PyomoMDP(shop_step(0), (0, 0), horizon=3), lambda x: x == 0),
        (lambda: AmericanPut(dates=5), lambda x: (x[:, 0] < 35) * (x[:, 1] > 0)),
        (
            lambda: lpadp.Simulator(
                lambda x: [0],
                lambda x, a, rng: ((x[0] / 2 + rng.normal(),), x[0] ** 2),
                0.5,
                horizon=3,
            ),
            lambda x: np.zeros(len(x)),
        ),
    ],
)
def test_a_function_that_is_marked_stateless_is_split(model, policy):
    assert_same_comparison(model(), {"own": stateless(lambda states: policy(states))})


def test_a_function_with_a_generator_is_never_copied():
    def estimate(executor):
        rng = np.random.default_rng(0)
        return lpadp.evaluate(
            service(discount=0.5), lambda x: rng.integers(0, 2, len(x)), executor=executor
        )

    assert estimate(inline := Inline()) == estimate(None)
    assert inline.tasks == 0


@settings(max_examples=6)
@given(st.integers(0, 99), st.integers(1, 40))
def test_a_second_cost_is_the_same_for_any_number_of_workers(seed, slots):
    model = table(horizon=3)
    options = {"seed": seed, "cost": lambda x, a: np.c_[x, a] @ [0.1, 0.7], **FEW}
    with pytest.MonkeyPatch.context() as patch:
        send_everything(patch)
        shared = lpadp.evaluate(model, lpadp.RandomPolicy(model), executor=Inline(slots), **options)
    assert shared == lpadp.evaluate(model, lpadp.RandomPolicy(model), **options)


def squares(states):
    return np.c_[np.ones(len(states)), states, states**2 / 3]


DISCOUNTED = {"basis": Polynomial(2), "states": Geometric(0.8), "samples": 13_000, "discount": 0.9}
LPS = {
    "with a shortlist": DISCOUNTED,
    "with none": {**DISCOUNTED, "samples": 9_000},
    "average": {**DISCOUNTED, "discount": None},
    "python basis": {**DISCOUNTED, "basis": squares},
    "given actions": {**DISCOUNTED, "decisions": 1},
    "smoothed": {**DISCOUNTED, "violation_budget": 0.01},
    "columns": {**DISCOUNTED, "basis": Polynomial(3), "columns": 4},
    "budget": {
        **DISCOUNTED,
        "samples": 5_000,
        "constraints": lpadp.CostBudget(lambda x, a: x[:, 0] / 3, 1.0),
    },
}


@pytest.mark.parametrize("options", LPS.values(), ids=LPS)
def test_a_scan_in_shards_gives_the_same_lp(options):
    model = lpadp.load("criss-cross-bl")
    shared = lpadp.solve_alp(model, executor=(inline := Inline()), **options)
    assert outcome(shared) == outcome(lpadp.solve_alp(model, **options))
    assert inline.tasks >= 2


@pytest.mark.parametrize("options", [{"horizon": 3}, {"criterion": "total"}, {"discount": 0.9}])
def test_a_scan_in_shards_proves_the_same_bound(options):
    def outcomes(state, action):
        x = state[0]
        return [(0.6, max(x - 1 - action, 0), (x > 0) * (1 + action * x / 4e3)), (0.4, x, 0.0)]

    model = lpadp.MDP(lambda state: [0, 1], outcomes, 8_999, **options)
    states = "all" if model.horizon is None else np.arange(3_001)
    shared = lpadp.solve_alp(model, Polynomial(2), states, executor=(inline := Inline()))
    assert outcome(shared) == outcome(lpadp.solve_alp(model, Polynomial(2), states))
    assert inline.tasks >= 2 and (model.horizon or shared.bound is not None)


@pytest.mark.parametrize("options", [{"discount": 0.9}, {"criterion": "average"}, {"horizon": 5}])
def test_a_race_has_the_same_verdicts(options, monkeypatch):
    monkeypatch.setattr("lpadp.improvement.search.schedule._DEFAULT_WORK", 0.3)
    model, inline = small_network(**options), Inline()
    routes = {"exclude": ["exact", "aggregation", "alp"], "prove": False}
    shared = lpadp.solve(model, executor=inline, **routes)
    assert outcome(shared) == outcome(lpadp.solve(model, **routes))
    assert inline.tasks > 10


def test_the_search_by_name_uses_the_executor(monkeypatch):
    monkeypatch.setattr("lpadp.improvement.search.schedule._DEFAULT_WORK", 0.1)
    model, options = small_network(discount=0.9), {"prove": False}
    shared = lpadp.solve(model, "improvement", executor=(inline := Inline()), **options)
    assert outcome(shared) == outcome(lpadp.solve(model, "improvement", **options))
    assert inline.tasks > 0


def test_a_method_with_no_use_for_an_executor_ignores_it():
    assert lpadp.solve(table(discount=0.9), "exact", executor=Inline()).status == "solved"


def test_threads_need_nothing_pickled_and_start_no_more_threads():
    lock, nested = threading.Lock(), set()

    def policy(states):
        with lock:
            if threading.current_thread() is not threading.main_thread():
                nested.add(len(in_parallel(lambda rows: None, 100)))
            return states[:, 0] > 2

    with ThreadPoolExecutor(3) as threads:
        assert_same_comparison(service(discount=0.5), {"own": stateless(policy)}, threads)
    assert nested == {1}


def test_a_pool_of_processes_gets_local_functions():
    model = lpadp.MDP(lambda x: [0, 1], lambda x, a: service_outcomes(x, a), 0, discount=0.9)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_same_comparison(model, {"random": lpadp.RandomPolicy(model)}, pool)
        options = {"basis": Polynomial(2), "states": np.arange(9_000) % 13}
        shared = lpadp.solve_alp(model, executor=pool, **options)
    assert outcome(shared) == outcome(lpadp.solve_alp(model, **options))


def test_a_fault_in_a_users_function_is_the_same_error():
    model = lpadp.MDP(
        lambda x: [0], lambda x, a: [(1, x[0] + 1, 1 / (40 - x[0]))], 0, discount=0.99
    )
    for work in (
        lambda **options: lpadp.evaluate(model, lpadp.RandomPolicy(model), **options),
        lambda **options: lpadp.solve_alp(model, squares, [0, 1] * 9_000 + [40], **options),
    ):
        with pytest.raises(lpadp.ModelError, match=r"state \(40,\), action 0: Zero") as caught:
            work(executor=Inline())
        assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_what_cannot_be_sent_is_named():
    lock, model = threading.Lock(), table(discount=0.5)
    locked = lpadp.MDP(lambda x: [int(lock.locked())], service_outcomes, 0, discount=0.5)
    with pytest.raises(lpadp.InputError, match=r"the model 'model' cannot be sent.*lock"):
        lpadp.evaluate(locked, lpadp.RandomPolicy(locked), executor=Inline())
    with pytest.raises(lpadp.InputError, match="the policy cannot be sent"):
        lpadp.evaluate(model, stateless(lambda x: x * lock.locked()), executor=Inline())
    with pytest.raises(lpadp.InputError, match="executor must be"):
        lpadp.evaluate(model, lpadp.RandomPolicy(model), executor="tcp://127.0.0.1:1")
    with locked.dynamics() as record, pytest.raises(TypeError, match="holds addresses"):
        cloudpickle.dumps(record)


def test_a_module_that_the_workers_lack_is_named():
    class Missing:
        is_stateless = True

        def __call__(self, states):
            return states * 0

        def __reduce__(self):
            return __import__, ("a_module_of_mine",)

    with pytest.raises(lpadp.InputError, match=r"could not load.*a_module_of_mine"):
        lpadp.evaluate(table(discount=0.5), Missing(), exact=False, executor=Inline())


def test_a_broken_executor_loses_nothing():
    def before(number):
        if number == 8:
            raise RuntimeError("cannot schedule new futures after shutdown")

    model = lpadp.load("criss-cross-bl")
    policy = model.heuristics()["fifo"]
    with pytest.warns(UserWarning, match="goes on here.*after shutdown"):
        shared = lpadp.evaluate(model, policy, executor=Inline(before=before), **FEW)
    assert shared == lpadp.evaluate(model, policy, **FEW)


class Unanswered(Future):
    """No worker ever takes it. Waiting for it may be interrupted."""

    def __init__(self, interrupts):
        super().__init__()
        self.interrupts = interrupts

    def add_done_callback(self, callback):
        if self.interrupts:
            raise KeyboardInterrupt
        super().add_done_callback(callback)


@pytest.mark.parametrize("status", ["interrupted", "time_limit"])
@pytest.mark.parametrize("use", ["evaluate", "alp", "auto"])
def test_a_stop_cancels_the_tasks_and_keeps_the_best_so_far(use, status, monkeypatch):
    pending, answered = [], {"evaluate": 70, "alp": 2, "auto": 40}[use]

    def before(number):
        if number > answered:
            if status == "time_limit":
                monkeypatch.setattr("lpadp.runtime.time_limits.Budget.remaining", 0.0)
            pending.append(Unanswered(status == "interrupted"))
            return pending[-1]

    monkeypatch.setattr("lpadp.runtime.workers._PATIENCE_SECONDS", 0)
    model, executor = lpadp.load("criss-cross-bl"), Inline(2, before)
    if use == "evaluate":
        found = lpadp.evaluate(model, model.heuristics()["fifo"], 1e-5, executor=executor)
        assert np.isfinite(found.mean) and not found.converged
        assert found.interrupted == (status == "interrupted")
    else:
        options = LPS["with none"] if use == "alp" else {"exclude": "exact"}
        found = lpadp.solve(model, use, executor=executor, prove=False, **options)
        assert found.status == status and found.iterations > 0
    assert pending and all(future.cancelled() for future in pending)
