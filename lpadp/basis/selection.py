"""Bases made of chosen functions."""

from dataclasses import dataclass

from lpadp.basis.base import Basis
from lpadp.basis.terms import Term
from lpadp.mdp.arrays import FloatArray, IntArray


@dataclass(frozen=True)
class Terms(Basis):
    """Exactly these terms."""

    chosen: tuple[Term, ...]

    def terms(self, dimension: int) -> list[Term]:
        return list(self.chosen)

    def __repr__(self) -> str:
        return f"<{len(self.chosen)} chosen functions>"


@dataclass(frozen=True)
class Selection(Basis):
    """Some columns of another basis."""

    whole: Basis
    columns: tuple[int, ...]

    def terms(self, dimension: int) -> list[Term] | None:
        form = self.whole.closed_form(dimension)
        return None if form is None else [form.terms[column] for column in self.columns]

    def evaluate(self, states: IntArray) -> FloatArray:
        return self.whole(states).take(self.columns, axis=1)

    def __repr__(self) -> str:
        return f"<{len(self.columns)} chosen functions>"
