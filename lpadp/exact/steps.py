"""The steps that set the iterative methods apart."""

import math
from typing import NamedTuple

import numpy as np
import scipy

from lpadp.exact.elimination import eliminate
from lpadp.exact.iteration import BellmanIterate, FiniteProblem, Successors
from lpadp.exact.krylov import BYTES_PER_ENTRY, BYTES_PER_STATE, ChainSolver
from lpadp.exact.table import OptionTable
from lpadp.mdp.kinds.tabular import SparseRows
from lpadp.runtime.arrays import FloatArray, IndexArray, scratch
from lpadp.runtime.compiled import Record, record, signed
from lpadp.runtime.memory import memory_limit

_WINDOW_OVERLAP = 1.2
_WINDOW_REDUCTION = 0.05
_WINDOW_STEPS = 20
_APERIODIC = 0.8
"""Undiscounted sweeps go this share of the way, or a periodic chain would never settle."""
_TINY, _SMALL = 40, 150
"""Up to these sizes, elimination is cheaper than any sweeps, and than slow sweeps."""
_CHAIN_BYTES = 1.3e9
"""Past this, a problem that stores no matrix stores only part of a policy's at a time."""
_SLOW = 0.75
"""Sweeps that shrink the residual by less than this lose to BiCGSTAB."""
_ROUGH = 0.1
"""How far the residual of a policy that is still changing is brought down."""
_ROUGH_STEPS = _MOST_SWEEPS = 50
_OPENING_ROUNDS, _OPENING_SWEEPS = 3, 4
"""The first policies are guesses, whose distant future misleads more than it informs."""
_JUMP = 100
"""A residual that grows this many times over shows that rough evaluations misled the policy."""
_PASSES = 2
_SMOOTHING_STEPS = 8
_LAGGING = 8
"""Rounds with no progress after which a long, narrow model is treated as such."""
_SETTLED, _RESTLESS = 0.002, 0.2
"""Shares of the states whose choice changes in a round."""
_WIDEST, _LEAST_LENGTH = 100, 150
"""The mean width of a narrow band on each side, and how many times as long as that it must be."""
_BYTES_PER_BAND_ENTRY = 24
_NEAREST_ONE = 1 - 1e-12
"""Beyond this discount, rounding could leave no pivot."""


@record(Successors)
class _WithinWindow(NamedTuple):
    """The chain until it leaves the states from `first` up to `end`."""

    chain: Record
    first: int
    end: int
    leaving: FloatArray

    def successors(self, state: int, columns: IndexArray, chances: FloatArray) -> int:
        length: int = self.chain.successors(self.first + state, columns, chances)
        self.leaving[0] = 0.0
        for entry in range(min(length, len(columns))):
            if self.first <= signed(columns[entry]) < self.end:
                columns[entry] -= self.first
            else:
                self.leaving[0] += chances[entry]
                chances[entry] = 0.0
        return length

    def diagonal(self, state: int, discount: float, moving: float) -> float:
        return float(1 - discount + moving + discount * self.leaving[0])


class Windows:
    """Schwarz's alternating method, for a discounted problem `excess` times too large."""

    def __init__(self, problem: FiniteProblem, excess: float) -> None:
        self.count = math.ceil(_WINDOW_OVERLAP * excess)
        self._size = int(_WINDOW_OVERLAP * problem.count / self.count)
        self._solver = ChainSolver(self._size, relative=False)

    def improve(self, now: BellmanIterate) -> None:
        problem = now.problem
        first = (problem.count - self._size) * (now.rounds % self.count) // (self.count - 1)
        end = first + self._size
        self._solver.load(
            lambda: _WithinWindow(problem.chain(now.choices), first, end, scratch(1)),
            now.goal.discount,
        )
        correction = self._solver.solve(
            now.residual[first:end], _WINDOW_REDUCTION, _WINDOW_STEPS, now.budget
        )
        if correction is not None:
            now.values[first:end] += correction


def _share(now: BellmanIterate) -> float:
    return _APERIODIC if now.goal.discount == 1 and now.goal.relative else 1.0


def value_iteration(now: BellmanIterate) -> None:
    if _share(now) < 1 or abs(now.centre) > 100 * now.spread:
        now.residual -= now.centre
        now.residual *= _share(now)
    now.values += now.residual


class Sweeps:
    """Modified policy iteration: a number of steps under the greedy policy."""

    def __init__(self) -> None:
        self._spare = np.empty(0)

    def __call__(self, now: BellmanIterate) -> None:
        # Under total cost, values that are too low can favour a policy that never ends.
        safe = now.goal.relative or now.sweep.high <= now.noise
        self.run(now, now.allowed / 4, _share(now), _MOST_SWEEPS if safe else 1)

    def run(
        self, now: BellmanIterate, target: float, share: float, most: int, slow: float = 0.0
    ) -> float:
        """Sweep until the spread is down to `target`, or shrinks by less than `slow` a sweep."""
        table, goal = now.problem, now.goal
        assert isinstance(table, OptionTable)
        if not len(self._spare):
            self._spare = np.empty(table.count)
        centre, spread = now.centre, now.spread
        for done in range(most):
            given = now.choices, now.residual, centre, goal.discount, share, now.values, self._spare
            low, high = table.follow(*given)
            now.residual, self._spare = self._spare, now.residual
            before, centre, spread = spread, goal.centre(low, high), goal.spread(low, high)
            # Sweeps that gain a digit each cost less than the round that they may save.
            enough = spread <= target and not now.allowed / 4 < spread < before / 10
            if enough or (slow and spread > now.spread * slow ** (done - 1.5)):
                break
        return spread


