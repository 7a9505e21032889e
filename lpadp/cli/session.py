"""What the commands share: a cluster, output files, and two seconds' work after Ctrl-C."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Executor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer
from rich.console import RenderableType
from rich.text import Text

import lpadp
from lpadp.cli.terminal import show, working
from lpadp.runtime.errors import InputError, SolveError, require_extra
from lpadp.runtime.files import check_outputs, overwritten_input
from lpadp.runtime.interrupts import Watch, watching
from lpadp.runtime.time_limits import ProgressCallback

if TYPE_CHECKING:
    from lpadp import Comparison, Model, Solution
    from lpadp.mdp.policy import AnyPolicy

_PATIENCE_SECONDS = 5
"""For the scheduler to answer, and then for its first worker to join."""
_MEASURE_SECONDS = 0.4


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


@dataclass
class Session:
    """One command's work. Its outputs are checked first, and never written over an input."""

    watch: Watch
    progress: ProgressCallback
    executor: Executor | None
    seed: int
    _outputs: Mapping[str, str | None] = field(default_factory=dict)
    _has_moved_an_output: bool = False

    @property
    def is_interrupted(self) -> bool:
        return self.watch.is_interrupted

    def will_write(
        self, by_option: Mapping[str, str | None], instance: str | None, *read: str | None
    ) -> None:
        """Before the model is loaded: no output may replace its file, or another that is `read`."""
        self._outputs = by_option
        if any(path is not None for path in by_option.values()):
            from lpadp.formats.instances import locate

            check_outputs(by_option, [instance and str(locate(instance)[0]), *read])
        if by_option.get("--report") is not None:
            require_extra("matplotlib")

    def check_outputs(self, model: Model | None = None) -> None:
        """Refuse any that a model has read. This one is tried first, since it may read lazily."""
        if model is not None and any(map(os.path.exists, filter(None, self._outputs.values()))):
            from lpadp.saving.models import behaviour_digest

            behaviour_digest(model)
        check_outputs(self._outputs, ())

    def loaded(self, instance: str, **criterion: Any) -> Model:
        self.check_outputs(model := lpadp.load(instance, **criterion))
        return model

    def spared(self, path: str) -> str:
        """Where to write. If the model read this file during the work, a new one beside it."""
        if (lost := overwritten_input(path)) is None:
            return path
        given = Path(path)
        names = (given.with_stem(f"{given.stem}-{number}") for number in itertools.count(1))
        other = next(name for name in names if not os.path.lexists(name))
        print(f"error: the output would overwrite {lost}, so it goes to {other}", file=sys.stderr)
        self._has_moved_an_output = True
        return str(other)

    def solved(self, model: Model, method: str, **options: Any) -> Solution:
        """It raises `KeyboardInterrupt` if Ctrl-C came before the method had a policy."""
        options |= {"seed": self.seed, "executor": self.executor, "progress": self.progress}
        if (solution := self.watch.attempt(lambda: lpadp.solve(model, method, **options))) is None:
            raise KeyboardInterrupt
        self.watch.is_interrupted |= solution.status == "interrupted"
        return solution

    def measured(
        self,
        model: Model,
        policies: Mapping[str, AnyPolicy | Solution],
        precision: float,
        with_heuristics: bool = False,
    ) -> Comparison:
        """The full comparison, or what it had at Ctrl-C, or else a short one of the `policies`."""
        from lpadp.simulation.estimate import CTRL_C, undecided

        def in_full() -> Comparison:
            everyone = dict(policies)
            for name, rule in model.heuristics().items() if with_heuristics else ():
                everyone[f"{name} (heuristic)" if name in policies else name] = rule
            return lpadp.compare(
                model,
                everyone,
                precision,
                self.seed,
                loser_precision=min(3 * precision, 0.99) if with_heuristics else None,
                executor=self.executor,
                progress=self.progress,
            )

        def briefly() -> Comparison:
            each = _MEASURE_SECONDS / len(policies)
            return lpadp.compare(
                model, policies, precision, self.seed, exact=False, time_limit=each
            )

        if not self.is_interrupted and (found := self.watch.attempt(in_full)):
            self.watch.is_interrupted |= found.interrupted
            if not found.interrupted or any(found[name].stable is not None for name in policies):
                return found
        unknown = dict.fromkeys(policies, replace(undecided(0, CTRL_C), interrupted=True))
        return self.watch.attempt(briefly, 1.25 * _MEASURE_SECONDS) or lpadp.Comparison(unknown, {})

    def _finishes(self, work: Callable[[], object], seconds: float = math.inf) -> bool:
        return self.watch.attempt(lambda: [work()], seconds) is not None

    def write_report(self, path: str, *subjects: Any, **options: Any) -> None:
        """The full page, or as much as it had at Ctrl-C, or else a page with no plots."""
        options |= {"seed": self.seed, "progress": self.progress}
        write = functools.partial(lpadp.write_report, self.spared(path), *subjects, **options)
        if self.is_interrupted or not self._finishes(write):
            write(brief=True)

    def write_if_quick(
        self, write: Callable[[Any, str], object], subject: object, path: str, seconds: float
    ) -> None:
        """After Ctrl-C, a file that takes more than `seconds` is left as it was."""
        work = functools.partial(write, subject, path := self.spared(path))
        is_written = not self.is_interrupted and self._finishes(work)
        if not (is_written or self._finishes(work, seconds)):
            print(f"interrupted: there was no time to write {path}", file=sys.stderr)

    def show(self, *parts: RenderableType) -> None:
        show(*parts)
        if self.is_interrupted:
            show(Text("Interrupted: these are the results so far."))

    def exit_if_moved(self) -> None:
        if self._has_moved_an_output:
            raise typer.Exit(2)


@contextlib.contextmanager
def open_session(scheduler: str | None, seed: int, lacking: str = "a policy") -> Iterator[Session]:
    with watching() as watch, working(lacking) as progress, connected(scheduler) as executor:
        yield Session(watch, progress, executor, seed)
