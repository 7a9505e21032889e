"""The states that an approximate LP has rows for, from the arguments of `solve_alp`."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from lpadp.alp.rows import BellmanRows, runs_of
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy
from lpadp.mdp.transitions import all_actions
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import InputError, SolveError, whole_number
from lpadp.runtime.time_limits import Budget, Pace, deadline
from lpadp.simulation.policies import random_actions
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
_BATCH, _WEIGHED_AT_ONCE = 1 << 19, 1 << 16
MOMENT = 0.2
"""Work that takes no longer is never cut short."""
_LONGEST_WALK, _WALKING_SHARE = 100, 0.15
_DRAWING_SHARE, _WEIGHING_SHARE = 0.25, 0.5
"""How much of a time limit may have gone when each of these ends."""

States = ArrayLike | Sampler | Literal["all"]
Relevance = ArrayLike | Callable[[IntArray], ArrayLike] | Literal["start"]


@dataclass(frozen=True)
class Sample:
    """States with their times, which are sorted, and perhaps one action (n, k) for each."""

    times: IntArray
    states: IntArray
    actions: IntArray | None = None

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, rows: IntArray | slice) -> "Sample":
        actions = None if self.actions is None else self.actions[rows]
        return Sample(self.times[rows], self.states[rows], actions)

    def with_random_actions(self, model: Model, each: int, rng: np.random.Generator) -> "Sample":
        require_sample(model, len(self) * each)
        times, states = np.repeat(self.times, each), np.repeat(self.states, each, axis=0)
        pieces = runs_of(times, len(times))
        actions = [random_actions(model, states[piece], rng, t) for t, piece in pieces]
        return Sample(times, states, np.concatenate(actions))

    def with_all_actions(self, model: Model) -> tuple["Sample", IntArray]:
        """A row for each action, unless the actions are given, and the row that each came from."""
        if self.actions is not None:
            return self, np.arange(len(self))
        owners, actions = [], []
        for t, piece in runs_of(self.times, len(self)):
            rows, listed = all_actions(model, self.states[piece], t)
            owners.append(piece.start + rows)
            actions.append(listed)
            require_sample(model, 4 * sum(map(len, owners)))
        rows = np.concatenate(owners)
        return Sample(self.times[rows], self.states[rows], np.concatenate(actions)), rows


def _walks(
    model: Model, policy: Any, count: int, rng: np.random.Generator, budget: Budget
) -> list[IntArray]:
    """Each period's states in as many runs as fit in a share of the time, up to about `count`."""
    share = Budget(max(_WALKING_SHARE * budget.remaining, MOMENT))
    length = model.horizon or int(np.clip(3 / (1 - model.discount + 1e-9), 2, _LONGEST_WALK))
    batches, pace = list[list[IntArray]](), Pace(count // length + 1)
    while count > 0 and not (batches and share.spent):
        with pace as runs:
            walks = Walks(policy, runs=runs, budget=share)
            batches.append(walks.draw_periods(model, runs * length, rng))
        count -= runs * length
    return [np.concatenate(period) for period in zip(*batches, strict=True)]


class Source:
    """Where the states come from, and how the objective weighs them."""

    def __init__(
        self, model: Model, states: States, samples: int | None, relevance: Relevance | None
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
        self.walker: AnyPolicy | None = getattr(states, "policy", None)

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
            fresh = [np.concatenate(pair) for pair in zip(self._periods, fresh, strict=True)]
        self._periods = fresh
        times = np.repeat(np.arange(periods), list(map(len, fresh)))
        return Sample(times, fresh[0] if periods == 1 else np.concatenate(fresh))

    def _drawn_in_time(
        self, sampler: Sampler, count: int, rng: np.random.Generator, budget: Budget
    ) -> list[IntArray]:
        """Where a model is too slow for the sampler, every state of a few runs stands in."""
        model, weighs_by_place = self._model, np.ndim(self._relevance) > 0  # type: ignore[arg-type]
        if budget.is_unlimited or model.is_compiled or weighs_by_place:
            return self._drawn(sampler, count, rng, budget)
        policy, walked = self.walker, None
        if self.has_walked:
            return _walks(model, policy, count, rng, budget)
        # States that are visited again cost nothing, so only a trial can tell.
        if isinstance(sampler, Visits) and count * model.seconds_per_state() > budget.remaining:
            walked = _walks(model, policy, count, copy.deepcopy(rng), budget)
        if walked is None or sum(map(len, walked)) >= count:
            allowed = _DRAWING_SHARE * budget.remaining * (1 if self.is_drawn else 2)
            try:
                with deadline(Budget(max(allowed, MOMENT)), grace=0) as limit:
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
        batches = []
        for first in range(0, count, _BATCH):
            if first and budget.has_used(_DRAWING_SHARE):
                self.is_cut_short = True
                break
            periods = sampler.draw_periods(model, min(_BATCH, count - first), rng)
            batches.append(list(map(model.as_states, periods)))
        return [np.concatenate(period) for period in zip(*batches, strict=True)]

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

    def cut(
        self, sample: Sample, weighted: tuple[Sample, FloatArray], kept: IntArray | None
    ) -> tuple[Sample, tuple[Sample, FloatArray]]:
        """The sample and the objective's states, with only the `kept` positions if given."""
        if kept is None:
            return sample, weighted
        self.is_cut_short, self.is_complete = True, False
        (weighed, weights), few = weighted, sample[kept]
        if weighed is sample and weights[kept].any():
            weighted = few, weights[kept] / weights[kept].sum()
        return few, weighted

    def objective(
        self, problem: BellmanRows, weighed: Sample, relevance: FloatArray, budget: Budget
    ) -> FloatArray:
        """Where time is short, the first part of a large random sample stands for all of it."""
        is_divisible = self.is_drawn and problem.periods == 1 and not problem.has_gain
        if budget.is_unlimited or not is_divisible or len(weighed) <= _BATCH:
            return problem.objective(weighed.times, weighed.states, relevance)
        total, covered = np.zeros(problem.count), 0.0
        for first in range(0, len(weighed), _WEIGHED_AT_ONCE):
            if covered and budget.has_used(_WEIGHING_SHARE):
                self.is_cut_short = True
                break
            rows = slice(first, first + _WEIGHED_AT_ONCE)
            if share := float(relevance[rows].sum()):
                few = weighed[rows]
                total += share * problem.objective(few.times, few.states, relevance[rows] / share)
                covered += share
        return total / covered
