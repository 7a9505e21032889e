"""Bases made of chosen functions."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lpadp.basis.base import Basis, basis_in
from lpadp.basis.terms import Term
from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.storing import Given, Stored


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

    saved_as = "basis/selection"

    whole: Basis
    columns: tuple[int, ...]

    def terms(self, dimension: int) -> list[Term] | None:
        form = self.whole.closed_form(dimension)
        return None if form is None else [form.terms[column] for column in self.columns]

    def evaluate(self, states: IntArray) -> FloatArray:
        return self.whole(states).take(self.columns, axis=1)

    def stored_form(self, dimension: int) -> Basis:
        if self.closed_form(dimension) is not None:
            return super().stored_form(dimension)
        return Selection(self.whole.stored_form(dimension), self.columns)

    def stored(self) -> dict[str, Any]:
        return {"whole": Given(self.whole, "function"), "columns": np.array(self.columns)}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        return cls(basis_in(stored, "whole"), tuple(stored.integers("columns", [None], 0).tolist()))

    def __repr__(self) -> str:
        return f"<{len(self.columns)} chosen functions>"
