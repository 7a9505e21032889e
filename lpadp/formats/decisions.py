"""A solution's decisions, and the value of each action, as tables with names and as CSV."""

import contextlib
import csv
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lpadp.formats.sheet import written_name
from lpadp.formats.states import given_states
from lpadp.mdp.enumeration import MAX_DECISIONS, layers, table_states
from lpadp.mdp.lookahead import look_ahead
from lpadp.mdp.model import Model, row_texts
from lpadp.mdp.policy import (
    CompiledPolicy,
    Policy,
    as_actions,
    lookahead_discount,
    randomises,
)
from lpadp.mdp.solution import Solution
from lpadp.mdp.state_index import distinct, state_numbers
from lpadp.mdp.transitions import Choices, Transitions, expectations
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray, States, frame_of
from lpadp.runtime.errors import InputError, SolveError, whole_number
from lpadp.runtime.files import PathLike, replacing
from lpadp.runtime.time_limits import Budget, ProgressCallback, deadline, stoppable
from lpadp.simulation.policies import RandomPolicy

Column = tuple[str, list[Any]]
Columns = dict[str, list[Any]]

_STATES_AT_ONCE = 512
# By default, a truncated solve may be carried on for the longer of these.
_LEAST_SECONDS = 60.0
_TIMES_THE_SOLVE = 10


def _time_of(model: Model, states: Any, t: int) -> int:
    """A frame's own column of times, where it has one."""
    has_times = hasattr(states, "keys") and "t" in states and "t" not in model.coordinate_names
    if model.horizon is None or not has_times:
        return t
    times = np.unique(states["t"]).tolist()
    if len(times) != 1 or t not in (0, times[0]):
        raise InputError("the column t must hold one time, equal to any t=; group the rows by t")
    return whole_number("t", times[0], 0)


@dataclass(frozen=True, eq=False, repr=False)
class Decisions:
    """A policy's actions in n states at time `t`, and their values: NaN where none is known."""

    model: Model
    states: States
    t: int
    actions: IntArray
    """(n, k)."""
    state_values: FloatArray
    status: str | None
    """The solution's, where its figures come from a box that cuts the model off."""

    def state_columns(self, rows: IntArray | slice = slice(None)) -> list[Column]:
        model, columns = self.model, []
        for coordinate, levels in enumerate(self.states[rows].T.tolist()):
            names = model.level_names(coordinate)
            columns.append([names[level] for level in levels] if names else levels)
        return list(zip(model.coordinate_names, columns, strict=True))

    def _table(self, rows: IntArray | slice, own: Iterable[Column]) -> Columns:
        """These columns, after those of the states and the time and before the status."""
        columns, count = self.state_columns(rows), len(self.state_values[rows])
        if self.model.horizon:
            columns.append(("t", [self.t] * count))
        columns += own
        if self.status is not None:
            columns.append(("status", [self.status] * count))
        table: Columns = {}
        for name, cells in columns:
            while name in table:  # A coordinate has taken it.
                name += "_"
            table[name] = cells
        return table

    def action_names(self) -> list[list[str]]:
        """For each part, its option in each state."""
        by_part = np.split(self.actions, self.model.parts, axis=1)
        return [self.model.option_texts(self.states, labels) for labels in by_part]

    def by_state(self) -> Columns:
        """A row for each state: its coordinates, the action of each part, and its value."""
        model = self.model
        names = [f"action_{part}" for part in model.part_names] if model.parts > 1 else ["action"]
        actions = zip(names, self.action_names(), strict=True)
        return self._table(slice(None), [*actions, ("value", self.state_values.tolist())])


@dataclass(frozen=True, eq=False, repr=False)
class ActionValues(Decisions):
    """With a row for each available option of each part of each state, in that order."""

    rows: IntArray
    """(m,): the option's state, as a row of `states`."""
    parts: IntArray
    options: IntArray
    """(m, entries per part). With one part, these are the actions."""
    values: FloatArray
    """Of taking the option while the other parts follow the policy, in the user's sense."""
    chosen: BoolArray
    probabilities: FloatArray | None
    """For a policy that draws its actions."""

    def option_names(self) -> list[str]:
        return self.model.option_texts(self.states[self.rows], self.options)

    def option_columns(self) -> list[Column]:
        columns: list[Column] = [("action", self.option_names()), ("chosen", self.chosen.tolist())]
        if self.model.parts > 1:
            columns.insert(0, ("part", row_texts(self.parts[:, None], self.model.part_names)))
        if self.probabilities is not None:
            columns.append(("probability", self.probabilities.tolist()))
        return [*columns, ("value", self.values.tolist())]

    def by_option(self) -> Columns:
        return self._table(self.rows, self.option_columns())

    def to_frame(self) -> Any:
        """A pandas data frame with a row for each option."""
        return frame_of(self.by_option())

    def __repr__(self) -> str:
        return f"<values of {len(self.rows):,} options in {len(self.states):,} states>"


