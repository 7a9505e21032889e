"""The protocols of policies and value functions."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp.model import Model
from lpadp.mdp.records import Dynamics, Rule, Values, find_option, write_option
from lpadp.mdp.transitions import SUM_TOLERANCE, all_actions
from lpadp.mdp.user_calls import BatchFunction
from lpadp.runtime.arrays import FloatArray, IntArray, as_floats, as_integers
from lpadp.runtime.compiled import Record, kernel, record
from lpadp.runtime.errors import InputError


class ValueFunction(Protocol):
    """A value function is any function of this form. It may declare, as attributes:

    - `trusted`: the `Box` beyond which it only extrapolates. Plots stay within it by default.
    - `is_deferred`: its first call solves the whole model, so a report may leave it out.
    """

    def __call__(self, states: ArrayLike, t: int = 0) -> FloatArray:
        """The value of each state of a batch, in the user's sense."""


class CompiledValue(ABC):
    """A value function that kernels can call."""

    @abstractmethod
    def __call__(self, states: ArrayLike, t: int = 0) -> FloatArray:
        """The value of each state of a batch, in the user's sense."""

    @abstractmethod
    def compiled(self) -> Record:
        """A `Values` record with scratch of its own."""

    def compiled_values(self, states: IntArray, t: int) -> FloatArray:
        """The values of checked states, from that record."""
        values = np.empty(len(states))
        _values_at(self.compiled(), states, t, values)
        return values


@kernel
def _values_at(values: Values, states: IntArray, t: int, out: FloatArray) -> None:
    for row in range(len(states)):
        out[row] = values.at(states[row], t)


class StagedValueFunction(ABC):
    """A value function that is made of one for each time."""

    @abstractmethod
    def at_time(self, t: int) -> ValueFunction: ...

    def __call__(self, states: ArrayLike, t: int = 0) -> FloatArray:
        return self.at_time(t)(states)


class Policy(Protocol):
    """A policy is any function of this form. It may declare more about itself, as attributes:

    - `remembers`: its actions depend on the past. A `PolicyWithMemory` need not say so.
    - `randomises`: it draws its actions. One with `action_probabilities` need not say so.
    - `is_stateless`: it keeps nothing between calls, so that copies of it act alike.
    - `discount`: it is greedy under this discount, which may stand in for the model's criterion.
    - `action_probabilities(states, t)`: shape (n, A). The columns are the actions 0, 1, … or,
      where it has them, its `actions`.
    - `decision_values(states, actions, t)`: the figure by which it decides, for each checked
      state's action (n, k), in the user's sense. It may be on the object whose method it is.
    - `extended(solution, asked, budget)`: a truncated solution, solved further if the states
      `asked` about at each time need that.
    """

    def __call__(self, states: ArrayLike, t: int = 0) -> IntArray:
        """The action in each state of a batch, with shape (n,) or (n, k)."""


@runtime_checkable
class PolicyWithMemory(Protocol):
    """A Python policy that remembers. `memory` is any object that holds n replications' pasts."""

    def start(self, states: IntArray) -> Any:
        """The memory at the start."""

    def __call__(self, states: IntArray, memory: Any) -> ArrayLike:
        """The actions."""

    def update(
        self, memory: Any, states: IntArray, actions: IntArray, next_states: IntArray
    ) -> Any:
        """The memory after one transition."""


class ActionChances(NamedTuple):
    """The m actions that a policy may take in a batch of states. A state's rows are adjacent."""

    owners: IntArray
    """(m,): the row of each action's state."""
    actions: IntArray
    """(m, k)."""
    chances: FloatArray


class CompiledPolicy(ABC):
    """A policy that runs inside kernels."""

    model: Model
    """The model whose states and actions it knows."""

    @abstractmethod
    def compiled(self) -> Record:
        """A `Rule` record with scratch of its own."""

    @property
    def remembers(self) -> bool:
        """Whether its actions depend on the past. One that draws keeps only its random key."""
        first = self.memory(self.model.start[None], np.random.default_rng(0))
        return first.size > 0 and not randomises(self)

    def memory(self, states: IntArray, rng: np.random.Generator) -> IntArray:
        """The first memory of replications that start in these states, one row each."""
        return np.zeros((len(states), 0), np.int64)

    def action_chances(self, states: IntArray, t: int) -> ActionChances | None:
        """For one that randomises: what it may do in these checked states, and how often."""
        return None

    def __call__(self, states: ArrayLike, t: int = 0) -> IntArray:
        """The action in each state of a batch, with shape (n,) or (n, k)."""
        batch = self.model.as_states(states)
        memory = np.zeros((len(batch), 0), np.int64)
        return self.model.for_user(self.decide(batch, memory, self.model.as_time(t)))

    def decide(self, states: IntArray, memory: IntArray, t: int) -> IntArray:
        """The actions in checked states, given each one's memory."""
        actions = np.empty((len(states), self.model.action_size), np.int64)

        def work(dynamics: Record, rows: slice) -> None:
            _decide(dynamics, self.compiled(), states[rows], t, memory[rows], actions[rows])

        self.model.spread_in_batches(work, len(states), grain=4096)
        return actions.reshape(len(states), *self.model.action_shape)


