"""Array types, and the conversion of what users pass."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lpadp.runtime.errors import InputError, require_extra

if TYPE_CHECKING:
    import pandas

IntArray = NDArray[np.int64]
FloatArray = NDArray[np.float64]
BoolArray = NDArray[np.bool_]
# Unsigned, so that kernels skip the test for a negative index.
IndexArray = NDArray[np.uint32]
States = NDArray[Any]
"""(n, d): int64, or float64 where the model's start state is."""


def kernel_ready(array: ArrayLike, dtype: type[np.generic]) -> NDArray[Any]:
    """The one layout that kernels are compiled for; any other would compile them again."""
    return np.require(array, dtype, ["C", "A", "W", "E"])


def as_integers(values: ArrayLike, name: str) -> IntArray:
    """`values` as int64, refusing anything that would be rounded."""
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} must be a rectangular array of integers") from error
    if array.dtype.kind == "f":
        broken = ~(np.abs(array) < np.float64(2**63)) | (array != np.rint(array))
        if broken.any():
            raise InputError(f"{name} must be integers, but one is {array[broken][0]}")
    elif array.dtype.kind not in "iub" or (array.dtype == np.uint64 and (array >> 63).any()):
        raise InputError(f"{name} must be integers, not {np.array2string(array, threshold=6)}")
    return kernel_ready(array, np.int64)


def as_rows(
    values: ArrayLike, name: str, width: int | None = None, *, real: bool = False
) -> NDArray[Any]:
    """A batch of shape (n, width). Shape (n,) is n rows of one entry, or else a single row."""
    array = as_floats(values, name) if real else as_integers(values, name)
    if array.ndim <= 1 and (width in (None, 1) or array.size in (0, width)):
        array = array.reshape(-1, width or 1)
    if array.ndim != 2 or width not in (None, array.shape[1]):
        raise InputError(f"{name} must have shape (n, {width or 'd'}), not {array.shape}")
    return array


def as_points(values: ArrayLike, name: str, width: int | None = None) -> NDArray[Any]:
    """Rows of integers or, if any entry has a fraction, of reals."""
    try:
        return as_rows(values, name, width)
    except InputError:
        return as_rows(values, name, width, real=True)


def as_floats(values: ArrayLike, name: str) -> FloatArray:
    """`values` as finite float64."""
    try:
        array = kernel_ready(values, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error
    if not np.isfinite(array).all():
        raise InputError(f"{name} must be finite, but one is {array[~np.isfinite(array)][0]}")
    return array


def frame_of(columns: dict[str, list[Any]]) -> "pandas.DataFrame":
    require_extra("pandas")
    import pandas

    return pandas.DataFrame(columns)


def scratch(size: int, dtype: type[np.generic] = np.float64) -> NDArray[Any]:
    """Zeros for one thread to write, padded so that no other thread's share a cache line."""
    return np.zeros(size + 32, dtype)[16:-16]


def private_copy(array: NDArray[Any]) -> NDArray[Any]:
    """A copy in `scratch`."""
    copy = scratch(array.size, array.dtype.type).reshape(array.shape)
    copy[...] = array
    return copy
