"""Policies side by side, on common random numbers."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from lpadp.exact.numbering import Space
from lpadp.exact.result import ExactSolution
from lpadp.mdp.arrays import IntArray
from lpadp.mdp.budget import Budget, ProgressCallback
from lpadp.mdp.engines import AnyExecutor
from lpadp.mdp.enumeration import next_states, reachable_states
from lpadp.mdp.errors import InputError, TooLargeError, positive_number, whole_number
from lpadp.mdp.extras import frame_of
from lpadp.mdp.interrupts import watching
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy, heuristics_of
from lpadp.mdp.solution import Solution
from lpadp.mdp.transitions import transitions
from lpadp.mdp.workers import workers_for
from lpadp.simulation.estimate import Estimate, half_width, undecided, unstable
from lpadp.simulation.evaluate import (
    DEFAULT_SECONDS,
    DEFAULT_STEPS,
    Measurement,
    measure,
    measurements,
)
from lpadp.simulation.policies import random_actions

if TYPE_CHECKING:
    import pandas

_EXACT_STATES, _EXACT_OUTCOMES = 1_000_000, 20_000_000
_LISTED_STATES = 10_000
_PROVED_SHARE = 1e-9


@dataclass(frozen=True, repr=False)
class Comparison(Mapping[str, Estimate]):
    """Each policy's estimate by name, best first."""

    estimates: dict[str, Estimate]
    """By name, best first."""
    gaps: dict[str, Estimate]
    """How much worse than the best each other stable policy is, from paired replications."""

    @property
    def best(self) -> str | None:
        """None if no policy is stable."""
        return next((name for name, estimate in self.items() if estimate.stable), None)

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C cut the comparison short."""
        return any(estimate.interrupted for estimate in self.values())

    def __getitem__(self, name: str) -> Estimate:
        return self.estimates[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.estimates)

    def __len__(self) -> int:
        return len(self.estimates)

    def to_frame(self) -> "pandas.DataFrame":
        """A row for each policy, best first. The gap is NaN for the best and the unstable."""
        columns: dict[str, list[Any]] = {"policy": list(self)}
        for column in ("mean", "half_width", "stable", "converged"):
            columns[column] = [getattr(each, column) for each in self.values()]
        gaps = [self.gaps.get(name) for name in self]
        columns["gap"] = [gap.mean if gap else math.nan for gap in gaps]
        columns["gap_half_width"] = [gap.half_width if gap else math.nan for gap in gaps]
        return frame_of(columns).set_index("policy")

    def __repr__(self) -> str:
        width = max(map(len, self))
        return "\n".join(
            f"{name:{width}}  {estimate}"
            + (f"  (worse by {self.gaps[name]})" if name in self.gaps else "")
            for name, estimate in self.items()
        )


@watching()
def compare(
    model: Model,
    policies: Mapping[str, AnyPolicy | Solution] | None = None,
    precision: float = 0.01,
    seed: int = 0,
    *,
    loser_precision: float | None = None,
    exact: bool = False,
    time_limit: float | None = DEFAULT_SECONDS,
    max_steps: int = DEFAULT_STEPS,
    executor: "AnyExecutor | None" = None,
    progress: ProgressCallback | None = None,
) -> Comparison:
    """Evaluate policies or solutions by name, by default the model's heuristics.

    A policy that is clearly not the best, and is not listed first, may stop at `loser_precision`.
    With `exact`, a small model's policies are evaluated with no noise where that can be done.
    The limits are for each policy. Ctrl-C ends the whole comparison with what it has.
    `executor` shares each policy's replications among its workers, with no effect on the result.
    """
    given = heuristics_of(model) if policies is None else policies
    if not isinstance(given, Mapping) or not given:
        raise InputError("give the policies to compare as a dict, by name")
    max_steps = whole_number("max_steps", max_steps)
    rules = [each.policy if isinstance(each, Solution) else each for each in given.values()]
    workers = workers_for(executor, model, Budget(time_limit))
    measured = measurements(model, rules, precision, seed, workers=workers)
    runs = dict(zip(map(str, given), measured, strict=True))
    estimates = {name: undecided(0) for name in runs}
    proved = {str(name): _proved_figure(model, each) for name, each in given.items() if exact}
    known = {name: Estimate(mean, 0.0) for name, mean in proved.items() if mean is not None}
    rest = {name: rule for name, rule in zip(runs, rules, strict=True) if name not in known}
    try:
        for name, estimate in _exact_estimates(model, rest) if exact and rest else ():
            known[name] = estimate
    except KeyboardInterrupt:
        estimates = {name: replace(each, interrupted=True) for name, each in estimates.items()}
    estimates |= known

    def run(name: str, length: int = 0) -> None:
        if name not in known and not any(each.interrupted for each in estimates.values()):
            budget = Budget(time_limit, progress)
            if workers is not None:
                workers.budget = budget
            estimates[name] = measure(runs[name], budget, max_steps, name, length)

    def ranked() -> list[str]:
        stable = [name for name in runs if estimates[name].stable]
        return sorted(stable, key=lambda name: model.sign * estimates[name].mean)

    def gap(name: str, best: str) -> Estimate:
        if name in known or best in known:
            own, other = estimates[name], estimates[best]
            return Estimate(model.sign * (own.mean - other.mean), own.half_width + other.half_width)
        return _paired_gap(model, runs[name], runs[best])

    for name, measurement in runs.items():
        leaders = ranked()
        if loser_precision is not None and leaders:
            measurement.precision = max(
                positive_number("loser_precision", loser_precision), precision
            )
            run(name)
            own, leader = estimates[name], estimates[leaders[0]]
            behind = model.sign * (own.mean - leader.mean) > 2 * (
                own.half_width + leader.half_width
            )
            if behind or not (own.stable and own.converged):
                continue
            measurement.precision = precision
            measurement.estimate = replace(
                own, converged=own.half_width <= precision * abs(own.mean)
            )
        run(name)
    # Common random numbers cancel only between runs of one length, so even up the close ones.
    gaps = {name: gap(name, ranked()[0]) for name in ranked() if estimates[name].converged}
    close = [name for name, each in gaps.items() if each.mean <= each.half_width]
    for name in close:
        run(name, max(runs[other].length for other in close))
    order = ranked()
    gaps = {name: gap(name, order[0]) for name in order[1:]}
    return Comparison({name: estimates[name] for name in [*order, *runs]}, gaps)


def _paired_gap(model: Model, run: Measurement, best: Measurement) -> Estimate:
    """Episodes that only one of the two has run are left out."""
    count = min(len(run.samples), len(best.samples))
    differences = model.sign * (run.samples[:count] - best.samples[:count])
    return Estimate(float(differences.mean()), half_width(differences))


def _proved_figure(model: Model, given: AnyPolicy | Solution) -> float | None:
    """The cost of an exact solve's policy, where the solve has proved every digit shown."""
    if not isinstance(given, ExactSolution) or given.model is not model:
        return None
    if given.status != "solved" or given.error_bound is None:
        return None
    figure = float(given.value(model.start[None])[0]) if given.gain is None else given.gain
    return figure if given.error_bound <= _PROVED_SHARE * abs(figure) < math.inf else None


