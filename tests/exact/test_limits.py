"""Jobs too large to start, figures too large to hold, and too little time."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import lpadp
from lpadp.aggregation import Grid, Hard, Soft
from lpadp.alp import Geometric, Uniform, Visits
from lpadp.exact import lattice
from lpadp.mdp.box import Box
from lpadp.mdp.enumeration import forecast_count
from lpadp.runtime import memory
from lpadp.runtime.time_limits import OutOfTime


def queue(**criterion):
    """Action 1 serves, at a cost of 1."""

    def outcomes(state, action):
        cost = state[0] + action
        return [(0.4, (state[0] + 1,), cost), (0.6, (max(state[0] - action, 0),), cost)]

    return lpadp.MDP(actions=lambda state: [0, 1], outcomes=outcomes, start=(0,), **criterion)


def ring(count, **criterion):
    P = scipy.sparse.csr_array((np.ones(count), np.roll(np.arange(count), -1), range(count + 1)))
    return lpadp.TabularMDP(P, np.ones((count, 1)), **criterion)


def network():
    return lpadp.load("criss-cross-bm", discount=0.9)


def flat(*shape):
    return np.broadcast_to(1 / shape[-1], shape)


RNG, ONE = np.random.default_rng(0), np.zeros((1, 1), np.int64)
TOO_LARGE = {
    "box": lambda: lpadp.solve_exact(network(), box=10**6),
    "box's states": lambda: lpadp.truncated(network(), 10**5).box.states(),
    "evaluation": lambda: lpadp.evaluate_exact(network(), lambda states: 0, box=200),
    "horizon": lambda: ring(3, horizon=10**400),
    "plan": lambda: lpadp.solve_exact(ring(10**4, horizon=10**5)),
    "LP": lambda: lpadp.solve_exact(ring(10**3, horizon=10**4), method="lp"),
    "copy of P": lambda: lpadp.TabularMDP(flat(10**5, 1, 10**5), flat(10**5, 1), discount=0.9),
    "samples": lambda: lpadp.solve_alp(network(), samples=10**8),
    "periods": lambda: lpadp.solve_alp(ring(3, horizon=10**7)),
    "all states and times": lambda: lpadp.solve_alp(ring(10**4, horizon=10**5), states="all"),
    "geometric": lambda: Geometric().draw(network(), 10**10, RNG),
    "uniform": lambda: Uniform(9).draw(network(), 10**10, RNG),
    "visits": lambda: Visits().draw(network(), 10**10, RNG),
    "basis": lambda: lpadp.basis.Polynomial(9)(np.zeros((600_000, 3), np.int64)),
    "copy of costs": lambda: lpadp.TabularMDP(None, flat(10**5, 10**5), discount=0.9),
    "paths": lambda: lpadp.learning.q_learning(ring(3, discount=0.9), runs=10**10),
    "learned periods": lambda: lpadp.learning.value_iteration(ring(3, horizon=10**7)),
    "equations": lambda: lpadp.learning.Linear(lambda x: flat(1, 10**4)).update(ONE, ONE[0]),
    "rollout": lambda: lpadp.rollout(ring(3, discount=0.9), lambda x: 0 * x, runs=10**10)([0]),
    "huge number": lambda: lpadp.solve_alp(network(), samples=10**400),
    "grid": lambda: Grid.uniform([10**4] * 3, 10**3),
    "soft": lambda: Soft(flat(10**5, 10**5), flat(10**5, 10**5)),
    "reduced plan": lambda: lpadp.solve_aggregate(ring(999, horizon=10**6), Hard(range(999))),
}


@pytest.fixture
def gigabyte(monkeypatch):
    for module in ("lpadp.runtime.memory", "lpadp.exact.tabulate"):
        monkeypatch.setattr(f"{module}.memory_limit", lambda: 1e9)


@pytest.mark.parametrize("job", TOO_LARGE.values(), ids=TOO_LARGE)
def test_a_huge_job_is_refused_with_its_size_and_advice_before_it_allocates(job, gigabyte):
    with pytest.raises(lpadp.TooLargeError, match=r"\d.* limit .*; (use|pass) "):
        job()
    tracemalloc.start()  # Only now, so that imports and compiling do not count.
    try:
        with pytest.raises(lpadp.TooLargeError):
            job()
        assert tracemalloc.get_traced_memory()[1] < 2e7
    finally:
        tracemalloc.stop()


def test_a_huge_box_for_functions_is_refused_from_the_first_states(gigabyte, monkeypatch):
    monkeypatch.setattr("lpadp.exact.tabulate._PYTHON_PATIENCE", 4000)
    with pytest.raises(lpadp.TooLargeError, match=r"about 1,0\d\d,\d\d\d,\d\d\d states"):
        lpadp.solve_exact(queue(discount=0.9), box=10**9)


@pytest.mark.parametrize("endless", ["actions", "outcomes"])
def test_an_endless_list_is_cut_off(endless, monkeypatch):
    monkeypatch.setattr("lpadp.mdp.kinds.function_cache._OPTION_ROOM", 1 << 12)
    monkeypatch.setattr("lpadp.mdp.kinds.function_cache._OUTCOME_WORDS", 1 << 16)
    monkeypatch.setattr("lpadp.mdp.kinds.function_adapters._idle", [])
    actions, outcomes = (10**12 if endless == name else 1 for name in ("actions", "outcomes"))
    model = lpadp.MDP(
        actions=lambda state: range(actions),
        outcomes=lambda state, action: ((1 / outcomes, (n,), 0) for n in range(outcomes)),
        start=(0,),
        discount=0.9,
    )
    with pytest.raises(lpadp.ModelError, match="has more than"):
        lpadp.solve_exact(model)


def test_the_forecast_follows_the_axes_that_grow():
    points = np.indices((200, 200, 2)).reshape(3, -1).T
    found = points[np.argsort(points.max(axis=1), kind="stable")]
    limits = Box(np.full(3, -9999), np.full(3, 9999))
    assert forecast_count(found, limits) == pytest.approx(2 * 10**8, rel=0.2)


def test_a_container_lowers_the_limit(tmp_path, monkeypatch):
    (tmp_path / "none").write_text("max\n")
    (tmp_path / "some").write_text("200000000\n")
    paths = [tmp_path / name for name in ("none", "some", "absent")]
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", paths)
    assert memory.memory_limit.__wrapped__() == 1e8


CRITERIA = [{"discount": 0.9}, {"criterion": "average"}, {"criterion": "total"}, {"horizon": 20}]


@pytest.mark.parametrize("criterion", CRITERIA, ids=str)
@pytest.mark.parametrize("count", [3, 200])
@pytest.mark.parametrize("where", [(1, 0), 1, ...], ids=["one action", "one state", "all"])
@pytest.mark.parametrize("huge", [1e308, -1e308])
def test_a_huge_cost_gives_the_right_answer_or_names_overflow(criterion, count, where, huge):
    rng = np.random.default_rng(0)
    P, costs = rng.dirichlet(np.ones(count), (count, 2)), rng.random((count, 2))
    costs[where] = huge
    if "total" in criterion.values():
        P[-1], costs[-1] = np.eye(count)[-1], 0
    model, scaled = (lpadp.TabularMDP(P, costs / unit, **criterion) for unit in (1, 2.0**200))
    for figures in (
        lambda model: lpadp.solve_exact(model).values,
        lambda model: lpadp.evaluate_exact(model, np.zeros(count, int)).values,
    ):
        try:
            found = figures(model) / 2.0**200
        except lpadp.SolveError as error:
            assert "overflow" in str(error)
        else:
            wanted = figures(scaled)
            np.testing.assert_allclose(found, wanted, atol=1e-4 * np.abs(wanted).max())


@pytest.mark.parametrize("criterion", [{"discount": 0.9}, {"criterion": "average"}, {"horizon": 9}])
def test_an_unbounded_model_gets_a_policy_in_no_time(criterion, monkeypatch):
    monkeypatch.setattr("lpadp.exact.growth._LAST_SECONDS", 100.0)
    solution = lpadp.solve_exact(queue(**criterion), time_limit=1e-9)
    assert (solution.status, solution.gain, solution.bound) == ("time_limit", None, None)
    assert solution.policy([[0], [1], [500]]).tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("cause", "status"), [(OutOfTime, "time_limit"), (KeyboardInterrupt, "interrupted")]
)
def test_a_solve_that_stops_while_it_lists_a_matrix_keeps_its_answer(monkeypatch, cause, status):
    def stopped(*arguments):
        raise cause

    model = lpadp.truncated(network(), 3).with_criterion(discount=0.9)
    optimum = lpadp.solve_exact(model, 1e-10).value(model.start[None])[0]
    monkeypatch.setattr("lpadp.exact.lattice.tabulate", stopped)
    solution = lpadp.solve_exact(model, 1e-17)  # Only the proof for each state could get so far.
    assert solution.status == status and solution.bound == pytest.approx(optimum)


@pytest.mark.parametrize("method", ["auto", "lp"])
@pytest.mark.parametrize("criterion", CRITERIA, ids=str)
def test_no_time_for_any_policy_is_an_error_that_says_so(criterion, method):
    outcomes = [(0.5, (0,), 0), (0.5, (1,), 0)]
    model = lpadp.MDP(lambda state: [0], lambda *_: outcomes, (0,), box=[1], **criterion)
    with pytest.raises(lpadp.SolveError, match="give more time"):
        lpadp.solve_exact(model, method=method, time_limit=1e-9)


@pytest.mark.parametrize("criterion", [{"discount": 0.9}, {"horizon": 3}], ids=str)
def test_an_lp_takes_its_occupancy_from_the_matrix_that_it_solved(monkeypatch, criterion):
    listings, tabulate = [], lattice.tabulate
    monkeypatch.setattr(lattice, "tabulate", lambda *given: listings.append(1) or tabulate(*given))
    solution = lpadp.solve_exact(queue(**criterion), box=5, method="lp")
    steps = criterion.get("horizon", 10)
    assert (len(listings), solution.occupancy.weights.sum()) == (1, pytest.approx(steps))


def test_ctrl_c_while_an_lp_finds_its_occupancy_keeps_the_solution(monkeypatch):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("lpadp.exact.linear_programs.AllPairs.occupancy", interrupted)
    model = lpadp.TabularMDP(np.ones((1, 2, 1)), [[2.0, 1.0]], discount=0.5)
    solution = lpadp.solve_exact(model, method="lp")
    assert (solution.status, solution.occupancy) == ("interrupted", None)
    assert solution.policy([0]) == [1] and solution.values == pytest.approx([2.0])
