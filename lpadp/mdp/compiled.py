"""The three decorators behind all compiled code.

A `record` is a NamedTuple of arrays with methods. A `kernel` takes records as plain data and
calls their methods, which Numba resolves by type and inlines. So one loop serves every kind of
model, value function and policy at the speed of a hand-written one, and it can be cached, which
a kernel that takes functions cannot.

Compiled code allocates nothing: the caller passes in outputs and scratch. That removes Numba's
reference counting, whose atomic updates would cost more than a simulation step.
"""

import functools
import hashlib
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import caching, codegen, compiler, event, types
from numba.core.runtime import rtsys
from numba.core.typing import templates
from numba.extending import intrinsic, lower_builtin, models, register_model, typeof_impl

from lpadp.mdp.budget import CompileClock
from lpadp.mdp.interrupts import aside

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
_OPTIONS = {"_nrt": False, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}
_INLINE = {**_OPTIONS, "forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


@functools.cache
def _source_digest() -> str:
    """A digest of every file with compiled code. Constants that kernels read must live in one."""
    package = Path(__file__).parents[1]
    families = package / "models" if (package / "models").is_dir() else package.parent / "models"
    files = [path for folder in (package, families) for path in folder.rglob("*.py")]
    declares = re.compile(rb"\n@(kernel|inlined|record|intrinsic|register_model)")
    sources = sorted(set(filter(declares.search, map(Path.read_bytes, files))))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]


class _RecordType(types.NamedTuple):  # type: ignore[misc]
    """A type of its own, so that our methods never hide a field of a user's NamedTuple."""


@register_model(_RecordType)
class _RecordModel(models.TupleModel):  # type: ignore[misc]
    pass


def _is_ours(kind: Any) -> bool:
    if not isinstance(kind, _RecordType):
        return True
    return kind.instance_class.__module__.startswith("lpadp.") and all(map(_is_ours, kind))


class _FilePerSignature(caching.IndexDataCacheFile):  # type: ignore[misc]
    """Numba numbers its files in an index, where two processes can give two kernels one number."""

    def _name(self, key: Any) -> str:
        digest = hashlib.sha256(f"{self._source_stamp} {self._version} {key}".encode())
        return f"{self._index_name.removesuffix('.nbi')}.{digest.hexdigest()[:24]}.nbc"

    def save(self, key: Any, data: Any) -> None:
        self._save_data(self._name(key), (key, data))

    def load(self, key: Any) -> Any:
        try:
            saved_key, data = self._load_data(self._name(key))
        except OSError:
            return None
        return data if saved_key == key else None


class _KeyedCache(caching.FunctionCache):  # type: ignore[misc]
    """Numba's cache watches only a kernel's own file; this one is keyed on all of them."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        name = self._impl.filename_base
        self._cache_file = _FilePerSignature(self.cache_path, name, _source_digest())

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba would first import all that it needs to compile, which takes longer than a small
        # solve. Finished code needs only the runtime, and a compilation does its own imports.
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        # The digest does not cover another package's records.
        if all(map(_is_ours, signature)):
            super().save_overload(signature, compiled)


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
    dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    if function.__module__.startswith("lpadp."):
        dispatcher._cache = _KeyedCache(function)
    # Within the compiler, or its loader, Ctrl-C can be swallowed or leave it broken.
    compile_for = dispatcher._compile_for_args
    dispatcher._compile_for_args = lambda *given: aside(lambda: compile_for(*given))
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
    return cast(Function, numba.njit(pipeline_class=_InlinedCompiler, **_INLINE)(function))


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
