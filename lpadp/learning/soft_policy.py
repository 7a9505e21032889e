"""A randomised policy with weights, which can be moved along a gradient."""

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from lpadp.alp.suggestion import suggestion_for
from lpadp.basis.base import BasisLike, as_basis
from lpadp.basis.value import StagedValue, linear_value
from lpadp.learning.algebra import Matrix, one_hot, scaled_rows
from lpadp.learning.exploration import boltzmann
from lpadp.learning.options import Options
from lpadp.mdp.kinds.sampled import States
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.model import Model
from lpadp.mdp.policy import Policy
from lpadp.mdp.storing import FunctionTable
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import InputError
from lpadp.simulation.policies import greedy

_LEAST_COST_WEIGHT = 1e-12


class SoftPolicy:
    """Takes an option with probability ∝ exp(−its features @ weights[t]).

    A tabular model with no basis has a weight for each state and action, in C order. Otherwise an
    option's features are its cost, and then the change that it makes in E basis(next state).
    `weights` has one row, or one for each period, and starts at the uniform policy.
    """

    def __init__(self, model: Model, basis: BasisLike | None = None) -> None:
        self.model, self.basis = model, None
        if basis is None and isinstance(model, TabularMDP):
            width = model.costs.size
        else:
            self.basis = suggestion_for(model).basis if basis is None else as_basis(basis)
            width = 1 + self.basis(model.start[None]).shape[1]
        self.weights = np.zeros((model.horizon or 1, width))

    def period(self, t: int) -> int:
        return t if self.model.horizon else 0

    def _features(self, options: Options) -> Matrix:
        model, width = self.model, self.weights.shape[1]
        if self.basis is None:
            assert isinstance(model, TabularMDP)
            pairs = options.states[options.owners, 0] * model.action_count + options.labels[:, 0]
            return scaled_rows(one_hot(pairs, width), options.decided.astype(np.float64))
        if options.t + 1 != model.horizon:
            return np.column_stack([options.costs, options.drift(self.basis)[1]])
        costs = options.costs + model.sign * model.discount * options.drift(model.terminal)[1]
        return np.pad(costs[:, None], ((0, 0), (0, width - 1)))

    def _weigh(self, options: Options) -> tuple[Matrix, FloatArray, FloatArray]:
        """The options' features, scores and probabilities."""
        features, firsts, sizes = (
            self._features(options),
            options.starts[:-1],
            np.diff(options.starts),
        )
        scores = features @ self.weights[self.period(options.t)]
        odds = np.exp(np.repeat(np.minimum.reduceat(scores, firsts), sizes) - scores)
        return features, scores, odds / np.repeat(np.add.reduceat(odds, firsts), sizes)

    def draw(self, states: States, t: int, rng: np.random.Generator) -> tuple[IntArray, Matrix]:
        """Actions (n, k), and the gradients (n, K) of the logarithms of their probabilities."""
        options = Options(self.model, states, t)
        features, scores, surprise = self._weigh(options)
        choice = options.choose(scores, boltzmann(1.0), rng)
        surprise[choice] -= 1
        by_state = surprise, np.arange(len(scores)), options.listed.first_options()
        return options.actions(choice), scipy.sparse.csr_array(by_state) @ features

    def probabilities(self, states: ArrayLike, t: int = 0) -> FloatArray:
        """(n, A), for a tabular model."""
        model = self.model
        if not isinstance(model, TabularMDP):
            raise InputError("only a tabular model has its actions numbered")
        options = Options(model, model.as_states(states), model.as_time(t))
        table, rows = np.zeros((len(options.states), model.action_count)), options.decided
        table[options.owners[rows], options.labels[rows, 0]] = self._weigh(options)[2][rows]
        return table

    def move(self, period: int, change: FloatArray) -> None:
        self.weights[period] += change
        if self.basis is not None:  # So that the likeliest action is greedy on some value function.
            self.weights[period, 0] = max(self.weights[period, 0], _LEAST_COST_WEIGHT)

    def likeliest(self) -> Policy:
        """The policy that always takes what is now the likeliest action."""
        model = self.model
        if self.basis is None:
            assert isinstance(model, TabularMDP)
            scores = self.weights.reshape(-1, *model.costs.shape)
            table = np.where(model.costs < np.inf, scores, np.inf).argmin(axis=2)
            return FunctionTable(model, table, "the likeliest actions")
        discount = model.discount or 1.0
        scales = np.maximum(self.weights[:, :1], _LEAST_COST_WEIGHT) * discount
        weights = model.sign * self.weights[:, 1:] / scales
        if model.horizon is not None:  # A period's weights are on the next period's states.
            return greedy(model, StagedValue(model, self.basis, np.roll(weights, 1, axis=0)))
        return greedy(model, linear_value(self.basis, weights[0], model.dimension), discount)
