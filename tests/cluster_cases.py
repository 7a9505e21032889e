"""A real Dask cluster on the loopback address, and a way to kill one of its workers."""

import contextlib
import logging
import os
import signal
import tempfile
from pathlib import Path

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
