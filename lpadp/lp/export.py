"""Hand an LP to the user, in Pyomo or in a file, and solve it again after the user's changes."""

import math
import re
import tempfile
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import highspy
import numpy as np
import scipy.sparse

from lpadp.lp.description import Description, Key, Names
from lpadp.lp.highs import LARGEST_ENTRY, check_call
from lpadp.lp.mip import MixedProgram
from lpadp.mdp.model import Model
from lpadp.mdp.solution import Solution
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import InputError, SolveError, TooLargeError
from lpadp.runtime.files import PathLike, check_writable, replacing
from lpadp.runtime.memory import require_memory
from lpadp.runtime.time_limits import Budget, Status

MAX_ENTRIES = 10_000_000
"""The most coefficients in an exported LP. Pyomo takes about 200 bytes for each."""
_WIDEST_SPREAD = 100.0
_TOLERANCE = 1e-9
_TOLERANCES = {"primal_feasibility_tolerance": _TOLERANCE, "dual_feasibility_tolerance": _TOLERANCE}
_SPELLED = str.maketrans(
    {"^": "_pow", "*": ".", "/": "_over_", "-": "~", "=": "_is_", "[": "(", "]": ")"}
)
_LONGEST_KEY = 64
"""CBC reads names of up to 100 characters."""
_NEGATED = b"* The LP maximises. This file minimises the negative of its objective.\n"
_NO_TERMS = re.compile(rb"^( \S+: )(?=[<>=\n])")
"""In an LP file. GLPK wants a term in each row, and in the objective."""


def check_size(entries: float) -> None:
    """Raise a `TooLargeError` if an LP with so many coefficients is too large to export."""
    if entries > MAX_ENTRIES:
        raise TooLargeError(
            f"the LP has about {entries:,.0f} coefficients, and the limit for an export is "
            f"{MAX_ENTRIES:,}; solve with fewer states or a smaller basis"
        )
    require_memory(200 * entries, "the exported LP", "solve with fewer states or a smaller basis")


def keys_of(
    model: Model, times: IntArray, states: IntArray, actions: IntArray | None = None
) -> list[Key]:
    """The time under a horizon, the state, and any action. A tabular model's go by their names."""
    columns = [times.tolist()] if model.horizon else []
    table = model.as_table()
    given_names = (None, None) if table is None else (table.state_names, table.action_names)
    for entries, names in zip((states, actions), given_names, strict=True):
        if entries is not None:
            columns += [[names[n] for n in entries[:, 0]]] if names else entries.T.tolist()
    return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))


@dataclass(frozen=True)
class ChangedSolution:
    """The solution of a changed LP, for the columns and rows that it had when exported.

    A row that is gone has a dual of 0. With integer variables there are no duals.
    """

    status: Status
    """Either "solved" or "time_limit"."""
    objective: float
    """In the changed LP's own sense, with its constant."""
    values: FloatArray
    """One for each column."""
    row_duals: FloatArray | None
    """The objective's derivative by each row's limit."""
    column_duals: FloatArray | None
    """The objective's derivative by each column's bound."""


class Export(ABC):
    """The LP behind a result's `to_pyomo`, `from_pyomo` and `write_lp`, as its `formulation`.

    A subclass defines `describe` and, if a changed LP can give a policy, `solution`.
    """

    @abstractmethod
    def describe(self) -> Description:
        """The LP with names, in the user's units. It calls `check_size` before long work."""

    def names(self) -> tuple[Names | None, Names | None]:
        """The names of the columns and the rows that `solution` needs. By default, all."""
        description = self.describe()
        return description.columns, description.rows

    def solution(self, solved: ChangedSolution, budget: Budget) -> Solution:
        """The result of a changed LP. It claims no bound, as a change may break the proof."""
        raise InputError("this LP gives no policy, so it cannot be turned back into a solution")

    def to_pyomo(self) -> Any:
        """The LP as a Pyomo `ConcreteModel`."""
        return _as_pyomo(self.describe())

    def write(self, path: PathLike) -> None:
        """Write the LP to a file whose name ends in .lp or .mps."""
        if Path(path).suffix.lower() not in (".lp", ".mps"):
            raise InputError(f"cannot write {path}: the name of an LP's file ends in .lp or .mps")
        check_writable(path)
        write_file(self.describe(), path)

    def solve_changed(self, block: Any, time_limit: float | None) -> Solution:
        """Solve a model from `to_pyomo` after any changes, and fill in its variables' values."""
        from lpadp.lp.from_pyomo import read_block

        budget, (description, variables, constraints) = Budget(time_limit), read_block(block)
        columns, rows = self.names()
        own = _components(block, columns)
        for variable, (name, key) in zip(own, members(columns), strict=True):
            if variable is None:
                raise InputError(f"the Pyomo model lacks {name}[{key!r}]; start from to_pyomo()")
        solved = _solve(description, budget)
        for variable, value in zip(variables, solved.values.tolist(), strict=True):
            variable.set_value(value, skip_validation=True)
        used = set(map(id, variables))
        values = np.array([v.value if v.fixed or id(v) in used else _idle(v) for v in own], float)
        row_duals = _gathered(solved.row_duals, constraints, _components(block, rows))
        column_duals = _gathered(solved.column_duals, variables, own)
        as_exported = replace(solved, values=values, row_duals=row_duals, column_duals=column_duals)
        return self.solution(as_exported, budget)


