"""Rows that a spreadsheet adds to a list of states, such as its total, and that are no states."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lpadp.runtime.arrays import FloatArray
from lpadp.runtime.errors import InputError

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


def labelled_totals(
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


def check_unlabelled_sums(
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


def check_last_row(
    numbers: FloatArray, stands_apart: Callable[[], bool], place: Callable[[], str]
) -> None:
    """Refuse a sum or a mean with no label. Small states add up by chance, as 1, 2, 3 do."""
    if len(numbers) < 3 or not np.isfinite(numbers).all():
        return
    rest, last = numbers[:-1], numbers[-1]
    if _adds_up(last, rest.sum(axis=0)):
        is_series = not np.diff(numbers, 2, axis=0).any()
        if (np.count_nonzero(rest, axis=0).max() > 1 and not is_series) or stands_apart():
            raise _refusal(place(), "is the total of those above", "move it to the top")
    means = rest.mean(axis=0)
    is_exact = np.any(last % 1) and len(rest) > 2 and _adds_up(last, means)
    if is_exact or ((np.abs(means - last) <= 0.5).all() and stands_apart()):
        raise _refusal(place(), "is the average of those above", "move it to the top")


def check_frame(frame: Any, names: Sequence[str]) -> None:
    """A data frame gets an answer for each row, so a labelled total in it cannot be passed over."""
    texts = frame.drop(columns=list(names)).select_dtypes(exclude=["number", "datetime", "bool"])
    if texts.shape[1] or frame.index.dtype.kind == "O":
        notes = ["\t".join(map(str, row)) for row in texts.itertuples()]
        figures = frame[list(names)].select_dtypes("number").to_numpy(float, na_value=np.nan)
        if figures.size and (totals := labelled_totals(figures, notes, "row {}".format)):
            raise _refusal(f"row {totals[0]}", "is a total", "change its label")
