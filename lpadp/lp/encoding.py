"""Products, positive parts and tabulated functions, stated exactly by further columns and rows."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from lpadp.lp.description import Description
from lpadp.lp.highs import LinearProgram
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import InputError, TooLargeError

ONE = -1
Form = dict[int, float]
"""A linear expression: the coefficient of each column, and the constant under the key ONE."""
MAX_LEVELS = 1_000
_FEW_LEVELS = 100
"""Up to here a positive part has a flag for each level, which gives a tighter relaxation."""
MAX_COLUMNS = 50_000
MAX_REACH = 1e6
"""Past this size, HiGHS's tolerance on a binary column would change a term's value."""
_PLAIN_SPREAD = 1e3
"""Coefficients within this factor of 1, or of each other, can share a row as they are."""


def combined(pairs: Iterable[tuple[float, Form]]) -> Form:
    """Σ factor × form."""
    total: Form = {}
    for factor, form in pairs:
        for column, coefficient in form.items():
            total[column] = total.get(column, 0.0) + factor * coefficient
    return {column: coefficient for column, coefficient in total.items() if coefficient}


def is_constant(form: Form) -> bool:
    return form.keys() <= {ONE}


def _varying(form: Form) -> Form:
    return {column: coefficient for column, coefficient in form.items() if column != ONE}


def _unit(form: Form) -> float:
    """What to divide a form by before it goes into a row. A power of 2 adds no rounding."""
    sizes = [abs(coefficient) for coefficient in _varying(form).values()]
    unit = min(max(1.0, min(sizes)), max(sizes))
    return 1.0 if 1 / _PLAIN_SPREAD < unit < _PLAIN_SPREAD else 2.0 ** math.floor(math.log2(unit))


def _by_size(form: Form) -> list[Form]:
    """The form as a sum of forms, each with coefficients of a like size."""
    parts = []
    while form:
        least = max(map(abs, form.values())) / _PLAIN_SPREAD
        parts.append({column: each for column, each in form.items() if abs(each) >= least})
        form = {column: each for column, each in form.items() if abs(each) < least}
    return parts


class Encoder:
    """A program that grows from the constraints of `base`."""

    def __init__(self, base: Description) -> None:
        self._base = base
        self._lower: list[float] = base.lower.tolist()
        self._upper: list[float] = base.upper.tolist()
        self._integer: list[bool] = base.is_integer.tolist()
        self._whole = list(self._integer)
        """Whether a column is integer at every feasible point, declared so or not."""
        self._rows: list[tuple[Form, float, float]] = []
        self._known: dict[object, Form] = {}
        self._levels: dict[object, list[tuple[int, Form]]] = {}
        self._groups: dict[int, list[int]] = {}
        self._definitions: list[tuple[slice, IntArray, FloatArray, Callable[..., Any]]] = []
        self._relaxation: LinearProgram | None = None

    def column(self, lower: float, upper: float, whole: bool, integer: bool = False) -> int:
        if len(self._lower) >= len(self._base.lower) + MAX_COLUMNS:
            raise TooLargeError(f"it takes more than {MAX_COLUMNS:,} extra variables")
        self._lower.append(lower)
        self._upper.append(upper)
        self._whole.append(whole)
        self._integer.append(integer)
        return len(self._lower) - 1

    def _binary(self) -> Form:
        return {self.column(0, 1, True, True): 1.0}

    def _define(self, count: int, form: Form, rule: Callable[[float, FloatArray], Any]) -> None:
        """The last `count` columns equal rule(the form's value, all values)."""
        columns = slice(len(self._lower) - count, len(self._lower))
        terms = np.array(list(form), np.int64), np.array(list(form.values()))
        self._definitions.append((columns, *terms, rule))

    def complete(self, values: FloatArray) -> FloatArray:
        """The point with every column that was added here set from the user's own."""
        point = np.append(values, 1.0)
        for columns, terms, coefficients, rule in self._definitions:
            point[columns] = rule(coefficients @ point[terms], point)
        return point[:-1]

    def integer_copy(self, form: Form) -> int:
        """A column that equals the form."""
        column = self.column(*self.reach(form), True, True)
        self._require(0, 0, (1, {column: 1.0}), (-1, form))
        self._define(1, form, lambda value, point: np.rint(value))
        return column

    def _require(self, lower: float, upper: float, *pairs: tuple[float, Form]) -> None:
        form = combined(pairs)
        constant = form.pop(ONE, 0.0)
        self._rows.append((form, lower - constant, upper - constant))

    def reach(self, form: Form) -> tuple[float, float]:
        """Limits on the form's value, from the bounds of its columns."""
        low = high = form.get(ONE, 0.0)
        for column, coefficient in _varying(form).items():
            ends = coefficient * self._lower[column], coefficient * self._upper[column]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def _tight_reach(self, form: Form) -> tuple[float, float]:
        """For a form in the user's own columns, the constraints may give closer limits."""
        base, (low, high) = self._base, self.reach(form)
        if len(_varying(form)) < 2 or max(form) >= len(base.lower):
            return low, high
        if self._relaxation is None:
            self._relaxation = base.relaxation()
        row, least = self.matrix([form]).toarray()[0], []
        for sign in (1, -1):
            self._relaxation.set_objective(sign * row[: len(base.lower)])
            found = self._relaxation.solve()
            least.append(found.objective - 1e-6 if found.status == "optimal" else -math.inf)
        return max(low, row[-1] + least[0]), min(high, row[-1] - least[1])

    def _finite_reach(self, form: Form, tight: bool = False) -> tuple[float, float]:
        low, high = self._tight_reach(form) if tight else self.reach(form)
        if not max(-low, high) <= MAX_REACH:
            raise InputError(
                f"a nonlinear term acts on a value from {low:g} to {high:g}; give the variables "
                f"bounds that keep it within ±{MAX_REACH:g}"
            )
        return low, high

    def is_whole(self, form: Form) -> bool:
        return all(
            coefficient % 1 == 0 and (column == ONE or self._whole[column])
            for column, coefficient in form.items()
        )

    def positive_part(self, form: Form) -> Form:
        """max(form, 0)."""
        low, high = self.reach(form)
        if low >= 0 or high <= 0:
            return form if low >= 0 else {}
        if self._group_of(form) or (self.is_whole(_varying(form)) and high - low < _FEW_LEVELS):
            levels, constant = self.levels(_varying(form)), form.get(ONE, 0.0)
            return combined((max(constant + level, 0), flag) for level, flag in levels)
        if (unit := _unit(form)) != 1:
            return combined([(unit, self.positive_part(combined([(1 / unit, form)])))])
        key = "positive", frozenset(form.items())
        if key not in self._known and form[max(form)] < 0:
            # A form and its negative share one binary. The part still gets a column of its own,
            # since a large cost on a difference would lose precision.
            below = self.positive_part(combined([(-1, form)]))
            self._known[key] = part = {self.column(0, high, self.is_whole(form)): 1.0}
            self._require(0, 0, (1, part), (-1, form), (-1, below))
            self._define(1, form, lambda value, point: max(value, 0))
        elif key not in self._known:
            self._finite_reach(form)
            part, is_above = {self.column(0, high, self.is_whole(form)): 1.0}, self._binary()
            self._require(0, math.inf, (1, part), (-1, form))
            self._require(-math.inf, 0, (1, part), (-high, is_above))
            self._require(-math.inf, -low, (1, part), (-1, form), (-low, is_above))
            self._define(2, form, lambda value, point: (max(value, 0), value > 0))
            self._known[key] = part
        return self._known[key]

    def levels(self, form: Form) -> list[tuple[float, Form]]:
        """The values of a form that is always an integer, each with a flag that is 1 there.

        Exactly one flag is 1. Functions of the same form, and functions of those, share flags.
        """
        constant, rest = form.get(ONE, 0.0), _varying(form)
        if not rest:
            return [(constant, {ONE: 1.0})]
        if group := self._group_of(rest):
            return [(constant + rest.get(flag, 0.0), {flag: 1.0}) for flag in group]
        shift, sign = round(constant), math.copysign(1, rest[max(rest)])
        rest = combined([(sign, form), (-sign * shift, {ONE: 1.0})])
        key = frozenset(rest.items())
        if key not in self._levels:
            self._levels[key] = self._new_levels(rest)
        return [(shift + sign * value, flag) for value, flag in self._levels[key]]

    def _new_levels(self, form: Form) -> list[tuple[int, Form]]:
        low, high = self._finite_reach(form, tight=True)
        values = np.arange(math.ceil(low - 1e-9), math.floor(high + 1e-9) + 1)
        if len(values) > MAX_LEVELS:
            raise TooLargeError(
                f"a coordinate has {len(values):,} values, and a function of it other than a "
                f"linear or piecewise-linear one allows {MAX_LEVELS:,}"
            )
        pairs = [(value, self._binary()) for value in values.tolist()]
        self._require(1, 1, *((1, flag) for _, flag in pairs))
        self._require(0, 0, (-1, form), *pairs)
        self._define(len(pairs), form, lambda value, point: values == round(value))
        group = [max(flag) for _, flag in pairs]
        self._groups |= dict.fromkeys(group, group)
        return pairs

    def _group_of(self, form: Form) -> list[int]:
        """The flags of one call of `levels`, if the form is made of those alone."""
        group = self._groups.get(max(form), [])
        return group if all(self._groups.get(flag) is group for flag in _varying(form)) else []

    def product(self, left: Form, right: Form) -> Form:
        """One of the two must be constant, or made of integer columns."""
        if is_constant(left) or is_constant(right):
            fixed, other = (left, right) if is_constant(left) else (right, left)
            return combined([(fixed.get(ONE, 0.0), other)])
        if self._digit_count(right) < self._digit_count(left):
            left, right = right, left
        if not all(self._whole[column] for column in _varying(left)):
            raise InputError("in a product of variables, one side must be of integer variables")
        digits = combined((factor, self._digits(column)) for column, factor in left.items())
        return combined((factor, self._switched(digit, right)) for digit, factor in digits.items())

    def _digit_count(self, form: Form) -> float:
        return sum(
            math.log2(1 + self._upper[column] - self._lower[column])
            if self._whole[column]
            else math.inf
            for column in _varying(form)
        )

    def _digits(self, column: int) -> Form:
        """A whole column as a form in columns that are 0 or 1."""
        if column == ONE or 0 <= self._lower[column] <= self._upper[column] <= 1:
            return {column: 1.0}
        key = "digits", column
        if key not in self._known:
            low, high = self._finite_reach({column: 1.0})
            places = range(int(high - math.ceil(low)).bit_length())
            bits = [(2.0**place, self._binary()) for place in places]
            self._define(
                len(bits),
                {column: 1.0, ONE: -math.ceil(low)},
                lambda value, point: [round(value) >> place & 1 for place in places],
            )
            self._known[key] = combined([(math.ceil(low), {ONE: 1.0}), *bits])
            self._require(0, 0, (1, self._known[key]), (-1, {column: 1.0}))
        return self._known[key]

    def _switched(self, switch: int, form: Form) -> Form:
        """switch × form, for a column that is 0 or 1 (McCormick 1976)."""
        if switch == ONE:
            return form
        on, rest = {switch: 1.0}, _varying(form)
        plain = form.get(ONE, 0.0) + rest.pop(switch, 0.0)
        parts = [(_unit(part), part) for part in _by_size(rest)]
        products = [(u, self._mccormick(switch, combined([(1 / u, part)]))) for u, part in parts]
        return combined([(plain, on), *products])

    def _mccormick(self, switch: int, form: Form) -> Form:
        on, key = {switch: 1.0}, ("switched", switch, frozenset(form.items()))
        if key not in self._known:
            low, high = self._finite_reach(form)
            product = {self.column(min(low, 0), max(high, 0), self.is_whole(form)): 1.0}
            self._require(0, math.inf, (1, product), (-low, on))
            self._require(-math.inf, 0, (1, product), (-high, on))
            self._require(-high, math.inf, (1, product), (-1, form), (-high, on))
            self._require(-math.inf, -low, (1, product), (-1, form), (-low, on))
            self._define(1, form, lambda value, point: value * point[switch])
            self._known[key] = product
        return self._known[key]

    def matrix(self, forms: Sequence[Form]) -> scipy.sparse.csr_array:
        """A row for each form. The last column holds the constants."""
        width = len(self._lower) + 1
        columns = np.array([column for form in forms for column in form], np.int64) % width
        entries = np.array([entry for form in forms for entry in form.values()], np.float64)
        starts = np.cumsum([0, *map(len, forms)])
        return scipy.sparse.csr_array((entries, columns, starts), shape=(len(forms), width))

    def description(self) -> Description:
        """All the constraints, with an objective of 0 to be maximised."""
        base, count = self._base, len(self._lower)
        parts = base.matrix.data, base.matrix.indices, base.matrix.indptr
        old = scipy.sparse.csr_array(parts, shape=(len(base.row_lower), count))
        new = self.matrix([form for form, _, _ in self._rows])[:, :-1]
        limits: FloatArray = np.reshape([row[1:] for row in self._rows], (-1, 2))
        return Description(
            objective=np.zeros(count),
            matrix=scipy.sparse.vstack([old, new], format="csr"),
            row_lower=np.concatenate([base.row_lower, limits[:, 0]]),
            row_upper=np.concatenate([base.row_upper, limits[:, 1]]),
            lower=np.array(self._lower, np.float64),
            upper=np.array(self._upper, np.float64),
            maximise=True,
            integer=np.array(self._integer, np.bool_),
        )
