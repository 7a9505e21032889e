"""The most violated rows of a factored model, by variable elimination.

A basis function on a few coordinates has an expectation that depends only on their parents. So
under each action a row's violation is a sum of local functions of the state (Guestrin, Koller,
Parr and Venkataraman 2003; Schuurmans and Patrascu 2001).
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from lpadp.alp.buckets import Buckets, Variants
from lpadp.alp.search import Answer, Oracle, Question
from lpadp.basis import Basis
from lpadp.basis.terms import Products
from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.errors import InputError, positive_number
from lpadp.mdp.factored import Action, FactoredModel, Local
from lpadp.mdp.factored_dynamics import offsets
from lpadp.mdp.model import Model

_ROUNDING = 1e-14
_EXACT_SHARE = 1 / 8


class _Summand(NamedTuple):
    """sign × coefficient number `column` × the product of `factors`."""

    column: int
    factors: Sequence[Local]
    sign: float = 1.0

    def scope(self) -> set[int]:
        return {coordinate for factor in self.factors for coordinate in factor.scope}


def _functions(products: Products, levels: Sequence[int]) -> list[list[Local]]:
    """Each basis function's factors, as tables."""
    values = products.factor_table(max(levels))
    factors = [
        Local(c, values[: levels[c], f]) for f, c in enumerate(products.coordinates.tolist())
    ]
    terms = np.split(products.factors, products.factor_start[1:-1])
    return [[factors[factor] for factor in term] for term in terms]


class _Violations:
    """V(x) − discount × E V′(x′) − cost(x, a) in buckets, as a linear map of the coefficients.

    The coefficients are V's weights, then V′'s times −discount, then −1 for the payoffs.
    """

    def __init__(self, model: FactoredModel, products: Products) -> None:
        self._model, self._functions = model, _functions(products, model.levels)
        self._count = count = len(self._functions)
        self._holders: list[list[int]] = [[] for _ in model.levels]
        for column, function in enumerate(self._functions):
            for factor in function:
                self._holders[factor.scope[0]].append(column)
        common = [_Summand(column, function) for column, function in enumerate(self._functions)]
        common += [self._expectation(column, {}) for column in range(count)]
        common += self._payoffs(model.payoffs)
        own = [self._difference(action) for action in model.actions.values()]
        scopes = (summand.scope() for group in (common, *own) for summand in group)
        self.buckets = Buckets(scopes, model.levels, len(own))

        self._common = self._matrix(common).tocsr()
        self._sizes = abs(self._common).max(axis=0).toarray().ravel()
        self._sizes[-1] = 0.0
        changes = [self._touched_rows(self._matrix(group)) for group in own]
        self._start = offsets([len(entries) for entries, _ in changes])
        self._entries = np.concatenate([entries for entries, _ in changes]).astype(np.uint32)
        self._own = scipy.sparse.vstack([rows for _, rows in changes], format="csr")

    def _expectation(self, column: int, changed: Mapping[int, Local]) -> _Summand:
        factors = []
        for factor in self._functions[column]:
            transition = changed.get(factor.scope[0], self._model.transitions[factor.scope[0]])
            factors.append(Local(transition.scope, transition.table @ factor.table))
        return _Summand(self._count + column, factors)

    def _payoffs(self, payoffs: Iterable[Local]) -> list[_Summand]:
        """Each entry holds its own allowance for rounding, so a large one loosens no other."""
        share = self._model.sign * _ROUNDING
        eased = (Local(each.scope, each.table - share * np.abs(each.table)) for each in payoffs)
        return [_Summand(2 * self._count, [payoff]) for payoff in eased]

    def _difference(self, action: Action) -> list[_Summand]:
        """What the action adds to the sum under the usual transitions."""
        summands = self._payoffs(action.payoffs)
        for column in sorted({column for c in action.transitions for column in self._holders[c]}):
            summands.append(self._expectation(column, action.transitions))
            summands.append(self._expectation(column, {})._replace(sign=-1.0))
        return summands

    def _matrix(self, summands: Sequence[_Summand]) -> scipy.sparse.coo_array:
        amounts, rows, columns = [np.zeros(0)], [np.zeros(0, int)], [np.zeros(0, int)]
        for summand in summands:
            start, table = self.buckets.place(summand.factors)
            used = np.flatnonzero(table)
            amounts.append(summand.sign * table[used])
            rows.append(start + used)
            columns.append(np.full(len(used), summand.column))
        places = np.concatenate(rows), np.concatenate(columns)
        shape = self.buckets.size, 2 * self._count + 1
        return scipy.sparse.coo_array((np.concatenate(amounts), places), shape=shape)

    @staticmethod
    def _touched_rows(matrix: scipy.sparse.coo_array) -> tuple[IntArray, scipy.sparse.csr_array]:
        touched, rows = np.unique(matrix.row, return_inverse=True)
        shape = len(touched), matrix.shape[1]
        packed = scipy.sparse.csr_array((matrix.data, (rows, matrix.col)), shape=shape)
        return touched.astype(np.int64), packed

    def worst(
        self, weights: FloatArray, later: FloatArray, gain: float, perturbation: float
    ) -> tuple[float, IntArray, IntArray]:
        """The largest sum, and bad states with their actions' positions. `later` is discounted.

        The actions' worst states are nearly the same, and so teach the LP little. Most are
        replaced by the worst under noise, which is scaled so that they are still violated.
        """
        coefficients = self._model.sign * np.concatenate([weights, -later, [-1.0]])
        common = self._common @ coefficients
        variants = Variants(self._start, self._entries, self._own @ coefficients)
        actions = np.arange(len(self._model.actions))
        maxima, states = self.buckets.maximise(common, variants, actions)
        proved = float(maxima.max() + _ROUNDING * (self._sizes @ np.abs(coefficients)))
        noise = perturbation * float(maxima.max() + gain) / self._model.dimension
        if noise <= 0:
            return proved, states, actions
        ranked, exact = np.argsort(-maxima, kind="stable"), math.ceil(_EXACT_SHARE * len(actions))
        actions = np.resize(ranked, max(len(ranked), self._count))
        perturbed = self.buckets.maximise(common, variants, actions[exact:], noise)[1]
        return proved, np.concatenate([states[ranked[:exact]], perturbed]), actions


