"""Pieces of one model's work, run by a user's executor, which does all the scheduling.

A piece is a plain function that gives the same result wherever it runs. So when the executor
fails, the pieces simply run here.
"""

import contextlib
import functools
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from lpadp.runtime.errors import InputError, failure_text
from lpadp.runtime.executors import AnyExecutor, Engine, engine_for
from lpadp.runtime.forking import lock_for_this_process
from lpadp.runtime.threads import Result, on_one_core
from lpadp.runtime.time_limits import Budget, one_call
from lpadp.runtime.transport import Parcel, packed, unpacked

Value = TypeVar("Value")

_POLL_SECONDS = 0.2
_PATIENCE_SECONDS = 2.0
"""Past the time limit, a round is given up once it has taken this much longer than any before."""
_FAILURES = (Exception, CancelledError)

_in_python = lock_for_this_process()
"""Threads gain nothing on a model that calls Python, and its functions need not expect them."""


class SentModel(Protocol):
    """All that is needed of the model, which every worker gets a copy of."""

    name: str

    @property
    def parallel(self) -> bool: ...


@dataclass(frozen=True)
class Held(Generic[Value]):
    """An argument that many tasks share. On Dask it is sent once."""

    value: Value
    sent: Any


@dataclass(frozen=True)
class _Failure:
    """What a task raised, as text, which always survives the way back."""

    text: str
    on_arrival: bool = False


class Workers:
    """`slots` is the number of tasks that run at once, and 0 once the executor is lost."""

    def __init__(self, executor: AnyExecutor, model: SentModel, budget: Budget) -> None:
        self._engine: Engine = engine_for(executor)
        self._model, self.budget = model, budget
        self.slots = self.rounds = 0
        self._longest = 0.0
        self._sent_model: Any = None
        try:
            self.slots = self._engine.slots()
        except InputError:
            raise
        except _FAILURES as error:
            self._give_up(failure_text(error))
        else:
            if not self.slots:
                self._give_up("it has no workers")

    @functools.cached_property
    def _shared(self) -> list[Any]:
        """Models that share their tables are told by identity, which must survive the journey."""
        return [self._model, *vars(self._model).values()]

    def hold(self, value: Value, what: str) -> Held[Value]:
        """Send a value ahead of the tasks that need it. It stays while the result is kept."""
        if self._engine.shares_memory or not self.slots:
            return Held(value, None)
        if self._sent_model is None:
            self._sent_model = self._keep(packed(self._shared, f"the model {self._model.name!r}"))
        return Held(value, self._keep(packed(value, what, self._shared)))

    def _keep(self, data: bytes) -> Any:
        try:
            return self._engine.keep(Parcel(data))
        except _FAILURES as error:
            self._give_up(failure_text(error))
            return None

    def map(
        self,
        function: Callable[..., Result],
        calls: Sequence[tuple[Sequence[Held[Any]], Sequence[Any]]],
    ) -> list[Result]:
        """function(*held values, *arguments) for each call. It may raise `OutOfTime`."""
        answers = self._answers(function, calls) if self.slots else None
        results = []
        for place, (held, arguments) in enumerate(calls):
            answer = None if answers is None else answers[place]
            if isinstance(answer, _Failure) and answer.on_arrival:
                raise InputError(
                    f"a worker could not load what it was sent: {answer.text}. Each module that "
                    "the model or the policy comes from must be installed on the workers too"
                )
            if answer is None or isinstance(answer, _Failure):
                # A fault in the user's functions is raised here, with its own traceback.
                results.append(function(*(each.value for each in held), *arguments))
                if answer is not None and self.slots:
                    self._give_up(f"only on a worker, {answer.text}")
            else:
                results.append(answer if self._engine.shares_memory else unpacked(answer))
        return results

    def _answers(
        self,
        function: Callable[..., Any],
        calls: Sequence[tuple[Sequence[Held[Any]], Sequence[Any]]],
    ) -> list[Any] | None:
        engine, futures, answers = self._engine, [], list[Any]()
        began, self.rounds = time.perf_counter(), self.rounds + 1
        try:
            for held, arguments in calls:
                futures.append(self._submit(function, held, arguments))
            # A wait that times out inside Dask's `result` spoils the client's next one.
            ready = list(map(_when_done, futures))
            while len(answers) < len(futures):
                if ready[len(answers)].wait(_POLL_SECONDS):
                    answers.append(futures[len(answers)].result())
                    continue
                engine.check()
                is_late = time.perf_counter() - began > self._longest + _PATIENCE_SECONDS
                if is_late and self.budget.spent:
                    break
        except _FAILURES as error:
            self._give_up(failure_text(error))
            return None
        finally:
            for future in futures:
                engine.drop(future)
        if len(answers) < len(futures):
            self.budget.check()
        self._longest = max(self._longest, time.perf_counter() - began)
        return answers

    def _submit(
        self, function: Callable[..., Any], held: Sequence[Held[Any]], arguments: Sequence[Any]
    ) -> Any:
        engine = self._engine
        if engine.shares_memory:
            values = (each.value for each in held)
            return engine.submit(_run, self._model, function, *values, *arguments)
        call = packed((function, arguments), "a task")
        parcels = self._sent_model, *(each.sent for each in held)
        return engine.submit(lpadp_piece, call, engine.keeps_data, *parcels)

    def _give_up(self, reason: str) -> None:
        self.slots = 0
        warnings.warn(f"the work goes on here, without the executor: {reason}", stacklevel=2)


def workers_for(executor: "AnyExecutor | None", model: SentModel, budget: Budget) -> Workers | None:
    return None if executor is None else Workers(executor, model, budget)


def _when_done(future: Any) -> threading.Event:
    done = threading.Event()
    future.add_done_callback(lambda _: done.set())
    return done


def _run(model: SentModel, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        with on_one_core(), contextlib.nullcontext() if model.parallel else _in_python:
            return function(*arguments)
    except Exception as error:
        return _Failure(failure_text(error))


@functools.lru_cache(maxsize=8)
def _first_copy(parcel: Parcel) -> Parcel:
    """A pool's process gets a parcel with each task, but need not open it again."""
    return parcel


def lpadp_piece(call: bytes, are_kept: bool, *parcels: Parcel) -> bytes | _Failure:
    """A task in another process, named for Dask's dashboard. The first parcel is the model's."""
    first, *others = parcels if are_kept else map(_first_copy, parcels)
    try:
        shared = first.open()
        values = [parcel.open(shared) for parcel in others]
        function, arguments = unpacked(call)
    except Exception as error:
        return _Failure(failure_text(error), on_arrival=True)
    with one_call(first.token):
        result = _run(shared[0], function, *values, *arguments)
    return result if isinstance(result, _Failure) else packed(result, "a result")
