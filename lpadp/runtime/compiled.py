"""The three decorators behind all compiled code.

A `record` is a NamedTuple of arrays with methods. A `kernel` takes records as plain data and
calls their methods, which Numba resolves by type and inlines. So one loop serves every kind of
model, value function and policy at the speed of a hand-written one, and it can be cached, which
a kernel that takes functions cannot.

Compiled code allocates nothing: the caller passes in outputs and scratch. That removes Numba's
reference counting, whose atomic updates would cost more than a simulation step.
"""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import codegen, compiler, event, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.core.typing import templates
from numba.extending import intrinsic, lower_builtin, models, register_model, typeof_impl

from lpadp.runtime.forking import at_fork
from lpadp.runtime.interrupts import aside
from lpadp.runtime.kernel_cache import cache_for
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
    return (0,) * length


signed = cast(Callable[[Any], int], np.int64)
"""In compiled code `int` leaves an unsigned number unsigned, and mixing the two gives a float."""
index = cast(Callable[[Any], int], np.uint32)
"""An unsigned index, which spares compiled code the test for a negative one."""

# Reordering sums lets loops use SIMD. Infinities and NaNs keep their meaning.
_FASTMATH = {"reassoc", "contract", "nsz"}
_OPTIONS = {"nopython": True, "_nrt": False, "error_model": "numpy", "fastmath": _FASTMATH}
_KERNEL = {**_OPTIONS, "nogil": True, "no_cfunc_wrapper": True}
_INLINE = {**_OPTIONS, "forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


class _RecordType(types.NamedTuple):  # type: ignore[misc]
    """A type of its own, so that our methods never hide a field of a user's NamedTuple."""


@register_model(_RecordType)
class _RecordModel(models.TupleModel):  # type: ignore[misc]
    pass


def _is_ours(kind: Any) -> bool:
    if not isinstance(kind, _RecordType):
        return True
    return kind.instance_class.__module__.startswith("lpadp.") and all(map(_is_ours, kind))


class _CompileTimer(event.TimingListener):  # type: ignore[misc]
    def on_end(self, happened: Any) -> None:
        super().on_end(happened)
        if self.done:
            CompileClock.seconds = self.duration


event.register("numba:compile", _CompileTimer())
# A fork waits for the compiler, or the child would find it locked and half way through its work.
at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


def _despite_disabled_jit(compile_: Callable[[], Result]) -> Result:
    """NUMBA_DISABLE_JIT is for debugging the user's functions. Ours have no Python form."""
    with global_compiler_lock:
        numba.config.reload_config()  # Or the compiler would, and might undo the next line.
        is_disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, False
        try:
            return compile_()
        finally:
            numba.config.DISABLE_JIT = is_disabled


def kernel(function: Callable[..., Result]) -> Callable[..., Result]:
    """Compile a function that Python calls. It releases the GIL and is cached on disk.

    Its arguments go unchecked by mypy, which cannot see the default methods of a record.
    """
    dispatcher = CPUDispatcher(function, targetoptions=dict(_KERNEL))
    if function.__module__.startswith("lpadp."):
        dispatcher._cache = cache_for(function, _is_ours)
    # Within the compiler, or its loader, Ctrl-C can be swallowed or leave it broken.
    compile_for = dispatcher._compile_for_args
    dispatcher._compile_for_args = lambda *given: aside(
        lambda: _despite_disabled_jit(lambda: compile_for(*given))
    )
    return cast(Callable[..., Result], dispatcher)


class _InlinedLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Code that is only linked into kernels, which optimise it and turn it into machine code.

    Numba would do both for each function, and again for each of its callers.
    """

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    @property
    def codegen(self) -> Any:
        """With no machine code, there is nowhere to put the address of its Python globals."""
        return SimpleNamespace(set_env=lambda name, environment: None)


class _InlinedCompiler(compiler.Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        self.state.library = _InlinedLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


def inlined(function: Function) -> Function:
    """Compile a function that only compiled code may call."""
    own = CPUDispatcher(function, targetoptions=dict(_INLINE), pipeline_class=_InlinedCompiler)
    return cast(Function, own)


@intrinsic  # type: ignore[untyped-decorator]
def select(typing_context: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen if condition else otherwise` for integers, never compiled as a branch."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        choice = builder.select(*arguments)
        choice.set_metadata("unpredictable", builder.module.add_metadata([]))
        return choice

    return types.int64(types.boolean, types.int64, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def assume(typing_context: Any, fact: Any) -> Any:
    """Tell the compiler something that is always true."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.assume(arguments[0])
        return context.get_dummy_value()

    return types.none(types.boolean), generate


_methods: dict[tuple[type, str], Any] = {}


@functools.cache
def _method_template(name: str) -> type:
    """Teach Numba to type and compile `some_record.name(...)` as a call of the class's method."""

    def resolve(typing_context: Any, arguments: tuple[Any, ...]) -> tuple[Any, Any]:
        method = types.Dispatcher(_methods[arguments[0].instance_class, name])
        return method, typing_context.resolve_function_type(method, arguments, {})

    class Template(templates.AbstractTemplate):  # type: ignore[misc]
        key = (_RecordType, name)

        def generic(self, arguments: tuple[Any, ...], keywords: Any) -> Any:
            return resolve(self.context, (self.this, *arguments))[1].as_method()

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        call = context.get_function(*resolve(context.typing_context, signature.args))
        context.add_linking_libs(getattr(call, "libs", ()))
        return call(builder, arguments)

    lower_builtin(Template.key, _RecordType, types.VarArg(types.Any))(lower)
    return Template


@templates.infer_getattr
class _RecordMethods(templates.AttributeTemplate):  # type: ignore[misc]
    key = _RecordType

    def generic_resolve(self, kind: Any, name: str) -> Any:
        if (kind.instance_class, name) not in _methods:
            return None
        return types.BoundFunction(_method_template(name), kind)


def record(protocol: type = object) -> Callable[[Class], Class]:
    """Make a NamedTuple's methods callable from kernels, with `protocol`'s as the defaults.

    Fields are arrays, numbers and other records.
    """

    def register(cls: Class) -> Class:
        for name, method in (vars(protocol) | vars(cls)).items():
            if inspect.isfunction(method) and not name.startswith("_"):
                if getattr(method, "__isabstractmethod__", False):
                    raise TypeError(f"{cls.__name__} lacks {protocol.__name__}.{name}")
                _methods[cls, name] = inlined(method)
                _method_template(name)
        typeof_impl.register(cls)(
            lambda value, context: _RecordType([typeof_impl(v, context) for v in value], cls)
        )
        return cls

    return register
