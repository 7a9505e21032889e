"""A user's model in a Python file."""

import ast
import contextlib
import inspect
import os
import re
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lpadp.formats.changes import (
    CRITERION_KEYS,
    BadKey,
    Changes,
    Overrides,
    Template,
    split_criterion,
)
from lpadp.mdp.model import Model
from lpadp.runtime.errors import InputError, blaming, suggestion
from lpadp.runtime.input_files import forget_outdated_modules
from lpadp.runtime.numba_internals import users_functions_uncached

Factory = Callable[..., Any]

_BUILDER = re.compile(
    r"(MDP|Model|Simulator|lpadp\.load|from_graph|from_gymnasium|truncated|with_criterion)'?$"
)


@contextlib.contextmanager
def _as_script(path: Path) -> Iterator[None]:
    """Let code import the modules beside `path`, and see no arguments of ours.

    Those modules are forgotten afterwards. So they are read afresh next time, and cloudpickle
    sends their functions by value, to workers that lack the files.
    """
    folder, known = path.resolve().parent, set(sys.modules)
    before = sys.argv, sys.dont_write_bytecode
    sys.argv, sys.dont_write_bytecode = [str(path)], True
    sys.path.insert(0, str(folder))
    try:
        with users_functions_uncached():
            yield
    finally:
        sys.argv, sys.dont_write_bytecode = before
        for name in [name for name in sys.modules.keys() - known if _lies_in(folder, name)]:
            del sys.modules[name]
        if str(folder) in sys.path:
            sys.path.remove(str(folder))
        if str(folder) not in sys.path:  # For imports inside functions; last, to hide nothing.
            sys.path.append(str(folder))


def _lies_in(folder: Path, module: str) -> bool:
    package = module.partition(".")[0]
    file = Path(getattr(sys.modules[module], "__file__", None) or folder / "-")
    is_beside = file == folder / f"{package}.py" or file.is_relative_to(folder / package)
    is_namespace = file.name == "-" and (folder / package).is_dir()
    return package != "lpadp" and (is_beside or is_namespace)


def _run(path: Path) -> tuple[dict[str, Any], ast.Module]:
    file = os.path.abspath(path)
    module = types.ModuleType(f"model_file_{path.stem.replace('.', '_')}")
    module.__file__, source = file, path.read_bytes()
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    try:
        with blaming():
            tree = ast.parse(source, file)
            exec(compile(tree, file, "exec", dont_inherit=True), vars(module))
    finally:
        sys.modules.pop(module.__name__, None)
    return vars(module), tree


def _class_names(kind: type) -> set[str]:
    return {kind.__name__}.union(*map(_class_names, kind.__subclasses__()))


def _factories(names: dict[str, Any], tree: ast.Module) -> list[str]:
    """Functions that mention a kind of model and return something, or else classes of model.

    They are told by their text, since calling a function to find out could do anything.
    """
    kinds, found = _class_names(Model), []
    for function in tree.body:
        if isinstance(function, ast.FunctionDef) and callable(names.get(function.name)):
            nodes = list(ast.walk(function))
            used = [node.func for node in nodes if isinstance(node, ast.Call)] + [function.returns]
            words = [ast.unparse(node) for node in used if node is not None]
            builds = any(_BUILDER.search(w) or w.rpartition(".")[2] in kinds for w in words)
            returns = any(isinstance(node, ast.Return) and node.value for node in nodes)
            if returns and builds and function.name != "main":
                found.append(function.name)
    classes = [node.name for node in tree.body if isinstance(node, ast.ClassDef)]
    return found or [name for name in classes if name in kinds]


def _is_model_or_factory(value: object) -> bool:
    return isinstance(value, Model) or callable(value)


def _find_model(path: Path, name: str | None) -> Model | Factory:
    """Run the file, and give its model or the function that builds one."""
    names, tree = _run(path)
    models = {id(value): key for key, value in names.items() if isinstance(value, Model)}
    factories = _factories(names, tree)
    if name is None and not _is_model_or_factory(names.get("model")):
        choices = list(models.values()) or factories
        if not choices:
            raise InputError(
                "it defines no model; add model = lpadp.MDP(...) outside any "
                '`if __name__ == "__main__"` block, or a function model() that returns one'
            )
        if len(choices) > 1:
            raise InputError(
                f"it has several models, {', '.join(choices)}; name one, as in {path}:{choices[0]}"
            )
        name = choices[0]
    if (name := name or "model") not in names:
        raise InputError(
            f"it defines no {name!r}; {suggestion(name, [*models.values(), *factories])}"
        )
    if not _is_model_or_factory(names[name]):
        kind = type(names[name]).__name__
        raise InputError(f"{name} is a {kind}, not a model or a function that returns one")
    found: Model | Factory = names[name]
    return found


def function_template(source: Model | Factory, overrides: Overrides, name: str) -> Template:
    """For a function of keyword arguments, or a model, of which only the criterion can change."""
    factory: Factory = (lambda: source) if isinstance(source, Model) else source
    signature, called = inspect.signature(factory), getattr(factory, "__name__", "the function")
    kinds = {key: each.kind for key, each in signature.parameters.items()}
    keys = [key for key, kind in kinds.items() if kind is not inspect.Parameter.VAR_KEYWORD]

    def build(changes: Changes) -> Model:
        others = [key for key in changes if key not in CRITERION_KEYS]
        if others and isinstance(source, Model):
            raise BadKey(
                f"cannot change {others[0]!r} in a finished model, only the discount and the "
                "horizon; give the function that builds it, as in file.py:function"
            )
        accepted = keys + others if len(keys) < len(kinds) else keys  # It may take **keywords.
        arguments, criterion = split_criterion(changes, overrides, accepted)
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise BadKey(f"{called}() is {error}; give it a default") from None
        with blaming():
            model = factory(**arguments)
        if not isinstance(model, Model):
            raise InputError(f"{called}() returned a {type(model).__name__}, not a model")
        model = model.with_criterion(**criterion)
        model.name = name if model.name == "model" else model.name
        return model

    return build


def script_template(path: Path, name: str | None, overrides: Overrides) -> Template:
    forget_outdated_modules()
    with _as_script(path):
        from_function = function_template(_find_model(path, name), overrides, path.stem)

    def build(changes: Changes) -> Model:
        with _as_script(path):
            return from_function(changes)

    return build
