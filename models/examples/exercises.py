"""Small problems whose outcomes can be listed, so that learning can be checked exactly."""

import math

import numpy as np

from lpadp.basis import Polynomial
from lpadp.learning import Linear, Store, Table, harmonic
from lpadp.mdp import MDP, TabularMDP
from lpadp.runtime import FloatArray, IntArray, whole_number

State = tuple[int, ...]
Outcomes = list[tuple[float, State, float]]

PASS = 9
"""The action once a game of tic-tac-toe is over."""
_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
_NEIGHBOURS = np.array(
    [(i, j) for j in range(9) for i in range(j) if max(j // 3 - i // 3, abs(j % 3 - i % 3)) == 1]
)


def exploration_trap(discount: float = 0.9) -> TabularMDP:
    """Figure 17.6. Staying (action 0) earns nothing; leaving state 0 earns −5, and returning 20.

    The discount is our own.
    """
    moves = np.array([np.eye(2), np.eye(2)[::-1]])
    return TabularMDP(moves, rewards=[[0, -5], [0, 20]], discount=discount, name="exploration trap")


class Inventory(MDP):
    """Exercise 17.9. The state is the stock, and the action an order that arrives next period.

    Demand is uniform on 1 to 20. A unit sells for 50 and costs 10. The number of periods and the
    limit on the stock plus the order are our own.
    """

    def __init__(self, periods: int = 20, capacity: int = 40) -> None:
        capacity = whole_number("capacity", capacity)

        def orders(state: State) -> range:
            return range(max(capacity - state[0], 0) + 1)

        def outcomes(state: State, order: int) -> Outcomes:
            sales = [min(state[0], demand) for demand in range(1, 21)]
            return [(1 / 20, (state[0] - sold + order,), 50 * sold - 10 * order) for sold in sales]

        super().__init__(orders, outcomes, 0, horizon=periods, sense="max", name="inventory")

    def post_decision(self, states: IntArray, actions: IntArray, t: int) -> np.ndarray:
        """The exercise's approximation: the stock that would follow the mean demand."""
        return np.asarray(np.maximum(states - 10.5, 0) + actions)

    def suggest_store(self, post_decision: bool) -> Store:
        return Linear(Polynomial(2))


class Budgeting(MDP):
    """Exercises 17.10 and 17.11. Spending x of what is left earns √x, or with `log` ln x.

    Spending evenly is best. The budget, and spending at least one whole unit, are our own.
    """

    def __init__(self, budget: int = 100, periods: int = 20, log: bool = False) -> None:
        budget = whole_number("budget", budget, whole_number("periods", periods))
        self._utility = np.log if log else np.sqrt

        def actions(state: State, t: int) -> range:
            return range(1, max(state[0] - (periods - 1 - t), 1) + 1)

        def outcomes(state: State, spent: int) -> Outcomes:
            return [(1.0, (state[0] - spent,), math.log(spent) if log else math.sqrt(spent))]

        super().__init__(actions, outcomes, budget, horizon=periods, sense="max", name="budgeting")

    def post_decision(self, states: IntArray, actions: IntArray, t: int) -> IntArray:
        return states - actions

    def suggest_store(self, post_decision: bool) -> Store:
        """The true values have this form."""
        return Linear(Polynomial(0) + (lambda left: self._utility(np.maximum(left, 1))))


def _has_line(board: State) -> bool:
    return any(abs(board[a] + board[b] + board[c]) == 3 for a, b, c in _LINES)


def _free(board: State) -> list[int]:
    return [] if _has_line(board) else [cell for cell in range(9) if not board[cell]]


def _marked(board: State, cell: int, mark: int) -> State:
    return board if cell == PASS else (*board[:cell], mark, *board[cell + 1 :])


def _outcomes(board: State, cell: int) -> Outcomes:
    board = _marked(board, cell, 1)
    replies = [_marked(board, reply, -1) for reply in _free(board)]
    return [(1 / len(replies), after, _has_line(after)) for after in replies] or [(1, board, 0)]


class LoseTicTacToe(MDP):
    """Section 17.6.2. The state is the cells, row by row: 1 for our X, −1 for O and 0 if free.

    The action is a cell, or 9 once the game is over. We start, and earn 1 if O makes a line, so a
    value is the chance of winning. The opponent, who plays at random, is our own.
    """

    def __init__(self) -> None:
        def actions(board: State) -> list[int]:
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
