"""What a user's model does near its start, which shows what it takes from outside as it runs.

Its `model_digest` misses a database, the environment, an installed package and a filled cache.
"""

from types import CodeType

from lpadp.mdp.digest import code_in, model_digest
from lpadp.mdp.model import Model
from lpadp.runtime.errors import InputError
from lpadp.runtime.time_limits import Budget, one_call
from lpadp.saving.fingerprint import figures_at_start
from lpadp.saving.models import model_data
from lpadp.saving.probes import nearest_states

_TRIAL_SECONDS = 0.03
_MOST_TRIED = 4**7


def users_code(model: Model) -> list[CodeType]:
    """The functions that it may call. A table or a bundled family has none."""
    if model.as_table() is model or model_data(model) is not None:
        return []
    return code_in(model)


def behaviour_digest(model: Model, count: int | None = None) -> tuple[int, str]:
    """How many of the states nearest the start it covers, by default those that are quick."""

    def digest(count: int) -> tuple[str, bool]:
        try:
            states = nearest_states(model, count)
            return model_digest(figures_at_start(model, states)), len(states) < count
        except InputError as error:  # The solve names the fault, if it gets there.
            return model_digest(type(error)), True

    with one_call():
        found, is_all = digest(count or 1)
        if count is None:
            count, budget = 1, Budget(_TRIAL_SECONDS)
            while not (is_all or budget.has_used(1) or count >= _MOST_TRIED):
                found, is_all = digest(count := 4 * count)
    return count, found
