"""The steps that the commands share, and what each still does after Ctrl-C, in two seconds."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import lpadp
from lpadp.cli.cluster import connected
from lpadp.cli.terminal import working
from lpadp.runtime.interrupts import Watch, watching
from lpadp.runtime.time_limits import ProgressCallback

if TYPE_CHECKING:
    from lpadp import Comparison, Model, Solution
    from lpadp.mdp.policy import AnyPolicy

_MEASURE_SECONDS = 0.4


@dataclass(frozen=True)
class Session:
    """What one command gives to every call of the library."""

    watch: Watch
    progress: ProgressCallback
    executor: Executor | None
    seed: int

    @property
    def is_interrupted(self) -> bool:
        return self.watch.is_interrupted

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

    def write_report(self, path: str, *subjects: Any, **options: Any) -> None:
        """The full page, or as much as it had at Ctrl-C, or else a page with no plots."""
        options |= {"seed": self.seed, "progress": self.progress}

        def write(brief: bool = False) -> None:
            lpadp.write_report(path, *subjects, brief=brief, **options)

        if self.is_interrupted or not _finishes(self.watch, write):
            write(brief=True)


@contextlib.contextmanager
def open_session(scheduler: str | None, seed: int) -> Iterator[Session]:
    with watching() as watch, working("a policy") as progress, connected(scheduler) as executor:
        yield Session(watch, progress, executor, seed)


def _finishes(watch: Watch, work: Callable[[], object], seconds: float = float("inf")) -> bool:
    return watch.attempt(lambda: [work()], seconds) is not None


def write_if_quick(watch: Watch, path: str, write: Callable[[], object], seconds: float) -> None:
    """After Ctrl-C, a file that takes more than `seconds` is left as it was."""
    is_written = not watch.is_interrupted and _finishes(watch, write)
    if not (is_written or _finishes(watch, write, seconds)):
        print(f"interrupted: there was no time to write {path}", file=sys.stderr)
