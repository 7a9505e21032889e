"""Changing the numbers of an instance file, by keys such as `queues.q1.service_rate`."""

import copy
import difflib
import math
import numbers
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from lpadp.runtime.errors import InputError, suggestion

if TYPE_CHECKING:
    from lpadp.mdp.model import Model

Number = int | float
Changes = Mapping[str, Number]
Overrides = dict[str, Any]
"""`discount`, `horizon` and `criterion`, each None where the model keeps its own."""
Template = Callable[[Changes], "Model"]

CRITERION_KEYS = ("discount", "horizon")
_MOST_DEPTH = 8


class BadKey(InputError):
    """A key is unknown or missing, so that no value would help."""


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def as_number(key: object, value: Any) -> Number:
    """A plain int or float."""
    if not isinstance(key, str) or not key:
        raise BadKey(f"a key must be text, such as 'demand.mean', not {key!r}")
    if not (is_number(value) and abs(value) < 10**308 and math.isfinite(value)):
        raise InputError(f"{key} must be a finite number, not {value!r:.40}")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def split_criterion(
    changes: Changes, overrides: Overrides, own_keys: Collection[str] | None
) -> tuple[Changes, Overrides]:
    """The model's own changes, and the overrides with the rest. None allows any key of its own."""
    moved = {k: changes[k] for k in CRITERION_KEYS if k in changes and k not in (own_keys or ())}
    for key in changes:
        if key in CRITERION_KEYS and overrides[key] is not None:
            raise BadKey(f"the {key} is both fixed at {overrides[key]} and changed")
        if own_keys is not None and key not in own_keys and key not in moved:
            raise BadKey(f"unknown key {key!r}; {suggestion(key, [*own_keys, *CRITERION_KEYS])}")
    return {key: changes[key] for key in changes if key not in moved}, overrides | moved


def _entries(node: Any) -> dict[str, Any]:
    """The index of each entry, by what a key calls it: in a list, its name or its place from 1."""
    if isinstance(node, dict):
        return {key: key for key in node}
    if not isinstance(node, list):
        return {}
    names = [str(e["name"]) if isinstance(e, dict) and "name" in e else None for e in node]
    return {name or str(index + 1): index for index, name in enumerate(names)}


def _leaves(node: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if not isinstance(node, (dict, list)):
        yield path, node
    elif len(path) < _MOST_DEPTH:
        for word, index in _entries(node).items():
            yield from _leaves(node[index], (*path, word))


def _numeric_keys(fields: dict[str, Any]) -> list[str]:
    return [".".join(path) for path, value in _leaves(fields) if is_number(value)]


def same_ending(fields: dict[str, Any], key: str) -> str | None:
    """The file's first key that ends with `key`, which a user may have cut short."""
    return next((known for known in _numeric_keys(fields) if known.endswith(f".{key}")), None)


def _refusal(fields: dict[str, Any], key: str, problem: str) -> BadKey:
    known = [*_numeric_keys(fields), *CRITERION_KEYS]
    nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
    return BadKey(f"cannot change {key!r}: {problem}; did you mean {nearest!r}?")


def _cells(node: Any, key: str, names: set[str]) -> Iterator[tuple[Any, Any]]:
    """Each table or list, and the index in it, that the key leads to. Missing tables are made."""
    entries = _entries(node)
    # A name may hold dots itself, so the longest that fits comes first.
    fitting = [w for w in {*entries, *names} if key == w or key.startswith(f"{w}.")]
    word = max(fitting, key=len, default=key.partition(".")[0])
    rest = None if word == key else key[len(word) + 1 :]
    if word in entries or (word == "*" and entries):
        indices = [entries[word]] if word in entries else list(entries.values())
    elif isinstance(node, dict) and (word in names or not all(map(is_number, node.values()))):
        # The family checks its optional keys, but would take any new name in a table of numbers.
        indices, node[word] = [word], 0 if rest is None else {}
    else:
        raise LookupError(f"there is no {word!r} there")
    for index in indices:
        if rest is None:
            yield node, index
            continue
        if index != "name" and isinstance(node[index], str) and node[index] in names:
            node[index] = {node[index]: 1.0}  # As in next = "q2".
        yield from _cells(node[index], rest, names)


def changed(fields: dict[str, Any], changes: Changes) -> dict[str, Any]:
    """A copy of a file's fields with other numbers. `*` in a key stands for every entry."""
    if not changes:
        return dict(fields)
    names = {str(value) for path, value in _leaves(fields) if path[-1:] == ("name",)}
    result, key_of = copy.deepcopy(fields), dict[tuple[int, Any], str]()
    for key, value in changes.items():
        try:
            cells = list(_cells(result, key, names))
        except LookupError as error:
            raise _refusal(fields, key, str(error)) from None
        for node, index in cells:
            if not is_number(node[index]) or index == "name":
                raise _refusal(fields, key, "it is not one number")
            if (other := key_of.setdefault((id(node), index), key)) != key:
                raise BadKey(f"{other!r} and {key!r} would change the same number")
            node[index] = value
    return result
