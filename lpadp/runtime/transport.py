"""Models, policies and arrays as bytes, for another process of the same user's to open."""

import contextlib
import functools
import io
import pickle
import sys
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from numba.extending import is_jitted

from lpadp.runtime.errors import InputError, is_users_module
from lpadp.runtime.forking import lock_for_this_process
from lpadp.runtime.frozen_values import held_values
from lpadp.runtime.numba_internals import reduce_dispatcher

_opening, _packing = lock_for_this_process(), lock_for_this_process()
_CACHED: Any = type(functools.cache(len))
_CODE = FunctionType, _CACHED


def _cached(function: Any, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def _is_plain_class(kind: type) -> bool:
    """A user's own family and its records must stay the classes that Numba knows."""
    extends_ours = any(base.__module__.startswith("lpadp.") for base in kind.__mro__)
    return is_users_module(kind.__module__) and not (extends_ours or issubclass(kind, tuple))


def _untracked(recipe: Any) -> Any:
    """cloudpickle opens a class that a process has already by rewriting that class."""
    if recipe is NotImplemented or len(recipe) == 2:
        return recipe
    make, (*description, _identifier, extra), *state = recipe
    return make, (*description, None, extra), *state


def _pickled(value: object, shared: Sequence[object], with_modules: bool, isolated: bool) -> bytes:
    import cloudpickle  # type: ignore[import-untyped,unused-ignore]

    places, registered = {id(each): place for place, each in enumerate(shared)}, []

    def send_by_value(name: str) -> None:
        is_new = name not in cloudpickle.list_registry_pickle_by_value()
        if is_new and str(getattr(sys.modules.get(name), "__file__", "")).endswith(".py"):
            cloudpickle.register_pickle_by_value(sys.modules[name])
            registered.append(sys.modules[name])

    class Packer(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, each: object) -> int | None:
            return places.get(id(each))

        def reducer_override(self, each: Any) -> Any:
            if isinstance(each, type) and isolated and _is_plain_class(each):
                if with_modules:
                    send_by_value(each.__module__)
                return _untracked(super().reducer_override(each))
            if isinstance(each, type) and sys.modules.get(each.__module__) in registered:
                return NotImplemented  # By name: a copy that came back would rewrite the class.
            is_module = isinstance(each, ModuleType)
            if is_module or is_jitted(each) or isinstance(each, _CODE):
                name = each.__name__ if is_module else each.__module__
                if not is_users_module(name):
                    return super().reducer_override(each)
                if with_modules:
                    send_by_value(name)
            if isinstance(each, _CACHED):  # In a model file, it has no name to be found by.
                return _cached, (each.__wrapped__, each.cache_parameters())
            if is_jitted(each):
                return reduce_dispatcher(each, hash(held_values(each)))
            return super().reducer_override(each)

    file = io.BytesIO()
    with _packing:
        try:
            Packer(file).dump(value)
        finally:
            for module in registered:
                cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


def packed(
    value: object, what: str, shared: Sequence[object] = (), isolated: bool = False
) -> bytes:
    """The `shared` objects are only referred to, since the receiver has them already.

    The user's functions go by value, since a worker's own import would lack the numbers that were
    changed here. Where one holds a lock or the like, the worker has to import it. An `isolated`
    copy has classes of its own too, so that no later change to the original reaches it.
    """
    with contextlib.suppress(Exception):
        return _pickled(value, shared, with_modules=True, isolated=isolated)
    try:
        return _pickled(value, shared, with_modules=False, isolated=isolated)
    except Exception as error:
        raise InputError(
            f"{what} cannot be sent to the workers: {error}. Open files, locks and connections "
            "inside the functions that use them"
        ) from error


def unpacked(data: bytes, shared: Sequence[object] = ()) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, place: int) -> object:
            return shared[place]

    return Unpacker(io.BytesIO(data)).load()


@dataclass(frozen=True)
class Parcel:
    """Bytes that are opened once where they arrive, and that travel on only as bytes."""

    data: bytes = field(compare=False, repr=False)
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    _opened: list[Any] = field(default_factory=list, compare=False, repr=False)

    def open(self, shared: Sequence[object] = ()) -> Any:
        with _opening:
            if not self._opened:
                self._opened.append(unpacked(self.data, shared))
        return self._opened[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel, (self.data, self.token)

    def __sizeof__(self) -> int:
        """Dask moves a task to its data, if it knows that the data are large."""
        return len(self.data)
