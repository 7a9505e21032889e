"""What the family's methods return."""

from dataclasses import dataclass

from lpadp.mdp.solution import Solution


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RevenueSolution(Solution):
    """A solution that always has a bound."""

    bound: float
    notes: tuple[str, ...] = ()

    def details(self) -> list[str]:
        return list(self.notes)
