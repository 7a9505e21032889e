"""A step that is stated in Pyomo, evaluated at a batch of states and actions."""

from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.expr import numeric_expr

from lpadp.lp.from_pyomo import domain_of, read_block
from lpadp.lp.step import Expression, Step
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray
from lpadp.runtime.errors import ModelError

_SLACK = 1e-6
_OPERATIONS: dict[type, Any] = {
    numeric_expr.SumExpression: lambda *parts: sum(parts),
    numeric_expr.NegationExpression: np.negative,
    numeric_expr.ProductExpression: np.multiply,
    numeric_expr.DivisionExpression: np.divide,
    numeric_expr.PowExpression: np.power,
    numeric_expr.AbsExpression: np.abs,
}


def _value(node: Expression, known: dict[int, Any]) -> Any:
    """`known` holds the values of the variables, by id, and gains those of expressions."""
    if id(node) in known:
        return known[id(node)]
    if not isinstance(node, numeric_expr.NumericValue):
        return float(node)
    if not node.is_potentially_variable() or (node.is_variable_type() and node.fixed):
        return float(pyo.value(node))
    if node.is_variable_type():
        raise ModelError(f"the outcomes may use only the state and the action, not {node.name}")
    if node.is_named_expression_type():
        return _value(node.expr, known)
    operation = next(each for kind, each in _OPERATIONS.items() if isinstance(node, kind))
    known[id(node)] = operation(*(_value(part, known) for part in node.args))
    return known[id(node)]


class BatchStep:
    """A step that a MIP can state, whose state and action are variables.

    A *point* is the two side by side.
    """

    def __init__(self, block: Any, step: Step) -> None:
        self._block, self._step = block, step
        self._variables = [*step.state, *step.action]
        places = {id(variable): place for place, variable in enumerate(self._variables)}
        if len(places) < len(self._variables) or not all(
            isinstance(v, numeric_expr.NumericValue) and v.is_variable_type() and v.is_integer()
            for v in self._variables
        ):
            raise ModelError("the step's state and action must be distinct integer variables")
        domains = [(v.value,) * 2 if v.fixed else domain_of(v)[:2] for v in self._variables]
        if not np.isfinite(domains).all():
            raise ModelError("a step's state and action need finite bounds on their variables")
        self.lower, self.upper = np.array(domains, np.int64).T
        description, columns, _ = read_block(block)
        self._rows = description.well_scaled()
        self._places = np.array([places.get(id(variable), -1) for variable in columns], np.int64)
        self.has_helpers = bool((self._places < 0).any())
        """Whether the constraints have other variables, so that only a MIP can check them."""

    def allows(self, points: IntArray) -> BoolArray:
        """Which points meet the bounds and, if there are no helper variables, the constraints."""
        allowed: BoolArray = np.all((self.lower <= points) & (points <= self.upper), axis=1)
        if not self.has_helpers:
            rows = self._rows
            sums = (rows.matrix @ points[:, self._places].T).T
            allowed &= np.all(np.maximum(rows.row_lower - sums, sums - rows.row_upper) < _SLACK, 1)
        return allowed

    def outcomes(self, points: IntArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The probabilities (n, m), the next states (n, m, d) and the costs (n, m)."""
        columns = points.T.astype(np.float64)
        known = {id(v): column for v, column in zip(self._variables, columns, strict=True)}
        flat = [x for chance, after, cost in self._step.outcomes for x in (chance, *after, cost)]
        table = np.empty((len(flat), len(points)))
        for row, expression in enumerate(flat):
            table[row] = _value(expression, known)
        width = len(self._step.state) + 2
        by_outcome = table.T.reshape(len(points), len(flat) // width, width)
        return by_outcome[..., 0], by_outcome[..., 1:-1], by_outcome[..., -1]
