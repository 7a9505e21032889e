"""What-if studies: solve a model at each point of a grid of its numbers."""

import functools
import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, CancelledError, Executor, Future, wait
from dataclasses import asdict, replace
from fractions import Fraction
from importlib import metadata
from pathlib import Path
from typing import Any

from lpadp.formats.changes import (
    CRITERION_KEYS,
    BadKey,
    Number,
    Overrides,
    Template,
    as_number,
    is_number,
)
from lpadp.formats.instances import locate, template
from lpadp.formats.scripts import function_template
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.digest import model_digest
from lpadp.mdp.model import Model
from lpadp.runtime.errors import InputError, TooLargeError, positive_number, whole_number
from lpadp.runtime.executors import AnyExecutor, engine_for
from lpadp.runtime.files import PathLike
from lpadp.runtime.input_files import content_digest, note_input
from lpadp.runtime.interrupts import watching
from lpadp.runtime.time_limits import Budget, Progress, ProgressCallback, until_stopped
from lpadp.runtime.transport import packed
from lpadp.saving.models import behaviour_digest
from lpadp.study.methods import MethodEntry, added_methods_in
from lpadp.study.sweeps.points import (
    Point,
    PointAndFiles,
    Sweep,
    SweepSettings,
    solve_point,
    values_text,
)
from lpadp.study.sweeps.store import StoredPoint, SweepStore

MAX_POINTS = 10_000

# With no leading zero, so that 0,05 and 1,000 are not taken for two numbers.
_NUMERAL = re.compile(r"[+-]?((0|[1-9]\d{0,30})(\.\d{0,30})?|\.\d{1,30})([eE][+-]?\d\d?)?", re.A)
_FORMS = "write a list such as 4,9,19 or a range such as 0.1:0.5:0.1, with decimal points"

Source = str | os.PathLike[str] | Model | Callable[..., Model]

_MOST_IN_FLIGHT = 256
"""Each holds a model in memory."""
_POLL_SECONDS = 0.5


def _exact(key: str, text: str) -> int | Fraction:
    if not _NUMERAL.fullmatch(text := text.strip()):
        raise InputError(f"{key}: {text[:40]!r} is not a number; {_FORMS}")
    return int(text) if text.lstrip("+-").isdigit() else Fraction(text)


