"""Blood management (exercise 17.16). The text gives no data, so the instance is our own."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self, cast

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from lpadp.learning import LearnedSolution, Monotone, harmonic, learn_along_paths
from lpadp.lp import LinearProgram, Outcome
from lpadp.mdp import Criterion, Method, Policy, SampledModel, Stored, ValueFunction
from lpadp.runtime import BoolArray, FloatArray, InputError, IntArray, States, whole_number

TYPES = ("O-", "A-", "B-", "AB-", "O+", "A+", "B+", "AB+")
"""The bits of a type's position are its antigens: A, B and RhD."""
SHARES = np.array([0.07, 0.06, 0.02, 0.01, 0.37, 0.35, 0.09, 0.03])
AGES = 3
DONATIONS, URGENT, ELECTIVE = 50, 25, 25
"""The mean units in a week."""
SURGE_CHANCE, SURGE = 0.15, 3
REWARDS = np.array([100.0, 20.0])
"""For a unit of urgent demand, and of elective demand."""
MATCH_BONUS = 5.0

STOCKS, DEMANDS, KEPT = 8 * AGES, 16, 8 * (AGES - 1)
LINKS = np.array([(s, d) for s in range(STOCKS) for d in range(DEMANDS) if not s % 8 & ~(d % 8)])
"""(stock, demand) wherever the patient has every antigen that the blood has."""
_GAINS = REWARDS[LINKS[:, 1] // 8] + MATCH_BONUS * (LINKS[:, 0] % 8 == LINKS[:, 1] % 8)
_USES = np.hstack([np.eye(STOCKS)[LINKS[:, 0]], np.eye(DEMANDS)[LINKS[:, 1]]]).astype(np.int64)
_PIECES = 24
"""The slopes in each stock's value."""
_NUDGE = 1e-3


class BloodManagement(SampledModel):
    """The state is the stock by age and type, then the urgent and the elective demand by type.

    An action gives the units sent along each of `LINKS`. Unmet demand is lost, and blood lasts
    three weeks. Donations and demands are Poisson, and a surge triples a week's urgent demand.
    The first donations and demands come at t = 1.
    """

    name = "blood management"
    sense = "max"
    is_slow = True
    action_shape = (len(LINKS),)

    def __init__(self, weeks: int = 15) -> None:
        self.weeks = whole_number("weeks", weeks)
        self.start = np.zeros(STOCKS + DEMANDS, np.int64)
        self.criterion = Criterion.of(horizon=self.weeks + 1)
        self.saved_kinds = (Assignment,)

    def menu(self, states: States, t: int) -> tuple[IntArray, IntArray]:
        raise InputError("the assignments of blood are too many to list; use method='separable'")

    def allows(self, states: States, actions: IntArray, t: int) -> BoolArray:
        return np.asarray((actions >= 0).all(axis=1) & (actions @ _USES <= states).all(axis=1))

    def noise(self, rng: np.random.Generator, count: int, t: int) -> IntArray:
        """What is added to the state: fresh blood, and the demands."""
        means = np.zeros((count, AGES + 2))
        means[:, [0, -2, -1]] = DONATIONS, URGENT, ELECTIVE
        means[rng.random(count) < SURGE_CHANCE, -2] *= SURGE
        return rng.poisson(np.kron(means, SHARES))

    def post_decision(self, states: States, actions: IntArray, t: int) -> States:
        """The blood that is left, and not about to expire."""
        return np.asarray((states - actions @ _USES)[:, :KEPT])

    def step(
        self, states: States, actions: IntArray, noise: IntArray, t: int
    ) -> tuple[States, FloatArray]:
        after = noise.copy()
        after[:, 8:STOCKS] = self.post_decision(states, actions, t)
        return after, actions @ _GAINS

    def heuristics(self) -> dict[str, Policy]:
        return {"myopic": Assignment(self, np.zeros((self.weeks + 1, KEPT, _PIECES)))}

    def methods(self) -> Mapping[str, Method]:
        return {"separable": learn_slopes}

    def perfect_information(self, arrivals: IntArray) -> float:
        """The most that can be earned when every week's `noise`, (weeks, d), is known at first."""
        weeks = len(arrivals)
        week = np.hstack([_USES.T, np.eye(STOCKS + DEMANDS, KEPT)])
        carried = np.hstack([0 * _USES.T, -np.eye(STOCKS + DEMANDS, KEPT, -8)])
        own, earlier = np.eye(weeks), np.eye(weeks, k=-1)
        rows = scipy.sparse.kron(own, week) + scipy.sparse.kron(earlier, carried)
        program = LinearProgram(np.tile(np.pad(_GAINS, (0, KEPT)), weeks), 0, maximise=True)
        program.add_rows(scipy.sparse.csr_array(rows), upper=arrivals.ravel())
        return program.solve().objective


class Assignment:
    """Each week's LP, where the k-th unit kept of stock s is worth `slopes[t, s, k]`.

    It is a network flow, so its vertices are whole.
    """

    saved_as = "policy/blood-assignment"
    saved_methods: ClassVar = {"value": "value"}

    def __init__(self, model: BloodManagement, slopes: FloatArray) -> None:
        self.model, self.slopes = model, slopes
        # The columns: assignments, units kept, and the stocks and demands, which bounds limit.
        size = STOCKS + DEMANDS
        rows = np.hstack([_USES.T, np.kron(np.eye(size, KEPT), np.ones(_PIECES)), -np.eye(size)])
        pieces = np.tile(np.append(np.ones(_PIECES - 1), math.inf), KEPT)
        self._limits = np.append(np.full(len(LINKS), math.inf), pieces)
        self._program = LinearProgram(np.zeros(rows.shape[1]), maximise=True, presolve="off")
        self._program.add_rows(scipy.sparse.csr_array(rows), upper=0)

    def solve(self, states: FloatArray | IntArray, t: int) -> list[Outcome]:
        self._program.set_objective(np.concatenate([_GAINS, self.slopes[t].ravel(), 0 * states[0]]))
        outcomes = []
        for state in states:
            self._program.set_bounds(0, np.append(self._limits, state))
            outcomes.append(self._program.solve())
        return outcomes

    def __call__(self, states: ArrayLike, t: int = 0) -> IntArray:
        return _assignments(self.solve(self.model.as_states(states), self.model.as_time(t)))

    def value(self, states: ArrayLike, t: int = 0) -> FloatArray:
        """This week's reward plus the worth of what is kept: a value up to a constant."""
        outcomes = self.solve(self.model.as_states(states), self.model.as_time(t))
        return np.array([outcome.objective for outcome in outcomes])

    def stored(self) -> dict[str, Any]:
        return {"model": self.model, "slopes": self.slopes}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        model = cast(BloodManagement, stored.model)
        return cls(model, stored.floats("slopes", [model.weeks + 1, KEPT, _PIECES]))


def _assignments(outcomes: list[Outcome]) -> IntArray:
    return np.rint([outcome.values[: len(LINKS)] for outcome in outcomes]).astype(np.int64)


def learn_slopes(model: BloodManagement, **settings: Any) -> LearnedSolution:
    """Value iteration on a concave function of each stock kept, whose slopes learn from duals."""
    stores = [Monotone((KEPT, _PIECES), (0, -1), harmonic(2)) for _ in range(model.weeks + 1)]
    current = Assignment(model, np.zeros((len(stores), KEPT, _PIECES)))

    def decide(states: States, t: int) -> IntArray:
        # With a trace more of each stock, a dual is the worth of one unit more, not less.
        outcomes = current.solve(states + _NUDGE * (np.arange(model.dimension) < STOCKS), t)
        if t:
            levels = np.minimum(states[:, 8:STOCKS], _PIECES - 1).ravel()
            places = np.column_stack([np.resize(range(KEPT), len(levels)), levels])
            stores[t - 1].update(places, np.ravel([o.row_duals[8:STOCKS] for o in outcomes]))
            current.slopes[t - 1] = stores[t - 1].table
        return _assignments(outcomes)

    def learned() -> tuple[ValueFunction, Policy]:
        policy = Assignment(model, current.slopes.copy())
        return policy.value, policy

    settings.setdefault("runs", 4)
    return learn_along_paths(model, "separable", decide, learned, **settings)
