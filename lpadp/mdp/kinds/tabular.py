"""A model from arrays, in any of the layouts in which users give figures by transition."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import scipy
from numpy.typing import ArrayLike, NDArray

from lpadp.mdp.box import Box
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.model import Model, row_texts
from lpadp.mdp.records import NONE, Dynamics, Values
from lpadp.mdp.storing import matrix_data
from lpadp.mdp.transitions import SUM_TOLERANCE
from lpadp.runtime.arrays import FloatArray, IntArray, as_floats, kernel_ready
from lpadp.runtime.compiled import Record, kernel, record
from lpadp.runtime.errors import InputError, ModelError, suggestion, whole_number
from lpadp.runtime.intrinsics import prefetch
from lpadp.runtime.memory import require_memory
from lpadp.runtime.threads import in_parallel

_FORMS = "(S, A), (S, A, S) or (A, S, S)"
_ENTRIES_PER_THREAD = 200_000
_MARKED_ENTRIES = 1 << 14
_ROUNDED_ZERO = -1e-12
"""1 − p − q may round to just below 0."""
_FINE, _NO_ACTION, _BAD_COST, _BAD_INDEX, _BAD_PROBABILITY, _BAD_SUM = range(6)


@record()
class SparseRows(NamedTuple):
    """CSR with unsigned indices. A row may repeat a column, and sums to 1 only roughly."""

    starts: NDArray[Any]
    columns: NDArray[Any]
    entries: NDArray[Any]

    def span(self, row: int) -> tuple[Any, Any]:
        return np.uint64(self.starts[row]), np.uint64(self.starts[row + 1])

    def column(self, first: Any, entry: Any) -> Any:
        """The column of an entry of the row that begins at `first`."""
        return np.uint64(self.columns[entry])

    def prefetch(self, row: int) -> None:
        """One policy's rows lie too far apart for the processor to foresee them."""
        first, last = np.int64(self.starts[row]), np.int64(self.starts[row + 1]) - 1
        prefetch(self.entries, first)
        prefetch(self.entries, (first + last) // 2)
        prefetch(self.entries, last)
        prefetch(self.columns, first)
        prefetch(self.columns, last)


@record()
class DenseRows(NamedTuple):
    width: int
    entries: NDArray[Any]

    def span(self, row: int) -> tuple[Any, Any]:
        return np.uint64(row * self.width), np.uint64((row + 1) * self.width)

    def column(self, first: Any, entry: Any) -> Any:
        return entry - first

    def prefetch(self, row: int) -> None:
        return None


def real_entries(entries: NDArray[Any]) -> NDArray[Any]:
    if entries.dtype.kind not in "fiub":
        raise InputError(f"P must hold real numbers, not {entries.dtype}")
    kind = np.float32 if entries.dtype == np.float32 else np.float64
    if entries.dtype != kind or not entries.flags.carray:
        instead = "pass a sparse matrix, or a C-ordered array of floats, which are read in place"
        require_memory(entries.size * kind().itemsize, "a copy of P", instead)
    return kernel_ready(entries, kind)


def sparse_rows(matrix: Any) -> SparseRows:
    """A view of a CSR matrix."""
    narrow = matrix.indptr.dtype == matrix.indices.dtype == np.int32
    kind, unsigned = (np.int32, np.uint32) if narrow else (np.int64, np.uint64)
    starts, columns = (
        kernel_ready(indices, kind).view(unsigned) for indices in (matrix.indptr, matrix.indices)
    )
    return SparseRows(starts, columns, real_entries(matrix.data))


def as_csr(rows: Record, width: int) -> "scipy.sparse.csr_array":
    """Rows as a SciPy matrix, which shares the memory of sparse ones."""
    if isinstance(rows, DenseRows):
        needed = 36 * int(np.count_nonzero(rows.entries))
        require_memory(needed, "P in sparse form", "use solve_exact, which reads it in place")
        return scipy.sparse.csr_array(rows.entries.reshape(-1, width))
    kind = np.int32 if rows.starts.itemsize == 4 else np.int64
    arrays = rows.entries, rows.columns.view(kind), rows.starts.view(kind)
    return scipy.sparse.csr_array(arrays, shape=(len(rows.starts) - 1, width))


def stochastic(rows: Record, costs: FloatArray, width: int) -> "scipy.sparse.csr_array":
    """A float64 copy with sorted, positive entries that sum to 1. Unavailable rows are empty."""
    matrix: scipy.sparse.csr_array = as_csr(rows, width).astype(np.float64)
    unavailable = np.repeat(costs == np.inf, np.diff(matrix.indptr))
    matrix.data[unavailable | (matrix.data < 0)] = 0.0
    matrix.eliminate_zeros()
    matrix.sum_duplicates()
    matrix.data /= np.repeat(matrix @ np.ones(width), np.diff(matrix.indptr))
    return matrix


@contextlib.contextmanager
def _numbers(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error


def _matrices(given: Any) -> list[Any] | None:
    """The entries of a list of NumPy or SciPy matrices. Nested lists are an array instead."""
    is_list = isinstance(given, list | tuple) or getattr(given, "dtype", None) == np.object_
    if not is_list or not all(getattr(each, "ndim", 0) == 2 for each in given):
        return None
    return list(given) or None


def _shape(given: Any) -> tuple[int, ...]:
    if (matrices := _matrices(given)) is None:
        return tuple(np.shape(given))
    if len(shapes := {each.shape for each in matrices}) > 1:
        raise ValueError(f"its matrices have different shapes, {sorted(shapes)}")
    return len(matrices), *shapes.pop()


def _by_state(given: Any, states: int, actions: int, first_axis: str | None, name: str) -> Any:
    """An array (S, A, S), or a CSR matrix with row s·A + a."""
    wanted = {"state": (states, actions, states), "action": (actions, states, states)}
    if hasattr(given, "tocsr"):
        if given.shape != (flat := (states * actions, states)):
            raise InputError(
                f"as a sparse matrix, {name} must have shape {flat}, not {given.shape}"
            )
        stacked, first_axis = given.tocsr(), first_axis or "state"
    else:
        matrices = _matrices(given)
        array = given if matrices else np.asarray(given)
        usual = ["action"] if matrices else list(wanted)
        shape, allowed = _shape(array), [first_axis] if first_axis else usual
        if not (fitting := [axis for axis in allowed if wanted[axis] == shape]):
            forms = " or ".join(f"{wanted[axis]} by {axis}" for axis in allowed)
            raise InputError(f"{name} must have shape {forms}, not {shape}")
        first_axis = fitting[0]
        if matrices is None:
            if len(fitting) > 1 and not np.array_equal(array, array.swapaxes(0, 1)):
                raise InputError(
                    f"with {states} states and as many actions, {name} can be read in two ways; "
                    f'give first_axis="state" for {name}[state, action, next state], '
                    f'or first_axis="action" for {name}[action, state, next state]'
                )
            return array.swapaxes(0, 1) if first_axis == "action" else array
        if not any(map(scipy.sparse.issparse, matrices)):
            return np.stack(list(map(np.asarray, matrices)), axis=int(first_axis == "action"))
        stacked = scipy.sparse.vstack(list(map(scipy.sparse.csr_array, matrices)), format="csr")
    if first_axis == "state":
        return stacked
    return stacked[np.arange(states * actions).reshape(actions, states).T.ravel()]


def _rows(P: Any, states: int, actions: int, first_axis: str | None) -> Record:
    if isinstance(P, SparseRows):  # A reader's finished rows.
        return P
    with _numbers("P"):
        found = _by_state(P, states, actions, first_axis, "P")
    if hasattr(found, "tocsr"):
        return sparse_rows(found)
    return DenseRows(states, real_entries(found).reshape(-1))


def _expected(rows: Record, paid: Any, barred: float) -> FloatArray:
    """For each row. What is paid on a transition that cannot happen plays no part, except that
    `barred` in a row with no transitions marks its action as unavailable."""
    chances = as_csr(rows, paid.shape[-1]).tocoo()
    owners, after, weights = (each[chances.data > 0] for each in (*chances.coords, chances.data))
    count = chances.shape[0]
    table: Any = scipy.sparse.csr_array(paid) if hasattr(paid, "tocsr") else paid.reshape(count, -1)
    figures = np.asarray(table[owners, after], np.float64) if len(owners) else 0.0
    totals, sums = (np.bincount(owners, weights * each, count) * 1.0 for each in (1, figures))
    if len(empty := np.flatnonzero(totals == 0)):
        is_barred: Any = table[empty] == barred
        sums[empty[is_barred.sum(axis=1) > 0]] = barred
    return np.asarray(sums / np.where(totals > 0, totals, 1))


def _read_layout(
    P: Any, payoffs: Any, name: str, first_axis: str | None
) -> tuple[Record, FloatArray]:
    """Rows with row s·A + a, and a copy of the expected "costs" or "rewards", of shape (S, A)."""
    if first_axis not in (None, "state", "action"):
        raise InputError(f'first_axis must be "state" or "action", not {first_axis!r}')
    with _numbers(name):
        shape = _shape(payoffs)
    is_sparse = hasattr(payoffs, "tocsr")
    if len(shape) not in (2, 3) or not all(shape):
        raise InputError(f"{name} must have shape {_FORMS}, not {shape}")
    if len(shape) == 2 and not is_sparse:
        require_memory(8 * math.prod(shape), f"a copy of the {name}", "use fewer states or actions")
        with _numbers(name):
            expected = np.array(payoffs, np.float64, order="C")
        return _rows(P, *shape, first_axis), expected
    states = shape[-1]
    actions, extra = divmod(math.prod(shape[:-1]), states)
    if extra:
        forms = "(S·A, S), as a sparse matrix" if is_sparse else _FORMS
        raise InputError(f"{name} must have shape {forms}, not {shape}")
    rows = _rows(P, states, actions, first_axis)
    with _numbers(name):
        paid = _by_state(payoffs, states, actions, first_axis, name)
        barred = np.inf if name == "costs" else -np.inf
        return rows, _expected(rows, paid, barred).reshape(states, actions)


@record(Dynamics)
class _TableDynamics(NamedTuple):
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

    def anchor(self, values: Values, state: IntArray, t: int) -> float:
        """Each option's probabilities sum to 1, so `here` cancels."""
        return 0.0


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

    state_count: int
    action_count: int
    """How many actions it has, which are the numbers 0, 1, 2, …"""
    box: Box
    costs: FloatArray
    """(S, A), to be minimised: rewards have their sign changed."""
    labels: Sequence[str] | None = None
    """The names of all actions, where each state numbers its own."""
    action_labels: IntArray | None = None
    """There, (S, A): the position of each action's name among `labels`."""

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
        self.rows, self.costs = _read_layout(P, payoffs, f"{self.payoff}s", first_axis)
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
        hint = f"; {mark} marks an action as unavailable" if total == 0 else ""
        problem = {
            _BAD_COST: f"the {self.payoff} is {self.sign * self.costs[state, action]}",
            _BAD_INDEX: "the sparse matrix has an index out of range",
            _BAD_PROBABILITY: f"a probability is {np.fmin.reduce(entries, initial=0):.10g}",
            _BAD_SUM: f"the probabilities sum to {total:.10g}, not 1{hint}",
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
    def _table(self) -> _TableDynamics:
        matrix = self.transition_matrix
        return _TableDynamics(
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
        if (table := other.as_table()) is None or table.rows is self.rows:
            return table is not None
        is_priced_alike = np.array_equal(self.costs, table.costs)
        return is_priced_alike and all(map(np.array_equal, self._table[2:], table._table[2:]))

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

    def option_texts(self, states: IntArray, labels: IntArray) -> list[str]:
        return row_texts(labels, self.action_names)

    def state_name(self, state: IntArray) -> str:
        return _name(self.state_names, state.item())

    def action_name(self, action: IntArray) -> str:
        return _name(self.action_names, action.item())


def _name(names: Sequence[str] | None, number: int) -> str:
    return repr(names[number]) if names is not None and 0 <= number < len(names) else str(number)
