"""A model from arrays."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from lpadp.mdp.arrays import FloatArray, IntArray, as_floats, kernel_ready
from lpadp.mdp.box import Box
from lpadp.mdp.compiled import Record, record
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.errors import InputError, ModelError, whole_number
from lpadp.mdp.listed import SUM_TOLERANCE
from lpadp.mdp.model import Model
from lpadp.mdp.records import Dynamics, Values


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


def _as_matrix(P: Any, states: int, actions: int) -> scipy.sparse.csr_array:
    """Any of the three forms as a sparse matrix with row s·A + a."""
    if isinstance(P, (list, tuple)):
        matrices = [scipy.sparse.csr_array(matrix) for matrix in P]
        if [matrix.shape for matrix in matrices] != [(states, states)] * actions:
            raise InputError(f"as a list, P must hold {actions} matrices of {states} × {states}")
        order = np.arange(states * actions).reshape(actions, states).T.ravel()
        return scipy.sparse.csr_array(scipy.sparse.vstack(matrices, format="csr")[order])
    wanted = (states * actions, states) if scipy.sparse.issparse(P) else (states, actions, states)
    if np.shape(P) != wanted:
        raise InputError(f"P must have shape {wanted}, not {np.shape(P)}")
    return scipy.sparse.csr_array(P.reshape(states * actions, states))


class TabularMDP(Model):
    """A model from transition probabilities `P` and `costs` or `rewards` of shape (S, A).

    `P` is a sparse matrix (S·A, S) with row s·A + a, an array (S, A, S), or a list of A matrices
    (S, S). A cost of +inf or a reward of −inf marks an unavailable action.
    """

    box: Box

    def __init__(
        self,
        P: Any,
        costs: ArrayLike | None = None,
        *,
        rewards: ArrayLike | None = None,
        discount: float | None = None,
        horizon: int | None = None,
        criterion: str | None = None,
        terminal: ArrayLike = 0.0,
        start: int = 0,
        name: str = "model",
    ) -> None:
        if (costs is None) == (rewards is None):
            raise InputError("give either costs or rewards")
        self.name, self.sense = name, "min" if rewards is None else "max"
        self.criterion = Criterion.of(discount, horizon, criterion)
        table = self.sign * np.asarray(costs if rewards is None else rewards, np.float64)
        if table.ndim != 2 or not table.size:
            raise InputError(f"{self.payoff}s must have shape (S, A), not {table.shape}")
        self.state_count, self.action_count = table.shape
        self.box = Box(np.zeros(1, np.int64), np.array([self.state_count - 1]))
        self.start = np.array([whole_number("start", start, 0)])
        self.as_states(self.start)
        self._terminal = np.broadcast_to(as_floats(terminal, "terminal"), self.state_count)
        matrix = _as_matrix(P, *table.shape).astype(np.float64)
        lengths = np.diff(matrix.indptr)
        sums = self._checked_sums(matrix, table)
        self._table = _Table(
            self.action_count,
            kernel_ready(table.ravel(), np.float64),
            kernel_ready(matrix.indptr, np.int64),
            kernel_ready(matrix.indices[:, None], np.int64),
            matrix.data / np.repeat(sums, lengths),
        )

    def _checked_sums(self, matrix: scipy.sparse.csr_array, costs: FloatArray) -> FloatArray:
        available = costs.ravel() != np.inf
        sums = np.where(available, matrix.sum(axis=1), 1.0)
        least = np.where(available, matrix.min(axis=1).toarray().ravel(), 0.0)
        for broken, figures, problem in (
            (~(costs.ravel() > -np.inf), self.sign * costs.ravel(), f"the {self.payoff} is"),
            (~(least >= -1e-12), least, "a probability is"),
            (~(np.abs(sums - 1) <= SUM_TOLERANCE), sums, "the probabilities sum to"),
        ):
            if broken.any():
                row = int(np.argmax(broken))
                state, action = divmod(row, self.action_count)
                raise ModelError(f"state {state}, action {action}: {problem} {figures[row]:.10g}")
        if (stuck := (costs == np.inf).all(axis=1)).any():
            raise ModelError(f"state {np.argmax(stuck)} has no available action")
        return sums

    def dynamics(self) -> AbstractContextManager[Record]:
        return nullcontext(self._table)

    def terminal(self, states: IntArray) -> FloatArray:
        return self._terminal[states[:, 0]]

    def same_dynamics(self, other: Model) -> bool:
        return isinstance(other, TabularMDP) and other._table is self._table

    def state_name(self, state: IntArray) -> str:
        return str(state.item())