AnyPolicy = CompiledPolicy | PolicyWithMemory | Callable[..., ArrayLike]


@kernel
def _decide(
    dynamics: Dynamics, rule: Rule, states: IntArray, t: int, memory: IntArray, actions: IntArray
) -> None:
    for row in range(len(states)):
        state = states[row]
        dynamics.open(state, t)
        rule.enter(dynamics, state, t, memory[row])
        for part in range(dynamics.parts()):
            option = rule.choose(dynamics, state, t, memory[row], part)
            write_option(dynamics, state, part, option, actions[row])


@record(Rule)
class GivenAction(NamedTuple):
    """Takes the action that the memory holds, which `as_actions` has checked."""

    unused: int = 0

    def choose(
        self, dynamics: Dynamics, state: IntArray, t: int, memory: IntArray, part: int
    ) -> int:
        return find_option(dynamics, state, part, memory)


def as_actions(model: Model, states: IntArray, actions: ArrayLike, t: int = 0) -> IntArray:
    """One available action for each checked state, with shape (n, k), or an error naming both."""
    batch = as_integers(actions, "a policy's actions")
    wanted = (len(states), model.action_size)
    if batch.shape != wanted and not (model.action_size == 1 and batch.shape == wanted[:1]):
        shape = (len(states), *model.action_shape)
        raise InputError(f"a policy must return actions of shape {shape}, not {batch.shape}")
    batch = batch.reshape(wanted)
    available = model.allows(states, batch, t)
    if not available.all():
        row = np.argmin(available)
        raise InputError(
            f"the policy chose action {model.action_name(batch[row])}, "
            f"which is not available in state {model.state_name(states[row])}"
        )
    return batch


def randomises(policy: AnyPolicy) -> bool:
    """Whether it declares that it draws its actions, or states their probabilities."""
    return bool(getattr(policy, "randomises", hasattr(policy, "action_probabilities")))


def remembers(policy: AnyPolicy) -> bool:
    """Whether it declares that its actions depend on the past, or has a memory to update."""
    return bool(getattr(policy, "remembers", isinstance(policy, PolicyWithMemory)))


def is_stateless(policy: AnyPolicy) -> bool:
    """Whether it is known to keep nothing between calls but the memory that it is handed."""
    return isinstance(policy, CompiledPolicy) or bool(getattr(policy, "is_stateless", False))


def lookahead_discount(policy: object) -> float | None:
    """The discount that a greedy policy or a value function declares, if it declares one."""
    return getattr(policy, "discount", None)


def surely(actions: IntArray) -> ActionChances:
    """One checked action (n, k) in each state."""
    return ActionChances(np.arange(len(actions)), actions, np.ones(len(actions)))


def action_chances(model: Model, policy: Any, states: IntArray, t: int) -> ActionChances:
    """Of a policy that `randomises`, in checked states.

    Our own policies list them. A user's gives a matrix, from its `action_probabilities`.
    """
    if hasattr(policy, "action_chances") and (own := policy.action_chances(states, t)):
        as_actions(model, states[own.owners], own.actions, t)
        return ActionChances(*own)
    if not hasattr(policy, "action_probabilities"):
        raise InputError(f"{policy!r} draws its actions, and does not state their probabilities")
    matrix = BatchFunction(policy.action_probabilities, model.horizon)(states, t=t)
    return from_probabilities(model, states, matrix, t)


def as_chances(model: Model, states: IntArray, answer: Any, t: int) -> ActionChances:
    """From an action for each checked state, or from a matrix (n, A) of probabilities."""
    if np.ndim(answer) == 2 and np.shape(answer)[1] > 1 and not model.action_shape:
        return from_probabilities(model, states, answer, t)
    return surely(as_actions(model, states, answer, t))


def from_probabilities(model: Model, states: IntArray, given: Any, t: int) -> ActionChances:
    matrix = as_floats(given, "a policy's probabilities")
    owners, actions = all_actions(model, states, t)
    columns = actions[:, 0]
    has_rows = matrix.ndim == 2 and len(matrix) == len(states)
    if not (has_rows and 0 <= columns.min() <= columns.max() < matrix.shape[1]):
        wanted = (len(states), int(columns.max()) + 1)
        raise InputError(f"a policy's probabilities must have shape {wanted}, not {matrix.shape}")
    unavailable, sums = matrix.copy(), matrix.sum(axis=1)
    unavailable[owners, columns] = 0
    for broken, problem in (
        ((matrix < 0).any(axis=1), "include a negative one"),
        (np.abs(sums - 1) > SUM_TOLERANCE, "do not sum to 1"),
        (unavailable.any(axis=1), "include an action that is not available"),
    ):
        if broken.any():
            state = model.state_name(states[np.argmax(broken)])
            raise InputError(f"the policy's probabilities in state {state} {problem}")
    chances = matrix[owners, columns] / sums[owners]
    used = chances > 0
    return ActionChances(owners[used], actions[used], chances[used])
