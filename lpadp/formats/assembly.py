"""A tabular model from a list of transitions, which is what tables, graphs and Gymnasium give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp.kinds.tabular import SparseRows, TabularMDP
from lpadp.mdp.model import row_texts
from lpadp.mdp.transitions import SUM_TOLERANCE
from lpadp.runtime.arrays import FloatArray, IntArray, as_floats, as_integers
from lpadp.runtime.errors import InputError, ModelError, TooLargeError, require_extra
from lpadp.runtime.memory import require_memory

MAX_CELLS = 250_000_000
"""The most states × actions."""
_CELL_BYTES = 28

Kind = TypeVar("Kind", bound=TabularMDP)


class OwnActionsMDP(TabularMDP):
    """A model whose states each number their own actions from 0.

    Action a of state s is called `labels[action_labels[s, a]]`. So the table is as wide as the
    most actions in one state, however many names there are.
    """

    labels: Sequence[str]
    action_labels: IntArray

    def __init__(
        self, P: Any, *, labels: Sequence[str], action_labels: ArrayLike, **keywords: Any
    ) -> None:
        super().__init__(P, **keywords)
        self.labels = tuple(labels)
        self.action_labels = table = as_integers(action_labels, "action_labels")
        if table.shape != self.costs.shape or not 0 <= table.min() <= table.max() < len(labels):
            raise InputError(
                f"action_labels must have shape {self.costs.shape}, "
                f"and hold positions among the {len(labels)} action names"
            )

    def stored(self) -> dict[str, Any]:
        return {**super().stored(), "labels": self.labels, "action_labels": self.action_labels}

    def option_texts(self, states: IntArray, labels: IntArray) -> list[str]:
        return row_texts(self.action_labels[states, labels], self.labels)


@dataclass(frozen=True)
class TransitionList:
    """One entry for each transition. Its cost or reward is paid when it happens."""

    states: IntArray
    actions: IntArray
    next_states: IntArray
    probabilities: FloatArray
    payoffs: FloatArray
    payoff: str
    """The word: cost or reward."""
    state_names: Sequence[str]
    action_names: Sequence[str]
    locate: Callable[[int], str] | None = None
    """Where a transition is in its source, such as a line."""

    def fault(self, transition: int, problem: str) -> ModelError:
        place = f"{self.locate(transition)}: " if self.locate else ""
        state = self.state_names[self.states[transition]]
        action = self.action_names[self.actions[transition]]
        return ModelError(f"{place}state {state!r}, action {action!r}: {problem}")


def spelling_hint(name: str, names: Sequence[str]) -> str:
    """The end of a message, if another of the names differs from this one only in letter case."""
    folded = name.casefold()
    twin = next((other for other in names if other != name and other.casefold() == folded), None)
    return "" if twin is None else f"; {name!r} and {twin!r} are different names"


def _check_figures(listed: TransitionList) -> None:
    chances, sign = listed.probabilities, 1 if listed.payoff == "cost" else -1
    for name, figures, fine in (
        ("probability", chances, (chances >= -1e-12) & (chances <= 1 + SUM_TOLERANCE)),
        (listed.payoff, listed.payoffs, sign * listed.payoffs > -np.inf),
    ):
        if not fine.all():
            first = int(np.argmin(fine))
            hint = ", not between 0 and 1" if name == "probability" else ""
            raise listed.fault(first, f"the {name} is {figures[first]:.10g}{hint}")


def _own_numbers(listed: TransitionList) -> IntArray:
    """Each transition's action, numbered within its state by first appearance."""
    pairs = listed.states * len(listed.action_names) + listed.actions
    _, firsts, pair_of = np.unique(pairs, return_index=True, return_inverse=True)
    owners = listed.states[firsts]
    numbers = np.empty(len(firsts), np.int64)
    numbers[np.lexsort((firsts, owners))] = np.arange(len(firsts)) - np.searchsorted(owners, owners)
    return numbers[pair_of]


def _expected_payoffs(listed: TransitionList, rows: IntArray, count: int) -> FloatArray:
    """For each row of the table, infinite where there is no such action."""
    totals = np.bincount(rows, listed.probabilities, count)
    if (off := np.abs(totals[rows] - 1) > SUM_TOLERANCE).any():
        first = int(np.argmax(off))
        total = totals[rows[first]]
        hint = "; were they rounded when saved?" if abs(total - 1) < 0.02 else ""
        for names, numbers in (
            (listed.state_names, listed.states),
            (listed.action_names, listed.actions),
        ):
            hint = hint or spelling_hint(names[numbers[first]], names)
        raise listed.fault(first, f"the probabilities sum to {total:.10g}, not 1{hint}")
    paid = np.where(listed.probabilities > 0, listed.payoffs, 0.0) * listed.probabilities
    payoffs = np.bincount(rows, paid, count)
    payoffs[totals == 0] = np.inf if listed.payoff == "cost" else -np.inf
    return np.divide(payoffs, totals, out=payoffs, where=totals > 0)


