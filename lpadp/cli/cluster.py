"""The connection that `--scheduler` asks for."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Executor

from lpadp.mdp.extras import require_extra


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    require_extra("dask", "distributed")
    from distributed import Client

    with Client(address) as client:
        yield client.get_executor(pure=False)
