"""The LP behind a result, which a user can inspect, change and write to a file."""

from typing import TYPE_CHECKING, Any, Protocol

from lpadp.mdp.errors import InputError
from lpadp.mdp.files import PathLike

if TYPE_CHECKING:
    from lpadp.mdp.solution import Solution


class Formulation(Protocol):
    """It holds what is needed to build the LP, and builds it only when asked."""

    def to_pyomo(self) -> Any: ...

    def write(self, path: PathLike) -> None: ...

    def solve_changed(self, block: Any, time_limit: float | None) -> "Solution": ...


class HasFormulation:
    formulation: Formulation | None

    def _formulation(self) -> Formulation:
        if self.formulation is None:
            raise InputError(
                "this result has no LP behind it; those of solve_alp and solve_exact do"
            )
        return self.formulation

    def to_pyomo(self) -> Any:
        """The LP as a Pyomo `ConcreteModel`, in the user's own units."""
        return self._formulation().to_pyomo()

    def write_lp(self, path: PathLike) -> None:
        """Write the LP to a file whose name ends in .lp or .mps."""
        self._formulation().write(path)
