"""Products, positive parts and tabulated functions, stated exactly by further columns and rows."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import scipy.sparse

from lpadp.lp.description import Description
from lpadp.mdp.arrays import FloatArray
from lpadp.mdp.errors import InputError, TooLargeError

ONE = -1
Form = dict[int, float]
"""A linear expression: the coefficient of each column, and the constant under the key ONE."""
MAX_LEVELS = 1_000
MAX_COLUMNS = 50_000
MAX_REACH = 1e6
"""Past this size, HiGHS's tolerance on a binary column would change a term's value."""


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


class Encoder:
    """A program that grows from the constraints of `base`."""

    def __init__(self, base: Description) -> None:
        self._base = base
        self._lower: list[float] = base.lower.tolist()
        self._upper: list[float] = base.upper.tolist()
        self._integer = [False] * len(base.lower) if base.integer is None else base.integer.tolist()
        self._whole = list(self._integer)
        """Whether a column is integer at every feasible point, declared so or not."""
        self._rows: list[tuple[Form, float, float]] = []
        self._known: dict[object, list[Form]] = {}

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

    def require(self, lower: float, upper: float, *pairs: tuple[float, Form]) -> None:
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

    def _finite_reach(self, form: Form) -> tuple[float, float]:
        low, high = self.reach(form)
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
        key = "positive", frozenset(form.items())
        if key not in self._known:
            self._finite_reach(form)
            part, is_above = {self.column(0, high, self.is_whole(form)): 1.0}, self._binary()
            self.require(0, math.inf, (1, part), (-1, form))
            self.require(-math.inf, 0, (1, part), (-high, is_above))
            self.require(-math.inf, -low, (1, part), (-1, form), (-low, is_above))
            self._known[key] = [part]
        return self._known[key][0]

    def levels(self, form: Form) -> dict[int, Form]:
        """For each value of a form that is always an integer, a form that is 1 there, else 0."""
        shift, rest = round(form.get(ONE, 0.0)), dict(form)
        rest = combined([(1, rest), (-shift, {ONE: 1.0})])
        low, high = self._finite_reach(rest)
        values = range(math.ceil(low - 1e-9), math.floor(high + 1e-9) + 1)
        if len(values) > MAX_LEVELS:
            raise TooLargeError(
                f"a coordinate has {len(values):,} values, and a function of it other than a "
                f"linear or piecewise-linear one allows {MAX_LEVELS:,}"
            )
        key = "levels", frozenset(rest.items())
        if key not in self._known:
            flags = [self._binary() for _ in values] if len(values) > 1 else [{ONE: 1.0}]
            self.require(1, 1, *((1, flag) for flag in flags))
            self.require(0, 0, (-1, rest), *zip(values, flags, strict=True))
            self._known[key] = flags
        return {shift + value: flag for value, flag in zip(values, self._known[key], strict=True)}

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
            self._known[key] = [combined([(math.ceil(low), {ONE: 1.0}), *bits])]
            self.require(0, 0, (1, self._known[key][0]), (-1, {column: 1.0}))
        return self._known[key][0]

    def _switched(self, switch: int, form: Form) -> Form:
        """switch × form, for a column that is 0 or 1 (McCormick 1976)."""
        if switch == ONE:
            return form
        on, rest = {switch: 1.0}, _varying(form)
        plain = form.get(ONE, 0.0) + rest.pop(switch, 0.0)
        key = "switched", switch, frozenset(rest.items())
        if rest and key not in self._known:
            low, high = self._finite_reach(rest)
            product = {self.column(min(low, 0), max(high, 0), self.is_whole(rest)): 1.0}
            self.require(0, math.inf, (1, product), (-low, on))
            self.require(-math.inf, 0, (1, product), (-high, on))
            self.require(-high, math.inf, (1, product), (-1, rest), (-high, on))
            self.require(-math.inf, -low, (1, product), (-1, rest), (-low, on))
            self._known[key] = [product]
        return combined([(plain, on), (1, self._known[key][0] if rest else {})])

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
