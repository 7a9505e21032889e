"""What a sweep returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, overload

from lpadp.formats.policy_tables import write_columns
from lpadp.runtime.extras import frame_of
from lpadp.runtime.files import PathLike
from lpadp.simulation.estimate import Estimate
from lpadp.study.sweeps.points import Point

if TYPE_CHECKING:
    import pandas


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