def _values(solution: Solution, states: States, t: int) -> FloatArray:
    model = solution.model
    if t == model.horizon:
        return model.terminal(states)
    try:
        values = solution.value(states, t) if model.horizon else solution.value(states)
    except SolveError:  # A heuristic may have none.
        return np.full(len(states), np.nan)
    return np.ravel(values) + 0.0


def covering(
    solution: Solution,
    asked: Mapping[int, States],
    time_limit: float | None = None,
    progress: ProgressCallback | None = None,
) -> Solution:
    """The solution or, if it was cut off too near the states `asked` at each time, a wider one."""
    if solution.truncation is None or not hasattr(solution.policy, "extended"):
        return solution
    default = max(_LEAST_SECONDS, _TIMES_THE_SOLVE * solution.seconds)
    with deadline(budget := Budget(default if time_limit is None else time_limit, progress)):
        wider: Solution = solution.policy.extended(solution, asked, budget)
    return wider


def _question(solution: Solution, states: ArrayLike, t: int) -> tuple[Solution, States, int]:
    model = solution.model
    batch, t = given_states(model, states), model.as_time(_time_of(model, states, t))
    t = t if model.horizon else 0
    if not len(batch):
        raise InputError("there are no states to decide in")
    return covering(solution, {t: batch}), batch, t


def _reached(model: Model, states: States, refusal: InputError) -> list[BoolArray]:
    """For each time, which of a table's states the start can lead to.

    With a horizon and no box, a plan need know no others. Any other plan's refusal stands.
    """
    if model.horizon is None or model.box is not None:
        raise refusal
    return [state_numbers(layer, states) >= 0 for layer in layers(model, MAX_DECISIONS)]


@stoppable
def decisions(solution: Solution, states: ArrayLike | None, t: int) -> Decisions:
    """By default in all the states that the plan knows at this time."""
    asked = table_states(solution.model) if states is None else states
    solution, batch, t = _question(solution, asked, t)
    try:
        return take_actions(solution, batch, t)
    except InputError as refusal:
        if states is not None:
            raise
        return take_actions(solution, batch[_reached(solution.model, batch, refusal)[t]], t)


def take_actions(solution: Solution, states: States, t: int) -> Decisions:
    """In checked states that the solution covers."""
    model, status = solution.model, None if solution.truncation is None else solution.status
    chosen = solution.policy(states, t=t) if t else solution.policy(states)
    actions = as_actions(model, states, chosen, t)
    return Decisions(model, states, t, actions, _values(solution, states, t), status)


def _listed(model: Model, states: States, actions: IntArray, t: int) -> Transitions:
    """Every option or, where they are too many to list, the one that is taken."""
    if model.has_dynamics:
        return model.list_transitions(states, t=t)
    with contextlib.suppress(InputError):
        return model.list_transitions(states, t=t)
    return model.list_transitions(states, actions, t)


def _discount(solution: Solution) -> float:
    """That of the policy or the values, which may stand in for the model's own."""
    owner = getattr(solution.value, "__self__", solution.value)  # It may be a learner's method.
    declared = map(lookahead_discount, (solution.policy, owner, getattr(owner, "model", None)))
    return next((each for each in declared if each is not None), solution.model.discount)


