"""One step of lookahead on a value function: the Bellman operator, for batches of states."""

from typing import NamedTuple

import numpy as np

from lpadp.mdp.model import Model
from lpadp.mdp.policy import CompiledValue, StagedValueFunction, ValueFunction
from lpadp.mdp.records import NONE, Dynamics, Values, find_option, write_option
from lpadp.mdp.transitions import LISTED_STATES, Transitions
from lpadp.runtime.arrays import FloatArray, IndexArray, IntArray
from lpadp.runtime.compiled import Record, inlined, kernel, record
from lpadp.runtime.threads import batches


class Lookahead(NamedTuple):
    """For each state: Q = cost + discount × (value + drift), as costs to be minimised."""

    actions: IntArray
    cost: FloatArray
    value: FloatArray
    """V(state) at the next time."""
    drift: FloatArray
    """E V(next state) − V(state), kept apart because it is often far smaller than V."""

    @staticmethod
    def empty(model: Model, count: int) -> "Lookahead":
        return Lookahead(np.empty((count, model.action_size), np.int64), *np.empty((3, count)))

    def rows(self, rows: slice) -> "Lookahead":
        return Lookahead(self.actions[rows], self.cost[rows], self.value[rows], self.drift[rows])


@inlined
def best_option(
    dynamics: Dynamics,
    values: Values,
    state: IntArray,
    t: int,
    here: float,
    weight: float,
    span: tuple[int, int],
) -> tuple[int, float]:
    """The first option in `span` with the least cost + weight × drift, and its drift."""
    best, least, best_drift = NONE, np.inf, 0.0
    for option in range(span[0], span[1]):
        if dynamics.available(state, option):
            drift = dynamics.drift(values, state, t + 1, here, dynamics.outcomes(option))
            score = dynamics.option_cost(option) + weight * drift
            if score < least or best == NONE:
                best, least, best_drift = option, score, drift
    return best, best_drift


@kernel
def _look_ahead(
    dynamics: Dynamics,
    values: Values,
    states: IntArray,
    t: int,
    discount: float,
    sign: float,
    given: bool,
    out: Lookahead,
) -> None:
    for row in range(len(states)):
        state, action = states[row], out.actions[row]
        dynamics.open(state, t)
        here = values.at(state, t + 1)
        cost = dynamics.state_cost(state)
        drift = dynamics.drift(values, state, t + 1, here, dynamics.background())
        for part in range(dynamics.parts()):
            span = dynamics.options(state, part)
            if given:
                option = find_option(dynamics, state, part, action)
                span = option, option + 1
            option, own_drift = best_option(dynamics, values, state, t, here, sign * discount, span)
            write_option(dynamics, state, part, option, action)
            cost += dynamics.option_cost(option)
            drift += own_drift
        out.cost[row], out.value[row], out.drift[row] = cost, sign * here, sign * drift


@record(Dynamics)
class _Replay(NamedTuple):
    """Listed transitions as dynamics. A state is its row, followed by one state per outcome."""

    listed: Transitions
    row_count: int
    fixed: IntArray
    """(1,): the open state's option for its own cost and background."""

    def parts(self) -> int:
        return self.listed.groups - 1

    def open(self, state: IntArray, t: int) -> None:
        self.fixed[0] = self.listed.option_start[state[0] * self.listed.groups]

    def state_cost(self, state: IntArray) -> float:
        return self.option_cost(self.fixed[0])

    def background(self) -> tuple[int, int]:
        return self.outcomes(self.fixed[0])

    def options(self, state: IntArray, part: int) -> tuple[int, int]:
        group = state[0] * self.listed.groups + 1 + part
        return self.listed.option_start[group], self.listed.option_start[group + 1]

    def label(self, state: IntArray, option: int, entry: int) -> int:
        return int(self.listed.labels[option, entry])

    def option_cost(self, option: int) -> float:
        return float(self.listed.costs[option])

    def outcomes(self, option: int) -> tuple[int, int]:
        return self.listed.outcome_start[option], self.listed.outcome_start[option + 1]

    def chance(self, state: IntArray, outcome: int) -> float:
        return float(self.listed.probabilities[outcome])

    def move(self, state: IntArray, outcome: int) -> float:
        raise NotImplementedError

    def rise(self, values: Record, state: IntArray, t: int, here: float, outcome: int) -> float:
        return float(values.table[self.row_count + outcome] - here)


@record(Values)
class IndexedValues(NamedTuple):
    """Values of the states 0, 1, 2, …"""

    table: FloatArray

    def at(self, state: IntArray, t: int) -> float:
        return float(self.table[state[0]])

    def shift(self, state: IntArray, t: int, coordinates: IndexArray, deltas: IntArray) -> float:
        return float(self.table[state[0] + deltas[0]] - self.table[state[0]])


def look_ahead_listed(
    listed: Transitions, values: FloatArray, discount: float, sign: float, out: Lookahead
) -> None:
    """Fill `out` from the values of the listed states, followed by those of their next states."""
    count = len(out.cost)
    replay = _Replay(listed, count, np.zeros(1, np.int64))
    rows = np.arange(count, dtype=np.int64).reshape(-1, 1)
    _look_ahead(replay, IndexedValues(values), rows, 0, discount, sign, False, out)


def look_ahead(
    model: Model,
    value: ValueFunction,
    states: IntArray,
    discount: float,
    actions: IntArray | None = None,
    t: int = 0,
) -> Lookahead:
    """The greedy action in each checked state with its Q-value, or those of given actions."""
    out = Lookahead.empty(model, len(states))
    if isinstance(value, StagedValueFunction):
        value = value.at_time(t + 1)
    if isinstance(value, CompiledValue) and model.has_dynamics:
        given = actions is not None
        if actions is not None:
            out.actions[:] = actions

        def work(dynamics: Record, rows: slice) -> None:
            values, piece = value.compiled(), out.rows(rows)
            _look_ahead(dynamics, values, states[rows], t, discount, model.sign, given, piece)

        model.spread_in_batches(work, len(states), grain=1000)
        return out
    for rows in batches(len(states), LISTED_STATES):
        listed = model.list_transitions(states[rows], None if actions is None else actions[rows], t)
        values = value(np.concatenate([states[rows], listed.next_states]), t + 1)
        look_ahead_listed(listed, values, discount, model.sign, out.rows(rows))
    return out
