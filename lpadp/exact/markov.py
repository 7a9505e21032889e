"""The values and visits of one Markov chain, to the limit of rounding."""

import contextlib
import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph, csr_array

from lpadp.exact.elimination import MOST_WORK, DecimalFactors, cheap_order, decimals, with_digits
from lpadp.exact.iteration import (
    SHARPER,
    Successors,
    is_mostly_free,
    quiet_overflow,
    require_finite,
    typical_cost,
)
from lpadp.exact.krylov import ChainSolver
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.kinds.tabular import sparse_rows
from lpadp.runtime.arrays import BoolArray, FloatArray, IndexArray, IntArray
from lpadp.runtime.compiled import Record, record, signed
from lpadp.runtime.errors import SolveError
from lpadp.runtime.interrupts import aside
from lpadp.runtime.time_limits import Budget

_FACTORED_STATES = 600
"""Past this, a sparse LU factor can fill in so much that it is only the last resort."""
_PLANAR_STATES = 120_000
_SHARP_STATES = 1000
"""Up to this many, it costs little to make small figures accurate beside their own size."""
_EXACT, _ACCEPTED = 2e-15, 1e-11
"""Residuals, relative to the terms of their own equations."""
_ACCEPTED_IF_SINGULAR = 1e-9
_LEFT = 1e-5
"""The largest residual that is accepted, relative to the largest given figure."""
_GUESSED = 1e-8
"""The accuracy of the shares that only choose the anchors."""
_SMALL_SHARE = 1e-9
"""Shares down to this are accurate each by itself, since a huge cost may multiply them."""
_RANGE = 1e4
"""Up to this many typical costs, a solution is as accurate as its largest figure."""
_SLOW, _HOPELESS = 1e7, 1e12
"""Moves until a chain leaves. Rounding grows by this much, unless nothing is subtracted."""
_DIGITS = 38
_CORRECTIONS = 3
_RARE_ANCHOR = 100
"""An anchor gives way to a state that is visited this many times as often."""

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


class TooSlow(SolveError):
    def __init__(self) -> None:
        super().__init__("the policy's chain mixes too slowly to be evaluated in floating point")


def _is_planar(moves: csr_array) -> bool:
    """Whether, but for a few hubs, n states have an order in which moves span about √n places."""
    if (count := moves.shape[0]) > _PLANAR_STATES:
        return False
    both = moves + moves.T + scipy.sparse.eye_array(count)
    others = np.sort(np.argsort(np.diff(both.indptr))[: count - math.isqrt(count)])
    both = both[others][:, others]
    places = np.argsort(csgraph.reverse_cuthill_mckee(both, symmetric_mode=True))
    widths = places - np.minimum.reduceat(places[both.indices], both.indptr[:-1])
    return bool(widths.mean() <= 1.5 * math.sqrt(count))


def _floor(costs: FloatArray) -> float:
    is_sharp = is_mostly_free(costs) or len(costs) <= _SHARP_STATES
    return _RANGE * (SHARPER if is_sharp else 1.0) * typical_cost(costs)


