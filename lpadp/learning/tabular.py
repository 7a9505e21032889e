"""Q-learning, double Q-learning and Sarsa, on a lookup table, from a model or in the field."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np

from lpadp.learning.exploration import Exploration
from lpadp.learning.q_table import LearnedFactors, QTable, Update, keys_of
from lpadp.learning.stores import MEAN, VISITS, StepSize, fraction
from lpadp.learning.task import DivergenceError, Settings, Task, Walk
from lpadp.learning.training import LearnedSolution, Snapshot, train
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.records import NONE, Dynamics, Rule
from lpadp.mdp.state_index import sorted_distinct, state_numbers
from lpadp.runtime.arrays import FloatArray, IntArray, as_floats
from lpadp.runtime.compiled import Record, kernel, record
from lpadp.runtime.errors import InputError, checked_sense
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import stoppable

if TYPE_CHECKING:
    from lpadp.aggregation import Scheme

_STEPS_PER_ITERATION, _STEPS_PER_CALL = 1 << 17, 1 << 20
_MOST_ENTRIES = 1 << 23
"""Once the table is this large, a path ends at its first new state."""
_FAINTEST_TRACE = 1e-4
_LONGEST_TRACE = 10_000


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


def _learn_in_a_kernel(task: Task, table: QTable) -> None:
    """One iteration, where the model has dynamics and its paths never end."""
    states, taken = task.first_states(), np.zeros((2, task.model.parts), np.int64)
    at_once = 1 + _STEPS_PER_CALL // task.length
    while len(states) and (task.iteration == 1 or not task.budget.spent):
        factors, rule = table.factors, _Taken(table.factors.ranks)
        with task.model.dynamics() as dynamics:
            begun, steps, spent, largest = _learn_on_paths(
                dynamics, factors, rule, states[:at_once], task.length, task.discount, taken
            )
        task.count(steps, spent, largest)
        states = states[begun:]
        if steps < begun * task.length and len(factors.ranks) < _MOST_ENTRIES:
            table.reserve(1, len(factors.ranks) // 2)


def _rows(model: Model, table: QTable, states: IntArray, t: int) -> IntArray:
    """Each state's row, new if need be."""
    keys = keys_of(model, states, t)
    if ((rows := state_numbers(table.factors.known, keys)) >= 0).all():
        return rows
    new = sorted_distinct(states[rows < 0])[0]
    choices = model.list_choices(new, t)
    table.add(keys_of(model, new, t), choices.sizes().ravel(), choices.labels)
    return state_numbers(table.factors.known, keys)