def _components(block: Any, names: Names | None) -> list[Any]:
    groups = {name: block.component(name) for name in names or {}}
    return [
        groups[name][key] if groups[name] is not None and key in groups[name] else None
        for name, key in members(names)
    ]


def _idle(variable: Any) -> float:
    """The value of a variable that nothing mentions."""
    lower, upper = variable.bounds
    return float(min(max(0, lower or 0), math.inf if upper is None else upper))


def _gathered(duals: FloatArray | None, owners: list[Any], wanted: list[Any]) -> FloatArray | None:
    if duals is None:
        return None
    totals = defaultdict[int, float](float)
    for owner, dual in zip(owners, duals.tolist(), strict=True):
        totals[id(owner)] += dual
    return np.array([totals[id(each)] for each in wanted])


def _largest(matrix: Any, axis: int) -> FloatArray:
    if not matrix.nnz:
        return np.ones(matrix.shape[1 - axis])
    sizes = abs(matrix).max(axis=axis).toarray().ravel()
    return np.where(sizes > 0, sizes, 1.0)


def _solve(own: Description, budget: Budget) -> ChangedSolution:
    """A user's units can span more than HiGHS accepts, so columns and rows are scaled first."""
    if not len(own.objective):
        raise InputError("the Pyomo model has no variable that is free to change")
    if own.is_integer.any():
        found = MixedProgram(own.well_scaled()).solve(seconds=budget.remaining)
        if found.values is None:
            raise _failure(found.status)
        status: Status = "solved" if found.status == "optimal" else "time_limit"
        objective = float(own.objective @ found.values) + own.offset
        return ChangedSolution(status, objective, found.values, None, None)
    widths = _largest(own.matrix, axis=0)
    narrowed = own.matrix @ scipy.sparse.diags_array(1 / widths)
    heights = _largest(narrowed, axis=1)
    unit = float(np.abs(own.objective / widths).max()) or 1.0
    least_unit = unit / LARGEST_ENTRY
    scaled = replace(
        own,
        objective=own.objective / widths / unit,
        matrix=narrowed,
        lower=own.lower * widths,
        upper=own.upper * widths,
    ).with_rows_over(heights)
    program = scaled.relaxation(**_TOLERANCES)
    while (outcome := program.solve(budget.remaining)).status == "optimal":
        # Beside a large cost that is not paid, HiGHS cannot tell apart those that are.
        paid = np.abs(own.objective / widths)[np.abs(outcome.values) > _TOLERANCE].max(initial=0)
        if unit <= _WIDEST_SPREAD * (paid := max(paid, least_unit)):
            break
        program.set_objective(own.objective / widths / (unit := float(paid)))
    else:
        raise _failure(outcome.status)
    duals = unit * outcome.row_duals / heights, unit * outcome.column_duals * widths
    return ChangedSolution(
        "solved", unit * outcome.objective + own.offset, outcome.values / widths, *duals
    )


def _failure(status: str) -> SolveError:
    if status == "time_limit":
        return SolveError("time ran out before the changed LP had a solution")
    return SolveError(f"the changed LP is {status}")


