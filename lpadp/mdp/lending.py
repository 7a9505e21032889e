"""The stores of all models from two functions, lent to one thread at a time.

A store reserves much address space, so the process has a few and models take turns with them.
"""

import contextlib
import ctypes
import functools
from collections.abc import Generator, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from lpadp.mdp import listed
from lpadp.mdp.calls import current_call
from lpadp.mdp.forking import lock_for_this_process
from lpadp.mdp.frozen import held_values, refresh
from lpadp.mdp.interrupts import aside
from lpadp.mdp.listers import Functions
from lpadp.mdp.memory import memory_limit
from lpadp.mdp.parallel import core_count

_compiling = lock_for_this_process()


@dataclass(eq=False)
class Loan:
    """A store that holds what these functions gave during one call of the library."""

    functions: Functions
    call: object
    store: listed.Listed = field(init=False)
    callback: object = None
    """It must outlive the store's use of its address."""
    raised: list[BaseException] = field(default_factory=list)


_idle: list[Loan] = []
"""The latest comes last."""


@functools.lru_cache(maxsize=64)
def _compiled(functions: Functions, frozen_values: Hashable) -> Any:
    """Kept, so that a worker that is sent a model again does not compile it again."""
    return aside(functions.compile)


def machine_code(functions: Functions) -> Any:
    with _compiling:
        return _compiled(functions, held_values((functions.actions, functions.outcomes)))


def _python_lister(loan: Loan) -> Any:
    refresh(loan.functions.actions, loan.functions.outcomes)

    def answers() -> Generator[int, int, None]:
        """No error can pass through compiled code, and ctypes would drop it.

        Ctrl-C is raised as soon as Python runs again. A function would not yet be within its
        `try` by then, but a generator resumes there.
        """
        answer = 0
        while True:
            try:
                while True:
                    yield answer
                    answer = loan.functions.list_in_python(loan.store)
            except GeneratorExit:
                return
            except BaseException as error:
                loan.raised.append(error)
                answer = listed.RAISED

    next(lister := answers())
    if loan.raised:
        raise loan.raised.pop()
    return listed.Lister(lister.send)


def _take(candidates: list[Loan]) -> Loan | None:
    for loan in candidates:
        with contextlib.suppress(ValueError):  # Another thread was first.
            _idle.remove(loan)
            return loan
    return None


def _new_loan(functions: Functions, is_compiled: bool, call: object) -> Loan:
    loan, shape = Loan(functions, call), (functions.dimension, functions.action_size)
    loan.callback = machine_code(functions) if is_compiled else _python_lister(loan)
    pointer = getattr(loan.callback, "ctypes", loan.callback)
    spare = [each for each in _idle[:] if call is None or each.call is not call]
    old = _take(spare)
    if old is not None and shape == (old.functions.dimension, old.functions.action_size):
        store = old.store
    else:
        store = listed.Listed.empty(*shape, memory_limit() / (4 * core_count()))
    if old is not None:
        del old.store  # It is in a cycle with its callback, which would put off its release.
    address = ctypes.cast(pointer, ctypes.c_void_p).value or 0
    timed = functions.actions_timed or functions.outcomes_timed
    loan.store = listed.reset(store, address, timed, functions.limits)
    return loan


@contextlib.contextmanager
def borrowed(functions: Functions, is_compiled: bool) -> Iterator[Loan]:
    """A store for this thread, which holds no result from an earlier call of the library."""
    call = current_call()
    own = [each for each in _idle[::-1] if each.functions is functions and each.call is call]
    loan = _take(own if call is not None else []) or _new_loan(functions, is_compiled, call)
    try:
        yield loan
    finally:
        _idle.append(loan)
        if (oldest := _take(_idle[: -core_count() - 1])) is not None:
            del oldest.store
