"""CSV files as people and spreadsheets save them: the header, the rows and names."""

import csv
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, product
from pathlib import Path
from typing import IO, Any

from lpadp.formats.numerals import read_number
from lpadp.runtime.errors import InputError
from lpadp.runtime.files import check_ordinary

_SEPARATORS = ",;\t|"
_TITLE_LINES = 100
_LONGEST_HEADER = 1 << 16
_BATCH_ROWS = 500
"""Few enough to stay in the cache, and to be freed before the garbage collector wakes."""

_FORMULA = re.compile(r"(?![+-]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?\Z)[=+\-@]")


def written_name(name: str) -> str:
    """A name as a cell, with an apostrophe if a spreadsheet would run it as a formula."""
    return f"'{name}" if _FORMULA.match(name) else name


def read_name(cell: str) -> str:
    """The name in a cell, without the spaces around it or that apostrophe."""
    name = cell.strip()
    return name[1:] if name.startswith("'") and _FORMULA.match(name, 1) else name


def _heading(cell: str) -> str:
    """Makes "Next State", "next-state" and "next_state" one."""
    return re.sub(r"[\W_]", "", cell).casefold()


def _rows(lines: Iterable[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


class RepeatedColumn(InputError):
    pass


class Sheet:
    """A table whose header has one column from each group of names in `wanted`.

    Other columns, lines above the header and empty rows are passed over. Rows count from 0.
    """

    def __init__(self, path: Path, wanted: Sequence[Sequence[str]]) -> None:
        check_ordinary(path)
        self._path = path
        self._header_line, self.separator, header = self._find_header(wanted)
        headings = [_heading(cell) for cell in header]
        self.names: list[str] = []
        """The name that was found from each group."""
        self._places: list[int] = []
        for group in wanted:
            found = [(n, at) for at, h in enumerate(headings) for n in group if _heading(n) == h]
            if len(found) != 1:
                shown = [cell[:40] for cell in header[:12]]
                problem = "more than one column" if found else "no column"
                raise (RepeatedColumn if found else InputError)(
                    f"line {self._header_line}: the header has {problem} named "
                    f"{' or '.join(map(repr, group))}; it has {', '.join(map(repr, shown))}"
                )
            self.names.append(found[0][0])
            self._places.append(found[0][1])
        self._width = len(header)
        self._check_titles()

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
            hint = f"; put quotes around a cell that holds {self.separator!r}" * too_long
            raise InputError(
                f"line {self.line(row)}: the header has {self._width} cells, but this row has "
                f"{len(cells)}, starting with {cells[0][:40]!r}{hint}"
            )
        return (cells + [""] * self._width)[: self._width]

    def line(self, row: int) -> int:
        """The line on which a row, or an unreadable one before it, begins.

        Only an error needs this, so it reads the file again.
        """
        with self._open() as file:
            reader, lines_before = self._reader(file), 0
            try:
                for cells in reader:
                    row -= any(cells)
                    if row < 0:
                        break
                    lines_before = reader.line_num
            except csv.Error:
                pass
        return self._header_line + lines_before + 1
