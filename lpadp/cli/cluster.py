"""The connection that `--scheduler` asks for."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor
from typing import Any

from lpadp.runtime.errors import InputError, SolveError
from lpadp.runtime.extras import require_extra

_PATIENCE_SECONDS = 5
"""For the scheduler to answer, and then for its first worker to join."""


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Dask logs tracebacks for what we put in a line. Warnings lose their source lines."""

    def show(message: Warning | str, *place: object, **more: object) -> None:
        print(f"warning: {message}", file=sys.stderr)

    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show
            yield
    finally:
        logging.disable(before)


def _client(address: str) -> Any:
    from distributed import Client
    from distributed.comm.addressing import get_address_host_port

    try:
        host, port = get_address_host_port(address)
        if not (host and 0 < port < 2**16):
            raise ValueError
    except (ValueError, NotImplementedError):
        raise InputError(
            f"--scheduler needs an address such as tcp://10.0.0.5:8786, not {address!r}"
        ) from None
    try:
        return Client(address, timeout=_PATIENCE_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except Exception as error:
        raise InputError(f"no Dask scheduler answers at {address}: {error}") from None


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[Executor | None]:
    """The executor of a cluster that is fit for work, or None for no address."""
    if address is None:
        yield None
        return
    require_extra("dask", "distributed")
    from lpadp.runtime.executors import check_versions

    with _quiet(), contextlib.closing(_client(address)) as client:
        try:
            try:
                client.wait_for_workers(1, timeout=_PATIENCE_SECONDS)
            except TimeoutError:
                raise InputError(
                    f"the cluster has no workers; start one with: dask worker {address}"
                ) from None
            check_versions(client)
            yield client.get_executor(pure=False)
        except (Exception, CancelledError) as error:
            if client.status == "running" or isinstance(error, InputError | SolveError):
                raise
            raise SolveError(f"the connection to the scheduler at {address} was lost") from None
