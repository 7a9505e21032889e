"""States as a user writes them: on a command line, or in the rows of a CSV file."""

import re
from pathlib import Path

import numpy as np

from lpadp.formats.numerals import NumberColumn
from lpadp.formats.sheet import RepeatedColumn, Sheet, read_name
from lpadp.mdp.arrays import FloatArray, IntArray, as_integers
from lpadp.mdp.decisions import state_named
from lpadp.mdp.errors import InputError, suggestion
from lpadp.mdp.files import PathLike, check_size, reading
from lpadp.mdp.model import Model
from lpadp.mdp.sampled import States
from lpadp.mdp.tabular import TabularMDP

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


def _numbers(sheet: Sheet, columns: dict[str, list[str]]) -> list[FloatArray]:
    marks: set[str] = set()
    read = {name: NumberColumn(marks) for name in columns}
    for name, column in read.items():
        column.extend(columns[name])
    for name, column in read.items():
        if column.first_unreadable is not None:
            row, cell = column.first_unreadable
            raise InputError(f"line {sheet.line(row)}: {name} is {cell[:40]!r}, not a number")
        if (doubt := column.settle_thousands(sheet.separator)) is not None:
            cell = columns[name][doubt]
            raise InputError(f"line {sheet.line(doubt)}: {name} is {cell!r}, which reads two ways")
    return [column.numbers() for column in read.values()]


def _read(path: Path, model: Model) -> tuple[States, IntArray | None]:
    sheet = _sheet(path, model)
    columns: dict[str, list[str]] = {name: [] for name in sheet.names}
    for batch in sheet.batches():
        for cells, more in zip(columns.values(), batch, strict=True):
            cells += more
    if not columns[sheet.names[0]]:
        raise InputError("there is no state below the header")
    times = None
    if len(columns) > 1 and sheet.names[-1] == "t" and "t" not in model.coordinate_names:
        times = as_integers(_numbers(sheet, {"t": columns.pop("t")})[0], "t")
        if (stray := (times < 0) | (times >= (model.horizon or 1))).any():
            line, last = sheet.line(int(stray.argmax())), (model.horizon or 1) - 1
            raise InputError(f"line {line}: t must be from 0 to {last}")
    if isinstance(model, TabularMDP):
        given: States = np.array(list(map(read_name, columns["state"])), object)
    elif list(columns) == list(model.coordinate_names):
        given = np.column_stack(_numbers(sheet, columns))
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
        raise InputError(f"line {sheet.line(first)}: {reason}") from None


def read_states(path: PathLike, model: Model) -> tuple[States, IntArray | None]:
    """A CSV file's states and, if the model has a horizon and the file a column t, their times."""
    with reading(path):
        check_size(path, MAX_BYTES)
        return _read(Path(path), model)
