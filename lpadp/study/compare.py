"""Policies side by side, on common random numbers."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from lpadp.exact.solution import ExactSolution
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy
from lpadp.mdp.solution import Solution
from lpadp.runtime.arrays import frame_of
from lpadp.runtime.errors import InputError, positive_number, whole_number
from lpadp.runtime.executors import AnyExecutor
from lpadp.runtime.time_limits import Budget, ProgressCallback, deadline
from lpadp.runtime.workers import workers_for
from lpadp.simulation.choosing import Difference
from lpadp.simulation.estimate import Estimate
from lpadp.simulation.evaluate import DEFAULT_SECONDS, DEFAULT_STEPS, Evaluation, measurements

if TYPE_CHECKING:
    import pandas

_PROVED_SHARE = 1e-9


@dataclass(frozen=True, repr=False)
class Comparison(Mapping[str, Estimate]):
    """Each policy's estimate by name, best first."""

    estimates: dict[str, Estimate]
    """By name, best first."""
    gaps: dict[str, Estimate]
    """How much worse than the best each other stable policy is, from paired replications."""
    model: Model | None = field(default=None, compare=False)
    """The one that the policies were measured on."""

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
        width, lines = max(map(len, self)), []
        for name, estimate in self.items():
            gap = f"  (worse by {self.gaps[name]})" if name in self.gaps else ""
            reason = f": {estimate.reason}" if estimate.reason else ""
            lines.append(f"{name:{width}}  {estimate.brief}{gap}{reason}")
        return "\n".join(lines)


def compare(
    model: Model,
    policies: Mapping[str, AnyPolicy | Solution] | None = None,
    precision: float = 0.01,
    seed: int = 0,
    *,
    loser_precision: float | None = None,
    exact: bool = True,
    time_limit: float | None = DEFAULT_SECONDS,
    max_steps: int = DEFAULT_STEPS,
    executor: "AnyExecutor | None" = None,
    progress: ProgressCallback | None = None,
) -> Comparison:
    """Evaluate policies or solutions by name, by default the model's heuristics.

    A policy that is clearly not the best, and is not listed first, may stop at `loser_precision`.
    As in `evaluate`, a figure is exact where that can be done, unless `exact` is False.
    The limits are for each policy. Ctrl-C ends the whole comparison with what it has.
    `executor` shares each policy's replications among its workers, with no effect on the result.
    """
    given = model.heuristics() if policies is None else policies
    if not isinstance(given, Mapping) or not given:
        raise InputError("give the policies to compare as a dict, by name")
    max_steps = whole_number("max_steps", max_steps)
    rules = [each.policy if isinstance(each, Solution) else each for each in given.values()]
    if loser_precision is not None:
        loser_precision = positive_number("loser_precision", loser_precision)
    with deadline(Budget(None)):
        workers = workers_for(executor, model, Budget(time_limit))
        measured, runs = measurements(model, rules, precision, seed, workers=workers), {}
        for (name, each), measurement in zip(given.items(), measured, strict=True):
            run = Evaluation(measurement, str(name), exact, time_limit, max_steps, progress)
            if exact and (figure := _proved_figure(model, each)) is not None:
                run.listed = Estimate(figure, 0.0)
            runs[str(name)] = run
        return _compared(model, runs, precision, loser_precision)


def _compared(
    model: Model, runs: dict[str, Evaluation], precision: float, loser_precision: float | None
) -> Comparison:
    def extend(run: Evaluation, length: int = 0) -> None:
        if not any(each.interrupted for each in runs.values()):
            run.run(length)
        elif run.estimate.stable is None:
            run.interrupted = True

    def ranked() -> list[str]:
        stable = [name for name, run in runs.items() if run.estimate.stable]
        return sorted(stable, key=lambda name: model.sign * runs[name].estimate.mean)

    for run in runs.values():
        if loser_precision is not None and (earlier := ranked()):
            run.measurement.precision = max(loser_precision, precision)
            extend(run)
            own, best = run.estimate, runs[earlier[0]].estimate
            noise = own.half_width + best.half_width
            is_behind = model.sign * (own.mean - best.mean) > 2 * noise
            if is_behind or not (own.stable and own.converged):
                continue
            run.measurement.precision = precision
            is_precise = own.half_width <= precision * abs(own.mean)
            run.measurement.estimate = replace(own, converged=is_precise)
        extend(run)
    # Common random numbers cancel only between runs of one length, so even up the close ones.
    done = [runs[name] for name in ranked() if runs[name].estimate.converged]
    gaps = [_gap(model, run, runs[ranked()[0]]) for run in done]
    close = [run for run, gap in zip(done, gaps, strict=True) if gap.mean <= gap.half_width]
    for run in close:
        extend(run, max(other.measurement.length for other in close))
    order = ranked()
    return Comparison(
        {name: runs[name].estimate for name in [*order, *runs]},
        {name: _gap(model, runs[name], runs[order[0]]) for name in order[1:]},
        model,
    )


def _gap(model: Model, run: Evaluation, best: Evaluation) -> Estimate:
    """Episodes that only one of the two has run are left out."""
    ours, theirs = run.measurement, best.measurement
    count = min(len(ours.samples), len(theirs.samples))
    if run.listed or best.listed or not count:
        own, other = run.estimate, best.estimate
        return Estimate(model.sign * (own.mean - other.mean), own.half_width + other.half_width)
    paired = Difference.between(ours.samples[:count], theirs.samples[:count])
    return Estimate(model.sign * paired.mean, paired.half_width + ours.allowance + theirs.allowance)


def _proved_figure(model: Model, given: AnyPolicy | Solution) -> float | None:
    """The cost of an exact solve's policy, where the solve has proved every digit shown."""
    if not isinstance(given, ExactSolution) or given.model is not model:
        return None
    if (given.method, given.status) != ("exact", "solved") or given.error_bound is None:
        return None
    figure = float(given.value(model.start[None])[0]) if given.gain is None else given.gain
    return figure if given.error_bound <= _PROVED_SHARE * abs(figure) < math.inf else None
