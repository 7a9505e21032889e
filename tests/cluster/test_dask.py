"""On a real cluster, whose workers and scheduler get killed."""

import importlib.metadata
import socket
import sys
import warnings

import numba
import pytest
import typer
from cluster_cases import LOOPBACK, killing_a_worker, local_cluster, outcome, send_everything
from reference import small_network

import lpadp
from lpadp.alp import Geometric
from lpadp.basis import Polynomial
from lpadp.cli.session import connected
from lpadp.cli.terminal import working

PIECES = "lpadp_piece"


@pytest.fixture(scope="module")
def client():
    with local_cluster() as client:
        yield client


@pytest.fixture(autouse=True)
def _everything_is_sent(monkeypatch):
    send_everything(monkeypatch)
    monkeypatch.setattr("lpadp.cli.session._PATIENCE_SECONDS", 30)


def test_replications_survive_a_killed_worker(client):
    @numba.njit
    def actions(state):
        return [0, 1]

    @numba.njit
    def outcomes(state, action):
        x, rate = state[0], 0.3 + 0.3 * action
        return [(1 - rate, (min(x + 1, 9),), 1.0 * x), (rate, (max(x - 1, 0),), 3.0 * action)]

    model = lpadp.MDP(actions, outcomes, 0, criterion="average")
    policies = {"random": lpadp.RandomPolicy(model), "exact": lpadp.solve(model, "exact")}
    alone = lpadp.compare(model, policies, 0.05, exact=False)
    with killing_a_worker(client, 5, PIECES):
        shared = lpadp.compare(model, policies, 0.05, exact=False, executor=client.get_executor())
    assert (shared.estimates, shared.gaps) == (alone.estimates, alone.gaps)


def test_a_short_wait_for_a_result_does_not_lose_the_cluster(client, monkeypatch):
    monkeypatch.setattr("lpadp.runtime.workers._POLL_SECONDS", 0.0005)
    model = small_network(criterion="average")
    rule = model.heuristics()["c-mu"]
    alone = lpadp.evaluate(model, rule, 0.02, exact=False)
    assert lpadp.evaluate(model, rule, 0.02, exact=False, executor=client) == alone


def test_a_race_survives_a_killed_worker(client, monkeypatch):
    monkeypatch.setattr("lpadp.improvement.search.schedule._DEFAULT_WORK", 0.3)
    model = small_network(discount=0.9)
    options = {"exclude": ["exact", "aggregation", "alp"], "prove": False}
    with killing_a_worker(client, 5, PIECES):
        shared = lpadp.solve(model, executor=client, **options)
    assert outcome(shared) == outcome(lpadp.solve(model, **options))


def test_a_scan_survives_a_killed_worker_and_sends_the_states_once(client, monkeypatch):
    sizes, submit = {"Parcel": [], PIECES: []}, client.submit

    def noting(function, *arguments, **options):
        assert all(isinstance(each, bytes | bool) or each.key for each in arguments)
        sizes[function.__name__].append(sum(len(a) for a in arguments if isinstance(a, bytes)))
        return submit(function, *arguments, **options)

    monkeypatch.setattr(client, "submit", noting)
    model = lpadp.load("criss-cross-bl")
    options = {"basis": Polynomial(3), "states": Geometric(0.9), "samples": 9_000, "discount": 0.95}
    with killing_a_worker(client, 2, PIECES):
        shared = lpadp.solve_alp(model, executor=client.get_executor(), **options)
    assert outcome(shared) == outcome(lpadp.solve_alp(model, **options))
    assert len(sizes[PIECES]) >= 6 and max(sizes[PIECES]) < 1_000
    assert shared.states.nbytes < sum(sizes["Parcel"]) < 2 * shared.states.nbytes


def refusal(address, capsys, code=2, work=None):
    with pytest.raises(typer.Exit) as stop, working(), connected(address) as executor:
        work(executor)
    assert stop.value.exit_code == code
    return capsys.readouterr().err


@pytest.mark.parametrize(
    "address", ["", LOOPBACK, f"tcp://{LOOPBACK}:x", f"bad://{LOOPBACK}:1", f"{LOOPBACK}:99999"]
)
def test_a_bad_address_is_refused(address, capsys):
    assert "needs an address such as" in refusal(address, capsys)


def test_a_closed_port_is_refused(capsys, monkeypatch):
    monkeypatch.setattr("lpadp.cli.session._PATIENCE_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind((LOOPBACK, 0))
        assert "no Dask scheduler answers" in refusal("{}:{}".format(*closed.getsockname()), capsys)


def test_dask_must_be_installed(client, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "distributed", None)
        assert "this needs dask" in refusal(client.scheduler.address, capsys)


@pytest.mark.parametrize("found", ["no lpadp", "lpadp 0.0.1"])
def test_workers_need_the_same_lpadp(client, found, capsys):
    def spoil(dask_worker):
        dask_worker.saved = importlib.metadata.version, sys.modules.get("lpadp")
        importlib.metadata.version = lambda name: "0.0.1"
        if found == "no lpadp":
            sys.modules["lpadp"] = None

    def mend(dask_worker):
        importlib.metadata.version, sys.modules["lpadp"] = dask_worker.saved

    one = list(client.nthreads())[:1]
    client.run(lambda: importlib.import_module("lpadp") and None)
    client.run(spoil, workers=one)
    try:
        assert f"the worker {one[0]} has {found}" in refusal(client.scheduler.address, capsys)
    finally:
        client.run(mend, workers=one)


def test_a_cluster_needs_a_worker(capsys, monkeypatch):
    monkeypatch.setattr("lpadp.cli.session._PATIENCE_SECONDS", 2)
    with local_cluster(0) as empty:
        assert "has no workers" in refusal(empty.scheduler.address, capsys)


def test_a_lost_cluster_gives_a_message_and_loses_nothing(client, capsys, monkeypatch):
    """It ends the module's cluster, so it comes last."""
    monkeypatch.setattr("lpadp.cli.session._PATIENCE_SECONDS", 3)
    model, cluster = lpadp.load("criss-cross-bl"), client.cluster
    policy, found = model.heuristics()["fifo"], []

    def close_the_cluster(progress):
        client.close()
        cluster.close()

    def work(executor):
        warnings.simplefilter("always")
        for progress in (close_the_cluster, None):
            found.append(lpadp.evaluate(model, policy, 0.005, executor=executor, progress=progress))
        executor.submit(abs, 1).result(timeout=60)

    assert "was lost" in (errors := refusal(client.scheduler.address, capsys, 1, work))
    assert "warning: the work goes on here" in errors and "Traceback" not in errors
    assert found == [lpadp.evaluate(model, policy, 0.005)] * 2
