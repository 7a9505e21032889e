"""A model from a Gymnasium environment that lists its transitions."""

from typing import Any

import numpy as np

from lpadp.formats.assembly import TransitionList, assemble
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.runtime.arrays import FloatArray, as_floats, as_integers
from lpadp.runtime.errors import InputError
from lpadp.runtime.extras import require_extra

_TERMINATED = "terminated"


def _entries(table: Any) -> Any:
    return table.items() if hasattr(table, "items") else enumerate(table)


def _environment(env: Any) -> Any:
    if not isinstance(env, str):
        return getattr(env, "unwrapped", env)
    require_extra("gymnasium")
    import gymnasium

    try:
        return gymnasium.make(env).unwrapped
    except gymnasium.error.Error as error:
        raise InputError(str(error)) from None


def _transitions(table: Any) -> TransitionList:
    try:
        rows = [
            (state, action, next_state, probability, reward, bool(terminated))
            for state, actions in _entries(table)
            for action, outcomes in _entries(actions)
            for probability, next_state, reward, terminated in outcomes
        ]
        columns = np.array(rows, np.float64).reshape(len(rows), 6).T
    except (TypeError, ValueError) as error:
        raise InputError(
            "P[state][action] must list (probability, next state, reward, terminated), "
            f"with states and actions as numbers: {error}"
        ) from None
    count, ends = len(table), columns[5] > 0
    known = np.concatenate([columns[0], columns[2, ~ends]])
    if not rows or columns[1].min() < 0 or not 0 <= known.min() <= known.max() < count:
        raise InputError(f"P must number its {count} states, and its actions, from 0")
    names = list(map(str, range(count)))
    if ends.any():
        # What P lists after the end never happens: Taxi would deliver its passenger for ever.
        columns[2, ends] = count
        columns = np.column_stack([columns, (count, 0, count, 1, 0, 0)])
        names.append(_TERMINATED)
    states, actions, next_states = as_integers(columns[:3], "states and actions")
    action_names = list(map(str, range(actions.max() + 1)))
    return TransitionList(
        states, actions, next_states, columns[3], columns[4], "reward", names, action_names
    )


class EnvironmentMDP(TabularMDP):
    """The model of an environment, whose episodes may begin in any of several states."""

    start_distribution: FloatArray
    """(S,). `start_distribution @ solution.values` is an episode's expected return."""


def from_gymnasium(
    env: Any,
    *,
    discount: float | None = None,
    horizon: int | None = None,
    criterion: str | None = None,
    start: int | None = None,
) -> EnvironmentMDP:
    """The model behind an environment, or its id, from its table `env.unwrapped.P`.

    States and actions keep their numbers. A transition marked `terminated` leads to one added
    last state, where nothing more is earned. Wrappers, such as a time limit, play no part.
    The start is by default the likeliest first state.
    """
    game = _environment(env)
    name = getattr(getattr(game, "spec", None), "id", type(game).__name__)
    if not hasattr(game, "P"):
        raise InputError(
            f"{name} has no table P of transitions, as FrozenLake, Taxi and CliffWalking do"
        )
    if getattr(game, "fickle_passenger", False):
        raise InputError(f"{name}'s table P leaves out its fickle passenger")
    listed = _transitions(game.P)
    given = as_floats(getattr(game, "initial_state_distrib", [1.0]), "initial_state_distrib")
    if given.ndim != 1 or len(given) > len(game.P) or (given < 0).any() or not given.any():
        raise InputError("initial_state_distrib must hold a probability for each state")
    model = assemble(
        listed,
        EnvironmentMDP,
        discount=discount,
        horizon=horizon,
        criterion=criterion,
        start=int(np.argmax(given)) if start is None else start,
        name=name,
    )
    model.start_distribution = np.pad(given / given.sum(), (0, model.state_count - len(given)))
    return model
