"""The values and visits of one Markov chain, to the limit of rounding."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph, csr_array

from lpadp.exact.iteration import quiet_overflow, require_finite
from lpadp.exact.krylov import ChainSolver
from lpadp.exact.problem import Successors
from lpadp.mdp.arrays import BoolArray, FloatArray, IndexArray, IntArray
from lpadp.mdp.budget import Budget
from lpadp.mdp.compiled import Record, record, signed
from lpadp.mdp.errors import SolveError
from lpadp.mdp.interrupts import aside
from lpadp.mdp.rows import sparse_rows

_FACTORED_STATES = 600
"""Past this, a sparse LU factor can fill in so much that it is only the last resort."""
_EXACT, _ACCEPTED = 2e-15, 1e-11
"""Residuals, relative to the largest term of the equations."""
_ACCEPTED_IF_SINGULAR = 1e-9
"""Such equations are only as consistent as the stationary shares that they were made from."""

Inverse = Callable[[FloatArray], FloatArray | None]


@record(Successors)
class _Explicit(NamedTuple):
    rows: Record
    diagonals: FloatArray

    def successors(self, state: int, columns: IndexArray, chances: FloatArray) -> int:
        first, end = self.rows.span(state)
        if signed(end - first) <= len(columns):
            for entry in range(first, end):
                columns[entry - first] = self.rows.column(first, entry)
                chances[entry - first] = self.rows.entries[entry]
        return signed(end - first)

    def diagonal(self, state: int, discount: float, moving: float) -> float:
        return float(self.diagonals[state])


class System:
    """The equations (I − Q) x = b and x (I − Q) = b, for moves Q and chances of leaving.

    The diagonal is summed from the rest, since 1 − Q[i, i] would lose the digits of rare moves.
    Where nothing leaves, the equations must be consistent, and any solution is returned.
    """

    def __init__(self, moves: csr_array, leaving: FloatArray, budget: Budget) -> None:
        self._moves = csr_array(moves - scipy.sparse.diags_array(moves.diagonal()))
        self._leaving, self._budget = leaving, budget
        self._diagonal: FloatArray = leaving + self._moves.sum(axis=1)

    def _padding(self, share: float) -> FloatArray:
        """A little more leaving, which makes a singular matrix regular."""
        return np.where(self._diagonal > 0, share * self._diagonal, 1.0)

    def _by_factors(self, transposed: bool) -> Inverse:
        from scipy.sparse.linalg import splu

        diagonal = scipy.sparse.diags_array(self._diagonal + self._padding(1e-14))
        factors: Record = aside(lambda: splu(scipy.sparse.csc_array(diagonal - self._moves)))
        return lambda residual: factors.solve(residual, "T" if transposed else "N")

    def _by_krylov(self, transposed: bool) -> Inverse:
        rounded = self._moves.astype(np.float32)
        count = len(self._diagonal)
        diagonal = self._leaving + rounded @ np.ones(count) + self._padding(1e-9)
        chain = _Explicit(sparse_rows(csr_array(rounded.T) if transposed else rounded), diagonal)
        solver = ChainSolver(count, relative=False)
        solver.load(lambda: chain, 1.0)
        return lambda residual: solver.solve(residual, 1e-5, 500, self._budget)

    @quiet_overflow
    def solve(
        self,
        given: FloatArray,
        transposed: bool = False,
        guess: FloatArray | None = None,
        accuracy: float = _EXACT,
    ) -> FloatArray:
        """In units near the largest given figure, so that only the solution can overflow."""
        _, power = np.frexp(np.abs(require_finite(given)).max(initial=0))
        start = None if guess is None else np.ldexp(guess, -power)
        x = self._refine(np.ldexp(given, -power), transposed, start, accuracy)
        return require_finite(np.ldexp(x, power))

    def _refine(
        self, given: FloatArray, transposed: bool, guess: FloatArray | None, accuracy: float
    ) -> FloatArray:
        """Refine a solution with one approximate inverse and, if that stalls, with the next."""
        moves = self._moves.T if transposed else self._moves

        def misfit(x: FloatArray) -> tuple[FloatArray, float]:
            own = self._diagonal * x
            residual = given + moves @ x - own
            size = max(np.abs(own).max(initial=0), np.abs(given).max(initial=0), 1e-300)
            return residual, np.abs(residual).max(initial=0) / size

        x = np.zeros(len(given)) if guess is None else guess
        residual, error = misfit(x)
        methods = [self._by_krylov] * (len(x) > _FACTORED_STATES) + [self._by_factors]
        for method in methods:
            inverse, setbacks = method(transposed) if error > accuracy else None, 0
            while inverse and error > accuracy and setbacks < (1 if error < _ACCEPTED else 4):
                if self._budget.spent:
                    raise OutOfTime("time ran out while evaluating a policy")
                if (correction := inverse(residual)) is None:
                    residual = misfit(x)[0]
                    break
                x, before = x + correction, error
                residual, error = misfit(x)
                setbacks += not error < before / 2
            if error <= max(accuracy, _ACCEPTED if self._leaving.any() else _ACCEPTED_IF_SINGULAR):
                return x
        raise SolveError("the policy's chain mixes too slowly to be evaluated in floating point")


class OutOfTime(SolveError):
    pass


def reaching(moves: csr_array, targets: BoolArray) -> BoolArray:
    """The states from which a target can be reached."""
    count = len(targets)
    back: Record = scipy.sparse.vstack(
        [csr_array(moves.T), csr_array(targets[None].astype(float))], "csr"
    )
    back.resize((count + 1, count + 1))
    found = np.zeros(count + 1, np.bool_)
    found[csgraph.breadth_first_order(back, count, return_predecessors=False)] = True
    return found[:count]


def within(moves: csr_array, inside: BoolArray, budget: Budget) -> System:
    """The chain until it first leaves these states."""
    rows = moves[inside]
    return System(rows[:, inside], rows @ (~inside).astype(float), budget)


class Chain:
    """An undiscounted chain, split into its recurrent classes and its transient states."""

    def __init__(self, moves: csr_array, budget: Budget) -> None:
        self.moves, self._budget = moves, budget
        count, labels = csgraph.connected_components(moves, connection="strong")
        sources = np.repeat(labels, np.diff(moves.indptr))
        closed = np.ones(count, np.bool_)
        closed[sources[sources != labels[moves.indices]]] = False
        self.recurrent: BoolArray = closed[labels]
        self.classes: IntArray = (np.cumsum(closed) - 1)[labels[self.recurrent]]
        """The class of each recurrent state."""
        self._inside = within(moves, self.recurrent, budget)
        self.transient = within(moves, ~self.recurrent, budget)

    def _class_sums(self, figures: FloatArray) -> FloatArray:
        return np.bincount(self.classes, figures)[self.classes].astype(np.float64)

    def stationary_within(self, accuracy: float = _EXACT) -> FloatArray:
        """For each recurrent state, its share of the steps in its class."""
        shares = 1 / self._class_sums(np.ones(len(self.classes)))
        shares = self._inside.solve(np.zeros(len(shares)), True, shares, accuracy)
        shares = np.maximum(shares / self._class_sums(shares), 0)
        return shares / self._class_sums(shares)

    @cached_property
    def _shares(self) -> FloatArray:
        return self.stationary_within()

    def _extended(self, recurrent: FloatArray, costs: FloatArray | float = 0.0) -> FloatArray:
        """The solution of x = costs + P x that has these figures on the recurrent states."""
        x = np.zeros(len(self.recurrent))
        x[self.recurrent] = recurrent
        x[~self.recurrent] = self.transient.solve((costs + self.moves @ x)[~self.recurrent])
        return x

    def gains(self, costs: FloatArray) -> FloatArray:
        gains = self._class_sums(self._shares * costs[self.recurrent])
        return np.full(len(costs), gains[0]) if np.ptp(gains) == 0 else self._extended(gains)

    def bias(self, costs: FloatArray, gains: FloatArray) -> FloatArray:
        """The solution of g + h = c + P h whose long-run mean is 0 from every state."""
        excess = (costs - gains)[self.recurrent]
        bias = self._inside.solve(excess - self._class_sums(self._shares * excess))
        return self._extended(bias - self._class_sums(self._shares * bias), costs - gains)

    def visits(self, start: int) -> FloatArray:
        """The expected visits to each transient state, and 0 for the recurrent ones."""
        visits = np.zeros(len(self.recurrent))
        visits[start] = not self.recurrent[start]
        visits[~self.recurrent] = self.transient.solve(visits[~self.recurrent], transposed=True)
        return np.maximum(visits, 0)

    def stationary(self, start: int, accuracy: float = _EXACT) -> FloatArray:
        """The long-run share of the steps in each state."""
        shares = self._shares if accuracy == _EXACT else self.stationary_within(accuracy)
        if self.classes.max() > 0:
            arrivals = self.visits(start) @ self.moves
            arrivals[start] += 1
            shares = shares * self._class_sums(arrivals[self.recurrent])
        distribution = np.zeros(len(self.recurrent))
        distribution[self.recurrent] = shares / shares.sum()
        return distribution


def discounted(moves: csr_array, discount: float, budget: Budget) -> System:
    return System(discount * moves, np.full(moves.shape[0], 1 - discount), budget)
