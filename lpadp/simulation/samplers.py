"""Where an approximate LP's constraints come from."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp.box import UNBOUNDED, Box
from lpadp.mdp.enumeration import all_states
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy
from lpadp.mdp.transitions import transitions
from lpadp.runtime.arrays import FloatArray, IntArray, as_floats, as_integers
from lpadp.runtime.errors import InputError, TooLargeError, whole_number
from lpadp.runtime.memory import count_text, require_memory
from lpadp.runtime.time_limits import Budget
from lpadp.simulation.policies import RandomPolicy
from lpadp.simulation.replications import Replications

MAX_ENTRIES = 500_000_000
"""The most states × coordinates in a sample, which is 4 GB."""
MAX_PERIODS = 200_000
_MAX_SPACING = 1_000_000


def require_sample(model: Model, count: int) -> None:
    """Refuse a sample that, with its times, weights and working copies, would not fit."""
    what, instead = f"a sample of {count_text(count)} states", "use fewer samples"
    if count * model.dimension > MAX_ENTRIES:
        limit = MAX_ENTRIES // model.dimension
        raise TooLargeError(f"{what} is over the limit of {limit:,}; {instead}")
    require_memory(count * (48 + 16 * model.dimension), what, instead)


def sampled_periods(model: Model) -> int:
    if (periods := model.horizon or 1) > MAX_PERIODS:
        raise TooLargeError(
            f"sampling {periods:,} periods is over the limit of {MAX_PERIODS:,}; use a shorter "
            "horizon, or a discount in its place"
        )
    return periods


class Sampler(ABC):
    """A source of states. A subclass defines `draw(model, count, rng)`."""

    @abstractmethod
    def draw(self, model: Model, count: int, rng: np.random.Generator) -> IntArray:
        """`count` states, with shape (count, d)."""

    def draw_periods(self, model: Model, count: int, rng: np.random.Generator) -> list[IntArray]:
        """The states of each period, about `count` in all. With no horizon there is one period."""
        require_sample(model, count)
        periods = sampled_periods(model)
        return [self.draw(model, math.ceil(count / periods), rng) for _ in range(periods)]


def _per_coordinate(values: FloatArray | IntArray, model: Model, name: str) -> None:
    if values.shape not in ((), (model.dimension,)):
        raise InputError(
            f"{name} must be one number, or one for each of {model.dimension} coordinates"
        )


def _box(model: Model) -> Box:
    """The model's box or, where it has none, the points with no negative coordinate."""
    lower = np.zeros(model.dimension, np.int64)
    return model.box or model.limits or Box(lower, lower + UNBOUNDED)


@dataclass(frozen=True)
class Geometric(Sampler):
    """Independent coordinates with P(x) ∝ ratio^x, within the model's box.

    `ratio` is one number, or one for each coordinate.
    """

    ratio: ArrayLike = 0.95

    def __post_init__(self) -> None:
        ratios = as_floats(self.ratio, "ratio")
        if not ((ratios > 0) & (ratios < 1)).all():
            raise InputError(f"a geometric ratio must be above 0 and below 1, not {self.ratio}")

    def _logs(self, model: Model) -> FloatArray:
        logs = np.log(np.asarray(self.ratio, np.float64))
        _per_coordinate(logs, model, "ratio")
        return logs

    def draw(self, model: Model, count: int, rng: np.random.Generator) -> IntArray:
        require_sample(model, count)
        box, logs = _box(model), self._logs(model)
        levels = rng.random((count, model.dimension))
        levels *= np.expm1(logs * (box.upper - box.lower + 1))
        np.log1p(levels, out=levels)
        levels /= logs
        states = levels.astype(np.int64)
        states += box.lower
        return np.minimum(states, box.upper, out=states)

    def density(self, model: Model, states: IntArray) -> FloatArray:
        """Each state's probability, up to a factor."""
        logs = (states * self._logs(model)).sum(axis=1)
        return np.asarray(np.exp(logs - logs.max()))


@dataclass(frozen=True)
class Uniform(Sampler):
    """Independent coordinates from `lower` to `upper` inclusive, within the model's box."""

    upper: ArrayLike | None = None
    lower: ArrayLike | None = None

    def draw(self, model: Model, count: int, rng: np.random.Generator) -> IntArray:
        require_sample(model, count)
        box, ends = _box(model), []
        for name, given, default in (
            ("lower", self.lower, box.lower),
            ("upper", self.upper, box.upper),
        ):
            end = default if given is None else as_integers(given, name)
            _per_coordinate(end, model, name)
            ends.append(
                end if (model.box or model.limits) is None else np.clip(end, box.lower, box.upper)
            )
        lower, upper = ends
        if (upper >= UNBOUNDED).any() or (lower > upper).any():
            raise InputError("Uniform needs a finite upper end, at least the lower one, everywhere")
        return rng.integers(lower, upper, (count, model.dimension), endpoint=True)


