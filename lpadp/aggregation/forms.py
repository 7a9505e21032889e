"""The reduced problem as a tabular model, in its two forms.

The transition matrix is built once. A baseline changes only the costs.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from lpadp.aggregation.membership import (
    Matrix,
    StoredMembership,
    indicator,
    narrowed,
    require_shares,
)
from lpadp.aggregation.options import Options, Pairs, runs
from lpadp.aggregation.product import triple_product
from lpadp.aggregation.scheme import Aggregation
from lpadp.mdp.arrays import BoolArray, FloatArray, IntArray
from lpadp.mdp.errors import InputError
from lpadp.mdp.policy import ValueFunction
from lpadp.mdp.rows import sparse_rows
from lpadp.mdp.tabular import TabularMDP

_CELLS_PER_OPTION = 4
_NO_CHANCE = 1e-12


class Form(ABC):
    """A tabular problem whose first M states are the aggregate states."""

    aggregation: Aggregation
    matrix: Matrix
    stages = 1
    """How many of its steps make one step of the model."""

    @abstractmethod
    def costs(self, baseline: ValueFunction | None) -> FloatArray:
        """(states, actions), to be minimised."""

    def arguments(
        self, baseline: ValueFunction | None, terminal: FloatArray | None, periods: int | None
    ) -> dict[str, Any]:
        """The arguments of a `TabularMDP`. With a horizon, it runs `periods` to `terminal`."""
        model, costs = self.aggregation.model, self.costs(baseline)
        arguments = {
            "P": narrowed(self.matrix),
            f"{model.payoff}s": model.sign * costs,
            "criterion": model.criterion.kind,
            "discount": model.discount ** (1 / self.stages),
            "name": f"reduced {model.name}",
            "start": self.aggregation.start,
        }
        if terminal is not None and periods is not None:
            arguments["horizon"] = self.stages * periods
            arguments["terminal"] = np.pad(terminal, (0, len(costs) - len(terminal)))
        return arguments


class SharedAction(Form):
    """The lecture's form: an aggregate state takes an action that all its members have."""

    actions: IntArray
    """(A, k): the model's action behind each column."""

    def __init__(self, aggregation: Aggregation, t: int = 0, pairs: Pairs | None = None) -> None:
        self.aggregation, self._t, self._given_pairs = aggregation, t, pairs
        model, membership = aggregation.model, aggregation.membership
        members = aggregation.disaggregation
        if isinstance(model, TabularMDP) and isinstance(membership, StoredMembership):
            # The model's own rows are read in place.
            if members.shape[1] < model.state_count:
                members = members @ indicator(aggregation.states[:, 0], model.state_count)
            rows, shares, costs = model.rows, membership.matrix, model.costs
            self.actions = np.arange(model.action_count).reshape(-1, 1)
        else:
            rows, costs = sparse_rows(narrowed(self._pairs.rows())), self._pairs.costs(None)
            shares, self.actions = membership(self._pairs.options.targets), self._pairs.actions
        self._plain_costs = np.asarray(members @ costs)
        if len(stuck := np.flatnonzero(self._plain_costs.min(axis=1) == np.inf)):
            raise self._explain(stuck, costs[members[stuck[:1]].indices] < np.inf)
        self.matrix = triple_product(members, rows, shares, self._plain_costs)

    @cached_property
    def _pairs(self) -> Pairs:
        model, states = self.aggregation.model, self.aggregation.states
        return self._given_pairs or Pairs.of(Options.of(model, states, self._t))

    def costs(self, baseline: ValueFunction | None) -> FloatArray:
        if baseline is None:
            return self._plain_costs
        return self.aggregation.average(self._pairs.costs(baseline))

    def _explain(self, stuck: IntArray, available: BoolArray) -> InputError:
        """Name a few members of the first stuck state that between them rule out every action."""
        aggregation, model = self.aggregation, self.aggregation.model
        members = aggregation.states[aggregation.disaggregation[stuck[:1]].indices]
        left = np.ones(available.shape[1], np.bool_)
        clauses: list[str] = []
        while left.any() and len(clauses) < 5:
            member = int(np.argmin((available & left).sum(axis=1)))
            left &= available[member]
            names = [model.action_name(action) for action in self.actions[available[member]]]
            listed = ", ".join(names[:6] + ["…"] * (len(names) > 6))
            clauses.append(f"state {model.state_name(members[member])} has only {listed}")
        others = f" Nor do those of {len(stuck) - 1:,} more." * (len(stuck) > 1)
        return InputError(
            f"the members of {aggregation.name(stuck[0])} share no action: {'; '.join(clauses)}."
            f"{others} Split them, or let solve_aggregate give each state its own action"
        )


