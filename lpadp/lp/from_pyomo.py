"""From Pyomo to arrays. Importing this module imports Pyomo, which takes a second.

Pyomo's own HiGHS interfaces can report "optimal" for a model whose rows HiGHS refused, so its
models are compiled here and solved through our checked adapter.
"""

import functools
import math
import numbers
from typing import Any

import numpy as np
import pyomo.environ as pyo
import scipy.sparse
from pyomo.common.errors import PyomoException
from pyomo.core.expr import numeric_expr
from pyomo.repn.plugins.standard_form import LinearStandardFormCompiler, StandardFormFormat

from lpadp.lp.description import Description
from lpadp.lp.encoding import ONE, Encoder, Form, combined, is_constant
from lpadp.lp.step import Expression, Step
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray
from lpadp.runtime.errors import InputError, ModelError

_MOST_POWER = 4
_SLACK = 1e-6
_OPERATIONS: dict[type, Any] = {
    numeric_expr.SumExpression: lambda *parts: sum(parts),
    numeric_expr.NegationExpression: np.negative,
    numeric_expr.ProductExpression: np.multiply,
    numeric_expr.DivisionExpression: np.divide,
    numeric_expr.PowExpression: np.power,
    numeric_expr.AbsExpression: np.abs,
}


def domain_of(variable: Any) -> tuple[float, float, bool]:
    """The bounds, and whether the variable is integer."""
    if not (variable.is_integer() or variable.is_continuous()):
        raise InputError(f"the domain of {variable.name} must be an interval of reals or integers")
    lower, upper = variable.bounds
    lower, upper = -math.inf if lower is None else lower, math.inf if upper is None else upper
    if variable.is_integer():
        return float(np.ceil(lower - 1e-9)), float(np.floor(upper + 1e-9)), True
    return float(lower), float(upper), False


def read_block(block: Any) -> tuple[Description, list[Any], list[Any]]:
    """A linear Pyomo model as arrays, with each column's variable and each row's constraint."""
    if not isinstance(block, pyo.Block) or not block.is_constructed():
        raise InputError(f"expected a Pyomo ConcreteModel, not {block!r}")
    try:
        form = LinearStandardFormCompiler().write(
            block, format=StandardFormFormat.MIXED_STANDARD_FORM, set_sense=None
        )
    except (PyomoException, ValueError, TypeError) as error:
        raise InputError(f"the Pyomo model cannot be used: {error}") from error
    if len(form.objectives) > 1:
        raise InputError("the Pyomo model has several active objectives; deactivate all but one")
    domains = np.reshape([domain_of(variable) for variable in form.columns], (-1, 3))
    sides = np.array([row.bound_type for row in form.rows], np.int64)
    limits = np.array(form.rhs, np.float64)
    description = Description(
        objective=form.c.toarray().sum(axis=0).astype(np.float64),
        matrix=scipy.sparse.csr_array(form.A, dtype=np.float64),
        row_lower=np.where(sides <= 0, limits, -np.inf),
        row_upper=np.where(sides >= 0, limits, np.inf),
        lower=domains[:, 0],
        upper=domains[:, 1],
        maximise=any(objective.sense == pyo.maximize for objective in form.objectives),
        offset=float(sum(form.c_offset)),
        integer=domains[:, 2].astype(np.bool_),
    )
    return description, list(form.columns), [row.constraint for row in form.rows]


class ExpressionReader:
    """Turns expressions in a block's variables into linear forms, with the help of `encoder`."""

    def __init__(self, block: Any) -> None:
        description, variables, _ = read_block(block)
        self.encoder = Encoder(description.well_scaled())
        self._forms = {id(v): (v, {column: 1.0}) for column, v in enumerate(variables)}
        """Each entry keeps its expression alive, so that its id is never used again."""

    def form(self, expression: Any) -> Form:
        if isinstance(expression, numbers.Real | np.bool_):
            if not math.isfinite(expression):
                raise InputError(f"a number is {expression}")
            return {ONE: float(expression)} if expression else {}
        if not isinstance(expression, numeric_expr.NumericValue):
            raise InputError(f"{expression} is neither a number nor a numeric Pyomo expression")
        if id(expression) not in self._forms:
            self._forms[id(expression)] = expression, self._new_form(expression)
        return self._forms[id(expression)][1]

    def _new_form(self, node: Any) -> Form:
        encoder = self.encoder
        if not node.is_potentially_variable() or (node.is_variable_type() and node.fixed):
            return self.form(pyo.value(node))
        if node.is_variable_type():
            lower, upper, integer = domain_of(node)
            return {encoder.column(lower, upper, integer, integer): 1.0}
        parts = [self.form(argument) for argument in node.args]
        if node.is_named_expression_type() or isinstance(node, numeric_expr.SumExpression):
            return combined((1, part) for part in parts)
        if isinstance(node, numeric_expr.NegationExpression):
            return combined([(-1, parts[0])])
        if isinstance(node, numeric_expr.ProductExpression):
            return encoder.product(*parts)
        if isinstance(node, numeric_expr.AbsExpression):
            return combined([(2, encoder.positive_part(parts[0])), (-1, parts[0])])
        last = parts[-1].get(ONE, 0.0) if is_constant(parts[-1]) else 0.0
        if isinstance(node, numeric_expr.DivisionExpression) and last:
            return combined([(1 / last, parts[0])])
        if isinstance(node, numeric_expr.PowExpression) and last in range(1, _MOST_POWER + 1):
            return functools.reduce(encoder.product, [parts[0]] * int(last))
        raise InputError(
            f"a MIP cannot state {node}; it can state sums, products, abs, positive_part and "
            f"whole powers up to {_MOST_POWER}"
        )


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
    """A step whose state and action are variables, evaluated at a batch of points.

    A *point* is a state and an action side by side. `StepProgram` has checked the bounds.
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