def _option_values(
    solution: Solution, states: States, actions: IntArray, t: int
) -> tuple[Choices, FloatArray]:
    model, discount = solution.model, _discount(solution)
    decider = getattr(solution.policy, "__self__", solution.policy)
    if hasattr(decider, "decision_values"):
        if model.has_dynamics:
            choices = model.list_choices(states, t)
        else:
            choices = Choices.of(_listed(model, states, actions, t))
        return choices, decider.decision_values(states[choices.owners], choices.within(actions), t)
    if model.as_factored() is None:
        choices = Choices.of(listed := _listed(model, states, actions, t))
        held = choices.are_in(actions)
        costs, later = expectations(listed, states, held, lambda x: _values(solution, x, t + 1))
    else:  # Its next states are too many to list.
        choices = model.list_choices(states, t)
        tried = choices.within(actions)
        try:
            ahead = look_ahead(model, solution.value, states[choices.owners], discount, tried, t)
        except SolveError:
            return choices, np.full(len(tried), np.nan)
        costs, later = ahead.cost, model.sign * (ahead.value + ahead.drift)
    return choices, model.sign * costs + (discount * later if discount else 0.0) + 0.0


def _probabilities(policy: Policy, taken: Decisions, choices: Choices) -> FloatArray | None:
    """Each option's, under a policy that draws."""
    if isinstance(policy, RandomPolicy):  # Its whole actions may be far too many to list.
        return np.asarray(1 / choices.sizes()[choices.owners, choices.parts])
    if not isinstance(policy, CompiledPolicy):
        return None
    if (drawn := policy.action_chances(taken.states, taken.t)) is None:
        return None
    count, parts = len(choices.owners), taken.model.parts
    rows, own_parts = np.divmod(np.arange(len(drawn.owners) * parts), parts)
    options = np.column_stack([drawn.owners[rows], own_parts, drawn.actions.reshape(len(rows), -1)])
    places = distinct(np.vstack([np.column_stack(choices), options]))[1][count:]
    return np.asarray(np.bincount(places, drawn.chances[rows], count), np.float64)


@stoppable
def action_values(solution: Solution, states: ArrayLike, t: int) -> ActionValues:
    return weigh_actions(*_question(solution, states, t))


def weigh_actions(solution: Solution, states: States, t: int) -> ActionValues:
    """`take_actions`, with the value of every option."""
    taken, pieces = take_actions(solution, states, t), []
    for first in range(0, len(taken.states), _STATES_AT_ONCE):
        rows = slice(first, first + _STATES_AT_ONCE)
        some, values = _option_values(solution, taken.states[rows], taken.actions[rows], taken.t)
        pieces.append((some.owners + first, some.parts, some.labels, values))
    owners, parts, labels, values = map(np.concatenate, zip(*pieces, strict=True))
    choices = Choices(owners, parts, labels)
    return ActionValues(
        **vars(taken),
        rows=owners,
        parts=parts,
        options=labels,
        values=values,
        chosen=choices.are_in(taken.actions),
        probabilities=_probabilities(solution.policy, taken, choices),
    )


@stoppable
def policy_table(solution: Solution) -> dict[str, list[Any]]:
    """The columns `state`, `action` and `value`, by name, as a data frame would take them.

    With a horizon those are for time 0, and `action_at_1`, `action_at_2`, … follow. A cell is
    None where the start cannot lead to the state at that time, and the plan has no answer.
    """
    model = solution.model
    if randomises(solution.policy):
        raise InputError(
            "this policy draws its actions at random, so no table of actions holds it; "
            "use solution.action_probabilities(states)"
        )
    states = table_states(model)
    solution = covering(solution, dict.fromkeys(range(model.horizon or 1), states))
    reached: list[BoolArray] = []

    def actions(some: States, t: int) -> list[str]:
        return model.action_texts(some, solution.policy(some, t=t) if t else solution.policy(some))

    def column(cells_in: Callable[[States, int], list[Any]], t: int) -> list[Any]:
        try:
            return cells_in(states, t)
        except InputError as refusal:
            reached[:] = reached or _reached(model, states, refusal)
        cells = np.full(len(states), None)
        cells[reached[t]] = cells_in(states[reached[t]], t)
        return list(cells)

    columns: Columns = {
        "state": model.state_texts(states),
        "action": column(actions, 0),
        "value": column(lambda some, t: (solution.value(some) + 0.0).tolist(), 0),
        **{f"action_at_{t}": column(actions, t) for t in range(1, model.horizon or 1)},
    }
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


def write_columns(tables: Iterable[Columns], path: PathLike) -> None:
    """Tables with the same columns as one CSV file, with an empty cell for NaN."""
    with replacing(path, text=True) as file:
        writer = csv.writer(file)
        for number, table in enumerate(tables):
            if number == 0:
                writer.writerow(map(written_name, table))
            writer.writerows(zip(*map(_written, table.values()), strict=True))
