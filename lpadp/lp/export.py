"""Hand an LP to the user, and solve it again after the user's changes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from lpadp.lp.description import Description, Key, Names
from lpadp.lp.highs import LARGEST_ENTRY
from lpadp.lp.mip import MixedProgram
from lpadp.lp.writing import as_pyomo, members, write_file
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.model import Model
from lpadp.mdp.solution import Solution
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import InputError, SolveError, TooLargeError
from lpadp.runtime.files import PathLike, check_writable
from lpadp.runtime.memory import require_memory
from lpadp.runtime.time_limits import Budget, Status

MAX_ENTRIES = 10_000_000
"""The most coefficients in an exported LP. Pyomo takes about 200 bytes for each."""
_TOLERANCE, _WIDEST_SPREAD = 1e-9, 100.0
_TOLERANCES = {"primal_feasibility_tolerance": _TOLERANCE, "dual_feasibility_tolerance": _TOLERANCE}


def check_size(entries: float) -> None:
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
    is_tabular = isinstance(model, TabularMDP)
    for entries, kind in (states, "state_names"), (actions, "action_names"):
        if entries is not None:
            names = getattr(model, kind) if is_tabular else None
            columns += [[names[n] for n in entries[:, 0]]] if names else entries.T.tolist()
    return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))


@dataclass(frozen=True)
class ChangedSolution:
    """The solution of a changed LP, for the columns and rows that it had when exported.

    A row that is gone has a dual of 0. With integer variables there are no duals.
    """

    status: Status
    objective: float
    values: FloatArray
    row_duals: FloatArray | None
    column_duals: FloatArray | None


Solved = ChangedSolution


class Export(ABC):
    """The `Formulation` of any LP that can describe itself."""

    @abstractmethod
    def describe(self) -> Description:
        """The LP with names, in the user's units. It calls `check_size` before long work."""

    def names(self) -> tuple[Names | None, Names | None]:
        """Those of the columns and rows that `solution` needs."""
        description = self.describe()
        return description.columns, description.rows

    def solution(self, solved: ChangedSolution, budget: Budget) -> Solution:
        """It claims no bound, since the user's changes may have broken the proof."""
        raise InputError("this LP gives no policy, so it cannot be turned back into a solution")

    def to_pyomo(self) -> Any:
        return as_pyomo(self.describe())

    def write(self, path: PathLike) -> None:
        if Path(path).suffix.lower() not in (".lp", ".mps"):
            raise InputError(f"cannot write {path}: the name of an LP's file ends in .lp or .mps")
        check_writable(path)
        write_file(self.describe(), path)

    def solve_changed(self, block: Any, time_limit: float | None) -> Solution:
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
        return self.solution(
            ChangedSolution(solved.status, solved.objective, values, row_duals, column_duals),
            budget,
        )


def _components(block: Any, names: Names | None) -> list[Any]:
    groups = {name: block.component(name) for name in names or {}}
    return [
        groups[name][key] if groups[name] is not None and key in groups[name] else None
        for name, key in members(names)
    ]


def _idle(variable: Any) -> float:
    """The value of a variable that nothing mentions."""
    lower, upper = variable.bounds
    return float(
        min(max(0, -np.inf if lower is None else lower), np.inf if upper is None else upper)
    )


def _gathered(duals: FloatArray | None, owners: list[Any], wanted: list[Any]) -> FloatArray | None:
    if duals is None:
        return None
    totals: dict[int, float] = {}
    for owner, dual in zip(owners, duals.tolist(), strict=True):
        totals[id(owner)] = totals.get(id(owner), 0.0) + dual
    return np.array([totals.get(id(each), 0.0) for each in wanted])


def _largest(matrix: Any, axis: int) -> FloatArray:
    if not matrix.nnz:
        return np.ones(matrix.shape[1 - axis])
    sizes = abs(matrix).max(axis=axis).toarray().ravel()
    return np.where(sizes > 0, sizes, 1.0)


def _solve(own: Description, budget: Budget) -> ChangedSolution:
    """A user's units can span more than HiGHS accepts, so columns and rows are scaled first."""
    if not len(own.objective):
        raise InputError("the Pyomo model has no variable that is free to change")
    if own.integer is not None and own.integer.any():
        found = MixedProgram(own.well_scaled()).solve(seconds=budget.remaining)
        if found.values is None:
            raise _failure(found.status)
        status: Status = "solved" if found.status == "optimal" else "time_limit"
        return ChangedSolution(
            status, float(own.objective @ found.values) + own.offset, found.values, None, None
        )
    widths = _largest(own.matrix, axis=0)
    narrowed = own.matrix @ scipy.sparse.diags_array(1 / widths)
    heights = _largest(narrowed, axis=1)
    unit = float(np.abs(own.objective / widths).max()) or 1.0
    least_unit = unit / LARGEST_ENTRY
    scaled = replace(
        own,
        objective=own.objective / widths / unit,
        matrix=scipy.sparse.csr_array(scipy.sparse.diags_array(1 / heights) @ narrowed),
        row_lower=own.row_lower / heights,
        row_upper=own.row_upper / heights,
        lower=own.lower * widths,
        upper=own.upper * widths,
    )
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
