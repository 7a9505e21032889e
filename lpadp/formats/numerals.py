"""Numbers as spreadsheets write them: 0.5, 0,5, 50%, 1/2, 1,234.50, $12, (12) or $-."""

import math
import re
from array import array

import numpy as np

from lpadp.runtime.arrays import FloatArray

_OTHER = {".": ",", ",": "."}
_UNSURE = {
    mark: re.compile(rf"(?<![\d.,])[1-9]\d{{0,2}}[{mark}]\d{{3}}(?![\d.,eE])") for mark in _OTHER
}
"""As in 1,234, where the mark may be decimal or may group thousands."""
_SURELY_DECIMAL = {
    mark: re.compile(
        rf"[{mark}](?:(?:\d\d?|\d{{4,}})(?![\d.,])|\d+[eE])"
        rf"|(?:(?<![\d.,])0|\d{{4}}|[{other}]\d{{3}})[{mark}]\d"
    )
    for mark, other in _OTHER.items()
}
_SURELY_GROUPING = {mark: re.compile(rf"[{mark}]\d{{3}}[{mark}]\d{{3}}") for mark in _OTHER}
_GROUPED = re.compile(r"([+-]?[1-9]\d{0,2})((?P<mark>[.,'’\s])\d{3}(?:(?P=mark)\d{3})*)([.,]\d*)?")
_CURRENCY = re.compile(r"^([+-]?)\s*[$€£¥]\s*|\s*[$€£¥]$")


def _plain(text: str) -> float:
    grouped = _GROUPED.fullmatch(text)
    if grouped and not any(unsure.fullmatch(text.lstrip("+-")) for unsure in _UNSURE.values()):
        head, groups, mark, fraction = grouped.groups("")
        if not fraction.startswith(mark):
            text = head + groups.replace(mark, "") + fraction
    return float(text.replace(",", "."))


def read_number(cell: str) -> float:
    """The number in a cell, or NaN."""
    signed = cell.strip().replace("−", "-")
    text, factor = _CURRENCY.sub(r"\1", signed), 1.0
    if text == "-" != signed:  # How the accounting format shows 0.
        return 0.0
    if text.startswith("(") and text.endswith(")") and "-" not in text:
        text, factor = _CURRENCY.sub(r"\1", text[1:-1]), -1.0
    numerator, slash, denominator = text.partition("/")
    try:
        if slash:
            return factor * int(numerator) / int(denominator)
        if text.endswith("%"):
            return factor * _plain(text[:-1].rstrip()) / 100
        return factor * _plain(text)
    except (ValueError, ArithmeticError):
        return math.nan


def reads_two_ways(cell: str) -> bool:
    """Whether its one mark may be decimal or may group thousands."""
    return any(unsure.search(cell) for unsure in _UNSURE.values())


class NumberColumn:
    """Collects a column's numbers, and what they show of the file's decimal mark."""

    def __init__(self, decimal_marks: set[str]) -> None:
        self._numbers = array("d")
        self._decimal_marks = decimal_marks
        """Those that are surely decimal somewhere in the file. Its columns share the set."""
        self._unsure = {mark: array("q") for mark in _OTHER}
        self.first_unreadable: tuple[int, str] | None = None
        """The row and text of the first cell that holds no number, which is read as NaN."""

    def extend(self, cells: list[str]) -> None:
        first, text = len(self._numbers), "\n".join(cells)
        for mark, rows in self._unsure.items():
            if mark in self._decimal_marks or mark not in text:
                continue
            if _SURELY_DECIMAL[mark].search(text):
                self._decimal_marks.add(mark)
            else:
                if _SURELY_GROUPING[mark].search(text):
                    self._decimal_marks.add(_OTHER[mark])
                unsure = _UNSURE[mark].search
                rows.extend(row for row, cell in enumerate(cells, first) if unsure(cell))
        plain = [cell.replace(",", ".") for cell in cells] if "," in text else cells
        try:
            numbers = list(map(float, plain))
        except ValueError:
            numbers = list(map(read_number, cells))
        self._numbers.fromlist(numbers)
        if self.first_unreadable is None and math.isnan(sum(numbers)):
            broken = (at for at, number in enumerate(numbers) if math.isnan(number))
            self.first_unreadable = next(((first + at, cells[at]) for at in broken), None)

    def numbers(self) -> FloatArray:
        """With a lone mark taken as decimal."""
        return np.frombuffer(self._numbers)

    def settle_thousands(self, separator: str) -> int | None:
        """Read 1,234 by the rest of the file. Return a row that this leaves in doubt, if any."""
        # Spreadsheets separate by semicolons where the decimal mark is a comma.
        marks = self._decimal_marks or (set() if separator == ";" else {"."})
        for mark, rows in self._unsure.items():
            if rows and mark not in marks:
                if _OTHER[mark] not in self._decimal_marks:
                    return rows[0]
                self.numbers()[rows] = np.round(self.numbers()[rows] * 1000, 6)
        return None
