"""Evaluate a policy on one window of states at a time, where the whole chain would not fit."""

import math
from typing import NamedTuple

from lpadp.exact.iteration import Iterate
from lpadp.exact.krylov import ChainSolver
from lpadp.exact.problem import Problem, Successors
from lpadp.mdp.arrays import FloatArray, IndexArray, scratch
from lpadp.mdp.compiled import Record, record, signed

_OVERLAP = 1.2
_REDUCTION, _MOST_STEPS = 0.05, 20


@record(Successors)
class _Window(NamedTuple):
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

    def __init__(self, problem: Problem, excess: float) -> None:
        self.count = math.ceil(_OVERLAP * excess)
        self._size = int(_OVERLAP * problem.count / self.count)
        self._solver = ChainSolver(self._size, relative=False)

    def improve(self, now: Iterate) -> None:
        problem = now.problem
        first = (problem.count - self._size) * (now.rounds % self.count) // (self.count - 1)
        end = first + self._size
        self._solver.load(
            lambda: _Window(problem.chain(now.choices), first, end, scratch(1)), now.goal.discount
        )
        correction = self._solver.solve(
            now.residual[first:end], _REDUCTION, _MOST_STEPS, now.budget
        )
        if correction is not None:
            now.values[first:end] += correction
