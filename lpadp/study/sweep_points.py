"""One point of a sweep, and the work that gives it."""

from dataclasses import dataclass, field
from typing import Literal

from lpadp.formats.changes import Number
from lpadp.mdp.blame import explained
from lpadp.mdp.budget import ProgressCallback
from lpadp.mdp.errors import InputError, Overloaded
from lpadp.mdp.model import Model
from lpadp.mdp.policy import heuristics_of
from lpadp.mdp.transport import unpacked
from lpadp.simulation.estimate import Estimate
from lpadp.study.compare import compare
from lpadp.study.solve import solve

Status = Literal["solved", "time_limit", "iteration_limit", "unstable", "invalid", "failed"]


@dataclass(frozen=True)
class Settings:
    """All that a point's result depends on, besides its model."""

    method: str
    time_limit: float | None
    seed: int
    precision: float
    heuristics: bool
    release: str
    """Of lpadp."""


@dataclass(frozen=True)
class Point:
    """The result at one combination of values, in the model's own sense and units."""

    values: dict[str, Number]
    status: Status
    """The solve's own, unless the model or the policy is unstable, or there is no policy."""
    method: str | None = None
    policy_value: Estimate | None = None
    bound: float | None = None
    objective: float | None = None
    seconds: float | None = None
    heuristics: dict[str, Estimate] = field(default_factory=dict)
    message: str = ""

    @staticmethod
    def of_error(values: dict[str, Number], error: BaseException) -> "Point":
        message = explained(error)
        if not isinstance(error, InputError):
            return Point(values, "failed", message=message)
        is_overloaded = isinstance(error, Overloaded)
        return Point(values, "unstable" if is_overloaded else "invalid", message=message)


def _plain(figure: float | None) -> float | None:
    return None if figure is None else float(figure)


def solve_point(
    model: Model | bytes,
    values: dict[str, Number],
    settings: Settings,
    progress: ProgressCallback | None = None,
) -> Point | None:
    """None if it was interrupted. Bytes are a model that this sweep pickled for its worker."""
    seed, precision = settings.seed, settings.precision
    try:
        model = model if isinstance(model, Model) else unpacked(model)
        assert isinstance(model, Model)
        solution = solve(
            model, settings.method, time_limit=settings.time_limit, seed=seed, progress=progress
        )
        if solution.status == "interrupted":
            return None
        rivals = heuristics_of(model) if settings.heuristics else {}
        # Every point has the same seed, and so the same random numbers.
        policies = {"the policy": solution, **rivals}
        found = compare(model, policies, precision, seed, exact=True, progress=progress)
    except KeyboardInterrupt:
        return None
    except (Exception, SystemExit) as error:
        return Point.of_error(values, error)
    if found.interrupted:
        return None
    is_unstable = found["the policy"].stable is False
    return Point(
        values,
        "unstable" if is_unstable else solution.status,
        solution.method,
        found["the policy"],
        _plain(solution.bound),
        _plain(solution.objective),
        solution.seconds,
        {name: found[name] for name in rivals},
        "the policy that was found is unstable" * is_unstable,
    )
