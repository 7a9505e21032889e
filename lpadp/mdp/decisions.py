"""A solution's decisions in given states, with the value of each action, and names for both."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp.kinds.factored import FactoredModel
from lpadp.mdp.kinds.sampled import States
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.lookahead import look_ahead
from lpadp.mdp.model import Model, row_texts
from lpadp.mdp.policy import as_actions
from lpadp.mdp.total_rows import check_frame
from lpadp.mdp.transitions import Choices, Transitions, expectations, transitions
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray
from lpadp.runtime.errors import InputError, SolveError, suggestion, whole_number
from lpadp.runtime.extras import frame_of
from lpadp.runtime.time_limits import Budget, ProgressCallback, deadline, stoppable

if TYPE_CHECKING:
    from lpadp.mdp.solution import Solution

Columns = dict[str, list[Any]]
_STATES_AT_ONCE = 512
_LEAST_SECONDS, _TIMES_THE_SOLVE = 60.0, 10
"""By default, how long a truncated solve may be carried on."""


def state_named(model: TabularMDP, names: Iterable[str]) -> IntArray:
    """The states (n, 1) of these names."""
    numbers, names = model.numbers_by_name, list(names)
    if (stray := next((name for name in names if name not in numbers), None)) is not None:
        advice = f"the states are 0 to {model.state_count - 1}"
        advice = suggestion(stray, model.state_names[:1000]) if model.state_names else advice
        raise InputError(f"no state is named {stray!r}; {advice[:300]}")
    return np.array([numbers[name] for name in names], np.int64).reshape(-1, 1)


def _as_states(model: Model, states: Any) -> States:
    """Also from a table's state names, or from a data frame or dictionary with named columns."""
    # A series is one row of a frame if it has the names, and otherwise a column.
    if hasattr(states, "keys") and (np.ndim(states) != 1 or model.coordinate_names[0] in states):
        if missing := [name for name in model.coordinate_names if name not in states]:
            raise InputError(f"the states have no column {missing[0]!r}")
        if hasattr(states, "itertuples"):
            check_frame(states, model.coordinate_names)
        states = np.column_stack([states[name] for name in model.coordinate_names])
        if isinstance(model, TabularMDP) and model.state_names:  # pandas reads 1, 2, 3 as numbers.
            states = states.astype(str)
    if isinstance(model, TabularMDP):
        with contextlib.suppress(ValueError):
            states = np.asarray(states)
        if isinstance(states, np.ndarray) and states.dtype.kind in "UO":
            return state_named(model, map(str, states.ravel().tolist()))
    return model.as_states(states)


def _time_of(model: Model, states: Any, t: int) -> int:
    """A frame's own column of times, where it has one."""
    has_times = hasattr(states, "keys") and "t" in states and "t" not in model.coordinate_names
    if model.horizon is None or not has_times:
        return t
    times = np.unique(states["t"]).tolist()
    if len(times) != 1 or t not in (0, times[0]):
        raise InputError("the column t must hold one time, equal to any t=; group the rows by t")
    return whole_number("t", times[0], 0)


def _joined(*columns: Iterable[tuple[str, list[Any]]]) -> Columns:
    """A name that a coordinate has taken gets an underscore."""
    table: Columns = {}
    for name, cells in (column for group in columns for column in group):
        while name in table:
            name += "_"
        table[name] = cells
    return table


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

    def status_column(self, count: int) -> list[tuple[str, list[Any]]]:
        return [] if self.status is None else [("status", [self.status] * count)]

    def state_columns(self, rows: IntArray | slice = slice(None)) -> list[tuple[str, list[Any]]]:
        model, states = self.model, self.states[rows]
        if isinstance(model, TabularMDP) and model.state_names:
            return [("state", row_texts(states, model.state_names))]
        return list(zip(model.coordinate_names, states.T.tolist(), strict=True))

    def action_names(self) -> list[list[str]]:
        """For each part, its option in each state."""
        by_part = np.split(self.actions, self.model.parts, axis=1)
        return [self.model.option_texts(self.states, labels) for labels in by_part]

    def by_state(self) -> Columns:
        """A row for each state: its coordinates, the action of each part, and its value."""
        model = self.model
        names = [f"action_{part}" for part in model.part_names] if model.parts > 1 else ["action"]
        return _joined(
            self.state_columns(),
            [("t", [self.t] * len(self.states))] * bool(model.horizon),
            zip(names, self.action_names(), strict=True),
            [("value", self.state_values.tolist())],
            self.status_column(len(self.states)),
        )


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

    def option_columns(self) -> list[tuple[str, list[Any]]]:
        model, chances = self.model, self.probabilities
        return [
            *[("part", row_texts(self.parts[:, None], model.part_names))] * (model.parts > 1),
            ("action", self.option_names()),
            ("chosen", self.chosen.tolist()),
            *([] if chances is None else [("probability", chances.tolist())]),
            ("value", self.values.tolist()),
        ]

    def by_option(self) -> Columns:
        times = [("t", [self.t] * len(self.rows))] * bool(self.model.horizon)
        status = self.status_column(len(self.rows))
        return _joined(self.state_columns(self.rows), times, self.option_columns(), status)

    def to_frame(self) -> Any:
        """A pandas data frame with a row for each option."""
        return frame_of(self.by_option())

    def __repr__(self) -> str:
        return f"<values of {len(self.rows):,} options in {len(self.states):,} states>"


