"""A model in a file: a table or a family as data, and any other by what it does."""

import copy
import importlib
import itertools
import sys
from collections.abc import Iterable
from importlib import metadata
from types import CodeType
from typing import Any

import numpy as np

from lpadp.formats.assembly import OwnActionsMDP
from lpadp.mdp.digest import code_in, model_digest
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.kinds.truncated import truncated
from lpadp.mdp.model import Model
from lpadp.mdp.storing import Stored, kind_of
from lpadp.runtime.errors import InputError
from lpadp.runtime.time_limits import Budget, one_call
from lpadp.saving.fingerprint import (
    criterion_in,
    difference,
    figures_at_start,
    fingerprint,
    is_same_problem,
    outline,
    outline_difference,
)
from lpadp.saving.probes import Probes, nearest_states, probes_of
from lpadp.simulation.policies import RandomPolicy

_TRIAL_SECONDS = 0.03
_MOST_TRIED = 4**7


class Unmatched(InputError):
    """The file is not damaged: it is of another kind, or needs something from the caller."""


def saved_class(name: str, modules: Iterable[str], others: Iterable[Any] = ()) -> Any:
    """The class with this `saved_as` among the `others` or in the modules, or None.

    A file gives only the name, so it cannot choose what is imported or called.
    """
    loaded_first = sorted(modules, key=lambda module: module not in sys.modules)
    members = (each for m in loaded_first for each in vars(importlib.import_module(m)).values())
    classes = (each for each in itertools.chain(others, members) if isinstance(each, type))
    return next((each for each in classes if vars(each).get("saved_as") == name), None)


def _family_class(family: str) -> Any:
    entries = metadata.entry_points(group="lpadp.families", name=family)
    return saved_class(family, [entry.module for entry in entries])


def is_variant(one: Model, other: Model) -> bool:
    """Whether one is the other, or a copy of it under another criterion."""
    ours, theirs = vars(one), vars(other)
    shared = ours.keys() & theirs.keys() - {"criterion", "name", "post_decision"}
    is_copy = type(one) is type(other) and all(ours[key] is theirs[key] for key in shared)
    return is_copy and ours.get("terminal") is theirs.get("terminal")


def model_data(model: Any) -> dict[str, Any] | None:
    """All that is needed to build it again, or None for a model that is a user's code."""
    family = kind_of(model)
    if model.as_table() is model:
        family = "table"
    elif family is None or "terminal" in vars(model) or _family_class(family) is not type(model):
        return None
    return {"family": family, "parameters": model.stored(), **outline(model)}


def users_code(model: Model) -> list[CodeType]:
    """The functions that it may call. A table or a bundled family has none."""
    is_data = model.as_table() is model or model_data(model) is not None
    return [] if is_data else code_in(model)


@one_call()
def behaviour_digest(model: Model, count: int | None = None) -> tuple[int, str] | None:
    """What a user's code does in so many states near the start, by default those that are quick.

    This shows what `model_digest` misses: a database, the environment or a filled cache.
    """

    def digest(count: int) -> tuple[str, bool]:
        try:
            states = nearest_states(model, count)
            return model_digest(figures_at_start(model, states)), len(states) < count
        except InputError as error:  # The solve names the fault, if it gets there.
            return model_digest(type(error)), True

    if not users_code(model):
        return None
    found, is_all = digest(count or 1)
    if count is None:
        count, budget = 1, Budget(_TRIAL_SECONDS)
        while not (is_all or budget.has_used(1) or count >= _MOST_TRIED):
            found, is_all = digest(count := 4 * count)
    return count, found


def _restored_table(stored: Stored, sense: str, criterion: dict[str, Any]) -> TabularMDP:
    payoffs = stored.floats("payoffs", [None, None], finite=False)
    matrix = stored.matrix("P", (payoffs.size, len(payoffs)), least=0)
    keywords: dict[str, Any] = {
        "costs" if sense == "min" else "rewards": payoffs,
        "terminal": stored.floats("terminal", [len(payoffs)]) if stored.has("terminal") else 0.0,
        **{key: stored.texts(key) for key in ("state_names", "action_names") if stored.has(key)},
        **criterion,
    }
    if not stored.has("action_labels"):
        return TabularMDP(matrix, **keywords)
    table = stored.integers("action_labels", payoffs.shape)
    return OwnActionsMDP(matrix, labels=stored.texts("labels"), action_labels=table, **keywords)


def restored_model(saved: Stored) -> Model:
    """The reverse of `model_data`."""
    family, parameters = saved.get("family", str), saved.section("parameters")
    criterion = criterion_in(saved).keywords()
    model: Model
    if family == "table":
        model = _restored_table(parameters, saved.get("sense", str), criterion)
    elif (kind := _family_class(family)) is None:
        raise Unmatched(f"it is for the family {family!r}; install the package that provides it")
    else:
        model = kind.restored(parameters, **criterion)
    # A truncated model of events keeps its family, whose parameters may not state the box.
    box, events = saved.box("box", model.dimension), model.as_events()
    if events is not None and box and not np.array_equal(box.upper, events.box.upper):
        model = truncated(model, box)
    model = copy.copy(model)
    model.name = saved.get("name", str)
    model.start = model.as_states(saved.array("start", [model.dimension])[None])[0]
    if found := outline_difference(model, saved):
        raise InputError(found)
    return model


def _table_difference(table: TabularMDP, saved: TabularMDP) -> str | None:
    if table.action_count != saved.action_count:
        return f"it has {table.action_count} actions, not {saved.action_count}"
    for what, now, before in (
        ("states", table.state_names, saved.state_names),
        ("actions", table.action_names, saved.action_names),
        ("actions", table.labels, saved.labels),
    ):
        if now and before and now != before:
            return f"its {what} have other names or order"
    if is_same_problem(table, saved):
        return None
    everywhere = Probes(np.zeros(saved.state_count, np.int64), saved.box.states())
    return difference(table, Stored(fingerprint(saved, everywhere), saved))


def _difference_from(model: Model, saved: Model) -> str | None:
    """The first way in which a model of the right outline is not the one that a file holds."""
    saved_table = saved.as_table()
    if saved_table is saved and (table := model.as_table()) is not None:
        return _table_difference(table, saved_table)
    # The class matters, because a family's own policies read their model's attributes.
    if not isinstance(model, type(saved)):
        return f"it is a {type(model).__name__}, not a {type(saved).__name__}"
    policy = RandomPolicy(saved)
    # With the same parameters, there is no need to look beyond the probes.
    is_alike = model_digest(model_data(model)) == model_digest(model_data(saved))
    wanted = fingerprint(saved, probes_of(saved, policy), None if is_alike else policy)
    return difference(model, Stored(wanted, saved))


def model_for(saved: Stored, given: Model | None, changed: bool) -> Model:
    """The model in the file or, once it is seen to be the same, the one given.

    A `changed` one need only have the same shape, and is used only if the file holds none.
    """
    name, is_whole = saved.get("name", str), saved.has("family")
    if given is None or (changed and is_whole):
        if not is_whole:
            raise Unmatched(
                f"it was solved on a model of your own ({name}), which a file cannot hold; "
                "give it, as in load_solution(path, model) or --model FILE"
            )
        return restored_model(saved)
    found = outline_difference(given, saved, shape_only=changed)
    if found is None and is_whole:
        found = _difference_from(given, restored_model(saved))
    elif found is None and not changed:
        found = difference(given, saved.section("fingerprint"))
    if found is not None:
        raise Unmatched(f"{given.name} is not the model that was solved: {found}")
    return given
