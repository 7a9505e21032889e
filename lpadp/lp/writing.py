"""A described LP as a Pyomo model, or as an LP or MPS file."""

import math
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import highspy

from lpadp.lp.description import Description, Key, Names
from lpadp.lp.highs import _check
from lpadp.mdp.files import PathLike, replacing

_SPELLED = str.maketrans(
    {"^": "_pow", "*": ".", "/": "_over_", "-": "~", "=": "_is_", "[": "(", "]": ")"}
)
_LONGEST_KEY = 200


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
    """In the format that the suffix names. The file is either complete or untouched."""
    highs = description.relaxation()._highs
    if description.maximise:  # The adapter has turned it into a minimisation.
        count = len(description.objective)
        _check(highs.changeColsCost(count, range(count), description.objective), "costs")
        _check(highs.changeObjectiveSense(highspy.ObjSense.kMaximize), "to maximise")
    _check(highs.changeObjectiveOffset(description.offset), "the objective's constant")
    for names, give in (
        (description.columns, highs.passColName),
        (description.rows, highs.passRowName),
    ):
        for number, name in enumerate(file_names(names)):
            _check(give(number, name), f"the name {name}")
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "model" + Path(path).suffix.lower())
        _check(highs.writeModel(str(draft)), "to write the LP")
        with draft.open("rb") as source, replacing(path) as target:
            shutil.copyfileobj(source, target)
