"""States as a user writes them: on a command line, or in the rows of a CSV file."""

import contextlib
import math
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from lpadp.formats.numerals import NumberColumn, read_number
from lpadp.formats.sheet import RepeatedColumn, Sheet, read_name
from lpadp.mdp.decisions import state_named
from lpadp.mdp.kinds.sampled import States
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.model import Model
from lpadp.mdp.total_rows import check_last_row, check_unlabelled_sums, labelled_totals
from lpadp.runtime.arrays import FloatArray, IntArray, as_integers
from lpadp.runtime.errors import InputError, suggestion
from lpadp.runtime.files import PathLike, check_size, reading

MAX_BYTES = 64 << 20


def _in_order(pairs: list[tuple[str, str]], names: list[str]) -> list[str]:
    by_folded, levels = {name.casefold(): name for name in names}, dict[str, str]()
    for given, level in pairs:
        if (name := given if given in names else by_folded.get(given.casefold())) is None:
            raise InputError(f"a state has no {given!r}; {suggestion(given, names)}")
        if name in levels:
            raise InputError(f"{name} is given twice")
        levels[name] = level
    if missing := [name for name in names if name not in levels]:
        raise InputError(f"{missing[0]} is missing")
    return [levels[name] for name in names]


def parse_state(model: Model, text: str) -> States:
    """One state (1, d), from a table's state name, "3,0", "(3, 0)" or "q1=3,q2=0"."""
    if isinstance(model, TabularMDP):
        return state_named(model, [text if text in model.numbers_by_name else read_name(text)])
    names, plain = list(model.coordinate_names), text.strip()
    try:
        if "=" in plain:
            pairs = (cell.rpartition("=") for cell in re.split("[,;]", plain) if cell.strip())
            cells = _in_order([(name.strip() or level, level) for name, _, level in pairs], names)
        else:
            cells = re.split(r"\s*[,;]\s*|\s+", plain.strip("()[]").strip().removesuffix(","))
        if len(cells) != len(names):
            shown = ", ".join(names[:12]) + ", …" * (len(names) > 12)
            raise InputError(f"a state has {len(names)} numbers ({shown}), not {len(cells)}")
        return model.as_states([[float(cell) for cell in cells]])
    except ValueError as error:
        problem = error if isinstance(error, InputError) else "each entry must be a number"
        raise InputError(f"state {text!r}: {problem}") from None


def _sheet(path: Path, model: Model) -> Sheet:
    """With a column for each coordinate, or else one of whole states, as `write_policy` gives."""
    names = list(model.coordinate_names)
    try:
        sheet = Sheet(path, [[name] for name in names])
    except InputError as error:
        try:
            sheet = Sheet(path, [names := ["state"]])
        except InputError:
            raise error from None
    if model.horizon is not None and "t" not in map(str.casefold, names):
        try:
            return Sheet(path, [[name] for name in (*names, "t")])
        except RepeatedColumn:
            raise
        except InputError:
            pass
    return sheet


def _numbers(
    sheet: Sheet, columns: dict[str, list[str]], line: Callable[[int], int]
) -> list[FloatArray]:
    marks: set[str] = set()
    read = {name: NumberColumn(marks) for name in columns}
    for name, column in read.items():
        column.extend(columns[name])
    for name, column in read.items():
        if column.first_unreadable is not None:
            row, cell = column.first_unreadable
            raise InputError(f"line {line(row)}: {name} is {cell[:40]!r}, not a number")
        if (doubt := column.settle_thousands(sheet.separator)) is not None:
            cell = columns[name][doubt]
            raise InputError(f"line {line(doubt)}: {name} is {cell!r}, which reads two ways")
    return [column.numbers() for column in read.values()]