class PolicyEvaluation:
    """Policy iteration: solve (I − discount·P) δ = Tv − v for the greedy policy, and add δ.

    Without a discount, each step stops with a small chance, which falls whenever it is what holds
    the residual up. So a policy that has several recurrent classes, or never ends, does no harm.
    """

    def __init__(self, exact: bool = True) -> None:
        self._exact = exact
        self._solver: ChainSolver | None = None
        self._loaded = 0, 0.0
        """The round whose policy the solver holds, and its discount."""
        self._stopping, self._held_up = 1e-4, 0.0
        self._most_steps = 1000 if exact else _ROUGH_STEPS
        self._failures, self._lowest, self._misled = 0, np.inf, False

    def __call__(self, now: BellmanIterate) -> None:
        discount = now.goal.discount
        if discount < 1:
            self._lowest = min(self._lowest, now.spread)
            self._misled |= now.spread > _JUMP * self._lowest
        else:
            if now.spread <= 3 * self._held_up:
                self._stopping = max(self._stopping / 30, 1e-15)
            discount -= self._stopping
        correction = self._correction(now, discount)
        if correction is None:
            self._recover(now)
            return
        if now.goal.relative:
            correction -= correction[0]
        now.values += correction
        if now.goal.discount == 1:
            self._held_up = self._stopping * now.goal.spread(correction.min(), correction.max())

    def _correction(self, now: BellmanIterate, discount: float) -> FloatArray | None:
        problem = now.problem
        if problem.count <= _SMALL:
            eliminate(problem.chain(now.choices), discount, now.residual)
            return now.residual
        solver = self.loaded(now, discount)
        return solver.solve(now.residual, self._reduction(now), self._most_steps, now.budget)

    def loaded(self, now: BellmanIterate, discount: float) -> ChainSolver:
        problem = now.problem
        if self._solver is None:
            self._solver = ChainSolver(problem.count, now.goal.relative)
        if now.sweep.changed or self._loaded != (now.rounds - 1, discount):
            self._solver.load(lambda: problem.chain(now.choices), discount)
        self._loaded = now.rounds, discount
        return self._solver

    def absorbs(self) -> bool:
        return self._solver is not None and self._solver.absorbs()

    def _reduction(self, now: BellmanIterate) -> float:
        """A policy that is still changing is not worth evaluating well."""
        if self._exact:
            return 1e-6
        rough = 0.0 if self._misled else min(_ROUGH, _changing(now)) * 0.5 ** (now.idle // 8)
        return max(rough, min(0.1 * now.allowed / now.spread, 0.1), 1e-6)

    def _recover(self, now: BellmanIterate) -> None:
        """Value iteration cannot fail, so take more of it each time that BiCGSTAB does."""
        self._failures += 1
        self._most_steps = min(2 * self._most_steps, 2000)
        self._stopping, self._held_up = min(10 * self._stopping, 1e-2), 0.0
        for _ in range(4 << min(self._failures, 10)):
            if now.budget.spent:
                break
            now.back_up()
            value_iteration(now)


def is_narrow(table: OptionTable) -> bool:
    """Whether the envelope of all moves, which holds every policy's factors, is a narrow band."""
    if not isinstance(rows := table.rows, SparseRows):
        return False
    states = np.arange(table.count)
    widest = min(_WIDEST, table.count / _LEAST_LENGTH)
    lowest = np.minimum.reduceat(rows.columns, rows.starts[table.starts[:-1]].astype(np.int64))
    if np.maximum(states - lowest, 0).mean() > widest:  # Known before the matrix is copied.
        return False
    first_source, matrix = states.copy(), table.matrix
    sources = np.repeat(states, np.diff(matrix.indptr[table.starts]))
    np.minimum.at(first_source, matrix.indices, sources)
    has_room = _BYTES_PER_BAND_ENTRY * widest * table.count <= memory_limit()
    return has_room and bool((states - first_source).mean() <= widest)


class _Narrow(PolicyEvaluation):
    """For a long, narrow model, in which a round moves a policy's borders by only one step.

    Gauss–Seidel passes move them far. They do not ensure progress, so their number is limited.
    """

    def __init__(self, table: OptionTable) -> None:
        super().__init__()
        self._table, self._passes_left = table, _most_passes(table.count)
        self._stopping = 1e-6

    def __call__(self, now: BellmanIterate) -> None:
        if now.sweep.changed and self._passes_left:
            self._passes_left -= 1
            _relax(now, self._table, float(np.quantile(now.residual, 0.9)))
        super().__call__(now)

    def _correction(self, now: BellmanIterate, discount: float) -> FloatArray:
        """By an LU factor. The diagonal dominates, so no pivot need leave the band."""
        from scipy.sparse.linalg import splu

        table = self._table
        moves = min(discount, _NEAREST_ONE) * table.matrix[table.options(now.choices)]
        matrix = scipy.sparse.csc_array(scipy.sparse.eye_array(table.count) - moves)
        factors: Record = splu(matrix, "NATURAL", diag_pivot_thresh=0, relax=1, panel_size=1)
        return np.asarray(factors.solve(now.residual - now.residual.mean()))


class Adaptive:
    """The default: plain sweeps for as long as they converge fast, then rough evaluations.

    Where news of a distant goal has yet to arrive, values are flat, and the error of a rough
    evaluation would pick the policy. There it descends from above instead, and never overshoots.
    """

    def __init__(self) -> None:
        self._sweeps: Sweeps | None = Sweeps()
        self._evaluation = PolicyEvaluation(exact=False)
        self._windows: Windows | None = None
        self._descending = self._descended = self._has_lagged = False
        self._restless, self._descents_left, self._spread = 0, 0, np.inf

    def __call__(self, now: BellmanIterate) -> None:
        problem = now.problem
        if not isinstance(problem, OptionTable):
            self._without_matrix(now)
            return
        if problem.count > _SMALL and not isinstance(self._evaluation, _Narrow):
            self._choose_direction(now)
        if self._descending:
            self._descend(now, problem)
            return
        if self._sweeps is not None and problem.count > _TINY:
            target = max(now.spread * min(_ROUGH, _changing(now)), now.allowed / 4)
            if now.rounds <= _OPENING_ROUNDS:
                self._sweeps.run(now, target, 1.0, _OPENING_SWEEPS)
                return
            if self._sweeps.run(now, target, 1.0, _MOST_SWEEPS, _SLOW) <= target:
                return
            self._sweeps = None
        if now.idle >= _LAGGING and not self._has_lagged:
            self._has_lagged = True
            if now.goal.relative and problem.count > _SMALL and is_narrow(problem):
                self._evaluation = _Narrow(problem)
        self._evaluation(now)

    def _without_matrix(self, now: BellmanIterate) -> None:
        problem = now.problem
        per_state = BYTES_PER_STATE + BYTES_PER_ENTRY * problem.row_length
        if (excess := problem.count * per_state / _CHAIN_BYTES) <= 1:
            self._evaluation(now)
            return
        if now.rounds == 1 and now.goal.discount < 1:
            self._windows = Windows(problem, excess)
        if self._windows is not None and now.idle < 20 * self._windows.count:
            self._windows.improve(now)
        else:
            self._windows = None
            value_iteration(now)

    def _choose_direction(self, now: BellmanIterate) -> None:
        slow, self._spread = now.spread > self._spread / 2, now.spread
        if self._descending:
            settled = _changing(now) < _SETTLED
            self._restless = self._restless + 1 if slow and settled else 0
            self._descents_left -= 1
            self._descending = self._restless < 3 and self._descents_left > 0
        elif not self._descended:
            self._restless = self._restless + 1 if slow and _changing(now) > _RESTLESS else 0
            if now.rounds == 1:
                sample = now.residual[:: 1 + now.problem.count // 200]
                flat = np.count_nonzero(sample >= now.sweep.high - 1e-3 * now.spread)
                self._descending = bool(flat > len(sample) / 2)
            elif self._restless >= 4 and (self._restless > 20 or self._evaluation.absorbs()):
                self._descending = True
                if now.goal.relative:
                    now.values.fill(0)
                    now.back_up()
            if self._descending:
                self._descended, self._restless, self._sweeps = True, 0, None
                self._descents_left = _most_passes(now.problem.count)

    def _descend(self, now: BellmanIterate, table: OptionTable) -> None:
        """Gauss–Seidel passes carry the news across the model, and the new policy deepens it."""
        if now.rounds > 1:
            _relax(now, table, now.sweep.high if now.goal.relative else 0.0)
        now.residual -= now.sweep.high if now.goal.relative else 0.0
        solver = self._evaluation.loaded(now, min(now.goal.discount, 1 - 1e-6))
        solver.smooth(now.values, now.residual, _SMOOTHING_STEPS)


def _most_passes(states: int) -> int:
    return 30 + math.isqrt(states) // 4


def _relax(now: BellmanIterate, table: OptionTable, gain: float) -> None:
    for turn in range(_PASSES):
        table.relax(now.values, now.goal.discount, gain, turn % 2 == 0)
    now.back_up()


def _changing(now: BellmanIterate) -> float:
    """The share of the states whose choice changed in the last backup."""
    return 1.0 if now.rounds == 1 else now.sweep.changed / now.problem.count
