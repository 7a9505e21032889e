"""A solution's policy as a table, with states and actions by name."""

import csv
from collections.abc import Sequence
from typing import Any

import numpy as np

from lpadp.formats.assembly import OwnActionsMDP
from lpadp.formats.sheet import written_name
from lpadp.mdp.arrays import IntArray
from lpadp.mdp.enumeration import all_states
from lpadp.mdp.errors import InputError, TooLargeError
from lpadp.mdp.files import PathLike, replacing
from lpadp.mdp.model import Model
from lpadp.mdp.solution import Solution
from lpadp.mdp.tabular import TabularMDP

MAX_STATES = 5_000_000
"""The most states to list for a model that is not a table already."""
MAX_DECISIONS = 50_000_000


def _texts(rows: IntArray, names: Sequence[str] | None) -> list[str]:
    if rows.shape[1] > 1:
        return [str(tuple(row)) for row in rows.tolist()]
    return list(map(str if names is None else names.__getitem__, rows[:, 0].tolist()))


def state_texts(model: Model, states: IntArray) -> list[str]:
    """Each state's name, or else its numbers."""
    return _texts(states, model.state_names if isinstance(model, TabularMDP) else None)


def action_texts(model: Model, states: IntArray, actions: IntArray) -> list[str]:
    """The name, or else the numbers, of the action taken in each state."""
    rows = np.reshape(actions, (len(states), model.action_size)).astype(np.int64)
    if isinstance(model, OwnActionsMDP):
        return _texts(model.action_labels[states, rows], model.labels)
    return _texts(rows, model.action_names if isinstance(model, TabularMDP) else None)


def table_states(model: Model) -> IntArray:
    """The states that a policy's table has, or an error that says why it cannot be made."""
    if isinstance(model, TabularMDP):
        states = model.box.states()
    elif model.box is not None and not model.box.is_finite:
        raise TooLargeError(
            f"{model.name} has infinitely many states, so no table holds its policy; "
            "give it capacities, or call solution.policy(states) from Python"
        )
    elif getattr(model, "state_count", 0) > MAX_STATES:
        raise TooLargeError(f"{model.name} has more than {MAX_STATES:,} states, too many to list")
    else:
        states = all_states(model, MAX_STATES if model.parallel else MAX_STATES // 10)
    if len(states) * (model.horizon or 1) > MAX_DECISIONS:
        raise TooLargeError(f"a policy's table may hold at most {MAX_DECISIONS:,} decisions")
    return states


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
    columns: dict[str, list[Any]] = {
        "state": state_texts(model, states),
        "action": action_texts(model, states, solution.policy(states)),
        "value": (solution.value(states) + 0.0).tolist(),
    }
    for t in range(1, model.horizon or 1):
        columns[f"action_at_{t}"] = action_texts(model, states, solution.policy(states, t=t))
    return columns


def write_policy(solution: Solution, path: PathLike) -> None:
    """Write `policy_table(solution)` as CSV, with no name that a spreadsheet would run."""
    table = policy_table(solution)
    columns = [
        cells if name == "value" else map(written_name, cells) for name, cells in table.items()
    ]
    with replacing(path, text=True) as file:
        writer = csv.writer(file)
        writer.writerow(table)
        writer.writerows(zip(*columns, strict=True))
