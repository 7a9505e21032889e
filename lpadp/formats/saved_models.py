"""The model of a saved solution: built from the file, or given by the user and checked."""

import copy
from typing import Any

import numpy as np

from lpadp.formats.assembly import OwnActionsMDP
from lpadp.mdp.digest import model_digest
from lpadp.mdp.errors import InputError
from lpadp.mdp.events import EventModel
from lpadp.mdp.fingerprint import criterion_in, difference, fingerprint, outline_difference
from lpadp.mdp.model import Model
from lpadp.mdp.probes import Probes, probes_of
from lpadp.mdp.saving import family_class, model_data
from lpadp.mdp.storing import Stored
from lpadp.mdp.tabular import TabularMDP
from lpadp.mdp.truncation import truncated
from lpadp.simulation.policies import RandomPolicy


class Unmatched(InputError):
    """The file is not damaged: it is of another kind, or needs something from the caller."""


def _table(stored: Stored, sense: str, criterion: dict[str, Any]) -> TabularMDP:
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
    family, parameters = saved.get("family", str), saved.section("parameters")
    criterion = criterion_in(saved).keywords()
    model: Model
    if family == "table":
        model = _table(parameters, saved.get("sense", str), criterion)
    elif (kind := family_class(family)) is None:
        raise Unmatched(f"it is for the family {family!r}; install the package that provides it")
    else:
        model = kind.restored(parameters, **criterion)  # type: ignore[attr-defined]
    box = saved.box("box", model.dimension)
    if isinstance(model, EventModel) and box and not np.array_equal(box.upper, model.box.upper):
        model = truncated(model, box)
    model = copy.copy(model)
    model.name = saved.get("name", str)
    model.start = model.as_states(saved.array("start", [model.dimension])[None])[0]
    if found := outline_difference(model, saved):
        raise InputError(found)
    return model


def _table_difference(model: Model, saved: TabularMDP) -> str | None:
    assert isinstance(model, TabularMDP)
    if model.action_count != saved.action_count:
        return f"it has {model.action_count} actions, not {saved.action_count}"
    for key in ("state_names", "action_names", "labels"):
        now, before = getattr(model, key, None), getattr(saved, key, None)
        if now and before and now != before:
            return (
                f"its {'states' if key == 'state_names' else 'actions'} have other names or order"
            )
    return None


def _behaviour_difference(model: Model, saved: Model) -> str | None:
    are_tables = isinstance(model, TabularMDP) and isinstance(saved, TabularMDP)
    if not (are_tables or isinstance(model, type(saved))):
        return f"it is a {type(model).__name__}, not a {type(saved).__name__}"
    if isinstance(saved, TabularMDP) and (found := _table_difference(model, saved)):
        return found
    if are_tables and model.horizon is None and model.same_dynamics(saved):
        return None
    if isinstance(saved, TabularMDP):
        probes, policy = Probes(np.zeros(saved.state_count, np.int64), saved.box.states()), None
    else:
        probes = probes_of(saved, policy := RandomPolicy(saved))
        if model_digest(model_data(model)) == model_digest(model_data(saved)):
            policy = None  # With the same parameters, there is no need to look further.
    return difference(model, Stored(fingerprint(saved, probes, policy), saved))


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
        found = _behaviour_difference(given, restored_model(saved))
    elif found is None and not changed:
        found = difference(given, saved.section("fingerprint"))
    if found is not None:
        raise Unmatched(f"{given.name} is not the model that was solved: {found}")
    return given
