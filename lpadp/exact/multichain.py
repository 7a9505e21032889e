"""Howard's policy iteration for average cost, where the gain may differ between states."""

import numpy as np
from scipy.sparse import csr_array

from lpadp.exact import markov
from lpadp.exact.iteration import Answer, Limits
from lpadp.exact.table import Table
from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.budget import Budget

_TIE = 1e-12
"""Relative differences below this are rounding. The current choice wins a tie, or it may cycle."""


def _improved(table: Table, options: IntArray, scores: FloatArray, tie: float) -> IntArray:
    best = table.least(scores)
    return np.where(scores[best] < scores[options] - tie, best, options)


def least_spread(table: Table, residual: FloatArray) -> float:
    """By how much some optimal gains must differ, whatever the values behind this residual.

    In a class that no action leaves, the gain lies within the range of the class's own residuals.
    """
    matrix = table.matrix
    by_state = matrix.data, matrix.indices, matrix.indptr[table.starts]
    moves = csr_array(by_state, (table.count, table.count), copy=True)
    moves.sum_duplicates()
    chain = markov.Chain(moves, Budget(None))
    order = np.argsort(chain.classes)
    firsts = np.flatnonzero(np.diff(chain.classes[order], prepend=-1))
    own = residual[chain.recurrent][order]
    return float(np.minimum.reduceat(own, firsts).max() - np.maximum.reduceat(own, firsts).min())


def solve_multichain(table: Table, options: IntArray, limits: Limits, so_far: Answer) -> Answer:
    """Lower the expected gain of the next state where possible, and else the bias.

    Once no action lowers the gain, it is optimal to within the worst violation of
    g + h ≤ c + P h among the actions that keep it (Puterman 1994, chapter 9).
    """
    matrix, owners = table.matrix, table.owners
    unavailable = np.where(table.costs < np.inf, 0, np.inf)
    answer, seen = so_far, set()
    try:
        while hash(options.tobytes()) not in seen and answer.rounds < limits.rounds:
            seen.add(hash(options.tobytes()))
            if limits.budget.spent:
                raise markov.OutOfTime
            chain, costs = markov.Chain(matrix[options], limits.budget), table.costs[options]
            gains = chain.gains(costs)
            bias, actions = chain.bias(costs, gains), table.option_actions(options)
            answer = Answer(bias, actions, "iteration_limit", answer.rounds + 1, None, gains)
            tie = _TIE * np.abs(costs).max()
            drift = matrix @ gains - gains[owners] + unavailable
            if not np.array_equal(better := _improved(table, options, drift, tie), options):
                options = better
                continue
            excess = table.costs + matrix @ bias - (bias + gains)[owners]
            excess[drift > drift[options][owners] + tie] = np.inf
            answer.error = tie + max(-excess.min(), 0) + max(excess[options].max(), 0)
            if answer.error <= limits.tol * max(np.abs(gains).min(), min(np.abs(costs).max(), 1)):
                answer.status = "solved"
                break
            options = _improved(table, options, excess, tie + _TIE * np.abs(bias).max())
    except markov.OutOfTime:
        answer.status = "time_limit"
    except KeyboardInterrupt:
        answer.status = "interrupted"
    return answer
