"""Tic-tac-toe in which three in a row loses."""

import numpy as np

from lpadp.learning import Store, Table, harmonic
from lpadp.mdp.kinds.functions import MDP
from lpadp.runtime.arrays import FloatArray, IntArray

Board = tuple[int, ...]
PASS = 9
_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
_NEIGHBOURS = np.array(
    [(i, j) for j in range(9) for i in range(j) if j // 3 - i // 3 < 2 > abs(j % 3 - i % 3)]
)


def _has_line(board: Board) -> bool:
    return any(abs(board[a] + board[b] + board[c]) == 3 for a, b, c in _LINES)


def _free(board: Board) -> list[int]:
    return [] if _has_line(board) else [cell for cell in range(9) if not board[cell]]


def _marked(board: Board, cell: int, mark: int) -> Board:
    return board if cell == PASS else (*board[:cell], mark, *board[cell + 1 :])


def _outcomes(board: Board, cell: int) -> list[tuple[float, Board, float]]:
    board = _marked(board, cell, 1)
    replies = [_marked(board, reply, -1) for reply in _free(board)]
    return [(1 / len(replies), after, _has_line(after)) for after in replies] or [(1, board, 0)]


class LoseTicTacToe(MDP):
    """Section 17.6.2. The state is the cells, row by row: 1 for our X, −1 for O and 0 if free.

    The action is a cell, or 9 once the game is over. We start, and earn 1 if O makes a line, so a
    value is the chance of winning. The opponent, who plays at random, is our own.
    """

    def __init__(self) -> None:
        def actions(board: Board) -> list[int]:
            return _free(board) or [PASS]

        super().__init__(actions, _outcomes, (0,) * 9, horizon=5, sense="max", name="tic-tac-toe")

    def post_decision(self, states: IntArray, actions: IntArray, t: int) -> IntArray:
        return np.asarray(states + (actions == np.arange(9)))

    def suggest_store(self, post_decision: bool) -> Store:
        return Table(harmonic(3), initial=0.5)

    @staticmethod
    def features(boards: IntArray) -> FloatArray:
        """The text's basis: 1, and the numbers of X in the centre, in corners, and side by side."""
        ours = boards == 1
        corners, pairs = ours[:, [0, 2, 6, 8]], ours[:, _NEIGHBOURS].all(axis=2)
        return np.column_stack([np.ones(len(ours)), ours[:, 4], corners.sum(1), pairs.sum(1)])
