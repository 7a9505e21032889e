"""Samples of states: from distributions, and from the visits of a policy."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp.box import UNBOUNDED, Box
from lpadp.mdp.enumeration import all_states, layers
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy
from lpadp.mdp.state_index import sorted_distinct, states_in
from lpadp.runtime.arrays import FloatArray, IntArray, as_floats, as_integers
from lpadp.runtime.errors import InputError, TooLargeError, whole_number
from lpadp.runtime.memory import count_text, require_memory
from lpadp.runtime.time_limits import Budget
from lpadp.simulation.policies import RandomPolicy
from lpadp.simulation.replications import Observations, Replications

MAX_ENTRIES = 500_000_000
"""The most states × coordinates in a sample, which is 4 GB."""
MAX_PERIODS = 200_000
_MAX_SPACING = 1_000_000
WARM_UP_SHARE = 8
"""Under average cost, the first of so many equal parts of a run does not count."""


def observe(
    runs: Replications,
    times: ArrayLike,
    budget: Budget | None = None,
    *,
    with_actions: bool = False,
    may_stop_early: bool = False,
) -> Observations:
    """Advance the runs through rising `times`, and note their states and costs at each.

    Once `budget` is spent it raises `OutOfTime` or, if it `may_stop_early`, returns the
    observations so far, of which there is at least one.
    """
    left = np.asarray(times, np.int64)

    def goes_on(has_some: object) -> bool:
        if budget is not None and not may_stop_early:
            budget.check()
        return not (may_stop_early and has_some and budget is not None and budget.spent)

    if with_actions:
        seen = list[Observations]()
        while len(left) and goes_on(seen):
            if reached := (latest := runs.trace(left)).costs.shape[1]:
                seen.append(latest)
                left = left[reached:]
        return Observations.joined(seen, axis=1)
    # States alone are copied out between calls, which needs no further kernel to be compiled.
    states = np.empty((len(left), *runs.states.shape), runs.states.dtype)
    costs, done = np.empty(states.shape[:2]), 0
    while done < len(left) and goes_on(done):
        if runs.t < left[done]:
            runs.advance(int(left[done]))
        if runs.t >= left[done]:
            states[done], costs[done] = runs.states, runs.costs
            done += 1
    no_actions = np.zeros((len(runs.states), done, 0), np.int64)
    return Observations(states[:done].swapaxes(0, 1), no_actions, costs[:done].T)


def spaced_times(spacing: int, count: int, rng: np.random.Generator) -> IntArray:
    """Times about `spacing` apart, with uneven gaps so that a periodic chain shows each phase."""
    return np.cumsum(rng.integers(1, 2 * spacing, count))


def weighted_times(model: Model, length: int, count: int) -> IntArray:
    """`count` rising times before `length`, as dense as the criterion's weight on each time."""
    # Offsets by the golden ratio make the gaps uneven, as in `spaced_times`.
    shares = (np.arange(count) + np.arange(count) ** 2 * 0.618034 % 1) / count
    if model.criterion.kind == "average":
        times = length * (1 + (WARM_UP_SHARE - 1) * shares) / WARM_UP_SHARE
    elif model.criterion.kind == "total":
        times = length**shares - 1  # Runs end at an unknown time, so every scale is observed.
    elif 0 < model.discount < 1:
        times = np.log1p(shares * (model.discount**length - 1)) / math.log(model.discount)
    else:
        times = length * shares
    return np.asarray(times).astype(np.int64)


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
    return model.box or model.outer_box or Box(lower, lower + UNBOUNDED)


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
        box = _box(model)

        def end(name: str, given: ArrayLike | None, default: IntArray) -> IntArray:
            levels = default if given is None else as_integers(given, name)
            _per_coordinate(levels, model, name)
            return np.clip(levels, box.lower, box.upper) if model.box or model.outer_box else levels

        lower, upper = end("lower", self.lower, box.lower), end("upper", self.upper, box.upper)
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
        per_run = math.ceil(count / 256)
        if model.discount < 1:
            per_run = min(per_run, math.ceil(5 / (1 - model.discount) / spacing))
        times = spaced_times(spacing, per_run, rng)
        runs = self._start(model, math.ceil(count / per_run), per_run, rng)
        return observe(runs, times).by_time()[:count]

    def draw_periods(self, model: Model, count: int, rng: np.random.Generator) -> list[IntArray]:
        if model.horizon is None:
            return [self.draw(model, count, rng)]
        periods = sampled_periods(model)
        runs = self._start(model, math.ceil(count / periods), periods, rng)
        return np.split(observe(runs, np.arange(periods)).by_time(), periods)

    def _start(
        self, model: Model, runs: int, per_run: int, rng: np.random.Generator
    ) -> Replications:
        require_sample(model, runs * per_run)
        policy = RandomPolicy(model) if self.policy is None else self.policy
        return Replications(model, policy, rng, runs)


@dataclass(frozen=True)
class Walks(Visits):
    """Every state of a few runs, for a model whose steps are slow. They end with any `budget`."""

    runs: int = 16
    budget: Budget | None = None

    def draw(self, model: Model, count: int, rng: np.random.Generator) -> IntArray:
        steps = math.ceil(count / self.runs)
        runs = self._start(model, self.runs, steps, rng)
        return observe(runs, np.arange(steps), self.budget, may_stop_early=True).by_time()[:count]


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
        periods = list(islice(layers(model, self._limit(model)), sampled_periods(model)))
        if len(periods) < model.horizon:
            raise TooLargeError(
                f"{model.name} has too many states to list by period {len(periods)}; sample them"
            )
        return [sorted_distinct(states_in(period))[0] for period in periods]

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