class OwnActions(Form):
    """Each original state takes its own action, so a step has two stages.

    First an aggregate state draws a member and one part of its decision. Then that part takes an
    option, which leads to an aggregate state. A part is drawn with the largest probability that
    its options use, so the problem grows with the sum of the parts' sizes, not their product.
    """

    stages = 2

    def __init__(self, aggregation: Aggregation, options: Options) -> None:
        self.aggregation, self._options = aggregation, options
        size, (count, groups) = aggregation.size, options.first.shape
        slots = -options.least(-options.masses)
        slots[:, 0] = np.maximum(1 - slots[:, 1:].sum(axis=1), slots[:, 0])
        self._is_drawn = (slots.ravel() > _NO_CHANCE) & (aggregation.model.discount > 0)
        drawn = np.flatnonzero(self._is_drawn)
        owners, places = runs(options.counts.ravel()[drawn])
        self._chosen = options.first.ravel()[drawn][owners] + places
        self._slots = slots.ravel()[drawn][owners]
        self._shape = size + len(drawn), int(places.max(initial=0)) + 1
        self._rows = (size + owners) * self._shape[1] + places

        draws = aggregation.disaggregation @ Matrix(
            (slots.ravel()[drawn], (drawn // groups, np.arange(len(drawn)))), (count, len(drawn))
        )
        left_over = np.maximum(self._slots - options.masses[self._chosen], 0.0)
        stays = indicator(options.own[drawn[owners] // groups], len(options.targets), left_over)
        shares = aggregation.membership(options.targets)
        require_shares(len(self._chosen) * shares.nnz / shares.shape[0], "the reduced problem")
        moves = (options.moves[self._chosen] + stays) @ shares
        moves.data /= np.repeat(self._slots, np.diff(moves.indptr))
        # With a discount of 0 nothing is drawn, and where an aggregate state leads is immaterial.
        rests = scipy.sparse.eye_array(size, format="csr") * (not len(drawn))
        stacked = scipy.sparse.block_array([[rests, draws], [moves, None]], format="csr")
        stacked.eliminate_zeros()
        rows = np.concatenate([np.arange(size) * self._shape[1], self._rows])
        self.matrix = Matrix(indicator(rows, self._shape[0] * self._shape[1]).T @ stacked)

    def costs(self, baseline: ValueFunction | None) -> FloatArray:
        options, costs = self._options, self._options.costs(baseline)
        # Each group's least cost is paid in the first stage, and an option's excess in the second.
        member_costs, excess = options.least(costs).sum(axis=1), options.excess(costs)[self._chosen]
        table = np.full(self._shape, np.inf)
        table[: self.aggregation.size, 0] = self.aggregation.disaggregation @ member_costs
        table.ravel()[self._rows] = excess / (self._slots * self.aggregation.model.discount**0.5)
        return table


def form_for(aggregation: Aggregation, shared_action: bool, t: int = 0) -> Form:
    """The two forms agree when each aggregate state has one member. Then take the smaller."""
    if shared_action:
        return SharedAction(aggregation, t)
    options = Options.of(aggregation.model, aggregation.states, t)
    room = _CELLS_PER_OPTION * len(options.masses)
    if aggregation.disaggregation.nnz == aggregation.size and options.joint_count <= room:
        pairs = Pairs.of(options, limit=np.inf)
        if len(aggregation.states) * len(pairs.actions) <= _CELLS_PER_OPTION * room:
            return SharedAction(aggregation, t, pairs)
    return OwnActions(aggregation, options)
