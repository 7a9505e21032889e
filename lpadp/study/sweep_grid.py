"""The values that a sweep gives its keys."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

from lpadp.formats.changes import Number, as_number, is_number
from lpadp.mdp.errors import InputError, TooLargeError

MAX_POINTS = 10_000

# With no leading zero, so that 0,05 and 1,000 are not taken for two numbers.
_NUMERAL = re.compile(r"[+-]?((0|[1-9]\d{0,30})(\.\d{0,30})?|\.\d{1,30})([eE][+-]?\d\d?)?", re.A)
_FORMS = "write a list such as 4,9,19 or a range such as 0.1:0.5:0.1, with decimal points"


def _exact(key: str, text: str) -> int | Fraction:
    if not _NUMERAL.fullmatch(text := text.strip()):
        raise InputError(f"{key}: {text[:40]!r} is not a number; {_FORMS}")
    return int(text) if text.lstrip("+-").isdigit() else Fraction(text)


def _parsed(key: str, text: str) -> Iterable[int | Fraction]:
    """Fractions make 0.1:0.3:0.1 end at 0.3, and at the very float that "0.3" gives."""
    if ":" not in text:
        return [_exact(key, each) for each in text.split(",")]
    first, last, *steps = (_exact(key, each) for each in text.split(":"))
    if len(steps) > 1 or not (steps or first.denominator == last.denominator == 1):
        raise InputError(f"{key}: a range is FIRST:LAST:STEP, such as 0.1:0.5:0.1")
    step = steps[0] if steps else 1
    if step == 0 or (last - first) * step < 0:
        raise InputError(f"{key}: the step of {text} does not lead from its first to its last")
    if 0 < (last - first) / step < 1:
        raise InputError(f"{key}: the step of {text} is too long; a range is FIRST:LAST:STEP")
    return (first + count * step for count in range((last - first) // step + 1))


def _values(key: str, given: Any) -> list[Number]:
    if isinstance(given, str):
        given = _parsed(key, given)
    elif is_number(given) or not isinstance(given, Iterable):
        given = [given]
    values = [as_number(key, value) for value in itertools.islice(given, MAX_POINTS + 1)]
    if not values:
        raise InputError(f"{key} has no values")
    if len(values) > MAX_POINTS:
        raise TooLargeError(f"{key} has more values than the limit of {MAX_POINTS:,} points")
    value, count = Counter(values).most_common(1)[0]
    if count > 1:
        raise InputError(f"{key} has the value {value} more than once; {_FORMS}")
    return values


def grid(vary: Mapping[str, Any]) -> list[dict[str, Number]]:
    """Every combination of the keys' values. The last key changes fastest."""
    if not isinstance(vary, Mapping) or not vary:
        raise InputError("give the values to try as a dict by key, such as {'penalty': [4, 9]}")
    axes = {key: _values(key, given) for key, given in vary.items()}
    if (count := math.prod(map(len, axes.values()))) > MAX_POINTS:
        raise TooLargeError(f"the grid has {count:,} points, and the limit is {MAX_POINTS:,}")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
