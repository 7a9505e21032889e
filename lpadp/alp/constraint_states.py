"""The states that an approximate LP has rows for, and their weights in its objective.

Under a time limit, a slow model or basis gets fewer states than were asked for.
"""

import copy
import functools
from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from lpadp.alp.rows import BellmanRows, Sample
from lpadp.alp.scan import ScanRequest, Shard
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import InputError, SolveError, whole_number
from lpadp.runtime.threads import batches
from lpadp.runtime.time_limits import Budget, Pace, deadline, working_seconds
from lpadp.simulation.samplers import (
    AllStates,
    Geometric,
    Sampler,
    Uniform,
    Visits,
    Walks,
    as_shares,
    require_sample,
    sampled_periods,
)

DEFAULT_SAMPLES = 40_000
_BATCH = 1 << 19
_WEIGHED_AT_ONCE = 1 << 16
_MOMENT = 0.2
"""Work that takes no more than these seconds is never cut short."""
_LONGEST_WALK = 100
_WALKING_SHARE = 0.15
_DRAWING_SHARE, _WEIGHING_SHARE = 0.25, 0.5
"""How much of a time limit may have gone by the end of the drawing, and of the weighing."""
_SCANNING_SHARE = 0.6
"""Of the time that is left once the states are drawn."""
_ROUNDS, _WHOLE_SCANS = 25, 4
"""About how many rounds an LP takes, and how many of them scan all states."""
_SHORTLISTED = 5_000
"""About how many states the other rounds scan."""
_FIRST_STATES = 2

StatesLike = ArrayLike | Sampler | Literal["all"]
Relevance = ArrayLike | Callable[[IntArray], ArrayLike] | Literal["start"]


def _joined(draws: list[list[IntArray]]) -> list[IntArray]:
    """Each period's states from several draws."""
    return [np.concatenate(period) for period in zip(*draws, strict=True)]


