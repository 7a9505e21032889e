"""Learning in the field, from transitions that the user observes."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from lpadp.learning.exploration import Exploration, epsilon_greedy
from lpadp.learning.q_table import QTable, Update
from lpadp.learning.steps import MEAN, VISITS, StepSize, checked_step, fraction, polynomial
from lpadp.learning.task import DivergenceError
from lpadp.runtime.arrays import FloatArray, as_floats
from lpadp.runtime.errors import InputError, checked_sense
from lpadp.runtime.noise import generator

_FAINTEST_TRACE = 1e-4
_LONGEST_TRACE = 10_000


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
        sense = checked_sense(sense)
        self._actions = actions if callable(actions) else list(actions)
        self._sign, self.discount = 1.0 if sense == "min" else -1.0, fraction("discount", discount)
        self._decay = self.discount * fraction("trace", trace)
        step, exploration = checked_step(step, polynomial()), exploration or epsilon_greedy()
        update = Update(step, exploration, on_policy=False, centred=False)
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