def _extent(model: Model) -> tuple[float, IntArray]:
    """The number of states, infinite unless it is quick to find, and a typical one."""
    if model.box is not None:
        return model.box.size, (model.box.lower + model.box.upper)[None] // 2
    with contextlib.suppress(InputError):
        if model.lists_actions and model.horizon is None:
            states, is_complete = reachable_states(model, _LISTED_STATES)
            if is_complete:
                return len(states), states[len(states) // 2][None]
        elif model.lists_actions and model.horizon is not None:
            layer, count = model.start[None], 1
            for t in range(model.horizon):
                if (index := next_states(model, layer, t, _LISTED_STATES - count)) is None:
                    break
                count += len(layer := Space(index).states())
            else:
                return count / model.horizon, model.start[None]
    return math.inf, model.start[None]


def _exact_estimates(
    model: Model, policies: Mapping[str, AnyPolicy]
) -> Iterator[tuple[str, Estimate]]:
    """For those policies with no memory, if the model is small enough for it to be quick."""
    count, middle = _extent(model)
    if (pairs := count * (model.horizon or 1)) > _EXACT_STATES:
        return
    from lpadp.exact.evaluate import evaluate_exact  # It brings much of SciPy.

    with contextlib.suppress(TooLargeError):
        action = random_actions(model, middle, np.random.default_rng(0))
        if pairs * len(transitions(model, middle, action).probabilities) > _EXACT_OUTCOMES:
            return
        for name, policy in policies.items():
            with contextlib.suppress(InputError):  # Simulation takes it, or names its fault.
                mean = evaluate_exact(model, policy).mean
                finite = math.isfinite(mean)
                yield name, Estimate(mean, 0.0) if finite else unstable(mean, 0)