def _parsed(key: str, text: str) -> Iterable[int | Fraction]:
    """Fractions make 0.1:0.3:0.1 end at 0.3, and at the very float that "0.3" gives."""
    if ":" not in text:
        return [_exact(key, each) for each in text.split(",")]
    first, last, *steps = (_exact(key, each) for each in text.split(":"))
    if len(steps) > 1 or not (steps or first.denominator == last.denominator == 1):
        raise InputError(f"{key}: a range is FIRST:LAST:STEP, such as 0.1:0.5:0.1")
    step = steps[0] if steps else 1
    if step == 0 or (last - first) * step < 0:
        raise InputError(f"{key}: the step of {text} does not lead from its first to its last")
    if 0 < (last - first) / step < 1:
        raise InputError(f"{key}: the step of {text} is too long; a range is FIRST:LAST:STEP")
    return (first + count * step for count in range((last - first) // step + 1))


def _values(key: str, given: Any) -> list[Number]:
    if isinstance(given, str):
        given = _parsed(key, given)
    elif is_number(given) or not isinstance(given, Iterable):
        given = [given]
    values = [as_number(key, value) for value in itertools.islice(given, MAX_POINTS + 1)]
    if not values:
        raise InputError(f"{key} has no values")
    if len(values) > MAX_POINTS:
        raise TooLargeError(f"{key} has more values than the limit of {MAX_POINTS:,} points")
    value, count = Counter(values).most_common(1)[0]
    if count > 1:
        raise InputError(f"{key} has the value {value} more than once; {_FORMS}")
    return values


def grid(vary: Mapping[str, Any]) -> list[dict[str, Number]]:
    """Every combination of the keys' values. The last key changes fastest."""
    if not isinstance(vary, Mapping) or not vary:
        raise InputError("give the values to try as a dict by key, such as {'penalty': [4, 9]}")
    axes = {key: _values(key, given) for key, given in vary.items()}
    if (count := math.prod(map(len, axes.values()))) > MAX_POINTS:
        raise TooLargeError(f"the grid has {count:,} points, and the limit is {MAX_POINTS:,}")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


class _SweepRun:
    """A sweep under way. Models are built here, so that workers need no file."""

    def __init__(
        self,
        build: Template,
        points: list[dict[str, Number]],
        settings: SweepSettings,
        store: SweepStore | None,
        budget: Budget,
    ) -> None:
        self.build, self.grid, self.settings = build, points, settings
        self.store, self.budget = store, budget
        self.finished: dict[int, Point] = {}
        self.digests: dict[int, str] = {}
        self.added_methods: dict[str, MethodEntry] = {}
        self.behaviours: dict[int, tuple[int, str] | None] = {}
        self.outdated: set[str] = set()
        self.clock_rates: set[float] = set()
        self.measures: set[tuple[str, Criterion]] = set()
        self.reused, self.unused = 0, Counter[str]()

    def model_at(self, index: int) -> Model | None:
        """None if these values give no model, which finishes the point."""
        try:
            model = self.build(self.grid[index])
            if self.store is not None:
                self.digests[index] = model_digest(model)
                self.behaviours[index] = behaviour_digest(model)
        except BadKey:
            raise
        except Exception as error:
            self.finished[index] = Point.of_error(self.grid[index], error)
            return None
        self.added_methods = added_methods_in(model, self.settings.method)
        if self.store is not None and self.added_methods:
            self.digests[index] = model_digest((self.digests[index], self.added_methods))
        self.measures.add((model.payoff, model.criterion))
        if model.discount < 1 or model.horizon is not None:
            self.clock_rates.add(round(model.clock_rate, 9))
        return model

    def reuse(self, store: SweepStore) -> None:
        contents = functools.cache(content_digest)
        for index, values in enumerate(self.grid):
            if not (records := store.at(values)) or (model := self.model_at(index)) is None:
                continue
            found = [self.difference(each, index, model, contents) for each in records]
            if "" in found:
                record = records[found.index("")]
                self.finished[index] = replace(record.point, values=values)
                self.reused += 1
                for name in record.files:
                    note_input(name)
            else:
                self.unused[found[0]] += 1
            self.budget.report("Checking the stored points", values_text(values))

    def difference(
        self, record: StoredPoint, index: int, model: Model, contents: Callable[[str], str]
    ) -> str:
        """What the stored point has another of, if anything."""
        digested = "model or method's code" if self.added_methods else "model"
        ours = asdict(self.settings) | {digested: self.digests[index]}
        theirs = asdict(record.settings) | {digested: record.model}
        if keys := [key.replace("_", " ") for key in ours if ours[key] != theirs[key]]:
            return " and ".join(keys).replace("heuristics", "choice of heuristics")
        for name, digest in record.files.items():
            if contents(name) != digest:
                return f"version of {name}"
        now, before = self.behaviours[index], record.behaviour
        if now and before and now[0] != before[0]:
            now = behaviour_digest(model, before[0])
        return "" if now == before else "model"

    def finish(self, index: int, point: Point | None, files: dict[str, str | None]) -> None:
        if point is None:
            raise KeyboardInterrupt
        self.finished[index] = point
        self.outdated.update(name for name, digest in files.items() if digest is None)
        for name in files:  # A worker may have read it.
            note_input(name)
        if self.store is not None and point.policy_value is not None:  # A failure is tried again.
            digests = self.digests[index], self.behaviours[index]
            self.store.add(StoredPoint(point, self.settings, *digests, files))
        phase = f"Finished {len(self.finished)} of {len(self.grid)} points"
        self.budget.report(phase, values_text(point.values))

    def waiting(self) -> Iterable[tuple[int, Model]]:
        for index in range(len(self.grid)):
            if index not in self.finished and (model := self.model_at(index)) is not None:
                yield index, model

    def solve_here(self) -> None:
        def report(progress: Progress) -> None:
            self.budget.report(f"Solving {values_text(values)}", progress.phase)

        for index, model in self.waiting():
            values = self.grid[index]
            self.budget.report(f"Solving {values_text(values)}", "starting")
            task = model, self.added_methods
            self.finish(index, *solve_point(task, values, self.settings, report))

    def solve_on(self, executor: Executor) -> None:
        running: dict[Future[PointAndFiles], int] = {}

        def collect(seconds: float) -> None:
            for future in wait(running, seconds, FIRST_COMPLETED).done:
                index = running.pop(future)
                error = CancelledError() if future.cancelled() else future.exception()
                if error is None:
                    self.finish(index, *future.result())
                else:
                    self.finish(index, Point.of_error(self.grid[index], error), {})

        try:
            for index, model in self.waiting():
                values = self.grid[index]
                try:
                    parcel = packed((model, self.added_methods), "the model", isolated=True)
                    running[executor.submit(solve_point, parcel, values, self.settings)] = index
                except Exception as error:
                    self.finish(index, Point.of_error(values, error), {})
                collect(0)
                while len(running) >= _MOST_IN_FLIGHT:
                    collect(_POLL_SECONDS)
            while running:
                collect(_POLL_SECONDS)
        finally:
            for future, index in running.items():
                is_done = not future.cancel() and future.done() and not future.exception()
                if is_done and future.result()[0] is not None:
                    self.finish(index, *future.result())

    def measure(self) -> str:
        """What all the points' figures have in common."""
        payoffs = " or ".join(sorted({payoff for payoff, _ in self.measures})) or "cost"
        criteria = {criterion for _, criterion in self.measures}
        is_fixed = len(criteria) == 1 and self.grid[0].keys().isdisjoint(CRITERION_KEYS)
        return f"{payoffs} {criteria.pop()}" if is_fixed else payoffs

    def notes(self) -> list[str]:
        doubts = [
            f"{name} has changed since the model read it, so the figures may be for its old "
            "contents. Clear the model's cache, and sweep again."
            for name in sorted(self.outdated)
        ]
        if len(self.clock_rates) > 1 and "clock_rate" not in self.grid[0]:
            doubts.append(
                "The points' steps differ in length, so the figures do not compare. "
                f"State clock_rate = {max(self.clock_rates):.10g} or more in the file."
            )
        if self.store is None:
            return doubts
        notes = [
            f"Not used: {_counted(count, 'stored point')} with another {difference}"
            for difference, count in self.unused.items()
        ]
        if self.store.damaged:
            notes.append(f"Not used: {_counted(self.store.damaged, 'damaged line')}")
        return doubts + [f"{note}, in {self.store.path}." for note in notes]


def _named_template(source: Source, overrides: Overrides) -> tuple[str, Template]:
    if isinstance(source, (str, os.PathLike)):
        return Path(locate(source)[0]).stem, template(source, overrides)
    if not (isinstance(source, Model) or callable(source)):
        raise InputError(f"sweep takes a file, a bundled name, a model or a function: {source!r}")
    name = source.name if isinstance(source, Model) else getattr(source, "__name__", "model")
    return name, function_template(source, overrides, name)


@watching()
def sweep(
    source: Source,
    vary: Mapping[str, Iterable[float] | str],
    *,
    method: str = "auto",
    time_limit: float | None = None,
    seed: int = 0,
    precision: float = 0.01,
    heuristics: bool = False,
    discount: float | None = None,
    horizon: int | None = None,
    criterion: str | None = None,
    store: PathLike | None = None,
    resume: bool = True,
    executor: "AnyExecutor | None" = None,
    progress: ProgressCallback | None = None,
) -> Sweep:
    """Solve and evaluate at every combination of the values in `vary`.

    `source` is what `load` takes, a function of keyword arguments that returns a model, or a
    model. The keys are those of `load(changes=...)`, and the time limit is for each point.
    Each finished point is added to the file `store`, from which a later call takes those with
    the same model and settings. Ctrl-C returns the finished points.
    """
    points, each_point = grid(vary), Budget(time_limit)
    settings = SweepSettings(
        str(method).casefold(),
        None if each_point.is_unlimited else each_point.limit,
        whole_number("seed", seed, 0),
        positive_number("precision", precision, below=1),
        bool(heuristics),
        metadata.version("lpadp"),
    )
    engine = None if executor is None else engine_for(executor)
    overrides = {"discount": discount, "horizon": horizon, "criterion": criterion}
    name, build = _named_template(source, overrides)
    kept = None if store is None else SweepStore(store)
    run = _SweepRun(build, points, settings, kept, Budget(None, progress))
    with until_stopped():
        if kept is not None and resume:
            run.reuse(kept)
        if engine is None:
            run.solve_here()
        else:
            run.solve_on(engine.as_executor())
    return Sweep(
        name,
        tuple(vary),
        tuple(run.finished[index] for index in sorted(run.finished)),
        "finished" if len(run.finished) == len(points) else "interrupted",
        run.measure(),
        run.reused,
        tuple(run.notes()),
    )
