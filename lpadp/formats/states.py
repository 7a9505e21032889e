"""States as a user gives them: by name, on a command line, in a data frame or in a CSV file.

A spreadsheet adds rows that are no states, such as a total. They are passed over or refused.
"""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lpadp.formats.sheet import NumberColumn, Sheet, read_name, read_number
from lpadp.mdp.model import Model
from lpadp.runtime.arrays import FloatArray, IntArray, States, as_integers
from lpadp.runtime.errors import InputError, suggestion
from lpadp.runtime.files import PathLike, check_size, reading

MAX_BYTES = 64 << 20

_SUMS = (
    *("total", "totals", "subtotal", "sub-total", "grand total", "sum", "σ", "all"),
    *("tot", "overall", "combined", "insgesamt", "итого", "всего", "razem", "toplam", "总计"),
    *("summe", "gesamt", "gesamtsumme", "ergebnis", "gesamtergebnis", "total général", "somme"),
    *("total general", "suma", "soma", "totale", "somma", "totaal", "summa", "合计", "合計"),
)
_STATISTICS = (
    *("average", "avg", "mean", "median", "min", "minimum", "max", "maximum", "count"),
    *("mittelwert", "durchschnitt", "moyenne", "promedio", "media", "média"),
)
_SUM = "|".join(_SUMS)
_SUM_LABEL = re.compile(rf"\b({_SUM})\b", re.IGNORECASE)
_BARE_SUM = re.compile(
    rf"(^|\t)[^\w\t]*(?!all|overall|combined)({_SUM})[^\w\t]*(\t|$)", re.IGNORECASE
)
_MOST_STATISTICS = 8


def _labelled_rows(notes: Sequence[str]) -> list[int]:
    text = "\n".join(notes).lower()
    words = [word for word in (*_SUMS, *_STATISTICS) if word in text]  # Far quicker than a pattern.
    label = re.compile(rf"\b({'|'.join(words)})\b", re.IGNORECASE)
    return [row for row, note in enumerate(notes) if label.search(note)] if words else []


def _adds_up(row: FloatArray, sums: FloatArray) -> bool:
    """In each cell that is filled, but for the rounding of the fractions that a sheet shows."""
    filled = ~np.isnan(row)
    is_whole = np.array_equal(row, row.round(), equal_nan=True)
    close = np.isclose(sums, row, 0 if is_whole else 1e-3, 1e-9) & np.isfinite(row)
    return bool(close[filled].all())


def _is_statistic(row: FloatArray, rest: FloatArray) -> bool:
    if len(rest) < 2 or not np.isfinite(rest).all():
        return False
    figures = [each(rest, axis=0) for each in (np.mean, np.median, np.min, np.max)]
    return any(not (np.abs(row - each) > 0.5).any() for each in (*figures, len(rest)))


def _refusal(place: str, what: str, otherwise: str) -> InputError:
    return InputError(f"{place}: this row {what}; delete it or, if it is a state, {otherwise}")


def _labelled_totals(
    numbers: FloatArray, notes: Sequence[str], place: Callable[[int], str]
) -> list[int]:
    """The rows that are called totals and add up. Any other summary with a label is an error.

    `numbers` (n, d) is NaN in a cell that holds no part of a state, and infinite in one that holds
    a state's name. `notes` has each row's other cells, joined by tabs.
    """
    if not (rows := _labelled_rows(notes)):
        return []
    finite = np.where(np.isfinite(numbers), numbers, 0.0)
    above = finite.cumsum(axis=0) - finite
    totals: list[int] = []
    totalled = np.zeros(numbers.shape[1])
    for row in filter(lambda row: _SUM_LABEL.search(notes[row]), rows):
        is_bare = _BARE_SUM.search(notes[row])
        group_start = totals[-1] + 1 if totals else 0
        sums = []
        if row - len(totals) > (0 if is_bare else 1):  # Of all the states above.
            sums.append(above[row] - totalled)
        if row - group_start > (0 if totals else 1):  # Of those since the last total.
            sums.append(above[row] - above[group_start])
        if row == 0 and len(finite) > 2:  # Of all below.
            sums.append(finite[1:].sum(axis=0))
        has_figures = is_bare or not np.isnan(numbers[row]).all()
        if has_figures and any(_adds_up(numbers[row], each) for each in sums):
            totals.append(row)
            totalled += finite[row]
        elif is_bare:
            raise _refusal(place(row), "is labelled as a total", "change its label")
    for row in np.setdiff1d(rows, totals)[-_MOST_STATISTICS:].tolist():
        is_at_foot = len(notes) - row == len(rows) - rows.index(row)
        rest = np.delete(numbers, [*totals, *range(row, len(notes))], axis=0)
        if is_at_foot and _is_statistic(numbers[row], rest):
            raise _refusal(
                place(row), "is labelled as a summary of those above", "change its label"
            )
    return totals


