"""A model from a CSV file with one row for each transition."""

import itertools
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from lpadp.formats.assembly import MAX_CELLS, OwnActionsMDP, TransitionList, assemble, spelling_hint
from lpadp.formats.sheet import NumberColumn, Sheet, read_name, reads_two_ways
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.runtime.arrays import IntArray
from lpadp.runtime.errors import InputError
from lpadp.runtime.memory import require_memory

_COLUMNS = (("state",), ("action",), ("next_state",), ("probability",), ("cost", "reward"))
_BYTES_PER_BYTE = 4
_SHARED_CELLS = 4_000_000
_SHARED_CELLS_PER_ROW = 16
"""Past both of these, a column for every action name would be mostly empty."""


class _NameColumn:
    """Numbers names by first appearance. Nothing runs in Python for each cell."""

    def __init__(self) -> None:
        self._known: dict[str, int] = defaultdict(itertools.count().__next__)
        self._numbers = array("q")

    def extend(self, cells: Iterable[str]) -> None:
        self._numbers.fromlist(list(map(self._known.__getitem__, cells)))

    def finish(self) -> tuple[IntArray, list[str]]:
        """Each cell's number, and the names."""
        numbers, cells = np.frombuffer(self._numbers, np.int64), list(self._known)
        names = list(map(read_name, cells))
        # An accent may be typed as one character or as two. The first spelling is kept.
        keys = [unicodedata.normalize("NFC", name) for name in names]
        if keys == cells == names:
            return numbers, names
        firsts: dict[str, int] = {}
        merged = [firsts.setdefault(key, number) for number, key in enumerate(keys)]
        kept, renumbered = np.unique(merged, return_inverse=True)
        return renumbered[numbers], [names[number] for number in kept]


def _transitions(sheet: Sheet) -> TransitionList:
    marks: set[str] = set()
    both_states, actions = _NameColumn(), _NameColumn()
    probabilities, payoffs = NumberColumn(marks), NumberColumn(marks)
    for here, action, there, probability, payoff in sheet.batches():
        both_states.extend(itertools.chain.from_iterable(zip(here, there, strict=True)))
        actions.extend(action)
        probabilities.extend(probability)
        payoffs.extend(payoff)
    (states, state_names), (action_numbers, action_names) = both_states.finish(), actions.finish()
    if not state_names:
        raise InputError("there are no rows below the header")
    listed = TransitionList(
        states[::2],
        action_numbers,
        states[1::2],
        probabilities.numbers(),
        payoffs.numbers(),
        sheet.names[-1],
        state_names,
        action_names,
        locate=lambda row: f"line {sheet.line(row)}",
    )
    _check_no_empty_name(listed)
    for name, column in (("probability", probabilities), (listed.payoff, payoffs)):
        if column.first_unreadable is not None:
            row, cell = column.first_unreadable
            problem = f"{cell[:40]!r}, not a number" if cell.strip() else "empty"
            raise listed.fault(row, f"the {name} is {problem}")
    if len(marks) > 1:  # A file with both decimal marks settles nothing.
        cells = itertools.chain.from_iterable(batch[-1] for batch in sheet.batches())
        doubtful = next((row for row, cell in enumerate(cells) if reads_two_ways(cell)), None)
    else:
        doubtful = payoffs.settle_thousands(sheet.separator)
    if doubtful is not None:
        number = listed.payoffs[doubtful]
        raise listed.fault(
            doubtful,
            f"the {listed.payoff} could be {number:.3f} or {1000 * number:.0f}; "
            "write it with no thousands separator, or with a fourth decimal",
        )
    return listed


def _check_no_empty_name(listed: TransitionList) -> None:
    for column, numbers, names in (
        ("state", listed.states, listed.state_names),
        ("action", listed.actions, listed.action_names),
        ("next_state", listed.next_states, listed.state_names),
    ):
        if "" in names and (empty := numbers == names.index("")).any():
            row = int(np.argmax(empty))
            hint = "; if this row is a total, delete it" if row == len(empty) - 1 else ""
            raise listed.fault(row, f"the {column} is empty{hint}")


def _check_every_state_has_rows(listed: TransitionList) -> None:
    has_rows = np.bincount(listed.states, minlength=len(listed.state_names)) > 0
    if not has_rows.all():
        missing = int(np.argmin(has_rows))
        name = listed.state_names[missing]
        advice = spelling_hint(name, listed.state_names) or (
            f"; a final state needs a row that leads back to it, with a {listed.payoff} of 0"
        )
        raise listed.fault(
            int(np.argmax(listed.next_states == missing)),
            f"the next state {name!r} has no rows of its own{advice}",
        )


def read_table(path: Path, overrides: dict[str, Any]) -> TabularMDP:
    """The model in a CSV file, under the criterion that `overrides` states."""
    require_memory(_BYTES_PER_BYTE * path.stat().st_size, "reading it", "save it as an .npz file")
    sheet, criterion = Sheet(path, _COLUMNS), Criterion.of(**overrides)
    listed = _transitions(sheet)
    _check_every_state_has_rows(listed)
    cells = len(listed.state_names) * len(listed.action_names)
    room = min(max(_SHARED_CELLS, _SHARED_CELLS_PER_ROW * len(listed.states)), MAX_CELLS)
    kind = TabularMDP if cells <= room else OwnActionsMDP
    return assemble(listed, kind, add_repeats=False, **criterion.keywords())
