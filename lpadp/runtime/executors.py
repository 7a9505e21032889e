"""What differs between executors: how many tasks run at once, and where data can stay."""

import importlib.metadata
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeAlias

from lpadp.runtime.errors import InputError
from lpadp.runtime.threads import core_count
from lpadp.runtime.transport import Parcel

if TYPE_CHECKING:
    from distributed import Client

AnyExecutor: TypeAlias = "Executor | Client"


class Engine:
    """Any executor. It keeps nothing for us, so a parcel goes with each task."""

    keeps_data = False

    def __init__(self, executor: Any) -> None:
        self._executor = executor
        self.shares_memory = isinstance(executor, ThreadPoolExecutor)

    def slots(self) -> int:
        return int(getattr(self._executor, "_max_workers", core_count()))

    def as_executor(self) -> Executor:
        """For work that waits on standard futures."""
        executor: Executor = self._executor
        return executor

    def keep(self, parcel: Parcel) -> Any:
        """What to give a task so that it gets the parcel."""
        return parcel

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._executor.submit(function, *arguments)

    def drop(self, future: Any) -> None:
        future.cancel()

    def check(self) -> None:
        """Raise if no task can finish any more."""


class DaskEngine(Engine):
    keeps_data = True

    def __init__(self, client: Any, options: dict[str, Any]) -> None:
        super().__init__(client)
        self._options = options | {"pure": False}

    def slots(self) -> int:
        self.check()
        check_versions(self._executor)
        return int(sum(self._executor.nthreads().values()))

    def as_executor(self) -> Executor:
        check_versions(self._executor)
        executor: Executor = self._executor.get_executor(**self._options)
        return executor

    def keep(self, parcel: Parcel) -> Any:
        """A task's result, unlike scattered data, is made again when its worker dies."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self.submit(Parcel, parcel.data)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self.check()
        return self._executor.submit(function, *arguments, **self._options)

    def drop(self, future: Any) -> None:
        """Dask cancels a task that nobody wants. Unlike `cancel`, this waits for no reply."""
        future.release()

    def check(self) -> None:
        if self._executor.status != "running":
            raise ConnectionError("the connection to the scheduler is closed")


def engine_for(executor: object) -> Engine:
    if "distributed" in sys.modules:
        from distributed import Client
        from distributed.cfexecutor import ClientExecutor

        if isinstance(executor, Client):
            return DaskEngine(executor, {})
        if isinstance(executor, ClientExecutor):  # It offers no public way to its client.
            return DaskEngine(executor._client, executor._kwargs)
    if not isinstance(executor, Executor):
        raise InputError(
            f"executor must be a concurrent.futures.Executor or a Dask Client, not {executor!r}"
        )
    return Engine(executor)


def check_versions(client: Any) -> None:
    """Refuse a Dask cluster with another lpadp, or none. Its scheduler unpickles tasks too."""

    def installed() -> str:  # A local function is sent by value, so it runs without lpadp.
        try:
            importlib.import_module("lpadp")
            return f"lpadp {importlib.metadata.version('lpadp')}"
        except ImportError:
            return "no lpadp"

    answers = client.run(installed, on_error="ignore")
    found = {f"the worker {address}": answer for address, answer in answers.items()}
    found["the scheduler"] = client.run_on_scheduler(installed)
    ours = installed()
    for place, theirs in found.items():
        if theirs != ours:
            raise InputError(f"{place} has {theirs}; install {ours} there, as on this machine")
