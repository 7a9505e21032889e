"""The automatic choice: solve exactly if that fits, and otherwise race the other routes."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lpadp.mdp.box import UNBOUNDED
from lpadp.mdp.budget import Budget, ProgressCallback
from lpadp.mdp.engines import AnyExecutor
from lpadp.mdp.enumeration import Search
from lpadp.mdp.errors import InputError, SolveError, TooLargeError, suggestion, whole_number
from lpadp.mdp.factored import FactoredModel
from lpadp.mdp.methods import Method, own_methods
from lpadp.mdp.model import Model
from lpadp.mdp.sampled import HasPostDecision, SampledModel
from lpadp.mdp.solution import Solution
from lpadp.mdp.tabular import TabularMDP

ROUTES = ("exact", "heuristics", "alp", "aggregation", "improvement")
_DEFAULT_SECONDS = 10.0
_STATES_PER_SECOND, _PYTHON_STATES_PER_SECOND = 30_000, 10_000
"""Roughly what an exact solve gets through, listing included."""
_MOST_TRUNCATED_DIMENSIONS = 3
_FINITE_SHARE, _DOUBTFUL_SHARE = 0.7, 0.4


def solve_automatically(
    model: Model,
    *,
    methods: Mapping[str, Method],
    exclude: Iterable[str] | str = (),
    prove: bool = True,
    start: Solution | None = None,
    executor: "AnyExecutor | None" = None,
    time_limit: float | None = None,
    seed: int = 0,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> Solution:
    """The best policy that the routes not in `exclude` find in the time."""
    budget, seed = Budget(time_limit, progress), whole_number("seed", seed, 0)
    routes = _allowed([*own_methods(model), *ROUTES], exclude)
    races = model.lists_actions and routes[0] not in own_methods(model)
    if start is not None and not (races and isinstance(start, Solution)):
        reason = f"not {start!r}" if races else f"but {model.name} has a method that takes none"
        raise InputError(f"start must be a solution for the search to begin from, {reason}")
    if isinstance(model, SampledModel) and routes[0] not in own_methods(model):
        # The other routes race on exact expectations.
        options.setdefault("post_decision", isinstance(model, HasPostDecision))
        learn = methods["api-lstd"]
        return learn(model, time_limit=time_limit, seed=seed, progress=progress, **options)
    if not model.lists_actions and "alp" not in routes:
        raise InputError(f"{model.name} has no list of actions, so it needs the route 'alp'")
    if not races:
        # With no list of actions only the LP applies, and each decision is too slow for a race.
        own = methods[routes[0] if routes[0] in own_methods(model) else "alp"]
        return own(model, time_limit=time_limit, seed=seed, progress=progress, **options)
    if options:
        raise InputError(
            f"the automatic choice takes no {next(iter(options))}=; name the method that it is for"
        )
    exact, failures = None, list[str]()
    if "exact" in routes:
        try:
            exact = exact_if_it_fits(model, budget, progress, routes == ["exact"], start)
        except (TooLargeError, SolveError) as error:
            failures.append(f"exact: {error}")
    if exact is not None and (exact.status in ("solved", "interrupted") or routes == ["exact"]):
        return replace(exact, seconds=budget.elapsed)

    from lpadp.study.racing import Racing

    return Racing(
        model, methods, routes, seed, prove, budget, progress, exact, failures, executor, start
    ).run()


def untested(model: Model, exclude: Iterable[str] | str | None, budget: Budget) -> Solution:
    """For Ctrl-C before any route has a policy: the first heuristic, or the myopic policy."""
    from lpadp.improvement.solve import myopic, solution_of, starting_policies

    routes = _allowed([*own_methods(model), *ROUTES], exclude)
    try:
        first = starting_policies(model)[0] if "heuristics" in routes else myopic(model)
    except InputError:  # Such a model can take no decision without a fit.
        raise KeyboardInterrupt from None
    return solution_of(model, first, [], "interrupted", budget)


def _allowed(known: list[str], exclude: Iterable[str] | str | None) -> list[str]:
    names = [exclude] if isinstance(exclude, str) else list(exclude or ())
    excluded = [str(name).casefold() for name in names]
    for name in excluded:
        if name not in known:
            raise InputError(f"exclude names no route {name!r}; {suggestion(name, known)}")
    if not (allowed := [route for route in known if route not in excluded]):
        raise InputError("exclude leaves no route")
    return allowed


def exact_if_it_fits(
    model: Model,
    budget: Budget,
    progress: ProgressCallback | None,
    alone: bool,
    start: Solution | None = None,
) -> Solution | None:
    """The exact solve, which may be unfinished, or None for a model that is plainly too large."""
    from lpadp.exact.solve import solve_exact

    seconds = _DEFAULT_SECONDS if budget.is_unlimited else budget.remaining
    most = seconds * (_STATES_PER_SECOND if model.parallel else _PYTHON_STATES_PER_SECOND)
    if isinstance(model, FactoredModel):  # Every state can lead to every other.
        most = math.sqrt(10 * most)
    if alone or isinstance(model, TabularMDP):
        limit = budget.remaining
    elif (count := _state_count(model, most, budget)) <= most:
        limit = _FINITE_SHARE * budget.remaining
    elif count == math.inf and _may_settle(model):
        limit = 2 * seconds if budget.is_unlimited else _DOUBTFUL_SHARE * budget.remaining
    else:
        return None
    try:
        initial = start if start and np.isfinite(start.value(model.start[None])).all() else None
    except SolveError:  # A heuristic may have no values.
        initial = None
    return solve_exact(model, initial=initial, time_limit=limit + 1e-9, progress=progress)


def _state_count(model: Model, most: float, budget: Budget) -> float:
    """Infinite where the states are not known to be finitely many."""
    if model.box is not None:
        return model.box.size
    if known := getattr(model, "state_count", 0):
        return float(min(known, 10**300))
    if model.horizon is not None:  # States beyond the horizon may break the model.
        return math.inf
    search = Search(model)
    complete = search.run(int(most) + 1, Budget(budget.remaining / 5 + 1e-9))
    return len(search.states) if complete else math.inf


def _may_settle(model: Model) -> bool:
    """Whether a horizon or growing boxes may leave few enough states."""
    if model.horizon is not None and model.box is None:
        return True
    box = model.box
    free = model.dimension if box is None else int((box.upper >= UNBOUNDED).sum())
    return free <= _MOST_TRUNCATED_DIMENSIONS
