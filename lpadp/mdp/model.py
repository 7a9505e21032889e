"""The model protocol."""

import copy
import functools
import math
from abc import ABC
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lpadp.mdp.box import Box
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.hooks import Hooks
from lpadp.mdp.transitions import (
    Choices,
    Transitions,
    availability_from_dynamics,
    random_actions_from_dynamics,
    transitions_from_dynamics,
)
from lpadp.runtime.arrays import BoolArray, IntArray, as_rows
from lpadp.runtime.compiled import Record
from lpadp.runtime.errors import InputError, ModelError, checked_sense, whole_number
from lpadp.runtime.input_files import note_new_model
from lpadp.runtime.threads import Result, batches, core_count, in_parallel


class Model(Hooks, ABC):
    """A Markov decision problem whose states are vectors of d integers.

    A subclass states its dynamics once, as the record that `dynamics` gives. LP rows,
    transition matrices, greedy decisions and simulation are all derived from it.
    """

    name: str = "model"
    """What messages and reports call it."""
    criterion: Criterion
    """What is optimised: its `kind`, `discount` and `horizon`."""
    sense: str = "min"
    """Either "min" for costs or "max" for rewards."""
    start: IntArray
    """The start state, of shape (d,)."""
    box: Box | None = None
    """The state space, where it is known to be a box."""
    outer_box: Box | None = None
    """A box that holds every state, where not each of its points need be one."""
    action_shape: tuple[int, ...] = ()
    """() for an integer action, (k,) for a vector."""
    action_type: type[np.generic] = np.int64
    """The type in which policies hand actions to the user. Kernels always use integers."""
    parts: int = 1
    """The number of independent parts in a decision."""
    varies_with_time: bool = False
    """Whether actions or outcomes depend on the time."""
    lists_actions: bool = True
    """False when a state's actions are too many to list."""
    lists_outcomes: bool = True
    """False when an action's outcomes cannot be listed with their true probabilities."""
    parallel: bool = True
    """False when the dynamics call Python, so that more threads would not help."""
    is_slow: bool = False
    """True where each simulated step is a call of Python, so that batches should be small."""
    state_count: int | None = None
    """How many states it has, where it can tell without listing them."""
    takes_any_vector: bool = True
    """False where a user's functions may fail at a vector that lies between states."""
    clock_rate: float = 1.0
    """Steps per unit of time, for a model that is uniformised from continuous time."""
    part_noun: str = ""
    """What a part of the decision is, such as "server", for the titles of plots."""
    saved_kinds: Sequence[Any] = ()
    """The classes of its own policies and value functions, for loading a saved solution."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        note_new_model()
        return super().__new__(cls)

    def dynamics(self) -> AbstractContextManager[Record]:
        """A `Dynamics` record for the calling thread. Leaving turns a `Fault` into a ModelError.

        For a model that has none, the error names the methods that need none.
        """
        if not self.lists_outcomes:
            raise InputError(
                f"this needs the probabilities of {self.name}, which can only be simulated; "
                "use a learning method, or solve_alp or solve_aggregate on sampled states"
            )
        if not self.lists_actions:
            raise InputError(
                f"this needs a list of each state's actions, which {self.name} does not have; "
                "use solve_alp and evaluate, or state the model with lpadp.MDP"
            )
        raise ModelError(f"{type(self).__name__} must define dynamics(), which gives its record")

    def dynamics_for(
        self, states: IntArray, actions: IntArray, t: int
    ) -> AbstractContextManager[Record]:
        """Dynamics that need answer only for these states with these actions (n, k), at time t."""
        return self.dynamics()

    def list_transitions(
        self, states: IntArray, actions: IntArray | None = None, t: int = 0
    ) -> Transitions:
        """Every option of checked states with its outcomes, or only one action (n, k) in each."""
        return transitions_from_dynamics(self, states, actions, t)

    def list_choices(self, states: IntArray, t: int = 0) -> Choices:
        """Every option of checked states, without its outcomes."""
        return Choices.of(self.list_transitions(states, t=t))

    def allows(self, states: IntArray, actions: IntArray, t: int) -> BoolArray:
        """Whether each checked state's action (n, k) is available."""
        return availability_from_dynamics(self, states, actions, t)

    def random_actions(self, states: IntArray, rng: np.random.Generator, t: int = 0) -> IntArray:
        """An available action (n, k) in each checked state, drawn uniformly if they are listed."""
        return random_actions_from_dynamics(self, states, rng, t)

    def same_dynamics(self, other: "Model") -> bool:
        """Whether a rule compiled for `other` can run on this model."""
        return other is self

    def seconds_per_state(self) -> float:
        """About how long Python takes to list one state's outcomes. It is 0 for compiled code."""
        return 0.0

    def check_criterion(self) -> None:
        """Raise a ModelError if the model makes no sense under its criterion."""
        return None

    def refresh(self) -> None:
        """Called as a method starts: catch up with numbers that the user has changed since."""
        return None

    def state_name(self, state: IntArray) -> str:
        """One state (d,), as text."""
        return str(tuple(state.tolist()))

    def action_name(self, action: IntArray) -> str:
        """One action, as text."""
        return str(tuple(action.tolist()) if self.action_shape else action.item())

    @property
    def coordinate_names(self) -> Sequence[str]:
        """What each entry of a state is called in tables of decisions."""
        return [f"x{coordinate}" for coordinate in range(self.dimension)]

    @property
    def part_names(self) -> Sequence[str]:
        """What each independent part of a decision is called there."""
        return ["action"] if self.parts == 1 else [f"part_{part}" for part in range(self.parts)]

    def option_texts(self, states: IntArray, labels: IntArray) -> list[str]:
        """What an option (n, entries per part) is called there, in each state."""
        return row_texts(labels)

    def level_names(self, coordinate: int) -> Sequence[str] | None:
        """What the levels 0, 1, … of a coordinate are called, or None if they are just numbers."""
        return None

    def state_texts(self, states: IntArray) -> list[str]:
        """Each state (n, d) as one cell of a table."""
        return row_texts(states, self.level_names(0))

    def action_texts(self, states: IntArray, actions: IntArray) -> list[str]:
        """The action in each state, (n,) or (n, k), as one cell of a table."""
        rows = np.reshape(actions, (len(states), self.action_size)).astype(np.int64)
        return self.option_texts(states, rows) if self.parts == 1 else row_texts(rows)

    @property
    def dimension(self) -> int:
        """The number of coordinates in a state, d."""
        return len(self.start)

    @property
    def action_size(self) -> int:
        """The number of entries in an action, k."""
        return math.prod(self.action_shape)

    @property
    def discount(self) -> float:
        """For each step; 1 where there is none."""
        return self.criterion.discount

    @property
    def horizon(self) -> int | None:
        """The number of steps, or None for no end."""
        return self.criterion.horizon

    @property
    def sign(self) -> float:
        """The factor between the user's figures and costs."""
        return 1.0 if self.sense == "min" else -1.0

    @property
    def payoff(self) -> str:
        """The word "cost" or "reward"."""
        return "cost" if self.sense == "min" else "reward"

    @property
    def distinct_periods(self) -> int:
        """How many periods may differ from one another."""
        return (self.horizon or 1) if self.varies_with_time else 1

    @property
    def free_axes(self) -> BoolArray:
        """The coordinates that cost nothing and have no end, which a good policy may let grow."""
        return np.zeros(self.dimension, np.bool_)

    @property
    def is_finite(self) -> bool:
        """Whether the states are known to be finitely many."""
        return self.box is not None and self.box.is_finite

    @property
    def has_dynamics(self) -> bool:
        """Whether kernels can run it, on the record that `dynamics` gives."""
        has_record = type(self).dynamics is not Model.dynamics
        return self.lists_actions and (self.lists_outcomes or has_record)

    @property
    def is_compiled(self) -> bool:
        """Whether it runs without Python, as `parallel` declares. If not, methods ask for less."""
        return self.parallel

    @property
    def is_numbered(self) -> bool:
        """Whether it is a table, whose states are numbers with no order or distance."""
        return self.state_count is not None and self.as_table() is not None

    def with_criterion(
        self,
        discount: float | None = None,
        horizon: int | None = None,
        criterion: str | None = None,
    ) -> Self:
        """The same dynamics under another criterion."""
        changed = copy.copy(self)
        changed.criterion = self.criterion.overridden(discount, horizon, criterion)
        changed.check_criterion()
        return changed

    def as_states(self, states: ArrayLike) -> IntArray:
        """A checked batch of shape (n, d). Kernels trust their states, so all pass through here."""
        batch = as_rows(states, "states", self.dimension)
        if self.box is not None and len(batch):
            surely_inside = (
                batch.min() >= self.box.lower.max() and batch.max() <= self.box.upper.min()
            )
            if not surely_inside and not (inside := self.box.holds(batch)).all():
                stray = tuple(batch[np.argmin(inside)].tolist())
                raise InputError(f"{stray} is not a state of {self.name}")
        return batch

    def for_user(self, actions: IntArray) -> NDArray[Any]:
        """A batch of actions in the shape and type that a policy returns."""
        shaped = actions.reshape(len(actions), *self.action_shape)
        return shaped.astype(self.action_type, copy=False)

    def as_time(self, t: int) -> int:
        """A checked time at which a decision is taken."""
        t = whole_number("t", t, 0)
        if self.horizon is not None and t >= self.horizon:
            raise InputError(f"decisions are taken at t = 0 to {self.horizon - 1}, not at {t}")
        return t

    def spread(
        self, work: Callable[[Record, slice], Result], count: int, grain: int
    ) -> list[Result]:
        """Call `work(dynamics, rows)` on all cores, over slices that cover range(count)."""

        def piece(rows: slice) -> Result:
            with self.dynamics() as dynamics:
                return work(dynamics, rows)

        return in_parallel(piece, count, grain if self.parallel else count + 1)

    def spread_in_batches(
        self, work: Callable[[Record, slice], object], count: int, grain: int
    ) -> None:
        """`spread`, for a count that may be too large for one uninterrupted call."""

        def piece(first: int, dynamics: Record, rows: slice) -> None:
            work(dynamics, slice(first + rows.start, first + rows.stop))

        for batch in batches(count, max(1 << 15, grain * core_count())):
            self.spread(functools.partial(piece, batch.start), batch.stop - batch.start, grain)

    def __repr__(self) -> str:
        goal = "least cost" if self.sense == "min" else "most reward"
        return f"<{type(self).__name__} {self.name}: {goal} {self.criterion}>"


