"""CSV files as people and spreadsheets save them: the header, the rows, names and numbers.

A number may be written as 0.5, 0,5, 50%, 1/2, 1,234.50, $12, (12) or $-.
"""

import contextlib
import csv
import math
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, product
from pathlib import Path
from typing import IO, Any

import numpy as np

from lpadp.runtime.arrays import FloatArray
from lpadp.runtime.errors import InputError
from lpadp.runtime.files import check_ordinary

_SEPARATORS = ",;\t|"
_TITLE_LINES = 100
_LONGEST_HEADER = 1 << 16
_BATCH_ROWS = 500
"""Few enough to stay in the cache, and to be freed before the garbage collector wakes."""

_FORMULA = re.compile(r"(?![+-]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?\Z)[=+\-@]")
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


def written_name(name: str) -> str:
    """A name as a cell, with an apostrophe if a spreadsheet would run it as a formula."""
    return f"'{name}" if _FORMULA.match(name) else name


def read_name(cell: str) -> str:
    """The name in a cell, without the spaces around it or that apostrophe."""
    name = cell.strip()
    return name[1:] if name.startswith("'") and _FORMULA.match(name, 1) else name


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


def _heading(cell: str) -> str:
    """Makes "Next State", "next-state" and "next_state" one."""
    return re.sub(r"[\W_]", "", cell).casefold()


def _rows(lines: Iterable[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


class Sheet:
    """A table whose header has one column from each group of names in `wanted`.

    Other columns, lines above the header and empty rows are passed over. Rows count from 0.
    """

    def __init__(self, path: Path, wanted: Sequence[Sequence[str]]) -> None:
        check_ordinary(path)
        self._path = path
        self._header_line, self.separator, self._header = self._find_header(wanted)
        self._width = len(self._header)
        self.names: list[str] = []
        """The name that was found from each group."""
        self._places: list[int] = []
        for group in wanted:
            self.add_column(group)
        self._check_titles()

    def add_column(self, group: Sequence[str], is_optional: bool = False) -> None:
        """Read also the one column that has one of these names."""
        headings = enumerate(map(_heading, self._header))
        found = [(name, at) for at, each in headings for name in group if _heading(name) == each]
        if len(found) == 1:
            self.names.append(found[0][0])
            self._places.append(found[0][1])
        elif found or not is_optional:
            shown = [cell[:40] for cell in self._header[:12]]
            problem = "more than one column" if found else "no column"
            raise InputError(
                f"line {self._header_line}: the header has {problem} named "
                f"{' or '.join(map(repr, group))}; it has {', '.join(map(repr, shown))}"
            )

    def _check_titles(self) -> None:
        """Sorting a sheet can move its header down, and the rows above it must not be lost."""
        with self._open() as file:
            for number in range(1, self._header_line):
                row = next(csv.reader([file.readline(_LONGEST_HEADER)], delimiter=self.separator))
                cells = [row[at].strip() if at < len(row) else "" for at in self._places]
                if all(cells) and not all(math.isnan(read_number(cell)) for cell in cells):
                    raise InputError(
                        f"line {number} looks like a row of the table, but is above the header "
                        f"in line {self._header_line}; move the header up"
                    )

    def _open(self) -> IO[str]:
        return open(self._path, encoding="utf-8-sig", newline="")

    def _find_header(self, wanted: Sequence[Sequence[str]]) -> tuple[int, str, list[str]]:
        """The header's last line, and the separator, that give the most of the wanted columns."""
        groups = [set(map(_heading, group)) for group in wanted]
        most, best = min(len(groups) - 1, 1), None
        with self._open() as file:
            lines = [file.readline(_LONGEST_HEADER) for _ in range(_TITLE_LINES)]
        if not any(map(str.strip, lines)):
            raise InputError("the file is empty")
        for above, separator in product(range(_TITLE_LINES), _SEPARATORS):
            # A heading that is wrapped in its cell goes on in the next line.
            reader = _rows(lines[above:], separator)
            try:
                cells = next(reader)
            except csv.Error:
                continue
            headings = set(map(_heading, cells))
            count = sum(not group.isdisjoint(headings) for group in groups)
            if count > most:
                most, best = count, (above + reader.line_num, separator, cells)
            if count == len(groups):
                break
        if best is None:
            columns = ", ".join(" or ".join(group) for group in wanted)
            raise InputError(
                f"none of the first {_TITLE_LINES} lines is a header with the columns {columns}, "
                "separated by commas, semicolons or tabs"
            )
        return best

    def _reader(self, file: IO[str]) -> Any:
        for _ in range(self._header_line):
            file.readline(_LONGEST_HEADER)
        return _rows(file, self.separator)

    def batches(self, with_notes: bool = False) -> Iterator[list[list[str]]]:
        """The cells of the wanted columns, for some rows at a time.

        `with_notes` adds a last column, of each row's other cells joined by tabs.
        """
        others = [place for place in range(self._width) if place not in self._places]
        with self._open() as file:
            rows, first = filter(any, self._reader(file)), 0
            while True:
                try:
                    batch = list(islice(rows, _BATCH_ROWS))
                except csv.Error as error:
                    line = self.line(first + _BATCH_ROWS)
                    raise InputError(
                        f"line {line}: a quotation mark is out of place or never closed ({error})"
                    ) from None
                if not batch:
                    return
                if set(map(len, batch)) != {self._width}:
                    batch = [self._fitted(row, at) for at, row in enumerate(batch, first)]
                cells = list(chain.from_iterable(batch))
                columns = [cells[place :: self._width] for place in self._places]
                if with_notes:
                    spare = [cells[place :: self._width] for place in others] or [[""] * len(batch)]
                    columns.append(list(map("\t".join, zip(*spare, strict=True))))
                yield columns
                first += len(batch)

    def _fitted(self, cells: list[str], row: int) -> list[str]:
        """A row made as wide as the header, where that changes no wanted cell."""
        needed = max(self._places) + 1
        # A stray separator moves cells into the spare columns, where it would go unseen.
        too_long = len(cells) > self._width and (needed < self._width or any(cells[needed:]))
        if too_long or len(cells) < needed:
            hint = f"; put quotes around a cell that holds {self.separator!r}" if too_long else ""
            raise InputError(
                f"line {self.line(row)}: the header has {self._width} cells, but this row has "
                f"{len(cells)}, starting with {cells[0][:40]!r}{hint}"
            )
        return (cells + [""] * self._width)[: self._width]

    def line(self, row: int) -> int:
        """The line on which a row, or an unreadable one before it, begins.

        Only an error needs this, so it reads the file again.
        """
        with self._open() as file, contextlib.suppress(csv.Error):
            reader, lines_before = self._reader(file), 0
            for cells in reader:
                if (row := row - any(cells)) < 0:
                    break
                lines_before = reader.line_num
        return self._header_line + lines_before + 1