def _values(solution: "Solution", states: States, t: int) -> FloatArray:
    model = solution.model
    if t == model.horizon:
        return model.terminal(states)
    try:
        values = solution.value(states, t) if model.horizon else solution.value(states)
    except SolveError:  # A heuristic may have none.
        return np.full(len(states), np.nan)
    return np.ravel(values) + 0.0


def covering(
    solution: "Solution",
    asked: Mapping[int, States],
    time_limit: float | None = None,
    progress: ProgressCallback | None = None,
) -> "Solution":
    """The solution or, if it was cut off too near the states `asked` at each time, a wider one."""
    if solution.truncation is None or not hasattr(solution.policy, "extended"):
        return solution
    default = max(_LEAST_SECONDS, _TIMES_THE_SOLVE * solution.seconds)
    with deadline(budget := Budget(default if time_limit is None else time_limit, progress)):
        wider: Solution = solution.policy.extended(solution, asked, budget)
    return wider


def _question(solution: "Solution", states: ArrayLike, t: int) -> tuple["Solution", States, int]:
    model = solution.model
    batch, t = _as_states(model, states), model.as_time(_time_of(model, states, t))
    t *= model.horizon is not None
    if not len(batch):
        raise InputError("there are no states to decide in")
    return covering(solution, {t: batch}), batch, t


@stoppable
def decisions(solution: "Solution", states: ArrayLike, t: int) -> Decisions:
    return take_actions(*_question(solution, states, t))


def take_actions(solution: "Solution", states: States, t: int) -> Decisions:
    """In checked states that the solution covers."""
    model, status = solution.model, None if solution.truncation is None else solution.status
    chosen = solution.policy(states, t=t) if t else solution.policy(states)
    actions = as_actions(model, states, chosen, t)
    return Decisions(model, states, t, actions, _values(solution, states, t), status)


def _listed(model: Model, states: States, actions: IntArray, t: int) -> Transitions:
    """Every option or, where they are too many to list, the one that is taken."""
    if not model.has_dynamics:
        with contextlib.suppress(InputError):
            return transitions(model, states, t=t)
        return transitions(model, states, actions, t)
    return transitions(model, states, t=t)


def _choices(model: Model, states: States, actions: IntArray, t: int) -> Choices:
    if isinstance(model, FactoredModel):
        return Choices.among(np.array(list(model.actions))[:, None], len(states))
    return Choices.of(_listed(model, states, actions, t))


def _weighed(
    solution: "Solution", states: States, actions: IntArray, t: int
) -> tuple[Choices, FloatArray]:
    model, policy, value = solution.model, solution.policy, solution.value
    owner = getattr(value, "__self__", value)
    sources = policy, owner, getattr(owner, "model", model)
    discount = next(each.discount for each in sources if hasattr(each, "discount"))
    if isinstance(model, FactoredModel):  # Its next states are too many to list.
        choices = _choices(model, states, actions, t)
        try:
            ahead = look_ahead(model, value, states[choices.owners], discount, choices.labels, t)
            costs, later = ahead.cost, model.sign * (ahead.value + ahead.drift)
        except SolveError:
            costs = later = np.full(len(choices.owners), np.nan)
    else:
        choices = Choices.of(listed := _listed(model, states, actions, t))
        held = choices.are_in(actions)
        costs, later = expectations(listed, states, held, lambda x: _values(solution, x, t + 1))
    if hasattr(policy, "charges"):
        costs = costs + policy.charges(states[choices.owners], choices.within(actions), t)
    return choices, model.sign * costs + (discount * later if discount else 0.0) + 0.0


def _options(
    solution: "Solution", states: States, actions: IntArray, t: int
) -> tuple[Choices, FloatArray]:
    """A learner that keeps a figure for each action is asked for that."""
    learner = getattr(solution.policy, "__self__", None)
    if learner is None or not hasattr(learner, "decision_values"):
        return _weighed(solution, states, actions, t)
    choices = _choices(solution.model, states, actions, t)
    return choices, learner.decision_values(states[choices.owners], choices.within(actions), t)


def _chances(policy: Any, taken: Decisions, choices: Choices) -> FloatArray | None:
    """Each option's probability, under a policy that draws."""
    model = taken.model
    if getattr(policy, "is_uniform", False):
        groups = choices.owners * model.parts + choices.parts
        return np.asarray(1 / np.bincount(groups)[groups])
    if not hasattr(policy, "mixed_count"):
        return None
    by_part = np.reshape(policy.actions, (-1, model.parts, choices.labels.shape[1]))
    holds = (by_part[:, choices.parts] == choices.labels).all(axis=2)
    chances = policy.action_probabilities(taken.states, taken.t)
    return np.asarray((chances[choices.owners] * holds.T).sum(axis=1))


@stoppable
def action_values(solution: "Solution", states: ArrayLike, t: int) -> ActionValues:
    return weigh_actions(*_question(solution, states, t))


def weigh_actions(solution: "Solution", states: States, t: int) -> ActionValues:
    """`take_actions`, with the value of every option."""
    taken, pieces = take_actions(solution, states, t), []
    for first in range(0, len(taken.states), _STATES_AT_ONCE):
        rows = slice(first, first + _STATES_AT_ONCE)
        some, values = _options(solution, taken.states[rows], taken.actions[rows], taken.t)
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
        probabilities=_chances(solution.policy, taken, choices),
    )
