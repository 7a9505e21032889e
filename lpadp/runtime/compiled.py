"""The three decorators behind all compiled code.

A `record` is a NamedTuple of arrays with methods. A `kernel` takes records as plain data and
calls their methods, which Numba resolves by type and inlines. So one loop serves every kind of
model, value function and policy at the speed of a hand-written one, and it can be cached, which
a kernel that takes functions cannot.

Compiled code allocates nothing: the caller passes in outputs and scratch.
"""

import difflib
import inspect
import linecache
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numba import types
from numba.core import event
from numba.extending import models, register_model, typeof_impl

from lpadp.runtime.numba_internals import add_method, cached_dispatcher, inlined_dispatcher
from lpadp.runtime.time_limits import CompileClock

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")
Class = TypeVar("Class", bound=type)
Record = Any
"""An instance of a `record` class."""

Fixed = tuple[int, ...]
"""A record's field from `fixed`, whose `len` is known when a kernel is compiled.

Short loops run about twice as fast with a known length. Each new length compiles kernels again.
"""


def fixed(length: int) -> Fixed:
    """A field for a record, whose `len` is this length and is known to the compiler."""
    return (0,) * length


signed = cast(Callable[[Any], int], np.int64)
"""In compiled code `int` leaves an unsigned number unsigned, and mixing the two gives a float."""
index = cast(Callable[[Any], int], np.uint32)
"""An unsigned index, which spares compiled code the test for a negative one."""


class _RecordType(types.NamedTuple):  # type: ignore[misc]
    """A type of its own, so that our methods never hide a field of a user's NamedTuple."""


@register_model(_RecordType)
class _RecordModel(models.TupleModel):  # type: ignore[misc]
    pass


class _CompileTimer(event.TimingListener):  # type: ignore[misc]
    def on_end(self, happened: Any) -> None:
        super().on_end(happened)
        if self.done:
            CompileClock.seconds = self.duration


event.register("numba:compile", _CompileTimer())


def kernel(function: Callable[..., Result]) -> Callable[..., Result]:
    """Compile a function that Python calls. It releases the GIL and is cached on disk.

    Its arguments go unchecked by mypy, which cannot see the default methods of a record.
    """
    return cast(Callable[..., Result], cached_dispatcher(function))


def inlined(function: Function) -> Function:
    """Compile a function that only compiled code may call."""
    return cast(Function, inlined_dispatcher(function))


def _refuse_misspelling(cls: type, protocol: type, method: Any) -> None:
    """A method that its file never calls, and that is much like a default, was meant for it."""
    name, code = method.__name__, method.__code__
    defaults = [
        usual
        for usual, default in vars(protocol).items()
        if inspect.isfunction(default) and default.__code__.co_argcount == code.co_argcount
        if usual not in vars(cls)
    ]
    if near := difflib.get_close_matches(name, defaults, n=1, cutoff=0.75):
        linecache.checkcache(code.co_filename)
        if (source := "".join(linecache.getlines(code.co_filename))) and f".{name}(" not in source:
            raise TypeError(
                f"nothing calls {cls.__name__}.{name}; did you mean {near[0]!r}? "
                "If it is a helper, give it a name less like that"
            )


_record_shapes: set[tuple[str, ...]] = set()


def record(protocol: type = object) -> Callable[[Class], Class]:
    """Make a NamedTuple's methods callable from kernels, with `protocol`'s as the defaults.

    Fields are arrays, numbers and other records.
    """

    def register(cls: Class) -> Class:
        methods = {}
        for name, method in (vars(protocol) | vars(cls)).items():
            if inspect.isfunction(method) and not name.startswith("_"):
                if getattr(method, "__isabstractmethod__", False):
                    raise TypeError(f"{cls.__name__} lacks {protocol.__name__}.{name}")
                if name not in vars(protocol):
                    _refuse_misspelling(cls, protocol, method)
                methods[name] = inlined(method)
                add_method(_RecordType, name)
        cls.__compiled_methods__ = methods  # type: ignore[attr-defined]
        # Numba's quick dispatch takes any tuple with `_asdict` by its name and fields, so a class
        # that is defined again, as after an edit, would run the code of the first.
        if (shape := (cls.__name__, *vars(cls)["_fields"])) in _record_shapes:
            delattr(cls, "_asdict")
        _record_shapes.add(shape)
        typeof_impl.register(cls)(
            lambda value, context: _RecordType([typeof_impl(v, context) for v in value], cls)
        )
        return cls

    return register
