"""The compiled protocols: what kernels ask of dynamics, value functions and decision rules.

Implement one with `@record(TheProtocol)` on a NamedTuple. Methods with a body are defaults.
"""

from abc import abstractmethod
from typing import Protocol

from lpadp.runtime.arrays import FloatArray, IndexArray, IntArray
from lpadp.runtime.compiled import inlined

NONE = -1
"""No option, or no outcome: the state stays as it is."""


class Fault(Exception):
    """Raised in compiled code by dynamics that are broken; `Model.dynamics` explains it."""


class Dynamics(Protocol):
    """A model's one statement of its dynamics, as costs to be minimised.

    A decision takes one *option* in each *part*. An option has a label (its entries of the
    action), a cost and *outcomes*; *background* outcomes happen whatever is decided. Costs and
    probabilities add over the parts, and the probability left over keeps the state where it is.
    Options and outcomes are numbers that hold until the next call of `open`.

    Data that vary with time are selected in `open`. Solvers use only `drift` and `draw`, so a
    factored or simulator-only model can state those two in place of a list of outcomes.
    """

    def parts(self) -> int:
        """The number of independent parts in a decision."""
        return 1

    def is_light(self) -> bool:
        """True if `open` keeps nothing, so that a simulation may take turns between runs."""
        return False

    def open(self, state: IntArray, t: int) -> None:
        """Prepare to answer for this state and time."""
        return None

    def state_cost(self, state: IntArray) -> float:
        """The cost of a step that does not depend on the decision."""
        return 0.0

    def background(self) -> tuple[int, int]:
        """The range of the background outcomes."""
        return 0, 0

    @abstractmethod
    def options(self, state: IntArray, part: int) -> tuple[int, int]:
        """The range of a part's options, at least one of which is available."""

    def available(self, state: IntArray, option: int) -> bool:
        """Whether an option in that range may be taken in this state."""
        return True

    @abstractmethod
    def label(self, state: IntArray, option: int, entry: int) -> int:
        """One entry of the action that the option stands for."""

    @abstractmethod
    def option_cost(self, option: int) -> float:
        """The option's expected cost."""

    @abstractmethod
    def outcomes(self, option: int) -> tuple[int, int]:
        """The range of an option's outcomes."""

    @abstractmethod
    def chance(self, state: IntArray, outcome: int) -> float:
        """The outcome's probability, 0 where it cannot happen."""

    @abstractmethod
    def move(self, state: IntArray, outcome: int) -> float:
        """Turn `state` into the next state, and return the change in `state_cost`."""

    @abstractmethod
    def rise(self, values: "Values", state: IntArray, t: int, here: float, outcome: int) -> float:
        """V_t(next state) − `here`, where `here` is V_t(state).

        `values.shift` serves too, so long as `values.at` is called for no other state.
        """

    def drift(
        self, values: "Values", state: IntArray, t: int, here: float, span: tuple[int, int]
    ) -> float:
        """An expectation: Σ chance × rise over a range of outcomes."""
        total = 0.0
        for outcome in range(span[0], span[1]):
            chance = self.chance(state, outcome)
            if chance > 0:
                total += chance * self.rise(values, state, t, here, outcome)
        return total

    def anchor(self, values: "Values", state: IntArray, t: int) -> float:
        """`here` for a simulated decision. With `follow` and `shift`, returning 0 is quicker."""
        return values.at(state, t)

    def follow(self, values: "Values", state: IntArray, outcome: int) -> None:
        """After a move, bring `values` up to date for `rise`."""
        return None

    def draw(
        self, rule: "Rule", state: IntArray, t: int, memory: IntArray, uniform: float
    ) -> tuple[float, int]:
        """A draw: the options' cost under `rule`, and the outcome that `uniform` selects."""
        cost, drawn = 0.0, NONE
        first, end = self.background()
        for part in range(-1, self.parts()):
            if part >= 0:
                option = rule.choose(self, state, t, memory, part)
                cost += self.option_cost(option)
                first, end = self.outcomes(option)
            for outcome in range(first, end if drawn == NONE else first):
                uniform -= self.chance(state, outcome)
                if uniform < 0:
                    drawn = outcome
                    break
        return cost, drawn


class Values(Protocol):
    """A value function, in the user's sense."""

    @abstractmethod
    def at(self, state: IntArray, t: int) -> float:
        """V_t(state). The state becomes the anchor for `shift`."""

    @abstractmethod
    def shift(self, state: IntArray, t: int, coordinates: IndexArray, deltas: IntArray) -> float:
        """V_t(state with deltas added at coordinates) − V_t(state), where `state` is the anchor.

        The coordinates with a nonzero delta are distinct, and come first.
        """

    def place(self, coordinate: int, level: int) -> None:
        """Change one coordinate of the anchor."""
        return None

    def factorises(self) -> bool:
        """True if it has `blend`."""
        return False

    def blend(self, coordinate: int, chances: FloatArray) -> float:
        """Draw one coordinate of the anchor from 0, 1, … by `chances`, independently of the rest.

        Return the change in the anchor's mean value.
        """
        return 0.0


class Rule(Protocol):
    """A policy. It is asked for one part at a time, so a simulation pays only for those it needs.

    `memory` is one replication's own row of integers.
    """

    def is_light(self) -> bool:
        """True if it keeps nothing, and asking it in vain costs less than a mispredicted branch."""
        return False

    def enter(self, dynamics: Dynamics, state: IntArray, t: int, memory: IntArray) -> None:
        """Called when the state has changed by anything but an observed move."""
        return None

    @abstractmethod
    def choose(
        self, dynamics: Dynamics, state: IntArray, t: int, memory: IntArray, part: int
    ) -> int:
        """An available option of the part."""

    def observe(self, dynamics: Dynamics, state: IntArray, memory: IntArray, outcome: int) -> bool:
        """Called after each move. True asks for zeros to be appended to the memory."""
        return False


@inlined
def find_option(dynamics: Dynamics, state: IntArray, part: int, action: IntArray) -> int:
    """The available option of a part that `action` takes, or NONE."""
    width = len(action) // dynamics.parts()
    first, end = dynamics.options(state, part)
    for option in range(first, end):
        same = True
        for entry in range(width):
            same &= dynamics.label(state, option, entry) == action[part * width + entry]
        if same and dynamics.available(state, option):
            return option
    return NONE


@inlined
def random_option(dynamics: Dynamics, state: IntArray, part: int, uniform: float) -> int:
    """The available option of a part that `uniform`, from [0, 1), selects among equals."""
    first, end = dynamics.options(state, part)
    count = 0
    for option in range(first, end):
        count += dynamics.available(state, option)
    skip = int(count * uniform)
    for option in range(first, end):
        skip -= dynamics.available(state, option)
        if skip < 0:
            return option
    return NONE


@inlined
def write_option(
    dynamics: Dynamics, state: IntArray, part: int, option: int, action: IntArray
) -> None:
    """Put an option's label in its part's place in `action`."""
    width = len(action) // dynamics.parts()
    for entry in range(width):
        action[part * width + entry] = dynamics.label(state, option, entry)


@inlined
def copy_state(source: IntArray, target: IntArray) -> None:
    """Copy entry by entry, which in a kernel is quicker than assigning to a slice."""
    for coordinate in range(len(source)):
        target[coordinate] = source[coordinate]
