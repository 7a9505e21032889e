"""Write docs/api.md from the public names' signatures and docstrings: python docs/make_api.py."""

import ast
import dataclasses
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import lpadp

PAGE = Path(__file__).with_name("api.md")
MODULES = ["lpadp"] + [
    f"lpadp.{name}" for name in ("basis", "alp", "aggregation", "learning", "models", "report")
]
RESULTS = (
    lpadp.Solution,
    lpadp.Estimate,
    lpadp.Comparison,
    lpadp.Sweep,
    lpadp.Validation,
    lpadp.Bound,
    lpadp.Model,
)
"""These and their subclasses are shown with their members."""
HOOKS = {"stored", "restored", "suggest_alp", "suggest_improvement", "oracle"}
"""What a family offers to the library. The pages on models and on saving describe these once."""

HEADING = """\
# API reference

Every public name, with its signature and docstring. `python docs/make_api.py` writes this page, so
edit the source instead. A class lists only the members that it adds to its documented bases,
without [a family's hooks](models.md#a-family-of-your-own).
"""


class Entry(NamedTuple):
    name: str
    signature: str
    text: str
    members: tuple["Entry", ...] = ()


@functools.cache
def _definitions(module: str) -> dict[str, ast.AST]:
    body = ast.parse(inspect.getsource(sys.modules[module])).body
    return {node.name: node for node in body if isinstance(node, ast.ClassDef | ast.FunctionDef)}


def _signature(function, node: ast.AST | None = None) -> str:
    """Parameters without their types. The result's type is as the source spells it."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name not in ("self", "cls")
    ]
    returns = getattr(node, "returns", None)
    result = "" if returns is None else " -> " + ast.unparse(returns).strip("'")
    return re.sub(r"<function (\w+) at \w+>", r"\1", f"{inspect.Signature(parameters)}{result}")


def _own_members(owner: type) -> Iterator[Entry]:
    body = _definitions(owner.__module__)[owner.__name__].body
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.AnnAssign):
            is_text = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
            text = inspect.cleandoc(following.value.value) if is_text else ""
            yield Entry(node.target.id, ": " + ast.unparse(node.annotation).strip("'"), text)
        elif isinstance(node, ast.FunctionDef):
            member = getattr(owner, node.name)
            is_method = inspect.isfunction(member) or inspect.ismethod(member)
            kind = f": {ast.unparse(node.returns)}".replace("'", "")
            signature = _signature(member, node) if is_method else kind
            yield Entry(node.name, signature, ast.get_docstring(node) or "")


def _members(owner: type, public: set) -> tuple[Entry, ...]:
    """Its own, and those of its private bases. An override keeps its base's docstring."""
    ours = [each for each in owner.__mro__ if each.__module__.startswith("lpadp.")]
    documented = {each for base in ours[1:] if base in public for each in base.__mro__}
    hidden = HOOKS | {m.name for each in ours if each in documented for m in _own_members(each)}
    found = {}
    for each in ours:
        for member in _own_members(each):
            if not (member.name.startswith("_") or member.name in hidden):
                first = found.setdefault(member.name, member)
                found[member.name] = first._replace(text=first.text or member.text)
    return tuple(found.values())


def _entry(name: str, thing, public: set) -> Entry:
    node = _definitions(thing.__module__)[thing.__name__]
    text = ast.get_docstring(node) or ""
    if not inspect.isclass(thing):
        return Entry(name, _signature(thing, node), text)
    members = _members(thing, public) if issubclass(thing, RESULTS) else ()
    is_built = inspect.isfunction(thing.__init__) and not getattr(thing, "_is_protocol", False)
    is_result = members and dataclasses.is_dataclass(thing)
    signature = _signature(thing.__init__) if is_built and not is_result else ""
    bases = [each.__name__ for each in thing.__mro__[1:] if each in public]
    if text and bases:
        text += f" Extends `{bases[0]}`."
    return Entry(name, signature, text, members)


def entries() -> dict[str, list[Entry]]:
    """By module, in alphabetical order."""
    things = {
        module.__name__: {
            name: thing
            for name in sorted(module.__all__, key=str.casefold)
            if not inspect.ismodule(thing := getattr(module, name))
        }
        for module in map(importlib.import_module, MODULES)
    }
    public = {thing for named in things.values() for thing in named.values()}
    return {
        module: [_entry(f"{module}.{name}", thing, public) for name, thing in named.items()]
        for module, named in things.items()
    }


def page() -> str:
    parts = [HEADING, " · ".join(f"[{name}](#{name.replace('.', '')})" for name in MODULES) + "\n"]
    for module, found in entries().items():
        parts.append(f"## {module}\n\n{inspect.getdoc(sys.modules[module])}\n")
        for name, signature, text, members in found:
            parts.append(f"### {name}\n")
            parts += [f"`{name.rpartition('.')[2]}{signature}`\n"] * bool(signature)
            parts += [f"{text}\n"] * bool(text)
            rows = [
                f"- `{member.name}{member.signature}` {' '.join(member.text.split())}".rstrip()
                for member in members
            ]
            parts += ["\n".join(rows) + "\n"] * bool(rows)
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