def _check_unlabelled_sums(
    numbers: FloatArray, notes: Sequence[str], place: Callable[[int], str]
) -> None:
    """Refuse a sum of all the rows above it, if it is the first to lack a cell such as a date."""
    full = set(range(notes[0].count("\t") + 1))
    for row, note in enumerate(notes):
        gaps = {column for column, cell in enumerate(note.split("\t")) if not cell.strip()}
        if gaps & full:
            if row > 1 and numbers[row].any() and _adds_up(numbers[row], numbers[:row].sum(axis=0)):
                raise _refusal(place(row), "is the total of those above", "give it a label")
            if not (full := full - gaps):
                return


def _check_last_row(
    numbers: FloatArray, stands_apart: Callable[[], bool], place: Callable[[int], str]
) -> None:
    """Refuse a sum or a mean with no label. Small states add up by chance, as 1, 2, 3 do."""
    if len(numbers) < 3 or not np.isfinite(numbers).all():
        return
    rest, last = numbers[:-1], numbers[-1]
    if _adds_up(last, rest.sum(axis=0)):
        is_series = not np.diff(numbers, 2, axis=0).any()
        if (np.count_nonzero(rest, axis=0).max() > 1 and not is_series) or stands_apart():
            raise _refusal(place(len(rest)), "is the total of those above", "move it to the top")
    means = rest.mean(axis=0)
    is_exact = np.any(last % 1) and len(rest) > 2 and _adds_up(last, means)
    if is_exact or ((np.abs(means - last) <= 0.5).all() and stands_apart()):
        raise _refusal(place(len(rest)), "is the average of those above", "move it to the top")


def check_frame(frame: Any, names: Sequence[str]) -> None:
    """A data frame gets an answer for each row, so a labelled total in it cannot be passed over."""
    texts = frame.drop(columns=list(names)).select_dtypes(exclude=["number", "datetime", "bool"])
    if texts.shape[1] or frame.index.dtype.kind == "O":
        notes = ["\t".join(map(str, row)) for row in texts.itertuples()]
        figures = frame[list(names)].select_dtypes("number").to_numpy(float, na_value=np.nan)
        if figures.size and (totals := _labelled_totals(figures, notes, "row {}".format)):
            raise _refusal(f"row {totals[0]}", "is a total", "change its label")


def _level_numbers(model: Model, coordinate: int) -> dict[str, int] | None:
    """The level that each name stands for, or None if levels are read as numbers."""
    if (table := model.as_table()) is not None:
        return table.numbers_by_name
    names = model.level_names(coordinate)
    return None if names is None else {name: level for level, name in enumerate(names)}


def _levels(model: Model, coordinate: int, cells: NDArray[Any]) -> NDArray[Any]:
    if (numbers := _level_numbers(model, coordinate)) is None:
        return cells.astype(np.float64)
    names = list(map(str, cells.tolist()))
    if (stray := next((name for name in names if name not in numbers), None)) is not None:
        what, known = model.coordinate_names[coordinate], model.level_names(coordinate)
        advice = f"the {what}s are 0 to {len(numbers) - 1}"
        advice = suggestion(stray, known[:1000]) if known else advice
        raise InputError(f"no {what} is named {stray!r}; {advice[:300]}")
    return np.array([numbers[name] for name in names], np.int64)


def _from_cells(model: Model, cells: NDArray[Any]) -> States:
    """Checked states from cells (n, d), which hold names where a coordinate's levels have them."""
    try:
        columns = [_levels(model, coordinate, column) for coordinate, column in enumerate(cells.T)]
    except InputError:
        raise
    except (ValueError, TypeError):
        raise InputError("each entry must be a number") from None
    return model.as_states(np.column_stack(columns))


def given_states(model: Model, states: Any) -> States:
    """From an array of numbers or names, or from a data frame or dictionary with named columns."""
    names, coordinates = model.coordinate_names, range(model.dimension)
    # A series is one row of a frame if it has the names, and otherwise a column.
    if hasattr(states, "keys") and (np.ndim(states) != 1 or names[0] in states):
        if missing := [name for name in names if name not in states]:
            raise InputError(f"the states have no column {missing[0]!r}")
        if hasattr(states, "itertuples"):
            check_frame(states, names)
        # pandas reads the names 1, 2, 3 as numbers.
        kind = object if any(map(model.level_names, coordinates)) else None
        states = np.column_stack([np.asarray(states[name], kind) for name in names])
    with contextlib.suppress(ValueError):  # `as_states` explains a ragged list.
        states = np.asarray(states)
    is_text = isinstance(states, np.ndarray) and states.dtype.kind in "UO"
    if is_text and any(_level_numbers(model, c) for c in coordinates):
        cells = states.reshape(-1, 1) if len(names) == 1 else np.atleast_2d(states)
        if cells.shape[1:] == (len(names),):
            return _from_cells(model, cells)
    return model.as_states(states)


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
    """One state (1, d), from its name, "3,0", "(3, 0)" or "q1=3,q2=0"."""
    if model.dimension == 1 and (numbers := _level_numbers(model, 0)) is not None:
        name = text if text in numbers else read_name(text)
        return _from_cells(model, np.array([[name]], object))
    names, plain = list(model.coordinate_names), text.strip()
    try:
        if "=" in plain:
            pairs = (cell.rpartition("=") for cell in re.split("[,;]", plain) if cell.strip())
            cells = _in_order([(name.strip() or level, level) for name, _, level in pairs], names)
        else:
            cells = re.split(r"\s*[,;]\s*|\s+", plain.strip("()[]").strip().removesuffix(","))
        if len(cells) != len(names):
            shown = ", ".join(names[:12]) + (", …" if len(names) > 12 else "")
            raise InputError(f"a state has {len(names)} numbers ({shown}), not {len(cells)}")
        return _from_cells(model, np.array([list(map(str.strip, cells))], object))
    except InputError as error:
        raise InputError(f"state {text!r}: {error}") from None


