"""The states that a table of a whole policy lists."""

from lpadp.mdp.arrays import IntArray
from lpadp.mdp.enumeration import all_states
from lpadp.mdp.errors import TooLargeError
from lpadp.mdp.memory import require_memory
from lpadp.mdp.model import Model
from lpadp.mdp.tabular import TabularMDP

MAX_STATES = 5_000_000
"""The most states to list for a model that is not a table already."""
MAX_DECISIONS = 50_000_000


def table_states(model: Model) -> IntArray:
    """The states that a policy's table has, or an error that says why it cannot be made."""
    if isinstance(model, TabularMDP):
        states = model.box.states()
    elif model.box is not None and not model.box.is_finite:
        raise TooLargeError(
            f"{model.name} has infinitely many states, so no table holds its policy; "
            "give it capacities, or ask about given states, as "
            "solution.policy(states) and lpadp decide do"
        )
    elif getattr(model, "state_count", 0) > MAX_STATES:
        raise TooLargeError(f"{model.name} has more than {MAX_STATES:,} states, too many to list")
    else:
        try:
            states = all_states(model, MAX_STATES if model.parallel else MAX_STATES // 10)
        except TooLargeError as error:
            if model.horizon is None or model.box is not None:
                raise
            raise TooLargeError(
                f"a table asks about every state at every time, and without its horizon {error}; "
                "ask about given states, as solution.policy(states, t=t) and lpadp decide do"
            ) from None
    count = len(states) * (model.horizon or 1)
    what, instead = f"a table of {count:,} decisions", "save the solution, and use lpadp decide"
    if count > MAX_DECISIONS:
        raise TooLargeError(f"{what} is over the limit of {MAX_DECISIONS:,}; {instead}")
    require_memory(70 * count + 150 * len(states), what, instead)
    return states