class System:
    """The equations (I − Q) x = b and x (I − Q) = b, for moves Q and chances of leaving.

    The diagonal is summed from the rest, since 1 − Q[i, i] would lose the digits of rare moves.
    Where nothing leaves, the equations must be consistent, and `refined` gives any solution.
    """

    def __init__(self, moves: csr_array, leaving: FloatArray, budget: Budget) -> None:
        self.moves = csr_array(moves - scipy.sparse.diags_array(moves.diagonal()))
        self._leaving, self._budget = leaving, budget
        self._diagonal: FloatArray = leaving + self.moves.sum(axis=1)
        self._inverses: dict[tuple[str, bool], Inverse] = {}
        self._is_cheap: bool = len(leaving) <= _FACTORED_STATES

    def expect_slow(self) -> None:
        """Go straight to sparse LU factors if the moves are as local as on a plane."""
        self._is_cheap = self._is_cheap or _is_planar(self.moves)

    def _padding(self, share: float) -> FloatArray:
        """A little more leaving, which makes a singular matrix regular."""
        return np.where(self._diagonal > 0, share * self._diagonal, 1.0)

    def _by_factors(self, transposed: bool) -> Inverse:
        from scipy.sparse.linalg import splu

        diagonal = scipy.sparse.diags_array(self._diagonal + self._padding(1e-14))
        matrix = scipy.sparse.csc_array(diagonal - self.moves)
        try:  # Pivots off the diagonal would mix the equations of large figures into the others.
            factors: Record = aside(lambda: splu(matrix, diag_pivot_thresh=0))
        except RuntimeError:
            raise TooSlow from None
        return lambda residual: factors.solve(residual, "T" if transposed else "N")

    def _by_krylov(self, transposed: bool) -> Inverse:
        rounded = self.moves.astype(np.float32)
        count = len(self._diagonal)
        padding = self._padding(1e-14 if self._leaving.any() else 1e-9)
        diagonal = self._leaving + rounded @ np.ones(count) + padding
        chain = _Explicit(sparse_rows(csr_array(rounded.T) if transposed else rounded), diagonal)
        solver = ChainSolver(count, relative=False)
        solver.load(lambda: chain, 1.0)
        budget = self._budget
        return lambda residual: solver.solve(residual, 1e-5, 500, budget)

    @cached_property
    def _slowness(self) -> float:
        """About the most moves that the chain makes before it leaves. Few count as none."""
        if (self._diagonal <= _SLOW * self._leaving).all():
            return 0.0
        try:
            moves = np.abs(self.refined(self._diagonal, accuracy=0.01 / _SLOW)).max()
            return float(moves if moves <= _SLOW else np.abs(self.refined(self._diagonal)).max())
        except TooSlow:
            return np.inf

    @cached_property
    def _elimination(self) -> DecimalFactors | None:
        if (order := cheap_order(self.moves, MOST_WORK, self._budget)) is None:
            return None
        with with_digits(_DIGITS):
            return DecimalFactors(self.moves, decimals(self._leaving), order, self._budget)

    @quiet_overflow
    def _corrected(self, given: FloatArray, x: FloatArray, floor: float) -> FloatArray:
        """Residuals summed over differences keep the digits that a slow chain magnifies."""
        rows, columns = (moves := self.moves.tocoo()).coords
        for _ in range(_CORRECTIONS):
            rises = np.bincount(rows, moves.data * (x[columns] - x[rows]), len(x))
            x = x + self.refined(given + rises - self._leaving * x, floor=_EXACT * floor)
        return x

    def solve(
        self, given: FloatArray, transposed: bool = False, accuracy: float = _EXACT
    ) -> FloatArray:
        """Each figure is accurate beside its own size, or a typical given one where that is more.

        A transposed solution is accurate beside its largest figure.
        """
        floor = np.inf if transposed else _floor(given)
        return require_finite(self.unchecked(given, transposed, None, accuracy, floor))

    def unchecked(
        self,
        given: FloatArray,
        transposed: bool,
        guess: FloatArray | None,
        accuracy: float,
        floor: float,
    ) -> FloatArray:
        """A solution that may have overflowed."""
        if not require_finite(given).any():
            return np.zeros(len(given))
        if accuracy > _EXACT or self._slowness <= _SLOW:
            return self.refined(given, transposed, guess, accuracy, floor)
        if self._slowness <= _HOPELESS and not transposed:
            return self._corrected(given, self.refined(given, False, guess, floor=floor), floor)
        if self._elimination is not None:
            with with_digits(_DIGITS):
                return self._elimination.solve(decimals(given), transposed).astype(np.float64)
        if self._slowness > _HOPELESS:
            raise TooSlow
        return self.refined(given, transposed, guess, accuracy, floor)

    @quiet_overflow
    def refined(
        self,
        given: FloatArray,
        transposed: bool = False,
        guess: FloatArray | None = None,
        accuracy: float = _EXACT,
        floor: float = np.inf,
    ) -> FloatArray:
        """A solution with small residuals, in which figures below `floor` count as that large.

        It works in units near the largest given figure, so that only the solution can overflow.
        It refines with one approximate inverse and, if that stalls, with the next.
        """
        _, power = np.frexp(np.abs(given).max(initial=0))
        x = np.zeros(len(given)) if guess is None else np.ldexp(guess, -power)
        given, floor = np.ldexp(given, -power), float(np.ldexp(floor, -power))
        moves, is_singular = self.moves.T if transposed else self.moves, not self._leaving.any()
        accepted = max(accuracy, _ACCEPTED_IF_SINGULAR if is_singular else _ACCEPTED)

        def misfit(x: FloatArray) -> tuple[FloatArray, FloatArray]:
            """Each residual, and its share of the terms of its equation."""
            residual, sizes = given + moves @ x - self._diagonal * x, np.abs(x)
            if is_singular:
                terms = (self._diagonal * sizes).max(initial=0)
            else:
                own = self._diagonal * np.maximum(sizes, min(floor, sizes.max()))
                terms = np.maximum(np.maximum(own, moves @ sizes), np.abs(given))
            return residual, np.abs(residual) / np.maximum(terms, 1e-300)

        residual, errors = misfit(x)
        is_cheap = self._is_cheap or ("_by_factors", transposed) in self._inverses
        for method in [self._by_factors] if is_cheap else [self._by_krylov, self._by_factors]:
            goal, setbacks, before = accuracy, 0, np.inf
            while errors.max(initial=0) > goal and setbacks < 4:
                self._budget.check()
                # The rounding in the equations of large figures would drown the others' residuals.
                wanted = residual * (is_singular | (errors > goal / 2))
                largest = np.abs(wanted).argmax()
                if (size := abs(wanted[largest])) > before / 2:
                    if errors[largest] <= accepted and goal < accepted:
                        goal, before = min(max(10 * goal, 2 * errors[largest]), accepted), np.inf
                        continue
                    setbacks += 1
                if (key := (method.__name__, transposed)) not in self._inverses:
                    self._inverses[key] = method(transposed)
                correction = self._inverses[key](wanted)
                if correction is None or not np.abs(correction).max() < 1e300:
                    break
                x, before = x + correction, size
                residual, errors = misfit(x)
            # On a slow chain, a residual that is small beside the solution may still be most of b.
            left = np.abs(residual[errors > accuracy]).max(initial=0)
            if errors.max(initial=0) <= accepted and (is_singular or left <= _LEFT):
                break
        if errors.max(initial=0) > accepted:
            raise TooSlow
        return np.asarray(np.ldexp(x, power))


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

    @cached_property
    def transient(self) -> System:
        return within(self.moves, ~self.recurrent, self._budget)

    def _class_sums(self, figures: FloatArray) -> FloatArray:
        return np.bincount(self.classes, figures)[self.classes].astype(np.float64)

    @np.errstate(divide="ignore", invalid="ignore")
    def _normalised(self, weights: FloatArray) -> FloatArray:
        weights = np.maximum(weights / self._class_sums(weights), 0)
        return weights / self._class_sums(weights)

    def _balanced(self, accuracy: float) -> FloatArray:
        """Shares whose flows balance. In a slow chain they can still be far from the true ones."""
        shares = self._normalised(np.ones(len(self.classes)))
        inside = within(self.moves, self.recurrent, self._budget)
        with contextlib.suppress(TooSlow):
            found = self._normalised(inside.refined(0 * shares, True, shares, accuracy))
            return found if np.isfinite(found).all() else shares
        return shares

    def _largest(self, weights: FloatArray) -> IntArray:
        """The state with the largest weight in each class."""
        order = np.lexsort((-weights, self.classes))
        firsts = order[np.flatnonzero(np.diff(self.classes[order], prepend=-1))]
        return np.flatnonzero(self.recurrent)[firsts]

    @cached_property
    def _guess(self) -> FloatArray:
        return self._balanced(_GUESSED)

    @cached_property
    def anchors(self) -> IntArray:
        """A state of each class that is often visited, so that cycles from it are short."""
        return self._largest(self._guess)

    def _without_anchors(self) -> BoolArray:
        others = self.recurrent.copy()
        others[self.anchors] = False
        return others

    @cached_property
    def _cycles(self) -> System:
        return within(self.moves, self._without_anchors(), self._budget)

    def _shares(self, floor: float = np.inf) -> FloatArray:
        """For each recurrent state, its share of the steps in its class, from visits per cycle."""
        while True:
            others, visits = self._without_anchors(), np.zeros(len(self.recurrent))
            visits[self.recurrent] = self._guess
            visits[self.recurrent] /= np.maximum(visits[self.anchors], 1e-300)[self.classes]
            given = (self.recurrent & ~others) @ self.moves
            found = self._cycles.unchecked(given[others], True, visits[others], _EXACT, floor)
            visits[others], visits[self.anchors] = found, 1.0
            if visits.max() <= _RARE_ANCHOR:
                self._guess = self._normalised(visits[self.recurrent])
                return self._guess
            self.anchors = self._largest(visits[self.recurrent])
            self._guess = (self.recurrent & ~self._without_anchors())[self.recurrent].astype(float)
            del self._cycles

    def _extended(self, recurrent: FloatArray, costs: FloatArray | float = 0.0) -> FloatArray:
        """The solution of x = costs + P x that has these figures on the recurrent states."""
        x = np.zeros(len(self.recurrent))
        x[self.recurrent] = recurrent
        x[~self.recurrent] = self.transient.solve((costs + self.moves @ x)[~self.recurrent])
        return x

    def gains(self, costs: FloatArray) -> FloatArray:
        """A state of huge cost needs its share accurately, however small that is."""
        own = costs[self.recurrent]
        shares = self._shares(_floor(own) / (np.abs(own).max() or 1.0))
        gains = self._class_sums(shares * own)
        return np.full(len(costs), gains[0]) if np.ptp(gains) == 0 else self._extended(gains)

    def bias(self, costs: FloatArray, gains: FloatArray) -> FloatArray:
        """The solution of g + h = c + P h whose long-run mean is 0 from every state."""
        shares, others, bias = self._shares(), self._without_anchors(), np.zeros(len(costs))
        bias[others] = self._cycles.solve((costs - gains)[others])
        bias = bias[self.recurrent]
        return self._extended(bias - self._class_sums(shares * bias), costs - gains)

    def totals(self, costs: FloatArray) -> FloatArray:
        """±inf where a run may collect costs for ever, and NaN where their sum has no limit."""
        busy, totals = self.recurrent & (costs != 0), np.zeros(len(costs))
        totals[~self.recurrent] = self.transient.solve(costs[~self.recurrent])
        if not busy.any():
            return totals
        rising, falling = costs > 0, costs < 0
        if rising[busy].any() and falling[busy].any():
            gains, tiny = self.gains(costs), 1e-12 * self.gains(np.abs(costs))
            rising, falling = gains > tiny, gains < -tiny
        for limit, sources in (np.inf, rising), (-np.inf, falling), (np.nan, ~(rising | falling)):
            with np.errstate(invalid="ignore"):
                totals[reaching(self.moves, busy & sources)] += limit
        return totals

    def until_first(self, costs: FloatArray) -> FloatArray:
        """Each state's total until the chain comes to state 0, which has only its own cost."""
        others = within(self.moves, np.arange(len(costs)) > 0, self._budget)
        return np.append(costs[0], others.solve(costs[1:]))

    def visits(self, first: FloatArray) -> FloatArray:
        """From a distribution: the visits to each transient state, and 0 for the others."""
        visits = np.zeros(len(self.recurrent))
        visits[~self.recurrent] = self.transient.solve(first[~self.recurrent], True)
        return np.maximum(visits, 0)

    def stationary(self, first: FloatArray, accuracy: float = _EXACT) -> FloatArray:
        """The long-run share of the steps in each state."""
        shares = self._shares(_SMALL_SHARE) if accuracy == _EXACT else self._balanced(accuracy)
        if self.classes.max() > 0:
            arrivals = self.visits(first) @ self.moves + first
            shares = shares * self._class_sums(arrivals[self.recurrent])
        distribution = np.zeros(len(self.recurrent))
        distribution[self.recurrent] = shares / shares.sum()
        return distribution


