"""Q-learning, double Q-learning and Sarsa, on a lookup table."""

from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np

from lpadp.learning.exploration import Exploration, epsilon_greedy
from lpadp.learning.q_table import LearnedFactors, QTable, Update, keys_of
from lpadp.learning.steps import StepSize, checked_step, polynomial
from lpadp.learning.task import Settings, Task, Walk
from lpadp.learning.training import LearnedSolution, Snapshot, train
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.records import NONE, Dynamics, Rule
from lpadp.mdp.state_index import sorted_distinct
from lpadp.runtime.arrays import IntArray, as_floats
from lpadp.runtime.compiled import Record, kernel, record
from lpadp.runtime.errors import InputError
from lpadp.runtime.time_limits import stoppable

if TYPE_CHECKING:
    from lpadp.aggregation import Scheme

_STEPS_PER_ITERATION, _STEPS_PER_CALL = 1 << 17, 1 << 20
_MOST_ENTRIES = 1 << 23
"""Once the table is this large, a path ends at its first new state."""


@record(Rule)
class _Taken(NamedTuple):
    """Takes the entries that the memory holds."""

    ranks: IntArray

    def choose(
        self, dynamics: Dynamics, state: IntArray, t: int, memory: IntArray, part: int
    ) -> int:
        return int(dynamics.options(state, part)[0] + self.ranks[memory[part]])


@kernel
def _learn_on_paths(
    dynamics: Dynamics,
    factors: Record,
    rule: Rule,
    states: IntArray,
    length: int,
    discount: float,
    taken: IntArray,
) -> tuple[int, int, float, float]:
    """Until the table is full. Returns the paths begun, their steps, cost and largest cost."""
    steps, spent, largest, cost = 0, 0.0, 0.0, 0.0
    for run in range(len(states)):
        state = states[run]
        for t in range(length + 1):
            dynamics.open(state, 0)
            row, now = factors.row(dynamics, state), taken[t & 1]
            if row == NONE:
                return run + 1, steps, spent, largest
            factors.choose(row, now)
            if t:
                factors.learn(taken[1 - (t & 1)], cost, discount, row, now)
                steps, spent, largest = steps + 1, spent + cost, max(largest, abs(cost))
            if t < length:
                cost, outcome = dynamics.draw(rule, state, 0, now, factors.stream.uniform())
                cost += dynamics.state_cost(state)
                if outcome != NONE:
                    dynamics.move(state, outcome)
    return len(states), steps, spent, largest


class _Learner:
    """Feeds a table from a kernel where paths never end, and else from batches of steps."""

    def __init__(self, task: Task, table: QTable) -> None:
        self.task, self.model, self.table = task, task.model, table
        self.is_compiled = (
            self.model.has_dynamics and self.model.horizon is None and task.discount < 1
        )

    def iterate(self) -> None:
        if self.is_compiled:
            self._in_a_kernel()
        else:
            self._in_batches()

    def _in_a_kernel(self) -> None:
        task, table, states = self.task, self.table, self.task.first_states()
        taken = np.zeros((2, self.model.parts), np.int64)
        at_once = 1 + _STEPS_PER_CALL // task.length
        while len(states) and (task.iteration == 1 or not task.budget.spent):
            factors, rule = table.factors, _Taken(table.factors.ranks)
            with self.model.dynamics() as dynamics:
                begun, steps, spent, largest = _learn_on_paths(
                    dynamics, factors, rule, states[:at_once], task.length, task.discount, taken
                )
            task.count(steps, spent, largest)
            states = states[begun:]
            if steps < begun * task.length and len(factors.ranks) < _MOST_ENTRIES:
                table.reserve(1, len(factors.ranks) // 2)

    def _rows(self, states: IntArray, t: int) -> IntArray:
        model, table, keys = self.model, self.table, keys_of(self.model, states, t)
        rows = table.find(keys)
        if (rows >= 0).all():
            return rows
        new = sorted_distinct(states[rows < 0])[0]
        choices = model.list_choices(new, t)
        table.add(keys_of(model, new, t), choices.sizes().ravel(), choices.labels)
        return table.find(keys)

    def _in_batches(self) -> None:
        model, table, walk = self.model, self.table, Walk(self.task)
        rows = self._rows(walk.states, 0)
        then = table.choose(rows)
        while not walk.over:
            taken = then
            costs, carry = walk.step(table.factors.labels[taken].reshape(len(taken), -1))
            if walk.t == model.horizon:
                self.task.allow(final := model.sign * model.terminal(walk.states))
                costs, carry = costs + carry * final, 0 * carry
            else:
                rows = self._rows(walk.states, walk.t)
                then = table.choose(rows)
            table.learn(taken, costs, carry, rows, then)

    def snapshot(self) -> Snapshot:
        learned = LearnedFactors.of(self.task, self.table)
        return Snapshot(learned, learned.policy)


@stoppable
def q_learning(
    model: Model,
    scheme: "Scheme | None" = None,
    *,
    double: bool = False,
    on_policy: bool = False,
    step: StepSize | None = None,
    exploration: Exploration | None = None,
    initial: float | None = None,
    **settings: Unpack[Settings],
) -> LearnedSolution:
    """Move Q(state, action) toward cost + discount × min Q(next state, ·), one step at a time.

    scheme: learn on the aggregate model of this scheme, and lift the values. Real-valued states
        need one, and get an interpolated grid by default.
    double: keep two tables, each of which values the other's choice.
    on_policy: use the next action in place of the best, which is Sarsa.
    initial: every factor's first value. By default they start at the level of the others.
    """
    if exploration is not None and not isinstance(exploration, Exploration):
        raise InputError(f"exploration is one such as epsilon_greedy(0.1), not {exploration!r}")
    require_model(model)
    is_aggregate = scheme is not None or model.start.dtype.kind == "f"
    task = whole = Task(model, {**settings, "starts": "start"} if is_aggregate else settings)
    if is_aggregate:
        from lpadp.learning.aggregate import AggregateSimulator

        aggregate = AggregateSimulator(whole, scheme)
        task = Task(aggregate, {"starts": aggregate.states, **settings}, budget=whole.budget)
    learned_on = task.model
    is_centred = initial is None and model.horizon is None and task.discount < 1
    step, exploration = checked_step(step, polynomial()), exploration or epsilon_greedy()
    update = Update(step, exploration, bool(on_policy), is_centred)
    task.allow(first := model.sign * as_floats(initial or 0.0, "initial").item())
    keys = learned_on.dimension + (model.horizon is not None)
    table = QTable(keys, learned_on.parts, model.action_size, update, task.rng, first, bool(double))
    learner = _Learner(task, table)
    if learner.is_compiled and model.is_compiled:
        task.runs = settings.get("runs") or max(_STEPS_PER_ITERATION // task.length, 1)

    def snapshot() -> Snapshot:
        learned = learner.snapshot()
        return aggregate.lifted(learned.value, task.discount) if is_aggregate else learned

    name = "sarsa" if on_policy else "q-learning"
    return train(task, name, learner.iterate, snapshot, scored_on=whole)


def sarsa(model: Model, scheme: "Scheme | None" = None, **options: Any) -> LearnedSolution:
    """`q_learning` toward the factor of the action that is taken next, exploring or not."""
    return q_learning(model, scheme, on_policy=True, **options)
