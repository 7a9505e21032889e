"""Write docs/api.md from the public names' signatures and docstrings: python docs/make_api.py."""

import ast
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import lpadp

PAGE = Path(__file__).with_name("api.md")
FOR_USE = ("basis", "alp", "aggregation", "learning", "models", "report")
FOR_EXTENDING = ("mdp", "runtime", "simulation", "improvement", "lp", "formats")
"""Their classes are shown with their members."""
MODULES = ["lpadp", *(f"lpadp.{name}" for name in FOR_USE + FOR_EXTENDING)]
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
SAVING = {"stored", "restored"}
"""The page on saving describes these once."""

_PLAIN_DEFAULT = re.compile(r"<function (?P<function>\S+) at \w+>|<class '(?P<class>\S+)'>")

HEADING = """\
# API reference

Every public name, with its signature and docstring. `python docs/make_api.py` writes this page, so
edit the source instead. A class lists only the members that it adds to its documented bases.
The packages from `lpadp.mdp` on are for [extending lpadp](extending.md).
"""


class Entry(NamedTuple):
    name: str
    signature: str
    text: str
    members: tuple["Entry", ...] = ()


class Definition(NamedTuple):
    """A statement that defines a name, with the docstring in it or after it."""

    node: ast.stmt
    text: str


def _definitions(body: list[ast.stmt]) -> Iterator[tuple[str, Definition]]:
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            yield node.name, Definition(node, ast.get_docstring(node) or "")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            is_text = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
            text = inspect.cleandoc(following.value.value) if is_text else ""
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            yield ast.unparse(target), Definition(node, text)


@functools.cache
def _syntax(module: str) -> ast.Module:
    """A package that loads lazily has its imports in a stub."""
    source = Path(importlib.util.find_spec(module).origin)
    stub = source.with_suffix(".pyi")
    return ast.parse((stub if stub.exists() else source).read_text(encoding="utf-8"))


def _definition(module: str, name: str) -> Definition:
    """Follow a name's imports to where it is defined."""
    if own := dict(_definitions(_syntax(module).body)).get(name):
        return own
    imports = (node for node in ast.walk(_syntax(module)) if isinstance(node, ast.ImportFrom))
    node = next(node for node in imports if name in [alias.name for alias in node.names])
    return _definition(f"{module}.{node.module}" if node.level else node.module, name)


def _signature(function, node: ast.AST | None = None) -> str:
    """Parameters without their types. The result's type is as the source spells it."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name not in ("self", "cls", "typing_context")
    ]
    returns = getattr(node, "returns", None)
    result = "" if returns is None else " -> " + ast.unparse(returns).strip("'")
    text = f"{inspect.Signature(parameters)}{result}"
    return _PLAIN_DEFAULT.sub(lambda found: found["function"] or found["class"], text)


def _own_members(owner: type) -> Iterator[Entry]:
    for name, (node, text) in _definitions(_definition(owner.__module__, owner.__name__).node.body):
        if isinstance(node, ast.AnnAssign):
            yield Entry(name, ": " + ast.unparse(node.annotation).strip("'"), text)
        elif isinstance(node, ast.FunctionDef):
            member = getattr(owner, name)
            is_method = inspect.isfunction(member) or inspect.ismethod(member)
            kind = f": {ast.unparse(node.returns)}".replace("'", "")
            yield Entry(name, _signature(member, node) if is_method else kind, text)


def _is_called(owner: type, name: str) -> bool:
    """Whether this is the `__call__` that an implementation of a protocol must have."""
    return name == "__call__" and (inspect.isabstract(owner) or _is_protocol(owner))


def _is_protocol(owner: type) -> bool:
    return getattr(owner, "_is_protocol", False)


def _members(owner: type, public: set) -> tuple[Entry, ...]:
    """Its own, and those of its private bases. An override keeps its base's docstring."""
    ours = [each for each in owner.__mro__ if each.__module__.startswith("lpadp.")]
    documented = {each for base in ours[1:] if base in public for each in base.__mro__}
    hidden = SAVING | {m.name for each in ours if each in documented for m in _own_members(each)}
    found = {}
    for each in ours:
        for member in _own_members(each):
            is_private = member.name.startswith("_") and not _is_called(owner, member.name)
            if not (is_private or member.name in hidden):
                first = found.setdefault(member.name, member)
                found[member.name] = first._replace(text=first.text or member.text)
    return tuple(found.values())


def _entry(name: str, thing, definition: Definition, public: set, detailed: set) -> Entry:
    node, text = definition
    if isinstance(node, ast.FunctionDef):
        return Entry(name, _signature(thing, node), text)
    if not isinstance(node, ast.ClassDef):
        return Entry(name, "", f"`{ast.unparse(node)}`\n\n{text}".strip())
    is_result = issubclass(thing, RESULTS)
    is_record = hasattr(thing, "__compiled_methods__")
    members = _members(thing, public) if is_result or (thing in detailed and not is_record) else ()
    is_built = inspect.isfunction(thing.__init__) and not _is_protocol(thing)
    signature = ""
    if is_built and not (is_result and dataclasses.is_dataclass(thing)):
        signature = _signature(thing.__init__)
        arguments = () if is_result else inspect.signature(thing.__init__).parameters
        members = tuple(each for each in members if each.text or each.name not in arguments)
    bases = [each.__name__ for each in thing.__mro__[1:] if each in public]
    if text and bases:
        text += f" Extends `{bases[0]}`."
    return Entry(name, signature, text, members)


def _exports(module: str) -> dict[str, object]:
    """In alphabetical order."""
    package = importlib.import_module(module)
    things = {name: getattr(package, name) for name in sorted(package.__all__, key=str.casefold)}
    return {name: thing for name, thing in things.items() if not inspect.ismodule(thing)}


def _classes(modules: Iterable[str]) -> set[type]:
    return {each for name in modules for each in _exports(name).values() if inspect.isclass(each)}


def entries() -> dict[str, list[Entry]]:
    """By module. What several modules export goes under the first."""
    public, detailed = _classes(MODULES), _classes(f"lpadp.{name}" for name in FOR_EXTENDING)
    found, shown = {module: [] for module in MODULES}, set()
    for module in MODULES:
        for name, thing in _exports(module).items():
            if (definition := _definition(module, name)) not in shown:
                shown.add(definition)
                entry = _entry(f"{module}.{name}", thing, definition, public, detailed)
                found[module].append(entry)
    return found


def _paragraphs(entry: Entry) -> Iterator[str]:
    yield f"### {entry.name}"
    if entry.signature:
        yield f"`{entry.name.rpartition('.')[2]}{entry.signature}`"
    yield entry.text
    yield "\n".join(
        f"- `{member.name}{member.signature}` {' '.join(member.text.split())}".rstrip()
        for member in entry.members
    )


def page() -> str:
    contents = " · ".join(f"[{name}](#package-{name.replace('.', '')})" for name in MODULES)
    parts = [HEADING.strip(), contents]
    for module, found in entries().items():
        parts += [f"## Package {module}", inspect.getdoc(importlib.import_module(module))]
        own = {entry.name for entry in found}
        if above := [f"`{name}`" for name in _exports(module) if f"{module}.{name}" not in own]:
            parts.append(f"It also exports these, which are described above: {', '.join(above)}.")
        for entry in found:
            parts += _paragraphs(entry)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
