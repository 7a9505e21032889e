"""Approximate value iteration along simulated paths."""

from typing import Any, Unpack

from lpadp.learning.approximation import Approximation, exploration_for, store_for
from lpadp.learning.exploration import Exploration
from lpadp.learning.steps import constant
from lpadp.learning.stores import Table
from lpadp.learning.training import LearnedSolution, Settings, task_for, train
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy
from lpadp.runtime.time_limits import stoppable


@stoppable
def value_iteration(
    model: Model,
    store: Any = None,
    *,
    post_decision: bool = False,
    double_pass: bool = False,
    exploration: Exploration | AnyPolicy | None = None,
    **settings: Unpack[Settings],
) -> LearnedSolution:
    """At each state of a path, move the stored value toward min (cost + discount × E value).

    post_decision: store values around the model's post-decision states, and take no expectation.
    double_pass: finish the paths first, and use the costs that followed as the observations.
    exploration: how to move on, as a rule or as a policy to follow.
    """
    is_noisy = post_decision or double_pass
    first = store_for(model, store, post_decision, None if is_noisy else constant(1))
    task = task_for(model, not isinstance(first, Table), settings)
    values, behaviour = (
        Approximation(task, first, post_decision),
        exploration_for(model, exploration),
    )

    def forward() -> None:
        for move in values.moves(behaviour):
            has_ended = (move.carry == 0) & (task.discount > 0) & ~move.explored
            values.update(move.points, move.t, move.best * ~has_ended)
            values.learn_the_end(move)

    def forward_and_back() -> None:
        values.backward_pass(list(values.moves(behaviour)), trace=1.0)

    iterate = forward_and_back if double_pass else forward
    return train(task, "avi", iterate, values.snapshot, settings, start=values.start())
