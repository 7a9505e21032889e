"""A model from arrays."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import scipy
from numpy.typing import ArrayLike

from lpadp.mdp.box import Box
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.kinds.array_layouts import read_layout
from lpadp.mdp.kinds.function_cache import SUM_TOLERANCE
from lpadp.mdp.kinds.sparse_rows import as_csr, stochastic
from lpadp.mdp.model import Model, row_texts
from lpadp.mdp.records import NONE, Dynamics, Values
from lpadp.mdp.storing import matrix_data
from lpadp.runtime.arrays import FloatArray, IntArray, as_floats, kernel_ready
from lpadp.runtime.compiled import Record, kernel, record
from lpadp.runtime.errors import InputError, ModelError, suggestion, whole_number
from lpadp.runtime.threads import in_parallel

_ENTRIES_PER_THREAD = 200_000
_MARKED_ENTRIES = 1 << 14
_ROUNDED_ZERO = -1e-12
"""1 − p − q may round to just below 0."""
_FINE, _NO_ACTION, _BAD_COST, _BAD_INDEX, _BAD_PROBABILITY, _BAD_SUM = range(6)


@record(Dynamics)
class _Table(NamedTuple):
    """Option s·A + a is row s·A + a of the sparse transition matrix."""

    action_count: int
    costs: FloatArray
    row_start: IntArray
    next_states: IntArray
    probabilities: FloatArray

    def options(self, state: IntArray, part: int) -> tuple[int, int]:
        return state[0] * self.action_count, (state[0] + 1) * self.action_count

    def available(self, state: IntArray, option: int) -> bool:
        return bool(self.costs[option] < np.inf)

    def label(self, state: IntArray, option: int, entry: int) -> int:
        return int(option - state[0] * self.action_count)

    def option_cost(self, option: int) -> float:
        return float(self.costs[option])

    def outcomes(self, option: int) -> tuple[int, int]:
        return self.row_start[option], self.row_start[option + 1]

    def chance(self, state: IntArray, outcome: int) -> float:
        return float(self.probabilities[outcome])

    def move(self, state: IntArray, outcome: int) -> float:
        state[0] = self.next_states[outcome, 0]
        return 0.0

    def rise(self, values: Values, state: IntArray, t: int, here: float, outcome: int) -> float:
        return values.at(self.next_states[outcome], t) - here


@kernel
def _first_fault(
    rows: Record, costs: FloatArray, first_state: int, end_state: int
) -> tuple[int, int, float]:
    """What is wrong with the first broken row of these states, the row, and its sum."""
    states, actions = costs.shape
    for state in range(first_state, end_state):
        stuck = True
        for action in range(actions):
            row, cost = state * actions + action, costs[state, action]
            first, end = rows.span(row)
            if first > end or end > np.uint64(len(rows.entries)):
                return _BAD_INDEX, row, 0.0
            if cost == np.inf:
                continue
            stuck = False
            total, negative, outside = 0.0, False, False
            for entry in range(first, end):
                total += rows.entries[entry]
                negative |= rows.entries[entry] < _ROUNDED_ZERO
                outside |= rows.column(first, entry) >= np.uint64(states)
            if not cost > -np.inf:
                return _BAD_COST, row, total
            if outside | negative:
                return _BAD_INDEX if outside else _BAD_PROBABILITY, row, total
            if not abs(total - 1) <= SUM_TOLERANCE:
                return _BAD_SUM, row, total
        if stuck:
            return _NO_ACTION, state * actions, 0.0
    return _FINE, NONE, 0.0


@kernel
def _mark(rows: Record, count: int) -> float:
    """A weighted sum over a spread of the rows, which the order within a row does not change."""
    step, total = 1 + len(rows.entries) // _MARKED_ENTRIES, 0.0
    for number in range(1 + (count - 1) // step):
        first, end = rows.span(min(number * step + number % step, count - 1))  # Of every action.
        weight = np.sqrt(2.0 + number)
        for entry in range(first, min(end, np.uint64(len(rows.entries)))):
            if abs(rows.entries[entry]) <= 2:  # An unavailable action's row may hold anything.
                total += weight * rows.entries[entry] * np.sqrt(2.0 + rows.column(first, entry))
    return total


def _names(names: Sequence[str] | None, count: int, what: str) -> tuple[str, ...] | None:
    if names is None:
        return None
    texts = tuple(map(str, names))
    if len(texts) != count or len(set(texts)) != count:
        raise InputError(f"{what} must hold {count} different names, not {len(set(texts))}")
    return texts


class TabularMDP(Model):
    """A model from transition probabilities `P` and `costs` or `rewards` of shape (S, A).

    `P` is a sparse matrix (S·A, S) with row s·A + a, an array (S, A, S) or (A, S, S), or a list of
    A matrices (S, S). Costs or rewards by transition take the same forms. `first_axis`, "state" or
    "action", says which comes first in those; an array with as many actions as states needs it.
    A cost of +inf or a reward of −inf marks an unavailable action. Rows that sum to within 1e-5
    of 1 count as rescaled. A CSR matrix or an array by state is read in place, and the costs are
    copied: after changing either, build a new model.
    """

    is_numbered = True
    state_count: int
    action_count: int
    box: Box
    costs: FloatArray
    """(S, A), to be minimised: rewards have their sign changed."""
    labels: Sequence[str] | None = None
    action_labels: IntArray | None = None
    """Where each state numbers its own actions: (S, A) positions among the names in `labels`."""

    def __init__(
        self,
        P: Any,
        costs: Any = None,
        *,
        rewards: Any = None,
        first_axis: str | None = None,
        discount: float | None = None,
        horizon: int | None = None,
        criterion: str | None = None,
        terminal: ArrayLike = 0.0,
        start: int | str = 0,
        name: str = "model",
        state_names: Sequence[str] | None = None,
        action_names: Sequence[str] | None = None,
    ) -> None:
        if (costs is None) == (rewards is None):
            raise InputError("give either costs or rewards")
        self.name, self.sense = name, "min" if rewards is None else "max"
        self.criterion = Criterion.of(discount, horizon, criterion)
        payoffs = costs if rewards is None else rewards
        self.rows, self.costs = read_layout(P, payoffs, f"{self.payoff}s", first_axis)
        if rewards is not None:
            np.subtract(0.0, self.costs, out=self.costs)
        self.state_count, self.action_count = self.costs.shape
        self.state_names = _names(state_names, self.state_count, "state_names")
        self.action_names = _names(action_names, self.action_count, "action_names")
        self.box = Box(np.zeros(1, np.int64), np.array([self.state_count - 1]))
        self.start = np.array([self._start_number(start)])
        self._terminal = as_floats(terminal, "terminal")
        if self._terminal.shape not in ((), (self.state_count,)):
            raise InputError(f"terminal must be a number or have shape ({self.state_count},)")
        self._check()
        self._marked = _mark(self.rows, self.costs.size)

    def refresh(self) -> None:
        if not math.isclose(_mark(self.rows, self.costs.size), self._marked, rel_tol=1e-11):
            raise ModelError(
                f"P has changed since {self.name} was built from it; build the model again, "
                "and give it P.copy() if P is to change"
            )

    def _start_number(self, start: int | str) -> int:
        if isinstance(start, str) and self.state_names is not None:
            if start not in self.state_names:
                advice = suggestion(start, self.state_names[:1000])
                raise InputError(f"start names no state {start!r}; {advice}")
            return self.state_names.index(start)
        if (number := whole_number("start", start, 0)) >= self.state_count:
            raise InputError(f"start is {start}, but the states are 0 to {self.state_count - 1}")
        return number

    def _check(self) -> None:
        def check(states: slice) -> tuple[int, int, float]:
            return _first_fault(self.rows, self.costs, states.start, states.stop)

        grain = 1 + _ENTRIES_PER_THREAD * self.state_count // (1 + len(self.rows.entries))
        for fault, row, total in in_parallel(check, self.state_count, grain):
            if fault != _FINE:
                raise self._explain(fault, row, total)

    def _explain(self, fault: int, row: int, total: float) -> ModelError:
        state, action = divmod(row, self.action_count)
        place = f"state {self.state_name(np.array([state]))}"
        if fault == _NO_ACTION:
            return ModelError(f"{place} has no available action")
        entries = self.rows.entries[slice(*self.rows.span(row))]
        mark = "a cost of +inf" if self.sense == "min" else "a reward of -inf"
        problem = {
            _BAD_COST: f"the {self.payoff} is {self.sign * self.costs[state, action]}",
            _BAD_INDEX: "the sparse matrix has an index out of range",
            _BAD_PROBABILITY: f"a probability is {np.fmin.reduce(entries, initial=0):.10g}",
            _BAD_SUM: f"the probabilities sum to {total:.10g}, not 1"
            + f"; {mark} marks an action as unavailable" * (total == 0),
        }[fault]
        return ModelError(f"{place}, action {self.action_name(np.array([action]))}: {problem}")

    @cached_property
    def transition_matrix(self) -> "scipy.sparse.csr_array":
        """(S·A, S) in float64, with row s·A + a summing to 1, or empty if it is unavailable."""
        return stochastic(self.rows, self.costs.ravel(), self.state_count)

    @cached_property
    def numbers_by_name(self) -> dict[str, int]:
        """A table without names has its numbers as names."""
        names = self.state_names or map(str, range(self.state_count))
        return {name: number for number, name in enumerate(names)}

    @cached_property
    def _table(self) -> _Table:
        matrix = self.transition_matrix
        return _Table(
            self.action_count,
            self.costs.ravel(),
            kernel_ready(matrix.indptr, np.int64),
            kernel_ready(matrix.indices, np.int64).reshape(-1, 1),
            kernel_ready(matrix.data, np.float64),
        )

    def dynamics(self) -> AbstractContextManager[Record]:
        return nullcontext(self._table)

    def terminal(self, states: IntArray) -> FloatArray:
        return np.broadcast_to(self._terminal, self.state_count)[states[:, 0]]

    def as_table(self) -> Self:
        return self

    def same_dynamics(self, other: Model) -> bool:
        if not isinstance(other, TabularMDP) or other.rows is self.rows:
            return isinstance(other, TabularMDP)
        is_priced_alike = np.array_equal(self.costs, other.costs)
        return is_priced_alike and all(map(np.array_equal, self._table[2:], other._table[2:]))

    def stored(self) -> dict[str, Any]:
        terminal = self.terminal(self.box.states())
        return {
            "P": matrix_data(as_csr(self.rows, self.state_count)),
            "payoffs": self.sign * self.costs + 0.0,
            "terminal": np.array(terminal) if terminal.any() else None,
            "state_names": self.state_names,
            "action_names": self.action_names,
        }

    @property
    def coordinate_names(self) -> Sequence[str]:
        return ["state"]

    def level_names(self, coordinate: int) -> Sequence[str] | None:
        return self.state_names

    def level_numbers(self, coordinate: int) -> Mapping[str, int]:
        return self.numbers_by_name

    def option_texts(self, states: IntArray, labels: IntArray) -> list[str]:
        return row_texts(labels, self.action_names)

    def state_name(self, state: IntArray) -> str:
        return _name(self.state_names, state.item())

    def action_name(self, action: IntArray) -> str:
        return _name(self.action_names, action.item())


def _name(names: Sequence[str] | None, number: int) -> str:
    return repr(names[number]) if names is not None and 0 <= number < len(names) else str(number)
