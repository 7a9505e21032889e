"""A solution's policy as a table, with states and actions by name."""

import csv
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from lpadp.formats.sheet import written_name
from lpadp.mdp.decisions import covering
from lpadp.mdp.enumeration import table_states
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.model import Model, row_texts
from lpadp.mdp.solution import Solution
from lpadp.runtime.arrays import IntArray
from lpadp.runtime.errors import InputError
from lpadp.runtime.files import PathLike, replacing
from lpadp.runtime.time_limits import stoppable


def state_texts(model: Model, states: IntArray) -> list[str]:
    """Each state's name, or else its numbers."""
    return row_texts(states, model.state_names if isinstance(model, TabularMDP) else None)


def action_texts(model: Model, states: IntArray, actions: IntArray) -> list[str]:
    """The name, or else the numbers, of the action taken in each state."""
    rows = np.reshape(actions, (len(states), model.action_size)).astype(np.int64)
    return model.option_texts(states, rows) if isinstance(model, TabularMDP) else row_texts(rows)


@stoppable
def policy_table(solution: Solution) -> dict[str, list[Any]]:
    """The columns `state`, `action` and `value`, by name, as a data frame would take them.

    With a horizon those are for time 0, and `action_at_1`, `action_at_2`, … follow.
    """
    model = solution.model
    if getattr(solution.policy, "mixed_count", 0):
        raise InputError(
            "this policy draws its actions at random, so no table of actions holds it; "
            "use solution.action_probabilities(states)"
        )
    states = table_states(model)
    solution = covering(solution, dict.fromkeys(range(model.horizon or 1), states))
    columns: dict[str, list[Any]] = {
        "state": state_texts(model, states),
        "action": action_texts(model, states, solution.policy(states)),
        "value": (solution.value(states) + 0.0).tolist(),
    }
    for t in range(1, model.horizon or 1):
        columns[f"action_at_{t}"] = action_texts(model, states, solution.policy(states, t=t))
    if solution.truncation is not None:
        columns["status"] = [solution.status] * len(states)
    return columns


def write_policy(solution: Solution, path: PathLike) -> None:
    """Write `policy_table(solution)` as CSV, with no name that a spreadsheet would run."""
    write_columns([policy_table(solution)], path)


def _cell(value: object) -> object:
    if isinstance(value, str):
        return written_name(value)
    return "" if isinstance(value, float) and math.isnan(value) else value


def _written(cells: list[Any]) -> Iterable[Any]:
    return cells if set(map(type, cells)) <= {int, bool} else map(_cell, cells)


def write_columns(tables: Iterable[dict[str, list[Any]]], path: PathLike) -> None:
    """Tables with the same columns as one CSV file, with an empty cell for NaN."""
    with replacing(path, text=True) as file:
        writer = csv.writer(file)
        for number, table in enumerate(tables):
            if number == 0:
                writer.writerow(map(written_name, table))
            writer.writerows(zip(*map(_written, table.values()), strict=True))
