"""A real Dask cluster on the loopback address, a way to kill its workers, and a stand-in."""

import contextlib
import logging
import os
import pickle
import signal
import tempfile
from concurrent.futures import Executor, Future
from pathlib import Path

import dask
from distributed import Client, LocalCluster, WorkerPlugin

LOOPBACK = "127.0.0.1"


@contextlib.contextmanager
def local_cluster(workers=2):
    """A client of one-thread worker processes. Its address is `client.scheduler.address`.

    Starting takes seconds, so share one between a module's tests. Workers can import the
    `*_cases` modules but not a test module, whose functions must be local ones to be sent.
    """
    with (
        tempfile.TemporaryDirectory() as folder,
        # Or the timer from one test's killed worker can close the next test's as it restarts.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host=LOOPBACK,
            # With no dashboard there is still a server for health checks, which needs an address.
            dashboard_address=f"{LOOPBACK}:0",
            scheduler_kwargs={"dashboard": False, "local_directory": folder},
            local_directory=folder,
            memory_limit=0,
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster, set_as_default=False, timeout=120) as client,
    ):
        yield client


class _Killer(WorkerPlugin):
    name = "killer"

    def __init__(self, marker, task, prefix):
        self.marker, self.left, self.prefix = marker, task, prefix

    def transition(self, key, start, finish, **details):
        if finish == "executing" and str(key).startswith(self.prefix):
            self.left -= 1
            if self.left == 0:
                with contextlib.suppress(FileExistsError):
                    self.marker.touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)


@contextlib.contextmanager
def killing_a_worker(client, task=2, prefix=""):
    """Kill the first worker to begin its `task`-th task, of those whose keys have the prefix.

    It loses that task and all that it holds, and Dask starts another in its place. The block
    fails if no worker was killed.
    """
    count = len(client.nthreads())
    with tempfile.TemporaryDirectory() as folder:
        marker = Path(folder, "killed")
        client.register_plugin(_Killer(marker, task, prefix))
        try:
            yield
        finally:
            client.wait_for_workers(count, timeout=120)
            client.unregister_worker_plugin(_Killer.name)
        assert marker.exists(), f"no worker reached its task number {task}"


class Inline(Executor):
    """Runs each task at once, on a copy of all that it is given, as another process would.

    `before(number)` is called ahead of each task, and a future that it returns stands for the task.
    """

    def __init__(self, slots=3, before=lambda number: None):
        self._max_workers, self.before, self.tasks = slots, before, 0

    def submit(self, function, /, *arguments):
        self.tasks += 1
        if (future := self.before(self.tasks)) is None:
            function, arguments = pickle.loads(pickle.dumps((function, arguments)))
            future = Future()
            future.set_result(function(*arguments))
        return future


def send_everything(monkeypatch):
    """Make the shortest simulation worth a task."""
    monkeypatch.setattr("lpadp.simulation.shared_runs.LEAST_SECONDS", 1e-12)


def outcome(solution):
    """All that a solve found, to be compared bit for bit."""
    weights = None if solution.weights is None else solution.weights.tobytes()
    attempts = [(each.name, each.figure, each.led) for each in getattr(solution, "attempts", ())]
    figures = solution.objective, solution.bound, getattr(solution, "violation", None)
    return solution.status, solution.iterations, weights, figures, attempts