def _as_pyomo(own: Description) -> Any:
    """Each group of columns is a `Var`, each group of rows a `Constraint`, and then `objective`."""
    import pyomo.environ as pyo
    from pyomo.core.expr import LinearExpression, MonomialTermExpression

    block = pyo.ConcreteModel()
    _add_groups(block, own.columns, pyo.Var)
    variables = _components(block, own.columns)
    for variable, *ends in zip(variables, own.lower.tolist(), own.upper.tolist(), strict=True):
        variable.bounds = tuple(end if math.isfinite(end) else None for end in ends)

    def linear(entries: list[float], columns: list[int]) -> Any:
        terms = [(entry, variables[column]) for entry, column in zip(entries, columns, strict=True)]
        terms = [term for term in terms if term[0]] or [(0.0, variables[0])]
        return LinearExpression(list(map(MonomialTermExpression, terms)))

    goal = linear(own.objective.tolist(), list(range(len(variables)))) + own.offset
    block.objective = pyo.Objective(expr=goal, sense=pyo.maximize if own.maximise else pyo.minimize)
    matrix, limits = own.matrix, zip(own.row_lower.tolist(), own.row_upper.tolist(), strict=True)
    _add_groups(block, own.rows, pyo.Constraint)
    for row, ((name, key), (lower, upper)) in enumerate(
        zip(members(own.rows), limits, strict=True)
    ):
        span = slice(*matrix.indptr[row : row + 2])
        body = linear(matrix.data[span].tolist(), matrix.indices[span].tolist())
        ends = [end if math.isfinite(end) else None for end in (lower, upper)]
        block.component(name)[key] = body == upper if lower == upper else (ends[0], body, ends[1])
    return block


def members(names: Names | None) -> list[tuple[str, Key]]:
    return [(name, key) for name, keys in (names or {}).items() for key in keys]


def _add_groups(block: Any, names: Names | None, kind: Any) -> None:
    for name, keys in (names or {}).items():
        is_lone = len(keys) == 1 and keys[0] is None
        block.add_component(name, kind() if is_lone else kind(list(keys)))


def file_names(names: Names | None) -> list[str]:
    """Distinct names of characters that both formats allow, so no key can act as syntax."""
    spelled: dict[str, None] = {}
    for number, (name, key) in enumerate(members(names)):
        if key is not None:
            text = ",".join(map(str, key if isinstance(key, tuple) else [key]))
            text = re.sub(r"[^\w.,()~]", "_", text.translate(_SPELLED), flags=re.ASCII)
            name = f"{name}({text[:_LONGEST_KEY]})"
        spelled[f"{name}_{number}" if name in spelled else name] = None
    return list(spelled)


def write_file(description: Description, path: PathLike) -> None:
    """In the format that the suffix names. The file is either complete or untouched.

    Readers disagree on an objective's constant, so it becomes a fixed column. MPS has no way to
    say "maximise" that they all follow, so there the objective is negated.
    """
    suffix = Path(path).suffix.lower()
    is_negated = description.maximise and suffix == ".mps"
    highs = description.relaxation()._highs  # It minimises, with the costs negated if need be.
    if description.maximise and not is_negated:
        count = len(description.objective)
        check_call(highs.changeColsCost(count, range(count), description.objective), "costs")
        check_call(highs.changeObjectiveSense(highspy.ObjSense.kMaximize), "to maximise")
    columns = dict(description.columns or {})
    if constant := -description.offset if is_negated else description.offset:
        check_call(
            highs.addCol(constant, 1, 1, 0, np.zeros(0, np.int32), np.zeros(0)), "a constant"
        )
        columns["objective_constant"] = [None]
    for names, give in (columns, highs.passColName), (description.rows, highs.passRowName):
        for number, name in enumerate(file_names(names)):
            check_call(give(number, name), f"the name {name}")
    with tempfile.TemporaryDirectory() as folder:
        written = Path(folder, "model" + suffix)
        check_call(highs.writeModel(str(written)), "to write the LP")
        with written.open("rb") as source, replacing(path) as target:
            target.write(_NEGATED if is_negated else b"")
            zero = rb"\g<1>0 %s " % highs.getColName(0)[1].encode()
            target.writelines(_NO_TERMS.sub(zero, line) for line in source)
