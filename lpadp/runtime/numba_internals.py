"""All that rests on Numba's private names, here and in `kernel_cache`.

Each use is tested for at import. Where a name has gone, `MISSING` has it, and the work goes on
with plain `njit`: results are the same, and compiling or running takes longer.
"""

import contextlib
import functools
import os
import pkgutil
import re
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, TypeVar

import numba
from numba.extending import infer_getattr, lower_builtin, overload_method

from lpadp.runtime.errors import ModelError, is_users_file
from lpadp.runtime.forking import at_fork
from lpadp.runtime.interrupts import aside

Result = TypeVar("Result")

MISSING: list[str] = []
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep


def _find(name: str, *members: str) -> Any:
    """Something in `numba.core`, such as "codegen:JITCodeLibrary", if it has these members."""
    with contextlib.suppress(ImportError, AttributeError):
        found = pkgutil.resolve_name(f"numba.core.{name}")
        if all(hasattr(found, member) for member in members):
            return found
    MISSING.append(name)
    return None


def _supported(**options: Any) -> dict[str, Any]:
    return {name: x for name, x in options.items() if _find(f"cpu:CPUTargetOptions.{name}")}


# Without `_nrt` there is no reference counting, whose atomic updates would cost more than a step
# of a simulation. Reordering sums lets loops use SIMD; infinities and NaNs keep their meaning.
_OPTIONS = {"error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}
_OPTIONS |= _supported(_nrt=False, no_cfunc_wrapper=True)
_INLINED = _OPTIONS | _supported(forceinline=True, no_cpython_wrapper=True)

_lock = _find("compiler_lock:global_compiler_lock", "acquire", "release") or threading.RLock()
# A fork waits for the compiler, or the child would find it locked and half way through its work.
at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

_Dispatcher = _find("dispatcher:Dispatcher", "enable_caching")
_can_wrap_compiling = _find("dispatcher:Dispatcher._compile_for_args")
_can_send = _find("dispatcher:Dispatcher", "_reduce_states", "_rebuild")
_can_cache = all(
    [
        _find("caching:CompileResultCacheImpl", "locator", "reduce", "rebuild"),
        _find("caching:NullCache", "load_overload", "save_overload"),
        _find("codegen:JITCodeLibrary", "has_dynamic_globals"),
        _find("codegen:JITCPUCodegen", "magic_tuple"),
        _find("environment:Environment"),
        _find("runtime:rtsys", "initialize"),
        _find("serialize:NumbaPickler", "reducer_override"),
    ]
)


def _despite_disabled_jit(work: Callable[[], Result]) -> Result:
    """NUMBA_DISABLE_JIT is for debugging the user's functions. Ours have no Python form."""
    with _lock:
        numba.config.reload_config()  # Or the compiler would, and might undo the next line.
        is_disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, False
        try:
            return work()
        finally:
            numba.config.DISABLE_JIT = is_disabled


def _njit(function: Callable[..., Any], **options: Any) -> Any:
    wrap = functools.partial(numba.njit(**options), function)
    return _despite_disabled_jit(wrap) if numba.config.DISABLE_JIT else wrap()


@contextlib.contextmanager
def _blaming_users() -> Iterator[None]:
    """Numba buries a fault in a user's record under those of the kernels that call it."""
    try:
        yield
    except numba.NumbaError as error:
        text = str(error)
        if found := re.search(r"Unknown attribute '(?:open|at|enter)' of type (\w+)\(", text):
            raise ModelError(f"{found[1]} needs @record, with its protocol, above it") from error
        if "NRT required" in text or "Only accept returning of array" in text:
            reason = "compiled code cannot make a list or an array; use a field from `scratch`"
        else:
            lines = (line for line in text.splitlines() if not line.startswith(("Failed in", "- ")))
            reason = next(lines, text)
        for file, line in re.findall(r" at (.+\.py) \((\d+)\)", text):
            if is_users_file(file) and not file.startswith(_OURS):
                raise ModelError(f"{reason} ({file}, line {line})") from error
        raise


def cached_dispatcher(function: Callable[..., Any]) -> Any:
    """`njit` with our own cache. Numba's is no way on, since it would serve stale code."""
    dispatcher = _njit(function, nogil=True, **_OPTIONS)
    if _can_cache and hasattr(dispatcher, "_cache"):
        from lpadp.runtime.kernel_cache import KernelCache

        dispatcher._cache = KernelCache(function)
    if _can_wrap_compiling:
        # Within the compiler, or its loader, Ctrl-C can be swallowed or leave it broken.
        compile_for = _blaming_users()(dispatcher._compile_for_args)
        dispatcher._compile_for_args = lambda *given: aside(
            lambda: _despite_disabled_jit(lambda: compile_for(*given))
        )
    return dispatcher


def _linking_pipeline() -> dict[str, type]:
    """Options for code that is only linked into kernels, which optimise it and emit machine code.

    Numba would do both for each function, and again for each of its callers.
    """
    steps = ("_optimize_final_module", "_finalize_final_module", "_finalized")
    library = _find("codegen:JITCodeLibrary", "get_pointer_to_function", "codegen", *steps)
    compiler = _find("compiler:Compiler", "compile_extra")
    if not (library and compiler and "no_cpython_wrapper" in _INLINED):
        return {}

    class Library(library):  # type: ignore[misc,valid-type]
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

    class Compiler(compiler):  # type: ignore[misc,valid-type]
        def compile_extra(self, function: Callable[..., Any]) -> Any:
            self.state.library = Library(self.state.targetctx.codegen(), function.__qualname__)
            return super().compile_extra(function)

    return {"pipeline_class": Compiler}


_PIPELINE = _linking_pipeline()


def inlined_dispatcher(function: Callable[..., Any]) -> Any:
    return _njit(function, **_INLINED, **_PIPELINE)


_Template = _find("typing.templates:AbstractTemplate", "apply")
_Attributes = _find("typing.templates:AttributeTemplate", "resolve")


def _method_of(kind: Any, name: str) -> Any:
    return vars(kind.instance_class)["__compiled_methods__"].get(name)


@functools.cache
def add_method(record_type: type, name: str) -> None:
    """Teach Numba to compile `some_record.name(...)` as a call of the class's own method."""
    if not (_Template and _Attributes):
        # This compiles a wrapper around each method, which takes longer.
        @overload_method(record_type, name, jit_options=_INLINED)
        def forward(record, *arguments):  # type: ignore[no-untyped-def]
            method = _method_of(record, name)
            return method and (lambda record, *arguments: method(record, *arguments))

        return

    def resolve(typing_context: Any, arguments: tuple[Any, ...]) -> tuple[Any, Any]:
        method = numba.types.Dispatcher(_method_of(arguments[0], name))
        return method, typing_context.resolve_function_type(method, arguments, {})

    class Call(_Template):  # type: ignore[misc,valid-type]
        key = (record_type, name)

        def generic(self, arguments: tuple[Any, ...], keywords: Any) -> Any:
            return resolve(self.context, (self.this, *arguments))[1].as_method()

    class Attribute(_Attributes):  # type: ignore[misc,valid-type]
        key = record_type

        def generic_resolve(self, kind: Any, asked: str) -> Any:
            is_method = asked == name and _method_of(kind, name) is not None
            return numba.types.BoundFunction(Call, kind) if is_method else None

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        call = context.get_function(*resolve(context.typing_context, signature.args))
        context.add_linking_libs(getattr(call, "libs", ()))
        return call(builder, arguments)

    infer_getattr(Attribute)
    lower_builtin(Call.key, record_type, numba.types.VarArg(numba.types.Any))(lower)


@contextlib.contextmanager
def users_functions_uncached() -> Iterator[None]:
    """Ignore `cache=True` in a model file, which Numba could not import on the next run."""
    if _Dispatcher is None:
        yield
        return
    usual = _Dispatcher.enable_caching

    def enable_caching(function: Any) -> None:
        if not is_users_file(function.py_func.__code__.co_filename):
            usual(function)

    _Dispatcher.enable_caching = enable_caching
    try:
        yield
    finally:
        _Dispatcher.enable_caching = usual


def _rebuilt(kind: Any, states: dict[str, Any]) -> Any:
    return kind._rebuild(**states)


def reduce_dispatcher(dispatcher: Any, version: int) -> tuple[Any, ...]:
    """How to pickle a user's `njit` function, so that a worker compiles each version once."""
    if not _can_send:
        return numba.njit, (dispatcher.py_func,)
    states = dispatcher._reduce_states()
    states["uuid"] += f" {version}"
    return _rebuilt, (type(dispatcher), states)