def row_texts(rows: NDArray[Any], names: Sequence[str] | None = None) -> list[str]:
    """Each row's numbers or, for rows of one entry, the name at that position."""
    if rows.shape[1] > 1:
        pieces = (zip(*rows[few].T.tolist(), strict=True) for few in batches(len(rows)))
        return [str(row) for piece in pieces for row in piece]
    return list(map(str if names is None else names.__getitem__, rows[:, 0].tolist()))


def require_model(model: object) -> None:
    if not isinstance(model, Model):
        hint = f"lpadp.load({model!r})" if isinstance(model, str) else "lpadp.load('four-queue')"
        raise InputError(f"this needs a model, such as {hint}, not a {type(model).__name__}")
    start, kind = getattr(model, "start", None), type(model).__name__
    types = [np.int64] if model.has_dynamics else [np.int64, np.float64]
    if not (isinstance(start, np.ndarray) and start.ndim == 1 and start.dtype in types):
        wanted = " or ".join(each.__name__ for each in types)
        raise ModelError(f"{kind} must set `start` to a vector of NumPy's {wanted}, not {start!r}")
    if not isinstance(getattr(model, "criterion", None), Criterion):
        raise ModelError(f"{kind} must set `criterion`, such as Criterion.of(discount=0.99)")
    checked_sense(model.sense)
    model.refresh()