class Elimination(Oracle):
    """The oracle of a `FactoredModel` under a built-in basis. Its relevance is uniform.

    One search returns the worst row, and about as many other bad ones as there are columns.
    `perturbation` is the strength of the noise that makes those differ.
    """

    def __init__(self, model: Model, smoothing: float = 0.8, perturbation: float = 3.0) -> None:
        if not isinstance(model, FactoredModel):
            raise InputError(f"variable elimination needs a FactoredModel, not {model!r}")
        self._model = model
        self.smoothing = 0.0 if smoothing == 0 else positive_number("smoothing", smoothing, below=1)
        self._perturbation = (
            0.0 if perturbation == 0 else positive_number("perturbation", perturbation)
        )
        self._prepared: tuple[Basis, _Violations] | None = None

    def _products(self, basis: Basis) -> Products:
        form = basis.closed_form(self._model.dimension)
        if form is None:
            raise InputError(f"variable elimination needs a built-in basis, not {basis}")
        return form.products

    def _violations(self, basis: Basis) -> _Violations:
        if self._prepared is None or self._prepared[0] is not basis:
            self._prepared = basis, _Violations(self._model, self._products(basis))
        return self._prepared[1]

    def width(self, basis: Basis) -> int:
        """The induced width under this basis. Past the limits it raises a TooLargeError."""
        return self._violations(basis).buckets.width

    def mean_features(self, basis: Basis) -> FloatArray:
        levels = np.array(self._model.levels)[:, None]
        uniform = (np.arange(levels.max()) < levels) / levels
        return np.asarray(self._products(basis).means(uniform[None])[0])

    def search(self, question: Question) -> Answer:
        model, value = question.model, question.value
        if not self._model.same_dynamics(model):
            raise InputError(f"this oracle was made for another model than {model.name}")
        if model.criterion.kind == "total" and question.discount == 1:
            raise InputError("variable elimination takes any criterion but the total")
        violations, weights = self._violations(value.basis), np.atleast_2d(value.weights)
        later = np.pad(weights[1:], ((0, 1), (0, 0))) if model.horizon else weights
        periods = [
            violations.worst(now, question.discount * then, question.gain, self._perturbation)
            for now, then in zip(weights, later, strict=True)
        ]
        proved, states, actions = zip(*periods, strict=True)
        labels = np.array(list(self._model.actions))[np.concatenate(actions)]
        times = np.repeat(np.arange(len(periods)), list(map(len, actions)))
        return Answer(np.concatenate(states), labels, proved, times)


def elimination_for(model: Model, basis: Basis, criterion: Criterion) -> Elimination | None:
    """The oracle, if the model is factored and the basis keeps it within the limits."""
    if not isinstance(model, FactoredModel) or criterion.kind == "total":
        return None
    oracle = Elimination(model)
    try:
        oracle.width(basis)
    except InputError:
        return None
    return oracle
