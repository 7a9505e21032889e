"""A smaller copy of a model whose states are too many to list."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from lpadp.exact.faces import Faces, hull
from lpadp.mdp import enumeration
from lpadp.mdp.box import UNBOUNDED, Box
from lpadp.mdp.kinds.truncated import truncated
from lpadp.mdp.model import Model
from lpadp.runtime.arrays import IntArray
from lpadp.runtime.errors import TooLargeError, whole_number

WHOLE_STATES = 1_000_000
COPY_STATES = 100_000
PYTHON_STATES = 30_000
"""The defaults: the most states of the model itself, of a copy, and of plain Python functions."""
_TIMES = 10
"""Under a horizon, states × times may be this many times the limit on states."""


@dataclass(frozen=True)
class Copy:
    model: Model
    description: str | None = None
    """None for the model itself."""
    is_truncated: bool = False
    """Whether its states are the model's own, so that a solution carries over."""


def fits(model: Model, limit: int) -> bool:
    """Whether there are at most `limit` states, and not too many times that over a horizon."""
    return enumeration.fits(model, limit, _TIMES * limit)


def _around_start(model: Model, reach: int | IntArray) -> Box:
    lower, upper = model.start - reach, model.start + reach
    if model.box is None:
        return Box(lower, upper)
    return Box(np.maximum(lower, model.box.lower), np.minimum(upper, model.box.upper))


def _truncated(model: Model, limit: int) -> Copy | None:
    """The model within about the widest box around the start that has at most `limit` states."""
    best, reach, spacing = None, 1, np.ones(model.dimension, np.int64)
    if model.box is None:
        spacing = np.maximum(Faces(model, hull(model, {})).spacing, 1)
    else:
        too_far = bisect_right(
            range(limit), float(limit), key=lambda r: _around_start(model, r).size
        )
        reach = too_far - 1
    while 0 < reach < UNBOUNDED // 4 // spacing.max():
        box = _around_start(model, reach * spacing)
        if not fits(smaller := truncated(model, box), limit):
            break
        ends = (model.state_name(end) for end in (box.lower, box.upper))
        best = Copy(smaller, "its states kept from {} to {}".format(*ends), is_truncated=True)
        reach += 1 + reach // 2
    return best


def listable_copy(model: Model, max_states: int | None) -> Copy:
    """The model itself if its states can be listed, or else a smaller copy."""
    whole = WHOLE_STATES if model.is_compiled else PYTHON_STATES
    small = COPY_STATES if model.is_compiled else PYTHON_STATES
    if max_states is not None:
        whole = small = whole_number("max_states", max_states)
    # A table is listed already, and a range of its state numbers would mean nothing.
    if model.is_numbered or fits(model, whole):
        return Copy(model)
    each_time = max(min(small, _TIMES * small // (model.horizon or 1)), 1)
    if (own := model.smaller_copy(each_time)) is not None:
        if fits((copy := Copy(*own)).model, small):
            return copy
    elif (cut := _truncated(model, each_time)) is not None:
        return cut
    raise TooLargeError(
        f"even the smallest copy of {model.name} has more than {each_time:,} states; "
        "allow more with max_states, or validate the method on a smaller model"
    )
