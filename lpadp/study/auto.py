"""The automatic choice: solve exactly if that fits, and otherwise race the other routes."""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from lpadp.mdp.box import UNBOUNDED
from lpadp.mdp.enumeration import StateSearch, known_count, most_states
from lpadp.mdp.model import Model
from lpadp.mdp.solution import Solution
from lpadp.runtime.errors import InputError, SolveError, TooLargeError, suggestion, whole_number
from lpadp.runtime.executors import AnyExecutor
from lpadp.runtime.time_limits import Budget, OutOfTime, ProgressCallback, stoppable, within
from lpadp.study.methods import METHODS, learner_terms, method_named, routes_for

_DEFAULT_SECONDS = 10.0
"""What the exact route plans for with no time limit."""
_STATED_BOX_SECONDS = 120.0
"""The same where a user has stated an `outer_box` for a model with no box of its own."""
_STATES_PER_SECOND = 30_000
"""Roughly what an exact solve gets through, listing included."""
_MOST_TRUNCATED_DIMENSIONS = 3
_FINITE_SHARE = 0.7
_GROWING_SHARE = 0.4
"""The exact route's share of the time, where the states are counted and where boxes must grow."""
_ONLY_METHOD_SHARE = 0.85
"""The rest is for the rules to challenge it."""


@stoppable
def solve_automatically(
    model: Model,
    *,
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
    routes = _allowed_routes(model, exclude)
    method = _only_method(model, routes, options)
    if start is not None and method is not None:
        raise InputError(f"start is for the search, but {model.name} has a method that takes none")
    if start is not None and not isinstance(start, Solution):
        raise InputError(f"start must be a solution for the search to begin from, not {start!r}")

    found, failures = None, []
    if method is not None:
        seconds = None if budget.is_unlimited else _ONLY_METHOD_SHARE * budget.limit
        entry = method_named(model, method)
        found = entry(model, time_limit=seconds, seed=seed, progress=progress, **options)
    elif "exact" in routes and METHODS["exact"].suits(model):
        is_alone = routes == ["exact"]
        try:
            found = exact_if_it_fits(model, budget, progress, is_alone, start)
        except (TooLargeError, SolveError) as error:
            failures.append(f"exact: {error}")
        if found is not None and (is_alone or found.status in ("solved", "interrupted")):
            return replace(found, seconds=budget.elapsed)

    from lpadp.study.racing import Racing  # Only here, so that a small solve starts quickly.

    race = Racing(model, routes, budget, seed, prove, progress, executor, start, failures)
    if found is not None and (method is not None or found.status == "truncated"):
        best = race.unless_beaten(found)
        if method is not None or best.policy is found.policy:
            return best
    return race.run(unproved=found)


def untested(model: Model, exclude: Iterable[str] | str | None, budget: Budget) -> Solution:
    """For Ctrl-C before any route has a policy: the first heuristic, or the myopic policy."""
    from lpadp.study.racing import Racing

    race = Racing(model, _allowed_routes(model, exclude), budget)
    try:
        return race.result(None, [], "interrupted")
    except InputError:  # Such a model can take no decision without a fit.
        raise KeyboardInterrupt from None


def _allowed_routes(model: Model, exclude: Iterable[str] | str | None) -> list[str]:
    known, names = routes_for(model), [exclude] if isinstance(exclude, str) else exclude or ()
    excluded = [str(name).casefold() for name in names]
    for name in excluded:
        if name not in known:
            raise InputError(f"exclude names no route {name!r}; {suggestion(name, known)}")
    if not (allowed := [route for route in known if route not in excluded]):
        raise InputError("exclude leaves no route")
    return allowed


def _only_method(model: Model, routes: list[str], options: dict[str, Any]) -> str | None:
    """The one method to use in place of a race, if any. It gets the options."""
    if routes[0] in model.methods():
        return routes[0]
    if not model.lists_actions:  # Each decision is too slow for a race.
        if "alp" not in routes:
            raise InputError(f"{model.name} has no list of actions, so it needs the route 'alp'")
        return "alp"
    if not options:
        return None
    if (terms := learner_terms(model, routes)) is None:
        raise InputError(
            f"the automatic choice takes no {next(iter(options))}=; name the method that it is for"
        )
    options.update({**terms.options, **options})
    return "api-lstd"


def exact_if_it_fits(
    model: Model,
    budget: Budget,
    progress: ProgressCallback | None,
    is_alone: bool,
    start: Solution | None,
) -> Solution | None:
    """The exact solve, which may be unfinished, or None for a model that is plainly too large."""
    from lpadp.exact.solve import solve_exact

    usual = _STATED_BOX_SECONDS if model.outer_box and not model.box else _DEFAULT_SECONDS
    seconds = usual if budget.is_unlimited else budget.remaining
    most = seconds / (1 / _STATES_PER_SECOND + 2 * _seconds_per_state(model, budget))
    if model.as_factored() is not None:  # Every state can lead to every other.
        most = math.sqrt(10 * most)
    if is_alone or model.as_table() is not None:
        limit = budget.remaining
    elif (count := _state_count(model, most, budget)) <= most:
        limit = _FINITE_SHARE * budget.remaining
    elif count == math.inf and _may_settle(model):
        limit = 2 * seconds if budget.is_unlimited else _GROWING_SHARE * budget.remaining
    else:
        return None
    try:
        initial = start if start and np.isfinite(start.value(model.start[None])).all() else None
    except SolveError:  # A heuristic may have no values.
        initial = None
    return solve_exact(model, initial=initial, time_limit=limit + 1e-9, progress=progress)


def _state_count(model: Model, most: float, budget: Budget) -> float:
    """Infinite where the states are not known to be finitely many."""
    if (count := most_states(model)) <= most or known_count(model) is not None:
        return count
    if model.horizon is not None:  # States beyond the horizon may break the model.
        return math.inf
    search, own = StateSearch(model), budget.share(1 / 5)
    with contextlib.suppress(OutOfTime), within(own):
        # Where the exact solve is tried either way, it can finish the count.
        outcomes = 10 * int(most) if _may_settle(model) and not model.is_finite else UNBOUNDED
        if search.run(int(most) + 1, own, outcomes):
            return len(search.states)
    return math.inf


def _seconds_per_state(model: Model, budget: Budget) -> float:
    with contextlib.suppress(OutOfTime), within(budget.share(1 / 5)):
        return model.seconds_per_state()
    return math.inf


def _may_settle(model: Model) -> bool:
    """Whether a horizon or growing boxes may leave few enough states."""
    if model.horizon is not None and model.box is None:
        return True
    box = model.box
    free = model.dimension if box is None else int((box.upper >= UNBOUNDED).sum())
    return free <= _MOST_TRUNCATED_DIMENSIONS