def _figures(model: Model, cells: list[str], notes: list[str]) -> FloatArray:
    """A column as `labelled_totals` takes it. Text that is no state goes into the notes."""
    with contextlib.suppress(ValueError):
        return np.array(list(map(float, cells)))

    def figure(cell: str) -> float:
        if not math.isnan(number := read_number(cell)):
            return number
        if isinstance(model, TabularMDP):
            return math.inf if read_name(cell) in model.numbers_by_name else math.nan
        return math.inf if re.search(r"\d", cell) else math.nan

    figures = np.array(list(map({cell: figure(cell) for cell in set(cells)}.__getitem__, cells)))
    for row in np.flatnonzero(np.isnan(figures)).tolist():
        notes[row] += f"\t{cells[row]}"
    return figures


def _state_rows(sheet: Sheet, model: Model, columns: list[list[str]], notes: list[str]) -> IntArray:
    """The rows other than totals."""
    numbers = np.column_stack([_figures(model, cells, notes) for cells in columns])
    totals = labelled_totals(numbers, notes, lambda row: f"line {sheet.line(row)}")
    rows = np.delete(np.arange(len(notes)), totals)

    def stands_apart() -> bool:
        """Below an empty row, or alone in lacking a cell such as a date."""
        *rest, last = (notes[row].split("\t") for row in rows.tolist())
        gaps = [place for place, cell in enumerate(last) if not cell.strip()]
        lacks_a_cell = any(all(cells[place].strip() for cells in rest) for place in gaps)
        return (
            lacks_a_cell
            or sheet.line(rows[-1]) > sheet.line(rows[-2]) + 1 == sheet.line(rows[-3]) + 2
        )

    if not totals:
        check_unlabelled_sums(numbers, notes, lambda row: f"line {sheet.line(row)}")
    if len(notes) - 1 not in totals:
        check_last_row(numbers, stands_apart, lambda: f"line {sheet.line(rows[-1])}")
    return rows


def _read(path: Path, model: Model) -> tuple[States, IntArray | None]:
    sheet, notes = _sheet(path, model), list[str]()
    columns: dict[str, list[str]] = {name: [] for name in sheet.names}
    for batch in sheet.batches(with_notes=True):
        for cells, more in zip([*columns.values(), notes], batch, strict=True):
            cells += more
    if not notes:
        raise InputError("there is no state below the header")
    has_times = len(columns) > 1 and sheet.names[-1] == "t" and "t" not in model.coordinate_names
    kept = _state_rows(sheet, model, list(columns.values())[: len(columns) - has_times], notes)
    if len(kept) < len(notes):
        columns = {name: [cells[row] for row in kept.tolist()] for name, cells in columns.items()}

    def line(row: int) -> int:
        return sheet.line(int(kept[row]))

    times = None
    if has_times:
        times = as_integers(_numbers(sheet, {"t": columns.pop("t")}, line)[0], "t")
        if (stray := (times < 0) | (times >= (model.horizon or 1))).any():
            last = (model.horizon or 1) - 1
            raise InputError(f"line {line(int(stray.argmax()))}: t must be from 0 to {last}")
    if isinstance(model, TabularMDP):
        given: States = np.array(list(map(read_name, columns["state"])), object)
    elif list(columns) == list(model.coordinate_names):
        given = np.column_stack(_numbers(sheet, columns, line))
    else:
        given = np.array(columns["state"], object)

    def converted(rows: States) -> States:
        if isinstance(model, TabularMDP):
            return state_named(model, rows)
        if rows.dtype == object:
            return np.concatenate([parse_state(model, text) for text in rows])
        return model.as_states(rows)

    try:
        return converted(given), times
    except InputError as error:
        first, end, reason = 0, len(given), error
        while end - first > 1:  # Bisect for the first row at fault.
            try:
                converted(given[first : (middle := (first + end) // 2)])
                first = middle
            except InputError:
                end = middle
        try:
            converted(given[first:end])
        except InputError as own:
            reason = own
        raise InputError(f"line {line(first)}: {reason}") from None


def read_states(path: PathLike, model: Model) -> tuple[States, IntArray | None]:
    """A CSV file's states and, if the model has a horizon and the file a column t, their times."""
    with reading(path):
        check_size(path, MAX_BYTES)
        return _read(Path(path), model)
