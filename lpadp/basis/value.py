"""Value functions that are linear in a basis."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp.basis.base import Basis, BasisLike, as_basis, basis_in
from lpadp.basis.standard import Polynomial
from lpadp.basis.term_sums import WeightedTerms
from lpadp.mdp.hooks import offers
from lpadp.mdp.model import Model
from lpadp.mdp.policy import CompiledValue, StagedValueFunction, ValueFunction
from lpadp.mdp.storing import Given, Stored
from lpadp.runtime.arrays import FloatArray, as_floats, as_points, private_copy
from lpadp.runtime.errors import InputError, whole_number
from lpadp.runtime.threads import batches

_ENTRIES_AT_ONCE = 1 << 21


class LinearValue:
    """value(X) = basis(X) @ weights."""

    saved_as = "value/linear"

    def __init__(self, basis: Basis, weights: FloatArray, dimension: int) -> None:
        self.basis, self.weights, self.dimension = basis, weights, dimension

    def __call__(self, states: ArrayLike, t: int = 0) -> FloatArray:
        batch = as_points(states, "states", self.dimension)
        values = np.empty(len(batch))
        for rows in batches(len(batch), 1 + _ENTRIES_AT_ONCE // len(self.weights)):
            features = self.basis(batch[rows])
            _check_count(self.basis, features.shape[1], self.weights)
            values[rows] = features @ self.weights
        return values

    def stored(self) -> dict[str, Any]:
        return {"basis": Given(self.basis, "function"), "weights": self.weights}

    @classmethod
    def restored(cls, stored: Stored) -> "LinearValue":
        if not len(weights := stored.floats("weights", [None])):
            raise InputError("there are no weights")
        return linear_value(basis_in(stored, "basis"), weights, stored.solved.dimension)

    def __repr__(self) -> str:
        return f"<value function on {self.basis}, with {len(self.weights)} weights>"


class _CompiledLinearValue(LinearValue, CompiledValue):
    saved_as = LinearValue.saved_as
    terms: WeightedTerms

    def compiled(self) -> WeightedTerms:
        own, shared = private_copy(self.terms.own), private_copy(self.terms.shared)
        return self.terms._replace(own=own, shared=shared)


def _check_count(basis: Basis, columns: int, weights: FloatArray) -> None:
    if weights.shape != (columns,):
        raise InputError(f"{basis} needs {columns} weights, not an array of shape {weights.shape}")


def linear_value(basis: BasisLike, weights: ArrayLike, dimension: int) -> LinearValue:
    """The value function with these weights, compiled if the basis has a closed form."""
    basis, vector = as_basis(basis), as_floats(weights, "weights")
    form = basis.closed_form(dimension)
    if form is None:
        return LinearValue(basis, vector, dimension)
    _check_count(basis, len(form.terms), vector)
    value = _CompiledLinearValue(basis, vector, dimension)
    value.terms = form.layout.weighted(vector)
    return value


class StagedValue(StagedValueFunction):
    """value(X, t) = basis(X) @ weights[t], and the model's terminal value at the horizon."""

    saved_as = "value/staged"

    def __init__(self, model: Model, basis: Basis, weights: FloatArray) -> None:
        self.model, self.basis, self.weights = model, basis, weights

    def at_time(self, t: int) -> ValueFunction:
        model, t = self.model, whole_number("t", t, 0)
        if t == len(self.weights):
            if not offers(model, "terminal"):  # Compiled, so that nothing is listed.
                return linear_value(Polynomial(0), [0.0], model.dimension)
            return lambda states, t=0: model.terminal(model.as_states(states))
        return linear_value(self.basis, self.weights[model.as_time(t)], model.dimension)

    def stored(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "basis": Given(self.basis, "function"),
            "weights": self.weights,
        }

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        model, basis = stored.model, basis_in(stored, "basis")
        form = basis.closed_form(model.dimension)
        shape = model.horizon or 0, None if form is None else len(form.terms)
        return cls(model, basis, stored.floats("weights", shape))

    def __repr__(self) -> str:
        return f"<value function on {self.basis}, over {len(self.weights)} periods>"
