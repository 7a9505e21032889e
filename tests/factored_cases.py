"""Random factored models, and their transition matrices by brute force."""

import functools

import numpy as np

from lpadp import Action, FactoredModel, Local


def random_factored(seed, **keywords):
    rng = np.random.default_rng(seed)
    levels = rng.integers(1, 4, rng.integers(2, 5))
    levels[0] = 2

    def scope():
        return rng.permutation(len(levels))[: rng.integers(3)]

    def transition(coordinate):
        parents = scope()
        return Local(parents, rng.dirichlet(np.ones(levels[coordinate]), tuple(levels[parents])))

    def payoffs(count):
        scopes = [scope() for _ in range(count)]
        return [Local(each, rng.normal(size=tuple(levels[each]))) for each in scopes]

    actions = {
        3 * label - 2: Action({c: transition(c) for c in scope()}, payoffs(rng.integers(3)))
        for label in range(rng.integers(1, 5))
    }
    return FactoredModel(
        [transition(c) for c in range(len(levels))],
        payoffs(3),
        actions,
        sense=("min", "max")[seed % 2],
        start=rng.integers(levels),
        **keywords,
    )


def flattened(model):
    """P of shape (S, A, S), and the costs (S, A)."""

    def at(local, state):
        return local.table[tuple(state[list(local.scope)])]

    def row(state, action):
        tables = dict(enumerate(model.transitions)) | action.transitions
        return functools.reduce(np.kron, [at(local, state) for local in tables.values()])

    def payoff(state, action):
        return sum(at(local, state) for local in [*model.payoffs, *action.payoffs])

    P, payoffs = (
        np.array([[part(x, a) for a in model.actions.values()] for x in model.box.states()])
        for part in (row, payoff)
    )
    return P, model.sign * payoffs


def optimum(model):
    """From the start, in the user's sense, by value iteration on a model that mixes quickly."""
    P, costs = flattened(model)
    values = np.zeros(len(P))
    for _ in range(model.horizon or 1000):
        before, values = values, (costs + model.discount * P @ values).min(axis=1)
    figures = values - before if model.criterion.kind == "average" else values
    return model.sign * figures[np.ravel_multi_index(model.start, model.box.shape)]