class Process:
    """A chain under a criterion that has no horizon."""

    def __init__(self, moves: csr_array, criterion: Criterion, budget: Budget) -> None:
        self._moves, self._budget = moves, budget
        self._kind, self._discount = criterion.kind, criterion.discount

    @cached_property
    def chain(self) -> Chain:
        return Chain(self._moves, self._budget)

    @cached_property
    def _discounted(self) -> System:
        leaving = np.full(self._moves.shape[0], 1 - self._discount)
        return System(self._discount * self._moves, leaving, self._budget)

    def figures(self, costs: FloatArray) -> FloatArray:
        """From each state: the discounted sum of the costs, their total, or their gain."""
        if self._kind == "discounted":
            return self._discounted.solve(costs)
        return self.chain.totals(costs) if self._kind == "total" else self.chain.gains(costs)

    def values(self, costs: FloatArray, start: int) -> tuple[FloatArray, FloatArray | None]:
        """The values, and any gains. Under average cost the values are 0 at the start."""
        figures = self.figures(costs)
        if self._kind != "average":
            return figures, None
        bias = self.chain.bias(costs, figures)
        return require_finite(bias - bias[start]), figures

    def visits(self, first: FloatArray, accuracy: float = _EXACT) -> FloatArray:
        """From a distribution: the discounted visits to each state, those until the end, or its
        share of the steps."""
        if self._kind == "discounted":
            return np.maximum(self._discounted.solve(first, True, accuracy), 0)
        if self._kind == "total":
            return self.chain.visits(first)
        return self.chain.stationary(first, accuracy)
