"""A described LP as a Pyomo model, or as an LP or MPS file."""

import math
import re
import tempfile
from pathlib import Path
from typing import Any

import highspy
import numpy as np

from lpadp.lp.description import Description, Key, Names
from lpadp.lp.highs import _check
from lpadp.runtime.files import PathLike, replacing

_SPELLED = str.maketrans(
    {"^": "_pow", "*": ".", "/": "_over_", "-": "~", "=": "_is_", "[": "(", "]": ")"}
)
_LONGEST_KEY = 64
"""CBC reads names of up to 100 characters."""
_NEGATED = b"* The LP maximises. This file minimises the negative of its objective.\n"
_NO_TERMS = re.compile(rb"^( \S+: )(?=[<>=\n])")
"""In an LP file. GLPK wants a term in each row, and in the objective."""


def as_pyomo(description: Description) -> Any:
    """Each group of columns is a `Var`, each group of rows a `Constraint`, and then `objective`."""
    import pyomo.environ as pyo
    from pyomo.core.expr import LinearExpression, MonomialTermExpression

    block, own = pyo.ConcreteModel(), description
    variables = _add_groups(block, own.columns, pyo.Var)
    for variable, *ends in zip(variables, own.lower.tolist(), own.upper.tolist(), strict=True):
        variable.bounds = tuple(end if math.isfinite(end) else None for end in ends)

    def linear(entries: list[float], columns: list[int]) -> Any:
        terms = [(entry, variables[column]) for entry, column in zip(entries, columns, strict=True)]
        terms = [term for term in terms if term[0]] or [(0.0, variables[0])]
        return LinearExpression(list(map(MonomialTermExpression, terms)))

    goal = linear(own.objective.tolist(), list(range(len(variables)))) + own.offset
    block.objective = pyo.Objective(expr=goal, sense=pyo.maximize if own.maximise else pyo.minimize)
    matrix, limits = own.matrix, zip(own.row_lower.tolist(), own.row_upper.tolist(), strict=True)
    for name, keys in (own.rows or {}).items():
        block.add_component(name, pyo.Constraint(*_index(keys)))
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


def _index(keys: Any) -> list[Any]:
    return [] if len(keys) == 1 and keys[0] is None else [list(keys)]


def _add_groups(block: Any, names: Names | None, kind: Any) -> list[Any]:
    for name, keys in (names or {}).items():
        block.add_component(name, kind(*_index(keys)))
    return [block.component(name)[key] for name, key in members(names)]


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
        _check(highs.changeColsCost(count, range(count), description.objective), "costs")
        _check(highs.changeObjectiveSense(highspy.ObjSense.kMaximize), "to maximise")
    columns = dict(description.columns or {})
    if constant := -description.offset if is_negated else description.offset:
        _check(highs.addCol(constant, 1, 1, 0, np.zeros(0, np.int32), np.zeros(0)), "a constant")
        columns["objective_constant"] = [None]
    for names, give in (columns, highs.passColName), (description.rows, highs.passRowName):
        for number, name in enumerate(file_names(names)):
            _check(give(number, name), f"the name {name}")
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "model" + suffix)
        _check(highs.writeModel(str(draft)), "to write the LP")
        with draft.open("rb") as source, replacing(path) as target:
            target.write(_NEGATED * is_negated)
            zero = rb"\g<1>0 %s " % highs.getColName(0)[1].encode()
            target.writelines(_NO_TERMS.sub(zero, line) for line in source)