def _learn_in_batches(task: Task, table: QTable) -> None:
    """One iteration on any model, with a step of all paths at a time."""
    model, walk = task.model, Walk(task)
    rows = _rows(model, table, walk.states, 0)
    then = table.choose(rows)
    while not walk.over:
        taken = then
        costs, carry = walk.step(table.factors.labels[taken].reshape(len(taken), -1))
        if walk.t == model.horizon:
            task.allow(final := model.sign * model.terminal(walk.states))
            costs, carry = costs + carry * final, 0 * carry
        else:
            rows = _rows(model, table, walk.states, walk.t)
            then = table.choose(rows)
        table.learn(taken, costs, carry, rows, then)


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
    require_model(model)
    is_aggregate = scheme is not None or model.start.dtype.kind == "f"
    task = whole = Task(model, {**settings, "starts": "start"} if is_aggregate else settings)
    if is_aggregate:
        from lpadp.learning.aggregate import AggregateSimulator

        aggregate = AggregateSimulator(whole, scheme)
        task = Task(aggregate, {"starts": aggregate.states, **settings}, budget=whole.budget)
    learned_on = task.model
    never_ends = model.horizon is None and task.discount < 1
    update = Update.of(step, exploration, on_policy, centred=never_ends and initial is None)
    task.allow(first := model.sign * as_floats(initial or 0.0, "initial").item())
    keys = learned_on.dimension + (model.horizon is not None)
    table = QTable(keys, learned_on.parts, model.action_size, update, task.rng, first, bool(double))
    in_a_kernel = never_ends and learned_on.has_dynamics
    if in_a_kernel and model.is_compiled:
        task.runs = settings.get("runs") or max(_STEPS_PER_ITERATION // task.length, 1)

    def snapshot() -> Snapshot:
        value = LearnedFactors.of(task, table)
        if is_aggregate:
            return aggregate.lifted(value, task.discount)
        return Snapshot(value, value.policy)

    name = "sarsa" if on_policy else "q-learning"
    learn = _learn_in_a_kernel if in_a_kernel else _learn_in_batches
    return train(task, name, lambda: learn(task, table), snapshot, scored_on=whole)


def sarsa(model: Model, scheme: "Scheme | None" = None, **options: Any) -> LearnedSolution:
    """`q_learning` toward the factor of the action that is taken next, exploring or not."""
    return q_learning(model, scheme, on_policy=True, **options)


class OnlineLearner:
    """Q-learning with traces, and no model. States are anything hashable.

    `actions` is a list, or a function that gives a state's list. Each temporal difference also
    corrects the pair of k steps ago, by its own step size × (discount × trace)^k. The history
    is dropped at an exploring action and when an episode ends. With one action this is TD(λ).
    """

    def __init__(
        self,
        actions: Iterable[Any] | Callable[[Any], Iterable[Any]],
        *,
        discount: float,
        sense: str = "min",
        trace: float = 0.5,
        step: StepSize | None = None,
        exploration: Exploration | None = None,
        initial: float = 0.0,
        seed: int = 0,
    ) -> None:
        self._actions = actions if callable(actions) else list(actions)
        self._sign = 1.0 if checked_sense(sense) == "min" else -1.0
        self.discount = fraction("discount", discount)
        self._decay = self.discount * fraction("trace", trace)
        update = Update.of(step, exploration, on_policy=False, centred=False)
        first = self._sign * as_floats(initial, "initial").item()
        self._table = QTable(1, 1, 1, update, generator(seed, "online learning"), first)
        self._known: dict[Hashable, tuple[int, list[Any]]] = {}
        fading = math.log(min(max(self._decay, 1e-300), 1 - 1e-9))
        memory = min(int(math.log(_FAINTEST_TRACE) / fading), _LONGEST_TRACE)
        self._history = deque[tuple[int, float]](maxlen=memory)
        self._last_row = -1
        self.steps, self.cumulative = 0, 0.0
        """The number of transitions observed, and the sum of their costs or rewards."""

    def _row(self, state: Hashable) -> tuple[int, list[Any]]:
        if not isinstance(state, Hashable):
            raise InputError(f"a state must be hashable, such as a tuple, not {state!r}")
        if state not in self._known:
            offered = list(self._actions(state)) if callable(self._actions) else self._actions
            if not offered:
                raise InputError(f"state {state!r} has no action")
            row, count = len(self._known), len(offered)
            self._table.add(np.array([[row]]), np.array([count]), np.arange(count)[:, None])
            self._known[state] = row, offered
        return self._known[state]

    def _costs(self, row: int) -> FloatArray:
        factors = self._table.factors
        return factors.cells[factors.starts[row] : factors.starts[row + 1], 0, MEAN]

    def act(self, state: Hashable) -> Any:
        """The action to take now, which may be an exploring one."""
        row, offered = self._row(state)
        return offered[self._table.factors.labels[self._table.choose(np.array([row])).item(), 0]]

    def best(self, state: Hashable) -> Any:
        row, offered = self._row(state)
        return offered[self._costs(row).argmin()]

    def value(self, state: Hashable) -> float:
        return self._sign * float(self._costs(self._row(state)[0]).min())

    def observe(
        self, state: Hashable, action: Any, payoff: float, next_state: Hashable, ended: bool = False
    ) -> None:
        """Learn from one transition and its cost or reward. `ended` says that nothing follows."""
        (row, offered), paid = self._row(state), as_floats(payoff, "payoff").reshape(1)
        if action not in offered:
            raise InputError(f"action {action!r} is not available in state {state!r}")
        rank, after = offered.index(action), row if ended else self._row(next_state)[0]
        if row != self._last_row or self._costs(row)[rank] > self._costs(row).min():
            self._history.clear()
        factors = self._table.factors
        taken, carry = np.array([[factors.starts[row] + rank]]), 0.0 if ended else self.discount
        (error,) = self._table.learn(
            taken, self._sign * paid, np.array([carry]), np.array([after]), taken
        )
        for age, (entry, size) in enumerate(reversed(self._history), 1):
            factors.cells[entry, 0, MEAN] += size * self._decay**age * error
        if not abs(error) < 1e100:
            raise DivergenceError("the values diverged; try smaller steps or a smaller trace")
        size = factors.update.step.at(factors.cells[taken.item(), 0, VISITS])
        self._history.append((taken.item(), size))
        self._last_row = -1 if ended else after
        self.steps, self.cumulative = self.steps + 1, self.cumulative + paid.item()
