"""Models, policies and arrays as bytes, for another process of the same user's to open."""

import functools
import io
import pickle
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lpadp.mdp.blame import is_users_module
from lpadp.mdp.errors import InputError
from lpadp.mdp.forking import lock_for_this_process

_opening = lock_for_this_process()
_CACHED: Any = type(functools.cache(len))


def _cached(function: Any, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def packed(value: object, what: str, shared: Sequence[object] = ()) -> bytes:
    """The `shared` objects are only referred to, since the receiver has them already."""
    import cloudpickle  # type: ignore[import-untyped,unused-ignore]

    places = {id(each): place for place, each in enumerate(shared)}

    class Packer(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, each: object) -> int | None:
            return places.get(id(each))

        def reducer_override(self, each: Any) -> Any:
            """A model file's function under `functools.cache` has no name to be found by."""
            if isinstance(each, _CACHED) and is_users_module(each.__module__):
                return _cached, (each.__wrapped__, each.cache_parameters())
            return super().reducer_override(each)

    file = io.BytesIO()
    try:
        Packer(file).dump(value)
    except Exception as error:
        raise InputError(
            f"{what} cannot be sent to the workers: {error}. Open files, locks and connections "
            "inside the functions that use them"
        ) from error
    return file.getvalue()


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