def _matrix(listed: TransitionList, rows: IntArray, count: int, add_repeats: bool) -> SparseRows:
    order = np.argsort(rows * len(listed.state_names) + listed.next_states, kind="stable")
    columns = listed.next_states.astype(np.uint32)[order]
    if not add_repeats:
        same = (np.diff(columns) == 0) & (np.diff(rows.astype(np.uint32)[order]) == 0)
        if len(repeats := order[1:][same]):
            first, again = int(order[:-1][same][np.argmin(repeats)]), int(repeats.min())
            name = listed.state_names[listed.next_states[again]]
            where = f" from {listed.locate(first)}" if listed.locate else ""
            raise listed.fault(again, f"the next state {name!r} is repeated{where}")
    starts = np.zeros(count + 1, np.uint32)
    np.cumsum(np.bincount(rows, minlength=count), out=starts[1:])
    return SparseRows(starts, columns, listed.probabilities[order])


def assemble(
    listed: TransitionList, kind: type[Kind], *, add_repeats: bool = True, **keywords: Any
) -> Kind:
    """A model of this class, with `TabularMDP`'s keywords."""
    own_actions = issubclass(kind, OwnActionsMDP)
    _check_figures(listed)
    numbers = _own_numbers(listed) if own_actions else listed.actions
    shape = states, width = len(listed.state_names), int(numbers.max()) + 1
    busiest = listed.state_names[listed.states[np.argmax(numbers)]]
    what = f"{states:,} states times the {width:,} actions of state {busiest!r}"
    instead = "split that state's choice into steps"
    if states * width > MAX_CELLS:
        raise TooLargeError(f"{what} is over the limit of {MAX_CELLS:,}; {instead}")
    require_memory(states * width * _CELL_BYTES, what, instead)
    rows = listed.states * width + numbers
    matrix = _matrix(listed, rows, states * width, add_repeats)
    keywords[f"{listed.payoff}s"] = _expected_payoffs(listed, rows, states * width).reshape(shape)
    keywords["state_names"] = listed.state_names
    if not own_actions:
        return kind(matrix, action_names=listed.action_names, **keywords)
    labels = np.zeros(shape, np.int64)
    labels[listed.states, numbers] = listed.actions
    keywords |= {"labels": listed.action_names, "action_labels": labels}
    return kind(matrix, **keywords)


def _entries(table: Any) -> Any:
    return table.items() if hasattr(table, "items") else enumerate(table)


def _environment(env: Any) -> Any:
    if not isinstance(env, str):
        return getattr(env, "unwrapped", env)
    require_extra("gymnasium")
    import gymnasium

    try:
        return gymnasium.make(env).unwrapped
    except gymnasium.error.Error as error:
        raise InputError(str(error)) from None


def _transitions(table: Any) -> TransitionList:
    try:
        rows = [
            (state, action, next_state, probability, reward, bool(terminated))
            for state, actions in _entries(table)
            for action, outcomes in _entries(actions)
            for probability, next_state, reward, terminated in outcomes
        ]
        columns = np.array(rows, np.float64).reshape(len(rows), 6).T
    except (TypeError, ValueError) as error:
        raise InputError(
            "P[state][action] must list (probability, next state, reward, terminated), "
            f"with states and actions as numbers: {error}"
        ) from None
    count, ends = len(table), columns[5] > 0
    known = np.concatenate([columns[0], columns[2, ~ends]])
    if not rows or columns[1].min() < 0 or not 0 <= known.min() <= known.max() < count:
        raise InputError(f"P must number its {count} states, and its actions, from 0")
    names = list(map(str, range(count)))
    if ends.any():
        # What P lists after the end never happens: Taxi would deliver its passenger for ever.
        columns[2, ends] = count
        columns = np.column_stack([columns, (count, 0, count, 1, 0, 0)])
        names.append("terminated")
    states, actions, next_states = as_integers(columns[:3], "states and actions")
    action_names = list(map(str, range(actions.max() + 1)))
    return TransitionList(
        states, actions, next_states, columns[3], columns[4], "reward", names, action_names
    )


class EnvironmentMDP(TabularMDP):
    """The model of an environment, whose episodes may begin in any of several states."""

    start_distribution: FloatArray
    """(S,). `start_distribution @ solution.values` is an episode's expected return."""


def from_gymnasium(
    env: Any,
    *,
    discount: float | None = None,
    horizon: int | None = None,
    criterion: str | None = None,
    start: int | None = None,
) -> EnvironmentMDP:
    """The model behind an environment, or its id, from its table `env.unwrapped.P`.

    States and actions keep their numbers. A transition marked `terminated` leads to one added
    last state, where nothing more is earned. Wrappers, such as a time limit, play no part.
    The start is by default the likeliest first state.
    """
    game = _environment(env)
    name = getattr(getattr(game, "spec", None), "id", type(game).__name__)
    if not hasattr(game, "P"):
        raise InputError(
            f"{name} has no table P of transitions, as FrozenLake, Taxi and CliffWalking do"
        )
    if getattr(game, "fickle_passenger", False):
        raise InputError(f"{name}'s table P leaves out its fickle passenger")
    listed = _transitions(game.P)
    given = as_floats(getattr(game, "initial_state_distrib", [1.0]), "initial_state_distrib")
    if given.ndim != 1 or len(given) > len(game.P) or (given < 0).any() or not given.any():
        raise InputError("initial_state_distrib must hold a probability for each state")
    model = assemble(
        listed,
        EnvironmentMDP,
        discount=discount,
        horizon=horizon,
        criterion=criterion,
        start=int(np.argmax(given)) if start is None else start,
        name=name,
    )
    model.start_distribution = np.pad(given / given.sum(), (0, model.state_count - len(given)))
    return model