def _walks(
    model: Model, policy: AnyPolicy | None, count: int, rng: np.random.Generator, budget: Budget
) -> list[IntArray]:
    """Each period's states in as many runs as fit in a share of the time, up to about `count`."""
    share = Budget(max(_WALKING_SHARE * budget.remaining, _MOMENT))
    length = model.horizon or int(np.clip(3 / (1 - model.discount + 1e-9), 2, _LONGEST_WALK))
    drawn, pace = list[list[IntArray]](), Pace(count // length + 1)
    while count > 0 and not (drawn and share.spent):
        with pace as runs:
            walks = Walks(policy, runs=runs, budget=share)
            drawn.append(walks.draw_periods(model, runs * length, rng))
        count -= runs * length
    return _joined(drawn)


def _affordable(problem: BellmanRows, sample: Sample, budget: Budget, fits: int) -> IntArray | None:
    """The positions of as many random states as fit in the time, or None if all of them do.

    Each batch is timed twice, since a model or a basis may keep its results from the first scan.
    `fits` is about how many LPs will be solved on these states.
    """
    model = problem.model
    is_compiled = model.is_compiled and problem.basis.closed_form(model.dimension) is not None
    if budget.is_unlimited or is_compiled:
        return None
    order = np.random.default_rng(0).permutation(len(sample))
    left, done = max(_SCANNING_SHARE * budget.remaining, _MOMENT), 0
    pace, variables = Pace(len(sample), _FIRST_STATES), np.zeros(problem.count)
    while done < len(sample):
        if done and left <= 0:
            return np.sort(order[:done])
        with pace as size:
            shard, times = Shard(sample[np.sort(order[done : done + size])]), [working_seconds()]
            for _ in range(2):
                shard.scan(problem, variables, ScanRequest(tolerance=np.inf))
                times.append(working_seconds())
        first, second = np.diff(times)
        # Each LP calls a basis in Python three times: for its scan, shortlist and objective.
        repeats = 1 if problem.basis.closed_form(model.dimension) else 3 * fits
        scans = _ROUNDS if done < _SHORTLISTED else _WHOLE_SCANS
        taken = repeats * first + scans * second
        left, done = left - taken, done + size
        if size >= 16 * _FIRST_STATES and taken / size * (len(sample) - done) <= left / 2:
            break
    return None


class StateSource:
    """Where the states come from, and how the objective weighs them."""

    def __init__(
        self, model: Model, states: StatesLike, samples: int | None, relevance: Relevance | None
    ) -> None:
        for name, value, word in (("states", states, "all"), ("relevance", relevance, "start")):
            if isinstance(value, str) and value != word:
                raise InputError(f"the only word that {name} can be is {word!r}, not {value!r}")
        self._model, self._states = model, AllStates() if isinstance(states, str) else states
        self.is_complete = isinstance(self._states, AllStates)
        self.is_drawn = isinstance(self._states, Sampler) and not self.is_complete
        if samples is not None and not self.is_drawn:
            raise InputError("samples= needs states= to be a sampler, such as Geometric(0.9)")
        if self.is_drawn and not (
            relevance is None or isinstance(relevance, str) or callable(relevance)
        ):
            raise InputError("with sampled states, relevance must be a function of the states")
        if relevance is None and isinstance(states, AllStates) and states.relevance is not None:
            relevance = functools.partial(states.relevance.density, model)
        self._relevance = relevance
        self._count = DEFAULT_SAMPLES if samples is None else whole_number("samples", samples)
        self._periods: list[IntArray] = []
        self.is_cut_short = False
        """Whether the time limit left out some of the states that were asked for."""
        self.has_walked = False
        """Whether a few runs stand in for the sampler. Further draws add runs of `walker`."""
        self.walker: AnyPolicy | None = states.policy if isinstance(states, Visits) else None

    def draw(self, rng: np.random.Generator, budget: Budget) -> Sample:
        """The sample. Each further call doubles a drawn one."""
        model, periods = self._model, sampled_periods(self._model)
        if isinstance(self._states, Sampler):
            held = sum(map(len, self._periods))
            count = max(held, 100) if held else self._count
            require_sample(model, held + count)
            fresh = self._drawn_in_time(self._states, count, rng, budget)
        else:
            fresh = [model.as_states(self._states)] * periods
        if not all(map(len, fresh)):
            raise InputError("states is empty")
        require_sample(model, sum(map(len, fresh)))
        if self._periods:
            fresh = _joined([self._periods, fresh])
        self._periods = fresh
        times = np.repeat(np.arange(periods), list(map(len, fresh)))
        return Sample(times, fresh[0] if periods == 1 else np.concatenate(fresh))

    def _drawn_in_time(
        self, sampler: Sampler, count: int, rng: np.random.Generator, budget: Budget
    ) -> list[IntArray]:
        """The sampler's states or, if the model is too slow for that, those of a few runs."""
        model = self._model
        has_listed_weights = np.ndim(self._relevance) > 0  # type: ignore[arg-type]
        if budget.is_unlimited or model.is_compiled or has_listed_weights:
            return self._drawn(sampler, count, rng, budget)
        policy, walked = self.walker, None
        if self.has_walked:
            return _walks(model, policy, count, rng, budget)
        # A state that is visited again costs nothing, so try some runs to learn the true speed.
        if isinstance(sampler, Visits) and count * model.seconds_per_state() > budget.remaining:
            walked = _walks(model, policy, count, copy.deepcopy(rng), budget)
        if walked is None or sum(map(len, walked)) >= count:
            allowed = _DRAWING_SHARE * budget.remaining * (1 if self.is_drawn else 2)
            try:
                with deadline(Budget(max(allowed, _MOMENT)), grace=0) as limit:
                    return self._drawn(sampler, count, rng, budget)
            except SolveError:
                if not limit.has_struck:
                    raise
        self.is_cut_short, self.has_walked, self.is_complete = True, True, False
        return walked or _walks(model, policy, count, rng, budget)

    def _drawn(
        self, sampler: Sampler, count: int, rng: np.random.Generator, budget: Budget
    ) -> list[IntArray]:
        """A large sample comes in batches, and ends early if it would leave the fit no time."""
        model = self._model
        is_same_in_batches = type(sampler) in (Geometric, Uniform) and model.horizon is None
        if not self.is_drawn or count <= _BATCH or (budget.is_unlimited and not is_same_in_batches):
            return list(map(model.as_states, sampler.draw_periods(model, count, rng)))
        drawn: list[list[IntArray]] = []
        for batch in batches(count, _BATCH):
            if drawn and budget.has_used(_DRAWING_SHARE):
                self.is_cut_short = True
                break
            periods = sampler.draw_periods(model, batch.stop - batch.start, rng)
            drawn.append(list(map(model.as_states, periods)))
        return _joined(drawn)

    def weighted(self, sample: Sample) -> tuple[Sample, FloatArray]:
        """The states in the objective, and their weights, which sum to 1."""
        relevance = self._relevance
        if isinstance(relevance, str):
            return Sample(np.zeros(1, np.int64), self._model.start[None]), np.ones(1)
        if relevance is None:
            return sample, np.full(len(sample), 1 / len(sample))
        weights = relevance(sample.states) if callable(relevance) else relevance
        if np.ndim(weights) == 1 and np.size(weights) * len(self._periods) == len(sample):
            weights = np.tile(np.asarray(weights), len(self._periods))
        return sample, as_shares(weights, len(sample), "relevance")

    def thinned(
        self, sample: Sample, problem: BellmanRows, budget: Budget, fits: int
    ) -> tuple[Sample, Sample, FloatArray]:
        """The states that `fits` LPs have time to scan, and what `weighted` gives for them."""
        weighed, weights = self.weighted(sample)
        if (kept := _affordable(problem, sample, budget, fits)) is None:
            return sample, weighed, weights
        self.is_cut_short, self.is_complete = True, False
        few = sample[kept]
        if weighed is sample and weights[kept].any():
            return few, few, weights[kept] / weights[kept].sum()
        return few, weighed, weights

    def objective(
        self, problem: BellmanRows, weighed: Sample, relevance: FloatArray, budget: Budget
    ) -> FloatArray:
        """Where time is short, the first part of a large random sample stands for all of it."""
        is_divisible = self.is_drawn and problem.periods == 1 and not problem.has_gain
        if budget.is_unlimited or not is_divisible or len(weighed) <= _BATCH:
            return problem.objective(weighed, relevance)
        total, covered = np.zeros(problem.count), 0.0
        for rows in batches(len(weighed), _WEIGHED_AT_ONCE):
            if covered and budget.has_used(_WEIGHING_SHARE):
                self.is_cut_short = True
                break
            if share := float(relevance[rows].sum()):
                total += share * problem.objective(weighed[rows], relevance[rows] / share)
                covered += share
        return total / covered
