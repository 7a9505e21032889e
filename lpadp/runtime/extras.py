"""Packages that are installed only with one of our extras."""

import importlib.util
from typing import TYPE_CHECKING, Any

from lpadp.runtime.errors import InputError

if TYPE_CHECKING:
    import pandas


def require_extra(extra: str, module: str | None = None) -> None:
    """Call it before long work, to fail early."""
    if importlib.util.find_spec(module or extra) is None:
        raise InputError(
            f"this needs {extra}; install it with pip install '.[{extra}]' in a clone of lpadp"
        )


def frame_of(columns: dict[str, list[Any]]) -> "pandas.DataFrame":
    require_extra("pandas")
    import pandas

    return pandas.DataFrame(columns)
