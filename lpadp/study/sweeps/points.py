"""A sweep's points, their table, and the work that gives one."""

import errno
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, overload

from lpadp.formats.changes import Number
from lpadp.formats.decisions import write_columns
from lpadp.mdp.digest import code_in
from lpadp.mdp.model import Model
from lpadp.runtime.arrays import frame_of
from lpadp.runtime.errors import InputError, Overloaded, TooLargeError, explained
from lpadp.runtime.files import PathLike
from lpadp.runtime.input_files import files_read_by
from lpadp.runtime.time_limits import ProgressCallback
from lpadp.runtime.transport import unpacked
from lpadp.saving.models import users_code
from lpadp.simulation.estimate import Estimate
from lpadp.study.compare import compare
from lpadp.study.methods import MethodEntry, with_added_methods
from lpadp.study.solve import checked_against, solve

if TYPE_CHECKING:
    import pandas

PointStatus = Literal[
    "solved", "truncated", "time_limit", "iteration_limit", "unstable", "invalid", "failed"
]
_SHORTAGES = (errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT, errno.EAGAIN)


@dataclass(frozen=True)
class SweepSettings:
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
    status: PointStatus
    """The solve's own, unless the model or the policy is unstable, or there is no policy."""
    method: str | None = None
    policy_value: Estimate | None = None
    bound: float | None = None
    objective: float | None = None
    seconds: float | None = None
    heuristics: dict[str, Estimate] = field(default_factory=dict)
    message: str = ""

    @property
    def figure(self) -> str:
        return self.status if self.policy_value is None else self.policy_value.brief

    @property
    def shortfall(self) -> str:
        """Such as " (time limit)", where the solve gave a policy without proving its figure."""
        is_short = self.status in ("truncated", "time_limit", "iteration_limit")
        return f" ({self.status.replace('_', ' ')})" if is_short else ""

    @staticmethod
    def of_error(values: dict[str, Number], error: BaseException) -> "Point":
        message = explained(error)
        if not isinstance(error, InputError) or _is_lack_of_resources(error):
            return Point(values, "failed", message=message)
        is_overloaded = isinstance(error, Overloaded)
        return Point(values, "unstable" if is_overloaded else "invalid", message=message)


def _figures(estimates: list[Estimate | None], prefix: str) -> dict[str, list[Any]]:
    return {
        f"{prefix}{name}": [None if each is None else getattr(each, name) for each in estimates]
        for name in ("mean", "half_width", "converged")
    }


@dataclass(frozen=True, repr=False)
class Sweep(Sequence[Point]):
    """The finished points, in the order of the grid."""

    name: str
    """The model's."""
    keys: tuple[str, ...]
    """The keys that were varied."""
    points: tuple[Point, ...]
    """Each has its `values`, `status`, `method`, `policy_value`, `bound` and `heuristics`."""
    status: Literal["finished", "interrupted"]
    """Ctrl-C leaves the points that were finished."""
    measure: str
    """What the figures are, such as "cost on average"."""
    reused: int = 0
    """How many points came from the store."""
    notes: tuple[str, ...] = ()
    """About stored points that were not used, and any doubt about the figures."""

    @overload
    def __getitem__(self, index: int) -> Point: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Point]: ...
    def __getitem__(self, index: int | slice) -> Point | Sequence[Point]:
        return self.points[index]

    def __len__(self) -> int:
        return len(self.points)

    @property
    def heuristic_names(self) -> list[str]:
        """Those measured at any point."""
        return list(dict.fromkeys(name for point in self for name in point.heuristics))

    def columns(self) -> dict[str, list[Any]]:
        """The keys, then the results. A key with a result's name gets the prefix `varied_`."""
        results: dict[str, list[Any]] = {
            "status": [point.status for point in self],
            "method": [point.method for point in self],
            **_figures([point.policy_value for point in self], ""),
            "bound": [point.bound for point in self],
            "seconds": [point.seconds for point in self],
        }
        for name in self.heuristic_names:
            results |= _figures([point.heuristics.get(name) for point in self], f"{name}_")
        results["message"] = [point.message for point in self]
        varied = {
            f"varied_{key}" if key in results else key: [point.values[key] for point in self]
            for key in self.keys
        }
        return varied | results

    def to_frame(self) -> "pandas.DataFrame":
        """A row for each point. A figure that a point lacks is NaN."""
        figures = ["mean", "half_width", "bound", "seconds"]
        return frame_of(self.columns()).astype(dict.fromkeys(figures, float))

    def to_csv(self, path: PathLike) -> None:
        """Write the columns, with no text that a spreadsheet would run."""
        write_columns([self.columns()], path)

    def __repr__(self) -> str:
        ending = "" if self.status == "finished" else " (interrupted)"
        lines = [f"{self.name}: {self.measure}{ending}"]
        for point in self:
            remark = f": {point.message}" if point.message else ""
            lines.append(f"  {values_text(point.values)}: {point.figure}{point.shortfall}{remark}")
        return "\n".join([*lines, *self.notes])


def values_text(values: dict[str, Any]) -> str:
    return ", ".join(f"{key} = {value:.12g}" for key, value in values.items())


def _is_lack_of_resources(error: BaseException) -> bool:
    """Within a user's code it arrives as a fault of the model, which it is not."""
    if isinstance(error, MemoryError | TooLargeError) or getattr(error, "errno", 0) in _SHORTAGES:
        return True
    return error.__cause__ not in (None, error) and _is_lack_of_resources(error.__cause__)


def _plain(figure: float | None) -> float | None:
    return None if figure is None else float(figure)


PointAndFiles = tuple[Point | None, dict[str, str | None]]
"""None if it was interrupted, and the files that the model's functions have read."""


def solve_point(
    task: tuple[Model, dict[str, MethodEntry]] | bytes,
    values: dict[str, Number],
    settings: SweepSettings,
    progress: ProgressCallback | None = None,
) -> PointAndFiles:
    """The task is a model and the user's methods, which for a worker this sweep has pickled."""
    try:
        model, methods = unpacked(task) if isinstance(task, bytes) else task
        with with_added_methods(methods):
            point = _point(model, values, settings, progress)
        return point, files_read_by(users_code(model) + code_in(methods))
    except KeyboardInterrupt:
        return None, {}
    except (Exception, SystemExit) as error:
        return Point.of_error(values, error), {}


def _point(
    model: Model,
    values: dict[str, Number],
    settings: SweepSettings,
    progress: ProgressCallback | None,
) -> Point | None:
    seed, precision = settings.seed, settings.precision
    solution = solve(
        model, settings.method, time_limit=settings.time_limit, seed=seed, progress=progress
    )
    if solution.status == "interrupted":
        return None
    rivals = model.heuristics() if settings.heuristics else {}
    # Every point has the same seed, and so the same random numbers.
    found = compare(model, {"the policy": solution, **rivals}, precision, seed, progress=progress)
    if found.interrupted:
        return None
    checked = checked_against(solution, found.values())
    figure = found["the policy"]
    is_unstable = figure.stable is False
    remarks = ["the policy that was found is unstable" if is_unstable else "", figure.reason]
    return Point(
        values,
        "unstable" if is_unstable else solution.status,
        solution.method,
        figure,
        _plain(checked.bound),
        _plain(solution.objective),
        solution.seconds,
        {name: found[name] for name in rivals},
        "; ".join(filter(None, [*remarks, *checked.notes])),
    )