def _sheet(path: Path, model: Model) -> Sheet:
    """With a column for each coordinate, or else one of whole states, as `write_policy` gives."""
    try:
        sheet = Sheet(path, [[name] for name in model.coordinate_names])
    except InputError as error:
        try:
            sheet = Sheet(path, [["state"]])
        except InputError:
            raise error from None
    if model.horizon is not None and "t" not in map(str.casefold, sheet.names):
        sheet.add_column(["t"], is_optional=True)
    return sheet


def _numbers(
    sheet: Sheet, columns: dict[str, list[str]], line: Callable[[int], int]
) -> dict[str, FloatArray]:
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
    return {name: column.numbers() for name, column in read.items()}


def _figures(cells: list[str], levels: Mapping[str, int] | None, notes: list[str]) -> FloatArray:
    """A column as `_labelled_totals` takes it. Text that is no state goes into the notes."""
    with contextlib.suppress(ValueError):
        return np.array(list(map(float, cells)))

    def figure(cell: str) -> float:
        if not math.isnan(number := read_number(cell)):
            return number
        is_state = re.search(r"\d", cell) if levels is None else read_name(cell) in levels
        return math.inf if is_state else math.nan

    figures = np.array(list(map({cell: figure(cell) for cell in set(cells)}.__getitem__, cells)))
    for row in np.flatnonzero(np.isnan(figures)).tolist():
        notes[row] += f"\t{cells[row]}"
    return figures


def _state_rows(sheet: Sheet, numbers: FloatArray, notes: list[str]) -> IntArray:
    """The rows other than totals."""

    def place(row: int) -> str:
        return f"line {sheet.line(row)}"

    totals = _labelled_totals(numbers, notes, place)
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
        _check_unlabelled_sums(numbers, notes, place)
    if len(notes) - 1 not in totals:
        _check_last_row(numbers, stands_apart, place)
    return rows


def _naming_the_line(
    convert: Callable[[Any], States], rows: Any, line: Callable[[int], int], first: int = 0
) -> States:
    """`convert(rows)`. If that fails, bisect for the first row at fault."""
    try:
        return convert(rows)
    except InputError as error:
        if half := len(rows) // 2:
            _naming_the_line(convert, rows[:half], line, first)
            _naming_the_line(convert, rows[half:], line, first + half)
        raise InputError(f"line {line(first)}: {error}") from None


def _read(path: Path, model: Model) -> tuple[States, IntArray | None]:
    sheet, notes = _sheet(path, model), list[str]()
    columns: dict[str, list[str]] = {name: [] for name in sheet.names}
    for batch in sheet.batches(with_notes=True):
        for cells, more in zip([*columns.values(), notes], batch, strict=True):
            cells += more
    if not notes:
        raise InputError("there is no state below the header")
    levels = {name: _level_numbers(model, c) for c, name in enumerate(model.coordinate_names)}
    time_cells = None if "t" in levels else columns.pop("t", None)
    figures = [_figures(cells, levels.get(name), notes) for name, cells in columns.items()]
    kept = _state_rows(sheet, np.column_stack(figures), notes).tolist()
    if len(kept) < len(notes):
        columns = {name: [cells[row] for row in kept] for name, cells in columns.items()}

    def line(row: int) -> int:
        return sheet.line(kept[row])

    def parsed(texts: list[str]) -> States:
        return np.concatenate([parse_state(model, text) for text in texts])

    times = None
    if time_cells is not None:
        numbers = _numbers(sheet, {"t": [time_cells[row] for row in kept]}, line)
        times, last = as_integers(numbers["t"], "t"), (model.horizon or 1) - 1
        if (stray := (times < 0) | (times > last)).any():
            raise InputError(f"line {line(int(stray.argmax()))}: t must be from 0 to {last}")
    if list(columns) != list(levels):
        return _naming_the_line(parsed, columns["state"], line), times
    numbers = _numbers(sheet, {n: cells for n, cells in columns.items() if not levels[n]}, line)
    read = [
        np.array(list(map(read_name, cells)), object) if levels[name] else numbers[name]
        for name, cells in columns.items()
    ]
    convert = functools.partial(_from_cells, model)
    return _naming_the_line(convert, np.column_stack(read), line), times


def read_states(path: PathLike, model: Model) -> tuple[States, IntArray | None]:
    """A CSV file's states and, if the model has a horizon and the file a column t, their times."""
    with reading(path):
        check_size(path, MAX_BYTES)
        return _read(Path(path), model)