@dataclass(frozen=True)
class Visits(Sampler):
    """The states that runs of a policy from the start visit, every `spacing` steps.

    The default policy is random. There are 256 runs, or more when that keeps them from going
    far past the horizon that a discount implies.
    """

    policy: AnyPolicy | None = None
    spacing: int = 10

    def draw(self, model: Model, count: int, rng: np.random.Generator) -> IntArray:
        if model.horizon is not None and (model.varies_with_time or not model.has_dynamics):
            return np.concatenate(self.draw_periods(model, count, rng))[:count]  # None can go on.
        spacing = whole_number("spacing", self.spacing)
        if spacing > _MAX_SPACING:
            raise TooLargeError(f"spacing is {spacing:,}, and the limit is {_MAX_SPACING:,}")
        looks = math.ceil(count / 256)
        if model.discount < 1:
            looks = min(looks, math.ceil(5 / (1 - model.discount) / spacing))
        # Uneven gaps, so that a periodic chain shows all its phases.
        times = np.cumsum(rng.integers(1, 2 * spacing, looks)).tolist()
        return np.concatenate(self._states_at(model, times, math.ceil(count / looks), rng))[:count]

    def draw_periods(self, model: Model, count: int, rng: np.random.Generator) -> list[IntArray]:
        if model.horizon is None:
            return [self.draw(model, count, rng)]
        return self._states_at(
            model, range(sampled_periods(model)), math.ceil(count / model.horizon), rng
        )

    def _states_at(
        self, model: Model, times: Sequence[int], count: int, rng: np.random.Generator
    ) -> list[IntArray]:
        require_sample(model, count * len(times))
        policy = RandomPolicy(model) if self.policy is None else self.policy
        runs, visited = Replications(model, policy, rng, count), []
        for t in times:
            while runs.t < t:
                runs.advance(t)
            visited.append(runs.states.copy())
        return visited


@dataclass(frozen=True)
class Walks(Visits):
    """Every state of a few runs, for a model whose steps are slow. They end with any `budget`."""

    runs: int = 16
    budget: Budget | None = None

    def draw(self, model: Model, count: int, rng: np.random.Generator) -> IntArray:
        require_sample(model, count)
        policy = RandomPolicy(model) if self.policy is None else self.policy
        runs = Replications(model, policy, rng, self.runs)
        visited = [runs.states.copy()]
        while len(visited) * self.runs < count and not (self.budget and self.budget.spent):
            runs.advance(runs.t + 1)
            visited.append(runs.states.copy())
        return np.concatenate(visited)[:count]


@dataclass(frozen=True)
class Mixture(Sampler):
    """Draws from each of `samplers` in proportion to `weights`, which are equal by default."""

    samplers: Sequence[Sampler]
    weights: Sequence[float] | None = None

    def draw(self, model: Model, count: int, rng: np.random.Generator) -> IntArray:
        return np.concatenate(
            [sampler.draw(model, n, rng) for sampler, n in self._split(count, rng)]
        )

    def draw_periods(self, model: Model, count: int, rng: np.random.Generator) -> list[IntArray]:
        drawn = [sampler.draw_periods(model, n, rng) for sampler, n in self._split(count, rng)]
        return [np.concatenate(period) for period in zip(*drawn, strict=True)]

    def _split(self, count: int, rng: np.random.Generator) -> list[tuple[Sampler, int]]:
        given = [1.0] * len(self.samplers) if self.weights is None else self.weights
        counts = rng.multinomial(count, as_shares(given, len(self.samplers), "a mixture's weights"))
        return [pair for pair in zip(self.samplers, counts.tolist(), strict=True) if pair[1]]


@dataclass(frozen=True)
class AllStates(Sampler):
    """Every state of a finite model once, which makes the LP's solution a proved bound.

    The states are the model's box in C order, or else those that the start leads to.
    `relevance` weighs them by a geometric distribution, in place of equally.
    """

    relevance: Geometric | None = None

    def draw(self, model: Model, count: int, rng: np.random.Generator) -> IntArray:
        return all_states(model, self._limit(model))

    def draw_periods(self, model: Model, count: int, rng: np.random.Generator) -> list[IntArray]:
        if model.horizon is None or model.box is not None:
            states = self.draw(model, count, rng)
            require_sample(model, len(states) * sampled_periods(model))
            return [states] * sampled_periods(model)
        periods = [model.start[None]]
        for t in range(sampled_periods(model) - 1):
            periods.append(np.unique(transitions(model, periods[-1], t=t).next_states, axis=0))
            if sum(map(len, periods)) > self._limit(model):
                raise TooLargeError(
                    f"{model.name} has too many states to list by period {t + 1}; sample them"
                )
        return periods

    @staticmethod
    def _limit(model: Model) -> int:
        # Searching a Python model for more states than this would take minutes.
        return min(20_000_000 if model.is_compiled else 1_000_000, MAX_ENTRIES // model.dimension)


def as_shares(weights: ArrayLike, count: int, name: str) -> FloatArray:
    """`count` weights, rescaled to sum to 1."""
    array = as_floats(weights, name)
    if array.shape != (count,):
        raise InputError(f"{name} must have shape ({count},), not {array.shape}")
    if (array < 0).any() or not array.sum() > 0:
        raise InputError(f"{name} must not be negative, and not all zero")
    return np.asarray(array / array.sum())
