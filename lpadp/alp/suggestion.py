"""What a model knows about its own approximate LP."""

from dataclasses import dataclass

from lpadp.basis import Atom, Basis, Indicator, PiecewiseLinear, Polynomial, Terms
from lpadp.mdp.model import Model
from lpadp.simulation.samplers import AllStates, Geometric, Mixture, Sampler, Uniform, Visits

# `lpadp.alp` exports the samplers from here, since its lazy names must lie inside the package.
__all__ = ["AllStates", "AlpSuggestion", "Geometric", "Mixture", "Sampler", "Uniform", "Visits"]

_TABULAR_COLUMNS = 200
_LISTED_STATES = 200_000


@dataclass(frozen=True)
class AlpSuggestion:
    """The settings of an approximate LP that a model's `suggest_alp()` offers."""

    basis: Basis
    sampler: Sampler
    discount: float | None = None
    """For an average-cost model, a discount whose stand-in tends to give a better policy."""


def suggestion_for(model: Model) -> AlpSuggestion:
    """The model's own suggestion, or a generic one."""
    if (own := model.suggest_alp()) is not None:
        return own
    if model.is_numbered and (count := model.state_count):
        if count <= _TABULAR_COLUMNS:
            return AlpSuggestion(Indicator(count), AllStates())
        knots = [count * knot // _TABULAR_COLUMNS for knot in range(1, _TABULAR_COLUMNS)]
        return AlpSuggestion(PiecewiseLinear(knots), AllStates())
    basis: Basis = Polynomial(3 if model.dimension <= 6 else 2)
    if (factored := model.as_factored()) is not None:
        places = [(c, level) for c, end in enumerate(factored.levels) for level in range(1, end)]
        basis = Terms(((), *((Atom.equals(c, level),) for c, level in places)))
    listable = model.box is not None and model.box.size <= _LISTED_STATES
    return AlpSuggestion(basis, AllStates() if listable else Visits())
